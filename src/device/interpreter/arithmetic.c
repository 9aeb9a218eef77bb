// Pure instructions. kir_fold defines them; the common ones have loops over all lanes that give the same results.
#include <math.h>

#include "device/interpreter/machine.h"
#include "kir/ops.h"

#define ON_LANES(field, value)                                                                                         \
  EACH_LANE(i) to->field[i] = (value);                                                                                 \
  return true
#define WHETHER(condition) (0U - (uint32_t)(condition))

// Integers, booleans, and operations that only move bits.
VECTORIZED static bool on_words(KirOp op, Register *restrict to, const Register *restrict a, const Register *restrict b,
                                const Register *restrict c) {
  switch (op) {
  case KIR_ADD: ON_LANES(u32, a->u32[i] + b->u32[i]);
  case KIR_SUB: ON_LANES(u32, a->u32[i] - b->u32[i]);
  case KIR_MUL: ON_LANES(u32, a->u32[i] * b->u32[i]);
  case KIR_FMA: ON_LANES(u32, a->u32[i] * b->u32[i] + c->u32[i]);
  case KIR_UMULHI: ON_LANES(u32, (uint32_t)((uint64_t)a->u32[i] * b->u32[i] >> 32));
  case KIR_UDIV: ON_LANES(u32, b->u32[i] ? a->u32[i] / b->u32[i] : UINT32_MAX);
  case KIR_MIN: ON_LANES(i32, MIN(a->i32[i], b->i32[i]));
  case KIR_MAX: ON_LANES(i32, MAX(a->i32[i], b->i32[i]));
  case KIR_UMIN: ON_LANES(u32, MIN(a->u32[i], b->u32[i]));
  case KIR_AND: ON_LANES(u32, a->u32[i] & b->u32[i]);
  case KIR_OR: ON_LANES(u32, a->u32[i] | b->u32[i]);
  case KIR_AND_OR: ON_LANES(u32, (a->u32[i] & b->u32[i]) | c->u32[i]);
  case KIR_XOR: ON_LANES(u32, a->u32[i] ^ b->u32[i]);
  case KIR_NOT: ON_LANES(u32, ~a->u32[i]);
  case KIR_SHL: ON_LANES(u32, a->u32[i] << (b->u32[i] & 31U));
  case KIR_SHR: ON_LANES(i32, a->i32[i] >> (b->u32[i] & 31U));
  case KIR_USHR: ON_LANES(u32, a->u32[i] >> (b->u32[i] & 31U));
  case KIR_EQ: ON_LANES(u32, WHETHER(a->u32[i] == b->u32[i]));
  case KIR_NE: ON_LANES(u32, WHETHER(a->u32[i] != b->u32[i]));
  case KIR_LT: ON_LANES(u32, WHETHER(a->i32[i] < b->i32[i]));
  case KIR_LE: ON_LANES(u32, WHETHER(a->i32[i] <= b->i32[i]));
  case KIR_ULT: ON_LANES(u32, WHETHER(a->u32[i] < b->u32[i]));
  case KIR_SELECT: ON_LANES(u32, (a->u32[i] & b->u32[i]) | (~a->u32[i] & c->u32[i]));
  case KIR_BITCAST: ON_LANES(u32, a->u32[i]);
  default: return false;
  }
}

VECTORIZED static bool on_floats(KirOp op, Register *restrict to, const Register *restrict a,
                                 const Register *restrict b, const Register *restrict c) {
  switch (op) {
  case KIR_ADD: ON_LANES(f32, a->f32[i] + b->f32[i]);
  case KIR_SUB: ON_LANES(f32, a->f32[i] - b->f32[i]);
  case KIR_MUL: ON_LANES(f32, a->f32[i] * b->f32[i]);
  case KIR_DIV: ON_LANES(f32, a->f32[i] / b->f32[i]);
  case KIR_FMA: ON_LANES(f32, fmaf(a->f32[i], b->f32[i], c->f32[i]));
  case KIR_NEG: ON_LANES(f32, -a->f32[i]);
  case KIR_CLAMP_ABS: ON_LANES(f32, copysignf(fminf(fabsf(a->f32[i]), b->f32[i]), a->f32[i]));
  case KIR_ABS: ON_LANES(f32, fabsf(a->f32[i]));
  case KIR_EQ: ON_LANES(u32, WHETHER(a->f32[i] == b->f32[i]));
  case KIR_NE: ON_LANES(u32, WHETHER(a->f32[i] != b->f32[i]));
  case KIR_LT: ON_LANES(u32, WHETHER(a->f32[i] < b->f32[i]));
  case KIR_LE: ON_LANES(u32, WHETHER(a->f32[i] <= b->f32[i]));
  case KIR_BITCAST: ON_LANES(u32, a->u32[i]);
  default: return false;
  }
}

static void fold_lanes(const Warp *warp, const KirInstruction *in, const Register *const *sources) {
  const KirType *types = warp->routine->kernel->values.items;
  Register *to = result(warp, in, 0);
  EACH_LANE_IN(lane, warp->now.active) {
    uint64_t bits[3] = {0};
    for (int i = 0; i < in->operand_count; i++)
      bits[i] = kir_type_bits(types[in->operands[i]]) == 64 ? sources[i]->u64[lane] : sources[i]->u32[lane];
    uint64_t value = kir_fold(in, types[in->operands[0]], bits);
    if (kir_type_bits(in->type) == 64)
      to->u64[lane] = value;
    else
      to->u32[lane] = in->type == KIR_BOOL ? WHETHER(value) : (uint32_t)value;
  }
}

void execute_arithmetic(const Warp *warp, const KirInstruction *in) {
  CHECK(kir_can_fold(in->op) && in->operand_count <= 3);
  const Register *sources[3];
  for (int i = 0; i < 3; i++) sources[i] = operand(warp, in, i < in->operand_count ? i : 0);
  KirType from = warp->routine->kernel->values.items[in->operands[0]];
  if (kir_type_bits(from) < 64 && kir_type_bits(in->type) < 64 &&
      (from == KIR_F32 ? on_floats : on_words)(in->op, result(warp, in, 0), sources[0], sources[1], sources[2]))
    return;
  fold_lanes(warp, in, sources);
}
