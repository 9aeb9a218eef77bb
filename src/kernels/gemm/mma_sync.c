// Products on mma.sync tensor cores, or in true float32 on the same tiles.
#include "kernels/gemm/mma_sync.h"

enum { STEP_BYTES = 32, ROLLED_FMA_SUMS = 32 };

typedef struct Staged {
  const GemmProblem *problem;
  KirBuilder *k;
  int threads, stage_bytes;
  Val lane, row, column, slice; // the subgroup's place in the tile and in each slab
  Val first_piece;
  int share; // the pieces that this thread finishes
  Sums sums;
  Loader loader;
} Staged;

static void take_words(const Staged *s, Val first, Val *words) {
  for (int i = 0; i < 4; i++) words[i] = round_for_tf32(s->k, s->problem->type, first + i);
}

static Val load_b_pair(const Staged *s, Val tile, Val step, int pair) {
  KirBuilder *k = s->k;
  Val low = k_modulo(k, s->lane, 8), middle = k_modulo(k, k_over(k, s->lane, 8), 2), high = k_over(k, s->lane, 16);
  if (!s->problem->b_is_n_major) {
    Val byte = swizzled_byte(k, k_add(k, k_times(k, high, 8), low), k_add(k, middle, k_times(k, step, 2)));
    byte = k_add(k, byte, k_times(k, s->column, K_TILE_BYTES));
    return ldmatrix_x4(k, k_plus(k, k_add(k, tile, byte), (int64_t)pair * 16 * K_TILE_BYTES), false);
  }
  Val piece = k_plus(k, k_add(k, k_over(k, s->column, 8), high), (int64_t)2 * pair);
  Val byte = swizzled_byte(k, k_modulo(k, s->lane, 16), k_modulo(k, piece, K_TILE_VECTORS));
  byte = k_add(k, byte, k_times(k, k_over(k, piece, K_TILE_VECTORS), (int64_t)PANEL_COLUMNS * K_TILE_BYTES));
  return ldmatrix_x4(k, k_add(k, k_add(k, tile, byte), k_times(k, step, (int64_t)16 * K_TILE_BYTES)), true);
}

static void multiply_on_matrices(const Staged *s, Val a_tile, Val b_tile, int bytes) {
  KirBuilder *k = s->k;
  PackedSlab packed = {&s->sums, b_tile, .column = s->column};
  for (int first = 0; first * STEP_BYTES < bytes; first += s->problem->config.warps_k) {
    Val step = k_plus(k, s->slice, first);
    Val a[MAX_FRAGMENTS][4], b[2 * MAX_FRAGMENTS];
    Val byte = swizzled_byte(k, k_modulo(k, s->lane, 16), k_add(k, k_over(k, s->lane, 16), k_times(k, step, 2)));
    byte = k_add(k, a_tile, k_add(k, byte, k_times(k, s->row, K_TILE_BYTES)));
    for (int i = 0; i < s->sums.down; i++)
      take_words(s, ldmatrix_x4(k, k_plus(k, byte, (int64_t)i * FRAGMENT_ROWS * K_TILE_BYTES), false), a[i]);
    if (s->problem->step->gemm.b.quant.interleave)
      packed_k_tile_unpack(&packed, step, b);
    else
      for (int j = 0; j < s->sums.across; j += 2) take_words(s, load_b_pair(s, b_tile, step, j / 2), &b[2 * j]);
    for (int j = 0; j < s->sums.across; j++)
      for (int i = 0; i < s->sums.down; i++)
        warp_mma(k, sums_fragment(&s->sums, i, j), s->problem->type, a[i], &b[2 * j]);
  }
}

static void multiply_piece(const Staged *s, Val a_tile, Val b_tile, Val piece) {
  KirBuilder *k = s->k;
  Val a[2 * MAX_FRAGMENTS];
  Val a_byte =
      k_add(k, k_add(k, a_tile, k_times(k, s->row, K_TILE_BYTES)), swizzled_byte(k, k_over(k, s->lane, 4), piece));
  for (int row = 0; row < 2 * s->sums.down; row++)
    a[row] = k_load(k, k_shared_at(k_plus(k, a_byte, (int64_t)row * 8 * K_TILE_BYTES)), VECTOR_BYTES, 0);
  for (int column = 0; column < 2 * s->sums.across; column++) {
    Val b_row = k_plus(k, k_times(k, k_modulo(k, s->lane, 4), 2), column % 2);
    Val b_byte = k_add(k, k_add(k, b_tile, k_times(k, s->column, K_TILE_BYTES)), swizzled_byte(k, b_row, piece));
    Val b = k_load(k, k_shared_at(k_plus(k, b_byte, (int64_t)(column / 2) * 8 * K_TILE_BYTES)), VECTOR_BYTES, 0);
    for (int row = 0; row < 2 * s->sums.down; row++) {
      Var variable = sums_fragment(&s->sums, row / 2, column / 2) + row % 2 * 2 + column % 2;
      Val sum = k_get(k, variable);
      for (int i = 0; i < s->problem->vector_length; i++)
        sum = k_fma(k, element_unpack(k, s->problem->type, a[row], i), element_unpack(k, s->problem->type, b, i), sum);
      k_set(k, variable, sum);
    }
  }
}

