// The checkpoints: their list, pinning, unpinning and rolling back.

import { act, once, rights } from "./actions.js";
import { read } from "./client.js";
import { $, count, dated, decimal, html } from "./dom.js";

const picker = $("#rollback select");
let listed = [];
let shownFor = "";
let ended = false;
let chosen = null;

const described = ({ name, time, tokens }) => `${name} · ${dated(time)} · ${count(tokens)} tokens`;

picker.addEventListener("change", () => (chosen = picker.value));

once($("#checkpoint"), "submit", async ({ target }) => {
  if (await act("POST", "checkpoints", { name: target.elements.name.value.trim() })) target.reset();
});

once($("#rollback"), "submit", async () => {
  const target = listed.find(({ name }) => name === picker.value);
  const reopens = ended ? " The run has ended, and this reopens it." : "";
  if (!confirm(`Return the run to ${described(target)}? The training since then is undone.${reopens}`)) return;
  if (await act("POST", "rollback", { name: target.name })) pick(null);
});

function pick(name) {
  chosen = listed.some((one) => one.name === name) ? name : null;
  picker.value = chosen ?? listed[0]?.name;
}

function row({ name, time, tokens, loss, evaluated, automatic, best }, metrics) {
  const unpin = html("button", { type: "button", "aria-label": `Unpin ${name}` }, "Unpin");
  unpin.disabled = !rights.admin;
  once(unpin, "click", () => confirm(`Unpin ${name}? Clean-up may then delete it.`) && act("DELETE", `checkpoints/${name}`));
  const score = (metric) => {
    const marks = { [`best:${metric}`]: "lowest", [`best:${metric}:max`]: "highest" };
    const chips = best.filter((alias) => Object.hasOwn(marks, alias)).map((alias) => html("span", { class: "chip good", title: alias }, marks[alias]));
    return [...chips, " ", Object.hasOwn(evaluated, metric) ? String(Number(evaluated[metric].toPrecision(5))) : "–"];
  };
  const figures = [[count(tokens)], ...metrics.map(score), [decimal(loss)]].map((parts) => html("td", { class: "number" }, ...parts));
  const kept = html("td", {}, !automatic ? "for good" : best.length ? "while best" : "for now");
  return html("tr", {}, html("th", { scope: "row" }, name), html("td", {}, dated(time)), ...figures, kept, html("td", {}, unpin));
}

export function enableCheckpoints(status) {
  ended = status.state === "finished" || status.stopping;
  for (const control of $("#checkpoint").elements) control.disabled = !rights.admin;
  for (const control of $("#rollback").elements) control.disabled = !rights.admin || !listed.length;
}

// The list is newest first. The picker follows the newest until someone chooses another.
export async function refreshCheckpoints(status) {
  const wanted = JSON.stringify([status.run, status.checkpoints, rights.admin, Math.floor(status.time / 15)]);
  if (wanted === shownFor) return;
  const fresh = status.checkpoints.length ? (await read("checkpoints")).reverse() : [];
  const changed = JSON.stringify(fresh) !== JSON.stringify(listed) || $("#checkpoints button")?.disabled === rights.admin;
  [listed, shownFor] = [fresh, wanted];
  if (changed) {
    const metrics = [...new Set(listed.flatMap(({ evaluated }) => Object.keys(evaluated)))].sort();
    const numbers = ["Tokens", ...metrics, "Training loss"].map((title) => html("th", { class: "number" }, title));
    const plain = (...titles) => titles.map((title) => html("th", {}, title));
    $("#checkpoints thead tr").replaceChildren(...plain("Name", "Time"), ...numbers, ...plain("Kept", "Control"));
    $("#checkpoints tbody").replaceChildren(...listed.map((one) => row(one, metrics)));
    picker.replaceChildren(...listed.map((one) => html("option", { value: one.name }, described(one))));
    pick(chosen);
  }
  enableCheckpoints(status);
}
