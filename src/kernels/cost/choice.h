// The one place that picks a step's tile configuration from the candidates that a cost model has ranked.
#ifndef TERCEL_KERNELS_COST_CHOICE_H
#define TERCEL_KERNELS_COST_CHOICE_H

#include "kernels/core/gen.h"

// Returns the rank to take: that of the configuration which tuning stored for the step, if it is a candidate, and
// otherwise the option tile_rank. The ranking must not be empty, and its `search` must live in gen->arena.
int choose_tile(Gen *gen, TileRanking ranking);

// GEMV has no tile configurations, so it gives way to the tiled kernels when any rank but the best is asked for.
static inline bool allows_dense_gemv(const Plan *plan) {
  return !plan->kernel_options.avoids_gemv && !plan->kernel_options.tile_rank;
}

#endif
