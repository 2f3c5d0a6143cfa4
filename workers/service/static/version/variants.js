// Where a version comes from and what was made of it, with the sizes and errors side by side.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { percent, plural, size } from "../core/format.js";
import { load } from "../core/state.js";
import { breakable, card, facts, keyed, longTable, quiet, shown, unfolding, versionLink } from "../core/widgets.js";
import { deriveCard, isLossy } from "./derive.js";

const HEADINGS = ["Variant", "Steps|minor", "Size|number", "Error|number", "|number|minor"];
const KEPT = 5;
const OVERLAP = { x: 6, y: 12 }; // a label's size, in percent of the plot's

export function stepsText({ part, cut_from = [], cut_at = [], rename = {}, dims = {}, compute, weights, max_error }) {
  return [
    part && `in ${part}`,
    cut_from.length > 0 && `cut from ${cut_from.join(" and ")}`,
    cut_at.length > 0 && `cut at ${cut_at.join(" and ")}`,
    ...Object.entries(rename).map(([before, after]) => `${before} renamed to ${after}`),
    ...Object.entries(dims).map(([dim, value]) => `${dim} = ${value}`),
    compute && `compute in ${compute}`,
    weights && `weights as ${weights}`,
    max_error !== undefined && `error at most ${percent(max_error)}`,
  ].filter(Boolean).join(", ");
}

export function errorText(variant) {
  if (variant.error !== null) return percent(variant.error);
  return isLossy(variant.steps) ? "not measured" : "none";
}

const sizeShare = ({ logical_bytes, variant }) => logical_bytes / variant.parent.logical_bytes;
const sizeText = (each) => [size(each.logical_bytes), h("span.quiet.minor", ` · ${percent(sizeShare(each))}`)];

function origin({ logical_bytes, provenance: { variant } }, parent) {
  const kept = ({ node, precision, part }) => h("li", part && [breakable(part), ": "], breakable(node), ` in ${precision}`);
  const gone = [breakable(`${variant.parent.name}@${variant.parent.version}`), h("span.quiet", " (not in this registry)")];
  return card("Derived from",
    facts({
      Parent: parent ? versionLink(parent, parent, { tab: "variants" }) : gone,
      Steps: breakable(stepsText(variant.steps)),
      Size: sizeText({ logical_bytes, variant }),
      Error: errorText(variant),
    }),
    variant.note && quiet(variant.error === null ? variant.note : `The error was measured ${variant.note}.`),
    variant.kept.length > 0 && h("details",
      h("summary", `${plural(variant.kept.length, "node")} kept at a higher precision`),
      unfolding("kept", variant.kept, (some) => h("ul.files", some.map(kept)), KEPT)));
}

// Points whose labels would hide each other share the first one's.
function clustered(points) {
  const clusters = [];
  for (const point of points) {
    const near = clusters.find(([{ x, y }]) => Math.abs(x - point.x) < OVERLAP.x && Math.abs(y - point.y) < OVERLAP.y);
    if (near) near.push(point);
    else clusters.push([point]);
  }
  return clusters;
}

// A point has the number of its row. Those whose error was not measured have none.
function plot(variants, current) {
  const known = variants.filter(({ variant }) => variant.error !== null || !isLossy(variant.steps));
  if (!known.length) return null;
  const widest = Math.max(1, ...known.map(sizeShare));
  const highest = Math.max(...known.map((each) => each.variant.error ?? 0)) || 0.01;
  const parent = { x: 100 / widest, y: 0, label: "P", title: "The parent" };
  const points = known.map((each) => ({
    x: (100 * sizeShare(each)) / widest, y: (100 * (each.variant.error ?? 0)) / highest,
    label: variants.indexOf(each) + 1, isCurrent: each.ref === current,
    title: `${each.ref}: size ${percent(sizeShare(each))}, error ${errorText(each.variant)}`,
  }));
  const mark = (cluster) => {
    const kind = cluster.some((each) => each.isCurrent) ? ".current" : cluster[0] === parent ? ".parent" : "";
    const [{ x, y }, title] = [cluster[0], cluster.map((each) => each.title).join("\n")];
    return h(`span.point${kind}`, { style: `left: ${x}%; bottom: ${y}%`, title }, cluster.map((each) => each.label).join(", "));
  };
  return h("div.plot", { role: "img", "aria-label": "Size against error" },
    h("div.axis.up", h("span", percent(highest)), h("span", "error"), h("span", "0")),
    h("div.points", clustered([parent, ...points]).map(mark)),
    h("div.axis", h("span", "0"), h("span", "size, as a share of the parent (P)"), h("span", percent(widest))));
}

function sideBySide(id, variants, parent, current) {
  const sorted = variants.toSorted((a, b) => b.logical_bytes - a.logical_bytes);
  const row = (each) => keyed(each.ref, [
    [h("span.quiet", `${sorted.indexOf(each) + 1} `), each.ref === current ? h("strong", breakable(each.ref)) : versionLink(each.ref, each.ref, { tab: "variants" })],
    breakable(stepsText(each.variant.steps)),
    sizeText(each),
    h("span", { title: each.variant.note }, errorText(each.variant)),
    parent && versionLink(each.ref, "Changes", { tab: "compare", base: parent }),
  ]);
  return [longTable(id, HEADINGS, sorted, row), plot(sorted, current)];
}

export function variantsTab(view) {
  const { ref, manifest } = view;
  return [
    h("div.stack", shown(load(modelUrl(ref, "variants"), { live: true }), ({ parent, siblings, variants }) => [
      manifest.provenance.variant && origin(manifest, parent),
      siblings.length > 1 && card("Variants of its parent", sideBySide("siblings", siblings, parent, ref)),
      card("Variants of this version", variants.length ? sideBySide("variants", variants, ref) : quiet("None has been derived.")),
    ])),
    deriveCard(view),
  ];
}
