// Carries 64-bit integers as pairs of words, for targets without them. The kernel holds no float64.
#include "kir/rewrite.h"

typedef struct WordPair {
  Val low, high;
} WordPair;

typedef struct Splitter {
  KirRewrite rewrite;
  Val *highs;          // by old Val
  WordPair *params;    // by old slot
  Var *pair_variables; // by old Var
} Splitter;

static Val either(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_OR, a, b); }
static Val one_if(KirBuilder *k, Val condition) { return k_select(k, condition, k_int(k, 1), k_int(k, 0)); }
static Val is_negative(KirBuilder *k, WordPair x) { return k_with(k, KIR_LT, x.high, 0); }
static WordPair constant(KirBuilder *k, uint64_t bits) {
  return (WordPair){k_int(k, (uint32_t)bits), k_int(k, bits >> 32)};
}

static WordPair choose(KirBuilder *k, Val condition, WordPair a, WordPair b) {
  return (WordPair){k_select(k, condition, a.low, b.low), k_select(k, condition, a.high, b.high)};
}

static WordPair add(KirBuilder *k, WordPair a, WordPair b) {
  Val low = k_add(k, a.low, b.low);
  return (WordPair){low, k_add(k, k_add(k, a.high, b.high), one_if(k, k_binary(k, KIR_ULT, low, a.low)))};
}

static WordPair subtract(KirBuilder *k, WordPair a, WordPair b) {
  Val borrow = one_if(k, k_binary(k, KIR_ULT, a.low, b.low));
  return (WordPair){k_sub(k, a.low, b.low), k_sub(k, k_sub(k, a.high, b.high), borrow)};
}

static WordPair negate_if(KirBuilder *k, Val condition, WordPair x) {
  return choose(k, condition, subtract(k, constant(k, 0), x), x);
}

static WordPair magnitude(KirBuilder *k, WordPair x) { return negate_if(k, is_negative(k, x), x); }

static WordPair multiply(KirBuilder *k, WordPair a, WordPair b) {
  Val crossed = k_add(k, k_mul(k, a.low, b.high), k_mul(k, a.high, b.low));
  return (WordPair){k_mul(k, a.low, b.low), k_add(k, crossed, k_binary(k, KIR_UMULHI, a.low, b.low))};
}

static Val equal(KirBuilder *k, WordPair a, WordPair b) {
  return k_both(k, k_binary(k, KIR_EQ, a.low, b.low), k_binary(k, KIR_EQ, a.high, b.high));
}

// `op` is KIR_LT or KIR_ULT.
static Val less(KirBuilder *k, KirOp op, WordPair a, WordPair b) {
  Val by_low = k_both(k, k_binary(k, KIR_EQ, a.high, b.high), k_binary(k, KIR_ULT, a.low, b.low));
  return either(k, k_binary(k, op, a.high, b.high), by_low);
}

static WordPair shift(KirBuilder *k, KirOp op, WordPair x, Val count) {
  Val within = k_with(k, KIR_AND, count, 31), back = k_with(k, KIR_XOR, within, 31);
  Val is_short = k_with(k, KIR_ULT, count, 32);
  if (op == KIR_SHL) {
    Val low = k_binary(k, op, x.low, within), carried = k_binary(k, KIR_USHR, k_with(k, KIR_USHR, x.low, 1), back);
    return choose(k, is_short, (WordPair){low, either(k, k_binary(k, op, x.high, within), carried)},
                  (WordPair){k_int(k, 0), low});
  }
  Val high = k_binary(k, op, x.high, within), carried = k_binary(k, KIR_SHL, k_with(k, KIR_SHL, x.high, 1), back);
  return choose(k, is_short, (WordPair){either(k, k_binary(k, KIR_USHR, x.low, within), carried), high},
                (WordPair){high, op == KIR_SHR ? k_with(k, op, x.high, 31) : k_int(k, 0)});
}

static WordPair get_pair(KirBuilder *k, Var first) {
  Val low = k_get(k, first);
  return (WordPair){low, k_get(k, first + 1)};
}

static void set_pair(KirBuilder *k, Var first, WordPair x) {
  k_set(k, first, x.low);
  k_set(k, first + 1, x.high);
}

