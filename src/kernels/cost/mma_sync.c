// The cost model of the multistage loops on mma.sync, for the cards whose fastest loops they are.
//
// A group that has an SM to itself fills its pipeline, runs its main loop and then its epilogue, and waits on latencies
// in all three. Groups that share an SM hide those waits from each other, until its throughput bounds them. The kernel
// takes that for each wave of the busiest SM.
#include "kernels/cost/mma_sync.h"

#include "kernels/core/evaluator.h"
#include "kernels/cost/model.h"

enum { REGISTER_GRANULE = 8, MAX_RESIDENT_GROUPS = 12 };

// What a kernel asks of the card.
typedef struct MmaLoopWork {
  double groups, iterations;
  int warps, shared_bytes; // of a group
  int registers, run;      // of a thread; `run` is as in Accumulators
  bool prefetches;         // fragments are loaded a step ahead
  double steps;            // in an iteration of a warp, each of which waits for its fragments
  // In an iteration, all warps together issue these instructions, spend other_ns on others, and load these bytes.
  double mmas, fragments, copies, other_ns, bytes;
  double exposed_ns;  // in an iteration, which no stage hides
  double first_bytes; // that fill the pipeline
} MmaLoopWork;

static const MmaSyncCosts *costs_of(const GemmProblem *problem) { return &cost_parameters(problem->gen)->mma_sync; }

bool mma_sync_model_applies(const GemmProblem *problem) {
  const Target *target = problem->gen->target;
  if (gemm_has_split_weights(problem)) return target->has_cp_async && !target->has_wgmma;
  return problem->uses_mma && target_is_multistage(target);
}

static double occupancy(const Target *target, const MmaLoopWork *work) {
  int registers = MIN((int)round_up(work->registers, REGISTER_GRANULE), target->max_thread_registers);
  int warps = lane_registers(target) / registers * WARP_SCHEDULERS;
  return MAX(MIN(MIN(warps / work->warps, groups_by_shared_memory(target, work->shared_bytes)), MAX_RESIDENT_GROUPS),
             1);
}

static int activation_loads(const Body *body) {
  int count = 0;
  for (int i = 0; i < body->exprs.count; i++)
    count += body->exprs.items[i]->kind == EXPR_LOAD && body->exprs.items[i]->buffer->kind != BUFFER_WEIGHT;
  return count;
}

// For each element of the tile, on a scheduler.
static double epilogue_time(const GemmProblem *problem, const MmaLoopWork *work) {
  const MmaSyncCosts *c = costs_of(problem);
  const Body *body = &problem->step->body;
  double accesses = body->stores.count + activation_loads(body);
  int width = dim_hint(problem->n) % 2 ? 1 : body_vector_width(body, work->run);
  return (c->epilogue_op_ns * body->exprs.count + accesses * (c->epilogue_access_ns + c->epilogue_vector_ns / width)) /
         gemm_columns_per_point(problem->step) / WARP_SIZE;
}

// The times of one group.
typedef struct GroupTimes {
  double loop, epilogue;                 // for which it keeps the SM busy
  double lone_loop, lone_epilogue, fill; // that it takes without others
} GroupTimes;

// The share of the MMAs that sum in float16 at twice the rate.
static double half_sum_share(const GemmProblem *problem) {
  const Target *target = problem->gen->target;
  if (!gemm_has_split_weights(problem)) return gemm_sums_halves(problem);
  return (target->host_family ? target->host_family : target->family)->doubles_half_sums ? 2.0 / 3 : 0;
}

