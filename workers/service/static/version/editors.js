// Changes a version's aliases and tags, and removes it, as far as the token's role allows.

import { call, modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { Action, may, perKey, refresh } from "../core/state.js";
import { href } from "../core/route.js";
import { chip, linkButton, problem, tagText } from "../core/widgets.js";

const editorOf = perKey(() => ({ kind: null, text: "", action: new Action() }));
const removalOf = perKey(() => ({ isOpen: false, action: new Action() }));

export const aliasesOf = (history, number) => Object.keys(history.aliases).filter((alias) => history.aliases[alias] === number);

// `expect` is where the user saw the alias, so that a move which someone made meanwhile is not undone.
const changeAlias = (ref, method, alias, expect) => () =>
  call(modelUrl(ref, `aliases/${encodeURIComponent(alias)}`, { expect }), { method });

const changeTag = (ref, key, value) => () => call(modelUrl(ref, "tags"), { method: "PATCH", json: { [key]: value } });

// What the typed text would do, as the button's words and the request.
function intent({ kind, text }, { ref, number, history }) {
  if (kind === "tag") {
    const [key, ...value] = text.split("=");
    return ["Set tag", changeTag(ref, key.trim(), value.join("=").trim())];
  }
  const alias = text.trim().replace(/^@/, "");
  const from = Object.hasOwn(history.value.aliases, alias) ? history.value.aliases[alias] : 0;
  return [from && from !== number ? `Move from version ${from}` : "Set alias", changeAlias(ref, "PUT", alias, from)];
}

export function labelEditor(view) {
  const { ref, number, history: { value: history } } = view;
  const editor = editorOf(ref);
  const apply = (change) => editor.action.run(async () => {
    await change().finally(refresh);
    editor.kind = null;
  });
  const edit = (kind) => () => Object.assign(editor, { kind, text: "", action: new Action() });
  const remover = (what, change) =>
    may("write") && linkButton("×", () => apply(change), { "aria-label": `Delete ${what}`, title: `Delete ${what}` });
  const aliasChip = (alias) => chip("alias", `@${alias}`, remover(`the alias ${alias}`, changeAlias(ref, "DELETE", alias, number)));
  const tagChip = ([key, value]) => chip("tag", tagText(key, value), remover(`the tag ${key}`, changeTag(ref, key, null)));
  const [verb, change] = editor.kind ? intent(editor, view) : [];
  const { error, again } = editor.action;
  const isAlias = editor.kind === "alias";
  return [
    h("div.chips.labels",
      aliasesOf(history, number).map(aliasChip),
      Object.entries(history.versions.find((row) => row.version === number)?.tags ?? {}).map(tagChip),
      may("write") && [linkButton("+ Alias", edit("alias")), linkButton("+ Tag", edit("tag"))]),
    editor.kind && h("form.chips", { key: editor.kind, onsubmit: () => apply(change) },
      h("input", {
        "aria-label": isAlias ? "Alias" : "Tag", placeholder: isAlias ? "prod" : "key=value", list: isAlias && "aliases",
        required: true, pattern: ".*[^\\s@.].*", value: editor.text,
        created: (input) => input.focus(), oninput: (event) => (editor.text = event.target.value),
      }),
      h("datalist", { id: "aliases" }, Object.keys(history.aliases).map((alias) => h("option", alias))),
      h("button.primary", { disabled: editor.action.isBusy }, verb),
      h("button", { type: "button", onclick: edit(null) }, "Cancel")),
    error && problem(error, !(error.status < 500) && again), // what was refused would be refused again
  ];
}

export function removal({ name, number, ref, history }) {
  if (!may("admin")) return null;
  const state = removalOf(ref);
  const aliases = aliasesOf(history.value, number);
  const isLast = history.value.numbers.length === 1;
  const close = () => Object.assign(state, { isOpen: false, action: new Action() });
  const remove = async () => {
    await call(modelUrl(ref, null, { force: aliases.length > 0 }), { method: "DELETE" }).finally(refresh);
    close();
    location.hash = isLast ? "" : href(name, { tab: "history" });
  };
  return [
    h("button", { onclick: () => (state.isOpen = true) }, "Remove…"),
    state.isOpen && h("dialog", { created: (dialog) => dialog.showModal(), onclose: close },
      h("div.stack",
        h("h2", `Remove ${ref}?`),
        h("p", "This cannot be undone.", isLast && " It is the model's only version."),
        aliases.map((alias) => h("p.warn", `The alias @${alias} goes with it, and whatever asks for ${name}@${alias} will fail.`)),
        state.action.error && problem(state.action.error),
        h("nav",
          h("button", { autofocus: true, onclick: close }, "Keep it"),
          h("button.danger", { disabled: state.action.isBusy, onclick: () => state.action.run(remove) }, "Remove for good")))),
  ];
}
