// Convs that read the same image and whose results are added, as the branches of a block that was trained for
// reparameterisation are, become one conv with the sum of their weights.
#include <string.h>

#include "passes/pass.h"

enum { MOST_BRANCHES = 16 };

// Where a conv's result goes, as a term that nothing else needs.
typedef struct Sum {
  const Node *total, *transpose; // the last of the additions, and the one transpose on the way there or NULL
} Sum;

static Sum sum_of(const GraphUses *uses, const Node *node) {
  Sum sum = {0};
  for (const Node *user; user_count(uses, node) == 1 && (user = uses->users[node->id].items[0]); node = user) {
    if (node_is_view(user, VIEW_TRANSPOSE) && !sum.transpose)
      sum.transpose = user;
    else if (!node_is_map(user, MAP_ADD) || user->inputs[0] == user->inputs[1])
      break;
  }
  sum.total = node;
  return sum;
}

static bool is_same_sum(Sum a, Sum b) {
  if (a.total != b.total || !a.transpose != !b.transpose) return false;
  return !a.transpose || !memcmp(a.transpose->view.order, b.transpose->view.order, sizeof(int) * a.total->shape.rank);
}

static bool is_branch(const GraphUses *uses, const Node *conv, const Node *first) {
  if (!conv || conv->prim != PRIM_CONV || !has_constant_weights(conv) || !dtype_is_float(conv->inputs[1]->type) ||
      is_float8_gemm(conv) || conv->inputs[0] != first->inputs[0] || conv->conv.groups != first->conv.groups)
    return false;
  return shape_same(&conv->shape, &first->shape) && is_same_sum(sum_of(uses, conv), sum_of(uses, first));
}

// The conv's weights in their place within the host's window, or NULL if they have none.
static Node *weights_within(const Node *conv, const Node *host) {
  Node *w = conv->inputs[1];
  for (int i = 0; i < conv->conv.rank; i++) {
    int64_t taps = node_dim(w, 1 + i).constant, dilation = host->conv.dilation[i];
    int64_t before = host->conv.pad[i] - conv->conv.pad[i];
    int64_t after = node_dim(host->inputs[1], 1 + i).constant - taps - before / dilation;
    if (conv->conv.stride[i] != host->conv.stride[i] || (taps > 1 && conv->conv.dilation[i] != dilation) ||
        before % dilation || before < 0 || after < 0)
      return NULL;
    w = g_pad(w, 1 + i, dim_const(before / dilation), dim_const(after), NULL);
  }
  return w;
}

// The branch with the largest window takes the weights of the others, which become zeros.
static Node *merge_branch(GraphUses *uses, const Node *old, Node *node) {
  if (old->prim != PRIM_CONV || node->prim != PRIM_CONV) return node;
  const NodeList *readers = &uses->users[old->inputs[0]->id];
  if (readers->count < 2 || readers->count > MOST_BRANCHES || !is_branch(uses, old, old)) return node;
  const Node *branches[MOST_BRANCHES], *host = NULL;
  int count = 0;
  for (int i = 0; i < readers->count; i++) {
    const Node *conv = readers->items[i];
    if (!is_branch(uses, conv, old)) continue;
    branches[count++] = conv;
    if (!host || shape_count(&conv->inputs[1]->shape).constant > shape_count(&host->inputs[1]->shape).constant)
      host = conv;
  }
  for (int i = 0; i < count; i++)
    if (count == 1 || !can_sum_weights(uses->context, branches[i], count)) return node;
  if (old != host)
    return weights_within(old, host) ? g_literal(node->graph, node->type, node->shape, (Scalar){0}) : node;
  Node *w = node->inputs[1];
  for (int i = 0; i < count; i++) {
    Node *term = branches[i] == host ? NULL : weights_within(branches[i], host);
    if (term) w = g_add(w, term);
  }
  return g_rebuild(node, (Node *[]){node->inputs[0], w});
}

void merge_summed_convs(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, merge_branch, &(PassTarget){target, precision});
}
