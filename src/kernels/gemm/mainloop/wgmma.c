// The warp-specialised GEMM of Hopper, as in CUTLASS's TMA kernels. One producer thread loads k-tiles by TMA into a
// ring of stages, and consumer warpgroups multiply them with wgmma. Two mbarriers guard each stage:
//
//     producer:  wait empty[s] -> expect bytes on full[s] -> TMA of A and B into stage s
//     consumer:  wait full[s]  -> wgmma on stage s        -> arrive on empty[s]
//
// The consumers either share a tile (cooperative), or take whole tiles in turn (ping-pong). A cluster is used in one of
// two ways. With split-K, its CTAs send each other partial sums through distributed shared memory, and each finishes a
// share of the tile. With multicast, its two CTAs each load half of B for both.
//
// Weights are requested before the kernel waits for its inputs, so they arrive while the previous kernel still runs.
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/cost/gemm.h"

enum { MANY_ACCUMULATORS = 128, REGISTERS_FOR_TWO = 232, REGISTERS_FOR_THREE = 160 };
enum { LATE_K_TILES = 2, MOST_LONE_K_TILES = 3, LEAST_STAGGERED_AREA = 128 * 128 };
// These leave 56 to the warps that split B.
enum { SPLIT_REGISTERS_FOR_ONE = 200, SPLIT_REGISTERS_FOR_TWO = 224, SPLIT_REGISTERS_FOR_THREE = 152 };

static int tile_bytes(const TileConfig *config) { return config->tile_m * config->tile_n * 4; }

static void init_barriers(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)p->consumers * WARPGROUP_THREADS));
  k_tma_prefetch(k, p->quant ? p->quant->words : p->tma.b);
  k_tma_prefetch(k, p->tma.a);
  mbarrier_ring_init(&p->full, 1);
  if (p->wraps)
    mbarrier_ring_init(&p->empty, (1 + p->config->wgmma.multicasts_b) * p->config->warps_m * p->config->warps_n *
                                      WARPGROUP_THREADS / WARP_SIZE);
  if (p->quant) {
    k_tma_prefetch(k, p->quant->scales);
    mbarrier_ring_init(&p->quant->full, 1);
    mbarrier_ring_init(&p->quant->empty, p->consumers * WARPGROUP_THREADS / WARP_SIZE);
  }
  if (config_splits_in_stages(p->config)) mbarrier_ring_init(&p->is_split, SPARE_WARPS);
  if (p->config->wgmma.is_ping_pong) mbarrier_ring_init(&p->mma_turn, WARPGROUP_THREADS / WARP_SIZE);
  if (p->config->split_k > 1) {
    mbarrier_ring_init(&p->partials_ready, 1);
    mbarrier_expect_tx(&p->partials_ready, k_int(k, 0),
                       tile_bytes(p->config) - tile_bytes(p->config) / p->config->split_k);
  }
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_do(k, KIR_BARRIER);
  if (kir_kernel(k)->cluster_size == 1) return;
  // The fence has released the mbarriers. An arrival that released all memory would take almost a microsecond.
  k_effect(k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = false));
  k_do(k, KIR_CLUSTER_WAIT);
}

static void start_stage(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration, bool loads_b) {
  Val barrier = mbarrier_of(&p->full, iteration);
  mbarrier_expect_tx(&p->full, iteration, p->tma.a_bytes + loads_b * p->tma.b_bytes);
  if (loads_b)
    tma_loader_issue_b(&p->tma, tile, pipeline_global_k_tile(p, k_tile), pipeline_b_tile(p, iteration), barrier);
}

static void load_a(const WgmmaPipeline *p, const TileOrigin *tile, Val k_tile, Val iteration) {
  tma_loader_issue_a(&p->tma, tile, pipeline_global_k_tile(p, k_tile), pipeline_stage(p, iteration),
                     mbarrier_of(&p->full, iteration));
}

static void multiply_stage(const WgmmaPipeline *p, Val k_tile, Val iteration, int steps) {
  (void)k_tile;
  pipeline_multiply(p, pipeline_stage(p, iteration), pipeline_b_tile(p, iteration), steps);
}

static const WgmmaStages GEMM_STAGES = {start_stage, load_a, multiply_stage};

