// One curve's plot, drawn by uPlot, with a line for each source and a mark for each event.

import { $, bytes, count, dated, html, percent, setText } from "./dom.js";
import { EVENT_TONES } from "./events.js";

const HEIGHT = 170;
const NEAR_PX = 5;
const COLOURS = ["#e07b39", "#3aa675", "#b466d6", "#d6557f", "#a39420", "#2ea3b5", "#8a7663", "#7d86e8"];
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

// Against tokens, what a rollback undid is left out, since the run has passed those tokens again.
function points(curve, axis, events) {
  const rollbacks = axis === "tokens" ? events.filter(({ kind }) => kind === "rollback") : [];
  const undone = (n) => rollbacks.some(({ time, tokens }) => curve.time[n] < time && curve.tokens[n] > tokens);
  const byPlace = new Map(curve.value.flatMap((value, n) => (undone(n) ? [] : [[curve[axis][n], value]])));
  const places = [...byPlace.keys()].sort((a, b) => a - b);
  return [places, places.map((place) => byPlace.get(place))];
}

export class Plot {
  constructor(name, zoom) {
    [this.title, this.format, this.fromZero] = Object.hasOwn(BUILT_IN, name) ? BUILT_IN[name] : [name, plain, false];
    this.zoom = zoom;
    this.holder = html("div", { role: "img" });
    this.note = html("p", { class: "quiet" });
    this.node = html("figure", {}, html("h3", {}, this.title), this.holder, this.note);
    new ResizeObserver(() => this.chart?.setSize(this.size())).observe(this.node);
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
    const form = JSON.stringify([axis, curves.map(({ source }) => source), colour("ink")]);
    if (form === this.form) return this.chart.setData(data);
    this.chart?.destroy();
    [this.form, this.chart] = [form, new uPlot(this.options(curves, axis), data, this.holder)];
  }

  options(curves, axis) {
    const known = (format) => (_, value) => (value === null ? "–" : format(value));
    const style = { stroke: colour("quiet"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    const tones = Object.fromEntries(["bad", "fair", "good", "quiet"].map((tone) => [tone, colour(tone)]));
    const ofAll = ({ source }) => ["run", "evaluator"].includes(source) || curves.length === 1;
    const line = (curve, number) => ({
      label: curve.source,
      stroke: ofAll(curve) && !number ? colour("done") : COLOURS[(number || 1) % COLOURS.length],
      width: ofAll(curve) ? 2 : 1,
      spanGaps: true,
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
        { ...style, space: 70, ...(byTokens && { size: 28, values: (_, ticks) => ticks.map(count) }) },
        { ...style, size: 66, values: (_, ticks) => ticks.map(this.format) },
      ],
      hooks: {
        draw: [(chart) => this.drawMarks(chart, tones)],
        setCursor: [(chart) => this.explain(chart)],
        setSelect: [(chart) => this.select(chart)],
      },
    };
  }

  range(low, high) {
    if (low === null) return [0, 1];
    const margin = 0.06 * (high - low) || 0.05 * Math.abs(high) || 1;
    return [low < 0 ? low - margin : this.fromZero ? 0 : Math.max(0, low - margin), high + margin];
  }

  drawMarks(chart, tones) {
    const { ctx, bbox } = chart;
    ctx.save();
    for (const { at, kind } of this.marks) {
      const x = chart.valToPos(at, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.fillStyle = tones[EVENT_TONES[kind] ?? "quiet"];
      ctx.globalAlpha = 0.25;
      ctx.fillRect(x, bbox.top, uPlot.pxRatio, bbox.height);
      ctx.globalAlpha = 1;
      ctx.fillRect(x - 2 * uPlot.pxRatio, bbox.top, 5 * uPlot.pxRatio, 5 * uPlot.pxRatio);
    }
    ctx.restore();
  }

  explain(chart) {
    const near = this.marks.filter(({ at }) => chart.cursor.left >= 0 && Math.abs(chart.valToPos(at, "x") - chart.cursor.left) <= NEAR_PX);
    setText(this.note, near.slice(0, 3).map(({ message }) => message).join("; "));
  }

  select(chart) {
    const { left, width } = chart.select;
    if (width > NEAR_PX) this.zoom(chart.posToVal(left, "x"), chart.posToVal(left + width, "x"));
    chart.setSelect({ width: 0, height: 0 }, false);
  }
}
