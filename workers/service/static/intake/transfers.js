// Sends the models of a plan, one after the other, since a browser has only a few connections.

import { call, modelUrl, pause, request, upload } from "../core/api.js";
import { redraw } from "../core/dom.js";
import { Action } from "../core/state.js";
import { queryText } from "../core/route.js";
import { awaited, cancelJob, jobs, note } from "./jobs.js";
import { tarOf } from "./tar.js";
import { unzipped } from "./peek.js";

const RETRY_SECONDS = 2;
const BROKEN = {
  code: "broke-off",
  message: "The connection broke twice while the service was up. A proxy may limit an upload's size or time.",
};
const REASONS = { "queue-full": "the service's queue is full", [BROKEN.code]: "the connection broke" };

// Transfers, and notes of files that were left out. The latest plan comes first.
export const rows = [];
let queue = Promise.resolve();

const unique = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

// The service stores exactly the listed files, or nothing. The list has no digests, since a browser can hash
// only what it holds in memory whole, and not with BLAKE3.
function listed(files, query) {
  const list = `.${unique()}.json`;
  const text = JSON.stringify(files.map(([path, { size }]) => ({ path, size })));
  return [tarOf([...files, [list, new Blob([text])]]), { ...query, list }];
}

// A file that goes by itself needs no list: the request states its size.
async function bodyOf({ members, model, isBundle, isPacked }) {
  if (isPacked) return [model.file, { bundle: isBundle }];
  if (!isBundle && members.size === 1) return [model.file, {}];
  const files = [...members].filter(([, chosen]) => chosen !== model).map(([path, { file }]) => [path, file]);
  if (isBundle) return listed(files, { bundle: true });
  const file = `${unique()}.onnx`; // a lone model's own file has no name to keep
  const graph = model.isGzip ? await new Response(unzipped(model.file)).blob() : model.file;
  return listed([[file, graph], ...files], { file });
}

const answers = () => call("healthz").then(() => true, () => false);

// A browser does not say why an upload broke off.
async function causeOfBreak({ members }, error) {
  for (const { file, path } of members.values()) {
    if (await file.slice(0, 1).arrayBuffer().then(() => false, () => true)) {
      return { code: "unreadable", message: `${path} has changed or gone since it was chosen: choose it again` };
    }
  }
  if (error instanceof Error) return { code: "unreadable", message: `${error.message}: copy or download the file again` };
  return (await answers()) ? BROKEN : error;
}

class Transfer {
  key = unique();
  action = new Action();

  constructor(item) {
    this.item = item;
  }

  get isActive() {
    return !this.job && ["waiting", "uploading"].includes(this.status);
  }

  start(changes = {}) {
    const [mark, stop] = [unique(), new AbortController()];
    Object.assign(this.item, changes);
    Object.assign(this, { status: "waiting", share: 0, reason: "", error: null, job: null, stop, mark, isSent: false });
    // The service may have had the last byte by the time that the connection broke, or another replica the cancel.
    awaited.set(mark, (job) => {
      if (this.stop === stop) this.job = job;
      if (stop.signal.aborted && !job.finished) this.action.run(() => cancelJob(job));
    });
    queue = queue.then(() => this.#send(mark, stop.signal));
  }

  // A buffering proxy may have the whole upload, and pass it on later.
  cancel() {
    const url = `v1/jobs${queryText({ mark: this.mark })}`;
    this.status = "cancelled";
    this.stop.abort();
    if (this.isSent) this.action.run(() => request(url, { method: "DELETE" }));
  }

  async #send(mark, signal) {
    const show = (state) => signal.aborted || (Object.assign(this, state), redraw());
    let last = null;
    while (!signal.aborted && !this.job) {
      try {
        show({ status: "uploading", share: 0, isSent: true });
        const [body, query] = await bodyOf(this.item);
        const url = modelUrl(this.item.name, null, { ...query, source: this.item.source, mark });
        const job = await upload(url, body, signal, (share) => show({ share }));
        if (!jobs.has(job.id)) note(job);
      } catch (thrown) {
        if (signal.aborted) return;
        const error = thrown.status ? thrown : await causeOfBreak(this.item, thrown);
        // One break proves nothing: the service may have come back just after it.
        if (error === BROKEN ? last === BROKEN : !error.isPassing) return show({ status: "failed", error });
        show({ status: "waiting", reason: REASONS[error.code] ?? "the service is away" });
        last = error;
        await pause(1000 * (error.retrySeconds || RETRY_SECONDS));
      }
    }
  }
}

// An upload that was refused is no job, so only the tab can keep its row through a reload.
const REFUSED_KEY = `refused ${location.pathname}`;

for (const { item, error } of JSON.parse(sessionStorage.getItem(REFUSED_KEY)) ?? []) {
  rows.push(Object.assign(new Transfer(item), { status: "failed", error }));
}

addEventListener("pagehide", () => {
  const refused = rows.filter((row) => row.status === "failed" && !row.job);
  const kept = ({ item: { name, bytes, isBundle, isPacked }, error }) => ({ item: { name, bytes, isBundle, isPacked }, error });
  sessionStorage.setItem(REFUSED_KEY, JSON.stringify(refused.map(kept)));
});

export function send(items) {
  const transfers = items.map((item) => new Transfer(item));
  rows.unshift(...transfers);
  for (const transfer of transfers) transfer.start();
}

export function noteLeftOut(files) {
  if (files.length) rows.unshift({ key: unique(), leftOut: files });
}

export const isSending = () => rows.some((row) => row.isActive);
export const isUnderWay = (name) =>
  rows.some((row) => row.item?.name === name && (row.isActive || (row.job && !row.job.finished)));
