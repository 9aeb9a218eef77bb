// Products on mma.sync tensor cores, or in true float32 on the same tiles.
#include "kernels/gemm/mma_sync.h"

enum { STEP_BYTES = 32, ROLLED_FMA_SUMS = 32 };

typedef struct Staged {
  const Product *product;
  KirBuilder *k;
  int threads, stage_bytes;
  Val lane, row, column, slice; // the subgroup's place in the tile and in each slab
  Val first_piece;
  int share; // the pieces that this thread finishes
  Sums sums;
  Loader loader;
} Staged;

static void take_words(const Staged *s, Val first, Val *words) {
  for (int i = 0; i < 4; i++) words[i] = fragments_rounded(s->k, s->product->type, first + i);
}

static Val load_b_pair(const Staged *s, Val tile, Val step, int pair) {
  KirBuilder *k = s->k;
  Val low = k_modulo(k, s->lane, 8), middle = k_modulo(k, k_over(k, s->lane, 8), 2), high = k_over(k, s->lane, 16);
  if (!s->product->b_is_transposed) {
    Val byte = swizzled_byte(k, k_add(k, k_times(k, high, 8), low), k_add(k, middle, k_times(k, step, 2)));
    byte = k_add(k, byte, k_times(k, s->column, SLAB_BYTES));
    return fragments_load(k, k_plus(k, k_add(k, tile, byte), (int64_t)pair * 16 * SLAB_BYTES), false);
  }
  Val piece = k_plus(k, k_add(k, k_over(k, s->column, 8), high), (int64_t)2 * pair);
  Val byte = swizzled_byte(k, k_modulo(k, s->lane, 16), k_modulo(k, piece, SLAB_PIECES));
  byte = k_add(k, byte, k_times(k, k_over(k, piece, SLAB_PIECES), (int64_t)PANEL_COLUMNS * SLAB_BYTES));
  return fragments_load(k, k_add(k, k_add(k, tile, byte), k_times(k, step, (int64_t)16 * SLAB_BYTES)), true);
}

static void multiply_on_matrices(const Staged *s, Val a_tile, Val b_tile, int bytes) {
  KirBuilder *k = s->k;
  PackedSlab packed = {&s->sums, b_tile, .column = s->column};
  for (int first = 0; first * STEP_BYTES < bytes; first += s->product->tiling.slices) {
    Val step = k_plus(k, s->slice, first);
    Val a[MAX_FRAGMENTS][4], b[2 * MAX_FRAGMENTS];
    Val byte = swizzled_byte(k, k_modulo(k, s->lane, 16), k_add(k, k_over(k, s->lane, 16), k_times(k, step, 2)));
    byte = k_add(k, a_tile, k_add(k, byte, k_times(k, s->row, SLAB_BYTES)));
    for (int i = 0; i < s->sums.down; i++)
      take_words(s, fragments_load(k, k_plus(k, byte, (int64_t)i * FRAGMENT_ROWS * SLAB_BYTES), false), a[i]);
    if (s->product->step->gemm.b.quant.interleave)
      packed_slab_unpack(&packed, step, b);
    else
      for (int j = 0; j < s->sums.across; j += 2) take_words(s, load_b_pair(s, b_tile, step, j / 2), &b[2 * j]);
    for (int j = 0; j < s->sums.across; j++)
      for (int i = 0; i < s->sums.down; i++)
        fragments_multiply(k, sums_fragment(&s->sums, i, j), s->product->type, a[i], &b[2 * j]);
  }
}

static void multiply_piece(const Staged *s, Val a_tile, Val b_tile, Val piece) {
  KirBuilder *k = s->k;
  Val a[2 * MAX_FRAGMENTS];
  Val a_byte =
      k_add(k, k_add(k, a_tile, k_times(k, s->row, SLAB_BYTES)), swizzled_byte(k, k_over(k, s->lane, 4), piece));
  for (int row = 0; row < 2 * s->sums.down; row++)
    a[row] = k_load(k, k_shared_at(k_plus(k, a_byte, (int64_t)row * 8 * SLAB_BYTES)), VECTOR_BYTES, 0);
  for (int column = 0; column < 2 * s->sums.across; column++) {
    Val b_row = k_plus(k, k_times(k, k_modulo(k, s->lane, 4), 2), column % 2);
    Val b_byte = k_add(k, k_add(k, b_tile, k_times(k, s->column, SLAB_BYTES)), swizzled_byte(k, b_row, piece));
    Val b = k_load(k, k_shared_at(k_plus(k, b_byte, (int64_t)(column / 2) * 8 * SLAB_BYTES)), VECTOR_BYTES, 0);
    for (int row = 0; row < 2 * s->sums.down; row++) {
      Var variable = sums_fragment(&s->sums, row / 2, column / 2) + row % 2 * 2 + column % 2;
      Val sum = k_get(k, variable);
      for (int i = 0; i < s->product->unit; i++)
        sum = k_fma(k, element_unpack(k, s->product->type, a[row], i), element_unpack(k, s->product->type, b, i), sum);
      k_set(k, variable, sum);
    }
  }
}

