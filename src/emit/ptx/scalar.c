// PTX for what one thread computes in its registers. A stated rounding mode keeps the assembler from contracting.
#include "emit/ptx/printer.h"

typedef struct ScalarPattern {
  const char *plain, *for_floats; // the second only where it differs
} ScalarPattern;

static const ScalarPattern PATTERNS[KIR_OP_COUNT] = {
    [KIR_PARAM] = {"ld.param.$B $r, [param#{param}]", NULL},
    [KIR_THREAD] = {"mov.u32 $r, %tid.x", NULL},
    [KIR_ADD] = {"add.$s $r, $0, $1", "add.rn.$s $r, $0, $1"},
    [KIR_SUB] = {"sub.$s $r, $0, $1", "sub.rn.$s $r, $0, $1"},
    [KIR_MUL] = {"mul.lo.$s $r, $0, $1", "mul.rn.$s $r, $0, $1"},
    [KIR_DIV] = {"div.$s $r, $0, $1", "div.rn.$s $r, $0, $1"},
    [KIR_UDIV] = {"div.$u $r, $0, $1", NULL},
    [KIR_REM] = {"rem.$s $r, $0, $1", NULL},
    [KIR_UREM] = {"rem.$u $r, $0, $1", NULL},
    [KIR_UMULHI] = {"mul.hi.$u $r, $0, $1", NULL},
    [KIR_FMA] = {"mad.lo.$s $r, $0, $1, $2", "fma.rn.$s $r, $0, $1, $2"},
    [KIR_MIN] = {"min.$s $r, $0, $1", NULL},
    [KIR_MAX] = {"max.$s $r, $0, $1", NULL},
    [KIR_UMIN] = {"min.$u $r, $0, $1", NULL},
    [KIR_UMAX] = {"max.$u $r, $0, $1", NULL},
    [KIR_NEG] = {"neg.$s $r, $0", NULL},
    [KIR_ABS] = {"abs.$s $r, $0", NULL},
    [KIR_AND] = {"and.$b $r, $0, $1", NULL},
    [KIR_OR] = {"or.$b $r, $0, $1", NULL},
    [KIR_XOR] = {"xor.$b $r, $0, $1", NULL},
    [KIR_NOT] = {"not.$b $r, $0", NULL},
    [KIR_SHL] = {"shl.$b $r, $0, $1", NULL},
    [KIR_SHR] = {"shr.$s $r, $0, $1", NULL},
    [KIR_USHR] = {"shr.$u $r, $0, $1", NULL},
    [KIR_FLOOR] = {"cvt.rmi.$s.$s $r, $0", NULL},
    [KIR_CEIL] = {"cvt.rpi.$s.$s $r, $0", NULL},
    [KIR_ROUND] = {"cvt.rni.$s.$s $r, $0", NULL},
    [KIR_TRUNC] = {"cvt.rzi.$s.$s $r, $0", NULL},
    [KIR_SQRT] = {"sqrt.rn.$s $r, $0", NULL},
    [KIR_FAST_EXP2] = {"ex2.approx.ftz.f32 $r, $0", NULL},
    [KIR_FAST_RCP] = {"rcp.approx.ftz.f32 $r, $0", NULL},
    [KIR_FAST_RSQRT] = {"rsqrt.approx.ftz.f32 $r, $0", NULL},
    [KIR_FAST_SIN] = {"sin.approx.ftz.f32 $r, $0", NULL},
    [KIR_FAST_COS] = {"cos.approx.ftz.f32 $r, $0", NULL},
    [KIR_FAST_TANH] = {"tanh.approx.f32 $r, $0", NULL},
    [KIR_EQ] = {"setp.eq.$s $r, $0, $1", NULL},
    [KIR_NE] = {"setp.ne.$s $r, $0, $1", "setp.neu.$s $r, $0, $1"},
    [KIR_LT] = {"setp.lt.$s $r, $0, $1", NULL},
    [KIR_LE] = {"setp.le.$s $r, $0, $1", NULL},
    [KIR_ULT] = {"setp.lt.$u $r, $0, $1", NULL},
    [KIR_SELECT] = {"selp.$B $r, $1, $2, $0", NULL},
    [KIR_BITCAST] = {"mov.$B $r, $0", NULL},
    [KIR_AND_OR] = {"lop3.b32 $r, $0, $1, $2, 0xea", NULL},
    [KIR_JOIN_WORDS] = {"mov.b64 $r, {$0, $1}", NULL},
    [KIR_GET] = {"mov.$B $r, %v#{variable}", NULL},
    [KIR_SET] = {"mov.$b %v#{variable}, $0", NULL},
};

