// The latest jobs, live.

import { call, jobEvents } from "./api.js";
import { byId, count, el, problem, size, versionLink } from "./dom.js";

const SHOWN = 30;
const KEPT = 1000;
const RECONNECT_MS = 2000;

export const jobItem = (title, status, ...details) =>
  el("li", {}, el("div.line", {}, el("span.name", {}, title), el(`span.chip.${status}`, {}, status)), ...details);

function item(job) {
  const title = job.version ? versionLink(`${job.name}@${job.version}`) : job.name || job.source;
  if (job.finished) return jobItem(title, job.status, job.error && problem(job.error));
  const cancel = el("button.link", {}, "Cancel");
  cancel.onclick = () => call(`v1/jobs/${job.id}`, { method: "DELETE" }).catch((e) => cancel.replaceWith(problem(e)));
  const isCounting = job.done_bytes > 0 && job.done_bytes < job.total_bytes;
  const note = [job.phase ?? "waiting", isCounting && `${size(job.done_bytes)} of ${size(job.total_bytes)}`];
  return jobItem(
    title,
    job.status,
    job.phase && el("progress", isCounting ? { value: job.done_bytes / job.total_bytes } : {}),
    el("div.line.quiet", {}, note.filter(Boolean).join(" · "), cancel),
  );
}

function show(jobs, items) {
  const newest = [...jobs.values()].sort((a, b) => (a.id < b.id ? 1 : -1));
  for (const job of newest.filter((job) => job.finished).slice(KEPT)) jobs.delete(job.id);
  const running = newest.filter((job) => job.status === "running");
  const failed = newest.filter((job) => job.status === "failed");
  const latest = [...running, ...newest.filter((job) => job.status !== "running")].slice(0, SHOWN);
  const shown = failed.length && byId("only-failed").checked ? failed : latest;
  byId("failures").hidden = !failed.length;
  byId("failed").textContent = count(failed.length);
  for (const job of shown) if (!items.has(job)) items.set(job, item(job));
  const pending = newest.filter((job) => !job.finished).length;
  byId("pending").textContent = pending ? `${count(pending)} to go` : "";
  byId("jobs").replaceChildren(...shown.map((job) => items.get(job)));
}

const visibilityChange = () =>
  new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

// A hidden tab lets go of its stream: a browser has six connections to a host, for all its tabs.
export async function followJobs(onPublished) {
  for (;;) {
    while (document.hidden) await visibilityChange();
    const jobs = new Map();
    const items = new WeakMap();
    const hiding = new AbortController();
    document.onvisibilitychange = () => hiding.abort();
    byId("only-failed").onchange = () => show(jobs, items);
    try {
      for await (const changed of jobEvents(hiding.signal)) {
        byId("connection").textContent = "";
        for (const job of changed) jobs.set(job.id, job);
        show(jobs, items);
        if (changed.some((job) => job.status === "published")) onPublished();
      }
    } catch (error) {
      if (hiding.signal.aborted) continue;
      console.info("the jobs' events broke off", error);
    }
    byId("connection").textContent = "Reconnecting…";
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}
