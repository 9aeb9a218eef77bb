// Sums a model's masks into one bias, and finds the keys that it hides, so that kernels can skip key blocks. A causal
// triangle is proved while compiling. Windows, padding and all other shapes are found from the values.
#include "passes/attention_masks.h"

#include <float.h>
#include <math.h>

#include "graph/build.h"
#include "passes/mask_shape.h"

static bool are_equal(Dim a, Dim b) { return dim_hint(a) == dim_hint(b) && dim_decide_eq(a, b); }

bool shape_has_matrices(const Shape *shape, Dim rows, Dim columns) {
  return shape->rank >= 2 && are_equal(shape->dims[shape->rank - 2], rows) &&
         are_equal(shape->dims[shape->rank - 1], columns);
}

double dominating_bias(DType scores) { return scores == DT_F16 ? -65000 : -FLT_MAX / 32; }

// Brings a mask to the scores' shape. One that all heads share stays a broadcast.
static Node *reshape_mask(Node *mask, const Shape *shape) {
  unsigned varying = node_varying_axes(mask);
  if (shape_same(&mask->shape, shape) || !shape_has_matrices(&mask->shape, shape->dims[2], shape->dims[3]) ||
      varying & ((1u << (mask->shape.rank - 2)) - 1))
    return g_reshape(mask, *shape);
  mask = g_narrow(mask, varying);
  return g_broadcast(g_reshape(mask, SHAPE(node_dim(mask, -2), node_dim(mask, -1))), *shape);
}

// What the masks make of a score of 0, in float32.
static Node *combine_masks(Graph *graph, const ScoreMask *masks, int count, const Shape *shape) {
  Node *bias = g_literal(graph, DT_F32, *shape, (Scalar){.real = 0});
  for (const ScoreMask *mask = masks; mask < masks + count; mask++) {
    if (mask->condition) {
      Node *condition = reshape_mask(mask->condition, shape);
      Node *fill = g_number(graph, DT_F32, mask->values->literal.real * mask->factor);
      bias = mask->masks_if ? g_select(condition, fill, bias) : g_select(condition, bias, fill);
      continue;
    }
    Node *values = reshape_mask(mask->values, shape);
    MaskShape form = mask_shape(values);
    bool is_zero = form.kind == MASK_UNIFORM && form.lower.real == 0;
    if (!is_zero) bias = g_add(bias, g_with_number(MAP_MUL, g_cast(values, DT_F32), mask->factor));
  }
  return bias;
}

// If the rule can do all that this term of the bias does, updates the rule and returns true. Values up to `hiding`
// mask.
static bool absorb_into_rule(const Node *term, double hiding, AttentionRule *rule) {
  MaskShape form = mask_shape(term);
  if (form.kind == MASK_UNKNOWN || form.lower.real != 0) return false;
  if (form.kind == MASK_UNIFORM) return true;
  // A finite value masks keys only while the row has another key that nothing masks.
  if (!dim_proves_le(dim_const(0), form.offset)) hiding = -INFINITY;
  // Under a floor, keys that are masked weigh as much as those whose scores overflow.
  if (rule->floor || rule->causal || !(form.upper.real <= hiding)) return false;
  rule->causal = true;
  rule->causal_offset = form.offset;
  return true;
}

// Returns what is left of the bias, or NULL. It looks at the whole, at both terms of a sum, and at a Where's condition.
static Node *factor_bias(Node *bias, DType scores, AttentionRule *rule) {
  if (absorb_into_rule(bias, dominating_bias(scores), rule)) return NULL;
  Node *narrow = g_narrow(bias, node_varying_axes(bias) | 3u << 2); // without the broadcasts over batch and heads
  for (int side = 0; side < 2 && node_is_map(narrow, MAP_ADD); side++)
    if (absorb_into_rule(narrow->inputs[side], -INFINITY, rule)) return narrow->inputs[1 - side];
  for (int side = 1; side < 3 && node_is_map(narrow, MAP_SELECT); side++) {
    const Node *fill = narrow->inputs[3 - side];
    if (fill->prim != PRIM_LITERAL || fill->literal.real != -INFINITY) continue;
    Node *of_zeros[] = {narrow->inputs[0], narrow->inputs[1], narrow->inputs[2]};
    of_zeros[side] = g_number(bias->graph, DT_F32, 0);
    if (absorb_into_rule(g_broadcast(g_rebuild(narrow, of_zeros), narrow->shape), -INFINITY, rule))
      return narrow->inputs[side];
  }
  return bias;
}

