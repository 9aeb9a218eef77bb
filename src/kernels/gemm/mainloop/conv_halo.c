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
// In 3D a tile lies in one output plane, and the main loop runs over the input planes of its window as over more
// channels.
#include "kernels/gemm/mainloop/conv_halo.h"
#include "kernels/cost/gemm.h"
#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/primitives/fragments.h"

enum { MAX_FRAGMENTS_M = 4, MAX_FRAGMENTS_N = 8 };

// A 16-byte vector that this thread copies into every stage.
typedef struct HaloCopy {
  const Buffer *buffer;
  Val index, mask, is_wanted, byte;
} HaloCopy;

typedef LIST(HaloCopy) HaloCopies;

typedef struct HaloLoop {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  Halo halo;
  int line_step;      // the lines that the workgroup copies at once
  Val vector, line;   // this thread's vector and line among them
  Val image, z, y, x; // where the tile starts
  Val warp, lane;
  TileOrigin tile;
  Accumulators acc;
  Var second_blocks; // with blocks of 4 channels: the accumulators of the second block in each fragment
  AsyncCopies copies;
  HaloCopies pixels, weights;
} HaloLoop;

static Val is_among(const HaloLoop *l, int first, int count) {
  return first + l->line_step > count ? k_with(l->k, KIR_LT, l->line, count - first) : 0;
}

// A line's vectors are swizzled by its place `x` in a row of lines, so that any 8 neighbours lie on different banks.
// They stay within the line: a copy whose threads scatter a sector over shared memory takes up to twice as long.
static Val vector_byte(const HaloLoop *l, Val line, Val x, Val vector) {
  KirBuilder *k = l->k;
  int vectors = l->halo.vectors;
  vector = k_binary(k, KIR_XOR, vector, k_modulo(k, k_over(k, x, K_TILE_VECTORS / vectors), vectors));
  return k_times(k, k_add(k, k_times(k, line, vectors), vector), VECTOR_BYTES);
}

static Val lines_further(const HaloLoop *l, Val byte, int lines) {
  return k_plus(l->k, byte, (int64_t)lines * l->halo.vectors * VECTOR_BYTES);
}

static void find_pixels(HaloLoop *l) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const Image *image = &l->problem->step->gemm.image;
  const ConvAxis *axes = image->axes;
  Val start = k_add(k, gemm_batch_offset(l->problem, &l->tile, image->offset),
                    k_mul(k, l->tile.batch, gen_size(gen, image->channels)));
  int count = l->halo.height * l->halo.width;
  for (int first = 0; first < count; first += l->line_step) {
    Val pixel = k_plus(k, l->line, first), patch_x = l->halo.is_flat ? pixel : k_modulo(k, pixel, l->halo.width);
    Val y =
        k_plus(k, k_add(k, l->y, l->halo.is_flat ? k_int(k, 0) : k_over(k, pixel, l->halo.width)), -axes[CONV_Y].pad);
    Val x = k_plus(k, k_add(k, l->x, patch_x), -axes[CONV_X].pad);
    Val index = gemm_image_index(l->problem, start, &(ImagePosition){l->image, .at = {k_int(k, 0), y, x}});
    Val inside = k_binary(k, KIR_ULT, y, gen_size(gen, axes[CONV_Y].size));
    inside = k_both(k, inside, k_binary(k, KIR_ULT, x, gen_size(gen, axes[CONV_X].size)));
    HaloCopy source = {image->buffer, index, inside, is_among(l, first, count),
                       vector_byte(l, pixel, patch_x, l->vector)};
    LIST_PUSH(gen->arena, &l->pixels, source);
  }
}

static void find_weights(HaloLoop *l) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const GemmProblem *problem = l->problem;
  const Matrix *b = &problem->step->gemm.b;
  int columns = problem->config.tile_n, count = l->halo.taps * columns;
  int64_t channels = problem->step->gemm.image.channels.constant;
  Val first_byte = k_plus(k, vector_byte(l, l->line, l->line, l->vector), l->halo.weights_byte);
  for (int first = 0; first < count; first += l->line_step) {
    Val line = k_plus(k, l->line, first % columns);
    Val column = k_add(k, l->tile.column, permuted_column(k, k_modulo(k, line, columns), l->acc.run));
    Val index =
        k_add(k, gemm_batch_offset(problem, &l->tile, b->offset), k_mul(k, column, gen_size(gen, b->column_stride)));
    index = k_plus(k, k_add(k, index, k_times(k, k_over(k, line, columns), channels)), first / columns * channels);
    HaloCopy source = {b->buffer, index, gen_below(gen, column, problem->n, columns), is_among(l, first, count),
                       lines_further(l, first_byte, first)};
    LIST_PUSH(gen->arena, &l->weights, source);
  }
}

