// Float32 attention on Vulkan's fragments, which multiply only float16. Each row of Q, K and V is scaled by a power of
// two and split into two float16 parts, which take three passes (primitives/split_float.h). In tf32 the high parts
// alone are as accurate as asked, and take one.
//
// A warp has 16 queries, and keeps their parts in registers. The next key block waits in registers too, and is split on
// its way to shared memory:
//
//   a row of K or V   | high parts | low parts | unit | vote, in V |
//
// The units of Q and K multiply the scores. Where they are so large that small elements may have lost bits that matter,
// a thread computes its scores again by FMA. The units of V multiply P, whose rows are then scaled and split in their
// turn. O is kept in units that follow the largest such weight so far, as it follows the largest score. Where a
// column of V is far smaller than the others, the warp computes the block's P V by FMA (small_values.h).
#include <math.h>

#include "kernels/attention/small_values.h"
#include "kernels/attention/split_kv.h"
#include "kernels/attention/warp_tile.h"
#include "kernels/primitives/fragments.h"
#include "kernels/primitives/split_float.h"
#include "target/attention_limits.h"

enum { SIDE = 16, RUN = 8, A_WORDS = 4, FLOAT_BIAS = 127, MAX_STEPS = MAX_HEAD_DIM_FMA / SIDE };
enum { WARPS = 4, THREADS = WARPS * WARP_SIZE };
enum { MOST_BLOCK_STEPS = 2 }; // tensor cores may sum 32 terms
enum { MOST_HELD_WORDS = 32, MIN_KEYS = 32, MAX_TURNS = MOST_HELD_WORDS / RUN };

// K or V. Each lane of a row has RUN of its columns.
typedef struct SplitRows {
  const AttentionOperand *operand;
  int byte, pitch, row_lanes, turns;
  Val held[MAX_TURNS][RUN];
} SplitRows;

typedef struct SplitAttention {
  AttentionKernel a;
  KirBuilder *k;
  WarpTile tile;
  int parts;
  SplitRows keys, values;
  SplitFloat queries[MAX_STEPS * A_WORDS];
  Val query_units[2];
  Var largest_weights, output_units; // of the thread's two rows
} SplitAttention;

// A row's unit is what 1 stands for in its parts, or else what 2^SPLIT_TOP_EXPONENT does. Products of the latter units
// stay normal numbers for longer.
typedef enum UnitOf { UNIT_OF_ONE = 1, UNIT_OF_TOP } UnitOf;

static ScaledRow scale_row(KirBuilder *k, const Val *values, int count, int lanes, UnitOf unit) {
  return split_scale_row(k, values, count, 1, lanes, k_int(k, FLOAT_BIAS + (int)unit * SPLIT_TOP_EXPONENT));
}

// An infinity must not set the scale. Here it becomes NaN, which the maximum passes over.
static ScaledRow scale_finite_row(KirBuilder *k, const Val *values, int count, int lanes, UnitOf unit) {
  Val finite[MAX_HEAD_DIM_FMA / QUAD];
  for (int i = 0; i < count; i++) finite[i] = k_fma(k, values[i], k_real(k, KIR_F32, 0), values[i]);
  return scale_row(k, finite, count, lanes, unit);
}

static void load_floats(const HeadMatrix *head, Val row, Val column, int count, Val mask, Val *values) {
  KirBuilder *k = head->a->k;
  Val words = elements_load(k, DT_F32, head_matrix_element(head, row, column), count, mask);
  for (int i = 0; i < count; i++) values[i] = element_unpack(k, DT_F32, words, i);
}

static void split_queries(SplitAttention *s) {
  KirBuilder *k = s->k;
  HeadMatrix head = attention_head_matrix(&s->a, &s->a.query);
  int count = s->a.head_dim / QUAD;
  for (int row = 0; row < 2; row++) {
    Val query = attention_clamp_row(&s->a, &s->a.query, k_plus(k, s->tile.thread_query, (int64_t)row * 8));
    Val values[MAX_HEAD_DIM_FMA / QUAD], first = k_times(k, s->tile.quad_lane, PAIR);
    for (int i = 0; i < count; i += PAIR)
      load_floats(&head, query, k_plus(k, first, (int64_t)i * QUAD), PAIR, 0, values + i);
    ScaledRow scaled = scale_finite_row(k, values, count, QUAD, UNIT_OF_ONE);
    s->query_units[row] = scaled.unit;
    for (int i = 0; i < count; i += PAIR) s->queries[i + row] = split_pair(k, s->parts, scaled.scale, values + i);
  }
}

