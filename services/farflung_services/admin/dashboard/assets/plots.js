// Loss and throughput. The service keeps no series, so the tab collects its own, and thins them as they grow.

import { $, clock, count, html, svg } from "./dom.js";

const MAX_SAMPLES = 1200;
const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [130, 48, 8, 8, 20];
const SEED_ROUNDS = 8;
let kept = JSON.parse(sessionStorage.series ?? "{}");

// The commits hold token counts, so the throughput has a past even in a new tab.
function throughputOf(rounds) {
  return rounds.slice(SEED_ROUNDS).flatMap((round, index) => {
    const speed = (round.tokens - rounds[index].tokens) / (round.time - rounds[index].time);
    return speed >= 0 && Number.isFinite(speed) ? [[round.time, null, speed]] : [];
  });
}

export function showPlots(status, timeline) {
  if (kept.run !== status.run) kept = { run: status.run, samples: throughputOf(timeline.rounds) };
  if (status.tokens && status.state !== "finished") kept.samples.push([status.time, status.loss, status.tokens_per_s]);
  if (kept.samples.length > MAX_SAMPLES) kept.samples = kept.samples.filter((_, index) => index % 2 === 0);
  sessionStorage.series = JSON.stringify(kept);
  plot($("#loss"), "Training loss", 1, (value) => String(Number(value.toPrecision(3))), false);
  plot($("#throughput"), "Tokens a second", 2, count, true);
}

function plot(holder, title, column, format, fromZero) {
  const all = kept.samples.map((sample) => [sample[0], sample[column]]);
  const known = all.filter(([, value]) => value !== null);
  if (known.length < 2) return holder.replaceChildren(html("p", { class: "quiet" }, "Waiting for two samples."));
  const width = holder.clientWidth;
  const values = known.map(([, value]) => value);
  const [start, end] = [known[0][0], all.at(-1)[0]];
  const margin = 0.05 * (Math.max(...values) - Math.min(...values)) || 0.05 * Math.abs(values[0]) || 1;
  const [low, high] = [fromZero ? 0 : Math.min(...values) - margin, Math.max(...values) + margin];
  const x = (time) => LEFT + ((width - LEFT - RIGHT) * (time - start)) / (end - start || 1);
  const y = (value) => TOP + ((HEIGHT - TOP - BOTTOM) * (high - value)) / (high - low);
  const label = `${title}: from ${format(values[0])} to ${format(values.at(-1))}`;
  const drawing = svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label });
  for (const level of [low, (low + high) / 2, high]) {
    drawing.append(svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }));
    drawing.append(svg("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, format(level)));
  }
  const line = all.map(([time, value], index) => {
    const joined = index > 0 && all[index - 1][1] !== null;
    return value === null ? "" : `${joined ? "L" : "M"}${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
  });
  drawing.append(
    svg("path", { d: line.join("") }),
    svg("text", { x: LEFT, y: HEIGHT - 2 }, clock(start)),
    svg("text", { x: width - RIGHT, y: HEIGHT - 2, "text-anchor": "end" }, clock(end)),
  );
  holder.replaceChildren(drawing);
}
