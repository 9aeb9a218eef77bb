// Checks that need WebGPU, in the manner of checks.js.
import { env, InferenceSession, Tensor } from 'tercel-web';
import { floats, open, refused, row, same, scalar } from './helpers.js';

const { STORAGE, UNIFORM, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
const plainDevice = async () => (await navigator.gpu.requestAdapter()).requestDevice();

function upload(device, values, dims, usage = STORAGE | COPY_SRC | COPY_DST) {
  const buffer = device.createBuffer({ size: 4 * values.length, usage, mappedAtCreation: true });
  new Float32Array(buffer.getMappedRange()).set(values);
  buffer.unmap();
  return Tensor.fromGpuBuffer(buffer, { dataType: 'float32', dims });
}

async function download(device, buffer) {
  const staging = device.createBuffer({ size: buffer.size, usage: MAP_READ | COPY_DST });
  const commands = device.createCommandEncoder();
  commands.copyBufferToBuffer(buffer, 0, staging, 0, buffer.size);
  device.queue.submit([commands.finish()]);
  await staging.mapAsync(GPUMapMode.READ);
  return new Float32Array(staging.getMappedRange());
}

export async function ownDeviceAndBuffers(setting) {
  const device = await plainDevice();
  const session = await open(setting, 'affine.onnx', { executionProviders: [{ name: 'webgpu', device }] });
  const [x, y] = [upload(device, [1, 2, 3], [1, 3]), upload(device, [0, 0, 0], [1, 3])];
  const results = await session.run({ x }, { y, total: null });
  same([results.y === y, await download(device, y.gpuBuffer), results.total.data], [true, [3, 5, 7], [15]]);
  device.queue.writeBuffer(x.gpuBuffer, 0, new Float32Array([4, 5, 6]));
  await session.run({ x }, { y });
  same(await download(device, y.gpuBuffer), [9, 11, 13]);
  await session.run({ x }, { y: x });
  await session.release();
  same(await download(device, x.gpuBuffer), [9, 11, 13]);
}

export async function outputsStayOnTheGpu(setting) {
  const device = (env.webgpu.device = await plainDevice());
  const options = { preferredOutputLocation: { y: 'gpu-buffer' } };
  const sessions = [await open(setting, 'affine.onnx', options), await open(setting, 'affine.onnx', options)];
  let { x } = row(0, 1, 2);
  for (let i = 0; i < 6; i++) {
    const { y, total } = await sessions[i >> 2].run({ x });
    same([y.location, total.location], ['gpu-buffer', 'cpu']);
    x.dispose();
    x = y;
  }
  const empty = await sessions[0].run({ x: floats([], [0, 3]) });
  await Promise.all(sessions.map((session) => session.release()));
  await refused(() => x.data, 'getData');
  const expected = [63, 127, 191];
  same((await download(device, x.gpuBuffer)).slice(0, 3), expected);
  same([await x.getData(true), x.location, x.data, await empty.y.getData()], [expected, 'cpu', expected, []]);
}

export async function aDownloadedTensorLivesOnTheCpu(setting) {
  const session = await open(setting, 'affine.onnx', { preferredOutputLocation: 'gpu-buffer' });
  const { y } = await session.run(row(1, 2, 3));
  await refused(() => structuredClone(y), 'clone');
  const data = await y.getData();
  data[0] = 10;
  same([y.location, (await y.getData()) === data, y.reshape([3]).data], ['cpu', true, [10, 5, 7]]);
  same(await (await session.run({ x: y })).y.getData(), [21, 11, 15]);
  y.dispose();
  same(y.location, 'none');
}

export async function emptyAndHugeBuffers(setting) {
  const device = (env.webgpu.device = await plainDevice());
  const [x, y] = [upload(device, [], [0, 3]), upload(device, [], [0, 3])];
  const results = await (await open(setting, 'affine.onnx')).run({ x }, { y, total: null });
  same([results.y === y, results.total.data], [true, [0]]);
  const session = await open(setting, 'expand.onnx', { preferredOutputLocation: 'gpu-buffer' });
  const expand = (...sizes) => session.run({ x: scalar(4), shape: new Tensor('int64', sizes) });
  await refused(() => expand(device.limits.maxBufferSize / 4 + 1, 1), "output 'y'", 'maxBufferSize');
  same(await (await expand(1, 2)).y.getData(), [4, 4]);
}

export async function profilingWithoutTimestamps(setting) {
  env.webgpu.device = await plainDevice();
  const session = await open(setting, 'affine.onnx', { enableProfiling: true });
  await refused(() => session.run(row(1, 2, 3)), 'timestamp-query');
  session.endProfiling();
  same((await session.run(row(1, 2, 3))).y.data, [3, 5, 7]);
}

export async function hostStepsBetweenBuffers(setting) {
  const session = await open(setting, 'distinct.onnx', { preferredOutputLocation: 'gpu-buffer' });
  const { y } = await session.run({ x: upload(await env.webgpu.device, [3, 0, -3, 1, 3], [5]) });
  same([y.location, await y.getData()], ['gpu-buffer', [2, 4]]);
}

export async function badBuffers(setting) {
  const session = await open(setting, 'affine.onnx');
  const onCpu = await open({ ...setting, provider: 'wasm' }, 'affine.onnx');
  const device = await env.webgpu.device;
  const destroyed = upload(device, [1, 2, 3], [1, 3]);
  destroyed.gpuBuffer.destroy();
  const foreign = upload(await plainDevice(), [1, 2, 3], [1, 3]);
  await refused(() => upload(device, [1], [1, 3]), '12 bytes', 'has 4');
  await refused(() => session.run({ x: upload(device, [1, 2, 3], [1, 3], UNIFORM) }), "'x'", 'usage');
  await refused(() => session.run({ x: destroyed }), 'destroyed');
  await refused(() => session.run({ x: foreign }), 'Device');
  await refused(() => onCpu.run({ x: foreign }), "'x'", 'wasm');
  same((await session.run(row(1, 2, 3))).y.data, [3, 5, 7]);
}

export async function endlessLoopLeavesThePageFree(setting) {
  const [session, other] = [await open(setting, 'loop.onnx'), await open(setting, 'affine.onnx')];
  const options = {};
  const endless = session.run({ x: floats([0, 0]), limit: scalar(1) }, options);
  await new Promise((resolve) => setTimeout(resolve, 300));
  same((await other.run(row(1, 2, 3))).y.data, [3, 5, 7]);
  options.terminate = true;
  await refused(() => endless, 'cancelled');
  same((await session.run({ x: floats([1, 2]), limit: scalar(10) })).y.data, [4, 8]);
}

export async function fallingBackNeedsConsent(setting) {
  await refused(() => open(setting, 'sum_float64.onnx'), 'webgpu', 'float64');
  const session = await open(setting, 'sum_float64.onnx', { executionProviders: ['webgpu', 'wasm'] });
  const { y } = await session.run({ x: new Tensor('float64', [0.1, 0.2, 0.3]) });
  same([session.provider, y.data], ['wasm', [0.2, 0.4, 0.6]]);
  const { isFallbackAdapter } = (await env.webgpu.device).adapterInfo;
  const { provider } = await InferenceSession.create(`${setting.models}/affine.onnx`);
  same(provider, isFallbackAdapter ? 'wasm' : 'webgpu');
}

export async function lostDevice(setting) {
  const session = await open(setting, 'affine.onnx');
  await session.run(row(1, 2, 3));
  const device = await env.webgpu.device;
  device.destroy();
  await device.lost;
  await refused(() => session.run(row(1, 2, 3)), 'lost');
  await session.release();
  same((await (await open(setting, 'affine.onnx')).run(row(1, 2, 3))).y.data, [3, 5, 7]);
}

export async function steadyRunsMakeNothing(setting) {
  const session = await open(setting, 'affine.onnx');
  for (let i = 0; i < 2; i++) await session.run(row(1, 2, 3));
  const device = await env.webgpu.device;
  for (const name of ['createBuffer', 'createBindGroup', 'createComputePipeline'])
    device[name] = () => same(name, 'no call');
  for (let i = 0; i < 40; i++) same((await session.run(row(i, 0, 0))).y.data, [2 * i + 1, 1, 1]);
}

// A browser tells of a failure only later, when the invalid object may already have been kept for other runs.
export async function eachFailedCreationLeavesTheSessionUsable(setting) {
  const device = await env.webgpu.device;
  const flaws = {
    createBuffer: { size: 2 ** 40 },
    createShaderModule: { code: '?' },
    createBindGroup: { entries: [] },
  };
  let countdown;
  for (const [name, flaw] of Object.entries(flaws)) {
    const create = device[name].bind(device);
    device[name] = (descriptor) => create(--countdown ? descriptor : { ...descriptor, ...flaw });
  }
  let failing = 0;
  do {
    countdown = ++failing;
    let session;
    const work = async () => {
      session ??= await open(setting, 'affine.onnx');
      same((await session.run(row(1, 2, 3))).y.data, [3, 5, 7]);
    };
    const error = await work().catch((thrown) => thrown);
    same([failing, error?.message.includes('WebGPU refused')], [failing, countdown <= 0 || undefined]);
    await work();
    await session.release();
  } while (countdown <= 0);
  same(failing > 8, true);
}

export async function aFailedRunLeavesNoBlameBehind(setting) {
  const session = await open(setting, 'gather.onnx');
  const pick = (index) => session.run({ x: floats([5, 6, 7]), at: new Tensor('int64', [index]) });
  const { mapAsync } = GPUBuffer.prototype;
  GPUBuffer.prototype.mapAsync = () => Promise.reject(new Error('no mapping'));
  await refused(() => pick(3), 'no mapping');
  GPUBuffer.prototype.mapAsync = mapAsync;
  same((await pick(1)).y.data, [6]);
}
