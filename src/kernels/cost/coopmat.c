// The cost models of the GEMM main loops on Vulkan's cooperative matrices. In each, the work of an SM's groups adds
// up, while the waiting of those that are resident together overlaps.
#include "kernels/gemm/mainloop/coopmat.h"

#include "kernels/cost/gemm.h"
#include "kernels/cost/model.h"
#include "kernels/gemm/mainloop/fragment_loops.h"

enum { MMA_PRODUCTS = 16 * 8 * 16 / WARP_SIZE }; // of a thread, in one instruction
enum { OTHER_REGISTERS = 72 };                   // of a thread, beside its accumulators and its loads in flight

static double groups_on_busiest_sm(const GemmProblem *problem, const TileConfig *config) {
  return ceil((double)(config_tile_count(problem, config) * config->split_k) / problem->gen->target->sm_count);
}

static double halo_groups_on_busiest_sm(const GemmProblem *problem, const TileConfig *config, const Halo *halo) {
  return ceil((double)dim_hint(halo_tile_count(problem, halo)) * config->split_k / problem->gen->target->sm_count);
}

// The rows of A that the warps of one column read for all taps. Each further row of the filter needs only a few.
static double halo_rows_read(const GemmProblem *problem, const TileConfig *config) {
  const ConvAxis *axes = problem->step->gemm.image.axes;
  double fresh_rows = MIN(config->tile_m, config->warps_m * axes[CONV_Y].dilation * FRAGMENT_ROWS);
  return axes[CONV_X].taps * (config->tile_m + (axes[CONV_Y].taps - 1) * fresh_rows);
}

// Weights, such as a bias, are small enough to cost nothing.
static double epilogue_loads(const Body *body) {
  int loads = 0;
  for (int i = 0; i < body->exprs.count; i++)
    loads += body->exprs.items[i]->kind == EXPR_LOAD && body->exprs.items[i]->buffer->kind != BUFFER_WEIGHT;
  return loads;
}

static double khr_occupancy(const GemmProblem *problem, const TileConfig *config, double thread_registers, int bytes) {
  const Target *target = problem->gen->target;
  double registers = MIN(thread_registers, target->max_thread_registers) * coopmat_khr_threads(problem, config);
  double by_memory = (double)target->sm_shared_bytes / bytes;
  return MAX(1, floor(MIN(target->sm_registers / registers, by_memory)));
}

static const CoopmatKhrCosts *khr_costs(const GemmProblem *problem) {
  const CostParameters *all = cost_parameters(problem->gen);
  return problem->may_split                    ? &all->khr_fp32
         : coopmat_khr_uses_fragments(problem) ? &all->khr_fragments
                                               : &all->coopmat_khr;
}

// The multiply-adds of a k-tile, in all passes.
static double khr_products(const GemmProblem *problem, const TileConfig *config) {
  int parts = padded_tile_of(problem, config).parts, passes = parts * (parts + 1) / 2;
  return (double)config->tile_m * config->tile_n * problem->tile_k * passes;
}

static double khr_k_tile_time(const GemmProblem *problem, const TileConfig *config, double resident_subgroups) {
  const CoopmatKhrCosts *c = khr_costs(problem);
  PaddedTile tile = padded_tile_of(problem, config);
  double rows = config->tile_m + config->tile_n, row_bytes = (tile.pitch - 1) * VECTOR_BYTES;
  double issuing = khr_products(problem, config) / c->fma_per_ns;
  if (problem->step->kind == STEP_CONV) issuing += config->tile_m * c->window_row_ns;
  if (tile.parts > 1) issuing += (tile.parts == 2 ? config->tile_m : rows) * tile.parts * c->split_row_ns;
  double read = config->tile_m * config->warps_n + config->tile_n * config->warps_m;
  return overlapped(issuing * MAX(1, WARP_SCHEDULERS / resident_subgroups),
                    (read / c->shared_bytes_per_ns + rows / c->copy_bytes_per_ns) * row_bytes,
                    rows * K_TILE_BYTES / c->l2_bytes_per_ns);
}

