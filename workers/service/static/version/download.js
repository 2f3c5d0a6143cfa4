// Offers the original, an export, a NumPy module or the IR, and the command that does the same.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { size } from "../core/format.js";
import { perKey } from "../core/state.js";
import { adjust, route } from "../core/route.js";
import { token } from "../core/token.js";
import { LOWEST_OPSET, breakable, card, checkbox, choice, opsetField, quiet } from "../core/widgets.js";
import { opsetsOf } from "./overview.js";
import { downloadNotes, startDownload } from "./saver.js";

const [LOWEST_SOURCE, USUAL] = [7, 21];
const stateOf = perKey(() => ({ isCopied: false }));

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

const isWholeBundle = ({ manifest, part }) => Object.keys(manifest.parts).length > 0 && !part;

// A download is the service's `resource` with its `query`, or `export` with its `flags`. `suffix` goes into the command's file name.
function downloadOf(kind, opset, standard) {
  if (kind === "ir") return { title: "the IR", resource: "ir", suffix: "ir" };
  if (kind === "original") return { title: "the original", resource: "original", suffix: "original", flags: ["--original"] };
  if (kind === "numpy") return { title: "the NumPy module", resource: "numpy", suffix: "numpy", flags: ["--layout", "numpy"] };
  return {
    title: `the ${standard ? "standard " : ""}export at ${opset === "source" ? "the source's opset" : `opset ${opset}`}`,
    resource: "onnx", query: { opset, standard },
    suffix: `opset-${opset}${standard ? "-standard" : ""}`, flags: ["--opset", opset, ...(standard ? ["--standard"] : [])],
  };
}

// It names the version by its digest, which gives the same bytes from a copy or a mirror, or fails.
// The file has some of the digest too, since the command replaces one of the same name.
function command(view, { resource, suffix, flags }) {
  const { name, number, manifest, part } = view;
  const ref = `${name}@blake3:${manifest.digest}`;
  const words = [name.split("/").at(-1), number, manifest.digest.slice(0, 8), part?.replace(/\.onnx$/, ""), suffix];
  const file = words.filter(Boolean).join("-").replace(/^[-.]+|[^\p{L}\p{N}_.-]/gu, "_");
  if (resource === "ir") {
    const url = new URL(modelUrl(ref, "ir", { part }), location).href;
    return `curl --fail${token() ? ' -H "Authorization: Bearer $ONNX_INGEST_TOKEN"' : ""} -o ${quoted(`${file}.json`)} ${quoted(url)}`;
  }
  const target = [ref, resource === "numpy" || isWholeBundle(view) ? file : `${file}.onnx`];
  const options = [...flags, ...(part ? ["--part", part] : []), "--registry", new URL(".", location).href.slice(0, -1)];
  const rest = ref.startsWith("-") ? [...options, "--", ...target] : [...target, ...options];
  return ["onnx-ingest", "export", ...rest].map(quoted).join(" ");
}

// The clipboard's own API is missing on a page that comes over plain HTTP.
function copy(event) {
  getSelection().selectAllChildren(event.target.parentElement.querySelector("code"));
  return document.execCommand("copy");
}

function packing(view, kind) {
  const { manifest, part } = view;
  const hasData = part ? manifest.parts[part].data_files.length > 0 : manifest.files.length > 1;
  if (kind === "ir") return "One JSON file, without the weights.";
  if (kind === "numpy") return "A tar with model.py and its weights.";
  if (isWholeBundle(view)) return "A tar of the whole folder.";
  if (kind === "original") return hasData ? "A tar with the model and its data files." : "One ONNX file.";
  return "One ONNX file, or past 2 GiB a tar with its weights.";
}

export function downloadTab(view) {
  const { ref, manifest, part } = view;
  const opsets = opsetsOf(manifest, part);
  const isOneGraph = Boolean(part) || Object.keys(manifest.parts).length < 2;
  const possible = { source: opsets[0] >= LOWEST_SOURCE, opset: true, original: Boolean(manifest.recipe_digest), numpy: isOneGraph, ir: isOneGraph };
  const kind = [route.query.as, "source", "opset"].find((each) => possible[each] === true);
  const isExport = kind === "source" || kind === "opset";
  const standard = isExport && Boolean(route.query.standard);
  const download = downloadOf(kind, kind === "source" ? "source" : route.query.opset || String(USUAL), standard);
  const state = stateOf([ref, part, download.suffix].join(" "));
  const title = part ? `${download.title} of ${part}` : download.title;
  const option = (each, ...label) => choice("as", label, kind === each, () => adjust({ as: each }), !possible[each]);
  const ofOneGraph = (text) => h("span.quiet", isOneGraph ? `: ${text}` : ": choose a part first");
  return [
    h("form.card", { onsubmit: () => startDownload(ref, title, download.resource, { part, ...download.query }) },
      h("h2", "Download"),
      h("div",
        option("source", `An export at the source's opset (${opsets.join(", ") || "none"})`, h("span.quiet", ": the simplified graph, for wherever the source ran")),
        option("opset", "An export at opset ", opsetField("Opset", USUAL, { as: "opset" }), h("span.quiet", ` from ${LOWEST_OPSET} up`)),
        h("div.within", checkbox(["With only standard operators", h("span.quiet", ": for runtimes other than onnxruntime")], standard,
          (isOn) => adjust({ standard: isOn, as: isExport && kind }))),
        option("original", "The original", h("span.quiet", `: byte for byte${part ? "" : `, ${size(manifest.logical_bytes)}`}`)),
        option("numpy", "A NumPy module", ofOneGraph("Python code that needs no runtime")),
        option("ir", "The IR", ofOneGraph("the typed graph"))),
      h("div.chips", h("button.primary", "Download"), quiet(packing(view, kind))),
      downloadNotes(ref)),
    card("The same from a terminal",
      h("div.line.command",
        h("code", breakable(command(view, download))),
        h("button", { onclick: (event) => (state.isCopied = copy(event)) }, state.isCopied ? "Copied" : "Copy")),
      token() && quiet("It takes your token from ONNX_INGEST_TOKEN.")),
  ];
}
