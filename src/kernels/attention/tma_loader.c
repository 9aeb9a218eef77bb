// The rings through which TMA brings K and V to attention on mma.sync. tma_loader.h draws their order.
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

bool tma_ring_can_load(const AttentionKernel *a) {
  const Target *target = a->gen->target;
  const ElementFunction *const *functions = a->desc->functions;
  if (target->has_wgmma || !target_has_tma_pipeline(target) || functions[ATTENTION_INPUT_KEY_ROWS]) return false;
  // Blocks that end at a key from data would leave the vectors of a bias unaligned.
  if (functions[ATTENTION_INPUT_KEY_END] && functions[ATTENTION_INPUT_BIAS]) return false;
  return has_map(a, &a->key) && has_map(a, &a->value);
}

static Val is_first_thread(KirBuilder *k) { return k_with(k, KIR_EQ, k_thread(k), 0); }

TmaRing tma_ring_create(const AttentionKernel *a, const AttentionOperand *operand, int stages, int first_byte,
                        int stage_bytes) {
  KirBuilder *k = a->k;
  HeadBox box = {.rows = a->block_n, .columns = box_columns(operand)};
  TmaRing ring = {.a = a,
                  .map = head_map_create(a, operand->matrix, operand->rows, dim_const(operand->columns), box),
                  .first_byte = first_byte,
                  .stage_bytes = stage_bytes,
                  .box_bytes = a->block_n * attention_pitch(operand)};
  ring.full = mbarrier_ring_declare(k, stages);
  ring.empty = mbarrier_ring_declare(k, stages);
  k_if(k, is_first_thread(k));
  k_tma_prefetch(k, ring.map.map);
  mbarrier_ring_init(&ring.full, 1);
  mbarrier_ring_init(&ring.empty, kir_kernel(k)->threads / WARP_SIZE);
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  return ring;
}

void tma_ring_load(const TmaRing *ring, Val iteration, Val block, Val condition) {
  const AttentionKernel *a = ring->a;
  KirBuilder *k = a->k;
  k_if(k, k_both(k, is_first_thread(k), condition));
  Val first_key = attention_block_start(a, block);
  // A KV split that has no block of its own must not read rows past the end, which may hold NaN. It gets zeros.
  if (a->ends_blocks_at_end)
    first_key = k_select(k, k_binary(k, KIR_LT, block, a->key_blocks), first_key, k_int(k, -a->block_n));
  mbarrier_wait_previous(&ring->empty, iteration);
  mbarrier_expect_tx(&ring->full, iteration, ring->box_bytes);
  Val stage = k_times(k, k_modulo(k, iteration, ring->full.count), ring->stage_bytes);
  head_map_load(a, &ring->map, first_key, k_int(k, 0), k_plus(k, stage, ring->first_byte),
                mbarrier_of(&ring->full, iteration));
  k_end(k);
}

void tma_ring_wait(const TmaRing *ring, Val iteration) { mbarrier_wait(&ring->full, iteration); }

void tma_ring_release(const TmaRing *ring, Val iteration) {
  k_do(ring->a->k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(&ring->empty, iteration, 0);
}
