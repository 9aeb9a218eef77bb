// Products on Hopper: one thread feeds a ring of slabs through the copy engine, and warpgroups multiply them.
//
// Weights are asked for before the kernel waits for its inputs, so they arrive while the kernel before it still runs.
// A cluster splits K: its groups send each other their sums, and each finishes a share of the tile.
// Or it is a pair, whose groups each load half of `b` for both.
#include "kernels/gemm/wgmma_pipeline.h"

enum { MANY_SUMS = 128, REGISTERS_FOR_TWO = 232, REGISTERS_FOR_THREE = 160 };

static int tile_bytes(const TileConfig *config) { return config->tile_m * config->tile_n * 4; }

static void set_up(const Ring *r) {
  KirBuilder *k = r->k;
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)r->consumers * WARPGROUP_THREADS));
  k_tma_prefetch(k, r->packed ? r->packed->words : r->maps.b);
  k_tma_prefetch(k, r->maps.a);
  mbarrier_ring_init(&r->full, 1);
  if (r->wraps)
    mbarrier_ring_init(&r->empty, (1 + r->config->wgmma.multicasts_b) * r->config->warps_m * r->config->warps_n *
                                      WARPGROUP_THREADS / WARP_SIZE);
  if (r->packed) {
    k_tma_prefetch(k, r->packed->scales);
    mbarrier_ring_init(&r->packed->full, 1);
    mbarrier_ring_init(&r->packed->empty, r->consumers * WARPGROUP_THREADS / WARP_SIZE);
  }
  if (r->config->wgmma.is_ping_pong) mbarrier_ring_init(&r->multiplied, WARPGROUP_THREADS / WARP_SIZE);
  if (r->config->split_k > 1) {
    mbarrier_ring_init(&r->delivered, 1);
    mbarrier_expect_tx(&r->delivered, k_int(k, 0), tile_bytes(r->config));
  }
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_do(k, KIR_BARRIER);
  if (kir_kernel(k)->cluster_size == 1) return;
  k_effect(k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = true));
  k_do(k, KIR_CLUSTER_WAIT);
}

static void start_stage(const Ring *r, const TileOrigin *tile, Val k_tile, Val turn) {
  KirBuilder *k = r->k;
  Val barrier = mbarrier_of(&r->full, turn);
  mbarrier_expect_tx(&r->full, turn, r->maps.a_bytes + r->maps.b_bytes);
  Val to = k_plus(k, ring_stage(r, turn), (int64_t)r->config->tile_m * K_TILE_BYTES);
  tma_load_b(&r->maps, tile, ring_k_tile_in_depth(r, k_tile), to, barrier);
}

static int early_k_tiles(const Ring *r) {
  return r->problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT ? (int)MIN(dim_low(r->k_tiles), r->config->stages) : 0;
}

static void produce(const Ring *r) {
  KirBuilder *k = r->k;
  Gen *gen = r->problem->gen;
  int early = early_k_tiles(r);
  TileOrigin tile = gemm_tile_origin(r->problem, r->first_tile);
  Val k_tile = k_for(k, k_int(k, 0), k_int(k, early), k_int(k, 1));
  start_stage(r, &tile, k_tile, k_tile);
  k_end(k);
  k_do(k, KIR_LAUNCH_WAIT);
  for (int i = 0; i < early; i++) {
    Val turn = k_int(k, i);
    tma_load_a(&r->maps, &tile, ring_k_tile_in_depth(r, k_int(k, i)), ring_stage(r, turn), mbarrier_of(&r->full, turn));
  }

  if (!r->wraps && dim_is(r->k_tiles, early)) return;

  Val round = ring_begin_tiles(r, k_int(k, 0), 1, &tile), k_tiles = gen_size(gen, r->k_tiles);
  k_tile = k_for(k, k_select(k, k_with(k, KIR_EQ, round, 0), k_int(k, early), k_int(k, 0)), k_tiles, k_int(k, 1));
  Val turn = k_add(k, k_mul(k, round, k_tiles), k_tile);
  if (r->wraps) mbarrier_wait_previous(&r->empty, turn);
  start_stage(r, &tile, k_tile, turn);
  tma_load_a(&r->maps, &tile, ring_k_tile_in_depth(r, k_tile), ring_stage(r, turn), mbarrier_of(&r->full, turn));
  k_end(k);
  if (r->config->wgmma.is_persistent) k_end(k);
  ring_await_partner(r);
}