static KirType first_type(const PtxPrinter *p) {
  return p->instruction->operand_count ? p->kernel->values.items[p->instruction->operands[0]] : KIR_VOID;
}

static void print_nan_extreme(PtxPrinter *p) {
  const char *name = p->instruction->op == KIR_NAN_MIN ? "min" : "max";
  if (p->instruction->type == KIR_F32 && p->target->architecture >= 80)
    ptx_emit(p, "$?.NaN.f32 $r, $0, $1", name);
  else
    ptx_emit(p, "$?.$s $r, $0, $1; setp.nan.$s %q, $0, $1; selp.$b $r, $?, $r, %q", name,
             p->instruction->type == KIR_F32 ? "0x7fffffff" : "0x7fffffffffffffff");
}

static void print_conversion(PtxPrinter *p) {
  KirType from = first_type(p), to = p->instruction->type;
  const char *rounding = !kir_is_float(to)                  ? (kir_is_float(from) ? ".rzi" : "")
                         : from == KIR_F32 && to == KIR_F64 ? ""
                                                            : ".rn";
  ptx_emit(p, p->instruction->op == KIR_CONVERT ? "cvt$?.$S.$s $r, $0" : "cvt$?.$U.$u $r, $0", rounding);
  // The hardware gives 0 for NaN only where both types have 32 bits.
  if (kir_is_float(from) && kir_is_integer(to) && (from == KIR_F64 || to == KIR_I64))
    ptx_emit(p, "setp.nan.$s %q, $0, $0; selp.$B $r, 0, $r, %q");
}

// Leaves the bfloat16 in the upper half of `result`.
static void round_to_bf16(PtxPrinter *p, const char *result, Val value) {
  const char *x = ptx_register(p, value);
  ptx_emit(p, "bfe.u32 $r, $?, 16, 1; add.u32 $r, $r, $?; add.u32 $r, $r, 0x7fff", x, x);
  ptx_emit(p, "setp.nan.f32 %q, $?, $?; selp.b32 $?, 0x7fff0000, $r, %q", x, x, result);
}

static void print_pack(PtxPrinter *p) {
  bool is_f16 = p->instruction->attributes.packed.type == DT_F16;
  if (p->target->has_bf16) {
    ptx_emit(p, "cvt.rn.$?x2.f32 $r, $1, $0", is_f16 ? "f16" : "bf16");
  } else if (is_f16) {
    ptx_emit(p, "cvt.rn.f16.f32 %h0, $0; cvt.rn.f16.f32 %h1, $1; mov.b32 $r, {%h0, %h1}");
  } else {
    round_to_bf16(p, "%t0", p->instruction->operands[0]);
    round_to_bf16(p, "%t1", p->instruction->operands[1]);
    ptx_emit(p, "prmt.b32 $r, %t0, %t1, 0x7632");
  }
}

// satfinite needs PTX 8.1, which only the drivers of Hopper and later are sure to take.
static void print_finite_pack(PtxPrinter *p) {
  if (p->target->architecture >= 90) {
    ptx_emit(p, "cvt.rn.satfinite.f16x2.f32 $r, $1, $0");
    return;
  }
  ptx_emit(p, "cvt.rn.f16x2.f32 $r, $1, $0; mov.b32 %t0, 0x7bff7bff; min.NaN.f16x2 $r, $r, %t0");
  ptx_emit(p, "mov.b32 %t0, 0xfbfffbff; max.NaN.f16x2 $r, $r, %t0");
}

