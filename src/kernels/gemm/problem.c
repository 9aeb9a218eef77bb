// Describes a matmul or convolution as a GEMM, and maps workgroups to its output tiles.
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/loader/tma.h"

enum { MAX_BAND = 16 };
// The K, and the bytes of weights, from which TMA beats the GEMV.
enum { MAX_DENSE_K = 12288, STREAMED_BYTES = 1 << 24, STREAMED_BYTES_OF_MANY_ROWS = 1 << 20 };

// A GEMM with a small M is bound by reading its weights, and only a kernel made for that M reads them at full speed. So
// an open M gets a guard, and thus a variant, for each of these ranges.
void gemm_bound_m(GemmProblem *problem) {
  static const int LIMITS[] = {1, 16, 64};
  problem->max_m = dim_high(problem->m);
  problem->typical_m = typical_size(problem->m);
  bool streams = dim_hint(problem->m) <= FRAGMENT_ROWS && gemm_streams_weights(problem);
  if (dim_is_const(problem->m) || !(streams || problem->step->gemm.b.quant.interleave)) return;
  for (int i = 0; i < COUNT_OF(LIMITS) && problem->max_m > LIMITS[i]; i++)
    if (dim_decide_le(problem->m, dim_const(LIMITS[i]))) problem->max_m = problem->typical_m = LIMITS[i];
}

GemmProblem gemm_problem_create(Gen *gen) {
  const Step *step = gen->step;
  const Axis *axes = step->body.axes;
  const Buffer *left = step->kind == STEP_CONV ? step->gemm.image.buffer : step->gemm.a.buffer;
  Dim n = dim_times(axes[2].extent, gemm_columns_per_point(step));
  GemmProblem problem = {gen, step, axes[0].extent, axes[1].extent, n, step->gemm.k, .type = left->type};
  if (step->gemm.format) problem.type = step->gemm.format;
  problem.vector_length = VECTOR_BYTES / dtype_size(problem.type);
  problem.tile_k = K_TILE_BYTES / dtype_size(problem.type);
  problem.uses_mma = target_uses_mma(gen->target, gen->plan->precision, problem.type);
  problem.may_split = problem.type == DT_F32 && !step->gemm.b.quant.bits &&
                      (gemm_has_split_weights(&problem) || target_splits_float32(gen->target, gen->plan->precision));
  problem.a_is_m_major = step->kind == STEP_MATMUL && !dim_is(step->gemm.a.column_stride, 1);
  problem.b_is_n_major = !dim_is(step->gemm.b.row_stride, 1);
  return problem;
}

// TMA keeps more bytes in flight than registers can, but it is slower to start and cannot run a prologue.
bool gemm_streams_weights(const GemmProblem *problem) {
  const Buffer *b = problem->step->gemm.b.buffer;
  if (problem->step->kind != STEP_MATMUL || b->kind != BUFFER_WEIGHT || problem->step->prologue) return false;
  if (!problem->uses_mma) return false;
  if (gemm_is_indexed(problem)) return false;
  int64_t bytes = dim_hint(b->count) * dtype_size(b->type);
  bool is_long = !gemm_quant_bits(problem) && dim_hint(problem->k) > MAX_DENSE_K;
  bool has_many_rows = gemm_quant_bits(problem) && dim_hint(problem->m) > FRAGMENT_COLUMNS;
  return (is_long || bytes >= (has_many_rows ? STREAMED_BYTES_OF_MANY_ROWS : STREAMED_BYTES)) &&
         tma_can_load_operands(problem);
}

// A TMA box cannot run on from the channels of one filter tap to those of the next, so each tap takes whole k-tiles.
Dim gemm_k_tiles(const GemmProblem *problem, const TileConfig *config) {
  const Step *step = problem->step;
  Dim k_tile = dim_const(problem->tile_k);
  if (!config_uses_wgmma(config) || step->kind != STEP_CONV) return dim_ceil_div(problem->k, k_tile);
  int taps_at_once = MAX(config->wgmma_halo.taps, 1);
  return dim_times(dim_ceil_div(step->gemm.image.channels, k_tile), image_taps(&step->gemm.image) / taps_at_once);
}

Shape gemm_rectangles(const GemmProblem *problem, const TileConfig *config) {
  const Image *image = &problem->step->gemm.image;
  int width = config->wgmma_halo.width;
  return SHAPE(image->batch, image->axes[CONV_Z].outputs,
               dim_ceil_div(image->axes[CONV_Y].outputs, dim_const(config->tile_m / width)),
               dim_ceil_div(image->axes[CONV_X].outputs, dim_const(width)));
}

