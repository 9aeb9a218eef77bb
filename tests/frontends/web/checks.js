// Checks of the package's interface. Each takes the URL of the models of web_models.py, and a provider.
import { env, InferenceSession, Tensor } from 'tercel-web';
import { floats, open, refused, row, same, scalar } from './helpers.js';

const bytesAt = async (url) => new Uint8Array(await (await fetch(url)).arrayBuffer());

export async function metadata(setting) {
  const session = await open(setting, 'affine.onnx');
  same([session.provider, session.inputNames, session.outputNames], [setting.provider, ['x'], ['y', 'total']]);
  same(session.inputMetadata, [{ name: 'x', isTensor: true, type: 'float32', shape: ['batch', 3] }]);
  same(session.outputMetadata[1], { name: 'total', isTensor: true, type: 'float32', shape: [] });
}

export async function sources({ models, provider }) {
  const bytes = await bytesAt(`${models}/affine.onnx`);
  const padded = new Uint8Array([9, 9, 9, ...bytes, 9]);
  const whole = [bytes, bytes.buffer, padded.subarray(3, -1), new Blob([bytes]), new URL(`${models}/affine.onnx?a`)];
  for (const form of [...whole.map((source) => [source]), [padded.buffer, 3, bytes.length]]) {
    const session = await InferenceSession.create(...form, { executionProviders: [provider] });
    same([session.provider, (await session.run(row(1, 2, 3))).y.data], [provider, [3, 5, 7]]);
  }
}

export async function changingShapes(setting) {
  const session = await open(setting, 'affine.onnx');
  for (const batch of [2, 1, 1, 0, 300_000, 2]) {
    const { y, total } = await session.run({ x: floats(new Float32Array(3 * batch).fill(1), [batch, 3]) });
    same([y.dims, y.data.every((value) => value === 3), total.data], [[batch, 3], true, [9 * batch]]);
  }
}

export async function fetches(setting) {
  const session = await open(setting, 'affine.onnx');
  same(Object.keys(await session.run(row(1, 2, 3), ['total'])), ['total']);
  same(Object.keys(await session.run(row(1, 2, 3), { y: null }, {})), ['y']);
  same(Object.keys(await session.run(row(1, 2, 3), { tag: 'options' })), ['y', 'total']);
  const y = floats([0, 0, 0], [1, 3]);
  const results = await session.run(row(2, 3, 4), { y, total: null });
  same([results.y === y, y.data, results.total.data], [true, [5, 7, 9], [21]]);
  await refused(() => session.run(row(1, 2, 3), { y: floats([0]) }), "'y'", 'float32[1,3]', 'float32[1]');
  await refused(() => session.run(row(1, 2, 3), ['z']), "no output 'z'", 'y, total');
  same((await session.run(row(0, 0, 0))).y.data, [1, 1, 1]);
  same(y.data, [5, 7, 9]);
}

export async function everyType(setting) {
  const samples = {
    int64: [2n ** 63n - 1n, -(2n ** 63n), 3n],
    uint64: [2n ** 64n - 1n, 0n, 3n],
    bool: [true, false, false],
    string: ['\ufeffé\0', '', '🦅'],
    float16: new Uint16Array([0x3c00, 0xc000, 0x7bff]),
  };
  for (const type of ['float32', 'int8', 'uint8', 'int16', 'uint16', 'int32', 'uint32', ...Object.keys(samples)]) {
    const x = new Tensor(type, samples[type] ?? [1, -2, 3]);
    const { y } = await (await open(setting, `reverse_${type}.onnx`)).run({ x });
    same([y.type, y.data.constructor === x.data.constructor, y.data], [type, true, x.data.toReversed()]);
  }
}

export async function overlappingRuns(setting) {
  const sessions = await Promise.all([0, 1].map(() => open(setting, 'loop.onnx')));
  const x = floats([0, 0]);
  const runs = Array.from({ length: 12 }, (_, i) => {
    x.data.set([1, i]);
    return sessions[i % 2].run(i === 5 ? { x } : { x, limit: scalar(100) });
  });
  const released = sessions.map((session) => session.release());
  for (const [i, result] of (await Promise.allSettled(runs)).entries()) {
    const factor = 2 ** Math.ceil(Math.log2(100 / (1 + i)));
    same(result.value?.y.data ?? result.reason.message, i === 5 ? "input 'limit' is missing" : [factor, factor * i]);
  }
  await Promise.all(released);
  await refused(() => sessions[0].run({ x }), 'released');
  await sessions[0].release();
}