// The k-tiles of weights that are loaded before the wait for the previous kernel. A workgroup that fills an SM starts
// only as a map before it ends, and its first A would then queue behind too many of them.
static int early_k_tiles(const WgmmaPipeline *p) {
  const Gen *gen = p->problem->gen;
  const TileConfig *config = p->config;
  if (p->problem->step->gemm.b.buffer->kind != BUFFER_WEIGHT) return 0;
  int64_t count = MIN(dim_low(p->k_tiles), config->stages);
  bool follows_map = gen->launch.step && gen->plan->steps.items[gen->launch.step - 1]->kind == STEP_MAP;
  if (follows_map && config->tile_m > WGMMA_M && config->tile_n >= 2 * WGMMA_M &&
      config->generator->has_plain_consumers && kir_kernel(p->k)->groups_per_sm == 1)
    count = MIN(count, LATE_K_TILES);
  return (int)count;
}

static void produce(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  int early = early_k_tiles(p);
  // With stream-K the first tile may be cut short, but it never starts late.
  TileWork work = pipeline_work(p, k_int(k, 0));
  TileOrigin tile = pipeline_tile_origin(p, work.number);
  Val early_end = p->config->wgmma.is_stream_k ? k_with(k, KIR_MIN, work.end, early) : k_int(k, early);
  Val k_tile = k_for(k, k_int(k, 0), early_end, k_int(k, 1));
  if (early) p->stages->start(p, &tile, k_tile, k_tile, true);
  k_end(k);
  k_do(k, KIR_LAUNCH_WAIT);
  for (int i = 0; i < early; i++) {
    if (p->config->wgmma.is_stream_k) k_if(k, k_binary(k, KIR_LT, k_int(k, i), early_end));
    p->stages->load_a(p, &tile, k_int(k, i), k_int(k, i));
    if (p->config->wgmma.is_stream_k) k_end(k);
  }

  if (!p->wraps && dim_is(p->k_tiles, early)) return;

  Val tile_index = pipeline_begin_tiles(p, k_int(k, 0), 1, &tile);
  work = pipeline_work(p, tile_index);
  Val first = k_select(k, k_with(k, KIR_EQ, tile_index, 0), early_end, work.first);
  StageCursor cursor = cursor_create(p, k_add(k, work.iteration_0, first));
  k_tile = k_for(k, first, work.end, k_int(k, 1));
  Val count = cursor_take(&cursor, k_tile);
  if (p->wraps) mbarrier_wait_previous(&cursor.view.empty, count);
  if (p->config->wgmma.keeps_b) {
    int64_t loads = p->config->wgmma_halo.width ? p->k_tiles.constant : p->config->stages;
    k_if(k, k_with(k, KIR_LT, k_add(k, work.iteration_0, k_tile), loads));
    p->stages->start(&cursor.view, &tile, k_tile, count, true);
    k_else(k);
  }
  p->stages->start(&cursor.view, &tile, k_tile, count, !p->config->wgmma.keeps_b);
  if (p->config->wgmma.keeps_b) k_end(k);
  p->stages->load_a(&cursor.view, &tile, k_tile, count);
  k_end(k);
  if (p->config->wgmma.is_persistent) k_end(k);
  pipeline_await_peer(p);
}

// Consumers that share a tile take its last k-tiles one after another, so that the epilogue of each overlaps with the
// wgmma of the others. Returns how many k-tiles that is. Two stages remain for the loads to run ahead.
static int lone_k_tiles(const WgmmaPipeline *p) {
  const TileConfig *config = p->config;
  if (config->warps_m < 2 || config->wgmma.is_stream_k || config->split_k > 1) return 0;
  // A smaller tile waits for its loads, which need all the stages.
  if (config->tile_m * config->tile_n < LEAST_STAGGERED_AREA && !config->wgmma_halo.width) return 0;
  return dim_low(p->k_tiles) < config->stages ? 0 : MAX(MIN(MOST_LONE_K_TILES, config->stages - 2), 0);
}

