// Elements and figures. Strings only ever become text nodes, so no name can be markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

// A heading that ends in "#" is of a column of numbers.
export function table(headings, rows) {
  const head = headings.map((text) => el(text.endsWith("#") ? "th.number" : "th", {}, text.replace("#", "")));
  const row = (cells) =>
    el("tr", {}, cells.map((cell, i) => el(headings[i].endsWith("#") ? "td.number" : "td", {}, cell)));
  return el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, rows.map(row)));
}

export const card = (title, ...content) => el("section.card", {}, el("h2", {}, title), ...content);
export const quiet = (text) => el("p.quiet", {}, text);
export const problem = (error) => el("p.bad", {}, error.code && el("code", {}, error.code), " ", error.message);
export const versionLink = (ref, text = ref) => el("a", { href: `#${encodeURIComponent(ref)}` }, text);

export const labels = ({ aliases, tags }) => [
  ...aliases.map((alias) => el("span.chip.alias", {}, `@${alias}`)),
  ...Object.entries(tags).map(([key, value]) => el("span.chip", {}, value ? `${key}=${value}` : key)),
];

// A place that `content` fills when it comes, or the reason why it does not.
export function later(content) {
  const place = el("div", {}, quiet("Loading…"));
  content.then((node) => place.replaceChildren(node), (error) => place.replaceChildren(problem(error)));
  return place;
}

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
