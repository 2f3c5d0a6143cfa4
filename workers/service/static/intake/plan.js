// What would become of the chosen files. Nothing is sent before the user agrees.

import { h, redraw } from "../core/dom.js";
import { plural, size, sum } from "../core/format.js";
import { load, may } from "../core/loading.js";
import { breakable, chip, choice, linkButton, problem, quiet, unfolding } from "../core/widgets.js";
import { group, isArchive, isNamedModel, modesFor } from "./grouping.js";
import { peek } from "./peeking.js";
import { isUnderWay, noteLeftOut, send } from "./transfers.js";

const NAMES_AT_ONCE = 50;
const FILES_OPEN = 8;
const MODES = {
  models: "Each ONNX file is a model",
  bundles: "Each model's folder is a bundle, with all its files",
  whole: "Each chosen folder is one bundle",
};

let plan = null;

export const hasPlan = () => plan !== null;

function regroup(changes = {}) {
  Object.assign(plan, changes, { modes: modesFor(plan.files) });
  if (!plan.modes.includes(plan.mode)) plan.mode = "models";
  Object.assign(plan, group(plan.files, plan.mode));
}

async function examined(given, batch) {
  const chosen = { ...given, batch, locations: new Set() };
  if (given.error || isArchive(given.path)) return chosen;
  const unreadable = { error: "the browser cannot read it" };
  return { ...chosen, ...(await peek(given.file, isNamedModel(given.path)).catch(() => unreadable)) };
}

// More files join the open plan. `coming` may be a promise.
export async function addToPlan(coming, wish) {
  plan ??= { files: [], items: [], leftOut: [], modes: [], mode: "models", names: new Map(), skipped: new Set(), reading: 0, batches: 0 };
  const [own, batch, files] = [plan, plan.batches++, []];
  own.reading += 1;
  scrollTo(0, 0);
  redraw();
  for (const given of (await coming).toSorted((a, b) => (a.path < b.path ? -1 : 1))) {
    if (plan === own) files.push(await examined(given, batch));
  }
  if (plan !== own) return;
  own.reading -= 1;
  own.files = own.files.concat(files);
  regroup(wish?.isBundle ? { mode: "bundles" } : {});
  const added = plan.items.filter((item) => item.id.startsWith(`${batch} `));
  if (wish && added.length === 1) plan.names.set(added[0].id, wish.name);
  redraw();
}

const nameOf = (item) => (plan.names.get(item.id) ?? item.name).trim();
const bytesOf = (item) => sum([...item.members.values()].map(({ file }) => file.size));

// What the service would make of each item, as far as it has answered.
function prospects(items) {
  const [found, failed] = [new Map(), []];
  for (let start = 0; start < items.length; start += NAMES_AT_ONCE) {
    const some = items.slice(start, start + NAMES_AT_ONCE);
    const json = some.map((item) => ({ name: nameOf(item), nbytes: bytesOf(item) }));
    const answer = load("v1/plan", { slot: `plan ${start}`, method: "POST", json, live: true });
    if (answer.error) failed.push(answer);
    else if (answer.isCurrent) some.forEach((item, index) => found.set(item, answer.value[index]));
  }
  return [found, failed[0]];
}

function obstacle(item, prospect, namesakes) {
  const [[missing], [outside]] = [item.missing, item.outside];
  if (outside) return `Its data file ${outside} lies outside its folder. Save the model with its data beside it, or untick it.`;
  if (missing) {
    const others = item.missing.size > 1 ? ` and ${plural(item.missing.size - 1, "other")}` : "";
    return `It needs the data file ${missing}${others}. Drop or choose what is missing too, or untick the model.`;
  }
  if (namesakes.length > 1) return "Another model here has the same name. Give each its own.";
  return prospect?.error?.message;
}

function verdict(name, prospect) {
  if (!prospect || prospect.error) return null;
  if (prospect.latest) return chip("warning", `next version, after ${name}@${prospect.latest}`);
  return isUnderWay(name) ? chip("warning", "next version, after an upload under way") : chip("published", "new model");
}

