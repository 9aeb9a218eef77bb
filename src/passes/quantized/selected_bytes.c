// A QDQ file dequantises before each concat, max pool or pad, and quantises after it. Those only select elements, so
// this pass quantises before them, and they work on bytes.
#include <math.h>

#include "graph/dequantized.h"
#include "passes/pass.h"

enum { MAX_VISITS = 256 };

// How a whole tensor is quantised.
typedef struct Levels {
  DType type;
  double scale, zero_point;
} Levels;

static Node *quantize(Node *x, Levels levels) {
  return saturated_levels(g_unary(MAP_ROUND, g_with_number(MAP_DIV, x, levels.scale)), levels.zero_point, levels.type);
}

static Node *quantize_number(const Node *like, double number, Levels levels) {
  double low = levels.type == DT_I8 ? INT8_MIN : 0;
  double level = nearbyintf((float)number / (float)levels.scale) + levels.zero_point;
  return g_number(like->graph, levels.type, fmin(fmax(level, low), low + UINT8_MAX));
}

static bool match_levels(Node *x, Node **values, Levels *levels) {
  Dequantized parts;
  if (!dequantized_match(x, &parts) || parts.format) return false;
  if (parts.scale->prim != PRIM_LITERAL || parts.zero_point->prim != PRIM_LITERAL) return false;
  *values = parts.values;
  *levels = (Levels){parts.values->type, parts.scale->literal.real, parts.zero_point->literal.real};
  return true;
}

static Node *quantize_sources(Node *x, Levels to, int *visits);

static Node *quantize_behind_view(const Node *view, Levels to, int *visits) {
  if (view->input_count > 1 && view->inputs[1]->prim != PRIM_LITERAL) return NULL;
  Node *source = quantize_sources(view->inputs[0], to, visits);
  if (!source || view->view.kind != VIEW_PAD) return source ? g_rebuild(view, &source) : NULL;
  Node *fill = quantize_number(view, view->input_count > 1 ? view->inputs[1]->literal.real : 0, to);
  return g_padded_view(source, view->shape, view->view.at, fill);
}

// The quantised node, or NULL unless all its elements are selected from dequantised ones.
static Node *quantize_sources(Node *x, Levels to, int *visits) {
  if (++*visits > MAX_VISITS) return NULL;
  if (x->prim == PRIM_VIEW) return quantize_behind_view(x, to, visits);
  if (x->prim == PRIM_REDUCE && x->reduce.op == MAP_MAX) {
    Node *windows = quantize_sources(x->inputs[0], to, visits);
    return windows ? g_rebuild(x, &windows) : NULL;
  }
  if (x->prim == PRIM_CONCAT) {
    Node **parts = NEW(x->graph->arena, Node *, x->input_count);
    for (int i = 0; i < x->input_count; i++) {
      parts[i] = quantize_sources(x->inputs[i], to, visits);
      if (!parts[i]) return NULL;
    }
    return g_rebuild(x, parts);
  }
  Node *values;
  Levels from;
  if (!match_levels(x, &values, &from)) return NULL;
  bool is_same = from.type == to.type && from.scale == to.scale && from.zero_point == to.zero_point;
  return is_same ? values : quantize(x, to);
}

static Node *quantize_earlier(void *context, const Node *old, Node *node) {
  static const double WIDEST_SCALE = 0x1p60; // within it, dequantising and quantising again changes no byte
  (void)context, (void)old;
  Levels to = {node->type, 1, 0};
  const Node *rounded = node->is_constant ? NULL : rounded_source(node, &to.zero_point);
  if (!rounded || rounded->type != DT_F32 || to.zero_point != floor(to.zero_point)) return node;
  Node *x = rounded->inputs[0];
  if (node_is_map(x, MAP_DIV) && x->inputs[1]->prim == PRIM_LITERAL)
    to.scale = x->inputs[1]->literal.real, x = x->inputs[0];
  if (!(to.scale >= 1 / WIDEST_SCALE && to.scale <= WIDEST_SCALE)) return node;
  Node *bytes = quantize_sources(x, to, &(int){0});
  return bytes ? bytes : node;
}

void select_among_bytes(Graph *graph) { graph_rewrite(graph, quantize_earlier, NULL); }
