// The run's curves over the span in view. Zooming asks the service again, which answers with finer points.

import { read } from "./client.js";
import { $, dated, setText } from "./dom.js";
import { BUILT_IN, Plot } from "./plot.js";

const MOST_PLOTS = 36;
const plots = new Map();
let shown = { curves: [], events: [] };
let latest = 0;
export const view = { since: null, until: null, learner: null };

function look(since, until) {
  Object.assign(view, { since, until });
  dispatchEvent(new Event("viewed"));
}

function zoom(from, to) {
  const axis = $("#axis").value;
  const times = shown.curves.flatMap((curve) => curve.time.filter((_, n) => from <= curve[axis][n] && curve[axis][n] <= to));
  times.sort((a, b) => a - b);
  if (axis === "time") look(from, to);
  else if (times.length > 1) look(times[0] - 0.001, times.at(-1) + 0.001);
}

// An event that does not say its tokens stands where the run was at the time.
function placed({ curves, events }) {
  const longest = curves.reduce((best, one) => (one.time.length > best.time.length ? one : best), curves[0]);
  const tokensAt = (time) => longest?.tokens[Math.max(0, longest.time.findLastIndex((other) => other <= time))];
  return events.map((event) => ({ ...event, tokens: event.tokens ?? (event.kind === "rollback" ? 0 : tokensAt(event.time)) }));
}

// What an evaluator measured comes first, then the built-in curves, then the scripts' own.
function byName(curves) {
  const rank = ({ source }) => ["evaluator", "run", source].indexOf(source);
  const groups = Map.groupBy(curves.toSorted((a, b) => rank(a) - rank(b)), ({ name }) => name);
  const builtIn = Object.keys(BUILT_IN);
  const order = ([name, [first]]) => (rank(first) ? [...builtIn, name].indexOf(name) : -1);
  return [...groups].sort((a, b) => order(a) - order(b));
}

export function drawCurves() {
  const all = byName(shown.curves);
  const groups = new Map(all.slice(0, MOST_PLOTS));
  for (const [name, plot] of plots) {
    if (groups.has(name)) continue;
    plot.chart?.destroy();
    plots.delete(name);
  }
  for (const name of groups.keys()) if (!plots.has(name)) plots.set(name, new Plot(name, zoom));
  const nodes = [...groups.keys()].map((name) => plots.get(name).node);
  const present = $("#curves").children;
  if (nodes.length !== present.length || nodes.some((node, n) => node !== present[n])) $("#curves").replaceChildren(...nodes);
  const events = placed(shown);
  for (const [name, curves] of groups) plots.get(name).show(curves, $("#axis").value, events);
  const notes = [
    all.length ? "Drag across a plot to zoom. Marks are events." : "There are no points in this span.",
    shown.more_learners && "Some learners are left out; each has its own page.",
    all.length > MOST_PLOTS && `${all.length - MOST_PLOTS} more curves are in \`farflung metrics\`.`,
  ];
  setText($("#curves-note"), notes.filter(Boolean).join(" "));
  const ends = shown.curves.flatMap(({ time }) => [time[0], time.at(-1)]).sort((a, b) => a - b);
  setText($("#span"), ends.length ? `${dated(ends[0])} to ${dated(ends.at(-1))}` : "");
}

export async function refreshCurves() {
  const mine = ++latest;
  const span = await read("curves", { ...view, points: 500 });
  if (mine === latest) {
    shown = span;
    drawCurves();
  }
  return shown;
}

$("#axis").value = localStorage.axis ?? "tokens";
$("#axis").addEventListener("change", () => {
  localStorage.axis = $("#axis").value;
  drawCurves();
});
for (const button of document.querySelectorAll("#view button")) {
  button.addEventListener("click", () => {
    const ends = shown.curves.map(({ time }) => time.at(-1));
    const end = view.until === null && ends.length ? ends.reduce((a, b) => Math.max(a, b)) : Date.now() / 1000;
    look(button.dataset.seconds ? Math.max(0, end - button.dataset.seconds) : null, null);
  });
}
$("#curves").addEventListener("dblclick", () => look(null, null));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCurves);
