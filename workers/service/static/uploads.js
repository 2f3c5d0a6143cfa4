// Files that are dropped on the page, or chosen.

import { upload } from "./api.js";
import { byId, el, problem } from "./dom.js";
import { jobItem } from "./jobs.js";

const MODEL = /\.(onnx|onnx\.gz|tar|tar\.gz|tgz)$/i;
let queue = Promise.resolve();

function bodyOf(model, dataFiles) {
  if (!dataFiles.length || !/\.onnx$/i.test(model.name)) return model;
  const form = new FormData();
  for (const file of [model, ...dataFiles]) form.append("files", file);
  return form;
}

// One after the other, since a browser has only a few connections.
function send(name, body) {
  const progress = el("progress", { value: 0 });
  const item = byId("uploads").appendChild(jobItem(name, "uploading", progress));
  queue = queue
    .then(() => upload(name, body, (share) => (progress.value = share)))
    .then(
      () => item.remove(),
      (error) => {
        const dismiss = el("button.link", { onclick: () => failed.remove() }, "Dismiss");
        const failed = jobItem(name, "failed", problem(error), dismiss);
        item.replaceWith(failed);
      },
    );
}

// Among several models, a data file goes with those whose name it starts with, or else with all.
function take(files) {
  const named = files.filter((file) => MODEL.test(file.name));
  const models = named.length ? named : files;
  const belongs = (file, model) => file.name.startsWith(model.name);
  const given = byId("name").value.trim();
  for (const model of models) {
    const data = files.filter(
      (file) => !models.includes(file) && (belongs(file, model) || !models.some((m) => belongs(file, m))),
    );
    const own = model.name.replace(MODEL, "").replaceAll("@", "_");
    send(given ? (models.length > 1 ? `${given}/${own}` : given) : own, bodyOf(model, data));
  }
  byId("name").value = byId("files").value = "";
}

export function acceptUploads() {
  byId("files").onchange = (event) => take([...event.target.files]);
  for (const kind of ["dragover", "dragleave", "drop"]) {
    addEventListener(kind, (event) => {
      event.preventDefault();
      byId("drop").classList.toggle("over", kind === "dragover");
      if (kind === "drop") take([...event.dataTransfer.files]);
    });
  }
}