// One wgmma group stays in flight, so each iteration releases the stage of the one before it.
static void multiply_k_tiles(const WgmmaPipeline *p, const TileWork *work, Val first, Val end, int steps) {
  KirBuilder *k = p->k;
  Val first_iteration = k_add(k, work->iteration_0, first);
  StageCursor cursor = cursor_create(p, first_iteration);
  Var previous = k_variables(k, KIR_I32, 1);
  k_set(k, previous, k_modulo(k, k_plus(k, first_iteration, p->config->stages - 1), p->config->stages));
  Val k_tile = k_for(k, first, end, k_int(k, 1)), iteration = cursor_take(&cursor, k_tile), before = k_get(k, previous);
  k_set(k, previous, iteration);
  p = &cursor.view;
  if (lone_k_tiles(p)) {
    k_if(k, k_both(k, k_with(k, KIR_NE, p->consumer, 0),
                   k_binary(k, KIR_EQ, k_tile, k_plus(k, work->end, -lone_k_tiles(p)))));
    k_named_barrier_sync(k, p->consumer, 2 * WARPGROUP_THREADS);
    k_end(k);
  }
  mbarrier_wait(&p->full, iteration);
  k_do(k, KIR_WGMMA_FENCE);
  p->stages->multiply(p, k_tile, iteration, steps);
  k_do(k, KIR_WGMMA_COMMIT);
  if (p->wraps) {
    k_wgmma_wait(k, 1);
    mbarrier_release(&p->empty, before, k_binary(k, KIR_NE, k_tile, work->first));
  }
  k_end(k);
}

static void multiply_tile(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  const GemmProblem *problem = p->problem;
  TileWork work = pipeline_work(p, tile_index);
  Val whole = work.end;
  if (p->config->wgmma.is_ping_pong) mbarrier_wait_previous(&p->mma_turn, k_plus(k, tile_index, 1));
  // The last k-tiles of a halo convolution hold the channels that are left over, and may need fewer steps.
  int64_t channels = p->config->wgmma_halo.width ? problem->step->gemm.image.channels.constant : 0;
  int last_steps = (int)ceil_div(channels % problem->tile_k * dtype_size(problem->type), WGMMA_K_BYTES);
  if (last_steps && last_steps < pipeline_k_steps(p))
    whole = k_with(k, KIR_MIN, whole, p->k_tiles.constant - p->k_tiles.constant / ceil_div(channels, problem->tile_k));
  multiply_k_tiles(p, &work, work.first, whole, pipeline_k_steps(p));
  if (whole != work.end) multiply_k_tiles(p, &work, k_binary(k, KIR_MAX, whole, work.first), work.end, last_steps);
  if (p->config->wgmma.is_ping_pong) mbarrier_release(&p->mma_turn, tile_index, 0);
  if (lone_k_tiles(p)) {
    k_if(k, k_with(k, KIR_NE, p->consumer, p->consumers - 1));
    k_named_barrier_arrive(k, k_plus(k, p->consumer, 1), 2 * WARPGROUP_THREADS);
    k_end(k);
  }
  accumulators_merge_moments(&p->acc);
  pipeline_drain(p, k_add(k, work.iteration_0, work.end));
}

// The partial sums lie in shared memory as [sending CTA, chunk that this CTA owns, thread].
static void reduce_split_k(const WgmmaPipeline *p, int own_chunks) {
  KirBuilder *k = p->k;
  const Accumulators *acc = &p->acc;
  int split = p->config->split_k, width = MIN(acc->chunk, 4), parts = acc->chunk / width;
  int stride = p->consumers * WARPGROUP_THREADS * width * 4, sender_bytes = own_chunks * parts * stride;
  Val slot = k_plus(k, k_times(k, k_thread(k), (int64_t)width * 4), p->partials_byte);
  Val own_slot = k_add(k, slot, k_times(k, p->split, sender_bytes));
  // A CTA's own share takes plain stores, which are much faster.
  for (int owner = 0; owner < split; owner++) {
    k_if(k, k_with(k, KIR_EQ, p->split, owner));
    for (int is_remote = 0; is_remote < 2; is_remote++) {
      for (int i = 0; i < own_chunks * parts; i++) {
        ValVector values = accumulators_chunk(acc, owner * own_chunks + i / parts);
        Val operands[7] = {k_plus(k, own_slot, (int64_t)i * stride), k_int(k, owner),
                           k_int(k, p->partials_ready.first)};
        for (int j = 0; j < width; j++) operands[3 + j] = values.at[i % parts * width + j];
        if (is_remote)
          k_effect(k, KIR_STORE_ASYNC, 3 + width, operands, NO_ATTRIBUTES);
        else
          elements_store(k, gemm_accumulator_type(p->problem), k_shared_at(operands[0]), width, operands + 3, 0);
      }
      (is_remote ? k_end : k_else)(k);
    }
  }
  mbarrier_wait(&p->partials_ready, k_int(k, 0));
  ValVector *totals = NEW(p->problem->gen->arena, ValVector, own_chunks);
  for (int i = 0; i < split * own_chunks; i++)
    add_partial_sums(p->problem, &totals[i % own_chunks], acc->chunk,
                     k_shared_at(k_plus(k, slot, (int64_t)i * parts * stride)), stride);
  accumulators_finish(acc, k_times(k, p->split, own_chunks), own_chunks, totals);
}