// An iteration of this loop takes `stages` k-tiles.
double coopmat_khr_cost(const GemmProblem *problem, const TileConfig *config) {
  const CoopmatKhrCosts *c = khr_costs(problem);
  const Body *body = &problem->step->body;
  double threads = coopmat_khr_threads(problem, config), area = config->tile_m * config->tile_n;
  double groups_per_sm = groups_on_busiest_sm(problem, config);
  double iterations =
      (double)ceil_div(dim_hint(gemm_k_tiles(problem, config)), (int64_t)config->split_k * config->stages);
  double loads =
      config->stages * (config->tile_m + config->tile_n) * K_TILE_VECTORS / threads;  // of a thread, in an iteration
  double lookahead = (double)coopmat_khr_lookahead(problem, config) / config->stages; // in iterations
  double registers = area * config->warps_k / threads + 4 * loads * MIN(lookahead, iterations) + c->other_registers;
  double occupancy = khr_occupancy(problem, config, registers, coopmat_khr_shared_bytes(problem, config));
  double resident_subgroups = MIN(groups_per_sm, occupancy) * threads / problem->gen->target->subgroup_size;

  double work = iterations * config->stages * khr_k_tile_time(problem, config, resident_subgroups) +
                area * (body->exprs.count / c->epilogue_ops_per_ns +
                        (config->warps_k + epilogue_loads(body)) / c->epilogue_accesses_per_ns);
  if (config->split_k > 1) work += area * c->partial_element_ns;
  double waiting =
      iterations * (c->load_issue_ns * loads + c->barrier_ns) + ceil(iterations / lookahead) * c->load_latency_ns +
      c->epilogue_op_ns * area * (body->exprs.count + c->epilogue_exchange_ops * config->warps_k) / threads;
  double split_k = config->split_k > 1 ? c->split_k_ns + config->split_k * area / c->split_k_elements_per_ns : 0;
  // A short kernel waits for most of its instructions, which no driver prefetches.
  double loop_code = (lookahead > 1 ? iterations : MIN(iterations, 2)) * config->stages * khr_products(problem, config);
  double code = (c->loop_code_ns * loop_code / MMA_PRODUCTS + c->epilogue_code_ns * area * body->exprs.count) / threads;
  return c->start_ns + code + groups_per_sm * work + ceil(groups_per_sm / occupancy) * waiting + split_k;
}

// The same for the halo loop, with the same parameters. An iteration takes every tap of a few channels, and pays
// for whole cache lines.
double coopmat_halo_cost(const GemmProblem *problem, const TileConfig *config) {
  const CoopmatKhrCosts *c = &cost_parameters(problem->gen)->coopmat_khr;
  const Body *body = &problem->step->body;
  Halo halo = halo_of(problem, config);
  double groups_per_sm = halo_groups_on_busiest_sm(problem, config, &halo),
         iterations = (double)halo.channel_tiles.constant;
  double threads = coopmat_khr_threads(problem, config), area = config->tile_m * config->tile_n;
  double line_bytes = halo.vectors * VECTOR_BYTES, copied = halo.height * halo.width + halo.taps * config->tile_n;
  double loads = copied * halo.vectors / threads;
  double occupancy = khr_occupancy(problem, config, area / threads + 4 * loads + OTHER_REGISTERS, halo.stage_bytes);
  double read = halo_rows_read(problem, config) + halo.taps * config->tile_n * config->warps_m;
  double multiply = area * halo.taps * halo.vectors * problem->vector_length / c->fma_per_ns;
  double work =
      iterations * overlapped(multiply, (read + copied) * line_bytes / c->shared_bytes_per_ns,
                              copied * K_TILE_BYTES / c->l2_bytes_per_ns) +
      area * (body->exprs.count / c->epilogue_ops_per_ns + (1 + epilogue_loads(body)) / c->epilogue_accesses_per_ns);
  double waiting = iterations * (c->load_issue_ns * loads + c->barrier_ns + c->load_latency_ns) +
                   c->epilogue_op_ns * area * (body->exprs.count + c->epilogue_exchange_ops) / threads;
  return groups_per_sm * work + ceil(groups_per_sm / occupancy) * waiting;
}

