// FlashAttention-3 on Hopper: a persistent, warp-specialised kernel. One producer thread loads Q, K and V by TMA into
// rings of shared memory that mbarriers guard, and each of 1 to 3 consumer warpgroups takes 64 queries of the tile.
//
// Two overlaps keep the tensor cores busy during the softmax. Within a warpgroup, Q K' of block j is issued together
// with P V of block j - 1, and the softmax of j runs while the latter is in flight. Between warpgroups, named barriers
// make them issue their products in turn (ping-pong):
//
//   warpgroup 0   | QK(j) PV(j-1) | softmax(j)    | QK(j+1) PV(j) | softmax(j+1)  |
//   warpgroup 1   | softmax(j-1)  | QK(j) PV(j-1) | softmax(j)    | QK(j+1) PV(j) |
#include "kernels/attention/warp_tile.h"
#include "kernels/primitives/mbarrier.h"
#include "target/attention_limits.h"

// A panel is 64 columns of a tile: one TMA box, with the 128-byte swizzle.
enum { BOX_COLUMNS = 64, PANEL_ROW_BYTES = 128, PANEL_ALIGNMENT = 1024 };
enum { MMA_K = 16, WARP_ROWS = 16, Q_STAGES = 2, MAX_STAGES = 4, MBARRIER_RESERVE_BYTES = 256 };

// An operand's TMA pipeline: a ring of stages, each a row of panels. Loads are numbered through all of a thread
// block's tiles, and load i uses stage i % stages.
typedef struct TmaPipeline {
  int map, stages, rows, panels;
  int first_byte; // in shared memory
  Dim group_size; // as in HeadStrides
  bool varies_by_head, varies_by_batch;
  MbarrierRing full, empty;
} TmaPipeline;

typedef struct WgmmaAttention {
  AttentionKernel a;
  KirBuilder *k;
  WarpTile tile;
  int consumers; // warpgroups
  TmaPipeline q, keys, values;
  Dim thread_blocks;
  int tiles_in_a_row; // neighbouring tiles that go to one thread block
  Var kv_loads;       // of K, and equally of V, in earlier tiles
  Var p;              // packed into A operands
  Val consumer;       // this warpgroup's number
} WgmmaAttention;

// The tile that the persistent loop has come to.
typedef struct WorkTile {
  Val q_load; // the loop's counter
  Val blocks; // of keys
} WorkTile;

// Small problems finish sooner on mma.sync, whose tiles can be smaller than 64 queries.
static bool accepts(const AttentionKernel *a) {
  if (!target_has_tma_wgmma(a->gen->target) || MAX(a->head_dim, a->value_dim) > MAX_HEAD_DIM_WGMMA) return false;
  const ElementFunction *const *functions = a->desc->functions;
  // Blocks that end at a key from data would leave the vectors of a bias unaligned.
  if (a->value.type == DT_F32 || (functions[ATTENTION_INPUT_KEY_END] && functions[ATTENTION_INPUT_BIAS])) return false;
  if (attention_tile_count(a, WGMMA_M) < a->gen->target->sm_count / 2) return false;
  if (dim_hint(a->desc->queries) <= WGMMA_M / 2) return false;
  HeadStrides strides;
  return attention_head_strides(a, &a->query, &strides) && attention_head_strides(a, &a->key, &strides) &&
         attention_head_strides(a, &a->value, &strides);
}

// ---- TMA pipelines

static int panel_count(int columns) { return (int)ceil_div(columns, BOX_COLUMNS); }
static int stage_bytes(const TmaPipeline *pipeline) { return pipeline->panels * pipeline->rows * PANEL_ROW_BYTES; }

