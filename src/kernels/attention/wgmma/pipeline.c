// The TMA pipelines of attention on wgmma, and its producer.
#include "kernels/attention/wgmma/wgmma.h"

// ---- TMA pipelines

// Stages take tiles of rows x columns from a matrix of `all_rows` x `all_columns`.
typedef struct TileSource {
  const Matrix *matrix;
  Dim all_rows, all_columns;
  int rows, columns;
  bool is_split;
} TileSource;

static TileSource operand_source(const WgmmaAttention *w, const AttentionOperand *operand, int rows) {
  return (TileSource){operand->matrix,  operand->rows, dim_const(operand->columns), rows,
                      operand->columns, w->is_float32};
}

// All that does not depend on the number of stages.
static TmaPipeline pipeline_layout(const TileSource *source) {
  int box_columns = PANEL_ROW_BYTES / dtype_size(source->matrix->buffer->type);
  int boxes = (int)ceil_div(source->columns, box_columns);
  return (TmaPipeline){.last_columns = source->is_split ? 0 : source->columns % box_columns,
                       .rows = source->rows,
                       .columns = source->columns,
                       .panels = (int)round_up(boxes, source->is_split ? 2 : 1),
                       .boxes = boxes,
                       .box_columns = box_columns};
}

static bool has_whole_box(const TmaPipeline *pipeline) { return pipeline->boxes > 1 || !pipeline->last_columns; }

static void pipeline_create(const WgmmaAttention *w, TmaPipeline *pipeline, const TileSource *source) {
  HeadBox box = {source->rows, pipeline->box_columns, PANEL_ROW_BYTES, .keeps_float32 = true};
  if (has_whole_box(pipeline))
    pipeline->map = head_map_create(&w->a, source->matrix, source->all_rows, source->all_columns, box);
  box.columns = pipeline->last_columns;
  if (box.columns)
    pipeline->last_map = head_map_create(&w->a, source->matrix, source->all_rows, source->all_columns, box);
  pipeline->first_byte = k_shared(w->k, pipeline->stages * stage_bytes(pipeline), PANEL_ALIGNMENT);
}

static int powers_bytes(const TmaPipeline *pipeline, int stages) {
  return stages * pipeline->powers * (int)sizeof(float);
}

// A bias that most key blocks lack takes one stage, unless there is room to spare.
static void choose_stages(WgmmaAttention *w) {
  const Target *target = w->a.gen->target;
  int share = MIN(target->group_shared_bytes, target->sm_shared_bytes / w->residents - target->reserved_shared_bytes);
  int room = share - MBARRIER_RESERVE_BYTES - wgmma_attention_partials_bytes(w) - powers_bytes(&w->q, 2) -
             powers_bytes(&w->keys, MAX_STAGES) - powers_bytes(&w->values, MAX_STAGES);
  int q_bytes = stage_bytes(&w->q), block_bytes = stage_bytes(&w->keys) + stage_bytes(&w->values);
  int bias_bytes = stage_bytes(&w->biases), shares = w->key_shares;
  if (w->a.desc->functions[ATTENTION_INPUT_BIAS_RANGES]) {
    w->biases.stages = 2 * (q_bytes + bias_bytes) + 3 * block_bytes <= room ? 2 : 1;
    room -= w->biases.stages * bias_bytes;
  } else {
    block_bytes += bias_bytes;
  }
  w->q.stages = 2 * (q_bytes + block_bytes) <= room ? 2 : 1;
  room -= w->q.stages * q_bytes;
  int most = dim_hint(attention_tiles(&w->a)) * w->kv_splits <= target->sm_count && !w->is_float32 ? 2 : MAX_STAGES;
  w->keys.stages = w->values.stages = MIN(room / block_bytes, most);
  if (!w->biases.stages) w->biases.stages = w->keys.stages;
  if (shares > 1) { // each stage then belongs to one warpgroup, which holds V for longer than K
    w->keys.stages = 2 * shares * block_bytes <= room ? 2 * shares : shares;
    w->values.stages = 2 * shares;
  }
}

