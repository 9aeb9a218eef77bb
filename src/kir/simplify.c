// Algebraic simplification of pure instructions, with exact results only. An integer sum keeps its constant outermost,
// where an address can take it as its displacement.
#include <math.h>
#include <string.h>

#include "kir/draft.h"

// An integer or boolean instruction with two operands, of which only the second may be constant unless order matters.
typedef struct Binary {
  KirOp op;
  KirType type; // of the first operand
  Val a, b;
  bool has_constant;
  uint64_t constant;
} Binary;

static uint64_t bound_of(const KirBuilder *k, Val value) { return k->values.items[value].bound; }
static uint64_t all_ones(KirType type) { return kir_truncate(type, UINT64_MAX); }
static bool is_power_of_two(uint64_t value) { return value && !(value & (value - 1)); }

static int bit_length(uint64_t value) {
  int length = 0;
  for (; value; value >>= 1) length++;
  return length;
}

static bool constant_bits(const KirBuilder *k, Val value, uint64_t *bits) {
  if (!k_is_const(k, value, NULL)) return false;
  *bits = (uint64_t)draft_source(k, value)->attributes.bits;
  return true;
}

static Val with(KirBuilder *k, KirOp op, Val a, uint64_t b) { return k_with(k, op, a, (int64_t)b); }

// Whether `value` is op(*inner, *constant).
static bool is_with(const KirBuilder *k, Val value, KirOp op, Val *inner, uint64_t *constant) {
  const KirInstruction *source = draft_source(k, value);
  if (source->op != op || !constant_bits(k, source->operands[1], constant)) return false;
  *inner = source->operands[0];
  return true;
}

int64_t draft_split(const KirBuilder *k, Val value, Val *rest) {
  uint64_t constant = 0;
  *rest = value;
  if (constant_bits(k, value, &constant))
    *rest = 0;
  else
    is_with(k, value, KIR_ADD, rest, &constant);
  return kir_signed(k_type(k, value), constant);
}

static uint64_t binary_bound(const KirBuilder *k, const KirInstruction *instruction, uint64_t limit) {
  uint64_t a = bound_of(k, instruction->operands[0]), b = bound_of(k, instruction->operands[1]);
  bool b_is_constant = k_is_const(k, instruction->operands[1], NULL);
  switch (instruction->op) {
  case KIR_ADD: return a <= limit - b ? a + b : limit;
  case KIR_MUL: return !b || a <= limit / b ? a * b : limit;
  case KIR_UMULHI: return instruction->type == KIR_I32 ? a * b >> 32 : limit;
  case KIR_UDIV: return b_is_constant && b ? a / b : limit;
  case KIR_AND:
  case KIR_UMIN: return MIN(a, b);
  case KIR_MIN: return MAX(a, b) <= limit / 2 ? MIN(a, b) : MAX(a, b);
  case KIR_MAX:
  case KIR_UMAX: return MAX(a, b);
  case KIR_OR:
  case KIR_XOR: return a | b ? UINT64_MAX >> (64 - bit_length(a | b)) : 0;
  case KIR_USHR: return b_is_constant && b < 64 ? a >> b : a;
  default: return limit;
  }
}

uint64_t draft_bound(const KirBuilder *k, const KirInstruction *instruction) {
  uint64_t limit = all_ones(instruction->type);
  const Val *operands = instruction->operands;
  if (instruction->op == KIR_CONST) return (uint64_t)instruction->attributes.bits;
  if (!kir_is_integer(instruction->type)) return limit;
  switch (instruction->op) {
  case KIR_THREAD: return (uint64_t)k->kernel->threads - 1;
  case KIR_GROUP: return instruction->attributes.axis ? UINT16_MAX : INT32_MAX;
  case KIR_SELECT: return MAX(bound_of(k, operands[1]), bound_of(k, operands[2]));
  default: break;
  }
  return kir_can_fold(instruction->op) && instruction->operand_count == 2 ? binary_bound(k, instruction, limit) : limit;
}

static Val simplify_sum(KirBuilder *k, Binary e) {
  Val x, y;
  uint64_t first = (uint64_t)draft_split(k, e.a, &x), second = (uint64_t)draft_split(k, e.b, &y);
  uint64_t total = e.op == KIR_ADD ? first + second : first - second;
  if (e.op == KIR_SUB && x == y) return k_integer(k, e.type, (int64_t)total);
  if (!y) return !second ? e.a : first || e.op == KIR_SUB ? with(k, KIR_ADD, x, total) : 0;
  if (!x) return second ? k_sub(k, k_integer(k, e.type, (int64_t)total), y) : 0;
  return first || second ? with(k, KIR_ADD, k_binary(k, e.op, x, y), total) : 0;
}

