// How far the magnitudes of float32 weights lie apart, which says whether one scale can bring them all into float16.
#ifndef TERCEL_PLAN_SPLIT_WEIGHT_SPREAD_H
#define TERCEL_PLAN_SPLIT_WEIGHT_SPREAD_H

#include "graph/graph.h"

// Both are base-2 logarithms, rounded down.
typedef struct WeightSpread {
  int largest; // no element has a greater exponent
  int typical; // no row or column of the model's tensors has a smaller mean exponent; a zero counts as -127
} WeightSpread;

// Reads the constant's sources, which then count as inspected, and ignores the zeros that pad them. Fails if it is made
// by more than views, concats, sums and scales, or if an element is not finite.
bool weight_spread_of(const Node *weights, WeightSpread *spread);

#endif
