// Shows the uploads that the service makes of the chosen files. No file is sent before the user agrees.

import { h, redraw } from "../core/dom.js";
import { plural, size } from "../core/format.js";
import { load, may } from "../core/state.js";
import { breakable, chip, choice, linkButton, problem, quiet, unfolding } from "../core/widgets.js";
import { peek } from "./peek.js";
import { isUnderWay, noteLeftOut, send } from "./transfers.js";

const NAMES_AT_ONCE = 50;
const FILES_OPEN = 8;
const MODES = {
  models: "Each ONNX file is a model",
  bundles: "Each model's folder is a bundle, with all its files",
  whole: "Each chosen folder is one bundle",
};

let plan = null;
let revisions = 0;

export const hasPlan = () => plan !== null;

const described = ({ path, file, step, isUnreadable, isModel, locations = [] }) =>
  ({ path, nbytes: file?.size, step, unreadable: isUnreadable, is_model: isModel, locations: [...locations] });

// The next redraw asks the service for the groups.
function regroup(changes = {}) {
  Object.assign(plan, changes, { revision: ++revisions });
  plan.request = { files: plan.files.map(described), mode: plan.mode };
}

async function examined(given, step) {
  const found = given.isUnreadable || (await peek(given.file).catch(() => ({ isUnreadable: true })));
  return { ...given, ...found, step };
}

// More files join the open plan. `coming` may be a promise.
export async function addToPlan(coming, preset) {
  plan ??= {
    id: ++revisions, files: [], items: [], leftOut: [], modes: [], mode: "models",
    names: new Map(), skipped: new Set(), reading: 0, presets: [],
  };
  const [own, step, files] = [plan, plan.presets.push(preset) - 1, []];
  own.reading += 1;
  scrollTo(0, 0);
  redraw();
  for (const given of (await coming).toSorted((a, b) => (a.path < b.path ? -1 : 1))) {
    if (plan === own) files.push(await examined(given, step));
  }
  if (plan !== own) return;
  own.reading -= 1;
  regroup({ files: own.files.concat(files), mode: preset?.isBundle ? "bundles" : own.mode });
  redraw();
}

// The groups name files by their index. A plan's files only grow, so an earlier answer can still be shown.
function showGroups(groups) {
  const { files, presets } = plan;
  const byStep = Map.groupBy(groups.uploads, (upload) => upload.step);
  const itemOf = ({ name, source, step, file, members, bundle, archive, nbytes, missing, ambiguous, outside }) => ({
    id: file ?? `${step} ${source}`, name: (byStep.get(step).length === 1 && presets[step]?.name) || name,
    source, missing, ambiguous, outside, model: files[file], isBundle: bundle, isPacked: archive, bytes: nbytes,
    members: new Map(Object.entries(members).map(([path, index]) => [path, files[index]])),
  });
  const leftOut = groups.left_out.map(({ file, reason }) => ({ chosen: files[file], reason }));
  Object.assign(plan, { groups, items: groups.uploads.map(itemOf), leftOut, modes: groups.modes });
}

function loadGroups() {
  const { id, request, revision } = plan;
  const answer = request && load("v1/plan", { slot: `groups ${id}`, method: "POST", json: request, revision });
  if (answer?.value && answer.value !== plan.groups) showGroups(answer.value);
  return answer;
}

const nameOf = (item) => (plan.names.get(item.id) ?? item.name).trim();

// The service's check of each item's name and size, as far as it has answered.
function loadChecks(items) {
  const [found, failed] = [new Map(), []];
  for (let start = 0; start < items.length; start += NAMES_AT_ONCE) {
    const some = items.slice(start, start + NAMES_AT_ONCE);
    const json = some.map((item) => ({ name: nameOf(item), nbytes: item.bytes }));
    const answer = load("v1/plan", { slot: `plan ${start}`, method: "POST", json, live: true });
    if (answer.error) failed.push(answer);
    else if (answer.isCurrent) some.forEach((item, index) => found.set(item, answer.value[index]));
  }
  return [found, failed[0]];
}

function obstacle({ outside, ambiguous, missing }, check, namesakes) {
  if (outside.length) return `Its data file ${outside[0]} lies outside its folder. Save the model with its data beside it, or untick it.`;
  if (ambiguous.length) {
    return `It is not clear which ${ambiguous[0]} is its own. Discard, and choose each model together with its files, or upload one at a time.`;
  }
  if (missing.length) {
    const others = new Set(missing).size - 1;
    return `It needs the data file ${missing[0]}${others ? ` and ${plural(others, "other")}` : ""}. Drop or choose what is missing too, or untick the model.`;
  }
  if (namesakes.length > 1) return "Another model here has the same name. Give each its own.";
  return check?.error?.message;
}

