// The part of Jinja that chat templates use: output, if, for and set. Anything else is refused by name.
// A template comes from the model's publisher, so it can reach only its variables and the tables here.

const isTrue = (value) => Boolean(Array.isArray(value) ? value.length : value);
const isMapping = (value) => typeof value === 'object' && value !== null && !Array.isArray(value);
const own = (object, key) => (object != null && Object.hasOwn(object, key) ? object[key] : undefined);
const has = (whole, part) => (isMapping(whole) ? Object.hasOwn(whole, part) : Boolean(whole?.includes(part)));
const SPELLINGS = new Map([
  [true, 'True'],
  [false, 'False'],
  [null, 'None'],
]);
const show = (value) => SPELLINGS.get(value) ?? `${value ?? ''}`;

function refuse(what) {
  throw new Error(`the chat template has ${what}, which this page cannot render`);
}

function strip(text, letters, atStart, atEnd) {
  const goes = (letter) => (letters ? letters.includes(letter) : !letter.trim());
  let [first, end] = [0, text.length];
  while (atStart && first < end && goes(text[first])) first++;
  while (atEnd && end > first && goes(text[end - 1])) end--;
  return text.slice(first, end);
}

function slice(items, first, end, step) {
  if (step === -1 && first === undefined && end === undefined) return [...items].reverse();
  return step === undefined ? items.slice(first, end) : refuse('a slice with a step');
}

// Filters and methods.
const FUNCTIONS = {
  trim: (text) => show(text).trim(),
  strip: (text, letters) => strip(text, letters, true, true),
  lstrip: (text, letters) => strip(text, letters, true, false),
  rstrip: (text, letters) => strip(text, letters, false, true),
  startswith: (text, start) => text.startsWith(start),
  endswith: (text, end) => text.endsWith(end),
  split: (text, mark) => text.split(mark ?? /\s+/),
  replace: (text, old, fresh) => text.split(old).join(fresh),
  upper: (text) => text.toUpperCase(),
  lower: (text) => text.toLowerCase(),
  length: (items) => [...items].length,
  default: (value, otherwise) => (value === undefined ? otherwise : value),
  get: (object, key, otherwise = null) => own(object, key) ?? otherwise,
  string: show,
};
const TESTS = {
  defined: (value) => value !== undefined,
  undefined: (value) => value === undefined,
  none: (value) => value === null,
  true: (value) => value === true,
  false: (value) => value === false,
  string: (value) => typeof value === 'string',
  mapping: isMapping,
  iterable: (value) => typeof value === 'string' || value instanceof Object,
};
const GLOBALS = {
  namespace: (fields = {}) => fields,
  raise_exception(message) {
    throw new Error(`the chat template refuses these messages: ${message}`);
  },
};
const CONSTANTS = { true: true, True: true, false: false, False: false, none: null, None: null };
// From the loosest binding to the tightest.
const OPERATORS = [
  {
    '==': (a, b) => a === b,
    '!=': (a, b) => a !== b,
    '<': (a, b) => a < b,
    '<=': (a, b) => a <= b,
    '>': (a, b) => a > b,
    '>=': (a, b) => a >= b,
    in: (a, b) => has(b, a),
    'not in': (a, b) => !has(b, a),
  },
  { '+': (a, b) => (Array.isArray(a) ? a.concat(b) : a + b), '-': (a, b) => a - b },
  { '~': (a, b) => show(a) + show(b) },
  { '*': (a, b) => a * b, '%': (a, b) => ((a % b) + b) % b },
];
const find = (table, name) => own(table, name) ?? refuse(`'${name}'`);

const STRING = String.raw`'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"`;
const WORD = new RegExp(String.raw`${STRING}|not\s+in\b|\w+|[=!<>]=|\S`, 'gs');
const TAG = new RegExp(String.raw`\{([{%])(-?)((?:${STRING}|[^'"])*?)(-?)[}%]\}|\{#(-?).*?(-?)#\}`, 'gs');

/** Reads the words of one tag. Each expression becomes a function of the variables. */
class Words {
  constructor(text) {
    this.rest = (text.match(WORD) ?? []).map((word) => word.replace(/^not\s+/, 'not '));
  }

  take(word) {
    return this.rest[0] === word && this.rest.shift();
  }

  expect(word) {
    if (this.rest[0] !== word) refuse(`'${this.rest[0]}' in place of ${word ? `'${word}'` : "a tag's end"}`);
    this.rest.shift();
  }

  whole() {
    const value = this.expression();
    this.expect(undefined);
    return value;
  }

  expression() {
    const value = this.#logical('or');
    if (!this.take('if')) return value;
    const condition = this.#logical('or');
    const otherwise = this.take('else') ? this.expression() : () => undefined;
    return (scope) => (isTrue(condition(scope)) ? value : otherwise)(scope);
  }

