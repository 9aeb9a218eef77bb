// A model's inputs and outputs, and the sizes that freeDimensionOverrides gives them.
import { typeWithCode } from './values.js';

function readPort(core, port, overrides) {
  const { c } = core;
  const name = core.text(c.tercel_port_name(port));
  if (c.tercel_port_kind(port)) return Object.freeze({ name, isTensor: false });
  const shape = Array.from({ length: Math.max(c.tercel_port_rank(port), 0) }, (_, axis) => {
    const size = Number(c.tercel_port_size(port, axis));
    const address = c.tercel_port_symbol(port, axis);
    const symbol = address ? core.text(address) : '';
    return size >= 0 ? size : (overrides.get(symbol) ?? symbol);
  });
  const code = c.tercel_port_type(port);
  const type = typeWithCode(code) ?? core.text(c.tercel_type_name(code));
  return Object.freeze({ name, isTensor: true, type, shape: Object.freeze(shape) });
}

/** `portAt` is the C function for inputs or the one for outputs. */
export function readPorts(core, portAt, session, overrides) {
  const ports = [];
  for (let port; (port = portAt(session, ports.length)); ) ports.push(readPort(core, port, overrides));
  return Object.freeze(ports);
}

export function readOverrides(option = {}) {
  const overrides = new Map(Object.entries(option));
  for (const [name, size] of overrides) {
    if (!Number.isSafeInteger(size) || size < 0)
      throw new TypeError(`freeDimensionOverrides: '${name}' must be a whole number from 0 on, not ${size}`);
  }
  return overrides;
}

/** The C option `shapes` for the inputs that the overrides fix, which lets the session compile as it opens. */
export async function fixedShapes(core, model, overrides) {
  const { inputs } = await core.report(core.c.tercel_report_model, model);
  return inputs
    .filter(({ name, kind }) => kind === 'tensor' && !name.includes(','))
    .filter(({ shape }) => shape?.some((size) => overrides.has(size)))
    .map(({ name, shape }) => ({ name, sizes: shape.map((size) => overrides.get(size) ?? size) }))
    .filter(({ sizes }) => sizes.every(Number.isInteger))
    .map(({ name, sizes }) => `${name}:${sizes.join('x')}`)
    .join(',');
}

/** The C code knows of no override that leaves an input's other sizes open. */
export function checkShape({ name, shape }, dims) {
  if (shape?.length === dims.length && shape.some((size, axis) => typeof size === 'number' && size !== dims[axis]))
    throw new RangeError(`input '${name}' has the dims [${dims}], but the session takes [${shape}]`);
}
