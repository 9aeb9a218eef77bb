// Recognises attention that a model spells out, and replaces it with the primitive:
//
//   matmul(Q, K') -> a score function, such as soft-capping -> scales, additive masks and Wheres -> a floor
//                 -> a column of sinks -> softmax -> a guard against NaN, a mask or a factor -> rounding to float8
//                 -> matmul(P, V), or matmul(V', P') where channels come first
//
// All but the products and the softmax are optional.
// Casts and reshapes may stand anywhere in between. The match walks backwards from the second matmul, and fails where a
// value on the way has another user.
#include <float.h>
#include <math.h>

#include "passes/attention_masks.h"
#include "passes/pass.h"

enum { MAX_CHAIN = 16, MAX_VIEWS = 8 };

// What lies between the two products. All nodes are old ones.
typedef struct ScorePattern {
  const Node *product;
  const Node *tempered; // the product times or over a temperature that all keys share, or NULL
  double scale;
  int op_count, mask_count;
  ScoreOp ops[MAX_SCORE_OPS]; // the last one applied comes first
  ScoreMask masks[MAX_CHAIN]; // the last one applied comes first
  Shape by_heads;             // the shape nearest to the softmax that has four axes, if there is one
  const Node *sink;           // a last column of the scores, which has no value
  ScoreMask late_mask;        // a Where that puts zeros in place of probabilities, if it has a condition
  Node *late_factor;          // of the probabilities, or NULL
  bool is_nan_guarded;        // probabilities that are NaN are replaced with zeros
} ScorePattern;

// Whether the node is a view that moves nothing. Lowering puts one between sizes that are equal only under a guard.
static bool is_identity_view(const Node *node) {
  if (!node_is_view(node, VIEW_INDEX) || node->view.at.rank != node->shape.rank) return false;
  for (int i = 0; i < node->shape.rank; i++) {
    bool stays = dim_is(node_dim(node, i), 1) || dim_same(node->view.at.dims[i], graph_axis(node->graph, i));
    if (!stays || dim_hint(node_dim(node, i)) != dim_hint(node_dim(node->inputs[0], i))) return false;
  }
  for (int i = 0; i < node->shape.rank; i++) dim_decide_eq(node_dim(node, i), node_dim(node->inputs[0], i));
  return true;
}

static bool is_single_or_half(DType type) { return type == DT_F32 || dtype_is_half(type); }

