// GEMM and halo convolution on mma.sync's fragments for Vulkan, which has 48 KB of shared memory and no cp.async. B
// would pass through registers on its way to shared memory anyway, so each warp loads its own columns and multiplies
// them from there. That leaves shared memory to A, which gets two stages, or a whole patch of the image:
//
//     A:  global --> registers --> shared --ldmatrix--> fragments --mma--> accumulators
//     B:  global --> registers -------------------------------------^
//
// A lane loads 16 bytes of a column, which are its words for two MMAs. The order of K is free, so A is stored to match:
// in each slab of 64 bytes, word w of vector v becomes word v of vector w.
#include "kernels/gemm/mainloop/fragment_loops.h"

#include "kernels/cost/gemm.h"
#include "kernels/gemm/epilogue/accumulators.h"

enum { WORDS = VECTOR_BYTES / 4, SLAB_STEPS = 2, STEP_BYTES = SLAB_BYTES / SLAB_STEPS, SLAB_K = SLAB_BYTES / 2 };
enum { K_TILE_SLABS = K_TILE_BYTES / SLAB_BYTES, MAX_FRAGMENTS = 8, MAX_UNROLLED_MMAS = 1200 };

typedef struct FragmentLoop {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  Accumulators acc;
  Val warp_m, lane_k;         // the latter is where the lane's vector starts in a slab
  Val columns[MAX_FRAGMENTS]; // where the lane's column of each fragment starts in B
} FragmentLoop;

typedef struct WeightSlab {
  Val words[MAX_FRAGMENTS][WORDS];
} WeightSlab;

static int warp_columns(const TileConfig *config) { return config->tile_n / config->warps_n; }

int fragment_loop_shared_bytes(const GemmProblem *problem, const TileConfig *config) {
  return config->conv_halo.k_steps ? halo_of(problem, config).weights_byte : 2 * config->tile_m * PADDED_K_TILE_BYTES;
}

// Columns past the last are clamped to it: they reach only accumulators that are never stored.
static FragmentLoop start_loop(const GemmProblem *problem, const TileOrigin *tile) {
  const TileConfig *config = &problem->config;
  const Matrix *b = &problem->step->gemm.b;
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  int rows = config->tile_m / config->warps_m, run = accumulators_longest_run(problem, config);
  Val warp = k_over(k, k_thread(k), WARP_SIZE);
  Val first_column = k_times(k, k_modulo(k, warp, config->warps_n), warp_columns(config));
  AccumulatorLane lane = accumulator_lane(k, problem->type, k_modulo(k, k_thread(k), WARP_SIZE));
  FragmentLoop l = {problem, gen, k, .warp_m = config->warps_m > 1 ? k_over(k, warp, config->warps_n) : k_int(k, 0),
                    .lane_k = k_times(k, lane.pair, problem->vector_length)};
  k_shared(k, fragment_loop_shared_bytes(problem, config), K_TILE_BYTES);
  l.acc =
      accumulators_create(problem, rows / FRAGMENT_ROWS, warp_columns(config) / FRAGMENT_COLUMNS, FRAGMENT_ROWS, run);
  accumulators_start(&l.acc, tile, k_times(k, l.warp_m, rows), first_column);
  Val own = k_add(k, k_add(k, tile->column, first_column), permuted_column(k, lane.row, run));
  for (int j = 0; j < l.acc.fragments_n; j++) {
    Val column = k_add(k, own, permuted_column(k, k_int(k, (int64_t)j * FRAGMENT_COLUMNS), run));
    if (!dim_proves_multiple(problem->n, config->tile_n))
      column = k_binary(k, KIR_MIN, column, gen_size(gen, dim_plus(problem->n, -1)));
    l.columns[j] = k_add(k, gemm_batch_offset(problem, tile, b->offset),
                         k_mul(k, gemm_b_column(k, tile, column), gen_size(gen, b->column_stride)));
  }
  return l;
}

