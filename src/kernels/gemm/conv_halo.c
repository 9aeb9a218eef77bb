#include "kernels/gemm/conv_halo.h"

#include "kernels/primitives/fragments.h"

enum { MAX_DOWN = 4, MAX_ACROSS = 8 };

// A piece that this thread copies into every stage.
typedef struct Source {
  const Buffer *buffer;
  Val index, mask, is_wanted, byte;
} Source;

typedef LIST(Source) Sources;

typedef struct PatchLoop {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  Halo halo;
  int line_step;   // lines that the group copies at once
  Val piece, line; // this thread's among them
  Val image, y, x; // where the tile starts
  Val subgroup, lane;
  TileOrigin tile;
  Sums sums;
  AsyncCopies copies;
  Sources pixels, weights;
} PatchLoop;

static Val is_among(const PatchLoop *l, int first, int count) {
  return first + l->line_step > count ? k_with(l->k, KIR_LT, l->line, count - first) : 0;
}

// A line's pieces are exchanged by its place `x` in a row of lines, so that any 8 neighbours lie on different banks.
// They must stay together: a copy whose threads scatter a sector over shared memory takes up to twice as long.
static Val piece_byte(const PatchLoop *l, Val line, Val x, Val piece) {
  KirBuilder *k = l->k;
  int pieces = l->halo.pieces;
  piece = k_binary(k, KIR_XOR, piece, k_modulo(k, k_over(k, x, K_TILE_VECTORS / pieces), pieces));
  return k_times(k, k_add(k, k_times(k, line, pieces), piece), VECTOR_BYTES);
}

static Val lines_further(const PatchLoop *l, Val byte, int lines) {
  return k_plus(l->k, byte, (int64_t)lines * l->halo.pieces * VECTOR_BYTES);
}

static void find_pixels(PatchLoop *l) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const Image *image = &l->problem->step->gemm.image;
  const int *pad = l->problem->step->gemm.window.pad;
  Val start = k_add(k, gemm_batch_offset(l->problem, &l->tile, image->offset),
                    k_mul(k, l->tile.batch, gen_size(gen, image->channels)));
  start = k_add(k, start, k_mul(k, l->image, gen_size(gen, image->batch_stride)));
  int count = l->halo.height * l->halo.width;
  for (int first = 0; first < count; first += l->line_step) {
    Val pixel = k_plus(k, l->line, first), across = l->halo.is_flat ? pixel : k_modulo(k, pixel, l->halo.width);
    Val y = k_plus(k, k_add(k, l->y, l->halo.is_flat ? k_int(k, 0) : k_over(k, pixel, l->halo.width)), -pad[0]);
    Val x = k_plus(k, k_add(k, l->x, across), -pad[1]);
    Val index = k_add(k, start, k_mul(k, y, gen_size(gen, image->row_stride)));
    index = k_add(k, index, k_mul(k, x, gen_size(gen, image->pixel_stride)));
    Val inside = k_binary(k, KIR_ULT, y, gen_size(gen, image->height));
    inside = k_both(k, inside, k_binary(k, KIR_ULT, x, gen_size(gen, image->width)));
    Source source = {image->buffer, index, inside, is_among(l, first, count), piece_byte(l, pixel, across, l->piece)};
    LIST_PUSH(gen->arena, &l->pixels, source);
  }
}

static void find_weights(PatchLoop *l) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const GemmProblem *problem = l->problem;
  const Matrix *b = &problem->step->gemm.b;
  int columns = problem->config.tile_n, count = l->halo.taps * columns;
  int64_t channels = problem->step->gemm.image.channels.constant;
  Val first_byte = k_plus(k, piece_byte(l, l->line, l->line, l->piece), l->halo.weights_byte);
  for (int first = 0; first < count; first += l->line_step) {
    Val line = k_plus(k, l->line, first % columns);
    Val column = k_add(k, l->tile.column, staged_column(k, k_modulo(k, line, columns), l->sums.run));
    Val index =
        k_add(k, gemm_batch_offset(problem, &l->tile, b->offset), k_mul(k, column, gen_size(gen, b->column_stride)));
    index = k_plus(k, k_add(k, index, k_times(k, k_over(k, line, columns), channels)), first / columns * channels);
    Source source = {b->buffer, index, gen_below(gen, column, problem->n, columns), is_among(l, first, count),
                     lines_further(l, first_byte, first)};
    LIST_PUSH(gen->arena, &l->weights, source);
  }
}

