// The table of kernel operations.
#include "kir/ops.h"

#include <string.h>

enum {
  SINGLE = 1 << KIR_F32,
  FLOATS = SINGLE | 1 << KIR_F64,
  INTEGERS = 1 << KIR_I32 | 1 << KIR_I64,
  NUMBERS = FLOATS | INTEGERS,
  LOGICAL = INTEGERS | 1 << KIR_BOOL,
  WORDS = SINGLE | 1 << KIR_I32,
  ALL = NUMBERS | LOGICAL,
};

#define PURE KIR_PURE, KIR_NEEDS_NOTHING
#define READS KIR_READS, KIR_NEEDS_NOTHING
#define EFFECT KIR_EFFECT, KIR_NEEDS_NOTHING
#define ASYNC KIR_EFFECT, KIR_NEEDS_CP_ASYNC
#define DEPENDENT KIR_EFFECT, KIR_NEEDS_DEPENDENT_LAUNCH
#define MBARRIER KIR_EFFECT, KIR_NEEDS_MBARRIERS
#define TMA KIR_EFFECT, KIR_NEEDS_TMA
#define WARPGROUP KIR_EFFECT, KIR_NEEDS_WGMMA
#define CLUSTER KIR_EFFECT, KIR_NEEDS_CLUSTERS
#define TEAM KIR_EFFECT, KIR_NEEDS_TEAMS
#define COOPERATIVE KIR_EFFECT, KIR_NEEDS_SUBGROUP_COOPMAT
#define GROUP_WIDE KIR_EFFECT, KIR_NEEDS_WORKGROUP_COOPMAT

