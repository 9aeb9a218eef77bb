#include "kernels/gemm/wgmma_quant_pipeline.h"

#include "kernels/primitives/fragments.h"

enum { QUAD = 4, STAGE_ALIGNMENT = 1024 };

static int stretch_blocks(const GemmProblem *problem) {
  return (int)ceil_div(weight_tile_k(problem), problem->step->gemm.b.quant.block_size);
}

// Of the scales, and as many again of any zeros.
static int table_bytes(const GemmProblem *problem, int columns) {
  return stretch_blocks(problem) * columns * dtype_size(problem->type);
}

static int loaded_bytes(const GemmProblem *problem, int columns) {
  return columns * K_TILE_BYTES + (problem->step->gemm.b.quant.zero_points ? 2 : 1) * table_bytes(problem, columns);
}

int weight_stage_bytes(const GemmProblem *problem, int columns) {
  return (int)round_up(loaded_bytes(problem, columns), STAGE_ALIGNMENT);
}

static int table_map(const GemmProblem *problem, const Buffer *table) {
  int64_t panel = problem->step->gemm.b.quant.block_count * GPU_SCALE_PANEL;
  KirTensorMap code = {.rank = 2,
                       .box = {stretch_blocks(problem) * GPU_SCALE_PANEL, problem->config.tile_n / GPU_SCALE_PANEL}};
  LaunchMap launch = {.sizes = {dim_const(panel), dim_ceil_div(problem->n, dim_const(GPU_SCALE_PANEL))},
                      .stride_bytes = {[1] = dim_const(panel * dtype_size(table->type))}};
  int map = gen_tensor_map(problem->gen, table, dim_const(0), code, launch);
  // Copied as floats, they would be rounded to tf32.
  if (table->type == DT_F32) kir_kernel(problem->gen->k)->maps.items[map].type = DT_I32;
  return map;
}

PackedRing packed_ring_create(const GemmProblem *problem) {
  const Matrix *b = &problem->step->gemm.b;
  const TileConfig *config = &problem->config;
  PackedRing ring = {problem, &b->quant, .stage_bytes = weight_stage_bytes(problem, config->tile_n)};
  KirTensorMap code = {.rank = 2, .box = {K_TILE_BYTES / 4, config->tile_n}, .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {.sizes = {b->column_stride, problem->n}, .stride_bytes = {[1] = dim_times(b->column_stride, 4)}};
  ring.words = gen_tensor_map(problem->gen, b->buffer, b->offset, code, launch);
  ring.scales = table_map(problem, b->quant.scales);
  if (b->quant.zero_points) ring.zeros = table_map(problem, b->quant.zero_points);
  ring.first = k_shared(problem->gen->k, config->wgmma_quant.weight_stages * ring.stage_bytes, STAGE_ALIGNMENT);
  return ring;
}

static Val stage_of(const PackedRing *ring, Val turn) {
  KirBuilder *k = ring->problem->gen->k;
  return k_plus(k, k_times(k, k_modulo(k, turn, ring->full.count), ring->stage_bytes), ring->first);
}

// What lies past K or the last column arrives as zeros, and so unpacks to zeros.
void packed_ring_load(const PackedRing *ring, const TileOrigin *tile, Val stretch, Val turn) {
  const GemmProblem *problem = ring->problem;
  KirBuilder *k = problem->gen->k;
  int columns = problem->config.tile_n;
  Val stage = stage_of(ring, turn), barrier = mbarrier_of(&ring->full, turn);
  mbarrier_expect_tx(&ring->full, turn, loaded_bytes(problem, columns));
  k_tma_load(k, (TmaLoad){.map = ring->words,
                          .tile = stage,
                          .barrier = barrier,
                          .coordinates = {k_times(k, stretch, K_TILE_BYTES / 4), tile->column}});
  Val block = k_over(k, k_times(k, stretch, weight_tile_k(problem)), ring->quant->block_size);
  for (int table = 0; table < (ring->quant->zero_points ? 2 : 1); table++) {
    Val to = k_plus(k, stage, columns * K_TILE_BYTES + table * table_bytes(problem, columns));
    k_tma_load(
        k, (TmaLoad){.map = table ? ring->zeros : ring->scales,
                     .tile = to,
                     .barrier = barrier,
                     .coordinates = {k_times(k, block, GPU_SCALE_PANEL), k_over(k, tile->column, GPU_SCALE_PANEL)}});
  }
}

// The two rows that a thread has of a fragment stand for adjacent columns, which share a load of scales and a store.
Stretch *stretch_await(const PackedRing *ring, Val turn, Val column, int blocks) {
  Stretch *stretch = NEW(ring->problem->gen->arena, Stretch, 1);
  stretch->ring = ring;
  stretch->stage = stage_of(ring, turn);
  stretch->column = column;
  stretch->blocks = blocks;
  mbarrier_wait(&ring->full, turn);
  return stretch;
}

static BlockScale fetch_scale(const Stretch *stretch, int block, int depth) {
  const GemmProblem *problem = stretch->ring->problem;
  const Quantization *quant = stretch->ring->quant;
  KirBuilder *k = problem->gen->k;
  int size = dtype_size(problem->type), blocks = stretch_blocks(problem), columns = problem->config.tile_n;
  Val index = k_add(k, k_times(k, stretch->column, blocks),
                    k_times(k, k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), QUAD), 2));
  int64_t further = (int64_t)block * WGMMA_M * blocks + depth / quant->block_size * GPU_SCALE_PANEL;
  Val byte =
      k_plus(k, k_add(k, stretch->stage, k_times(k, index, size)), (int64_t)columns * K_TILE_BYTES + further * size);
  BlockScale scale = {.scales = k_load(k, k_shared_at(byte), 2 * size, 0)};
  if (quant->zero_points)
    scale.zeros = k_load(k, k_shared_at(k_plus(k, byte, table_bytes(problem, columns))), 2 * size, 0);
  return scale;
}