Dim gemm_tiles_m(const GemmProblem *problem, const TileConfig *config) {
  if (!config->wgmma_halo.width) return dim_ceil_div(problem->m, dim_const(config->tile_m));
  Shape counts = gemm_rectangles(problem, config);
  return shape_count(&counts);
}

static Dim tiles_n(const GemmProblem *problem) { return dim_ceil_div(problem->n, dim_const(problem->config.tile_n)); }

Dim gemm_tile_count(const GemmProblem *problem) {
  return dim_mul(problem->batch, dim_mul(gemm_tiles_m(problem, &problem->config), tiles_n(problem)));
}

TileOrigin gemm_tile_at(const GemmProblem *problem, Val batch, Val row, Val column) {
  Gen *gen = problem->gen;
  const MatrixIndex *index = &problem->step->gemm.b.index;
  TileOrigin tile = {.batch = batch, .row = row, .column = column};
  if (!index->indices) return tile;
  if (gen->target->has_dependent_launch) k_do(gen->k, KIR_LAUNCH_WAIT);
  tile.selected_column = k_times(gen->k, k_load(gen->k, gen_element(gen, index->indices, batch), 4, 0), index->columns);
  return tile;
}

Val gemm_in_order(const GemmProblem *problem, Val turn, Dim count) {
  Gen *gen = problem->gen;
  return problem->step->gemm.walks_backward ? k_sub(gen->k, gen_size(gen, dim_plus(count, -1)), turn) : turn;
}

// The last band holds the tiles along M that are left, which costs a division.
static TileOrigin origin_in_ragged_bands(const GemmProblem *problem, Val number, int band) {
  KirBuilder *k = problem->gen->k;
  Dim count_m = gemm_tiles_m(problem, &problem->config), count_n = tiles_n(problem);
  Val of_batch[2], of_band[2];
  gen_unflatten(problem->gen, number, 2, (Dim[]){problem->batch, dim_mul(count_m, count_n)}, of_batch);
  gen_unflatten(problem->gen, of_batch[1], 2, (Dim[]){count_m, dim_times(count_n, band)}, of_band);
  Val first = k_times(k, of_band[0], band);
  Val height = k_with(k, KIR_MIN, k_sub(k, gen_size(problem->gen, count_m), first), band);
  Val column = k_binary(k, KIR_UDIV, of_band[1], height);
  Val row = k_add(k, first, k_sub(k, of_band[1], k_mul(k, column, height)));
  return gemm_tile_at(problem, of_batch[0], k_times(k, row, problem->config.tile_m),
                      k_times(k, column, problem->config.tile_n));
}

// On Hopper, neighbouring workgroups that load the same lines at once take less from L2, so they should share the
// larger operand of a tile. That did not pay in float32, or with more tiles along N than along M.
static bool should_share_a(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  if (!config->generator->has_plain_consumers || config->wgmma.multicasts_b || config->wgmma_halo.width) return false;
  return config->tile_m > config->tile_n &&
         dim_hint(tiles_n(problem)) <= MIN(ceil_div(problem->typical_m, config->tile_m), MAX_BAND);
}

// Grouped rasterisation: consecutive tiles go along M within a band before they go along N, so that the workgroups in
// flight share both operands in L2.
TileOrigin gemm_tile_origin(const GemmProblem *problem, Val number) {
  KirBuilder *k = problem->gen->k;
  Dim count_m = gemm_tiles_m(problem, &problem->config);
  int band = MAX_BAND / 2;
  if (dim_is_const(count_m) && count_m.constant <= MAX_BAND) band = (int)count_m.constant;
  number = gemm_in_order(problem, number, gemm_tile_count(problem));
  // Each band reads all of B, which does no harm while that stays in L2.
  double b_bytes = (double)dim_hint(problem->n) * (double)dim_hint(problem->k) * dtype_size(problem->type);
  bool b_stays = b_bytes <= (double)problem->gen->target->l2_bytes / 4;
  if (b_stays && should_share_a(problem)) band = 1;
  if (!dim_proves_multiple(count_m, band) && problem->typical_m > problem->config.tile_m && !b_stays)
    return origin_in_ragged_bands(problem, number, band);
  while (!dim_proves_multiple(count_m, band)) band /= 2;
  Dim extents[] = {problem->batch, dim_div(count_m, dim_const(band)), tiles_n(problem), dim_const(band)};
  Val at[4] = {k_int(k, 0), k_int(k, 0), k_int(k, 0), k_int(k, 0)};
  int first = 0;
  while (first < 3 && dim_is(extents[first], 1)) first++;
  gen_unflatten(problem->gen, number, 4 - first, extents + first, at + first);
  return gemm_tile_at(problem, at[0], k_times(k, k_add(k, k_times(k, at[1], band), at[3]), problem->config.tile_m),
                      k_times(k, at[2], problem->config.tile_n));
}

