// The autotuner: finds the tile configurations of a plan's GEMM, convolution and attention steps by timing them in
// place, and keeps the result in the binary cache.
#ifndef TERCEL_COMPILER_AUTOTUNE_H
#define TERCEL_COMPILER_AUTOTUNE_H

#include "weights/streaming.h"

// Sets plan->tile_keys from the engine or, if there is time for tuning, from the cache. Returns whether a search is
// needed instead: a cached result of a shorter search does not count. A plan with a tile_rank is never tuned.
bool tuning_recall(Device *device, Plan *plan, int milliseconds);
// Sets plan->tile_keys by a search, and stores them. It runs the plan on memory of its own, with these weights.
void tuning_search(Device *device, Plan *plan, const PlanWeights *weights, int milliseconds);

#endif