static Val scale(KirBuilder *k, Binary e) {
  Val inner;
  uint64_t constant;
  if (e.constant <= 1) return e.constant ? e.a : e.b;
  if (is_with(k, e.a, KIR_MUL, &inner, &constant)) return with(k, KIR_MUL, inner, constant * e.constant);
  if (is_with(k, e.a, KIR_ADD, &inner, &constant)) return with(k, KIR_ADD, k_mul(k, inner, e.b), constant * e.constant);
  return 0;
}

// Multiplies by a rounded-up reciprocal, where one that fits a word is exact for every numerator within the bound.
static Val divide_short(KirBuilder *k, Val x, uint64_t divisor) {
  for (int shift = 0; shift < bit_length(divisor); shift++) {
    uint64_t power = (uint64_t)1 << (32 + shift), reciprocal = power / divisor + 1;
    if ((reciprocal * divisor - power) * bound_of(k, x) < power)
      return k_with(k, KIR_USHR, with(k, KIR_UMULHI, x, reciprocal), shift);
  }
  return 0;
}

// The reciprocal has one bit more than the type, and that bit's share is added without overflow.
static Val divide_long(KirBuilder *k, Val x, uint64_t divisor) {
  int length = bit_length(divisor);
  CHECK(length > 1);
  uint64_t remainder = ((uint64_t)2 << (length - 1)) - divisor, reciprocal = 0;
  for (int bit = 0; bit < kir_type_bits(k_type(k, x)); bit++) {
    bool fits = remainder >= divisor - remainder;
    remainder = 2 * remainder - (fits ? divisor : 0);
    reciprocal = 2 * reciprocal + fits;
  }
  Val high = with(k, KIR_UMULHI, x, reciprocal + 1);
  return k_with(k, KIR_USHR, k_add(k, k_with(k, KIR_USHR, k_sub(k, x, high), 1), high), length - 1);
}

// Whether `value` is *inner + *addend with no wrapping, and the addend is a multiple of the divisor.
static bool adds_multiple(const KirBuilder *k, Val value, uint64_t divisor, Val *inner, uint64_t *addend) {
  return is_with(k, value, KIR_ADD, inner, addend) && *addend % divisor == 0 &&
         bound_of(k, *inner) <= all_ones(k_type(k, value)) - *addend;
}

// What is known of x / divisor without dividing.
static Val known_quotient(KirBuilder *k, Val x, uint64_t divisor) {
  Val inner;
  uint64_t constant;
  KirType type = k_type(k, x);
  if (divisor == 1) return x;
  if (bound_of(k, x) < divisor) return k_integer(k, type, 0);
  if (adds_multiple(k, x, divisor, &inner, &constant))
    return with(k, KIR_ADD, with(k, KIR_UDIV, inner, divisor), constant / divisor);
  if (is_with(k, x, KIR_MUL, &inner, &constant) && constant % divisor == 0 && bound_of(k, x) < all_ones(type))
    return with(k, KIR_MUL, inner, constant / divisor);
  return 0;
}

static Val divide(KirBuilder *k, Binary e) {
  if (!e.constant) return 0;
  if (is_power_of_two(e.constant)) return k_with(k, KIR_USHR, e.a, bit_length(e.constant) - 1);
  Val quotient = known_quotient(k, e.a, e.constant);
  if (!quotient && e.type == KIR_I32 && k->target->lacks_high_product) return 0;
  if (!quotient && e.type == KIR_I32) quotient = divide_short(k, e.a, e.constant);
  return quotient ? quotient : divide_long(k, e.a, e.constant);
}

static Val take_remainder(KirBuilder *k, Binary e) {
  if (!e.constant) return 0;
  if (is_power_of_two(e.constant)) return with(k, KIR_AND, e.a, e.constant - 1);
  Val rest = k_sub(k, e.a, k_mul(k, k_binary(k, KIR_UDIV, e.a, e.b), e.b));
  DraftValue *value = &k->values.items[rest];
  value->bound = MIN(value->bound, e.constant - 1);
  return rest;
}

