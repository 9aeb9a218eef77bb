// Begins an attention kernel, and divides its queries into tiles.
#include "kernels/attention/attention.h"

#include "target/attention_limits.h"

AttentionKernel attention_kernel(Gen *gen) {
  const AttentionDesc *desc = &gen->step->attention;
  int head_dim = (int)dim_specialize(desc->head_dim), value_dim = (int)dim_specialize(desc->value_dim);
  AttentionKernel a = {.gen = gen,
                       .desc = desc,
                       .query = {&desc->q, desc->queries, head_dim, desc->q.buffer->type},
                       .key = {&desc->k, desc->keys, head_dim, desc->k.buffer->type},
                       .value = {&desc->v, desc->keys, value_dim, desc->v.buffer->type},
                       .head_dim = (int)round_up(head_dim, HEAD_DIM_MULTIPLE),
                       .value_dim = (int)round_up(value_dim, HEAD_DIM_MULTIPLE)};
  a.may_pass_last_key = desc->rule.has_window || attention_keys_depend_on_data(&a);
  return a;
}

KirBuilder *attention_begin(AttentionKernel *a, const char *name, int threads, int max_bias_width) {
  a->k = gen_begin(a->gen, name, threads);
  const ElementFunction *bias = a->desc->functions[ATTENTION_INPUT_BIAS];
  a->bias_width = !bias ? 1 : a->has_ragged_bias ? max_bias_width : body_vector_width(&bias->body, max_bias_width);
  if (bias) a->bias = evaluator_create_ragged(a->gen, &bias->body, a->bias_width);
  return a->k;
}

KirBuilder *attention_begin_tiled(AttentionKernel *a, const char *generator, int threads, int max_bias_width) {
  const char *name = arena_printf(a->gen->arena, "attention_%s_%dx%d", generator, a->block_m, a->block_n);
  KirBuilder *k = attention_begin(a, name, threads, max_bias_width);
  gen_grid(a->gen, attention_tiles(a), dim_const(1), dim_const(1));
  Val at[3];
  gen_unflatten(a->gen, k_group(k, 0), 3, (Dim[]){a->desc->batch, a->desc->heads, attention_tiles_per_head(a)}, at);
  a->batch = at[0];
  a->head = at[1];
  a->first_query = k_times(k, at[2], a->block_m);
  return k;
}

bool attention_is_half(const AttentionKernel *a) { return dtype_is_half(a->value.type); }

static bool varies_by_query(const ElementFunction *function) {
  for (int i = 0; function && i < function->body.exprs.count; i++)
    if (dim_uses(function->body.exprs.items[i]->index, function->body.axes[ATTENTION_AXIS_QUERY].variable)) return true;
  return false;
}

bool attention_is_triangular(const AttentionKernel *a) {
  const AttentionDesc *desc = a->desc;
  return (desc->rule.causal && !desc->rule.has_window) || varies_by_query(desc->functions[ATTENTION_INPUT_KEY_END]) ||
         varies_by_query(desc->functions[ATTENTION_INPUT_BIAS_RANGES]);
}

Dim attention_tiles_per_head(const AttentionKernel *a) { return dim_ceil_div(a->desc->queries, dim_const(a->block_m)); }

Dim attention_tiles(const AttentionKernel *a) {
  return dim_mul(dim_mul(a->desc->batch, a->desc->heads), attention_tiles_per_head(a));
}

int64_t attention_tile_count(const AttentionKernel *a, int block_m) {
  return dim_hint(a->desc->batch) * dim_hint(a->desc->heads) * ceil_div(dim_hint(a->desc->queries), block_m);
}

Point attention_query_point(const AttentionKernel *a, Val query) {
  Point point = {.at = {a->batch, a->head, query}};
  point.inside[ATTENTION_AXIS_QUERY] = gen_below(a->gen, query, a->desc->queries, a->block_m);
  return point;
}

Point attention_row_point(const AttentionKernel *a, Val row) {
  return attention_query_point(a, k_add(a->k, a->first_query, row));
}
