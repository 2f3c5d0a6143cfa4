// The list of models. It holds one page at a time, however many the registry has.

import { request, save } from "./core/api.js";
import { h } from "./core/dom.js";
import { count, day, plural, roughly, size, when } from "./core/format.js";
import { Action, load, may, perKey } from "./core/state.js";
import { adjust, href, hrefWith, queryText, route } from "./core/route.js";
import {
  LOWEST_OPSET, checkbox, chip, failureOfAction, keyed, linkButton, opsetField, problem, quiet, shown, table, tagText, versionLink,
} from "./core/widgets.js";

const PAGE = 50;
const TAGS = 4;
const COLUMNS = {
  name: "Name",
  aliases: "Aliases",
  version: "Version|number|minor",
  nodes: "Nodes|number|roomy",
  parameters: "Parameters|number|minor",
  logical_bytes: "Size|number",
  opset: "Opset|number|minor",
  dtype: "Dtype|minor",
  time: "Added|number|roomy",
};

const savingOf = perKey(() => new Action());

function row({ found, latest, aliases, tags }) {
  const at = (version) => ({ href: href(`${found.name}@${version}`) });
  const tag = ({ key, value, version }) =>
    h("a.chip", at(version), tagText(key, value), version !== found.version && ` on ${version}`);
  return keyed(found.name, [
    h("div.chips",
      h("span.name", versionLink(`${found.name}@${found.version}`, found.name)),
      tags.slice(0, TAGS).map(tag),
      tags.length > TAGS && chip("tag", `+${plural(tags.length - TAGS, "tag")}`),
      found.warnings > 0 && chip("warning", plural(found.warnings, "warning"))),
    h("div.chips", Object.entries(aliases).map(([alias, version]) => h("a.chip.alias", at(version), `@${alias}\u00a0→\u00a0${version}`))),
    [found.version, latest !== found.version && h("span.quiet", ` of ${latest}`)],
    count(found.nodes),
    h("span", { title: count(found.parameters) }, roughly(found.parameters)),
    size(found.logical_bytes),
    found.opset,
    found.dtype,
    h("span", { title: when(found.time) }, day(found.time)),
  ]);
}

// The first click puts the largest numbers first, and texts in their usual order.
const sortingTitle = ({ sort, descending }) => (text, index) => {
  const column = Object.keys(COLUMNS)[index];
  const isDescendingNext = column === sort ? !descending : COLUMNS[column].includes("|number");
  return [
    { "aria-sort": column === sort && (descending ? "descending" : "ascending") },
    linkButton(text, () => adjust({ sort: column, descending: isDescendingNext, page: null })),
  ];
};

function pager(page, { matches, offset, total, unfit }) {
  const turn = (text, to, isPossible) =>
    h("button", { disabled: !isPossible, onclick: () => (location.hash = hrefWith({ page: to > 1 && to })) }, text);
  const all = plural(total, "model");
  const range = matches.length > 0 && total > PAGE && `${count(offset + 1)}–${count(offset + matches.length)} of `;
  const last = Math.ceil(total / PAGE);
  return h("div.line",
    h("span.quiet", { role: "status" }, range, all, unfit > 0 && `. ${count(unfit)} more ${unfit > 1 ? "do" : "does"} not fit`),
    (page > 1 || last > 1) &&
      h("nav", turn("Previous", Math.min(page - 1, last), page > 1), turn("Next", page + 1, page < last)));
}

function nothing(text, { unfit }) {
  if (unfit) return quiet(`No model fits, of the ${count(unfit)} checked.`);
  if (text.trim()) return quiet("No model matches.");
  return quiet("No models yet.", may("write") && " Drop one on this page.");
}

async function saveCsv(query) {
  const response = await request(`v1/search.csv${query}`);
  const url = URL.createObjectURL(await response.blob());
  save(url, "models.csv");
  setTimeout(() => URL.revokeObjectURL(url));
  const errors = Number(response.headers.get("Error-Count"));
  if (errors) throw { code: "damaged", message: `The CSV leaves out what could not be read. The list shows ${plural(errors, "error")}.` };
}

function wantedInUrl() {
  const { q = "", opset, standard, sort, descending } = route.query;
  return {
    q,
    opset: !["1", "2"].includes(opset) && opset, // the first digit of 13 is no mistake
    standard: Boolean(standard),
    sort: Object.hasOwn(COLUMNS, sort) ? sort : "name",
    descending: Boolean(descending),
  };
}

export function modelList() {
  const wanted = wantedInUrl();
  const page = Math.max(parseInt(route.query.page) || 1, 1);
  // The first check of a zoo's graphs is slow, and must hold up no other list.
  const slot = `list ${wanted.opset} ${wanted.standard}`;
  const answer = load(`v1/search${queryText({ ...wanted, offset: (page - 1) * PAGE, limit: PAGE })}`, { slot, live: true });
  const saving = savingOf(queryText(wanted));
  const list = (found) => [
    found.matches.length > 0 && table(Object.values(COLUMNS), found.matches.map(row), sortingTitle(wanted)),
    found.total ? pager(page, found) : nothing(wanted.q, found),
    found.errors.map((error) => problem(error)),
  ];
  return h("section.card.models", { key: "list" },
    h("div.line",
      h("h1", "Models"),
      h("button", { disabled: saving.isBusy || !answer.value?.total, onclick: () => saving.run(() => saveCsv(queryText(wanted))) }, "Download CSV")),
    failureOfAction(saving),
    h("input", {
      type: "search", "aria-label": "Search", maxlength: 256, value: wanted.q,
      placeholder: "Search: words, @alias, op:Conv, tag:key=value",
      oninput: (event) => adjust({ q: event.target.value, page: null }),
    }),
    h("div.chips.filters",
      h("span.field", "Fits opset", opsetField("Fits opset", "any", { page: null }), h("span.quiet", `from ${LOWEST_OPSET} up`)),
      checkbox("Fits with only standard operators", wanted.standard, (standard) => adjust({ standard, page: null }))),
    shown(answer, list, (wanted.opset || wanted.standard) && "Checking each model's graph. The next time is quick…"));
}
