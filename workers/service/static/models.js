// The list of models. It holds one page at a time, however many the registry has.

import { call } from "./api.js";
import { count, el, labels, problem, quiet, size, table, versionLink, when } from "./dom.js";

const PAGE = 50;
const search = el("input", { type: "search", placeholder: "Search names, or op:Conv or tag:key=value" });
const results = el("div.scroll");
const back = el("button", {}, "Previous");
const forth = el("button", {}, "Next");
const pager = el("nav", { hidden: true }, back, forth);
let starts = [""];
let next = null;
let loading = false;
let stale = false;

export const modelList = el("section.card.models", {}, el("h1", {}, "Models"), search, results, pager);

function query() {
  const parameters = new URLSearchParams({ limit: PAGE, after: starts.at(-1) });
  const name = search.value.replace(/(?:^|\s)(op|tag):(\S*)/g, (_, filter, value) => {
    if (value) parameters.append(filter === "op" ? "operator" : "tag", value);
    return "";
  });
  parameters.set("search", name.trim());
  return parameters;
}

function show(page) {
  const rows = page.models.map((model) => [
    [
      versionLink(`${model.name}@${model.version}`, model.name),
      ...labels(model),
      model.warnings > 0 && el("span.chip.warning", { title: "Warnings" }, `⚠ ${model.warnings}`),
    ],
    model.version,
    count(model.nodes),
    size(model.logical_bytes),
    when(model.time),
  ]);
  const nothing = search.value ? "No model matches." : "No models yet. Drop one on this page.";
  const list = rows.length ? table(["Name", "Version#", "Nodes#", "Size#", "Added#"], rows) : quiet(nothing);
  results.replaceChildren(list, ...page.errors.map(problem));
  next = page.next;
  back.disabled = starts.length === 1;
  forth.disabled = next === null;
  pager.hidden = back.disabled && forth.disabled;
}

// One request at a time: whatever is asked meanwhile becomes one more.
export async function refreshModels() {
  stale = true;
  if (loading) return;
  loading = true;
  while (stale) {
    stale = false;
    await call(`v1/models?${query()}`).then(show, (error) => results.replaceChildren(problem(error)));
  }
  loading = false;
}

function turnTo(pages) {
  starts = pages;
  back.disabled = forth.disabled = true;
  refreshModels();
}

search.ariaLabel = "Search";
search.oninput = () => turnTo([""]);
back.onclick = () => turnTo(starts.slice(0, -1));
forth.onclick = () => turnTo([...starts, next]);