static void consume(WgmmaPipeline *p, Val consumer) {
  KirBuilder *k = p->k;
  const TileConfig *config = p->config;
  int own_chunks = accumulators_chunk_count(&p->acc) / config->split_k;
  Val first_chunk = k_times(k, p->split, own_chunks);
  p->consumer = consumer;
  p->first_row = k_times(k, consumer, config->warps_m > 1 ? config->tile_m / config->warps_m : 0);
  p->first_column = k_times(k, consumer, config->warps_n > 1 ? config->tile_n / config->warps_n : 0);
  Val warp_row = pipeline_warp_row(p);
  if (config->wgmma.is_persistent) {
    gen_await_inputs(p->problem->gen);
    gen_report_clock(p->problem->gen);
  }
  int most_sums = gemm_has_split_weights(p->problem) && wgmma_halves_span(config) > 1 ? 64 : 96; // beside the loads
  bool preloads = !config_splits_float32(config) || (wgmma_fp32_sums(config) <= most_sums && p->consumers < 3);
  TileOrigin tile;
  Val tile_index = pipeline_begin_tiles(p, config->wgmma.is_ping_pong ? consumer : k_int(k, 0),
                                        config->wgmma.is_ping_pong ? 2 : 1, &tile);
  Val column = p->quant ? k_add(k, p->first_column, warp_row) : p->first_column;
  accumulators_start(&p->acc, &tile, p->quant ? p->first_row : k_add(k, p->first_row, warp_row), column);
  if (config->wgmma_halo.width) p->acc.rows = wgmma_halo_rows(p, &tile, k_add(k, p->first_row, warp_row));
  if (!config->wgmma.is_persistent) {
    if (preloads) accumulators_preload(&p->acc, first_chunk, own_chunks, PRELOAD_WEIGHTS);
    gen_await_inputs(p->problem->gen);
  }
  if (preloads)
    accumulators_preload(&p->acc, first_chunk, own_chunks, PRELOAD_ALL);
  else
    accumulators_prefetch(&p->acc, first_chunk, own_chunks);
  gen_report_clock(p->problem->gen);
  if (p->quant)
    wgmma_quant_multiply_tile(p, tile_index, column);
  else if (config->generator->multiplies_by_warps)
    tma_sync_multiply_tile(p, tile_index);
  else if (gemm_has_split_weights(p->problem))
    wgmma_halves_multiply_tile(p, tile_index);
  else
    (config_splits_float32(config) ? wgmma_fp32_multiply_tile : multiply_tile)(p, tile_index);
  if (config->wgmma.is_stream_k) {
    TileWork work = pipeline_work(p, tile_index);
    k_if(k, stream_k_meet(p, &work));
  }
  if (p->transposes_quads) accumulators_transpose_quads(&p->acc);
  if (config->split_k > 1)
    reduce_split_k(p, own_chunks);
  else
    accumulators_finish(&p->acc, first_chunk, own_chunks, NULL);
  if (config->wgmma.is_stream_k) k_end(k);
  if (config->wgmma.is_persistent) k_end(k);
}

