// The tile configuration of FlashAttention on mma.sync, and the choice among those that fit the card.
#ifndef TERCEL_KERNELS_COST_ATTENTION_H
#define TERCEL_KERNELS_COST_ATTENTION_H

#include "kernels/attention/warp_merge.h"
#include "target/attention_limits.h"

enum {
  MIN_SPLIT_KV_BLOCKS = 4, // with fewer key blocks than this at run time, the first split takes them all
  MAX_REGISTER_HEAD_DIM = 256,
  MAX_HELD_COPIES = 16, // vectors that a thread keeps in registers on their way to shared memory
};

typedef struct AttentionConfig {
  int thread_rows, warp_keys; // a warp computes the scores of 8 * thread_rows queries and warp_keys keys at a time
  int warps_m, warps_n;       // the grid of warps over a tile's queries and a block's keys
  int kv_splits;              // thread blocks that share a tile of queries and take its key blocks in turn
  int stages;                 // of K and V in shared memory; 1 if one block holds all the keys
  bool shares_stage;          // both lie in one place, and the next block waits in registers until that is free
  bool q_in_registers;        // Q's place in shared memory then serves as the last stage
  bool uses_tma;              // for K and V, with its mbarriers after shared_bytes
  bool is_optimistic;         // it tries the softmax of each block without a new maximum
  bool is_pipelined;          // it does that beside P V of the block before
  int bias_bytes;             // at the end of a stage, or 0 if the bias does not pass through it
  int stage_bytes, q_offset, shared_bytes; // the stages start at offset 0
} AttentionConfig;

// The bytes from one row to the next in shared memory. Padding by a vector avoids bank conflicts in ldmatrix.
static inline int attention_pitch(const AttentionOperand *operand) {
  return (int)round_up(operand->columns, HEAD_DIM_MULTIPLE) * dtype_size(operand->type) + VECTOR_BYTES;
}

// Whether a product of such operands takes three passes of tf32 to be as accurate as float32.
static inline bool attention_splits(const AttentionKernel *a, const AttentionOperand *operand) {
  return operand->type == DT_F32 && a->gen->plan->precision == PRECISION_FP32;
}

// Whether the next key block waits in registers during the products, which hide its latency.
static inline bool attention_holds_block(const Target *target, const AttentionConfig *t) {
  return !target->has_cp_async &&
         t->stage_bytes / VECTOR_BYTES / WARP_SIZE / (t->warps_m * t->warps_n) < MAX_HELD_COPIES;
}

AttentionConfig attention_config_choose(const AttentionKernel *kernel);

#endif