// The tensor map's axes are column, row, KV head and batch. TMA fills what lies outside it with zeros.
static TmaPipeline pipeline_create(const WgmmaAttention *w, const AttentionOperand *operand, int rows, int stages) {
  const AttentionDesc *desc = w->a.desc;
  HeadStrides strides;
  attention_head_strides(&w->a, operand, &strides);
  TmaPipeline pipeline = {.stages = stages,
                          .rows = rows,
                          .panels = panel_count(operand->columns),
                          .group_size = strides.group_size,
                          .varies_by_head = !dim_is(strides.head_stride, 0),
                          .varies_by_batch = !dim_is(strides.batch_stride, 0)};
  Dim row_bytes = dim_times(operand->matrix->row_stride, 2), one = dim_const(1);
  LaunchMap launch = {.sizes = {dim_const(operand->columns), operand->rows,
                                pipeline.varies_by_head ? dim_ceil_div(desc->heads, strides.group_size) : one,
                                pipeline.varies_by_batch ? desc->batch : one},
                      .stride_bytes = {[1] = row_bytes,
                                       pipeline.varies_by_head ? dim_times(strides.head_stride, 2) : row_bytes,
                                       pipeline.varies_by_batch ? dim_times(strides.batch_stride, 2) : row_bytes}};
  KirTensorMap code = {.rank = 4, .box = {BOX_COLUMNS, rows, 1, 1}, .swizzle_bytes = PANEL_ROW_BYTES};
  pipeline.map = gen_tensor_map(w->a.gen, operand->matrix->buffer, strides.offset, code, launch);
  pipeline.first_byte = k_shared(w->k, stages * stage_bytes(&pipeline), PANEL_ALIGNMENT);
  return pipeline;
}

static void create_pipelines(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  const Target *target = a->gen->target;
  KirBuilder *k = w->k;
  int q_bytes = Q_STAGES * panel_count(a->head_dim) * a->block_m * PANEL_ROW_BYTES;
  int kv_bytes = (panel_count(a->head_dim) + panel_count(a->value_dim)) * a->block_n * PANEL_ROW_BYTES;
  int stages = MIN((target->group_shared_bytes - MBARRIER_RESERVE_BYTES - q_bytes) / kv_bytes, MAX_STAGES);
  if (dim_hint(attention_tiles(a)) <= target->sm_count) stages = 2;
  w->q = pipeline_create(w, &a->query, a->block_m, Q_STAGES);
  w->keys = pipeline_create(w, &a->key, a->block_n, stages);
  w->values = pipeline_create(w, &a->value, a->block_n, stages);

  TmaPipeline *pipelines[] = {&w->q, &w->keys, &w->values};
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)w->consumers * WARPGROUP_THREADS));
  for (int i = 0; i < COUNT_OF(pipelines); i++) {
    TmaPipeline *pipeline = pipelines[i];
    k_tma_prefetch(k, pipeline->map);
    pipeline->full = mbarrier_ring_declare(k, pipeline->stages);
    pipeline->empty = mbarrier_ring_declare(k, pipeline->stages);
    mbarrier_ring_init(&pipeline->full, 1);
    mbarrier_ring_init(&pipeline->empty, w->consumers * WARPGROUP_THREADS / WARP_SIZE);
  }
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_do(k, KIR_BARRIER);
}

static Val stage_byte(KirBuilder *k, const TmaPipeline *pipeline, Val load) {
  return k_plus(k, k_times(k, k_modulo(k, load, pipeline->stages), stage_bytes(pipeline)), pipeline->first_byte);
}

// Waits until the consumers have released the stage, and starts to load rows of the head in hand into it.
static void pipeline_load(const WgmmaAttention *w, const TmaPipeline *pipeline, Val first_row, Val load) {
  KirBuilder *k = w->k;
  Val head = k_int(k, 0), batch = pipeline->varies_by_batch ? w->a.batch : k_int(k, 0);
  if (pipeline->varies_by_head) head = k_binary(k, KIR_UDIV, w->a.head, gen_size(w->a.gen, pipeline->group_size));
  mbarrier_wait_previous(&pipeline->empty, load);
  mbarrier_expect_tx(&pipeline->full, load, stage_bytes(pipeline));
  for (int panel = 0; panel < pipeline->panels; panel++) {
    Val to = k_plus(k, stage_byte(k, pipeline, load), (int64_t)panel * pipeline->rows * PANEL_ROW_BYTES);
    Val column = k_int(k, (int64_t)panel * BOX_COLUMNS);
    k_tma_load(k, (TmaLoad){.map = pipeline->map,
                            .tile = to,
                            .barrier = mbarrier_of(&pipeline->full, load),
                            .coordinates = {column, first_row, head, batch}});
  }
}

