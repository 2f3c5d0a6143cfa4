// The list of models. It holds one page at a time, however many the registry has.

import { h } from "./core/dom.js";
import { count, plural, size, when } from "./core/format.js";
import { load, may } from "./core/state.js";
import { adjust, href, hrefWith, queryText, route } from "./core/route.js";
import { chip, keyed, problem, quiet, shown, table, tagText, versionLink } from "./core/widgets.js";

const PAGE = 50;
const TAGS = 4;
const HEADINGS = ["Name", "Version|number", "Nodes|number|minor", "Size|number", "Added|number|minor"];

function row({ found, latest, aliases, tags }) {
  const at = (version) => ({ href: href(`${found.name}@${version}`) });
  const tag = ({ key, value, version }) =>
    h("a.chip", at(version), tagText(key, value), version !== found.version && ` on ${version}`);
  return keyed(found.name, [
    h("div.chips",
      h("span.name", versionLink(`${found.name}@${found.version}`, found.name)),
      Object.entries(aliases).map(([alias, version]) => h("a.chip.alias", at(version), `@${alias} → ${version}`)),
      tags.slice(0, TAGS).map(tag),
      tags.length > TAGS && chip("tag", `+${plural(tags.length - TAGS, "tag")}`),
      found.warnings > 0 && chip("warning", plural(found.warnings, "warning"))),
    [found.version, latest !== found.version && h("span.quiet", ` of ${latest}`)],
    count(found.nodes),
    size(found.logical_bytes),
    when(found.time),
  ]);
}

function pager(page, { matches, offset, total }) {
  const turn = (text, to, isPossible) =>
    h("button", { disabled: !isPossible, onclick: () => (location.hash = hrefWith({ page: to > 1 && to })) }, text);
  const all = plural(total, "model");
  const range = matches.length > 0 && total > PAGE && `${count(offset + 1)}–${count(offset + matches.length)} of `;
  const last = Math.ceil(total / PAGE);
  return h("div.line",
    h("span.quiet", { role: "status" }, range, all),
    (page > 1 || last > 1) &&
      h("nav", turn("Previous", Math.min(page - 1, last), page > 1), turn("Next", page + 1, page < last)));
}

function nothing(text) {
  if (text.trim()) return quiet("No model matches.");
  return quiet("No models yet.", may("write") && " Drop one on this page.");
}

export function modelList() {
  const { q = "" } = route.query;
  const page = Math.max(parseInt(route.query.page) || 1, 1);
  const answer = load(`v1/search${queryText({ q, offset: (page - 1) * PAGE, limit: PAGE })}`, { slot: "list", live: true });
  return h("section.card.models", { key: "list" },
    h("h1", "Models"),
    h("input", {
      type: "search", "aria-label": "Search", maxlength: 256, value: q,
      placeholder: "Search: words, @alias, op:Conv, tag:key=value",
      oninput: (event) => adjust({ q: event.target.value, page: null }),
    }),
    shown(answer, (found) => [
      found.matches.length > 0 && table(HEADINGS, found.matches.map(row)),
      found.total ? pager(page, found) : nothing(q),
      found.errors.map((error) => problem(error)),
    ]));
}