static Val stage_of(const HaloLoop *l, Val channel_tile) {
  return k_times(l->k, k_modulo(l->k, channel_tile, l->problem->config.stages), l->halo.stage_bytes);
}

static void copy_channel_tile(HaloLoop *l, const HaloCopies *sources, Val channel_tile) {
  KirBuilder *k = l->k;
  int vector_length = l->problem->vector_length;
  const Image *image = &l->problem->step->gemm.image;
  const ConvAxis *depth = &image->axes[CONV_Z];
  int64_t tiles_per_plane = l->halo.channel_tiles.constant / depth->taps;
  Val tap_z = depth->taps > 1 ? k_over(k, channel_tile, tiles_per_plane) : k_int(k, 0);
  Val in_plane = k_sub(k, channel_tile, k_times(k, tap_z, tiles_per_plane));
  Val channel = k_times(k, k_add(k, k_times(k, in_plane, l->halo.vectors), l->vector), vector_length);
  Val has_channel = gen_below(l->gen, channel, image->channels, (int64_t)l->halo.vectors * vector_length);
  if (sources == &l->weights) {
    channel = k_add(k, channel, k_times(k, tap_z, l->halo.taps * image->channels.constant));
  } else if (image->first_axis == CONV_Z) {
    Val z = k_plus(k, k_add(k, k_times(k, l->z, depth->stride), k_times(k, tap_z, depth->dilation)), -depth->pad);
    channel = k_add(k, channel, k_mul(k, z, gen_size(l->gen, depth->pitch)));
    has_channel = k_both(k, has_channel, k_binary(k, KIR_ULT, z, gen_size(l->gen, depth->size)));
  }
  for (const HaloCopy *source = sources->items; source < sources->items + sources->count; source++)
    async_copy_if(&l->copies, source->is_wanted, k_add(k, stage_of(l, channel_tile), source->byte),
                  gen_element(l->gen, source->buffer, k_add(k, channel, source->index)),
                  k_both(k, source->mask, has_channel));
}

