// Opens a model on the first of the caller's providers that can take it.
import { CoreError } from './core.js';
import { env, isUnchosenSoftware } from './env.js';

// The errors that another provider may not meet: unsupported, device and memory.
const PROVIDERS_FAULTS = [4, 5, 6];

async function deviceFor({ name, device, isDefault }) {
  if (name === 'wasm' || name === 'cpu') return undefined;
  if (name !== 'webgpu') throw new Error('the providers are webgpu and wasm');
  device ??= await env.webgpu.device;
  if (typeof device?.createComputePipeline !== 'function') throw new TypeError('the device is no GPUDevice');
  if (isDefault && isUnchosenSoftware(device)) throw new Error('the adapter is software');
  return device;
}

function listProviders(option) {
  if (option !== undefined && !Array.isArray(option)) throw new TypeError('executionProviders must be an array');
  if (!option?.length) return [{ name: 'webgpu', isDefault: true }, { name: 'wasm' }];
  return option.map((provider) => (typeof provider === 'string' ? { name: provider } : provider));
}

/** `Kind` is a subclass of Instance. */
export async function openOnFirstProvider(Kind, files, options) {
  const failures = [];
  for (const provider of listProviders(options.executionProviders)) {
    let hasDevice = false;
    try {
      const device = await deviceFor(provider);
      hasDevice = true;
      return await new Kind().open(files, device, options);
    } catch (error) {
      if (hasDevice && !(error instanceof CoreError && PROVIDERS_FAULTS.includes(error.code))) throw error;
      if (!provider.isDefault) failures.push(`${provider.name}: ${error.message}`);
    }
  }
  throw new Error(`no provider can run ${files.model}. ${failures.join('; ')}`);
}
