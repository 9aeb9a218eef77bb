// Recognises attention in matmul, scales and masks, softmax, matmul.
#include <math.h>

#include "passes/mask_shape.h"
#include "passes/pass.h"

enum { MAX_CHAIN = 12, MAX_VIEWS = 8 };

// A score this far below the others gets no weight.
static const double HIDING = -1e4;

// Adds factor * values to the scores; or, with a condition, puts that in their place where it equals `hides_if`.
typedef struct Mask {
  Node *values, *condition;
  bool hides_if;
  double factor;
} Mask;

// What lies between the first product and the softmax. All nodes are old ones.
typedef struct ScorePattern {
  const Node *product;
  const Node *tempered; // the product times or over a tensor that all keys share, if there is one
  double scale;
  int mask_count;
  Mask masks[MAX_CHAIN]; // the last one applied comes first
  Shape by_heads;        // the last shape met that has four axes
  bool is_nan_guarded;   // weights that are NaN are replaced with zeros
} ScorePattern;

static bool are_equal(Dim a, Dim b) { return dim_hint(a) == dim_hint(b) && dim_decide_eq(a, b); }

// Sizes that are equal only under a guard are joined by a view that moves nothing.
static bool is_renaming(const Node *node) {
  if (!node_is_view(node, VIEW_INDEX) || node->view.at.rank != node->shape.rank) return false;
  for (int i = 0; i < node->shape.rank; i++) {
    bool stays = dim_is(node_dim(node, i), 1) || dim_same(node->view.at.dims[i], graph_axis(node->graph, i));
    if (!stays || dim_hint(node_dim(node, i)) != dim_hint(node_dim(node->inputs[0], i))) return false;
  }
  for (int i = 0; i < node->shape.rank; i++) dim_decide_eq(node_dim(node, i), node_dim(node->inputs[0], i));
  return true;
}

static bool is_single_or_half(DType type) { return type == DT_F32 || dtype_is_half(type); }

static bool keeps_elements(const Node *node) {
  if (node_is_map(node, MAP_CAST)) return is_single_or_half(node->inputs[0]->type);
  return node_is_view(node, VIEW_RESHAPE) || is_renaming(node);
}

// If the node scales an input by a positive literal, returns that input and multiplies `scale` by the factor.
static Node *scaled_input(const Node *node, double *scale) {
  if (!node_is_map(node, MAP_MUL) && !node_is_map(node, MAP_DIV)) return NULL;
  int side = node->op == MAP_MUL && node->inputs[0]->prim == PRIM_LITERAL ? 0 : 1;
  const Node *factor = node->inputs[side];
  if (factor->prim != PRIM_LITERAL || !isfinite(factor->literal.real) || factor->literal.real <= 0) return NULL;
  *scale = node->op == MAP_MUL ? *scale * factor->literal.real : *scale / factor->literal.real;
  return node->inputs[1 - side];
}

// If the node scales whole rows of a product, as a learned temperature for each head does, returns that product.
static const Node *tempered_product(const GraphUses *uses, const Node *node) {
  int sides = node_is_map(node, MAP_MUL) ? 2 : node_is_map(node, MAP_DIV);
  for (int side = 0; side < sides; side++) {
    const Node *product = node->inputs[side];
    if (product->prim == PRIM_MATMUL && user_count(uses, product) == 1 &&
        !(node_varying_axes(node->inputs[1 - side]) >> (node->shape.rank - 1)))
      return product;
  }
  return NULL;
}

static bool trace_scores(const GraphUses *uses, const Node *node, int users, int depth, ScorePattern *scores);

static bool trace_past_mask(const GraphUses *uses, const Node *node, Mask mask, int depth, ScorePattern *scores) {
  ScorePattern attempt = *scores;
  attempt.masks[attempt.mask_count++] = mask;
  if (!trace_scores(uses, node, 1, depth + 1, &attempt)) return false;
  *scores = attempt;
  return true;
}

