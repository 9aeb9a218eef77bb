// Loads quantised weights by TMA, and dequantises them into the register operand of wgmma.
#include "kernels/gemm/loader/tma_quant.h"
#include "kernels/primitives/fragments.h"

enum { QUAD = 4, STAGE_ALIGNMENT = 1024 };

static int weight_tile_blocks(const GemmProblem *problem) {
  return (int)ceil_div(weight_tile_k(problem), problem->step->gemm.b.quant.block_size);
}

// The bytes of the scales in a stage. Any zero points take as many again.
static int table_bytes(const GemmProblem *problem, int columns) {
  return weight_tile_blocks(problem) * columns * dtype_size(problem->type);
}

static int loaded_bytes(const GemmProblem *problem, int columns) {
  return columns * K_TILE_BYTES + (problem->step->gemm.b.quant.zero_points ? 2 : 1) * table_bytes(problem, columns);
}

int weight_stage_bytes(const GemmProblem *problem, int columns) {
  return (int)round_up(loaded_bytes(problem, columns), STAGE_ALIGNMENT);
}

int block_table_map(const GemmProblem *problem, const Buffer *table, int blocks, int columns) {
  int64_t panel = problem->step->gemm.b.quant.block_count * GPU_SCALE_PANEL;
  KirTensorMap code = {.rank = 2, .box = {blocks * GPU_SCALE_PANEL, columns / GPU_SCALE_PANEL}};
  LaunchMap launch = {.sizes = {dim_const(panel), dim_ceil_div(gemm_b_columns(problem), dim_const(GPU_SCALE_PANEL))},
                      .stride_bytes = {[1] = dim_const(panel * dtype_size(table->type))}};
  int map = gen_tensor_map(problem->gen, table, dim_const(0), code, launch);
  // Copied as floats, they would be rounded to tf32.
  if (table->type == DT_F32) kir_kernel(problem->gen->k)->maps.items[map].type = DT_I32;
  return map;
}

QuantTmaLoader quant_tma_loader_create(const GemmProblem *problem) {
  const Matrix *b = &problem->step->gemm.b;
  const TileConfig *config = &problem->config;
  QuantTmaLoader loader = {problem, &b->quant, .stage_bytes = weight_stage_bytes(problem, config->tile_n)};
  KirTensorMap code = {.rank = 2, .box = {K_TILE_BYTES / 4, config->tile_n}, .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {.sizes = {b->column_stride, gemm_b_columns(problem)},
                      .stride_bytes = {[1] = dim_times(b->column_stride, 4)}};
  loader.words = gen_tensor_map(problem->gen, b->buffer, b->offset, code, launch);
  loader.scales = block_table_map(problem, b->quant.scales, weight_tile_blocks(problem), config->tile_n);
  if (b->quant.zero_points)
    loader.zeros = block_table_map(problem, b->quant.zero_points, weight_tile_blocks(problem), config->tile_n);
  loader.first = k_shared(problem->gen->k, config->wgmma_quant.weight_stages * loader.stage_bytes, STAGE_ALIGNMENT);
  return loader;
}

static Val stage_of(const QuantTmaLoader *loader, Val iteration) {
  KirBuilder *k = loader->problem->gen->k;
  return k_plus(k, k_times(k, k_modulo(k, iteration, loader->full.count), loader->stage_bytes), loader->first);
}

// TMA fills what lies past K or N with zeros, which dequantise to zeros.
void quant_tma_loader_issue(const QuantTmaLoader *loader, const TileOrigin *tile, Val weight_tile, Val iteration) {
  const GemmProblem *problem = loader->problem;
  KirBuilder *k = problem->gen->k;
  int columns = problem->config.tile_n;
  Val stage = stage_of(loader, iteration), barrier = mbarrier_of(&loader->full, iteration);
  Val column = gemm_b_column(k, tile, tile->column);
  mbarrier_expect_tx(&loader->full, iteration, loaded_bytes(problem, columns));
  k_tma_load(k, (TmaLoad){.map = loader->words,
                          .tile = stage,
                          .barrier = barrier,
                          .coordinates = {k_times(k, weight_tile, K_TILE_BYTES / 4), column}});
  Val block = k_over(k, k_times(k, weight_tile, weight_tile_k(problem)), loader->quant->block_size);
  for (int table = 0; table < (loader->quant->zero_points ? 2 : 1); table++) {
    Val to = k_plus(k, stage, columns * K_TILE_BYTES + table * table_bytes(problem, columns));
    k_tma_load(k, (TmaLoad){.map = table ? loader->zeros : loader->scales,
                            .tile = to,
                            .barrier = barrier,
                            .coordinates = {k_times(k, block, GPU_SCALE_PANEL), k_over(k, column, GPU_SCALE_PANEL)}});
  }
}

// A thread's two rows of a fragment stand for adjacent columns of B, which thus share a load of scales and a store.
WeightTile *weight_tile_await(const QuantTmaLoader *loader, Val iteration, Val column, int blocks) {
  WeightTile *weight_tile = NEW(loader->problem->gen->arena, WeightTile, 1);
  weight_tile->loader = loader;
  weight_tile->stage = stage_of(loader, iteration);
  weight_tile->column = column;
  weight_tile->blocks = blocks;
  mbarrier_wait(&loader->full, iteration);
  return weight_tile;
}

static BlockScale fetch_scale(const WeightTile *weight_tile, int block, int k_index) {
  const GemmProblem *problem = weight_tile->loader->problem;
  const Quantization *quant = weight_tile->loader->quant;
  KirBuilder *k = problem->gen->k;
  int size = dtype_size(problem->type), blocks = weight_tile_blocks(problem), columns = problem->config.tile_n;
  Val index = k_add(k, k_times(k, weight_tile->column, blocks),
                    k_times(k, k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), QUAD), 2));
  int64_t further = (int64_t)block * WGMMA_M * blocks + k_index / quant->block_size * GPU_SCALE_PANEL;
  Val byte = k_plus(k, k_add(k, weight_tile->stage, k_times(k, index, size)),
                    (int64_t)columns * K_TILE_BYTES + further * size);
  BlockScale scale = {.scales = k_load(k, k_shared_at(byte), 2 * size, 0)};
  if (quant->zero_points)
    scale.zeros = k_load(k, k_shared_at(k_plus(k, byte, table_bytes(problem, columns))), 2 * size, 0);
  return scale;
}

