// Attention on Hopper. One thread streams keys and values; each warpgroup takes 64 queries.
//
// The tensor cores are kept busy in two ways. A warpgroup starts the scores of one block together with the values of
// the block before, and softens the former while the latter run. And warpgroups take turns at starting products.
#include "kernels/attention/attention.h"
#include "kernels/primitives/mbarrier.h"

enum { PANEL = 64, PANEL_ROW_BYTES = 128, MAX_HEAD = 128, MAX_STAGES = 4, BARRIER_ROOM = 256 };

// An operand's way from memory: a ring of stages, each a row of panels.
typedef struct Stream {
  int map, rows, panels;
  int first; // shared byte
  Dim heads_sharing;
  bool has_heads, has_batch;
  MbarrierRing full, empty;
} Stream;

typedef struct Attention {
  Scores s;
  KirBuilder *k;
  int consumers;
  Stream q, keys, values;
  Dim query_blocks, tiles, groups;
  int pairing; // tiles that a group takes in a row
  Var turn, weights;
  Val consumer;
} Attention;

typedef struct Tile {
  Val round, batch, head, first_query, blocks;
} Tile;

typedef struct HeadStrides {
  Dim offset, batch, head, sharing;
} HeadStrides;

// Grouped heads show as a division of the head's number.
static bool split_heads(const Step *step, const Matrix *matrix, HeadStrides *strides) {
  Dim head = step->body.axes[1].variable, rest;
  if (!dim_split_linear(matrix->offset, step->body.axes[0].variable, &strides->batch, &rest)) return false;
  strides->sharing = dim_const(1);
  for (int i = 0; rest.sum && i < rest.sum->count; i++) {
    const DimProduct *product = rest.sum->terms[i].product;
    for (int j = 0; j < product->count; j++)
      if (product->atoms[j]->kind == ATOM_DIV && dim_same(product->atoms[j]->a, head))
        strides->sharing = product->atoms[j]->b;
  }
  Dim shared_head = dim_index(dim_as_atom(head)->pool, step->body.axes[1].extent);
  Dim expanded = dim_add(dim_mul(shared_head, strides->sharing), dim_index(dim_as_atom(head)->pool, strides->sharing));
  if (!dim_is(strides->sharing, 1)) rest = dim_substitute(rest, 1, &head, &expanded);
  if (!dim_split_linear(rest, dim_is(strides->sharing, 1) ? head : shared_head, &strides->head, &strides->offset))
    return false;
  return !dim_has_index(strides->offset) && !dim_has_index(strides->batch) && dim_low(strides->batch) >= 0 &&
         dim_low(strides->head) >= 0;
}

// Small problems finish sooner when they are cut finer than 64 queries.
bool warpgroup_attention_fits(const Scores *s) {
  const Step *step = s->step;
  const Axis *axes = step->body.axes;
  int64_t tiles = dim_hint(axes[0].extent) * dim_hint(axes[1].extent) * ceil_div(dim_hint(axes[2].extent), WGMMA_M);
  if (!target_has_tma_wgmma(s->gen->target) || MAX(s->depth, s->width) > MAX_HEAD) return false;
  if (tiles < s->gen->target->sm_count / 2 || dim_hint(axes[2].extent) <= WGMMA_M / 2) return false;
  HeadStrides strides;
  return split_heads(step, &step->attention.q, &strides) && split_heads(step, &step->attention.k, &strides) &&
         split_heads(step, &step->attention.v, &strides);
}

static int panels_of(int elements) { return (int)ceil_div(elements, PANEL); }
static int stage_bytes(const Stream *stream) { return stream->panels * stream->rows * PANEL_ROW_BYTES; }

static Stream stream_create(const Attention *a, const Matrix *matrix, Dim length, int elements, int rows, int stages) {
  const Axis *axes = a->s.step->body.axes;
  HeadStrides strides;
  split_heads(a->s.step, matrix, &strides);
  Stream stream = {.rows = rows,
                   .panels = panels_of(elements),
                   .heads_sharing = strides.sharing,
                   .has_heads = !dim_is(strides.head, 0),
                   .has_batch = !dim_is(strides.batch, 0)};
  Dim row_bytes = dim_times(matrix->row_stride, 2), one = dim_const(1);
  LaunchMap launch = {.sizes = {dim_const(elements), length,
                                stream.has_heads ? dim_ceil_div(axes[1].extent, strides.sharing) : one,
                                stream.has_batch ? axes[0].extent : one},
                      .stride_bytes = {[1] = row_bytes,
                                       stream.has_heads ? dim_times(strides.head, 2) : row_bytes,
                                       stream.has_batch ? dim_times(strides.batch, 2) : row_bytes}};
  KirTensorMap code = {.rank = 4, .box = {PANEL, rows, 1, 1}, .swizzle_bytes = PANEL_ROW_BYTES};
  stream.map = gen_tensor_map(a->s.gen, matrix->buffer, strides.offset, code, launch);
  stream.first = k_shared(a->k, stages * stage_bytes(&stream), 1024);
  stream.full.count = stages;
  return stream;
}

