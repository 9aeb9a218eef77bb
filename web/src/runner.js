// A model that is open on one provider: the C library's session and context, and the runs on them.
import { Core } from './core.js';
import { checkShape, fixedShapes, readOverrides, readPorts } from './ports.js';
import { TYPES } from './tensor.js';
import { copyToValue, createGpuTensor, createValue, readDims, readValue, typeWithCode, wrapBuffer } from './values.js';
import { WebGpu } from './webgpu.js';

const KIND_SEQUENCE = 1;
const KIND_ABSENT = 2;

export class Runner {
  inputs;
  outputs;
  #core;
  #webgpu;
  #session = 0;
  #context = 0;
  #hasOverrides;
  #run; // the one in progress
  #queue = Promise.resolve();

  /** `device` is a GPUDevice, or undefined for the CPU. */
  static async open(files, device, options) {
    const runner = new Runner();
    runner.#core = await Core.create((core) => {
      runner.#webgpu = new WebGpu(core, device);
      return { webgpu: runner.#webgpu.imports, runner: { placeOutput: runner.#placeOutput.bind(runner) } };
    });
    try {
      await runner.#open(files, options);
    } catch (error) {
      await runner.release();
      throw error;
    }
    return runner;
  }

  async #withOptions(settings, entry, subject) {
    const core = this.#core;
    const options = core.makeNow(core.c.tercel_options_create);
    for (const [key, value] of Object.entries(settings))
      core.callNow(core.c.tercel_options_set, options, key, `${value}`);
    const made = await core.make(entry, subject, options);
    core.callNow(core.c.tercel_options_release, options);
    return made;
  }

  async #open(files, { freeDimensionOverrides, extra }) {
    const core = this.#core;
    const { c } = core;
    const overrides = readOverrides(freeDimensionOverrides);
    core.files = files;
    const settings = {
      specialize: 'off', // with no thread for it, a later run would stall to compile
      ...(overrides.size && { shapes: await fixedShapes(core, files.model, overrides) }),
      ...extra?.tercel,
      ...(this.#webgpu.device ? { provider: 'webgpu', webgpu: this.#webgpu.deviceHandle } : { provider: 'cpu' }),
    };
    this.#session = await this.#withOptions(settings, c.tercel_session_open, files.model);
    core.files = undefined;
    // Outputs that nobody fetches then stay on the GPU.
    this.#context = await this.#withOptions({ outputs: 'device' }, c.tercel_context_create, this.#session);
    await core.call(c.tercel_web_place_outputs, this.#context);
    core.onResume = () => this.#heedTermination();
    this.#hasOverrides = overrides.size > 0;
    this.inputs = readPorts(core, c.tercel_session_input, this.#session, overrides);
    this.outputs = readPorts(core, c.tercel_session_output, this.#session, overrides);
  }

  #inTurn(work) {
    const done = this.#queue.then(work);
    this.#queue = done.then(
      () => {},
      () => {},
    );
    return done;
  }

  #heedTermination() {
    this.#core.c.tercel_context_set_cancelled(this.#context, this.#run?.options.terminate ? 1 : 0);
  }

  #wrap(tensor) {
    if (!this.#webgpu.device) throw new Error('it is in a GPUBuffer, but the session runs on wasm');
    if (!tensor.size) return createValue(this.#core, tensor); // its buffer may be empty too, and cannot then be bound
    return wrapBuffer(this.#core, this.#session, this.#webgpu, tensor);
  }

  // Data on the host is copied at once, so that the caller may reuse it while the run waits for its turn.
  #takeInputs(run, feeds) {
    for (const [name, tensor] of feeds) {
      if (this.#hasOverrides) checkShape(this.inputs.find((port) => port.name === name) ?? {}, tensor.dims);
      try {
        const value = tensor.location === 'gpu-buffer' ? this.#wrap(tensor) : copyToValue(this.#core, tensor);
        run.values.push(value);
        run.inputs.push([name, value]);
      } catch (cause) {
        throw new Error(`input '${name}': ${cause.message}`, { cause });
      }
    }
  }

  #place(fetch, type, dims) {
    if (!fetch.tensor && fetch.location === 'gpu-buffer' && type !== 'string')
      fetch.tensor = fetch.made = createGpuTensor(this.#webgpu.device, type, dims);
    if (fetch.tensor?.location === 'gpu-buffer') return this.#wrap(fetch.tensor);
    return createValue(this.#core, fetch.tensor ?? { type, dims });
  }

  // The context's allocator. Nothing may be thrown through the C code, so an error waits for the end of the run.
  #placeOutput(_user, index, code, rank, shape) {
    const run = this.#run;
    const fetch = run.fetches.get(index);
    const type = typeWithCode(code);
    if (!fetch || !type) return 0;
    try {
      run.values.push(this.#place(fetch, type, readDims(this.#core, shape, rank)));
      return run.values.at(-1);
    } catch (cause) {
      run.error ??= new Error(`output '${this.outputs[index].name}': ${cause.message}`, { cause });
      return 0;
    }
  }

  #collect(fetches) {
    const core = this.#core;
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
      results.push([name, tensor?.location === 'gpu-buffer' ? tensor : readValue(core, value, tensor)]);
    }
    return Object.fromEntries(results);
  }

  async #execute(run) {
    const core = this.#core;
    const { c } = core;
    const bound = [];
    this.#run = run;
    try {
      if (run.error) throw run.error;
      for (const [name, value] of run.inputs) {
        await core.call(c.tercel_context_set_input, this.#context, name, value);
        bound.push(name);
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
      for (const name of bound) await core.call(c.tercel_context_set_input, this.#context, name, 0);
      for (const value of run.values) await core.call(c.tercel_value_release, value);
    }
  }

  /**
   * `feeds` lists names with tensors. `fetches` maps an output's index to { tensor } or { location }. `profiles` is an
   * array that gets the run's profile, or undefined.
   */
  run(feeds, fetches, options, profiles) {
    const run = { fetches, options, profiles, inputs: [], values: [] };
    try {
      this.#takeInputs(run, feeds);
    } catch (error) {
      run.error = error;
    }
    return this.#inTurn(() => this.#execute(run));
  }

  release() {
    const core = this.#core;
    return this.#inTurn(async () => {
      if (core.isBroken) return; // the collector frees it all
      await core.call(core.c.tercel_context_release, this.#context);
      await core.call(core.c.tercel_session_release, this.#session);
    });
  }
}
