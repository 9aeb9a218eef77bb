// Makes up inputs for any model, and times it.
import { Tensor } from '../src/index.js';

const BUDGET_MS = 250;
const MOST_RUNS = 400;
const HALF_ONE = 0x3c00;

const tensorInputs = (session) => session.inputMetadata.filter(({ isTensor }) => isTensor);
const labelOf = (port, axis) => port.shape[axis] || `${port.name}[${axis}]`;

function likelySize({ shape }, axis) {
  if (/batch/i.test(shape[axis]) || (axis === 0 && shape.length > 1)) return 1;
  if (shape.length === 4 && !/length|past|seq/i.test(shape[axis])) return axis === 1 ? 3 : 224;
  return 16;
}

/** By name, a guess at each size that the model leaves open. */
export function openSizes(session) {
  const sizes = new Map();
  for (const port of tensorInputs(session)) {
    for (const [axis, size] of port.shape.entries())
      if (typeof size === 'string') sizes.set(labelOf(port, axis), likelySize(port, axis));
  }
  return sizes;
}

function madeUp(type, count, whole) {
  if (type === 'string') return Array(count).fill('text');
  if (type === 'float16') return new Uint16Array(count).map(() => HALF_ONE - 1 - Math.floor(Math.random() * 0xc00));
  if (type.endsWith('int4')) return new Uint8Array(Math.ceil(count / 2)).fill(0x11 * whole);
  const { constructor: TypedArray } = new Tensor(type, []).data;
  const data = new TypedArray(count);
  return type.startsWith('float') ? data.map(Math.random) : data.fill(type.endsWith('64') ? BigInt(whole) : whole);
}

export function makeFeeds(session, sizes, whole) {
  const feed = (port) => {
    const dims = port.shape.map((size, axis) => (typeof size === 'string' ? sizes.get(labelOf(port, axis)) : size));
    const count = dims.reduce((product, size) => product * size, 1);
    return [port.name, new Tensor(port.type, madeUp(port.type, count, whole), dims)];
  };
  return Object.fromEntries(tensorInputs(session).map(feed));
}

// Returns the mean, in microseconds.
async function repeat(session, feeds) {
  await new Promise((resolve) => setTimeout(resolve)); // the page may paint
  const start = performance.now();
  let runs = 0;
  do await session.run(feeds);
  while (++runs < MOST_RUNS && performance.now() - start < BUDGET_MS);
  return (1000 * (performance.now() - start)) / runs;
}

export async function measure(session, feeds) {
  let profiles;
  session.startProfiling();
  try {
    await repeat(session, feeds);
  } finally {
    profiles = session.endProfiling();
  }
  const run = await repeat(session, feeds);
  const lists = profiles.map(({ segments }) => segments.flatMap(({ kernels }) => kernels));
  const mean = (i) => lists.reduce((sum, kernels) => sum + (kernels[i]?.microseconds ?? 0), 0) / lists.length;
  const kernels = lists[0].map((kernel, i) => ({ ...kernel, microseconds: mean(i) }));
  return { provider: session.provider, device: profiles[0].device, run, kernels, profiles: profiles.length };
}
