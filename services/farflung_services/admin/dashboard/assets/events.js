// The list of events, and the audit log.

import { read } from "./client.js";
import { $, dated, html } from "./dom.js";

const PAGE = 100;
export const EVENT_TONES = {
  ...Object.fromEntries(["lost", "stalled", "rejected", "quarantined", "outage", "problem", "not finite"].map((kind) => [kind, "bad"])),
  ...Object.fromEntries(["rollback", "takeover", "paused", "setting", "weight"].map((kind) => [kind, "fair"])),
  ...Object.fromEntries(["joined", "returned", "recovered", "resumed"].map((kind) => [kind, "good"])),
};
let wanted = PAGE;
let shown = "";
let latest = 0;

async function audit(most) {
  const entries = [];
  while (entries.length < most) {
    const page = await read("audit", { limit: PAGE, before: entries.at(-1)?.position });
    entries.push(...page);
    if (page.length < PAGE) break;
  }
  return entries.map(({ time, action, name, weight, settings, author, reason }) => {
    const what = [name, weight, ...Object.entries(settings).map((pair) => pair.join("="))].filter((word) => word || word === 0);
    return { time, kind: action, message: [...what, `by ${author}`, reason && `(${reason})`].join(" ") };
  });
}

// `span` is what the curves were drawn from. It holds the newest events, which spares a request.
export async function refreshEvents(span, view) {
  const mine = ++latest;
  let entries = span.events.toReversed();
  if ($("#record").value === "audit" && !view.learner) entries = await audit(wanted + 1);
  else if (span.more_events && wanted > PAGE) entries = (await read("events", { ...view, limit: wanted + 1 })).reverse();
  if (mine !== latest) return;
  $("#older").hidden = entries.length <= wanted && !(span.more_events && wanted === PAGE);
  entries = entries.slice(0, wanted);
  if (shown === (shown = JSON.stringify([entries, view.learner]))) return;
  const line = ({ time, kind, message, cause, detail }) => {
    const chip = html("span", { class: `chip ${EVENT_TONES[cause === "crashed" ? "lost" : kind] ?? ""}` }, cause ?? kind);
    const more = detail ? html("details", view.learner ? { open: "" } : {}, html("summary", {}, "Its last lines"), html("pre", {}, detail)) : "";
    return html("li", {}, html("time", {}, dated(time)), chip, " ", message, more);
  };
  $("#events").replaceChildren(...(entries.length ? entries.map(line) : [html("li", { class: "quiet" }, "Nothing in this span.")]));
}

function list(most) {
  wanted = most;
  dispatchEvent(new Event("viewed"));
}

$("#older").addEventListener("click", () => list(4 * wanted));
$("#record").addEventListener("change", () => list(PAGE));
