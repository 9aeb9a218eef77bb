// Products on matrices that span the whole group, which the driver loads from slices of tensors and stages by itself.
#include "kernels/primitives/coopmat.h"
#include "kernels/primitives/dequant.h"

// The driver overlaps loads with products only within straight code.
enum { MOST_UNROLLED_STEPS = 16, FEW_UNROLLED_STEPS = 4 };
static const double WHOLE_NUMBER_BASE = 1 << 23; // the float whose fraction counts in ones

typedef struct GroupLoop {
  const GemmProblem *problem;
  const Step *step;
  Gen *gen;
  KirBuilder *k;
  TileOrigin tile;
  int depth;    // of one step
  int unrolled; // steps
  int a, b, sums;
  bool is_inside; // the tile crosses no edge
} GroupLoop;

// Whether all rows lie at one stride. The driver reads a slice with more axes an element at a time.
static bool is_flat(const Step *step) {
  if (step->kind != STEP_CONV) return true;
  const Image *image = &step->gemm.image;
  const ConvWindow *window = &step->gemm.window;
  return step->gemm.window_height * step->gemm.window_width == 1 && window->stride[0] * window->stride[1] == 1 &&
         !window->pad[0] && !window->pad[1] && dim_same(step->gemm.output_height, image->height) &&
         dim_same(step->gemm.output_width, image->width) && !dim_is(image->width, 1) &&
         dim_same(image->row_stride, dim_mul(image->width, image->pixel_stride)) &&
         (dim_is(image->batch, 1) || dim_same(image->batch_stride, dim_mul(image->height, image->row_stride)));
}

bool group_loop_suits(const GemmProblem *problem) {
  int bits = gemm_quant_bits(problem);
  return is_flat(problem->step) && (!bits || bits * KIR_DECODED_ELEMENTS == 32);
}

static Dim step_count(const GemmProblem *problem, const TileConfig *config) {
  return dim_ceil_div(problem->k, dim_const((int64_t)config->stages * COOPMAT_NV2_STEP_K));
}

int coopmat_nv2_unrolling(const GemmProblem *problem, const TileConfig *config) {
  Dim steps = step_count(problem, config);
  if (!dim_is_const(steps) || gemm_quant_bits(problem)) return FEW_UNROLLED_STEPS;
  return (int)(steps.constant / ceil_div(steps.constant, MOST_UNROLLED_STEPS));
}

static SliceAxis axis_of(const GroupLoop *l, Dim size, Dim stride, Val first, int length, unsigned *flags) {
  if (!dim_proves_multiple(size, length) && !l->is_inside) *flags |= KIR_SLICE_CLIPPED;
  return (SliceAxis){gen_size(l->gen, size), gen_size(l->gen, stride), first, length};
}

static Slice a_slice(const GroupLoop *l, Val first) {
  const GemmProblem *problem = l->problem;
  const Image *image = &l->step->gemm.image;
  Matrix a = l->step->gemm.a;
  if (l->step->kind == STEP_CONV) {
    Dim group_start = dim_mul(l->step->body.axes[0].variable, image->channels);
    a = (Matrix){image->buffer, dim_add(image->offset, group_start), .row_stride = image->pixel_stride};
  }
  Slice slice = {.start = gen_element(l->gen, a.buffer, gemm_batch_offset(problem, &l->tile, a.offset))};
  slice.axes[0] = axis_of(l, problem->m, a.row_stride, l->tile.row, problem->config.tile_m, &slice.flags);
  slice.axes[1] = axis_of(l, problem->k, dim_const(1), first, l->depth, &slice.flags);
  return slice;
}

static Slice b_slice(const GroupLoop *l, Val first) {
  const GemmProblem *problem = l->problem;
  const Matrix *b = &l->step->gemm.b;
  Slice slice = {gen_element(l->gen, b->buffer, gemm_batch_offset(problem, &l->tile, b->offset)),
                 .flags = problem->b_is_n_major ? 0 : KIR_SLICE_TRANSPOSED};
  slice.axes[!problem->b_is_n_major] = axis_of(l, problem->k, b->row_stride, first, l->depth, &slice.flags);
  slice.axes[problem->b_is_n_major] =
      axis_of(l, problem->n, b->column_stride, l->tile.column, problem->config.tile_n, &slice.flags);
  return slice;
}

static void decode_b(const GroupLoop *l, Slice slice) {
  KirBuilder *k = l->k;
  const Quantization *quant = &l->step->gemm.b.quant;
  CodedElement element = coopmat_decode_slice(k, l->b, slice);
  BlockScale scale =
      block_scale_load(l->gen, quant, element.line, 1, k_times(k, element.word_place, KIR_DECODED_ELEMENTS), 0);
  Val shift = k_add(k, k_times(k, k_modulo(k, element.place, 2), quant_shift(quant->bits, 1)),
                    k_times(k, k_over(k, element.place, 2), quant_shift(quant->bits, 2)));
  Val bits = k_with(k, KIR_AND, k_binary(k, KIR_USHR, element.word, shift), (1 << quant->bits) - 1);
  Val base = k_convert(k, KIR_BITCAST, KIR_I32, k_real(k, KIR_F32, WHOLE_NUMBER_BASE));
  Val raised = k_convert(k, KIR_BITCAST, KIR_F32, k_binary(k, KIR_OR, bits, base));
  Val level = k_sub(k, raised, k_real(k, KIR_F32, WHOLE_NUMBER_BASE + quant->zero_point));
  if (scale.zeros) level = k_sub(k, level, element_unpack(k, DT_F16, scale.zeros, 0));
  coopmat_yield(k, k_mul(k, level, element_unpack(k, DT_F16, scale.scales, 0)));
}

