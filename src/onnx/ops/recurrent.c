// RNN, GRU and LSTM: one GEMM for the inputs of all time steps, and then a fused cell or a loop over the steps.
#include <ctype.h>
#include <math.h>
#include <string.h>

#include "graph/cell.h"
#include "onnx/lower/lowering.h"
#include "onnx/ops/quantized.h"

typedef enum LayerKind { RNN, GRU, LSTM, QUANTIZED_LSTM } LayerKind;
typedef enum Direction { FORWARD, REVERSE, BIDIRECTIONAL } Direction;

enum { IN_X, IN_W, IN_R, IN_BIAS, IN_LENGTHS, IN_HIDDEN, IN_MEMORY, IN_PEEPHOLES, IN_W_SCALE, IN_R_SCALE = 10 };

typedef struct CellActivation {
  const char *name;
  int parameter_count;
  double parameters[2];
} CellActivation;

typedef struct CellType {
  CellKind kind;
  int activation_count;
  const char *activations[CELL_FUNCTIONS];
} CellType;

static const CellType CELL_TYPES[] = {
    [RNN] = {CELL_RNN, 1, {"Tanh"}},
    [GRU] = {CELL_GRU, 2, {"Sigmoid", "Tanh"}},
    [LSTM] = {CELL_LSTM, 3, {"Sigmoid", "Tanh", "Tanh"}},
};

// Those of one direction.
typedef struct CellActivations {
  const CellActivation *items;
  double clip;
} CellActivations;

static Node *apply_activation(const void *context, int which, Node *x) {
  const CellActivations *activations = context;
  const CellActivation *activation = &activations->items[which];
  if (which != CELL_H && activations->clip != INFINITY) x = clamp(x, -activations->clip, activations->clip);
  Node *y = activate(activation->name, x, (Reals){activation->parameter_count, activation->parameters});
  CHECK(y);
  return y;
}

// The quantised LSTM rounds what it multiplies to 8 bits.
static Node *rounded_to_bytes(Node *x) {
  Quantized rounded = quantize_by_range(x);
  return dequantize(rounded.value, rounded.scale, rounded.zero_point);
}

static CellActivation find_activation(const char *name) {
  static const CellActivation KNOWN[] = {
      {"Relu", 0, {0}},
      {"Tanh", 0, {0}},
      {"Sigmoid", 0, {0}},
      {"Softsign", 0, {0}},
      {"Softplus", 0, {0}},
      {"Elu", 1, {1}},
      {"LeakyRelu", 1, {0.01}},
      {"ThresholdedRelu", 1, {1}},
      {"Affine", 2, {1, 0}},
      {"ScaledTanh", 2, {1, 1}},
      {"HardSigmoid", 2, {0.2, 0.5}},
  };
  for (int i = 0; i < COUNT_OF(KNOWN); i++) {
    const char *a = name, *b = KNOWN[i].name;
    while (*a && tolower((unsigned char)*a) == tolower((unsigned char)*b)) a++, b++;
    if (!*a && !*b) return KNOWN[i];
  }
  fail(ERROR_MODEL, "the activation '%s' is unknown", name);
}

// Only the activations that have an alpha or a beta consume one.
static const CellActivation *read_activations(const Op *op, const CellType *type, int count) {
  const OnnxAttribute *names = attr_any(op, "activations");
  REQUIRE(!names || (names->strings && names->count >= count), "attribute 'activations' must hold %d names", count);
  Reals given[] = {attr_floats(op, "activation_alpha"), attr_floats(op, "activation_beta")};
  int used[2] = {0};
  CellActivation *activations = NEW(op->arena, CellActivation, count);
  for (int i = 0; i < count; i++) {
    activations[i] =
        find_activation(names ? (const char *)names->strings[i].data : type->activations[i % type->activation_count]);
    for (int p = 0; p < activations[i].parameter_count && p < COUNT_OF(given); p++)
      if (used[p] < given[p].count) activations[i].parameters[p] = given[p].at[used[p]++];
  }
  return activations;
}

typedef struct Layer {
  Op *op;
  const CellType *type;
  bool is_batch_first;
  int direction_count;
  const CellActivation *activations;
  double clip;
  Node *x;                                  // [steps, batch, features]
  Node *input_weights[2], *input_biases[2]; // by direction; the latter may be NULL
} Layer;

