// Interval analysis of a kernel's indices, which bounds the bytes that it can touch in each buffer.
#include "kir/reach.h"

#include "kir/ops.h"

// Only KIR_I32 values, as signed numbers, and comparisons of them are followed. One that may have wrapped can be
// anything.
static const KirInterval ANY = {INT32_MIN, INT32_MAX};

typedef struct Reacher {
  const KirKernel *kernel;
  const int64_t *params;
  const KirInterval *groups;
  KirInterval *values;            // by Val
  const KirInstruction **sources; // likewise
} Reacher;

static KirInterval exactly(int64_t value) { return (KirInterval){value, value}; }
static KirInterval hull(KirInterval a, KirInterval b) { return (KirInterval){MIN(a.low, b.low), MAX(a.high, b.high)}; }

static KirInterval product(KirInterval a, KirInterval b) {
  return hull(hull(exactly(a.low * b.low), exactly(a.low * b.high)),
              hull(exactly(a.high * b.low), exactly(a.high * b.high)));
}

static KirInterval remainder_of(KirInterval a, KirInterval b) {
  if (b.low <= 0) return ANY;
  bool stays_in_period = a.low >= 0 && b.low == b.high && a.low / b.low == a.high / b.low;
  return stays_in_period ? (KirInterval){a.low % b.low, a.high % b.low} : (KirInterval){0, b.high - 1};
}

// Whether it is x - x / d * d, whose terms would each count their whole width.
static bool is_remainder(const Reacher *r, const KirInstruction *difference, KirInterval *divisor) {
  const KirInstruction *multiple = r->sources[difference->operands[1]];
  if (multiple->op != KIR_MUL && multiple->op != KIR_SHL) return false;
  const KirInstruction *quotient = r->sources[multiple->operands[0]];
  if (quotient->op != KIR_UDIV && quotient->op != KIR_USHR) return false;
  KirInterval down = r->values[quotient->operands[1]], up = r->values[multiple->operands[1]];
  if (quotient->operands[0] != difference->operands[0] || down.low != down.high || up.low != up.high) return false;
  *divisor = exactly(quotient->op == KIR_USHR ? (int64_t)1 << (down.low & 31) : down.low);
  return divisor->low == (multiple->op == KIR_SHL ? (int64_t)1 << (up.low & 31) : up.low);
}

static KirInterval of_bits(KirOp op, KirInterval a, KirInterval b) {
  if (op == KIR_AND && b.low == b.high && b.low >= 0 && !(b.low & (b.low + 1)))
    return remainder_of(a, exactly(b.low + 1));
  if (op == KIR_AND) return b.low >= 0 ? (KirInterval){0, b.high} : a.low >= 0 ? (KirInterval){0, a.high} : ANY;
  return a.low >= 0 && b.low >= 0 ? (KirInterval){0, a.high + b.high} : ANY;
}

static KirInterval of_two(const Reacher *r, const KirInstruction *instruction, KirInterval a, KirInterval b) {
  bool is_shift = b.low == b.high && b.low >= 0 && b.low < 32;
  KirInterval divisor;
  switch (instruction->op) {
  case KIR_ADD: return (KirInterval){a.low + b.low, a.high + b.high};
  case KIR_SUB:
    return is_remainder(r, instruction, &divisor) ? remainder_of(a, divisor)
                                                  : (KirInterval){a.low - b.high, a.high - b.low};
  case KIR_MUL: return product(a, b);
  case KIR_UDIV: return a.low >= 0 && b.low > 0 ? (KirInterval){a.low / b.high, a.high / b.low} : ANY;
  case KIR_UREM: return remainder_of(a, b);
  case KIR_MIN: return (KirInterval){MIN(a.low, b.low), MIN(a.high, b.high)};
  case KIR_MAX: return (KirInterval){MAX(a.low, b.low), MAX(a.high, b.high)};
  case KIR_SHL: return is_shift ? product(a, exactly((int64_t)1 << b.low)) : ANY;
  case KIR_SHR:
  case KIR_USHR: return is_shift && a.low >= 0 ? (KirInterval){a.low >> b.low, a.high >> b.low} : ANY;
  case KIR_LT: return a.high < b.low ? exactly(true) : a.low >= b.high ? exactly(false) : ANY;
  case KIR_AND:
  case KIR_OR:
  case KIR_XOR: return of_bits(instruction->op, a, b);
  default: return ANY;
  }
}