static GroupTimes group_times(const GemmProblem *problem, const TileConfig *config, const MmaLoopWork *work) {
  const MmaSyncCosts *c = costs_of(problem);
  double schedulers = MIN(work->warps, WARP_SCHEDULERS), area = (double)config->tile_m * config->tile_n;
  double at_peak = c->peak_mma_ns * work->mmas * (1 - half_sum_share(problem) / 2);
  double issuing =
      c->mma_ns * work->mmas + c->fragment_ns * work->fragments + c->copy_ns * work->copies + work->other_ns;
  double multiplying = overlapped(at_peak, issuing, 0), loading = work->bytes / c->sm_bytes_per_ns;
  double stalls = work->exposed_ns + c->iteration_ns + c->barrier_warp_ns * work->warps + c->step_ns * work->steps +
                  (c->copy_stall_ns * work->copies + c->other_stall_share * work->other_ns) / work->warps;
  if (gemm_has_split_weights(problem)) stalls += c->split_wait_ns;
  if (!work->prefetches) stalls += c->plain_step_ns * work->steps;
  double refills = work->exposed_ns ? 0 : MAX(work->iterations - config->stages, 0),
         latency = c->load_latency_ns + c->queue_share * loading;
  double stall = c->epilogue_stall_share * epilogue_time(problem, work) * area / work->warps;
  if (activation_loads(&problem->step->body)) stall += c->residual_ns * area / (work->warps * WARP_SIZE);
  GroupTimes times = {.loop = work->iterations * overlapped(multiplying / WARP_SCHEDULERS, loading, 0),
                      .epilogue = epilogue_time(problem, work) * area / WARP_SCHEDULERS,
                      .fill = c->fill_ns + c->fill_share * work->first_bytes / c->sm_bytes_per_ns +
                              c->set_up_ns * work->copies / work->warps};
  times.lone_loop = overlapped(work->iterations * (multiplying / schedulers + stalls), work->iterations * loading,
                               refills * latency / MAX(config->stages - 1, 1));
  times.lone_epilogue = times.epilogue * WARP_SCHEDULERS / schedulers + stall;
  bool shares_lines =
      config->tile_n < dim_hint(problem->n) && config->tile_n * dtype_size(problem->type) % CACHE_LINE_BYTES;
  if (shares_lines) times.epilogue += c->shared_line_ns * config->tile_m;
  if (config->warps_k > 1) {
    times.epilogue += c->sliced_k_element_ns * area * config->warps_k;
    times.lone_epilogue += c->sliced_k_ns + c->sliced_k_element_ns * area * config->warps_k;
  }
  if (config->split_k > 1) times.epilogue += c->partial_element_ns * area;
  if (config->split_k > 1) times.lone_epilogue += c->partial_element_ns * area;
  return times;
}

// Of several groups at once: a smooth maximum, which is `alone` for one group.
static double sharing(double groups, double alone, double busy) {
  return cbrt(alone * alone * alone + (groups * groups * groups - 1) * busy * busy * busy);
}

// Groups that run in step overlap only equal parts of their work. They drift apart from wave to wave.
static double wave_time(const GroupTimes *t, double groups, double in_step) {
  if (!groups) return 0;
  double together = t->fill + sharing(groups, t->lone_loop, t->loop) + sharing(groups, t->lone_epilogue, t->epilogue);
  double apart = sharing(groups, t->fill + t->lone_loop + t->lone_epilogue, overlapped(t->loop, t->epilogue, 0));
  return in_step * together + (1 - in_step) * apart;
}

static double mma_loop_cost(const GemmProblem *problem, const TileConfig *config, MmaLoopWork work) {
  const Target *target = problem->gen->target;
  const MmaSyncCosts *c = costs_of(problem);
  GroupTimes times = group_times(problem, config, &work);
  double most = MAX(ceil(work.groups / target->sm_count), 1), resident = MIN(occupancy(target, &work), most);
  double waves = floor(most / resident), in_step = MIN(c->in_step_share, 1);
  double time = wave_time(&times, resident, 1) + (waves - 1) * wave_time(&times, resident, in_step) +
                wave_time(&times, most - waves * resident, in_step);
  // The SMs share L2 and a budget of power, so the busiest runs faster where others idle.
  time *= 1 - MIN(c->idle_share, 1) * (1 - work.groups / (most * target->sm_count));
  double loads = work.groups * work.iterations * work.bytes / (c->l2_bytes_per_ns * target->sm_count);
  double reduction = c->split_k_ns + c->split_k_element_ns * config->tile_m * config->tile_n * config->split_k;
  return overlapped(time, loads, 0) + c->group_ns * work.groups / target->sm_count +
         (config->split_k > 1 ? reduction : 0);
}

// Beside its totals, a thread needs room for the partial sums of enough fragments to hide the latency of their MMAs.
static int split_registers(const TileConfig *config) {
  enum { OTHER_REGISTERS = 80 };
  return 2 * config->tile_m * config->tile_n * config->warps_k / config_threads(config) + OTHER_REGISTERS;
}

int mma_sync_split_occupancy(const GemmProblem *problem, const TileConfig *config) {
  MmaLoopWork work = {.warps = config_threads(config) / WARP_SIZE,
                      .shared_bytes = config_shared_bytes(config),
                      .registers = split_registers(config)};
  return (int)occupancy(problem->gen->target, &work);
}

