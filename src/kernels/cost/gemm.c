// The cost model of the multistage GEMM main loops: mma.sync, FMA and wgmma.
//
// A tile's main loop takes the smooth maximum of its load time, its exposed load latency and its multiplication time.
// The kernel takes a start-up time, and then a main loop and an epilogue for each tile of the busiest SM.
#include "kernels/cost/gemm.h"

#include "kernels/cost/model.h"
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/primitives/mbarrier.h"

// A thread's registers beside its accumulators.
enum { WGMMA_OTHER_REGISTERS = 40, MMA_OTHER_REGISTERS = 70 };
enum { FEWEST_HALO_COLUMNS = 32 }; // a narrower tile is no faster

// How a configuration spreads a problem over the card.
typedef struct GemmSchedule {
  const GemmProblem *problem;
  const TileConfig *config;
  const Target *target;
  const GemmCosts *costs;
  bool is_wgmma;
  double threads, k_tiles; // of one group
  double groups, sms;
  double groups_per_sm; // on the busiest SM, over the whole kernel
  double occupancy;
  double resident; // the groups that are on that SM at once
} GemmSchedule;

static double occupancy(const GemmSchedule *s) {
  const TileConfig *t = s->config;
  double accumulators = t->tile_m * t->tile_n * MAX(t->warps_k, 1) / s->threads;
  if (s->is_wgmma && config_splits_float32(t) && t->warps_m == 1)
    return occupancy_of(s->target, config_shared_bytes(t), s->target->sm_registers / 2.0);
  if (s->is_wgmma && config_splits_float32(t)) return 1;
  if (t->generator->multiplies_by_warps && t->tile_m * t->tile_n > WGMMA_M * WGMMA_M) return 1;
  if (t->wgmma.is_persistent || (s->is_wgmma && s->threads > WARPGROUP_THREADS && accumulators > 64)) return 1;
  // A wgmma kernel has a producer warp too.
  double registers = s->is_wgmma ? (accumulators + WGMMA_OTHER_REGISTERS) * (s->threads + WARP_SIZE)
                                 : (accumulators + MMA_OTHER_REGISTERS) * s->threads;
  return occupancy_of(s->target, config_shared_bytes(t), registers);
}

static GemmSchedule schedule_of(const GemmProblem *problem, const TileConfig *t) {
  GemmSchedule s = {.problem = problem,
                    .config = t,
                    .target = problem->gen->target,
                    .costs = &cost_parameters(problem->gen)->gemm,
                    .is_wgmma = config_uses_wgmma(t),
                    .threads = config_threads(t),
                    .k_tiles = (double)ceil_div(dim_hint(gemm_k_tiles(problem, t)), t->split_k),
                    .groups = (double)config_tile_count(problem, t) * t->split_k};
  s.sms = sms_for_clusters(s.target, s.is_wgmma ? t->split_k : 1, s.costs->cluster_sm_share);
  s.groups_per_sm = ceil(s.groups / s.sms);
  s.occupancy = occupancy(&s);
  s.resident = MIN(s.occupancy, s.groups_per_sm);
  return s;
}

// Of one k-tile of float32. The consumers hide little of each other's work, and the warps that split B may bound it.
static double split_wgmma_time(const GemmSchedule *s) {
  const TileConfig *t = s->config;
  const GemmCosts *c = s->costs;
  if (!t->wgmma.splits_b) {
    double taps = MAX(t->wgmma_halo.taps, 1);
    double block = c->halves_column_ns * MAX(t->tile_n, c->halves_fewest_columns) +
                   (t->wgmma_halo.width ? c->halves_tap_ns : c->halves_block_ns);
    block += c->halves_latency_ns / (t->warps_m * s->resident);
    if (!t->wgmma_halo.width && wgmma_halves_span(t) == 1) block += c->halves_single_ns;
    double splitting = c->halves_pixel_ns * (double)round_up(config_patch_pixels(t), SPARE_WARPS * WARP_SIZE / 2);
    double multiplying = taps * block * t->tile_m / WGMMA_M;
    if (t->wgmma_halo.taps == 1) multiplying += c->halves_lone_tap_ns;
    // A halo's stage is loaded and split while the others are multiplied.
    return overlapped(multiplying, splitting / MAX(t->wgmma_halo.patch_k_tiles, 1),
                      splitting ? (c->load_latency_ns + splitting) / (t->stages - 1) : 0);
  }
  double block = c->wgmma_cycle_ns * 6 * t->tile_n + c->split_block_ns;
  double splitting = t->wgmma.keeps_b ? 0 : c->split_b_column_ns * t->tile_n;
  return MAX(block * t->tile_m / WGMMA_M + c->split_k_tile_ns / s->resident, splitting);
}

// What a k-tile of the halo convolution multiplies on average, counted in k-tiles of a GEMM.
static double halo_work(const GemmSchedule *s) {
  const Image *image = &s->problem->step->gemm.image;
  int64_t bytes = round_up(image->channels.constant * dtype_size(s->problem->type), WGMMA_K_BYTES);
  return (double)(image_taps(image) * bytes) / K_TILE_BYTES / s->k_tiles;
}