// [features, gates * size]
static Node *weights_of(const Layer *layer, int index, int direction) {
  Op *op = layer->op;
  Node *weights = pick(in_ranked(op, index, 3), 0, direction);
  if (op->variant != QUANTIZED_LSTM) return swap_last_axes(weights);
  int scale_index = index == IN_W ? IN_W_SCALE : IN_R_SCALE;
  Node *scale = pick(in(op, scale_index), 0, direction), *zero_point = pick(in(op, scale_index + 1), 0, direction);
  return dequantize(weights, scale, zero_point);
}

static Node *initial_state(const Layer *layer, int index, int direction, Dim size) {
  Node *state = has_input(layer->op, index) ? pick(in_ranked(layer->op, index, 3), layer->is_batch_first, direction)
                                            : number_like(layer->x, 0);
  return g_broadcast(state, SHAPE(node_dim(layer->x, 1), size));
}

// The biases join the GEMM of the inputs, but for the one that a GRU's reset gate scales.
static Node *input_bias(Cell *cell, Node *biases) {
  Node *first = equal_part(biases, 0, 0, 2), *second = equal_part(biases, 0, 1, 2);
  if (cell->kind == CELL_GRU) {
    cell->bias = equal_part(second, 0, GRU_CANDIDATE, 3);
    Dim size = node_dim(cell->bias, 0);
    second = g_pad(with_length(second, 0, dim_times(size, GRU_CANDIDATE)), 0, dim_const(0), size, NULL);
  }
  return g_add(first, second);
}

static Cell prepare_cell(Layer *layer, int direction, bool is_reversed) {
  Op *op = layer->op;
  CellActivations activations = {&layer->activations[(ptrdiff_t)direction * layer->type->activation_count],
                                 layer->clip};
  Cell cell = {.kind = op->variant == GRU && !attr_int(op, "linear_before_reset", 0) ? CELL_GRU_RESET_FIRST
                                                                                     : layer->type->kind,
               .is_reversed = is_reversed,
               .weights = weights_of(layer, IN_R, direction),
               .peepholes = has_input(op, IN_PEEPHOLES) ? pick(in_ranked(op, IN_PEEPHOLES, 2), 0, direction) : NULL,
               .couples_gates = attr_int(op, "input_forget", 0),
               .activate = apply_activation,
               .context = arena_copy(op->arena, &activations, sizeof activations),
               .round_operand = op->variant == QUANTIZED_LSTM ? rounded_to_bytes : NULL};
  layer->input_weights[direction] = weights_of(layer, IN_W, direction);
  cell.gates = g_matmul(cell.round_operand ? cell.round_operand(layer->x) : layer->x, layer->input_weights[direction]);
  int gate_count = cell_gate_count(cell.kind);
  Dim size = node_dim(cell.weights, 0), width = dim_times(size, gate_count);
  REQUIRE(dim_decide_eq(node_dim(cell.weights, 1), width) && dim_decide_eq(node_dim(cell.gates, 2), width),
          "the weights W and R must both make %d gates of size %lld", gate_count, (long long)dim_hint(size));
  REQUIRE(cell.weights->type == cell.gates->type, "the weights R must have the type of X");
  REQUIRE(!cell.peepholes || dim_decide_eq(node_dim(cell.peepholes, 0), dim_times(size, 3)),
          "the peepholes P must make 3 gates of size %lld", (long long)dim_hint(size));
  REQUIRE(!cell.peepholes || cell.peepholes->type == cell.gates->type, "the peepholes P must have the type of X");
  if (has_input(op, IN_BIAS)) {
    Node *bias = input_bias(&cell, pick(in_ranked(op, IN_BIAS, 2), 0, direction));
    layer->input_biases[direction] = g_broadcast(bias, SHAPE(width));
    cell.gates = g_add(cell.gates, bias);
  }
  if (has_input(op, IN_LENGTHS)) cell.lengths = g_reshape(in(op, IN_LENGTHS), SHAPE(node_dim(layer->x, 1)));
  for (int i = 0; i < cell_state_count(cell.kind); i++) {
    cell.initial[i] = initial_state(layer, IN_HIDDEN + i, direction, size);
    REQUIRE(cell.initial[i]->type == cell.gates->type, "the initial state must have the type of X");
  }
  return cell;
}

