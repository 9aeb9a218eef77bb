// FlashAttention-3 on Hopper: a persistent, warp-specialised kernel. One producer thread loads Q, K, V and a bias by
// TMA into rings of shared memory that mbarriers guard, and each of 1 to 3 consumer warpgroups takes 64 queries of the
// tile.
//
// Two overlaps keep the tensor cores busy during the softmax. Within a warpgroup, Q K' of block j is issued together
// with P V of block j - 1, and the softmax of j runs while the latter is in flight. Between warpgroups, named barriers
// make them issue their products in turn (ping-pong):
//
//   warpgroup 0   | QK(j) PV(j-1) | softmax(j)    | QK(j+1) PV(j) | softmax(j+1)  |
//   warpgroup 1   | softmax(j-1)  | QK(j) PV(j-1) | softmax(j)    | QK(j+1) PV(j) |
//
// Where the tiles would fill the last wave badly, several thread blocks split the keys of each tile.
//
// Float32 comes as bfloat16 parts (AttentionRule.split_parts), and P is split likewise. Each product then takes a pass
// for every pair of parts that matters: six for three parts. Tensor cores truncate their sums, so the small pairs go
// first, and each block's P V is added to O outside them.
#include <stdlib.h>

#include "kernels/attention/warp_merge.h"
#include "kernels/cost/choice.h"
#include "kernels/primitives/mbarrier.h"
#include "kernels/primitives/split_float.h"
#include "target/attention_limits.h"

// A panel is 128 bytes of a tile's rows, which are 64 halves: one TMA box, with the 128-byte swizzle.
enum { BOX_COLUMNS = 64, PANEL_ROW_BYTES = 128, PANEL_ALIGNMENT = 1024 };
enum { MMA_K = 16, WARP_ROWS = 16, MAX_STAGES = 4, MBARRIER_RESERVE_BYTES = 256 };

// An operand's TMA pipeline: a ring of stages, each a row of panels for each part. Loads are numbered through all of a
// thread block's tiles, and load i uses stage i % stages.
typedef struct TmaPipeline {
  int map, stages, rows, columns, panels; // the last two count in one part
  int parts, box_columns;
  int first_byte; // in shared memory
  Dim group_size; // as in HeadStrides
  bool varies_by_head, varies_by_batch;
  MbarrierRing full, empty;
} TmaPipeline;

typedef struct WgmmaAttention {
  AttentionKernel a;
  KirBuilder *k;
  WarpTile tile;
  int consumers;  // warpgroups
  int parts;      // of each operand
  bool is_serial; // P V ends before Q K' starts, since the registers cannot hold both
  TmaPipeline q, keys, values, biases;
  Matrix bias; // has no buffer unless the bias goes through its pipeline
  Dim thread_blocks;
  int kv_splits;      // each is a turn of the persistent loop
  int tiles_in_a_row; // neighbouring tiles that go to one thread block
  Var kv_loads;       // of K, and equally of V, in earlier tiles
  Var p;              // packed into A operands, part after part
  Var pv;             // where P V goes: O itself, or one block's sums
  Val consumer;       // this warpgroup's number
} WgmmaAttention;

// The tile that the persistent loop has come to.
typedef struct WorkTile {
  Val q_load; // the loop's counter
  Val blocks; // of keys
  Val number, split;
} WorkTile;

// Small problems finish sooner on mma.sync, whose tiles can be smaller than 64 queries.
static bool accepts(const AttentionKernel *a) {
  if (!target_has_tma_wgmma(a->gen->target) || a->desc->functions[ATTENTION_INPUT_KEY_ROWS]) return false;
  if (a->desc->rule.split_parts) return true;
  const ElementFunction *const *functions = a->desc->functions;
  // Blocks that end at a key from data would leave the vectors of a bias unaligned.
  if (a->value.type == DT_F32 || (functions[ATTENTION_INPUT_KEY_END] && functions[ATTENTION_INPUT_BIAS])) return false;
  if (attention_tile_count(a, WGMMA_M) < a->gen->target->sm_count / 2) return false;
  if (dim_hint(a->desc->queries) <= WGMMA_M / 2) return false;
  HeadStrides strides;
  return attention_head_strides(a, &a->desc->q, &strides) && attention_head_strides(a, &a->desc->k, &strides) &&
         attention_head_strides(a, &a->desc->v, &strides);
}

