// Addresses and masks of the halo loader.
#include "kernels/gemm/loader/halo.h"

enum { MAX_TAPS = 128, MAX_REACH = 256 };

bool halo_suits(const GemmProblem *problem) {
  const ConvAxis *axes = problem->step->gemm.image.axes;
  int64_t height = axes[CONV_Y].taps, width = axes[CONV_X].taps;
  if (height * width == 1 || height * width > MAX_TAPS || !dim_is_const(problem->step->gemm.image.channels))
    return false;
  return axes[CONV_Y].stride == 1 && axes[CONV_X].stride == 1 && height * axes[CONV_Y].dilation <= MAX_REACH &&
         width * axes[CONV_X].dilation <= MAX_REACH;
}

Halo halo_of(const GemmProblem *problem, const TileConfig *config) {
  const Step *step = problem->step;
  const ConvAxis *axes = step->gemm.image.axes;
  Halo halo = {.is_flat = axes[CONV_Y].taps == 1,
               .vectors = config->conv_halo.k_steps * HALO_STEP_BYTES / VECTOR_BYTES};
  halo.pitch = halo.vectors + problem->gen->target->is_portable;
  halo.tile_width = halo.is_flat ? config->tile_m : FRAGMENT_ROWS;
  halo.tile_height = config->tile_m / halo.tile_width;
  halo.height = halo.tile_height + (axes[CONV_Y].taps - 1) * (halo.is_flat ? 0 : axes[CONV_Y].dilation);
  halo.width = halo.tile_width + (axes[CONV_X].taps - 1) * axes[CONV_X].dilation;
  halo.taps = axes[CONV_Y].taps * axes[CONV_X].taps;
  halo.weights_byte = (int)round_up((int64_t)halo.height * halo.width * halo.pitch * VECTOR_BYTES, K_TILE_BYTES);
  halo.copied_taps = config->conv_halo.weight_slots ? axes[CONV_Y].taps : halo.taps;
  halo.slot_bytes = halo.copied_taps * config->tile_n * halo.pitch * VECTOR_BYTES;
  halo.stage_bytes = halo.weights_byte + MAX(config->conv_halo.weight_slots, 1) * halo.slot_bytes;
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

Dim halo_tile_count(const GemmProblem *problem, const Halo *halo) {
  Dim count = problem->batch;
  for (int i = 0; i < COUNT_OF(halo->tiles); i++) count = dim_mul(count, halo->tiles[i]);
  return count;
}

static Val is_among(const HaloLoader *l, int first, int count) {
  return first + l->line_step > count ? k_with(l->k, KIR_LT, l->line, count - first) : 0;
}

// A line's vectors are swizzled by its place `x` in a row of lines, so that any 8 neighbours lie on different banks.
// They stay within the line: a copy whose threads scatter a sector over shared memory takes up to twice as long.
Val halo_vector_byte(const HaloLoader *l, Val line, Val x, Val vector) {
  KirBuilder *k = l->k;
  int vectors = l->halo.vectors;
  if (l->halo.pitch == vectors)
    vector = k_binary(k, KIR_XOR, vector, k_modulo(k, k_over(k, x, K_TILE_VECTORS / vectors), vectors));
  return k_times(k, k_add(k, k_times(k, line, l->halo.pitch), vector), VECTOR_BYTES);
}

Val halo_lines_further(const HaloLoader *l, Val byte, int lines) {
  return k_plus(l->k, byte, (int64_t)lines * l->halo.pitch * VECTOR_BYTES);
}

// Adds the copy of a pixel of the patch, which lies `below` rows under the one at these coordinates.
static void add_pixel(HaloLoader *l, Val patch_y, Val patch_x, int below, Val is_wanted) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const Image *image = &l->problem->step->gemm.image;
  const ConvAxis *axes = image->axes;
  Val start = k_add(k, gemm_batch_offset(l->problem, &l->tile, image->offset),
                    k_mul(k, l->tile.batch, gen_size(gen, image->channels)));
  Val y = k_plus(k, k_add(k, l->y, patch_y), -axes[CONV_Y].pad);
  Val x = k_plus(k, k_add(k, l->x, patch_x), -axes[CONV_X].pad);
  Val index = gemm_image_index(l->problem, start, &(ImagePosition){l->image, .at = {k_int(k, 0), y, x}});
  index = k_add(k, index, k_times(k, gen_size(gen, axes[CONV_Y].pitch), below));
  Val inside = k_binary(k, KIR_ULT, k_plus(k, y, below), gen_size(gen, axes[CONV_Y].size));
  inside = k_both(k, inside, k_binary(k, KIR_ULT, x, gen_size(gen, axes[CONV_X].size)));
  Val byte = halo_vector_byte(l, k_add(k, k_times(k, patch_y, l->halo.width), patch_x), patch_x, l->vector);
  HaloCopy source = {image->buffer, index, inside, is_wanted, halo_lines_further(l, byte, below * l->halo.width)};
  LIST_PUSH(gen->arena, &l->pixels, source);
}

