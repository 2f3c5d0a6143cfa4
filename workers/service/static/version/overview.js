// What a version, or one part of it, is made of.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, size } from "../core/format.js";
import { load } from "../core/state.js";
import { breakable, card, chip, longTable, quiet, shown, table, unfolding, versionLink } from "../core/widgets.js";
import { partsCard } from "./files.js";

const BARS = 12;
const TENSORS = 6;

export function opsetsOf(manifest, part) {
  const parts = part ? [manifest.parts[part]] : Object.values(manifest.parts);
  const opsets = (parts.length ? parts : [manifest.provenance]).map((each) => each.opsets[""]);
  return [...new Set(opsets.filter(Boolean))].sort((a, b) => a - b);
}

// Within the brackets, whatever is no plain number is a symbolic dim.
function typeText(text) {
  const [, dtype, dims] = text.match(/^(\w+)\[(.*)\]$/s) ?? [];
  if (!dims) return h("code", text);
  return h("code", `${dtype}[`, h("wbr"), dims.split(/(, )/).map((dim) => (/^(\d+|, )$/.test(dim) ? dim : h("var", dim))), "]");
}

function signature({ inputs, outputs }) {
  const row = (port) => [[breakable(port.name), port.has_default && [" ", chip("tag", "optional")]], typeText(port.type)];
  return h("div.signature", longTable("inputs", ["Input", "Type"], inputs, row), longTable("outputs", ["Output", "Type"], outputs, row));
}

function operators({ operators, opaque }) {
  const sorted = Object.entries(operators).sort((a, b) => b[1] - a[1]);
  const bar = ([name, nodes]) => [
    h("span", { title: opaque.includes(name) ? `${name} has no typed form` : name }, name),
    h(opaque.includes(name) ? "div.bar.untyped" : "div.bar", { style: `width: ${(100 * nodes) / sorted[0][1]}%` }),
    h("span.number", count(nodes)),
  ];
  if (!sorted.length) return quiet("The graph has no nodes.");
  return unfolding("operators", sorted, (some) => h("div.chart", some.map(bar)), BARS);
}

function tensors({ manifest, part }, users) {
  const parts = Object.entries(manifest.parts);
  const weights = part || parts.length < 2
    ? (manifest.parts[part] ?? manifest).weights
    : parts.flatMap(([path, each]) => each.weights.map((weight) => ({ ...weight, path })));
  if (!weights.length) return quiet("No tensor is larger than 1 KiB.");
  const row = ({ name, dtype, shape, digest, nbytes, path }) => [
    [
      breakable(name),
      h("div.chips", h("code.quiet", `${dtype}[${shape.join(", ")}]`), path && h("span.quiet", "in ", breakable(path)), users?.[digest] && chip("alias", "shared")),
    ],
    size(nbytes),
  ];
  return longTable("tensors", ["Tensor", "Size|number"], weights.toSorted((a, b) => b.nbytes - a.nbytes), row, TENSORS);
}

function sharers({ shared_bytes, versions, largest }) {
  if (!versions) return quiet("No other version has any of these weights.");
  const rows = largest.map((other) => [versionLink(other.ref), count(other.tensors), size(other.nbytes)]);
  return [
    quiet(`${size(shared_bytes)} of the weights are stored once for this and ${plural(versions, "other version")}.`,
      versions > largest.length && " These share the most."),
    table(["Version", "Tensors|number", "Size|number"], rows),
  ];
}

export function overviewTab(view) {
  const { ref, manifest, part } = view;
  const described = part ? manifest.parts[part] : manifest;
  const sharing = load(modelUrl(ref, "sharing", { part }));
  const warning = ({ code, message }) => h("li", chip("warning", code), " ", message);
  return [
    described.warnings.length > 0 && card("Warnings", h("ul", described.warnings.map(warning))),
    !part && Object.keys(manifest.parts).length > 1 ? partsCard(view) : card("Signature", signature(described)),
    h("div.pair", card("Operators", operators(described)), card("Largest tensors", tensors(view, sharing.value?.users))),
    card("Shared weights", shown(sharing, sharers)),
  ];
}