// Of one k-tile.
static double multiply_time(const GemmSchedule *s) {
  const TileConfig *t = s->config;
  const GemmCosts *c = s->costs;
  double mma_element_ns = c->mma_element_ns / (1 + gemm_sums_halves(s->problem));
  if (t->generator->multiplies_by_warps) {
    // Every warp of a warpgroup reads all of that warpgroup's B.
    double read_rows = t->tile_m * t->warps_n + t->tile_n * t->warps_m * WARP_SCHEDULERS;
    double stalls = c->tma_sync_stall_ns / s->resident;
    return stalls +
           MAX(mma_element_ns * t->tile_m * t->tile_n, c->mma_shared_row_ns * (read_rows + t->tile_m + t->tile_n));
  }
  if (s->is_wgmma && config_splits_float32(t)) return split_wgmma_time(s);
  if (s->is_wgmma) {
    // A wgmma is bound either by the tensor cores or by reading its operands from shared memory.
    double columns = t->wgmma_halo.width ? MAX(t->tile_n, FEWEST_HALO_COLUMNS) : t->tile_n;
    double cycles = MAX(columns / 2, 16 * t->warps_n + columns / 4);
    cycles += c->wgmma_read_share * 16 * t->warps_n;
    if (t->wgmma_halo.width) cycles *= halo_work(s);
    return MAX(c->wgmma_cycle_ns * t->tile_m / 16 * cycles, c->wgmma_floor_ns) +
           (t->wgmma_halo.taps == 1 ? c->lone_tap_ns : 0);
  }
  // A group with fewer warps than the SM has schedulers leaves some of them idle.
  double elements = MAX(1, WARP_SCHEDULERS * WARP_SIZE / s->threads) * t->tile_m * t->tile_n;
  double shared_rows = t->tile_m * t->warps_n + t->tile_n * t->warps_m + t->tile_m + t->tile_n;
  double stalls = 1 + c->fma_lone_warp_stall * WARP_SCHEDULERS * WARP_SIZE / (s->threads * s->resident);
  double time = s->problem->uses_mma ? MAX(mma_element_ns * elements, c->mma_shared_row_ns * shared_rows)
                                     : stalls * (c->fma_element_ns * elements + c->fma_shared_row_ns * shared_rows);
  if (gemm_has_split_weights(s->problem))
    time = stalls * (c->halves_mma_element_ns * elements + c->halves_register_row_ns * t->tile_m * t->warps_n *
                                                               MAX(1, WARP_SCHEDULERS * WARP_SIZE / s->threads));
  else if (config_splits_float32(t))
    time = stalls * (c->split_mma_element_ns * 3 * elements +
                     c->split_register_row_ns * (t->tile_m * t->warps_n + t->tile_n * t->warps_m));
  if (t->mma_sync.quant_b_bytes) time += c->dequant_column_ns * t->tile_n * t->warps_m;
  double issuing = c->load_issue_byte_ns * (t->tile_m + t->tile_n) * K_TILE_BYTES / s->threads;
  return time + (c->barrier_ns + issuing) / s->resident;
}

// Of all a group's k-tiles.
static double load_time(const GemmSchedule *s) {
  const GemmProblem *problem = s->problem;
  const TileConfig *t = s->config;
  const GemmCosts *c = s->costs;
  bool is_conv = problem->step->kind == STEP_CONV;
  double a_rows = (double)MIN(t->tile_m, round_up(problem->typical_m, 8)) * (is_conv ? c->im2col_factor : 1);
  Dim contiguous_k = is_conv ? problem->step->gemm.image.channels : problem->k;
  if (t->wgmma_halo.width) a_rows = (double)config_patch_pixels(t) / t->wgmma_halo.patch_k_tiles;
  int box = s->is_wgmma ? tma_box_k(problem, t) : 1;
  if (t->wgmma_halo.width ? dim_hint(contiguous_k) < box : dim_hint(contiguous_k) % box)
    a_rows *= c->tma_zero_fill_factor;
  double b_bytes = (t->mma_sync.quant_b_bytes ? t->mma_sync.quant_b_bytes : t->tile_n * K_TILE_BYTES) *
                   (t->wgmma.multicasts_b ? c->multicast_factor : 1);
  if (t->wgmma_halo.width) b_bytes *= t->wgmma_halo.taps;
  if (t->wgmma.keeps_b)
    b_bytes *= MIN(1, (t->wgmma_halo.width ? s->k_tiles : t->stages) / (s->k_tiles * s->groups_per_sm));
  double prefetched_k_tiles =
      s->target->has_dependent_launch ? c->pdl_prefetch_share * MIN(t->stages, s->k_tiles) / s->groups_per_sm : 0;
  double rate = MIN(s->is_wgmma ? c->tma_bytes_per_ns : c->l2_bytes_per_ns,
                    c->l2_bytes_per_ns * s->target->sm_count / MIN(s->groups, s->sms));
  if (s->is_wgmma && t->split_k > 1)
    rate = MIN(rate, c->split_k_bytes_per_ns * s->target->sm_count / MIN(s->groups, s->sms));
  return (s->k_tiles * (a_rows * K_TILE_BYTES + b_bytes) - prefetched_k_tiles * b_bytes) / rate;
}

