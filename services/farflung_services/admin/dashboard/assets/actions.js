// Changing the run: what every control has in common, and the reply that follows.

import { call } from "./client.js";
import { $, html, setText } from "./dom.js";

const SHOWN_MS = { good: 6000, fair: 15000 };
const DOUBLE_CLICK_MS = 500;
let replyTimer;
let shown = null;

export const rights = { admin: false };

function show(message, warnings, tone) {
  shown = { message, warnings, tone, confirmed: shown?.message === message ? shown.confirmed : new Set() };
  setText($("#reply"), [message, ...warnings.map((warning) => `Warning: ${warning}`)].join("\n"));
  $("#reply").className = tone;
  clearTimeout(replyTimer);
  if (SHOWN_MS[tone]) replyTimer = setTimeout(dismissReply, SHOWN_MS[tone]);
}

export function dismissReply() {
  shown = null;
  $("#reply").textContent = "";
}

// A warning that the status has also given goes when the status drops it.
export function reviseReply(status) {
  if (!shown?.warnings.length) return;
  const current = new Set(status.warnings.map((warning) => warning.message));
  const kept = shown.warnings.filter((warning) => current.has(warning) || !shown.confirmed.has(warning));
  for (const warning of current) shown.confirmed.add(warning);
  if (kept.length < shown.warnings.length) show(shown.message, kept, kept.length ? "fair" : "good");
}

// Makes a change, shows what came of it, and returns whether it holds. A failure stays until it is dismissed.
export async function act(method, path, body) {
  try {
    const { message, warnings } = await call(method, path, body);
    show(message, warnings, warnings.length ? "fair" : "good");
    return true;
  } catch (error) {
    show(`${error.status < 500 ? "Refused" : "Not confirmed"}: ${error.message}`, [], "bad");
    return false;
  } finally {
    dispatchEvent(new Event("acted"));
  }
}

// One gesture is one action, however many clicks or repeats of a key it makes.
export function once(node, type, handle) {
  let busy = false;
  let clickedAt = -Infinity;
  node.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  node.addEventListener(type, async (event) => {
    event.preventDefault();
    const again = event.detail > 1 || (event.detail === 1 && event.timeStamp - clickedAt < DOUBLE_CLICK_MS);
    if (event.detail) clickedAt = event.timeStamp;
    if (busy || again) return;
    busy = true;
    await handle(event);
    busy = false;
  });
}

// A field that shows one live value. What is typed in it lasts until it is sent, refused or left, and goes out alone.
export class LiveField {
  constructor(attributes, buttonText, buttonLabel, send) {
    this.input = html("input", { required: "", ...attributes });
    this.button = html("button", { "aria-label": buttonLabel }, buttonText);
    this.form = html("form", {}, this.input, this.button);
    this.live = "";
    this.input.addEventListener("input", () => this.mark(true));
    this.input.addEventListener("keydown", (event) => event.key === "Escape" && this.revert());
    this.button.addEventListener("mousedown", (event) => event.preventDefault()); // Safari would focus neither
    this.form.addEventListener("focusout", ({ relatedTarget }) => {
      if (document.hasFocus() && !this.form.contains(relatedTarget)) this.revert();
    });
    once(this.form, "submit", async () => {
      if (!this.edited) return;
      const typed = this.input.value;
      if (await send(this.input)) this.live = typed;
      if (this.input.value === typed) this.revert();
    });
  }

  mark(edited) {
    this.edited = edited;
    this.input.classList.toggle("edited", edited);
  }

  revert() {
    this.mark(false);
    if (this.input.value !== this.live) this.input.value = this.live;
  }

  show(value, enabled) {
    this.live = String(value);
    this.input.disabled = this.button.disabled = !enabled;
    if (!this.edited) this.revert();
  }
}