static Val stage_of(const PatchLoop *l, Val chunk) {
  return k_times(l->k, k_modulo(l->k, chunk, l->problem->config.stages), l->halo.stage_bytes);
}

static void copy_chunk(PatchLoop *l, const Sources *sources, Val chunk) {
  KirBuilder *k = l->k;
  int unit = l->problem->vector_length;
  Val channel = k_times(k, k_add(k, k_times(k, chunk, l->halo.pieces), l->piece), unit);
  Val has_channel = gen_below(l->gen, channel, l->problem->step->gemm.image.channels, (int64_t)l->halo.pieces * unit);
  for (const Source *source = sources->items; source < sources->items + sources->count; source++)
    async_copy_if(&l->copies, source->is_wanted, k_add(k, stage_of(l, chunk), source->byte),
                  gen_element(l->gen, source->buffer, k_add(k, channel, source->index)),
                  k_both(k, source->mask, has_channel));
}

static void load_fragments(const PatchLoop *l, Val byte, int line, Val *words) {
  Val first = ldmatrix_x4(l->k, lines_further(l, byte, line), false);
  for (int i = 0; i < 4; i++) words[i] = round_for_tf32(l->k, l->problem->type, first + i);
}

// One column of the window. From one of its taps to the next, the fragments move down the patch, so most are at hand.
static void multiply_taps(const PatchLoop *l, Val a_byte, Val b_byte, int tap_x) {
  const Step *step = l->problem->step;
  const int *dilation = step->gemm.window.dilation;
  int down = l->sums.down, pitch = l->halo.is_flat ? FRAGMENT_ROWS : l->halo.width;
  Val a[MAX_DOWN][4], b[2 * MAX_ACROSS];
  for (int tap_y = 0; tap_y < step->gemm.window_height; tap_y++) {
    for (int i = 0; i < down; i++) {
      for (int word = 0; tap_y && i + dilation[0] < down && word < 4; word++) a[i][word] = a[i + dilation[0]][word];
      if (!tap_y || i + dilation[0] >= down) load_fragments(l, a_byte, (i + tap_y * dilation[0]) * pitch, a[i]);
    }
    int first_line = (tap_y * step->gemm.window_width + tap_x) * l->problem->config.tile_n;
    for (int j = 0; j < l->sums.across; j += 2) load_fragments(l, b_byte, first_line + j * FRAGMENT_COLUMNS, &b[2 * j]);
    for (int j = 0; j < l->sums.across; j++)
      for (int i = 0; i < down; i++) warp_mma(l->k, sums_fragment(&l->sums, i, j), l->problem->type, a[i], &b[2 * j]);
  }
}

static void multiply_chunk(const PatchLoop *l, Val chunk) {
  KirBuilder *k = l->k;
  int pitch = l->halo.is_flat ? FRAGMENT_ROWS : l->halo.width;
  Val first_pixel = k_times(k, l->subgroup, (int64_t)l->sums.down * pitch), stage = stage_of(l, chunk);
  Val column = k_add(k, k_times(k, k_over(k, l->lane, 16), 8), k_modulo(k, l->lane, 8));
  for (int piece = 0; piece < l->halo.pieces; piece += 2) {
    Val b_byte = piece_byte(l, column, column, k_plus(k, k_modulo(k, k_over(k, l->lane, 8), 2), piece));
    for (int tap_x = 0; tap_x < l->problem->step->gemm.window_width; tap_x++) {
      Val x = k_plus(k, k_modulo(k, l->lane, 16), (int64_t)tap_x * l->problem->step->gemm.window.dilation[1]);
      Val a_byte = piece_byte(l, k_add(k, first_pixel, x), x, k_plus(k, k_over(k, l->lane, 16), piece));
      multiply_taps(l, k_add(k, stage, a_byte), k_plus(k, k_add(k, stage, b_byte), l->halo.weights_byte), tap_x);
    }
  }
}

