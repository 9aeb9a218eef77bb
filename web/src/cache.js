// A tensor that stays in a session's own memory, where runs update it in place. It may grow along one axis.
import { Tensor } from './tensor.js';
import { copyToValue, createValue, describe, readDims, readValue } from './values.js';

export class Cache {
  #runner;
  #storage;
  #value; // the storage, or a growing value in it
  #capacity;

  static async create(runner, session, tensor, axis) {
    if (!(tensor instanceof Tensor)) throw new TypeError('a cache starts from a Tensor');
    if (axis !== undefined && !Number.isInteger(axis)) throw new TypeError(`growsAlong must be an axis, not ${axis}`);
    const { core } = runner;
    const { c } = core;
    const contents = copyToValue(core, tensor);
    const cache = new Cache();
    [cache.#runner, cache.type, cache.#capacity] = [runner, tensor.type, tensor.dims];
    return runner.inTurn(async () => {
      try {
        cache.#value = cache.#storage = await core.make(c.tercel_value_create, session, ...describe(tensor));
        await core.call(c.tercel_value_copy, cache.#storage, contents);
        if (axis !== undefined) cache.#value = await core.make(c.tercel_value_create_growing, cache.#storage, axis);
        runner.caches.add(cache);
        return cache;
      } catch (error) {
        await core.call(c.tercel_value_release, cache.#storage ?? 0);
        throw error;
      } finally {
        await core.call(c.tercel_value_release, contents);
      }
    });
  }

  static valueIn(cache, runner = cache.#runner) {
    if (cache.location === 'none') throw new Error('the cache is disposed');
    if (runner !== cache.#runner) throw new Error('the cache belongs to another session');
    return cache.#value;
  }

  get location() {
    return this.#runner ? 'session' : 'none';
  }

  get dims() {
    const value = Cache.valueIn(this);
    const { core } = this.#runner;
    return readDims(core, core.c.tercel_value_shape(value), this.#capacity.length);
  }

  #inTurn(work) {
    Cache.valueIn(this);
    const { core } = this.#runner;
    return this.#runner.inTurn(() => work(core, core.c));
  }

  async setLength(length) {
    await this.#inTurn((core, c) => core.call(c.tercel_value_set_length, this.#value, BigInt(length)));
  }

  async read() {
    return this.#inTurn(async (core, c) => {
      const copy = createValue(core, { type: this.type, dims: this.#capacity });
      try {
        await core.call(c.tercel_value_copy, copy, this.#storage);
        return readValue(core, copy);
      } finally {
        await core.call(c.tercel_value_release, copy);
      }
    });
  }

  async dispose() {
    if (!this.#runner) return;
    const done = this.#inTurn(async (core, c) => {
      for (const value of new Set([this.#value, this.#storage]))
        if (!core.isBroken) await core.call(c.tercel_value_release, value);
    });
    this.#runner.caches.delete(this);
    this.#runner = undefined;
    await done;
  }
}