static void multiply_k_tile(const Ring *r, Val stage) {
  KirBuilder *k = r->k;
  const GemmProblem *problem = r->problem;
  Dim depth = problem->step->kind == STEP_CONV ? problem->step->gemm.image.channels : problem->k;
  int bytes = (int)MIN(dim_high(depth), problem->tile_k) * dtype_size(problem->type);
  Val a = k_add(k, stage, k_times(k, r->first_row, K_TILE_BYTES));
  Val b = k_add(k, stage, k_times(k, k_plus(k, r->first_column, r->config->tile_m), K_TILE_BYTES));
  k_do(k, KIR_WGMMA_FENCE);
  for (int step = 0; step * WGMMA_K_BYTES < bytes; step++) {
    Val b_step = k_plus(k, b, (int64_t)step * (problem->b_is_n_major ? 16 * K_TILE_BYTES : WGMMA_K_BYTES));
    for (int block = 0; block < r->sums.down; block++) {
      Val a_step = k_plus(k, a, block * WGMMA_M * K_TILE_BYTES + step * WGMMA_K_BYTES);
      k_wgmma(k, (Wgmma){.accumulators = sums_fragment(&r->sums, block, 0),
                         .type = problem->type,
                         .n = r->config->tile_n / r->config->warps_n,
                         .a_tile = a_step,
                         .b_tile = b_step,
                         .b_is_transposed = problem->b_is_n_major,
                         .b_leading_bytes = problem->tile_k * K_TILE_BYTES});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

static void multiply_tile(const Ring *r, Val round) {
  KirBuilder *k = r->k;
  Val k_tiles = gen_size(r->problem->gen, r->k_tiles), first_turn = k_mul(k, round, k_tiles);
  if (r->config->wgmma.is_ping_pong) mbarrier_wait_previous(&r->multiplied, k_plus(k, round, 1));
  Val k_tile = k_for(k, k_int(k, 0), k_tiles, k_int(k, 1)), turn = k_add(k, first_turn, k_tile);
  mbarrier_wait(&r->full, turn);
  multiply_k_tile(r, ring_stage(r, turn));
  if (r->wraps) {
    k_wgmma_wait(k, 1);
    mbarrier_release(&r->empty, k_plus(k, turn, -1), k_with(k, KIR_NE, k_tile, 0));
  }
  k_end(k);
  if (r->config->wgmma.is_ping_pong) mbarrier_release(&r->multiplied, round, 0);
  ring_drain(r, k_add(k, first_turn, k_tiles));
}

// The inbox holds, for each sender and each piece that this group owns, one slot for every thread.
static void finish_split(const Ring *r, int share) {
  KirBuilder *k = r->k;
  const Sums *sums = &r->sums;
  int split = r->config->split_k, width = MIN(sums->piece, 4), parts = sums->piece / width;
  int stride = r->consumers * WARPGROUP_THREADS * width * 4, sender_bytes = share * parts * stride;
  Val slot = k_plus(k, k_times(k, k_thread(k), (int64_t)width * 4), r->inbox);
  Val own_slot = k_add(k, slot, k_times(k, r->part, sender_bytes));
  for (int piece = 0; piece < split * share; piece++) {
    ValVector values = sums_piece(sums, piece);
    for (int part = 0; part < parts; part++) {
      Val operands[7] = {k_plus(k, own_slot, (int64_t)(piece % share * parts + part) * stride), k_int(k, piece / share),
                         k_int(k, r->delivered.first)};
      for (int i = 0; i < width; i++) operands[3 + i] = values.at[part * width + i];
      k_effect(k, KIR_STORE_ASYNC, 3 + width, operands, NO_ATTRIBUTES);
    }
  }
  mbarrier_wait(&r->delivered, k_int(k, 0));
  ValVector *totals = NEW(r->problem->gen->arena, ValVector, share);
  for (int i = 0; i < split * share; i++)
    sums_add_stored(sums, &totals[i % share], k_shared_at(k_plus(k, slot, (int64_t)i * parts * stride)), stride);
  sums_finish(sums, k_times(k, r->part, share), share, totals);
}

static void consume(Ring *r, Val consumer) {
  KirBuilder *k = r->k;
  const TileConfig *config = r->config;
  int share = sums_piece_count(&r->sums) / config->split_k;
  Val first_piece = k_times(k, r->part, share);
  r->first_row = k_times(k, consumer, config->warps_m > 1 ? config->tile_m / config->warps_m : 0);
  r->first_column = k_times(k, consumer, config->warps_n > 1 ? config->tile_n / config->warps_n : 0);
  Val subgroup_row =
      k_times(k, k_modulo(k, k_over(k, k_thread(k), WARP_SIZE), WARPGROUP_THREADS / WARP_SIZE), FRAGMENT_ROWS);
  if (config->wgmma.is_persistent) {
    gen_await_inputs(r->problem->gen);
    gen_report_clock(r->problem->gen);
  }
  TileOrigin tile;
  Val round = ring_begin_tiles(r, config->wgmma.is_ping_pong ? consumer : k_int(k, 0),
                               config->wgmma.is_ping_pong ? 2 : 1, &tile);
  Val column = r->packed ? k_add(k, r->first_column, subgroup_row) : r->first_column;
  sums_start(&r->sums, &tile, r->packed ? r->first_row : k_add(k, r->first_row, subgroup_row), column);
  if (!config->wgmma.is_persistent) {
    if (dim_is_const(r->k_tiles) && r->k_tiles.constant < STAGGERED_K_TILES)
      gemm_prefetch_weights(r->problem, &tile, k_plus(k, r->first_k_tile, early_k_tiles(r)),
                            (int)r->k_tiles.constant - early_k_tiles(r), r->consumers * WARPGROUP_THREADS);
    sums_preload(&r->sums, first_piece, share, PRELOAD_WEIGHTS);
    gen_await_inputs(r->problem->gen);
  }
  sums_preload(&r->sums, first_piece, share, PRELOAD_ALL);
  gen_report_clock(r->problem->gen);
  if (r->packed)
    multiply_packed_tile(r, round, column);
  else
    multiply_tile(r, round);
  if (r->exchanges) sums_exchange(&r->sums);
  if (config->split_k > 1)
    finish_split(r, share);
  else
    sums_finish(&r->sums, first_piece, share, NULL);
  if (config->wgmma.is_persistent) k_end(k);
}

static void lay_out(Ring *r) {
  KirBuilder *k = r->k;
  const TileConfig *config = r->config;
  Gen *gen = r->problem->gen;
  k_shared(k, config->stages * r->stage_bytes, 1024);
  if (r->packed) *r->packed = packed_ring_create(r->problem);
  if (config->split_k > 1) r->inbox = k_shared(k, tile_bytes(config), VECTOR_BYTES);
  r->full = mbarrier_ring_declare(k, config->stages);
  r->empty = mbarrier_ring_declare(k, config->stages);
  if (r->packed) {
    r->packed->full = mbarrier_ring_declare(k, config->wgmma_quant.weight_stages);
    r->packed->empty = mbarrier_ring_declare(k, config->wgmma_quant.weight_stages);
  }
  r->multiplied = mbarrier_ring_declare(k, 2);
  r->delivered = mbarrier_ring_declare(k, 1);
  KirKernel *kernel = kir_kernel(k);
  kernel->cluster_size = config->wgmma.multicasts_b ? 2 : config->split_k;
  r->empty.is_multicast = config->wgmma.multicasts_b;
  bool two_fit = 2 * (kernel->shared_bytes + 1024) <= gen->target->sm_shared_bytes && !config->wgmma.is_persistent;
  int sums = config->tile_m * config->tile_n / r->consumers / WARPGROUP_THREADS;
  bool holds_few = r->packed ? wgmma_quant_fits_twice(config) : sums < (r->consumers == 1 ? MANY_SUMS : MANY_SUMS / 2);
  kernel->groups_per_sm = two_fit && holds_few ? 2 : 1;

  Dim groups = dim_times(gemm_tile_count(r->problem), config->split_k);
  if (config->wgmma.is_persistent) groups = dim_min(groups, dim_const(gen->target->sm_count));
  gen_grid(gen, groups, dim_const(1), dim_const(1));
  r->first_tile = k_over(k, k_group(k, 0), config->split_k);
  r->tile_step = gen_size(gen, groups);
  r->part = k_modulo(k, k_group(k, 0), config->split_k);
  r->first_k_tile = k_mul(k, r->part, gen_size(gen, r->k_tiles));
}

// 0 where those that every thread starts with will do.
static int consumer_registers(const Ring *r) {
  int sums = r->config->tile_m * r->config->tile_n / config_threads(r->config);
  if (r->consumers == 2 && sums > MANY_SUMS / 2) return REGISTERS_FOR_TWO;
  return r->consumers == 3 && sums > MANY_SUMS / 4 ? REGISTERS_FOR_THREE : 0;
}

void generate_warpgroup(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Ring r = {problem, config, .consumers = config->wgmma.is_ping_pong ? 2 : config->warps_m * config->warps_n,
            .stage_bytes = config_stage_bytes(config)};
  r.k_tiles = dim_ceil_div(gemm_k_tiles(problem, &problem->config), dim_const(config->split_k));
  r.wraps = config->wgmma.is_persistent || config->wgmma.multicasts_b || dim_high(r.k_tiles) > config->stages;
  PackedRing packed;
  if (config->wgmma_quant.weight_stages) {
    r.packed = &packed;
    r.k_tiles = dim_ceil_div(problem->k, dim_const((int64_t)weight_tile_k(problem) * config->split_k));
    r.wraps = true;
  }
  int registers = consumer_registers(&r);
  int producers = registers ? WARPGROUP_THREADS : r.packed ? 2 * WARP_SIZE : WARP_SIZE;
  KirBuilder *k = r.k = gemm_begin_kernel(problem, r.consumers * WARPGROUP_THREADS + producers);
  lay_out(&r);
  r.maps = tma_operands_create(problem);
  int rows = config->tile_m / config->warps_m, columns = config->tile_n / config->warps_n;
  r.exchanges = problem->b_is_n_major && body_vector_width(&problem->step->body, MAX_VECTOR_WIDTH) == MAX_VECTOR_WIDTH;
  r.sums = sums_create(problem, (r.packed ? columns : rows) / WGMMA_M, (r.packed ? rows : columns) / FRAGMENT_COLUMNS,
                       WGMMA_M, r.exchanges ? MAX_VECTOR_WIDTH : r.maps.run);
  set_up(&r);

  Val warpgroup = roles_begin_producer(k, r.consumers, registers);
  (r.packed ? produce_packed : produce)(&r);
  roles_begin_consumers(k, registers);
  consume(&r, warpgroup);
  k_end(k);
}
