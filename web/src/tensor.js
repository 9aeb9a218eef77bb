// Tensors, in a typed array or in a GPUBuffer.

const Float16 = globalThis.Float16Array ?? Uint16Array;

const NUMBERS = [
  ['float32', 1, Float32Array],
  ['uint8', 2, Uint8Array],
  ['int8', 3, Int8Array],
  ['uint16', 4, Uint16Array],
  ['int16', 5, Int16Array],
  ['int32', 6, Int32Array],
  ['int64', 7, BigInt64Array],
  ['string', 8, Array],
  ['bool', 9, Uint8Array],
  ['float16', 10, Float16],
  ['float64', 11, Float64Array],
  ['uint32', 12, Uint32Array],
  ['uint64', 13, BigUint64Array],
];

// JavaScript has no array of these, so their data is their bits, packed as in an ONNX file.
const PACKED = [
  ['bfloat16', 16, Uint16Array, 16],
  ['float8_e4m3fn', 17, Uint8Array, 8],
  ['float8_e4m3fnuz', 18, Uint8Array, 8],
  ['float8_e5m2', 19, Uint8Array, 8],
  ['float8_e5m2fnuz', 20, Uint8Array, 8],
  ['uint4', 21, Uint8Array, 4],
  ['int4', 22, Uint8Array, 4],
  ['float4_e2m1fn', 23, Uint8Array, 4],
  ['float8_e8m0fnu', 24, Uint8Array, 8],
  ['uint2', 25, Uint8Array, 2],
  ['int2', 26, Uint8Array, 2],
  ['float6_e2m3fn', 27, Uint8Array, 6],
  ['float6_e3m2fn', 28, Uint8Array, 6],
];

/** By name: ONNX's number for the type, its array, the bits of an element, and whether the array holds only bits. */
export const TYPES = new Map(
  [...NUMBERS, ...PACKED].map(([name, code, array, packedBits]) => {
    const isPacked = Boolean(packedBits) || (name === 'float16' && array === Uint16Array);
    return [name, { name, code, array, bits: packedBits ?? 8 * array.BYTES_PER_ELEMENT, isPacked }];
  }),
);

const ON_GPU = Symbol();
const tagOf = (data) => Object.prototype.toString.call(data).slice(8, -1); // unlike instanceof, it holds across frames
export const countOf = (dims) => dims.reduce((count, size) => count * size, 1);
export const bytesOf = (type, dims) => Math.ceil((countOf(dims) * TYPES.get(type).bits) / 8);

function typeNamed(name) {
  if (!TYPES.has(name)) throw new TypeError(`'${name}' is no tensor type: they are ${[...TYPES.keys()].join(', ')}`);
  return TYPES.get(name);
}

function inferType(data) {
  if (Array.isArray(data) && typeof data[0] === 'string') return 'string';
  if (Array.isArray(data) && typeof data[0] === 'boolean') return 'bool';
  const tag = tagOf(data).replace('Clamped', '');
  const type = ArrayBuffer.isView(data) && [...TYPES.values()].find(({ array }) => array.name === tag);
  if (!type) throw new TypeError(`a tensor of this ${tag} needs its type as the first argument`);
  return type.name;
}

function convertArray({ name, array, isPacked }, data) {
  if (name === 'string') {
    if (data.some((text) => typeof text !== 'string')) throw new TypeError('a string tensor can only hold strings');
    return data;
  }
  if (isPacked) throw new TypeError(`a ${name} tensor needs its bits in a ${array.name}, not an array of numbers`);
  return array.from(data, name.endsWith('int64') ? BigInt : name === 'bool' ? Boolean : Number);
}

function convert(type, data) {
  if (Array.isArray(data)) return convertArray(type, data);
  const tag = tagOf(data);
  if (tag === type.array.name) return data;
  if (tag === { float16: 'Uint16Array', uint8: 'Uint8ClampedArray', int4: 'Int8Array', int2: 'Int8Array' }[type.name])
    return new type.array(data.buffer, data.byteOffset, data.length);
  throw new TypeError(`the data of a ${type.name} tensor must be ${type.array.name}, not ${tag}`);
}

