// Hands a download to the browser.

import { call, modelUrl, save } from "../core/api.js";
import { size } from "../core/format.js";
import { Action } from "../core/state.js";
import { failureOfAction, quiet } from "../core/widgets.js";

export class Saver extends Action {
  #begun = null;

  // A link tells the page nothing of a refusal or of damage, so a dry run comes first. Nor can it send a token.
  start(ref, resource, query = {}) {
    return this.run(async () => {
      this.#begun = null;
      const { name, nbytes, error } = await call(modelUrl(ref, resource, { ...query, dry_run: true }));
      if (error) throw error;
      const { ticket } = await call(modelUrl(ref, "ticket"), { method: "POST" });
      save(modelUrl(ref, resource, { ...query, ticket }));
      this.#begun = `Your browser is saving ${name}, ${size(nbytes)}.`;
    });
  }

  note() {
    return this.isBusy ? quiet("Checking all of it first…") : failureOfAction(this) || (this.#begun && quiet(this.#begun));
  }
}