double coopmat_nv2_cost(const GemmProblem *problem, const TileConfig *config) {
  const CoopmatNv2Costs *c = &cost_parameters(problem->gen)->coopmat_nv2;
  const Body *body = &problem->step->body;
  int threads = config->coopmat.workgroup_warps * WARP_SIZE, tile_k = config->stages * COOPMAT_NV2_STEP_K;
  double area = config->tile_m * config->tile_n, groups_per_sm = groups_on_busiest_sm(problem, config);
  double k_tiles = (double)ceil_div(dim_hint(problem->k), tile_k);
  double k_tile = tile_k * (area / c->fma_per_ns + (config->tile_m + config->tile_n) / c->load_elements_per_ns) *
                  (gemm_quant_bits(problem) ? c->dequant_factor : 1);
  double epilogue_ops = body->exprs.count + c->epilogue_store_ops + c->epilogue_load_ops * epilogue_loads(body);
  double work = k_tiles * k_tile + area * epilogue_ops / c->epilogue_ops_per_ns;
  // The model takes a thread to have 256 registers if it holds 128 accumulators, and otherwise 128.
  double occupancy = problem->gen->target->sm_registers / (area / threads >= 128 ? 256.0 : 128.0) / threads;
  double waiting =
      ceil(groups_per_sm / occupancy) * ceil(k_tiles / coopmat_nv2_unrolling(problem, config)) * c->drain_ns;
  bool is_clamped = !dim_proves_multiple(problem->m, config->tile_m) ||
                    !dim_proves_multiple(problem->n, config->tile_n) || !dim_proves_multiple(problem->k, tile_k);
  return (groups_per_sm * work + waiting) * (is_clamped ? c->clamp_factor : 1);
}

// A k-tile counts as a patch with a single tap and no halo.
double fragment_loop_cost(const GemmProblem *problem, const TileConfig *config) {
  const FragmentLoopCosts *c = &cost_parameters(problem->gen)->fragment_loop;
  const Body *body = &problem->step->body;
  bool has_halo = config->conv_halo.k_steps;
  Halo halo = {.height = 1, config->tile_m, .taps = 1, K_TILE_VECTORS, .channel_tiles = gemm_k_tiles(problem, config)};
  if (has_halo) halo = halo_of(problem, config);
  double groups_per_sm =
      has_halo ? halo_groups_on_busiest_sm(problem, config, &halo) : groups_on_busiest_sm(problem, config);
  double threads = config_threads(config), area = config->tile_m * config->tile_n;
  double line_bytes = halo.vectors * VECTOR_BYTES, copied = halo.height * halo.width * line_bytes;
  double weights = halo.taps * config->tile_n * line_bytes;
  double read = (has_halo ? halo_rows_read(problem, config) : config->tile_m) * config->warps_n * line_bytes;
  double registers =
      (area + copied / 4 + 2.0 * config->warps_m * config->tile_n * K_TILE_BYTES / 4) / threads + OTHER_REGISTERS;
  double occupancy = khr_occupancy(problem, config, registers, fragment_loop_shared_bytes(problem, config));
  double multiply = area * halo.taps * halo.vectors * problem->vector_length / c->fma_per_ns;
  double through_l1 = read / c->shared_bytes_per_ns + weights * config->warps_m / c->weight_bytes_per_ns +
                      copied / c->copy_bytes_per_ns;
  double iterations = (double)dim_hint(halo.channel_tiles) / config->split_k;
  double work =
      iterations * overlapped(multiply, through_l1, (copied + weights) / c->l2_bytes_per_ns) +
      area * (body->exprs.count / c->epilogue_ops_per_ns + (1 + epilogue_loads(body)) / c->epilogue_accesses_per_ns);
  double latency = has_halo ? c->patch_ns + c->tap_ns * halo.taps * line_bytes / SLAB_BYTES : c->iteration_ns;
  double waiting = iterations * (latency + c->stall_share * multiply * WARP_SCHEDULERS * WARP_SIZE / threads) +
                   c->start_ns + c->epilogue_op_ns * area * body->exprs.count / threads;
  double loop_code = (has_halo ? 1 : 2) * multiply * c->fma_per_ns / MMA_PRODUCTS;
  double once = c->code_ns * (loop_code + area * body->exprs.count) / threads;
  if (config->split_k > 1) once += c->split_k_ns + config->split_k * area / c->split_k_elements_per_ns;
  return once + groups_per_sm * work + ceil(groups_per_sm / occupancy) * waiting;
}
