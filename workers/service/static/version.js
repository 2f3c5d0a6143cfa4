// All about one version.

import { call, modelUrl, ticketed } from "./api.js";
import { card, count, el, labels, later, plural, quiet, size, table, versionLink, when } from "./dom.js";

const BARS = 12;
const TENSORS = 6;
const ROWS = 100;

function capped(headings, items, row) {
  const more = items.length > ROWS && quiet(`and ${count(items.length - ROWS)} more`);
  return el("div.scroll", {}, table(headings, items.slice(0, ROWS).map(row)), more);
}

// Within the brackets, whatever is no plain number is a symbolic dim.
function typeText(text) {
  const [, dtype, dims] = text.match(/^(\w+)\[(.*)\]$/s) ?? [];
  if (!dims) return el("code", {}, text);
  const parts = dims.split(/(, )/).map((dim) => (/^(\d+|, )$/.test(dim) ? dim : el("var", {}, dim)));
  return el("code", {}, `${dtype}[`, parts, "]");
}

function signature({ inputs, outputs }) {
  const row = (port) => [[port.name, port.has_default && el("span.chip", {}, "optional")], typeText(port.type)];
  return el("div.signature", {}, capped(["Input", "Type"], inputs, row), capped(["Output", "Type"], outputs, row));
}

function operators({ operators, opaque }) {
  const sorted = Object.entries(operators).sort((a, b) => b[1] - a[1]);
  const bars = (entries) =>
    el("div.chart", {}, entries.flatMap(([name, nodes]) => {
      const bar = el(opaque.includes(name) ? "div.bar.opaque" : "div.bar");
      bar.style.width = `${(100 * nodes) / sorted[0][1]}%`;
      const title = opaque.includes(name) ? `${name} has no typed form` : name;
      return [el("span", { title }, name), bar, el("span.number", {}, count(nodes))];
    }));
  if (!sorted.length) return quiet("The graph has no nodes.");
  const rest = sorted.slice(BARS, BARS + ROWS);
  const more = rest.length > 0 && el("details", {}, el("summary", {}, `${rest.length} more`), bars(rest));
  return [bars(sorted.slice(0, BARS)), more];
}

function tensors({ weights }, sharing) {
  if (!weights.length) return quiet("No tensor is larger than 1 KiB.");
  const rows = weights.toSorted((a, b) => b.nbytes - a.nbytes).slice(0, TENSORS).map((weight) => {
    const type = el("div", {}, el("code.quiet", {}, `${weight.dtype}[${weight.shape.join(", ")}]`));
    const mark = ({ users }) => users[weight.digest] && type.append(el("span.chip.alias", {}, "shared"));
    sharing.then(mark, () => {}); // the card about sharing shows the error
    return [[weight.name, type], size(weight.nbytes)];
  });
  return table(["Tensor", "Size#"], rows);
}

function sharers({ shared_bytes, versions, largest }) {
  if (!versions) return quiet("No other version has any of these weights.");
  const rows = largest.map((other) => [versionLink(other.ref), count(other.tensors), size(other.nbytes)]);
  const total = quiet(`${size(shared_bytes)} of the weights are stored once for this and ${plural(versions, "other version")}.`);
  return el("div.stack", {}, total, table(["Version", "Tensors#", "Size#"], rows));
}

async function changes(before, after) {
  const found = await call(`${modelUrl(after, "diff")}?${new URLSearchParams({ base: before })}`);
  const side = (tag, text) => (text === null ? "" : el(tag, {}, text));
  const row = (change) => [change.section, change.name, side("del", change.before), side("ins", change.after)];
  return found.length ? capped(["Part", "Name", "Before", "After"], found, row) : quiet("Nothing changed.");
}

function history(versions, current) {
  const ref = (row) => `${row.name}@${row.version}`;
  const items = versions.map((row, index) => {
    const title = row.version === current ? el("strong", {}, `Version ${current}`) : versionLink(ref(row), `Version ${row.version}`);
    const facts = el("span.quiet", {}, `${plural(row.nodes, "node")} · ${size(row.logical_bytes)} · ${when(row.time)}`);
    const before = versions[index - 1];
    const diff = before && el("details", {}, el("summary", {}, `Changes from version ${before.version}`));
    diff?.addEventListener("toggle", () => diff.append(later(changes(ref(before), ref(row)))), { once: true });
    return el("li", {}, el("div.line", {}, el("span", {}, title, labels(row)), facts), diff);
  });
  return el("ul.history", {}, items.reverse());
}

async function viewer(ref) {
  const query = new URLSearchParams({ url: await ticketed(ref, "onnx", { form: "graph" }), identifier: "model.onnx" });
  return el("iframe", { src: `viewer/index.html?${query}`, title: "The graph in Netron" });
}

function overview(version, ref) {
  const sharing = call(modelUrl(ref, "sharing"));
  const warnings = version.warnings.map((w) => el("li", {}, el("span.chip.warning", {}, w.code), " ", w.message));
  return el(
    "div.stack",
    {},
    warnings.length > 0 && card("Warnings", el("ul", {}, warnings)),
    card("Signature", signature(version)),
    el("div.pair", {}, card("Operators", operators(version)), card("Largest tensors", tensors(version, sharing))),
    card("Shared weights", later(sharing.then(sharers))),
    card("History", later(call(modelUrl(ref, "versions")).then((rows) => history(rows, version.version)))),
  );
}

// A tab's content is made when it is first chosen.
function tabs(makers) {
  const panels = el("div");
  const buttons = Object.entries(makers).map(([title, make]) => {
    let panel = null;
    const button = el("button", { role: "tab" }, title);
    button.onclick = () => {
      panel ??= panels.appendChild(make());
      for (const each of panels.children) each.hidden = each !== panel;
      for (const each of buttons) each.ariaSelected = each === button;
    };
    return button;
  });
  buttons[0].onclick();
  return [el("div.tabs", { role: "tablist" }, buttons), panels];
}

export async function versionView(wanted) {
  const version = await call(modelUrl(wanted));
  const ref = `${version.name}@${version.version}`;
  const { producer, opsets, source, time } = version.provenance;
  const download = (title, resource) =>
    el("button", { onclick: async () => el("a", { href: await ticketed(ref, resource), download: "" }).click() }, title);
  const facts = {
    Nodes: count(Object.values(version.operators).reduce((sum, nodes) => sum + nodes, 0)),
    Size: size(version.logical_bytes),
    "Shapes resolved": version.values ? `${Math.floor((100 * version.resolved) / version.values)}%` : "",
    Opset: opsets[""],
    Producer: producer,
    Added: when(time),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  const head = el(
    "section.card",
    {},
    el(
      "div.line",
      {},
      el("h1", {}, version.name, el("span.quiet", {}, `@${version.version}`), labels(version)),
      el("nav", {}, download("ONNX", "onnx"), version.recipe_digest && download("Original", "original"), download("IR", "ir")),
    ),
    el("p.quiet", { title: version.digest }, el("code", {}, version.digest.slice(0, 12)), ` from ${source}`),
    el("dl", {}, known.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)))),
  );
  return el("div.stack", {}, head, tabs({ Overview: () => overview(version, ref), Graph: () => later(viewer(ref)) }));
}
