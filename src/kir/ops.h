// The table of kernel operations, and the meaning of the pure ones.
#ifndef TERCEL_KIR_OPS_H
#define TERCEL_KIR_OPS_H

#include "kir/kir.h"

typedef enum KirPurity {
  KIR_PURE,   // a function of its operands and of the thread's place: folded, shared and moved
  KIR_READS,  // stays in order, but is dropped if unused
  KIR_EFFECT, // always stays
} KirPurity;

typedef enum KirCapability {
  KIR_NEEDS_NOTHING,
  KIR_NEEDS_TENSOR_CORES,
  KIR_NEEDS_FRAGMENTS,
  KIR_NEEDS_SPLITS, // tensor cores that can take float32 in split passes
  KIR_NEEDS_HALF_ARITHMETIC,
  KIR_NEEDS_CP_ASYNC,
  KIR_NEEDS_DEPENDENT_LAUNCH,
  KIR_NEEDS_OVERLAP, // dependent launch, or a portable target, whose printer may make a link of it
  KIR_NEEDS_MBARRIERS,
  KIR_NEEDS_TMA,
  KIR_NEEDS_SPECIFIC_TARGET,
  KIR_NEEDS_WGMMA,
  KIR_NEEDS_CLUSTERS,
  KIR_NEEDS_TEAMS,
  KIR_NEEDS_SUBGROUP_COOPMAT,
  KIR_NEEDS_WORKGROUP_COOPMAT,
} KirCapability;

// Types are given by letters:
//   b i l f  KIR_BOOL, KIR_I32, KIR_I64, KIR_F32     T  one of `types`, the same at each T
//   m o      a KIR_BOOL or a KIR_I32, or no value    a  any numeric type
//   w        a KIR_I32 word, as which the builder takes a KIR_F32 too
//   *        any number of further words             -  no result
typedef struct KirOpInfo {
  const char *name;
  KirPurity purity;
  KirCapability capability;
  const char *operands;
  char result;
  unsigned types; // a bit for each KirType
} KirOpInfo;

const KirOpInfo *kir_op_info(KirOp op);
char kir_operand_rule(KirOp op, int operand); // its letter, with w for those under a *; 0 past the last
bool kir_has_op(const KirKernel *kernel, KirOp op);
bool kir_target_has(const Target *target, KirCapability capability);
void kir_dump_instruction(Text *text, const KirInstruction *instruction);

const char *kir_type_name(KirType type);
static inline bool kir_is_float(KirType type) { return type == KIR_F32 || type == KIR_F64; }
static inline bool kir_is_integer(KirType type) { return type == KIR_I32 || type == KIR_I64; }
static inline int kir_type_bits(KirType type) {
  return type == KIR_BOOL ? 1 : type == KIR_I32 || type == KIR_F32 ? 32 : 64;
}

// A value's bits, here and in KIR_CONST, are extended with zeros to 64.
uint64_t kir_truncate(KirType type, uint64_t bits);
int64_t kir_signed(KirType type, uint64_t bits);
double kir_real(KirType type, uint64_t bits);
uint64_t kir_real_bits(KirType type, double value);

static inline bool kir_can_fold(KirOp op) { return op >= KIR_ADD && op <= KIR_JOIN_WORDS; }
// The result of such an instruction. `operand_type` is the type of its first operand.
uint64_t kir_fold(const KirInstruction *instruction, KirType operand_type, const uint64_t *operands);

#endif