// Whether the node only changes the shape or the float type.
static bool keeps_elements(const Node *node) {
  if (node_is_map(node, MAP_CAST)) return is_single_or_half(node->inputs[0]->type);
  return node_is_view(node, VIEW_RESHAPE) || is_identity_view(node);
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

// If the node applies a function to each element of an input, perhaps with a literal, returns that input.
static const Node *score_op_input(const Node *node, ScoreOp *op) {
  if (node->prim != PRIM_MAP) return NULL;
  *op = (ScoreOp){node->op, 0};
  switch (node->op) {
  case MAP_NEG:
  case MAP_ABS:
  case MAP_SQRT:
  case MAP_EXP:
  case MAP_LOG:
  case MAP_TANH:
  case MAP_ERF:
  case MAP_SIGMOID: return node->inputs[0];
  case MAP_MUL:
  case MAP_MIN:
  case MAP_MAX: break;
  default: return NULL;
  }
  int side = node->inputs[0]->prim != PRIM_LITERAL;
  if (node->inputs[side]->prim != PRIM_LITERAL) return NULL;
  op->operand = (float)node->inputs[side]->literal.real;
  return node->inputs[1 - side];
}

// The scale that has been gathered so far applies after the op.
static bool add_score_op(ScorePattern *pattern, ScoreOp op) {
  if (pattern->op_count + 2 > MAX_SCORE_OPS || !isnormal((float)pattern->scale)) return false;
  if (pattern->scale != 1) pattern->ops[pattern->op_count++] = (ScoreOp){MAP_MUL, (float)pattern->scale};
  pattern->ops[pattern->op_count++] = op;
  pattern->scale = 1;
  return true;
}

// Whether the node is x - max(x) along the keys. The softmax does that anyway.
static bool subtracts_row_max(const GraphUses *uses, const Node *node) {
  if (!node_is_map(node, MAP_SUB) || user_count(uses, node->inputs[1]) != 1) return false;
  Node *x = node->inputs[0], *max = g_reduce(MAP_MAX, x, 1U << (x->shape.rank - 1));
  const Node *subtracted = node->inputs[1];
  if (subtracted->prim != PRIM_VIEW || subtracted->inputs[0] != max || user_count(uses, max) != 1) return false;
  return subtracted == g_broadcast(max, x->shape);
}

// If the node raises scores to the lowest float32, returns them.
static const Node *floored_input(const Node *node) {
  for (int side = 0; side < 2 && node_is_map(node, MAP_MAX) && node->type == DT_F32; side++) {
    const Node *floor = node->inputs[side], *scores = node->inputs[1 - side];
    if (floor->prim == PRIM_LITERAL && floor->literal.real == -FLT_MAX) return scores;
  }
  return NULL;
}

static bool trace_scores(const GraphUses *uses, const Node *node, int users, int depth, ScorePattern *pattern);

static bool trace_past_mask(const GraphUses *uses, const Node *node, ScoreMask mask, int depth, ScorePattern *pattern) {
  ScorePattern attempt = *pattern;
  attempt.masks[attempt.mask_count++] = mask;
  if (!trace_scores(uses, node, 1, depth + 1, &attempt)) return false;
  *pattern = attempt;
  return true;
}

// Walks from the softmax input back to the first matmul. `users` is how many the node may have.
static bool trace_scores(const GraphUses *uses, const Node *node, int users, int depth, ScorePattern *pattern) {
  if (depth == MAX_CHAIN || user_count(uses, node) != users) return false;
  if (node->shape.rank == 4 && !pattern->by_heads.rank) pattern->by_heads = node->shape;
  pattern->product = node;
  if (node->prim == PRIM_MATMUL) return true;
  Node *const *inputs = node->inputs;
  const Node *source = keeps_elements(node) ? inputs[0] : scaled_input(node, &pattern->scale);
  if (source) return trace_scores(uses, source, 1, depth + 1, pattern);
  source = tempered_product(uses, node);
  if (source) {
    pattern->tempered = node;
    pattern->product = source;
    return true;
  }
  source = pattern->op_count || pattern->mask_count || pattern->scale != 1 ? NULL : floored_input(node);
  if (source && trace_past_mask(uses, source, (ScoreMask){0}, depth, pattern)) return true;
  ScoreOp op;
  source = score_op_input(node, &op);
  if (source) return add_score_op(pattern, op) && trace_scores(uses, source, 1, depth + 1, pattern);
  if (pattern->op_count) return false; // masks come after the score function
  if (!pattern->mask_count && subtracts_row_max(uses, node))
    return trace_scores(uses, inputs[0], 2, depth + 1, pattern);
  bool ends_in_sink = node->prim == PRIM_CONCAT && node->input_count == 2 && dim_is(node_dim(inputs[1], -1), 1) &&
                      node->concat_axis == node->shape.rank - 1;
  if (ends_in_sink && !pattern->sink && !pattern->mask_count && pattern->scale == 1) {
    pattern->sink = inputs[1];
    return trace_scores(uses, inputs[0], 1, depth + 1, pattern);
  }
  if (node_is_map(node, MAP_SUB))
    return trace_past_mask(uses, inputs[0], (ScoreMask){.values = inputs[1], .factor = -pattern->scale}, depth,
                           pattern);
  for (int side = 0; side < 2 && node_is_map(node, MAP_ADD); side++)
    if (trace_past_mask(uses, inputs[side], (ScoreMask){.values = inputs[1 - side], .factor = pattern->scale}, depth,
                        pattern))
      return true;
  for (int side = 1; side < 3 && node_is_map(node, MAP_SELECT); side++) {
    const Node *fill = inputs[3 - side];
    if (fill->prim == PRIM_LITERAL && fill->literal.real * pattern->scale <= MASKING_VALUE)
      return trace_past_mask(uses, inputs[side], (ScoreMask){inputs[3 - side], inputs[0], side == 2, pattern->scale},
                             depth, pattern);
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

// If the node is a tensor that was rounded to float8, with a scale that takes 1 to the top of that type's range,
// returns the tensor. Otherwise returns the node.
static const Node *before_float8(const GraphUses *uses, const Node *node) {
  const double TOP = 448, TOLERANCE = 0.01; // the scale itself is a rounded half
  double scale = 1, step = 0;
  const Node *at = node;
  for (int depth = 0; at && depth < MAX_CHAIN && user_count(uses, at) == 1; depth++) {
    if (at->type == DT_F8E4M3FN) step = scale;
    if (step * TOP > 1 - TOLERANCE && step * TOP < 2 && fabs(scale - 1) < TOLERANCE) return at;
    bool adds_zero = (node_is_map(at, MAP_ADD) || node_is_map(at, MAP_SUB)) && node_is_number(at->inputs[1], 0);
    bool converts = node_is_map(at, MAP_CAST) && (at->type == DT_F8E4M3FN || is_single_or_half(at->type));
    at = adds_zero || converts ? at->inputs[0] : scaled_input(at, &scale);
  }
  return node;
}

// If the node is all but the last column of its input, returns that.
static const Node *before_dropping_sink(const Node *node) {
  Node *x = node->prim == PRIM_VIEW ? node->inputs[0] : NULL;
  if (!x || !x->shape.rank || x->shape.rank != node->shape.rank) return NULL;
  bool is_shorter = dim_same(dim_plus(node_dim(node, -1), 1), node_dim(x, -1));
  return is_shorter && g_slice(x, x->shape.rank - 1, dim_const(0), node_dim(node, -1), 1) == node ? x : NULL;
}

static bool holds_booleans(const Node *x) {
  while (is_rearrangement(x) || node_is_view(x, VIEW_INDEX) || node_is_map(x, MAP_CAST)) x = x->inputs[0];
  return x->type == DT_BOOL;
}

// If the node masks probabilities, or has a factor for each of their rows, returns them. A factor for each key will go
// into V, and so must be 0 or 1.
static const Node *before_late_weights(const Node *node, ScorePattern *pattern) {
  if (pattern->late_factor || pattern->late_mask.condition || node->shape.rank < 2) return NULL;
  for (int side = 1; side < 3 && node_is_map(node, MAP_SELECT); side++) {
    if (!node_is_number(node->inputs[3 - side], 0)) continue;
    pattern->late_mask = (ScoreMask){.condition = node->inputs[0], .masks_if = side == 2};
    return node->inputs[side];
  }
  for (int side = 0; side < 2 && node_is_map(node, MAP_MUL); side++) {
    enum { BY_QUERY = 1, BY_KEY = 2 };
    unsigned varying = node_varying_axes(node->inputs[side]) >> (node->shape.rank - 2);
    if (varying & BY_KEY && (varying & BY_QUERY || !holds_booleans(node->inputs[side]))) continue;
    pattern->late_factor = node->inputs[side];
    return node->inputs[1 - side];
  }
  return NULL;
}

// The input of the softmax that gives these probabilities, or NULL.
static Node *trace_softmax(const GraphUses *uses, const Node *node, ScorePattern *pattern, int *dropped_columns) {
  for (int depth = 0, users = 1; depth < MAX_CHAIN && user_count(uses, node) == users; depth++) {
    const Node *guarded = nan_guarded(node);
    const Node *source = guarded ? guarded : keeps_elements(node) ? node->inputs[0] : before_dropping_sink(node);
    *dropped_columns += source && !guarded && !keeps_elements(node);
    if (!source && !*dropped_columns && !pattern->is_nan_guarded) source = before_late_weights(node, pattern);
    if (source) {
      node = source;
      users = guarded ? 2 : 1;
      pattern->is_nan_guarded |= guarded != NULL;
      continue;
    }
    if (!node_is_map(node, MAP_DIV) || !node_is_map(node->inputs[0], MAP_EXP)) return NULL;
    const Node *powers = node->inputs[0], *shifted = powers->inputs[0];
    if (!node_is_map(shifted, MAP_SUB) || user_count(uses, powers) != 2 || !node->shape.rank) return NULL;
    return g_softmax(shifted->inputs[0], node->shape.rank - 1) == node ? shifted->inputs[0] : NULL;
  }
  return NULL;
}

// Moves positive literal factors of Q or K, also from below views, into `scale`.
static Node *without_scale(Node *x, double *scale, int depth) {
  if (depth == MAX_VIEWS) return x;
  Node *source = scaled_input(x, scale);
  if (source) return without_scale(source, scale, depth + 1);
  if (x->prim != PRIM_VIEW || x->view.kind == VIEW_PAD) return x;
  source = without_scale(x->inputs[0], scale, depth + 1);
  return source == x->inputs[0] ? x : g_rebuild(x, &source);
}

static Node *transposed(Node *x) { return g_move_axis(x, x->shape.rank - 2, x->shape.rank - 1); }

// Turns K' into K. It looks below a reshape of the batch, where it may cancel a transpose, so the batch has any shape.
static Node *transpose_matrices(Node *x) {
  if (node_is_view(x, VIEW_RESHAPE) && shape_has_matrices(&x->inputs[0]->shape, node_dim(x, -2), node_dim(x, -1)))
    x = x->inputs[0];
  return transposed(x);
}

// The scores as [batch, heads, queries, keys]. A batch that the model flattened for its matmuls is taken apart again,
// so that each axis has one stride.
static Shape shape_by_heads(const ScorePattern *pattern, const Node *q) {
  const Shape *shape = &pattern->product->shape;
  Dim queries = node_dim(pattern->product, -2), keys = node_dim(pattern->product, -1);
  if (shape_has_matrices(&pattern->by_heads, queries, keys)) return pattern->by_heads;
  const Shape *source = node_is_view(q, VIEW_RESHAPE) ? &q->inputs[0]->shape : &q->shape;
  if (source->rank == 4 && shape_has_matrices(source, queries, node_dim(q, -1)))
    return SHAPE(source->dims[0], source->dims[1], queries, keys);
  if (shape->rank == 2) return SHAPE(dim_const(1), dim_const(1), queries, keys);
  return SHAPE(shape_product(shape, 0, shape->rank - 3), shape->dims[shape->rank - 3], queries, keys);
}

static Node *reshape_matrices(Node *x, const Shape *by_heads) {
  return g_reshape(x, SHAPE(by_heads->dims[0], by_heads->dims[1], node_dim(x, -2), node_dim(x, -1)));
}

static Node *build_bias(const GraphUses *uses, const ScorePattern *pattern, const Shape *by_heads,
                        AttentionRule *rule) {
  ScoreMask masks[MAX_CHAIN];
  for (int i = 0; i < pattern->mask_count; i++) {
    ScoreMask *mask = &masks[i];
    *mask = pattern->masks[pattern->mask_count - 1 - i];
    Node **tensor = mask->condition ? &mask->condition : &mask->values;
    if (*tensor) *tensor = uses->rewritten[(*tensor)->id];
  }
  return masks_to_bias(pattern->product, masks, pattern->mask_count, by_heads, rule);
}

// A temperature scales whole rows of the scores, so it can be applied to Q instead.
static Node *tempered_queries(const GraphUses *uses, const ScorePattern *pattern, Node *q) {
  const Node *tempered = pattern->tempered;
  if (!tempered) return q;
  Node *factor = uses->rewritten[tempered->inputs[tempered->inputs[0] == pattern->product]->id];
  factor = g_narrow(factor, (1u << (factor->shape.rank - 1)) - 1);
  return g_binary(tempered->op, q, factor);
}

// A Where after the softmax must repeat the last one before it, whose keys then have no weight unless the row has no
// other. It gives zeros to such rows, which minus infinity does by itself.
static bool absorb_late_mask(ScorePattern *pattern) {
  ScoreMask *early = &pattern->masks[0];
  if (pattern->mask_count != 1 || early->condition != pattern->late_mask.condition ||
      early->masks_if != pattern->late_mask.masks_if || pattern->sink)
    return false;
  if (early->values->literal.real * early->factor > dominating_bias(pattern->product->type)) return false;
  early->factor = INFINITY; // of a negative literal
  return true;
}

// The tensor as [batch, heads, queries or 1, keys or 1], or NULL if it does not have the matrices of the scores.
static Node *by_scores(const GraphUses *uses, const Node *old, const Shape *by_heads, Dim keys) {
  if (!shape_has_matrices(&old->shape, by_heads->dims[2], keys)) return NULL;
  Node *x = uses->rewritten[old->id];
  unsigned constant_along = ~node_varying_axes(x) & 3U << (x->shape.rank - 2);
  return reshape_matrices(g_narrow(x, ~constant_along), by_heads);
}

// Returns NULL if the scale is no normal float32.
static Node *build_attention(const GraphUses *uses, const ScorePattern *pattern, Node *v) {
  AttentionRule rule = {.scale = pattern->scale,
                        .empty_row_is_nan = !pattern->is_nan_guarded && !pattern->late_mask.condition && !pattern->sink,
                        .nan_row_is_zero = pattern->is_nan_guarded};
  for (int i = pattern->op_count - 1; i >= 0; i--) rule.score_ops[rule.score_op_count++] = pattern->ops[i];
  Node *q = without_scale(uses->rewritten[pattern->product->inputs[0]->id], &rule.scale, 0);
  Node *k = without_scale(uses->rewritten[pattern->product->inputs[1]->id], &rule.scale, 0);
  Shape by_heads = shape_by_heads(pattern, q);
  if (!isnormal((float)rule.scale)) return NULL;
  Node *bias = build_bias(uses, pattern, &by_heads, &rule);
  q = reshape_matrices(tempered_queries(uses, pattern, q), &by_heads);
  k = reshape_matrices(transpose_matrices(k), &by_heads);
  v = reshape_matrices(v, &by_heads);
  Node *sink = pattern->sink ? by_scores(uses, pattern->sink, &by_heads, dim_const(1)) : NULL;
  Node *factor = pattern->late_factor ? by_scores(uses, pattern->late_factor, &by_heads, by_heads.dims[3]) : NULL;
  if ((pattern->sink && !sink) || (pattern->late_factor && !factor)) return NULL;
  bool weighs_keys = factor && !dim_is(node_dim(factor, 3), 1);
  if (factor) factor = g_cast(factor, v->type);
  if (weighs_keys) v = g_mul(v, g_move_axis(factor, 2, 3));
  Node *y = g_attention_of((AttentionInputs){{q, k, v, bias, [ATTENTION_INPUT_SINK] = sink}}, rule);
  return factor && !weighs_keys ? g_mul(y, factor) : y;
}

// Constant keys or values are weights, which matmuls read in a packed form. Fusing pays only on a GPU, and where the
// scores are more than those weights.
static bool is_better_as_weights(const PassTarget *pass, const Node *p, const Node *weights, Dim depth) {
  return weights->is_constant && (pass->target->is_cpu || dim_hint(node_dim(p, -2)) < dim_hint(depth));
}

// `p` is an old node, and `v` a new one. Returns NULL unless their product is attention.
static Node *attention_of_product(const GraphUses *uses, const Node *product, const Node *p, Node *v) {
  ScorePattern pattern = {.scale = 1};
  // An online softmax has no finished probabilities to round. Its own, which are halves, are nearer to the true ones.
  const PassTarget *pass = uses->context;
  bool may_keep_bits = !pass->target->is_cpu && may_sum_narrowly(pass->precision, product);
  int sinks = 0;
  const Node *logits = trace_softmax(uses, may_keep_bits ? before_float8(uses, p) : p, &pattern, &sinks);
  if (!logits || !trace_scores(uses, logits, 2, 0, &pattern) || sinks != (pattern.sink != NULL)) return NULL;
  const Node *k = pattern.product->inputs[1];
  if (is_better_as_weights(pass, p, k, node_dim(k, -2)) || is_better_as_weights(pass, p, v, node_dim(v, -1)))
    return NULL;
  Dim keys = node_dim(p, -1), columns = dim_plus(keys, sinks);
  if (dim_hint(node_dim(logits, -1)) != dim_hint(columns) || !dim_decide_eq(node_dim(logits, -1), columns)) return NULL;
  if (!shape_has_matrices(&pattern.product->shape, node_dim(p, -2), keys)) return NULL;
  if (pattern.late_mask.condition && !absorb_late_mask(&pattern)) return NULL;
  return build_attention(uses, &pattern, v);
}

// If the node is a tensor with its matrices transposed, and nothing else uses it, returns that tensor.
static const Node *before_transposing(const GraphUses *uses, const Node *node) {
  for (; user_count(uses, node) == 1 && node->shape.rank >= 2; node = node->inputs[0]) {
    if (node_is_view(node, VIEW_TRANSPOSE)) return transposed(node->inputs[0]) == node ? node->inputs[0] : NULL;
    if (!keeps_elements(node) || !shape_has_matrices(&node->inputs[0]->shape, node_dim(node, -2), node_dim(node, -1)))
      break;
  }
  return NULL;
}

static Node *recognize(GraphUses *uses, const Node *old, Node *rebuilt) {
  if (old->prim != PRIM_MATMUL || !is_single_or_half(old->type) || old->is_constant) return rebuilt;
  Node *attention = attention_of_product(uses, old, old->inputs[0], uses->rewritten[old->inputs[1]->id]);
  if (attention) return attention;
  const Node *p = before_transposing(uses, old->inputs[1]);
  attention = p ? attention_of_product(uses, old, p, transposed(uses->rewritten[old->inputs[0]->id])) : NULL;
  return attention ? transposed(attention) : rebuilt;
}

void recognize_attention(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, recognize, &(PassTarget){target, precision});
}