// Deeper pipelines and other resident groups hide the latency of refilling a stage.
static double exposed_latency(const GemmSchedule *s) {
  const TileConfig *t = s->config;
  double refills = t->wgmma.is_persistent ? s->k_tiles : MAX(s->k_tiles - t->stages, 0);
  return refills * s->costs->load_latency_ns / MAX(t->stages - 1, 1) / s->resident;
}

// Of one tile, with its sliced-K and split-K reductions.
static double epilogue_time(const GemmSchedule *s) {
  const TileConfig *t = s->config;
  const GemmCosts *c = s->costs;
  // The groups of a cluster share out the epilogue; otherwise the last to arrive runs all of it.
  double area = (double)t->tile_m * t->tile_n, elements = area / (s->is_wgmma ? t->split_k : 1);
  elements /= gemm_columns_per_point(s->problem->step);
  double store_ops = dim_hint(s->problem->n) % 2 ? c->epilogue_odd_store_ops : c->epilogue_store_ops;
  double time = c->epilogue_op_ns * elements * (s->problem->step->body.exprs.count + store_ops) /
                MIN(s->threads, 2 * WARPGROUP_THREADS);
  if (t->warps_k > 1) time += c->sliced_k_ns + c->sliced_k_element_ns * area * t->warps_k;
  if (t->split_k == 1) return time;
  if (!s->is_wgmma) return time + (c->global_split_k_ns + c->global_split_k_element_ns * area * t->split_k);
  return time + (c->cluster_split_k_ns + c->cluster_split_k_element_ns * (area - area / t->split_k) +
                 c->cluster_split_k_group_ns * t->split_k);
}

// PDL starts a kernel early only where its groups fit beside those of the previous one.
static bool starts_early(const GemmSchedule *s) { return s->target->has_dependent_launch && s->occupancy >= 2; }

static double start_time(const GemmSchedule *s) {
  const GemmCosts *c = s->costs;
  return (s->target->has_dependent_launch && !starts_early(s) ? c->cold_start_ns : 0) +
         (!s->is_wgmma                       ? c->mma_start_ns
          : config_splits_float32(s->config) ? c->split_start_ns
                                             : 0) +
         (s->config->wgmma.multicasts_b ? c->multicast_start_ns : 0) +
         c->group_start_ns * MIN(s->groups, s->sms * s->occupancy);
}

double multistage_cost(const GemmProblem *problem, const TileConfig *config) {
  GemmSchedule s = schedule_of(problem, config);
  double start = start_time(&s), epilogue = epilogue_time(&s);
  double main_loop = overlapped(load_time(&s), exposed_latency(&s), s.k_tiles * multiply_time(&s));
  if (config->wgmma.is_stream_k) {
    // CTAs that are at different k-tiles share fewer of their requests to L2.
    double skewed =
        overlapped(s.costs->stream_k_load_factor * load_time(&s), exposed_latency(&s), s.k_tiles * multiply_time(&s));
    double dealt = s.groups / s.sms - (s.groups_per_sm - 2),
           epilogues = config->wgmma.is_ping_pong ? 1 : s.groups_per_sm;
    start += (s.costs->stream_k_ns + s.costs->stream_k_element_ns * config->tile_m * config->tile_n);
    return start + (s.groups_per_sm - 2) * main_loop + dealt * skewed + epilogues * epilogue;
  }
  if (config->wgmma.is_ping_pong) {
    double turn = main_loop + epilogue + (config->wgmma_halo.width ? s.costs->halo_turn_ns : 0);
    return start + (s.groups_per_sm - 1) * MAX(main_loop, turn / 2) + main_loop + epilogue;
  }

  // Groups that start early go wherever there is room, so they spread less evenly.
  double main_loops = s.groups_per_sm;
  if (starts_early(&s) && s.groups_per_sm < s.occupancy)
    main_loops += s.costs->pdl_crowding * s.groups / (s.groups_per_sm * s.sms);
  if (starts_early(&s) && s.groups_per_sm >= 2) main_loops += s.costs->pdl_imbalance_tiles;
  // Where groups share an SM, about half of the epilogues hide behind another group's main loop.
  double epilogues = s.resident > 1 ? (1 + s.groups_per_sm) / 2 : main_loops;
  double waves = config->wgmma.is_persistent ? 1 : ceil(s.groups_per_sm / s.occupancy);
  return start + main_loops * main_loop + epilogues * epilogue + (waves - 1) * s.costs->wave_ns;
}
