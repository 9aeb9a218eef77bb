// Moves a constant computation to another graph, where another thread can work on it.
#include "graph/node.h"

static Dim copy_dim(const Graph *from, Graph *to, Dim dim);

// A constant node holds no symbol but its own axes.
static Dim copy_atom(const Graph *from, Graph *to, const DimAtom *atom) {
  for (int axis = 0; atom->kind == ATOM_INDEX && axis < MAX_RANK; axis++)
    if (dim_as_atom(graph_axis(from, axis)) == atom) return graph_axis(to, axis);
  CHECK(atom->kind != ATOM_INDEX && atom->kind != ATOM_SIZE);
  Dim a = copy_dim(from, to, atom->a), b = copy_dim(from, to, atom->b);
  return atom->kind == ATOM_DIV ? dim_div(a, b) : atom->kind == ATOM_MIN ? dim_min(a, b) : dim_max(a, b);
}

static Dim copy_dim(const Graph *from, Graph *to, Dim dim) {
  Dim sum = dim_const(dim.constant);
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    const DimTerm *term = &dim.sum->terms[i];
    Dim product = dim_const(term->factor);
    for (int j = 0; j < term->product->count; j++)
      product = dim_mul(product, copy_atom(from, to, term->product->atoms[j]));
    sum = dim_add(sum, product);
  }
  return sum;
}

static Node *copy_node(Arena *scratch, Graph *to, const Node *node, const Table *copies) {
  Node draft = *node;
  draft.graph = to;
  draft.inputs = NEW(scratch, Node *, node->input_count);
  for (int i = 0; i < node->input_count; i++) draft.inputs[i] = table_get(copies, &node->inputs[i]->id, sizeof(int));
  Shape *at = node->prim == PRIM_VIEW ? &draft.view.at : NULL;
  if (node->prim == PRIM_GATHER || node->prim == PRIM_SCATTER) at = &draft.indexed.at;
  for (int axis = 0; at && axis < at->rank; axis++) at->dims[axis] = copy_dim(node->graph, to, at->dims[axis]);
  if (node->prim == PRIM_IOTA) draft.iota = copy_dim(node->graph, to, node->iota);
  if (node->prim == PRIM_CONSTANT && node->owns_data)
    draft.data = arena_copy(to->arena, node->data, constant_bytes(node));
  to->origin = node->origin;
  return node_intern(&draft);
}

Node *graph_copy_constant(Arena *arena, Arena *scratch, Node *root) {
  CHECK(root->is_constant);
  Graph *graph = graph_create(arena);
  NodeList nodes = graph_reachable(scratch, &root, 1);
  Table copies = {0};
  for (int i = 0; i < nodes.count; i++)
    table_put(scratch, &copies, &nodes.items[i]->id, sizeof(int), copy_node(scratch, graph, nodes.items[i], &copies));
  return table_get(&copies, &root->id, sizeof(int));
}
