import { InferenceSession, Tensor } from '../src/index.js';
import { makeFeeds, measure, openSizes } from './measure.js';
import { Pad } from './pad.js';
import { byId, showDigit, showError, showModel, showSizes, showTensors, showTiming } from './view.js';

let dropped; // { model, externalData }, or undefined for the digits
let session;
let opening;
let sizes;

// One job at a time. Of those that wait, only the latest of each kind is done.
const waiting = new Map();
let isWorking = false;

async function request(job, ...args) {
  waiting.set(job, args);
  if (isWorking) return;
  isWorking = document.querySelector('main').ariaBusy = true;
  for (const [next, given] of waiting) {
    waiting.delete(next);
    await next(...given).catch(showError);
  }
  isWorking = document.querySelector('main').ariaBusy = false;
}

async function readDigit({ isFinal }) {
  if (!session || dropped) return;
  if (pad.isEmpty) return showDigit([], new Float32Array(10));
  const feeds = { image: new Tensor(pad.pixels(), [1, 1, 8, 8]) };
  const { probabilities } = await session.run(feeds);
  showDigit(feeds.image.data, probabilities.data);
  if (isFinal) showTiming({ ...(await measure(session, feeds)), opening });
}

async function tryModel(whole) {
  const feeds = makeFeeds(session, sizes, whole);
  showTensors('input', feeds);
  showTensors('output', await session.run(feeds));
  return feeds;
}

async function runModel() {
  if (!session || !dropped) return;
  showError();
  showTensors('output', {});
  byId('timing').hidden = true;
  const feeds = await tryModel(1).catch((error) => tryModel(0).catch(() => Promise.reject(error)));
  showTiming({ ...(await measure(session, feeds)), opening });
}

async function open(files) {
  dropped = files;
  showError();
  showModel(dropped?.model.name);
  await session?.release().catch(showError);
  session = undefined;
  const provider = byId('provider').value;
  const start = performance.now();
  session = await InferenceSession.create(dropped?.model ?? 'digits.onnx', {
    executionProviders: provider ? [provider] : [],
    externalData: dropped?.externalData,
    freeDimensionOverrides: dropped ? {} : { batch: 1 },
  });
  opening = 1000 * (performance.now() - start);
  showSizes((sizes = openSizes(session)));
  await (dropped ? runModel() : readDigit({ isFinal: true }));
}

function take(list) {
  const files = [...list];
  const model = files.find(({ name }) => /\.(onnx|tercel)$/i.test(name)) ?? files[0];
  const externalData = files.filter((file) => file !== model).map((file) => ({ path: file.name, data: file }));
  if (model) request(open, { model, externalData });
}

const pad = new Pad(byId('pad'), (change) => request(readDigit, change));
byId('clear').onclick = () => pad.clear();
byId('back').onclick = () => request(open);
byId('provider').onchange = () => request(open, dropped);
byId('files').onchange = ({ target }) => {
  take(target.files);
  target.value = '';
};
byId('sizes').onsubmit = (event) => {
  event.preventDefault();
  request(runModel);
};
for (const type of ['dragover', 'dragleave', 'drop']) {
  addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle('dragging', type === 'dragover');
    if (type === 'drop') take(event.dataTransfer.files);
  });
}
request(open);