static void multiply_k_tile(const Staged *s, Val stage) {
  KirBuilder *k = s->k;
  const GemmProblem *problem = s->problem;
  Val b_tile = k_plus(k, stage, (int64_t)problem->config.tile_m * K_TILE_BYTES);
  int bytes = (int)MIN(dim_high(problem->k), problem->tile_k) * dtype_size(problem->type);
  int slices = problem->config.warps_k, pieces = (int)ceil_div(bytes / VECTOR_BYTES, slices);
  if (problem->uses_mma) {
    multiply_on_matrices(s, stage, b_tile, bytes);
    return;
  }
  bool is_rolled = s->sums.down * s->sums.across * 4 >= ROLLED_FMA_SUMS && pieces > 2;
  Val first = is_rolled ? k_for(k, k_int(k, 0), k_int(k, pieces), k_int(k, 2)) : k_int(k, 0);
  for (int i = 0; i < (is_rolled ? 2 : pieces); i++)
    multiply_piece(s, stage, b_tile, k_add(k, k_times(k, k_plus(k, first, i), slices), s->slice));
  if (is_rolled) k_end(k);
}

static Val stage_of(const Staged *s, Val k_tile) {
  return k_times(s->k, k_modulo(s->k, k_tile, s->problem->config.stages), s->stage_bytes);
}

