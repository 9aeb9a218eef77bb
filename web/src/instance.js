// A core on one provider, whose calls take turns. A subclass has `load` and `unload` for what it opens there.
import { Core } from './core.js';
import { chooseThreadCount } from './threads.js';
import { WebGpu } from './webgpu.js';

export class Instance {
  core;
  webgpu;
  provider;
  #queue = Promise.resolve();
  #released;

  /** `device` is a GPUDevice, or undefined for the CPU. */
  async open(files, device, options) {
    this.provider = device ? 'webgpu' : 'wasm';
    const imports = (core) => {
      this.webgpu = new WebGpu(core, device);
      return { webgpu: this.webgpu.imports, runner: { placeOutput: (...args) => this.placeOutput(...args) } };
    };
    this.core = await Core.create(imports, device ? 1 : chooseThreadCount(options));
    this.core.files = files;
    try {
      await this.load(files, options);
    } catch (error) {
      await this.release();
      throw error;
    }
    this.core.files = undefined;
    return this;
  }

  async withOptions(settings, entry, subject) {
    const { core } = this;
    const options = core.makeNow(core.c.tercel_options_create);
    for (const [key, value] of Object.entries(settings))
      core.callNow(core.c.tercel_options_set, options, key, `${value}`);
    const made = await core.make(entry, subject, options);
    core.callNow(core.c.tercel_options_release, options);
    return made;
  }

  openModel(entry, given) {
    const settings = {
      specialize: 'off', // with no thread for it, a later run would stall to compile
      ...given,
      threads: this.core.threadCount,
      ...(this.webgpu.device ? { provider: 'webgpu', webgpu: this.webgpu.deviceHandle } : { provider: 'cpu' }),
    };
    return this.withOptions(settings, entry, this.core.files.model);
  }

  get isReleased() {
    return Boolean(this.#released);
  }

  inTurn(work) {
    if (this.#released) return Promise.reject(new Error('the session is released'));
    const done = this.#queue.then(work);
    this.#queue = done.then(
      () => {},
      () => {},
    );
    return done;
  }

  // After a trap the collector frees it all.
  release() {
    this.#released ??= this.inTurn(() => this.core.isBroken || this.unload())
      .finally(() => this.core.stopThreads())
      .then(() => {});
    return this.#released;
  }
}
