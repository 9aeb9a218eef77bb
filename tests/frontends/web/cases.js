// Runs models on tensors that come and go as JSON.
import { InferenceSession, Tensor } from 'tercel-web';

const ARRAYS = {
  float32: Float32Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
};

function decode({ type, dims, data }) {
  if (type === 'string') return new Tensor(type, data, dims);
  const text = atob(data);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Tensor(type, new (ARRAYS[type] ?? Uint8Array)(bytes.buffer), dims);
}

async function encode(tensor) {
  const { type, dims } = tensor;
  const data = await tensor.getData(true);
  if (type === 'string') return { type, dims, data };
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  let text = '';
  for (let at = 0; at < bytes.length; at += 4096) text += String.fromCharCode(...bytes.subarray(at, at + 4096));
  return { type, dims, data: btoa(text) };
}

async function runCase({ model, options, runs }) {
  const session = await InferenceSession.create(model, options);
  try {
    const results = [];
    for (const inputs of runs) {
      const feeds = inputs.map((input, i) => [session.inputNames[i], decode(input)]);
      const outputs = await session.run(Object.fromEntries(feeds));
      results.push(await Promise.all(session.outputNames.map((name) => encode(outputs[name]))));
    }
    return results;
  } finally {
    await session.release();
  }
}

export async function runCases(cases) {
  const results = [];
  for (const each of cases) results.push(await runCase(each).catch((error) => error.message));
  return results;
}
