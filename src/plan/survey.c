// Facts about each node that fusion decides by.
#include <math.h>

#include "plan/planner.h"

// Folding may grow a constant this much, or up to this size. Beyond that, as when unpacking, it is computed when used.
enum { FOLD_GROWTH = 2, FOLD_FREE_BYTES = 1 << 22, SOURCELESS_LIMIT = 24 };

Layout layout_row_major(void) {
  Layout layout;
  for (int axis = 0; axis < MAX_RANK; axis++) layout.order[axis] = axis;
  return layout;
}

static double byte_count(const Node *node) {
  return (double)dim_hint(shape_count(&node->shape)) * dtype_size(node->type);
}

static void survey_constant(const Planner *planner, NodeState *state) {
  const Node *node = state->node;
  if (!node->is_constant) return;
  state->source_bytes = node->prim == PRIM_CONSTANT ? byte_count(node) : 0;
  for (int i = 0; i < node->input_count; i++) state->source_bytes += state_of(planner, node->inputs[i])->source_bytes;
  bool is_free = !node->input_count || (node->prim == PRIM_VIEW && node->view.kind != VIEW_TRANSPOSE);
  bool stays_small = byte_count(node) <= MAX(FOLD_GROWTH * state->source_bytes, FOLD_FREE_BYTES);
  state->is_weight = node->prim == PRIM_CONSTANT || (planner->folds && !is_free && stays_small);
}

// A window or a broadcast has more axes than its source.
static bool is_plain_view(const Node *node) {
  return node->prim == PRIM_VIEW && (is_one_to_one(node) || node->shape.rank <= node->inputs[0]->shape.rank);
}

static bool masks_or_scales(const Node *node) {
  if (node->prim != PRIM_MAP) return false;
  if (node->op == MAP_MUL || node->op == MAP_DIV)
    return node->inputs[0]->prim == PRIM_LITERAL || node->inputs[1]->prim == PRIM_LITERAL;
  return node->op == MAP_ADD || node->op == MAP_SUB || node->op == MAP_SELECT || node->op == MAP_CAST;
}

static bool broadcasts_vector(const Node *node) {
  if (!node_is_view(node, VIEW_INDEX)) return false;
  unsigned varying = node_varying_axes(node);
  return !(varying & (varying - 1)) &&
         dim_hint(shape_count(&node->shape)) > dim_hint(shape_count(&node->inputs[0]->shape));
}

// The facts that decide how narrowly the input may be stored.
static void note_use(NodeState *input, const NodeState *state, int position) {
  const Node *user = state->node;
  bool is_view = user->prim == PRIM_VIEW, is_reduce = user->prim == PRIM_REDUCE;
  input->feeds_softmax |= (is_reduce && user->reduce.op == MAP_MAX) ||
                          (user->prim == PRIM_ATTENTION && position == 3) ||
                          (state->feeds_softmax && (is_plain_view(user) || masks_or_scales(user)));
  input->is_used_whole |= is_view ? state->is_used_whole : !is_reduce || user->reduce.op != MAP_ADD;
  input->is_gathered |= is_view ? state->is_gathered : user->prim == PRIM_GATHER;
  input->is_factor |= broadcasts_vector(user) || (is_view && is_one_to_one(user) && state->is_factor);
}

static void find_tails(const Planner *planner, Node *const *outputs, int output_count) {
  for (int i = 0; i < output_count; i++) {
    state_of(planner, outputs[i])->tail = outputs[i];
    state_of(planner, outputs[i])->is_used_whole = true;
  }
  for (int position = planner->nodes.count - 1; position >= 0; position--) {
    const Node *user = planner->nodes.items[position];
    const Node *tail = state_of(planner, user)->tail;
    for (int i = 0; i < user->input_count; i++) {
      NodeState *input = state_of(planner, user->inputs[i]);
      input->feeds_product |= is_product(user) || state_of(planner, user)->feeds_product;
      note_use(input, state_of(planner, user), i);
      input->tail = is_one_to_one(user) && (!input->tail || input->tail == tail) ? tail : input->node;
    }
  }
}