// Splits a position in a window, whose taps have `other` channels, or among the outputs of `other` images.
static ImagePosition unflatten_image(const GemmProblem *problem, Val position, bool of_window, Dim other) {
  const Image *image = &problem->step->gemm.image;
  Shape extents = {0};
  if (!of_window && !dim_is(other, 1)) shape_push(&extents, other);
  int first = extents.rank;
  for (int i = image->first_axis; i < CONV_AXES; i++)
    shape_push(&extents, of_window ? dim_const(image->axes[i].taps) : image->axes[i].outputs);
  if (of_window) shape_push(&extents, other);
  Val at[CONV_AXES + 1], zero = k_int(problem->gen->k, 0);
  gen_unflatten(problem->gen, position, extents.rank, extents.dims, at);
  ImagePosition result = {
      .image = first ? at[0] : zero, .at = {zero}, .channel = of_window ? at[extents.rank - 1] : zero};
  for (int i = image->first_axis; i < CONV_AXES; i++) result.at[i] = at[first++];
  return result;
}

ImagePosition gemm_window_corner(const GemmProblem *problem, Val row) {
  KirBuilder *k = problem->gen->k;
  const Image *image = &problem->step->gemm.image;
  ImagePosition corner = unflatten_image(problem, row, false, image->batch);
  for (int i = image->first_axis; i < CONV_AXES; i++)
    corner.at[i] = k_plus(k, k_times(k, corner.at[i], image->axes[i].stride), -image->axes[i].pad);
  return corner;
}

ImagePosition gemm_window_tap(const GemmProblem *problem, Val position, Dim channels) {
  const Image *image = &problem->step->gemm.image;
  ImagePosition tap = unflatten_image(problem, position, true, channels);
  for (int i = image->first_axis; i < CONV_AXES; i++)
    tap.at[i] = k_times(problem->gen->k, tap.at[i], image->axes[i].dilation);
  return tap;
}

Val gemm_image_index(const GemmProblem *problem, Val index, const ImagePosition *position) {
  Gen *gen = problem->gen;
  const Image *image = &problem->step->gemm.image;
  index = k_add(gen->k, index, k_mul(gen->k, position->image, gen_size(gen, image->batch_stride)));
  for (int i = image->first_axis; i < CONV_AXES; i++)
    index = k_add(gen->k, index, k_mul(gen->k, position->at[i], gen_size(gen, image->axes[i].pitch)));
  return index;
}

Val gemm_batch_offset(const GemmProblem *problem, const TileOrigin *tile, Dim offset) {
  return gen_dim(problem->gen, scope_with(problem->gen, NULL, problem->step->body.axes[0].variable, tile->batch),
                 offset);
}

KirBuilder *gemm_begin_kernel(const GemmProblem *problem, int threads) {
  const TileConfig *config = &problem->config;
  Text name = {.arena = problem->gen->arena};
  text_printf(&name, "%s_%s_%dx%d_w%d_s%d", step_kind_name(problem->step->kind), config->generator->name,
              config->tile_m, config->tile_n, MAX(config->warps_m * config->warps_n, config->coopmat.workgroup_warps),
              config->stages);
  if (problem->step->gemm.b.quant.bits) text_printf(&name, "_%dbit", problem->step->gemm.b.quant.bits);
  if (config->conv_halo.k_steps) text_printf(&name, "_k%d", config->conv_halo.k_steps);
  if (config->conv_halo.weight_slots) text_printf(&name, "_slots%d", config->conv_halo.weight_slots);
  if (config->wgmma_halo.width) text_printf(&name, "_x%d", config->wgmma_halo.width);
  if (config->wgmma_halo.patch_width > config->wgmma_halo.width) text_printf(&name, "_taps%d", config->wgmma_halo.taps);
  if (config->warps_k > 1) text_printf(&name, "_slicedk%d", config->warps_k);
  if (gemm_has_split_weights(problem)) text_printf(&name, "_halves");
  if (dtype_is_byte(problem->type)) text_printf(&name, "_int8");
  const BlockScaling *blocks = &problem->step->gemm.blocks;
  if (blocks->scale)
    text_printf(&name, "_%sfp%d", blocks->scale == DT_F8E8M0 ? "mx" : "nv", dtype_bits(blocks->element));
  if (dtype_is_float8(problem->type) && !blocks->scale) text_printf(&name, "_float8");
  if (gemm_sums_halves(problem) && !config->conv_halo.k_steps) text_printf(&name, "_fp16acc");
  if (config->split_k > 1) text_printf(&name, "_split%d", config->split_k);
  if (config->wgmma.multicasts_b) text_printf(&name, "_multicast");
  if (config->wgmma.is_persistent) text_printf(&name, config->wgmma.is_ping_pong ? "_pingpong" : "_persistent");
  if (config->wgmma.is_stream_k) text_printf(&name, "_streamk");
  return gen_begin(problem->gen, text_string(&name), threads);
}

