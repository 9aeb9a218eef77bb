// The warp-specialised GEMM for weight-only quantisation, as in CUTLASS's mixed-input kernels and Machete. wgmma takes
// only its first operand from registers, so the operands swap sides: a warpgroup dequantises 64 columns of weights in
// registers, and multiplies them with all the rows of the tile, which lie in shared memory.
//
//     producer 1:  A        --TMA--> ring of stages        ------------------------> wgmma
//     producer 2:  weights  --TMA--> ring of weight stages --ldmatrix, dequantise--> wgmma
//
// The second producer never waits for the previous kernel. The kernel's frame and epilogue are those of wgmma.c.
#include "kernels/gemm/mainloop/wgmma.h"

enum { K_TILE_STEPS = K_TILE_BYTES / WGMMA_K_BYTES };

// Opens the loops over the weight tiles of all the CTA's output tiles, and returns the number of the iteration.
static Val begin_weight_tiles(const WgmmaPipeline *p, TileOrigin *tile, Val *global_tile) {
  KirBuilder *k = p->k;
  Val tile_index = pipeline_begin_tiles(p, k_int(k, 0), 1, tile), count = gen_size(p->problem->gen, p->k_tiles);
  Val weight_tile = k_for(k, k_int(k, 0), count, k_int(k, 1));
  *global_tile = pipeline_global_k_tile(p, weight_tile);
  return k_add(k, k_mul(k, tile_index, count), weight_tile);
}

static void end_weight_tiles(const WgmmaPipeline *p) {
  k_end(p->k);
  if (p->config->wgmma.is_persistent) k_end(p->k);
}

static int weight_tile_stages(const WgmmaPipeline *p) {
  return weight_tile_k_tiles(p->problem) / p->config->wgmma_quant.k_tiles_per_stage;
}

void wgmma_quant_produce(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  TileOrigin tile;
  Val weight_tile;
  int k_tiles = p->config->wgmma_quant.k_tiles_per_stage, stages = weight_tile_stages(p);
  k_do(k, KIR_LAUNCH_WAIT);
  Val before = begin_weight_tiles(p, &tile, &weight_tile);
  for (int stage = 0; stage < stages; stage++) {
    Val iteration = k_plus(k, k_times(k, before, stages), stage);
    mbarrier_wait_previous(&p->empty, iteration);
    mbarrier_expect_tx(&p->full, iteration, k_tiles * p->tma.a_bytes);
    for (int i = 0; i < k_tiles; i++)
      tma_loader_issue_a(&p->tma, &tile,
                         k_plus(k, k_times(k, weight_tile, (int64_t)stages * k_tiles), stage * k_tiles + i),
                         k_plus(k, pipeline_stage(p, iteration), (int64_t)i * p->config->tile_m * K_TILE_BYTES),
                         mbarrier_of(&p->full, iteration));
  }
  end_weight_tiles(p);

  roles_begin_second_producer(k, p->consumers);
  Val iteration = begin_weight_tiles(p, &tile, &weight_tile);
  mbarrier_wait_previous(&p->quant->empty, iteration);
  quant_tma_loader_issue(p->quant, &tile, weight_tile, iteration);
  end_weight_tiles(p);
}

// Multiplies the weight fragments of `steps` steps, in the order of their variables, with the rows of A at this shared
// byte.
static void multiply_fragments(const WgmmaPipeline *p, Var fragments, int steps, Val rows) {
  KirBuilder *k = p->k;
  k_do(k, KIR_WGMMA_FENCE);
  for (int i = 0; i < steps * p->acc.fragments_m; i++) {
    Val b_tile = k_plus(k, rows, (int64_t)(i / p->acc.fragments_m) * WGMMA_K_BYTES), a[4];
    for (int word = 0; word < 4; word++) a[word] = k_get(k, fragments + 4 * i + word);
    k_wgmma(k, (Wgmma){.accumulators = accumulators_fragment(&p->acc, i % p->acc.fragments_m, 0),
                       .type = p->problem->type,
                       .n = p->config->tile_m,
                       .a_registers = a,
                       .b_tile = b_tile});
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// The weight fragments are double-buffered: one set is dequantised while the tensor cores read the other.
void wgmma_quant_multiply_tile(const WgmmaPipeline *p, Val tile_index, Val column) {
  KirBuilder *k = p->k;
  bool shares_sm = kir_kernel(k)->groups_per_sm > 1 && p->consumers > 1;
  int blocks = p->acc.fragments_m, batch = K_TILE_STEPS / (shares_sm ? 2 : blocks); // steps in a set
  int stage_steps = p->config->wgmma_quant.k_tiles_per_stage * K_TILE_STEPS;
  int stages = weight_tile_stages(p), steps = stages * stage_steps;
  Var sets = k_variables(k, KIR_I32, 2 * batch * blocks * 4);
  Val count = gen_size(p->problem->gen, p->k_tiles), first = k_mul(k, tile_index, count);
  Val number = k_for(k, k_int(k, 0), count, k_int(k, 1)), before = k_add(k, first, number);
  WeightTile *weight_tile = weight_tile_await(p->quant, before, column, blocks);
  for (int step = 0; step < steps; step += batch) {
    Var fragments = sets + step / batch % 2 * batch * blocks * 4;
    Val iteration = k_plus(k, k_times(k, before, stages), step / stage_steps);
    weight_tile_fetch(weight_tile, step + batch);
    for (int i = 0; i < batch * blocks; i++)
      weight_tile_dequantize(weight_tile, step + i / blocks, i % blocks, fragments + 4 * i);
    weight_tile_fetch(weight_tile, MIN(step + 2 * batch, steps));
    if (step % stage_steps == 0) mbarrier_wait(&p->full, iteration);
    int byte =
        step % stage_steps / K_TILE_STEPS * p->config->tile_m * K_TILE_BYTES + step % K_TILE_STEPS * WGMMA_K_BYTES;
    multiply_fragments(p, fragments, batch, k_plus(k, pipeline_stage(p, iteration), byte));
    k_wgmma_wait(k, 1);
    if (step % stage_steps == 0)
      mbarrier_release(&p->empty, k_plus(k, iteration, -1), step ? 0 : k_with(k, KIR_NE, number, 0));
  }
  mbarrier_release_accessed(&p->quant->empty, before);
  k_end(k);
  pipeline_drain(p, k_times(k, k_add(k, first, count), stages));
}