static bool is_long(const Node *node, int axis) { return dim_hint(node->shape.dims[axis]) > 1; }

static void set_dense_pace(NodeState *state) {
  double pace = 1;
  for (int i = state->node->shape.rank - 1; i >= 0; i--) {
    int axis = state->layout.order[i];
    state->pace[axis] = (int64_t)MIN(pace, 1e15);
    pace *= (double)MAX(dim_hint(state->node->shape.dims[axis]), 1);
  }
}

// Sorts axes by pace. One that has none stays behind the axis before it.
static void set_layout_from_pace(NodeState *state) {
  int64_t keys[MAX_RANK] = {0};
  for (int axis = 0; axis < state->node->shape.rank; axis++) {
    bool has_pace = state->pace[axis] && is_long(state->node, axis);
    keys[axis] = has_pace ? state->pace[axis] : axis ? keys[axis - 1] : INT64_MAX;
    int slot = axis;
    for (; slot > 0 && keys[state->layout.order[slot - 1]] < keys[axis]; slot--)
      state->layout.order[slot] = state->layout.order[slot - 1];
    state->layout.order[slot] = axis;
  }
}

static double source_position(const NodeState *view, const NodeState *source, int unit_axis) {
  Shape at = {.rank = view->node->shape.rank};
  if (unit_axis >= 0) at.dims[unit_axis] = dim_const(1);
  Shape source_at = view_source_at(view->node, &at);
  double position = 0;
  for (int axis = 0; axis < source_at.rank; axis++)
    position += (double)dim_hint(source_at.dims[axis]) * (double)source->pace[axis];
  return position;
}

static void follow_view(NodeState *view, const NodeState *source) {
  double origin = source_position(view, source, -1);
  for (int axis = 0; axis < view->node->shape.rank; axis++) {
    double step = is_long(view->node, axis) ? source_position(view, source, axis) - origin : 0;
    view->pace[axis] = (int64_t)MIN(MAX(step, -step), 1e15);
  }
  set_layout_from_pace(view);
}

// An axis of the result keeps the pace of the source's axis that it walks or picks from.
static void follow_gather(NodeState *gather, const NodeState *source) {
  const Node *node = gather->node;
  for (int from = 0; from < source->node->shape.rank; from++) {
    int operand = node->indexed.operand[from];
    for (int axis = 0; axis < node->shape.rank; axis++) {
      bool is_walked = operand ? node_varying_axes(node->inputs[operand]) >> axis & 1U
                               : dim_uses(node->indexed.at.dims[from], graph_axis(node->graph, axis));
      if (is_walked && source->pace[from] && (!gather->pace[axis] || !operand)) gather->pace[axis] = source->pace[from];
    }
  }
  set_layout_from_pace(gather);
}

// The input that spans most axes leads; among equals, one that is not row-major, as something chose its layout.
static int leadership(const NodeState *input) {
  int score = 0;
  bool is_permuted = false;
  for (int axis = 0; axis < input->node->shape.rank; axis++) {
    score += input->pace[axis] && is_long(input->node, axis) ? 4 : 0;
    is_permuted |= input->layout.order[axis] != axis;
  }
  return score + (input->node->is_constant ? 0 : 2) + is_permuted;
}

static void choose_layout(const Planner *planner, NodeState *state) {
  const Node *node = state->node;
  state->layout = layout_row_major();
  if (node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA) return;
  if (node->prim == PRIM_VIEW && !state->is_weight) {
    follow_view(state, state_of(planner, node->inputs[0]));
    return;
  }
  if (!state->is_weight && (node->prim == PRIM_MAP || node->prim == PRIM_CONCAT || node->prim == PRIM_REDUCE)) {
    const NodeState *leader = state_of(planner, node->inputs[0]);
    for (int i = 1; i < node->input_count; i++) {
      const NodeState *input = state_of(planner, node->inputs[i]);
      if (leadership(input) > leadership(leader)) leader = input;
    }
    state->layout = leader->layout;
  }
  // Resizing and sampling keep an image channels-last between products.
  if (node->prim == PRIM_GATHER && state->feeds_product && !state->is_weight &&
      state_of(planner, node->inputs[0])->follows_product)
    follow_gather(state, state_of(planner, node->inputs[0]));
  // Heads are nearly always joined again for the next product.
  if (node->prim == PRIM_ATTENTION && !state->is_weight) state->layout = (Layout){{0, 2, 1, 3}};
  set_dense_pace(state);
}

