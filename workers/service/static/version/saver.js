// Hands a download to the browser.

import { call, modelUrl, request } from "../core/api.js";
import { size } from "../core/format.js";
import { Action } from "../core/state.js";
import { failureOfAction, quiet } from "../core/widgets.js";

export class Saver extends Action {
  #begun = null;

  // A link tells the page nothing of a refusal, so the answer's head is fetched first. Nor can it send a token.
  start(ref, resource, query = {}) {
    return this.run(async () => {
      this.#begun = null;
      const { headers, body } = await request(modelUrl(ref, resource, query));
      await body.cancel();
      const { ticket } = await call(modelUrl(ref, "ticket"), { method: "POST" });
      Object.assign(document.createElement("a"), { href: modelUrl(ref, resource, { ...query, ticket }), download: "" }).click();
      const name = decodeURIComponent(headers.get("Content-Disposition").split("UTF-8''").at(-1));
      const length = headers.get("Content-Length");
      this.#begun = `Your browser is saving ${name}${length ? `, ${size(Number(length))}` : ""}.`;
    });
  }

  note() {
    return this.isBusy ? quiet("Preparing…") : failureOfAction(this) || (this.#begun && quiet(this.#begun));
  }
}