// Whether the rule masks every key for which the boolean `is_masked` holds.
static bool rule_covers(const AttentionRule *rule, const Node *is_masked) {
  MaskShape form = mask_shape(is_masked);
  if (form.kind == MASK_UNKNOWN || form.lower.integer) return false;
  return form.kind == MASK_UNIFORM || (rule->causal && dim_proves_le(rule->causal_offset, form.offset));
}

// Tags the bias if a Where replaces scores that the rule does not mask anyway.
static Node *tag_replacements(Node *bias, const ScoreMask *masks, int count, const Shape *shape,
                              const AttentionRule *rule) {
  Node *replaced = g_number(bias->graph, DT_BOOL, 0);
  int wheres = 0;
  for (int i = count - 1; i >= 0; i--) {
    if (!masks[i].condition) continue;
    Node *condition = reshape_mask(masks[i].condition, shape);
    Node *is_masked = masks[i].masks_if ? condition : g_unary(MAP_NOT, condition);
    if (!rule_covers(rule, is_masked)) replaced = g_binary(MAP_OR, replaced, is_masked);
    wheres++;
  }
  if (node_is_number(replaced, 0)) return bias;
  // A gathered bias is stored with the Where applied. The lowest value there then stands for the condition, which
  // kernels need not read too.
  const ScoreMask *last = &masks[count - 1];
  DType gathered = gathered_type(bias);
  if (gathered && gathered == bias->exact_type && wheres == 1 && last->condition &&
      last->values->literal.real * last->factor <= dominating_bias(gathered)) {
    Node *stored = g_cast(bias, gathered);
    replaced = g_with_number(MAP_EQ, stored, last->values->literal.real * last->factor);
    bias = g_cast(stored, DT_F32);
  }
  Node *bits = g_bitcast(bias, DT_I32);
  return g_select(replaced, g_with_number(MAP_OR, bits, BIAS_REPLACES), g_with_number(MAP_AND, bits, ~BIAS_REPLACES));
}

Node *masks_to_bias(const Node *product, const ScoreMask *masks, int count, const Shape *shape, AttentionRule *rule) {
  if (count && !masks[count - 1].values) {
    rule->floor = -FLT_MAX;
    count--;
  }
  Node *bias = factor_bias(combine_masks(product->graph, masks, count, shape), product->type, rule);
  if (!bias) return NULL;
  bias = tag_replacements(bias, masks, count, shape, rule);
  // The tag takes the last bit of the lowest float, which must still equal the floor.
  if (bias->type == DT_I32) rule->floor = nextafterf(rule->floor, 0);
  return bias;
}

// Combines the rows of each run of BIAS_RANGE_QUERIES, and gives the result to each query.
static Node *over_query_runs(MapOp op, Node *rows, Dim queries) {
  Graph *graph = rows->graph;
  if (dim_is(node_dim(rows, 2), 1)) return rows;
  Dim run = dim_const(BIAS_RANGE_QUERIES), runs = dim_ceil_div(queries, run);
  Shape axes = graph_axes(graph, 4), shape = rows->shape;
  Dim row = dim_min(dim_add(dim_mul(axes.dims[2], run), axes.dims[3]), dim_plus(queries, -1));
  Node *by_run = g_view(rows, SHAPE(shape.dims[0], shape.dims[1], runs, run),
                        SHAPE(axes.dims[0], axes.dims[1], row, dim_const(0)));
  axes.dims[2] = dim_div(axes.dims[2], run);
  return g_view(g_reduce(op, by_run, 1U << 3), shape, axes);
}

