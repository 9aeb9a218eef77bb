// Direct convolution with a halo tile, for stride 1 on mma.sync. A workgroup keeps its patch of the image in shared
// memory, a few channels at a time, and reads every filter tap from there. It thus fetches each pixel about once, where
// an implicit GEMM fetches it once for each tap. That wins when there are few output channels.
//
//     +------------------+    The A fragment of tap (y, x) is the same ldmatrix,
//     | halo             |    shifted by y rows and x pixels of the patch.
//     |  +------------+  |
//     |  | output tile|  |
//     |  +------------+  |
//     +------------------+
//
// A stage holds the patch and the weights of all taps. Whole cache lines of channels are far faster to copy than parts,
// but with many output channels their weights do not fit. There is then one stage, and the filter's columns take turns
// in its slots.
//
// In 3D a tile lies in one output plane, and the main loop runs over the input planes of its window as over more
// channels.
#include "kernels/cost/gemm.h"
#include "kernels/cost/mma_sync.h"
#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/gemm/loader/halo.h"

enum { MAX_FRAGMENTS_M = 4, MAX_FRAGMENTS_N = 8 };

typedef struct HaloLoop {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  HaloLoader loader;
  Val warp, lane;
  Accumulators acc;
  Var second_blocks; // with blocks of 4 channels: the accumulators of the second block in each fragment
} HaloLoop;

static void load_fragments(const HaloLoop *l, Val byte, int line, Val *words) {
  Val first = ldmatrix_x4(l->k, halo_lines_further(&l->loader, byte, line), false);
  for (int i = 0; i < 4; i++) words[i] = round_for_tf32(l->k, l->problem->type, first + i);
}

static bool has_two_blocks_per_fragment(const HaloLoop *l) {
  return l->problem->step->gemm.image.block_channels == FRAGMENT_COLUMNS / 2;
}
// In A and in the accumulators alike, the upper two lanes of a quad hold channels 4 to 7 of each 8.
static Val is_in_second_block(const HaloLoop *l) { return k_with(l->k, KIR_NE, k_with(l->k, KIR_AND, l->lane, 2), 0); }

// With block-diagonal weights, each block's MMA gets zeros in place of the other blocks' channels of A.
static void multiply_blocks(const HaloLoop *l, int m, int n, const Val *a, const Val *b) {
  KirBuilder *k = l->k;
  Val zero = k_int(k, 0), own[4] = {zero, zero, zero, zero};
  Var first = accumulators_fragment(&l->acc, m, n);
  for (int block = 0; block <= has_two_blocks_per_fragment(l); block++) {
    for (int word = 2 * n; word < 2 * n + 2; word++)
      own[word] = has_two_blocks_per_fragment(l)
                      ? k_select(k, is_in_second_block(l), block ? a[word] : zero, block ? zero : a[word])
                      : a[word];
    warp_mma(k, block ? l->second_blocks + (first - l->acc.first) : first, l->problem->type, own, b);
  }
}

// Multiplies one column of the filter. From one tap to the next the A fragments move down the patch, so most are
// reused.
static void multiply_taps(const HaloLoop *l, Val a_byte, Val b_byte, int tap_x) {
  const ConvAxis *axes = l->problem->step->gemm.image.axes;
  int dilation = axes[CONV_Y].dilation, fragments_m = l->acc.fragments_m,
      pitch = l->loader.halo.is_flat ? FRAGMENT_ROWS : l->loader.halo.width;
  Val a[MAX_FRAGMENTS_M][4], b[2 * MAX_FRAGMENTS_N];
  for (int tap_y = 0; tap_y < axes[CONV_Y].taps; tap_y++) {
    for (int i = 0; i < fragments_m; i++) {
      for (int word = 0; tap_y && i + dilation < fragments_m && word < 4; word++) a[i][word] = a[i + dilation][word];
      if (!tap_y || i + dilation >= fragments_m) load_fragments(l, a_byte, (i + tap_y * dilation) * pitch, a[i]);
    }
    int tap = l->problem->config.conv_halo.weight_slots ? tap_y : tap_y * axes[CONV_X].taps + tap_x;
    int first_line = tap * l->problem->config.tile_n;
    for (int j = 0; j < l->acc.fragments_n; j += 2)
      load_fragments(l, b_byte, first_line + j * FRAGMENT_COLUMNS, &b[2 * j]);
    for (int j = 0; j < l->acc.fragments_n; j++)
      for (int i = 0; i < fragments_m; i++)
        if (l->problem->step->gemm.image.block_channels)
          multiply_blocks(l, i, j, a[i], &b[2 * j]);
        else
          warp_mma(l->k, accumulators_fragment(&l->acc, i, j), l->problem->type, a[i], &b[2 * j]);
  }
}

