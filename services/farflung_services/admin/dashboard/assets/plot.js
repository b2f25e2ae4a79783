// One curve's plot, drawn by uPlot, with a line for each source and a mark for each event.

import { $, bytes, count, dated, html, percent, setText } from "./dom.js";
import { EVENT_TONES } from "./events.js";
import { addGestures } from "./gestures.js";

const HEIGHT = 170;
const NEAR_PX = 5;
const MARK_PX = 10;
const MOST_RULES = 12;
const TONES = ["bad", "fair", "good", "quiet"];
const RETURNS = ["resumed", "joined", "returned"];
const COLOURS = ["#e07b39", "#3aa675", "#b466d6", "#d6557f", "#a39420", "#2ea3b5", "#8a7663", "#7d86e8", "#5f9e1f"];
const perSecond = (value) => `${bytes(value)}/s`;
const plain = (value) => (Math.abs(value) >= 1e4 ? count(value) : String(Number(value.toPrecision(4))));
export const BUILT_IN = {
  loss: ["Training loss", plain, false],
  tokens_per_s: ["Tokens a second", count, true],
  useful: ["Work that merged", percent, true],
  learners: ["Learners training", plain, true],
  bytes_up_per_s: ["Uploads", perSecond, true],
  bytes_down_per_s: ["Downloads", perSecond, true],
};

// A canvas knows neither variables nor light-dark(), so an element works the colour out.
function colour(variable) {
  const probe = $("#span");
  probe.style.color = `var(--${variable})`;
  const found = getComputedStyle(probe).color;
  probe.style.color = "";
  return found;
}

const colours = new Map(JSON.parse(localStorage.colours ?? "[]"));

// A source keeps its colour from plot to plot and from visit to visit, unless another on the page has it.
export function giveColours(sources) {
  const present = [...new Set(sources)].filter((source) => source !== "run").sort();
  const uses = COLOURS.map(() => 0);
  const waiting = present.filter((source) => !colours.has(source) || (uses[colours.get(source)]++ && present.length <= COLOURS.length));
  for (const source of waiting) {
    const rarest = uses.indexOf(Math.min(...uses));
    colours.set(source, rarest);
    uses[rarest]++;
  }
  if (waiting.length) localStorage.colours = JSON.stringify([...colours].slice(-500));
}

// A learner's line breaks where it was paused or away.
export function points(curve, axis, events) {
  const returns = events.filter(({ kind, learner }) => learner === curve.source && RETURNS.includes(kind));
  const byPlace = new Map(curve.value.map((value, n) => [curve[axis][n], value]));
  for (const { time } of returns) {
    const next = curve.time.findIndex((other) => other >= time - 1);
    const gap = next > 0 && (curve[axis][next - 1] + curve[axis][next]) / 2;
    if (gap && !byPlace.has(gap)) byPlace.set(gap, null);
  }
  const places = [...byPlace.keys()].sort((a, b) => a - b);
  return [places, places.map((place) => byPlace.get(place))];
}

// With as many digits as it takes to tell them apart.
export function labels(ticks, format) {
  let found = ticks.map((tick) => format(tick));
  for (let digits = 4; new Set(found).size < ticks.length && digits < 17; digits++) {
    const style = { notation: "compact", maximumSignificantDigits: digits, style: format === percent ? "percent" : "decimal" };
    found = ticks.map((tick) => (format === perSecond ? `${bytes(tick, digits)}/s` : tick.toLocaleString("en", style)));
  }
  return found;
}

export class Plot {
  constructor(name, zoom) {
    [this.title, this.format, this.fromZero] = Object.hasOwn(BUILT_IN, name) ? BUILT_IN[name] : [name, plain, false];
    this.zoom = zoom;
    this.holder = html("div", { role: "img", tabindex: 0 });
    this.note = html("p", { class: "quiet", "aria-live": "polite" });
    addGestures(this.holder, this);
    this.node = html("figure", {}, html("h3", {}, this.title), this.holder, this.note);
    new ResizeObserver(() => this.chart?.setSize(this.size())).observe(this.node);
  }

  get width() {
    return this.chart.over.clientWidth;
  }

  point(left) {
    this.chart.setCursor({ left, top: HEIGHT / 2 });
    const { data, cursor, series } = this.chart;
    const values = series.flatMap(({ label, value }, n) => {
      const found = data[n][cursor.idxs[n] ?? cursor.idx];
      return Number.isFinite(found) ? [`${label} ${value(this.chart, found)}`] : [];
    });
    setText(this.note, [values.join(", "), this.note.textContent].filter(Boolean).join("; "));
  }

