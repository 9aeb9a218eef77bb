import { InferenceSession, Tensor } from 'tercel-web';

const plain = (_, item) => (typeof item === 'bigint' ? `${item}n` : ArrayBuffer.isView(item) ? [...item] : item);
const show = (value) => JSON.stringify(value, plain);

export function same(actual, expected) {
  if (show(actual) !== show(expected)) throw new Error(`got ${show(actual)}, expected ${show(expected)}`);
}

export async function refused(work, ...words) {
  try {
    await work();
  } catch (error) {
    if (error instanceof Error && words.every((word) => error.message.includes(word))) return;
    throw new Error(`expected an error with ${show(words)}, but got ${error}`);
  }
  throw new Error(`expected an error with ${show(words)}`);
}

export const open = ({ models, provider }, name, options) =>
  InferenceSession.create(`${models}/${name}`, { executionProviders: [provider], ...options });

export const floats = (values, dims) => new Tensor('float32', values, dims);
export const scalar = (value) => floats([value], []);
export const row = (...values) => ({ x: floats(values, [1, 3]) });

export async function threadsGiven(setting) {
  const session = await open(setting, 'affine.onnx', { intraOpNumThreads: 3 });
  same((await session.run(row(1, 2, 3))).y.data, [3, 5, 7]);
  await session.release();
  return session.numThreads;
}
