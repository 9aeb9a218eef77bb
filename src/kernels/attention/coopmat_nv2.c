// Attention on matrices that span the whole group. A row's maximum and total fill that row of a narrow matrix.
#include <math.h>

#include "kernels/attention/split_kv.h"
#include "kernels/primitives/coopmat.h"

enum { THREADS = 128, QUERIES = 64, KEYS = 64, LARGEST_HEAD = 128 };

typedef struct Attention {
  Scores s;
  int q, k, v, weights;
  int scores, wide_maxima;
  int maxima, new_maxima, totals, shrink, spare; // narrow
  int outputs, factors;
} Attention;

// Its groups load nothing ahead, so it is fast only where each unit has several to take turns.
static bool fills_card(const Scores *s) {
  return dim_hint(s->step->body.axes[2].extent) >= QUERIES && dim_hint(s->step->attention.keys) >= KEYS &&
         attention_tile_count(s, QUERIES) >= 2 * (int64_t)s->gen->target->sm_count;
}

bool group_attention_suits(const Scores *s) {
  CoopmatShape unit = s->gen->target->workgroup_coopmat[0];
  return unit.m && dim_hint(s->step->body.axes[2].extent) > unit.m / 2 && s->depth % unit.k == 0 &&
         s->width % unit.n == 0 && MAX(s->depth, s->width) <= LARGEST_HEAD &&
         (s->gen->target->forces_workgroup_coopmat || fills_card(s));
}

static Slice rows_slice(const Scores *s, KirAddress start, Dim count, Dim stride, Val first, int rows, int width) {
  KirBuilder *k = s->k;
  Slice slice = {start, .flags = dim_proves_multiple(count, rows) ? 0 : KIR_SLICE_CLIPPED};
  slice.axes[0] = (SliceAxis){gen_size(s->gen, count), gen_size(s->gen, stride), first, rows};
  slice.axes[1] = (SliceAxis){k_int(k, width), k_int(k, 1), k_int(k, 0), width};
  return slice;
}

static Slice operand_slice(const Scores *s, const Matrix *matrix, Dim count, Val first, int rows, int width) {
  KirAddress start = gen_element(s->gen, matrix->buffer, scores_head_offset(s, matrix->offset));
  return rows_slice(s, start, count, matrix->row_stride, first, rows, width);
}

static void reduce(KirBuilder *k, int to, int from, KirOp op) { coopmat_reduce_rows(k, to, from, op); }

static void compute_scores(const Attention *a, Val first_key) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  Slice keys = operand_slice(s, &s->step->attention.k, s->step->attention.keys, first_key, s->block_keys, s->depth);
  keys.flags |= KIR_SLICE_TRANSPOSED;
  coopmat_move_slice(k, KIR_COOPMAT_LOAD_SLICE, a->k, keys);
  coopmat_fill(k, a->scores, 0);
  coopmat_multiply(k, a->scores, a->q, a->k);
  MatrixElement e = coopmat_each(k, a->scores, 1, &a->scores);
  Val key = k_add(k, first_key, e.column);
  Point point = scores_query_point(s, e.row);
  if (s->bias) point = scores_bias_point(s, point, key);
  Val bias = s->bias ? evaluator_value(s->bias, &point, s->step->attention.bias).at[0] : 0;
  coopmat_yield(k, scores_adjust(s, e.values[0], bias, point.at[2], key));
}

static void weigh(const Attention *a, int to, int from, int maxima) {
  MatrixElement e = coopmat_each(a->s.k, to, 2, (int[]){from, maxima});
  coopmat_yield(a->s.k, scores_weight(&a->s, e.values[0], e.values[1]));
}

static void soften(const Attention *a) {
  KirBuilder *k = a->s.k;
  reduce(k, a->spare, a->scores, KIR_MAX);
  MatrixElement e = coopmat_each(k, a->new_maxima, 2, (int[]){a->maxima, a->spare});
  coopmat_yield(k, k_binary(k, KIR_MAX, e.values[0], e.values[1]));
  weigh(a, a->shrink, a->maxima, a->new_maxima);
  reduce(k, a->wide_maxima, a->new_maxima, KIR_MAX);
  weigh(a, a->scores, a->scores, a->wide_maxima);
  coopmat_yield(k, coopmat_each(k, a->maxima, 1, &a->new_maxima).values[0]);
  reduce(k, a->spare, a->scores, KIR_ADD);
  e = coopmat_each(k, a->totals, 3, (int[]){a->totals, a->shrink, a->spare});
  coopmat_yield(k, k_fma(k, e.values[0], e.values[1], e.values[2]));
}

static void add_values(const Attention *a, Val first_key) {
  const Scores *s = &a->s;
  KirBuilder *k = s->k;
  coopmat_move_slice(
      k, KIR_COOPMAT_LOAD_SLICE, a->v,
      operand_slice(s, &s->step->attention.v, s->step->attention.keys, first_key, s->block_keys, s->width));
  coopmat_convert(k, a->weights, a->scores);
  reduce(k, a->factors, a->shrink, KIR_MAX);
  coopmat_scale(k, a->outputs, a->factors);
  coopmat_multiply(k, a->outputs, a->weights, a->v);
}