static bool trace_scores(const GraphUses *uses, const Node *node, int users, int depth, ScorePattern *scores) {
  if (depth == MAX_CHAIN || user_count(uses, node) != users) return false;
  if (node->shape.rank == 4 && !scores->by_heads.rank) scores->by_heads = node->shape;
  scores->product = node;
  if (node->prim == PRIM_MATMUL) return true;
  Node *const *inputs = node->inputs;
  const Node *source = keeps_elements(node) ? inputs[0] : scaled_input(node, &scores->scale);
  if (source) return trace_scores(uses, source, 1, depth + 1, scores);
  source = tempered_product(uses, node);
  if (source) {
    scores->tempered = node;
    scores->product = source;
    return true;
  }
  if (node_is_map(node, MAP_SUB))
    return trace_past_mask(uses, inputs[0], (Mask){.values = inputs[1], .factor = -scores->scale}, depth, scores);
  for (int side = 0; side < 2 && node_is_map(node, MAP_ADD); side++)
    if (trace_past_mask(uses, inputs[side], (Mask){.values = inputs[1 - side], .factor = scores->scale}, depth, scores))
      return true;
  for (int side = 1; side < 3 && node_is_map(node, MAP_SELECT); side++) {
    const Node *fill = inputs[3 - side];
    if (fill->prim == PRIM_LITERAL && fill->literal.real * scores->scale <= HIDING)
      return trace_past_mask(uses, inputs[side], (Mask){inputs[3 - side], inputs[0], side == 2, scores->scale}, depth,
                             scores);
  }
  return false;
}

// The x of select(x != x, 0, x), or NULL.
static const Node *nan_guarded(const Node *node) {
  if (!node_is_map(node, MAP_SELECT)) return NULL;
  bool is_negated = node_is_map(node->inputs[0], MAP_NOT);
  const Node *test = is_negated ? node->inputs[0]->inputs[0] : node->inputs[0], *x = node->inputs[1 + is_negated];
  bool tests_x = node_is_map(test, MAP_EQ) && test->inputs[0] == x && test->inputs[1] == x;
  return tests_x && node_is_number(node->inputs[2 - is_negated], 0) ? x : NULL;
}

// The input of the softmax that gives these weights, or NULL.
static Node *trace_softmax(const GraphUses *uses, const Node *node, ScorePattern *scores) {
  for (int depth = 0, users = 1; depth < MAX_CHAIN && user_count(uses, node) == users; depth++) {
    const Node *guarded = nan_guarded(node);
    if (guarded || keeps_elements(node)) {
      node = guarded ? guarded : node->inputs[0];
      users = guarded ? 2 : 1;
      scores->is_nan_guarded |= guarded != NULL;
      continue;
    }
    if (!node_is_map(node, MAP_DIV) || !node_is_map(node->inputs[0], MAP_EXP)) return NULL;
    const Node *powers = node->inputs[0], *shifted = powers->inputs[0];
    if (!node_is_map(shifted, MAP_SUB) || user_count(uses, powers) != 2 || !node->shape.rank) return NULL;
    return g_softmax(shifted->inputs[0], node->shape.rank - 1) == node ? shifted->inputs[0] : NULL;
  }
  return NULL;
}

static Node *without_scale(Node *x, double *scale, int depth) {
  if (depth == MAX_VIEWS) return x;
  Node *source = scaled_input(x, scale);
  if (source) return without_scale(source, scale, depth + 1);
  if (x->prim != PRIM_VIEW || x->view.kind == VIEW_PAD) return x;
  source = without_scale(x->inputs[0], scale, depth + 1);
  return source == x->inputs[0] ? x : g_rebuild(x, &source);
}

static bool has_matrices(const Shape *shape, Dim rows, Dim columns) {
  return shape->rank >= 2 && are_equal(shape->dims[shape->rank - 2], rows) &&
         are_equal(shape->dims[shape->rank - 1], columns);
}

// Goes below a reshape of the batch, where it may cancel a transpose. The batch is left in any shape.
static Node *transpose_matrices(Node *x) {
  if (node_is_view(x, VIEW_RESHAPE) && has_matrices(&x->inputs[0]->shape, node_dim(x, -2), node_dim(x, -1)))
    x = x->inputs[0];
  return g_move_axis(x, x->shape.rank - 2, x->shape.rank - 1);
}

