// Which fused attention kernels a GPU has, and the head dimensions that they take. Each limit holds for the columns of
// K and of V alike. The legalisation pass decomposes attention beyond them, and the generators choose among themselves
// by them.
#ifndef TERCEL_TARGET_ATTENTION_LIMITS_H
#define TERCEL_TARGET_ATTENTION_LIMITS_H

#include "target/target.h"

enum {
  HEAD_DIM_MULTIPLE = 16,  // the K of one MMA; heads are padded to it with zeros
  MAX_HEAD_DIM = 256,      // mma.sync, wgmma and the cooperative matrices of subgroups
  MAX_WIDE_HEAD_DIM = 512, // of halves on mma.sync and wgmma, which take V in two slices
  WIDE_HEAD_SHARED_BYTES = 96 * 1024,
  MAX_HEAD_DIM_SPLIT = 128, // wgmma on the float16 parts of float32
  MAX_HEAD_DIM_COOPMAT_NV2 = 128,
  MAX_HELD_ROW_BYTES = 256,   // decoding, where a block of keys waits in registers
  DECODING_SHARED_ROWS = 128, // bounds the shared memory that it then needs
  MAX_HEAD_DIM_FMA = 128,
  MAX_DECODING_QUERIES = 16,           // the rows of one MMA
  FMA_SHARED_BYTES_PER_HEAD_DIM = 256, // bounds what the FMA kernel's smallest tiling needs
};

// Whether attention multiplies operands of this type by FMA.
static inline bool attention_uses_fma(const Target *target, Precision precision, DType operand) {
  if (target->is_portable || operand != DT_F32) return target_lacks_coopmat(target, operand);
  return !target->has_bf16 || (precision == PRECISION_FP32 && !target_splits_float32(target, precision));
}

// The largest head dimension that any kernel of the target takes with operands of this type.
static inline int attention_max_head_dim(const Target *target, Precision precision, DType operand) {
  if (!attention_uses_fma(target, precision, operand)) return MAX_HEAD_DIM;
  int by_shared_memory = target->group_shared_bytes / FMA_SHARED_BYTES_PER_HEAD_DIM;
  return MIN(MAX_HEAD_DIM_FMA, by_shared_memory / HEAD_DIM_MULTIPLE * HEAD_DIM_MULTIPLE);
}

// Whether the kernel for a few queries on a KV cache takes heads of this type and size.
static inline bool attention_can_decode(const Target *target, DType operand, int64_t columns) {
  if (columns % HEAD_DIM_MULTIPLE || !(dtype_is_half(operand) || (operand == DT_F32 && target->is_portable)))
    return false;
  if (!target->is_portable) return target->has_cp_async && columns <= MAX_HEAD_DIM;
  return columns * dtype_size(operand) <= MIN(MAX_HELD_ROW_BYTES, target->group_shared_bytes / DECODING_SHARED_ROWS);
}

// The most queries that it takes. Four warps' partial outputs of 16 do not fit in 32 KB.
static inline int attention_decoding_queries(const Target *target) {
  return target->group_shared_bytes >= 48 << 10 ? MAX_DECODING_QUERIES : MAX_DECODING_QUERIES / 2;
}

// What heads must be padded to in memory. mma.sync and wgmma pad from 8 elements to HEAD_DIM_MULTIPLE as they load.
static inline int attention_stored_head_multiple(const Target *target, Precision precision, DType operand) {
  bool is_on_mma = !target->is_portable || (target->has_fragments && operand == DT_F16);
  return !is_on_mma || attention_uses_fma(target, precision, operand) ? HEAD_DIM_MULTIPLE : 8;
}

#endif