static void run_main_loop(PatchLoop *l) {
  KirBuilder *k = l->k;
  int chunks = (int)l->halo.chunks.constant, stages = l->problem->config.stages, ahead = MAX(stages - 1, 1);
  bool weights_are_early = l->problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT;
  if (weights_are_early) copy_chunk(l, &l->weights, k_int(k, 0));
  gen_await_inputs(l->gen);
  for (int i = 0; i < ahead; i++) {
    copy_chunk(l, &l->pixels, k_int(k, i));
    if (i || !weights_are_early) copy_chunk(l, &l->weights, k_int(k, i));
    async_copies_commit(&l->copies);
  }
  Val chunk = k_for(k, k_int(k, 0), k_int(k, chunks), k_int(k, 1)), next = k_plus(k, chunk, ahead);
  async_copies_wait(&l->copies, ahead - 1);
  if (chunks > ahead) {
    k_if(k, k_with(k, KIR_LT, next, chunks));
    copy_chunk(l, &l->pixels, next);
    copy_chunk(l, &l->weights, next);
    k_end(k);
    async_copies_commit(&l->copies);
  }
  multiply_chunk(l, chunk);
  k_end(k);
}

// Tells the epilogue which pixel each of the thread's rows is.
static void find_rows(PatchLoop *l) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  Dim height = l->problem->step->gemm.output_height, width = l->problem->step->gemm.output_width;
  SumsRow *rows = NEW(gen->arena, SumsRow, 2 * l->sums.down);
  for (int i = 0; i < 2 * l->sums.down; i++) {
    Val fragment = k_plus(k, k_times(k, l->subgroup, l->sums.down), i / 2);
    Val y = l->halo.is_flat ? l->y : k_add(k, l->y, fragment), x = k_add(k, l->x, k_over(k, l->lane, 4));
    x = k_plus(k, l->halo.is_flat ? k_add(k, x, k_times(k, fragment, FRAGMENT_ROWS)) : x, (int64_t)i % 2 * 8);
    Val line = k_add(k, k_mul(k, l->image, gen_size(gen, height)), y);
    rows[i].at = k_add(k, k_mul(k, line, gen_size(gen, width)), x);
    rows[i].inside = gen_below(gen, y, height, l->halo.tile_height);
    rows[i].inside = k_both(k, rows[i].inside, gen_below(gen, x, width, l->halo.tile_width));
  }
  l->sums.rows = rows;
}

void generate_patch(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Gen *gen = problem->gen;
  int threads = config_threads(config);
  PatchLoop l = {problem, gen, gemm_begin_kernel(problem, threads), halo_of(problem, config), .copies = {.gen = gen}};
  KirBuilder *k = l.k;
  const Dim *tiles = l.halo.tiles;
  Shape grid = SHAPE(problem->batch, tiles[0], tiles[1], tiles[2], tiles[3]);
  Val at[5];
  gen_grid(gen, shape_count(&grid), dim_const(1), dim_const(1));
  gen_unflatten(gen, k_group(k, 0), grid.rank, grid.dims, at);
  k_shared(k, config->stages * l.halo.stage_bytes, K_TILE_BYTES);
  l.tile = (TileOrigin){at[0], k_int(k, 0), k_times(k, at[4], config->tile_n)};
  l.image = at[1];
  l.y = k_times(k, at[2], l.halo.tile_height);
  l.x = k_times(k, at[3], l.halo.tile_width);
  l.line_step = threads / l.halo.pieces;
  l.piece = k_modulo(k, k_thread(k), l.halo.pieces);
  l.line = k_over(k, k_thread(k), l.halo.pieces);
  l.subgroup = k_over(k, k_thread(k), WARP_SIZE);
  l.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  l.sums = sums_create(problem, config->tile_m / config->warps_m / FRAGMENT_ROWS, config->tile_n / FRAGMENT_COLUMNS,
                       FRAGMENT_ROWS, config->tile_n % 32 ? 4 : 8);
  sums_start(&l.sums, &l.tile, k_int(k, 0), k_int(k, 0));
  find_pixels(&l);
  find_weights(&l);
  run_main_loop(&l);
  find_rows(&l);
  sums_finish(&l.sums, k_int(k, 0), sums_piece_count(&l.sums), NULL);
}
