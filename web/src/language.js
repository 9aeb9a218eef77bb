// The C library's generator: tokens from a decoder-only language model.
import { Files } from './files.js';
import { Instance } from './instance.js';
import { openOnFirstProvider } from './providers.js';
import { requireRecord } from './session.js';

const CREATING = Symbol();
const FINISHES = [undefined, 'stop', 'length'];
const USUAL_CONTEXT = 2048; // a browser does not tell how much memory there is
// In the order of tercel_web_submit. 0 turns each off.
const SETTINGS = ['maxNewTokens', 'repetitionPenalty', 'temperature', 'topK', 'topP', 'minP'];

function readTokens(tokens, what) {
  const numbers = tokens?.length >= 0 && typeof tokens !== 'string' ? Array.from(tokens, Number) : [NaN];
  if (numbers.some((token) => token !== (token | 0))) throw new TypeError(`${what} must be an array of token ids`);
  return [Int32Array.from(numbers), numbers.length];
}

function readRequest(prompt, { stopTokens = [], seed = Math.floor(Math.random() * 2 ** 53), signal, ...rest }) {
  const unknown = Object.keys(rest).find((key) => !SETTINGS.includes(key));
  if (unknown) throw new TypeError(`unknown setting '${unknown}': there are ${SETTINGS.join(', ')}, stopTokens, seed and signal`);
  const numbers = SETTINGS.map((key) => {
    const value = rest[key] ?? 0;
    const isCount = key === 'maxNewTokens' || key === 'topK';
    if (typeof value !== 'number' || (isCount && value !== Math.floor(value)))
      throw new TypeError(`${key} must be a ${isCount ? 'whole ' : ''}number, not ${value}`);
    return isCount ? Math.max(-(2 ** 31), Math.min(value, 2 ** 31 - 1)) : value;
  });
  if (rest.topP === 0) numbers[SETTINGS.indexOf('topK')] = 1;
  return [...readTokens(prompt, 'the prompt'), ...readTokens(stopTokens, 'stopTokens'), ...numbers, BigInt(seed)];
}

class Generator extends Instance {
  #handle = 0;
  #requests = new Map(); // by id: the tokens that nobody has taken yet, and an error in place of further ones

  async load(_files, { contextLength, maxBatch = 1, extra }) {
    const length = contextLength ? { context_length: contextLength } : { max_context_length: USUAL_CONTEXT };
    const settings = { ...length, max_batch: maxBatch, ...extra?.tercel };
    this.#handle = await this.openModel(this.core.c.tercel_generator_open, settings);
  }

  unload() {
    return this.core.call(this.core.c.tercel_generator_release, this.#handle);
  }

  count(quantity) {
    return Number(this.core.c.tercel_generator_count(this.#handle, quantity));
  }

  async #step() {
    const { core } = this;
    try {
      await core.call(core.c.tercel_generator_step, this.#handle);
    } catch (error) {
      for (const due of this.#requests.values()) due.push({ error });
      return;
    }
    for (let index = 0, made; (made = core.c.tercel_generator_token(this.#handle, index)); index++) {
      const [id, token, finish, reused] = [0, 8, 12, 16].map((offset) => core.word(made + offset));
      this.#requests.get(id).push({ token, finish: FINISHES[finish], reused });
    }
  }

  // Whichever request needs a token makes the next step, for all of them.
  async *tokens(request, signal, outcome) {
    const { core } = this;
    const due = [];
    const id = await this.inTurn(async () => {
      const given = await core.make(core.c.tercel_web_submit, this.#handle, ...request);
      this.#requests.set(given, due);
      return given;
    });
    try {
      while (!outcome.finishReason && !signal?.aborted) {
        if (!due.length) await this.inTurn(() => due.length || this.#step());
        if (!due.length) continue;
        const { token, finish, reused, error } = due.shift();
        if (error) throw error;
        Object.assign(outcome, { finishReason: finish, reusedTokens: reused });
        if (finish !== 'stop') yield token;
      }
    } finally {
      outcome.finishReason ??= 'cancelled';
      const cancel = () => core.call(core.c.tercel_generator_cancel, this.#handle, BigInt(id));
      if (!this.isReleased) await this.inTurn(() => cancel().finally(() => this.#requests.delete(id)));
    }
  }
}

export class LanguageModel {
  #generator;
  #released;

  constructor(key) {
    if (key !== CREATING) throw new TypeError('language models are made by LanguageModel.create');
  }

  static async create(file, options = {}) {
    const files = await Files.read(file, requireRecord(options, 'the options').externalData);
    const generator = await openOnFirstProvider(Generator, files, options);
    const [contextLength, maxBatch, vocabularySize] = [0, 1, 2].map((quantity) => generator.count(quantity));
    const model = new LanguageModel(CREATING);
    model.#generator = generator;
    const { provider, core } = generator;
    return Object.assign(model, { provider, numThreads: core.threadCount, contextLength, maxBatch, vocabularySize });
  }

  generate(prompt, settings = {}) {
    if (this.#released) throw new Error('the model is released');
    const request = readRequest(prompt, requireRecord(settings, 'the settings'));
    const outcome = { finishReason: settings.maxNewTokens === 0 ? 'length' : undefined, reusedTokens: 0 };
    const tokens = this.#generator.tokens(request, settings.signal, outcome);
    return Object.assign(outcome, { [Symbol.asyncIterator]: () => tokens });
  }

  release() {
    this.#released ??= this.#generator.release();
    this.#generator = undefined;
    return this.#released;
  }
}
