// The one place that picks a step's tile configuration from the candidates that a cost model has ranked.
#ifndef TERCEL_KERNELS_COST_CHOICE_H
#define TERCEL_KERNELS_COST_CHOICE_H

#include "kernels/core/gen.h"

// Returns the rank to take: that of the configuration which tuning stored for the step, if it is a candidate, and
// otherwise the option tile_rank. The ranking must not be empty, and its `search` must live in gen->arena.
int choose_tile(Gen *gen, TileRanking ranking);

#endif
