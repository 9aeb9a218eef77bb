// A GPU runs a reducing scatter (scatter-add and the like) deterministically, by applying in sequence all updates that
// might collide. Where those are many, this pass sorts them by target and does a segmented tree reduction, which is
// also deterministic. Every update then stores its segment's total. If the target has no more rows than there are
// updates, as in a graph network, each row fetches its own total instead, and the updates are read about once.
#include "passes/pass.h"

enum { LONGEST_SERIAL_LOOP = 512, MOST_LINE_WORK = 8192, SORT_WORK = 25, RADIX = 8, BLOCK = 16 };
// On CUDA, a group of threads shares the loop of each line, which can then be longer.
enum { LONGEST_SHARED_LOOP = 8192, MOST_SHARED_UPDATES = 1 << 20 };

// The updates' axes: those along which they might collide, those that only the indices follow, and the rest.
typedef struct Roles {
  unsigned colliding, lines, width;
} Roles;

// Fails unless each coordinate that no index supplies is fixed, or is an axis of the updates.
static bool find_roles(const Node *scatter, Roles *roles) {
  int rank = scatter->inputs[1]->shape.rank;
  unsigned used = 0, varying = 0;
  for (int i = 0; i < scatter->shape.rank; i++) {
    Dim at = scatter->indexed.at.dims[i];
    if (scatter->indexed.operand[i]) {
      varying |= node_varying_axes(scatter->inputs[scatter->indexed.operand[i]]);
    } else if (!dim_is_const(at)) {
      int axis = 0;
      while (axis < rank && !dim_same(at, graph_axis(scatter->graph, axis))) axis++;
      if (axis == rank) return false;
      used |= 1U << axis;
    }
  }
  *roles = (Roles){~used & ((1U << rank) - 1), used & varying, used & ~varying};
  return true;
}

static void order_axes(const Node *x, Roles roles, int *order) {
  const unsigned parts[] = {roles.lines, roles.colliding, roles.width};
  for (int part = 0, count = 0; part < COUNT_OF(parts); part++)
    for (int axis = 0; axis < x->shape.rank; axis++)
      if (parts[part] >> axis & 1U) order[count++] = axis;
}

// [lines, colliding, width]
static Node *by_roles(Node *x, Roles roles) {
  int order[MAX_RANK];
  order_axes(x, roles, order);
  Shape shape = SHAPE(axes_length(x, roles.lines), axes_length(x, roles.colliding), axes_length(x, roles.width));
  return g_reshape(g_transpose(x, order), shape);
}

static Node *in_shape_of(Node *updates, Node *x, Roles roles) {
  int order[MAX_RANK], back[MAX_RANK];
  order_axes(updates, roles, order);
  for (int i = 0; i < updates->shape.rank; i++) back[order[i]] = i;
  return g_transpose(g_reshape(x, g_transpose(updates, order)->shape), back);
}

// Equal for the updates of a line that collide. A bad index gives any key, and is reported by the last step.
static Node *keys_of(const Node *scatter, Roles roles) {
  Node *keys = g_number(scatter->graph, DT_I64, 0);
  for (int axis = 0; axis < scatter->shape.rank; axis++) {
    if (!scatter->indexed.operand[axis]) continue;
    Node *index = g_cast(g_narrow(scatter->inputs[scatter->indexed.operand[axis]], ~roles.width), DT_I64);
    Node *size = g_dim(scatter->graph, node_dim(scatter, axis));
    keys = g_add(g_mul(keys, size), g_select(g_with_number(MAP_LT, index, 0), g_add(index, size), index));
  }
  return by_roles(g_cast(keys, DT_I32), roles);
}

static Node *taken_at(Node *x, Node *places) {
  Shape shape = SHAPE(node_dim(x, 0), node_dim(places, 1), node_dim(x, 2));
  return g_gather(x, shape, graph_axes(x->graph, 3), (Node *[MAX_RANK]){NULL, places});
}

static Node *later_by(Node *x, int64_t distance, double fill) {
  return g_pad(x, 1, dim_const(-distance), dim_const(distance), g_number(x->graph, x->type, fill));
}

// Combines each value with all later ones that have the same key.
static Node *reduce_segments(MapOp op, Node *values, Node *keys) {
  for (int64_t span = 1; dim_decide_lt(dim_const(span), node_dim(keys, 1)); span *= RADIX) {
    Node *total = values;
    for (int64_t distance = span; distance < RADIX * span; distance += span) {
      Node *is_in_segment = g_binary(MAP_EQ, later_by(keys, distance, -1), keys);
      total = g_select(is_in_segment, g_binary(op, total, later_by(values, distance, 0)), total);
    }
    values = total;
  }
  return values;
}