export async function hostSteps(setting) {
  const session = await open(setting, 'distinct.onnx');
  same((await session.run({ x: floats([3, 0, -3, 1, 3]) })).y.data, [2, 4]);
  same((await session.run({ x: floats([7, 5, 6, -1]) })).y.data, [6, 7, 8]);
}

export async function shapesFromData(setting) {
  const session = await open(setting, 'reshaping.onnx');
  const longs = (...values) => session.createCache(new Tensor('int64', values, [2]));
  const { y } = await session.run({ x: floats([1, 2], [2]), shape: await longs(2, 1), repeats: await longs(1, 2) });
  same([y.dims, y.data], [[2, 2], [1, 1, 2, 2]]);
  await session.release();
}

export async function numbersFromText({ models }) {
  const session = await open({ models, provider: 'wasm' }, 'parsing.onnx');
  const parse = async (...texts) => Array.from((await session.run({ x: new Tensor(texts) })).y.data, String);
  same(await parse(' 1.5', '-.25e+2', '7.', '0X1.8p-1', '1e-400'), ['1.5', '-25', '7', '0.75', '0']);
  same(await parse('+INF', '-infinity', 'NaN', '1e999'), ['Infinity', '-Infinity', 'NaN', 'Infinity']);
  for (const text of ['', '.', '1e', '0x', '1,5', 'infinit']) await refused(() => parse(text), 'not a number');
  await session.release();
}

export async function stateInPlace(setting) {
  const session = await open(setting, 'affine.onnx');
  const { x } = row(0, 1, 2);
  const state = await session.createCache(x);
  const runs = [1, 2, 3].map(() => session.run({ x: state }, { y: state, total: null }));
  same([(await state.read()).data, state.dims], [[7, 15, 23], [1, 3]]);
  same((await Promise.all(runs)).map(({ y, total }) => [y === state, total.data[0]]), [[true, 9], [true, 21], [true, 45]]);
  await session.run({ x }, { y: x });
  same(x.data, [1, 3, 5]);
  const other = await open(setting, 'affine.onnx');
  await refused(() => other.run({ x: state }), "input 'x'", 'another session');
  await refused(() => state.setLength(1), 'grow');
  await refused(() => session.createCache([1]), 'Tensor');
  await refused(() => session.createCache(x, { growsAlong: 2 }), 'axis');
  await Promise.all([session.release(), other.release()]);
  await refused(() => state.read(), 'disposed');
}

export async function cacheGrowsInPlace(setting) {
  const session = await open(setting, 'appending.onnx');
  const cache = await session.createCache(floats(new Float32Array(8).fill(-1), [2, 4]), { growsAlong: 1 });
  const append = (...values) => session.run({ past: cache, x: floats(values, [2, values.length / 2]) }, { present: cache });
  same(cache.dims, [2, 0]);
  await append(1, 2, 5, 6);
  await append(3, 7);
  same([cache.dims, (await cache.read()).data], [[2, 3], [1, 2, 3, -1, 5, 6, 7, -1]]);
  await refused(() => append(0, 0, 0, 0), 'capacity');
  await cache.setLength(1);
  await append(8, 9);
  same([cache.dims, (await cache.read()).data], [[2, 2], [1, 8, 3, -1, 5, 9, 7, -1]]);
  await cache.dispose();
  await refused(() => append(0, 0), 'disposed');
  await session.release();
}

