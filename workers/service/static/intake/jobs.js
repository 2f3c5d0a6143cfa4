// The service's jobs, live.

import { call, jobEvents, pause } from "../core/api.js";
import { redraw } from "../core/dom.js";
import { refresh } from "../core/state.js";

const KEPT = 1000;
const RECONNECT_MS = 1000;

export const jobs = new Map();
export const connection = { isLost: false };

// By `mark`, what to call with each state of the job that an upload of this page has become.
export const awaited = new Map();

export function note(job) {
  if (jobs.get(job.id)?.finished && !job.outdated) return; // an answer may come after the event that outdates it
  jobs.set(job.id, job);
  awaited.get(job.mark)?.(job);
  redraw();
}

export const cancelJob = async (job) => note(await call(`v1/jobs/${job.id}`, { method: "DELETE" }));

export async function repeatJob({ source, name, bundle, aliases, tags }) {
  const job = await call("v1/jobs", { method: "POST", json: { source, name, bundle, aliases, tags } });
  if (!jobs.has(job.id)) note(job);
}

function forgetOld() {
  const finished = [...jobs.values()].filter((job) => job.finished);
  for (const job of finished.slice(0, -KEPT)) jobs.delete(job.id);
}

// The service that answers now may be one that never knew a job, which would then wait for ever.
async function settleLost() {
  for (const job of [...jobs.values()].filter((job) => !job.finished)) {
    const error = await call(`v1/jobs/${job.id}`).then(() => null, (failure) => failure);
    if (error?.code !== "unknown-job") continue;
    const message = "the service was restarted or replaced, and no longer knows this job";
    note({ ...job, status: "failed", finished: true, error: { code: error.code, message } });
  }
}

const visibilityChange = () =>
  new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

// A hidden tab lets go of its stream: a browser has six connections to a host, for all its tabs.
export async function followJobs() {
  for (;;) {
    while (document.hidden) await visibilityChange();
    const hiding = new AbortController();
    document.onvisibilitychange = () => hiding.abort();
    let isFirst = true;
    try {
      for await (const changed of jobEvents(hiding.signal)) {
        if (isFirst) settleLost();
        if (isFirst || changed.some((job) => job.status === "published")) refresh();
        connection.isLost = isFirst = false;
        changed.forEach(note);
        forgetOld();
        redraw();
      }
    } catch (error) {
      if (hiding.signal.aborted) continue;
      console.info("the jobs' events broke off", error);
    }
    connection.isLost = true;
    redraw();
    await pause(RECONNECT_MS);
  }
}
