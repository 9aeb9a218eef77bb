// Reads what a page may give as a file: bytes, a Blob, a URL, or in node a path.

// No import, so that bundlers have nothing to resolve.
const nodeFiles = globalThis.process?.getBuiltinModule?.('node:fs/promises');

export const isLocation = (source) => typeof source === 'string' || source instanceof URL;
export const isBuffer = (source) => /^\[object (Shared)?ArrayBuffer]$/.test(Object.prototype.toString.call(source));

async function readLocation(location) {
  const text = String(location);
  if (nodeFiles && !/^(https?|blob|data):/.test(text))
    return nodeFiles.readFile(text.startsWith('file:') ? new URL(text) : text);
  const response = await fetch(location);
  if (!response.ok) throw new Error(`the server answers ${response.status} ${response.statusText}`.trim());
  return new Uint8Array(await response.arrayBuffer());
}

export async function readBytes(source, what) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (isBuffer(source)) return new Uint8Array(source);
  if (source instanceof Blob) return new Uint8Array(await source.arrayBuffer());
  if (!isLocation(source)) throw new TypeError(`${what} must be a URL, a Blob or bytes`);
  try {
    return await readLocation(source);
  } catch (cause) {
    throw new Error(`cannot read ${what} from ${String(source).slice(0, 200)}: ${cause.message}`, { cause });
  }
}

/** The files that the core may read: a model, and its external data by the paths that it holds. */
export class Files {
  #bytes = new Map();

  static async read(model, externalData = []) {
    if (!Array.isArray(externalData)) throw new TypeError('the option externalData must be an array');
    const files = new Files();
    const name = isLocation(model) ? /([^/\\?#:]+)([?#].*)?$/.exec(String(model).slice(-200))?.[1] : model?.name;
    files.model = /\.(onnx|tercel)$/.test(name) ? name : 'the model';
    const reads = externalData.map(async (entry) => {
      const { path, data } = typeof entry === 'string' ? { path: entry, data: entry } : (entry ?? {});
      if (typeof path !== 'string') throw new TypeError('each of externalData must be a URL or { path, data }');
      files.#add(path, await readBytes(data, `the external data '${path}'`));
    });
    const [bytes] = await Promise.all([readBytes(model, 'the model'), ...reads]);
    files.#add(files.model, bytes);
    return files;
  }

  #add(path, bytes) {
    this.#bytes.set(path.replace(/^\.\//, ''), bytes);
  }

  get(path) {
    return this.#bytes.get(path.replace(/^\.\//, ''));
  }
}