function checkDims(dims) {
  if (!Array.isArray(dims) || !dims.every((size) => Number.isSafeInteger(size) && size >= 0))
    throw new TypeError(`dims must be an array of whole numbers from 0 on, not ${tagOf(dims)} [${dims}]`);
  return Object.freeze([...dims]);
}

export class Tensor {
  // These two are public, as in onnxruntime-web, so that postMessage clones the elements or refuses the buffer.
  cpuData;
  gpuBufferData;
  #gpu; // { download, dispose }
  #download;

  constructor(type, data, dims, place) {
    if (typeof type !== 'string') [type, data, dims] = [inferType(type), type, data];
    const described = typeNamed(type);
    if (place === ON_GPU) [this.gpuBufferData, this.#gpu] = [data.buffer, data];
    else this.cpuData = convert(described, data);
    const [elementBits, itemBits] = described.bits < 8 ? [described.bits, 8] : [1, 1];
    this.type = type;
    this.dims = checkDims(dims ?? [Math.floor((this.cpuData?.length * itemBits) / elementBits)]);
    this.size = countOf(this.dims);
    if (this.cpuData && this.cpuData.length !== Math.ceil((this.size * elementBits) / itemBits))
      throw new RangeError(`dims [${this.dims}] make ${this.size} elements, but the data has ${this.cpuData.length}`);
  }

  static fromGpuBuffer(buffer, { dataType = 'float32', dims, download, dispose } = {}) {
    if (tagOf(buffer) !== 'GPUBuffer') throw new TypeError(`fromGpuBuffer needs a GPUBuffer, not ${tagOf(buffer)}`);
    if (dataType === 'string') throw new TypeError('strings cannot be in a GPUBuffer');
    const tensor = new Tensor(dataType, { buffer, download, dispose }, checkDims(dims), ON_GPU);
    const bytes = bytesOf(dataType, dims);
    if (bytes > buffer.size)
      throw new RangeError(`${dataType} [${dims}] takes ${bytes} bytes, but the buffer has ${buffer.size}`);
    return tensor;
  }

  get location() {
    return this.cpuData ? 'cpu' : this.#gpu ? 'gpu-buffer' : 'none';
  }

  #requireAlive() {
    if (this.location === 'none') throw new Error('the tensor is disposed');
  }

  get data() {
    this.#requireAlive();
    if (!this.cpuData) throw new Error('the data is on the GPU: use getData() or gpuBuffer');
    return this.cpuData;
  }

  get gpuBuffer() {
    this.#requireAlive();
    if (!this.#gpu) throw new Error('the data is not in a GPUBuffer');
    return this.gpuBufferData;
  }

  async getData(releaseData = false) {
    this.#requireAlive();
    if (!this.cpuData) {
      if (!this.#gpu.download) throw new Error("the tensor was made from a GPUBuffer without a 'download' function");
      this.#download ??= Promise.resolve(this.#gpu.download()).finally(() => (this.#download = undefined));
      const data = convert(TYPES.get(this.type), await this.#download);
      this.cpuData ??= data;
    }
    if (releaseData) this.#leaveGpu();
    return this.cpuData;
  }

  #leaveGpu() {
    const dispose = this.#gpu?.dispose;
    this.#gpu = this.gpuBufferData = undefined;
    dispose?.();
  }

  dispose() {
    if (this.#download) throw new Error('the tensor is being downloaded');
    this.cpuData = undefined;
    this.#leaveGpu();
  }

  reshape(dims) {
    if (countOf(checkDims(dims)) !== this.size) throw new RangeError(`cannot reshape [${this.dims}] to [${dims}]`);
    if (this.location !== 'gpu-buffer') return new Tensor(this.type, this.data, dims);
    return Tensor.fromGpuBuffer(this.gpuBuffer, { dataType: this.type, dims, download: this.#gpu.download });
  }
}