static const KirOpInfo OPS[KIR_OP_COUNT] = {
    [KIR_CONST] = {"const", PURE, "", 'T', ALL},
    [KIR_PARAM] = {"param", PURE, "", 'T', INTEGERS},
    [KIR_THREAD] = {"thread", PURE, "", 'i', 0},
    [KIR_GROUP] = {"group", PURE, "", 'i', 0},
    [KIR_SCHEDULE_FENCE] = {"schedule_fence", KIR_EFFECT, KIR_NEEDS_NOTHING, "", '-', 0},
    [KIR_CLOCK] = {"clock", KIR_READS, KIR_NEEDS_NOTHING, "", 'i', 0},
    [KIR_ADD] = {"add", PURE, "TT", 'T', NUMBERS},
    [KIR_SUB] = {"sub", PURE, "TT", 'T', NUMBERS},
    [KIR_MUL] = {"mul", PURE, "TT", 'T', NUMBERS},
    [KIR_DIV] = {"div", PURE, "TT", 'T', NUMBERS},
    [KIR_UDIV] = {"udiv", PURE, "TT", 'T', INTEGERS},
    [KIR_REM] = {"rem", PURE, "TT", 'T', INTEGERS},
    [KIR_UREM] = {"urem", PURE, "TT", 'T', INTEGERS},
    [KIR_UMULHI] = {"umulhi", PURE, "TT", 'T', INTEGERS},
    [KIR_FMA] = {"fma", PURE, "TTT", 'T', NUMBERS},
    [KIR_MIN] = {"min", PURE, "TT", 'T', NUMBERS},
    [KIR_MAX] = {"max", PURE, "TT", 'T', NUMBERS},
    [KIR_NAN_MIN] = {"nan_min", PURE, "TT", 'T', FLOATS},
    [KIR_NAN_MAX] = {"nan_max", PURE, "TT", 'T', FLOATS},
    [KIR_CLAMP_ABS] = {"clamp_abs", KIR_PURE, KIR_NEEDS_TENSOR_CORES, "TT", 'T', SINGLE},
    [KIR_UMIN] = {"umin", PURE, "TT", 'T', INTEGERS},
    [KIR_UMAX] = {"umax", PURE, "TT", 'T', INTEGERS},
    [KIR_NEG] = {"neg", PURE, "T", 'T', NUMBERS},
    [KIR_ABS] = {"abs", PURE, "T", 'T', NUMBERS},
    [KIR_AND] = {"and", PURE, "TT", 'T', LOGICAL},
    [KIR_OR] = {"or", PURE, "TT", 'T', LOGICAL},
    [KIR_XOR] = {"xor", PURE, "TT", 'T', LOGICAL},
    [KIR_NOT] = {"not", PURE, "T", 'T', LOGICAL},
    [KIR_SHL] = {"shl", PURE, "Ti", 'T', INTEGERS},
    [KIR_SHR] = {"shr", PURE, "Ti", 'T', INTEGERS},
    [KIR_USHR] = {"ushr", PURE, "Ti", 'T', INTEGERS},
    [KIR_FLOOR] = {"floor", PURE, "T", 'T', FLOATS},
    [KIR_CEIL] = {"ceil", PURE, "T", 'T', FLOATS},
    [KIR_ROUND] = {"round", PURE, "T", 'T', FLOATS},
    [KIR_TRUNC] = {"trunc", PURE, "T", 'T', FLOATS},
    [KIR_SQRT] = {"sqrt", PURE, "T", 'T', FLOATS},
    [KIR_FAST_EXP2] = {"fast_exp2", PURE, "T", 'T', SINGLE},
    [KIR_FAST_RCP] = {"fast_rcp", PURE, "T", 'T', SINGLE},
    [KIR_FAST_RSQRT] = {"fast_rsqrt", PURE, "T", 'T', SINGLE},
    [KIR_FAST_SIN] = {"fast_sin", KIR_PURE, KIR_NEEDS_FRAGMENTS, "T", 'T', SINGLE},
    [KIR_FAST_COS] = {"fast_cos", KIR_PURE, KIR_NEEDS_FRAGMENTS, "T", 'T', SINGLE},
    [KIR_FAST_TANH] = {"fast_tanh", KIR_PURE, KIR_NEEDS_TENSOR_CORES, "T", 'T', SINGLE},
    [KIR_EQ] = {"eq", PURE, "TT", 'b', NUMBERS},
    [KIR_NE] = {"ne", PURE, "TT", 'b', NUMBERS},
    [KIR_LT] = {"lt", PURE, "TT", 'b', NUMBERS},
    [KIR_LE] = {"le", PURE, "TT", 'b', NUMBERS},
    [KIR_ULT] = {"ult", PURE, "TT", 'b', INTEGERS},
    [KIR_SELECT] = {"select", PURE, "bTT", 'T', NUMBERS},
    [KIR_CONVERT] = {"convert", PURE, "a", 'T', NUMBERS},
    [KIR_UCONVERT] = {"uconvert", PURE, "a", 'T', NUMBERS},
    [KIR_BITCAST] = {"bitcast", PURE, "a", 'T', NUMBERS},
    [KIR_PACK_FINITE] = {"pack_finite", KIR_PURE, KIR_NEEDS_SPLITS, "ff", 'i', 0},
    [KIR_PACK_HALVES] = {"pack_halves", PURE, "ff", 'i', 0},
    [KIR_UNPACK_HALF] = {"unpack_half", PURE, "w", 'f', 0},
    [KIR_PACK_BYTES] = {"pack_bytes", KIR_PURE, KIR_NEEDS_TENSOR_CORES, "ffw", 'i', 0},
    [KIR_FMA_HALVES] = {"fma_halves", KIR_PURE, KIR_NEEDS_HALF_ARITHMETIC, "www", 'i', 0},
    [KIR_AND_OR] = {"and_or", PURE, "www", 'i', 0},
    [KIR_PERMUTE_BYTES] = {"permute_bytes", PURE, "ww", 'i', 0},
    [KIR_JOIN_WORDS] = {"join_words", PURE, "ww", 'l', 0},
    [KIR_GET] = {"get", READS, "", 'T', ALL},
    [KIR_SET] = {"set", EFFECT, "T", '-', ALL},
    [KIR_FOR] = {"for", EFFECT, "TTT", 'T', INTEGERS},
    [KIR_IF] = {"if", EFFECT, "b", '-', 0},
    [KIR_ELSE] = {"else", EFFECT, "", '-', 0},
    [KIR_END] = {"end", EFFECT, "", '-', 0},
    [KIR_LOAD] = {"load", READS, "im", 'i', 0},
    [KIR_STORE] = {"store", EFFECT, "im*", '-', 0},
    [KIR_ATOMIC] = {"atomic", EFFECT, "imi", 'i', 0},
    [KIR_PREFETCH] = {"prefetch", EFFECT, "im", '-', 0},
    [KIR_FENCE] = {"fence", EFFECT, "", '-', 0},
    [KIR_BARRIER] = {"barrier", EFFECT, "", '-', 0},
    [KIR_NAMED_BARRIER] = {"named_barrier", EFFECT, "i", '-', 0},
    [KIR_SUBGROUP_BARRIER] = {"subgroup_barrier", EFFECT, "", '-', 0},
    [KIR_SHUFFLE_XOR] = {"shuffle_xor", READS, "T", 'T', WORDS},
    [KIR_SHUFFLE] = {"shuffle", READS, "Ti", 'T', WORDS},
    [KIR_ANY] = {"any", KIR_READS, KIR_NEEDS_TENSOR_CORES, "b", 'b', 0},
    [KIR_COPY_ASYNC] = {"copy_async", ASYNC, "imi", '-', 0},
    [KIR_COPY_COMMIT] = {"copy_commit", ASYNC, "", '-', 0},
    [KIR_COPY_WAIT] = {"copy_wait", ASYNC, "", '-', 0},
    [KIR_LDMATRIX] = {"ldmatrix", KIR_READS, KIR_NEEDS_FRAGMENTS, "i", 'i', 0},
    [KIR_MMA] = {"mma", KIR_EFFECT, KIR_NEEDS_FRAGMENTS, "*", '-', 0},
    [KIR_LAUNCH_WAIT] = {"launch_wait", KIR_EFFECT, KIR_NEEDS_OVERLAP, "", '-', 0},
    [KIR_LAUNCH_TRIGGER] = {"launch_trigger", DEPENDENT, "", '-', 0},
    [KIR_MBARRIER_INIT] = {"mbarrier_init", MBARRIER, "i", '-', 0},
    [KIR_MBARRIER_ARRIVE] = {"mbarrier_arrive", MBARRIER, "ioo", '-', 0},
    [KIR_MBARRIER_WAIT] = {"mbarrier_wait", MBARRIER, "ii", '-', 0},
    [KIR_ASYNC_FENCE] = {"async_fence", TMA, "", '-', 0},
    [KIR_TMA_PREFETCH] = {"tma_prefetch", TMA, "", '-', 0},
    [KIR_TMA_LOAD] = {"tma_load", TMA, "ii*", '-', 0},
    [KIR_WGMMA_FENCE] = {"wgmma_fence", WARPGROUP, "", '-', 0},
    [KIR_WGMMA] = {"wgmma", WARPGROUP, "bi*", '-', 0},
    [KIR_WGMMA_COMMIT] = {"wgmma_commit", WARPGROUP, "", '-', 0},
    [KIR_WGMMA_WAIT] = {"wgmma_wait", WARPGROUP, "", '-', 0},
    [KIR_SET_REGISTERS] = {"set_registers", KIR_EFFECT, KIR_NEEDS_SPECIFIC_TARGET, "", '-', 0},
    [KIR_CLUSTER_ARRIVE] = {"cluster_arrive", CLUSTER, "", '-', 0},
    [KIR_CLUSTER_WAIT] = {"cluster_wait", CLUSTER, "", '-', 0},
    [KIR_STORE_ASYNC] = {"store_async", CLUSTER, "iii*", '-', 0},
    [KIR_SEND] = {"send", TEAM, "imwi", '-', 0},
    [KIR_RECEIVE] = {"receive", TEAM, "ii*", 'i', 0},
    [KIR_COOPMAT_FILL] = {"coopmat_fill", COOPERATIVE, "f", '-', 0},
    [KIR_COOPMAT_LOAD] = {"coopmat_load", COOPERATIVE, "i", '-', 0},
    [KIR_COOPMAT_STORE] = {"coopmat_store", COOPERATIVE, "i", '-', 0},
    [KIR_COOPMAT_MULTIPLY] = {"coopmat_multiply", COOPERATIVE, "", '-', 0},
    [KIR_COOPMAT_SCALE] = {"coopmat_scale", COOPERATIVE, "", '-', 0},
    [KIR_COOPMAT_ADD] = {"coopmat_add", COOPERATIVE, "", '-', 0},
    [KIR_COOPMAT_LOAD_SLICE] = {"coopmat_load_slice", GROUP_WIDE, "im*", '-', 0},
    [KIR_COOPMAT_STORE_SLICE] = {"coopmat_store_slice", GROUP_WIDE, "im*", '-', 0},
    [KIR_COOPMAT_CONVERT] = {"coopmat_convert", GROUP_WIDE, "", '-', 0},
    [KIR_COOPMAT_REDUCE] = {"coopmat_reduce", GROUP_WIDE, "", '-', 0},
    [KIR_COOPMAT_EACH] = {"coopmat_each", GROUP_WIDE, "", 'i', 0},
    [KIR_COOPMAT_DECODE_SLICE] = {"coopmat_decode_slice", GROUP_WIDE, "im*", 'i', 0},
    [KIR_COOPMAT_YIELD] = {"coopmat_yield", GROUP_WIDE, "f", '-', 0},
};

