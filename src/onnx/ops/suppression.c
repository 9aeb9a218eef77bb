// NonMaxSuppression on a GPU. One primitive chooses the boxes of each class, and the rest joins their lists.
#include "onnx/ops/parts.h"

// An empty tensor counts as a setting that is left out.
static bool has_setting(Op *op, int index) {
  return has_input(op, index) && !dim_decide_eq(shape_count(&in(op, index)->shape), dim_const(0));
}

static Node *threshold(Op *op, int index) {
  Node *value = has_setting(op, index) ? pick(flattened(in(op, index)), 0, 0) : g_number(op->graph, DT_F32, 0);
  return g_reshape(g_cast(value, DT_F32), SHAPE(dim_const(1)));
}

// For each position, the last list that starts at or before it, by a binary search.
static Node *find_lists(Node *starts, Node *position) {
  Dim count = node_dim(starts, 0);
  int64_t step = 1;
  while (!dim_decide_le(count, dim_const(step))) step *= 2;
  Node *list = g_broadcast(number_like(position, 0), position->shape);
  while (step /= 2) {
    Node *probe = clamped_index(g_with_number(MAP_ADD, list, (double)step), count);
    list = g_select(g_binary(MAP_LE, take(starts, 0, probe), position), probe, list);
  }
  return list;
}

// From [batch, classes, 1 + most], as g_suppress gives it, to rows of batch entry, class and box.
static Node *join_lists(Op *op, Node *chosen) {
  Graph *graph = op->graph;
  Dim lists = shape_product(&chosen->shape, 0, 2), most = dim_plus(node_dim(chosen, 2), -1);
  Node *classes = dim_as(graph, node_dim(chosen, 1), DT_I32);
  chosen = g_reshape(chosen, SHAPE(lists, node_dim(chosen, 2)));
  Node *counts = pick(chosen, 1, 0), *ends = g_scan(MAP_ADD, counts), *starts = g_sub(ends, counts);
  Dim total = data_size(op, g_slice(ends, 0, dim_plus(lists, -1), dim_const(1), 1), dim_mul(lists, most));
  Node *position = g_cast(positions(graph, total, 0, 1), DT_I32), *list = find_lists(starts, position);
  Node *place = g_with_number(MAP_ADD, g_sub(position, take(starts, 0, list)), 1);
  Node *box = g_gather(chosen, position->shape, (Shape){.rank = 2}, (Node *[MAX_RANK]){list, place});
  return g_cast(stack((Node *[]){g_div(list, classes), g_binary(MAP_REM, list, classes), box}, 3, 1), DT_I64);
}

// The host step also takes the nodes that are at fault, and says why.
static void lower_suppression(Op *op) {
  if (!may_size_by_data(op) || !has_device_control(op)) run_on_host(op);
  Node *boxes = in(op, 0), *scores = in(op, 1);
  if (boxes->type != DT_F32 || scores->type != DT_F32 || boxes->shape.rank != 3 || scores->shape.rank != 3 ||
      !dim_decide_eq(node_dim(boxes, 0), node_dim(scores, 0)) || !dim_decide_eq(node_dim(boxes, 2), dim_const(4)) ||
      !dim_decide_eq(node_dim(boxes, 1), node_dim(scores, 2)))
    run_on_host(op);
  Dim length = node_dim(scores, 2), most = has_setting(op, 2) ? in_dims(op, 2).at[0] : dim_const(0);
  SuppressRule rule = {attr_int(op, "center_point_box", 0), has_setting(op, 4)};
  Node *inputs[SUPPRESS_INPUTS] = {[SUPPRESS_BOXES] = boxes,
                                   [SUPPRESS_SCORES] = scores,
                                   [SUPPRESS_THRESHOLDS] =
                                       g_concat((Node *[]){threshold(op, 3), threshold(op, 4)}, 2, 0),
                                   [SUPPRESS_LENGTH] = dim_as(op->graph, length, DT_I32)};
  if (dim_is(shape_count(&scores->shape), 0) || dim_decide_le(most, dim_const(0)))
    out(op, 0, g_literal(op->graph, DT_I64, SHAPE(dim_const(0), dim_const(3)), (Scalar){0}));
  else
    out(op, 0, join_lists(op, g_suppress(rule, inputs, dim_min(most, length))));
}

const Operator suppression_operators[] = {
    {"NonMaxSuppression", "", 10, 11, lower_suppression, 0,
     "boxes scores max_output_boxes_per_class iou_threshold score_threshold -> selected_indices : center_point_box"},
    {0},
};