// ---- TMA pipelines

static int part_bytes(const TmaPipeline *pipeline) { return pipeline->panels * pipeline->rows * PANEL_ROW_BYTES; }
static int stage_bytes(const TmaPipeline *pipeline) { return pipeline->parts * part_bytes(pipeline); }

// Stages take tiles of rows x columns from a matrix of `all_rows`, whose rows hold `parts` runs of `all_columns`.
typedef struct TileSource {
  const Matrix *matrix;
  Dim all_rows, all_columns;
  int rows, columns, parts;
} TileSource;

static TileSource operand_source(const WgmmaAttention *w, const AttentionOperand *operand, int rows) {
  return (TileSource){operand->matrix, operand->rows, dim_const(operand->columns), rows, operand->columns, w->parts};
}

// All that does not depend on the number of stages.
static TmaPipeline pipeline_layout(const TileSource *source) {
  int box_columns = PANEL_ROW_BYTES / dtype_size(source->matrix->buffer->type);
  return (TmaPipeline){.rows = source->rows,
                       .columns = source->columns,
                       .panels = (int)ceil_div(source->columns, box_columns),
                       .parts = source->parts,
                       .box_columns = box_columns};
}

// The tensor map's axes are column, row, KV head and batch. TMA fills what lies outside it with zeros.
static void pipeline_create(const WgmmaAttention *w, TmaPipeline *pipeline, const TileSource *source, int stages) {
  const AttentionDesc *desc = w->a.desc;
  HeadStrides strides;
  CHECK(attention_head_strides(&w->a, source->matrix, &strides));
  pipeline->stages = stages;
  pipeline->group_size = strides.group_size;
  pipeline->varies_by_head = !dim_is(strides.head_stride, 0);
  pipeline->varies_by_batch = !dim_is(strides.batch_stride, 0);
  int size = dtype_size(source->matrix->buffer->type);
  Dim row_bytes = dim_times(source->matrix->row_stride, size), one = dim_const(1);
  LaunchMap launch = {.sizes = {dim_times(source->all_columns, source->parts), source->all_rows,
                                pipeline->varies_by_head ? dim_ceil_div(desc->heads, strides.group_size) : one,
                                pipeline->varies_by_batch ? desc->batch : one},
                      .stride_bytes = {[1] = row_bytes,
                                       pipeline->varies_by_head ? dim_times(strides.head_stride, size) : row_bytes,
                                       pipeline->varies_by_batch ? dim_times(strides.batch_stride, size) : row_bytes}};
  KirTensorMap code = {.rank = 4, .box = {pipeline->box_columns, source->rows, 1, 1}, .swizzle_bytes = PANEL_ROW_BYTES};
  pipeline->map = gen_tensor_map(w->a.gen, source->matrix->buffer, strides.offset, code, launch);
  pipeline->first_byte = k_shared(w->k, stages * stage_bytes(pipeline), PANEL_ALIGNMENT);
}

