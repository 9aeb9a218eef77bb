// Holds the language model of the chat page, and does one job at a time for it.
import { LanguageModel } from '../src/index.js';
import { readFolder } from './folder.js';
import { renderTemplate } from './template.js';
import { Tokenizer } from './tokenizer.js';

const MOST_NEW_TOKENS = 512;
const MILLISECONDS_BETWEEN_PAUSES = 50;
let model, folder, tokenizer, stopper;

async function load({ provider, ...source }) {
  await model?.release();
  model = undefined;
  const { onnx, externalData, ...described } = await readFolder(source, (progress) => postMessage({ progress }));
  folder = described;
  tokenizer = new Tokenizer(folder.tokenizer);
  postMessage({ progress: {} });
  const executionProviders = provider ? [provider] : [];
  model = await LanguageModel.create(onnx, { executionProviders, externalData, contextLength: folder.contextLength });
  if (model.provider === 'webgpu') return 'WebGPU';
  return `WebAssembly, ${model.numThreads} thread${model.numThreads > 1 ? 's' : ''}`;
}

async function answer(messages) {
  const variables = { ...folder.specialTokens, messages, add_generation_prompt: true };
  const prompt = tokenizer.encode(renderTemplate(folder.template, variables));
  const stopTokens = [...folder.stopTokens, ...tokenizer.encode(folder.specialTokens.eos_token ?? '')];
  stopper = new AbortController();
  const settings = { ...folder.sampling, stopTokens, maxNewTokens: MOST_NEW_TOKENS, signal: stopper.signal };
  const [tokens, times] = [[], []];
  let pausedAt = 0;
  for await (const token of model.generate(prompt, settings)) {
    tokens.push(token);
    times.push(performance.now());
    postMessage({ text: tokenizer.decode(tokens).replace(/\uFFFD+$/, '') }); // the last character may be incomplete
    if (times.at(-1) - pausedAt < MILLISECONDS_BETWEEN_PAUSES) continue;
    await new Promise((resolve) => setTimeout(resolve)); // on wasm nothing else would let 'stop' in
    pausedAt = performance.now();
  }
  const rate = (1000 * (tokens.length - 1)) / (times.at(-1) - times[0]);
  return { text: tokenizer.decode(tokens), count: tokens.length, rate: Number.isFinite(rate) ? rate : 0 };
}

onmessage = ({ data: { kind, argument } }) => {
  if (kind === 'stop') return stopper?.abort();
  ({ load, answer })[kind](argument).then(
    (result) => postMessage({ result }),
    (error) => postMessage({ error: error.message }),
  );
};
