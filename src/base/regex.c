// Compiles a pattern to a list of states, and follows every path through them at once.
#include "base/regex.h"

#include <string.h>

#include "base/utf8.h"

enum { MAX_STATES = 100000, MAX_REPEATS = 1000, MAX_DEPTH = 100, LAST_CODE = 0x10FFFF, END = -2, UNBOUNDED = -1 };

typedef struct Range {
  int32_t low, high;
} Range;

typedef LIST(Range) Ranges;

typedef enum StateKind { TAKE, FORK, JUMP, AT_START, AT_END, AT_WORD_EDGE, OFF_WORD_EDGE } StateKind;

// Each goes on to the next state, except that a jump goes to its target and a fork to both.
typedef struct State {
  StateKind kind;
  int target; // counted from this state, so that a stretch of states can be copied
  Ranges ranges;
  bool is_negated;
} State;

struct Regex {
  Arena *arena;
  Bytes pattern, rest;
  LIST(State) states; // the place after the last means a match
  int *waiting, *stack;
  int64_t *visits, clock;
};

static _Noreturn void refuse(const Regex *regex, ErrorCode code, const char *reason) {
  fail(code, "the pattern '%.*s' %s", (int)MIN(regex->pattern.size, 200), (const char *)regex->pattern.data, reason);
}

static int32_t take(Regex *regex) {
  int32_t code = regex->rest.size ? utf8_take(&regex->rest) : END;
  if (code < 0) refuse(regex, ERROR_MODEL, code == END ? "ends too early" : "is not UTF-8");
  return code;
}

static bool is_next(const Regex *regex, const char *text) {
  return regex->rest.size >= strlen(text) && !memcmp(regex->rest.data, text, strlen(text));
}

static bool accept(Regex *regex, const char *text) {
  if (!is_next(regex, text)) return false;
  regex->rest = (Bytes){regex->rest.data + strlen(text), regex->rest.size - strlen(text)};
  return true;
}

static void emit(Regex *regex, State state) {
  if (regex->states.count == MAX_STATES) refuse(regex, ERROR_UNSUPPORTED, "is too large");
  LIST_PUSH(regex->arena, &regex->states, state);
}

// Each has the first and last character of its ranges, in order.
static const struct {
  const char *escape, *negation, *name, *bounds;
} CLASSES[] = {
    {"\\d", "\\D", "[:digit:]", "09"},    {"\\w", "\\W", "[:word:]", "09AZ__az"}, {"\\s", "\\S", NULL, "\t\n\f\r  "},
    {NULL, NULL, "[:space:]", "\t\r  "},  {NULL, NULL, "[:alpha:]", "AZaz"},      {NULL, NULL, "[:alnum:]", "09AZaz"},
    {NULL, NULL, "[:lower:]", "az"},      {NULL, NULL, "[:upper:]", "AZ"},        {NULL, NULL, "[:punct:]", "!/:@[`{~"},
    {NULL, NULL, "[:xdigit:]", "09AFaf"},
};

static bool accept_class(Regex *regex, Ranges *ranges, bool in_brackets) {
  for (int i = 0; i < COUNT_OF(CLASSES); i++) {
    bool is_negated = CLASSES[i].negation && accept(regex, CLASSES[i].negation);
    if (!is_negated && !(CLASSES[i].escape && accept(regex, CLASSES[i].escape)) &&
        !(in_brackets && CLASSES[i].name && accept(regex, CLASSES[i].name)))
      continue;
    int32_t gap = 0;
    for (const char *bounds = CLASSES[i].bounds; *bounds; gap = bounds[1] + 1, bounds += 2)
      LIST_PUSH(regex->arena, ranges, is_negated ? (Range){gap, bounds[0] - 1} : (Range){bounds[0], bounds[1]});
    if (is_negated) LIST_PUSH(regex->arena, ranges, (Range){gap, LAST_CODE});
    return true;
  }
  if (in_brackets && is_next(regex, "[:")) refuse(regex, ERROR_UNSUPPORTED, "has a class that is not supported");
  return false;
}

static bool is_word(int32_t code) {
  return (code >= '0' && code <= '9') || (code >= 'A' && code <= 'Z') || (code >= 'a' && code <= 'z') || code == '_';
}

static int32_t take_hexadecimal(Regex *regex) {
  static const char DIGITS[] = "0123456789abcdef";
  bool is_braced = accept(regex, "{");
  int32_t code = 0;
  for (int count = 0; is_braced ? !accept(regex, "}") : count < 2; count++) {
    int32_t letter = take(regex);
    const char *digit = is_word(letter) ? strchr(DIGITS, letter | 0x20) : NULL;
    if (!digit || code > LAST_CODE) refuse(regex, ERROR_MODEL, "has a bad hexadecimal escape");
    code = code * 16 + (int32_t)(digit - DIGITS);
  }
  return code;
}