static void run_steps(const GroupLoop *l, Val first_step, int64_t count) {
  for (int i = 0; i < count; i++) {
    Val first = k_times(l->k, k_plus(l->k, first_step, i), l->depth);
    coopmat_move_slice(l->k, KIR_COOPMAT_LOAD_SLICE, l->a, a_slice(l, first));
    if (gemm_quant_bits(l->problem))
      decode_b(l, b_slice(l, first));
    else
      coopmat_move_slice(l->k, KIR_COOPMAT_LOAD_SLICE, l->b, b_slice(l, first));
    coopmat_multiply(l->k, l->sums, l->a, l->b);
  }
}

static void run_loop(const GroupLoop *l, Dim first, Dim end, int unrolled) {
  if (dim_same(first, end)) return;
  run_steps(l, k_for(l->k, gen_size(l->gen, first), gen_size(l->gen, end), k_int(l->k, unrolled)), unrolled);
  k_end(l->k);
}

static void run_all_steps(const GroupLoop *l) {
  Dim count = step_count(l->problem, &l->problem->config);
  Dim whole = dim_times(dim_div(count, dim_const(l->unrolled)), l->unrolled);
  run_loop(l, dim_const(0), whole, l->unrolled);
  run_loop(l, whole, count, 1);
}

// No value if every tile is alike.
static Val lies_inside(const GroupLoop *l) {
  const GemmProblem *problem = l->problem;
  const TileConfig *config = &problem->config;
  if (!dim_proves_multiple(problem->k, l->depth)) return 0;
  Val last_row = k_plus(l->k, l->tile.row, config->tile_m - 1),
      last_column = k_plus(l->k, l->tile.column, config->tile_n - 1);
  Val has_rows = gen_below(l->gen, last_row, problem->m, config->tile_m);
  return k_both(l->k, has_rows, gen_below(l->gen, last_column, problem->n, config->tile_n));
}

// Clipping slows loads down, so only tiles at an edge have it.
static void run_main_loop(const GroupLoop *l) {
  Val is_inside = lies_inside(l);
  if (!is_inside) {
    run_all_steps(l);
    return;
  }
  GroupLoop inner = *l, edge = *l;
  inner.is_inside = true;
  edge.unrolled = MIN(l->unrolled, FEW_UNROLLED_STEPS);
  k_if(l->k, is_inside);
  run_all_steps(&inner);
  k_else(l->k);
  run_all_steps(&edge);
  k_end(l->k);
}

static void finish(const GroupLoop *l) {
  const GemmProblem *problem = l->problem;
  const TileConfig *config = &problem->config;
  KirBuilder *k = l->k;
  Dim origin, row_stride;
  bool by_slice = body_stores_slices(&l->step->body, &origin, &row_stride);
  MatrixElement element = coopmat_each(k, l->sums, 1, &l->sums);
  Point point = {.at = {l->tile.batch, k_add(k, l->tile.row, element.row), k_add(k, l->tile.column, element.column)},
                 .result = {{element.values[0]}}};
  point.inside[1] = gen_below(l->gen, point.at[1], problem->m, config->tile_m);
  point.inside[2] = gen_below(l->gen, point.at[2], problem->n, config->tile_n);
  coopmat_yield_body(l->gen, &point, by_slice);
  if (!by_slice) return;
  const Buffer *result = l->step->body.stores.items[0].buffer;
  Slice slice = {.start = gen_element_to_write(l->gen, result, gemm_batch_offset(problem, &l->tile, origin))};
  slice.axes[0] = axis_of(l, problem->m, row_stride, l->tile.row, config->tile_m, &slice.flags);
  slice.axes[1] = axis_of(l, problem->n, dim_const(1), l->tile.column, config->tile_n, &slice.flags);
  coopmat_store_result(l->gen, l->sums, slice);
}

void generate_group_loop(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  GroupLoop l = {problem,
                 problem->step,
                 problem->gen,
                 gemm_begin_kernel(problem, config->coopmat.workgroup_warps * WARP_SIZE),
                 .depth = config->stages * COOPMAT_NV2_STEP_K,
                 .unrolled = coopmat_nv2_unrolling(problem, config)};
  gen_grid(l.gen, gemm_tile_count(problem), dim_const(1), dim_const(1));
  l.tile = gemm_tile_origin(problem, k_group(l.k, 0));
  l.a = coopmat_declare_workgroup(l.gen, DT_F16, config->tile_m, l.depth, KIR_COOPMAT_A);
  l.b = coopmat_declare_workgroup(l.gen, DT_F16, l.depth, config->tile_n, KIR_COOPMAT_B);
  l.sums = coopmat_declare_workgroup(l.gen, DT_F32, config->tile_m, config->tile_n, KIR_COOPMAT_ACCUMULATOR);
  coopmat_fill(l.k, l.sums, 0);
  gen_await_inputs(l.gen);
  run_main_loop(&l);
  finish(&l);
}
