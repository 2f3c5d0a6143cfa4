// What a run costs, at the sizes that the user types.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, size } from "../core/format.js";
import { load } from "../core/state.js";
import { adjust, route } from "../core/route.js";
import { breakable, card, facts, longTable, quiet, shown } from "../core/widgets.js";

const HEADINGS = ["Operator", "Parameters|number|minor", "Weights|number", "Multiply-accumulates|figure"];
const FIGURES = { macs: "multiply-accumulates", peak_bytes: "peak activations" };

const typed = (dim) => route.query[`dim.${dim}`] ?? "";

// A figure is a formula while a dim that it depends on has no size.
function figure(value, format) {
  if (value === null) return "unknown";
  return typeof value === "number" ? format(value) : h("code.formula", value);
}

function atLeast(macs, gaps) {
  if (!gaps.some((gap) => gap.figure === "macs")) return figure(macs, count);
  return macs ? ["at least ", figure(macs, count)] : "unknown";
}

const sizeField = (dim) =>
  h("label.field", { key: dim }, h("var", breakable(dim)),
    h("input.short", { inputmode: "numeric", value: typed(dim), oninput: (event) => adjust({ [`dim.${dim}`]: event.target.value }) }));

const report = (cost) => [
  facts({
    Parameters: count(cost.parameters),
    Weights: size(cost.weight_bytes),
    "Multiply-accumulates": atLeast(cost.macs, cost.gaps),
    "Peak activations": cost.peak_bytes === null && cost.open_dims.length ? "needs the sizes" : figure(cost.peak_bytes, size),
  }),
  cost.gaps.map((gap) => h("p.warn", `Not in the ${FIGURES[gap.figure] ?? gap.figure}: ${plural(gap.nodes, `${gap.operator} node`)} (${gap.reason})`)),
  longTable("costs", HEADINGS, cost.operators, (row) =>
    [row.operator, count(row.parameters), size(row.weight_bytes), atLeast(row.macs, cost.gaps.filter((gap) => gap.operator === row.operator))]),
];

export function costTab({ ref, part }) {
  const url = modelUrl(ref, "cost", { part });
  return card("Cost of one run", shown(load(url), (open) => {
    const sizes = open.open_dims.map((dim) => [dim, typed(dim).replace(/[\s,_]/g, "")]).filter(([, text]) => text);
    const [whole, wrong] = [true, false].map((isWhole) => sizes.filter(([, text]) => /^\d{1,18}$/.test(text) === isWhole));
    const dim = whole.map((pair) => pair.join("="));
    const sized = dim.length > 0 && load(modelUrl(ref, "cost", { part, dim }), { slot: `sized ${url}` });
    const isWaiting = sized && !sized.isCurrent;
    return [
      open.open_dims.length > 0 && [quiet("Give the inputs' dims a size, and formulas become numbers."), h("div.chips", open.open_dims.map(sizeField))],
      wrong.map(([name, text]) => h("p.bad", { role: "alert" }, `The size of ${name} must be a whole number, not ${text}.`)),
      h("div.stack", { "aria-busy": String(isWaiting) }, sized && (sized.value || sized.error) ? shown(sized, report) : report(open)),
    ];
  }));
}
