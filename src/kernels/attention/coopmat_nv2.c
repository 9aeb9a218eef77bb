// FlashAttention-2 on the workgroup matrices of VK_NV_cooperative_matrix2. The driver loads Q, K and V from global
// memory and lays them out; the softmax is written with its per-element operations and row reductions.
//
// The extension has no vectors, so a value for each row, such as the maximum, fills that row of a narrow matrix.
// Reducing such a matrix into a wider one broadcasts it.
#include <math.h>

#include "kernels/attention/split_kv.h"
#include "kernels/primitives/coopmat.h"
#include "target/attention_limits.h"

enum { THREADS = 128, BLOCK_M = 64, BLOCK_N = 64 };

// The numbers name cooperative matrices.
typedef struct Nv2Attention {
  AttentionKernel a;
  int q, k, v, p, ones;                            // operands
  int s, s_row_max;                                // block_m x block_n
  int row_max, new_max, row_sum, rescale, reduced; // narrow
  int o, o_factors;                                // block_m x value_dim
} Nv2Attention;

// This kernel prefetches nothing, so it is fast only where it has more workgroups than there are SMs.
static bool fills_gpu(const AttentionKernel *a) {
  return dim_hint(a->desc->queries) >= BLOCK_M && dim_hint(a->desc->keys) >= BLOCK_N &&
         attention_tile_count(a, BLOCK_M) >= a->gen->target->sm_count;
}

static bool accepts(const AttentionKernel *a) {
  CoopmatShape mma = a->gen->target->workgroup_coopmat[0];
  if (a->query.type != DT_F16 || a->desc->functions[ATTENTION_INPUT_KEY_ROWS]) return false;
  return mma.m && dim_hint(a->desc->queries) > mma.m / 2 && a->head_dim % mma.k == 0 && a->value_dim % mma.n == 0 &&
         MAX(a->head_dim, a->value_dim) <= MAX_HEAD_DIM_COOPMAT_NV2 &&
         (a->gen->target->forces_workgroup_coopmat || fills_gpu(a));
}

// `rows` rows from `first` on, of a matrix that has `all_rows`. The driver clips those that lie outside.
static Slice rows_slice(const AttentionKernel *a, KirAddress start, Dim all_rows, Dim stride, Val first, int rows,
                        int columns) {
  KirBuilder *k = a->k;
  Slice slice = {start, .flags = dim_proves_multiple(all_rows, rows) ? 0 : KIR_SLICE_CLIPPED};
  slice.axes[0] = (SliceAxis){gen_size(a->gen, all_rows), gen_size(a->gen, stride), first, rows};
  slice.axes[1] = (SliceAxis){k_int(k, columns), k_int(k, 1), k_int(k, 0), columns};
  return slice;
}

static void load_operand(const AttentionKernel *a, int to, const AttentionOperand *operand, Val first, int rows,
                         bool is_edge) {
  const Matrix *matrix = operand->matrix;
  KirAddress start = gen_element(a->gen, matrix->buffer, attention_head_matrix(a, operand).start);
  Slice slice = rows_slice(a, start, operand->rows, matrix->row_stride, first, rows, operand->columns);
  slice.axes[0].size = attention_row_count(a, operand);
  if (operand != &a->query && a->may_pass_last_key) slice.flags |= KIR_SLICE_CLIPPED;
  if (!is_edge) slice.flags = 0;
  if (operand == &a->key) slice.flags |= KIR_SLICE_TRANSPOSED;
  coopmat_move_slice(a->k, KIR_COOPMAT_LOAD_SLICE, to, slice);
}

static void broadcast_rows(KirBuilder *k, int to, int from) { coopmat_reduce_rows(k, to, from, KIR_SELECT); }

static void compute_scores(const Nv2Attention *c, Val first_key, bool is_edge) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  load_operand(a, c->k, &a->key, first_key, a->block_n, is_edge);
  coopmat_fill(k, c->s, 0);
  coopmat_multiply(k, c->s, c->q, c->k);
  if (!is_edge && !attention_has_score_function(a)) return;
  MatrixElement e = coopmat_each(k, c->s, 1, &c->s);
  ScoreRow element = score_row(a, attention_row_point(a, e.row), 1);
  if (is_edge) element.limits = attention_key_limits(a, element.query.at[ATTENTION_AXIS_QUERY]);
  element.keys[0] = element.key_vectors[0] = k_add(k, first_key, e.column);
  coopmat_yield(k, (is_edge ? score_row_masked : score_row_unmasked)(a, &element, 0, e.values[0]));
}