static Val stage_of(const Attention *a, const Stream *stream, Val turn) {
  return k_plus(a->k, k_times(a->k, k_modulo(a->k, turn, stream->full.count), stage_bytes(stream)), stream->first);
}

static void stream_load(const Attention *a, const Stream *stream, const Tile *tile, Val first_row, Val turn) {
  KirBuilder *k = a->k;
  Val head =
      stream->has_heads ? k_binary(k, KIR_UDIV, tile->head, gen_size(a->s.gen, stream->heads_sharing)) : k_int(k, 0);
  mbarrier_wait_previous(&stream->empty, turn);
  mbarrier_expect_tx(&stream->full, turn, stage_bytes(stream));
  for (int panel = 0; panel < stream->panels; panel++) {
    Val to = k_plus(k, stage_of(a, stream, turn), (int64_t)panel * stream->rows * PANEL_ROW_BYTES);
    k_tma_load(k, (TmaLoad){.map = stream->map,
                            .tile = to,
                            .barrier = mbarrier_of(&stream->full, turn),
                            .coordinates = {k_int(k, (int64_t)panel * PANEL), first_row, head,
                                            stream->has_batch ? tile->batch : k_int(k, 0)}});
  }
}

// Opens a loop and a branch over the group's tiles. A head's tiles alternate between its last and first queries, so
// that under a causal mask every two neighbours hold the same work.
static Tile begin_tiles(const Attention *a) {
  KirBuilder *k = a->k;
  Gen *gen = a->s.gen;
  const Axis *axes = gen->step->body.axes;
  Dim rounds = dim_times(dim_ceil_div(a->tiles, dim_times(a->groups, a->pairing)), a->pairing);
  k_set(k, a->turn, k_int(k, 0));
  Tile tile = {.round = k_for(k, k_int(k, 0), gen_size(gen, rounds), k_int(k, 1))};
  Val run = k_add(k, k_mul(k, k_over(k, tile.round, a->pairing), gen_size(gen, a->groups)), k_group(k, 0));
  Val number = k_add(k, k_times(k, run, a->pairing), k_modulo(k, tile.round, a->pairing)), at[3];
  k_if(k, gen_below(gen, number, a->tiles, 0));
  gen_unflatten(gen, number, 3, (Dim[]){axes[0].extent, axes[1].extent, a->query_blocks}, at);
  Val early = k_over(k, at[2], 2), late = k_sub(k, gen_size(gen, dim_plus(a->query_blocks, -1)), early);
  tile.batch = at[0];
  tile.head = at[1];
  tile.first_query =
      k_times(k, k_select(k, k_with(k, KIR_EQ, k_modulo(k, at[2], 2), 0), late, early), a->s.block_queries);
  tile.blocks = scores_block_count(&a->s, tile.first_query);
  return tile;
}

static void end_tiles(const Attention *a, const Tile *tile, Val first_turn) {
  k_set(a->k, a->turn, k_add(a->k, first_turn, tile->blocks));
  k_end(a->k);
  k_end(a->k);
}

static void produce(const Attention *a) {
  KirBuilder *k = a->k;
  k_do(k, KIR_LAUNCH_WAIT);
  Tile tile = begin_tiles(a);
  Val first_turn = k_get(k, a->turn);
  stream_load(a, &a->keys, &tile, k_int(k, 0), first_turn);
  stream_load(a, &a->q, &tile, tile.first_query, tile.round);
  Val block = k_for(k, k_int(k, 0), tile.blocks, k_int(k, 1)), next = k_plus(k, block, 1);
  k_if(k, k_binary(k, KIR_LT, next, tile.blocks));
  stream_load(a, &a->keys, &tile, k_times(k, next, a->s.keys), k_add(k, first_turn, next));
  k_end(k);
  stream_load(a, &a->values, &tile, k_times(k, block, a->s.keys), k_add(k, first_turn, block));
  k_end(k);
  end_tiles(a, &tile, first_turn);
}

// Named barrier 1 + w gives warpgroup w its turn.
static void await_turn(const Attention *a) {
  if (a->consumers > 1) k_named_barrier_sync(a->k, k_plus(a->k, a->consumer, 1), 2 * WARPGROUP_THREADS);
}

