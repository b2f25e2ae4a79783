// Building and updating the page. Text only ever goes in as text nodes, so nothing in a run can become markup.

export const $ = (selector) => document.querySelector(selector);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Rewriting equal text would drop the user's selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const known = (format) => (value, ...rest) => (value === null || value === undefined ? "–" : format(value, ...rest));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = known((value) => compact.format(value));
export const decimal = known((value) => value.toFixed(3));
export const percent = known((value) => `${(100 * value).toFixed(1)}%`);
export const bytes = known((value, digits = 3) => {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(value) / 3)));
  return `${Number((value / 1000 ** power).toPrecision(digits))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});
export const duration = known((seconds) => {
  const [unit, scale] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, s]) => seconds >= 2 * s) ?? ["s", 1];
  return `${(seconds / scale).toFixed(scale === 1 ? 0 : 1)} ${unit}`;
});
export const clock = (unixSeconds) => new Date(1000 * unixSeconds).toLocaleTimeString("en-GB");
export const dated = (unixSeconds) =>
  `${new Date(1000 * unixSeconds).toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${clock(unixSeconds)}`;
export const listed = (names) => names.slice(0, 4).join(", ") + (names.length > 4 ? ` and ${names.length - 4} more` : "");

export function useSavedTheme() {
  if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
}