// One MMA step, which starts at this vector of a line. The weights lie `slot_byte` further than the stage's first.
static void multiply_step(const HaloLoop *l, Val stage, Val slot_byte, int vector, int tap_x) {
  KirBuilder *k = l->k;
  int pitch = l->loader.halo.is_flat ? FRAGMENT_ROWS : l->loader.halo.width;
  Val first_pixel = k_times(k, l->warp, (int64_t)l->acc.fragments_m * pitch);
  LdmatrixLane b = ldmatrix_lane(k, LDMATRIX_B_PAIR, l->problem->type, l->lane);
  LdmatrixLane a = ldmatrix_lane(k, LDMATRIX_A, l->problem->type, l->lane);
  Val b_byte = k_add(k, slot_byte, halo_vector_byte(&l->loader, b.row, b.row, k_plus(k, b.vector, vector)));
  Val x = k_plus(k, a.row, (int64_t)tap_x * l->problem->step->gemm.image.axes[CONV_X].dilation);
  Val a_byte = halo_vector_byte(&l->loader, k_add(k, first_pixel, x), x, k_plus(k, a.vector, vector));
  multiply_taps(l, k_add(k, stage, a_byte), k_plus(k, k_add(k, stage, b_byte), l->loader.halo.weights_byte), tap_x);
}

static void multiply_channel_tile(const HaloLoop *l, Val channel_tile) {
  for (int vector = 0; vector < l->loader.halo.vectors; vector += 2)
    for (int tap_x = 0; tap_x < l->problem->step->gemm.image.axes[CONV_X].taps; tap_x++)
      multiply_step(l, halo_stage_of(&l->loader, channel_tile), k_int(l->k, 0), vector, tap_x);
}

// Columns are counted from the first of `channel_tile`, and may lie in the next.
static Val slot_of(const HaloLoop *l, Val channel_tile, int column) {
  KirBuilder *k = l->k;
  int slots = l->problem->config.conv_halo.weight_slots, width = l->problem->step->gemm.image.axes[CONV_X].taps;
  Val turn = k_plus(k, k_times(k, channel_tile, width % slots), column);
  return k_times(k, k_modulo(k, turn, slots), l->loader.halo.slot_bytes);
}

static void copy_column(HaloLoop *l, Val channel_tile, int column) {
  KirBuilder *k = l->k;
  int width = l->problem->step->gemm.image.axes[CONV_X].taps;
  Val own_tile = k_plus(k, channel_tile, column / width);
  if (column >= width) k_if(k, k_with(k, KIR_LT, own_tile, l->loader.halo.channel_tiles.constant));
  halo_copy_column(&l->loader, own_tile, column % width, slot_of(l, channel_tile, column));
  if (column >= width) k_end(k);
  async_copies_commit(&l->loader.copies);
}

// Other groups on the SM hide the wait for each patch.
static void loop_over_columns(HaloLoop *l) {
  KirBuilder *k = l->k;
  int ahead = l->problem->config.conv_halo.weight_slots - 1;
  Val zero = k_int(k, 0);
  gen_await_inputs(l->gen);
  for (int column = 0; column < ahead; column++) copy_column(l, zero, column);
  gemm_prefetch_next_weights(l->problem, config_threads(&l->problem->config));
  Val channel_tile = k_for(k, zero, k_int(k, l->loader.halo.channel_tiles.constant), k_int(k, 1));
  halo_copy(&l->loader, &l->loader.pixels, channel_tile);
  async_copies_commit(&l->loader.copies);
  for (int tap_x = 0; tap_x < l->problem->step->gemm.image.axes[CONV_X].taps; tap_x++) {
    async_copies_wait(&l->loader.copies, tap_x ? ahead - 1 : 0);
    copy_column(l, channel_tile, tap_x + ahead);
    for (int vector = 0; vector < l->loader.halo.vectors; vector += 2)
      multiply_step(l, zero, slot_of(l, channel_tile, tap_x), vector, tap_x);
  }
  if (!dim_is(l->loader.halo.channel_tiles, 1)) k_do(k, KIR_BARRIER);
  k_end(k);
}

static void loop_over_stages(HaloLoop *l) {
  KirBuilder *k = l->k;
  int channel_tiles = (int)l->loader.halo.channel_tiles.constant, stages = l->problem->config.stages,
      ahead = MAX(stages - 1, 1);
  bool weights_are_early = l->problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT;
  if (weights_are_early) halo_copy(&l->loader, &l->loader.weights, k_int(k, 0));
  gen_await_inputs(l->gen);
  for (int i = 0; i < ahead; i++) {
    halo_copy(&l->loader, &l->loader.pixels, k_int(k, i));
    if (i || !weights_are_early) halo_copy(&l->loader, &l->loader.weights, k_int(k, i));
    async_copies_commit(&l->loader.copies);
  }
  gemm_prefetch_next_weights(l->problem, config_threads(&l->problem->config));
  Val channel_tile = k_for(k, k_int(k, 0), k_int(k, channel_tiles), k_int(k, 1)), next = k_plus(k, channel_tile, ahead);
  async_copies_wait(&l->loader.copies, ahead - 1);
  if (channel_tiles > ahead) {
    k_if(k, k_with(k, KIR_LT, next, channel_tiles));
    halo_copy(&l->loader, &l->loader.pixels, next);
    halo_copy(&l->loader, &l->loader.weights, next);
    k_end(k);
    async_copies_commit(&l->loader.copies);
  }
  multiply_channel_tile(l, channel_tile);
  k_end(k);
}

