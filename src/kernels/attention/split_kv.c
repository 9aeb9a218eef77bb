// Chooses the KV splits of the portable generators, and merges partial rows. split_kv.h describes the scheme.
#include "kernels/attention/split_kv.h"

#include "target/attention_limits.h"

enum { MAX_SPLITS = 16, MIN_SPLIT_KEYS = 256, MAX_MERGED_VECTORS = 48, WORKGROUPS_PER_SM = 3 };
enum { TYPICAL_CACHE_KEYS = 2048 };

bool attention_is_decoding(const AttentionKernel *a) {
  return a->gen->plan->sizes_change_each_run && dim_hint(a->desc->queries) <= MAX_DECODING_QUERIES &&
         !dim_is_const(a->desc->keys);
}

static int choose_splits(const SplitKv *split) {
  const AttentionKernel *a = split->a;
  const Target *target = a->gen->target;
  int64_t keys = MAX(dim_hint(a->desc->keys), attention_is_decoding(a) ? TYPICAL_CACHE_KEYS : 0);
  // FMA workgroups run for longer, so more of them pay for a merge.
  int per_sm = WORKGROUPS_PER_SM * (attention_uses_fma(target, a->gen->plan->precision, a->value.type) ? 2 : 1);
  int64_t to_fill_gpu = (int64_t)per_sm * target->sm_count / attention_tile_count(a, a->block_m);
  int by_registers = MAX_MERGED_VECTORS / (split_kv_output_vectors(split) + 1);
  int64_t most = MIN(MIN(to_fill_gpu, keys / MIN_SPLIT_KEYS), MIN(MAX_SPLITS, by_registers));
  return keys > LONG_KEYS ? (int)MAX(most, 1) : 1;
}

static int row_floats(const SplitKv *split) { return split_kv_row_floats(split->a); }

SplitKv split_kv_create(const AttentionKernel *a) { return split_kv_with_splits(a, 0); }

SplitKv split_kv_with_splits(const AttentionKernel *a, int splits) {
  KirBuilder *k = a->k;
  SplitKv split = {.a = a, .row_threads = kir_kernel(k)->threads / a->block_m};
  split.row = k_over(k, k_thread(k), split.row_threads);
  split.row_lane = k_modulo(k, k_thread(k), split.row_threads);
  split.splits = splits ? splits : choose_splits(&split);
  split.query = attention_row_point(a, split.row);
  if (split.splits == 1) return split;
  a->gen->launch.grid[1] = dim_const(split.splits);
  gen_reserve_split_reduction(a->gen, attention_tiles(a), (int64_t)split.splits * a->block_m * row_floats(&split) * 4);
  return split;
}

Val split_kv_index(const SplitKv *split) { return split->splits > 1 ? k_group(split->a->k, 1) : k_int(split->a->k, 0); }

Val split_kv_vector(const SplitKv *split, int i) {
  return k_plus(split->a->k, split->row_lane, (int64_t)i * split->row_threads);
}

int split_kv_output_vectors(const SplitKv *split) {
  return (int)ceil_div(split->a->value_dim / FLOAT4, split->row_threads);
}

Val split_kv_has_output(const SplitKv *split, int i) {
  const AttentionKernel *a = split->a;
  return gen_below(a->gen, split_kv_vector(split, i), dim_const(a->value_dim / FLOAT4), split->row_threads);
}

void split_kv_store_row(const SplitKv *split, const PartialRow *row) {
  const AttentionKernel *a = split->a;
  Evaluator *epilogue = evaluator_create(a->gen, &a->gen->step->body, FLOAT4);
  Val denominator = softmax_denominator(a, split->query.at[ATTENTION_AXIS_QUERY], row->stats);
  for (int i = 0; i < split_kv_output_vectors(split); i++) {
    Point point = split->query;
    point.at[ATTENTION_AXIS_VALUE] = split_kv_vector(split, i);
    point.inside[ATTENTION_AXIS_VALUE] = split_kv_has_output(split, i);
    attention_store(a, epilogue, point, row->outputs + (ptrdiff_t)i * FLOAT4, FLOAT4, denominator);
  }
}

