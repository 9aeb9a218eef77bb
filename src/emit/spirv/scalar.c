// Arithmetic, comparisons and conversions as SPIR-V.
#include "emit/spirv/printer.h"

enum { GLSL = 1 << 16 }; // marks a function of GLSL.std.450

// By the type of the first operand.
static const struct {
  uint32_t integer, real, boolean;
} FORMS[KIR_OP_COUNT] = {
    [KIR_ADD] = {OP_I_ADD, OP_F_ADD, 0},
    [KIR_SUB] = {OP_I_SUB, OP_F_SUB, 0},
    [KIR_MUL] = {OP_I_MUL, OP_F_MUL, 0},
    [KIR_DIV] = {OP_S_DIV, OP_F_DIV, 0},
    [KIR_UDIV] = {OP_U_DIV, 0, 0},
    [KIR_UREM] = {OP_U_MOD, 0, 0},
    [KIR_FMA] = {0, GLSL | GLSL_FMA, 0},
    [KIR_MIN] = {GLSL | GLSL_S_MIN, GLSL | GLSL_N_MIN, 0},
    [KIR_MAX] = {GLSL | GLSL_S_MAX, GLSL | GLSL_N_MAX, 0},
    [KIR_UMIN] = {GLSL | GLSL_U_MIN, 0, 0},
    [KIR_UMAX] = {GLSL | GLSL_U_MAX, 0, 0},
    [KIR_NEG] = {OP_S_NEGATE, OP_F_NEGATE, 0},
    [KIR_ABS] = {GLSL | GLSL_S_ABS, GLSL | GLSL_F_ABS, 0},
    [KIR_AND] = {OP_BITWISE_AND, 0, OP_LOGICAL_AND},
    [KIR_OR] = {OP_BITWISE_OR, 0, OP_LOGICAL_OR},
    [KIR_XOR] = {OP_BITWISE_XOR, 0, OP_LOGICAL_NOT_EQUAL},
    [KIR_NOT] = {OP_NOT, 0, OP_LOGICAL_NOT},
    [KIR_SHL] = {OP_SHIFT_LEFT_LOGICAL, 0, 0},
    [KIR_SHR] = {OP_SHIFT_RIGHT_ARITHMETIC, 0, 0},
    [KIR_USHR] = {OP_SHIFT_RIGHT_LOGICAL, 0, 0},
    [KIR_FLOOR] = {0, GLSL | GLSL_FLOOR, 0},
    [KIR_CEIL] = {0, GLSL | GLSL_CEIL, 0},
    [KIR_ROUND] = {0, GLSL | GLSL_ROUND_EVEN, 0},
    [KIR_TRUNC] = {0, GLSL | GLSL_TRUNC, 0},
    [KIR_SQRT] = {0, GLSL | GLSL_SQRT, 0},
    [KIR_FAST_EXP2] = {0, GLSL | GLSL_EXP2, 0},
    [KIR_FAST_RSQRT] = {0, GLSL | GLSL_INVERSE_SQRT, 0},
    [KIR_FAST_SIN] = {0, GLSL | GLSL_SIN, 0},
    [KIR_FAST_COS] = {0, GLSL | GLSL_COS, 0},
    [KIR_EQ] = {OP_I_EQUAL, OP_F_ORD_EQUAL, 0},
    [KIR_NE] = {OP_I_NOT_EQUAL, OP_F_UNORD_NOT_EQUAL, 0},
    [KIR_LT] = {OP_S_LESS_THAN, OP_F_ORD_LESS_THAN, 0},
    [KIR_LE] = {OP_S_LESS_THAN_EQUAL, OP_F_ORD_LESS_THAN_EQUAL, 0},
    [KIR_ULT] = {OP_U_LESS_THAN, 0, 0},
    [KIR_SELECT] = {0, 0, OP_SELECT},
    [KIR_BITCAST] = {OP_BITCAST, OP_BITCAST, 0},
};

static uint32_t conversion(KirType to, KirType from, bool is_signed) {
  if (to == from) return OP_COPY_OBJECT;
  if (kir_is_float(from)) return kir_is_float(to) ? OP_F_CONVERT : is_signed ? OP_CONVERT_F_TO_S : OP_CONVERT_F_TO_U;
  if (kir_is_float(to)) return is_signed ? OP_CONVERT_S_TO_F : OP_CONVERT_U_TO_F;
  return is_signed ? OP_S_CONVERT : OP_U_CONVERT;
}

static Id pair_type(SpirvPrinter *p, Id element) { return spirv_declare(p, OP_TYPE_VECTOR, 0, WORDS(element, 2)); }

static Id operand_pair(SpirvPrinter *p, KirType type) {
  return spirv_value(p, OP_COMPOSITE_CONSTRUCT, pair_type(p, spirv_type(p, type)),
                     WORDS(spirv_operand(p, 0), spirv_operand(p, 1)));
}

// Drivers otherwise fuse and regroup operations. Not all respect this on conversions, so kir_legalize leaves no
// narrowing that they could cancel against a widening.
static Id keep_exact(SpirvPrinter *p, Id result) {
  spirv_append(p, &p->decorations, OP_DECORATE, WORDS(result, DECORATION_NO_CONTRACTION));
  return result;
}