// A thread keeps to one of the tile's columns, so that its addresses are a constant apart and need few registers. The
// columns beyond those follow in the order of their pixels.
static void find_pixels(HaloLoader *l) {
  KirBuilder *k = l->k;
  int kept = l->halo.is_flat || l->line_step % FRAGMENT_ROWS ? 0 : FRAGMENT_ROWS, rest = l->halo.width - kept;
  for (int row = 0; kept && row < l->halo.height; row += l->line_step / kept)
    add_pixel(l, k_over(k, l->line, kept), k_modulo(k, l->line, kept), row,
              is_among(l, row * kept, l->halo.height * kept));
  for (int first = 0; first < l->halo.height * rest; first += l->line_step) {
    Val pixel = k_plus(k, l->line, first), y = l->halo.is_flat ? k_int(k, 0) : k_over(k, pixel, rest);
    add_pixel(l, y, k_plus(k, k_sub(k, pixel, k_times(k, y, rest)), kept), 0,
              is_among(l, first, l->halo.height * rest));
  }
}

static void find_weights(HaloLoader *l, int run) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const GemmProblem *problem = l->problem;
  const Matrix *b = &problem->step->gemm.b;
  int columns = problem->config.tile_n, count = l->halo.copied_taps * columns;
  int64_t tap_stride = problem->step->gemm.image.channels.constant * (l->halo.taps / l->halo.copied_taps);
  Val first_byte = k_plus(k, halo_vector_byte(l, l->line, l->line, l->vector), l->halo.weights_byte);
  for (int first = 0; first < count; first += l->line_step) {
    Val line = k_plus(k, l->line, first % columns);
    Val column = k_add(k, l->tile.column, permuted_column(k, k_modulo(k, line, columns), run));
    Val index =
        k_add(k, gemm_batch_offset(problem, &l->tile, b->offset), k_mul(k, column, gen_size(gen, b->column_stride)));
    index = k_plus(k, k_add(k, index, k_times(k, k_over(k, line, columns), tap_stride)), first / columns * tap_stride);
    HaloCopy source = {b->buffer, index, gen_below(gen, column, problem->n, columns), is_among(l, first, count),
                       halo_lines_further(l, first_byte, first)};
    LIST_PUSH(gen->arena, &l->weights, source);
  }
}

Val halo_stage_of(const HaloLoader *l, Val channel_tile) {
  return k_times(l->k, k_modulo(l->k, channel_tile, l->problem->config.stages), l->halo.stage_bytes);
}