// ---- The persistent tile scheduler, which the producer and the consumers each run

// Opens a loop and a branch over the thread block's tiles, up to end_tile_loop, and sets the tile in hand. A head's
// tiles are numbered last, first, last but one, and so on, so that under a causal mask all pairs hold equal work.
static WorkTile begin_tile_loop(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Gen *gen = a->gen;
  int in_a_row = w->tiles_in_a_row;
  Dim tiles = attention_tiles(a), tiles_per_head = attention_tiles_per_head(a);
  Dim iterations = dim_times(dim_ceil_div(tiles, dim_times(w->thread_blocks, in_a_row)), in_a_row);
  k_set(k, w->kv_loads, k_int(k, 0));
  Val iteration = k_for(k, k_int(k, 0), gen_size(gen, iterations), k_int(k, 1));
  Val run = k_add(k, k_mul(k, k_over(k, iteration, in_a_row), gen_size(gen, w->thread_blocks)), k_group(k, 0));
  Val number = k_add(k, k_times(k, run, in_a_row), k_modulo(k, iteration, in_a_row)), at[3];
  k_if(k, gen_below(gen, number, tiles, 0));
  gen_unflatten(gen, number, 3, (Dim[]){a->desc->batch, a->desc->heads, tiles_per_head}, at);
  Val early = k_over(k, at[2], 2), late = k_sub(k, gen_size(gen, dim_plus(tiles_per_head, -1)), early);
  a->batch = at[0];
  a->head = at[1];
  a->first_query = k_times(k, k_select(k, k_with(k, KIR_EQ, k_modulo(k, at[2], 2), 0), late, early), a->block_m);
  attention_find_keys(a);
  return (WorkTile){iteration, a->key_blocks};
}

static void end_tile_loop(const WgmmaAttention *w, const WorkTile *work, Val first_load) {
  k_set(w->k, w->kv_loads, k_add(w->k, first_load, work->blocks));
  k_end(w->k);
  k_end(w->k);
}

// K runs one block ahead of V, which is the order in which the consumers need them.
static void producer(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  k_do(k, KIR_LAUNCH_WAIT);
  WorkTile work = begin_tile_loop(w);
  Val first_load = k_get(k, w->kv_loads);
  pipeline_load(w, &w->keys, attention_block_start(a, k_int(k, 0)), first_load);
  pipeline_load(w, &w->q, a->first_query, work.q_load);
  Val block = k_for(k, k_int(k, 0), work.blocks, k_int(k, 1)), next = k_plus(k, block, 1);
  k_if(k, k_binary(k, KIR_LT, next, work.blocks));
  pipeline_load(w, &w->keys, attention_block_start(a, next), k_add(k, first_load, next));
  k_end(k);
  pipeline_load(w, &w->values, attention_block_start(a, block), k_add(k, first_load, block));
  k_end(k);
  end_tile_loop(w, &work, first_load);
}

// ---- The consumers

// Warpgroup i may issue its products once the warpgroup before it has arrived at named barrier 1 + i.
static void ping_pong_wait(const WgmmaAttention *w) {
  if (w->consumers > 1) k_named_barrier_sync(w->k, k_plus(w->k, w->consumer, 1), 2 * WARPGROUP_THREADS);
}

static void ping_pong_signal(const WgmmaAttention *w) {
  KirBuilder *k = w->k;
  Val next = k_select(k, k_with(k, KIR_EQ, w->consumer, w->consumers - 1), k_int(k, 1), k_plus(k, w->consumer, 2));
  if (w->consumers > 1) k_named_barrier_arrive(k, next, 2 * WARPGROUP_THREADS);
}

