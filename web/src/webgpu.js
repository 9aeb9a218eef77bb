// The browser's WebGPU for src/device/webgpu/browser.c. A handle is a counted place in a table of objects.

const SUCCESS = 1;
const FAILURE = 2;
const MESSAGE_BYTES = 2048;
const FILTERS = [undefined, 'validation', 'out-of-memory'];
const ERROR_TYPES = { none: 1, validation: 2, memory: 3 };

const losses = new WeakMap();

// Once for each device, so that a device does not keep its sessions alive.
function watchLoss(device) {
  if (!losses.has(device)) {
    const loss = {};
    losses.set(device, loss);
    device.lost.then(({ message }) => (loss.message = `the device is lost: ${message}`));
  }
  return losses.get(device);
}

export class WebGpu {
  #core;
  #objects = [undefined];
  #counts = [0];
  #free = [];
  #handles = new Map();
  #mapped = new Map(); // by a buffer's handle: the copies of its ranges
  #pending = [];
  #finished = [];
  #scopes = [];
  #newModules = []; // in the open scope
  #loss;

  /** Without a device, the C code calls none of the imports. */
  constructor(core, device) {
    this.#core = core;
    this.device = device;
    if (!device) return;
    this.deviceHandle = this.#add(device);
    this.#loss = watchLoss(device);
  }

