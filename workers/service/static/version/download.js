// Offers the original, an export or the IR, and the command that does the same.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { size } from "../core/format.js";
import { perKey } from "../core/state.js";
import { adjust, route } from "../core/route.js";
import { token } from "../core/token.js";
import { breakable, card, choice, quiet } from "../core/widgets.js";
import { opsetsOf } from "./overview.js";
import { Saver } from "./saver.js";

const [LOWEST_SOURCE, LOWEST_CHOSEN, USUAL] = [7, 11, 21];
const stateOf = perKey(() => ({ saver: new Saver(), isCopied: false }));

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function command({ ref, name, manifest, part }, kind, opset) {
  const file = name.split("/").at(-1).replace(/^[-.]+|[^\p{L}\p{N}_.-]/gu, "_") || "model";
  if (kind === "ir") {
    const url = new URL(modelUrl(ref, "ir", { part }), location).href;
    return `curl --fail${token() ? ' -H "Authorization: Bearer $ONNX_INGEST_TOKEN"' : ""} -o ${quoted(`${file}.json`)} ${quoted(url)}`;
  }
  const target = [ref, Object.keys(manifest.parts).length && !part ? file : `${file}.onnx`];
  const flags = [
    ...(kind === "original" ? ["--original"] : ["--opset", opset]),
    ...(part ? ["--part", part] : []),
    ...["--registry", new URL(".", location).href.slice(0, -1)],
  ];
  const words = ref.startsWith("-") ? [...flags, "--", ...target] : [...target, ...flags];
  return ["onnx-ingest", "export", ...words].map(quoted).join(" ");
}

// The clipboard's own API is missing on a page that comes over plain HTTP.
function copy(event) {
  getSelection().selectAllChildren(event.target.parentElement.querySelector("code"));
  return document.execCommand("copy");
}

function packing({ manifest, part }, kind) {
  const hasData = part ? manifest.parts[part].data_files.length > 0 : manifest.files.length > 1;
  if (kind === "ir") return "One JSON file, without the weights.";
  if (Object.keys(manifest.parts).length && !part) return "A tar of the whole folder.";
  if (kind === "original") return hasData ? "A tar with the model and its data files." : "One ONNX file.";
  return "One ONNX file, or past 2 GiB a tar with its weights.";
}

export function downloadTab(view) {
  const { ref, manifest, part } = view;
  const opsets = opsetsOf(manifest, part);
  const possible = {
    source: opsets[0] >= LOWEST_SOURCE,
    opset: true,
    original: Boolean(manifest.recipe_digest),
    ir: Boolean(part) || Object.keys(manifest.parts).length < 2,
  };
  const kind = [route.query.as, "source", "opset"].find((each) => possible[each] === true);
  const wanted = kind === "source" ? "source" : route.query.opset || String(USUAL);
  const state = stateOf([ref, part, kind, wanted].join(" "));
  const option = (each, ...label) => choice("as", label, kind === each, () => adjust({ as: each }), !possible[each]);
  const download = () => {
    const isExport = kind === "source" || kind === "opset";
    state.saver.start(ref, isExport ? "onnx" : kind, { part, opset: isExport && wanted });
  };
  return [
    h("form.card", { onsubmit: download },
      h("h2", "Download"),
      h("div",
        option("source", `An export at the source's opset (${opsets.join(", ") || "none"})`, h("span.quiet", ": the simplified graph, for wherever the source ran")),
        option("opset", "An export at opset ", h("input.short", {
          inputmode: "numeric", "aria-label": "Opset", placeholder: USUAL, value: route.query.opset ?? "",
          oninput: (event) => adjust({ as: "opset", opset: event.target.value.trim() }),
        }), h("span.quiet", ` from ${LOWEST_CHOSEN} up`)),
        option("original", "The original", h("span.quiet", `: byte for byte${part ? "" : `, ${size(manifest.logical_bytes)}`}`)),
        option("ir", "The IR", h("span.quiet", possible.ir ? ": the typed graph" : ": choose a part first"))),
      h("div.chips", h("button.primary", { disabled: state.saver.isBusy }, "Download"), quiet(packing(view, kind))),
      state.saver.note()),
    card("The same from a terminal",
      h("div.line.command",
        h("code", breakable(command(view, kind, wanted))),
        h("button", { onclick: (event) => (state.isCopied = copy(event)) }, state.isCopied ? "Copied" : "Copy")),
      token() && quiet("It takes your token from ONNX_INGEST_TOKEN.")),
  ];
}
