// Looks into a chosen file: is it an ONNX model, and which data files does it name? Weights are skipped.

const BLOCK = 1 << 16;
const LONGEST_HEAD = 20; // a tag and a length
const DEEPEST = 128;
const IR_VERSION_TAG = 8;
const [VARINT, DELIMITED] = [0, 2];
const [DATA_LOCATION, EXTERNAL] = [14, 1];
const FIXED_BYTES = { 1: 8, 5: 4 };

// The fields of ONNX's messages, by number, that lead to a tensor's location.
const FIELDS = {
  model: { 7: "graph", 20: "training", 25: "function" },
  training: { 1: "graph", 2: "graph" },
  function: { 7: "node", 11: "attribute" },
  graph: { 1: "node", 5: "tensor", 15: "sparse" },
  node: { 5: "attribute" },
  attribute: { 5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse" },
  sparse: { 1: "tensor", 2: "tensor" },
  tensor: { 13: "entry" },
  entry: { 1: "text", 2: "text" },
};

export const unzipped = (file) => file.stream().pipeThrough(new DecompressionStream("gzip"));

// Both give the next bytes from a position, which never goes back, and none at the end.
const slices = (file) => async (start) => new Uint8Array(await file.slice(start, start + BLOCK).arrayBuffer());

function chunks(reader) {
  let end = 0;
  return async (start) => {
    for (;;) {
      const { value, done } = await reader.read();
      if (done) return new Uint8Array();
      end += value.length;
      if (end > start) return value.subarray(value.length - (end - start));
    }
  };
}

class Cursor {
  position = 0;
  #bytes = new Uint8Array();
  #base = 0;

  constructor(fetchFrom) {
    this.fetchFrom = fetchFrom;
  }

  get held() {
    return this.#base + this.#bytes.length - this.position;
  }

  async hold(count) {
    while (this.held < count) {
      const kept = this.#bytes.subarray(this.position - this.#base);
      const more = await this.fetchFrom(this.position + kept.length);
      if (!more.length) return;
      [this.#bytes, this.#base] = [new Uint8Array(kept.length + more.length), this.position];
      this.#bytes.set(kept);
      this.#bytes.set(more, kept.length);
    }
  }

  varint() {
    for (let number = 0, scale = 1; this.held > 0; scale *= 128) {
      const byte = this.#bytes[this.position++ - this.#base];
      number += (byte & 127) * scale;
      if (byte < 128) return number;
    }
    throw new RangeError("the file is cut off");
  }

  async text(length) {
    await this.hold(Math.min(length, BLOCK));
    return new TextDecoder().decode(this.#bytes.subarray(this.position - this.#base).subarray(0, length));
  }
}

// Gives the message's texts and numbers, by field.
async function walk(cursor, kind, end, found, depth = 0) {
  const values = {};
  let location;
  while (cursor.position < end) {
    if (cursor.held < LONGEST_HEAD) await cursor.hold(LONGEST_HEAD);
    if (cursor.held <= 0) break;
    const tag = cursor.varint();
    const [number, wire] = [tag >> 3, tag & 7];
    if (wire === VARINT) values[number] = cursor.varint();
    const length = wire === DELIMITED ? cursor.varint() : wire === VARINT ? 0 : FIXED_BYTES[wire];
    const [next, inner] = [cursor.position + length, wire === DELIMITED && FIELDS[kind][number]];
    if (!(number > 0 && next <= end && depth < DEEPEST)) throw new RangeError("the file is no protobuf");
    if (inner) values[number] = await (inner === "text" ? cursor.text(length) : walk(cursor, inner, next, found, depth + 1));
    if (inner === "entry" && values[number][1] === "location") location = values[number][2];
    if (inner === "node") found.isModel = true;
    cursor.position = next;
  }
  // A tensor that has been loaded into the file may still name where it once was.
  if (location && values[DATA_LOCATION] === EXTERNAL) found.locations.add(location);
  return values;
}

// Text or weights can look like protobuf for gigabytes, so only a likely start or name is read further.
export async function peek(file) {
  const start = new Uint8Array(await file.slice(0, 2).arrayBuffer());
  const found = { isModel: false, isGzip: start[0] === 0x1f && start[1] === 0x8b, locations: new Set() };
  if (!(found.isGzip || start[0] === IR_VERSION_TAG || /\.onnx$/i.test(file.name))) return found;
  const reader = found.isGzip ? unzipped(file).getReader() : null;
  // What is wrong with a model is for the service to say.
  await walk(new Cursor(reader ? chunks(reader) : slices(file)), "model", Infinity, found).catch(() => {});
  reader?.cancel().catch(() => {});
  return found;
}
