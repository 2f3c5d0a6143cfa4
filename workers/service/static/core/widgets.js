// What the views are made of.

import { h } from "./dom.js";
import { forThePage } from "./failure.js";
import { count } from "./format.js";
import { adjust, href, route } from "./route.js";

const FIRST_ROWS = 100;
const MORE_ROWS = 2000;

// For the causes whose message cannot know what a user of the page can do.
const REMEDIES = {
  "external-data-outside": "An upload can only use files in or below the model's folder: save the model so.",
  forbidden: "If it is the token's role, sign out and use another token.",
  internal: "The service's log has the details.",
  "worker-crashed": "If it happens again, the service may lack memory: its log has the details.",
};

export const card = (title, ...content) => h("section.card", title && h("h2", title), content);
export const quiet = (...text) => h("p.quiet", text);
export const chip = (kind, ...content) => h(`span.chip.${kind}`, content);
export const tagText = (key, value) => (value ? `${key}=${value}` : key);
export const linkButton = (text, onclick, props = {}) =>
  h("button.link", { key: text, type: "button", onclick, ...props }, text);

// A long name breaks between its words, and a digest after each 16 digits.
export const breakable = (name) => name.match(/[0-9a-f]{16}|(?:(?![0-9a-f]{16})[^/_.])*[/_.]?/g).filter(Boolean).map((word, index) => [index > 0 && h("wbr"), word]);

export const versionLink = (ref, text = ref, query = {}) => h("a", { href: href(ref, query) }, breakable(text));

export const facts = (values) =>
  h("dl", Object.entries(values).map(([name, value]) => value && h("div", h("dt", name), h("dd", value))));

export const select = (label, value, options, onchange) =>
  h("select", { "aria-label": label, value, onchange: (event) => onchange(event.target.value) },
    options.map(([each, text]) => h("option", { key: each, value: each }, text)));

export const choice = (group, label, checked, onchange, disabled = false) =>
  h("label.choice", h("input", { type: "radio", name: group, checked, onchange, disabled }), h("span", label));

export const checkbox = (label, checked, onchange) =>
  h("label.choice", h("input", { type: "checkbox", checked, onchange: () => onchange(!checked) }), h("span", label));

export const LOWEST_OPSET = 11;

// Keeps what is typed in the URL, with these `changes` to the rest of it.
export const opsetField = (label, placeholder, changes) =>
  h("input.short", {
    inputmode: "numeric", "aria-label": label, placeholder, value: route.query.opset ?? "",
    oninput: (event) => adjust({ ...changes, opset: event.target.value.trim() }),
  });

export const explanation = ({ code, message }) => [h("code", code), " ", forThePage(message)];

export const problem = (error, again) =>
  h("div.problem", { role: "alert" },
    h("p.bad", explanation(error)),
    REMEDIES[error.code] && h("p", REMEDIES[error.code]),
    again && linkButton("Try again", again));

export const failureOfAction = (action) => action.error && problem(action.error, action.again);

export function shown(answer, view, waiting) {
  if (answer.value !== undefined) return view(answer.value);
  return answer.error ? problem(answer.error, answer.reload) : quiet(waiting || "Loading…");
}

// A heading is its text, and after `|` the classes of its column. A row is its cells, and perhaps a `key`.
// `title` gives the props and the content of a column's head.
export function table(headings, rows, title = (text) => [text]) {
  const columns = headings.map((heading) => heading.split("|"));
  const cell = (tag, index, ...content) => h([tag, ...columns[index].slice(1)].join("."), ...content);
  return h("div.scroll", h("table",
    h("thead", h("tr", columns.map(([text], index) => cell("th", index, ...title(text, index))))),
    h("tbody", rows.map((row) => h("tr", { key: row.key }, row.map((each, index) => cell("td", index, [each])))))));
}

export const keyed = (key, cells) => Object.assign(cells, { key });

// The first of `items`, and a way to all the others. The URL keeps how many are unfolded, under `id`.
export function unfolding(id, items, view, first = FIRST_ROWS) {
  const limit = Math.max(Number(route.query[id]) || 0, first);
  const isLast = items.length - limit <= MORE_ROWS;
  const more = h("button.link", { type: "button", onclick: () => adjust({ [id]: limit + MORE_ROWS }) },
    isLast ? `Show all ${count(items.length)}` : `Show ${count(MORE_ROWS)} more of ${count(items.length)}`);
  return [view(items.slice(0, limit)), items.length > limit && h("p", more)];
}

export const longTable = (id, headings, items, row, first) =>
  unfolding(id, items, (some) => table(headings, some.map(row)), first);
