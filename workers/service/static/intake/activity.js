// This page's uploads, and the service's other jobs. A row keeps its place from its start to its outcome.

import { h } from "../core/dom.js";
import { count, plural, size } from "../core/format.js";
import { Action, may } from "../core/state.js";
import { breakable, checkbox, chip, explanation, failureOfAction, linkButton, problem, quiet, unfolding, versionLink } from "../core/widgets.js";
import { picker } from "./picker.js";
import { awaited, cancelJob, jobs, repeatJob } from "./jobs.js";
import { rows } from "./transfers.js";

const SHOWN = 20;
const narrow = matchMedia("(width < 900px)");
const actions = new Map();
let onlyFailed = false;

const bytesOf = (done, total) => (done > 0 && done < total ? `${size(done)} of ${size(total)}` : total > 0 && size(total));

// All rows have one form, so that an upload's Cancel is still the same button when it has become a job.
const row = (key, { title, status, share, notes, error, details }, action, buttons) =>
  h("li", { key },
    h("div.line", h("span.name", title), chip(status, status)),
    share !== undefined && h("progress", { value: share }),
    error && problem(error),
    details,
    h("div.line.quiet", h("span", notes.filter(Boolean).join(" · ")), h("span.buttons", buttons)),
    action && failureOfAction(action));

// The watcher gives up on a file that is still being copied, and takes it up again by itself.
const isArriving = (job) => job.kind === "watched" && job.status === "cancelled";

function stateOf(job, bytes = 0) {
  const total = job.total_bytes ?? bytes;
  const title = job.version ? versionLink(`${job.name}@${job.version}`) : breakable(job.name || job.source);
  const watched = job.kind === "watched" && "watched folder";
  if (isArriving(job)) return { title, status: "incomplete", notes: [watched, "it is taken once all of it has arrived"] };
  if (!job.finished) {
    const share = job.done_bytes > 0 && job.done_bytes < total ? job.done_bytes / total : null;
    return { title, status: job.status, share, notes: [watched, job.phase, bytesOf(job.done_bytes, total)] };
  }
  const stored = job.status === "published" && `${size(job.new_bytes)} new`;
  const leftOut = job.warnings.filter((warning) => warning.code === "left-out");
  const others = job.warnings.length - leftOut.length;
  const retried = watched && job.error && "tried again when the file changes";
  return {
    title, status: job.status, error: job.error,
    notes: [watched, retried, bytesOf(0, total), stored, others && plural(others, "warning")],
    details: leftOut.map((warning) => h("p.warn", explanation(warning))),
  };
}

const canRepeat = ({ status, kind }) => kind !== "variant" && (status === "failed" || status === "cancelled");
const dismiss = (own) => linkButton("Dismiss", () => rows.includes(own) && rows.splice(rows.indexOf(own), 1));
const chooseAgain = (name, isBundle, isFolder = isBundle) => picker("link", "Choose it again", isFolder, { name, isBundle });

function transferRow(transfer) {
  const { item, job, status, share, action } = transfer;
  const isUploading = status === "uploading";
  const sent = isUploading ? `${size(Math.round(share * item.bytes))} of ${size(item.bytes)}` : size(item.bytes);
  const state = job ? stateOf(job, item.bytes) : {
    title: breakable(item.name), status, error: transfer.error, share: isUploading ? share : undefined,
    notes: [sent, status === "waiting" && transfer.reason],
  };
  const isOver = job ? job.finished : !transfer.isActive;
  // A browser cannot read a chosen file that has changed since, or after a reload.
  const hasFiles = Boolean(item.members) && state.error?.code !== "unreadable";
  const mayBeBundle = hasFiles && item.isPacked && !item.isBundle && (state.error || state.details?.length > 0);
  const again = (changes) => () => transfer.isActive || transfer.start(changes);
  return row(transfer.key, state, action, [
    !isOver && linkButton("Cancel", () => (transfer.job ? action.run(() => cancelJob(transfer.job)) : transfer.cancel())),
    mayBeBundle && linkButton("Send as a bundle", again({ isBundle: true })),
    canRepeat(state) && hasFiles && linkButton("Retry", again()),
    state.status === "failed" && chooseAgain(item.name, item.isBundle, item.isBundle && !item.isPacked),
    isOver && dismiss(transfer),
  ]);
}

function leftOutRow(own) {
  const lines = (some) => h("ul.files", some.map(({ path, reason }) => h("li", breakable(path), h("span.quiet", `: ${reason}`))));
  const details = h("details", h("summary", "Which, and why"), unfolding("left", own.leftOut, lines));
  return row(own.key, { title: plural(own.leftOut.length, "file"), status: "skipped", notes: [], details }, null, dismiss(own));
}

export function jobRow(job) {
  const run = (task) => () => actions.set(job.id, new Action()).get(job.id).run(() => task(job));
  // The service keeps no upload whose job has ended.
  const again = job.kind === "upload"
    ? chooseAgain(job.name, job.bundle)
    : linkButton("Retry", run(repeatJob));
  const buttons = [!job.finished && linkButton("Cancel", run(cancelJob)), canRepeat(job) && again];
  return row(job.id, stateOf(job), actions.get(job.id), may("write") && job.kind !== "watched" && buttons);
}

const otherJobs = () => [...jobs.values()].filter((job) => !awaited.has(job.mark) && !job.outdated).sort((a, b) => (a.id < b.id ? 1 : -1));

export function activityCard() {
  const [others, hasFailed] = [otherJobs(), (each) => (each.job ?? each).status === "failed"];
  const failed = [...rows, ...others].filter(hasFailed).length;
  const pending = rows.filter((own) => own.isActive).length + [...jobs.values()].filter((job) => !job.finished).length;
  const wanted = (all) => (onlyFailed && failed ? all.filter(hasFailed) : all);
  const listed = wanted(others);
  const withRunning = (some) => [...some, ...listed.slice(some.length).filter((job) => job.status === "running")];
  return h("details.card.activity", { open: !narrow.matches || rows.length > 0 },
    h("summary", h("h2", "Jobs ", pending > 0 && h("span.quiet", `${count(pending)} to go`))),
    failed > 0 && h("div.bad", checkbox(`Only the ${count(failed)} failed`, onlyFailed, (isOn) => (onlyFailed = isOn))),
    h("div.rows",
      unfolding("uploads", wanted(rows), (some) => h("ul", some.map((own) => (own.leftOut ? leftOutRow : transferRow)(own)))),
      unfolding("jobs", listed, (some) => h("ul", withRunning(some).map(jobRow)), SHOWN),
      !rows.length && !others.length && quiet("None yet.")));
}
