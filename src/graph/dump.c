// Prints a graph, a node a line.
#include <inttypes.h>

#include "graph/graph.h"

static const char *const prim_names[] = {"input", "constant", "literal",  "iota",    "map",
                                         "view",  "concat",   "gather",   "scatter", "reduce",
                                         "scan",  "sort",     "contract", "conv",    "attention"};
static const char *const view_names[] = {"reshape", "transpose", "index", "pad"};

static void print_dims(Text *text, const Shape *shape, const int *operands, const Node *node) {
  text_printf(text, "[");
  for (int i = 0; i < shape->rank; i++) {
    if (i) text_printf(text, ",");
    if (operands && operands[i])
      text_printf(text, "%%%d", node->inputs[operands[i]]->id);
    else
      dim_print(text, shape->dims[i]);
  }
  text_printf(text, "]");
}

static void print_ints(Text *text, const char *name, const int *values, int count) {
  text_printf(text, " %s=", name);
  for (int i = 0; i < count; i++) text_printf(text, "%s%d", i ? "," : "", values[i]);
}

static void print_attributes(Text *text, const Node *node) {
  switch (node->prim) {
  case PRIM_INPUT: text_printf(text, " %d", node->input_index); break;
  case PRIM_LITERAL:
    if (dtype_is_float(node->type))
      text_printf(text, " %g", node->literal.real);
    else
      text_printf(text, " %" PRId64, node->literal.integer);
    break;
  case PRIM_IOTA:
    text_printf(text, " ");
    dim_print(text, node->iota);
    break;
  case PRIM_MAP: text_printf(text, " %s", map_op_name(node->op)); break;
  case PRIM_VIEW:
    text_printf(text, " %s", view_names[node->view.kind]);
    if (node->view.kind != VIEW_RESHAPE) print_dims(text, &node->view.at, NULL, node);
    break;
  case PRIM_CONCAT: text_printf(text, " axis=%d", node->concat_axis); break;
  case PRIM_GATHER:
  case PRIM_SCATTER:
    text_printf(text, " %s", node->indexed.combine ? map_op_name(node->indexed.combine) : "at");
    print_dims(text, &node->indexed.at, node->indexed.operand, node);
    break;
  case PRIM_REDUCE:
  case PRIM_SCAN: text_printf(text, " %s", map_op_name(node->reduce.op)); break;
  case PRIM_SORT: text_printf(text, " %s", node->sort.descending ? "descending" : "ascending"); break;
  case PRIM_CONV:
    print_ints(text, "groups", &node->conv.groups, 1);
    print_ints(text, "stride", node->conv.stride, node->conv.rank);
    print_ints(text, "dilation", node->conv.dilation, node->conv.rank);
    print_ints(text, "pad", node->conv.pad, node->conv.rank);
    break;
  case PRIM_ATTENTION:
    text_printf(text, " scale=%g%s", node->attention.scale, node->attention.causal ? " causal=" : "");
    if (node->attention.causal) dim_print(text, node->attention.causal_offset);
    break;
  case PRIM_CONSTANT:
  case PRIM_MATMUL: break;
  }
}

void graph_dump(Text *text, const Graph *graph) {
  NodeList nodes = graph_reachable(text->arena, graph->outputs.items, graph->outputs.count);
  for (int i = 0; i < nodes.count; i++) {
    const Node *node = nodes.items[i];
    text_printf(text, "%%%d: %s", node->id, dtype_name(node->type));
    print_dims(text, &node->shape, NULL, node);
    text_printf(text, " = %s", prim_names[node->prim]);
    print_attributes(text, node);
    for (int j = 0; j < node->input_count; j++) text_printf(text, " %%%d", node->inputs[j]->id);
    if (node->origin) text_printf(text, "  # %s", node->origin);
    text_printf(text, "\n");
  }
  text_printf(text, "outputs");
  for (int i = 0; i < graph->outputs.count; i++) text_printf(text, " %%%d", graph->outputs.items[i]->id);
  text_printf(text, "\n");
}