// [B, H, S, T]. A batch that the model flattened for the products is taken apart again, so that strides stay plain.
static Shape shape_by_heads(const ScorePattern *scores, const Node *q) {
  const Shape *shape = &scores->product->shape;
  Dim queries = node_dim(scores->product, -2), keys = node_dim(scores->product, -1);
  if (has_matrices(&scores->by_heads, queries, keys)) return scores->by_heads;
  const Shape *source = node_is_view(q, VIEW_RESHAPE) ? &q->inputs[0]->shape : &q->shape;
  if (source->rank == 4 && has_matrices(source, queries, node_dim(q, -1)))
    return SHAPE(source->dims[0], source->dims[1], queries, keys);
  if (shape->rank == 2) return SHAPE(dim_const(1), dim_const(1), queries, keys);
  return SHAPE(shape_product(shape, 0, shape->rank - 3), shape->dims[shape->rank - 3], queries, keys);
}

static Node *reshape_matrices(Node *x, const Shape *by_heads) {
  return g_reshape(x, SHAPE(by_heads->dims[0], by_heads->dims[1], node_dim(x, -2), node_dim(x, -1)));
}

// A mask that all heads share stays a broadcast.
static Node *reshape_mask(Node *mask, const Shape *by_heads) {
  unsigned varying = node_varying_axes(mask);
  if (shape_same(&mask->shape, by_heads) || !has_matrices(&mask->shape, by_heads->dims[2], by_heads->dims[3]) ||
      varying & ((1u << (mask->shape.rank - 2)) - 1))
    return g_reshape(mask, *by_heads);
  mask = g_narrow(mask, varying);
  return g_broadcast(g_reshape(mask, SHAPE(node_dim(mask, -2), node_dim(mask, -1))), *by_heads);
}

// What the masks make of a score of 0, in float32.
static Node *combine_masks(const GraphUses *uses, const ScorePattern *scores, const Shape *by_heads) {
  Graph *graph = scores->product->graph;
  Node *bias = g_literal(graph, DT_F32, *by_heads, (Scalar){.real = 0});
  for (int i = scores->mask_count - 1; i >= 0; i--) {
    const Mask *mask = &scores->masks[i];
    if (!mask->condition) {
      Node *values = reshape_mask(uses->rewritten[mask->values->id], by_heads);
      MaskShape shape = mask_shape(values);
      if (shape.kind == MASK_UNIFORM && shape.lower.real == 0) continue;
      bias = g_add(bias, g_with_number(MAP_MUL, g_cast(values, DT_F32), mask->factor));
      continue;
    }
    Node *condition = reshape_mask(uses->rewritten[mask->condition->id], by_heads);
    Node *fill = g_number(graph, DT_F32, mask->values->literal.real * mask->factor);
    bias = mask->hides_if ? g_select(condition, fill, bias) : g_select(condition, bias, fill);
  }
  return bias;
}

// Whether the bias does nothing that the rule, updated here, cannot do alone.
static bool absorb_bias(const Node *bias, bool is_alone, AttentionRule *rule) {
  MaskShape shape = mask_shape(bias);
  if (shape.kind == MASK_UNKNOWN || shape.lower.real != 0) return false;
  if (shape.kind == MASK_UNIFORM) return true;
  // A finite value hides keys only while the row has another key that nothing hides.
  bool has_visible_key = is_alone && dim_proves_le(dim_const(0), shape.offset);
  if (rule->causal || !(shape.upper.real == -INFINITY || (shape.upper.real <= HIDING && has_visible_key))) return false;
  rule->causal = true;
  rule->causal_offset = shape.offset;
  return true;
}

static Node *simplify_bias(Node *bias, AttentionRule *rule) {
  if (absorb_bias(bias, true, rule)) return NULL;
  Node *small = g_narrow(bias, node_varying_axes(bias) | 3u << 2);
  for (int side = 0; side < 2 && node_is_map(small, MAP_ADD); side++)
    if (absorb_bias(small->inputs[side], false, rule)) return small->inputs[1 - side];
  for (int side = 1; side < 3 && node_is_map(small, MAP_SELECT); side++) {
    const Node *fill = small->inputs[3 - side];
    if (fill->prim != PRIM_LITERAL || fill->literal.real != -INFINITY) continue;
    Node *hiding[] = {small->inputs[0], small->inputs[1], small->inputs[2]};
    hiding[side] = g_number(bias->graph, DT_F32, 0);
    if (absorb_bias(g_broadcast(g_rebuild(small, hiding), small->shape), false, rule)) return small->inputs[side];
  }
  return bias;
}