// For each head, whether its scores are too small to reach the floor, or to lift a masked key above it.
static Node *has_moderate_scores(const AttentionInputs *inputs, const AttentionRule *rule) {
  const double LIMIT = 1e30;
  Node *q = inputs->at[ATTENTION_INPUT_Q], *bound = g_cast(g_dim(q->graph, node_dim(q, 3)), DT_F32);
  for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_K; i++)
    bound = g_mul(bound, g_cast(g_reduce(MAP_MAX, g_unary(MAP_ABS, inputs->at[i]), 3U << 2), DT_F32));
  return g_with_number(MAP_LE, bound, LIMIT / fmax(fabs(rule->scale), 1));
}

Node *find_bias_ranges(const AttentionInputs *inputs, const AttentionRule *rule) {
  AttentionInputs narrowed = *inputs;
  Node *bias = inputs->at[ATTENTION_INPUT_BIAS];
  Graph *graph = bias->graph;
  Dim queries = node_dim(bias, 2);
  bias = g_narrow(bias, node_varying_axes(bias) | (rule->causal || rule->has_window ? 1U << 2 : 0));
  narrowed.at[ATTENTION_INPUT_BIAS] = bias;
  Node *values = attention_masked(&narrowed, rule, g_literal(graph, DT_F32, bias->shape, (Scalar){.real = 0}));
  Node *is_hidden = g_with_number(MAP_LE, values, dominating_bias(inputs->at[ATTENTION_INPUT_Q]->type));
  Node *key = g_cast(g_iota(graph, bias->shape, graph_axis(graph, 3)), DT_I32);
  Node *none = g_number(graph, DT_I32, 0), *keys = g_cast(g_dim(graph, node_dim(bias, 3)), DT_I32);
  Node *start = g_reduce(MAP_MIN, g_select(is_hidden, keys, key), 1U << 3);
  Node *end = g_reduce(MAP_MAX, g_select(is_hidden, none, g_with_number(MAP_ADD, key, 1)), 1U << 3);
  Node *zeros = g_reduce(MAP_ADD, g_cast(g_with_number(MAP_EQ, values, 0), DT_I32), 1U << 3);
  // In a row without a zero, nothing is known to outweigh the hidden keys.
  Node *has_zero = g_binary(MAP_LT, none, zeros), *is_solid = g_binary(MAP_EQ, zeros, g_sub(end, start));
  // One word holds all that is known of a row, so that the three reductions share a kernel.
  Node *weighted_start = g_cast(g_select(has_zero, start, none), DT_I64),
       *weighted_end = g_cast(g_select(has_zero, end, keys), DT_I64);
  Node *word = g_binary(MAP_OR, g_with_number(MAP_SHL, weighted_start, 32), g_with_number(MAP_SHL, weighted_end, 1));
  word = g_binary(MAP_OR, word, g_cast(is_solid, DT_I64));
  start = g_cast(g_with_number(MAP_SHR, word, 32), DT_I32);
  end = g_with_number(MAP_SHR, g_cast(word, DT_I32), 1);
  is_solid = g_cast(g_with_number(MAP_AND, word, 1), DT_BOOL);
  Node *columns[BIAS_RANGE_COLUMNS];
  columns[BIAS_WEIGHTED_START] = over_query_runs(MAP_MIN, start, queries);
  columns[BIAS_WEIGHTED_END] = over_query_runs(MAP_MAX, end, queries);
  columns[BIAS_ZERO_START] = over_query_runs(MAP_MAX, g_select(is_solid, start, keys), queries);
  columns[BIAS_ZERO_END] = over_query_runs(MAP_MIN, g_select(is_solid, end, none), queries);
  Node *ranges = g_concat(columns, BIAS_RANGE_COLUMNS, 3);
  if (!rule->floor) return ranges;
  Node *column = g_iota(graph, ranges->shape, graph_axis(graph, 3));
  Node *all_keys = g_select(g_with_number(MAP_EQ, column, BIAS_WEIGHTED_END), keys, none);
  return g_select(has_moderate_scores(inputs, rule), ranges, all_keys);
}