// ---- K and V

typedef struct RowPlace {
  Val row, lane, exists;
} RowPlace;

static RowPlace row_place(const SplitAttention *s, const SplitRows *rows, int turn) {
  KirBuilder *k = s->k;
  int per_turn = THREADS / rows->row_lanes;
  RowPlace at = {k_plus(k, k_over(k, k_thread(k), rows->row_lanes), (int64_t)turn * per_turn), 0, 0};
  at.lane = k_modulo(k, k_thread(k), rows->row_lanes);
  at.exists = gen_below(s->a.gen, at.lane, dim_const(rows->operand->columns / RUN), rows->row_lanes);
  if (per_turn > s->a.block_n) at.exists = k_both(k, at.exists, k_with(k, KIR_LT, at.row, s->a.block_n));
  return at;
}

static void load_rows(const SplitAttention *s, SplitRows *rows, Val block, Val is_wanted) {
  KirBuilder *k = s->k;
  HeadMatrix head = attention_head_matrix(&s->a, rows->operand);
  for (int turn = 0; turn < rows->turns; turn++) {
    RowPlace at = row_place(s, rows, turn);
    Val key = k_add(k, attention_block_start(&s->a, block), at.row);
    Val mask =
        k_both(k, k_both(k, at.exists, is_wanted), k_binary(k, KIR_LT, key, attention_row_count(&s->a, rows->operand)));
    for (int i = 0; i < RUN; i += RUN / 2)
      load_floats(&head, key, k_plus(k, k_times(k, at.lane, RUN), i), RUN / 2, mask, rows->held[turn] + i);
  }
}

static int unit_byte(const SplitRows *rows) { return rows->byte + rows->pitch - VECTOR_BYTES; }

static int vote_byte(const SplitAttention *s) { return unit_byte(&s->values) + (int)sizeof(float); }

static void store_votes(const SplitAttention *s, const ValueRow *shares) {
  KirBuilder *k = s->k;
  Var votes = small_values_vote(s->a.gen, shares, s->values.turns);
  for (int turn = 0; turn < s->values.turns; turn++) {
    RowPlace at = row_place(s, &s->values, turn);
    Val vote = k_get(k, votes + turn), byte = k_plus(k, k_times(k, at.row, s->values.pitch), vote_byte(s));
    elements_store(k, DT_I32, k_shared_at(byte), 1, &vote, k_both(k, at.exists, k_with(k, KIR_EQ, at.lane, 0)));
  }
}

static void store_rows(const SplitAttention *s, const SplitRows *rows) {
  KirBuilder *k = s->k;
  ValueRow shares[MAX_TURNS];
  for (int turn = 0; turn < rows->turns; turn++) {
    RowPlace at = row_place(s, rows, turn);
    ScaledRow scaled =
        scale_finite_row(k, rows->held[turn], RUN, rows->row_lanes, rows == &s->keys ? UNIT_OF_ONE : UNIT_OF_TOP);
    Val words[2][RUN / PAIR], start = k_times(k, at.row, rows->pitch);
    for (int i = 0; i < RUN / PAIR; i++) {
      SplitFloat parts = split_pair(k, s->parts, scaled.scale, &rows->held[turn][(ptrdiff_t)i * PAIR]);
      words[0][i] = parts.high;
      words[1][i] = parts.correction;
    }
    Val byte = k_add(k, start, k_times(k, at.lane, VECTOR_BYTES));
    for (int part = 0; part < s->parts; part++)
      k_store(k, k_shared_at(k_plus(k, byte, rows->byte + part * rows->operand->columns * 2)), VECTOR_BYTES,
              words[part], at.exists);
    shares[turn] = (ValueRow){rows->held[turn], RUN, 1, rows->row_lanes, scaled.scale, s->parts, .exists = at.exists};
    elements_store(k, DT_F32, k_shared_at(k_plus(k, start, unit_byte(rows))), 1, &scaled.unit,
                   k_both(k, at.exists, k_with(k, KIR_EQ, at.lane, 0)));
  }
  if (rows == &s->values) store_votes(s, shares);
}

// Of the key in one of the thread's columns.
static Val unit_of(const SplitAttention *s, const SplitRows *rows, int column) {
  Val byte = k_times(s->k, warp_tile_key(&s->tile, k_int(s->k, 0), column), rows->pitch);
  return element_load(s->k, DT_F32, k_shared_at(k_plus(s->k, byte, unit_byte(rows))), 0);
}

