// GEMM on VK_NV_cooperative_matrix2, with matrices of workgroup scope and tensor addressing, as in ggml's mul_mm_cm2.
// The driver is the loader: it reads slices of tensors and stages them by itself. Quantised weights pass through a
// decode function. A step takes `stages` times COOPMAT_NV2_STEP_K of K.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/coopmat.h"
#include "kernels/primitives/dequant.h"

// The driver overlaps loads with multiplications only within straight-line code.
enum { MAX_UNROLLED_STEPS = 16, FEW_UNROLLED_STEPS = 4 };
static const double WHOLE_NUMBER_BASE = 1 << 23; // the float whose mantissa counts in ones

typedef struct Nv2Loop {
  const GemmProblem *problem;
  const Step *step;
  Gen *gen;
  KirBuilder *k;
  TileOrigin tile;
  int step_k;   // the K of one step
  int unrolled; // steps
  int a, b, acc;
  bool is_inside; // the tile crosses no edge
} Nv2Loop;

// Whether all rows of A lie at one stride. The driver reads a slice with more axes an element at a time.
static bool is_flat(const Step *step) {
  if (step->kind != STEP_CONV) return true;
  const Image *image = &step->gemm.image;
  Dim pitch = image->axes[CONV_X].pitch;
  for (int i = CONV_X; i >= image->first_axis; i--) {
    const ConvAxis *axis = &image->axes[i];
    if (axis->taps * axis->stride > 1 || axis->pad || !dim_same(axis->outputs, axis->size) ||
        !dim_same(axis->pitch, pitch))
      return false;
    pitch = dim_mul(pitch, axis->size);
  }
  return !dim_is(image->axes[CONV_X].size, 1) && (dim_is(image->batch, 1) || dim_same(image->batch_stride, pitch));
}

static bool accepts(const GemmProblem *problem) {
  int bits = gemm_quant_bits(problem);
  // Fragments always beat these with dense weights.
  if (problem->gen->target->has_fragments && !bits) return false;
  return problem->type == DT_F16 && is_flat(problem->step) && !gemm_is_indexed(problem) &&
         !problem->step->gemm.paired_columns &&
         (!bits || (bits * KIR_DECODED_ELEMENTS == 32 && !problem->step->gemm.b.quant.format));
}

static Dim step_count(const GemmProblem *problem, const TileConfig *config) {
  return dim_ceil_div(problem->k, dim_const((int64_t)config->stages * COOPMAT_NV2_STEP_K));
}

int coopmat_nv2_unrolling(const GemmProblem *problem, const TileConfig *config) {
  Dim steps = step_count(problem, config);
  if (!dim_is_const(steps) || gemm_quant_bits(problem)) return FEW_UNROLLED_STEPS;
  return (int)(steps.constant / ceil_div(steps.constant, MAX_UNROLLED_STEPS));
}

static SliceAxis axis_of(const Nv2Loop *l, Dim size, Dim stride, Val first, int length, unsigned *flags) {
  if (!dim_proves_multiple(size, length) && !l->is_inside) *flags |= KIR_SLICE_CLIPPED;
  return (SliceAxis){gen_size(l->gen, size), gen_size(l->gen, stride), first, length};
}

static Slice a_slice(const Nv2Loop *l, Val first) {
  const GemmProblem *problem = l->problem;
  const Image *image = &l->step->gemm.image;
  Matrix a = l->step->gemm.a;
  if (l->step->kind == STEP_CONV) {
    Dim group_start = dim_mul(l->step->body.axes[0].variable, image->channels);
    a = (Matrix){image->buffer, dim_add(image->offset, group_start), .row_stride = image->axes[CONV_X].pitch};
  }
  Slice slice = {.start = gen_element(l->gen, a.buffer, gemm_batch_offset(problem, &l->tile, a.offset))};
  slice.axes[0] = axis_of(l, problem->m, a.row_stride, l->tile.row, problem->config.tile_m, &slice.flags);
  slice.axes[1] = axis_of(l, problem->k, dim_const(1), first, l->step_k, &slice.flags);
  return slice;
}

static Slice b_slice(const Nv2Loop *l, Val first) {
  const GemmProblem *problem = l->problem;
  const Matrix *b = &l->step->gemm.b;
  Slice slice = {gen_element(l->gen, b->buffer, gemm_batch_offset(problem, &l->tile, b->offset)),
                 .flags = problem->b_is_n_major ? 0 : KIR_SLICE_TRANSPOSED};
  slice.axes[!problem->b_is_n_major] = axis_of(l, problem->k, b->row_stride, first, l->step_k, &slice.flags);
  slice.axes[problem->b_is_n_major] =
      axis_of(l, problem->n, b->column_stride, l->tile.column, problem->config.tile_n, &slice.flags);
  return slice;
}

static void decode_b(const Nv2Loop *l, Slice slice) {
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
  Val quantized = k_sub(k, raised, k_real(k, KIR_F32, WHOLE_NUMBER_BASE + quant->zero_point));
  if (scale.zeros) quantized = k_sub(k, quantized, element_unpack(k, DT_F16, scale.zeros, 0));
  coopmat_yield(k, k_mul(k, quantized, element_unpack(k, DT_F16, scale.scales, 0)));
}