static Val mask_bits(KirBuilder *k, Binary e) {
  Val inner;
  uint64_t constant;
  if (!e.constant) return e.b;
  uint64_t reach = UINT64_MAX >> (64 - bit_length(e.constant));
  if (e.constant == reach && bound_of(k, e.a) <= reach) return e.a;
  if (is_with(k, e.a, KIR_AND, &inner, &constant)) return with(k, KIR_AND, inner, constant & e.constant);
  if (is_with(k, e.a, KIR_ADD, &inner, &constant) && !(constant & reach)) return k_binary(k, KIR_AND, inner, e.b);
  if (is_with(k, e.a, KIR_MUL, &inner, &constant) && !(constant & reach)) return k_integer(k, e.type, 0);
  return 0;
}

static Val shift(KirBuilder *k, Binary e) {
  if (!e.constant) return e.a;
  if (e.constant >= (uint64_t)kir_type_bits(e.type)) return 0;
  if (e.op == KIR_SHL) return with(k, KIR_MUL, e.a, (uint64_t)1 << e.constant);
  if (e.op == KIR_USHR) return known_quotient(k, e.a, (uint64_t)1 << e.constant);
  return bound_of(k, e.a) <= all_ones(e.type) / 2 ? k_binary(k, KIR_USHR, e.a, e.b) : 0;
}

static Val simplify_with_constant(KirBuilder *k, Binary e) {
  uint64_t bound = bound_of(k, e.a);
  bool is_natural = MAX(bound, e.constant) <= all_ones(e.type) / 2;
  switch (e.op) {
  case KIR_MUL: return scale(k, e);
  case KIR_DIV: return is_natural || e.constant == 1 ? divide(k, e) : 0;
  case KIR_REM: return is_natural || e.constant == 1 ? take_remainder(k, e) : 0;
  case KIR_UDIV: return divide(k, e);
  case KIR_UREM: return take_remainder(k, e);
  case KIR_AND: return mask_bits(k, e);
  case KIR_OR: return !e.constant ? e.a : e.constant == all_ones(e.type) ? e.b : 0;
  case KIR_XOR: return e.constant ? 0 : e.a;
  case KIR_SHL:
  case KIR_SHR:
  case KIR_USHR: return shift(k, e);
  case KIR_MIN: return is_natural && bound <= e.constant ? e.a : 0;
  case KIR_UMIN: return bound <= e.constant ? e.a : 0;
  case KIR_LT: return is_natural && bound < e.constant ? k_integer(k, KIR_BOOL, 1) : 0;
  case KIR_LE: return is_natural && bound <= e.constant ? k_integer(k, KIR_BOOL, 1) : 0;
  case KIR_ULT: return bound < e.constant ? k_integer(k, KIR_BOOL, 1) : 0;
  default: return 0;
  }
}

static Val simplify_integers(KirBuilder *k, Binary e) {
  if (e.type == KIR_BOOL && e.op == KIR_NE) return k_binary(k, KIR_XOR, e.a, e.b);
  if (e.type == KIR_BOOL && e.op == KIR_EQ) return k_unary(k, KIR_NOT, k_binary(k, KIR_XOR, e.a, e.b));
  if (e.op == KIR_ADD || e.op == KIR_SUB) return simplify_sum(k, e);
  if (e.has_constant) return simplify_with_constant(k, e);
  return e.a == e.b && (e.op == KIR_AND || e.op == KIR_OR || e.op == KIR_MIN || e.op == KIR_MAX) ? e.a : 0;
}

static Val simplify_reals(KirBuilder *k, Binary e) {
  if (!e.has_constant) return 0;
  double constant = kir_real(e.type, e.constant);
  int exponent;
  switch (e.op) {
  case KIR_ADD: return constant == 0 && signbit(constant) ? e.a : 0;
  case KIR_SUB: return e.constant ? 0 : e.a;
  case KIR_MUL: return constant == 1 ? e.a : 0;
  case KIR_DIV:
    if (fabs(frexp(constant, &exponent)) != 0.5 || exponent < -100 || exponent > 100) return 0;
    return k_mul(k, e.a, k_real(k, e.type, 1 / constant));
  default: return 0;
  }
}

static bool commutes(KirOp op) {
  return op == KIR_ADD || op == KIR_MUL || op == KIR_AND || op == KIR_OR || op == KIR_XOR || op == KIR_EQ ||
         op == KIR_NE || (op >= KIR_MIN && op <= KIR_UMAX);
}

