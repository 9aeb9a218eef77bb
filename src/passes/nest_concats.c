// Simplifies concats of data that is there already.
//
// A concat that extends an earlier one, as in a dense block, comes to hold that one as its first part. The planner then
// stores the shorter concat in a slice of the longer, so each part is written once.
//
// A concat that swaps two pieces of a tensor, as a roll does, becomes a view. Its reader then needs one load and no
// masks.
#include <string.h>

#include "passes/pass.h"

enum { MAX_CANDIDATES = 8 };

static bool is_prefix(const Node *shorter, const Node *concat) {
  return shorter->concat_axis == concat->concat_axis && shorter->input_count < concat->input_count &&
         !memcmp(shorter->inputs, concat->inputs, (size_t)shorter->input_count * sizeof(Node *));
}

// The latest earlier concat of the same first parts, or NULL.
static const Node *find_prefix(const GraphUses *uses, const Node *concat) {
  const NodeList *users = &uses->users[concat->inputs[0]->id];
  for (int i = users->count - 1, tried = 0; i >= 0 && tried < MAX_CANDIDATES; i--) {
    const Node *user = users->items[i];
    if (!user || user->prim != PRIM_CONCAT || user->id >= concat->id) continue;
    if (is_prefix(user, concat)) return user;
    tried++;
  }
  return NULL;
}

static Node *nest(GraphUses *uses, const Node *old, Node *rebuilt) {
  const Node *prefix = old->prim == PRIM_CONCAT && !old->is_constant ? find_prefix(uses, old) : NULL;
  if (!prefix) return rebuilt;
  NodeList parts = {0};
  LIST_PUSH(uses->scratch, &parts, uses->rewritten[prefix->id]);
  for (int i = prefix->input_count; i < old->input_count; i++)
    LIST_PUSH(uses->scratch, &parts, uses->rewritten[old->inputs[i]->id]);
  return g_concat(parts.items, parts.count, old->concat_axis);
}

void nest_concats(Graph *graph) { rewrite_with_uses(graph, nest, NULL); }

static Node *view_rotation(void *context, const Node *old, Node *concat) {
  (void)context, (void)old;
  if (concat->prim != PRIM_CONCAT || concat->input_count != 2 || concat->is_constant) return concat;
  Node *tail = concat->inputs[0], *head = concat->inputs[1];
  if (!node_is_view(tail, VIEW_INDEX) || !node_is_view(head, VIEW_INDEX) || tail->inputs[0] != head->inputs[0])
    return concat;
  Graph *graph = concat->graph;
  int axis = concat->concat_axis;
  Dim position = graph_axis(graph, axis), length = node_dim(concat, axis), shift = node_dim(head, axis);
  Shape at = graph_axes(graph, concat->shape.rank);
  at.dims[axis] = dim_add(position, shift);
  Shape after_head = view_source_at(head, &at);
  if (!dim_is_const(length) || !shape_same(&after_head, &tail->view.at)) return concat;
  at.dims[axis] = dim_mod(at.dims[axis], length);
  return g_view(head->inputs[0], concat->shape, view_source_at(head, &at));
}

void view_rotations(Graph *graph) { graph_rewrite(graph, view_rotation, NULL); }
