// The learner table. Rows are updated in place, so that a refresh takes neither the focus nor what is being typed.

import { act } from "./client.js";
import { $, bytes, count, decimal, html, percent, setField, setText } from "./dom.js";

const TONES = { active: "good", joining: "done", paused: "fair", quarantined: "bad", lost: "bad", left: "" };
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

class Row {
  constructor(name) {
    const path = `learners/${encodeURIComponent(name)}`;
    this.chip = html("span");
    this.region = html("td", { class: "words" });
    this.figures = FIGURES.map(() => html("td", { class: "number" }));
    this.note = html("td", { class: "words" });
    this.weight = html("input", { type: "number", min: 0, step: "any", required: "", "aria-label": `Weight of ${name}` });
    this.button = html("button", { type: "button" });
    const form = html("form", {}, this.weight, html("button", { "aria-label": `Set the weight of ${name}` }, "Set"));
    this.node = html("tr", {}, html("th", { scope: "row" }, name), html("td", {}, this.chip), this.region);
    this.node.append(...this.figures, this.note, html("td", {}, form), html("td", {}, this.button));
    this.button.addEventListener("click", () => act("POST", `${path}/${this.learner.held ? "resume" : "pause"}`));
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      if (await act("PUT", `${path}/weight`, { weight: this.weight.valueAsNumber })) {
        this.weight.defaultValue = this.weight.value;
      }
    });
  }

  update(learner) {
    this.learner = learner;
    const verb = learner.held ? "Resume" : "Pause";
    const rejection = learner.last_rejection && `rejected: ${learner.last_rejection.reason}`;
    this.chip.className = `chip ${TONES[learner.state]}`;
    setText(this.chip, learner.state);
    setText(this.region, (this.region.title = learner.region));
    FIGURES.forEach(([field, format], index) => setText(this.figures[index], format(learner[field])));
    setText(this.note, (this.note.title = [learner.detail, rejection].filter(Boolean).join("; ")));
    setField(this.weight, learner.weight);
    setText(this.button, verb);
    this.button.setAttribute("aria-label", `${verb} ${learner.name}`);
  }
}

function filter() {
  const wanted = $("#filter").value.trim().toLowerCase();
  for (const { node, learner } of rows.values()) {
    const matches = [learner.name, learner.state, learner.region].some((text) => text.toLowerCase().includes(wanted));
    node.hidden = !matches && !node.contains(document.activeElement);
  }
}

$("#filter").addEventListener("input", filter);

export function showLearners(learners) {
  const names = new Set(learners.map((learner) => learner.name));
  for (const [name, row] of rows) {
    if (names.has(name)) continue;
    row.node.remove();
    rows.delete(name);
  }
  const body = $("#learners tbody");
  learners.forEach((learner, index) => {
    if (!rows.has(learner.name)) {
      rows.set(learner.name, new Row(learner.name));
      body.insertBefore(rows.get(learner.name).node, body.children[index] ?? null);
    }
    rows.get(learner.name).update(learner);
  });
  filter();
  const census = Object.keys(TONES).map((state) => [learners.filter((one) => one.state === state).length, state]);
  setText($("#census"), census.filter(([number]) => number).map((pair) => pair.join(" ")).join(", "));
}
