// Removes constant indices that rise evenly.
//
// Such a gather, as in a resize by a whole factor, becomes a view. A kernel then loads no indices, reads vectors where
// they are adjacent, and loads a pixel once for all the points that it makes. Such a scatter, as PyTorch writes for
// `x[a:b:c] = y`, becomes a choice between two tensors, which fuses with the work before and after it.
#include "passes/pass.h"

enum { FEWEST_INDICES = 4, LEAST_SHARE = 8 };

// Index i is (step * i + offset) / repeats, or the nearest end of the axis where that lies outside.
typedef struct Progression {
  int64_t step, offset, repeats;
} Progression;

static Dim index_at(Progression rule, Dim position, int64_t size) {
  Dim index = dim_div(dim_plus(dim_times(position, rule.step), rule.offset), dim_const(rule.repeats));
  return dim_min(dim_max(index, dim_const(0)), dim_const(size - 1));
}

static bool find_progression(const Scalar *indices, int64_t count, int64_t size, Progression *rule) {
  int64_t middle = count / 2, repeats = MAX(count / size, 1);
  for (int64_t i = 0; i < count; i++)
    if (indices[i].integer < 0 || indices[i].integer >= size) return false;
  int64_t step = repeats > 1 ? 1 : indices[middle + 1].integer - indices[middle].integer;
  int64_t first = middle; // of the run of equal indices
  while (first > middle - repeats + 1 && first && indices[first - 1].integer == indices[middle].integer) first--;
  *rule = (Progression){step, repeats * indices[middle].integer - step * first, repeats};
  for (int64_t i = 0; i < count; i++)
    if (!dim_is(index_at(*rule, dim_const(i), size), indices[i].integer)) return false;
  return step > 0;
}

static Node *view_gather(const GraphUses *uses, Node *node) {
  Node *source = node->inputs[0];
  Shape at = node->indexed.at;
  for (int from = 0; from < at.rank; from++) {
    if (!node->indexed.operand[from]) continue;
    Node *index = node->inputs[node->indexed.operand[from]];
    int axis = 0;
    while (axis < index->shape.rank && node_varying_axes(index) != 1U << axis) axis++;
    if (axis == index->shape.rank || !dim_is_const(node_dim(source, from))) return node;
    const Node *vector = constant_along(index, axis);
    int64_t count = node_dim(index, axis).constant, size = node_dim(source, from).constant;
    const Scalar *indices = vector && count >= FEWEST_INDICES ? constant_elements(uses->scratch, vector) : NULL;
    Progression rule;
    if (!indices || !find_progression(indices, count, size, &rule)) return node;
    // The bounds are left out where no index meets them.
    Dim position = dim_index(node->graph->dims, dim_const(count)), own = graph_axis(node->graph, axis);
    at.dims[from] = dim_substitute(index_at(rule, position, size), 1, &position, &own);
  }
  return g_view(source, node->shape, at);
}

// A coordinate that is `start` plus `step` times that along an axis of the updates, or plus nothing for an axis of -1.
typedef struct Run {
  int axis;
  int64_t start, step;
} Run;

static bool find_run_of_indices(const GraphUses *uses, Node *index, Run *run) {
  index = g_narrow(index, node_varying_axes(index));
  const Scalar *indices = index->is_constant ? constant_elements(uses->scratch, index) : NULL;
  if (!indices) return false;
  *run = (Run){-1, indices[0].integer, 1};
  int64_t count = 1, stride = 1, length = 1;
  for (int axis = index->shape.rank - 1; axis >= 0; count *= node_dim(index, axis--).constant) {
    if (dim_is(node_dim(index, axis), 1) || indices[count].integer == run->start) continue;
    run->axis = axis;
    stride = count;
    length = node_dim(index, axis).constant;
  }
  if (run->start < 0 || run->start > INT32_MAX) return false;
  if (run->axis >= 0) {
    if (indices[stride].integer < run->start || indices[stride].integer > run->start + LEAST_SHARE) return false;
    run->step = indices[stride].integer - run->start;
  }
  for (int64_t i = 0; i < count; i++)
    if (indices[i].integer != run->start + i / stride % length * run->step) return false;
  return true;
}

static bool find_run(const GraphUses *uses, const Node *scatter, int to, Run *run) {
  if (scatter->indexed.operand[to])
    return find_run_of_indices(uses, scatter->inputs[scatter->indexed.operand[to]], run);
  Dim at = scatter->indexed.at.dims[to];
  *run = (Run){scatter->inputs[1]->shape.rank - 1, at.constant, 1};
  while (run->axis >= 0 && !dim_is_const(dim_sub(at, graph_axis(scatter->graph, run->axis)))) run->axis--;
  return run->axis >= 0 || dim_is_const(at);
}

// A few updates to a large tensor are cheaper as they are, and so are those to a cache in place.
static Node *choose_updates(const GraphUses *uses, Node *node) {
  Graph *graph = node->graph;
  Node *target = node->inputs[0], *updates = node->inputs[1];
  if (node->indexed.combine || node->region || graph->appendable.count ||
      dim_hint(shape_count(&updates->shape)) < dim_hint(shape_count(&target->shape)) / LEAST_SHARE)
    return node;
  Shape at = {.rank = updates->shape.rank};
  Node *is_updated = g_number(graph, DT_BOOL, true);
  unsigned walked = 0;
  for (int to = 0; to < target->shape.rank; to++) {
    Run run;
    if (!find_run(uses, node, to, &run) || (run.axis >= 0 && walked >> run.axis & 1U)) return node;
    Dim length = run.axis < 0 ? dim_const(1) : node_dim(updates, run.axis);
    if (!dim_proves_le(dim_plus(dim_times(length, run.step), run.start - run.step + 1), node_dim(target, to)))
      return node;
    Dim own = graph_axis(graph, to), step = dim_const(run.step);
    Dim position = dim_plus(dim_div(own, step), -(run.start / run.step));
    Dim phase = dim_plus(dim_mod(own, step), -(run.start % run.step));
    Node *trues = g_literal(graph, DT_BOOL, SHAPE(length, dim_const(1)), (Scalar){.integer = true});
    Node *is_inside = g_padded_view(trues, target->shape, SHAPE(position, phase), NULL);
    is_updated = g_binary(MAP_AND, is_updated, is_inside);
    if (run.axis < 0) continue;
    walked |= 1U << run.axis;
    at.dims[run.axis] = position;
  }
  if (!is_single_along(updates, ~walked)) return node;
  return g_select(is_updated, g_padded_view(updates, target->shape, at, NULL), target);
}

static Node *remove_indices(GraphUses *uses, const Node *old, Node *node) {
  if (old->prim != node->prim || node->is_constant) return node;
  return node->prim == PRIM_GATHER    ? view_gather(uses, node)
         : node->prim == PRIM_SCATTER ? choose_updates(uses, node)
                                      : node;
}

void remove_regular_indices(Graph *graph) { rewrite_with_uses(graph, remove_indices, NULL); }