static KirAddress scratch_address(const SplitKv *split, Val index, Val row, Val column) {
  const AttentionKernel *a = split->a;
  KirBuilder *k = a->k;
  Val partial = k_add(k, k_times(k, k_group(k, 0), split->splits), index);
  Val line = k_add(k, k_times(k, partial, a->block_m), row);
  return gen_launch_word(a->gen, LAUNCH_SCRATCH, k_add(k, k_times(k, line, row_floats(split)), column));
}

KirAddress split_kv_address(const SplitKv *split, Val row, Val column) {
  return scratch_address(split, split_kv_index(split), row, column);
}

static Val vector_column(const SplitKv *split, int i) {
  return k_times(split->a->k, split_kv_vector(split, i), FLOAT4);
}

void split_kv_write_partial(const SplitKv *split, const PartialRow *row) {
  KirBuilder *k = split->a->k;
  for (int i = 0; i < split_kv_output_vectors(split); i++) {
    KirAddress to = split_kv_address(split, split->row, vector_column(split, i));
    elements_store(k, DT_F32, to, FLOAT4, row->outputs + (ptrdiff_t)i * FLOAT4, split_kv_has_output(split, i));
  }
  KirAddress to = split_kv_address(split, split->row, k_int(k, split->a->value_dim));
  elements_store(k, DT_F32, to, 2, (Val[]){row->stats.max, row->stats.sum}, k_with(k, KIR_EQ, split->row_lane, 0));
}

static Val load_partial(KirBuilder *k, KirAddress row, int further, Val column, int bytes, Val mask) {
  row.index = k_plus(k, k_add(k, row.index, k_times(k, column, 4 / row.scale)), further / row.scale);
  return (row.buffer == KIR_SHARED ? k_load : k_load_coherent)(k, row, bytes, mask);
}

// Partial rows that start at `first` and are `stride` bytes apart.
static PartialRow merged_row(const SplitKv *split, KirAddress first, int count, int stride) {
  const AttentionKernel *a = split->a;
  KirBuilder *k = a->k;
  int vectors = split_kv_output_vectors(split);
  RowStats stats[MAX_SPLITS];
  Val *loaded = NEW(a->gen->arena, Val, count * vectors), rescales[MAX_SPLITS];
  for (int s = 0; s < count; s++) {
    Val words = load_partial(k, first, s * stride, k_int(k, a->value_dim), 8, 0);
    stats[s] = (RowStats){element_unpack(k, DT_F32, words, 0), element_unpack(k, DT_F32, words, 1)};
  }
  for (int i = 0; i < count * vectors; i++)
    loaded[i] = load_partial(k, first, i / vectors * stride, vector_column(split, i % vectors), VECTOR_BYTES,
                             split_kv_has_output(split, i % vectors));
  PartialRow row = {.stats = softmax_merge(a, stats, count, rescales)};
  for (int i = 0; i < vectors * FLOAT4; i++) {
    row.outputs[i] = k_real(k, KIR_F32, 0);
    for (int s = 0; s < count; s++) {
      Val output = element_unpack(k, DT_F32, loaded[s * vectors + i / FLOAT4], i % FLOAT4);
      row.outputs[i] = k_fma(k, output, rescales[s], row.outputs[i]);
    }
  }
  return row;
}

PartialRow split_kv_merge_shared(const SplitKv *split, Val byte, int count, int stride) {
  return merged_row(split, k_shared_at(byte), count, stride);
}

void split_kv_merge(const SplitKv *split) {
  KirBuilder *k = split->a->k;
  k_if(k, gen_arrives_last(split->a->gen, k_group(k, 0), split->splits));
  KirAddress first = scratch_address(split, k_int(k, 0), split->row, k_int(k, 0));
  PartialRow row = merged_row(split, first, split->splits, split->a->block_m * row_floats(split) * 4);
  split_kv_store_row(split, &row);
  k_end(k);
}
