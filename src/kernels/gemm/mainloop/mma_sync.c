// The multistage GEMM of CUTLASS's Ampere kernels, on mma.sync tensor cores or, on the same tiles, on FMA. Every thread
// both copies and multiplies, and one barrier per k-tile orders the two. With S stages:
//
//     global --cp.async--> shared stage (t + S - 1) % S
//                          shared stage t % S --ldmatrix--> fragments --mma--> accumulators
//
// Targets without cp.async copy through registers. After the main loop, sliced-K (warps_k) is reduced through shared
// memory, and split-K through scratch memory, by the last workgroup to arrive. A convolution is an implicit GEMM that
// differs only in its loader.
#include "kernels/cost/mma_sync.h"
#include "kernels/cost/gemm.h"
#include "kernels/gemm/loader/copy.h"
#include "kernels/gemm/loader/copy_quant.h"
#include "kernels/gemm/mainloop/warp_product.h"

enum { DEEP_STAGES = 12, STEP_BYTES = 32, ROLLED_FMA_ACCUMULATORS = 32 };

typedef struct MmaSyncLoop {
  const GemmProblem *problem;
  KirBuilder *k;
  int threads, stage_bytes;
  Val lane, row, column, warp_k; // the warp's place in the tile and in each k-tile
  Val first_chunk;
  int own_chunks; // the chunks of accumulators that this thread finishes
  Accumulators acc;
  WarpProduct product;
  CopyLoader loader;
} MmaSyncLoop;

static void take_words(const MmaSyncLoop *s, Val first, Val *words) {
  for (int i = 0; i < 4; i++)
    words[i] = s->problem->uses_mma ? round_for_tf32(s->k, s->problem->type, first + i) : first + i;
}

static Val b_tile_of(const MmaSyncLoop *s, Val stage) {
  return k_plus(s->k, stage, (int64_t)s->problem->config.tile_m * K_TILE_BYTES);
}

// The high and the low parts of split weights make two steps, which one warp must take.
static int adjacent_steps(const MmaSyncLoop *s) { return gemm_has_split_weights(s->problem) ? 2 : 1; }

// The MMA steps that each warp takes in a k-tile.
static int step_count(const MmaSyncLoop *s) {
  int64_t bytes = MIN(dim_high(s->problem->k), s->problem->tile_k) * dtype_size(s->problem->type);
  return adjacent_steps(s) * (int)ceil_div(bytes, (int64_t)STEP_BYTES * adjacent_steps(s) * s->problem->config.warps_k);
}

static int fragment_words(const MmaSyncLoop *s) { return 4 * s->acc.fragments_m + 2 * s->acc.fragments_n; }

// The words of one step: four for each fragment of A, and then two for each of B. `quant` keeps what the
// steps of a k-tile share of a quantised B, and starts cleared.
static Val *load_fragments(const MmaSyncLoop *s, Val stage, int own_step, QuantKTile *quant) {
  KirBuilder *k = s->k;
  Val *a = NEW(s->problem->gen->arena, Val, fragment_words(s)), *b = &a[4 * s->acc.fragments_m];
  int adjacent = adjacent_steps(s), first = own_step - own_step % adjacent;
  Val step = k_plus(k, k_times(k, s->warp_k, adjacent), (int64_t)first * s->problem->config.warps_k + own_step - first);
  for (int i = 0; i < s->acc.fragments_m; i++)
    take_words(s, warp_product_load_a(&s->product, stage, step, i), &a[4 * i]);
  bool is_quantized = s->problem->step->gemm.b.quant.interleave;
  if (is_quantized && quant->start != b_tile_of(s, stage))
    *quant = (QuantKTile){&s->acc, b_tile_of(s, stage), .column = s->column};
  if (is_quantized) quant_k_tile_dequantize(quant, step, b);
  for (int j = 0; !is_quantized && j < s->acc.fragments_n; j += 2)
    take_words(s, warp_product_load_b_pair(&s->product, b_tile_of(s, stage), step, j / 2), &b[2 * j]);
  return a;
}

static void multiply_fragment(const MmaSyncLoop *s, int m, int n, const Val *a, const Val *b) {
  if (s->problem->uses_mma) {
    warp_product_add(&s->product, m, n, a, b);
    return;
  }
  SplitFloat left[4], right[2]; // the builder splits each word only once
  for (int word = 0; word < 4; word++) left[word] = split_float(s->k, a[word]);
  for (int word = 0; word < 2; word++) right[word] = split_float(s->k, b[word]);
  split_add_partial(s->k, accumulators_fragment(&s->acc, m, n), warp_mma_split(s->k, DT_F32, 1, left, right), 4);
}