static void load_fragments(const HaloLoop *l, Val byte, int line, Val *words) {
  Val first = ldmatrix_x4(l->k, lines_further(l, byte, line), false);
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
      pitch = l->halo.is_flat ? FRAGMENT_ROWS : l->halo.width;
  Val a[MAX_FRAGMENTS_M][4], b[2 * MAX_FRAGMENTS_N];
  for (int tap_y = 0; tap_y < axes[CONV_Y].taps; tap_y++) {
    for (int i = 0; i < fragments_m; i++) {
      for (int word = 0; tap_y && i + dilation < fragments_m && word < 4; word++) a[i][word] = a[i + dilation][word];
      if (!tap_y || i + dilation >= fragments_m) load_fragments(l, a_byte, (i + tap_y * dilation) * pitch, a[i]);
    }
    int first_line = (tap_y * axes[CONV_X].taps + tap_x) * l->problem->config.tile_n;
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

static void multiply_channel_tile(const HaloLoop *l, Val channel_tile) {
  KirBuilder *k = l->k;
  int pitch = l->halo.is_flat ? FRAGMENT_ROWS : l->halo.width;
  Val first_pixel = k_times(k, l->warp, (int64_t)l->acc.fragments_m * pitch), stage = stage_of(l, channel_tile);
  const ConvAxis *across = &l->problem->step->gemm.image.axes[CONV_X];
  LdmatrixLane b = ldmatrix_lane(k, LDMATRIX_B_PAIR, l->problem->type, l->lane);
  LdmatrixLane a = ldmatrix_lane(k, LDMATRIX_A, l->problem->type, l->lane);
  for (int vector = 0; vector < l->halo.vectors; vector += 2) {
    Val b_byte = vector_byte(l, b.row, b.row, k_plus(k, b.vector, vector));
    for (int tap_x = 0; tap_x < across->taps; tap_x++) {
      Val x = k_plus(k, a.row, (int64_t)tap_x * across->dilation);
      Val a_byte = vector_byte(l, k_add(k, first_pixel, x), x, k_plus(k, a.vector, vector));
      multiply_taps(l, k_add(k, stage, a_byte), k_plus(k, k_add(k, stage, b_byte), l->halo.weights_byte), tap_x);
    }
  }
}

static void run_main_loop(HaloLoop *l) {
  KirBuilder *k = l->k;
  int channel_tiles = (int)l->halo.channel_tiles.constant, stages = l->problem->config.stages,
      ahead = MAX(stages - 1, 1);
  bool weights_are_early = l->problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT;
  if (weights_are_early) copy_channel_tile(l, &l->weights, k_int(k, 0));
  gen_await_inputs(l->gen);
  for (int i = 0; i < ahead; i++) {
    copy_channel_tile(l, &l->pixels, k_int(k, i));
    if (i || !weights_are_early) copy_channel_tile(l, &l->weights, k_int(k, i));
    async_copies_commit(&l->copies);
  }
  Val channel_tile = k_for(k, k_int(k, 0), k_int(k, channel_tiles), k_int(k, 1)), next = k_plus(k, channel_tile, ahead);
  async_copies_wait(&l->copies, ahead - 1);
  if (channel_tiles > ahead) {
    k_if(k, k_with(k, KIR_LT, next, channel_tiles));
    copy_channel_tile(l, &l->pixels, next);
    copy_channel_tile(l, &l->weights, next);
    k_end(k);
    async_copies_commit(&l->copies);
  }
  multiply_channel_tile(l, channel_tile);
  k_end(k);
}

// Tells the epilogue which pixel each of the thread's rows is.
static void find_rows(HaloLoop *l) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const ConvAxis *axes = l->problem->step->gemm.image.axes;
  Dim height = axes[CONV_Y].outputs, width = axes[CONV_X].outputs;
  Val plane = k_add(k, k_mul(k, l->image, gen_size(gen, axes[CONV_Z].outputs)), l->z);
  AccumulatorRow *rows = NEW(gen->arena, AccumulatorRow, 2 * l->acc.fragments_m);
  for (int i = 0; i < 2 * l->acc.fragments_m; i++) {
    Val fragment = k_plus(k, k_times(k, l->warp, l->acc.fragments_m), i / 2);
    Val y = l->halo.is_flat ? l->y : k_add(k, l->y, fragment),
        x = k_add(k, l->x, accumulator_lane(k, l->problem->type, l->lane).row);
    x = k_plus(k, l->halo.is_flat ? k_add(k, x, k_times(k, fragment, FRAGMENT_ROWS)) : x, (int64_t)i % 2 * 8);
    Val line = k_add(k, k_mul(k, plane, gen_size(gen, height)), y);
    rows[i].at = k_add(k, k_mul(k, line, gen_size(gen, width)), x);
    rows[i].inside = gen_below(gen, y, height, l->halo.tile_height);
    rows[i].inside = k_both(k, rows[i].inside, gen_below(gen, x, width, l->halo.tile_width));
  }
  l->acc.rows = rows;
}

static void generate(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Gen *gen = problem->gen;
  int threads = config_threads(config);
  HaloLoop l = {problem, gen, gemm_begin_kernel(problem, threads), halo_of(problem, config), .copies = {.gen = gen}};
  KirBuilder *k = l.k;
  const Dim *tiles = l.halo.tiles;
  Shape grid = SHAPE(problem->batch, tiles[0], tiles[1], tiles[2], tiles[3], tiles[4]);
  Val at[6];
  gen_grid(gen, shape_count(&grid), dim_const(1), dim_const(1));
  gen_unflatten(gen, k_group(k, 0), grid.rank, grid.dims, at);
  k_shared(k, config->stages * l.halo.stage_bytes, K_TILE_BYTES);
  l.tile = (TileOrigin){at[0], k_int(k, 0), .column = k_times(k, at[5], config->tile_n)};
  l.image = at[1];
  l.z = at[2];
  l.y = k_times(k, at[3], l.halo.tile_height);
  l.x = k_times(k, at[4], l.halo.tile_width);
  l.line_step = threads / l.halo.vectors;
  l.vector = k_modulo(k, k_thread(k), l.halo.vectors);
  l.line = k_over(k, k_thread(k), l.halo.vectors);
  l.warp = k_over(k, k_thread(k), WARP_SIZE);
  l.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  l.acc = accumulators_create(problem, config->tile_m / config->warps_m / FRAGMENT_ROWS,
                              config->tile_n / FRAGMENT_COLUMNS, FRAGMENT_ROWS,
                              problem->step->gemm.image.block_channels ? 2
                              : config->tile_n % 32                    ? 4
                                                                       : 8);
  accumulators_start(&l.acc, &l.tile, k_int(k, 0), k_int(k, 0));
  find_pixels(&l);
  find_weights(&l);
  int second_values = has_two_blocks_per_fragment(&l) ? l.acc.fragments_m * l.acc.fragments_n * 4 : 0;
  if (second_values) l.second_blocks = k_variables(k, KIR_F32, second_values);
  for (int i = 0; i < second_values; i++) k_set(k, l.second_blocks + i, k_real(k, KIR_F32, 0));
  run_main_loop(&l);
  for (int i = 0; i < second_values; i++) {
    Val first = k_get(k, l.acc.first + i), second = k_get(k, l.second_blocks + i);
    k_set(k, l.acc.first + i, k_select(k, is_in_second_block(&l), second, first));
  }
  find_rows(&l);
  accumulators_finish(&l.acc, k_int(k, 0), accumulators_chunk_count(&l.acc), NULL);
}

// ---- Configurations ----

extern const GemmGenerator CONV_HALO;

enum { MAX_TAPS = 128, MAX_REACH = 256, MAX_COLUMNS = 64, MAX_STEPS = 4 };

Halo halo_of(const GemmProblem *problem, const TileConfig *config) {
  const Step *step = problem->step;
  const ConvAxis *axes = step->gemm.image.axes;
  Halo halo = {.is_flat = axes[CONV_Y].taps == 1,
               .vectors = config->conv_halo.k_steps * HALO_STEP_BYTES / VECTOR_BYTES};
  halo.tile_width = halo.is_flat ? config->tile_m : FRAGMENT_ROWS;
  halo.tile_height = config->tile_m / halo.tile_width;
  halo.height = halo.tile_height + (axes[CONV_Y].taps - 1) * (halo.is_flat ? 0 : axes[CONV_Y].dilation);
  halo.width = halo.tile_width + (axes[CONV_X].taps - 1) * axes[CONV_X].dilation;
  halo.taps = axes[CONV_Y].taps * axes[CONV_X].taps;
  halo.weights_byte = (int)round_up((int64_t)halo.height * halo.width * halo.vectors * VECTOR_BYTES, K_TILE_BYTES);
  halo.stage_bytes = halo.weights_byte + halo.taps * config->tile_n * halo.vectors * VECTOR_BYTES;
  halo.tiles[0] = step->gemm.image.batch;
  halo.tiles[1] = axes[CONV_Z].outputs;
  halo.tiles[2] = dim_ceil_div(axes[CONV_Y].outputs, dim_const(halo.tile_height));
  halo.tiles[3] = dim_ceil_div(axes[CONV_X].outputs, dim_const(halo.tile_width));
  halo.tiles[4] = dim_ceil_div(problem->n, dim_const(config->tile_n));
  halo.channel_tiles =
      dim_times(dim_ceil_div(step->gemm.image.channels, dim_const((int64_t)halo.vectors * problem->vector_length)),
                axes[CONV_Z].taps);
  return halo;
}

static bool accepts(const GemmProblem *problem) {
  const Step *step = problem->step;
  if (!problem->uses_mma || !problem->gen->target->has_cp_async) return false;
  const ConvAxis *axes = step->gemm.image.axes;
  int64_t height = axes[CONV_Y].taps, width = axes[CONV_X].taps;
  if (height * width == 1 || height * width > MAX_TAPS || !dim_is_const(step->gemm.image.channels)) return false;
  return axes[CONV_Y].stride == 1 && axes[CONV_X].stride == 1 && height * axes[CONV_Y].dilation <= MAX_REACH &&
         width * axes[CONV_X].dilation <= MAX_REACH;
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

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  static const int SHAPES[][2] = {{64, 4}, {128, 4}, {256, 4}, {512, 8}}; // tile_m, warps_m

  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig t = {&CONV_HALO, SHAPES[i][0], .warps_m = SHAPES[i][1], .warps_n = 1, .warps_k = 1, .split_k = 1};
    for (t.tile_n = 16; t.tile_n <= MIN(round_up(dim_hint(problem->n), 16), MAX_COLUMNS); t.tile_n += 16)
      for (t.conv_halo.k_steps = 1; t.conv_halo.k_steps <= MAX_STEPS; t.conv_halo.k_steps *= 2)
        consider(problem, candidates, t);
  }
}

const GemmGenerator CONV_HALO = {
    .name = "halo", .accepts = accepts, .enumerate = enumerate, .cost = conv_halo_cost, .generate = generate};