static void copy(HaloLoader *l, const HaloCopies *sources, Val channel_tile, int tap_x, Val to) {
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
    channel = k_plus(k, channel, tap_x * image->channels.constant);
  } else if (image->first_axis == CONV_Z) {
    Val z = k_plus(k, k_add(k, k_times(k, l->z, depth->stride), k_times(k, tap_z, depth->dilation)), -depth->pad);
    channel = k_add(k, channel, k_mul(k, z, gen_size(l->gen, depth->pitch)));
    has_channel = k_both(k, has_channel, k_binary(k, KIR_ULT, z, gen_size(l->gen, depth->size)));
  }
  for (const HaloCopy *source = sources->items; source < sources->items + sources->count; source++)
    async_copy_if(&l->copies, source->is_wanted, k_add(k, to, source->byte),
                  gen_element(l->gen, source->buffer, k_add(k, channel, source->index)),
                  k_both(k, source->mask, has_channel));
}

void halo_copy(HaloLoader *l, const HaloCopies *sources, Val channel_tile) {
  copy(l, sources, channel_tile, 0, halo_stage_of(l, channel_tile));
}

void halo_copy_column(HaloLoader *l, Val channel_tile, int tap_x, Val slot_byte) {
  copy(l, &l->weights, channel_tile, tap_x, slot_byte);
}

HaloLoader halo_loader_create(const GemmProblem *problem, int threads, int run) {
  const TileConfig *config = &problem->config;
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  HaloLoader l = {problem, gen, k, halo_of(problem, config), .copies = {.gen = gen}};
  const Dim *tiles = l.halo.tiles;
  // The groups of a pixel share cache lines, so they run side by side.
  Shape grid = SHAPE(tiles[0], tiles[1], tiles[2], tiles[3], problem->batch, tiles[4]);
  Val at[6];
  gen_grid(gen, shape_count(&grid), dim_const(1), dim_const(1));
  gen_unflatten(gen, gemm_in_order(problem, k_group(k, 0), shape_count(&grid)), grid.rank, grid.dims, at);
  l.tile = (TileOrigin){at[4], k_int(k, 0), .column = k_times(k, at[5], config->tile_n)};
  l.image = at[0];
  l.z = at[1];
  l.y = k_times(k, at[2], l.halo.tile_height);
  l.x = k_times(k, at[3], l.halo.tile_width);
  l.line_step = threads / l.halo.vectors;
  l.vector = k_modulo(k, k_thread(k), l.halo.vectors);
  l.line = k_over(k, k_thread(k), l.halo.vectors);
  find_pixels(&l);
  find_weights(&l, run);
  return l;
}

Val halo_output_row(const HaloLoader *l, Val fragment, Val place, Val *inside) {
  Gen *gen = l->gen;
  KirBuilder *k = l->k;
  const ConvAxis *axes = l->problem->step->gemm.image.axes;
  Dim height = axes[CONV_Y].outputs, width = axes[CONV_X].outputs;
  Val plane = k_add(k, k_mul(k, l->image, gen_size(gen, axes[CONV_Z].outputs)), l->z);
  Val y = l->halo.is_flat ? l->y : k_add(k, l->y, fragment);
  Val x = k_add(k, l->halo.is_flat ? k_add(k, l->x, k_times(k, fragment, FRAGMENT_ROWS)) : l->x, place);
  *inside = gen_below(gen, y, height, l->halo.tile_height);
  *inside = k_both(k, *inside, gen_below(gen, x, width, l->halo.tile_width));
  Val line = k_add(k, k_mul(k, plane, gen_size(gen, height)), y);
  return k_add(k, k_mul(k, line, gen_size(gen, width)), x);
}

const AccumulatorRow *halo_accumulator_rows(const HaloLoader *l, Val warp_m, int fragments) {
  KirBuilder *k = l->k;
  AccumulatorRow *rows = NEW(l->gen->arena, AccumulatorRow, 2 * fragments);
  for (int i = 0; i < 2 * fragments; i++) {
    Val fragment = k_plus(k, k_times(k, warp_m, fragments), i / 2), lane = k_modulo(k, k_thread(k), WARP_SIZE);
    Val place = k_plus(k, accumulator_lane(k, l->problem->type, lane).row, (int64_t)i % 2 * 8);
    rows[i].at = halo_output_row(l, fragment, place, &rows[i].inside);
  }
  return rows;
}
