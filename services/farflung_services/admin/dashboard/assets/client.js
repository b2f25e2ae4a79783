// Calls to the admin API. The token lasts as long as the tab, and travels in a header alone.

import { $ } from "./dom.js";

const TIMEOUT_MS = 10000;
const REPLY_SHOWN_MS = 6000;
let replyTimer;

export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
}

export async function call(method, path, body) {
  const response = await fetch(`v1/${path}`, {
    method,
    headers: { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Error("the admin service does not answer");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw Object.assign(new Error(reply?.detail ?? `the admin service answered ${response.status}`), {
    status: response.status,
  });
}

// Makes a change, shows what came of it, and returns whether it holds. Bad news stays until it is dismissed.
export async function act(method, path, body) {
  const show = (text, tone) => {
    Object.assign($("#reply"), { textContent: text, className: tone });
    clearTimeout(replyTimer);
    if (tone === "good") replyTimer = setTimeout(dismissReply, REPLY_SHOWN_MS);
  };
  try {
    const { message, warnings } = await call(method, path, body);
    show([message, ...warnings.map((warning) => `Warning: ${warning}`)].join("\n"), warnings.length ? "fair" : "good");
    dispatchEvent(new Event("acted"));
    return true;
  } catch (error) {
    show(`${error.status < 500 ? "Refused" : "Not confirmed"}: ${error.message}`, "bad");
    return false;
  }
}

export function dismissReply() {
  $("#reply").textContent = "";
}
