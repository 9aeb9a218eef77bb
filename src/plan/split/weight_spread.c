// Finds the spread of a constant from the exponents of its sources, without computing the constant itself.
#include "plan/split/weight_spread.h"

#include <math.h>
#include <string.h>

enum { EXPONENT_BIAS = 127, SPECIAL_EXPONENT = 255, MAX_VISITS = 256, NO_EXPONENT = 1 << 12 };

// A source counts as a matrix whose rows are its first axis. Exponents are biased here.
typedef struct ExponentSums {
  const Node *constant;
  int64_t rows, columns;
  int64_t *of_rows, *of_columns;
  int largest, typical;
} ExponentSums;

static void add_block(void *context, size_t offset, Bytes block) {
  ExponentSums *sums = context;
  int64_t first = (int64_t)(offset / sizeof(float)), count = (int64_t)(block.size / sizeof(float));
  for (int64_t done = 0, length; done < count; done += length) {
    int64_t column = (first + done) % sums->columns, total = 0, *restrict of_columns = sums->of_columns + column;
    const uint8_t *restrict bytes = (const uint8_t *)block.data + done * sizeof(float);
    int largest = sums->largest;
    length = MIN(count - done, sums->columns - column);
    for (int64_t i = 0; i < length; i++) {
      uint32_t bits;
      memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
      int exponent = (int)(bits >> 23 & SPECIAL_EXPONENT);
      largest = MAX(largest, exponent);
      total += exponent;
      of_columns[i] += exponent;
    }
    sums->of_rows[(first + done) / sums->columns] += total;
    sums->largest = largest;
  }
}

static void sum_exponents(Arena *scratch, void *context) {
  ExponentSums *sums = context;
  sums->of_rows = NEW(scratch, int64_t, sums->rows);
  sums->of_columns = NEW(scratch, int64_t, sums->columns);
  constant_visit(sums->constant, add_block, sums);
  for (int64_t i = 0; i < sums->rows; i++) sums->typical = (int)MIN(sums->typical, sums->of_rows[i] / sums->columns);
  for (int64_t i = 0; i < sums->columns; i++) sums->typical = (int)MIN(sums->typical, sums->of_columns[i] / sums->rows);
}

static bool spread_of_source(const Node *constant, WeightSpread *spread) {
  if (constant->type != DT_F32) return false;
  int64_t rows = node_dim(constant, 0).constant;
  ExponentSums sums = {constant, rows, shape_count(&constant->shape).constant / rows, .typical = SPECIAL_EXPONENT};
  with_scratch_arena(sum_exponents, &sums);
  *spread = (WeightSpread){sums.largest - EXPONENT_BIAS, sums.typical - EXPONENT_BIAS};
  return sums.largest < SPECIAL_EXPONENT;
}

static bool find_spread(const Node *node, WeightSpread *spread, int *visits_left) {
  *spread = (WeightSpread){-NO_EXPONENT, NO_EXPONENT};
  if (--*visits_left < 0 || node->type != DT_F32) return false;
  if (node->prim == PRIM_CONSTANT) return spread_of_source(node, spread);
  if (node->prim == PRIM_LITERAL) {
    if (isnormal(node->literal.real)) spread->largest = spread->typical = ilogb(node->literal.real);
    return isfinite(node->literal.real);
  }
  if (node->prim == PRIM_REDUCE && node->reduce.op == MAP_ADD) {
    double terms = (double)dim_hint(shape_count(&node->inputs[0]->shape)) / (double)dim_hint(shape_count(&node->shape));
    if (!(terms >= 1) || !find_spread(node->inputs[0], spread, visits_left)) return false;
    spread->largest += (int)ceil(log2(terms));
    return true;
  }
  bool is_product = node_is_map(node, MAP_MUL), is_sum = node_is_map(node, MAP_ADD);
  if (!is_product && !is_sum && !node_is_map(node, MAP_NEG) && node->prim != PRIM_VIEW && node->prim != PRIM_CONCAT)
    return false;
  for (int i = 0; i < node->input_count; i++) {
    WeightSpread part;
    if (!find_spread(node->inputs[i], &part, visits_left)) return false;
    *spread = is_product && i ? (WeightSpread){spread->largest + part.largest, spread->typical + part.typical}
                              : (WeightSpread){MAX(spread->largest, part.largest), MIN(spread->typical, part.typical)};
  }
  spread->largest += is_product || is_sum;
  return true;
}

bool weight_spread_of(const Node *weights, WeightSpread *spread) {
  return find_spread(weights, spread, &(int){MAX_VISITS});
}
