// A version's source files, and a bundle's parts.

import { h } from "../core/dom.js";
import { count, size, sum } from "../core/format.js";
import { breakable, card, chip, linkButton, longTable, quiet, versionLink } from "../core/widgets.js";
import { downloadNotes, startDownload } from "./saver.js";

export function partsCard({ ref, manifest }) {
  const headings = ["Part", "Inputs|number|minor", "Outputs|number|minor", "Nodes|number", "Weights|number"];
  const row = ([path, part]) => [
    versionLink(ref, path, { part: path }),
    count(part.inputs.length),
    count(part.outputs.length),
    count(sum(Object.values(part.operators))),
    size(sum(part.weights.map((weight) => weight.nbytes))),
  ];
  return card("Parts", longTable("parts", headings, Object.entries(manifest.parts), row));
}

export function filesTab(view) {
  const { ref, manifest: { files, parts, recipe_digest } } = view;
  const dataFiles = new Set(Object.values(parts).flatMap((part) => part.data_files));
  const row = ({ path, size: bytes, digest }) => [
    h("div.chips", h("span", breakable(path)), Object.hasOwn(parts, path) && chip("alias", "part"), dataFiles.has(path) && chip("tag", "data")),
    h("code.quiet", { title: digest }, digest.slice(0, 12)),
    size(bytes),
    linkButton("Download", () => startDownload(ref, path, `files/${encodeURIComponent(path)}`), { "aria-label": `Download ${path}` }),
  ];
  const none = recipe_digest
    ? "A version of format 1 does not list its files. The original, under Download, has them."
    : "This version was published from a graph, and has no source files.";
  return [
    Object.keys(parts).length > 0 && partsCard(view),
    card("Files", downloadNotes(ref), files.length ? longTable("files", ["Path", "BLAKE3|minor", "Size|number", "|number"], files, row) : quiet(none)),
  ];
}