static WeightSlab load_slab(const FragmentLoop *l, Val k_index, Val mask) {
  WeightSlab slab;
  for (int j = 0; j < l->acc.fragments_n; j++) {
    KirAddress from = gen_element(l->gen, l->problem->step->gemm.b.buffer, k_add(l->k, l->columns[j], k_index));
    Val first = k_load(l->k, from, VECTOR_BYTES, mask);
    for (int i = 0; i < WORDS; i++) slab.words[j][i] = first + i;
  }
  return slab;
}

static void multiply_row(const FragmentLoop *l, int m, Val a, const WeightSlab *slab, int step) {
  for (int j = 0; j < l->acc.fragments_n; j++)
    warp_mma(l->k, accumulators_fragment(&l->acc, m, j), l->problem->type, (Val[]){a, a + 1, a + 2, a + 3},
             &slab->words[j][step * WORDS / SLAB_STEPS]);
}

// `byte` is where the vector would lie as it is.
static void store_transposed(const FragmentLoop *l, const Val *words, Val byte, Val condition) {
  KirBuilder *k = l->k;
  Val first = k_sub(k, byte, k_times(k, k_modulo(k, k_thread(k), WORDS), VECTOR_BYTES - 4));
  for (int i = 0; i < WORDS; i++)
    k_store(k, k_shared_at(k_plus(k, first, (int64_t)i * VECTOR_BYTES)), 4, &words[i], condition);
}

// ---- Matmuls and implicit GEMMs. While a k-tile is multiplied, the next is on its way.

typedef struct KTileLoop {
  FragmentLoop l;
  CopyLoader loader;
  Var weights, inputs; // the words that have been loaded ahead
} KTileLoop;

static Val stage_of(const KTileLoop *t, Val k_tile) {
  return k_times(t->l.k, k_modulo(t->l.k, k_tile, 2), (int64_t)t->l.problem->config.tile_m * PADDED_K_TILE_BYTES);
}

static int input_vectors(const KTileLoop *t) { return t->l.problem->config.tile_m / t->loader.row_step; }

static void store_inputs(const KTileLoop *t, Val k_tile) {
  KirBuilder *k = t->l.k;
  Val first = k_add(k, stage_of(t, k_tile), t->loader.shared_byte);
  for (int i = 0; i < input_vectors(t); i++) {
    Val words[WORDS];
    for (int word = 0; word < WORDS; word++) words[word] = k_get(k, t->inputs + i * WORDS + word);
    store_transposed(&t->l, words, k_plus(k, first, (int64_t)i * t->loader.row_step * PADDED_K_TILE_BYTES), 0);
  }
}

static Var weight_word(const KTileLoop *t, int slab, int word) {
  return t->weights + slab * t->l.acc.fragments_n * WORDS + word;
}

// Neighbouring columns load their slabs in opposite orders, and so read different banks of L1.
static Val swaps_slabs(const FragmentLoop *l) { return k_modulo(l->k, k_over(l->k, k_thread(l->k), 4), 2); }

static void load_k_tile(KTileLoop *t, Val k_tile) {
  const FragmentLoop *l = &t->l;
  AsyncCopies *copies = &t->loader.copies;
  for (int i = 0; i < K_TILE_SLABS; i++) {
    Val first = k_add(l->k, k_times(l->k, k_tile, l->problem->tile_k), l->lane_k);
    Val k_index = k_add(l->k, first, k_times(l->k, k_with(l->k, KIR_XOR, swaps_slabs(l), i), SLAB_K));
    WeightSlab slab = load_slab(l, k_index, gen_below(l->gen, k_index, l->problem->k, l->problem->tile_k));
    for (int word = 0; word < l->acc.fragments_n * WORDS; word++)
      k_set(l->k, weight_word(t, i, word), slab.words[word / WORDS][word % WORDS]);
  }
  copy_loader_issue_a(&t->loader, k_tile, k_int(l->k, 0));
  for (int i = 0; i < copies->held.count * WORDS; i++)
    k_set(l->k, t->inputs + i, copies->held.items[i / WORDS].words + i % WORDS);
  copies->held.count = 0;
}

