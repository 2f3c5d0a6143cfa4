// The form that derives a variant, and the job that it starts.

import { call, modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { Action, load, may, perKey } from "../core/state.js";
import { checkbox, problem, quiet, select } from "../core/widgets.js";
import { jobRow } from "../intake/activity.js";
import { jobs, note } from "../intake/jobs.js";
import { versionChip } from "../intake/plan.js";

const UNCHANGED = ["", "as it is"];
const COMPUTE = [UNCHANGED, ["float16", "float16"], ["int8", "int8"]];
const WEIGHTS = [UNCHANGED, ["float16", "float16"], ["int8", "int8"], ["int4", "int4"]];

const formOf = perKey(() => ({
  name: "", compute: "", weights: "", maxError: "", part: "", dims: "", cutFrom: "", cutAt: "", rename: "",
  files: [], isUnchecked: false, action: new Action(), job: null,
}));

const mistake = (message) => ({ code: "invalid-option", message });
const items = (text) => text.split(",").map((item) => item.trim()).filter(Boolean);

function pairs(text, label, example, pattern) {
  const found = items(text).map((item) => item.match(pattern)?.slice(1));
  if (found.includes(undefined)) throw mistake(`Write “${label}” as ${example}, with commas between several.`);
  if (new Map(found).size < found.length) throw mistake(`“${label}” has a name twice.`);
  return found;
}

function bound(text) {
  const typed = text.replace("%", "").replace(",", ".").trim();
  if (!typed) return undefined;
  if (!(Number(typed) >= 0 && Number.isFinite(Number(typed)))) throw mistake("“Largest error” must be a percentage, such as 2.5.");
  return Number((typed / 100).toPrecision(12));
}

const base64 = (file) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
  reader.onerror = () => reject({ code: "unreadable", message: `${file.name} has changed or gone: choose it again.` });
  reader.readAsDataURL(file);
});

// Takes the form, or the steps of a variant.
export const isLossy = ({ compute, weights }) => Boolean(compute || weights);
const isMeasured = (form) => isLossy(form) && !form.isUnchecked;

function usualName(form, name) {
  const precision = [form.compute, form.weights && `${form.weights}-weights`].filter(Boolean).join("-");
  return `${name}-${precision || "variant"}`;
}

const nameOf = (form, name) => form.name.trim() || usualName(form, name);

async function requestOf(form, name) {
  const dims = pairs(form.dims, "Fixed sizes", "batch=1", /^(.+?)\s*=\s*(\d{1,15})$/);
  return {
    name: nameOf(form, name),
    part: form.part || undefined,
    cut_from: items(form.cutFrom),
    cut_at: items(form.cutAt),
    rename: Object.fromEntries(pairs(form.rename, "Rename", "old=new", /^(.+?)\s*=\s*(.+)$/)),
    dims: Object.fromEntries(dims.map(([dim, value]) => [dim, Number(value)])),
    compute: form.compute || undefined,
    weights: form.weights || undefined,
    check: !(isLossy(form) && form.isUnchecked),
    ...(isMeasured(form) && { max_error: bound(form.maxError), inputs: await Promise.all(form.files.map(base64)) }),
  };
}

export function deriveCard({ name, ref, manifest }) {
  if (!may("write")) return null;
  const form = formOf(ref);
  const field = (label, control) => h("label.entry", h("span.quiet", label), control);
  const text = (label, key, placeholder, props) =>
    field(label, h("input", { placeholder, value: form[key], oninput: (event) => (form[key] = event.target.value), ...props }));
  const choose = (label, key, options) => field(label, select(label, form[key], options, (value) => (form[key] = value)));
  const start = () => form.action.run(async () => {
    const job = await call(modelUrl(ref, "derive"), { method: "POST", json: await requestOf(form, name) });
    if (!jobs.has(job.id)) note(job);
    form.job = job.id;
  });
  const planned = load("v1/plan", { slot: `derive ${ref}`, method: "POST", json: [{ name: nameOf(form, name), nbytes: 0 }], live: true });
  const paths = Object.keys(manifest.parts);
  const job = jobs.get(form.job);
  const isOnlyFloat16 = [form.compute, form.weights].every((each) => !each || each === "float16");
  return h("form.card.derive", { onsubmit: start },
    h("h2", "Derive a variant"),
    h("div.entries",
      choose("Compute in", "compute", COMPUTE),
      choose("Store weights as", "weights", WEIGHTS),
      text("Largest error, in %", "maxError", isLossy(form) && isOnlyFloat16 ? "2" : "any", { inputmode: "decimal", disabled: !isMeasured(form) }),
      paths.length > 1 && choose("Part", "part", [["", "all parts"], ...paths.map((path) => [path, path])]),
      text("Name", "name", usualName(form, name), { maxlength: 256, pattern: "(?!\\s*\\.\\.?\\s*$).*" })),
    isLossy(form) && h("div.chips",
      isMeasured(form) && [
        h("label.picker.button", "Choose sample inputs",
          h("input", { type: "file", multiple: true, accept: ".npz", onchange: (event) => (form.files = [...event.target.files]) })),
        quiet(form.files.map((file) => file.name).join(", ") || "The error is measured on .npz files, or else on generated inputs."),
      ],
      checkbox("Skip the check", form.isUnchecked, (isOn) => (form.isUnchecked = isOn))),
    h("details",
      h("summary", "Fix sizes, cut or rename"),
      h("div.entries",
        text("Fixed sizes", "dims", "batch=1, sequence=128"),
        text("Cut from", "cutFrom", "the new inputs"),
        text("Cut at", "cutAt", "the new outputs"),
        text("Rename", "rename", "old=new"))),
    form.action.error && problem(form.action.error),
    h("div.chips",
      h("button.primary", { disabled: form.action.isBusy || Boolean(job && !job.finished) }, "Derive"),
      planned.isCurrent && versionChip(nameOf(form, name), planned.value?.[0])),
    job && h("ul", jobRow(job)));
}
