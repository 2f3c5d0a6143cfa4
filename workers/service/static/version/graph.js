// The graph in Netron. The frame goes when its tab is left, since Netron cannot lay out what is hidden.

import { modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { perKey } from "../core/state.js";
import { queryText } from "../core/route.js";
import { problem } from "../core/widgets.js";

const stateOf = perKey(() => ({ attempt: 0, error: null }));

export function graphTab({ ref, part }) {
  const url = new URL(modelUrl(ref, "onnx", { form: "graph", part }), location).href;
  const state = stateOf(url);
  return [
    state.error && problem(state.error, () => (state.attempt += 1)),
    h("iframe", {
      key: `${state.attempt} ${url}`, title: "The graph in Netron",
      src: `viewer/index.html${queryText({ url, identifier: "model.onnx" })}`,
      onload: () => (state.error = null), onfailure: (event) => (state.error = event.detail),
    }),
  ];
}