// Q K' takes 16 columns at a time, so it may read 8 that TMA does not write.
static void zero_padding(const WgmmaAttention *w, const TmaPipeline *pipeline) {
  KirBuilder *k = w->k;
  if (pipeline->last_columns % MMA_K == 0) return;
  Val zero = k_int(k, 0);
  Val row =
      k_for(k, k_thread(k), k_int(k, (int64_t)pipeline->stages * pipeline->rows), k_int(k, kir_kernel(k)->threads));
  Val stage = stage_byte(k, pipeline, k_over(k, row, pipeline->rows));
  Val in_panel =
      k_add(k, k_times(k, k_modulo(k, row, pipeline->rows), PANEL_ROW_BYTES),
            k_with(k, KIR_XOR, k_times(k, k_modulo(k, row, 8), VECTOR_BYTES), (int64_t)pipeline->last_columns * 2));
  Val byte = k_plus(k, k_add(k, stage, in_panel), (int64_t)(pipeline->panels - 1) * pipeline->rows * PANEL_ROW_BYTES);
  k_store(k, k_shared_at(byte), VECTOR_BYTES, (Val[]){zero, zero, zero, zero}, 0);
  k_end(k);
  k_do(k, KIR_ASYNC_FENCE);
}

static void pipeline_init_barriers(const WgmmaAttention *w, TmaPipeline *pipeline) {
  KirBuilder *k = w->k;
  if (has_whole_box(pipeline)) k_tma_prefetch(k, pipeline->map.map);
  if (pipeline->last_columns) k_tma_prefetch(k, pipeline->last_map.map);
  pipeline->full = pipeline->landed = mbarrier_ring_declare(k, pipeline->stages);
  pipeline->empty = mbarrier_ring_declare(k, pipeline->stages);
  mbarrier_ring_init(&pipeline->landed, 1);
  mbarrier_ring_init(&pipeline->empty,
                     w->consumers / (pipeline == &w->q ? 1 : w->key_shares) * WARPGROUP_THREADS / WARP_SIZE);
  if (!pipeline->powers) return;
  pipeline->full = mbarrier_ring_declare(k, pipeline->stages);
  mbarrier_ring_init(&pipeline->full, w->splitting_warps);
}

void wgmma_attention_create_pipelines(WgmmaAttention *w) {
  const AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  TmaPipeline *pipelines[] = {&w->q, &w->keys, &w->values, &w->biases};
  TileSource sources[] = {operand_source(w, &a->query, a->block_m),
                          operand_source(w, &a->key, a->block_n),
                          operand_source(w, &a->value, a->block_n),
                          {&w->bias, a->desc->queries, a->desc->keys, a->block_m, a->block_n, false}};
  int count = COUNT_OF(pipelines) - !w->bias.buffer;
  for (int i = 0; i < count; i++) {
    *pipelines[i] = pipeline_layout(&sources[i]);
    if (sources[i].is_split)
      pipelines[i]->powers =
          pipelines[i] == &w->values ? sources[i].rows + sources[i].rows / 4 : sources[i].rows / RUN_ROWS;
  }
  choose_stages(w);
  for (int i = 0; i < count; i++) pipeline_create(w, pipelines[i], &sources[i]);
  for (int i = 0; i < count && pipelines[i]->powers; i++)
    pipelines[i]->powers_byte = k_shared(k, powers_bytes(pipelines[i], pipelines[i]->stages), VECTOR_BYTES);
  if (w->key_shares > 1) w->partials_byte = k_shared(k, wgmma_attention_partials_bytes(w), VECTOR_BYTES);
  scheduler_declare(w);
  zero_padding(w, &w->q);
  zero_padding(w, &w->keys);

  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)w->consumers * WARPGROUP_THREADS));
  scheduler_init_barriers(w);
  for (int i = 0; i < count; i++) pipeline_init_barriers(w, pipelines[i]);
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_do(k, KIR_BARRIER);
}