// The driver would move loads down to their uses, but not across the barrier.
static void multiply_k_tile(KTileLoop *t, Val k_tile, bool refills) {
  const FragmentLoop *l = &t->l;
  KirBuilder *k = l->k;
  WeightSlab slabs[K_TILE_SLABS];
  for (int i = 0; i < K_TILE_SLABS; i++)
    for (int word = 0; word < l->acc.fragments_n * WORDS; word++)
      slabs[i].words[word / WORDS][word % WORDS] =
          k_select(k, k_with(k, KIR_EQ, swaps_slabs(l), i), k_get(k, weight_word(t, 0, word)),
                   k_get(k, weight_word(t, 1, word)));
  store_inputs(t, k_tile);
  if (refills) load_k_tile(t, k_plus(k, k_tile, 1));
  k_do(k, KIR_BARRIER);
  int64_t fragment_bytes = (int64_t)FRAGMENT_ROWS * PADDED_K_TILE_BYTES;
  Val start = k_add(k, stage_of(t, k_tile), k_times(k, l->warp_m, l->acc.fragments_m * fragment_bytes));
  for (int step = 0; step < K_TILE_SLABS * SLAB_STEPS; step++) {
    for (int i = 0; i < l->acc.fragments_m; i++) {
      Val byte = k_plus(k, start, i * fragment_bytes + (int64_t)step * STEP_BYTES);
      Val a = ldmatrix_tile(k, LDMATRIX_A, l->problem->type, byte, PADDED_K_TILE_BYTES);
      multiply_row(l, i, a, &slabs[step / SLAB_STEPS], step % SLAB_STEPS);
    }
  }
}

static void generate(const GemmProblem *problem) {
  Gen *gen = problem->gen;
  int threads = config_threads(&problem->config);
  KirBuilder *k = gemm_begin_kernel(problem, threads);
  gen_grid(gen, gemm_tile_count(problem), dim_const(1), dim_const(1));
  TileOrigin tile = gemm_tile_origin(problem, k_group(k, 0));
  KTileLoop t = {.l = start_loop(problem, &tile)};
  t.loader = copy_loader_create(problem, &tile, threads, 2, STAGE_PADDED);
  t.loader.may_overrun = !dim_proves_multiple(problem->k, problem->tile_k);
  t.weights = k_variables(k, KIR_I32, K_TILE_SLABS * t.l.acc.fragments_n * WORDS);
  t.inputs = k_variables(k, KIR_I32, input_vectors(&t) * WORDS);
  Val zero = k_int(k, 0), last = gen_size(gen, dim_plus(gemm_k_tiles(problem, &problem->config), -1));
  gen_await_inputs(gen);
  load_k_tile(&t, zero);
  multiply_k_tile(&t, k_for(k, zero, last, k_int(k, 1)), true);
  k_end(k);
  multiply_k_tile(&t, last, false);
  accumulators_reduce_and_finish(&t.l.acc, zero, zero);
}

// ---- Convolutions on a halo, as conv_halo.c draws it. An iteration takes all the taps of a few channels.

typedef struct PatchLoop {
  FragmentLoop l;
  HaloLoader loader;
} PatchLoop;

// The products of an iteration are numbered by the filter's column, then by slab, and last by its row.
typedef struct TapSlab {
  int x, slab, y;
} TapSlab;

static int product_count(const Halo *halo) { return halo->taps * halo->vectors / WORDS; }

static TapSlab tap_slab(const PatchLoop *p, int number) {
  int height = p->l.problem->step->gemm.image.axes[CONV_Y].taps, slabs = p->loader.halo.vectors / WORDS;
  return (TapSlab){number / height / slabs, number / height % slabs, number % height};
}