static void declare_resources(WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  const TileConfig *config = p->config;
  Gen *gen = p->problem->gen;
  k_shared(
      k, config_stage_slots(config) * p->stage_bytes + config->wgmma_halo.weight_tiles * config->tile_n * K_TILE_BYTES,
      1024);
  if (p->quant) *p->quant = quant_tma_loader_create(p->problem);
  if (config->split_k > 1) p->partials_byte = k_shared(k, tile_bytes(config), VECTOR_BYTES);
  if (config_unit_bytes(config)) p->units_byte = k_shared(k, config_unit_bytes(config), VECTOR_BYTES);
  p->full = mbarrier_ring_declare(k, config->stages);
  p->empty = mbarrier_ring_declare(k, config->stages);
  if (p->quant) {
    p->quant->full = mbarrier_ring_declare(k, config->wgmma_quant.weight_stages);
    p->quant->empty = mbarrier_ring_declare(k, config->wgmma_quant.weight_stages);
  }
  if (config_splits_float32(config)) p->is_split = mbarrier_ring_declare(k, config->stages);
  p->mma_turn = mbarrier_ring_declare(k, 2);
  p->partials_ready = mbarrier_ring_declare(k, 1);
  KirKernel *kernel = kir_kernel(k);
  kernel->cluster_size = config->wgmma.multicasts_b ? 2 : config->split_k;
  p->empty.is_multicast = config->wgmma.multicasts_b;
  bool two_fit = 2 * (kernel->shared_bytes + 1024) <= gen->target->sm_shared_bytes && !config->wgmma.is_persistent;
  int accumulators = config->tile_m * config->tile_n / p->consumers / WARPGROUP_THREADS;
  bool has_few_registers = p->quant ? wgmma_quant_fits_twice(config)
                                    : accumulators < (p->consumers == 1 ? MANY_ACCUMULATORS : MANY_ACCUMULATORS / 2);
  if (config->generator->multiplies_by_warps) has_few_registers = accumulators * p->consumers <= MANY_ACCUMULATORS / 4;
  if (config_splits_float32(config)) has_few_registers = p->consumers == 1;
  kernel->groups_per_sm = two_fit && has_few_registers && p->consumers < 3 ? 2 : 1;

  Dim ctas = dim_times(gemm_tile_count(p->problem), config->split_k);
  if (config->wgmma.is_persistent) ctas = dim_min(ctas, dim_const(gen->target->sm_count));
  gen_grid(gen, ctas, dim_const(1), dim_const(1));
  p->first_tile = k_over(k, k_group(k, 0), config->split_k);
  p->tile_step = gen_size(gen, ctas);
  p->split = k_modulo(k, k_group(k, 0), config->split_k);
  p->first_k_tile = k_mul(k, p->split, gen_size(gen, p->k_tiles));
}

// The register count that consumers ask for with setmaxnreg, or 0 where the count at launch is enough.
static int consumer_registers(const WgmmaPipeline *p) {
  int accumulators = p->config->tile_m * p->config->tile_n / config_threads(p->config);
  if (config_splits_float32(p->config)) {
    if (wgmma_halves_has_spare_registers(p->config)) return 0;
    if (p->consumers == 3) return config_splits_in_stages(p->config) ? SPLIT_REGISTERS_FOR_THREE : REGISTERS_FOR_THREE;
    if (wgmma_fp32_sums(p->config) <= FEW_SPLIT_SUMS * p->consumers) return 0;
    return p->consumers == 2 ? (config_splits_in_stages(p->config) ? SPLIT_REGISTERS_FOR_TWO : REGISTERS_FOR_TWO)
           : kir_kernel(p->k)->groups_per_sm > 1 ? SPLIT_REGISTERS_FOR_ONE
                                                 : 0;
  }
  if (p->consumers == 2 && accumulators > MANY_ACCUMULATORS / 2) return REGISTERS_FOR_TWO;
  return p->consumers == 3 && accumulators > MANY_ACCUMULATORS / 4 ? REGISTERS_FOR_THREE : 0;
}

