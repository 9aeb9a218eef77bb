// Decides whether TMA can bring K and V to attention on mma.sync, and starts its loads.
#include "kernels/attention/tma_loader.h"

#include "kernels/cost/attention.h"

enum { MAX_BOX_COLUMNS = 256 };

static int box_columns(const AttentionOperand *operand) { return attention_pitch(operand) / dtype_size(operand->type); }

static bool has_map(const AttentionKernel *a, const AttentionOperand *operand) {
  const Matrix *matrix = operand->matrix;
  // Encoding a map anew for each token would cost more than TMA saves.
  bool changes_each_run = a->gen->set->shares_sizes && !dim_is_const(operand->rows);
  return !changes_each_run && box_columns(operand) <= MAX_BOX_COLUMNS &&
         attention_head_strides(a, matrix, &(HeadStrides){0});
}

bool kv_loader_accepts(const AttentionKernel *a) {
  const Target *target = a->gen->target;
  const ElementFunction *const *functions = a->desc->functions;
  if (target->has_wgmma || !target_has_tma_pipeline(target) || functions[ATTENTION_INPUT_KEY_ROWS]) return false;
  // Blocks that end at a key from data would leave the vectors of a bias unaligned.
  if (functions[ATTENTION_INPUT_KEY_END] && functions[ATTENTION_INPUT_BIAS]) return false;
  return has_map(a, &a->key) && has_map(a, &a->value);
}

static Val is_first_thread(KirBuilder *k) { return k_with(k, KIR_EQ, k_thread(k), 0); }

static HeadMap map_of(const AttentionKernel *a, const AttentionOperand *operand) {
  HeadBox box = {.rows = a->block_n, .columns = box_columns(operand)};
  return head_map_create(a, operand->matrix, operand->rows, dim_const(operand->columns), box);
}

KvLoader kv_loader_create(const AttentionKernel *a, int stages) {
  KirBuilder *k = a->k;
  KvLoader loader = {.a = a, .keys = map_of(a, &a->key)};
  loader.values = map_of(a, &a->value);
  loader.full = mbarrier_ring_declare(k, stages);
  k_if(k, is_first_thread(k));
  k_tma_prefetch(k, loader.keys.map);
  k_tma_prefetch(k, loader.values.map);
  mbarrier_ring_init(&loader.full, 1);
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  return loader;
}

void kv_loader_start(const KvLoader *loader, Val iteration, Val block, Val stage) {
  const AttentionKernel *a = loader->a;
  KirBuilder *k = a->k;
  int key_bytes = a->block_n * attention_pitch(&a->key);
  k_if(k, is_first_thread(k));
  Val first_key = attention_block_start(a, block), barrier = mbarrier_of(&loader->full, iteration);
  // A KV split that has no block of its own must not read rows past the end, which may hold NaN. It gets zeros.
  if (a->ends_blocks_at_end)
    first_key = k_select(k, k_binary(k, KIR_LT, block, a->key_blocks), first_key, k_int(k, -a->block_n));
  mbarrier_expect_tx(&loader->full, iteration, key_bytes + a->block_n * attention_pitch(&a->value));
  head_map_load(a, &loader->keys, first_key, k_int(k, 0), stage, barrier);
  head_map_load(a, &loader->values, first_key, k_int(k, 0), k_plus(k, stage, key_bytes), barrier);
  k_end(k);
}