  size() {
    return { width: this.node.clientWidth, height: HEIGHT };
  }

  show(curves, axis, events) {
    this.marks = events.filter((event) => Number.isFinite(event[axis])).map((event) => ({ ...event, at: event[axis] }));
    const lines = curves.map((curve) => points(curve, axis, events));
    const [first, last] = [lines[0][1][0], lines[0][1].at(-1)];
    const course = first === undefined ? "nothing" : `from ${this.format(first)} to ${this.format(last)}`;
    this.holder.setAttribute("aria-label", `${this.title}: ${course}`);
    const data = uPlot.join(lines);
    const form = JSON.stringify([axis, curves.map(({ source }) => [source, colours.get(source)]), colour("ink")]);
    if (form === this.form) return this.chart.setData(data);
    this.chart?.destroy();
    [this.form, this.chart] = [form, new uPlot(this.options(curves, axis), data, this.holder)];
  }

  options(curves, axis) {
    const known = (format) => (_, value) => (value === null ? "–" : format(value));
    const style = { stroke: colour("quiet"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    const tones = Object.fromEntries(TONES.map((tone) => [tone, colour(tone)]));
    const ofAll = ({ source }) => ["run", "evaluator"].includes(source) || curves.length === 1;
    const line = (curve) => ({
      label: curve.source,
      stroke: curve.source === "run" ? colour("done") : COLOURS[colours.get(curve.source)],
      width: ofAll(curve) ? 2 : 1,
      value: known(this.format),
      points: { show: (_, __, from, to) => to - from < 40, size: 4 },
    });
    const byTokens = axis === "tokens";
    return {
      ...this.size(),
      cursor: { drag: { setScale: false }, y: false },
      scales: { x: { time: !byTokens }, y: { range: (_, low, high) => this.range(low, high) } },
      series: [{ label: axis, value: known(byTokens ? count : dated) }, ...curves.map(line)],
      axes: [
        { ...style, space: 80, ...(byTokens && { size: 28, values: (_, ticks) => labels(ticks, count) }) },
        {
          ...style,
          size: (_, texts) => Math.max(66, 12 + 7 * Math.max(0, ...(texts ?? []).map(({ length }) => length))),
          values: (_, ticks) => labels(ticks, this.format),
        },
      ],
      hooks: {
        draw: [(chart) => this.drawMarks(chart, tones)],
        setCursor: [(chart) => this.explain(chart)],
        setSelect: [() => this.select()],
      },
    };
  }

  range(low, high) {
    if (low === null) return [0, 1];
    const margin = 0.06 * (high - low) || 0.05 * Math.abs(high) || 1;
    return [low < 0 ? low - margin : this.fromZero ? 0 : Math.max(0, low - margin), high + margin];
  }

  // Events that are close together share the mark of the gravest. Only a few marks get a rule across the plot.
  drawMarks(chart, tones) {
    const { ctx, bbox } = chart;
    const gravest = new Map();
    for (const { at, kind } of this.marks) {
      const [x, rank] = [chart.valToPos(at, "x", true), TONES.indexOf(EVENT_TONES[kind] ?? "quiet")];
      const slot = Math.round(x / (MARK_PX * uPlot.pxRatio));
      if (x >= bbox.left && x <= bbox.left + bbox.width && !(gravest.get(slot)?.rank <= rank)) gravest.set(slot, { x, rank });
    }
    ctx.save();
    for (const { x, rank } of gravest.values()) {
      ctx.fillStyle = tones[TONES[rank]];
      ctx.globalAlpha = 0.25;
      if (gravest.size <= MOST_RULES) ctx.fillRect(x, bbox.top, uPlot.pxRatio, bbox.height);
      ctx.globalAlpha = 1;
      ctx.fillRect(x - 2 * uPlot.pxRatio, bbox.top - 6 * uPlot.pxRatio, 5 * uPlot.pxRatio, 5 * uPlot.pxRatio);
    }
    ctx.restore();
  }

  explain(chart) {
    const near = this.marks.filter(({ at }) => chart.cursor.left >= 0 && Math.abs(chart.valToPos(at, "x") - chart.cursor.left) <= NEAR_PX);
    setText(this.note, near.slice(0, 3).map(({ message }) => message).join("; "));
  }

  select() {
    const { chart } = this;
    const { left, width } = chart.select;
    if (width > NEAR_PX) this.zoom.to(chart.posToVal(left, "x"), chart.posToVal(left + width, "x"));
    chart.setSelect({ width: 0, height: 0 }, false);
  }
}