// In serpentine order, so that each MMA shares an operand with the one before it.
static void multiply_fragments(const MmaSyncLoop *s, const Val *words) {
  for (int j = 0; j < s->acc.fragments_n; j++) {
    for (int turn = 0; turn < s->acc.fragments_m; turn++) {
      int i = j % 2 ? s->acc.fragments_m - 1 - turn : turn;
      multiply_fragment(s, i, j, &words[4 * i], &words[4 * s->acc.fragments_m + 2 * j]);
    }
  }
}

static void multiply_with_split_weights(const MmaSyncLoop *s, Val stage) {
  KirBuilder *k = s->k;
  int steps = step_count(s);
  Val exponent = gen_param(s->problem->gen, s->problem->step->gemm.b.split_exponent);
  const Val *loaded[MAX_SPLIT_WORDS / 4];
  for (int step = 0; step < steps; step++) loaded[step] = load_fragments(s, stage, step, NULL);
  for (int i = 0; i < s->acc.fragments_m; i++) {
    Val words[MAX_SPLIT_WORDS];
    SplitFloat b[MAX_SPLIT_WORDS / 4];
    for (int word = 0; word < 4 * steps; word++) words[word] = loaded[word / 4][4 * i + word % 4];
    SplitFragments a = split_fragments(k, words, 4 * steps, exponent);
    for (int j = 0; j < s->acc.fragments_n; j++) {
      for (int word = 0; word < steps; word++) {
        int at = 4 * s->acc.fragments_m + 2 * j + word % 2;
        b[word] = (SplitFloat){loaded[word - word % 2][at], loaded[word - word % 2 + 1][at]};
      }
      Var partial = warp_mma_split(k, DT_F16, steps / 2, a.words, b);
      split_add_scaled_partial(k, accumulators_fragment(&s->acc, i, j), partial, 4, a.units);
    }
  }
}

static void multiply_with_mma(const MmaSyncLoop *s, Val stage) {
  QuantKTile quant = {0};
  for (int step = 0; step < step_count(s); step++) multiply_fragments(s, load_fragments(s, stage, step, &quant));
}

// One 16-byte vector of K. The accumulators keep the layout of mma, so that both share the reductions and the epilogue.
static void multiply_with_fma(const MmaSyncLoop *s, Val a_tile, Val b_tile, Val vector) {
  KirBuilder *k = s->k;
  Val a[2 * MAX_FRAGMENTS];
  AccumulatorLane at = accumulator_lane(k, s->problem->type, s->lane);
  Val a_byte = k_add(k, k_add(k, a_tile, k_times(k, s->row, K_TILE_BYTES)), swizzled_byte(k, at.row, vector));
  for (int row = 0; row < 2 * s->acc.fragments_m; row++)
    a[row] = k_load(k, k_shared_at(k_plus(k, a_byte, (int64_t)row * 8 * K_TILE_BYTES)), VECTOR_BYTES, 0);
  for (int column = 0; column < 2 * s->acc.fragments_n; column++) {
    Val b_row = k_plus(k, k_times(k, at.pair, 2), column % 2);
    Val b_byte = k_add(k, k_add(k, b_tile, k_times(k, s->column, K_TILE_BYTES)), swizzled_byte(k, b_row, vector));
    Val b = k_load(k, k_shared_at(k_plus(k, b_byte, (int64_t)(column / 2) * 8 * K_TILE_BYTES)), VECTOR_BYTES, 0);
    for (int row = 0; row < 2 * s->acc.fragments_m; row++) {
      Var variable = accumulators_fragment(&s->acc, row / 2, column / 2) + row % 2 * 2 + column % 2;
      Val sum = k_get(k, variable);
      for (int i = 0; i < s->problem->vector_length; i++)
        sum = k_fma(k, element_unpack(k, s->problem->type, a[row], i), element_unpack(k, s->problem->type, b, i), sum);
      k_set(k, variable, sum);
    }
  }
}