static void generate(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Gen *gen = problem->gen;
  int threads = config_threads(config);
  HaloLoop l = {problem, gen, .k = gemm_begin_kernel(problem, threads)};
  KirBuilder *k = l.k;
  // Each fragment of merged groups must keep its own columns. Runs are made afterwards, so that stores fill sectors.
  bool has_blocks = problem->step->gemm.image.block_channels;
  int run = config->tile_n % 32 ? 4 : 8;
  l.loader = halo_loader_create(problem, threads, has_blocks ? 2 : run);
  k_shared(k, config->stages * l.loader.halo.stage_bytes, K_TILE_BYTES);
  l.warp = k_over(k, k_thread(k), WARP_SIZE);
  l.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  l.acc = accumulators_create(problem, config->tile_m / config->warps_m / FRAGMENT_ROWS,
                              config->tile_n / FRAGMENT_COLUMNS, FRAGMENT_ROWS, run);
  accumulators_start(&l.acc, &l.loader.tile, k_int(k, 0), k_int(k, 0));
  int second_values = has_two_blocks_per_fragment(&l) ? l.acc.fragments_m * l.acc.fragments_n * 4 : 0;
  if (second_values) l.second_blocks = k_variables(k, KIR_F32, second_values);
  for (int i = 0; i < second_values; i++) k_set(k, l.second_blocks + i, k_real(k, KIR_F32, 0));
  (config->conv_halo.weight_slots ? loop_over_columns : loop_over_stages)(&l);
  for (int i = 0; i < second_values; i++) {
    Val first = k_get(k, l.acc.first + i), second = k_get(k, l.second_blocks + i);
    k_set(k, l.acc.first + i, k_select(k, is_in_second_block(&l), second, first));
  }
  if (has_blocks) accumulators_transpose_pairs(&l.acc);
  l.acc.rows = halo_accumulator_rows(&l.loader, l.warp, l.acc.fragments_m);
  accumulators_finish(&l.acc, k_int(k, 0), accumulators_chunk_count(&l.acc), NULL);
}

// ---- Configurations ----

extern const GemmGenerator CONV_HALO;

enum { MAX_COLUMNS = 64, MAX_STEPS = 4 };

static bool accepts(const GemmProblem *problem) {
  return problem->uses_mma && problem->gen->target->has_cp_async && halo_suits(problem);
}

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  int64_t all_steps = ceil_div(problem->step->gemm.image.channels.constant, 2 * (int64_t)problem->vector_length);
  // One step reads little of each cache line, so it serves only where two would not divide the channels.
  if (all_steps % config.conv_halo.k_steps || (config.conv_halo.k_steps == 1 && all_steps % 2 == 0)) return;
  Halo halo = halo_of(problem, &config);
  config.stages = (int)MIN(halo.channel_tiles.constant, config.conv_halo.k_steps == 1 ? 3 : 2);
  if (config.stages * halo.stage_bytes <= problem->gen->target->group_shared_bytes)
    candidates_add(problem, candidates, config);
}

static void consider_slots(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  const Image *image = &problem->step->gemm.image;
  int line = problem->tile_k;
  if (image->channels.constant % line || image->axes[CONV_X].taps == 1) return;
  config.stages = 1;
  config.conv_halo.k_steps = MAX_STEPS;
  config.conv_halo.weight_slots = image->axes[CONV_Y].taps == 1 ? MIN(image->axes[CONV_X].taps, 3) : 2;
  if (halo_of(problem, &config).stage_bytes <= problem->gen->target->group_shared_bytes)
    candidates_add(problem, candidates, config);
}

static void enumerate_slots(const GemmProblem *problem, TileCandidates *candidates) {
  static const int SHAPES[][2] = {{256, 64}, {192, 64}, {128, 64}, {256, 48}, {256, 32}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++)
    if (SHAPES[i][1] <= round_up(dim_hint(problem->n), 16))
      consider_slots(problem, candidates, (TileConfig){&CONV_HALO, SHAPES[i][0], SHAPES[i][1], 4, 1, 1, .split_k = 1});
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  static const int SHAPES[][2] = {{64, 4}, {128, 4}, {256, 4}, {512, 8}}; // tile_m, warps_m

  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig t = {&CONV_HALO, SHAPES[i][0], .warps_m = SHAPES[i][1], .warps_n = 1, .warps_k = 1, .split_k = 1};
    for (t.tile_n = 16; t.tile_n <= MIN(round_up(dim_hint(problem->n), 16), MAX_COLUMNS); t.tile_n += 16)
      for (t.conv_halo.k_steps = 1; t.conv_halo.k_steps <= MAX_STEPS; t.conv_halo.k_steps *= 2)
        consider(problem, candidates, t);
  }
  if (mma_sync_model_applies(problem)) enumerate_slots(problem, candidates);
}

const GemmGenerator CONV_HALO = {
    .name = "halo", .accepts = accepts, .enumerate = enumerate, .cost = conv_halo_cost, .generate = generate};
