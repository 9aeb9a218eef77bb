// Fills the page. Whatever comes from a model goes in as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const cell = (className, text) => Object.assign(element('td', className, text), { title: text });

function bar(share) {
  const made = element('div', 'bar');
  made.style.setProperty('--share', `${100 * share || 0}%`);
  return made;
}

function duration(microseconds) {
  if (microseconds >= 999_500) return `${(microseconds / 1e6).toFixed(1)} s`;
  return microseconds >= 999.5 ? `${(microseconds / 1e3).toPrecision(3)} ms` : `${microseconds.toFixed(0)} µs`;
}

export function showError(error) {
  byId('error').hidden = !error;
  byId('error').textContent = error?.message ?? '';
}

export function showModel(name) {
  for (const id of ['drawing', 'reading']) byId(id).hidden = name !== undefined;
  byId('model').hidden = name === undefined;
  byId('timing').hidden = true;
  byId('name').textContent = name ?? '';
  for (const id of ['symbols', 'inputs', 'outputs']) byId(id).replaceChildren();
}

export function showDigit(pixels, odds) {
  const picture = new ImageData(8, 8);
  pixels.forEach((ink, i) => picture.data.set([255, 255, 255, 255 * ink], 4 * i));
  byId('seen').getContext('2d').putImageData(picture, 0, 0);
  const best = odds.some(Boolean) ? odds.indexOf(Math.max(...odds)) : -1;
  byId('digit').textContent = best < 0 ? '?' : best;
  const percent = (odd) => element('span', '', `${(100 * odd).toFixed(1)}%`);
  const row = (odd, digit) => element('li', digit === best ? 'best' : '', `${digit}`, bar(odd), percent(odd));
  byId('odds').replaceChildren(...Array.from(odds, row));
}

/** Each field changes its entry of the map. */
export function showSizes(sizes) {
  const field = ([name, size]) => {
    const input = Object.assign(element('input', ''), { type: 'number', min: 0, required: true, value: size });
    input.oninput = () => sizes.set(name, input.valueAsNumber);
    return element('label', 'field', name, input);
  };
  byId('symbols').replaceChildren(...[...sizes].map(field));
}

function tensorRow(side, name, { type, dims, data }) {
  const isBits = type.endsWith('int4') || (type === 'float16' && data instanceof Uint16Array);
  const text = (value) => (type.startsWith('float') && !isBits ? `${Number(value.toPrecision(4))}` : `${value}`);
  const extreme = (isPast) => text(data.reduce((best, value) => (isPast(value, best) ? value : best)));
  const hasRange = type !== 'string' && !isBits && data.length;
  const range = hasRange ? `${extreme((a, b) => a < b)} to ${extreme((a, b) => a > b)}` : '';
  const first = `${isBits ? 'bits: ' : ''}${Array.from(data.slice(0, 12), text).join(', ')}`;
  const cells = [cell('side', side), cell('long', name), cell('', `${type}[${dims}]`), cell('', range)];
  return element('tr', '', ...cells, cell('rest', first));
}

export function showTensors(side, tensors) {
  byId(`${side}s`).replaceChildren(...Object.entries(tensors).map(([name, tensor]) => tensorRow(side, name, tensor)));
}

export function showTiming({ provider, device, opening, run, kernels, profiles }) {
  const total = kernels.reduce((sum, kernel) => sum + kernel.microseconds, 0);
  const longest = kernels.reduce((most, kernel) => Math.max(most, kernel.microseconds), 0);
  const figures = {
    'A whole run': duration(run),
    'In kernels': duration(total),
    Kernels: `${kernels.length}`,
    Opening: duration(opening),
  };
  const figure = ([name, value]) => element('div', '', element('dt', '', name), element('dd', '', value));
  const row = ({ name, nodes, microseconds }) => {
    const time = [cell('number', duration(microseconds)), element('td', 'share', bar(microseconds / longest))];
    return element('tr', '', cell('long', name), cell('rest', nodes.join(', ')), ...time);
  };
  byId('device').textContent = `${provider === 'webgpu' ? 'WebGPU' : 'WebAssembly'} · ${device}`;
  byId('figures').replaceChildren(...Object.entries(figures).map(figure));
  byId('kernels').replaceChildren(...kernels.map(row));
  byId('method').textContent = profiles > 1 ? `Browsers round their clocks: these are means of ${profiles} runs.` : '';
  byId('timing').hidden = false;
}