  #logical(word) {
    const left = word === 'or' ? this.#logical('and') : this.#negation();
    if (!this.take(word)) return left;
    const right = this.#logical(word);
    return (scope) => (isTrue(left(scope)) === (word === 'or') ? left : right)(scope);
  }

  #negation() {
    if (!this.take('not')) return this.#binary(0);
    const value = this.#negation();
    return (scope) => !isTrue(value(scope));
  }

  #binary(level) {
    if (level === OPERATORS.length) return this.#suffixed(this.#primary());
    let value = this.#binary(level + 1);
    while (own(OPERATORS[level], this.rest[0])) {
      const [apply, left, right] = [OPERATORS[level][this.rest.shift()], value, this.#binary(level + 1)];
      value = (scope) => apply(left(scope), right(scope));
    }
    return value;
  }

  // Named items come last, in one object.
  #list(end) {
    const [items, named] = [[], []];
    for (; !this.take(end); this.take(',')) {
      if (this.rest[1] === '=') named.push([this.rest.splice(0, 2)[0], this.expression()]);
      else items.push(this.expression());
    }
    if (named.length) items.push((scope) => Object.fromEntries(named.map(([key, value]) => [key, value(scope)])));
    return (scope) => items.map((item) => item(scope));
  }

  #primary() {
    const word = this.rest.shift() ?? refuse('an incomplete expression');
    if (/^['"]/.test(word)) {
      const text = word.slice(1, -1).replace(/\\(.)/gs, (_, letter) => ({ n: '\n', t: '\t', r: '\r' })[letter] ?? letter);
      return () => text;
    }
    if (/^\d/.test(word)) return () => Number(word);
    if (word === '[') return this.#list(']');
    if (word === '(' || word === '-') {
      const value = word === '(' ? this.expression() : this.#primary();
      if (word === '-') return (scope) => -value(scope);
      this.expect(')');
      return value;
    }
    if (!/^\w/.test(word)) refuse(`'${word}' in an expression`);
    if (Object.hasOwn(CONSTANTS, word)) return () => CONSTANTS[word];
    if (!this.take('(')) return (scope) => scope.get(word);
    const args = this.#list(')');
    return (scope) => find(GLOBALS, word)(...args(scope));
  }

  #subscript(value) {
    const parts = [];
    do parts.push([':', ']'].includes(this.rest[0]) ? () => undefined : this.expression());
    while (this.take(':'));
    this.expect(']');
    return (scope) => {
      const [whole, ...keys] = [value, ...parts].map((part) => part(scope));
      if (keys.length > 1) return slice(whole, ...keys);
      return typeof keys[0] === 'number' ? whole?.at(keys[0]) : own(whole, keys[0]);
    };
  }

  #suffixed(value) {
    if (this.take('[')) return this.#suffixed(this.#subscript(value));
    const mark = this.take('.') || this.take('|') || this.take('is');
    if (!mark) return value;
    const isNegated = mark === 'is' && Boolean(this.take('not'));
    const name = this.rest.shift();
    if (mark === 'is') return (scope) => find(TESTS, name)(value(scope)) !== isNegated;
    const args = this.take('(') && this.#list(')');
    if (mark === '.' && !args) return this.#suffixed((scope) => own(value(scope), name));
    return this.#suffixed((scope) => find(FUNCTIONS, name)(value(scope), ...(args ? args(scope) : [])));
  }
}

/** Texts and tags. As in transformers, a statement takes the indentation before it and the line feed after it. */
function split(source) {
  const parts = [];
  let [at, swallowed] = [0, ''];
  for (const { 0: whole, 1: kind, 3: inside, index, ...groups } of source.matchAll(TAG)) {
    const [stripsBefore, stripsAfter] = [groups[2] || groups[5], groups[4] || groups[6]];
    const indentation = kind === '{' ? '' : at ? /(?<=\n)[ \t]+$/ : /(?<=^|\n)[ \t]+$/;
    parts.push({ text: source.slice(at, index).replace(stripsBefore ? /\s+$/ : indentation, '').replace(swallowed, '') });
    if (kind) parts.push({ kind, words: new Words(inside) });
    [at, swallowed] = [index + whole.length, stripsAfter ? /^\s+/ : kind === '{' ? '' : /^\n/];
  }
  return [...parts, { text: source.slice(at).replace(swallowed, '').replace(/\n$/, '') }];
}

const STATEMENTS = {
  if(words, parts) {
    const [condition, body] = [words.whole(), block(parts, ['elif', 'else', 'endif'])];
    const { end } = body;
    const otherwise = end.take('elif') ? STATEMENTS.if(end, parts) : end.take('else') && block(parts, ['endif']);
    return (scope) => (isTrue(condition(scope)) ? body(scope) : otherwise ? otherwise(scope) : '');
  },
  for(words, parts) {
    const names = [words.rest.shift()];
    while (words.take(',')) names.push(words.rest.shift());
    words.expect('in');
    const [items, body] = [words.whole(), block(parts, ['endfor'])];
    const trip = (scope, item, at, { length }) => {
      const loop = { index0: at, index: at + 1, first: !at, last: at === length - 1, length };
      return body(new Map([...scope, ['loop', loop], ...names.map((name, i) => [name, names[1] ? item[i] : item])]));
    };
    return (scope) => [...(items(scope) ?? [])].map((...args) => trip(scope, ...args)).join('');
  },
  set(words) {
    const [name, field] = [words.rest.shift(), words.take('.') && words.rest.shift()];
    words.expect('=');
    const value = words.whole();
    return (scope) => {
      if (field) scope.get(name)[field] = value(scope);
      else scope.set(name, value(scope));
      return '';
    };
  },
  generation: (_, parts) => block(parts, ['endgeneration']),
};

/** Takes parts up to one of the statements in `ends`, whose words the result keeps as `end`. */
function block(parts, ends = []) {
  const pieces = [];
  const render = (scope) => pieces.map((piece) => show(piece(scope))).join('');
  while (parts.length) {
    const { text, kind, words } = parts.shift();
    if (kind === '%' && ends.includes(words.rest[0])) return Object.assign(render, { end: words });
    if (kind === '%') pieces.push(find(STATEMENTS, words.rest.shift())(words, parts));
    else pieces.push(kind ? words.whole() : () => text);
  }
  return ends.length ? refuse(`no ${ends.at(-1)}`) : render;
}

export const renderTemplate = (source, variables) => block(split(source))(new Map(Object.entries(variables)));
