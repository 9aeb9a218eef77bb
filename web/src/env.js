// The settings that all sessions share, and the WebGPU device that they use unless they are given one.

const FEATURES = ['shader-f16', 'subgroups', 'timestamp-query'];
const LIMITS = [
  'maxBufferSize',
  'maxComputeInvocationsPerWorkgroup',
  'maxComputeWorkgroupSizeX',
  'maxComputeWorkgroupStorageSize',
  'maxComputeWorkgroupsPerDimension',
  'maxStorageBufferBindingSize',
  'maxStorageBuffersPerShaderStage',
];

let shared; // a GPUDevice, or the promise of one
const ownDevices = new WeakSet();

async function requestDevice() {
  const gpu = globalThis.navigator?.gpu;
  if (!gpu) {
    throw new Error(
      globalThis.isSecureContext === false ? 'WebGPU needs a page from https or localhost' : 'there is no WebGPU here',
    );
  }
  const { powerPreference, forceFallbackAdapter } = env.webgpu;
  const adapter = env.webgpu.adapter ?? (await gpu.requestAdapter({ powerPreference, forceFallbackAdapter }));
  if (!adapter) throw new Error('the browser offers no WebGPU adapter');
  const device = await adapter.requestDevice({
    requiredFeatures: FEATURES.filter((feature) => adapter.features.has(feature)),
    requiredLimits: Object.fromEntries(LIMITS.map((limit) => [limit, adapter.limits[limit]])),
  });
  ownDevices.add(device);
  device.lost.then(() => replace(device, undefined));
  return device;
}

function replace(old, device) {
  if (shared === old) shared = device;
}

function sharedDevice() {
  if (shared) return shared;
  const request = requestDevice();
  request.then(
    (device) => replace(request, device),
    () => replace(request, undefined),
  );
  return (shared = request);
}

/** Whether this is a processor that imitates a GPU, and the page did not choose it. */
export const isUnchosenSoftware = (device) =>
  ownDevices.has(device) &&
  device.adapterInfo?.isFallbackAdapter &&
  !env.webgpu.adapter &&
  !env.webgpu.forceFallbackAdapter;

export const env = {
  versions: { common: '@PROJECT_VERSION@', web: '@PROJECT_VERSION@' }, // the build fills these in
  logLevel: 'warning',
  wasm: {},
  webgl: {},
  webgpu: {
    profiling: {},
    get device() {
      return sharedDevice();
    },
    set device(device) {
      shared = device;
    },
  },
};
