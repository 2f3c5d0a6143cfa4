// Changes a version's aliases and tags, and removes it, as far as the token's role allows.

import { call, modelUrl } from "../core/api.js";
import { h } from "../core/dom.js";
import { Action, may, perKey, refresh } from "../core/state.js";
import { adjust, href, route } from "../core/route.js";
import { linkButton, problem, tagText } from "../core/widgets.js";

const editorOf = perKey(() => ({ kind: null, text: "", action: new Action() }));
const doneOf = perKey(() => []);
const removalOf = perKey(() => ({ aliases: null, action: new Action() }));

export const aliasesOf = (history, number) => Object.keys(history.aliases).filter((alias) => history.aliases[alias] === number);

// `from` is the version at which the user saw the alias, so that a move which someone made meanwhile is not undone.
// 0 stands for no version. A change is a request, what to say of it, and how to make its opposite.
function aliasChange(name, alias, from, to) {
  const url = modelUrl(`${name}@${to || from}`, `aliases/${encodeURIComponent(alias)}`, { expect: from });
  const moved = from && from !== to ? `Moved @${alias} from version ${from} to ${to}.` : `Set @${alias} on version ${to}.`;
  return {
    make: () => call(url, { method: to ? "PUT" : "DELETE" }),
    text: to ? moved : `Deleted @${alias} from version ${from}.`,
    opposite: from !== to && (() => aliasChange(name, alias, to, from)),
  };
}

const tagsOf = (history, number) => history.versions.find((row) => row.version === number)?.tags ?? {};
const entryOf = (object, key, otherwise) => (Object.hasOwn(object, key) ? object[key] : otherwise);

// As for an alias, `from` is the value that the user saw. null stands for no value.
function tagChange(ref, key, from, to) {
  return {
    make: () => call(modelUrl(ref, "tags"), { method: "PATCH", json: { [key]: { value: to, expect: from } } }),
    text: to === null ? `Deleted the tag ${tagText(key, from)} from ${ref}.` : `Set the tag ${tagText(key, to)} on ${ref}.`,
    opposite: from !== to && (() => tagChange(ref, key, to, from)),
  };
}

// What the typed text would do, as the button's words and the change.
function intent({ kind, text }, { name, ref, number, history: { value: history } }) {
  if (kind === "tag") {
    const [key, ...value] = text.split("=");
    return ["Set tag", tagChange(ref, key.trim(), entryOf(tagsOf(history, number), key.trim(), null), value.join("=").trim())];
  }
  const alias = text.trim().replace(/^@/, "");
  const from = entryOf(history.aliases, alias, 0);
  return [from && from !== number ? `Move from version ${from}` : "Set alias", aliasChange(name, alias, from, number)];
}

const refusal = ({ error, again }) => error && problem(error, !(error.status < 500) && again); // it would be refused again

function doneLine(done) {
  const undo = () => done.action.run(async () => {
    const opposite = done.opposite();
    await opposite.make().finally(refresh);
    Object.assign(done, { text: `Undone. ${opposite.text}`, opposite: null });
  });
  return h("div.done", { key: done.key },
    h("p", { role: "status" }, done.text, " ", done.opposite && linkButton("Undo", undo)),
    refusal(done.action));
}

export function labelEditor(view) {
  const { name, ref, number, history: { value: history } } = view;
  const [editor, done] = [editorOf(ref), doneOf(name)];
  const apply = (change) => editor.action.run(async () => {
    if (route.ref.includes("@")) adjust({}, ref); // the alias in the address may be the one that goes
    await change.make().finally(refresh);
    done.push({ ...change, key: done.length, action: new Action() });
    editor.kind = null;
  });
  const edit = (kind) => () => Object.assign(editor, { kind, text: "", action: new Action() });
  const label = (kind, key, text, change) =>
    h(`span.chip.${kind}`, { key }, text,
      may("write") && linkButton("×", () => apply(change), { "aria-label": `Delete the ${kind} ${key}`, title: `Delete the ${kind} ${key}` }));
  const [verb, change] = editor.kind ? intent(editor, view) : [];
  const isAlias = editor.kind === "alias";
  return [
    h("div.chips.labels",
      aliasesOf(history, number).map((alias) => label("alias", alias, `@${alias}`, aliasChange(name, alias, number, 0))),
      Object.entries(tagsOf(history, number)).map(([key, value]) => label("tag", key, tagText(key, value), tagChange(ref, key, value, null))),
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
    refusal(editor.action),
    done.map(doneLine),
  ];
}

export function removal({ name, number, ref, history }) {
  if (!may("admin")) return null;
  const state = removalOf(ref);
  const { aliases } = state; // those that the dialog has shown, and that alone may go
  const isLast = history.value.numbers.length === 1;
  const show = () => (state.aliases = aliasesOf(history.value, number));
  const close = () => Object.assign(state, { aliases: null, action: new Action() });
  const remove = async () => {
    try {
      await call(modelUrl(ref, null, { alias: aliases }), { method: "DELETE" }).finally(refresh);
    } catch (error) {
      if (error.code !== "aliased") throw error;
      show();
      throw { code: error.code, message: "Nothing was removed, since the version was given another alias meanwhile." };
    }
    close();
    location.hash = isLast ? "" : href(name, { tab: "history" });
  };
  return [
    h("button", { onclick: show }, "Remove…"),
    aliases && h("dialog", { created: (dialog) => dialog.showModal(), onclose: close },
      h("div.stack",
        h("h2", `Remove ${ref}?`),
        h("p", "This cannot be undone.", isLast && " It is the model's only version."),
        aliases.map((alias) => h("p.warn", `The alias @${alias} goes with it, and whatever asks for ${name}@${alias} will fail.`)),
        state.action.error && problem(state.action.error),
        h("nav",
          h("button", { autofocus: true, onclick: close }, "Keep it"),
          h("button.danger", { key: String(aliases), disabled: state.action.isBusy, onclick: () => state.action.run(remove) }, "Remove for good")))),
  ];
}