export async function failuresLeaveTheSessionUsable(setting) {
  const session = await open(setting, 'gather.onnx');
  const x = floats([5, 6, 7]);
  const at = (index) => new Tensor('int64', [index]);
  await refused(() => session.run({ x }), "input 'at' is missing");
  await refused(() => session.run({ x, at: at(0), other: x }), "no input 'other'");
  await refused(() => session.run({ x, at: floats([0]) }), "'at'", 'int64', 'float32');
  await refused(() => session.run({ x, at: [0] }), "'at' must be a Tensor");
  await refused(() => session.run({ x, at: at(0) }, { terminate: true }), 'cancelled');
  // Often enough to use up the stack, if failures leaked any.
  for (let i = 0; i < 300; i++) await refused(() => session.run({ x, at: at(3) }), "node 'pick'", 'out of range');
  same((await session.run({ x, at: at(-1) })).y.data, [7]);
}

export async function badFiles(setting) {
  const fromBytes = (bytes) => InferenceSession.create(bytes, { executionProviders: [setting.provider] });
  await refused(() => open(setting, 'absent.onnx'), 'absent.onnx', '404');
  await refused(() => open(setting, 'unknown_operator.onnx'), 'unknown_operator.onnx', 'Levitate');
  await refused(() => fromBytes(new TextEncoder().encode('<!doctype html><title>Not found</title>')), 'ONNX');
  await refused(() => fromBytes(new Uint8Array()), 'empty');
  await refused(() => fromBytes(5), 'must be a URL');
  await refused(async () => fromBytes((await bytesAt(`${setting.models}/affine.onnx`)).slice(0, 60)), 'truncated');
  await refused(async () => fromBytes((await bytesAt(`${setting.models}/affine.tercel`)).slice(0, -9)), 'truncated');
}

export async function sizesPast32Bits(setting) {
  const session = await open(setting, 'expand.onnx');
  const expand = (...sizes) => session.run({ x: scalar(4), shape: new Tensor('int64', sizes) });
  const isWasm = setting.provider === 'wasm';
  await refused(() => expand(2 ** 32 + 2, 1), isWasm ? 'out of memory' : 'fewer than 2^31');
  await refused(() => expand(2 ** 16, 2 ** 16), isWasm ? 'out of memory' : 'fewer than 2^31');
  await refused(() => expand(2 ** 30, 1), 'out of memory');
  same((await expand(1, 2)).y.data, [4, 4]);
  const externalData = [{ path: 'w.bin', data: new Uint8Array(64) }];
  await refused(() => open(setting, 'far_offset.onnx', { externalData }), 'too short', `${2 ** 32}`);
}

export async function externalData(setting) {
  const url = `${setting.models}/parts/weights.bin`;
  const bytes = await bytesAt(url);
  const withData = (data, path = 'parts/weights.bin') =>
    open(setting, 'external.onnx', { externalData: [{ path, data }] });
  for (const session of [withData(url), withData(bytes.buffer), withData(new Blob([bytes]), './parts/weights.bin')])
    same((await (await session).run(row(1, 2, 3))).y.data, [3, 5, 7]);
  await refused(() => open(setting, 'external.onnx'), 'parts/weights.bin', 'externalData');
  await refused(() => withData(bytes.slice(0, 5)), 'too short');
}

export async function engines(setting) {
  same((await (await open(setting, 'affine.tercel')).run(row(1, 2, 3))).y.data, [3, 5, 7]);
}

export async function dimensionOverrides(setting) {
  const options = { freeDimensionOverrides: { batch: 1, unused: 4 }, enableProfiling: true };
  const session = await open(setting, 'affine.onnx', options);
  same(session.inputMetadata[0].shape, [1, 3]);
  same((await session.run(row(1, 2, 3))).y.data, [3, 5, 7]);
  same(session.endProfiling()[0].segments[0].specialized, true);
  await refused(() => session.run({ x: floats(new Float32Array(6), [2, 3]) }), "'x'", '[2,3]', '[1,3]');
  await refused(() => open(setting, 'affine.onnx', { freeDimensionOverrides: { batch: -1 } }), "'batch'");
}

