// The copies, variants and fine-tunes of a version, found by their content.

import { modelUrl } from "../core/api.js";
import { percent } from "../core/format.js";
import { load } from "../core/state.js";
import { card, chip, keyed, longTable, quiet, shown, versionLink } from "../core/widgets.js";

const HEADINGS = ["Version", "Relation", "Weights in common|figure", "|number|minor"];

export function relatedTab({ ref }) {
  const row = ({ name, version, relation, share }) => {
    const other = `${name}@${version}`;
    return keyed(other, [versionLink(other), chip("tag", relation), percent(share), versionLink(other, "Changes", { tab: "compare", base: ref })]);
  };
  return card("Related models", shown(load(modelUrl(ref, "related")), (relatives) =>
    relatives.length
      ? [quiet("Weights count as in common if they are equal, or tuned from each other."), longTable("related", HEADINGS, relatives, row)]
      : quiet("No other version is a copy, a variant or a fine-tune of this one, or has its graph.")));
}
