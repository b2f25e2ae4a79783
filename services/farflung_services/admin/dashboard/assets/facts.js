// The figures at the top of the page: the run's, or one learner's.

import { $, bytes, count, decimal, duration, html, listed, percent, setText } from "./dom.js";

function progress({ progress: share, total_tokens: budget, data }) {
  if (data?.epochs >= 0.001) return `${percent(share)}: epoch ${data.epoch.toFixed(2)} of ${Number(data.epochs.toFixed(2))}`;
  return budget ? `${percent(share)} of ${count(budget)}` : share === null ? "no budget" : percent(share);
}

export function showTiles(status) {
  const warmingUp = status.fragments.some(({ version }) => version < status.settings.warm_up_rounds);
  const heard = status.eligible !== null;
  const moved = (field) => bytes(status.learners.reduce((sum, learner) => sum + learner[field], 0));
  const tiles = [
    ["Tokens", count(status.tokens), progress(status)],
    ["Time to finish", duration(status.finishes_in_s), `at ${count(status.tokens_per_s)} tokens/s`],
    ["Quorum", String(status.quorum), `${status.eligible ?? "–"} eligible`],
    ["Goodput", percent(status.goodput), `${percent(status.useful)} of the work merged`],
    ["Effective H", count(status.effective_h), `${warmingUp ? "warming up" : "set"} to ${status.settings.sync_every}`],
    ["Rounds", count(status.rounds), heard ? `↑${moved("bytes_up")} ↓${moved("bytes_down")}` : ""],
    ["Last commit", duration(status.last_commit_s_ago), status.last_commit_s_ago === null ? "none yet" : "ago"],
    ["Synchronizers", heard ? String(status.synchronizers.length) : "–", listed(status.synchronizers.map((s) => s.name))],
  ];
  $("#tiles").replaceChildren(
    ...tiles.map(([title, value, note]) =>
      html("div", { class: "card" }, html("dt", {}, title), html("dd", {}, value), html("dd", { title: note }, note)),
    ),
  );
}

function factsOf(one) {
  if (!one) return [["State", "not among the run's recent learners"]];
  const lost = Object.entries(one.tokens_lost).map(([cause, tokens]) => `${count(tokens)} ${cause}`);
  return [
    ["State", [one.state, one.detail].filter(Boolean).join(": ")],
    ["Cause", one.cause],
    ["Slow path", one.slow_path],
    ["Host", one.host],
    ["Region", one.region],
    ["Starts", one.incarnation && String(one.incarnation)],
    ["Last heard", one.heard_s_ago !== null && `${duration(one.heard_s_ago)} ago`],
    ["Steps", count(one.steps)],
    ["Tokens", count(one.tokens)],
    ["Loss", decimal(one.loss)],
    ["Goodput", percent(one.goodput)],
    ["In flight", count(one.tokens_in_flight)],
    ["Lost", lost.join(", ")],
    ["Problem", one.problem],
    ["Guards", one.guarded],
    ["Last rejected as", one.last_rejection?.reason],
  ].filter(([, value]) => value);
}

export function showFacts(name, learners) {
  $("#learner").hidden = !name;
  for (const part of document.querySelectorAll(".of-run")) part.hidden = Boolean(name);
  if (!name) return;
  setText($("#learner-name"), name);
  const facts = factsOf(learners.find((one) => one.name === name));
  $("#facts").replaceChildren(...facts.map(([title, value]) => html("div", {}, html("dt", {}, title), html("dd", {}, value))));
}
