// What the passes share.
#include "passes/pass.h"

typedef struct SurveyedRewrite {
  Graph *graph;
  Node *(*rule)(Survey *survey, const Node *old, Node *twin);
  Survey survey;
} SurveyedRewrite;

static void add_user(Survey *survey, const Node *node, Node *user) {
  NodeList *users = &survey->users[node->id];
  if (!users->count || users->items[users->count - 1] != user) LIST_PUSH(survey->scratch, users, user);
}

static Node *apply_rule(void *context, const Node *old, Node *twin) {
  SurveyedRewrite *rewrite = context;
  Node **rewritten = &rewrite->survey.rewritten[old->id];
  if (!*rewritten) *rewritten = g_reshape(rewrite->rule(&rewrite->survey, old, twin), old->shape);
  return *rewritten;
}

static void survey_and_rewrite(Arena *scratch, void *context) {
  SurveyedRewrite *rewrite = context;
  Graph *graph = rewrite->graph;
  Survey *survey = &rewrite->survey;
  survey->scratch = scratch;
  survey->users = NEW(scratch, NodeList, graph->node_count);
  survey->rewritten = NEW(scratch, Node *, graph->node_count);
  NodeList nodes = graph_reachable(scratch, graph->outputs.items, graph->outputs.count);
  for (int i = 0; i < nodes.count; i++)
    for (int j = 0; j < nodes.items[i]->input_count; j++) add_user(survey, nodes.items[i]->inputs[j], nodes.items[i]);
  for (int i = 0; i < graph->outputs.count; i++) add_user(survey, graph->outputs.items[i], NULL);
  graph_rewrite(graph, apply_rule, rewrite);
}

void rewrite_with_survey(Graph *graph, Node *(*rule)(Survey *survey, const Node *old, Node *twin),
                         const void *context) {
  with_scratch_arena(survey_and_rewrite, &(SurveyedRewrite){graph, rule, {.context = context}});
}

Node *constant_along(Node *node, int axis) {
  if (node_varying_axes(node) & ~(1u << axis)) return NULL;
  Node *vector = g_reshape(g_narrow(node, 1u << axis), SHAPE(node_dim(node, axis)));
  return vector->is_constant ? vector : NULL;
}

Dim axes_length(const Node *x, unsigned axes) {
  Dim length = dim_const(1);
  for (int i = 0; i < x->shape.rank; i++)
    if (axes >> i & 1) length = dim_mul(length, node_dim(x, i));
  return length;
}

Node *in_chunks(Node *x, int axis, int chunk, Node *fill) {
  Dim length = node_dim(x, axis), chunks = dim_ceil_div(length, dim_const(chunk));
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; i++) {
    if (i == axis) shape_push(&shape, chunks);
    shape_push(&shape, i == axis ? dim_const(chunk) : node_dim(x, i));
  }
  return g_reshape(g_pad(x, axis, dim_const(0), dim_sub(dim_times(chunks, chunk), length), fill), shape);
}