static void exponentiate(const AttentionKernel *a, int to, int from, int max) {
  MatrixElement e = coopmat_each(a->k, to, 2, (int[]){from, max});
  coopmat_yield(a->k, softmax_exp(a, e.values[0], e.values[1]));
}

// softmax_step, on whole matrices.
static void softmax(const Nv2Attention *c) {
  KirBuilder *k = c->a.k;
  coopmat_reduce_rows(k, c->reduced, c->s, KIR_MAX);
  MatrixElement e = coopmat_each(k, c->new_max, 2, (int[]){c->row_max, c->reduced});
  coopmat_yield(k, k_binary(k, KIR_MAX, e.values[0], e.values[1]));
  exponentiate(&c->a, c->rescale, c->row_max, c->new_max);
  broadcast_rows(k, c->s_row_max, c->new_max);
  exponentiate(&c->a, c->s, c->s, c->s_row_max);
  coopmat_yield(k, coopmat_each(k, c->row_max, 1, &c->new_max).values[0]);
  coopmat_convert(k, c->p, c->s);
  coopmat_scale(k, c->row_sum, c->rescale);
  coopmat_multiply(k, c->row_sum, c->p, c->ones); // which is cheaper than a reduction
}

static void take_key_block(const Nv2Attention *c, Val first_key, bool is_edge) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  compute_scores(c, first_key, is_edge);
  softmax(c);
  load_operand(a, c->v, &a->value, first_key, a->block_n, is_edge);
  broadcast_rows(k, c->o_factors, c->rescale);
  coopmat_scale(k, c->o, c->o_factors);
  coopmat_multiply(k, c->o, c->p, c->v);
}

// Most key blocks hold no masked key. They need neither the mask, nor the clipping that slows loads down.
static void main_loop(const Nv2Attention *c, const SplitKv *split) {
  const AttentionKernel *a = &c->a;
  KirBuilder *k = a->k;
  KeyRange narrowest = {attention_key_limits(a, k_plus(k, a->first_query, a->block_m - 1)).start, 0};
  narrowest.end = attention_key_limits(a, a->first_query).end;
  Val first_key = attention_block_start(a, k_for(k, split_kv_index(split), a->key_blocks, k_int(k, split->splits)));
  if (attention_needs_mask(a)) {
    k_if(k, attention_any_masked(a, a->first_query, a->block_m, narrowest, first_key, a->block_n));
    take_key_block(c, first_key, true);
    k_else(k);
  }
  take_key_block(c, first_key, false);
  if (attention_needs_mask(a)) k_end(k);
  k_end(k);
}

// Where the epilogue has one plain store, the driver stores the whole tile; otherwise each element stores itself.
static void normalize_and_store(const Nv2Attention *c) {
  const AttentionKernel *a = &c->a;
  const Body *body = &a->gen->step->body;
  Dim origin, row_stride;
  bool by_slice = body_stores_slices(body, &origin, &row_stride);
  MatrixElement e = coopmat_each(a->k, c->row_sum, 2, (int[]){c->row_max, c->row_sum});
  coopmat_yield(a->k, softmax_denominator(a, k_add(a->k, a->first_query, e.row), (RowStats){e.values[0], e.values[1]}));
  broadcast_rows(a->k, c->o_factors, c->row_sum);
  e = coopmat_each(a->k, c->o, 2, (int[]){c->o, c->o_factors});
  Point point = attention_row_point(a, e.row);
  point.at[ATTENTION_AXIS_VALUE] = e.column;
  point.result.at[0] = softmax_normalize(a, e.values[0], e.values[1]);
  coopmat_yield_body(a->gen, &point, by_slice);
  if (!by_slice) return;
  KirAddress start = gen_element_to_write(a->gen, body->stores.items[0].buffer, attention_head_offset(a, origin));
  Slice slice = rows_slice(a, start, a->desc->queries, row_stride, a->first_query, a->block_m, a->value_dim);
  coopmat_store_result(a->gen, c->o, slice);
}

