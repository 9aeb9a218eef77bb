// An instance of the C library. Each session has its own, so sessions never wait for each other, and releasing one
// gives back all of its memory.
//
// The C code blocks when it waits for the GPU. Asyncify turns that into a return, with the frames saved in memory, and
// `call` enters the same function again once the promise has settled. One call may be in progress at a time.
import { env } from './env.js';
import { readBytes } from './files.js';
import { joinStreams } from './streams.js';
import { Threads } from './threads.js';

const UNWINDING = 1;
const REWINDING = 2;
const SAVED_FRAMES_BYTES = 1 << 20;
const FAILURE = Symbol('a C function has failed');

const encoder = new TextEncoder();
const decoder = new TextDecoder('utf-8', { ignoreBOM: true });

/** `code` is a tercel error's. */
export class CoreError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const REAL = /^[ \t-\r]*([-+]?)(?:0x(?=\.?[\da-f])([\da-f]*)\.?([\da-f]*)(?:p([-+]?\d+))?|((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)|(inf(?:inity)?)|nan(?:\(\w*\))?)/i;

/** As C's strtod does. Gives the number and the length of its text. */
function parseReal(text) {
  const [all = '', sign, whole, part, power = 0, decimal, infinity] = REAL.exec(text) ?? [];
  const size = whole === undefined ? Number(infinity ? Infinity : decimal) : parseInt(whole + part, 16) * 2 ** (power - 4 * part.length);
  return [all ? (sign === '-' ? -size : size) : 0, all.length];
}

function wasmSource() {
  const { wasmBinary, wasmPaths } = env.wasm;
  const chosen = wasmBinary ?? (typeof wasmPaths === 'string' ? `${wasmPaths}tercel.wasm` : wasmPaths?.wasm);
  return chosen ?? new URL('./tercel.wasm', import.meta.url);
}

const MEMORY_IMPORT = '\x03env\x06memory\x02'; // then a byte of flags, and the least and the most pages
const [SHARED, MOST_PAGES] = [2, 65536];
const compiled = new Map();

// A module whose one function takes three vectors, and returns their fused multiply-add.
const RELAXED_SIMD = '\0asm\x01\0\0\0\x01\x08\x01`\x03{{{\x01{\x03\x02\x01\0\n\r\x01\x0b\0 \0 \x01 \x02\xfd\x85\x02\x0b';
const [LOCAL_GET, LOCAL_SET, NOP, SIMD, MULTIPLY, ADD] = [0x20, 0x21, 0x01, 0xfd, 0xe6, 0xe4];

// Undoes web/tools/unfuse.mjs, where the engine has relaxed SIMD.
function fuseMultiplyAdds(bytes) {
  if (!WebAssembly.validate(Uint8Array.from(RELAXED_SIMD, (byte) => byte.charCodeAt(0)))) return;
  for (let at = 0; (at = bytes.indexOf(MULTIPLY, at + 1)) > 0; ) {
    if (bytes[at - 1] !== SIMD) continue;
    const addend = bytes.subarray(at + 3, at + (bytes[at + 3] < 128 ? 4 : 5));
    const apart = [LOCAL_SET, ...addend, SIMD, MULTIPLY, 1, LOCAL_GET, ...addend, SIMD, ADD, 1];
    const start = at - addend.length - 2;
    if (apart.every((byte, i) => bytes[start + i] === byte))
      bytes.fill(NOP, start, start + apart.length).set([SIMD, 0x85, 2], start);
  }
}

// One file serves with and without threads. Only the flag that says that its memory is shared differs.
async function compile(shared) {
  try {
    const bytes = joinStreams(await WebAssembly.compile(await readBytes(wasmSource(), 'tercel.wasm')));
    const flags = String.fromCharCode(...bytes.subarray(0, 8192)).indexOf(MEMORY_IMPORT) + MEMORY_IMPORT.length;
    fuseMultiplyAdds(bytes);
    if (shared) bytes[flags] |= SHARED;
    const initial = bytes[flags + 1] < 128 ? bytes[flags + 1] : bytes[flags + 1] - 128 + 128 * bytes[flags + 2];
    return { module: await WebAssembly.compile(bytes), limits: { initial, maximum: MOST_PAGES, shared } };
  } catch (cause) {
    compiled.delete(shared);
    const advice = 'It needs WebAssembly with SIMD, and env.wasm.wasmPaths says where the file is';
    throw new Error(`Tercel cannot start: ${cause.message}. ${advice}`, { cause });
  }
}

export class Core {
  /** The module's exports. Those that can wait must go through `call`. */
  c;
  /** What the C code may read now. */
  files;
  /** Is called before a suspended call goes on. */
  onResume;
  threadCount;
  #memory;
  #threads;
  #heap = new Uint8Array();
  #view;
  #functions = [];
  #savedFrames;
  #result;
  #awaited;
  #breakage;

  /** `imports` takes the core, and returns its other imports. Where no worker can start, there is one thread. */
  static async create(imports, threadCount) {
    const core = new Core();
    const shared = threadCount > 1;
    if (!compiled.has(shared)) compiled.set(shared, compile(shared));
    const { module, limits } = await compiled.get(shared);
    try {
      core.#memory = new WebAssembly.Memory(limits);
      if (shared) core.#threads = await Threads.start(core, module, core.#memory, threadCount - 1);
      core.c = (await WebAssembly.instantiate(module, { ...core.#imports(), ...imports(core) })).exports;
    } catch (cause) {
      core.stopThreads();
      if (shared) return Core.create(imports, 1);
      const reason = cause instanceof RangeError ? 'release other sessions first' : 'tercel.wasm is of another release';
      throw new Error(`cannot make a session: ${reason}. ${cause.message}`, { cause });
    }
    core.c._initialize();
    core.#savedFrames = core.allocate(SAVED_FRAMES_BYTES);
    core.#result = core.allocate(16);
    core.threadCount = threadCount;
    await core.#threads?.serve((bytes) => core.allocate(bytes));
    return core;
  }

  stopThreads() {
    this.#threads?.stop();
  }

  #imports() {
    return {
      env: { memory: this.#memory },
      Math,
      core: {
        catch: (body, context) => {
          try {
            (this.#functions[body] ??= this.c.__indirect_function_table.get(body))(context);
            return true;
          } catch (thrown) {
            if (thrown === FAILURE) return false;
            throw thrown;
          }
        },
        throw: () => {
          throw FAILURE;
        },
      },
      os: {
        fileSize: (path) => this.files?.get(this.text(path))?.length ?? -1,
        readFile: (path, to) => this.heap.set(this.files.get(this.text(path)), to >>> 0),
        now: () => performance.now(),
        parseReal: (text, length) => {
          const [value, used] = parseReal(this.text(text));
          this.setWords(length, [used]);
          return value;
        },
        sleep() {},
        ready() {},
      },
    };
  }

  // Views end when the memory grows, so none may be kept across a call.
  get heap() {
    if (!this.#heap.length || (this.#threads && this.#heap.buffer !== this.#memory.buffer)) {
      this.#heap = new Uint8Array(this.#memory.buffer);
      this.#view = new DataView(this.#heap.buffer);
    }
    return this.#heap;
  }

  get view() {
    return this.heap && this.#view;
  }

  bytes(address, size) {
    return this.heap.subarray(address >>> 0, (address >>> 0) + (size >>> 0));
  }

  word(address) {
    return this.view.getUint32(address >>> 0, true);
  }

  setWords(address, words) {
    words.forEach((word, i) => this.view.setUint32((address >>> 0) + 4 * i, word, true));
  }

  text(address, size = this.heap.indexOf(0, address >>> 0) - (address >>> 0)) {
    return decoder.decode(this.bytes(address, size).slice()); // it refuses shared memory
  }

  /** Cuts the text to fit, with its NUL. */
  setText(address, room, text) {
    const place = this.bytes(address, room);
    place[encoder.encodeInto(text, place.subarray(0, room - 1)).written] = 0;
  }

  allocate(size) {
    const address = size < 2 ** 31 ? this.c.malloc(size || 1) >>> 0 : 0;
    if (!address) throw new Error(`out of memory: WebAssembly cannot allocate ${size} bytes`);
    return address;
  }

  /** Returns the address of a copy, which the caller frees. */
  copyIn(typedArray) {
    const address = this.allocate(typedArray.byteLength);
    this.heap.set(new Uint8Array(typedArray.buffer, typedArray.byteOffset, typedArray.byteLength), address);
    return address;
  }

  /** For an import: suspends the C code until what `begin` returns has settled. The import is then called again. */
  suspend(begin) {
    this.#awaited = begin();
    this.setWords(this.#savedFrames, [this.#savedFrames + 8, this.#savedFrames + SAVED_FRAMES_BYTES]);
    this.c.asyncify_start_unwind(this.#savedFrames);
  }

  /** For an import that may suspend, before all else. */
  resume() {
    if (this.c.asyncify_get_state() === REWINDING) this.c.asyncify_stop_rewind();
  }

  /** After a trap, the C code's state is unknown. */
  get isBroken() {
    return Boolean(this.#breakage);
  }

  #enter(entry, values) {
    if (this.#breakage) throw this.#breakage;
    try {
      return entry(...values);
    } catch (cause) {
      throw (this.#breakage ??= new Error(`the session has stopped for good: ${cause.message}`, { cause }));
    }
  }

  // Strings and typed arrays become addresses for the length of the call.
  #lower(args, temporaries) {
    return args.map((arg) => {
      const data = typeof arg === 'string' ? encoder.encode(`${arg}\0`) : arg;
      if (!ArrayBuffer.isView(data)) return data;
      temporaries.push(this.copyIn(data));
      return temporaries.at(-1);
    });
  }

  #check(error) {
    if (!error) return;
    const thrown = new CoreError(this.text(this.c.tercel_error_message(error)), this.c.tercel_error_code(error));
    this.c.tercel_error_release(error);
    throw thrown;
  }

  /** Calls a function that returns an error or nothing, and may wait. */
  async call(entry, ...args) {
    const temporaries = [];
    try {
      const values = this.#lower(args, temporaries);
      let error = this.#enter(entry, values);
      while (this.c.asyncify_get_state() === UNWINDING) {
        this.c.asyncify_stop_unwind();
        await this.#awaited;
        this.onResume?.();
        this.c.asyncify_start_rewind(this.#savedFrames);
        error = this.#enter(entry, values);
      }
      this.#check(error);
    } finally {
      if (!this.#breakage) temporaries.forEach((address) => this.c.free(address));
    }
  }

  /** The same for a function that never waits. */
  callNow(entry, ...args) {
    const temporaries = [];
    try {
      this.#check(this.#enter(entry, this.#lower(args, temporaries)));
    } finally {
      if (!this.#breakage) temporaries.forEach((address) => this.c.free(address));
    }
  }

  /** These call a function whose last parameter is the place for an object, and return the object. */
  async make(entry, ...args) {
    await this.call(entry, ...args, this.#result);
    return this.word(this.#result);
  }

  makeNow(entry, ...args) {
    this.callNow(entry, ...args, this.#result + 8); // the call in progress has the first place
    return this.word(this.#result + 8);
  }

  async report(entry, ...args) {
    const json = await this.make(entry, ...args);
    const text = this.text(json);
    this.c.tercel_report_release(json);
    return JSON.parse(text);
  }
}
