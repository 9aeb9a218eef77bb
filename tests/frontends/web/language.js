// Generates with the decoders of tiny_decoders.py.
import { LanguageModel } from 'tercel-web';
import { refused, same } from './helpers.js';

function open({ folder, file, provider }, options) {
  const name = `${file.split('/').at(-1)}.data`;
  const externalData = [{ path: name, data: `${folder}/${file}.data` }];
  return LanguageModel.create(`${folder}/${file}`, { executionProviders: [provider], externalData, ...options });
}

async function collect(generation, onToken = () => {}) {
  const tokens = [];
  for await (const token of generation) if (onToken(tokens.push(token))) break;
  return tokens;
}

/** One request more than the batch holds, all at once. */
export async function answers({ prompts, count, ...setting }) {
  const model = await open(setting, { maxBatch: prompts.length - 1, contextLength: 64 });
  same([model.provider, model.contextLength, model.vocabularySize], [setting.provider, 64, 258]);
  const all = await Promise.all(prompts.map((prompt) => collect(model.generate(prompt, { maxNewTokens: count }))));
  await model.release();
  return all;
}

export async function sampled({ prompt, settings, ...setting }) {
  const model = await open(setting);
  return collect(model.generate(prompt, settings)).finally(() => model.release());
}

export async function endings(setting) {
  const model = await open(setting, { contextLength: 32 });
  const prompt = [5, 6, 7, 8];
  const ending = async (settings, onToken) => {
    const generation = model.generate(prompt, settings);
    return [await collect(generation, onToken), generation.finishReason, generation.reusedTokens];
  };
  const [whole, ...rest] = await ending();
  same([whole.length, ...rest], [28, 'length', 0]);
  same(await ending({ stopTokens: [whole[5]] }), [whole.slice(0, whole.indexOf(whole[5])), 'stop', 3]);
  same(await ending({}, (count) => count === 2), [whole.slice(0, 2), 'cancelled', 3]);
  const controller = new AbortController();
  same(await ending({ signal: controller.signal }, () => controller.abort()), [whole.slice(0, 1), 'cancelled', 3]);
  same(await ending({ maxNewTokens: 0 }), [[], 'length', 0]);

  await refused(() => collect(model.generate([258])), 'vocabulary has 258');
  await refused(() => collect(model.generate(Array(32).fill(1))), 'context length is 32');
  await refused(() => collect(model.generate([])), 'empty');
  await refused(() => ending({ temperature: -1 }), 'temperature');
  await refused(() => ending({ top_k: 1 }), "unknown setting 'top_k'");
  await refused(() => ending({ topK: 1.5 }), 'whole number');
  for (const bad of ['text', [1.5], [2 ** 32], undefined]) await refused(() => model.generate(bad), 'token ids');
  same((await ending({ maxNewTokens: 3 }))[0], whole.slice(0, 3));
  await refused(() => ending({}, () => void model.release()), 'released');
  await refused(() => model.generate(prompt), 'released');
}

export async function refusal({ model, provider }) {
  await refused(() => LanguageModel.create(model, { executionProviders: [provider] }), 'input_ids');
}
