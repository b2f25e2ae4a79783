// The learner table. Rows are updated in place, so that a refresh takes neither the focus nor what is being typed.

import { LiveField, act, once, rights } from "./actions.js";
import { $, bytes, count, decimal, html, percent, setText } from "./dom.js";

const TONES = {
  active: "good",
  joining: "done",
  paused: "fair",
  stalled: "bad",
  quarantined: "bad",
  lost: "bad",
  unknown: "",
  left: "",
};
const FIGURES = [
  ["tokens_per_s", count],
  ["loss", decimal],
  ["share", percent],
  ["tokens_merged", count],
  ["tokens_late", count],
  ["tokens_overwritten", count],
  ["bytes_up", bytes],
  ["bytes_down", bytes],
];
const rows = new Map();
let only = null;

// 3,5 is 3.5, but 1,500 may be either. What is no number goes as text, and the service says why it refuses it.
function asMeant(typed) {
  const text = /^[1-9]\d{0,2},\d{3}$/.test(typed) ? typed : typed.replace(",", ".");
  return /^-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text) && Number.isFinite(Number(text)) ? Number(text) : typed;
}

class Row {
  constructor(name) {
    const path = `learners/${encodeURIComponent(name)}`;
    this.chip = html("span");
    this.place = html("td", { class: "words" });
    this.figures = FIGURES.map(() => html("td", { class: "number" }));
    this.note = html("td", { class: "words" });
    this.weight = new LiveField(
      { inputmode: "decimal", "aria-label": `Weight of ${name}` },
      "Set",
      `Set the weight of ${name}`,
      ({ value }) => act("PUT", `${path}/weight`, { weight: asMeant(value.trim()) }),
    );
    this.weight.form.noValidate = true; // so that a refusal comes from the service, and puts the live weight back
    this.button = html("button", { type: "button" });
    once(this.button, "click", () => act("POST", `${path}/${this.learner.held ? "resume" : "pause"}`));
    const link = html("a", { href: `#learner=${encodeURIComponent(name)}` }, name);
    const cells = [this.chip, this.button, this.weight.form].map((content) => html("td", {}, content));
    this.node = html("tr", {}, html("th", { scope: "row" }, link), ...cells, this.place, ...this.figures, this.note);
  }

  update(learner, finished) {
    this.learner = learner;
    const verb = learner.held ? "Resume" : "Pause";
    const rejection = learner.last_rejection && `rejected: ${learner.last_rejection.reason}`;
    this.chip.className = `chip ${learner.cause === "crashed" ? "bad" : TONES[learner.state]}`;
    setText(this.chip, learner.state);
    setText(this.place, [learner.region, learner.host].filter(Boolean).join(" · "));
    FIGURES.forEach(([field, format], index) => setText(this.figures[index], format(learner[field])));
    const notes = [learner.detail, learner.slow_path && "on the slow path", learner.problem, learner.guarded, rejection];
    setText(this.note, notes.filter(Boolean).join("; "));
    this.weight.show(learner.weight, rights.admin);
    this.button.disabled = !rights.admin || (finished && !learner.held);
    setText(this.button, verb);
    this.button.setAttribute("aria-label", `${verb} ${learner.name}`);
  }
}

function filter() {
  const wanted = $("#filter").value.trim().toLowerCase();
  for (const { node, learner } of rows.values()) {
    const matches = [learner.name, learner.state, learner.region, learner.host].some((text) => text.toLowerCase().includes(wanted));
    node.hidden = only ? learner.name !== only : !matches && !node.contains(document.activeElement);
  }
}

$("#filter").addEventListener("input", filter);

export function showLearners({ learners, state }, name) {
  only = name;
  const names = new Set(learners.map((learner) => learner.name));
  for (const [known, row] of rows) {
    if (names.has(known)) continue;
    row.node.remove();
    rows.delete(known);
  }
  const body = $("#learners tbody");
  learners.forEach((learner, index) => {
    if (!rows.has(learner.name)) {
      rows.set(learner.name, new Row(learner.name));
      body.insertBefore(rows.get(learner.name).node, body.children[index] ?? null);
    }
    rows.get(learner.name).update(learner, state === "finished");
  });
  filter();
  const census = Object.keys(TONES).map((kind) => [learners.filter((one) => one.state === kind).length, kind]);
  setText($("#census"), census.filter(([number]) => number).map((pair) => pair.join(" ")).join(", "));
}
