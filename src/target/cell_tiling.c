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
  THREAD_WEIGHTS = 128, // that a thread of a team keeps in registers
  // Beyond this, what a group reads from shared memory on each step takes longer than an exchange through L2.
  REGISTER_SHARE = 160 << 10,
  // Up to this, a cluster or a team wins over one group only while it needs few rows.
  SHARED_SHARE = 256 << 10,
  FEW_ROWS = 2,
};

static int64_t weight_bytes(CellSizes sizes) { return 4 * sizes.gates * sizes.units * sizes.units; }

// Not every SM can join a cluster.
static int cluster_sms(const Target *target) { return target->sm_count * 7 / 8; }

// More rows for each chain only if the GPU could not otherwise run all chains at once. Gives false for teams that it
// cannot.
static bool choose_rows(CellTiling *tiling, CellSizes sizes, int sms, int most) {
  int64_t chains = MAX(sms / (tiling->groups * sizes.directions), 1);
  tiling->rows = 1;
  while (tiling->rows < most && !dim_prefer_le(sizes.batch, dim_const(chains * tiling->rows))) tiling->rows *= 2;
  return !tiling->is_team || dim_prefer_le(sizes.batch, dim_const(chains * tiling->rows));
}

static bool fits(CellTiling tiling, CellSizes sizes, int max_threads) {
  return tiling.units * tiling.slices <= max_threads && weight_bytes(sizes) <= (int64_t)tiling.groups * LARGEST_SHARE;
}

// One group, or a cluster.
static CellTiling local_tiling(const Target *target, CellSizes sizes, bool may_cluster) {
  int64_t bytes = weight_bytes(sizes), units = sizes.units;
  int max_threads = MIN(target->max_threads, MAX_THREADS);
  CellTiling tiling = {.groups = 1, .slices = 1};
  if (may_cluster && target->has_clusters && target->has_mbarriers && bytes > SMALL_SHARE) {
    tiling.slices = CELL_CLUSTER_SLICES;
    while (tiling.groups < MAX_CLUSTER && (bytes > (int64_t)tiling.groups * SMALL_SHARE ||
                                           units * tiling.slices > (int64_t)tiling.groups * max_threads))
      tiling.groups *= 2;
  } else if (target->subgroup_size == WARP) {
    int threads = bytes > SMALL_SHARE ? max_threads : MIN(max_threads, ENOUGH_THREADS);
    while (tiling.slices < CELL_CLUSTER_SLICES && 2 * units * tiling.slices <= threads) tiling.slices *= 2;
  }
  tiling.units = (int)round_up(ceil_div(units, tiling.groups), WARP / tiling.slices);
  return fits(tiling, sizes, max_threads) ? tiling : (CellTiling){0};
}

// Groups of `threads` that keep their weights in registers, or larger ones where the SMs would not suffice for that.
static CellTiling team_tiling(const Target *target, CellSizes sizes, int threads, int most_rows) {
  CellTiling tiling = {.slices = CELL_CLUSTER_SLICES, .is_team = true};
  while (tiling.slices < WARP && sizes.gates * sizes.units > (int64_t)tiling.slices * THREAD_WEIGHTS)
    tiling.slices *= 2;
  int sms = target->sm_count / sizes.directions;
  if (!sms) return (CellTiling){0};
  int units = (int)MAX(threads / tiling.slices, ceil_div(sizes.units, sms));
  while (tiling.slices > CELL_CLUSTER_SLICES && units * tiling.slices > MAX_THREADS) tiling.slices /= 2;
  tiling.units = (int)round_up(units, MAX(WARP / tiling.slices, 2)); // messages are received in pairs
  tiling.groups = (int)ceil_div(sizes.units, tiling.units);
  int most = MIN(tiling.slices, most_rows);
  int64_t row_bytes = 4 * round_up(sizes.units + tiling.units, (int64_t)WARP * CELL_CHUNK);
  while (most && 2 * row_bytes * most > target->group_shared_bytes) most /= 2;
  return most && fits(tiling, sizes, MAX_THREADS) && choose_rows(&tiling, sizes, target->sm_count, most)
             ? tiling
             : (CellTiling){0};
}

CellTiling cell_tiling(const Target *target, CellSizes sizes) {
  if (sizes.units > INT16_MAX) return (CellTiling){0};
  if (target->is_cpu)
    return (CellTiling){
        .groups = (int)ceil_div(sizes.units, target->vector_lanes), .units = target->vector_lanes, .slices = 1};
  CellTiling tiling = local_tiling(target, sizes, true);
  if (tiling.groups > 1 && weight_bytes(sizes) <= SHARED_SHARE) {
    int64_t clusters = cluster_sms(target) / (tiling.groups * sizes.directions);
    if (!dim_prefer_le(sizes.batch, dim_const(FEW_ROWS * clusters))) tiling = local_tiling(target, sizes, false);
  }
  int64_t share = tiling.groups ? weight_bytes(sizes) / tiling.groups : INT64_MAX;
  if (target_has_teams(target) && share > REGISTER_SHARE) {
    // One warp for each scheduler is quickest, but leaves room for fewer teams.
    CellTiling team = team_tiling(target, sizes, ENOUGH_THREADS / 2, FEW_ROWS);
    if (!team.groups)
      team = team_tiling(target, sizes, ENOUGH_THREADS, share <= SHARED_SHARE ? FEW_ROWS : CELL_MAX_ROWS);
    if (team.groups) tiling = team;
  }
  if (!tiling.groups) return tiling;
  if (!tiling.is_team)
    choose_rows(&tiling, sizes, tiling.groups > 1 ? cluster_sms(target) : target->sm_count, tiling.slices);
  tiling.chunks = (int)ceil_div(sizes.units, (int64_t)tiling.slices * CELL_CHUNK);
  return tiling;
}