static int vector_steps(const QuantTmaLoader *loader) {
  return QUANT_VECTOR_BITS / loader->quant->bits / (2 * loader->problem->vector_length);
}

// One ldmatrix brings two vectors of each of the thread's two columns.
static Val fetch_vectors(const WeightTile *weight_tile, int first, int block) {
  KirBuilder *k = weight_tile->loader->problem->gen->k;
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  Val column = k_add(k, k_times(k, k_modulo(k, lane, 8), 2), k_modulo(k, k_over(k, lane, 8), 2));
  Val byte = swizzled_byte(k, column, k_plus(k, k_over(k, lane, 16), first));
  byte = k_add(k, weight_tile->stage, k_add(k, byte, k_times(k, weight_tile->column, K_TILE_BYTES)));
  return ldmatrix_x4(k, k_plus(k, byte, (int64_t)block * WGMMA_M * K_TILE_BYTES), false);
}

void weight_tile_fetch(WeightTile *weight_tile, int steps) {
  const QuantTmaLoader *loader = weight_tile->loader;
  for (; weight_tile->fetched_steps < steps; weight_tile->fetched_steps++) {
    int step = weight_tile->fetched_steps, k_index = step * 2 * loader->problem->vector_length,
        vector = step / vector_steps(loader);
    for (int block = 0; block < weight_tile->blocks; block++) {
      if (step % (2 * vector_steps(loader)) == 0)
        weight_tile->words[vector / 2][block] = fetch_vectors(weight_tile, vector, block);
      weight_tile->scales[step][block] = k_index % loader->quant->block_size ? weight_tile->scales[step - 1][block]
                                                                             : fetch_scale(weight_tile, block, k_index);
    }
  }
}

void weight_tile_dequantize(const WeightTile *weight_tile, int step, int block, Var fragment) {
  const QuantTmaLoader *loader = weight_tile->loader;
  KirBuilder *k = loader->problem->gen->k;
  int vector = step / vector_steps(loader);
  BlockScale scale = weight_tile->scales[step][block];
  for (int i = 0; i < 4; i++) {
    scale.position = i % 2;
    Val word = weight_tile->words[vector / 2][block] + vector % 2 * 2 + i % 2;
    Val operand = dequantize_operand(k, loader->quant, word, scale, step % vector_steps(loader) * 2 + i / 2);
    k_set(k, fragment + i, round_for_tf32(k, loader->problem->type, operand));
  }
}
