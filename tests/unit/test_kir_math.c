// The mathematical functions, run in the interpreter, against the C library.
#include <float.h>
#include <math.h>

#include "kir/legalize.h"
#include "kir/math.h"
#include "kir/rewrite.h"
#include "rigs/interpreter_rig.h"

enum { THREADS = 256, CASES = 64 * THREADS };

typedef struct Function {
  const char *name;
  Val (*unary)(KirBuilder *k, Val x);
  double (*unary_reference)(double x);
  Val (*binary)(KirBuilder *k, Val x, Val y);
  double (*binary_reference)(double x, double y);
  double ulps; // allowed in KIR_F32; none means exact in both types
  bool flushes;
} Function;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double divide(double x, double y) { return x / y; }
static Val build_quotient(KirBuilder *k, Val x, Val y) { return k_binary(k, KIR_DIV, x, y); }
static Val build_root(KirBuilder *k, Val x) { return k_unary(k, KIR_SQRT, x); }

static double uniform(uint64_t *state) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (double)(*state >> 11) * 0x1p-52 - 1;
}

// Every pair of special values, then numbers of several scales, then of any exponent.
static double sample(KirType type, int index, int operand, uint64_t *state) {
  static const double SPECIAL[] = {
      0,       -0.0,     1,       -1,    2,      -2,     3,       -3,   0.5,  -0.5,  INFINITY, -INFINITY,       NAN,
      FLT_MAX, -FLT_MAX, FLT_MIN, 1e-42, -1e-42, 1e-310, DBL_MAX, 88.7, -100, 709.7, -740,     3.14159265358979};
  static const double SCALES[] = {0.01, 1, 2, 6, 30, 100, 1e5};
  int count = COUNT_OF(SPECIAL), kind = index % (COUNT_OF(SCALES) + 2);
  if (index < count * count) return SPECIAL[operand ? index / count : index % count];
  double value = uniform(state);
  if (kind < COUNT_OF(SCALES)) return value * SCALES[operand ? index % 5 : kind];
  return ldexp(value, (int)(uniform(state) * (type == KIR_F32 ? 140 : 1050)));
}

static Val load_real(Rig *rig, KirType type, KirAddress address) {
  Val word = k_load(rig->k, address, 8, 0);
  return k_convert(rig->k, KIR_BITCAST, type,
                   type == KIR_F32 ? word : k_binary(rig->k, KIR_JOIN_WORDS, word, word + 1));
}

static void build(Rig *rig, const Function *function, KirType type) {
  KirBuilder *k = rig->k;
  Val index = k_add(k, k_times(k, k_group(k, 0), THREADS), rig->thread);
  Val x = load_real(rig, type, (KirAddress){INPUT, index, 16, 0});
  Val y = load_real(rig, type, (KirAddress){INPUT, index, 16, 8});
  Val result = function->unary ? function->unary(k, x) : function->binary(k, x, y);
  Val bits = k_convert(k, KIR_BITCAST, type == KIR_F32 ? KIR_I32 : KIR_I64, result);
  bits = k_convert(k, KIR_UCONVERT, KIR_I64, bits);
  Val low = k_convert(k, KIR_CONVERT, KIR_I32, bits),
      high = k_convert(k, KIR_CONVERT, KIR_I32, k_with(k, KIR_USHR, bits, 32));
  k_store(k, (KirAddress){OUTPUT, index, 8, 0}, 8, (Val[]){low, high}, 0);
}

static bool is_close(const Function *function, KirType type, double found, double exact) {
  double rounded = kir_real(type, kir_real_bits(type, exact)), error = fabs(found - exact);
  if (isnan(exact) || isnan(found)) return isnan(exact) && isnan(found);
  if (!signbit(found) != !signbit(exact)) return false;
  if (found == rounded || !function->ulps) return found == rounded;
  if (type == KIR_F64) return error <= 1e-13 * fabs(exact) + 4 * DBL_TRUE_MIN;
  if (function->flushes && fabs(exact) < FLT_MIN) return error < FLT_MIN;
  return error <= function->ulps * ldexp(1, MAX(ilogb(exact), FLT_MIN_EXP - 1) - 23);
}

static Val is_ordinary(KirBuilder *k, Val x) {
  Val size = k_unary(k, KIR_ABS, x);
  return k_both(k, k_binary(k, KIR_LT, k_real(k, KIR_F32, 0x1p-80), size),
                k_binary(k, KIR_LT, size, k_real(k, KIR_F32, 0x1p120)));
}

