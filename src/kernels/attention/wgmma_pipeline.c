// The TMA pipelines of attention on wgmma, its persistent tile scheduler, and its producer.
#include "kernels/attention/wgmma.h"

// ---- TMA pipelines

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

static void pipeline_create(const WgmmaAttention *w, TmaPipeline *pipeline, const TileSource *source, int stages) {
  pipeline->stages = stages;
  pipeline->map =
      head_map_create(&w->a, source->matrix, source->all_rows, dim_times(source->all_columns, source->parts),
                      (HeadBox){source->rows, pipeline->box_columns, PANEL_ROW_BYTES});
  pipeline->first_byte = k_shared(w->k, stages * stage_bytes(pipeline), PANEL_ALIGNMENT);
}

void wgmma_attention_create_pipelines(WgmmaAttention *w) {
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
  int room = target->group_shared_bytes - MBARRIER_RESERVE_BYTES - wgmma_attention_partials_bytes(w),
      q_bytes = stage_bytes(&w->q);
  int q_stages = 2 * (q_bytes + block_bytes) <= room ? 2 : 1;
  int most = dim_hint(attention_tiles(a)) * w->kv_splits <= target->sm_count ? 2 : MAX_STAGES;
  int stages = MIN((room - q_stages * q_bytes) / block_bytes, most);
  int ring_stages[] = {q_stages, stages, stages, stages}, shares = w->key_shares;
  if (shares > 1) { // each stage then belongs to one warpgroup, which holds V for longer than K
    ring_stages[1] = q_stages * q_bytes + 2 * shares * block_bytes <= room ? 2 * shares : shares;
    ring_stages[2] = 2 * shares;
  }
  for (int i = 0; i < count; i++) pipeline_create(w, pipelines[i], &sources[i], ring_stages[i]);
  if (shares > 1) w->partials_byte = k_shared(k, wgmma_attention_partials_bytes(w), VECTOR_BYTES);

  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)w->consumers * WARPGROUP_THREADS));
  for (int i = 0; i < count; i++) {
    TmaPipeline *pipeline = pipelines[i];
    k_tma_prefetch(k, pipeline->map.map);
    pipeline->full = mbarrier_ring_declare(k, pipeline->stages);
    pipeline->empty = mbarrier_ring_declare(k, pipeline->stages);
    mbarrier_ring_init(&pipeline->full, 1);
    mbarrier_ring_init(&pipeline->empty, w->consumers / (i ? shares : 1) * WARPGROUP_THREADS / WARP_SIZE);
  }
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_do(k, KIR_BARRIER);
}

// Waits until the consumers have released the stage, and starts to load rows of the head in hand into it.
static void pipeline_load(const WgmmaAttention *w, const TmaPipeline *pipeline, Val first_row, Val first_column,
                          Val load) {
  KirBuilder *k = w->k;
  mbarrier_wait_previous(&pipeline->empty, load);
  mbarrier_expect_tx(&pipeline->full, load, stage_bytes(pipeline));
  for (int panel = 0; panel < pipeline->parts * pipeline->panels; panel++) {
    Val to = k_plus(k, stage_byte(k, pipeline, load), (int64_t)panel * pipeline->rows * PANEL_ROW_BYTES);
    int offset = panel / pipeline->panels * pipeline->columns + panel % pipeline->panels * pipeline->box_columns;
    head_map_load(&w->a, &pipeline->map, first_row, k_plus(k, first_column, offset), to,
                  mbarrier_of(&pipeline->full, load));
  }
}

// ---- The persistent tile scheduler, which the producer and the consumers each run

// Opens a loop and a branch over the thread block's tiles, up to wgmma_attention_end_tiles, and sets the tile in hand.
// A head's tiles are numbered last, first, last but one, and so on, so that under a causal mask all pairs hold equal
// work.
WorkTile wgmma_attention_begin_tiles(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Gen *gen = a->gen;
  int in_a_row = w->tiles_in_a_row;
  Dim tiles = wgmma_attention_turns(w), tiles_per_head = attention_tiles_per_head(a);
  Dim iterations = dim_times(dim_ceil_div(tiles, dim_times(w->thread_blocks, in_a_row)), in_a_row);
  k_set(k, w->kv_loads, k_int(k, 0));
  Val iteration = k_for(k, k_int(k, 0), gen_size(gen, iterations), k_int(k, 1));
  Val run = k_add(k, k_mul(k, k_over(k, iteration, in_a_row), gen_size(gen, w->thread_blocks)), k_group(k, 0));
  Val number = k_add(k, k_times(k, run, in_a_row), k_modulo(k, iteration, in_a_row)), at[3];
  k_if(k, gen_below(gen, number, tiles, 0));
  WorkTile work = {.q_load = iteration};
  if (w->kv_splits > 1) {
    Val whole = gen_size(gen, w->whole_tiles), turn = k_with(k, KIR_MAX, k_sub(k, number, whole), 0);
    work.is_split = k_binary(k, KIR_LE, whole, number);
    work.number = k_over(k, turn, w->kv_splits);
    work.split = k_modulo(k, turn, w->kv_splits);
    number = k_select(k, work.is_split, k_add(k, whole, work.number), number);
  }
  gen_unflatten(gen, number, 3, (Dim[]){a->desc->batch, a->desc->heads, tiles_per_head}, at);
  Val early = k_over(k, at[2], 2), late = k_sub(k, gen_size(gen, dim_plus(tiles_per_head, -1)), early);
  a->batch = at[0];
  a->head = at[1];
  a->first_query = k_times(k, k_select(k, k_with(k, KIR_EQ, k_modulo(k, at[2], 2), 0), late, early), a->block_m);
  attention_find_keys(a);
  work.blocks = k_times(k, k_over(k, k_plus(k, a->key_blocks, w->key_shares - 1), w->key_shares), w->key_shares);
  if (w->kv_splits == 1) return work;
  work.blocks =
      k_select(k, work.is_split, k_over(k, k_plus(k, work.blocks, w->kv_splits - 1), w->kv_splits), work.blocks);
  a->first_key = attention_block_start(a, k_mul(k, work.split, work.blocks));
  return work;
}

void wgmma_attention_end_tiles(const WgmmaAttention *w, const WorkTile *work, Val first_load) {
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

// K and V are loaded in the order in which the consumers need them. Unless those are serial, K runs one block ahead
// for each share.
void wgmma_attention_produce(WgmmaAttention *w) {
  KirBuilder *k = w->k;
  k_do(k, KIR_LAUNCH_WAIT);
  WorkTile work = wgmma_attention_begin_tiles(w);
  Val first_load = k_get(k, w->kv_loads);
  load_keys(w, k_int(k, 0), first_load);
  pipeline_load(w, &w->q, w->a.first_query, k_int(k, 0), work.q_load);
  for (int share = 1; share < w->key_shares; share++) load_keys(w, k_int(k, share), first_load);
  Val block = k_for(k, k_int(k, 0), work.blocks, k_int(k, 1)), next = k_plus(k, block, w->key_shares);
  if (w->is_serial) load_values(w, block, first_load);
  k_if(k, k_binary(k, KIR_LT, next, work.blocks));
  load_keys(w, next, first_load);
  k_end(k);
  if (!w->is_serial) load_values(w, block, first_load);
  k_end(k);
  wgmma_attention_end_tiles(w, &work, first_load);
}
