// Creates, walks and rewrites graphs.
#include <stdlib.h>

#include "graph/forest/forest.h"
#include "graph/node.h"

Graph *graph_create(Arena *arena) {
  Graph *graph = NEW(arena, Graph, 1);
  graph->arena = graph->node_arena = arena;
  graph->dims = dim_pool_create(arena);
  // Made first, so that the axes are ordered alike in every graph.
  graph_axes(graph, MAX_RANK);
  return graph;
}

void graph_drop_nodes(Graph *graph) {
  if (graph->node_arena != graph->arena) arena_destroy(graph->node_arena);
  graph->node_arena = NULL;
}

static void drop_nodes(void *graph) { graph_drop_nodes(graph); }

Graph *graph_create_droppable(Arena *arena) {
  Graph *graph = graph_create(arena);
  arena_defer(arena, drop_nodes, graph);
  graph->node_arena = arena_create();
  return graph;
}

Shape graph_axes(const Graph *graph, int rank) {
  Shape axes = {0};
  for (int i = 0; i < rank; i++) shape_push(&axes, graph_axis(graph, MIN(i, MAX_RANK - 1)));
  return axes;
}

Dim graph_dim_at(const Graph *graph, Dim dim, const Shape *coordinates) {
  if (!dim_has_index(dim)) return dim;
  Shape axes = graph_axes(graph, coordinates->rank);
  return dim_substitute(dim, axes.rank, axes.dims, coordinates->dims);
}

Shape view_source_at(const Node *view, const Shape *coordinates) {
  if (view->view.kind == VIEW_RESHAPE) return shape_remap(&view->shape, coordinates, &view->inputs[0]->shape);
  return coordinates_at(view->graph, &view->view.at, coordinates);
}

static void visit(Arena *arena, Table *seen, NodeList *found, Node *node) {
  if (table_get(seen, &node->id, sizeof node->id)) return;
  table_put(arena, seen, &node->id, sizeof node->id, node);
  LIST_PUSH(arena, found, node);
}

static int compare_ids(const void *a, const void *b) { return (*(Node *const *)a)->id - (*(Node *const *)b)->id; }

NodeList graph_reachable(Arena *arena, Node *const *roots, int root_count) {
  Table seen = {0};
  NodeList found = {0};
  for (int i = 0; i < root_count; i++) visit(arena, &seen, &found, roots[i]);
  for (int i = 0; i < found.count; i++) {
    const Node *node = found.items[i];
    for (int j = 0; j < node->input_count; j++) visit(arena, &seen, &found, node->inputs[j]);
  }
  if (found.count) qsort(found.items, (size_t)found.count, sizeof(Node *), compare_ids);
  return found;
}

typedef struct GraphRewrite {
  Graph *graph;
  Node *(*rule)(void *context, const Node *old, Node *rebuilt);
  void *context;
} GraphRewrite;

static void rewrite_nodes(Arena *scratch, void *context) {
  const GraphRewrite *rewrite = context;
  Graph *graph = rewrite->graph;
  NodeList nodes = graph_reachable(scratch, graph->outputs.items, graph->outputs.count), inputs = {0};
  Node **replacements = NEW(scratch, Node *, graph->node_count);
  for (int i = 0; i < nodes.count; i++) {
    Node *old = nodes.items[i];
    bool changed = false;
    inputs.count = 0;
    for (int j = 0; j < old->input_count; j++) {
      LIST_PUSH(scratch, &inputs, replacements[old->inputs[j]->id]);
      changed |= inputs.items[j] != old->inputs[j];
    }
    graph->origin = old->origin;
    Node *replacement = rewrite->rule(rewrite->context, old, changed ? g_rebuild(old, inputs.items) : old);
    CHECK(replacement->type == old->type);
    // Sizes that are equal only under a guard may have come back in another form.
    replacements[old->id] = replacement == old ? old : g_reshape(replacement, old->shape);
  }
  for (int i = 0; i < graph->outputs.count; i++) graph->outputs.items[i] = replacements[graph->outputs.items[i]->id];
}

void graph_rewrite(Graph *graph, Node *(*rule)(void *context, const Node *old, Node *rebuilt), void *context) {
  const char *origin = graph->origin;
  with_scratch_arena(rewrite_nodes, &(GraphRewrite){graph, rule, context});
  graph->origin = origin;
}

static Node *rebuild_map(const Node *node, Node *const *inputs) {
  if (node->op == MAP_CAST) return g_cast(inputs[0], node->type);
  if (node->op == MAP_BITCAST) return g_bitcast(inputs[0], node->type);
  if (node->op == MAP_SELECT) return g_select(inputs[0], inputs[1], inputs[2]);
  return node->input_count == 1 ? g_unary(node->op, inputs[0]) : g_binary(node->op, inputs[0], inputs[1]);
}

static Node *rebuild_view(const Node *node, Node *const *inputs) {
  if (node->view.kind == VIEW_RESHAPE) return g_reshape(inputs[0], node->shape);
  if (node->view.kind == VIEW_TRANSPOSE) return g_transpose(inputs[0], node->view.order);
  if (node->view.kind == VIEW_INDEX) return g_view(inputs[0], node->shape, node->view.at);
  return g_padded_view(inputs[0], node->shape, node->view.at, inputs[1]);
}

static Node *rebuild_indexed(const Node *node, Node *const *inputs) {
  Node *indices[MAX_RANK] = {0};
  for (int i = 0; i < node->indexed.at.rank; i++)
    if (node->indexed.operand[i]) indices[i] = inputs[node->indexed.operand[i]];
  if (node->prim == PRIM_GATHER) return g_gather(inputs[0], node->shape, node->indexed.at, indices);
  return g_scatter(inputs[0], inputs[1], node->indexed.at, indices, node->indexed.combine);
}

// For primitives that have nothing to simplify.
static Node *with_inputs(const Node *node, Node *const *inputs) {
  Node draft = *node;
  draft.inputs = (Node **)inputs;
  return node_intern(&draft);
}

Node *g_rebuild(const Node *node, Node *const *inputs) {
  switch (node->prim) {
  case PRIM_MAP: return rebuild_map(node, inputs);
  case PRIM_VIEW: return rebuild_view(node, inputs);
  case PRIM_CONCAT: return g_concat(inputs, node->input_count, node->concat_axis);
  case PRIM_GATHER:
  case PRIM_SCATTER: return rebuild_indexed(node, inputs);
  case PRIM_REDUCE: return g_reduce(node->reduce.op, inputs[0], node->reduce.axes);
  case PRIM_SCAN: return g_scan_by(node->scan, inputs[0]);
  case PRIM_SORT: return g_partial_sort(inputs[0], node->sort, node_dim(node, -1));
  case PRIM_FOREST: return g_forest(inputs[0], node->forest);
  case PRIM_MATMUL: return node->blocks.scale ? with_inputs(node, inputs) : g_batched_matmul(inputs[0], inputs[1]);
  case PRIM_CONV: return g_conv(inputs[0], inputs[1], node->conv, &node->shape.dims[1]);
  case PRIM_ATTENTION: return g_attention_of(attention_inputs(node, inputs), node->attention);
  default: return node->input_count ? with_inputs(node, inputs) : (Node *)node;
  }
}