// Whether a rule can name the activations, which must be the same in both directions.
static bool name_activations(const Layer *layer, CellRule *rule) {
  static const char *const NAMES[] = {
      [CELL_SIGMOID] = "Sigmoid", [CELL_TANH] = "Tanh", [CELL_RELU] = "Relu", [CELL_HARD_SIGMOID] = "HardSigmoid"};
  const double *hard = NULL;
  for (int i = 0, count = layer->type->activation_count; i < layer->direction_count * count; i++) {
    const CellActivation *activation = &layer->activations[i];
    CellFunction function = 0;
    while (function <= CELL_HARD_SIGMOID && strcmp(activation->name, NAMES[function]) != 0) function++;
    if (function > CELL_HARD_SIGMOID || (i >= count && function != rule->functions[i - count])) return false;
    rule->functions[i % count] = function;
    if (function != CELL_HARD_SIGMOID) continue;
    if (hard && (hard[0] != activation->parameters[0] || hard[1] != activation->parameters[1])) return false;
    hard = activation->parameters;
    rule->slope = (float)hard[0];
    rule->offset = (float)hard[1];
  }
  return true;
}

static bool has_symmetric_bytes(Op *op) {
  Quantized weights = in_quantized(op, IN_R, -1, IN_R_SCALE + 1);
  return weights.value->type == DT_I8 && weights.zero_point && node_is_number(weights.zero_point, 0);
}

// The CPU's loop takes a dozen small steps for each trip, which a larger cell does not notice.
static bool can_fuse_quantized(const Layer *layer, const Cell *cell) {
  const Target *target = layer->op->lowering->request->target;
  return target && target->is_cpu && !cell->peepholes && has_symmetric_bytes(layer->op) &&
         dim_decide_le(node_dim(cell->weights, 0), dim_const(QUANTIZED_CELL_UNITS)) &&
         dim_decide_le(node_dim(layer->x, 1), dim_const(cell->lengths ? 1 : QUANTIZED_CELL_BATCH));
}

// Whether the layer is one that PRIM_RECURRENT stands for. A single step is faster as a GEMV on the whole device.
static bool can_fuse(const Layer *layer, const Cell *cell, CellRule *rule) {
  *rule = (CellRule){cell->kind,          cell->is_reversed,   cell->peepholes,
                     cell->couples_gates, cell->round_operand, .clip = (float)layer->clip};
  return name_activations(layer, rule) && (!rule->is_quantized || can_fuse_quantized(layer, cell)) &&
         dtype_widened(layer->x->type) == DT_F32 && (!cell->lengths || cell->lengths->type == DT_I32) &&
         dim_decide_le(dim_const(2), node_dim(layer->x, 0)) &&
         dim_decide_le(dim_const(1), shape_count(&cell->initial[0]->shape));
}

static Node *scales_and_sums(Op *op, Node *bytes, int direction) {
  Node *sums = drop_axes(g_reduce(MAP_ADD, g_cast(bytes, DT_F32), 1), 1);
  Node *scales = g_cast(pick(in(op, IN_R_SCALE), 0, direction), DT_F32);
  return g_concat((Node *[]){g_broadcast(scales, sums->shape), sums}, 2, 0);
}