static void finish(const Attention *a) {
  const Scores *s = &a->s;
  const Body *body = &s->step->body;
  Dim origin, row_stride;
  bool by_slice = body_stores_slices(body, &origin, &row_stride);
  reduce(s->k, a->factors, a->totals, KIR_MAX);
  MatrixElement e = coopmat_each(s->k, a->outputs, 2, (int[]){a->outputs, a->factors});
  Point point = scores_query_point(s, e.row);
  point.at[3] = e.column;
  point.result.at[0] = k_mul(s->k, e.values[0], scores_inverse(s, e.values[1]));
  coopmat_yield_body(s->gen, &point, by_slice);
  if (!by_slice) return;
  KirAddress start = gen_element_to_write(s->gen, body->stores.items[0].buffer, scores_head_offset(s, origin));
  coopmat_store_result(
      s->gen, a->outputs,
      rows_slice(s, start, body->axes[2].extent, row_stride, s->first_query, s->block_queries, s->width));
}

// `columns` of each row go to the part, from `first` on.
static void leave(const Teams *teams, int matrix, int first, int columns) {
  KirBuilder *k = teams->scores->k;
  MatrixElement e = coopmat_each(k, matrix, 1, &matrix);
  Val mask = columns < teams->scores->width ? k_with(k, KIR_LT, e.column, columns) : 0;
  elements_store(k, DT_F32, teams_part_place(teams, e.row, k_plus(k, e.column, first)), 1, e.values, mask);
  coopmat_yield(k, e.values[0]);
}

static void merge_parts(const Attention *a, const Teams *teams) {
  k_shared(a->s.k, VECTOR_BYTES, VECTOR_BYTES);
  leave(teams, a->outputs, 0, a->s.width);
  leave(teams, a->maxima, a->s.width, 1);
  leave(teams, a->totals, a->s.width + 1, 1);
  teams_merge_parts(teams);
}

static void declare(Attention *a) {
  Gen *gen = a->s.gen;
  int queries = a->s.block_queries, keys = a->s.block_keys, depth = a->s.depth, width = a->s.width;
  a->q = coopmat_declare_workgroup(gen, DT_F16, queries, depth, KIR_COOPMAT_A);
  a->k = coopmat_declare_workgroup(gen, DT_F16, depth, keys, KIR_COOPMAT_B);
  a->weights = coopmat_declare_workgroup(gen, DT_F16, queries, keys, KIR_COOPMAT_A);
  a->v = coopmat_declare_workgroup(gen, DT_F16, keys, width, KIR_COOPMAT_B);
  a->scores = coopmat_declare_workgroup(gen, DT_F32, queries, keys, KIR_COOPMAT_ACCUMULATOR);
  a->wide_maxima = coopmat_declare_workgroup(gen, DT_F32, queries, keys, KIR_COOPMAT_ACCUMULATOR);
  int *narrow[] = {&a->maxima, &a->new_maxima, &a->totals, &a->shrink, &a->spare};
  for (int i = 0; i < COUNT_OF(narrow); i++)
    *narrow[i] =
        coopmat_declare_workgroup(gen, DT_F32, queries, gen->target->workgroup_coopmat[0].n, KIR_COOPMAT_ACCUMULATOR);
  a->outputs = coopmat_declare_workgroup(gen, DT_F32, queries, width, KIR_COOPMAT_ACCUMULATOR);
  a->factors = coopmat_declare_workgroup(gen, DT_F32, queries, width, KIR_COOPMAT_ACCUMULATOR);
  coopmat_fill(gen->k, a->maxima, -INFINITY);
  coopmat_fill(gen->k, a->totals, 0);
  coopmat_fill(gen->k, a->outputs, 0);
}

void generate_group_attention(Scores scores) {
  Attention a = {.s = scores};
  Scores *s = &a.s;
  Dim queries = s->step->body.axes[2].extent;
  s->block_queries = dim_hint(queries) > QUERIES / 2 ? QUERIES : QUERIES / 2;
  bool has_room = MAX(s->depth, s->width) <= LARGEST_HEAD / 2; // in registers
  s->block_keys = has_room && dim_hint(s->step->attention.keys) > LONG_KEYS ? 2 * KEYS : KEYS;
  KirBuilder *k = scores_begin_blocks(s, "nv2", THREADS, 1);
  Teams teams = teams_create(s);
  declare(&a);
  gen_await_inputs(s->gen);
  coopmat_move_slice(k, KIR_COOPMAT_LOAD_SLICE, a.q,
                     operand_slice(s, &s->step->attention.q, queries, s->first_query, s->block_queries, s->depth));
  Val part = teams.parts > 1 ? k_group(k, 1) : k_int(k, 0);
  Val first_key =
      k_times(k, k_for(k, part, scores_block_count(s, s->first_query), k_int(k, teams.parts)), s->block_keys);
  compute_scores(&a, first_key);
  soften(&a);
  add_values(&a, first_key);
  k_end(k);
  if (teams.parts > 1)
    merge_parts(&a, &teams);
  else
    finish(&a);
}