// One ulp off, unless a number is extreme.
static Val roughen(const KirRewrite *r) {
  KirBuilder *k = r->k;
  const Val *x = r->operands;
  Val exact = r->instruction->op == KIR_DIV ? build_quotient(k, x[0], x[1]) : build_root(k, x[0]);
  Val applies = is_ordinary(k, exact);
  for (int i = 0; i < r->instruction->operand_count; i++) applies = k_both(k, applies, is_ordinary(k, x[i]));
  Val bits = k_with(k, KIR_XOR, k_convert(k, KIR_BITCAST, KIR_I32, exact), 1);
  return k_select(k, applies, k_convert(k, KIR_BITCAST, KIR_F32, bits), exact);
}

// What Vulkan and WebGPU allow a driver: a multiply-add rounds twice, and quotients and roots are inexact.
static const KirKernel *degrade(Rig *rig, const KirKernel *kernel) {
  KirRewrite r = rewrite_begin(rig->arena, kernel, &rig->target);
  for (int at = 0; at < kernel->code.count; at++) {
    rewrite_visit(&r, at);
    KirOp op = r.instruction->op;
    if (op == KIR_FMA)
      r.values[r.instruction->result] = k_add(r.k, k_mul(r.k, r.operands[0], r.operands[1]), r.operands[2]);
    else if ((op == KIR_DIV || op == KIR_SQRT) && r.instruction->type == KIR_F32)
      r.values[r.instruction->result] = roughen(&r);
    else
      rewrite_keep(&r);
  }
  return kir_finish(r.k);
}

static void check(Arena *arena, const Function *function, KirType type, const char *target) {
  Rig *rig = rig_create(arena, target, THREADS, CASES / THREADS, CASES * 16, CASES * 8);
  uint64_t *inputs = (uint64_t *)rig->regions[INPUT].data, *outputs = (uint64_t *)rig->regions[OUTPUT].data, state = 1;
  for (int i = 0; i < 2 * CASES; i++) inputs[i] = kir_real_bits(type, sample(type, i / 2, i % 2, &state));
  build(rig, function, type);
  if (rig->target.is_portable) {
    const KirKernel *legal = kir_legalize(arena, kir_finish(rig->k), &rig->target);
    rig->dispatch.routine = routine_prepare(arena, degrade(rig, legal), &rig->target);
  }
  rig_dispatch(rig);
  for (size_t i = 0; i < CASES; i++) {
    double x = kir_real(type, inputs[2 * i]), y = kir_real(type, inputs[2 * i + 1]), found = kir_real(type, outputs[i]);
    double exact = function->unary ? function->unary_reference(x) : function->binary_reference(x, y);
    if (!is_close(function, type, found, exact))
      fail(ERROR_INTERNAL, "%s %s(%.17g, %.17g) gave %.17g, not %.17g", kir_type_name(type), function->name, x, y,
           found, exact);
  }
}

static void check_all(Arena *arena, KirType type, const char *target) {
  static const Function FUNCTIONS[] = {
      {"exp", k_exp, exp, NULL, NULL, 2, false},
      {"log", k_log, log, NULL, NULL, 1, false},
      {"sin", k_sin, sin, NULL, NULL, 3, false},
      {"cos", k_cos, cos, NULL, NULL, 3, false},
      {"tanh", k_tanh, tanh, NULL, NULL, 2, false},
      {"erf", k_erf, erf, NULL, NULL, 2, false},
      {"sigmoid", k_sigmoid, sigmoid, NULL, NULL, 3, true},
      {"fmod", NULL, NULL, k_fmod, fmod, 0, false},
      {"pow", NULL, NULL, k_pow, pow, 4, false},
      {"divide", NULL, NULL, build_quotient, divide, 0.501, false},
      {"sqrt", build_root, sqrt, NULL, NULL, 0.501, false},
  };
  for (int i = 0; i < COUNT_OF(FUNCTIONS); i++) check(arena, &FUNCTIONS[i], type, target);
}

static void single_precision(Arena *arena) { check_all(arena, KIR_F32, "sm_86"); }
static void double_precision(Arena *arena) { check_all(arena, KIR_F64, "sm_86"); }
static void single_precision_without_fused_products(Arena *arena) { check_all(arena, KIR_F32, "plain_32"); }
static void double_precision_without_fused_products(Arena *arena) { check_all(arena, KIR_F64, "plain_32"); }

UNIT_MAIN(TEST(single_precision), TEST(double_precision), TEST(single_precision_without_fused_products),
          TEST(double_precision_without_fused_products))