static void run_main_loop(Staged *s, const TileOrigin *tile, Val part) {
  KirBuilder *k = s->k;
  const GemmProblem *problem = s->problem;
  Gen *gen = problem->gen;
  const TileConfig *config = &problem->config;
  Dim k_tiles = dim_ceil_div(gemm_k_tiles(problem, &problem->config), dim_const(config->split_k));
  Val count = gen_size(gen, k_tiles), first = k_mul(k, part, count);
  bool all_fit = dim_high(k_tiles) <= config->stages && (gen->target->has_cp_async || dim_is(k_tiles, 1));
  int ahead = all_fit ? (int)dim_high(k_tiles) : MAX(config->stages - 1, 1);
  bool b_is_early = problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT && gen->target->has_dependent_launch;
  s->loader.may_overrun |= dim_low(k_tiles) < ahead;

  for (int i = 0; b_is_early && i < ahead; i++)
    loader_copy_b(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
  if (dim_is_const(k_tiles) &&
      dim_hint(gemm_tile_count(problem)) * config->split_k <= 2 * (int64_t)gen->target->sm_count && b_is_early)
    gemm_prefetch_weights(problem, tile, k_plus(k, first, ahead), (int)k_tiles.constant - ahead, s->threads);
  if (b_is_early) sums_preload(&s->sums, s->first_piece, s->share, PRELOAD_WEIGHTS);
  gen_await_inputs(gen);
  for (int i = 0; i < ahead; i++) {
    loader_copy_a(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
    if (!b_is_early) loader_copy_b(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
    loader_commit(&s->loader);
  }
  if (sums_piece_count(&s->sums) * s->sums.piece <= ROLLED_FMA_SUMS)
    sums_preload(&s->sums, s->first_piece, s->share, PRELOAD_ALL);

  Val k_tile = k_for(k, k_int(k, 0), count, k_int(k, 1)), next = k_plus(k, k_tile, ahead);
  async_copies_wait(&s->loader.copies, ahead - 1);
  if (!all_fit) {
    // What waits in registers cannot be loaded inside a branch.
    bool branches = gen->target->has_cp_async && !s->loader.unpacks;
    if (branches) k_if(k, k_binary(k, KIR_LT, next, count));
    loader_copy_a(&s->loader, k_add(k, first, next), stage_of(s, next));
    loader_copy_b(&s->loader, k_add(k, first, next), stage_of(s, next));
    if (branches) k_end(k);
  }
  multiply_k_tile(s, stage_of(s, k_tile));
  if (config->stages == 1 && !all_fit) k_do(k, KIR_BARRIER);
  loader_commit(&s->loader);
  k_end(k);
  if (!dim_is_const(k_tiles) || s->loader.unpacks) async_copies_wait(&s->loader.copies, 0);
}

// Stores pieces so that neighbouring threads are neighbours in memory: `stride` bytes lie between a thread's parts.
static void store_pieces(const Staged *s, KirAddress address, int stride, int count, const ValVector *values) {
  int width = MIN(s->sums.piece, 4);
  for (int piece = 0; piece < count; piece++)
    for (int i = 0; i < s->sums.piece; i += width, address.displacement += stride)
      elements_store(s->k, gemm_accumulator_type(s->problem), address, width, &values[piece].at[i], 0);
}

// Adds up this thread's share of what `parts` others stored, `part_bytes` apart.
static ValVector *add_parts(const Staged *s, KirAddress address, int stride, int parts, int part_bytes) {
  ValVector *totals = NEW(s->problem->gen->arena, ValVector, s->share);
  for (int i = 0; i < parts * s->share; i++) {
    KirAddress piece = address;
    piece.displacement += (int64_t)(i / s->share) * part_bytes + i % s->share * ceil_div(s->sums.piece, 4) * stride;
    sums_add_stored(&s->sums, &totals[i % s->share], piece, stride);
  }
  return totals;
}

static const ValVector *join_slices(const Staged *s, const ValVector *own) {
  KirBuilder *k = s->k;
  const TileConfig *config = &s->problem->config;
  int twins = s->threads / config->warps_k, width = MIN(s->sums.piece, 4),
      slice_bytes = config->tile_m * config->tile_n * 4;
  Val slot = k_times(k, k_modulo(k, k_thread(k), twins), (int64_t)width * 4);
  k_do(k, KIR_BARRIER);
  store_pieces(s, k_shared_at(k_add(k, slot, k_times(k, s->slice, slice_bytes))), twins * width * 4,
               sums_piece_count(&s->sums), own);
  k_do(k, KIR_BARRIER);
  Val share = k_add(k, slot, k_times(k, s->slice, slice_bytes / config->warps_k));
  return add_parts(s, k_shared_at(share), twins * width * 4, config->warps_k, slice_bytes);
}

// Opens a branch that only the last part to arrive takes.
static const ValVector *join_parts(const Staged *s, const ValVector *own, Val part) {
  KirBuilder *k = s->k;
  Gen *gen = s->problem->gen;
  const TileConfig *config = &s->problem->config;
  int width = MIN(s->sums.piece, 4), stride = s->threads * width * 4, part_words = config->tile_m * config->tile_n;
  gen_reserve_split_reduction(gen, gemm_tile_count(s->problem), (int64_t)config->split_k * part_words * 4);
  Val start =
      k_add(k, k_times(k, k_group(k, 0), (int64_t)config->split_k * part_words), k_times(k, k_thread(k), width));
  store_pieces(s, gen_launch_word(gen, LAUNCH_SCRATCH, k_add(k, start, k_times(k, part, part_words))), stride, s->share,
               own);
  k_if(k, gen_arrives_last(gen, k_group(k, 0), config->split_k));
  return add_parts(s, gen_launch_word(gen, LAUNCH_SCRATCH, start), stride, config->split_k, part_words * 4);
}

static void finish(const Staged *s, Val part) {
  const TileConfig *config = &s->problem->config;
  ValVector *own = NEW(s->problem->gen->arena, ValVector, sums_piece_count(&s->sums));
  for (int piece = 0; piece < sums_piece_count(&s->sums); piece++) own[piece] = sums_piece(&s->sums, piece);
  const ValVector *values = config->warps_k > 1 ? join_slices(s, own) : own;
  if (config->split_k > 1) values = join_parts(s, values, part);
  sums_finish(&s->sums, s->first_piece, s->share, values);
  if (config->split_k > 1) k_end(s->k);
}

void generate_staged(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Staged s = {problem, .threads = config_threads(config), .stage_bytes = config_stage_bytes(config)};
  KirBuilder *k = s.k = gemm_begin_kernel(problem, s.threads);
  gen_grid(problem->gen, gemm_tile_count(problem), dim_const(config->split_k), dim_const(1));
  k_shared(k, config_shared_bytes(config), K_TILE_BYTES);
  int rows = config->tile_m / config->warps_m, columns = config->tile_n / config->warps_n;
  int run = problem->b_is_n_major ? 2 : MIN(columns / 4, MAX_VECTOR_WIDTH);
  Val subgroup = k_modulo(k, k_over(k, k_thread(k), WARP_SIZE), (int64_t)config->warps_m * config->warps_n);
  Val part = config->split_k > 1 ? k_group(k, 1) : k_int(k, 0);
  s.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  s.row = k_times(k, k_over(k, subgroup, config->warps_n), rows);
  s.column = k_times(k, k_modulo(k, subgroup, config->warps_n), columns);
  TileOrigin tile = gemm_tile_origin(problem, k_group(k, 0));
  s.sums = sums_create(problem, rows / FRAGMENT_ROWS, columns / FRAGMENT_COLUMNS, FRAGMENT_ROWS, run);
  s.slice = k_over(k, k_thread(k), s.threads / config->warps_k);
  s.share = sums_piece_count(&s.sums) / config->warps_k;
  s.first_piece = k_times(k, s.slice, s.share);
  sums_start(&s.sums, &tile, s.row, s.column);
  s.loader = loader_create(problem, &tile, s.threads, run);
  run_main_loop(&s, &tile, part);
  finish(&s, part);
}
