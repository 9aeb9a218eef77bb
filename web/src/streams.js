// tercel.wasm holds the module in a custom section, with the operands of its commonest instructions sorted into a stream
// for each kind, because that compresses better. web/tools/split.mjs makes the streams, and this joins them again.
//
// Neither side parses the code: any byte that looks like such an instruction is taken for one, which does no harm.

export const SECTION_NAME = 'streams';
export const STREAMS = 5;

// For each opcode, the streams of its operands. Stream 0 has the opcodes, and the alignments of loads and stores.
export const OPERANDS = Array.from({ length: 256 }, (_, code) =>
  code === 0x10 ? [1] : code >= 0x20 && code <= 0x22 ? [2] : code >= 0x28 && code <= 0x3e ? [0, 3] : code === 0x41 ? [4] : [],
);

/** The section starts with where each stream starts in the module, and where the last one ends. */
export function joinStreams(file) {
  const [section] = WebAssembly.Module.customSections(file, SECTION_NAME);
  if (!section) throw new Error('tercel.wasm is of another release');
  const next = new Uint32Array(section, 0, STREAMS + 1);
  const streams = new Uint8Array(section, next.byteLength);
  const bytes = streams.slice();
  for (let at = next[0], end = Math.min(next[STREAMS], bytes.length); at < end; ) {
    const operands = OPERANDS[(bytes[at++] = streams[next[0]++] | 0)];
    for (let i = 0; i < operands.length; i++) while (at < end && (bytes[at++] = streams[next[operands[i]]++]) > 127);
  }
  return bytes;
}