const KirOpInfo *kir_op_info(KirOp op) { return &OPS[op]; }

char kir_operand_rule(KirOp op, int operand) {
  const char *rules = OPS[op].operands;
  size_t fixed = strcspn(rules, "*");
  if ((size_t)operand < fixed) return rules[operand];
  return rules[fixed] ? 'w' : '\0';
}

bool kir_target_has(const Target *target, KirCapability capability) {
  switch (capability) {
  case KIR_NEEDS_TENSOR_CORES: return target->mma_k > 0;
  case KIR_NEEDS_FRAGMENTS: return target->mma_k > 0 || target->has_fragments;
  case KIR_NEEDS_SPLITS: return (target->mma_k > 0 && target->has_bf16) || target->subgroup_coopmat.m > 0;
  case KIR_NEEDS_HALF_ARITHMETIC: return target->mma_k > 0 || target->subgroup_coopmat.m > 0;
  case KIR_NEEDS_CP_ASYNC: return target->has_cp_async;
  case KIR_NEEDS_DEPENDENT_LAUNCH: return target->has_dependent_launch;
  case KIR_NEEDS_OVERLAP: return target->has_dependent_launch || target->is_portable;
  case KIR_NEEDS_MBARRIERS: return target->has_mbarriers;
  case KIR_NEEDS_TMA: return target->has_tma;
  case KIR_NEEDS_SPECIFIC_TARGET: return target->is_specific;
  case KIR_NEEDS_WGMMA: return target->has_wgmma;
  case KIR_NEEDS_CLUSTERS: return target->has_clusters;
  case KIR_NEEDS_TEAMS: return target_has_teams(target);
  case KIR_NEEDS_SUBGROUP_COOPMAT: return target->subgroup_coopmat.m > 0;
  case KIR_NEEDS_WORKGROUP_COOPMAT: return target->workgroup_coopmat[0].m > 0;
  default: return true;
  }
}

bool kir_has_op(const KirKernel *kernel, KirOp op) {
  for (int i = 0; i < kernel->code.count; i++)
    if (kernel->code.items[i].op == op) return true;
  return false;
}

bool *kir_touched_buffers(Arena *arena, const KirKernel *kernel) {
  bool *is_touched = NEW(arena, bool, kernel->buffers.count);
  for (const KirInstruction *i = kernel->code.items; i < kernel->code.items + kernel->code.count; i++)
    if (kir_is_access(i->op) && i->attributes.access.buffer != KIR_SHARED)
      is_touched[i->attributes.access.buffer] = true;
  return is_touched;
}

const char *kir_type_name(KirType type) {
  static const char *const NAMES[] = {"void", "bool", "i32", "i64", "f32", "f64"};
  return NAMES[type];
}
