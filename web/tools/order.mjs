// gzip looks only 32 KB back, so a module shrinks when functions that are alike lie together.
import { CODE_SECTION, findSection, number, sized } from './binary.mjs';
import { unfuse } from './unfuse.mjs';

const RUN = 5; // bytes: functions are alike if they share runs of this length
const MOST_OWNERS = 500; // a run that more functions have is always at hand
const MEMORY = 24000; // bytes after which a run is mostly out of reach
const SHORT_INDICES = 128; // the first functions are called by one byte, and stay where they are

/** Finds such an order greedily, and appends names that sort in it, for wasm-opt's --reorder-functions-by-name. */
export function nameByLikeness(bytes) {
  const owners = new Map();
  const functions = findSection(bytes, CODE_SECTION).contents.list((code, index) => {
    const body = code.sized();
    const runs = new Set(Array.from({ length: body.length - RUN + 1 }, (_, i) => body.readUIntLE(i, RUN)));
    const made = { index, size: body.length, runs, score: 0 };
    for (const run of runs) (owners.get(run) ?? owners.set(run, []).get(run)).push(made);
    return made;
  });

  const imported = WebAssembly.Module.imports(new WebAssembly.Module(unfuse(bytes))).filter(({ kind }) => kind === 'function').length;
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

  const names = functions.flatMap(({ index, name }) => [...number(imported + index), ...sized([...Buffer.from(name)])]);
  const section = [0, ...sized([...sized([...Buffer.from('name')]), 1, ...sized([...number(functions.length), ...names])])];
  return Buffer.concat([bytes, Buffer.from(section)]);
}
