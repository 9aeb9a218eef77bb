// gzip looks only 32 KB back, so a module shrinks when functions that are alike lie together.

const CODE_SECTION = 10;
const RUN = 5; // bytes: functions are alike if they share runs of this length
const MOST_OWNERS = 500; // a run that more functions have is always at hand
const MEMORY = 24000; // bytes after which a run is mostly out of reach
const SHORT_INDICES = 128; // the first functions are called by one byte, and stay where they are

/** Finds such an order greedily, and appends names that sort in it, for wasm-opt's --reorder-functions-by-name. */
export function nameByLikeness(bytes) {
  let at = 8;

  function readNumber() {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (bytes[at++] < 128) return value;
    }
  }

  const readSized = (size = readNumber()) => bytes.subarray(at, (at += size));
  const number = (value) => (value < 128 ? [value] : [(value & 127) | 128, ...number(value >> 7)]);
  const sized = (items) => [...number(items.length), ...items];

  while (bytes[at++] !== CODE_SECTION) readSized();
  readNumber();
  const owners = new Map();
  const functions = Array.from({ length: readNumber() }, (_, index) => {
    const body = readSized();
    const runs = new Set(Array.from({ length: body.length - RUN + 1 }, (_, i) => body.readUIntLE(i, RUN)));
    const made = { index, size: body.length, runs, score: 0 };
    for (const run of runs) (owners.get(run) ?? owners.set(run, []).get(run)).push(made);
    return made;
  });

  const imported = WebAssembly.Module.imports(new WebAssembly.Module(bytes)).filter(({ kind }) => kind === 'function').length;
  const density = ({ score, runs }) => score / (runs.size + 300);
  const left = new Set(functions);
  const lastSeen = new Map();
  for (let rank = 0, position = 0; left.size; rank++) {
    let next = left.values().next().value;
    if (imported + rank >= SHORT_INDICES) for (const other of left) if (density(other) > density(next)) next = other;
    left.delete(next);
    next.name = String(1e6 + rank);
    position += next.size;
    const fading = Math.exp(-next.size / MEMORY);
    for (const other of left) other.score *= fading;
    for (const run of next.runs) {
      const sharers = owners.get(run);
      const novelty = 1 - Math.exp(((lastSeen.get(run) ?? -Infinity) - position) / MEMORY);
      if (sharers.length < MOST_OWNERS) for (const other of sharers) other.score += novelty / Math.sqrt(sharers.length);
      lastSeen.set(run, position);
    }
  }

  const names = functions.flatMap(({ index, name }) => [...number(imported + index), ...sized(Buffer.from(name))]);
  const section = [0, ...sized([...sized(Buffer.from('name')), 1, ...sized([...number(functions.length), ...names])])];
  return Buffer.concat([bytes, Buffer.from(section)]);
}
