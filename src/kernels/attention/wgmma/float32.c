// Float32 attention on wgmma, in split passes of float16 (split_float.h). TMA brings the floats, and the producer's
// spare warps scale and split them in place. Two panels of 32 floats become a panel of high parts and one of low parts:
//
//   TMA --landed--> spare warps --full--> consumers --empty--> TMA
//
// Each run of 8 rows of Q or K gets a power of two as its scale. An element far below the largest of its run keeps
// fewer bits, but a softmax needs its scores only to an absolute accuracy. Where the scales are so large that this is
// in doubt, the warp computes the block's scores again by FMA.
//
// Each row of V has a scale of its own, which goes into P. That is then scaled for each query and key block, so a large
// value costs no bits unless it has weight. Where a column is far smaller than the others, the warp computes the
// block's P V by FMA (small_values.h). The rows' votes on that follow their powers.
#include <math.h>

#include "kernels/attention/small_values.h"
#include "kernels/attention/wgmma/wgmma.h"
#include "kernels/primitives/split_float.h"

enum { FLOATS = 4, CHUNK = 8, PANEL_FLOATS = 32 };

static Val real(KirBuilder *k, double value) { return k_real(k, KIR_F32, value); }

static Val largest_size(KirBuilder *k, const Val *values, int count, bool is_finite) {
  Val sizes[MAX_SCORE_COLUMNS];
  for (int i = 0; i < count; i++) {
    sizes[i] = k_unary(k, KIR_ABS, values[i]);
    if (is_finite) sizes[i] = k_select(k, k_binary(k, KIR_LT, sizes[i], real(k, INFINITY)), sizes[i], real(k, 0));
  }
  return softmax_reduce(k, KIR_MAX, real(k, SPLIT_LEAST_SIZE), sizes, count, 2);
}

// The place of the power of two by which a row of a stage was divided, but for 2^SPLIT_TOP_EXPONENT.
static KirAddress power_address(const WgmmaAttention *w, const TmaPipeline *pipeline, Val load, Val place) {
  KirBuilder *k = w->k;
  Val index = k_add(k, k_times(k, k_modulo(k, load, pipeline->stages), pipeline->powers), place);
  return (KirAddress){KIR_SHARED, index, sizeof(float), pipeline->powers_byte};
}

static Val first_vote_byte(const WgmmaAttention *w, Val load) {
  KirAddress address = power_address(w, &w->values, load, k_int(w->k, w->values.rows));
  return k_plus(w->k, k_times(w->k, address.index, sizeof(float)), w->values.powers_byte);
}

