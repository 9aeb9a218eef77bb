// The vote on whether a key block has columns of V that are too small for float16 parts.
#include "kernels/attention/small_values.h"

#include <math.h>

#include "kernels/attention/attention.h"
#include "kernels/primitives/split_float.h"

// An element that is 2^depth times smaller than its row's largest keeps 39 - depth bits in two parts.
static const struct { int depth, vote; } LEVELS[] = {{19, 1}, {23, 8}, {30, INT8_MAX}};

// A single part is asked for 11 bits fewer.
static Val is_below(KirBuilder *k, const ValueRow *row, Val size, int level) {
  double limit = exp2(SPLIT_TOP_EXPONENT - LEVELS[level].depth - (row->parts > 1 ? 0 : 11));
  return k_binary(k, KIR_LT, k_mul(k, size, row->scale), k_real(k, KIR_F32, limit));
}

static Val least_size(KirBuilder *k, const ValueRow *row) {
  Val least = k_unary(k, KIR_ABS, row->values[0]), unpadded = 0;
  for (int i = 1; i < row->count; i++) {
    if (i == row->unpadded) unpadded = least;
    least = k_binary(k, KIR_MIN, least, k_unary(k, KIR_ABS, row->values[i]));
  }
  return row->is_padded ? k_select(k, row->is_padded, unpadded, least) : least;
}

// Twice the bits have no sign, and subtracting from them makes a zero the largest. It comes back only if all are zero.
static Val least_nonzero_bits(KirBuilder *k, const ValueRow *row) {
  Val least = 0;
  for (int i = 0; i < row->count; i++) {
    Val order = k_plus(k, k_times(k, k_convert(k, KIR_BITCAST, KIR_I32, row->values[i]), 2), -1);
    least = i ? k_binary(k, KIR_UMIN, least, order) : order;
  }
  least = k_reduce_lanes(k, KIR_UMIN, least, row->first_distance, row->end_distance);
  return k_with(k, KIR_USHR, k_plus(k, least, 1), 1);
}

// Vulkan's kernels have no instruction for it.
static Val in_any_lane(Gen *gen, Val condition) {
  KirBuilder *k = gen->k;
  if (target_has_tma_wgmma(gen->target)) return k_any(k, condition);
  return k_with(k, KIR_NE, k_reduce_lanes(k, KIR_OR, k_select(k, condition, k_int(k, 1), k_int(k, 0)), 1, WARP_SIZE),
                0);
}

static Val vote_of(KirBuilder *k, const ValueRow *row) {
  Val bits = least_nonzero_bits(k, row), size = k_convert(k, KIR_BITCAST, KIR_F32, bits), vote = k_int(k, -1);
  for (int level = 0; level < COUNT_OF(LEVELS); level++)
    vote = k_select(k, is_below(k, row, size, level), k_int(k, LEVELS[level].vote), vote);
  return k_select(k, k_with(k, KIR_EQ, bits, 0), k_int(k, 0), vote);
}

// Most warps have neither a small element nor a zero, which one minimum for each element shows.
Var small_values_vote(Gen *gen, const ValueRow *rows, int count) {
  KirBuilder *k = gen->k;
  Var votes = k_variables(k, KIR_I32, count);
  Val is_suspect = 0;
  for (int i = 0; i < count; i++) {
    Val is_small = k_both(k, rows[i].exists, is_below(k, &rows[i], least_size(k, &rows[i]), 0));
    is_suspect = i ? k_binary(k, KIR_OR, is_suspect, is_small) : is_small;
    k_set(k, votes + i, k_int(k, -1));
  }
  k_if(k, in_any_lane(gen, is_suspect));
  for (int i = 0; i < count; i++) k_set(k, votes + i, vote_of(k, &rows[i]));
  k_end(k);
  return votes;
}

Val small_values_matter(Gen *gen, DType type, Val first_byte, int pitch, int rows) {
  KirBuilder *k = gen->k;
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE), sum = 0;
  for (int first = 0; first < rows; first += WARP_SIZE) {
    KirAddress address = k_shared_at(k_add(k, first_byte, k_times(k, k_plus(k, lane, first), pitch)));
    Val vote = element_load(k, type, address, rows - first < WARP_SIZE ? k_with(k, KIR_LT, lane, rows - first) : 0);
    sum = first ? k_add(k, sum, vote) : vote;
  }
  if (!target_has_tma_wgmma(gen->target))
    return k_binary(k, KIR_LT, k_int(k, 0), k_reduce_lanes(k, KIR_ADD, sum, 1, WARP_SIZE));
  Var matter = k_variables(k, KIR_BOOL, 1); // one vote of the lanes mostly spares the shuffles
  k_set(k, matter, k_any(k, k_binary(k, KIR_LT, k_int(k, 0), sum)));
  k_if(k, k_get(k, matter));
  k_set(k, matter, k_any(k, k_binary(k, KIR_LT, k_int(k, 0), k_reduce_lanes(k, KIR_ADD, sum, 1, WARP_SIZE))));
  k_end(k);
  return k_get(k, matter);
}