static KirInterval result_of(const Reacher *r, const KirInstruction *instruction) {
  const Val *x = instruction->operands;
  const KirAttributes *attributes = &instruction->attributes;
  switch (instruction->op) {
  case KIR_CONST: return exactly(kir_signed(KIR_I32, (uint64_t)attributes->bits));
  case KIR_PARAM: return exactly(r->params[attributes->param]);
  case KIR_THREAD: return (KirInterval){0, r->kernel->threads - 1};
  case KIR_GROUP: return r->groups[attributes->axis];
  case KIR_SELECT: return hull(r->values[x[1]], r->values[x[2]]);
  case KIR_FOR: return (KirInterval){r->values[x[0]].low, MAX(r->values[x[0]].low, r->values[x[1]].high - 1)};
  default:
    return kir_can_fold(instruction->op) && instruction->operand_count == 2
               ? of_two(r, instruction, r->values[x[0]], r->values[x[1]])
               : ANY;
  }
}

static bool is_followed(const KirKernel *kernel, const KirInstruction *i) {
  return i->result_count == 1 && (i->op == KIR_LT ? kernel->values.items[i->operands[0]] : i->type) == KIR_I32;
}

const KirInterval *kir_intervals(Arena *arena, const KirKernel *kernel, const int64_t *params,
                                 const KirInterval groups[3]) {
  Reacher r = {kernel, params, groups, NEW(arena, KirInterval, kernel->values.count),
               NEW(arena, const KirInstruction *, kernel->values.count)};
  for (const KirInstruction *i = kernel->code.items; i < kernel->code.items + kernel->code.count; i++) {
    KirInterval value = is_followed(kernel, i) ? result_of(&r, i) : ANY;
    for (int place = 0; place < i->result_count; place++) {
      r.values[i->result + place] = value.low < ANY.low || value.high > ANY.high ? ANY : value;
      r.sources[i->result + place] = i;
    }
  }
  return r.values;
}

static bool is_always(const KirInterval *values, Val condition, bool truth) {
  return condition && values[condition].low == truth && values[condition].high == truth;
}

// Notes the accesses of the block that starts at `i`, and returns its KIR_ELSE or KIR_END.
static const KirInstruction *reach_in_block(const KirInstruction *i, const KirInstruction *end, bool is_live,
                                            const KirInterval *values, KirInterval *bytes) {
  for (; i < end && i->op != KIR_ELSE && i->op != KIR_END; i++) {
    const KirAccess *access = &i->attributes.access;
    if (kir_opens_block(i->op)) {
      Val condition = i->op == KIR_IF ? i->operands[0] : 0;
      i = reach_in_block(i + 1, end, is_live && !is_always(values, condition, false), values, bytes);
      if (i->op == KIR_ELSE)
        i = reach_in_block(i + 1, end, is_live && !is_always(values, condition, true), values, bytes);
    } else if (is_live && kir_is_access(i->op) && access->buffer != KIR_SHARED &&
               !is_always(values, i->operands[1], false)) {
      KirInterval starts = product(values[i->operands[0]], exactly(access->scale));
      KirInterval touched = {starts.low + access->displacement,
                             starts.high + access->displacement + kir_access_bytes(i) - 1};
      bytes[access->buffer] = hull(bytes[access->buffer], touched);
    }
  }
  return i;
}

const KirInterval *kir_reach(Arena *arena, const KirKernel *kernel, const KirInterval *values) {
  KirInterval *bytes = NEW(arena, KirInterval, kernel->buffers.count);
  for (int i = 0; i < kernel->buffers.count; i++) bytes[i] = (KirInterval){INT64_MAX, INT64_MIN};
  reach_in_block(kernel->code.items, kernel->code.items + kernel->code.count, true, values, bytes);
  return bytes;
}
