// Folds arithmetic with per-channel constants, such as batch norm, into the weights of the GEMM or conv before it. What
// remains is one bias add, directly after the GEMM.
#include <math.h>

#include "passes/pass.h"

enum { MAX_CHAIN = 16 };

// Within this factor of 1, a scale cannot take a float32 weight of any usual size out of range.
static const double WIDEST_SCALE = 0x1p40;
// Adding and then subtracting a large constant is a way to round, so shifts that cancel by this factor are not folded.
static const double CANCELLATION = 0x1p10;
// Scales that lie further apart might leave weights too uneven to be split into halves.
static const double EVEN_SCALES = 0x1p6;

// gemm * scale + shift
typedef struct Affine {
  Node *scale, *shift;
} Affine;

// The non-constant input of a reshape, a transpose or arithmetic with a constant; otherwise NULL.
static Node *carried_input(const Node *node) {
  if (is_rearrangement(node)) return node->inputs[0];
  if (node->prim != PRIM_MAP || node->op < MAP_ADD || node->op > MAP_DIV) return NULL;
  for (int side = 0; side < (node->op == MAP_DIV ? 1 : 2); side++) {
    Node *other = node->inputs[1 - side];
    if (g_narrow(other, node_varying_axes(other))->is_constant) return node->inputs[side];
  }
  return NULL;
}

static bool absorb_map(Affine *affine, const Node *map, const Node *carried, int axis) {
  bool is_first = map->inputs[0] == carried;
  Node *constant = constant_along(map->inputs[is_first], axis);
  if (!constant) return false;
  if (map->op == MAP_MUL || map->op == MAP_DIV) {
    affine->scale = g_binary(map->op, affine->scale, constant);
    if (!node_is_number(affine->shift, 0)) affine->shift = g_binary(map->op, affine->shift, constant);
    return true;
  }
  if (map->op == MAP_SUB && !is_first) affine->scale = g_unary(MAP_NEG, affine->scale);
  affine->shift = is_first ? g_binary(map->op, affine->shift, constant) : g_binary(map->op, constant, affine->shift);
  return true;
}

typedef struct Proof {
  const Affine *stages; // after each map of the chain
  int count;
  bool must_be_even, holds;
} Proof;

// The magnitude in one channel. A vector of one element serves them all.
static double magnitude(const Node *vector, const Scalar *elements, int64_t channel) {
  return fabs(elements[channel % shape_count(&vector->shape).constant].real);
}

// Whether the folded form gives what the chain gives, but for rounding, and has NaN and infinity in the same places.
static void prove(Arena *scratch, void *context) {
  Proof *proof = context;
  const Scalar *earlier = NULL;
  for (const Affine *stage = proof->stages; stage < proof->stages + proof->count; stage++) {
    const Scalar *scales = constant_elements(scratch, stage->scale), *shifts = constant_elements(scratch, stage->shift);
    if (!scales || !shifts) return;
    bool is_addition = earlier && (stage->scale == stage[-1].scale || node_is_map(stage->scale, MAP_NEG));
    int64_t channels = MAX(shape_count(&stage->scale->shape).constant, shape_count(&stage->shift->shape).constant);
    double least = INFINITY, most = 0;
    for (int64_t i = 0; i < channels; i++) {
      double scale = magnitude(stage->scale, scales, i), shift = magnitude(stage->shift, shifts, i);
      if (!isfinite(shift) || !(scale <= WIDEST_SCALE) || (scale != 0 && scale < 1 / WIDEST_SCALE)) return;
      if (is_addition && magnitude(stage[-1].shift, earlier, i) > CANCELLATION * fmax(scale, shift)) return;
      least = fmin(least, scale);
      most = fmax(most, scale);
    }
    if (proof->must_be_even && most > EVEN_SCALES * least) return;
    earlier = shifts;
  }
  proof->holds = true;
}

static Node *scale_weights(const Node *gemm, Node *scale) {
  Node *weights = gemm->inputs[1];
  if (gemm->prim == PRIM_MATMUL || !scale->shape.rank) return g_mul(weights, scale);
  return g_mul(weights, g_view(scale, weights->shape, SHAPE(graph_axis(gemm->graph, 0))));
}

// On the CPU, scaled halves would take twice the memory. Beside a long sum, scaling its result costs next to nothing.
static bool keeps_halves(const PassTarget *pass, const Node *gemm) {
  enum { LONG_SUM = 256 };
  const Node *weights = gemm->inputs[1];
  return pass->target->is_cpu && dtype_is_half(weights->exact_type) &&
         dim_hint(axes_length(weights, summed_axes(gemm, 1))) >= LONG_SUM;
}

// The chain runs from the last node back to the GEMM's user.
static Node *fold_chain(const GraphUses *uses, const Node *gemm, const Node *const *chain, int length) {
  Graph *graph = gemm->graph;
  Affine affine = {g_number(graph, gemm->type, 1), g_number(graph, gemm->type, 0)};
  Affine stages[MAX_CHAIN];
  const PassTarget *pass = uses->context;
  Proof proof = {.stages = stages,
                 .must_be_even =
                     gemm_input_type(gemm) == DT_F32 && target_splits_into_halves(pass->target, pass->precision)};
  int axis = gemm->shape.rank - 1;
  for (int i = length - 1; i >= 0; i--) {
    if (chain[i]->prim == PRIM_VIEW)
      axis = follow_axis(chain[i], axis);
    else if (absorb_map(&affine, chain[i], i + 1 < length ? chain[i + 1] : gemm, axis))
      stages[proof.count++] = affine;
    else
      return NULL;
    if (axis < 0) return NULL;
  }
  // A second copy of the weights is too much to pay for one factor, or for weights that others need as they are.
  bool is_worth_a_copy =
      affine.scale->prim != PRIM_LITERAL && user_count(uses, gemm->inputs[1]) == 1 && !keeps_halves(pass, gemm);
  bool is_scaled = !node_is_number(affine.scale, 1);
  if (is_scaled && !(is_worth_a_copy && can_change_weights(pass, gemm))) return NULL;
  // A lone bias is only moved, so its values need not be read.
  if (is_scaled || proof.count > 1) {
    with_scratch_arena(prove, &proof);
    if (!proof.holds) return NULL;
  }

  const char *origin = graph->origin;
  graph->origin = gemm->origin;
  Node *result = g_rebuild(gemm, (Node *[]){uses->rewritten[gemm->inputs[0]->id], scale_weights(gemm, affine.scale)});
  graph->origin = origin;
  result = g_add(result, affine.shift);
  for (int i = length - 1; i >= 0; i--)
    if (chain[i]->prim == PRIM_VIEW) result = g_rebuild(chain[i], &result);
  return result;
}

static Node *fold(GraphUses *uses, const Node *old, Node *rebuilt) {
  if (old->prim != PRIM_MAP || old->is_constant || !dtype_is_float(old->type)) return rebuilt;
  const Node *chain[MAX_CHAIN], *node = old;
  for (int length = 0; length < MAX_CHAIN;) {
    chain[length++] = node;
    node = carried_input(node);
    if (!node || user_count(uses, node) != 1) break;
    if (!has_constant_weights(node)) continue;
    Node *folded = fold_chain(uses, node, chain, length);
    return folded ? folded : rebuilt;
  }
  return rebuilt;
}

void fold_channel_scales(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, fold, &(PassTarget){target, precision});
}