static bool hides_only_later_keys(Node *hidden, const AttentionRule *rule) {
  MaskShape shape = mask_shape(hidden);
  if (shape.kind == MASK_UNKNOWN || shape.lower.integer) return false;
  return shape.kind == MASK_UNIFORM || (rule->causal && dim_proves_le(rule->causal_offset, shape.offset));
}

// Tags the bias if a mask replaces scores that the causal rule does not hide anyway.
static Node *tag_replacements(const GraphUses *uses, const ScorePattern *scores, const Shape *by_heads, Node *bias,
                              const AttentionRule *rule) {
  if (!bias) return NULL;
  Node *replaced = g_number(bias->graph, DT_BOOL, 0);
  for (const Mask *mask = scores->masks; mask < scores->masks + scores->mask_count; mask++) {
    if (!mask->condition) continue;
    Node *condition = reshape_mask(uses->rewritten[mask->condition->id], by_heads);
    Node *hidden = mask->hides_if ? condition : g_unary(MAP_NOT, condition);
    if (!hides_only_later_keys(hidden, rule)) replaced = g_binary(MAP_OR, replaced, hidden);
  }
  if (node_is_number(replaced, 0)) return bias;
  return g_binary(MAP_OR, g_with_number(MAP_AND, g_bitcast(bias, DT_I32), ~BIAS_REPLACES), g_cast(replaced, DT_I32));
}

// The queries, which take a temperature in place of the scores.
static Node *tempered_queries(const GraphUses *uses, const ScorePattern *scores, Node *q) {
  const Node *tempered = scores->tempered;
  if (!tempered) return q;
  Node *factor = uses->rewritten[tempered->inputs[tempered->inputs[0] == scores->product]->id];
  factor = g_narrow(factor, (1u << (factor->shape.rank - 1)) - 1);
  return g_binary(tempered->op, q, factor);
}

static Node *build_attention(const GraphUses *uses, const ScorePattern *scores, Node *v) {
  AttentionRule rule = {.scale = scores->scale, .empty_row_is_nan = !scores->is_nan_guarded};
  Node *q = without_scale(uses->rewritten[scores->product->inputs[0]->id], &rule.scale, 0);
  Node *k = without_scale(uses->rewritten[scores->product->inputs[1]->id], &rule.scale, 0);
  Shape by_heads = shape_by_heads(scores, q);
  if (!isnormal((float)rule.scale)) return NULL;
  Node *bias = simplify_bias(combine_masks(uses, scores, &by_heads), &rule);
  bias = tag_replacements(uses, scores, &by_heads, bias, &rule);
  DType type = q->type == v->type ? v->type : DT_F32;
  q = g_cast(reshape_matrices(tempered_queries(uses, scores, q), &by_heads), type);
  k = g_cast(reshape_matrices(transpose_matrices(k), &by_heads), type);
  return g_cast(g_attention(q, k, g_cast(reshape_matrices(v, &by_heads), type), bias, rule), v->type);
}

static Node *recognize(GraphUses *uses, const Node *old, Node *rebuilt) {
  // Constant keys or values are weights, which a matmul reads in a packed form.
  if (old->prim != PRIM_MATMUL || !is_single_or_half(old->type) || old->inputs[1]->is_constant) return rebuilt;
  ScorePattern scores = {.scale = 1};
  const Node *weights = old->inputs[0], *logits = trace_softmax(uses, weights, &scores);
  if (!logits || !trace_scores(uses, logits, 2, 0, &scores) || scores.product->inputs[1]->is_constant) return rebuilt;
  Dim keys = node_dim(weights, -1);
  if (!are_equal(node_dim(logits, -1), keys) || !has_matrices(&scores.product->shape, node_dim(weights, -2), keys))
    return rebuilt;
  Node *attention = build_attention(uses, &scores, uses->rewritten[old->inputs[1]->id]);
  return attention ? attention : rebuilt;
}

void recognize_attention(Graph *graph) { rewrite_with_uses(graph, recognize, NULL); }