double mma_sync_gemm_cost(const GemmProblem *problem, const TileConfig *config) {
  enum { OTHER_REGISTERS = 28 };
  const MmaSyncCosts *c = costs_of(problem);
  int rows = config->tile_m / config->warps_m, columns = config->tile_n / config->warps_n;
  int warps = config_threads(config) / WARP_SIZE, copied_bytes = WARP_SIZE * VECTOR_BYTES;
  double k_tiles = (double)dim_hint(gemm_k_tiles(problem, config));
  double steps = (double)ceil_div(MIN(dim_hint(problem->k), problem->tile_k), 2 * (int64_t)problem->vector_length);
  double a_bytes = (double)MIN(config->tile_m, round_up(problem->typical_m, 8)) * K_TILE_BYTES;
  double fill = steps * 2 / K_TILE_VECTORS;
  MmaLoopWork work = {.warps = warps,
                      .shared_bytes = config_shared_bytes(config),
                      .run = problem->b_is_n_major ? 2 : MIN(columns & -columns, 4 * MAX_VECTOR_WIDTH) / 4,
                      .groups = (double)config_tile_count(problem, config) * config->split_k,
                      .iterations = ceil(k_tiles / config->split_k),
                      .steps = ceil(steps / config->warps_k),
                      .mmas = steps * config->tile_m * config->tile_n / (FRAGMENT_ROWS * FRAGMENT_COLUMNS),
                      .fragments = steps * config->warps_m * config->warps_n * (rows + columns) / FRAGMENT_ROWS,
                      .copies = (double)config_stage_bytes(config) / copied_bytes,
                      .bytes = fill * (a_bytes + config_stage_bytes(config) - config->tile_m * K_TILE_BYTES)};
  if (problem->type == DT_F32) work.run = accumulators_longest_run(problem, config);
  work.first_bytes = work.bytes * MIN(config->stages, work.iterations);
  work.prefetches = problem->uses_mma && work.iterations > config->stages && work.iterations >= LONG_LOOP_K_TILES;
  if (problem->step->kind == STEP_CONV) work.other_ns = c->window_row_ns * config->tile_m + c->window_tap_ns * warps;
  if (config->mma_sync.quant_b_bytes) work.other_ns += c->dequant_column_ns * config->tile_n * config->warps_m;
  work.registers = rows * columns / WARP_SIZE + (work.prefetches ? 2 : 1) * (rows + columns) / 4 + OTHER_REGISTERS +
                   (int)work.copies / warps;
  if (gemm_has_split_weights(problem)) {
    // Two steps of float32 are three MMAs.
    work.mmas *= 1.5;
    work.other_ns +=
        c->split_row_ns * config->tile_m * config->warps_n + c->split_sum_ns * warps * rows * columns / WARP_SIZE;
    work.registers = split_registers(config);
  }
  return mma_loop_cost(problem, config, work);
}

double mma_sync_halo_cost(const GemmProblem *problem, const TileConfig *config) {
  Halo halo = halo_of(problem, config);
  enum { OTHER_REGISTERS = 50 };
  const MmaSyncCosts *c = costs_of(problem);
  const ConvAxis *axes = problem->step->gemm.image.axes;
  int height = axes[CONV_Y].taps, steps = config->conv_halo.k_steps * axes[CONV_X].taps;
  int rows = config->tile_m / config->warps_m;
  int bytes = halo.weights_byte + halo.slot_bytes * halo.taps / halo.copied_taps;
  // A warp loads a fragment of the input once for all the taps in a column of the filter.
  int loaded_rows = rows + (height - 1) * MIN(axes[CONV_Y].dilation * FRAGMENT_ROWS, rows);
  MmaLoopWork work = {
      .warps = config->warps_m,
      .shared_bytes = config->stages * halo.stage_bytes,
      .run = config->tile_n % 32 ? 4 : 8,
      .groups = (double)dim_hint(problem->batch),
      .iterations = (double)halo.channel_tiles.constant,
      .steps = c->halo_step_share * steps * height,
      .mmas = (double)steps * height * config->tile_m * config->tile_n / (FRAGMENT_ROWS * FRAGMENT_COLUMNS),
      .fragments = (double)steps * config->warps_m * (loaded_rows + height * config->tile_n) / FRAGMENT_ROWS,
      .copies = (double)bytes / (WARP_SIZE * VECTOR_BYTES),
      .bytes = bytes * (1 + c->halo_narrow_share * (4.0 / config->conv_halo.k_steps - 1))};
  for (int i = 0; i < COUNT_OF(halo.tiles); i++) work.groups *= (double)dim_hint(halo.tiles[i]);
  work.other_ns = work.copies * (c->halo_copy_ns + c->halo_narrow_copy_ns * (4.0 / config->conv_halo.k_steps - 1));
  if (config->conv_halo.weight_slots) {
    work.first_bytes = halo.weights_byte + halo.slot_bytes;
    work.exposed_ns = c->halo_column_ns * axes[CONV_X].taps +
                      (1 - 1 / work.iterations) * (c->halo_patch_ns + halo.weights_byte / c->sm_bytes_per_ns);
  } else {
    work.first_bytes = work.bytes * config->stages;
  }
  work.registers = rows * config->tile_n / WARP_SIZE + (rows + config->tile_n) / 4 + OTHER_REGISTERS +
                   (work.iterations > 1 || work.exposed_ns ? (int)work.copies / work.warps / 2 : 0);
  return mma_loop_cost(problem, config, work);
}