static const char *unpack_pattern(const KirAttributes *attributes) {
  if (attributes->packed.type == DT_F16) return "mov.b32 {%h0, %h1}, $0; cvt.f32.f16 $r, %h#{packed.half}";
  return attributes->packed.half ? "and.b32 $r, $0, 0xffff0000" : "shl.b32 $r, $0, 16";
}

static void print_pack_bytes(PtxPrinter *p) {
  enum { FLOAT8_PTX_VERSION = 81 };
  DType type = p->instruction->attributes.packed.type;
  if (!dtype_is_float8(type)) {
    ptx_emit(p, "cvt.rni.s32.f32 %t0, $0; cvt.rni.s32.f32 %t1, $1; cvt.pack.sat.$?.s32.b32 $r, %t1, %t0, $2",
             ptx_element_name(type));
    return;
  }
  p->least_version = MAX(p->least_version, FLOAT8_PTX_VERSION);
  ptx_emit(p, "cvt.rn.satfinite.$?x2.f32 %h0, $1, $0; cvt.u16.u32 %h1, $2; mov.b32 $r, {%h0, %h1}",
           ptx_element_name(type));
}

bool ptx_print_scalar(PtxPrinter *p) {
  static const char *const AXES[] = {"x", "y", "z"};
  const KirInstruction *instruction = p->instruction;
  const KirAttributes *attributes = &instruction->attributes;
  ScalarPattern pattern = PATTERNS[instruction->op];
  switch (instruction->op) {
  case KIR_CONST:
    ptx_emit(p, "mov.$B $r, $?", arena_printf(p->arena, "0x%llx", (unsigned long long)attributes->bits));
    break;
  case KIR_GROUP: ptx_emit(p, "mov.u32 $r, %ctaid.$?", AXES[attributes->axis]); break;
  case KIR_CLOCK: ptx_emit(p, "mov.u32 $r, %globaltimer_lo"); break;
  case KIR_NAN_MIN:
  case KIR_NAN_MAX: print_nan_extreme(p); break;
  case KIR_CLAMP_ABS:
    ptx_emit(p, p->target->architecture >= 86 ? "min.xorsign.abs.f32 $r, $0, $1"
                                              : "neg.f32 $r, $1; max.f32 $r, $r, $0; min.f32 $r, $r, $1");
    break;
  case KIR_CONVERT:
  case KIR_UCONVERT: print_conversion(p); break;
  case KIR_PACK_HALVES: print_pack(p); break;
  case KIR_PACK_FINITE: print_finite_pack(p); break;
  case KIR_PACK_BYTES: print_pack_bytes(p); break;
  case KIR_FMA_HALVES:
    ptx_emit(p, "fma.rn.$?x2 $r, $0, $1, $2", attributes->packed.type == DT_F16 ? "f16" : "bf16");
    break;
  case KIR_PERMUTE_BYTES: // spelt as a move, a doubled half costs nothing in the instruction that uses it
    ptx_emit(p, attributes->selector == 0x1010   ? "mov.b32 {%h0, %h1}, $0; mov.b32 $r, {%h0, %h0}"
                : attributes->selector == 0x3232 ? "mov.b32 {%h0, %h1}, $0; mov.b32 $r, {%h1, %h1}"
                                                 : "prmt.b32 $r, $0, $1, #{selector}");
    break;
  case KIR_UNPACK_HALF: ptx_emit(p, unpack_pattern(attributes)); break;
  default:
    if (!pattern.plain) return false;
    ptx_emit(p, pattern.for_floats && kir_is_float(first_type(p)) ? pattern.for_floats : pattern.plain);
  }
  return true;
}