export async function profiling(setting) {
  const session = await open(setting, 'affine.onnx', { extra: { tercel: { fuse: 'off' } } });
  const x = floats(new Float32Array(3e5).fill(1), [1e5, 3]);
  await session.run({ x });
  session.startProfiling();
  same((await session.run({ x })).y.data.at(-1), 3);
  const [profile, ...others] = session.endProfiling();
  const nodes = profile.segments[0].kernels.map((kernel) => kernel.nodes.join());
  same([others, nodes.slice(0, 2), profile.microseconds > 0], [[], ['double', 'shift'], true]);
  await session.run(row(1, 2, 3));
  same(session.endProfiling(), []);
  session.startProfiling();
  const [late, ended] = [session.run(row(1, 2, 3)), session.endProfiling()];
  await late;
  same(ended, []);
  await refused(() => open(setting, 'affine.onnx', { extra: { tercel: { precision: 'fp3' } } }), 'precision', 'fp3');
}

export async function deepModels(setting) {
  same((await (await open(setting, 'nested.onnx')).run({ x: scalar(1) })).y.data, [31]);
  same((await (await open(setting, 'long.onnx')).run({ x: scalar(1) })).y.data, [1]);
}

// More than a browser has address space for, unless a released session lets go of its memory.
export async function manySessions(setting) {
  const bytes = await bytesAt(`${setting.models}/affine.onnx`);
  const kept = [];
  for (let i = 0; i < 200; i++) {
    kept.push(await InferenceSession.create(bytes, { executionProviders: [setting.provider] }));
    await kept[i].release();
  }
  same(kept.at(-1).inputNames, ['x']);
}

export async function tensors() {
  const described = ({ type, dims, size, location }) => [type, dims, size, location];
  same(described(new Tensor(new BigInt64Array(6), [2, 3])), ['int64', [2, 3], 6, 'cpu']);
  same(described(new Tensor(new Uint8ClampedArray(4))), ['uint8', [4], 4, 'cpu']);
  same(described(new Tensor('int4', new Uint8Array(2), [3])), ['int4', [3], 3, 'cpu']);
  same([new Tensor(['a']).type, new Tensor([true]).data, new Tensor('uint64', [1]).data], ['string', [1], [1n]]);
  await refused(() => new Tensor('float32', new Int32Array(1)), 'Float32Array', 'Int32Array');
  await refused(() => new Tensor('float8', []), 'float8');
  await refused(() => new Tensor([1, 2]), 'needs its type');
  await refused(() => floats([1, 2], [3]), '3 elements', 'has 2');
  await refused(() => floats([1], [-1, -1]), 'dims');
  const tensor = floats([1, 2, 3, 4]);
  same(tensor.reshape([2, 2]).dims, [2, 2]);
  same(await tensor.getData(), [1, 2, 3, 4]);
  await refused(() => tensor.gpuBuffer, 'not in a GPUBuffer');
  tensor.dispose();
  same(tensor.location, 'none');
  await refused(() => tensor.data, 'disposed');
}

export async function tensorsSurviveCloning() {
  const { type, dims, cpuData } = structuredClone(floats([1, 2, 3, 4], [2, 2]));
  same([type, dims, cpuData], ['float32', [2, 2], [1, 2, 3, 4]]);
}

export async function envHasWhatPagesRead() {
  env.webgl.pack = true;
  env.webgpu.profiling.mode = 'off';
  same([/^\d+\.\d+\.\d+$/.test(env.versions.web), env.versions.common], [true, env.versions.web]);
}

export async function misplacedModule(setting) {
  env.wasm.wasmPaths = `${setting.models}/`;
  await refused(() => open(setting, 'affine.onnx'), 'tercel.wasm', '404', 'wasmPaths');
  env.wasm.wasmPaths = new URL('node_modules/tercel-web/src/', import.meta.url).href;
  await metadata(setting);
}

export async function withoutWebGpu({ models }) {
  if (globalThis.Navigator) delete Navigator.prototype.gpu;
  const create = (executionProviders) =>
    InferenceSession.create(`${models}/affine.onnx`, { executionProviders, preferredOutputLocation: 'gpu-buffer' });
  await refused(() => create(['webgpu', 'webgl']), 'webgpu: there is no WebGPU', 'webgl: the providers are');
  for (const session of [await create(['webgpu', 'wasm']), await create()])
    same([session.provider, (await session.run(row(1, 2, 3))).y.data], ['wasm', [3, 5, 7]]);
}
