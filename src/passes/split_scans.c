// Turns a long scan of few rows into a multi-level scan of chunks, because a GPU scans each row in one workgroup.
#include "passes/pass.h"

enum { LONGEST_UNSPLIT = 8192, ENOUGH_ROWS = 256, CHUNK = 2048 };

static bool is_long(const Node *x) {
  return dim_hint(shape_product(&x->shape, 0, x->shape.rank - 1)) < ENOUGH_ROWS &&
         !dim_decide_le(node_dim(x, -1), dim_const(LONGEST_UNSPLIT));
}

// Each chunk is scanned alone, and then combined with the total of the chunks before it.
static Node *scan_in_chunks(MapOp op, Node *x) {
  if (!is_long(x)) return g_scan(op, x);
  Dim length = node_dim(x, -1), rows = shape_product(&x->shape, 0, x->shape.rank - 1), one = dim_const(1);
  Node *identity = g_literal(x->graph, x->type, (Shape){0}, map_op_identity(op, x->type));
  Node *within = g_scan(op, in_chunks(g_reshape(x, SHAPE(rows, length)), 1, CHUNK, identity));
  Dim chunks = node_dim(within, 1);
  Node *totals = g_reshape(g_slice(within, 2, dim_const(CHUNK - 1), one, 1), SHAPE(rows, chunks));
  Node *earlier = scan_in_chunks(op, g_pad(totals, 1, one, dim_const(-1), identity));
  Node *whole = g_binary(op, g_reshape(earlier, SHAPE(rows, chunks, one)), within);
  return g_reshape(g_slice(g_reshape(whole, SHAPE(rows, dim_times(chunks, CHUNK))), 1, dim_const(0), length, 1),
                   x->shape);
}

static Node *split(void *context, const Node *old, Node *node) {
  (void)context;
  if (old->prim != PRIM_SCAN || node->prim != PRIM_SCAN || node->is_constant || !is_long(node)) return node;
  return g_cast(scan_in_chunks(node->scan.op, g_cast(node->inputs[0], dtype_widened(node->type))), node->type);
}

void split_long_scans(Graph *graph) { graph_rewrite(graph, split, NULL); }