static WeightSlab load_tap(const PatchLoop *p, Val channel_tile, TapSlab at) {
  const FragmentLoop *l = &p->l;
  KirBuilder *k = l->k;
  const Halo *halo = &p->loader.halo;
  const Image *image = &l->problem->step->gemm.image;
  int64_t channels = image->channels.constant, tile_channels = (int64_t)halo->vectors * l->problem->vector_length;
  int64_t per_plane = ceil_div(channels, tile_channels), tap = (int64_t)at.y * image->axes[CONV_X].taps + at.x;
  Val plane = image->axes[CONV_Z].taps > 1 ? k_over(k, channel_tile, per_plane) : k_int(k, 0);
  Val first = k_times(k, k_sub(k, channel_tile, k_times(k, plane, per_plane)), tile_channels);
  Val channel = k_plus(k, k_add(k, first, l->lane_k), (int64_t)at.slab * SLAB_K);
  Val k_index = k_plus(k, k_add(k, channel, k_times(k, plane, halo->taps * channels)), tap * channels);
  return load_slab(l, k_index, gen_below(l->gen, channel, image->channels, tile_channels));
}

// From one row of the filter to the next the A fragments move down the patch, so most are reused.
static void multiply_patch(const PatchLoop *p, Val channel_tile, WeightSlab slab) {
  const FragmentLoop *l = &p->l;
  KirBuilder *k = l->k;
  const Halo *halo = &p->loader.halo;
  const ConvAxis *axes = l->problem->step->gemm.image.axes;
  int dilation = axes[CONV_Y].dilation, fragments = l->acc.fragments_m, pitch = halo->pitch * VECTOR_BYTES;
  int64_t lines = halo->is_flat ? FRAGMENT_ROWS : halo->width; // from one fragment to the next
  Val start = k_times(k, l->warp_m, fragments * lines * pitch), a[MAX_FRAGMENTS][SLAB_STEPS];
  for (int number = 0; number < product_count(halo); number++) {
    TapSlab at = tap_slab(p, number);
    WeightSlab next = number + 1 < product_count(halo) ? load_tap(p, channel_tile, tap_slab(p, number + 1)) : slab;
    for (int i = 0; i < fragments; i++) {
      int64_t line = (i + at.y * dilation) * lines + (int64_t)at.x * axes[CONV_X].dilation;
      for (int step = 0; step < SLAB_STEPS; step++) {
        Val byte = k_plus(k, start, line * pitch + (int64_t)at.slab * SLAB_BYTES + (int64_t)step * STEP_BYTES);
        a[i][step] = at.y && i + dilation < fragments ? a[i + dilation][step]
                                                      : ldmatrix_tile(k, LDMATRIX_A, l->problem->type, byte, pitch);
        multiply_row(l, i, a[i][step], &slab, step);
      }
    }
    slab = next;
  }
}

static void generate_halo(const GemmProblem *problem) {
  int threads = config_threads(&problem->config);
  KirBuilder *k = gemm_begin_kernel(problem, threads);
  PatchLoop p = {.loader = halo_loader_create(problem, threads, 2)};
  int splits = problem->config.split_k;
  int64_t count = p.loader.halo.channel_tiles.constant / splits;
  gen_grid(problem->gen, problem->gen->launch.grid[0], dim_const(splits), dim_const(1));
  Val split = splits > 1 ? k_group(k, 1) : k_int(k, 0);
  p.l = start_loop(problem, &p.loader.tile);
  gen_await_inputs(problem->gen);
  Val channel_tile = k_add(k, k_times(k, split, count), k_for(k, k_int(k, 0), k_int(k, count), k_int(k, 1)));
  halo_copy(&p.loader, &p.loader.pixels, channel_tile);
  WeightSlab first = load_tap(&p, channel_tile, tap_slab(&p, 0));
  k_do(k, count > 1 ? KIR_BARRIER : KIR_SCHEDULE_FENCE);
  for (int i = 0; i < p.loader.copies.held.count; i++) {
    HeldCopy copy = p.loader.copies.held.items[i];
    store_transposed(&p.l, (Val[]){copy.words, copy.words + 1, copy.words + 2, copy.words + 3}, copy.shared_byte,
                     copy.condition);
  }
  k_do(k, KIR_BARRIER);
  multiply_patch(&p, channel_tile, first);
  k_end(k);
  p.l.acc.rows = halo_accumulator_rows(&p.loader, p.l.warp_m, p.l.acc.fragments_m);
  accumulators_reduce_and_finish(&p.l.acc, k_int(k, 0), split);
}

