// The timeline of past rounds, and the open ones.

import { $, clock, dated, html, listed, setText, svg } from "./dom.js";

const COLUMNS = 64;
const DENSE_ROWS = 12;
// Each outcome has a shape as well as a colour.
const MARKS = {
  m: ["merged", "m.08 .1h.84v.8h-.84z"],
  l: ["late", "m.08 .5h.84v.4h-.84z"],
  r: ["rejected", "m.5 .05l.46 .45l-.46 .45l-.46 -.45z"],
  a: ["absent", "m.08 .8h.84v.1h-.84z"],
};

function strip(marks, columns) {
  const drawing = svg("svg", { viewBox: `0 0 ${columns} 1`, preserveAspectRatio: "none" });
  const totals = [];
  for (const [letter, [outcome, shape]] of Object.entries(MARKS)) {
    const places = [...marks.padStart(columns, ".")].flatMap((mark, x) => (mark === letter ? [x] : []));
    if (!places.length) continue;
    drawing.append(svg("path", { class: outcome, d: places.map((x) => `M${x} 0${shape}`).join("") }));
    totals.push(`${places.length} ${outcome}`);
  }
  return [drawing, totals.join(", ") || "no recent rounds"];
}

$("#legend").append(...Object.entries(MARKS).map(([letter, [name]]) => html("li", {}, strip(letter, 1)[0], name)));

export function showTimeline({ rounds, marks }, learners) {
  const rows = new Map(learners.filter((one) => one.state !== "left").map((one) => [one.name, ""]));
  for (const [name, row] of Object.entries(marks)) rows.set(name, row);
  // Those who often miss come first, so that they are in sight among hundreds.
  const troubled = (row) => Number(row.replace(/[m.]/g, "").length > row.length / 8);
  const ordered = [...rows].sort((a, b) => troubled(b[1]) - troubled(a[1]));
  $("#timeline").classList.toggle("dense", ordered.length > DENSE_ROWS);
  $("#timeline").replaceChildren(
    ...ordered.map(([name, row]) => {
      const [drawing, totals] = strip(row, COLUMNS);
      const label = `${name}: ${totals}`;
      return html("div", { role: "img", "aria-label": label, title: label }, html("span", {}, name), drawing);
    }),
  );
  setText($("#timeline-start"), rounds.length ? `${rounds.length} rounds since ${dated(rounds[0].time)}` : "No round yet");
  setText($("#timeline-end"), rounds.length ? `newest, at ${clock(rounds.at(-1).time)}` : "");
}

function openRound(fragment) {
  const { index, version, phase, answered, missing, grace_s: grace, grace_left_s: left } = fragment;
  const stuck = fragment.blocked || phase === "unowned";
  const tone = stuck ? "bad" : ({ grace: "fair", called: "done", merging: "good" }[phase] ?? "");
  const heading = html("p", {}, html("b", {}, `Fragment ${index}`), html("span", { class: "quiet" }, `v${version}`));
  heading.append(html("span", { class: `chip ${tone}` }, phase));
  if (left !== null) {
    const label = `${left.toFixed(2)} s of ${grace.toFixed(2)} s left`;
    heading.append(html("progress", { value: left, max: grace || 1, "aria-label": "Grace window" }), label);
  }
  const facts = [fragment.reason.replace(/^fragment \d+('s)? /, "")];
  if (answered.length) facts.push(`answered: ${listed(answered)}`);
  if (missing.length) facts.push(`missing: ${listed(missing)}`);
  return html("div", {}, heading, html("p", { class: "quiet" }, facts.join(" · ")));
}

export function showRounds({ fragments }) {
  const none = html("p", { class: "quiet" }, "The first learner to join sets the fragments.");
  $("#rounds").replaceChildren(...(fragments.length ? fragments.map(openRound) : [none]));
}
