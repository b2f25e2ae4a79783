// Signing in, polling, and the verdict at the top of the page.

import { dismissReply, reviseReply, rights } from "./actions.js";
import { readAddress, view } from "./address.js";
import { enableCheckpoints, refreshCheckpoints } from "./checkpoints.js";
import { read, takeTokenFromAddress } from "./client.js";
import { showControls } from "./controls.js";
import { drawCurves, refreshCurves } from "./curves.js";
import { $, dated, html, setText, useSavedTheme } from "./dom.js";
import { refreshEvents } from "./events.js";
import { showFacts, showTiles } from "./facts.js";
import { showLearners } from "./learners.js";
import { showRounds, showTimeline } from "./rounds.js";

const POLL_MS = 1000;
const STALE_MS = 4000;
const PAST_MS = 4000;
let latestPoll = 0;
let pollTimer;
let shownAt = null;
let pastDueAt = 0;
let checkedToken = null;

function showVerdict(tone, health, reason, warnings) {
  $("#verdict").className = `card ${tone}`;
  setText($("#health"), health);
  setText($("#reason"), reason);
  if ($("#warnings").textContent !== warnings.join("")) {
    $("#warnings").replaceChildren(...warnings.map((warning) => html("li", {}, warning)));
  }
  document.title = `${health} · Farflung`;
}

function judge({ state, stopping, warnings }) {
  if (state === "finished") return ["done", "Finished"];
  if (warnings.some((warning) => warning.critical)) return ["bad", "Not committing"];
  if (stopping) return ["fair", "Stopping"];
  if (state === "waiting") return ["fair", "Waiting"];
  return warnings.length ? ["fair", "Running, with warnings"] : ["good", "Healthy"];
}

// The journal is slower to read than the status, so the page does not wait for it.
async function showPast(status) {
  pastDueAt = Infinity;
  try {
    await Promise.all([refreshCurves().then((span) => refreshEvents(span, view)), refreshCheckpoints(status)]);
  } catch (error) {
    setText($("#curves-note"), `These may be out of date: ${error.message}`);
  }
  if (pastDueAt === Infinity) pastDueAt = performance.now() + PAST_MS;
}

function show(status, timeline) {
  const warnings = status.warnings.map((warning) => warning.message).filter((message) => message !== status.reason);
  showVerdict(...judge(status), status.reason, warnings);
  setText($("#store"), status.store);
  $("#data").className = "";
  $("#data").hidden = false;
  showTiles(status);
  showTimeline(timeline, status.learners);
  showRounds(status);
  showFacts(view.learner, status.learners);
  showLearners(status, view.learner);
  enableCheckpoints(status);
  reviseReply(status);
  if (performance.now() >= pastDueAt) showPast(status);
  showControls(status);
  shownAt = status.time;
}

function showStale(cause) {
  showVerdict("bad", "No current data", cause, shownAt ? [`What follows is from ${dated(shownAt)}.`] : []);
  $("#data").className = "stale";
  $("#data").hidden = !shownAt;
}

function signedIn(yes) {
  $("#run").hidden = $(".skip").hidden = !yes;
  $("#gate").hidden = yes;
  $("#sign-out").hidden = !yes;
  $("#role").hidden = !yes || rights.admin || !checkedToken;
  if (!yes) $("#token").focus();
}

function signOut(why) {
  delete sessionStorage.token;
  [checkedToken, shownAt, rights.admin] = [null, null, false];
  $("#data").hidden = true;
  setText($("#store"), "");
  setText($("#refused"), why);
  document.title = "Farflung";
  dismissReply();
  poll();
}

async function readAll() {
  const token = sessionStorage.token;
  if (checkedToken !== token) {
    [rights.admin, checkedToken] = [(await read("session")).role === "admin", token];
    signedIn(sessionStorage.token === token);
  }
  return Promise.all([read("status"), read("timeline")]);
}

function refresh() {
  pastDueAt = 0;
  poll();
}

function followAddress() {
  takeTokenFromAddress();
  readAddress();
  refresh();
}

async function poll() {
  const thisPoll = ++latestPoll;
  clearTimeout(pollTimer);
  if (!sessionStorage.token) return signedIn(false);
  signedIn(true);
  const slow = setTimeout(() => thisPoll === latestPoll && showStale("the admin service, or its store, is slow to answer"), STALE_MS);
  const [reply] = await Promise.allSettled([readAll()]);
  clearTimeout(slow);
  if (thisPoll !== latestPoll) return;
  if (reply.reason?.status === 401) {
    const cutShort = /…|\.\.\.$/.test(sessionStorage.token);
    return signOut(cutShort ? "That token is cut short. Copy the whole of it." : "That token is not valid.");
  }
  pollTimer = setTimeout(poll, POLL_MS);
  if (reply.value) show(...reply.value);
  else showStale(reply.reason.message);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("#token").value.trim();
  event.target.reset();
  refresh();
});

$("#sign-out").addEventListener("click", () => signOut(""));

$("#theme").addEventListener("click", () => {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.theme = dark ? "light" : "dark";
  useSavedTheme();
  drawCurves();
});

$(".skip").addEventListener("click", (event) => {
  event.preventDefault(); // the address says what is in view
  $(view.learner ? "#learner-rows" : "#filter").focus();
});

$("#reply").addEventListener("click", dismissReply);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") dismissReply();
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    $("#filter").focus();
  }
});
addEventListener("acted", refresh);
addEventListener("viewed", refresh);
addEventListener("hashchange", followAddress);

useSavedTheme();
followAddress();