// All are [lines, colliding, 1], but for the values, which keep their order and have a width.
typedef struct SortedUpdates {
  MapOp op;
  Node *values;
  Node *order, *keys;
  Node *firsts; // by update: the sorted place at which its segment starts
} SortedUpdates;

static Node *places_along(Graph *graph, Dim lines, Dim count, int64_t step) {
  return g_cast(g_iota(graph, SHAPE(lines, count, dim_const(1)), dim_times(graph_axis(graph, 1), step)), DT_I32);
}

static SortedUpdates sorted_updates(MapOp op, Node *values, Node *keys) {
  Graph *graph = values->graph;
  Shape lines = shape_of(2, keys->shape.dims);
  Node *order = g_reshape(g_sort(g_reshape(keys, lines), false), keys->shape);
  keys = taken_at(keys, order);
  Node *places = places_along(graph, lines.dims[0], lines.dims[1], 1);
  Node *zeros = g_literal(graph, DT_I32, keys->shape, (Scalar){0});
  Node *firsts = g_select(g_binary(MAP_EQ, later_by(keys, -1, -1), keys), zeros, places);
  firsts = g_reshape(g_scan(MAP_MAX, g_reshape(firsts, lines)), keys->shape);
  firsts = g_scatter(zeros, firsts, graph_axes(graph, 3), (Node *[MAX_RANK]){NULL, order}, MAP_NONE);
  return (SortedUpdates){op, values, order, keys, firsts};
}

static Node *last_place(const Node *x) { return g_cast(g_dim(x->graph, dim_plus(node_dim(x, 1), -1)), DT_I32); }

// Combines the values from each of these sorted places to the end of its segment, or of its block if that comes first.
static Node *reduce_within_blocks(const SortedUpdates *sorted, Node *starts) {
  Graph *graph = starts->graph;
  Dim lines = node_dim(starts, 0), count = node_dim(starts, 1), width = node_dim(sorted->values, 2);
  Node *wanted = g_add(starts, g_cast(g_iota(graph, SHAPE(dim_const(BLOCK)), graph_axis(graph, 0)), DT_I32));
  Node *last = g_binary(MAP_MIN, g_with_number(MAP_OR, starts, BLOCK - 1), last_place(sorted->keys));
  Shape flat = SHAPE(lines, dim_times(count, BLOCK), dim_const(1));
  Node *places = g_reshape(g_binary(MAP_MIN, wanted, last), flat);
  Node *is_alike =
      g_binary(MAP_EQ, g_reshape(taken_at(sorted->keys, places), wanted->shape), taken_at(sorted->keys, starts));
  Node *counts = g_reshape(g_binary(MAP_AND, is_alike, g_binary(MAP_LE, wanted, last)), flat);
  // What does not count is read from the first update, which stays in the cache.
  Node *values =
      taken_at(sorted->values, g_select(counts, taken_at(sorted->order, places), g_number(graph, DT_I64, 0)));
  values =
      g_select(counts, values, g_literal(graph, values->type, (Shape){0}, map_op_identity(sorted->op, values->type)));
  values = g_reduce(sorted->op, g_reshape(values, SHAPE(lines, count, dim_const(BLOCK), width)), 1U << 2);
  return g_reshape(values, SHAPE(lines, count, width));
}

// The totals of the segments that start at these sorted places. Only the totals of blocks take the passes of a tree.
static Node *reduce_from(const SortedUpdates *sorted, Node *starts) {
  Dim blocks = dim_ceil_div(node_dim(sorted->keys, 1), dim_const(BLOCK));
  Node *heads = places_along(starts->graph, node_dim(starts, 0), blocks, BLOCK), *keys = taken_at(sorted->keys, heads);
  Node *rests = reduce_segments(sorted->op, reduce_within_blocks(sorted, heads), keys);
  Node *wanted = g_with_number(MAP_ADD, g_with_number(MAP_DIV, starts, BLOCK), 1);
  Node *next = g_binary(MAP_MIN, wanted, last_place(keys)), *own = reduce_within_blocks(sorted, starts);
  Node *goes_on = g_binary(MAP_AND, g_binary(MAP_EQ, next, wanted),
                           g_binary(MAP_EQ, taken_at(keys, next), taken_at(sorted->keys, starts)));
  return g_select(goes_on, g_binary(sorted->op, own, taken_at(rests, next)), own);
}

