// What differs between any two versions.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { load } from "../core/state.js";
import { adjust, href, hrefWith, route } from "../core/route.js";
import { breakable, card, longTable, quiet, select, shown } from "../core/widgets.js";

const OTHER = "@"; // no ref is spelled so

function changeList(changes) {
  if (!changes.length) return quiet("Nothing differs.");
  const sections = Map.groupBy(changes, (change) => change.section);
  const section = sections.has(route.query.section) ? route.query.section : null;
  const filter = (route.query.filter ?? "").trim().toLowerCase();
  const rows = (sections.get(section) ?? changes).filter((change) => change.name.toLowerCase().includes(filter));
  const tally = (each, number) =>
    h("a.chip.tally", { href: hrefWith({ section: each, changes: null }), "aria-current": String(each === section) }, `${each ?? "all"} ${count(number)}`);
  const row = (change) => [
    change.section,
    [breakable(change.name), change.part && h("div.quiet", breakable(change.part))],
    h("del", change.before),
    h("ins", change.after),
  ];
  return [
    h("div.chips",
      tally(null, changes.length),
      [...sections].map(([each, own]) => tally(each, own.length)),
      h("input.end", {
        type: "search", "aria-label": "Filter by name", placeholder: "Filter by name", value: route.query.filter ?? "",
        oninput: (event) => adjust({ filter: event.target.value }),
      })),
    rows.length ? h("div.changes", longTable("changes", ["Section|section", "Name", "Before", "After"], rows, row)) : quiet("No change has such a name."),
  ];
}

export function compareTab({ name, number, ref, part, history }) {
  const numbers = history.value?.numbers ?? [number];
  const versions = numbers.toReversed().map((each) => [`${name}@${each}`, `version ${each}`]);
  const [before, after] = [numbers.findLast((each) => each < number), numbers.find((each) => each > number)];
  // The first version is compared forwards, with the next.
  const usual = before ? [`${name}@${before}`, ref] : after ? [ref, `${name}@${after}`] : [OTHER, ref];
  const [base, target] = route.query.base ? [route.query.base, ref] : usual;
  const isOwn = versions.some(([each]) => each === base);
  const compare = (from, to) => (location.hash = href(to, { tab: "compare", base: from, part }));
  const onsubmit = (event) => compare(event.target.elements.other.value.trim(), target);
  const created = (input) => (input.value = base === OTHER ? "" : base);
  return card(null,
    h("form.chips", { onsubmit },
      "From", select("From", isOwn ? base : OTHER, [...versions, [OTHER, "another model…"]], (from) => compare(from, [OTHER, target].includes(from) ? ref : target)),
      !isOwn && [
        h("input", { key: base, name: "other", required: true, "aria-label": "The other model", placeholder: "name or name@version", created }),
        h("button", "Compare"),
      ],
      "to", select("To", target, versions, (to) => compare(base, to))),
    base !== OTHER && (route.query.base || history.value) && shown(load(modelUrl(target, "diff", { base, part })), changeList));
}
