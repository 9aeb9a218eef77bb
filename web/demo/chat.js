// The chat page. The model lives in a worker, so that compiling it does not hold the page up.
import { byId, element, showError } from './view.js';

const worker = new Worker(new URL('chat_worker.js', import.meta.url), { type: 'module' });
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;
const say = (text) => (byId('status').textContent = text);
let messages = [];
let device; // of the loaded model
let job; // { resolve, reject }

function showProgress({ file, loaded, total }) {
  if (total) Object.assign(byId('progress'), { max: total, value: loaded });
  else byId('progress').removeAttribute('value');
  say(file ? `Downloading ${file}: ${megabytes(loaded)}${total ? ` of ${megabytes(total)}` : ''}` : 'Compiling…');
}

worker.onerror = ({ message }) => job?.reject(new Error(message ?? 'the worker did not start'));
worker.onmessage = ({ data: { progress, text, result, error } }) => {
  if (progress) showProgress(progress);
  else if (text !== undefined) byId('turns').lastChild.textContent = text;
  else if (error) job.reject(new Error(error));
  else job.resolve(result);
};

function showControls(kind) {
  document.querySelector('main').ariaBusy = byId('load').disabled = Boolean(kind);
  byId('send').disabled = byId('clear').disabled = Boolean(kind) || !device;
  byId('stop').disabled = kind !== 'answer';
  byId('progress').hidden = kind !== 'load';
}

/** Gives undefined if the job fails. */
async function inWorker(kind, argument) {
  showError();
  showControls(kind);
  worker.postMessage({ kind, argument });
  return new Promise((resolve, reject) => (job = { resolve, reject })).catch(showError);
}

function clear() {
  messages = [];
  byId('turns').replaceChildren();
}

byId('source').onsubmit = async (event) => {
  event.preventDefault();
  clear();
  const [folder, file, provider] = ['folder', 'file', 'provider'].map((id) => byId(id).value.trim());
  device = await inWorker('load', { folder, file, provider, page: location.href });
  say(device ?? 'No model is loaded.');
  showControls();
};

byId('ask').onsubmit = async (event) => {
  event.preventDefault();
  const question = { role: 'user', content: byId('question').value };
  const turns = [element('li', 'user', question.content), element('li', 'assistant')];
  byId('turns').append(...turns);
  byId('question').value = '';
  const answer = await inWorker('answer', [...messages, question]);
  if (answer) {
    messages.push(question, { role: 'assistant', content: answer.text });
    say(`${device}: ${answer.count} tokens${answer.rate ? `, ${answer.rate.toFixed(1)} a second` : ''}`);
  } else {
    turns.forEach((turn) => turn.remove());
    byId('question').value = question.content;
  }
  showControls();
};

byId('stop').onclick = () => worker.postMessage({ kind: 'stop' });
byId('clear').onclick = clear;