static void pass_turn(const Attention *a) {
  KirBuilder *k = a->k;
  Val next = k_select(k, k_with(k, KIR_EQ, a->consumer, a->consumers - 1), k_int(k, 1), k_plus(k, a->consumer, 2));
  if (a->consumers > 1) k_named_barrier_arrive(k, next, 2 * WARPGROUP_THREADS);
}

static void start_scores(const Attention *a, const Tile *tile, Val turn) {
  KirBuilder *k = a->k;
  Val queries = k_add(k, stage_of(a, &a->q, tile->round), k_times(k, a->consumer, (int64_t)WGMMA_M * PANEL_ROW_BYTES));
  k_do(k, KIR_WGMMA_FENCE);
  for (int done = 0; done < a->s.depth; done += 16) {
    int panel = done / PANEL * PANEL_ROW_BYTES, along = done % PANEL * 2;
    k_wgmma(k, (Wgmma){.accumulators = a->s.scores,
                       .type = a->s.type,
                       .n = a->s.keys,
                       .a_tile = k_plus(k, queries, panel * a->q.rows + along),
                       .b_tile = k_plus(k, stage_of(a, &a->keys, turn), panel * a->keys.rows + along),
                       .overwrites = done == 0});
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

static void start_values(const Attention *a, Val turn) {
  KirBuilder *k = a->k;
  Val words[MAX_SCORE_COLUMNS] = {0};
  mbarrier_wait(&a->values.full, turn);
  for (int i = 0; i < a->s.keys / 4; i++) words[i] = k_get(k, a->weights + i);
  k_do(k, KIR_WGMMA_FENCE);
  for (int i = 0; i < a->s.keys / 4; i += 4) {
    Val tile = k_plus(k, stage_of(a, &a->values, turn), (int64_t)i * 4 * PANEL_ROW_BYTES);
    k_wgmma(k, (Wgmma){.accumulators = a->s.outputs,
                       .type = a->s.type,
                       .n = a->s.width,
                       .a_registers = words + i,
                       .b_tile = tile,
                       .b_is_transposed = true,
                       .b_leading_bytes = a->values.rows * PANEL_ROW_BYTES});
  }
  k_do(k, KIR_WGMMA_COMMIT);
}

static void await_products(const Attention *a, int pending) { k_wgmma_wait(a->k, pending); }

// Leaves the block's weights ready. For any but the first block, also adds the values of the one before.
static void take_block(const Attention *a, const Tile *tile, Val block, Val turn, bool is_first) {
  KirBuilder *k = a->k;
  const Scores *s = &a->s;
  Val first_key = k_times(k, block, s->keys), shrink[MAX_SCORE_ROWS];
  int mark = s->bias ? evaluator_mark(s->bias) : 0;
  scores_preload_bias(s, first_key);
  if (is_first) mbarrier_wait(&a->q.full, tile->round);
  mbarrier_wait(&a->keys.full, turn);
  await_turn(a);
  start_scores(a, tile, turn);
  if (!is_first) start_values(a, k_plus(k, turn, -1));
  pass_turn(a);
  await_products(a, !is_first);
  mbarrier_release(&a->keys.empty, turn, 0);
  scores_soften(s, first_key, shrink);
  if (!is_first) {
    k_do(k, KIR_SCHEDULE_FENCE);
    await_products(a, 0);
    mbarrier_release(&a->values.empty, k_plus(k, turn, -1), 0);
    scores_shrink_outputs(s, shrink);
  }
  for (int step = 0; step < s->keys / 16; step++) {
    Val words[4];
    scores_pack(s, 0, step, words);
    for (int i = 0; i < 4; i++) k_set(k, a->weights + 4 * step + i, words[i]);
  }
  if (s->bias) evaluator_forget(s->bias, mark);
}

static void consume(Attention *a) {
  KirBuilder *k = a->k;
  k_if(k, k_with(k, KIR_EQ, a->consumer, a->consumers - 1));
  pass_turn(a);
  k_end(k);
  gen_await_inputs(a->s.gen);
  gen_report_clock(a->s.gen);
  Tile tile = begin_tiles(a);
  Val first_turn = k_get(k, a->turn), last_turn = k_plus(k, k_add(k, first_turn, tile.blocks), -1);
  scores_start(&a->s, tile.batch, tile.head,
               k_add(k, tile.first_query, k_times(k, k_over(k, k_thread(k), WARP_SIZE), 16)));
  take_block(a, &tile, k_int(k, 0), first_turn, true);
  if (dim_high(a->s.step->attention.keys) > a->s.keys) {
    Val block = k_for(k, k_int(k, 1), tile.blocks, k_int(k, 1));
    take_block(a, &tile, block, k_add(k, first_turn, block), false);
    k_end(k);
  }
  mbarrier_release(&a->q.empty, tile.round, 0);
  start_values(a, last_turn);
  await_products(a, 0);
  mbarrier_release(&a->values.empty, last_turn, 0);
  scores_finish(&a->s);
  end_tiles(a, &tile, first_turn);
  k_if(k, k_with(k, KIR_EQ, a->consumer, 0));
  await_turn(a);
  k_end(k);
}

static void choose_blocks(Attention *a) {
  Scores *s = &a->s;
  const Axis *axes = s->step->body.axes;
  int64_t units = s->gen->target->sm_count, queries = dim_hint(axes[2].extent);
  Dim heads = dim_mul(axes[0].extent, axes[1].extent);
  bool has_bias = s->step->attention.bias, is_narrow = s->width <= PANEL && s->depth <= PANEL;
  a->consumers = queries <= WGMMA_M || dim_hint(heads) * ceil_div(queries, WGMMA_M) <= units ? 1 : 2;
  // Narrow heads spend longer softening than multiplying, so a third warpgroup has room.
  if (is_narrow && !has_bias && queries >= 1024 && dim_hint(heads) * queries >= 4 * units * 3 * WGMMA_M)
    a->consumers = 3;
  s->rows = 2;
  s->block_queries = a->consumers * WGMMA_M;
  s->block_keys = s->keys = (has_bias && !is_narrow) || typical_size(s->step->attention.keys) <= 64 ? 64 : 128;
  a->query_blocks = dim_ceil_div(axes[2].extent, dim_const(s->block_queries));
  a->tiles = dim_mul(heads, a->query_blocks);
  a->pairing = s->step->attention.rule.causal && dim_hint(a->tiles) > units ? 2 : 1;
  a->groups = dim_min(dim_ceil_div(a->tiles, dim_const(a->pairing)), dim_const(units));
}

static void create_streams(Attention *a) {
  const Scores *s = &a->s;
  const Step *step = s->step;
  int query_bytes = panels_of(s->depth) * s->block_queries * PANEL_ROW_BYTES;
  int block_bytes = (panels_of(s->depth) + panels_of(s->width)) * s->keys * PANEL_ROW_BYTES;
  int stages = MIN((s->gen->target->group_shared_bytes - BARRIER_ROOM - 2 * query_bytes) / block_bytes, MAX_STAGES);
  if (dim_hint(a->tiles) <= s->gen->target->sm_count) stages = 2;
  a->q = stream_create(a, &step->attention.q, step->body.axes[2].extent, s->stored_depth, s->block_queries, 2);
  a->keys = stream_create(a, &step->attention.k, step->attention.keys, s->stored_depth, s->keys, stages);
  a->values = stream_create(a, &step->attention.v, step->attention.keys, s->stored_width, s->keys, stages);

  Stream *streams[] = {&a->q, &a->keys, &a->values};
  k_if(a->k, k_with(a->k, KIR_EQ, k_thread(a->k), (int64_t)a->consumers * WARPGROUP_THREADS));
  for (int i = 0; i < COUNT_OF(streams); i++) {
    k_tma_prefetch(a->k, streams[i]->map);
    streams[i]->full = mbarrier_ring_declare(a->k, streams[i]->full.count);
    streams[i]->empty = mbarrier_ring_declare(a->k, streams[i]->full.count);
    mbarrier_ring_init(&streams[i]->full, 1);
    mbarrier_ring_init(&streams[i]->empty, a->consumers * WARPGROUP_THREADS / WARP_SIZE);
  }
  k_do(a->k, KIR_ASYNC_FENCE);
  k_end(a->k);
  k_do(a->k, KIR_BARRIER);
}

void generate_warpgroup_attention(Scores scores) {
  static const int CONSUMER_REGISTERS[] = {[2] = 232, [3] = 160};
  Gen *gen = scores.gen;
  Attention a = {.s = scores};
  choose_blocks(&a);
  int registers = CONSUMER_REGISTERS[a.consumers];
  const char *name = arena_printf(gen->arena, "attention_wgmma_%dx%d", a.s.block_queries, a.s.keys);
  KirBuilder *k = a.k =
      gen_begin(gen, name, a.consumers * WARPGROUP_THREADS + (registers ? WARPGROUP_THREADS : WARP_SIZE));
  gen_grid(gen, a.groups, dim_const(1), dim_const(1));
  scores_declare(&a.s);
  a.turn = k_variables(k, KIR_I32, 1);
  a.weights = k_variables(k, KIR_I32, a.s.keys / 4);
  create_streams(&a);
  a.consumer = roles_begin_producer(k, a.consumers, registers);
  produce(&a);
  roles_begin_consumers(k, registers);
  consume(&a);
  k_end(k);
}
