// The controls of the whole run.

import { LiveField, act, once, rights } from "./actions.js";
import { $, html } from "./dom.js";

const LABELS = {
  quorum: "Quorum",
  grace: "Grace",
  sync_every: "H",
  outer_lr: "Outer rate",
  outer_momentum: "Momentum",
  total_tokens: "Token budget",
};

const fields = Object.entries(LABELS).map(([key, label]) => {
  const field = new LiveField({ name: key }, "Apply", `Apply ${key}`, ({ value }) => act("PATCH", "settings", { [key]: value }));
  field.form.prepend(html("label", {}, label, field.input));
  $("#settings").append(field.form);
  return [key, field];
});

once($("#stop"), "click", () => confirm("Stop the run? Every learner sends its last work and exits.") && act("POST", "stop"));

export function showControls({ settings, state, stopping }) {
  for (const [key, field] of fields) field.show(settings[key] ?? "none", rights.admin);
  $("#stop").disabled = !rights.admin || state === "finished" || stopping;
}
