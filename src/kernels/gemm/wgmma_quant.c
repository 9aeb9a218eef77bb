// Hopper's main loop where weights are packed. One thread feeds the ring of rows, and another that of weights, which
// never waits for the kernel before.
#include "kernels/gemm/wgmma_pipeline.h"

enum { K_TILE_STEPS = K_TILE_BYTES / WGMMA_K_BYTES };

// Opens the loops over the stretches of all the group's tiles, and returns how many came before.
static Val begin_stretches(const Ring *r, TileOrigin *tile, Val *in_depth) {
  KirBuilder *k = r->k;
  Val round = ring_begin_tiles(r, k_int(k, 0), 1, tile), count = gen_size(r->problem->gen, r->k_tiles);
  Val stretch = k_for(k, k_int(k, 0), count, k_int(k, 1));
  *in_depth = ring_k_tile_in_depth(r, stretch);
  return k_add(k, k_mul(k, round, count), stretch);
}

static void end_stretches(const Ring *r) {
  k_end(r->k);
  if (r->config->wgmma.is_persistent) k_end(r->k);
}

static int stretch_stages(const Ring *r) {
  return weight_tile_k_tiles(r->problem) / r->config->wgmma_quant.k_tiles_per_stage;
}

void produce_packed(const Ring *r) {
  KirBuilder *k = r->k;
  TileOrigin tile;
  Val stretch;
  int k_tiles = r->config->wgmma_quant.k_tiles_per_stage, stages = stretch_stages(r);
  k_do(k, KIR_LAUNCH_WAIT);
  Val before = begin_stretches(r, &tile, &stretch);
  for (int stage = 0; stage < stages; stage++) {
    Val turn = k_plus(k, k_times(k, before, stages), stage);
    mbarrier_wait_previous(&r->empty, turn);
    mbarrier_expect_tx(&r->full, turn, k_tiles * r->maps.a_bytes);
    for (int i = 0; i < k_tiles; i++)
      tma_load_a(&r->maps, &tile, k_plus(k, k_times(k, stretch, (int64_t)stages * k_tiles), stage * k_tiles + i),
                 k_plus(k, ring_stage(r, turn), (int64_t)i * r->config->tile_m * K_TILE_BYTES),
                 mbarrier_of(&r->full, turn));
  }
  end_stretches(r);

  roles_begin_second_producer(k, r->consumers);
  Val turn = begin_stretches(r, &tile, &stretch);
  mbarrier_wait_previous(&r->packed->empty, turn);
  packed_ring_load(r->packed, &tile, stretch, turn);
  end_stretches(r);
}

// Multiplies the fragments of `steps` steps, in the order of their variables, with the rows at this shared byte.
static void multiply_fragments(const Ring *r, Var fragments, int steps, Val rows) {
  KirBuilder *k = r->k;
  k_do(k, KIR_WGMMA_FENCE);
  for (int i = 0; i < steps * r->sums.down; i++) {
    Val b_tile = k_plus(k, rows, (int64_t)(i / r->sums.down) * WGMMA_K_BYTES), a[4];
    for (int word = 0; word < 4; word++) a[word] = k_get(k, fragments + 4 * i + word);
    k_wgmma(k, (Wgmma){.accumulators = sums_fragment(&r->sums, i % r->sums.down, 0),
                       .type = r->problem->type,
                       .n = r->config->tile_m,
                       .a_registers = a,
                       .b_tile = b_tile});
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// Two sets of fragments take turns: one is unpacked while the tensor cores read the other.
void multiply_packed_tile(const Ring *r, Val round, Val column) {
  KirBuilder *k = r->k;
  bool is_crowded = kir_kernel(k)->groups_per_sm > 1 && r->consumers > 1;
  int blocks = r->sums.down, batch = K_TILE_STEPS / (is_crowded ? 2 : blocks); // steps in a set
  int stage_steps = r->config->wgmma_quant.k_tiles_per_stage * K_TILE_STEPS;
  int stages = stretch_stages(r), steps = stages * stage_steps;
  Var sets = k_variables(k, KIR_I32, 2 * batch * blocks * 4);
  Val count = gen_size(r->problem->gen, r->k_tiles), first = k_mul(k, round, count);
  Val number = k_for(k, k_int(k, 0), count, k_int(k, 1)), before = k_add(k, first, number);
  Stretch *stretch = stretch_await(r->packed, before, column, blocks);
  for (int step = 0; step < steps; step += batch) {
    Var fragments = sets + step / batch % 2 * batch * blocks * 4;
    Val turn = k_plus(k, k_times(k, before, stages), step / stage_steps);
    stretch_fetch(stretch, step + batch);
    for (int i = 0; i < batch * blocks; i++) stretch_unpack(stretch, step + i / blocks, i % blocks, fragments + 4 * i);
    stretch_fetch(stretch, MIN(step + 2 * batch, steps));
    if (step % stage_steps == 0) mbarrier_wait(&r->full, turn);
    int byte =
        step % stage_steps / K_TILE_STEPS * r->config->tile_m * K_TILE_BYTES + step % K_TILE_STEPS * WGMMA_K_BYTES;
    multiply_fragments(r, fragments, batch, k_plus(k, ring_stage(r, turn), byte));
    k_wgmma_wait(k, 1);
    if (step % stage_steps == 0)
      mbarrier_release(&r->empty, k_plus(k, turn, -1), step ? 0 : k_with(k, KIR_NE, number, 0));
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(&r->packed->empty, before, 0);
  k_end(k);
  ring_drain(r, k_times(k, k_add(k, first, count), stages));
}
