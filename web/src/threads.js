// The workers of a session on wasm. Each has an instance of the module on the session's memory.
import { env } from './env.js';

const STACK_BYTES = 1 << 20;
const MOST_THREADS = 64;
const NodeWorker = globalThis.process?.getBuiltinModule?.('node:worker_threads').Worker;

// It is text, so that it needs no file that a bundler could leave out or that lies on another origin.
const SCRIPT = `
const port = globalThis.process ? process.getBuiltinModule('node:worker_threads').parentPort : self;
let c, seen = 0;
port.addEventListener('message', ({ data: { module, memory, stack } }) => {
  if (stack) return c._emscripten_stack_restore(stack), c.tercel_web_serve();
  const ready = () => port.postMessage(0);
  const sleep = (address) => {
    const count = new Int32Array(memory.buffer, address, 1);
    Atomics.wait(count, 0, seen);
    seen = Atomics.load(count, 0);
  };
  const imports = { Math };
  const known = { memory, ready, sleep, now: () => performance.now() };
  for (const { module: group, name } of WebAssembly.Module.imports(module))
    (imports[group] ??= {})[name] ??= known[name] ?? (() => { throw new Error('a worker called ' + name); });
  c = new WebAssembly.Instance(module, imports).exports;
  ready();
});`;
let url;

/** 0 and undefined ask for the default, which is that of onnxruntime-web in a page. */
export function chooseThreadCount({ intraOpNumThreads, extra }) {
  const asked = Number(extra?.tercel?.threads) || intraOpNumThreads || env.wasm.numThreads || 0;
  if (!Number.isInteger(asked) || asked < 0)
    throw new TypeError(`the number of threads must be a whole number from 0 on, not ${asked}`);
  if (!globalThis.crossOriginIsolated) return NodeWorker ? Math.min(asked || 1, MOST_THREADS) : 1;
  return Math.min(asked || Math.min(Math.ceil(navigator.hardwareConcurrency / 2), 4), MOST_THREADS);
}

function ask(worker, message) {
  return new Promise((resolve, reject) => {
    if (NodeWorker) worker.once('message', resolve).once('error', reject);
    else [worker.onmessage, worker.onerror] = [resolve, reject];
    worker.postMessage(message);
  });
}

const terminate = (workers) => workers.forEach((worker) => worker.terminate());
const unreleased = new FinalizationRegistry(terminate);

export class Threads {
  #workers = [];

  /** An instance writes the module's data afresh, so this must come before the memory is used. */
  static async start(owner, module, memory, count) {
    const threads = new Threads();
    unreleased.register(owner, threads.#workers);
    try {
      if (!NodeWorker) url ??= URL.createObjectURL(new Blob([SCRIPT], { type: 'text/javascript' }));
      while (threads.#workers.length < count)
        threads.#workers.push(NodeWorker ? new NodeWorker(SCRIPT, { eval: true, execArgv: [] }) : new Worker(url));
      await Promise.all(threads.#workers.map((worker) => ask(worker, { module, memory })));
    } catch (error) {
      threads.stop();
      throw error;
    }
    return threads;
  }

  async serve(allocate) {
    const stackTop = () => allocate(STACK_BYTES + 16) + STACK_BYTES;
    await Promise.all(this.#workers.map((worker) => ask(worker, { stack: stackTop() & -16 })));
    for (const worker of this.#workers) worker.unref?.();
  }

  stop() {
    terminate(this.#workers);
  }
}
