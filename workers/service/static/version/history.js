// A model's versions and its log, both live.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, size, when } from "../core/format.js";
import { load } from "../core/state.js";
import { card, chip, keyed, longTable, problem, shown, tagText, versionLink } from "../core/widgets.js";
import { aliasesOf } from "./editors.js";

const HEADINGS = ["Version", "Nodes|number|minor", "Size|number", "Added|number|minor", "|number"];

function versions({ name, number }, history) {
  const rows = new Map(history.versions.map((row) => [row.version, row]));
  const row = (each) => {
    const [known, ref, title] = [rows.get(each), `${name}@${each}`, `Version ${each}`];
    return keyed(each, [
      h("div.chips",
        each === number ? h("strong", title) : versionLink(ref, title),
        !known && chip("failed", "damaged"),
        aliasesOf(history, each).map((alias) => chip("alias", `@${alias}`)),
        Object.entries(known?.tags ?? {}).map((tag) => chip("tag", tagText(...tag)))),
      known && count(known.nodes),
      known && size(known.logical_bytes),
      known && when(known.time),
      known && each !== history.numbers[0] && versionLink(ref, "Changes", { tab: "compare" }),
    ]);
  };
  return [longTable("versions", HEADINGS, history.numbers.toReversed(), row), history.errors.map((error) => problem(error))];
}

function deed({ action, version, alias, previous, tags }) {
  const tagged = ([key, value]) => (value === null ? `deleted the tag ${key}` : `set the tag ${tagText(key, value)}`);
  return {
    publish: `published version ${version}`,
    remove: `removed version ${version}`,
    alias: previous ? `moved @${alias} from version ${previous} to ${version}` : `set @${alias} on version ${version}`,
    unalias: `deleted @${alias} from version ${version}`,
    tag: `${Object.entries(tags).map(tagged).join(", ")} on version ${version}`,
  }[action];
}

function logTable(entries) {
  const rows = entries.map((entry, index) => keyed(index, [entry.actor ?? "someone", deed(entry), entry.time && when(entry.time)]));
  return h("div.log", longTable("log", ["Who", "What", "When|figure"], rows.reverse(), (row) => row));
}

// The log outlasts the versions. What the head already says of a missing model is not said again.
export function historyTab(view) {
  const log = load(modelUrl(view.name, "log", { skip_damage: true }), { live: true });
  const isWorthShowing = (answer) => view.manifest || answer.value;
  return [
    isWorthShowing(view.history) && card("Versions", shown(view.history, (history) => versions(view, history))),
    isWorthShowing(log) && card("Log", shown(log, logTable)),
  ];
}
