// Brings attention into a form that the target's fused kernels take and run well, or decomposes it.
#include "passes/attention_masks.h"
#include "passes/pass.h"
#include "target/attention_limits.h"

enum {
  MAX_PACKED_QUERIES = 16,
  FEW_KEYS = 256,
  MANY_SMS = 12,
  FEW_SCORES = 1 << 20,
  FEW_FLOORED_SCORES = 1 << 24,
  MAX_CPU_KEYS = 1 << 24, // the CPU evaluates key positions as float32
};

typedef struct AttentionForm {
  AttentionInputs inputs;
  AttentionRule rule;
} AttentionForm;

static Node *input(const AttentionForm *form, AttentionInput which) { return form->inputs.at[which]; }
static Dim query_count(const AttentionForm *form) { return node_dim(input(form, ATTENTION_INPUT_Q), 2); }
static Dim key_count(const AttentionForm *form) { return attention_key_count(&form->inputs); }

// ---- Packing the query heads that share a KV head into the rows of one, so that K and V are read once

// Whether each run of `group` heads is one head repeated.
static bool repeats_heads(const Node *x, int64_t group) {
  DimPool *pool = x->graph->dims;
  Shape at = x->shape;
  Dim member = dim_index(pool, dim_const(group));
  at.dims[1] = dim_const(at.dims[1].constant / group);
  for (int axis = 0; axis < at.rank; axis++) at.dims[axis] = dim_index(pool, at.dims[axis]);
  at.dims[1] = dim_add(dim_times(at.dims[1], group), member);
  for (; !shape_is_too_complex(&at); x = x->inputs[0]) {
    if (x->prim == PRIM_VIEW)
      at = view_source_at(x, &at);
    else if (!node_is_map(x, MAP_CAST))
      return false;
    bool uses_member = node_is_view(x, VIEW_PAD);
    for (int axis = 0; axis < at.rank; axis++) uses_member |= dim_uses(at.dims[axis], member);
    if (!uses_member) return true;
    if (node_is_view(x, VIEW_PAD)) return false;
  }
  return false;
}

// How many query heads share each KV head.
static int64_t group_size(const AttentionForm *form) {
  enum { MAX_GROUP = 128 };
  const Node *k = input(form, ATTENTION_INPUT_K), *v = input(form, ATTENTION_INPUT_V);
  Dim heads = node_dim(k, 1);
  for (int64_t group = dim_is_const(heads) ? MIN(heads.constant, MAX_GROUP) : 1; group > 1; group--)
    if (heads.constant % group == 0 && repeats_heads(k, group) && repeats_heads(v, group)) return group;
  return 1;
}

static Node *kv_heads(Node *x, int64_t group) {
  return g_slice(x, 1, dim_const(0), dim_div(node_dim(x, 1), dim_const(group)), group);
}

static Node *repeat_heads(Node *x, int64_t group) {
  Shape shape = x->shape, at = graph_axes(x->graph, 4);
  shape.dims[1] = dim_times(shape.dims[1], group);
  at.dims[1] = dim_div(at.dims[1], dim_const(group));
  return g_view(x, shape, at);
}

// How many heads to pack. Many queries fill their tiles anyway.
static int64_t packing_factor(const AttentionForm *form) {
  Dim queries = query_count(form);
  if (dim_high(queries) > MAX_PACKED_QUERIES && dim_hint(queries) != 1) return 1;
  int64_t group = group_size(form);
  return group > 1 && dim_decide_le(queries, dim_const(dim_hint(queries) == 1 ? 1 : MAX_PACKED_QUERIES)) ? group : 1;
}

// Packed rows do not advance by one key each, so a diagonal becomes a start or an end for each query.
static void tighten_by_diagonal(AttentionForm *form, AttentionInput which, MapOp tighter, Dim offset) {
  Graph *graph = input(form, ATTENTION_INPUT_Q)->graph;
  Shape shape = input(form, ATTENTION_INPUT_Q)->shape;
  shape.dims[3] = dim_const(1);
  Node *limit = g_cast(g_iota(graph, shape, dim_add(graph_axis(graph, 2), offset)), DT_I32);
  form->inputs.at[which] = input(form, which) ? g_binary(tighter, input(form, which), limit) : limit;
}

