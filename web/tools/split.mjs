// Sorts a module's code into the streams that src/streams.js describes.
import { OPERANDS, SECTION_NAME, STREAMS } from '../src/streams.js';
import { CODE_SECTION, findSection, number, sized } from './binary.mjs';

/** Returns an empty module whose custom section holds the result. */
export function splitStreams(bytes) {
  const { start, end } = findSection(bytes, CODE_SECTION);
  const streams = Array.from({ length: STREAMS }, () => []);
  for (let at = start; at < end; ) {
    streams[0].push(bytes[at]);
    for (const stream of OPERANDS[bytes[at++]]) {
      for (let more = true; more && at < end; more = bytes[at++] > 127) streams[stream].push(bytes[at]);
    }
  }
  const starts = streams.reduce((list, { length }) => [...list, list.at(-1) + length], [start]);
  const parts = [sized([...Buffer.from(SECTION_NAME)]), Uint32Array.from(starts).buffer, bytes.subarray(0, start), ...streams, bytes.subarray(end)];
  const section = Buffer.concat(parts.map((part) => Buffer.from(part)));
  return Buffer.concat([bytes.subarray(0, 8), Buffer.from([0, ...number(section.length)]), section]);
}
