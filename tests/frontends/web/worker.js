// For a bundler: in a page it starts itself again as a worker, which runs a model.
import * as ort from 'tercel-web';

export function runInWorker(setting) {
  const worker = new Worker(import.meta.url, { type: 'module' });
  worker.postMessage(setting);
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => resolve(data);
    worker.onerror = reject;
  });
}

async function run({ models, provider }) {
  const session = await ort.InferenceSession.create(`${models}/affine.onnx`, { executionProviders: [provider] });
  const { y } = await session.run({ x: new ort.Tensor('float32', [1, 2, 3], [1, 3]) });
  return [session.provider, [...y.data]];
}

if (!globalThis.document) onmessage = async ({ data }) => postMessage(await run(data).catch(String));
