// Sorts chosen files into models, by the rules of `onnx-ingest add`.
// A chosen file has `file`, `path`, the `batch` that it came in, and what `peek` found, or an `error`.

const ARCHIVE = /\.(tar|tar\.gz|tgz)$/i;
const NAMED_MODEL = /\.onnx(\.gz)?$/i;
const SUFFIX = /(?<=[^/])(\.[^./]*)?(\.gz)?$/i;
const HIDDEN = /(^|\/)[.~]/;
const TEMPORARY = /(\.(tmp|temp|part|partial)(\.onnx)?|\.crdownload|\.incomplete|~)$/i;

const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);
const baseOf = (path) => path.slice(folderOf(path).length);
const plain = (path) => path.split("/").filter((part) => part && part !== ".").join("/");
const nameOf = (path) => path.replace(SUFFIX, "").replaceAll("@", "_");

export const isNamedModel = (path) => NAMED_MODEL.test(path);
export const isArchive = (path) => ARCHIVE.test(path);
const isHidden = ({ path }) => HIDDEN.test(path) || TEMPORARY.test(path);
const isPart = (chosen) => /\.onnx$/i.test(chosen.path) && !isHidden(chosen) && !chosen.error;

// A file that was chosen on its own is wanted, whatever its name.
const isModel = (chosen) =>
  !chosen.error && (chosen.isForced || (!(folderOf(chosen.path) && isHidden(chosen)) &&
    (chosen.isModel || isNamedModel(chosen.path) || isArchive(chosen.path))));

// A dialog gives files without their folders, so there the name alone must do.
function dataFile(model, location, byBase) {
  const namesakes = (byBase.get(baseOf(location)) ?? []).filter((other) => other !== model);
  const placed = namesakes.filter((other) => other.path === folderOf(model.path) + location);
  const isAmbiguous = [...model.locations].filter((other) => baseOf(other) === baseOf(location)).length > 1;
  const found = placed.length || isAmbiguous ? placed : namesakes.filter((other) => !folderOf(other.path));
  return found.find((other) => other.batch === model.batch) ?? found.at(-1);
}

// Puts the model's data files into `item.members`, which maps the paths in the upload to chosen files.
function addData(item, model, folder, byBase) {
  for (const given of model.locations) {
    const location = plain(given);
    const isOutside = given.startsWith("/") || location.split("/").includes("..");
    const found = !isOutside && dataFile(model, location, byBase);
    if (found) item.members.set(folder + location, found);
    else (isOutside ? item.outside : item.missing).add(given);
  }
}

const newItem = (id, source, name, more) =>
  ({ id, source, name, members: new Map(), missing: new Set(), outside: new Set(), ...more });

function lone(model, asBundle, byBase) {
  const isPacked = isArchive(model.path);
  const item = newItem(`${model.batch} ${model.path}`, model.path, nameOf(model.path), {
    model, isPacked, isBundle: isPacked && asBundle,
  });
  item.members.set(baseOf(model.path), model);
  addData(item, model, "", byBase);
  return item;
}

// The topmost folders that hold an ONNX file, directly or in `onnx/`. With `isWhole`, the chosen ones.
function homesOf(parts, isWhole) {
  const homeOf = ({ path }) =>
    isWhole ? path.slice(0, path.indexOf("/") + 1) : folderOf(path).replace(/(?<=\/)onnx\/$/, "");
  const homes = [];
  for (const home of [...new Set(parts.map(homeOf))].sort()) {
    if (!homes.length || !home.startsWith(homes.at(-1))) homes.push(home);
  }
  return homes;
}

function bundles(batch, isWhole, byBase) {
  return homesOf(batch.filter(isPart), isWhole).map((home) => {
    const own = batch.filter((chosen) => chosen.path.startsWith(home) && !isHidden(chosen) && !chosen.error);
    const parts = own.filter(isPart);
    const name = home ? home.slice(0, -1).replaceAll("@", "_") : nameOf(parts[0].path);
    const item = newItem(`${parts[0].batch} ${home}`, home.slice(0, -1) || parts[0].path, name, { isBundle: true });
    for (const chosen of own) item.members.set(chosen.path.slice(home.length), chosen);
    for (const part of parts) addData(item, part, folderOf(part.path.slice(home.length)), byBase);
    return item;
  });
}

function reasonToLeave(chosen, mode) {
  if (chosen.error) return chosen.error;
  if (isHidden(chosen)) return "hidden or temporary";
  return mode === "models" ? "no ONNX model, and no model names it" : "in no model's folder";
}

// `mode` is "models", "bundles", or "whole" for one bundle of each chosen folder.
export function group(files, mode) {
  const byBase = Map.groupBy(files.filter((chosen) => !chosen.error), (chosen) => baseOf(chosen.path));
  const batches = mode === "models" ? [] : [...Map.groupBy(files, (chosen) => chosen.batch).values()];
  const items = batches.flatMap((batch) => bundles(batch, mode === "whole", byBase));
  const membersOf = (some) => new Set(some.flatMap((item) => [...item.members.values()]));
  const bundled = membersOf(items);
  const models = files.filter((chosen) => !bundled.has(chosen) && isModel(chosen));
  items.push(...models.map((model) => lone(model, mode !== "models", byBase)));
  const taken = membersOf(items);
  const left = files.filter((chosen) => !taken.has(chosen));
  return { items, leftOut: left.map((chosen) => ({ chosen, reason: reasonToLeave(chosen, mode) })) };
}

// Those that would make a difference for these files.
export function modesFor(files) {
  const parts = files.filter(isPart);
  const isNested = String(homesOf(parts, true)) !== String(homesOf(parts, false));
  const canBundle = files.some((chosen) => isArchive(chosen.path)) || (parts.length > 0 && files.length > 1);
  return ["models", canBundle && "bundles", isNested && "whole"].filter(Boolean);
}