// Its results are no larger than a convolution's.
static bool is_depthwise_or_max_pool(const Node *reduce) {
  const Node *taps = reduce->inputs[0];
  bool is_weighted = reduce->reduce.op == MAP_ADD && node_is_map(taps, MAP_MUL) && taps->inputs[1]->is_constant;
  if (is_weighted) taps = taps->inputs[0];
  bool are_windows = (node_is_view(taps, VIEW_PAD) || node_is_view(taps, VIEW_INDEX)) &&
                     taps->shape.rank > taps->inputs[0]->shape.rank;
  return (is_weighted || reduce->reduce.op == MAP_MAX) && are_windows;
}

// Whether a large value in that input stays large in the node.
static bool passes_magnitude(const Node *node, int input) {
  if (node->prim != PRIM_MAP) return !is_product(node);
  // The literal is a bound, which Clip sets to the type's limit by default.
  if (node->op == MAP_MIN || node->op == MAP_MAX) return node->inputs[input]->prim != PRIM_LITERAL;
  return node->op == MAP_DIV ? input == 0 : node->op < MAP_FLOOR || node->op >= MAP_ADD;
}

static bool exceeds_half(const Planner *planner, const Node *node) {
  enum { LARGEST_HALF = 65504 };
  if (!dtype_is_float(node->type)) return false;
  if (node->prim == PRIM_LITERAL) return isfinite(node->literal.real) && fabs(node->literal.real) > LARGEST_HALF;
  for (int i = 0; i < node->input_count; i++)
    if (state_of(planner, node->inputs[i])->exceeds_half && passes_magnitude(node, i)) return true;
  return false;
}

static void trace_sources(const Planner *planner, NodeState *state) {
  Node *node = state->node;
  bool is_pointwise = node->prim == PRIM_MAP || node->prim == PRIM_VIEW;
  state->sourceless_cost = is_pointwise || node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA ? 1 : -1;
  if (state->is_weight) {
    state->sourceless_cost = -1;
    return;
  }
  state->anchor = is_product(node) ? node : NULL;
  state->follows_product = is_product(node);
  state->follows_reduce = node->prim == PRIM_REDUCE;
  state->is_statistic = state->follows_reduce && !is_depthwise_or_max_pool(node);
  for (int i = 0; i < node->input_count; i++) {
    const NodeState *input = state_of(planner, node->inputs[i]);
    state->follows_product |= input->follows_product;
    state->follows_reduce |= is_one_to_one(node) && input->follows_reduce;
    state->is_statistic |= is_one_to_one(node) && input->is_statistic;
    if (input->anchor && input->tail != input->node && (!state->anchor || input->anchor->id > state->anchor->id))
      state->anchor = input->anchor;
    if (state->sourceless_cost >= 0)
      state->sourceless_cost = input->sourceless_cost < 0 ? -1 : state->sourceless_cost + input->sourceless_cost;
  }
  if (state->sourceless_cost > SOURCELESS_LIMIT) state->sourceless_cost = -1;
}

void survey_nodes(Planner *planner, Node *const *outputs, int output_count) {
  planner->nodes = graph_reachable(planner->arena, outputs, output_count);
  for (int i = 0; i < planner->nodes.count; i++) {
    NodeState *state = NEW(planner->arena, NodeState, 1);
    state->node = planner->nodes.items[i];
    table_put(planner->arena, &planner->states, &state->node->id, sizeof state->node->id, state);
    survey_constant(planner, state);
  }
  find_tails(planner, outputs, output_count);
  for (int i = 0; i < planner->nodes.count; i++) {
    NodeState *state = state_of(planner, planner->nodes.items[i]);
    choose_layout(planner, state);
    trace_sources(planner, state);
    state->exceeds_half = exceeds_half(planner, state->node);
    state->stored_type = natural_stored_type(planner, state);
  }
}