void gemm_prefetch_weights(const GemmProblem *problem, const TileOrigin *tile, Val first_k_tile, int k_tiles,
                           int threads) {
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const Matrix *b = &problem->step->gemm.b;
  if (k_tiles <= 0 || b->buffer->kind != BUFFER_WEIGHT || problem->b_is_n_major || b->quant.bits) return;
  // The tiles along M have the same weights, so each takes a share of the lines.
  int64_t sharers = MIN(ceil_div(problem->typical_m, problem->config.tile_m), gen->target->sm_count);
  int64_t lines = (int64_t)k_tiles * problem->config.tile_n, share = ceil_div(lines, sharers);
  Val first = k_times(k, k_modulo(k, k_over(k, tile->row, problem->config.tile_m), sharers), share);
  Val end = k_with(k, KIR_MIN, k_plus(k, first, share), lines);
  Val line = k_for(k, k_add(k, first, k_thread(k)), end, k_int(k, threads));
  Val column = k_add(k, tile->column, k_over(k, line, k_tiles));
  Val k_index = k_times(k, k_add(k, first_k_tile, k_modulo(k, line, k_tiles)), problem->tile_k);
  Val inside = gen_below(gen, column, problem->n, problem->config.tile_n);
  inside = k_both(k, inside, gen_below(gen, k_index, problem->k, 0));
  Val start = gemm_batch_offset(problem, tile, b->offset);
  Val index =
      k_add(k, k_add(k, start, k_mul(k, gemm_b_column(k, tile, column), gen_size(gen, b->column_stride))), k_index);
  k_prefetch(k, gen_element(gen, b->buffer, index), inside);
  k_end(k);
}

// The weights of the next GEMM, or NULL. Neither they nor the step's own traffic may be so large as to evict them.
static const Buffer *next_weights(const GemmProblem *problem) {
  const Gen *gen = problem->gen;
  double points = (double)dim_hint(problem->batch) * (double)problem->typical_m * (double)dim_hint(problem->n);
  if (points * dtype_size(problem->type) > (double)gen->target->l2_bytes / 8) return NULL;
  for (int i = gen->launch.step + 1; i < gen->plan->steps.count; i++) {
    const Step *next = gen->plan->steps.items[i];
    if (next->kind != STEP_MATMUL && next->kind != STEP_CONV) continue;
    const Buffer *b = next->gemm.b.buffer;
    bool fits = dim_is_const(b->count) && b->count.constant * dtype_size(b->type) <= gen->target->l2_bytes / 4;
    return b->kind == BUFFER_WEIGHT && fits && !next->gemm.b.index.indices ? b : NULL;
  }
  return NULL;
}

void gemm_prefetch_next_weights(const GemmProblem *problem, int threads) {
  Gen *gen = problem->gen;
  KirBuilder *k = gen->k;
  const Buffer *weights =
      gen->target->has_cp_async && !gen->target->has_dependent_launch ? next_weights(problem) : NULL;
  if (!weights) return;
  int line = CACHE_LINE_BYTES / dtype_size(weights->type);
  Dim groups = gen->launch.grid[0], splits = gen->launch.grid[1];
  Val group = k_add(k, k_mul(k, k_group(k, 0), gen_size(gen, splits)), dim_is(splits, 1) ? k_int(k, 0) : k_group(k, 1));
  Val first = k_add(k, k_times(k, group, threads), k_thread(k));
  Val lines = gen_param(gen, (int)ceil_div(weights->count.constant, line));
  Val at = k_for(k, first, lines, gen_size(gen, dim_times(dim_mul(groups, splits), threads)));
  k_prefetch(k, gen_element(gen, weights, k_times(k, at, line)), 0);
  k_end(k);
}