// ---- The two products

// Multiplies some steps of A by 16 keys or 16 columns, whose tiles start at `byte` and `step_bytes` apart. Gives the
// sums of the two fragments.
static void multiply(const SplitAttention *s, const SplitRows *rows, const SplitFloat *a, int steps, int byte,
                     int step_bytes, Var *sums) {
  KirBuilder *k = s->k;
  LdmatrixTile form = rows == &s->keys ? LDMATRIX_B_PAIR : LDMATRIX_B_PAIR_TRANSPOSED;
  SplitFloat b[2][2 * MAX_STEPS];
  for (int step = 0; step < steps; step++) {
    Val parts[2] = {0};
    for (int part = 0; part < s->parts; part++) {
      int start = rows->byte + byte + step * step_bytes + part * rows->operand->columns * 2;
      parts[part] = ldmatrix_tile(k, form, DT_F16, k_int(k, start), rows->pitch);
    }
    for (int i = 0; i < 4; i++) b[i / 2][2 * step + i % 2] = (SplitFloat){parts[0] + i, parts[1] + i};
  }
  for (int half = 0; half < 2; half++) {
    if (s->parts > 1) {
      sums[half] = warp_mma_split(k, DT_F16, steps, a, b[half]);
      continue;
    }
    sums[half] = k_variables(k, KIR_F32, 4);
    for (int i = 0; i < 4; i++) k_set(k, sums[half] + i, k_real(k, KIR_F32, 0));
    for (int i = 0; i < 2 * steps; i += 2)
      warp_mma(k, sums[half], DT_F16, (Val[]){a[2 * i].high, a[2 * i + 1].high, a[2 * i + 2].high, a[2 * i + 3].high},
               (Val[]){b[half][i].high, b[half][i + 1].high});
  }
}

static void multiply_qk(const SplitAttention *s) {
  KirBuilder *k = s->k;
  int steps = s->a.head_dim / SIDE, together = s->parts > 1 ? MOST_BLOCK_STEPS : steps;
  for (int key = 0; key < s->a.block_n; key += SIDE) {
    Val totals[2 * 4] = {0};
    for (int step = 0; step < steps; step += together) {
      Var sums[2];
      multiply(s, &s->keys, &s->queries[(ptrdiff_t)step * A_WORDS], MIN(together, steps - step),
               key * s->keys.pitch + step * SIDE * 2, SIDE * 2, sums);
      for (int i = 0; i < COUNT_OF(totals); i++) {
        Val sum = k_get(k, sums[i / 4] + i % 4);
        totals[i] = step ? k_add(k, totals[i], sum) : sum;
      }
    }
    for (int i = 0; i < COUNT_OF(totals); i++) {
      int row = i / PAIR % 2, column = key / QUAD + i / 4 * PAIR + i % PAIR;
      Val unit = k_mul(k, s->query_units[row], unit_of(s, &s->keys, column));
      k_set(k, warp_tile_s(&s->tile, row, column), k_mul(k, totals[i], unit));
    }
  }
}

// An element loses at most 2^-39 of its row's largest. Below the limit, a score thus loses no more than one of about 4
// does by being a float32, or by being a tf32.
static void redo_doubtful_scores(const SplitAttention *s, Val first_key) {
  KirBuilder *k = s->k;
  double limit = exp2(16 - 2 * SPLIT_TOP_EXPONENT + (s->parts > 1 ? 0 : 13)) / fabs(s->a.desc->rule.scale);
  Val largest = unit_of(s, &s->keys, 0);
  for (int column = 1; column < s->a.block_n / QUAD; column++)
    largest = k_binary(k, KIR_MAX, largest, unit_of(s, &s->keys, column));
  largest = k_mul(k, largest, k_binary(k, KIR_MAX, s->query_units[0], s->query_units[1]));
  k_if(k, k_binary(k, KIR_LT, k_real(k, KIR_F32, limit), largest));
  warp_tile_multiply_by_fma(&s->tile, first_key);
  k_end(k);
}