static void run_steps(const Nv2Loop *l, Val first_step, int64_t count) {
  for (int i = 0; i < count; i++) {
    Val first = k_times(l->k, k_plus(l->k, first_step, i), l->step_k);
    coopmat_move_slice(l->k, KIR_COOPMAT_LOAD_SLICE, l->a, a_slice(l, first));
    if (gemm_quant_bits(l->problem))
      decode_b(l, b_slice(l, first));
    else
      coopmat_move_slice(l->k, KIR_COOPMAT_LOAD_SLICE, l->b, b_slice(l, first));
    coopmat_multiply(l->k, l->acc, l->a, l->b);
  }
}

static void run_loop(const Nv2Loop *l, Dim first, Dim end, int unrolled) {
  if (dim_same(first, end)) return;
  run_steps(l, k_for(l->k, gen_size(l->gen, first), gen_size(l->gen, end), k_int(l->k, unrolled)), unrolled);
  k_end(l->k);
}

static void run_all_steps(const Nv2Loop *l) {
  Dim count = step_count(l->problem, &l->problem->config);
  Dim whole = dim_times(dim_div(count, dim_const(l->unrolled)), l->unrolled);
  run_loop(l, dim_const(0), whole, l->unrolled);
  run_loop(l, whole, count, 1);
}

// Whether the tile crosses no edge, or no value if that is the same for every tile.
static Val lies_inside(const Nv2Loop *l) {
  const GemmProblem *problem = l->problem;
  const TileConfig *config = &problem->config;
  if (!dim_proves_multiple(problem->k, l->step_k)) return 0;
  Val last_row = k_plus(l->k, l->tile.row, config->tile_m - 1),
      last_column = k_plus(l->k, l->tile.column, config->tile_n - 1);
  Val has_rows = gen_below(l->gen, last_row, problem->m, config->tile_m);
  return k_both(l->k, has_rows, gen_below(l->gen, last_column, problem->n, config->tile_n));
}

// Clipping slows loads down, so only tiles at an edge have it.
static void run_main_loop(const Nv2Loop *l) {
  Val is_inside = lies_inside(l);
  if (!is_inside) {
    run_all_steps(l);
    return;
  }
  Nv2Loop inner = *l, edge = *l;
  inner.is_inside = true;
  edge.unrolled = MIN(l->unrolled, FEW_UNROLLED_STEPS);
  k_if(l->k, is_inside);
  run_all_steps(&inner);
  k_else(l->k);
  run_all_steps(&edge);
  k_end(l->k);
}

static void finish(const Nv2Loop *l) {
  const GemmProblem *problem = l->problem;
  const TileConfig *config = &problem->config;
  KirBuilder *k = l->k;
  Dim origin, row_stride;
  bool by_slice = body_stores_slices(&l->step->body, &origin, &row_stride);
  MatrixElement element = coopmat_each(k, l->acc, 1, &l->acc);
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
  coopmat_store_result(l->gen, l->acc, slice);
}

static void generate(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Nv2Loop l = {problem,
               problem->step,
               problem->gen,
               gemm_begin_kernel(problem, config->coopmat.workgroup_warps * WARP_SIZE),
               .step_k = config->stages * COOPMAT_NV2_STEP_K,
               .unrolled = coopmat_nv2_unrolling(problem, config)};
  gen_grid(l.gen, gemm_tile_count(problem), dim_const(1), dim_const(1));
  l.tile = gemm_tile_origin(problem, k_group(l.k, 0));
  l.a = coopmat_declare_workgroup(l.gen, DT_F16, config->tile_m, l.step_k, KIR_COOPMAT_A);
  l.b = coopmat_declare_workgroup(l.gen, DT_F16, l.step_k, config->tile_n, KIR_COOPMAT_B);
  l.acc = coopmat_declare_workgroup(l.gen, DT_F32, config->tile_m, config->tile_n, KIR_COOPMAT_ACCUMULATOR);
  coopmat_fill(l.k, l.acc, 0);
  gen_await_inputs(l.gen);
  run_main_loop(&l);
  finish(&l);
}

extern const GemmGenerator GEMM_COOPMAT_NV2;

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m, tile_n, subgroups, stages.
  static const int SHAPES[][4] = {{128, 256, 8, 2}, {256, 128, 8, 1}, {128, 128, 8, 2},
                                  {128, 128, 4, 1}, {64, 64, 4, 4},   {32, 32, 4, 4}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig config = {&GEMM_COOPMAT_NV2, SHAPES[i][0], SHAPES[i][1], 1, 1, 1, .stages = SHAPES[i][3], .split_k = 1};
    config.coopmat.workgroup_warps = SHAPES[i][2];
    if (has_workgroup_scope(problem, SHAPES[i][2])) candidates_add(problem, candidates, config);
  }
}

const GemmGenerator GEMM_COOPMAT_NV2 = {
    .name = "nv2_tensors", .accepts = accepts, .enumerate = enumerate, .cost = coopmat_nv2_cost, .generate = generate};