// Row query * group + member of head h is that query of head h * group + member.
static void pack_heads(AttentionForm *form, int64_t group) {
  AttentionRule *rule = &form->rule;
  if (rule->causal) tighten_by_diagonal(form, ATTENTION_INPUT_KEY_END, MAP_MIN, dim_plus(rule->causal_offset, 1));
  if (rule->has_window) tighten_by_diagonal(form, ATTENTION_INPUT_KEY_START, MAP_MAX, rule->window_offset);
  rule->causal = rule->has_window = false;
  for (int i = 0; i < ATTENTION_INPUTS; i++) {
    Node *x = form->inputs.at[i];
    if (!x) continue;
    Dim batch = node_dim(x, 0), heads = dim_const(node_dim(x, 1).constant / group), members = dim_const(group);
    if (i == ATTENTION_INPUT_K || i == ATTENTION_INPUT_V) {
      form->inputs.at[i] = kv_heads(x, group);
      continue;
    }
    Node *by_member = g_reshape(x, SHAPE(batch, heads, members, node_dim(x, 2), node_dim(x, 3)));
    Shape packed = SHAPE(batch, heads, dim_times(node_dim(x, 2), group), node_dim(x, 3));
    form->inputs.at[i] = g_reshape(g_move_axis(by_member, 2, 3), packed);
  }
}

static Node *unpack_heads(Node *y, int64_t group, const Shape *shape) {
  if (group == 1) return y;
  Shape by_member = SHAPE(node_dim(y, 0), node_dim(y, 1), shape->dims[2], dim_const(group), shape->dims[3]);
  return g_reshape(g_move_axis(g_reshape(y, by_member), 3, 2), *shape);
}

// The members of a group need the same start and end, or those could fall from one packed row to the next.
static bool limits_vary_by_head(const AttentionForm *form) {
  for (int i = ATTENTION_INPUT_KEY_START; i <= ATTENTION_INPUT_KEY_END; i++)
    if (input(form, i) && node_varying_axes(input(form, i)) & 1U << 1) return true;
  return false;
}

// ---- Paged KV caches, which a model writes as a gather of pages from a pool

// Whether the gather takes whole rows of its source, and `column` is the coordinate along them.
static bool gathers_rows(const Node *gather, const Shape *at, Dim column) {
  int last = gather->shape.rank - 1, source_last = gather->inputs[0]->shape.rank - 1;
  Dim axis = graph_axis(gather->graph, last);
  bool is_so = last >= 0 && dim_same(at->dims[last], column) && !gather->indexed.operand[source_last] &&
               dim_same(gather->indexed.at.dims[source_last], axis);
  for (int i = 0; i < last; i++) is_so &= !dim_uses(at->dims[i], column);
  for (int i = 0; i < source_last; i++)
    is_so &= gather->indexed.operand[i] || !dim_uses(gather->indexed.at.dims[i], axis);
  for (int i = 1; i < gather->input_count; i++) is_so = is_so && !(node_varying_axes(gather->inputs[i]) >> last);
  return is_so;
}

// If x is made of such rows, sets `pool` to their source, and returns the number of the row that each element is from.
static Node *pool_rows(Node *x, Shape at, Dim column, Node **pool) {
  if (x->input_count < 1 || x->input_count > MAX_RANK + 1 || shape_is_too_complex(&at)) return NULL;
  Node *inputs[MAX_RANK + 1] = {0};
  for (int i = 1; i < x->input_count; i++) inputs[i] = x->inputs[i];
  if (x->prim == PRIM_VIEW && x->view.kind != VIEW_PAD) {
    inputs[0] = pool_rows(x->inputs[0], view_source_at(x, &at), column, pool);
  } else if (x->prim == PRIM_GATHER && gathers_rows(x, &at, column)) {
    *pool = x->inputs[0];
    Shape rows = shape_of((*pool)->shape.rank - 1, (*pool)->shape.dims), axes = graph_axes(x->graph, rows.rank);
    inputs[0] = g_iota(x->graph, (*pool)->shape, shape_flatten(&rows, &axes));
  }
  return inputs[0] ? g_rebuild(x, inputs) : NULL;
}