// Splits a row of P times the units of V into its words of `weights`. Returns the factor for the row's outputs.
static Val split_weights(const SplitAttention *s, int row, Val rescale, SplitFloat *weights) {
  KirBuilder *k = s->k;
  int count = s->a.block_n / QUAD;
  Val values[MOST_BLOCK_STEPS * SIDE / QUAD], largest = k_mul(k, k_get(k, s->largest_weights + row), rescale);
  for (int i = 0; i < count; i++) {
    values[i] = k_mul(k, k_get(k, warp_tile_s(&s->tile, row, i)), unit_of(s, &s->values, i));
    largest = k_binary(k, KIR_MAX, largest, values[i]);
  }
  k_set(k, s->largest_weights + row, largest);
  ScaledRow scaled = scale_row(k, (Val[]){largest, largest}, 2, QUAD, UNIT_OF_TOP);
  for (int i = 0; i < count; i += PAIR) weights[i + row] = split_pair(k, s->parts, scaled.scale, values + i);
  Val factor = k_mul(k, k_mul(k, k_get(k, s->output_units + row), rescale), scaled.scale);
  k_set(k, s->output_units + row, scaled.unit);
  return k_mul(k, factor, k_real(k, KIR_F32, 1.0 / (1 << SPLIT_TOP_EXPONENT)));
}

// One factor after the other, since their product may lie outside float32's range.
static void scale_outputs(const SplitAttention *s, int row, Val first, Val second) {
  KirBuilder *k = s->k;
  for (int column = 0; column < s->a.value_dim / QUAD; column++) {
    Var output = warp_tile_o(&s->tile, row, column);
    k_set(k, output, k_mul(k, k_mul(k, k_get(k, output), first), second));
  }
}

// Takes a row of O out of its units.
static void unscale_outputs(const SplitAttention *s, int row, Val unit) {
  KirBuilder *k = s->k;
  Val least = k_real(k, KIR_F32, exp2(1 - FLOAT_BIAS + 2 * SPLIT_TOP_EXPONENT));
  Val first = k_mul(k, k_binary(k, KIR_MAX, unit, least), k_real(k, KIR_F32, exp2(-2 * SPLIT_TOP_EXPONENT)));
  Val rest =
      k_mul(k, k_binary(k, KIR_MIN, unit, least), k_real(k, KIR_F32, exp2(FLOAT_BIAS - 1 - 2 * SPLIT_TOP_EXPONENT)));
  scale_outputs(s, row, first, rest);
}

// O goes back into units that never shrink it, in which its small columns could vanish.
static void add_pv_by_fma(const SplitAttention *s, Val first_key, const Val *earlier_units, const Val *rescales) {
  KirBuilder *k = s->k;
  for (int row = 0; row < 2; row++) unscale_outputs(s, row, earlier_units[row]);
  warp_tile_rescale(&s->tile, rescales);
  warp_tile_add_pv_by_fma(&s->tile, first_key);
  for (int row = 0; row < 2; row++) {
    Val unit = k_binary(k, KIR_MIN, k_get(k, s->output_units + row), k_real(k, KIR_F32, 1 << 2 * SPLIT_TOP_EXPONENT));
    k_set(k, s->output_units + row, unit);
    scale_outputs(s, row, split_scale_for(k, unit).scale, k_real(k, KIR_F32, 1 << SPLIT_TOP_EXPONENT));
  }
}

static void multiply_pv(const SplitAttention *s, Val first_key, Val takes_fma, const Val *rescales) {
  KirBuilder *k = s->k;
  SplitFloat weights[MOST_BLOCK_STEPS * A_WORDS];
  Val factors[2], earlier_units[2];
  for (int row = 0; row < 2; row++) {
    earlier_units[row] = k_get(k, s->output_units + row);
    factors[row] = split_weights(s, row, rescales[row], weights);
  }
  k_if(k, takes_fma);
  add_pv_by_fma(s, first_key, earlier_units, rescales);
  k_else(k);
  for (int column = 0; column < s->a.value_dim; column += SIDE) {
    Var sums[2];
    multiply(s, &s->values, weights, s->a.block_n / SIDE, column * 2, SIDE * s->values.pitch, sums);
    for (int i = 0; i < 2 * 4; i++) {
      Var output = warp_tile_o(&s->tile, i / PAIR % 2, column / QUAD + i / 4 * PAIR + i % PAIR);
      Val earlier = k_get(k, output);
      k_set(k, output, k_fma(k, earlier, factors[i / PAIR % 2], k_get(k, sums[i / 4] + i % 4)));
    }
  }
  k_end(k);
}