// Says whether a name would be a new model or the next version of one.
export function versionChip(name, check) {
  if (!check || check.error) return null;
  if (check.latest) return chip("warning", `next version, after ${name}@${check.latest}`);
  return isUnderWay(name) ? chip("warning", "next version, after an upload under way") : chip("published", "new model");
}

const fileLine = (path, ...more) => h("li.line", h("span", breakable(path)), h("span.quiet", more));

function itemRow(item, check, trouble) {
  const isTaken = !plan.skipped.has(item.id);
  const kind = [item.isBundle && "bundle", item.isPacked ? "archive" : plural(item.members.size, "file"), size(item.bytes)];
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
      h("span.verdict", isTaken ? versionChip(nameOf(item), check) : chip("tag", "left out"))),
    trouble && h("p.bad", trouble),
    h("details", { open: item.members.size > 1 && item.members.size <= FILES_OPEN },
      h("summary", breakable(item.source), ` · ${kind.filter(Boolean).join(" · ")}`),
      unfolding("members", [...item.members], (some) =>
        h("ul.files", some.map(([path, { file }]) => fileLine(path, size(file.size)))))));
}

function leftOutList() {
  const force = (chosen) => linkButton("Send as a model", () => ((chosen.isModel = true), regroup()));
  const line = ({ chosen, reason }) =>
    fileLine(chosen.path, reason, !chosen.isUnreadable && !chosen.path.includes("/") && [" ", force(chosen)]);
  return h("details.left-out", { open: plan.leftOut.length <= FILES_OPEN },
    h("summary", `${plural(plan.leftOut.length, "file")} would be left out`),
    unfolding("left", plan.leftOut, (some) => h("ul.files", some.map(line))));
}

function sendPlan(taken) {
  const sent = new Set(taken.flatMap((item) => [...item.members.values()]));
  const reasons = new Map(plan.leftOut.map(({ chosen, reason }) => [chosen, reason]));
  const left = plan.files.filter((chosen) => !sent.has(chosen));
  send(taken.map((item) => ({ ...item, name: nameOf(item) })));
  noteLeftOut(left.map((chosen) => ({ path: chosen.path, reason: reasons.get(chosen) ?? "unticked" })));
  plan = null;
}

export function planCard() {
  if (!plan) return null;
  const discard = h("button", { type: "button", onclick: () => (plan = null) }, "Discard");
  if (!may("write")) return h("section.card.plan", h("p.bad", "Uploading needs a token with the role write."), h("nav", discard));
  const [groups, { revision }] = [loadGroups(), plan];
  const isBusy = plan.reading > 0 || !groups.isCurrent;
  const taken = plan.items.filter((item) => !plan.skipped.has(item.id));
  const [found, failedCheck] = loadChecks(taken);
  const failed = groups?.error ? groups : failedCheck;
  const byName = Map.groupBy(taken, nameOf);
  const troubles = new Map(taken.map((item) => [item, obstacle(item, found.get(item), byName.get(nameOf(item)))]));
  const stuck = taken.filter((item) => troubles.get(item)).length;
  const isReady = !isBusy && !groups.error && taken.length > 0 && found.size === taken.length && !stuck;
  return h("form.card.plan", { onsubmit: () => isReady && plan?.revision === revision && !plan.reading && sendPlan(taken) },
    h("h2", "What will be uploaded"),
    plan.modes.length > 1 &&
      h("div", plan.modes.map((mode) => choice("mode", MODES[mode], plan.mode === mode, () => regroup({ mode })))),
    unfolding("items", plan.items, (some) => h("ul", some.map((item) => itemRow(item, found.get(item), troubles.get(item))))),
    isBusy ? quiet("Reading the files…") : !plan.items.length && !failed && quiet("There is no model among these files."),
    plan.leftOut.length > 0 && leftOutList(),
    failed && problem(failed.error, failed.reload),
    h("nav",
      stuck > 0 && h("span.bad", `${plural(stuck, "model")} cannot go yet`),
      discard,
      h("button.primary", { disabled: !isReady }, `Upload ${plural(taken.length, "model")}`)));
}
