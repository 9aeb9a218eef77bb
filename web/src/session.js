// The public session: checks what the caller gives, in each of onnxruntime-web's forms.
import { Cache } from './cache.js';
import { Files, isBuffer } from './files.js';
import { openOnFirstProvider } from './providers.js';
import { Runner } from './runner.js';
import { Tensor } from './tensor.js';

const LOCATIONS = ['cpu', 'gpu-buffer'];
const CREATING = Symbol();

const isRecord = (value) => typeof value === 'object' && value !== null && !Array.isArray(value);
const isValue = (value) => value instanceof Tensor || value instanceof Cache;

export function requireRecord(value, what) {
  if (!isRecord(value) || isValue(value)) throw new TypeError(`${what} must be an object`);
  return value;
}

function requireTensor(value, what) {
  if (!isValue(value)) throw new TypeError(`${what} must be a Tensor`);
  if (value.location === 'none') throw new Error(`${what} is disposed`);
  return value;
}

export class InferenceSession {
  #runner;
  #released;
  #locations;
  #profiles;

  constructor(key) {
    if (key !== CREATING) throw new TypeError('sessions are made by InferenceSession.create');
  }

  static async create(model, ...rest) {
    if (isBuffer(model) && typeof rest[0] === 'number')
      model = new Uint8Array(model, ...rest.splice(0, typeof rest[1] === 'number' ? 2 : 1));
    const options = requireRecord(rest[0] ?? rest[1] ?? {}, 'the options');
    const runner = await openOnFirstProvider(Runner, await Files.read(model, options.externalData), options);
    const session = new InferenceSession(CREATING);
    session.#runner = runner;
    session.provider = runner.provider;
    session.numThreads = runner.core.threadCount;
    session.inputMetadata = runner.inputs;
    session.outputMetadata = runner.outputs;
    session.inputNames = Object.freeze(runner.inputs.map(({ name }) => name));
    session.outputNames = Object.freeze(runner.outputs.map(({ name }) => name));
    try {
      session.#locations = session.#readLocations(options.preferredOutputLocation ?? 'cpu');
    } catch (error) {
      await session.release();
      throw error;
    }
    if (options.enableProfiling) session.startProfiling();
    return session;
  }

  #indexOf(name) {
    const index = this.outputNames.indexOf(name);
    if (index < 0) throw new RangeError(`the model has no output '${name}': it has ${this.outputNames.join(', ')}`);
    return index;
  }

  // It is a preference, so a session that fell back to wasm still runs.
  #readLocations(option) {
    const locations = this.outputNames.map(() => (isRecord(option) ? 'cpu' : option));
    if (isRecord(option))
      for (const [name, location] of Object.entries(option)) locations[this.#indexOf(name)] = location;
    const unknown = locations.findIndex((location) => !LOCATIONS.includes(location));
    if (unknown >= 0)
      throw new TypeError(`preferredOutputLocation must be cpu or gpu-buffer, not '${locations[unknown]}'`);
    return this.provider === 'webgpu' ? locations : locations.fill('cpu');
  }

  #readFetches(fetches = this.outputNames) {
    const entries = Array.isArray(fetches)
      ? fetches.map((name) => [name])
      : Object.entries(requireRecord(fetches, 'fetches'));
    if (!entries.length && this.outputNames.length) throw new TypeError('fetches must name an output');
    return new Map(
      entries.map(([name, tensor]) => {
        const index = this.#indexOf(name);
        const location = this.#locations[index];
        return [index, tensor ? { tensor: requireTensor(tensor, `output '${name}'`) } : { location }];
      }),
    );
  }

  async run(feeds, fetches, options) {
    if (this.#released) throw new Error('the session is released');
    const isFetch = (value) => value === null || isValue(value);
    if (!options && isRecord(fetches) && !Object.values(fetches).some(isFetch))
      [fetches, options] = [undefined, fetches];
    const inputs = Object.entries(requireRecord(feeds, 'feeds'));
    for (const [name, tensor] of inputs) requireTensor(tensor, `input '${name}'`);
    options = requireRecord(options ?? {}, 'the options');
    return this.#runner.run(inputs, this.#readFetches(fetches), options, this.#profiles);
  }

  async createCache(tensor, options = {}) {
    if (this.#released) throw new Error('the session is released');
    return this.#runner.createCache(tensor, requireRecord(options, 'the options').growsAlong);
  }

  startProfiling() {
    this.#profiles ??= [];
  }

  endProfiling() {
    const profiles = [...(this.#profiles ?? [])]; // runs that have not ended still hold the array
    this.#profiles = undefined;
    return profiles;
  }

  release() {
    this.#released ??= this.#runner.release();
    this.#runner = undefined;
    return this.#released;
  }
}
