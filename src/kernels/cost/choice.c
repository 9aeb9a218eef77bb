// Picks a tile configuration by its stored key or by its rank. Where neither is given, it passes over those that spill.
#include "kernels/cost/choice.h"

#include <string.h>

int choose_tile(Gen *gen, TileRanking ranking) {
  CHECK(ranking.count > 0);
  gen->ranking = ranking;
  const char *tuned = gen->plan->tile_keys ? gen->plan->tile_keys[gen->launch.step] : "";
  for (int rank = 0; *tuned && rank < ranking.count; rank++)
    if (!strcmp(ranking.key(gen->arena, ranking.search, rank), tuned)) return rank;
  if (!gen->plan->kernel_options.tile_rank) {
    gen->launch.has_fallback = ranking.count > 1;
    return gen_spills(gen) % ranking.count;
  }
  return (gen->plan->kernel_options.tile_rank % ranking.count + ranking.count) % ranking.count;
}