void wgmma_generate(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  WgmmaPipeline p = {problem, config, .consumers = config->wgmma.is_ping_pong ? 2 : config->warps_m * config->warps_n,
                     .stage_bytes = config_stage_bytes(config),
                     .stages = config->wgmma_halo.width ? &WGMMA_HALO_STAGES : &GEMM_STAGES};
  p.k_tiles = dim_ceil_div(gemm_k_tiles(problem, &problem->config), dim_const(config->split_k));
  p.wraps = config->wgmma.is_persistent || config->wgmma.multicasts_b || dim_high(p.k_tiles) > config->stages;
  QuantTmaLoader quant;
  if (config->wgmma_quant.weight_stages) {
    p.quant = &quant;
    p.k_tiles = dim_ceil_div(problem->k, dim_const((int64_t)weight_tile_k(problem) * config->split_k));
    p.wraps = true;
  }
  bool splits = config_splits_float32(config);
  int producers = splits || consumer_registers(&p) ? WARPGROUP_THREADS : p.quant ? 2 * WARP_SIZE : WARP_SIZE;
  KirBuilder *k = p.k = gemm_begin_kernel(problem, p.consumers * WARPGROUP_THREADS + producers);
  declare_resources(&p);
  p.tma = tma_loader_create(problem);
  int rows = config->tile_m / config->warps_m, columns = config->tile_n / config->warps_n;
  p.transposes_quads = p.tma.run == 2 && accumulators_can_transpose_quads(problem);
  p.acc =
      accumulators_create(problem, (p.quant ? columns : rows) / WGMMA_M, (p.quant ? rows : columns) / FRAGMENT_COLUMNS,
                          WGMMA_M, p.transposes_quads ? MAX_VECTOR_WIDTH : p.tma.run);
  init_barriers(&p);

  int registers = consumer_registers(&p);
  Val warpgroup = roles_begin_producer(k, p.consumers, registers);
  (p.quant ? wgmma_quant_produce : produce)(&p);
  if (config_splits_in_stages(config)) wgmma_fp32_split_stages(&p);
  roles_begin_consumers(k, registers);
  consume(&p, warpgroup);
  k_end(k);
}

// ---- Configurations ----

extern const GemmGenerator GEMM_WGMMA;

static bool accepts(const GemmProblem *problem) {
  return problem->uses_mma && !gemm_quant_bits(problem) && tma_can_load_operands(problem);
}

static TileConfig config_of(int tile_m, int tile_n, int warpgroups_m, int warpgroups_n) {
  return (TileConfig){&GEMM_WGMMA, tile_m, tile_n, warpgroups_m, warpgroups_n, .split_k = 1};
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  static const int TILE_N[] = {16, 32, 48, 64, 96, 128, 160, 192, 224, 256};
  for (int i = 0; i < COUNT_OF(TILE_N); i++) {
    int n = TILE_N[i];
    candidates_add_split_k(problem, candidates, config_of(WGMMA_M, n, 1, 1));
    candidates_add_split_k(problem, candidates, config_of(2 * WGMMA_M, n, 2, 1));
    if ((n % 32 == 0 && n < 2 * WGMMA_M) || n % WGMMA_M == 0)
      candidates_add_split_k(problem, candidates, config_of(WGMMA_M, n, 1, 2));
    if (n == 96 || n == 128) candidates_add_split_k(problem, candidates, config_of(4 * WGMMA_M, n, 2, 1));
    if (n >= 96 && n <= 192) {
      TileConfig three = config_of(3 * WGMMA_M, n, 3, 1);
      candidates_add_split_k(problem, candidates, three);
      three.wgmma.is_persistent = true;
      candidates_add_pipelined(problem, candidates, three, 1);
    }
    // A persistent consumer takes one or two blocks of 64 rows, with up to 192 accumulators in each thread.
    for (int blocks = 1; blocks <= 2 && blocks * n <= 384 && n >= 64; blocks++) {
      TileConfig cooperative = config_of(2 * blocks * WGMMA_M, n, 2, 1),
                 ping_pong = config_of(blocks * WGMMA_M, n, 1, 1);
      cooperative.wgmma.is_persistent = ping_pong.wgmma.is_persistent = ping_pong.wgmma.is_ping_pong = true;
      if (blocks * n <= 320) candidates_add_pipelined(problem, candidates, cooperative, 1);
      // Where K fills less than a k-tile, TMA bounds the kernel, and ping-pong was slower than the cost model expects.
      if (dim_hint(problem->k) >= problem->tile_k) candidates_add_pipelined(problem, candidates, ping_pong, 1);
    }
  }
}

const GemmGenerator GEMM_WGMMA = {.name = "wgmma",
                                  .uses_wgmma = true,
                                  .has_plain_consumers = true,
                                  .accepts = accepts,
                                  .enumerate = enumerate,
                                  .cost = multistage_cost,
                                  .generate = wgmma_generate};
