// Sums a model's masks into one bias, and takes a causal triangle out of it, so that kernels can skip key blocks.
#include "passes/attention_masks.h"

#include <math.h>

#include "graph/build.h"
#include "passes/mask_shape.h"

static bool are_equal(Dim a, Dim b) { return dim_hint(a) == dim_hint(b) && dim_decide_eq(a, b); }

bool shape_has_matrices(const Shape *shape, Dim rows, Dim columns) {
  return shape->rank >= 2 && are_equal(shape->dims[shape->rank - 2], rows) &&
         are_equal(shape->dims[shape->rank - 1], columns);
}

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

// If the rule can do all that this term of the bias does, updates the rule and returns true.
static bool absorb_into_rule(const Node *term, bool is_whole_bias, AttentionRule *rule) {
  MaskShape form = mask_shape(term);
  if (form.kind == MASK_UNKNOWN || form.lower.real != 0) return false;
  if (form.kind == MASK_UNIFORM) return true;
  // A finite value masks keys only while the row has another key that nothing masks.
  bool has_visible_key = is_whole_bias && dim_proves_le(dim_const(0), form.offset);
  bool masks_upper = form.upper.real == -INFINITY || (form.upper.real <= MASKING_VALUE && has_visible_key);
  if (rule->causal || !masks_upper) return false;
  rule->causal = true;
  rule->causal_offset = form.offset;
  return true;
}

// Returns what is left of the bias, or NULL. It looks at the whole, at both terms of a sum, and at a Where's condition.
static Node *factor_bias(Node *bias, AttentionRule *rule) {
  if (absorb_into_rule(bias, true, rule)) return NULL;
  Node *narrow = g_narrow(bias, node_varying_axes(bias) | 3u << 2); // without the broadcasts over batch and heads
  for (int side = 0; side < 2 && node_is_map(narrow, MAP_ADD); side++)
    if (absorb_into_rule(narrow->inputs[side], false, rule)) return narrow->inputs[1 - side];
  for (int side = 1; side < 3 && node_is_map(narrow, MAP_SELECT); side++) {
    const Node *fill = narrow->inputs[3 - side];
    if (fill->prim != PRIM_LITERAL || fill->literal.real != -INFINITY) continue;
    Node *of_zeros[] = {narrow->inputs[0], narrow->inputs[1], narrow->inputs[2]};
    of_zeros[side] = g_number(bias->graph, DT_F32, 0);
    if (absorb_into_rule(g_broadcast(g_rebuild(narrow, of_zeros), narrow->shape), false, rule))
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
  for (int i = count - 1; i >= 0; i--) {
    if (!masks[i].condition) continue;
    Node *condition = reshape_mask(masks[i].condition, shape);
    Node *is_masked = masks[i].masks_if ? condition : g_unary(MAP_NOT, condition);
    if (!rule_covers(rule, is_masked)) replaced = g_binary(MAP_OR, replaced, is_masked);
  }
  if (node_is_number(replaced, 0)) return bias;
  return g_binary(MAP_OR, g_with_number(MAP_AND, g_bitcast(bias, DT_I32), ~BIAS_REPLACES), g_cast(replaced, DT_I32));
}

Node *masks_to_bias(Graph *graph, const ScoreMask *masks, int count, const Shape *shape, AttentionRule *rule) {
  Node *bias = factor_bias(combine_masks(graph, masks, count, shape), rule);
  return bias ? tag_replacements(bias, masks, count, shape, rule) : NULL;
}
