// A model that is open on one provider: the C library's session and context, and the runs on them.
import { Cache } from './cache.js';
import { Instance } from './instance.js';
import { checkShape, fixedShapes, readOverrides, readPorts } from './ports.js';
import { TYPES } from './tensor.js';
import { copyToValue, createGpuTensor, createValue, readDims, readValue, typeWithCode, wrapBuffer } from './values.js';

const KIND_SEQUENCE = 1;
const KIND_ABSENT = 2;

export class Runner extends Instance {
  inputs;
  outputs;
  caches = new Set();
  #session = 0;
  #context = 0;
  #hasOverrides;
  #run; // the one in progress

  async load(files, { freeDimensionOverrides, extra }) {
    const { core } = this;
    const { c } = core;
    const overrides = readOverrides(freeDimensionOverrides);
    const shapes = overrides.size && { shapes: await fixedShapes(core, files.model, overrides) };
    this.#session = await this.openModel(c.tercel_session_open, { ...shapes, ...extra?.tercel });
    // Outputs that nobody fetches then stay on the GPU.
    this.#context = await this.withOptions({ outputs: 'device' }, c.tercel_context_create, this.#session);
    await core.call(c.tercel_web_place_outputs, this.#context);
    core.onResume = () => this.#heedTermination();
    this.#hasOverrides = overrides.size > 0;
    this.inputs = readPorts(core, c.tercel_session_input, this.#session, overrides);
    this.outputs = readPorts(core, c.tercel_session_output, this.#session, overrides);
  }

  release() {
    return Promise.all([...[...this.caches].map((cache) => cache.dispose()), super.release()]).then(() => {});
  }

  async unload() {
    await this.core.call(this.core.c.tercel_context_release, this.#context);
    await this.core.call(this.core.c.tercel_session_release, this.#session);
  }

  createCache(tensor, axis) {
    return Cache.create(this, this.#session, tensor, axis);
  }

  #heedTermination() {
    this.core.c.tercel_context_set_cancelled(this.#context, this.#run?.options.terminate ? 1 : 0);
  }

  #wrap(tensor) {
    if (!this.webgpu.device) throw new Error('it is in a GPUBuffer, but the session runs on wasm');
    if (!tensor.size) return createValue(this.core, tensor); // its buffer may be empty too, and cannot then be bound
    return wrapBuffer(this.core, this.#session, this.webgpu, tensor);
  }

  // Data on the host is copied at once, so that the caller may reuse it while the run waits for its turn.
  #takeInputs(run, feeds) {
    for (const [name, tensor] of feeds) {
      if (this.#hasOverrides) checkShape(this.inputs.find((port) => port.name === name) ?? {}, tensor.dims);
      try {
        if (!(tensor instanceof Cache))
          run.values.push(tensor.location === 'gpu-buffer' ? this.#wrap(tensor) : copyToValue(this.core, tensor));
        const value = tensor instanceof Cache ? Cache.valueIn(tensor, this) : run.values.at(-1);
        run.bindings.push([this.core.c.tercel_context_set_input, name, value]);
        run.inputs.set(tensor, value);
      } catch (cause) {
        throw new Error(`input '${name}': ${cause.message}`, { cause });
      }
    }
  }

  // An output is updated in place only if it is bound, to the very value that the input has.
  #takeOutputs(run) {
    for (const [index, { tensor }] of run.fetches) {
      const value = tensor instanceof Cache ? Cache.valueIn(tensor, this) : run.inputs.get(tensor);
      if (value) run.bindings.push([this.core.c.tercel_context_set_output, this.outputs[index].name, value]);
    }
  }

  #place(fetch, type, dims) {
    if (!fetch.tensor && fetch.location === 'gpu-buffer' && type !== 'string')
      fetch.tensor = fetch.made = createGpuTensor(this.webgpu.device, type, dims);
    if (fetch.tensor?.location === 'gpu-buffer') return this.#wrap(fetch.tensor);
    return createValue(this.core, fetch.tensor ?? { type, dims });
  }

  // The context's allocator. Nothing may be thrown through the C code, so an error waits for the end of the run.
  placeOutput(_user, index, code, rank, shape) {
    const run = this.#run;
    const fetch = run.fetches.get(index);
    const type = typeWithCode(code);
    if (!fetch || !type) return 0;
    try {
      run.values.push(this.#place(fetch, type, readDims(this.core, shape, rank)));
      return run.values.at(-1);
    } catch (cause) {
      run.error ??= new Error(`output '${this.outputs[index].name}': ${cause.message}`, { cause });
      return 0;
    }
  }

  #collect(fetches) {
    const { core } = this;
    const { c } = core;
    const results = [];
    for (const [index, { tensor }] of fetches) {
      const { name } = this.outputs[index];
      const value = c.tercel_context_output(this.#context, index);
      const kind = c.tercel_value_kind(value);
      const code = c.tercel_value_type(value);
      if (kind === KIND_ABSENT) continue;
      if (kind === KIND_SEQUENCE || !typeWithCode(code)) {
        const what = kind === KIND_SEQUENCE ? 'a sequence' : core.text(c.tercel_type_name(code));
        throw new Error(`output '${name}' is ${what}, but tensors here are of ${[...TYPES.keys()].join(', ')}`);
      }
      results.push([name, tensor && tensor.location !== 'cpu' ? tensor : readValue(core, value, tensor)]);
    }
    return Object.fromEntries(results);
  }

  async #execute(run) {
    const { core } = this;
    const { c } = core;
    const bound = [];
    this.#run = run;
    try {
      if (run.error) throw run.error;
      for (const [bind, name, value] of run.bindings) {
        await core.call(bind, this.#context, name, value);
        bound.push([bind, name]);
      }
      this.#heedTermination();
      if (run.profiles) run.profiles.push(await core.report(c.tercel_report_context, this.#context, 'profile'));
      else await core.call(c.tercel_context_run, this.#context);
      if (run.error) throw run.error;
      return this.#collect(run.fetches);
    } catch (error) {
      for (const { made } of run.fetches.values()) made?.dispose();
      throw error;
    } finally {
      this.#run = undefined;
      for (const [bind, name] of bound) await core.call(bind, this.#context, name, 0);
      for (const value of run.values) await core.call(c.tercel_value_release, value);
    }
  }

  /**
   * `feeds` lists names with tensors. `fetches` maps an output's index to { tensor } or { location }. `profiles` is an
   * array that gets the run's profile, or undefined.
   */
  run(feeds, fetches, options, profiles) {
    const run = { fetches, options, profiles, bindings: [], values: [], inputs: new Map() };
    try {
      this.#takeInputs(run, feeds);
      this.#takeOutputs(run);
    } catch (error) {
      run.error = error;
    }
    return this.inTurn(() => this.#execute(run));
  }
}