static void create_pipelines(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  const Target *target = a->gen->target;
  KirBuilder *k = w->k;
  TmaPipeline *pipelines[] = {&w->q, &w->keys, &w->values, &w->biases};
  TileSource sources[] = {operand_source(w, &a->query, a->block_m),
                          operand_source(w, &a->key, a->block_n),
                          operand_source(w, &a->value, a->block_n),
                          {&w->bias, a->desc->queries, a->desc->keys, a->block_m, a->block_n, 1}};
  int count = COUNT_OF(pipelines) - !w->bias.buffer, block_bytes = 0;
  for (int i = 0; i < count; i++) *pipelines[i] = pipeline_layout(&sources[i]);
  for (int i = 1; i < count; i++) block_bytes += stage_bytes(pipelines[i]);
  int room = target->group_shared_bytes - MBARRIER_RESERVE_BYTES, q_bytes = stage_bytes(&w->q);
  int q_stages = 2 * (q_bytes + block_bytes) <= room ? 2 : 1;
  int most = dim_hint(attention_tiles(a)) * w->kv_splits <= target->sm_count ? 2 : MAX_STAGES;
  int stages = MIN((room - q_stages * q_bytes) / block_bytes, most);
  for (int i = 0; i < count; i++) pipeline_create(w, pipelines[i], &sources[i], i ? stages : q_stages);

  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)w->consumers * WARPGROUP_THREADS));
  for (int i = 0; i < count; i++) {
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
static void pipeline_load(const WgmmaAttention *w, const TmaPipeline *pipeline, Val first_row, Val first_column,
                          Val load) {
  KirBuilder *k = w->k;
  Val head = k_int(k, 0), batch = pipeline->varies_by_batch ? w->a.batch : k_int(k, 0);
  if (pipeline->varies_by_head) head = k_binary(k, KIR_UDIV, w->a.head, gen_size(w->a.gen, pipeline->group_size));
  mbarrier_wait_previous(&pipeline->empty, load);
  mbarrier_expect_tx(&pipeline->full, load, stage_bytes(pipeline));
  for (int panel = 0; panel < pipeline->parts * pipeline->panels; panel++) {
    Val to = k_plus(k, stage_byte(k, pipeline, load), (int64_t)panel * pipeline->rows * PANEL_ROW_BYTES);
    int offset = panel / pipeline->panels * pipeline->columns + panel % pipeline->panels * pipeline->box_columns;
    Val column = k_plus(k, first_column, offset);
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
  Dim tiles = dim_times(attention_tiles(a), w->kv_splits), tiles_per_head = attention_tiles_per_head(a);
  Dim iterations = dim_times(dim_ceil_div(tiles, dim_times(w->thread_blocks, in_a_row)), in_a_row);
  k_set(k, w->kv_loads, k_int(k, 0));
  Val iteration = k_for(k, k_int(k, 0), gen_size(gen, iterations), k_int(k, 1));
  Val run = k_add(k, k_mul(k, k_over(k, iteration, in_a_row), gen_size(gen, w->thread_blocks)), k_group(k, 0));
  Val number = k_add(k, k_times(k, run, in_a_row), k_modulo(k, iteration, in_a_row)), at[3];
  k_if(k, gen_below(gen, number, tiles, 0));
  WorkTile work = {
      .q_load = iteration, .number = k_over(k, number, w->kv_splits), .split = k_modulo(k, number, w->kv_splits)};
  gen_unflatten(gen, work.number, 3, (Dim[]){a->desc->batch, a->desc->heads, tiles_per_head}, at);
  Val early = k_over(k, at[2], 2), late = k_sub(k, gen_size(gen, dim_plus(tiles_per_head, -1)), early);
  a->batch = at[0];
  a->head = at[1];
  a->first_query = k_times(k, k_select(k, k_with(k, KIR_EQ, k_modulo(k, at[2], 2), 0), late, early), a->block_m);
  attention_find_keys(a);
  work.blocks = k_over(k, k_plus(k, a->key_blocks, w->kv_splits - 1), w->kv_splits);
  a->first_key = attention_block_start(a, k_mul(k, work.split, work.blocks));
  return work;
}

static void end_tile_loop(const WgmmaAttention *w, const WorkTile *work, Val first_load) {
  k_set(w->k, w->kv_loads, k_add(w->k, first_load, work->blocks));
  k_end(w->k);
  k_end(w->k);
}

// Loads what the scores of a key block need.
static void load_keys(const WgmmaAttention *w, Val block, Val first_load) {
  Val first_key = attention_block_start(&w->a, block), load = k_add(w->k, first_load, block);
  pipeline_load(w, &w->keys, first_key, k_int(w->k, 0), load);
  if (w->bias.buffer) pipeline_load(w, &w->biases, w->a.first_query, first_key, load);
}

static void load_values(const WgmmaAttention *w, Val block, Val first_load) {
  pipeline_load(w, &w->values, attention_block_start(&w->a, block), k_int(w->k, 0), k_add(w->k, first_load, block));
}

// K and V are loaded in the order in which the consumers need them. Unless those are serial, K runs one block ahead.
static void producer(WgmmaAttention *w) {
  KirBuilder *k = w->k;
  k_do(k, KIR_LAUNCH_WAIT);
  WorkTile work = begin_tile_loop(w);
  Val first_load = k_get(k, w->kv_loads);
  load_keys(w, k_int(k, 0), first_load);
  pipeline_load(w, &w->q, w->a.first_query, k_int(k, 0), work.q_load);
  Val block = k_for(k, k_int(k, 0), work.blocks, k_int(k, 1)), next = k_plus(k, block, 1);
  if (w->is_serial) load_values(w, block, first_load);
  k_if(k, k_binary(k, KIR_LT, next, work.blocks));
  load_keys(w, next, first_load);
  k_end(k);
  if (!w->is_serial) load_values(w, block, first_load);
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

// The parts of A and of B that one pass multiplies.
typedef struct PartPair {
  int a, b;
} PartPair;

// Smallest first. With n parts, the last n (n + 1) / 2 pairs are the passes.
static const PartPair PART_PAIRS[] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};

static int first_pass(const WgmmaAttention *w) { return COUNT_OF(PART_PAIRS) - w->parts * (w->parts + 1) / 2; }

// S = Q K', with both operands in shared memory.
static void issue_qk(const WgmmaAttention *w, const WorkTile *work, Val load) {
  KirBuilder *k = w->k;
  Val warpgroup_offset = k_times(k, w->consumer, (int64_t)WGMMA_M * PANEL_ROW_BYTES);
  Val queries = k_add(k, stage_byte(k, &w->q, work->q_load), warpgroup_offset), keys = stage_byte(k, &w->keys, load);
  k_do(k, KIR_WGMMA_FENCE);
  for (int pass = first_pass(w); pass < COUNT_OF(PART_PAIRS); pass++) {
    int q_part = PART_PAIRS[pass].a * part_bytes(&w->q), k_part = PART_PAIRS[pass].b * part_bytes(&w->keys);
    for (int column = 0; column < w->a.head_dim; column += MMA_K) {
      int panel = column / BOX_COLUMNS * PANEL_ROW_BYTES, in_panel = column % BOX_COLUMNS * 2;
      k_wgmma(k, (Wgmma){.accumulators = w->tile.s,
                         .type = w->a.key.type,
                         .n = w->a.block_n,
                         .a_tile = k_plus(k, queries, q_part + panel * w->q.rows + in_panel),
                         .b_tile = k_plus(k, keys, k_part + panel * w->keys.rows + in_panel),
                         .overwrites = column == 0 && pass == first_pass(w)});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

// O += P V, with P in registers and V transposed by the instruction. finish_pv must follow.
static void issue_pv(const WgmmaAttention *w, Val load) {
  KirBuilder *k = w->k;
  Val words[MAX_SPLIT_PARTS * MAX_SCORE_COLUMNS] = {0};
  mbarrier_wait(&w->values.full, load);
  for (int i = 0; i < w->parts * w->a.block_n / QUAD; i++) words[i] = k_get(k, w->p + i);
  k_do(k, KIR_WGMMA_FENCE);
  for (int pass = first_pass(w); pass < COUNT_OF(PART_PAIRS); pass++) {
    for (int key = 0; key < w->a.block_n; key += MMA_K) {
      int offset = PART_PAIRS[pass].b * part_bytes(&w->values) + key * PANEL_ROW_BYTES;
      k_wgmma(k, (Wgmma){.accumulators = w->pv,
                         .type = w->a.value.type,
                         .n = w->a.value_dim,
                         .a_registers = &words[(PART_PAIRS[pass].a * w->a.block_n + key) / QUAD],
                         .b_tile = k_plus(k, stage_byte(k, &w->values, load), offset),
                         .b_is_transposed = true,
                         .b_leading_bytes = w->values.rows * PANEL_ROW_BYTES,
                         .overwrites = w->pv != w->tile.o && key == 0 && pass == first_pass(w)});
    }
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

static void finish_pv(const WgmmaAttention *w, Val load) {
  k_wgmma_wait(w->k, 0);
  mbarrier_release(&w->values.empty, load, 0);
  if (w->pv != w->tile.o) split_add_partial(w->k, w->tile.o, w->pv, w->a.value_dim / 2);
}

static void pack_p(const WgmmaAttention *w) {
  int k_steps = w->a.block_n / MMA_K;
  for (int k_step = 0; k_step < k_steps; k_step++) {
    for (int part = 0; part < w->parts; part++) {
      Val words[4];
      warp_tile_pack_p(&w->tile, 0, k_step, words);
      for (int i = 0; i < 4; i++) k_set(w->k, w->p + 4 * (part * k_steps + k_step) + i, words[i]);
      if (part + 1 < w->parts) warp_tile_subtract_p(&w->tile, 0, k_step, words);
    }
  }
}

// Turns Q K' into scores with the bias in shared memory. The swizzle permutes the 16-byte vectors of a panel's row by
// the low three bits of the row's number, which a thread's two rows share.
static void score_with_staged_bias(const WgmmaAttention *w, Val load) {
  KirBuilder *k = w->k;
  const WarpTile *tile = &w->tile;
  DType type = w->bias.buffer->type;
  int size = dtype_size(type);
  Val thread_row = k_sub(k, tile->thread_query, w->a.first_query);
  Val row_byte = k_add(k, stage_byte(k, &w->biases, load), k_times(k, thread_row, PANEL_ROW_BYTES));
  Val swizzle = k_times(k, k_modulo(k, thread_row, 8), VECTOR_BYTES);
  Val own = k_binary(k, KIR_XOR, k_times(k, tile->quad_lane, (int64_t)PAIR * size), swizzle);
  mbarrier_wait(&w->biases.full, load);
  for (int i = 0; i < tile->rows * w->a.block_n / 8; i++) {
    int row = i % tile->rows, fragment = i / tile->rows, byte = fragment * 8 * size;
    int offset = (byte / PANEL_ROW_BYTES * w->biases.rows + row * 8) * PANEL_ROW_BYTES;
    Val at = k_plus(k, k_add(k, row_byte, k_with(k, KIR_XOR, own, byte % PANEL_ROW_BYTES)), offset);
    Val words = elements_load(k, type, k_shared_at(at), PAIR, 0);
    for (int element = 0; element < PAIR; element++) {
      Var score = warp_tile_s(tile, row, fragment * PAIR + element);
      k_set(k, score, score_with_bias(&w->a, k_get(k, score), element_unpack(k, type, words, element)));
    }
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(&w->biases.empty, load, 0);
}

// Leaves the block's P packed for the next issue_pv. For any block but the first, also adds P V of the one before.
static void consume_block(const WgmmaAttention *w, const WorkTile *work, Val block, Val load, bool is_first) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Val first_key = attention_block_start(a, block), rescales[MAX_SCORE_ROWS];
  int mark = a->bias ? evaluator_mark(a->bias) : 0;
  if (!w->bias.buffer) warp_tile_preload_bias(&w->tile, first_key);
  if (is_first) mbarrier_wait(&w->q.full, work->q_load);
  bool overlaps = !is_first && !w->is_serial;
  if (!is_first && w->is_serial) {
    issue_pv(w, k_plus(k, load, -1));
    finish_pv(w, k_plus(k, load, -1));
  }
  mbarrier_wait(&w->keys.full, load);
  ping_pong_wait(w);
  issue_qk(w, work, load);
  if (overlaps) issue_pv(w, k_plus(k, load, -1));
  ping_pong_signal(w);
  k_wgmma_wait(k, overlaps);
  mbarrier_release(&w->keys.empty, load, 0);
  if (w->bias.buffer)
    score_with_staged_bias(w, load);
  else
    warp_tile_score(&w->tile, first_key);
  warp_tile_softmax(&w->tile, first_key, rescales);
  if (overlaps) {
    k_do(k, KIR_SCHEDULE_FENCE); // keeps the softmax ahead of the wait, where it overlaps P V
    finish_pv(w, k_plus(k, load, -1));
  }
  if (!is_first) warp_tile_rescale(&w->tile, rescales);
  pack_p(w);
  if (a->bias) evaluator_forget(a->bias, mark);
}

static void store_tile(const WgmmaAttention *w, const WorkTile *work) {
  KirBuilder *k = w->k;
  int warps = w->a.block_m / WARP_ROWS;
  Val slot = k_add(k, k_times(k, work->number, warps), k_over(k, k_thread(k), WARP_SIZE));
  if (w->kv_splits == 1)
    warp_tile_store(&w->tile);
  else
    warp_merge_across_blocks(&w->tile, dim_times(attention_tiles(&w->a), warps), slot, work->split, w->kv_splits);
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
  finish_pv(w, last_load);
  store_tile(w, &work);
  end_tile_loop(w, &work, first_load);

  k_if(k, k_with(k, KIR_EQ, w->consumer, 0));
  ping_pong_wait(w);
  k_end(k);
}

// The most keys in a block that leave the accumulators, P and a bias room in the registers and in shared memory.
static int max_block_n(const WgmmaAttention *w, bool reads_bias) {
  int width = MAX(w->a.head_dim, w->a.value_dim);
  if (w->parts == MAX_SPLIT_PARTS) return (width <= BOX_COLUMNS ? 96 : 64) - (reads_bias ? 32 : 0);
  int widest = w->parts > 1 || reads_bias ? BOX_COLUMNS : 2 * BOX_COLUMNS;
  return width <= widest && !(w->parts > 1 && reads_bias) ? 128 : 64;
}

// The block that wastes least on the keys past the last, where each block also costs as much as a few more keys.
static int choose_block_n(const AttentionKernel *a, int most) {
  enum { BLOCK_OVERHEAD_KEYS = 32 };
  int64_t keys = typical_size(a->desc->keys);
  int best = most;
  if (attention_is_triangular(a) && keys > most) return best;
  for (int n = most - MMA_K; n >= most / 2; n -= MMA_K)
    if (ceil_div(keys, n) * (n + BLOCK_OVERHEAD_KEYS) < ceil_div(keys, best) * (best + BLOCK_OVERHEAD_KEYS)) best = n;
  return best;
}

// Microseconds on an H200, for tiles that all see every key. More warpgroups hide more of the softmax, but make fewer
// tiles, which fill the last wave less well.
static double estimate_time(const WgmmaAttention *w, int consumers, int kv_splits) {
  static const double SOFTMAX_BOUND[] = {[1] = 0.85, [2] = 1.25, [3] = 1.5}; // for 128 keys
  static const double PRODUCTS = 0.41, LONE_SOFTMAX = 0.45, TILE = 1, MERGE = 2.2;
  const AttentionKernel *a = &w->a;
  int passes = COUNT_OF(PART_PAIRS) - first_pass(w);
  double products = PRODUCTS * passes * consumers * (a->head_dim + a->value_dim) / 128;
  double block =
      MAX(SOFTMAX_BOUND[consumers], products + (consumers == 1 ? LONE_SOFTMAX * w->parts : 0)) * a->block_n / 128;
  int64_t blocks = ceil_div(ceil_div(typical_size(a->desc->keys), a->block_n), kv_splits);
  int64_t waves = ceil_div(attention_tile_count(a, consumers * WGMMA_M) * kv_splits, a->gen->target->sm_count);
  return (double)waves * ((double)blocks * block + TILE + (kv_splits > 1 ? MERGE : 0));
}

typedef struct WgmmaCandidate {
  int consumers, kv_splits;
  double microseconds;
} WgmmaCandidate;

static const char *candidate_key(Arena *arena, const void *context, int rank) {
  const WgmmaCandidate *candidate = (const WgmmaCandidate *)context + rank;
  return arena_printf(arena, "wgmma w%d k%d", candidate->consumers, candidate->kv_splits);
}

static double candidate_cost(const void *context, int rank) {
  return 1000 * ((const WgmmaCandidate *)context)[rank].microseconds;
}

// Where tiles see different numbers of keys, many waves even out, and splitting would not help.
static int consumers_for_uneven_tiles(const AttentionKernel *a, int most) {
  int64_t sms = a->gen->target->sm_count, queries = dim_hint(a->desc->queries);
  if (queries <= WGMMA_M || attention_tile_count(a, WGMMA_M) <= sms) return 1;
  bool is_plentiful = queries >= 1024 && attention_tile_count(a, 3 * WGMMA_M) >= 4 * sms;
  return is_plentiful && !a->desc->rule.has_window && !a->desc->functions[ATTENTION_INPUT_BIAS] ? most : MIN(most, 2);
}

// Only narrow heads in half precision have the registers for a third warpgroup.
static void choose_consumers_and_splits(WgmmaAttention *w, bool reads_bias) {
  enum { MOST_CONSUMERS = 3, MOST_SPLITS = 4, MOST_SPLIT_WAVES = 4 };
  const AttentionKernel *a = &w->a;
  int most = MAX(a->head_dim, a->value_dim) <= BOX_COLUMNS && w->parts == 1 && !reads_bias ? MOST_CONSUMERS : 2;
  if (a->head_dim > MAX_HEAD_DIM && w->bias.buffer) most = 1; // for shared memory
  bool is_uneven = attention_is_triangular(a) || a->desc->rule.has_window || a->ends_blocks_at_end;
  WgmmaCandidate *ranked = NEW(a->gen->arena, WgmmaCandidate, MOST_CONSUMERS * MOST_SPLITS);
  int count = 0;
  for (int consumers = 1; consumers <= most; consumers++) {
    bool may_split = !is_uneven && attention_tile_count(a, consumers * WGMMA_M) <=
                                       MOST_SPLIT_WAVES * (int64_t)a->gen->target->sm_count;
    for (int splits = 1; splits <= (may_split ? MOST_SPLITS : 1); splits++) {
      double time = estimate_time(w, consumers, splits);
      if (is_uneven) time = estimate_time(w, 2, 1) * (1 + abs(consumers - consumers_for_uneven_tiles(a, most)) / 8.0);
      int place = count++;
      for (; place && ranked[place - 1].microseconds > time; place--) ranked[place] = ranked[place - 1];
      ranked[place] = (WgmmaCandidate){consumers, splits, time};
    }
  }
  const WgmmaCandidate *chosen =
      ranked + choose_tile(a->gen, (TileRanking){count, ranked, candidate_key, candidate_cost});
  w->consumers = chosen->consumers;
  w->kv_splits = chosen->kv_splits;
}

static void choose_tiling(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  const AttentionDesc *desc = a->desc;
  int64_t sms = a->gen->target->sm_count;
  bool reads_bias = desc->functions[ATTENTION_INPUT_BIAS] && !desc->functions[ATTENTION_INPUT_BIAS_RANGES];
  HeadStrides strides;
  if (!reads_bias || !attention_bias_matrix(a, &w->bias) || !attention_head_strides(a, &w->bias, &strides))
    w->bias.buffer = NULL;
  w->is_serial = w->parts == MAX_SPLIT_PARTS && a->value_dim > BOX_COLUMNS;
  a->block_n = choose_block_n(a, max_block_n(w, reads_bias));
  a->ends_blocks_at_end = desc->functions[ATTENTION_INPUT_KEY_END];
  choose_consumers_and_splits(w, reads_bias);
  a->block_m = w->consumers * WGMMA_M;
  a->may_pass_last_key |= w->kv_splits > 1;
  Dim tiles = dim_times(attention_tiles(a), w->kv_splits);
  w->tiles_in_a_row = attention_is_triangular(a) && dim_hint(tiles) > sms ? 2 : 1;
  w->thread_blocks = dim_min(dim_ceil_div(tiles, dim_const(w->tiles_in_a_row)), dim_const(sms));
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  // With several consumers, the producer is a whole warpgroup, so that setmaxnreg can give them its registers.
  static const int CONSUMER_REGISTERS[] = {[2] = 240, [3] = 160};
  WgmmaAttention w = {.a = *kernel, .parts = attention_parts(&kernel->desc->rule)};
  choose_tiling(&w);
  int registers = CONSUMER_REGISTERS[w.consumers];
  const char *name =
      arena_printf(gen->arena, "attention_wgmma%s_%dx%d%s", w.parts > 1 ? "_fp32" : "", w.a.block_m, w.a.block_n,
                   w.kv_splits > 1 ? arena_printf(gen->arena, "_split%d", w.kv_splits) : "");
  KirBuilder *k = w.k =
      attention_begin(&w.a, name, w.consumers * WARPGROUP_THREADS + (registers ? WARPGROUP_THREADS : WARP_SIZE), PAIR);
  gen_grid(gen, w.thread_blocks, dim_const(1), dim_const(1));
  w.tile = warp_tile_declare(&w.a, 2, w.a.block_n);
  w.kv_loads = k_variables(k, KIR_I32, 1);
  w.p = k_variables(k, KIR_I32, w.parts * w.a.block_n / QUAD);
  w.pv = w.parts == MAX_SPLIT_PARTS ? k_variables(k, KIR_F32, w.a.value_dim / 2) : w.tile.o;
  create_pipelines(&w);
  w.consumer = roles_begin_producer(k, w.consumers, registers);
  producer(&w);
  roles_begin_consumers(k, registers);
  consumer(&w);
  k_end(k);
}

const AttentionGenerator ATTENTION_WGMMA = {.accepts = accepts, .generate = generate};
