// The latest jobs, live.

import { call, jobEvents } from "./api.js";
import { byId, count, el, problem, size, versionLink } from "./dom.js";

const SHOWN = 30;
const KEPT = 1000;
const RECONNECT_MS = 2000;

export const jobItem = (title, status, ...details) =>
  el("li", {}, el("div.line", {}, el("span.name", {}, title), el(`span.chip.${status}`, {}, status)), ...details);

function item(job) {
  const ref = `${job.name}@${job.version}`;
  if (job.finished) return jobItem(job.version ? versionLink(ref) : job.name, job.status, job.error && problem(job.error));
  const cancel = el("button.link", {}, "Cancel");
  cancel.onclick = () => call(`v1/jobs/${job.id}`, { method: "DELETE" }).catch((e) => cancel.replaceWith(problem(e)));
  const isCounting = job.done_bytes > 0 && job.done_bytes < job.total_bytes;
  const note = [job.phase ?? "waiting", isCounting && `${size(job.done_bytes)} of ${size(job.total_bytes)}`];
  return jobItem(
    job.name,
    job.status,
    job.phase && el("progress", isCounting ? { value: job.done_bytes / job.total_bytes } : {}),
    el("div.line.quiet", {}, note.filter(Boolean).join(" · "), cancel),
  );
}

function show(jobs, items) {
  const newest = [...jobs.values()].sort((a, b) => (a.id < b.id ? 1 : -1));
  for (const job of newest.filter((job) => job.finished).slice(KEPT)) jobs.delete(job.id);
  const running = newest.filter((job) => job.status === "running");
  const shown = [...running, ...newest.filter((job) => job.status !== "running")].slice(0, SHOWN);
  for (const job of shown) if (!items.has(job)) items.set(job, item(job));
  const pending = newest.filter((job) => !job.finished).length;
  byId("pending").textContent = pending ? `${count(pending)} to go` : "";
  byId("jobs").replaceChildren(...shown.map((job) => items.get(job)));
}

export async function followJobs(onPublished) {
  for (;;) {
    const jobs = new Map();
    const items = new WeakMap();
    try {
      for await (const changed of jobEvents()) {
        byId("connection").textContent = "";
        for (const job of changed) jobs.set(job.id, job);
        show(jobs, items);
        if (changed.some((job) => job.status === "published")) onPublished();
      }
    } catch (error) {
      console.info("the jobs' events broke off", error);
    }
    byId("connection").textContent = "Reconnecting…";
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}