static int32_t take_character(Regex *regex) {
  static const char LETTERS[] = "afnrtv", CONTROLS[] = "\a\f\n\r\t\v";
  if (!accept(regex, "\\")) return take(regex);
  if (accept(regex, "x")) return take_hexadecimal(regex);
  int32_t code = take(regex);
  if (!is_word(code) || code == '_') return code;
  const char *letter = strchr(LETTERS, code);
  if (!letter) refuse(regex, ERROR_UNSUPPORTED, "has an escape that is not supported");
  return CONTROLS[letter - LETTERS];
}

static void parse_brackets(Regex *regex, State *state) {
  state->is_negated = accept(regex, "^");
  do {
    if (accept_class(regex, &state->ranges, true)) continue;
    Range range;
    range.low = range.high = take_character(regex);
    if (!is_next(regex, "-]") && accept(regex, "-")) range.high = take_character(regex);
    if (range.high < range.low) refuse(regex, ERROR_MODEL, "has a range that runs backwards");
    LIST_PUSH(regex->arena, &state->ranges, range);
  } while (!accept(regex, "]"));
}

static void parse_alternatives(Regex *regex, int depth);

static void parse_group(Regex *regex, int depth) {
  if (depth == MAX_DEPTH) refuse(regex, ERROR_UNSUPPORTED, "is nested too deeply");
  if (accept(regex, "?P<")) {
    while (!accept(regex, ">")) take(regex);
  } else if (!accept(regex, "?:") && is_next(regex, "?")) {
    refuse(regex, ERROR_UNSUPPORTED, "has flags or a kind of group that is not supported");
  }
  parse_alternatives(regex, depth + 1);
  if (!accept(regex, ")")) refuse(regex, ERROR_MODEL, "lacks a closing parenthesis");
}

static void parse_atom(Regex *regex, int depth) {
  if (accept(regex, "(")) {
    parse_group(regex, depth);
    return;
  }
  State state = {.kind = TAKE};
  if (is_next(regex, "*") || is_next(regex, "+") || is_next(regex, "?"))
    refuse(regex, ERROR_MODEL, "repeats nothing");
  else if (accept(regex, "^") || accept(regex, "\\A"))
    state.kind = AT_START;
  else if (accept(regex, "$") || accept(regex, "\\z"))
    state.kind = AT_END;
  else if (accept(regex, "\\b"))
    state.kind = AT_WORD_EDGE;
  else if (accept(regex, "\\B"))
    state.kind = OFF_WORD_EDGE;
  else if (accept(regex, "["))
    parse_brackets(regex, &state);
  else if (!accept_class(regex, &state.ranges, false)) {
    state.is_negated = accept(regex, ".");
    int32_t code = state.is_negated ? '\n' : take_character(regex);
    LIST_PUSH(regex->arena, &state.ranges, (Range){code, code});
  }
  emit(regex, state);
}

// UNBOUNDED if there is no digit.
static int take_count(Regex *regex) {
  int count = UNBOUNDED;
  while (regex->rest.size && regex->rest.data[0] >= '0' && regex->rest.data[0] <= '9') {
    count = MAX(count, 0) * 10 + take(regex) - '0';
    if (count > MAX_REPEATS) refuse(regex, ERROR_MODEL, "has a count above 1000");
  }
  return count;
}

// Braces that hold no count are ordinary characters.
static bool accept_repetition(Regex *regex, Range *times) {
  Bytes before = regex->rest;
  if (accept(regex, "*"))
    *times = (Range){0, UNBOUNDED};
  else if (accept(regex, "+"))
    *times = (Range){1, UNBOUNDED};
  else if (accept(regex, "?"))
    *times = (Range){0, 1};
  else if (!accept(regex, "{"))
    return false;
  else {
    times->low = take_count(regex);
    times->high = accept(regex, ",") ? take_count(regex) : times->low;
    if (times->low == UNBOUNDED || !accept(regex, "}")) {
      regex->rest = before;
      return false;
    }
    if (times->high != UNBOUNDED && times->high < times->low) refuse(regex, ERROR_MODEL, "has counts out of order");
  }
  accept(regex, "?"); // laziness does not change what matches as a whole
  return true;
}

typedef struct StateRange {
  const State *states;
  int count;
} StateRange;

static StateRange cut_from(Regex *regex, int start) {
  int count = regex->states.count - start;
  regex->states.count = start;
  return (StateRange){
      count ? arena_copy(regex->arena, &regex->states.items[start], (size_t)count * sizeof(State)) : NULL, count};
}

