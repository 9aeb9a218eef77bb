// Downloads a language model's folder, as onnxruntime-genai's builder or Optimum lays it out.

const HUB_NAME = /^\w[\w-]*\/\w[\w.-]*$/;
const USUAL_FILES = ['onnx/model_q4.onnx', 'onnx/model.onnx', 'model.onnx'];
const CONTEXT_LENGTH = 2048;
const SAMPLING = { temperature: 'temperature', topK: 'top_k', topP: 'top_p', minP: 'min_p' };

class Folder {
  constructor(base, cache, onProgress) {
    Object.assign(this, { base, cache, onProgress });
  }

  /** Gives bytes, or undefined if there is no such file. A private window has no room for a Blob of a large one. */
  async read(file) {
    const url = new URL(file, this.base);
    const cached = await this.cache?.match(url);
    if (cached) return new Uint8Array(await cached.arrayBuffer());
    const response = await fetch(url).catch((cause) => {
      throw new Error(`cannot download ${url}: ${cause.message}`, { cause });
    });
    if (response.status === 404) return undefined;
    if (!response.ok) throw new Error(`cannot download ${url}: the server answers ${response.status}`);
    const total = response.headers.has('Content-Encoding') ? 0 : Number(response.headers.get('Content-Length'));
    const chunks = [];
    let loaded = 0;
    for (let reader = response.body.getReader(), chunk; (chunk = (await reader.read()).value); ) {
      chunks.push(chunk);
      this.onProgress({ file, loaded: (loaded += chunk.length), total });
    }
    const bytes = new Uint8Array(loaded);
    for (let chunk; (chunk = chunks.pop()); ) bytes.set(chunk, (loaded -= chunk.length));
    await this.cache?.put(url, new Response(bytes)).catch(() => {}); // with no room, it is downloaded again next time
    return bytes;
  }

  async text(file) {
    const bytes = await this.read(file);
    return bytes && new TextDecoder().decode(bytes);
  }

  async json(file) {
    const text = await this.text(file);
    try {
      return text && JSON.parse(text);
    } catch (cause) {
      throw new Error(`${file} is not valid JSON: ${cause.message}`, { cause });
    }
  }

  async model(files) {
    for (const file of files) {
      const onnx = await this.read(file);
      if (onnx) return { onnx, externalData: await this.#dataOf(file) };
    }
    throw new Error(`${this.base} has no ${files.join(' or ')}`);
  }

  // The builder writes NAME.data, and Optimum NAME_data, NAME_data_1 and so on.
  async #dataOf(file) {
    const found = [];
    const add = async (suffix) => {
      const data = await this.read(file + suffix);
      return data && found.push({ path: file.split('/').at(-1) + suffix, data });
    };
    if (!(await add('.data'))) while (await add(found.length ? `_data_${found.length}` : '_data'));
    return found;
  }
}

function readSampling(search) {
  const entries = Object.entries(search.do_sample ? SAMPLING : {}).map(([key, name]) => [key, search[name]]);
  const sampling = { ...Object.fromEntries(entries), repetitionPenalty: search.repetition_penalty };
  return { ...sampling, temperature: sampling.temperature ?? (search.do_sample ? 1 : 0) };
}

function readSpecialTokens(config) {
  const named = Object.entries(config).filter(([key]) => key.endsWith('_token'));
  return Object.fromEntries(named.map(([key, token]) => [key, token?.content ?? token ?? undefined]));
}

/** `folder` is a name on the hub, whose files the browser then keeps, or a URL that may be relative to `page`. */
export async function readFolder({ folder: name, file, page }, onProgress) {
  const isOnHub = HUB_NAME.test(name);
  const base = new URL(isOnHub ? `https://huggingface.co/${name}/resolve/main/` : name.replace(/\/?$/, '/'), page);
  const cache = isOnHub ? await globalThis.caches?.open('tercel-chat').catch(() => {}) : undefined;
  const folder = new Folder(base, cache, onProgress);
  const genai = await folder.json('genai_config.json');
  const config = genai?.model ?? (await folder.json('config.json'));
  if (!config) throw new Error(`${base} has neither genai_config.json nor config.json`);
  const generation = genai?.search ?? (await folder.json('generation_config.json')) ?? {};
  const [tokenizer, settings = {}] = [await folder.json('tokenizer.json'), await folder.json('tokenizer_config.json')];
  if (!tokenizer) throw new Error(`${base} has no tokenizer.json`);
  const template = (await folder.text('chat_template.jinja')) ?? settings.chat_template;
  if (typeof template !== 'string') throw new Error(`${base} has no chat template`);
  const chosen = file || config.decoder?.filename;
  return {
    ...(await folder.model(chosen ? [chosen] : USUAL_FILES)),
    tokenizer,
    template,
    specialTokens: readSpecialTokens(settings),
    stopTokens: [config.eos_token_id ?? [], generation.eos_token_id ?? []].flat(),
    sampling: readSampling(generation),
    contextLength: Math.min(config.context_length ?? config.max_position_embeddings ?? Infinity, CONTEXT_LENGTH),
  };
}