const fileLine = (path, ...more) => h("li.line", h("span", breakable(path)), h("span.quiet", more));

function itemRow(item, prospect, trouble) {
  const isTaken = !plan.skipped.has(item.id);
  const kind = [item.isBundle && "bundle", item.isPacked ? "archive" : plural(item.members.size, "file"), size(bytesOf(item))];
  return h("li.stack.tight", { key: item.id },
    h("div.chips",
      h("input", {
        type: "checkbox", checked: isTaken, "aria-label": `Upload ${item.source}`,
        onchange: () => plan.skipped[isTaken ? "add" : "delete"](item.id),
      }),
      h("input.grow", {
        "aria-label": `Name for ${item.source}`, value: plan.names.get(item.id) ?? item.name, disabled: !isTaken,
        maxlength: 256, oninput: (event) => plan.names.set(item.id, event.target.value),
      }),
      h("span.verdict", isTaken ? verdict(nameOf(item), prospect) : chip("tag", "left out"))),
    trouble && h("p.bad", trouble),
    h("details", { open: item.members.size > 1 && item.members.size <= FILES_OPEN },
      h("summary", breakable(item.source), ` · ${kind.filter(Boolean).join(" · ")}`),
      unfolding("members", [...item.members], (some) =>
        h("ul.files", some.map(([path, { file }]) => fileLine(path, size(file.size)))))));
}

function leftOutList() {
  const force = (chosen) => linkButton("Send as a model", () => ((chosen.isForced = true), regroup()));
  const line = ({ chosen, reason }) =>
    fileLine(chosen.path, reason, !chosen.error && !chosen.path.includes("/") && [" ", force(chosen)]);
  return h("details.left-out", { open: plan.leftOut.length <= FILES_OPEN },
    h("summary", `${plural(plan.leftOut.length, "file")} would be left out`),
    unfolding("left", plan.leftOut, (some) => h("ul.files", some.map(line))));
}

function carryOut(taken) {
  const sent = new Set(taken.flatMap((item) => [...item.members.values()]));
  const reasons = new Map(plan.leftOut.map(({ chosen, reason }) => [chosen, reason]));
  const left = plan.files.filter((chosen) => !sent.has(chosen));
  send(taken.map((item) => ({ ...item, name: nameOf(item), bytes: bytesOf(item) })));
  noteLeftOut(left.map((chosen) => ({ path: chosen.path, reason: reasons.get(chosen) ?? "unticked" })));
  plan = null;
}

export function planCard() {
  if (!plan) return null;
  const discard = h("button", { type: "button", onclick: () => (plan = null) }, "Discard");
  if (!may("write")) return h("section.card.plan", h("p.bad", "Uploading needs a token with the role write."), h("nav", discard));
  const taken = plan.items.filter((item) => !plan.skipped.has(item.id));
  const [found, failed] = prospects(taken);
  const byName = Map.groupBy(taken, nameOf);
  const troubles = new Map(taken.map((item) => [item, obstacle(item, found.get(item), byName.get(nameOf(item)))]));
  const stuck = taken.filter((item) => troubles.get(item)).length;
  const isReady = !plan.reading && taken.length > 0 && found.size === taken.length && !stuck;
  return h("form.card.plan", { onsubmit: () => plan && isReady && carryOut(taken) },
    h("h2", "What will be uploaded"),
    plan.modes.length > 1 &&
      h("div", plan.modes.map((mode) => choice("mode", MODES[mode], plan.mode === mode, () => regroup({ mode })))),
    unfolding("items", plan.items, (some) => h("ul", some.map((item) => itemRow(item, found.get(item), troubles.get(item))))),
    plan.reading > 0 ? quiet("Reading the files…") : !plan.items.length && quiet("There is no model among these files."),
    plan.leftOut.length > 0 && leftOutList(),
    failed && problem(failed.error, failed.reload),
    h("nav",
      stuck > 0 && h("span.bad", `${plural(stuck, "model")} cannot go yet`),
      discard,
      h("button.primary", { disabled: !isReady }, `Upload ${plural(taken.length, "model")}`)));
}