// Reads the pools through a block table, if that needs no copy of them. Many queries repay a copy of the pages instead.
static void read_pages_in_place(AttentionForm *form, DType operand, int multiple) {
  Node *pools[2] = {0}, *rows[2];
  for (int i = 0; i < 2; i++) {
    Node *x = input(form, ATTENTION_INPUT_K + i);
    Shape at = x->shape;
    for (int axis = 0; axis < at.rank; axis++) at.dims[axis] = dim_index(x->graph->dims, at.dims[axis]);
    rows[i] = pool_rows(x, at, at.dims[3], &pools[i]);
    if (!rows[i] || x->type != operand || (pools[i]->prim != PRIM_INPUT && pools[i]->prim != PRIM_SCATTER)) return;
    Dim columns = node_dim(x, 3);
    if (!dim_same(node_dim(pools[i], -1), columns) || !dim_is_const(columns) || columns.constant % multiple) return;
  }
  if (rows[0] != rows[1]) return;
  for (int i = 0; i < 2; i++) {
    Shape shape = input(form, ATTENTION_INPUT_K + i)->shape;
    shape.dims[2] = shape_product(&pools[i]->shape, 0, pools[i]->shape.rank - 1);
    form->inputs.at[ATTENTION_INPUT_K + i] =
        g_broadcast(g_reshape(pools[i], SHAPE(shape.dims[2], shape.dims[3])), shape);
  }
  form->inputs.at[ATTENTION_INPUT_KEY_ROWS] = g_move_axis(g_cast(g_narrow(rows[0], 7), DT_I32), 2, 3);
}

// ---- The choice

// The FMA kernel gives a workgroup a tile of queries, so few queries with many keys would leave most of a GPU idle.
static bool fma_attention_fills_gpu(const Target *target, const AttentionForm *form) {
  enum { SMALLEST_TILE = 16 };
  const Node *q = input(form, ATTENTION_INPUT_Q);
  int64_t queries = dim_hint(query_count(form)), heads = dim_hint(shape_product(&q->shape, 0, 2));
  if (q->graph->appendable.count && queries < SMALLEST_TILE) return false;
  return dim_hint(key_count(form)) <= FEW_KEYS || heads * ceil_div(queries, SMALLEST_TILE) >= target->sm_count;
}

// Heads above MAX_HEAD_DIM work out their scores twice. That pays only where keys are skipped, or where the scores
// would take too much memory.
static int max_head_dim(const AttentionForm *form, const Target *target, Precision precision, DType operand) {
  enum { HUGE_SCORES = 1 << 28 };
  double scores =
      (double)dim_hint(shape_product(&input(form, ATTENTION_INPUT_Q)->shape, 0, 3)) * (double)dim_hint(key_count(form));
  bool fits = !target->is_portable && dtype_is_half(operand) && target->group_shared_bytes >= WIDE_HEAD_SHARED_BYTES;
  bool skips_keys = input(form, ATTENTION_INPUT_KEY_END) || form->rule.has_window ||
                    (form->rule.causal && target_has_tma_wgmma(target));
  if (fits && (skips_keys || scores >= HUGE_SCORES)) return MAX_WIDE_HEAD_DIM;
  return attention_max_head_dim(target, precision, operand);
}

static bool is_fused(const AttentionForm *form, const Target *target, Precision precision, DType operand) {
  bool has_limits = input(form, ATTENTION_INPUT_KEY_START) || input(form, ATTENTION_INPUT_KEY_END);
  if (target->is_cpu) return !has_limits || dim_decide_le(key_count(form), dim_const(MAX_CPU_KEYS));
  for (int i = ATTENTION_INPUT_K; i <= ATTENTION_INPUT_V; i++)
    if (dim_hint(node_dim(input(form, i), 3)) > max_head_dim(form, target, precision, operand)) return false;
  // Decomposed attention would work on the whole capacity of a KV cache.
  return has_limits || !attention_uses_fma(target, precision, operand) || fma_attention_fills_gpu(target, form);
}

// Only mma.sync takes halves for Q K' together with float32 for P V. It does so wherever Q and K are exact in half,
// unless the sequence is long enough for wgmma to be faster with all passes.
static void choose_types(AttentionForm *form, const Target *target, Precision precision) {
  Node **at = form->inputs.at;
  DType qk = at[ATTENTION_INPUT_Q]->exact_type, pv = at[ATTENTION_INPUT_V]->type;
  bool may_mix =
      !target->is_cpu && pv == DT_F32 && precision <= PRECISION_TF32 && !attention_uses_fma(target, precision, DT_F32);
  if (target_has_tma_wgmma(target) && MIN(dim_hint(query_count(form)), dim_hint(key_count(form))) > FEW_KEYS)
    may_mix = false;
  if (qk != at[ATTENTION_INPUT_K]->exact_type || (qk != pv && !may_mix)) qk = pv = DT_F32;
  for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_V; i++) at[i] = g_cast(at[i], i == ATTENTION_INPUT_V ? pv : qk);
}

// Kernels are specialised on the head dimensions.
static Node *pad_head(Node *x, int multiple) {
  Shape shape = x->shape;
  int64_t size = dim_specialize(shape.dims[3]);
  shape.dims[3] = dim_const(size);
  return g_pad(g_broadcast(x, shape), 3, dim_const(0), dim_const(round_up(size, multiple) - size), NULL);
}

