// Not every browser has relaxed SIMD, and one that lacks it refuses a whole module. So the package holds each fused
// multiply-add as a multiplication and an addition, in a form that src/core.js finds and fuses again where it can.
import { CODE_SECTION, findSection, FUNCTION_SECTION, number, Reader, sized, TYPE_SECTION } from './binary.mjs';

const [LOCAL_GET, LOCAL_SET, V128] = [0x20, 0x21, 0x7b];
const [MULTIPLY, ADD, MULTIPLY_ADD] = [0xe6, 0xe4, 0x105].map((code) => Buffer.from([0xfd, ...number(code)]));

function unfuseBody(body, parameters) {
  if (!body.includes(MULTIPLY_ADD)) return [...body];
  const reader = new Reader(body);
  const groups = reader.list(() => [reader.number(), reader.number()]);
  const addend = number(groups.reduce((sum, [count]) => sum + count, parameters));
  const result = [...number(groups.length + 1), ...[...groups, [1, V128]].flat().flatMap(number)];
  for (let at = reader.at; at < body.length; at++) {
    if (MULTIPLY_ADD.equals(body.subarray(at, at + MULTIPLY_ADD.length))) {
      result.push(LOCAL_SET, ...addend, ...MULTIPLY, LOCAL_GET, ...addend, ...ADD);
      at += MULTIPLY_ADD.length - 1;
    } else result.push(body[at]);
  }
  return result;
}

/** Should the bytes of the instruction ever be part of a constant, the result is invalid, which finish.mjs checks. */
export function unfuse(bytes) {
  const counts = findSection(bytes, TYPE_SECTION).contents.list((type) => [type.number(), type.sized(), type.sized()][1].length);
  const parameters = findSection(bytes, FUNCTION_SECTION).contents.list((type) => counts[type.number()]);
  const { contents, start, end } = findSection(bytes, CODE_SECTION);
  const bodies = contents.list((code, index) => sized(unfuseBody(code.sized(), parameters[index])));
  const section = [CODE_SECTION].concat(sized(number(bodies.length).concat(bodies.flat())));
  return Buffer.concat([bytes.subarray(0, start), Buffer.from(section), bytes.subarray(end)]);
}
