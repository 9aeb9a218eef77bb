// Byte-level BPE from a tokenizer.json, as GPT-2, SmolLM, Llama 3 and Qwen have it. Other kinds are refused.

const GPT2_WORDS = "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
const encoder = new TextEncoder();
const decoder = new TextDecoder('utf-8', { ignoreBOM: true });

// Each byte is spelt as a visible character: itself if it is one, and otherwise one from U+0100 on.
let hidden = 256;
const isVisible = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
const LETTERS = Array.from({ length: 256 }, (_, byte) => String.fromCharCode(isVisible(byte) ? byte : hidden++));
const BYTES = new Map(LETTERS.map((letter, byte) => [letter, byte]));

function refuse(what) {
  throw new Error(`this page reads only byte-level BPE tokenisers, and this one has ${what}`);
}

const escape = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');

// The files' patterns are Oniguruma's, whose white space is Unicode's and which can ignore case in a group.
function compile(pattern) {
  const anyCase = (_, group) => `(?:${group.replace(/[a-z]/g, (letter) => `[${letter}${letter.toUpperCase()}]`)})`;
  const spelt = pattern.replace(/\(\?i:([^)]*)\)/g, anyCase);
  return new RegExp(spelt.replaceAll('\\s', '\\p{White_Space}').replaceAll('\\S', '\\P{White_Space}'), 'gu');
}

/** The matches, and what lies between them. */
function isolate(text, pattern) {
  const cuts = [0, ...[...text.matchAll(pattern)].flatMap(({ index, 0: match }) => [index, index + match.length])];
  return cuts.map((cut, i) => text.slice(cut, cuts[i + 1])).filter(Boolean);
}

function readPatterns(step) {
  if (step?.type === 'Sequence') return step.pretokenizers.flatMap(readPatterns);
  if (step?.type === 'Digits') return [step.individual_digits ? '\\p{N}' : '\\p{N}+'];
  if (step?.type === 'ByteLevel' && !step.add_prefix_space) return step.use_regex === false ? [] : [GPT2_WORDS];
  if (step?.type === 'Split' && step.behavior === 'Isolated') return [step.pattern.Regex ?? escape(step.pattern.String)];
  return refuse(`the pre-tokeniser ${step?.type}`);
}

export class Tokenizer {
  constructor({ model, normalizer, pre_tokenizer: splitter, decoder: joiner, added_tokens: added = [] }) {
    if (model?.type !== 'BPE') refuse(`the model ${model?.type}`);
    if (joiner?.type !== 'ByteLevel') refuse(`the decoder ${joiner?.type}`);
    if (normalizer && !/^NFK?[CD]$/.test(normalizer.type)) refuse(`the normaliser ${normalizer.type}`);
    this.form = normalizer?.type;
    this.patterns = readPatterns(splitter).map(compile);
    this.ids = new Map(Object.entries(model.vocab));
    this.spellings = new Map([...this.ids].map(([spelling, id]) => [id, spelling]));
    this.ranks = new Map(model.merges.map((pair, rank) => [Array.isArray(pair) ? pair.join(' ') : pair, rank]));
    this.takesWholeWords = model.ignore_merges;
    this.addedByText = new Map(added.map((token) => [token.content, token]));
    this.addedById = new Map(added.map((token) => [token.id, token]));
    const longestFirst = [...added].sort((a, b) => b.content.length - a.content.length);
    const spell = ({ content, lstrip, rstrip }) => `${lstrip ? '\\s*' : ''}${escape(content)}${rstrip ? '\\s*' : ''}`;
    this.addedPattern = new RegExp(longestFirst.map(spell).join('|') || '(?!)', 'gu');
  }

  #merge(word) {
    const parts = Array.from(encoder.encode(word), (byte) => LETTERS[byte]);
    if (this.takesWholeWords && this.ids.has(parts.join(''))) return [parts.join('')];
    for (;;) {
      const ranks = parts.slice(1).map((part, i) => this.ranks.get(`${parts[i]} ${part}`) ?? Infinity);
      const best = ranks.reduce((least, rank, i) => (rank < ranks[least] ? i : least), 0);
      if (!(ranks[best] < Infinity)) return parts;
      parts.splice(best, 2, parts[best] + parts[best + 1]);
    }
  }

  /** It adds no token of its own: a chat template spells those out. */
  encode(text) {
    return isolate(text, this.addedPattern).flatMap((piece) => {
      const added = this.addedByText.get(piece) ?? this.addedByText.get(piece.trim());
      if (added) return [added.id];
      let words = [this.form ? piece.normalize(this.form) : piece];
      for (const pattern of this.patterns) words = words.flatMap((word) => isolate(word, pattern));
      return words.flatMap((word) => this.#merge(word)).flatMap((part) => this.ids.get(part) ?? []);
    });
  }

  /** Special tokens are left out. */
  decode(ids) {
    const bytes = ids.flatMap((id) => {
      const added = this.addedById.get(id);
      if (added) return added.special ? [] : [...encoder.encode(added.content)];
      return Array.from(this.spellings.get(id) ?? '', (letter) => BYTES.get(letter));
    });
    return decoder.decode(Uint8Array.from(bytes));
  }
}