// Waits until the consumers have released the stage, and starts to load rows of the head in hand into it.
static void pipeline_load(const WgmmaAttention *w, const TmaPipeline *pipeline, Val first_row, Val first_column,
                          Val load) {
  KirBuilder *k = w->k;
  mbarrier_wait_previous(&pipeline->empty, load);
  int unused_columns = pipeline->last_columns ? pipeline->box_columns - pipeline->last_columns : 0;
  mbarrier_expect_tx(&pipeline->landed, load,
                     (pipeline->boxes * pipeline->box_columns - unused_columns) *
                         (PANEL_ROW_BYTES / pipeline->box_columns) * pipeline->rows);
  for (int panel = 0; panel < pipeline->boxes; panel++) {
    Val to = k_plus(k, stage_byte(k, pipeline, load), (int64_t)panel * pipeline->rows * PANEL_ROW_BYTES);
    int offset = panel * pipeline->box_columns;
    const HeadMap *map = unused_columns && panel == pipeline->panels - 1 ? &pipeline->last_map : &pipeline->map;
    head_map_load(&w->a, map, first_row, k_plus(k, first_column, offset), to, mbarrier_of(&pipeline->landed, load));
  }
}

Val wgmma_attention_begin_bias(const WgmmaAttention *w, Val first_key) {
  KirBuilder *k = w->k;
  if (w->a.unbiased.start) k_if(k, attention_any_biased(&w->a, first_key, w->a.block_n));
  Val load = k_get(k, w->bias_loads);
  k_set(k, w->bias_loads, k_plus(k, load, 1));
  return load;
}

// ---- The producer

// Loads a stage, or if `splitter` gives a thread of the spare warps, splits it.
static void fill_stage(const WgmmaAttention *w, const TmaPipeline *pipeline, Val first_row, Val load, Val splitter) {
  if (splitter)
    float32_split_stage(w, pipeline, load, splitter);
  else
    pipeline_load(w, pipeline, first_row, k_int(w->k, 0), load);
}

// Fills what the scores of a key block need.
static void fill_keys(const WgmmaAttention *w, const WorkTile *work, Val block, Val splitter) {
  Val first_key = attention_block_start(&w->a, block), load = k_add(w->k, work->first_kv_load, block);
  fill_stage(w, &w->keys, first_key, load, splitter);
  if (!w->bias.buffer || splitter) return;
  pipeline_load(w, &w->biases, w->a.first_query, first_key, wgmma_attention_begin_bias(w, first_key));
  if (w->a.unbiased.start) k_end(w->k);
}

static void fill_values(const WgmmaAttention *w, const WorkTile *work, Val block, Val splitter) {
  fill_stage(w, &w->values, attention_block_start(&w->a, block), k_add(w->k, work->first_kv_load, block), splitter);
}

// The stages are filled in the order in which the consumers need them. In halves, K runs one block ahead for each
// share. In float32, the softmax needs the scales of V.
static void fill_stages(WgmmaAttention *w, Val splitter) {
  KirBuilder *k = w->k;
  k_do(k, KIR_LAUNCH_WAIT);
  WorkTile work = scheduler_begin(w);
  if (w->dealt_waves) stream_decide_start(w, &work);
  fill_keys(w, &work, k_int(k, 0), splitter);
  fill_stage(w, &w->q, w->a.first_query, work.q_load, splitter);
  for (int share = 1; share < w->key_shares; share++) fill_keys(w, &work, k_int(k, share), splitter);
  Val block = k_for(k, k_int(k, 0), work.blocks, k_int(k, 1)), next = k_plus(k, block, w->key_shares);
  if (w->is_float32) fill_values(w, &work, block, splitter);
  k_if(k, k_binary(k, KIR_LT, next, work.blocks));
  fill_keys(w, &work, next, splitter);
  k_end(k);
  if (!w->is_float32) fill_values(w, &work, block, splitter);
  k_end(k);
  scheduler_end(w, &work, !splitter);
}

void wgmma_attention_produce(WgmmaAttention *w) {
  KirBuilder *k = w->k;
  fill_stages(w, 0);
  if (w->is_float32) {
    fill_stages(w, roles_begin_spare_warps(k, w->consumers));
  } else if (w->dealt_waves) {
    roles_begin_second_producer(k, w->consumers);
    k_do(k, KIR_LAUNCH_WAIT);
    WorkTile work = scheduler_begin(w);
    stream_publish(w, &work);
    scheduler_end(w, &work, false);
  }
}