static Val simplify_binary(KirBuilder *k, KirOp op, Val a, Val b) {
  Binary e = {.op = op, .type = k_type(k, a), .a = a, .b = b};
  if (commutes(op) && k_is_const(k, a, NULL)) return k_binary(k, op, b, a);
  e.has_constant = constant_bits(k, b, &e.constant);
  return kir_is_float(e.type) ? simplify_reals(k, e) : simplify_integers(k, e);
}

static Val simplify_select(KirBuilder *k, Val condition, Val a, Val b) {
  uint64_t bits;
  if (constant_bits(k, condition, &bits)) return bits ? a : b;
  if (a == b) return a;
  if (k_type(k, a) != KIR_BOOL) return 0;
  return k_binary(k, KIR_OR, k_both(k, condition, a), k_both(k, k_unary(k, KIR_NOT, condition), b));
}

static Val simplify_conversion(KirBuilder *k, KirOp op, KirType type, Val x) {
  KirType from = k_type(k, x);
  if (from == type) return x;
  if (from == KIR_BOOL) return k_select(k, x, k_integer(k, type, 1), k_integer(k, type, 0));
  if (type == KIR_BOOL) return k_with(k, KIR_NE, x, 0);
  const KirInstruction *source = draft_source(k, x);
  if (source->op != op || k_type(k, source->operands[0]) != type) return 0;
  return op == KIR_BITCAST || (type == KIR_I32 && from == KIR_I64) ? source->operands[0] : 0;
}

// The two halves of one word, packed again.
static Val simplify_packing(const KirBuilder *k, const KirInstruction *packing) {
  const KirInstruction *sources[] = {draft_source(k, packing->operands[0]), draft_source(k, packing->operands[1])};
  for (int half = 0; half < 2; half++) {
    const KirInstruction *source = sources[half];
    if (source->op != KIR_UNPACK_HALF || source->attributes.packed.half != half ||
        source->attributes.packed.type != packing->attributes.packed.type)
      return 0;
  }
  Val word = sources[0]->operands[0];
  return word == sources[1]->operands[0] && k_type(k, word) == KIR_I32 ? word : 0;
}

static Val fold_constants(KirBuilder *k, const KirInstruction *instruction) {
  uint64_t operands[3] = {0};
  for (int i = 0; i < instruction->operand_count; i++)
    if (!constant_bits(k, instruction->operands[i], &operands[i])) return 0;
  uint64_t bits = kir_fold(instruction, k_type(k, instruction->operands[0]), operands);
  return kir_emit(k, KIR_CONST, instruction->type, 1, NO_OPERANDS, ATTRIBUTES(.bits = (int64_t)bits));
}

// Ill-typed instructions are left alone, because a rewrite could hide the mismatch from the verifier.
static void check_operands(const KirBuilder *k, const KirInstruction *instruction) {
  const KirOpInfo *info = kir_op_info(instruction->op);
  CHECK((size_t)instruction->operand_count == strlen(info->operands));
  for (int i = 1; i < instruction->operand_count; i++) {
    KirType before = k_type(k, instruction->operands[i - 1]), type = k_type(k, instruction->operands[i]);
    if (info->operands[i - 1] == info->operands[i] && before != type)
      fail(ERROR_INTERNAL, "internal error in kernel %s: %s of %s and %s", k->kernel->name, info->name,
           kir_type_name(before), kir_type_name(type));
  }
}

Val draft_simplify(KirBuilder *k, const KirInstruction *instruction) {
  check_operands(k, instruction);
  KirOp op = instruction->op;
  const Val *operands = instruction->operands;
  bool converts = op >= KIR_CONVERT && op <= KIR_BITCAST;
  Val value = converts ? simplify_conversion(k, op, instruction->type, operands[0]) : 0;
  if (op == KIR_PACK_HALVES) value = simplify_packing(k, instruction);
  if (!value) value = fold_constants(k, instruction);
  if (value || op >= KIR_CONVERT) return value;
  if (op == KIR_SELECT) return simplify_select(k, operands[0], operands[1], operands[2]);
  if (op == KIR_FMA && kir_is_integer(instruction->type))
    return k_add(k, k_mul(k, operands[0], operands[1]), operands[2]);
  if (instruction->operand_count == 2) return simplify_binary(k, op, operands[0], operands[1]);
  const KirInstruction *source = draft_source(k, operands[0]);
  return source->op == op && (op == KIR_NOT || op == KIR_NEG) ? source->operands[0] : 0;
}
