#include "kernels/gemm/wgmma_quant_pipeline.h"

#include "kernels/primitives/fragments.h"

enum { QUAD = 4, STAGE_ALIGNMENT = 1024 };

static int stretch_blocks(const Product *product) {
  return (int)ceil_div(stretch_depth(product), product->step->gemm.b.quant.block_size);
}

// Of the scales, and as many again of any zeros.
static int table_bytes(const Product *product, int columns) {
  return stretch_blocks(product) * columns * dtype_size(product->type);
}

static int loaded_bytes(const Product *product, int columns) {
  return columns * SLAB_BYTES + (product->step->gemm.b.quant.zero_points ? 2 : 1) * table_bytes(product, columns);
}

int stretch_bytes(const Product *product, int columns) {
  return (int)round_up(loaded_bytes(product, columns), STAGE_ALIGNMENT);
}

static int table_map(const Product *product, const Buffer *table) {
  int64_t panel = product->step->gemm.b.quant.block_count * GPU_SCALE_PANEL;
  KirTensorMap code = {.rank = 2,
                       .box = {stretch_blocks(product) * GPU_SCALE_PANEL, product->tiling.columns / GPU_SCALE_PANEL}};
  LaunchMap launch = {.sizes = {dim_const(panel), dim_ceil_div(product->columns, dim_const(GPU_SCALE_PANEL))},
                      .stride_bytes = {[1] = dim_const(panel * dtype_size(table->type))}};
  int map = gen_tensor_map(product->gen, table, dim_const(0), code, launch);
  // Copied as floats, they would be rounded to tf32.
  if (table->type == DT_F32) kir_kernel(product->gen->k)->maps.items[map].type = DT_I32;
  return map;
}

PackedRing packed_ring_create(const Product *product) {
  const Matrix *b = &product->step->gemm.b;
  const Tiling *tiling = &product->tiling;
  PackedRing ring = {product, &b->quant, .stage_bytes = stretch_bytes(product, tiling->columns)};
  KirTensorMap code = {.rank = 2, .box = {SLAB_BYTES / 4, tiling->columns}, .swizzle_bytes = SLAB_BYTES};
  LaunchMap launch = {.sizes = {b->column_stride, product->columns},
                      .stride_bytes = {[1] = dim_times(b->column_stride, 4)}};
  ring.words = gen_tensor_map(product->gen, b->buffer, b->offset, code, launch);
  ring.scales = table_map(product, b->quant.scales);
  if (b->quant.zero_points) ring.zeros = table_map(product, b->quant.zero_points);
  ring.first = k_shared(product->gen->k, tiling->stretches * ring.stage_bytes, STAGE_ALIGNMENT);
  return ring;
}

static Val stage_of(const PackedRing *ring, Val turn) {
  KirBuilder *k = ring->product->gen->k;
  return k_plus(k, k_times(k, k_modulo(k, turn, ring->full.count), ring->stage_bytes), ring->first);
}

// What lies past K or the last column arrives as zeros, and so unpacks to zeros.
void packed_ring_load(const PackedRing *ring, const Tile *tile, Val stretch, Val turn) {
  const Product *product = ring->product;
  KirBuilder *k = product->gen->k;
  int columns = product->tiling.columns;
  Val stage = stage_of(ring, turn), barrier = mbarrier_of(&ring->full, turn);
  mbarrier_expect(&ring->full, turn, loaded_bytes(product, columns));
  k_effect(k, KIR_TENSOR_LOAD, OPERANDS(stage, barrier, k_times(k, stretch, SLAB_BYTES / 4), tile->column),
           IMMEDIATES(ring->words, 0));
  Val block = k_over(k, k_times(k, stretch, stretch_depth(product)), ring->quant->block_size);
  for (int table = 0; table < (ring->quant->zero_points ? 2 : 1); table++) {
    Val to = k_plus(k, stage, columns * SLAB_BYTES + table * table_bytes(product, columns));
    k_effect(k, KIR_TENSOR_LOAD,
             OPERANDS(to, barrier, k_times(k, block, GPU_SCALE_PANEL), k_over(k, tile->column, GPU_SCALE_PANEL)),
             IMMEDIATES(table ? ring->zeros : ring->scales, 0));
  }
}