static void multiply_k_tile(const MmaSyncLoop *s, Val stage) {
  KirBuilder *k = s->k;
  const GemmProblem *problem = s->problem;
  int bytes = (int)MIN(dim_high(problem->k), problem->tile_k) * dtype_size(problem->type);
  int warps_k = problem->config.warps_k, vectors = (int)ceil_div(bytes / VECTOR_BYTES, warps_k);
  if (problem->uses_mma || config_splits_float32(&problem->config)) {
    (gemm_has_split_weights(problem) ? multiply_with_split_weights : multiply_with_mma)(s, stage);
    return;
  }
  bool is_rolled = s->acc.fragments_m * s->acc.fragments_n * 4 >= ROLLED_FMA_ACCUMULATORS && vectors > 2;
  Val first = is_rolled ? k_for(k, k_int(k, 0), k_int(k, vectors), k_int(k, 2)) : k_int(k, 0);
  for (int i = 0; i < (is_rolled ? 2 : vectors); i++)
    multiply_with_fma(s, stage, b_tile_of(s, stage), k_add(k, k_times(k, k_plus(k, first, i), warps_k), s->warp_k));
  if (is_rolled) k_end(k);
}

static Val stage_of(const MmaSyncLoop *s, Val k_tile) {
  return k_times(s->k, k_modulo(s->k, k_tile, s->problem->config.stages), s->stage_bytes);
}

static void copy_k_tile(MmaSyncLoop *s, Val first, Val k_tile, Val stage) {
  copy_loader_issue_a(&s->loader, k_add(s->k, first, k_tile), stage);
  copy_loader_issue_b(&s->loader, k_add(s->k, first, k_tile), stage);
}

// Each iteration begins with the barrier, and refills the stage that the one before it read.
static void loop_plainly(MmaSyncLoop *s, Val first, Val count, int ahead, bool refills) {
  KirBuilder *k = s->k;
  Val k_tile = k_for(k, k_int(k, 0), count, k_int(k, 1)), next = k_plus(k, k_tile, ahead);
  async_copies_wait(&s->loader.copies, ahead - 1);
  if (refills) {
    // Copies that pass through registers cannot be issued inside a branch.
    bool branches = s->problem->gen->target->has_cp_async && !s->loader.dequantizes;
    if (branches) k_if(k, k_binary(k, KIR_LT, next, count));
    copy_k_tile(s, first, next, stage_of(s, next));
    if (branches) k_end(k);
  }
  multiply_k_tile(s, stage_of(s, k_tile));
  if (s->problem->config.stages == 1 && refills) k_do(k, KIR_BARRIER);
  copy_loader_commit(&s->loader);
  k_end(k);
}

// Fragments are loaded one step ahead, even across k-tiles. The barrier thus comes before a k-tile's last step, whose
// MMAs hide the next loads. By then its stage has been read, so it is refilled at once and every stage is in use.
static void loop_with_prefetched_fragments(MmaSyncLoop *s, Val first, Val count) {
  KirBuilder *k = s->k;
  int stages = s->problem->config.stages, words = fragment_words(s);
  Var carried = k_variables(k, KIR_I32, words);
  async_copies_wait(&s->loader.copies, stages - 1);
  Val *current = load_fragments(s, stage_of(s, k_int(k, 0)), 0, &(QuantKTile){0});
  QuantKTile quant = {0};
  for (int i = 0; i < words; i++) k_set(k, carried + i, current[i]);

  Val k_tile = k_for(k, k_int(k, 0), count, k_int(k, 1)), refill = k_plus(k, k_tile, stages);
  for (int i = 0; i < words; i++) current[i] = k_get(k, carried + i);
  for (int step = 1; step < step_count(s); step++) {
    Val *next = load_fragments(s, stage_of(s, k_tile), step, &quant);
    multiply_fragments(s, current);
    current = next;
  }
  async_copies_wait(&s->loader.copies, stages - 2);
  Val *next = load_fragments(s, stage_of(s, k_plus(k, k_tile, 1)), 0, &(QuantKTile){0});
  // With a mask in place of a branch, ptxas can spread the copies among the MMAs.
  s->loader.is_wanted = k_binary(k, KIR_LT, refill, count);
  copy_k_tile(s, first, refill, stage_of(s, k_tile));
  multiply_fragments(s, current);
  copy_loader_commit(&s->loader);
  for (int i = 0; i < words; i++) k_set(k, carried + i, next[i]);
  k_end(k);
}

static bool can_prefetch_fragments(const GemmProblem *problem) {
  return problem->uses_mma && problem->gen->target->has_cp_async;
}