static void paste(Regex *regex, StateRange stretch) {
  for (int i = 0; i < stretch.count; i++) emit(regex, stretch.states[i]);
}

static void repeat(Regex *regex, StateRange body, Range times) {
  int copies = times.high == UNBOUNDED ? MAX(times.low, 1) : times.high;
  for (int i = 0; i < copies; i++) {
    if (i >= times.low) emit(regex, (State){.kind = FORK, .target = body.count + 1});
    paste(regex, body);
  }
  if (times.high == UNBOUNDED) emit(regex, (State){.kind = FORK, .target = -body.count});
}

static void parse_alternatives(Regex *regex, int depth) {
  LIST(int) exits = {0};
  for (;;) {
    int start = regex->states.count;
    while (regex->rest.size && !is_next(regex, "|") && !is_next(regex, ")")) {
      int atom = regex->states.count;
      Range times;
      parse_atom(regex, depth);
      if (accept_repetition(regex, &times)) repeat(regex, cut_from(regex, atom), times);
    }
    if (!accept(regex, "|")) break;
    StateRange branch = cut_from(regex, start);
    emit(regex, (State){.kind = FORK, .target = branch.count + 2});
    paste(regex, branch);
    LIST_PUSH(regex->arena, &exits, regex->states.count);
    emit(regex, (State){.kind = JUMP});
  }
  for (int i = 0; i < exits.count; i++)
    regex->states.items[exits.items[i]].target = regex->states.count - exits.items[i];
}

Regex *regex_compile(Arena *arena, Bytes pattern) {
  Regex *regex = NEW(arena, Regex, 1);
  *regex = (Regex){.arena = arena, .pattern = pattern, .rest = pattern};
  parse_alternatives(regex, 0);
  if (regex->rest.size) refuse(regex, ERROR_MODEL, "has a stray closing parenthesis");
  int places = regex->states.count + 1;
  regex->waiting = NEW(arena, int, places);
  regex->stack = NEW(arena, int, 3 * places);
  regex->visits = NEW(arena, int64_t, places);
  return regex;
}

static bool passes(StateKind kind, int32_t before, int32_t after) {
  switch (kind) {
  case AT_START: return before == END;
  case AT_END: return after == END;
  case AT_WORD_EDGE: return is_word(before) != is_word(after);
  case OFF_WORD_EDGE: return is_word(before) == is_word(after);
  default: return kind == FORK;
  }
}

// Follows the places on the stack to those that take a character, and returns how many those are.
static int spread(Regex *regex, int depth, int32_t before, int32_t after) {
  int count = 0;
  regex->clock++;
  while (depth) {
    int place = regex->stack[--depth];
    if (regex->visits[place] == regex->clock) continue;
    regex->visits[place] = regex->clock;
    if (place == regex->states.count) continue;
    const State *state = &regex->states.items[place];
    if (state->kind == TAKE) regex->waiting[count++] = place;
    if (state->kind == FORK || state->kind == JUMP) regex->stack[depth++] = place + state->target;
    if (passes(state->kind, before, after)) regex->stack[depth++] = place + 1;
  }
  return count;
}

static bool takes(const State *state, int32_t code) {
  for (int i = 0; i < state->ranges.count; i++)
    if (code >= state->ranges.items[i].low && code <= state->ranges.items[i].high) return !state->is_negated;
  return state->is_negated;
}

// The length of the longest match at the start of the text, or -1.
static ptrdiff_t longest_match(Regex *regex, int32_t before, Bytes text) {
  ptrdiff_t longest = -1;
  int depth = 0;
  regex->stack[depth++] = 0;
  for (Bytes rest = text; depth;) {
    ptrdiff_t length = (ptrdiff_t)(text.size - rest.size);
    int32_t code = rest.size ? utf8_take(&rest) : END;
    int count = spread(regex, depth, before, code);
    if (regex->visits[regex->states.count] == regex->clock) longest = length;
    depth = 0;
    for (int i = 0; code != END && i < count; i++)
      if (takes(&regex->states.items[regex->waiting[i]], code)) regex->stack[depth++] = regex->waiting[i] + 1;
    before = code;
  }
  return longest;
}

bool regex_matches(Regex *regex, Bytes text) { return longest_match(regex, END, text) == (ptrdiff_t)text.size; }

bool regex_search(Regex *regex, Bytes text, size_t *start, size_t *end) {
  for (Bytes rest = {text.data + *start, text.size - *start};; utf8_take(&rest)) {
    // The last byte of a longer character is no word character either.
    ptrdiff_t length = longest_match(regex, rest.size < text.size ? rest.data[-1] : END, rest);
    *start = text.size - rest.size;
    *end = *start + (size_t)MAX(length, 0);
    if (length >= 0 || !rest.size) return length >= 0;
  }
}