// The two rows that a thread has of a fragment stand for adjacent columns, which share a load of scales and a store.
Stretch *stretch_await(const PackedRing *ring, Val turn, Val column, int blocks) {
  Stretch *stretch = NEW(ring->product->gen->arena, Stretch, 1);
  stretch->ring = ring;
  stretch->stage = stage_of(ring, turn);
  stretch->column = column;
  stretch->blocks = blocks;
  mbarrier_await(&ring->full, turn);
  return stretch;
}

static BlockScale fetch_scale(const Stretch *stretch, int block, int depth) {
  const Product *product = stretch->ring->product;
  const Quantization *quant = stretch->ring->quant;
  KirBuilder *k = product->gen->k;
  int size = dtype_size(product->type), blocks = stretch_blocks(product), columns = product->tiling.columns;
  Val index =
      k_add(k, k_times(k, stretch->column, blocks), k_times(k, k_over(k, k_modulo(k, k_thread(k), SUBGROUP), QUAD), 2));
  int64_t further = (int64_t)block * WARPGROUP_ROWS * blocks + depth / quant->block_size * GPU_SCALE_PANEL;
  Val byte =
      k_plus(k, k_add(k, stretch->stage, k_times(k, index, size)), (int64_t)columns * SLAB_BYTES + further * size);
  BlockScale scale = {.scales = k_load(k, k_shared_at(byte), 2 * size, 0)};
  if (quant->zero_points)
    scale.zeros = k_load(k, k_shared_at(k_plus(k, byte, table_bytes(product, columns))), 2 * size, 0);
  return scale;
}

static int piece_steps(const PackedRing *ring) {
  return QUANT_VECTOR_BITS / ring->quant->bits / (2 * ring->product->unit);
}

// One load brings two pieces of the thread's two columns.
static Val fetch_pieces(const Stretch *stretch, int first, int block) {
  KirBuilder *k = stretch->ring->product->gen->k;
  Val lane = k_modulo(k, k_thread(k), SUBGROUP);
  Val column = k_add(k, k_times(k, k_modulo(k, lane, 8), 2), k_modulo(k, k_over(k, lane, 8), 2));
  Val byte = swizzled_byte(k, column, k_plus(k, k_over(k, lane, 16), first));
  byte = k_add(k, stretch->stage, k_add(k, byte, k_times(k, stretch->column, SLAB_BYTES)));
  return fragments_load(k, k_plus(k, byte, (int64_t)block * WARPGROUP_ROWS * SLAB_BYTES), false);
}

void stretch_fetch(Stretch *stretch, int steps) {
  const PackedRing *ring = stretch->ring;
  for (; stretch->fetched_steps < steps; stretch->fetched_steps++) {
    int step = stretch->fetched_steps, depth = step * 2 * ring->product->unit, piece = step / piece_steps(ring);
    for (int block = 0; block < stretch->blocks; block++) {
      if (step % (2 * piece_steps(ring)) == 0) stretch->words[piece / 2][block] = fetch_pieces(stretch, piece, block);
      stretch->scales[step][block] =
          depth % ring->quant->block_size ? stretch->scales[step - 1][block] : fetch_scale(stretch, block, depth);
    }
  }
}

void stretch_unpack(const Stretch *stretch, int step, int block, Var fragment) {
  const PackedRing *ring = stretch->ring;
  KirBuilder *k = ring->product->gen->k;
  int piece = step / piece_steps(ring);
  BlockScale scale = stretch->scales[step][block];
  for (int i = 0; i < 4; i++) {
    scale.position = i % 2;
    Val word = stretch->words[piece / 2][block] + piece % 2 * 2 + i % 2;
    Val operand = unpack_operand(k, ring->quant, word, scale, step % piece_steps(ring) * 2 + i / 2);
    k_set(k, fragment + i, fragments_rounded(k, ring->product->type, operand));
  }
}
