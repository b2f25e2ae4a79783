// The run's curves over the span in view. Zooming asks the service again, which answers with finer points.

import { look, view } from "./address.js";
import { read } from "./client.js";
import { $, dated, setText } from "./dom.js";
import { BUILT_IN, Plot, giveColours } from "./plot.js";

const MOST_PLOTS = 36;
const plots = new Map();
let shown = { curves: [], events: [] };
let latest = 0;

const byTime = () => $("#axis").value === "time";
const endsOf = ({ curves }) => curves.flatMap(({ time }) => [time[0], time.at(-1)]).sort((a, b) => a - b);

// The service takes a span of time, whichever the axis is.
function timesBetween(from, to) {
  const axis = $("#axis").value;
  if (axis === "time") return [from, to];
  const times = shown.curves.flatMap((curve) => curve.time.filter((_, n) => from <= curve[axis][n] && curve[axis][n] <= to));
  return times.sort((a, b) => a - b);
}

const zoom = {
  out: () => look(null, null),
  to(from, to) {
    const times = timesBetween(from, to);
    if (times.length > 1) look(times[0] - 0.001, times.at(-1) + 0.001);
  },
  by(factor, place) {
    const ends = endsOf(shown);
    const [since, until, middle] = [view.since ?? ends[0], view.until ?? ends.at(-1), timesBetween(place, place)[0]];
    const half = (factor * (until - since)) / 2;
    const start = factor < 1 ? Math.max(since, Math.min(middle - half, until - 2 * half)) : (since + until) / 2 - half;
    if (half > 0.5) look(start, start + 2 * half);
  },
};

// An event that does not say its tokens stands where the run was at the time.
function placed({ curves, events }) {
  const longest = curves.reduce((best, one) => (one.time.length > best.time.length ? one : best), curves[0]);
  const tokensAt = (time) => longest?.tokens[Math.max(0, longest.time.findLastIndex((other) => other <= time))];
  return events.map((event) => ({ ...event, tokens: event.tokens ?? tokensAt(event.time) }));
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
  giveColours(shown.curves.map(({ source }) => source));
  for (const [name, curves] of groups) plots.get(name).show(curves, $("#axis").value, events);
  const notes = [
    all.length ? "Drag across a plot to zoom, or use + − 0 and the arrow keys. Marks are events." : "There are no points in this span.",
    events.some(({ kind }) => kind === "rollback") && (byTime() ? "What a rollback undid is shown too." : "What a rollback undid is left out."),
    shown.more_learners && "Some learners are left out; each has its own page.",
    all.length > MOST_PLOTS && `${all.length - MOST_PLOTS} more curves are in \`farflung metrics\`.`,
  ];
  setText($("#curves-note"), notes.filter(Boolean).join(" "));
  const ends = endsOf(shown);
  setText($("#span"), ends.length ? `${dated(ends[0])} to ${dated(ends.at(-1))}` : "");
}

export async function refreshCurves() {
  const mine = ++latest;
  const span = await read("curves", { ...view, points: 500, undone: byTime() });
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
  dispatchEvent(new Event("viewed"));
});
for (const button of document.querySelectorAll("#view button")) {
  button.addEventListener("click", async () => {
    if (!button.dataset.seconds) return zoom.out();
    // Of the run, which may have ended long ago.
    const whole = await read("curves", { learner: view.learner, points: 2, undone: true }).catch(() => shown);
    look((endsOf(whole).at(-1) ?? Date.now() / 1000) - button.dataset.seconds, null);
  });
}
$("#curves").addEventListener("dblclick", zoom.out);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCurves);