static int piece_steps(const PackedRing *ring) {
  return QUANT_VECTOR_BITS / ring->quant->bits / (2 * ring->problem->vector_length);
}

// One load brings two pieces of the thread's two columns.
static Val fetch_pieces(const Stretch *stretch, int first, int block) {
  KirBuilder *k = stretch->ring->problem->gen->k;
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  Val column = k_add(k, k_times(k, k_modulo(k, lane, 8), 2), k_modulo(k, k_over(k, lane, 8), 2));
  Val byte = swizzled_byte(k, column, k_plus(k, k_over(k, lane, 16), first));
  byte = k_add(k, stretch->stage, k_add(k, byte, k_times(k, stretch->column, K_TILE_BYTES)));
  return ldmatrix_x4(k, k_plus(k, byte, (int64_t)block * WGMMA_M * K_TILE_BYTES), false);
}

void stretch_fetch(Stretch *stretch, int steps) {
  const PackedRing *ring = stretch->ring;
  for (; stretch->fetched_steps < steps; stretch->fetched_steps++) {
    int step = stretch->fetched_steps, depth = step * 2 * ring->problem->vector_length,
        piece = step / piece_steps(ring);
    for (int block = 0; block < stretch->blocks; block++) {
      if (step % (2 * piece_steps(ring)) == 0) stretch->words[piece / 2][block] = fetch_pieces(stretch, piece, block);
      stretch->scales[step][block] =
          depth % ring->quant->block_size ? stretch->scales[step - 1][block] : fetch_scale(stretch, block, depth);
    }
  }
}

void stretch_unpack(const Stretch *stretch, int step, int block, Var fragment) {
  const PackedRing *ring = stretch->ring;
  KirBuilder *k = ring->problem->gen->k;
  int piece = step / piece_steps(ring);
  BlockScale scale = stretch->scales[step][block];
  for (int i = 0; i < 4; i++) {
    scale.position = i % 2;
    Val word = stretch->words[piece / 2][block] + piece % 2 * 2 + i % 2;
    Val operand = dequantize_operand(k, ring->quant, word, scale, step % piece_steps(ring) * 2 + i / 2);
    k_set(k, fragment + i, round_for_tf32(k, ring->problem->type, operand));
  }
}