// Sets the history, [steps, batch, directions, size], and the final states, [batch, directions, size].
static CellResults run_fused(const Layer *layer, const Cell *cells, CellRule rule) {
  int count = layer->direction_count, states = cell_state_count(rule.kind);
  Dim steps = node_dim(layer->x, 0), batch = node_dim(layer->x, 1);
  Dim size = dim_const(dim_specialize(node_dim(cells[0].weights, 0)));
  Node *gates = g_matmul(layer->x, g_concat(layer->input_weights, count, 1));
  if (layer->input_biases[0]) gates = g_add(gates, g_concat(layer->input_biases, count, 0));
  if (rule.is_quantized) gates = g_concat((Node *[]){cells[0].gates, cells[count - 1].gates}, count, 2);
  Node *weights[2], *initial[2], *extras[2];
  for (int i = 0; i < count; i++) {
    weights[i] = cells[i].weights;
    initial[i] = g_reshape(stack(cells[i].initial, states, 0), SHAPE(dim_const(states), batch, size));
    extras[i] = rule.has_peepholes ? cells[i].peepholes
                : cells[i].bias    ? cells[i].bias
                                   : g_broadcast(number_like(layer->x, 0), SHAPE(size));
    if (!rule.is_quantized) continue;
    weights[i] = pick(in(layer->op, IN_R), 0, i);
    extras[i] = scales_and_sums(layer->op, weights[i], i);
  }
  Node *inputs[CELL_INPUTS] = {widened(gates), widened(stack(weights, count, 0)), widened(stack(initial, count, 2)),
                               widened(stack(extras, count, 0)), cells[0].lengths};
  Node *all = g_recurrent(rule, inputs);
  CellResults results = {.history = g_cast(g_slice(all, 0, dim_const(0), steps, 1), layer->x->type)};
  for (int i = 0; i < states; i++)
    results.final[i] = g_cast(drop_axes(g_slice(all, 0, dim_plus(steps, i), dim_const(1), 1), 1), layer->x->type);
  return results;
}

static CellResults run_loops(const Layer *layer, const Cell *cells) {
  Node *parts[3][2];
  for (int i = 0; i < layer->direction_count; i++) {
    CellResults results = cell_build_loop(&cells[i], layer->op->lowering->region);
    parts[0][i] = results.history;
    parts[1][i] = results.final[0];
    parts[2][i] = results.final[1];
  }
  CellResults results = {.history = stack(parts[0], layer->direction_count, 2)};
  for (int i = 0; i < cell_state_count(cells[0].kind); i++)
    results.final[i] = stack(parts[1 + i], layer->direction_count, 1);
  return results;
}

static void lower_recurrent(Op *op) {
  Direction direction = (Direction)attr_choice(op, "direction");
  Layer layer = {.op = op,
                 .type = &CELL_TYPES[MIN(op->variant, LSTM)],
                 .is_batch_first = attr_int(op, "layout", 0),
                 .direction_count = direction == BIDIRECTIONAL ? 2 : 1,
                 .clip = attr_float(op, "clip", INFINITY)};
  layer.x = g_move_axis(in_ranked(op, IN_X, 3), layer.is_batch_first, 0);
  layer.activations = read_activations(op, layer.type, layer.direction_count * layer.type->activation_count);
  Cell cells[2];
  for (int i = 0; i < layer.direction_count; i++) cells[i] = prepare_cell(&layer, i, i == 1 || direction == REVERSE);
  CellRule rule;
  CellResults results = can_fuse(&layer, cells, &rule) ? run_fused(&layer, cells, rule) : run_loops(&layer, cells);
  out(op, 0, g_move_axis(results.history, 1, layer.is_batch_first ? 0 : 2));
  for (int i = 0; i < cell_state_count(layer.type->kind); i++)
    out(op, 1 + i, g_move_axis(results.final[i], 0, !layer.is_batch_first));
}

#define LAYER                                                                                                          \
  "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional ~hidden_size "            \
  "layout=0|1 ~output_sequence"

const Operator recurrent_operators[] = {
    {"GRU", "", 1, 22, lower_recurrent, GRU,
     "X W R B sequence_lens initial_h !initial_c !P -> Y Y_h : input_forget=0 linear_before_reset " LAYER},
    {"LSTM", "", 1, 22, lower_recurrent, LSTM,
     "X W R B sequence_lens initial_h initial_c P -> Y Y_h Y_c : input_forget " LAYER},
    {"RNN", "", 1, 22, lower_recurrent, RNN,
     "X W R B sequence_lens initial_h !initial_c !P -> Y Y_h : input_forget=0 " LAYER},
    {"DynamicQuantizeLSTM", MICROSOFT_DOMAIN, 1, 1, lower_recurrent, QUANTIZED_LSTM,
     "X W R B sequence_lens initial_h initial_c P W_scale W_zero_point R_scale R_zero_point -> Y Y_h Y_c : "
     "input_forget " LAYER},
    {0},
};
