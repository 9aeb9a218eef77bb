// Chooses the tiling of a fused recurrent cell.
#include "target/cell_tiling.h"

#include "base/arena.h"

enum {
  MAX_CLUSTER = 8,
  MAX_THREADS = 512,
  ENOUGH_THREADS = 256,
  WARP = 32,
  // Below this many bytes of weights in a group, a further split costs more in exchanges than it saves.
  SMALL_SHARE = 64 << 10,
  // Beyond this, an SM takes longer to read its weights than the whole GPU takes for a GEMV and its launches.
  LARGEST_SHARE = 512 << 10,
};

CellTiling cell_tiling(const Target *target, int gates, int64_t units) {
  if (units > INT16_MAX) return (CellTiling){0};
  if (target->is_cpu) return (CellTiling){(int)ceil_div(units, target->vector_lanes), target->vector_lanes, 1, 0};
  int64_t bytes = 4 * gates * units * units;
  int max_threads = MIN(target->max_threads, MAX_THREADS);
  CellTiling tiling = {.groups = 1, .slices = 1};
  if (target->has_clusters && target->has_mbarriers && bytes > SMALL_SHARE) {
    tiling.slices = CELL_CLUSTER_SLICES;
    while (tiling.groups < MAX_CLUSTER && (bytes > (int64_t)tiling.groups * SMALL_SHARE ||
                                           units * tiling.slices > (int64_t)tiling.groups * max_threads))
      tiling.groups *= 2;
  } else if (target->subgroup_size == WARP) {
    int threads = bytes > SMALL_SHARE ? max_threads : MIN(max_threads, ENOUGH_THREADS);
    while (tiling.slices < CELL_CLUSTER_SLICES && 2 * units * tiling.slices <= threads) tiling.slices *= 2;
  }
  tiling.units = (int)round_up(ceil_div(units, tiling.groups), WARP / tiling.slices);
  tiling.chunks = (int)ceil_div(units, (int64_t)tiling.slices * CELL_CHUNK);
  bool fits = tiling.units * tiling.slices <= max_threads && bytes <= (int64_t)tiling.groups * LARGEST_SHARE;
  return fits ? tiling : (CellTiling){0};
}
