// Turns tensors into the C library's values, and back.
import { bytesOf, countOf, Tensor, TYPES } from './tensor.js';

const encoder = new TextEncoder();

export const typeWithCode = (code) => [...TYPES.values()].find((type) => type.code === code)?.name;

export const readDims = (core, address, rank) =>
  Array.from({ length: rank }, (_, axis) => Number(core.view.getBigInt64((address >>> 0) + 8 * axis, true)));

export const describe = ({ type, dims }) => [TYPES.get(type).code, dims.length, BigInt64Array.from(dims, BigInt)];

/** An empty value on the host, with the tensor's type and shape. */
export const createValue = (core, tensor) => core.makeNow(core.c.tercel_value_create, 0, ...describe(tensor));

export function copyToValue(core, tensor) {
  const { data } = tensor;
  const isText = tensor.type === 'string';
  if (isText ? data.length !== countOf(tensor.dims) : data.byteLength !== bytesOf(tensor.type, tensor.dims))
    throw new RangeError(`its data no longer fits its dims [${tensor.dims}]`);
  const value = createValue(core, tensor);
  try {
    if (isText) {
      data.forEach((text, index) => {
        const bytes = encoder.encode(text);
        core.callNow(core.c.tercel_value_set_string, value, index, bytes, bytes.length);
      });
    } else {
      const address = core.c.tercel_value_data(value) >>> 0;
      core.heap.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), address);
    }
  } catch (error) {
    core.callNow(core.c.tercel_value_release, value);
    throw error;
  }
  return value;
}

export function wrapBuffer(core, session, webgpu, tensor) {
  const wrap = (handle) => core.makeNow(core.c.tercel_value_wrap, session, ...describe(tensor), handle);
  return webgpu.lend(tensor.gpuBuffer, wrap);
}

function readStrings(core, value, count) {
  const size = core.allocate(4);
  const strings = Array.from({ length: count }, (_, index) => {
    const address = core.c.tercel_value_string(value, index, size);
    return core.text(address, core.word(size));
  });
  core.c.free(size);
  return strings;
}

/** Copies a value on the host. `into` is a tensor of its type and shape, or undefined. */
export function readValue(core, value, into) {
  const { c } = core;
  const type = typeWithCode(c.tercel_value_type(value));
  const dims = readDims(core, c.tercel_value_shape(value), c.tercel_value_rank(value));
  if (type === 'string') {
    const strings = readStrings(core, value, countOf(dims));
    if (into) Object.assign(into.data, strings);
    return into ?? new Tensor(type, strings, dims);
  }
  const bytes = core.bytes(c.tercel_value_data(value), c.tercel_value_bytes(value));
  if (into) new Uint8Array(into.data.buffer, into.data.byteOffset, into.data.byteLength).set(bytes);
  return into ?? new Tensor(type, new (TYPES.get(type).array)(bytes.slice().buffer), dims);
}

async function download(device, buffer, type, bytes) {
  const size = 4 * Math.ceil(bytes / 4);
  const staging = device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  try {
    device.pushErrorScope('validation');
    const commands = device.createCommandEncoder();
    commands.copyBufferToBuffer(buffer, 0, staging, 0, size);
    device.queue.submit([commands.finish()]);
    const [error] = await Promise.all([device.popErrorScope(), staging.mapAsync(GPUMapMode.READ)]);
    if (error) throw new Error(`cannot read the tensor from the GPU: ${error.message}`);
    return new (TYPES.get(type).array)(staging.getMappedRange().slice(0, bytes));
  } finally {
    staging.destroy();
  }
}

/** A tensor in a new buffer, which it destroys when it is disposed. It outlives the session. */
export function createGpuTensor(device, type, dims) {
  const bytes = bytesOf(type, dims);
  const { maxBufferSize } = device.limits;
  if (bytes > maxBufferSize)
    throw new RangeError(`${type} [${dims}] takes ${bytes} bytes, but the device's maxBufferSize is ${maxBufferSize}`);
  const buffer = device.createBuffer({
    size: 16 * Math.ceil((bytes || 1) / 16),
    usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST,
  });
  return Tensor.fromGpuBuffer(buffer, {
    dataType: type,
    dims,
    download: () => download(device, buffer, type, bytes),
    dispose: () => buffer.destroy(),
  });
}