// Finding a mask's ranges takes a few launches, once for all the layers that share it.
static bool bias_ranges_pay(const AttentionForm *form) {
  const Node *bias = input(form, ATTENTION_INPUT_BIAS);
  if (!bias || input(form, ATTENTION_INPUT_KEY_END) || input(form, ATTENTION_INPUT_KEY_START)) return false;
  if (bias->graph->appendable.count && dim_hint(query_count(form)) <= MAX_PACKED_QUERIES) return false;
  // A floor also needs a bound on each layer's scores, which is known only without score ops.
  if (form->rule.floor && form->rule.score_op_count) return false;
  if (dim_hint(shape_count(&bias->shape)) < (form->rule.floor ? FEW_FLOORED_SCORES : FEW_SCORES)) return false;
  unsigned varying = node_varying_axes(bias);
  return varying & 1U << 3 && !(varying & 1U << 1) && dim_hint(key_count(form)) > FEW_KEYS &&
         dim_decide_le(key_count(form), dim_const(MAX_CPU_KEYS));
}

// The registers hold MAX_HEAD_DIM columns of O, so each half of a wider V becomes a head of its own.
static Node *attend_in_two_slices(AttentionForm form) {
  Node *v = pad_head(input(&form, ATTENTION_INPUT_V), 2 * HEAD_DIM_MULTIPLE);
  Dim batch = node_dim(v, 0), heads = node_dim(v, 1), two = dim_const(2), half = dim_div(node_dim(v, 3), two);
  for (int i = 0; i < ATTENTION_INPUTS; i++)
    if (input(&form, i)) form.inputs.at[i] = repeat_heads(input(&form, i), 2);
  Node *slices = g_move_axis(g_reshape(v, SHAPE(batch, heads, node_dim(v, 2), two, half)), 3, 2);
  form.inputs.at[ATTENTION_INPUT_V] = g_reshape(slices, SHAPE(batch, dim_times(heads, 2), node_dim(v, 2), half));
  Node *y = g_reshape(g_attention_of(form.inputs, form.rule), SHAPE(batch, heads, two, query_count(&form), half));
  return g_reshape(g_move_axis(y, 2, 3), SHAPE(batch, heads, query_count(&form), node_dim(v, 3)));
}

Node *legalize_attention(Node *node, const Target *target, Precision precision) {
  AttentionForm form = {attention_inputs(node, node->inputs), node->attention};
  if (!target_operand_type(target, precision, node->type)) return g_decompose(node);
  Node *ranges = !target->lacks_fences && bias_ranges_pay(&form) ? find_bias_ranges(&form.inputs, &form.rule) : NULL;
  form.inputs.at[ATTENTION_INPUT_BIAS_RANGES] = ranges;
  int64_t group = target->is_cpu || limits_vary_by_head(&form) ? 1 : packing_factor(&form);
  AttentionForm fused = form;
  choose_types(&fused, target, precision);
  DType operand = target_operand_type(target, precision, input(&fused, ATTENTION_INPUT_V)->type);
  bool fuses = is_fused(&fused, target, precision, operand);
  if (fuses) form = fused;
  // Where every query head can have many SMs, packing would only leave fewer thread blocks.
  bool decodes = node->graph->appendable.count && attention_can_decode(target, operand, dim_hint(node_dim(node, 3)));
  if (fuses && !decodes && !target->is_portable &&
      dim_hint(shape_product(&node->shape, 0, 2)) * MANY_SMS <= target->sm_count)
    group = 1;
  if (group > 1) pack_heads(&form, group);
  if (!fuses) return unpack_heads(attention_in_stages(&form.inputs, &form.rule).output, group, &node->shape);
  int multiple = attention_stored_head_multiple(target, precision, operand);
  bool is_wide = !target->is_cpu && dim_hint(node_dim(node, 3)) > MAX_HEAD_DIM;
  if (!target->is_cpu && !is_wide && dim_hint(node_dim(node, 2)) <= MAX_PACKED_QUERIES)
    read_pages_in_place(&form, operand, multiple);
  for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_V && !target->is_cpu; i++)
    form.inputs.at[i] = pad_head(input(&form, i), multiple);
  Node *y = g_slice(is_wide ? attend_in_two_slices(form) : g_attention_of(form.inputs, form.rule), 3, dim_const(0),
                    node_dim(node, 3), 1);
  return g_cast(unpack_heads(y, group, &node->shape), node->type);
}