// ---- Configurations ----

extern const GemmGenerator GEMM_FRAGMENTS, CONV_FRAGMENTS_HALO;

static bool accepts(const GemmProblem *problem) {
  return problem->gen->target->has_fragments && problem->type == DT_F16 && !gemm_quant_bits(problem) &&
         !problem->b_is_n_major;
}

static bool accepts_halo(const GemmProblem *problem) { return accepts(problem) && halo_suits(problem); }

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  const Target *target = problem->gen->target;
  if (config_threads(&config) <= target->max_threads && config.tile_n < 2 * round_up(dim_hint(problem->n), 16) &&
      fragment_loop_shared_bytes(problem, &config) <= target->group_shared_bytes)
    candidates_add(problem, candidates, config);
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m, tile_n, warps_m, warps_n.
  static const int SHAPES[][4] = {{128, 128, 1, 4}, {96, 128, 1, 4}, {96, 64, 1, 2}, {64, 96, 2, 2},  {64, 128, 1, 4},
                                  {64, 192, 1, 4},  {128, 64, 2, 2}, {64, 64, 2, 2}, {128, 32, 4, 1}, {64, 64, 1, 4},
                                  {80, 128, 1, 4},  {48, 128, 1, 4}, {32, 128, 1, 4}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    const int *s = SHAPES[i];
    consider(problem, candidates, (TileConfig){&GEMM_FRAGMENTS, s[0], s[1], s[2], s[3], 1, .stages = 2, .split_k = 1});
  }
}

static void consider_splits(const GemmProblem *problem, TileCandidates *candidates, TileConfig config,
                            const Halo *halo) {
  enum { MAX_SPLIT = 8 };
  int64_t room = 2 * (int64_t)problem->gen->target->sm_count / dim_hint(halo_tile_count(problem, halo));
  for (; config.split_k <= MAX(MIN(room, MAX_SPLIT), 1); config.split_k++)
    if (halo->channel_tiles.constant % config.split_k == 0) consider(problem, candidates, config);
}

static void enumerate_halo(const GemmProblem *problem, TileCandidates *candidates) {
  enum { MAX_COPIES = 14 }; // of a thread
  static const int SHAPES[][4] = {{256, 64, 4, 2}, {256, 32, 4, 1}, {256, 16, 4, 1},  {128, 96, 2, 2},
                                  {128, 64, 2, 2}, {128, 32, 2, 2}, {128, 128, 1, 4}, {128, 64, 1, 4},
                                  {64, 128, 1, 4}, {64, 64, 1, 4},  {64, 32, 2, 2}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    const int *s = SHAPES[i];
    for (int slabs = 1; slabs <= K_TILE_SLABS; slabs++) {
      TileConfig config = {&CONV_FRAGMENTS_HALO, s[0], s[1], s[2], s[3], 1, .stages = 1, .split_k = 1};
      config.conv_halo.k_steps = slabs * SLAB_STEPS;
      Halo halo = halo_of(problem, &config);
      int threads = config_threads(&config), sums = config.tile_m * config.tile_n / threads;
      if (ceil_div(problem->step->gemm.image.channels.constant, SLAB_K) % slabs == 0 &&
          halo.height * halo.width * halo.vectors <= MAX_COPIES * threads &&
          product_count(&halo) * SLAB_STEPS * sums / WORDS <= MAX_UNROLLED_MMAS)
        consider_splits(problem, candidates, config, &halo);
    }
  }
}

const GemmGenerator GEMM_FRAGMENTS = {
    .name = "fragments", .accepts = accepts, .enumerate = enumerate, .cost = fragment_loop_cost, .generate = generate};
const GemmGenerator CONV_FRAGMENTS_HALO = {.name = "fragments_halo",
                                           .accepts = accepts_halo,
                                           .enumerate = enumerate_halo,
                                           .cost = fragment_loop_cost,
                                           .generate = generate_halo};
