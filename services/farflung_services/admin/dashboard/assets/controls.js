// The controls of the whole run.

import { act } from "./client.js";
import { $, html, setField } from "./dom.js";

const fields = [...document.querySelectorAll("#settings input")];

function onSubmit(selector, handle) {
  $(selector).addEventListener("submit", (event) => {
    event.preventDefault();
    handle(Object.fromEntries(new FormData(event.target)));
  });
}

onSubmit("#settings", async () => {
  // Only what was typed is sent, so that another operator's change to the rest is not undone.
  const edited = fields.filter((field) => field.value !== field.defaultValue);
  if (edited.length && (await act("PATCH", "settings", Object.fromEntries(edited.map((f) => [f.name, f.value]))))) {
    for (const field of edited) field.defaultValue = field.value;
  }
});

onSubmit("#checkpoint", async (body) => {
  if (await act("POST", "checkpoints", body)) $("#checkpoint").reset();
});

onSubmit("#rollback", (body) => {
  if (confirm(`Return the run to ${body.name}? The training since then is undone.`)) act("POST", "rollback", body);
});

$("#stop").addEventListener("click", () => {
  if (confirm("Stop the run? Every learner sends its last work and exits.")) act("POST", "stop");
});

export function showControls({ settings, checkpoints }) {
  for (const field of fields) setField(field, settings[field.name]);
  const select = $("#rollback select");
  const names = checkpoints.map((checkpoint) => checkpoint.name);
  if (String(names) === String([...select.options].map((option) => option.value))) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => html("option", {}, name)));
  if (names.includes(chosen)) select.value = chosen;
}