// A lane takes one row of one panel. The lanes of a row lie far apart, so that neighbours use different banks.
void float32_split_stage(const WgmmaAttention *w, const TmaPipeline *pipeline, Val load, Val thread) {
  KirBuilder *k = w->k;
  bool is_value = pipeline == &w->values;
  int columns = is_value ? pipeline->columns : w->a.head_dim, count = MIN(columns, PANEL_FLOATS);
  int panel_bytes = pipeline->rows * PANEL_ROW_BYTES;
  int warp_rows = WARP_SIZE / (pipeline->boxes == 1 ? 1 : pipeline->panels);
  if (pipeline->rows % warp_rows) warp_rows /= 2;
  Val lane = k_modulo(k, thread, WARP_SIZE), panel = k_over(k, lane, warp_rows);
  Val has_panel = pipeline->boxes * warp_rows < WARP_SIZE ? k_with(k, KIR_LT, panel, pipeline->boxes) : 0;
  mbarrier_wait(&pipeline->landed, load);
  // V starts at the last warp, which K may leave idle.
  Val warp = k_shuffle(k, k_over(k, thread, WARP_SIZE), k_int(k, 0));
  if (is_value) warp = k_sub(k, k_int(k, w->splitting_warps - 1), warp);
  Val first_row = k_for(k, k_times(k, warp, warp_rows), k_int(k, pipeline->rows),
                        k_int(k, (int64_t)w->splitting_warps * warp_rows));
  Val row = k_add(k, first_row, k_modulo(k, lane, warp_rows)), swizzle = k_times(k, k_modulo(k, lane, 8), VECTOR_BYTES);
  Val row_byte = k_add(k, stage_byte(k, pipeline, load), k_times(k, row, PANEL_ROW_BYTES));
  Val from = k_add(k, row_byte, k_times(k, panel, panel_bytes)), values[PANEL_FLOATS];
  for (int i = 0; i < count; i += FLOATS) {
    Val words = k_load(k, k_shared_at(k_with(k, KIR_XOR, k_add(k, from, swizzle), (int64_t)i * FLOATS)), VECTOR_BYTES,
                       has_panel);
    for (int j = 0; j < FLOATS; j++) values[i + j] = element_unpack(k, DT_F32, words, j);
  }
  Var size = k_variables(k, KIR_F32, 1);
  k_set(k, size, largest_size(k, values, count, false));
  if (is_value) { // an infinity must not spoil the other columns
    k_if(k, k_binary(k, KIR_EQ, k_get(k, size), real(k, INFINITY)));
    k_set(k, size, largest_size(k, values, count, true));
    k_end(k);
  }
  Val largest = k_reduce_lanes(k, KIR_MAX, k_get(k, size), warp_rows, WARP_SIZE);
  ScaledRow scaled = split_scale_for(k, is_value ? largest : k_reduce_lanes(k, KIR_MAX, largest, 1, RUN_ROWS));
  k_do(k, KIR_SUBGROUP_BARRIER);
  Val writes_power = k_with(k, KIR_EQ, is_value ? panel : k_add(k, panel, k_modulo(k, lane, RUN_ROWS)), 0);
  elements_store(k, DT_F32, power_address(w, pipeline, load, k_over(k, row, is_value ? 1 : RUN_ROWS)), 1, &scaled.unit,
                 writes_power);
  if (is_value) {
    ValueRow share = {values, count, warp_rows, WARP_SIZE, scaled.scale, w->parts, has_panel, 0, columns % count};
    if (share.unpadded) share.is_padded = k_with(k, KIR_EQ, panel, pipeline->boxes - 1);
    Val vote = k_get(k, small_values_vote(w->a.gen, &share, 1));
    elements_store(k, DT_I8, k_shared_at(k_add(k, first_vote_byte(w, load), row)), 1, &vote, writes_power);
  }
  Val to = k_add(k, row_byte, k_times(k, k_over(k, panel, 2), (int64_t)2 * panel_bytes));
  Val half_row = k_binary(k, KIR_XOR, swizzle, k_times(k, k_modulo(k, panel, 2), PANEL_ROW_BYTES / 2));
  for (int i = 0; i < count; i += CHUNK) {
    Val parts[2][CHUNK / PAIR], byte = k_with(k, KIR_XOR, k_add(k, to, half_row), (int64_t)i * 2);
    for (int j = 0; j < CHUNK / PAIR; j++) {
      SplitFloat split = split_pair(k, w->parts, scaled.scale, &values[i + PAIR * j]);
      parts[0][j] = split.high;
      parts[1][j] = split.correction;
    }
    for (int part = 0; part < w->parts; part++)
      k_store(k, k_shared_at(k_plus(k, byte, (int64_t)part * panel_bytes)), VECTOR_BYTES, parts[part], has_panel);
  }
  k_end(k);
  k_do(k, KIR_ASYNC_FENCE);
  k_do(k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(&pipeline->full, load, 0);
}

// An element loses at most 2^-39 of its run's power. Below the limit, a score thus loses no more than one of about 4
// does by being a float32.
void float32_finish_scores(const WgmmaAttention *w, const WorkTile *work, Val load, Val first_key) {
  const double LIMIT = 0x1p16, UNIT = exp2(-SPLIT_TOP_EXPONENT);
  const WarpTile *tile = &w->tile;
  KirBuilder *k = w->k;
  int runs = w->a.block_n / RUN_ROWS;
  Val first_run = k_over(k, k_sub(k, tile->first_query, w->a.first_query), RUN_ROWS),
      powers[MAX_SCORE_COLUMNS / PAIR] = {0};
  Val words = elements_load(k, DT_F32, power_address(w, &w->q, work->q_load, first_run), 2, 0), of_rows[2];
  for (int row = 0; row < 2; row++) of_rows[row] = element_unpack(k, DT_F32, words, row);
  for (int run = 0; run < runs; run++) {
    if (run % 2 == 0) words = elements_load(k, DT_F32, power_address(w, &w->keys, load, k_int(k, run)), 2, 0);
    powers[run] = element_unpack(k, DT_F32, words, run % 2);
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(&w->keys.empty, load, 0);
  for (int i = 0; i < 2 * runs * PAIR; i++) {
    int row = i % 2, column = i / 2;
    Var score = warp_tile_s(tile, row, column);
    Val unit = k_mul(k, k_mul(k, of_rows[row], real(k, UNIT)), k_mul(k, powers[column / PAIR], real(k, UNIT)));
    k_set(k, score, k_mul(k, k_get(k, score), unit));
  }
  Val largest = k_mul(k, k_binary(k, KIR_MAX, of_rows[0], of_rows[1]),
                      softmax_reduce(k, KIR_MAX, powers[0], powers + 1, runs - 1, 1));
  k_if(k, k_any(k, k_binary(k, KIR_LE, real(k, LIMIT / fabs(w->a.desc->rule.scale)), largest)));
  warp_tile_multiply_by_fma(tile, first_key);
  k_end(k);
}

void float32_pack_p(const WgmmaAttention *w, Val load, Val first_key) {
  const WarpTile *tile = &w->tile;
  KirBuilder *k = w->k;
  int columns = w->a.block_n / QUAD;
  Val weighted[2][MAX_SCORE_COLUMNS];
  mbarrier_wait(&w->values.full, load);
  k_set(k, w->took_fma, small_values_matter(w->a.gen, DT_I8, first_vote_byte(w, load), 1, w->a.block_n));
  k_if(k, k_get(k, w->took_fma));
  warp_tile_add_pv_by_fma(tile, first_key);
  k_end(k);
  for (int column = 0; column < columns; column += PAIR) {
    KirAddress address = power_address(w, &w->values, load, warp_tile_key(tile, k_int(k, 0), column));
    Val powers = elements_load(k, DT_F32, address, PAIR, 0);
    for (int i = 0; i < 2 * PAIR; i++) {
      Val p = k_get(k, warp_tile_s(tile, i / PAIR, column + i % PAIR));
      weighted[i / PAIR][column + i % PAIR] = k_mul(k, p, element_unpack(k, DT_F32, powers, i % PAIR));
    }
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
  for (int row = 0; row < 2; row++) {
    ScaledRow scaled =
        split_scale_for(k, k_reduce_lanes(k, KIR_MAX, largest_size(k, weighted[row], columns, false), 1, QUAD));
    k_set(k, w->pv_units + row, k_mul(k, scaled.unit, real(k, exp2(-2 * SPLIT_TOP_EXPONENT))));
    for (int column = 0; column < columns; column += PAIR) {
      SplitFloat split = split_pair(k, w->parts, scaled.scale, &weighted[row][column]);
      k_set(k, w->p + column + row, split.high);
      if (w->parts > 1) k_set(k, w->p + columns + column + row, split.correction);
    }
  }
}
