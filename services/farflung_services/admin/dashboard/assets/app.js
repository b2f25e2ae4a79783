// Signing in, polling, and the verdict at the top of the page.

import { call, dismissReply, takeTokenFromAddress } from "./client.js";
import { showControls } from "./controls.js";
import { $, bytes, clock, count, duration, html, listed, percent, setText, useSavedTheme } from "./dom.js";
import { showLearners } from "./learners.js";
import { showPlots } from "./plots.js";
import { showRounds, showTimeline } from "./rounds.js";

const POLL_MS = 1000;
const STALE_MS = 4000;
let latestPoll = 0;
let pollTimer;
let shownAt = null;

function showVerdict(tone, health, reason, warnings) {
  $("#verdict").className = `card ${tone}`;
  setText($("#health"), health);
  setText($("#reason"), reason);
  if ($("#warnings").textContent !== warnings.join("")) {
    $("#warnings").replaceChildren(...warnings.map((warning) => html("li", {}, warning)));
  }
  document.title = `${health} · Farflung`;
}

function judge({ state, warnings }) {
  if (state === "finished") return ["done", "Finished"];
  if (warnings.some((warning) => warning.critical)) return ["bad", "Not committing"];
  if (state === "waiting") return ["fair", "Waiting"];
  return warnings.length ? ["fair", "Running, with warnings"] : ["good", "Healthy"];
}

function showTiles(status) {
  const warmingUp = status.fragments.some(({ version }) => version < status.settings.warm_up_rounds);
  const heard = status.bus === "ok";
  const moved = (field) => bytes(status.learners.reduce((sum, learner) => sum + learner[field], 0));
  const budget = status.total_tokens;
  const tiles = [
    ["Tokens", count(status.tokens), budget ? `${percent(status.tokens / budget)} of ${count(budget)}` : "no budget"],
    ["Time to finish", duration(status.finishes_in_s), `at ${count(status.tokens_per_s)} tokens/s`],
    ["Quorum", String(status.quorum), `${status.eligible ?? "–"} eligible`],
    ["Goodput", percent(status.goodput), `${percent(status.overwritten)} overwritten`],
    ["Effective H", count(status.effective_h), `${warmingUp ? "warming up" : "set"} to ${status.settings.sync_every}`],
    ["Rounds", count(status.rounds), heard ? `↑${moved("bytes_up")} ↓${moved("bytes_down")}` : ""],
    ["Synchronizers", heard ? String(status.synchronizers.length) : "–", listed(status.synchronizers.map((s) => s.name))],
  ];
  $("#tiles").replaceChildren(
    ...tiles.map(([title, value, note]) =>
      html("div", { class: "card" }, html("dt", {}, title), html("dd", {}, value), html("dd", { title: note }, note)),
    ),
  );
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
  showPlots(status, timeline);
  showLearners(status.learners);
  showControls(status);
  shownAt = status.time;
}

function showStale(cause) {
  showVerdict("bad", "No current data", cause, shownAt ? [`What follows is from ${clock(shownAt)}.`] : []);
  $("#data").className = "stale";
  $("#data").hidden = !shownAt;
}

function signedIn(yes) {
  $("main").hidden = !yes;
  $("#login").hidden = yes;
  if (!yes) $("#token").focus();
}

async function poll() {
  const thisPoll = ++latestPoll;
  clearTimeout(pollTimer);
  if (!sessionStorage.token) return signedIn(false);
  signedIn(true);
  const slow = setTimeout(() => thisPoll === latestPoll && showStale("the admin service is slow to answer"), STALE_MS);
  const [reply] = await Promise.allSettled([Promise.all([call("GET", "status"), call("GET", "timeline")])]);
  clearTimeout(slow);
  if (thisPoll !== latestPoll) return;
  if (reply.reason?.status === 401) {
    delete sessionStorage.token;
    setText($("#refused"), "That token is not valid.");
    return signedIn(false);
  }
  pollTimer = setTimeout(poll, POLL_MS);
  if (reply.value) show(...reply.value);
  else showStale(reply.reason.message);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("#token").value.trim();
  event.target.reset();
  poll();
});

$("#theme").addEventListener("click", () => {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.theme = dark ? "light" : "dark";
  useSavedTheme();
});

$("#reply").addEventListener("click", dismissReply);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") dismissReply();
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    $("#filter").focus();
  }
});
addEventListener("acted", poll);
addEventListener("hashchange", () => {
  takeTokenFromAddress();
  poll();
});

useSavedTheme();
takeTokenFromAddress();
poll();
