// One version: its head, and a tab. A tab gets the `view`, which `versionView` puts together.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, size, sum, when } from "../core/format.js";
import { load } from "../core/state.js";
import { href, hrefWith, route } from "../core/route.js";
import { breakable, card, facts, problem, quiet, select, shown, versionLink } from "../core/widgets.js";
import { compareTab } from "./compare.js";
import { costTab } from "./cost.js";
import { downloadTab } from "./download.js";
import { filesTab } from "./files.js";
import { graphTab } from "./graph.js";
import { historyTab } from "./history.js";
import { labelEditor, removal } from "./editors.js";
import { opsetsOf, overviewTab } from "./overview.js";
import { relatedTab } from "./related.js";
import { errorText, stepsText, variantsTab } from "./variants.js";

const TABS = {
  overview: { title: "Overview", draw: overviewTab, parts: "any" },
  files: { title: "Files", draw: filesTab },
  cost: { title: "Cost", draw: costTab, parts: "one" },
  graph: { title: "Graph", draw: graphTab, parts: "one" },
  variants: { title: "Variants", draw: variantsTab },
  related: { title: "Related", draw: relatedTab },
  compare: { title: "Compare", draw: compareTab, parts: "any" },
  history: { title: "History", draw: historyTab },
  download: { title: "Download", draw: downloadTab, parts: "any" },
};

const TYPED = /^(dim\..*|as|opset|standard)$/s; // what a change of tab keeps of the address

// A name or an alias is followed as it moves.
function numberOf(name, which, history) {
  if (/^\d+$/.test(which)) return Number(which);
  if (/^blake3:/i.test(which)) return load(modelUrl(`${name}@${which}`)).value?.version;
  return which === undefined ? history?.numbers.at(-1) : new Map(Object.entries(history?.aliases ?? {})).get(which);
}

function summary(manifest) {
  const { producer, source, time, actor, variant } = manifest.provenance;
  const parts = Object.keys(manifest.parts).length;
  return [
    quiet(h("code", { title: manifest.digest }, manifest.digest.slice(0, 12)), " from ", breakable(source), `, added ${when(time)}`, actor && ` by ${actor}`),
    variant && quiet(
      "A variant of ", versionLink(`${variant.parent.name}@blake3:${variant.parent.digest}`, `${variant.parent.name}@${variant.parent.version}`),
      ": ", breakable(stepsText(variant.steps)), `. Error: ${errorText(variant)}.`),
    facts({
      Parts: parts > 0 && count(parts),
      Nodes: count(sum(Object.values(manifest.operators))),
      Parameters: manifest.parameters > 0 && count(manifest.parameters),
      Size: size(manifest.logical_bytes),
      "Shapes resolved": manifest.values > 0 && `${Math.floor((100 * manifest.resolved) / manifest.values)}%`,
      "Source's opset": opsetsOf(manifest).join(", "),
      Producer: producer,
    }),
  ];
}

function head(view, answer) {
  const { name, number, history } = view;
  const latest = history.value?.numbers.at(-1);
  return card(null,
    h("div.line",
      h("h1", breakable(name), number && h("span.quiet", `@${number}`)),
      h("nav", latest > number && versionLink(`${name}@${latest}`, `The latest is version ${latest}`), view.exists && removal(view))),
    view.exists && labelEditor(view),
    answer ? shown(answer, summary) : quiet("Loading…"),
    view.manifest && !history.value && history.error && problem(history.error, history.reload));
}

function partPicker({ manifest, part }, tab) {
  const paths = Object.keys(manifest.parts).map((path) => [path, path]);
  if (!tab.parts || paths.length < 2) return null;
  const options = tab.parts === "any" ? [["", "All parts"], ...paths] : paths;
  return h("label.chips", "Part", select("Part", part ?? "", options, (path) => (location.hash = hrefWith({ part: path }))));
}

export function versionView(wanted) {
  const [, name, which] = wanted.match(/^([^@]*)(?:@(.*))?$/s);
  const history = load(modelUrl(name, "history"), { live: true });
  const number = numberOf(name, which, history.value);
  const ref = number ? `${name}@${number}` : wanted;
  const exists = history.value?.numbers.includes(number);
  // For a version that the history lacks, the service is asked until it has it or says why not.
  const isSettled = history.value || history.error;
  const answer = (number || isSettled) && load(modelUrl(ref), { live: !exists });
  const manifest = answer?.value;
  const id = manifest ? (Object.hasOwn(TABS, route.query.tab) ? route.query.tab : "overview") : "history";
  const paths = Object.keys(manifest?.parts ?? {});
  const chosen = paths.length > 1 && paths.includes(route.query.part) ? route.query.part : null;
  const part = chosen ?? (TABS[id].parts === "one" ? paths[0] : null);
  const view = { name, number, ref, history, exists, manifest, part };
  const typed = Object.fromEntries(Object.entries(route.query).filter(([key]) => TYPED.test(key)));
  const tabLink = ([each, { title }]) =>
    h("a", { role: "tab", "aria-selected": String(each === id), href: href(wanted, { tab: each !== "overview" && each, part: chosen, ...typed }) }, title);
  return h("div.stack", { key: name },
    head(view, answer),
    manifest && [h("div.tabs", { role: "tablist" }, Object.entries(TABS).map(tabLink)), partPicker(view, TABS[id])],
    (manifest || answer?.error) && h("div.stack", { key: id, role: "tabpanel" }, TABS[id].draw(view)));
}
