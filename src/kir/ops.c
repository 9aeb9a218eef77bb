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
#define ASYNC KIR_EFFECT, KIR_NEEDS_ASYNC_COPY
#define DEPENDENT KIR_EFFECT, KIR_NEEDS_DEPENDENT_LAUNCH
#define MBARRIER KIR_EFFECT, KIR_NEEDS_MBARRIERS
#define TMA KIR_EFFECT, KIR_NEEDS_TMA
#define WARPGROUP KIR_EFFECT, KIR_NEEDS_WGMMA
#define CLUSTER KIR_EFFECT, KIR_NEEDS_CLUSTERS
#define COOPERATIVE KIR_EFFECT, KIR_NEEDS_SUBGROUP_MATRICES
#define GROUP_WIDE KIR_EFFECT, KIR_NEEDS_GROUP_MATRICES

static const KirOpInfo OPS[KIR_OP_COUNT] = {
    [KIR_CONST] = {"const", PURE, "", 'T', ALL, 1},
    [KIR_PARAM] = {"param", PURE, "", 'T', INTEGERS, 1},
    [KIR_THREAD] = {"thread", PURE, "", 'i', 0, 0},
    [KIR_GROUP] = {"group", PURE, "", 'i', 0, 1},
    [KIR_GROUP_COUNT] = {"group_count", PURE, "", 'i', 0, 1},
    [KIR_SCHEDULE_FENCE] = {"schedule_fence", KIR_EFFECT, KIR_NEEDS_NOTHING, "", '-', 0, 0},
    [KIR_CLOCK] = {"clock", KIR_READS, KIR_NEEDS_NOTHING, "", 'i', 0, 0},
    [KIR_ADD] = {"add", PURE, "TT", 'T', NUMBERS, 0},
    [KIR_SUB] = {"sub", PURE, "TT", 'T', NUMBERS, 0},
    [KIR_MUL] = {"mul", PURE, "TT", 'T', NUMBERS, 0},
    [KIR_DIV] = {"div", PURE, "TT", 'T', NUMBERS, 0},
    [KIR_UDIV] = {"udiv", PURE, "TT", 'T', INTEGERS, 0},
    [KIR_REM] = {"rem", PURE, "TT", 'T', INTEGERS, 0},
    [KIR_UREM] = {"urem", PURE, "TT", 'T', INTEGERS, 0},
    [KIR_UMULHI] = {"umulhi", PURE, "TT", 'T', INTEGERS, 0},
    [KIR_FMA] = {"fma", PURE, "TTT", 'T', NUMBERS, 0},
    [KIR_MIN] = {"min", PURE, "TT", 'T', NUMBERS, 0},
    [KIR_MAX] = {"max", PURE, "TT", 'T', NUMBERS, 0},
    [KIR_NAN_MIN] = {"nan_min", PURE, "TT", 'T', FLOATS, 0},
    [KIR_NAN_MAX] = {"nan_max", PURE, "TT", 'T', FLOATS, 0},
    [KIR_UMIN] = {"umin", PURE, "TT", 'T', INTEGERS, 0},
    [KIR_UMAX] = {"umax", PURE, "TT", 'T', INTEGERS, 0},
    [KIR_NEG] = {"neg", PURE, "T", 'T', NUMBERS, 0},
    [KIR_ABS] = {"abs", PURE, "T", 'T', NUMBERS, 0},
    [KIR_AND] = {"and", PURE, "TT", 'T', LOGICAL, 0},
    [KIR_OR] = {"or", PURE, "TT", 'T', LOGICAL, 0},
    [KIR_XOR] = {"xor", PURE, "TT", 'T', LOGICAL, 0},
    [KIR_NOT] = {"not", PURE, "T", 'T', LOGICAL, 0},
    [KIR_SHL] = {"shl", PURE, "Ti", 'T', INTEGERS, 0},
    [KIR_SHR] = {"shr", PURE, "Ti", 'T', INTEGERS, 0},
    [KIR_USHR] = {"ushr", PURE, "Ti", 'T', INTEGERS, 0},
    [KIR_FLOOR] = {"floor", PURE, "T", 'T', FLOATS, 0},
    [KIR_CEIL] = {"ceil", PURE, "T", 'T', FLOATS, 0},
    [KIR_ROUND] = {"round", PURE, "T", 'T', FLOATS, 0},
    [KIR_TRUNC] = {"trunc", PURE, "T", 'T', FLOATS, 0},
    [KIR_SQRT] = {"sqrt", PURE, "T", 'T', FLOATS, 0},
    [KIR_FAST_EXP2] = {"fast_exp2", PURE, "T", 'T', SINGLE, 0},
    [KIR_FAST_LOG2] = {"fast_log2", PURE, "T", 'T', SINGLE, 0},
    [KIR_FAST_RCP] = {"fast_rcp", PURE, "T", 'T', SINGLE, 0},
    [KIR_FAST_RSQRT] = {"fast_rsqrt", PURE, "T", 'T', SINGLE, 0},
    [KIR_FAST_TANH] = {"fast_tanh", KIR_PURE, KIR_NEEDS_MATRICES, "T", 'T', SINGLE, 0},
    [KIR_EQ] = {"eq", PURE, "TT", 'b', NUMBERS, 0},
    [KIR_NE] = {"ne", PURE, "TT", 'b', NUMBERS, 0},
    [KIR_LT] = {"lt", PURE, "TT", 'b', NUMBERS, 0},
    [KIR_LE] = {"le", PURE, "TT", 'b', NUMBERS, 0},
    [KIR_ULT] = {"ult", PURE, "TT", 'b', INTEGERS, 0},
    [KIR_SELECT] = {"select", PURE, "bTT", 'T', NUMBERS, 0},
    [KIR_CONVERT] = {"convert", PURE, "a", 'T', NUMBERS, 0},
    [KIR_UCONVERT] = {"uconvert", PURE, "a", 'T', NUMBERS, 0},
    [KIR_BITCAST] = {"bitcast", PURE, "a", 'T', NUMBERS, 0},
    [KIR_PACK_HALVES] = {"pack_halves", PURE, "ff", 'i', 0, 1},
    [KIR_UNPACK_HALF] = {"unpack_half", PURE, "w", 'f', 0, 2},
    [KIR_PACK_BYTES] = {"pack_bytes", KIR_PURE, KIR_NEEDS_MATRICES, "ffw", 'i', 0, 1},
    [KIR_FMA_HALVES] = {"fma_halves", KIR_PURE, KIR_NEEDS_MATRICES, "www", 'i', 0, 1},
    [KIR_AND_OR] = {"and_or", PURE, "www", 'i', 0, 0},
    [KIR_PERMUTE_BYTES] = {"permute_bytes", PURE, "ww", 'i', 0, 1},
    [KIR_JOIN_WORDS] = {"join_words", PURE, "ww", 'l', 0, 0},
    [KIR_GET] = {"get", READS, "", 'T', ALL, 1},
    [KIR_SET] = {"set", EFFECT, "T", '-', ALL, 1},
    [KIR_FOR] = {"for", EFFECT, "TTT", 'T', INTEGERS, 0},
    [KIR_IF] = {"if", EFFECT, "b", '-', 0, 0},
    [KIR_ELSE] = {"else", EFFECT, "", '-', 0, 0},
    [KIR_END] = {"end", EFFECT, "", '-', 0, 0},
    [KIR_LOAD] = {"load", READS, "im", 'i', 0, 5},
    [KIR_STORE] = {"store", EFFECT, "im*", '-', 0, 4},
    [KIR_ATOMIC] = {"atomic", EFFECT, "imio", 'i', 0, 4},
    [KIR_PREFETCH] = {"prefetch", EFFECT, "im", '-', 0, 3},
    [KIR_FENCE] = {"fence", EFFECT, "", '-', 0, 0},
    [KIR_BARRIER] = {"barrier", EFFECT, "", '-', 0, 0},
    [KIR_NAMED_BARRIER] = {"named_barrier", EFFECT, "i", '-', 0, 2},
    [KIR_SUBGROUP_BARRIER] = {"subgroup_barrier", EFFECT, "", '-', 0, 0},
    [KIR_SHUFFLE_XOR] = {"shuffle_xor", READS, "T", 'T', WORDS, 1},
    [KIR_SHUFFLE] = {"shuffle", READS, "Ti", 'T', WORDS, 0},
    [KIR_COPY_ASYNC] = {"copy_async", ASYNC, "imi", '-', 0, 4},
    [KIR_COPY_COMMIT] = {"copy_commit", ASYNC, "", '-', 0, 0},
    [KIR_COPY_WAIT] = {"copy_wait", ASYNC, "", '-', 0, 1},
    [KIR_LOAD_MATRIX] = {"load_matrix", KIR_READS, KIR_NEEDS_MATRICES, "i", 'i', 0, 2},
    [KIR_MMA] = {"mma", KIR_EFFECT, KIR_NEEDS_MATRICES, "*", '-', 0, 3},
    [KIR_LAUNCH_WAIT] = {"launch_wait", DEPENDENT, "", '-', 0, 0},
    [KIR_LAUNCH_TRIGGER] = {"launch_trigger", DEPENDENT, "", '-', 0, 0},
    [KIR_MBARRIER_INIT] = {"mbarrier_init", MBARRIER, "i", '-', 0, 1},
    [KIR_MBARRIER_ARRIVE] = {"mbarrier_arrive", MBARRIER, "ioo", '-', 0, 0},
    [KIR_MBARRIER_WAIT] = {"mbarrier_wait", MBARRIER, "ii", '-', 0, 0},
    [KIR_ASYNC_FENCE] = {"async_fence", TMA, "", '-', 0, 0},
    [KIR_TENSOR_PREFETCH] = {"tensor_prefetch", TMA, "", '-', 0, 1},
    [KIR_TENSOR_LOAD] = {"tensor_load", TMA, "ii*", '-', 0, 2},
    [KIR_TENSOR_STORE] = {"tensor_store", TMA, "i*", '-', 0, 1},
    [KIR_TENSOR_STORE_WAIT] = {"tensor_store_wait", TMA, "", '-', 0, 1},
    [KIR_STORE_MATRIX] = {"store_matrix", TMA, "iwwww", '-', 0, 0},
    [KIR_WGMMA_FENCE] = {"wgmma_fence", WARPGROUP, "", '-', 0, 0},
    [KIR_WGMMA] = {"wgmma", WARPGROUP, "bi*", '-', 0, 5},
    [KIR_WGMMA_COMMIT] = {"wgmma_commit", WARPGROUP, "", '-', 0, 0},
    [KIR_WGMMA_WAIT] = {"wgmma_wait", WARPGROUP, "", '-', 0, 1},
    [KIR_SET_REGISTERS] = {"set_registers", WARPGROUP, "", '-', 0, 2},
    [KIR_CLUSTER_ARRIVE] = {"cluster_arrive", CLUSTER, "", '-', 0, 1},
    [KIR_CLUSTER_WAIT] = {"cluster_wait", CLUSTER, "", '-', 0, 0},
    [KIR_REMOTE_STORE] = {"remote_store", CLUSTER, "ii*", '-', 0, 0},
    [KIR_REMOTE_SEND] = {"remote_send", CLUSTER, "iii*", '-', 0, 0},
    [KIR_MATRIX_FILL] = {"matrix_fill", COOPERATIVE, "f", '-', 0, 1},
    [KIR_MATRIX_LOAD] = {"matrix_load", COOPERATIVE, "i", '-', 0, 3},
    [KIR_MATRIX_STORE] = {"matrix_store", COOPERATIVE, "i", '-', 0, 3},
    [KIR_MATRIX_MULTIPLY] = {"matrix_multiply", COOPERATIVE, "", '-', 0, 3},
    [KIR_MATRIX_SCALE] = {"matrix_scale", COOPERATIVE, "", '-', 0, 2},
    [KIR_MATRIX_LOAD_SLICE] = {"matrix_load_slice", GROUP_WIDE, "im*", '-', 0, 5},
    [KIR_MATRIX_STORE_SLICE] = {"matrix_store_slice", GROUP_WIDE, "im*", '-', 0, 5},
    [KIR_MATRIX_CONVERT] = {"matrix_convert", GROUP_WIDE, "", '-', 0, 2},
    [KIR_MATRIX_REDUCE] = {"matrix_reduce", GROUP_WIDE, "", '-', 0, 3},
    [KIR_MATRIX_EACH] = {"matrix_each", GROUP_WIDE, "", 'i', 0, 5},
    [KIR_MATRIX_DECODE_SLICE] = {"matrix_decode_slice", GROUP_WIDE, "im*", 'i', 0, 5},
    [KIR_MATRIX_YIELD] = {"matrix_yield", GROUP_WIDE, "f", '-', 0, 0},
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
  case KIR_NEEDS_MATRICES: return target->mma_k > 0;
  case KIR_NEEDS_ASYNC_COPY: return target->has_cp_async;
  case KIR_NEEDS_DEPENDENT_LAUNCH: return target->has_dependent_launch;
  case KIR_NEEDS_MBARRIERS: return target->has_mbarriers;
  case KIR_NEEDS_TMA: return target->has_tma;
  case KIR_NEEDS_WGMMA: return target->has_wgmma;
  case KIR_NEEDS_CLUSTERS: return target->has_clusters;
  case KIR_NEEDS_SUBGROUP_MATRICES: return target->subgroup_coopmat.m > 0;
  case KIR_NEEDS_GROUP_MATRICES: return target->workgroup_coopmat[0].m > 0;
  default: return true;
  }
}

bool *kir_touched_buffers(Arena *arena, const KirKernel *kernel) {
  bool *is_touched = NEW(arena, bool, kernel->buffers.count);
  for (const KirInstruction *i = kernel->code.items; i < kernel->code.items + kernel->code.count; i++)
    if (kir_is_access(i->op) && i->immediates[0] != KIR_SHARED) is_touched[i->immediates[0]] = true;
  return is_touched;
}

const char *kir_type_name(KirType type) {
  static const char *const NAMES[] = {"void", "bool", "i32", "i64", "f32", "f64"};
  return NAMES[type];
}
