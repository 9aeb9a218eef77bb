// NonMaxSuppression on a GPU. One primitive chooses the boxes of each class, and the rest joins their lists.
#include <string.h>

#include "onnx/lower/lowering.h"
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
static Node *join_lists(Op *op, Node *chosen, bool is_capped) {
  Graph *graph = op->graph;
  Dim lists = shape_product(&chosen->shape, 0, 2), most = dim_plus(node_dim(chosen, 2), -1);
  Node *classes = dim_as(graph, node_dim(chosen, 1), DT_I32);
  chosen = g_reshape(chosen, SHAPE(lists, node_dim(chosen, 2)));
  Node *counts = pick(chosen, 1, 0), *ends = g_scan(MAP_ADD, counts), *starts = g_sub(ends, counts);
  Dim total =
      capped_data_size(op, g_slice(ends, 0, dim_plus(lists, -1), dim_const(1), 1), dim_mul(lists, most), is_capped);
  Node *position = g_cast(positions(graph, total, 0, 1), DT_I32), *list = find_lists(starts, position);
  Node *place = g_with_number(MAP_ADD, g_sub(position, take(starts, 0, list)), 1);
  Node *box = g_gather(chosen, position->shape, (Shape){.rank = 2}, (Node *[MAX_RANK]){list, place});
  return g_cast(stack((Node *[]){g_div(list, classes), g_binary(MAP_REM, list, classes), box}, 3, 1), DT_I64);
}

#define ALL_ROWS INT64_MAX

// The only element of a later node's constant input, `absent` if it is left out, and otherwise -1.
static int64_t constant_input(Op *op, const OnnxNode *node, int index, int64_t absent) {
  if (index >= node->input_count || node->inputs[index] < 0) return absent;
  const OnnxTensor *initializer = op->lowering->request->model->values.items[node->inputs[index]].initializer;
  Dims dims;
  if (!initializer || (initializer->type != DT_I64 && initializer->type != DT_I32) ||
      !peek_dims(op, lowering_tensor(op->lowering, node->inputs[index]).node, &dims))
    return -1;
  return dims.count == 1 && dim_is_const(dims.at[0]) ? dims.at[0].constant : -1;
}

static int64_t rows_read(Op *op, int value, int depth);

static int64_t rows_read_by(Op *op, const OnnxNode *node, int depth) {
  if (*node->domain || node->output_count != 1 || node->outputs[0] < 0) return ALL_ROWS;
  if (!strcmp(node->op, "Slice")) {
    int64_t end = constant_input(op, node, 2, -1);
    bool takes_first =
        !constant_input(op, node, 1, -1) && !constant_input(op, node, 3, 0) && constant_input(op, node, 4, 1) == 1;
    return takes_first && end > 0 ? end : ALL_ROWS;
  }
  const OnnxAttribute *axis = onnx_attribute(node, !strcmp(node->op, "Gather") ? "axis" : "axes");
  int64_t along = axis && axis->ints && axis->count == 1 ? axis->ints[0]
                  : !strcmp(node->op, "Squeeze")         ? constant_input(op, node, 1, -1)
                                                         : -1;
  bool keeps_rows = !strcmp(node->op, "Identity") || !strcmp(node->op, "Cast") ||
                    (along == 1 && (!strcmp(node->op, "Gather") || !strcmp(node->op, "Squeeze")));
  return keeps_rows ? rows_read(op, node->outputs[0], depth + 1) : ALL_ROWS;
}

static int64_t rows_read_of_output(Op *op, const OnnxGraph *graph, int index, int depth) {
  const OnnxGraph *outer = op->lowering->request->source;
  for (const OnnxNode *node = outer->nodes; node < outer->nodes + outer->node_count; node++)
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph == graph && !strcmp(node->op, "If") && index < node->output_count &&
          node->outputs[index] >= 0)
        return rows_read(op, node->outputs[index], depth + 1);
  return ALL_ROWS;
}

// How many leading rows of the value the model reads. PyTorch's exports set no limit on the boxes that stay, and then
// slice off the best.
static int64_t rows_read(Op *op, int value, int depth) {
  enum { MAX_DEPTH = 8 };
  if (depth > MAX_DEPTH) return ALL_ROWS;
  const OnnxValue *info = &op->lowering->request->model->values.items[value];
  const OnnxGraph *graph = info->graph;
  int64_t most = 1;
  for (int i = 0; i < graph->output_count; i++) {
    int64_t rows = graph->outputs[i] == value ? rows_read_of_output(op, graph, i, depth) : 0;
    most = MAX(most, rows);
  }
  for (int n = info->producer + 1; most < ALL_ROWS && n < graph->node_count && n <= info->last_use; n++) {
    const OnnxNode *node = &graph->nodes[n];
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph) return ALL_ROWS;
    for (int i = 0; i < node->input_count; i++) {
      int64_t rows = node->inputs[i] != value ? 0 : i ? ALL_ROWS : rows_read_by(op, node, depth);
      most = MAX(most, rows);
    }
  }
  return most;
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
  int64_t wanted = has_output(op, 0) ? rows_read(op, op->node->outputs[0], 0) : ALL_ROWS;
  if (wanted < INT32_MAX) most = dim_min(most, dim_const(wanted));
  SuppressRule rule = {attr_int(op, "center_point_box", 0), has_setting(op, 4)};
  Node *inputs[SUPPRESS_INPUTS] = {[SUPPRESS_BOXES] = boxes,
                                   [SUPPRESS_SCORES] = scores,
                                   [SUPPRESS_THRESHOLDS] =
                                       g_concat((Node *[]){threshold(op, 3), threshold(op, 4)}, 2, 0),
                                   [SUPPRESS_LENGTH] = dim_as(op->graph, length, DT_I32)};
  // A limit for each of several classes is seldom reached by all.
  bool is_capped = dim_hint(most) < dim_hint(length) && dim_hint(node_dim(scores, 1)) == 1;
  if (dim_is(shape_count(&scores->shape), 0) || dim_decide_le(most, dim_const(0)))
    out(op, 0, g_literal(op->graph, DT_I64, SHAPE(dim_const(0), dim_const(3)), (Scalar){0}));
  else
    out(op, 0, join_lists(op, g_suppress(rule, inputs, dim_min(most, length)), is_capped));
}

const Operator suppression_operators[] = {
    {"NonMaxSuppression", "", 10, 11, lower_suppression, 0,
     "boxes scores max_output_boxes_per_class iou_threshold score_threshold -> selected_indices : center_point_box"},
    {0},
};