// Biases and scales come from device memory, whose latency the epilogue would expose. They wait in registers if they
// are few.
static void preload_column_weights(const MmaSyncLoop *s) {
  const Body *body = &s->problem->step->body;
  int bytes = 0, room = s->acc.fragments_m * s->acc.fragments_n * 4 > 96 ? 32 : 64;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || load->buffer->kind != BUFFER_WEIGHT) continue;
    if (dim_uses(load->index, body->axes[1].variable)) return;
    bytes += 2 * s->acc.fragments_n * MAX(dtype_size(load->buffer->type), 4 / s->acc.epilogue.width);
  }
  for (int chunk = 0; bytes <= room && chunk < s->own_chunks; chunk++)
    accumulators_preload(&s->acc, k_plus(s->k, s->first_chunk, chunk), 1, PRELOAD_WEIGHTS);
}

static void run_main_loop(MmaSyncLoop *s, const TileOrigin *tile, Val split) {
  KirBuilder *k = s->k;
  const GemmProblem *problem = s->problem;
  Gen *gen = problem->gen;
  const TileConfig *config = &problem->config;
  Dim k_tiles = dim_ceil_div(gemm_k_tiles(problem, config), dim_const(config->split_k));
  Val count = gen_size(gen, k_tiles), first = k_mul(k, split, count);
  bool all_fit = dim_high(k_tiles) <= config->stages && (gen->target->has_cp_async || dim_is(k_tiles, 1));
  bool prefetches = !all_fit && can_prefetch_fragments(problem) && dim_hint(k_tiles) >= LONG_LOOP_K_TILES;
  int ahead = all_fit ? (int)dim_high(k_tiles) : prefetches ? config->stages : MAX(config->stages - 1, 1);
  bool b_is_early = problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT && gen->target->has_dependent_launch;
  s->loader.may_overrun |= dim_low(k_tiles) < ahead;

  // Fill the pipeline. Weights do not depend on the previous kernel, so their copies go before the wait for it.
  for (int i = 0; b_is_early && i < ahead; i++)
    copy_loader_issue_b(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
  if (dim_is_const(k_tiles) &&
      dim_hint(gemm_tile_count(problem)) * config->split_k <= 2 * (int64_t)gen->target->sm_count && b_is_early)
    gemm_prefetch_weights(problem, tile, k_plus(k, first, ahead), (int)k_tiles.constant - ahead, s->threads);
  if (b_is_early) accumulators_preload(&s->acc, s->first_chunk, s->own_chunks, PRELOAD_WEIGHTS);
  gen_await_inputs(gen);
  for (int i = 0; i < ahead; i++) {
    copy_loader_issue_a(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
    if (!b_is_early) copy_loader_issue_b(&s->loader, k_plus(k, first, i), stage_of(s, k_int(k, i)));
    copy_loader_commit(&s->loader);
  }
  if (accumulators_chunk_count(&s->acc) * s->acc.chunk <= ROLLED_FMA_ACCUMULATORS)
    accumulators_preload(&s->acc, s->first_chunk, s->own_chunks, PRELOAD_ALL);
  else if (problem->uses_mma && mma_sync_model_applies(problem) && config->warps_k == 1)
    preload_column_weights(s);
  gemm_prefetch_next_weights(problem, s->threads);
  // The moments of a folded norm arrive while the pipeline fills, if there are registers to keep them in.
  if (s->acc.fragments_m * s->acc.fragments_n * 4 <= 96) accumulators_preload(&s->acc, s->first_chunk, 0, PRELOAD_ALL);

  if (prefetches)
    loop_with_prefetched_fragments(s, first, count);
  else
    loop_plainly(s, first, count, ahead, !all_fit);
  if (prefetches || !dim_is_const(k_tiles) || s->loader.dequantizes) async_copies_wait(&s->loader.copies, 0);
}

static void generate(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  MmaSyncLoop s = {problem, .threads = config_threads(config), .stage_bytes = config_stage_bytes(config)};
  KirBuilder *k = s.k = gemm_begin_kernel(problem, s.threads);
  gen_grid(problem->gen, gemm_tile_count(problem), dim_const(config->split_k), dim_const(1));
  k_shared(k, config_shared_bytes(config), K_TILE_BYTES);
  // Left to itself, ptxas may save registers that no further group could use, and then waits for each MMA.
  if (gemm_has_split_weights(problem) && mma_sync_model_applies(problem))
    kir_kernel(k)->groups_per_sm = mma_sync_split_occupancy(problem, config);
  int rows = config->tile_m / config->warps_m, columns = config->tile_n / config->warps_n;
  int run = accumulators_longest_run(problem, config);
  Val warp = k_modulo(k, k_over(k, k_thread(k), WARP_SIZE), (int64_t)config->warps_m * config->warps_n);
  Val split = config->split_k > 1 ? k_group(k, 1) : k_int(k, 0);
  s.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  s.row = k_times(k, k_over(k, warp, config->warps_n), rows);
  s.column = k_times(k, k_modulo(k, warp, config->warps_n), columns);
  TileOrigin tile = gemm_tile_origin(problem, k_group(k, 0));
  s.acc = accumulators_create(problem, rows / FRAGMENT_ROWS, columns / FRAGMENT_COLUMNS, FRAGMENT_ROWS, run);
  s.warp_k = k_over(k, k_thread(k), s.threads / config->warps_k);
  s.own_chunks = accumulators_chunk_count(&s.acc) / config->warps_k;
  s.first_chunk = k_times(k, s.warp_k, s.own_chunks);
  accumulators_start(&s.acc, &tile, s.row, s.column);
  s.loader = copy_loader_create(problem, &tile, s.threads, run, STAGE_SWIZZLED);
  s.product = warp_product_start(&s.acc, s.row, s.column);
  run_main_loop(&s, &tile, split);
  warp_product_finish(&s.product);
  accumulators_reduce_and_finish(&s.acc, s.warp_k, split);
}

// ---- Configurations ----

extern const GemmGenerator GEMM_MMA_SYNC, GEMM_MMA_SYNC_FP32, GEMM_FMA;

static bool accepts_mma(const GemmProblem *problem) { return problem->uses_mma; }
static bool accepts_fp32(const GemmProblem *problem) { return problem->may_split; }
static bool accepts_fma(const GemmProblem *problem) { return !problem->uses_mma && !gemm_uses_coopmat(problem); }

static void enumerate_for(const GemmGenerator *generator, const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m, tile_n, warps_m, warps_n, warps_k.
  static const int SHAPES[][5] = {{128, 128, 2, 2, 1}, {128, 128, 2, 4, 1}, {128, 256, 2, 4, 1}, {128, 64, 2, 2, 1},
                                  {128, 64, 2, 2, 2},  {64, 128, 2, 2, 1},  {64, 128, 1, 4, 2},  {64, 64, 2, 2, 1},
                                  {64, 64, 2, 2, 2},   {64, 64, 1, 2, 4},   {128, 32, 4, 1, 1},  {128, 32, 2, 1, 4},
                                  {64, 32, 4, 1, 1},   {64, 32, 2, 1, 4},   {64, 32, 1, 1, 4},   {32, 64, 2, 2, 1},
                                  {32, 64, 1, 2, 4},   {32, 32, 2, 2, 1},   {32, 32, 1, 1, 4},   {16, 64, 1, 4, 1},
                                  {64, 16, 4, 1, 1},   {16, 32, 1, 2, 1}};
  // These fill the last wave where powers of two do not. Only the loop on plain tensor cores takes them.
  static const int ODD_SHAPES[][5] = {{96, 128, 2, 2, 1}, {128, 96, 2, 2, 1}};
  // Where no loop on TMA competes, finer steps of that kind pay, and so do small tiles whose copies four warps share.
  static const int FINE_SHAPES[][5] = {{96, 128, 2, 2, 1},  {128, 96, 2, 2, 1}, {96, 192, 2, 2, 1}, {96, 160, 2, 2, 1},
                                       {112, 128, 1, 4, 1}, {80, 128, 1, 4, 1}, {48, 128, 1, 4, 1}, {64, 192, 2, 2, 1},
                                       {96, 96, 2, 2, 1},   {96, 64, 2, 2, 1},  {64, 96, 2, 2, 1},  {128, 48, 4, 1, 1},
                                       {64, 48, 4, 1, 1},   {48, 64, 1, 4, 1},  {64, 128, 1, 2, 2}, {32, 16, 1, 1, 4},
                                       {16, 32, 1, 1, 4},   {16, 16, 1, 1, 4}};
  // Each warp dequantises its own columns, so tall warps repeat less of that.
  static const int TALL_SHAPES[][5] = {{128, 128, 1, 4, 1}, {128, 256, 1, 8, 1}};
  _Static_assert(sizeof TALL_SHAPES == sizeof ODD_SHAPES, "one list stands in for the other");
  // Each warp splits its own rows of float32, so wide warps repeat less of that.
  static const int WIDE_SHAPES[][5] = {{128, 128, 4, 2, 1}, {128, 64, 4, 1, 1}, {64, 128, 4, 1, 1}, {64, 96, 4, 1, 1},
                                       {128, 96, 4, 2, 1},  {64, 80, 4, 1, 1},  {128, 48, 4, 1, 1}, {64, 64, 4, 1, 1},
                                       {64, 64, 4, 1, 2},   {64, 48, 4, 1, 1},  {48, 128, 1, 4, 1}, {32, 128, 2, 2, 1},
                                       {32, 64, 2, 1, 2},   {32, 32, 2, 1, 2},  {128, 16, 4, 1, 1}, {32, 16, 2, 1, 2},
                                       {16, 64, 1, 2, 2},   {16, 32, 1, 2, 2}};
  _Static_assert(sizeof WIDE_SHAPES == sizeof FINE_SHAPES, "one list stands in for the other");
  bool is_fine = mma_sync_model_applies(problem) && !gemm_quant_bits(problem);
  const int(*fine)[5] = problem->uses_mma ? FINE_SHAPES : WIDE_SHAPES;
  const int(*more)[5] = gemm_quant_bits(problem) ? TALL_SHAPES : is_fine ? fine : ODD_SHAPES;
  int count = COUNT_OF(SHAPES) + (is_fine                           ? COUNT_OF(FINE_SHAPES)
                                  : can_prefetch_fragments(problem) ? COUNT_OF(ODD_SHAPES)
                                                                    : 0);
  const Target *target = problem->gen->target;
  for (int i = 0; i < count; i++) {
    const int *shape = i < COUNT_OF(SHAPES) ? SHAPES[i] : more[i - COUNT_OF(SHAPES)];
    TileConfig config = {generator, shape[0], shape[1], shape[2], shape[3], shape[4], .split_k = 1};
    if (problem->step->gemm.b.quant.interleave)
      config.mma_sync.quant_b_bytes = quant_k_tile_bytes(problem, config.tile_n);
    if (gemm_has_split_weights(problem)) config.warps_k = MIN(config.warps_k, problem->tile_k / SPLIT_BLOCK);
    if (config_threads(&config) > target->max_threads) continue;
    // FMA operands, split operands and copies through registers, need the registers that more accumulators would take.
    int accumulators = config.tile_m * config.tile_n / (config.warps_m * config.warps_n * WARP_SIZE);
    int known = candidates->count;
    if (accumulators <= 64 || (problem->uses_mma && target->has_cp_async))
      candidates_add_split_k(problem, candidates, config);
    if (candidates->count == known) continue; // the shape does not suit B's layout or the epilogue
    // A small tile is bound by the latency of its loads.
    config.stages = DEEP_STAGES;
    if (is_fine && dim_hint(gemm_k_tiles(problem, &config)) >= DEEP_STAGES &&
        config_shared_bytes(&config) <= target->group_shared_bytes)
      candidates_add(problem, candidates, config);
  }
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  enumerate_for(problem->uses_mma ? &GEMM_MMA_SYNC : &GEMM_FMA, problem, candidates);
}

static void enumerate_fp32(const GemmProblem *problem, TileCandidates *candidates) {
  enumerate_for(&GEMM_MMA_SYNC_FP32, problem, candidates);
}

static double cost(const GemmProblem *problem, const TileConfig *config) {
  return (mma_sync_model_applies(problem) ? mma_sync_gemm_cost : multistage_cost)(problem, config);
}

const GemmGenerator GEMM_MMA_SYNC_FP32 = {.name = "mma_fp32",
                                          .splits_float32 = true,
                                          .accepts = accepts_fp32,
                                          .enumerate = enumerate_fp32,
                                          .cost = cost,
                                          .generate = generate};
const GemmGenerator GEMM_MMA_SYNC = {
    .name = "mma", .accepts = accepts_mma, .enumerate = enumerate, .cost = cost, .generate = generate};
const GemmGenerator GEMM_FMA = {
    .name = "fma", .accepts = accepts_fma, .enumerate = enumerate, .cost = multistage_cost, .generate = generate};
