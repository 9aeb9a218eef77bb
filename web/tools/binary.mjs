// Reads and writes the numbers and sections of a WebAssembly module.

export const [TYPE_SECTION, FUNCTION_SECTION, CODE_SECTION] = [1, 3, 10];

export const number = (value) => (value < 128 ? [value] : [(value & 127) | 128, ...number(value >> 7)]);
export const sized = (items) => number(items.length).concat(items);

export class Reader {
  at = 0;

  constructor(bytes) {
    this.bytes = bytes;
  }

  number() {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      value += (this.bytes[this.at] & 127) * scale;
      if (this.bytes[this.at++] < 128) return value;
    }
  }

  sized(size = this.number()) {
    return this.bytes.subarray(this.at, (this.at += size));
  }

  list(readItem) {
    return Array.from({ length: this.number() }, (_, index) => readItem(this, index));
  }
}

/** A reader at the start of the section's contents, and where the whole section starts and ends. */
export function findSection(bytes, id) {
  const reader = new Reader(bytes);
  for (reader.at = 8; ; ) {
    const start = reader.at++;
    const contents = new Reader(reader.sized());
    if (bytes[start] === id) return { contents, start, end: reader.at };
  }
}
