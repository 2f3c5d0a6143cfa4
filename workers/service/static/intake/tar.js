// Makes a tar of files without reading them. A form would do, but browsers alter the names in one.

const BLOCK = 512;
const [FILE, FOLDER, EXTENDED] = ["0", "5", "x"];

const encoded = (text) => new TextEncoder().encode(text);
const octal = (number, digits) => number.toString(8).padStart(digits, "0");
const padding = (size) => new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const fields = { 0: ".", 124: octal(size, 11), 148: " ".repeat(8), 156: type, 257: "ustar\x0000" };
  for (const [offset, text] of Object.entries(fields)) block.set(encoded(text), Number(offset));
  block.set(encoded(`${octal(block.reduce((sum, byte) => sum + byte), 6)}\0`), 148);
  return block;
}

// A record starts with its length, those digits included.
function record(key, value) {
  const rest = ` ${key}=${value}\n`;
  return String(encoded(rest).length + 6).padStart(6, "0") + rest;
}

// An extended header holds any path and any size.
function member([path, blob]) {
  const records = encoded(record("path", path) + record("size", blob.size));
  return [header(EXTENDED, records.length), records, padding(records.length), header(FILE, 0), blob, padding(blob.size)];
}

// The member `.` tells the service that no folder wraps the files.
export const tarOf = (files) =>
  new Blob([header(FOLDER, 0), ...files.flatMap(member), new Uint8Array(2 * BLOCK)], { type: "application/x-tar" });