static Id pack_halves(SpirvPrinter *p) {
  Id singles = operand_pair(p, KIR_F32);
  return keep_exact(p, spirv_value(p, OP_F_CONVERT, pair_type(p, spirv_half_type(p)), WORDS(singles)));
}

// A NaN becomes one of the bounds.
static Id pack_finite(SpirvPrinter *p) {
  enum { LARGEST_HALVES = 0x7bff7bff };
  Id halves = pair_type(p, spirv_half_type(p)), packed = pack_halves(p);
  Id top = spirv_value(p, OP_BITCAST, halves, WORDS(spirv_word(p, LARGEST_HALVES)));
  Id bottom = spirv_value(p, OP_F_NEGATE, halves, WORDS(top));
  packed = spirv_value(p, OP_EXT_INST, halves, WORDS(p->glsl, GLSL_N_MIN, packed, top));
  return spirv_value(p, OP_EXT_INST, halves, WORDS(p->glsl, GLSL_N_MAX, packed, bottom));
}

static Id unpack_halves(SpirvPrinter *p) {
  Id singles = pair_type(p, spirv_type(p, KIR_F32)), word = spirv_operand(p, 0);
  if (p->target->lacks_float16)
    return spirv_value(p, OP_EXT_INST, singles, WORDS(p->glsl, GLSL_UNPACK_HALF_2X16, word));
  Id halves = spirv_value(p, OP_BITCAST, pair_type(p, spirv_half_type(p)), WORDS(word));
  return spirv_value(p, OP_F_CONVERT, singles, WORDS(halves));
}

static Id fma_halves(SpirvPrinter *p) {
  CHECK(p->instruction->attributes.packed.type == DT_F16);
  Id halves = pair_type(p, spirv_half_type(p)), words[5] = {p->glsl, GLSL_FMA};
  for (int i = 0; i < 3; i++) words[2 + i] = spirv_value(p, OP_BITCAST, halves, WORDS(spirv_operand(p, i)));
  return keep_exact(p, spirv_value(p, OP_EXT_INST, halves, COUNT_OF(words), words));
}

static Id whole_product(SpirvPrinter *p, Id type) {
  return spirv_value(p, OP_U_MUL_EXTENDED, spirv_declare(p, OP_TYPE_STRUCT, 0, WORDS(type, type)),
                     WORDS(spirv_operand(p, 0), spirv_operand(p, 1)));
}

static Id print_by_table(SpirvPrinter *p, Id type) {
  const KirInstruction *instruction = p->instruction;
  KirOp op = instruction->op;
  KirType from = instruction->operand_count ? p->kernel->values.items[instruction->operands[0]] : KIR_VOID;
  uint32_t form = from == KIR_BOOL ? FORMS[op].boolean : kir_is_float(from) ? FORMS[op].real : FORMS[op].integer;
  if (op == KIR_CONVERT || op == KIR_UCONVERT) form = conversion(instruction->type, from, op == KIR_CONVERT);
  if (!form)
    fail(ERROR_INTERNAL, "internal error in kernel %s: SPIR-V has no %s", p->kernel->name, kir_op_info(op)->name);
  uint32_t words[5] = {p->glsl, form & ~(uint32_t)GLSL};
  for (int i = 0; i < instruction->operand_count; i++) words[2 + i] = spirv_operand(p, i);
  Id result = form & GLSL ? spirv_value(p, OP_EXT_INST, type, 2 + instruction->operand_count, words)
                          : spirv_value(p, (SpirvOp)form, type, instruction->operand_count, words + 2);
  bool rounds = form == OP_F_CONVERT || (kir_is_float(from) && op >= KIR_ADD && op <= KIR_FMA);
  return rounds ? keep_exact(p, result) : result;
}

Id spirv_print_scalar(SpirvPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  Id type = spirv_type(p, instruction->type);
  switch (instruction->op) {
  case KIR_UMULHI: return spirv_value(p, OP_COMPOSITE_EXTRACT, type, WORDS(whole_product(p, type), 1));
  case KIR_FAST_RCP:
    return spirv_value(p, OP_F_DIV, type,
                       WORDS(spirv_constant(p, KIR_F32, kir_real_bits(KIR_F32, 1)), spirv_operand(p, 0)));
  case KIR_JOIN_WORDS: return spirv_value(p, OP_BITCAST, type, WORDS(operand_pair(p, KIR_I32)));
  case KIR_PACK_HALVES: return spirv_value(p, OP_BITCAST, type, WORDS(pack_halves(p)));
  case KIR_PACK_FINITE: return spirv_value(p, OP_BITCAST, type, WORDS(pack_finite(p)));
  case KIR_FMA_HALVES: return spirv_value(p, OP_BITCAST, type, WORDS(fma_halves(p)));
  case KIR_UNPACK_HALF:
    return spirv_value(p, OP_COMPOSITE_EXTRACT, type, WORDS(unpack_halves(p), instruction->attributes.packed.half));
  default: return print_by_table(p, type);
  }
}