// S = Q K', with both operands in shared memory.
static void issue_qk(const WgmmaAttention *w, const WorkTile *work, Val load) {
  KirBuilder *k = w->k;
  Val warpgroup_offset = k_times(k, w->consumer, (int64_t)WGMMA_M * PANEL_ROW_BYTES);
  Val queries = k_add(k, stage_byte(k, &w->q, work->q_load), warpgroup_offset), keys = stage_byte(k, &w->keys, load);
  k_do(k, KIR_WGMMA_FENCE);
  for (int column = 0; column < w->a.head_dim; column += MMA_K) {
    int panel = column / BOX_COLUMNS * PANEL_ROW_BYTES, in_panel = column % BOX_COLUMNS * 2;
    k_wgmma(k, (Wgmma){.accumulators = w->tile.s,
                       .type = w->a.value.type,
                       .n = w->a.block_n,
                       .a_tile = k_plus(k, queries, panel * w->q.rows + in_panel),
                       .b_tile = k_plus(k, keys, panel * w->keys.rows + in_panel),
                       .overwrites = column == 0});
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// O += P V, with P in registers and V transposed by the instruction.
static void issue_pv(const WgmmaAttention *w, Val load) {
  KirBuilder *k = w->k;
  Val words[MAX_SCORE_COLUMNS] = {0};
  mbarrier_wait(&w->values.full, load);
  for (int i = 0; i < w->a.block_n / QUAD; i++) words[i] = k_get(k, w->p + i);
  k_do(k, KIR_WGMMA_FENCE);
  for (int key = 0; key < w->a.block_n; key += MMA_K) {
    Val values = k_plus(k, stage_byte(k, &w->values, load), (int64_t)key * PANEL_ROW_BYTES);
    k_wgmma(k, (Wgmma){.accumulators = w->tile.o,
                       .type = w->a.value.type,
                       .n = w->a.value_dim,
                       .a_registers = &words[key / QUAD],
                       .b_tile = values,
                       .b_is_transposed = true,
                       .b_leading_bytes = w->values.rows * PANEL_ROW_BYTES});
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// Leaves the block's P packed for the next issue_pv. For any block but the first, also adds P V of the one before.
static void consume_block(const WgmmaAttention *w, const WorkTile *work, Val block, Val load, bool is_first) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Val first_key = attention_block_start(a, block), rescales[MAX_SCORE_ROWS];
  int mark = a->bias ? evaluator_mark(a->bias) : 0;
  warp_tile_preload_bias(&w->tile, first_key);
  if (is_first) mbarrier_wait(&w->q.full, work->q_load);
  mbarrier_wait(&w->keys.full, load);
  ping_pong_wait(w);
  issue_qk(w, work, load);
  if (!is_first) issue_pv(w, k_plus(k, load, -1));
  ping_pong_signal(w);
  k_wgmma_wait(k, !is_first);
  mbarrier_release(&w->keys.empty, load, 0);
  warp_tile_softmax(&w->tile, first_key, rescales);
  if (!is_first) {
    k_do(k, KIR_SCHEDULE_FENCE); // keeps the softmax ahead of the wait, where it overlaps P V
    k_wgmma_wait(k, 0);
    mbarrier_release(&w->values.empty, k_plus(k, load, -1), 0);
    warp_tile_rescale(&w->tile, rescales);
  }
  for (int k_step = 0; k_step < a->block_n / MMA_K; k_step++) {
    Val words[4];
    warp_tile_pack_p(&w->tile, 0, k_step, words);
    for (int i = 0; i < 4; i++) k_set(k, w->p + 4 * k_step + i, words[i]);
  }
  if (a->bias) evaluator_forget(a->bias, mark);
}

// The last warpgroup starts the ping-pong, and the first takes the signal that is left over at the end.
static void consumer(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  k_if(k, k_with(k, KIR_EQ, w->consumer, w->consumers - 1));
  ping_pong_signal(w);
  k_end(k);
  gen_await_inputs(a->gen);
  gen_report_clock(a->gen);

  WorkTile work = begin_tile_loop(w);
  Val first_load = k_get(k, w->kv_loads), last_load = k_plus(k, k_add(k, first_load, work.blocks), -1);
  warp_tile_start(&w->tile, k_add(k, a->first_query, k_times(k, k_over(k, k_thread(k), WARP_SIZE), WARP_ROWS)));
  consume_block(w, &work, k_int(k, 0), first_load, true);
  if (dim_high(a->desc->keys) > a->block_n) {
    Val block = k_for(k, k_int(k, 1), work.blocks, k_int(k, 1));
    consume_block(w, &work, block, k_add(k, first_load, block), false);
    k_end(k);
  }
  mbarrier_release(&w->q.empty, work.q_load, 0);
  issue_pv(w, last_load);
  k_wgmma_wait(k, 0);
  mbarrier_release(&w->values.empty, last_load, 0);
  warp_tile_store(&w->tile);
  end_tile_loop(w, &work, first_load);

  k_if(k, k_with(k, KIR_EQ, w->consumer, 0));
  ping_pong_wait(w);
  k_end(k);
}

static void choose_tiling(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  const AttentionDesc *desc = a->desc;
  int64_t sms = a->gen->target->sm_count, queries = dim_hint(desc->queries);
  int64_t all_queries = dim_hint(desc->batch) * dim_hint(desc->heads) * queries;
  bool has_bias = desc->functions[ATTENTION_INPUT_BIAS], is_narrow = MAX(a->head_dim, a->value_dim) <= BOX_COLUMNS;
  w->consumers = queries <= WGMMA_M || attention_tile_count(a, WGMMA_M) <= sms ? 1 : 2;
  // Narrow heads spend longer in the softmax than in the products, which leaves room for a third warpgroup.
  if (is_narrow && !has_bias && queries >= 1024 && all_queries >= 4 * sms * 3 * WGMMA_M) w->consumers = 3;
  a->block_m = w->consumers * WGMMA_M;
  a->block_n = (has_bias && !is_narrow) || typical_size(desc->keys) <= 64 ? 64 : 128;
  a->ends_blocks_at_end = desc->functions[ATTENTION_INPUT_KEY_END];
  Dim tiles = attention_tiles(a);
  w->tiles_in_a_row = attention_is_triangular(a) && dim_hint(tiles) > sms ? 2 : 1;
  w->thread_blocks = dim_min(dim_ceil_div(tiles, dim_const(w->tiles_in_a_row)), dim_const(sms));
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  // With several consumers, the producer is a whole warpgroup, so that setmaxnreg can give them its registers.
  static const int CONSUMER_REGISTERS[] = {[2] = 232, [3] = 160};
  WgmmaAttention w = {.a = *kernel};
  choose_tiling(&w);
  int registers = CONSUMER_REGISTERS[w.consumers];
  const char *name = arena_printf(gen->arena, "attention_wgmma_%dx%d", w.a.block_m, w.a.block_n);
  KirBuilder *k = w.k =
      attention_begin(&w.a, name, w.consumers * WARPGROUP_THREADS + (registers ? WARPGROUP_THREADS : WARP_SIZE), PAIR);
  gen_grid(gen, w.thread_blocks, dim_const(1), dim_const(1));
  w.tile = warp_tile_declare(&w.a, 2, w.a.block_n);
  w.kv_loads = k_variables(k, KIR_I32, 1);
  w.p = k_variables(k, KIR_I32, w.a.block_n / QUAD);
  create_pipelines(&w);
  w.consumer = roles_begin_producer(k, w.consumers, registers);
  producer(&w);
  roles_begin_consumers(k, registers);
  consumer(&w);
  k_end(k);
}

const AttentionGenerator ATTENTION_WGMMA = {.accepts = accepts, .generate = generate};