static void main_loop(SplitAttention *s) {
  KirBuilder *k = s->k;
  load_rows(s, &s->keys, k_int(k, 0), 0);
  load_rows(s, &s->values, k_int(k, 0), 0);
  split_queries(s);
  store_rows(s, &s->keys);
  store_rows(s, &s->values);
  Val block = k_for(k, k_int(k, 0), s->a.key_blocks, k_int(k, 1)), next = k_plus(k, block, 1), rescales[MAX_SCORE_ROWS];
  Val first_key = attention_block_start(&s->a, block), has_next = k_binary(k, KIR_LT, next, s->a.key_blocks);
  warp_tile_preload_bias(&s->tile, first_key);
  k_do(k, KIR_BARRIER);
  load_rows(s, &s->keys, next, has_next);
  load_rows(s, &s->values, next, has_next);
  Val takes_fma = small_values_matter(s->a.gen, DT_I32, k_int(k, vote_byte(s)), s->values.pitch, s->a.block_n);
  multiply_qk(s);
  redo_doubtful_scores(s, first_key);
  warp_tile_score(&s->tile, first_key, NULL);
  warp_tile_softmax(&s->tile, first_key, rescales);
  multiply_pv(s, first_key, takes_fma, rescales);
  k_do(k, KIR_BARRIER);
  store_rows(s, &s->keys);
  store_rows(s, &s->values);
  k_end(k);
}

static void finish(const SplitAttention *s) {
  for (int row = 0; row < 2; row++) unscale_outputs(s, row, k_get(s->k, s->output_units + row));
  warp_tile_store(&s->tile);
}

// ---- The kernel

static SplitRows rows_of(const SplitAttention *s, const AttentionOperand *operand) {
  SplitRows rows = {operand, .pitch = s->parts * operand->columns * 2 + VECTOR_BYTES, .row_lanes = 1};
  while (rows.row_lanes * RUN < operand->columns) rows.row_lanes *= 2;
  rows.turns = (int)ceil_div((int64_t)s->a.block_n * rows.row_lanes, THREADS);
  return rows;
}

static void choose_tiling(SplitAttention *s) {
  AttentionKernel *a = &s->a;
  a->block_m = WARPS * SIDE;
  for (a->block_n = MOST_BLOCK_STEPS * SIDE;; a->block_n /= 2) {
    s->keys = rows_of(s, &a->key);
    s->values = rows_of(s, &a->value);
    if ((s->keys.turns + s->values.turns) * RUN <= MOST_HELD_WORDS) return;
  }
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  SplitAttention s = {.a = *kernel, .parts = gen->plan->precision == PRECISION_TF32 ? 1 : 2};
  choose_tiling(&s);
  KirBuilder *k = s.k = attention_begin_tiled(&s.a, "split", THREADS, PAIR);
  s.keys.byte = k_shared(k, s.a.block_n * s.keys.pitch, VECTOR_BYTES);
  s.values.byte = k_shared(k, s.a.block_n * s.values.pitch, VECTOR_BYTES);
  s.tile = warp_tile_declare(&s.a, 2, s.a.block_n);
  s.largest_weights = k_variables(k, KIR_F32, 4);
  s.output_units = s.largest_weights + 2;
  for (int i = 0; i < 4; i++) k_set(k, s.largest_weights + i, k_real(k, KIR_F32, 0));
  gen_await_inputs(gen);
  attention_find_keys(&s.a);
  warp_tile_start(&s.tile, k_add(k, s.a.first_query, k_times(k, k_over(k, k_thread(k), WARP_SIZE), SIDE)));
  main_loop(&s);
  finish(&s);
}

// It does not split the keys, so FMA is faster on many keys where the tiles would leave most SMs idle.
static bool accepts(const AttentionKernel *a) {
  const Target *target = a->gen->target;
  Precision precision = a->gen->plan->precision;
  bool stands_in_for_fma = target->is_portable ? target->has_fragments : attention_uses_fma(target, precision, DT_F32);
  if (!stands_in_for_fma || a->key.type != DT_F32 || a->value.type != DT_F32) return false;
  if (!(target->is_portable && precision == PRECISION_TF32) && !target_splits_into_halves(target, precision))
    return false;
  int64_t keys = dim_hint(a->desc->keys);
  return dim_hint(a->desc->queries) > 2 * SIDE && keys >= MIN_KEYS &&
         (keys <= LONG_KEYS || 4 * attention_tile_count(a, WARPS * SIDE) >= target->sm_count);
}

const AttentionGenerator ATTENTION_SPLIT_FRAGMENTS = {.accepts = accepts, .generate = generate};