static void multiply_slab(const Staged *s, Val stage) {
  KirBuilder *k = s->k;
  const Product *product = s->product;
  Val b_tile = k_plus(k, stage, (int64_t)product->tiling.rows * SLAB_BYTES);
  int bytes = (int)MIN(dim_high(product->depth), product->slab_depth) * dtype_size(product->type);
  int slices = product->tiling.slices, pieces = (int)ceil_div(bytes / VECTOR_BYTES, slices);
  if (product->uses_matrices) {
    multiply_on_matrices(s, stage, b_tile, bytes);
    return;
  }
  bool is_rolled = s->sums.down * s->sums.across * 4 >= ROLLED_FMA_SUMS && pieces > 2;
  Val first = is_rolled ? k_for(k, k_int(k, 0), k_int(k, pieces), k_int(k, 2)) : k_int(k, 0);
  for (int i = 0; i < (is_rolled ? 2 : pieces); i++)
    multiply_piece(s, stage, b_tile, k_add(k, k_times(k, k_plus(k, first, i), slices), s->slice));
  if (is_rolled) k_end(k);
}

static Val stage_of(const Staged *s, Val slab) {
  return k_times(s->k, k_modulo(s->k, slab, s->product->tiling.stages), s->stage_bytes);
}

static void run_main_loop(Staged *s, const Tile *tile, Val part) {
  KirBuilder *k = s->k;
  const Product *product = s->product;
  Gen *gen = product->gen;
  const Tiling *tiling = &product->tiling;
  Dim slabs = dim_ceil_div(product_slabs(product, LOOP_STAGED), dim_const(tiling->split));
  Val count = gen_size(gen, slabs), first = k_mul(k, part, count);
  bool all_fit = dim_high(slabs) <= tiling->stages && (gen->target->has_async_copy || dim_is(slabs, 1));
  int ahead = all_fit ? (int)dim_high(slabs) : MAX(tiling->stages - 1, 1);
  bool b_is_early = product->step->gemm.b.buffer->kind == BUFFER_WEIGHT && gen->target->has_dependent_launch;
  s->loader.may_overrun |= dim_low(slabs) < ahead;

  for (int i = 0; b_is_early && i < ahead; i++)
    loader_copy_b(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
  if (dim_is_const(slabs) && dim_hint(product_tile_count(product)) * tiling->split <= 2 * (int64_t)gen->target->units &&
      b_is_early)
    product_prefetch_weights(product, tile, k_plus(k, first, ahead), (int)slabs.constant - ahead, s->threads);
  if (b_is_early) sums_preload(&s->sums, s->first_piece, s->share, PRELOAD_WEIGHTS);
  gen_await_inputs(gen);
  for (int i = 0; i < ahead; i++) {
    loader_copy_a(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
    if (!b_is_early) loader_copy_b(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
    loader_commit(&s->loader);
  }
  if (sums_piece_count(&s->sums) * s->sums.piece <= ROLLED_FMA_SUMS)
    sums_preload(&s->sums, s->first_piece, s->share, PRELOAD_ALL);

  Val slab = k_for(k, k_int(k, 0), count, k_int(k, 1)), next = k_plus(k, slab, ahead);
  copies_await(&s->loader.copies, ahead - 1);
  if (!all_fit) {
    // What waits in registers cannot be loaded inside a branch.
    bool branches = gen->target->has_async_copy && !s->loader.unpacks;
    if (branches) k_if(k, k_binary(k, KIR_LT, next, count));
    loader_copy_a(&s->loader, k_add(k, first, next), stage_of(s, next));
    loader_copy_b(&s->loader, k_add(k, first, next), stage_of(s, next));
    if (branches) k_end(k);
  }
  multiply_slab(s, stage_of(s, slab));
  if (tiling->stages == 1 && !all_fit) k_do(k, KIR_BARRIER);
  loader_commit(&s->loader);
  k_end(k);
  if (!dim_is_const(slabs) || s->loader.unpacks) copies_await(&s->loader.copies, 0);
}

// Stores pieces so that neighbouring threads are neighbours in memory: `stride` bytes lie between a thread's parts.
static void store_pieces(const Staged *s, KirAddress address, int stride, int count, const Lanes *values) {
  int width = MIN(s->sums.piece, 4);
  for (int piece = 0; piece < count; piece++)
    for (int i = 0; i < s->sums.piece; i += width, address.displacement += stride)
      elements_store(s->k, product_sum_type(s->product), address, width, &values[piece].at[i], 0);
}

// Adds up this thread's share of what `parts` others stored, `part_bytes` apart.
static Lanes *add_parts(const Staged *s, KirAddress address, int stride, int parts, int part_bytes) {
  Lanes *totals = NEW(s->product->gen->arena, Lanes, s->share);
  for (int i = 0; i < parts * s->share; i++) {
    KirAddress piece = address;
    piece.displacement += (int64_t)(i / s->share) * part_bytes + i % s->share * ceil_div(s->sums.piece, 4) * stride;
    sums_add_stored(&s->sums, &totals[i % s->share], piece, stride);
  }
  return totals;
}

static const Lanes *join_slices(const Staged *s, const Lanes *own) {
  KirBuilder *k = s->k;
  const Tiling *tiling = &s->product->tiling;
  int twins = s->threads / tiling->slices, width = MIN(s->sums.piece, 4),
      slice_bytes = tiling->rows * tiling->columns * 4;
  Val slot = k_times(k, k_modulo(k, k_thread(k), twins), (int64_t)width * 4);
  k_do(k, KIR_BARRIER);
  store_pieces(s, k_shared_at(k_add(k, slot, k_times(k, s->slice, slice_bytes))), twins * width * 4,
               sums_piece_count(&s->sums), own);
  k_do(k, KIR_BARRIER);
  Val share = k_add(k, slot, k_times(k, s->slice, slice_bytes / tiling->slices));
  return add_parts(s, k_shared_at(share), twins * width * 4, tiling->slices, slice_bytes);
}

// Opens a branch that only the last part to arrive takes.
static const Lanes *join_parts(const Staged *s, const Lanes *own, Val part) {
  KirBuilder *k = s->k;
  Gen *gen = s->product->gen;
  const Tiling *tiling = &s->product->tiling;
  int width = MIN(s->sums.piece, 4), stride = s->threads * width * 4, part_words = tiling->rows * tiling->columns;
  gen_reserve_meeting(gen, product_tile_count(s->product), (int64_t)tiling->split * part_words * 4);
  Val start = k_add(k, k_times(k, k_group(k, 0), (int64_t)tiling->split * part_words), k_times(k, k_thread(k), width));
  store_pieces(s, gen_own_word(gen, LAUNCH_SCRATCH, k_add(k, start, k_times(k, part, part_words))), stride, s->share,
               own);
  k_if(k, gen_arrives_last(gen, k_group(k, 0), tiling->split));
  return add_parts(s, gen_own_word(gen, LAUNCH_SCRATCH, start), stride, tiling->split, part_words * 4);
}

static void finish(const Staged *s, Val part) {
  const Tiling *tiling = &s->product->tiling;
  Lanes *own = NEW(s->product->gen->arena, Lanes, sums_piece_count(&s->sums));
  for (int piece = 0; piece < sums_piece_count(&s->sums); piece++) own[piece] = sums_piece(&s->sums, piece);
  const Lanes *values = tiling->slices > 1 ? join_slices(s, own) : own;
  if (tiling->split > 1) values = join_parts(s, values, part);
  sums_finish(&s->sums, s->first_piece, s->share, values);
  if (tiling->split > 1) k_end(s->k);
}

void generate_staged(const Product *product) {
  const Tiling *tiling = &product->tiling;
  Staged s = {product, .threads = tiling_threads(tiling), .stage_bytes = tiling_stage_bytes(tiling)};
  KirBuilder *k = s.k = product_begin(product, s.threads);
  gen_grid(product->gen, product_tile_count(product), dim_const(tiling->split), dim_const(1));
  k_shared(k, tiling_shared_bytes(tiling), SLAB_BYTES);
  int rows = tiling->rows / tiling->down, columns = tiling->columns / tiling->across;
  int run = product->b_is_transposed ? 2 : MIN(columns / 4, MAX_LANES);
  Val subgroup = k_modulo(k, k_over(k, k_thread(k), SUBGROUP), (int64_t)tiling->down * tiling->across);
  Val part = tiling->split > 1 ? k_group(k, 1) : k_int(k, 0);
  s.lane = k_modulo(k, k_thread(k), SUBGROUP);
  s.row = k_times(k, k_over(k, subgroup, tiling->across), rows);
  s.column = k_times(k, k_modulo(k, subgroup, tiling->across), columns);
  Tile tile = product_tile(product, k_group(k, 0));
  s.sums = sums_create(product, rows / FRAGMENT_ROWS, columns / FRAGMENT_COLUMNS, FRAGMENT_ROWS, run);
  s.slice = k_over(k, k_thread(k), s.threads / tiling->slices);
  s.share = sums_piece_count(&s.sums) / tiling->slices;
  s.first_piece = k_times(k, s.slice, s.share);
  sums_start(&s.sums, &tile, s.row, s.column);
  s.loader = loader_create(product, &tile, s.threads, run);
  run_main_loop(&s, &tile, part);
  finish(&s, part);
}
