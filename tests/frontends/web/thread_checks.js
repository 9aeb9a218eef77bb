// Checks that need threads, in the manner of checks.js.
import { env } from 'tercel-web';
import { floats, open, refused, same } from './helpers.js';

const rows = (count) => ({ x: floats(Float32Array.from({ length: 256 * count }, (_, i) => Math.sin(i)), [count, 256]) });
const farthest = (a, b) => a.reduce((most, value, i) => Math.max(most, Math.abs(value - b[i])), 0);

// The pauses let the workers fall asleep, and the last run makes the memory grow under them.
export async function agreeWithOne(setting) {
  const alone = await open(setting, 'products.onnx', { intraOpNumThreads: 1 });
  env.wasm.numThreads = 3;
  const team = await open(setting, 'products.onnx', { enableProfiling: true });
  for (const count of [1, 300, 300, 9000]) {
    const [expected, got] = [await alone.run(rows(count)), await team.run(rows(count))];
    same(farthest(got.y.data, expected.y.data) < 1e-7, true);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
  same([alone.numThreads, team.numThreads, team.endProfiling()[0].device], [1, 3, 'CPU, 3 threads']);
  await Promise.all([alone.release(), team.release()]);
}

export async function endWithTheirSession(setting) {
  await refused(() => open(setting, 'unknown_operator.onnx', { intraOpNumThreads: 2 }), 'Levitate');
  await refused(() => open(setting, 'affine.onnx', { intraOpNumThreads: -1 }), 'number of threads');
  for (let i = 0; i < 5; i++) await (await open(setting, 'affine.onnx', { intraOpNumThreads: 2 })).release();
  same((await open(setting, 'affine.onnx', { intraOpNumThreads: 2 })).numThreads, 2); // node must still exit
}