// Writes the first `columns` of each row to this split's partial result, from its column `first` on.
static void write_partial(const SplitKv *split, int matrix, int first, int columns) {
  KirBuilder *k = split->a->k;
  MatrixElement e = coopmat_each(k, matrix, 1, &matrix);
  Val mask = columns < split->a->value_dim ? k_with(k, KIR_LT, e.column, columns) : 0;
  elements_store(k, DT_F32, split_kv_address(split, e.row, k_plus(k, e.column, first)), 1, e.values, mask);
  coopmat_yield(k, e.values[0]);
}

static void merge_splits(const Nv2Attention *c, const SplitKv *split) {
  int value_dim = c->a.value_dim;
  k_shared(c->a.k, VECTOR_BYTES, VECTOR_BYTES); // for the arrival
  write_partial(split, c->o, 0, value_dim);
  write_partial(split, c->row_max, value_dim, 1);
  write_partial(split, c->row_sum, value_dim + 1, 1);
  split_kv_merge(split);
}

static void declare_matrices(Nv2Attention *c) {
  Gen *gen = c->a.gen;
  int m = c->a.block_m, n = c->a.block_n, head_dim = c->a.head_dim, value_dim = c->a.value_dim;
  c->q = coopmat_declare_workgroup(gen, DT_F16, m, head_dim, KIR_COOPMAT_A);
  c->k = coopmat_declare_workgroup(gen, DT_F16, head_dim, n, KIR_COOPMAT_B);
  c->p = coopmat_declare_workgroup(gen, DT_F16, m, n, KIR_COOPMAT_A);
  c->v = coopmat_declare_workgroup(gen, DT_F16, n, value_dim, KIR_COOPMAT_B);
  c->s = coopmat_declare_workgroup(gen, DT_F32, m, n, KIR_COOPMAT_ACCUMULATOR);
  c->s_row_max = coopmat_declare_workgroup(gen, DT_F32, m, n, KIR_COOPMAT_ACCUMULATOR);
  int *narrow[] = {&c->row_max, &c->new_max, &c->row_sum, &c->rescale, &c->reduced};
  for (int i = 0; i < COUNT_OF(narrow); i++)
    *narrow[i] =
        coopmat_declare_workgroup(gen, DT_F32, m, gen->target->workgroup_coopmat[0].n, KIR_COOPMAT_ACCUMULATOR);
  c->o = coopmat_declare_workgroup(gen, DT_F32, m, value_dim, KIR_COOPMAT_ACCUMULATOR);
  c->o_factors = coopmat_declare_workgroup(gen, DT_F32, m, value_dim, KIR_COOPMAT_ACCUMULATOR);
  c->ones = coopmat_declare_workgroup(gen, DT_F16, n, gen->target->workgroup_coopmat[0].n, KIR_COOPMAT_B);
  coopmat_fill(gen->k, c->ones, 1);
  coopmat_fill(gen->k, c->row_max, -INFINITY);
  coopmat_fill(gen->k, c->row_sum, 0);
  coopmat_fill(gen->k, c->o, 0);
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  Nv2Attention c = {.a = *kernel};
  AttentionKernel *a = &c.a;
  bool has_spare_registers = MAX(a->head_dim, a->value_dim) <= MAX_HEAD_DIM_COOPMAT_NV2 / 2;
  a->block_m = dim_hint(a->desc->queries) > BLOCK_M / 2 ? BLOCK_M : BLOCK_M / 2;
  bool has_several_waves = attention_tile_count(a, BLOCK_M) >= 4 * (int64_t)gen->target->sm_count;
  a->block_n = has_spare_registers && has_several_waves && dim_hint(a->desc->keys) > LONG_KEYS ? 2 * BLOCK_N : BLOCK_N;
  attention_begin_tiled(a, "nv2", THREADS, 1);
  SplitKv split = split_kv_create(a);
  declare_matrices(&c);
  gen_await_inputs(gen);
  attention_find_keys(a);
  load_operand(a, c.q, &a->query, a->first_query, a->block_m, true);
  main_loop(&c, &split);
  if (split.splits > 1)
    merge_splits(&c, &split);
  else
    normalize_and_store(&c);
}

const AttentionGenerator ATTENTION_COOPMAT_NV2 = {.accepts = accepts, .generate = generate};
