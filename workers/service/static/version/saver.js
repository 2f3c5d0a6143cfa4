// Hands a version's downloads to the browser.

import { call, modelUrl, save } from "../core/api.js";
import { h } from "../core/dom.js";
import { size } from "../core/format.js";
import { Action, perKey } from "../core/state.js";
import { breakable, failureOfAction, quiet } from "../core/widgets.js";

const downloadsOf = perKey(() => new Map());

// A link tells the page nothing of a refusal or of damage, so a dry run comes first. Nor can it send a token.
export function startDownload(ref, title, resource, query = {}) {
  const downloads = downloadsOf(ref);
  for (const [each, { saving }] of downloads) if (saving) downloads.delete(each);
  if (!downloads.has(title)) downloads.set(title, { action: new Action(), saving: null });
  const download = downloads.get(title);
  download.action.run(async () => {
    const { name, nbytes, error } = await call(modelUrl(ref, resource, { ...query, dry_run: true }));
    if (error) throw error;
    const { ticket } = await call(modelUrl(ref, "ticket"), { method: "POST" });
    save(modelUrl(ref, resource, { ...query, ticket }));
    download.saving = `Your browser is saving ${name}, ${size(nbytes)}.`;
  });
}

// Each download that is being checked or has failed, and those that began last.
export const downloadNotes = (ref) => [...downloadsOf(ref)].map(([title, { action, saving }]) =>
  h("div", { key: title },
    quiet(breakable(saving ?? (action.isBusy ? `Checking all of ${title} first…` : `Could not download ${title}:`))),
    failureOfAction(action)));