// Long division, one bit at a time, unless both operands fit a word.
static WordPair divide(KirBuilder *k, WordPair a, WordPair b) {
  Var quotient = k_variables(k, KIR_I32, 2), rest = k_variables(k, KIR_I32, 2);
  k_if(k, k_with(k, KIR_EQ, either(k, a.high, b.high), 0));
  set_pair(k, quotient, (WordPair){k_binary(k, KIR_UDIV, a.low, b.low), k_int(k, 0)});
  k_else(k);
  set_pair(k, quotient, a);
  set_pair(k, rest, constant(k, 0));
  k_for(k, k_int(k, 0), k_int(k, 64), k_int(k, 1));
  WordPair bits = get_pair(k, quotient);
  WordPair before = get_pair(k, rest), after = add(k, before, before);
  after.low = either(k, after.low, k_with(k, KIR_USHR, bits.high, 31));
  Val fits = either(k, is_negative(k, before), k_unary(k, KIR_NOT, less(k, KIR_ULT, after, b)));
  bits = add(k, bits, bits);
  set_pair(k, quotient, (WordPair){either(k, bits.low, one_if(k, fits)), bits.high});
  set_pair(k, rest, choose(k, fits, subtract(k, after, b), after));
  k_end(k);
  k_end(k);
  return get_pair(k, quotient);
}

// The float must be within the range of the integer type.
static WordPair from_float(KirBuilder *k, Val x) {
  Val size = k_unary(k, KIR_ABS, x), high = k_unary(k, KIR_FLOOR, k_mul(k, size, k_real(k, KIR_F32, 0x1p-32)));
  Val low = k_fma(k, high, k_real(k, KIR_F32, -0x1p32), size);
  WordPair whole = {k_convert(k, KIR_UCONVERT, KIR_I32, low), k_convert(k, KIR_UCONVERT, KIR_I32, high)};
  return negate_if(k, k_binary(k, KIR_LT, x, k_real(k, KIR_F32, 0)), whole);
}

// Shifts the integer into one word with a sticky bit, so that it is rounded only once.
static Val unsigned_to_float(KirBuilder *k, WordPair x) {
  Val scale = k_real(k, KIR_F32, 1);
  static const int STEPS[] = {16, 8, 4, 4};
  for (int i = 0; i < COUNT_OF(STEPS); i++) {
    int step = STEPS[i];
    Val is_wide = k_binary(k, KIR_ULT, k_int(k, (1 << (step - 4)) - 1), x.high);
    WordPair shifted = shift(k, KIR_USHR, x, k_int(k, step));
    shifted.low = either(k, shifted.low, k_with(k, KIR_UMIN, k_with(k, KIR_AND, x.low, (1 << step) - 1), 1));
    x = choose(k, is_wide, shifted, x);
    scale = k_select(k, is_wide, k_mul(k, scale, k_real(k, KIR_F32, 1 << step)), scale);
  }
  return k_mul(k, k_convert(k, KIR_UCONVERT, KIR_F32, x.low), scale);
}

static WordPair operand(const Splitter *s, int place) {
  const KirInstruction *instruction = s->rewrite.instruction;
  if (place >= instruction->operand_count) return (WordPair){0};
  return (WordPair){s->rewrite.operands[place], s->highs[instruction->operands[place]]};
}

static WordPair widen(KirBuilder *k, KirOp op, Val x) {
  if (k_type(k, x) == KIR_F32) return from_float(k, x);
  return (WordPair){x, op == KIR_CONVERT ? k_with(k, KIR_SHR, x, 31) : k_int(k, 0)};
}

