// The head dimensions that the fused attention kernels of GPUs take. Each limit holds for the columns of K and of V
// alike. The legalisation pass decomposes attention beyond them, and the generators choose among themselves by them.
#ifndef TERCEL_TARGET_ATTENTION_LIMITS_H
#define TERCEL_TARGET_ATTENTION_LIMITS_H

#include "target/target.h"

enum {
  HEAD_DIM_MULTIPLE = 16, // the K of one MMA; heads are padded to it with zeros
  MAX_HEAD_DIM = 256,     // mma.sync, and the cooperative matrices of subgroups
  MAX_HEAD_DIM_WGMMA = 128,
  MAX_HEAD_DIM_COOPMAT_NV2 = 128,
  MAX_HEAD_DIM_FMA = 128,
  FMA_SHARED_BYTES_PER_HEAD_DIM = 256, // bounds what the FMA kernel's smallest tiling needs
};

// The largest head dimension that any kernel of the target takes with operands of this type; 0 if there is no kernel.
static inline int attention_max_head_dim(const Target *target, DType operand) {
  if (!target_lacks_coopmat(target, operand)) return dtype_is_half(operand) ? MAX_HEAD_DIM : 0;
  int by_shared_memory = target->group_shared_bytes / FMA_SHARED_BYTES_PER_HEAD_DIM;
  return MIN(MAX_HEAD_DIM_FMA, by_shared_memory / HEAD_DIM_MULTIPLE * HEAD_DIM_MULTIPLE);
}

// What heads must be padded to in memory. CUDA's kernels pad from a whole vector to HEAD_DIM_MULTIPLE as they load.
static inline int attention_stored_head_multiple(const Target *target) {
  return target->is_portable ? HEAD_DIM_MULTIPLE : VECTOR_BYTES / 2;
}

#endif