  #add(object) {
    const handle = this.#handles.get(object) ?? this.#free.pop() ?? this.#counts.push(0) - 1;
    this.#handles.set(object, handle);
    this.#objects[handle] = object;
    this.#counts[handle]++;
    return handle;
  }

  #release(handle) {
    if (--this.#counts[handle]) return;
    this.#handles.delete(this.#objects[handle]);
    this.#objects[handle] = undefined;
    this.#free.push(handle);
  }

  /** Gives `use` the object's handle, which lasts if the C code takes a reference. */
  lend(object, use) {
    const handle = this.#add(object);
    try {
      return use(handle);
    } finally {
      this.#release(handle);
    }
  }

  // `reply` is the four words that say which callback is due.
  #expect(promise, reply) {
    const words = [0, 4, 8, 12].map((offset) => this.#core.word(reply + offset));
    const finish = (status, type, message = '') => {
      const lost = this.#loss.message;
      this.#finished.push({ words: [...words, lost ? FAILURE : status, type], message: lost ?? message });
    };
    const succeed = (error) => {
      const kind = !error ? 'none' : error instanceof GPUOutOfMemoryError ? 'memory' : 'validation';
      finish(SUCCESS, ERROR_TYPES[kind], error?.message);
    };
    this.#pending.push(promise.then(succeed, (error) => finish(FAILURE, ERROR_TYPES.none, error.message)));
  }

  // A pipeline that the platform's own compiler refuses raises an error of a third kind, which wgpu-native lacks.
  #pushScope(filter) {
    if (filter === 'validation') this.device.pushErrorScope('internal');
    this.device.pushErrorScope(filter);
    this.#scopes.push(filter);
  }

  async #popScope() {
    const caught = this.device.popErrorScope();
    if (this.#scopes.pop() !== 'validation') return caught;
    const modules = this.#newModules.splice(0);
    const [invalid, internal] = await Promise.all([caught, this.device.popErrorScope()]);
    const error = internal ?? invalid;
    if (!error) return error;
    const messages = (await Promise.all(modules.map((module) => module.getCompilationInfo())))
      .flatMap((info) => info.messages)
      .filter(({ type, message }) => type === 'error' && !error.message.includes(message));
    const lines = messages.map(({ lineNum, message }) => `line ${lineNum}: ${message}`);
    return { message: [...lines, error.message].join('; ') };
  }

  #createModule(code) {
    this.#newModules.push(this.device.createShaderModule({ code }));
    return this.#newModules.at(-1);
  }

  #takeReply(address) {
    const core = this.#core;
    core.resume();
    if (this.#finished.length) {
      const { words, message } = this.#finished.shift();
      core.setWords(address, words);
      core.setText(address + 4 * words.length, MESSAGE_BYTES, message);
    } else if (this.#pending.length) {
      core.suspend(() => Promise.all(this.#pending.splice(0)));
    } else {
      throw new Error('internal error: the device waits for nothing');
    }
  }

  #describe(numbers, name, nameBytes) {
    const { limits, features, adapterInfo: info = {}, queue } = this.device;
    const clamp = (limit) => Math.min(limit, 2 ** 31);
    this.#core.setWords(numbers, [
      features.has('shader-f16'),
      features.has('subgroups'),
      Math.min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
      limits.maxComputeWorkgroupStorageSize,
      limits.maxComputeWorkgroupsPerDimension,
      limits.maxStorageBuffersPerShaderStage,
      clamp(limits.maxStorageBufferBindingSize),
      clamp(limits.maxBufferSize),
      info.subgroupMinSize ?? 4,
      features.has('timestamp-query'),
      info.isFallbackAdapter ?? false,
      ['nvidia', 'amd'].includes(info.vendor), // a browser does not say whether a GPU is discrete
      this.#add(queue),
    ]);
    const words = [info.vendor, info.architecture, info.device].filter(Boolean);
    this.#core.setText(name, nameBytes, info.description || words.join(' ') || 'WebGPU');
  }

  #mappedRange(handle, offset, size) {
    const range = new Uint8Array(this.#objects[handle].getMappedRange(offset >>> 0, size >>> 0));
    const address = this.#core.c.malloc(range.length) >>> 0;
    if (address) this.#core.heap.set(range, address);
    this.#mapped.set(handle, [...(this.#mapped.get(handle) ?? []), address]);
    return address;
  }

  #unmap(handle) {
    this.#mapped.get(handle)?.forEach((address) => this.#core.c.free(address));
    this.#mapped.delete(handle);
    this.#objects[handle].unmap();
  }

  get imports() {
    const core = this.#core;
    const { device } = this;
    const of = this.#objects;
    const add = (object) => this.#add(object);
    const entries = [];
    return {
      describe: (numbers, name, nameBytes) => this.#describe(numbers, name, nameBytes),
      takeReply: (address) => this.#takeReply(address),
      addRef: (handle) => void this.#counts[handle]++,
      release: (handle) => this.#release(handle),
      pushErrorScope: (_, filter) => this.#pushScope(FILTERS[filter]),
      popErrorScope: (reply) => this.#expect(this.#popScope(), reply),

      createBuffer: (size, usage) => add(device.createBuffer({ size: Number(size), usage })),
      bufferSize: (buffer) => BigInt(of[buffer].size),
      bufferUsage: (buffer) => BigInt(of[buffer].usage),
      mapAsync: (buffer, mode, offset, size, reply) =>
        this.#expect(of[buffer].mapAsync(mode, offset >>> 0, size >>> 0), reply),
      mappedRange: (buffer, offset, size) => this.#mappedRange(buffer, offset, size),
      unmap: (buffer) => this.#unmap(buffer),
      destroy: (buffer) => of[buffer].destroy(),

      createShaderModule: (code, size) => add(this.#createModule(core.text(code, size))),
      createPipeline: (module, entry, size) => {
        const compute = { module: of[module], entryPoint: core.text(entry, size) || undefined };
        return add(device.createComputePipeline({ layout: 'auto', compute }));
      },
      bindGroupLayout: (pipeline, index) => add(of[pipeline].getBindGroupLayout(index)),
      addBinding: (binding, buffer, offset, size) => {
        const resource = { buffer: of[buffer], offset: Number(offset), size: size < 0 ? undefined : Number(size) };
        entries.push({ binding, resource });
      },
      createBindGroup: (layout) => add(device.createBindGroup({ layout: of[layout], entries: entries.splice(0) })),
      createTimestamps: (count) => add(device.createQuerySet({ type: 'timestamp', count })),

      createEncoder: () => add(device.createCommandEncoder()),
      beginPass: (encoder, set, begin, end) => {
        const index = (number) => (number < 0 ? undefined : number);
        const writes = { querySet: of[set], beginningOfPassWriteIndex: index(begin), endOfPassWriteIndex: index(end) };
        return add(of[encoder].beginComputePass(set ? { timestampWrites: writes } : undefined));
      },
      copy: (encoder, from, fromOffset, to, toOffset, size) =>
        of[encoder].copyBufferToBuffer(of[from], Number(fromOffset), of[to], Number(toOffset), Number(size)),
      resolve: (encoder, set, first, count, to, offset) =>
        of[encoder].resolveQuerySet(of[set], first, count, of[to], Number(offset)),
      finish: (encoder) => add(of[encoder].finish()),
      setPipeline: (pass, pipeline) => of[pass].setPipeline(of[pipeline]),
      setBindGroup: (pass, index, group) => of[pass].setBindGroup(index, of[group]),
      dispatch: (pass, x, y, z) => of[pass].dispatchWorkgroups(x, y, z),
      endPass: (pass) => of[pass].end(),

      write: (_, buffer, offset, data, size) =>
        device.queue.writeBuffer(of[buffer], Number(offset), core.bytes(data, size)),
      submit: (_, count, list) =>
        device.queue.submit(Array.from({ length: count }, (_, i) => of[core.word(list + 4 * i)])),
      workDone: (reply) => this.#expect(device.queue.onSubmittedWorkDone(), reply),
    };
  }
}