static WordPair wide_result(const Splitter *s) {
  KirBuilder *k = s->rewrite.k;
  KirOp op = s->rewrite.instruction->op;
  const KirAttributes *attributes = &s->rewrite.instruction->attributes;
  WordPair a = operand(s, 0), b = operand(s, 1);
  switch (op) {
  case KIR_CONST: return constant(k, (uint64_t)attributes->bits);
  case KIR_PARAM: return s->params[attributes->param];
  case KIR_GET: return get_pair(k, s->pair_variables[attributes->variable]);
  case KIR_ADD: return add(k, a, b);
  case KIR_SUB: return subtract(k, a, b);
  case KIR_MUL: return multiply(k, a, b);
  case KIR_UDIV: return divide(k, a, b);
  case KIR_UREM: return subtract(k, a, multiply(k, divide(k, a, b), b));
  case KIR_DIV: {
    WordPair quotient = divide(k, magnitude(k, a), magnitude(k, b));
    return negate_if(k, k_binary(k, KIR_XOR, is_negative(k, a), is_negative(k, b)), quotient);
  }
  case KIR_MIN: return choose(k, less(k, KIR_LT, a, b), a, b);
  case KIR_MAX: return choose(k, less(k, KIR_LT, a, b), b, a);
  case KIR_UMIN: return choose(k, less(k, KIR_ULT, a, b), a, b);
  case KIR_UMAX: return choose(k, less(k, KIR_ULT, a, b), b, a);
  case KIR_NEG: return subtract(k, constant(k, 0), a);
  case KIR_ABS: return magnitude(k, a);
  case KIR_AND:
  case KIR_OR:
  case KIR_XOR: return (WordPair){k_binary(k, op, a.low, b.low), k_binary(k, op, a.high, b.high)};
  case KIR_NOT: return (WordPair){k_unary(k, op, a.low), k_unary(k, op, a.high)};
  case KIR_SHL:
  case KIR_SHR:
  case KIR_USHR: return shift(k, op, a, b.low);
  case KIR_SELECT: return choose(k, a.low, b, operand(s, 2));
  case KIR_JOIN_WORDS: return (WordPair){a.low, b.low};
  case KIR_CONVERT:
  case KIR_UCONVERT: return a.high ? a : widen(k, op, a.low);
  default: fail(ERROR_INTERNAL, "internal error: %s has no form in pairs of words", kir_op_info(op)->name);
  }
}

static Val narrow_result(const Splitter *s) {
  KirBuilder *k = s->rewrite.k;
  KirOp op = s->rewrite.instruction->op;
  WordPair a = operand(s, 0), b = operand(s, 1);
  if (op == KIR_EQ) return equal(k, a, b);
  if (op == KIR_NE) return k_unary(k, KIR_NOT, equal(k, a, b));
  if (op == KIR_LT || op == KIR_ULT) return less(k, op, a, b);
  if (op == KIR_LE) return k_unary(k, KIR_NOT, less(k, KIR_LT, b, a));
  CHECK(op == KIR_CONVERT || op == KIR_UCONVERT);
  if (s->rewrite.instruction->type == KIR_I32) return a.low;
  if (op == KIR_UCONVERT) return unsigned_to_float(k, a);
  Val size = unsigned_to_float(k, magnitude(k, a));
  return k_select(k, is_negative(k, a), k_unary(k, KIR_NEG, size), size);
}

static void split_instruction(Splitter *s) {
  KirRewrite *r = &s->rewrite;
  const KirInstruction *instruction = r->instruction;
  if (instruction->type == KIR_I64 || instruction->op == KIR_PARAM) {
    WordPair result = wide_result(s);
    r->values[instruction->result] = result.low;
    s->highs[instruction->result] = result.high;
  } else if (!operand(s, 0).high) {
    rewrite_keep(r);
  } else if (instruction->op == KIR_SET) {
    set_pair(r->k, s->pair_variables[instruction->attributes.variable], operand(s, 0));
  } else {
    r->values[instruction->result] = narrow_result(s);
  }
}

const KirKernel *legalize_int64(Arena *arena, const KirKernel *kernel, const Target *target) {
  Splitter s = {rewrite_begin(arena, kernel, target), NEW(arena, Val, kernel->values.count),
                NEW(arena, WordPair, kernel->params.count), NEW(arena, Var, kernel->variables.count)};
  KirBuilder *k = s.rewrite.k;
  for (int i = 0; i < kernel->params.count; i++) {
    s.params[i].low = k_param(k, KIR_I32);
    if (kernel->params.items[i] == KIR_I64) s.params[i].high = k_param(k, KIR_I32);
  }
  for (int i = 0; i < kernel->variables.count; i++)
    if (kernel->variables.items[i] == KIR_I64) s.pair_variables[i] = k_variables(k, KIR_I32, 2);
  for (int at = 0; at < kernel->code.count; at++) {
    rewrite_visit(&s.rewrite, at);
    split_instruction(&s);
  }
  return kir_finish(k);
}
