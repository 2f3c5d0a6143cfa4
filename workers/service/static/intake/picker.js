// Takes the files and folders that are dropped on the page, or chosen in a dialog.

import { h, redraw } from "../core/dom.js";
import { may } from "../core/state.js";
import { addToPlan } from "./plan.js";

let isOver = false;

const promised = (start) => new Promise((resolve, reject) => start(resolve, reject));

async function* filesBelow(entry) {
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return yield { path, file: await promised(entry.file.bind(entry)) };
    const reader = entry.createReader();
    for (let some; (some = await promised(reader.readEntries.bind(reader))).length; ) {
      for (const child of some) yield* filesBelow(child);
    }
  } catch {
    yield { path, isUnreadable: true };
  }
}

// A drop's items can be read only while its event lasts.
async function dropped({ items }) {
  const given = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const files = [];
  for (const [entry, file] of given) {
    if (entry?.isDirectory) for await (const below of filesBelow(entry)) files.push(below);
    else files.push({ path: file.name, file });
  }
  return files;
}

export function acceptDrops() {
  for (const kind of ["dragover", "dragleave", "drop"]) {
    addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      isOver = kind === "dragover";
      if (kind === "drop") addToPlan(dropped(event.dataTransfer));
      redraw();
    });
  }
}

// `preset` has the `name` and `isBundle` that the plan starts with.
export function picker(tag, text, isFolder, preset) {
  const onchange = ({ target }) => {
    addToPlan([...target.files].map((file) => ({ path: file.webkitRelativePath || file.name, file })), preset);
    target.value = "";
  };
  return may("write") && h(`label.picker.${tag}`, text, h("input", { type: "file", multiple: true, webkitdirectory: isFolder, onchange }));
}

export const chooser = () =>
  h(isOver ? "section.card.drop.over" : "section.card.drop",
    h("strong.minor", "Drop models or folders here"),
    h("div.chips", picker("button", "Choose files", false), picker("button", "Choose a folder", true)));