// The roles of the target's axes. Fails unless one index picks among few rows, and the updates span every other axis.
static bool find_target_roles(const Node *scatter, Roles roles, Roles *own) {
  const Node *updates = scatter->inputs[1];
  *own = (Roles){0};
  for (int i = 0, axis = 0; i < scatter->shape.rank; i++) {
    if (scatter->indexed.operand[i]) {
      if (own->colliding) return false;
      own->colliding = 1U << i;
      continue;
    }
    if (dim_is(node_dim(scatter, i), 1)) {
      own->width |= 1U << i;
      continue;
    }
    while (axis < updates->shape.rank && !dim_same(scatter->indexed.at.dims[i], graph_axis(scatter->graph, axis)))
      axis++;
    if (axis == updates->shape.rank || !dim_decide_eq(node_dim(updates, axis), node_dim(scatter, i))) return false;
    *(roles.lines >> axis++ & 1U ? &own->lines : &own->width) |= 1U << i;
  }
  return dim_hint(axes_length(scatter, own->colliding)) <= dim_hint(axes_length(updates, roles.colliding));
}

static Node *by_rows_of_target(const Node *scatter, Roles roles, Roles own, const SortedUpdates *sorted) {
  Graph *graph = scatter->graph;
  Node *target = scatter->inputs[0], *before = by_roles(g_cast(target, sorted->values->type), own);
  Node *none =
      g_literal(graph, DT_I32, SHAPE(node_dim(before, 0), node_dim(before, 1), dim_const(1)), (Scalar){.integer = -1});
  Node *index = by_roles(g_narrow(scatter->inputs[2], ~roles.width), roles);
  Node *starts = g_scatter(none, sorted->firsts, graph_axes(graph, 3), (Node *[MAX_RANK]){NULL, index}, MAP_NONE);
  Node *after = g_binary(sorted->op, before, reduce_from(sorted, g_with_number(MAP_MAX, starts, 0)));
  return g_cast(in_shape_of(target, g_select(g_with_number(MAP_LT, starts, 0), before, after), own), scatter->type);
}

static Node *sort_scatter(void *context, const Node *old, Node *node) {
  const Target *target = context;
  Roles roles;
  if (old->prim != PRIM_SCATTER || node->prim != PRIM_SCATTER || !node->indexed.combine || node->is_constant ||
      node->input_count == 2 || node->type == DT_BOOL || !find_roles(node, &roles))
    return node;
  Node *data = node->inputs[0], *updates = node->inputs[1], *indices[MAX_RANK] = {0};
  // With many lines or a wide slice, the serial loops have enough parallelism.
  int64_t lines = dim_hint(axes_length(updates, roles.lines)), width = dim_hint(axes_length(updates, roles.width));
  int64_t longest = target->is_portable ? 0 : MIN(LONGEST_SHARED_LOOP, MOST_SHARED_UPDATES / MAX(lines * width, 1));
  if (lines * (SORT_WORK + width) > MOST_LINE_WORK ||
      dim_decide_le(axes_length(updates, roles.colliding), dim_const(MAX(longest, LONGEST_SERIAL_LOOP))))
    return node;
  for (int axis = 0; axis < node->shape.rank; axis++)
    if (node->indexed.operand[axis]) indices[axis] = node->inputs[node->indexed.operand[axis]];
  DType type = dtype_widened(node->type);
  MapOp op = node->indexed.combine;
  SortedUpdates sorted = sorted_updates(op, by_roles(g_cast(updates, type), roles), keys_of(node, roles));
  Roles own;
  if (width >= BLOCK && find_target_roles(node, roles, &own)) return by_rows_of_target(node, roles, own, &sorted);
  Node *totals = taken_at(reduce_segments(op, taken_at(sorted.values, sorted.order), sorted.keys), sorted.firsts);
  Node *before = g_cast(g_gather(data, updates->shape, node->indexed.at, indices), type);
  Node *after = g_cast(g_binary(op, before, in_shape_of(updates, totals, roles)), node->type);
  return g_scatter(data, after, node->indexed.at, indices, MAP_NONE);
}

void sort_crowded_scatters(Graph *graph, const Target *target) { graph_rewrite(graph, sort_scatter, (void *)target); }
