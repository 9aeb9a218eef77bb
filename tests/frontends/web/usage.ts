// Is only type-checked. Each line that is marked as an error must be refused.
import * as ort from 'tercel-web';
import { env, InferenceSession, Tensor } from 'tercel-web/webgpu';

declare const buffer: Tensor.GpuBufferType;

env.wasm.wasmPaths = '/assets/';
env.wasm.numThreads = 1;
const options: InferenceSession.SessionOptions = {
  executionProviders: [{ name: 'webgpu', device: await env.webgpu.device }, 'wasm'],
  freeDimensionOverrides: { batch: 1 },
  externalData: ['weights.bin', { path: 'more.bin', data: new Blob([]) }],
  preferredOutputLocation: { y: 'gpu-buffer' },
  graphOptimizationLevel: 'all',
  extra: { tercel: { precision: 'fp16' } },
};
const session: ort.InferenceSession = await ort.default.InferenceSession.create('model.onnx', options);
await InferenceSession.create(new ArrayBuffer(8), 0, 8, options);

const ids: BigInt64Array = new Tensor('int64', [1n, 2n], [1, 2]).data;
const inferred: 'int64' = new Tensor(ids).type;
const words: string[] = new Tensor(['a']).data;
const flags: Uint8Array = new Tensor('bool', [true]).data;
const image: ort.TypedTensor<'float32'> = new Tensor(new Float32Array(4), [2, 2]).reshape([4]);
const halves: Tensor = new Tensor('float16', new Uint16Array(2));
const onGpu: Int32Array = await Tensor.fromGpuBuffer(buffer, { dataType: 'int32', dims: [2] }).getData(true);

const feeds: Record<string, ort.Tensor> = { image, halves };
const { y } = await session.run(feeds, { y: null }, { terminate: false });
const values = (await session.run(feeds, ['y'])).y.data as Float32Array;
const bytes: number = y.location === 'gpu-buffer' ? y.gpuBuffer.size : 0;
const [port] = session.inputMetadata;
const shape: readonly (number | string)[] = port.isTensor ? port.shape : [];
const time: number = session.endProfiling()[0].segments[0].kernels[0].microseconds;
const cache: ort.Cache = await session.createCache(image, { growsAlong: 0 });
await session.run({ past: cache }, { present: cache });
await session.release();

const model: ort.LanguageModel = await ort.LanguageModel.create('model.onnx', { contextLength: 512 });
const answer = model.generate(ids, { maxNewTokens: 4, stopTokens: [2], signal: new AbortController().signal });
for await (const token of answer) token.toFixed();

// @ts-expect-error
new Tensor('float32', new Int32Array(1));
// @ts-expect-error
new Tensor('float8', []);
// @ts-expect-error
new Tensor([1, 2]);
// @ts-expect-error
session.run({ x: [1] });
// @ts-expect-error
InferenceSession.create('model.onnx', { preferredOutputLocation: 'texture' });
// @ts-expect-error
Tensor.fromGpuBuffer(buffer, { dataType: 'string', dims: [1] });
