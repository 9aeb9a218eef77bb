// RNN, GRU and LSTM: one GEMM for the inputs of all time steps, then the recurrence unrolled.
#include <ctype.h>
#include <math.h>

#include "onnx/ops/quantized.h"

typedef enum CellKind { CELL_RNN, CELL_GRU, CELL_LSTM, CELL_QUANTIZED_LSTM } CellKind;
typedef enum Direction { FORWARD, REVERSE, BIDIRECTIONAL } Direction;

enum { IN_X, IN_W, IN_R, IN_BIAS, IN_LENGTHS, IN_HIDDEN, IN_MEMORY, IN_PEEPHOLES, IN_W_SCALE, IN_R_SCALE = 10 };
enum { LSTM_INPUT, LSTM_OUTPUT, LSTM_FORGET, LSTM_CANDIDATE };
enum { GRU_UPDATE, GRU_RESET, GRU_CANDIDATE };
enum { MAX_ACTIVATIONS = 3, MAX_STEPS = 1 << 15 };

typedef struct CellActivation {
  const char *name;
  int parameter_count;
  double parameters[2];
} CellActivation;

typedef struct CellState {
  Node *hidden, *cell_state; // [batch, size]; only an LSTM has a cell state
} CellState;

// One direction of a layer.
typedef struct Cell {
  int gate_count;
  Node *recurrence; // [size, gates * size]
  Node *recurrence_bias, *peepholes;
  const CellActivation *activations;
  double clip;
  bool couples_gates, resets_after_product, rounds_operands;
} Cell;

typedef struct CellType {
  int gate_count, activation_count;
  const char *activations[MAX_ACTIVATIONS];
  CellState (*step)(const Cell *cell, Node *input, CellState state);
} CellType;

static Node *apply(const CellActivation *activation, Node *x) {
  Node *y = activate(activation->name, x, (Reals){activation->parameter_count, activation->parameters});
  CHECK(y);
  return y;
}

static Node *fire(const Cell *cell, int activation, Node *x) {
  return apply(&cell->activations[activation], clamp(x, -cell->clip, cell->clip));
}

static Node *gate_of(const Cell *cell, Node *gates, int gate) {
  return equal_part(gates, gates->shape.rank - 1, gate, cell->gate_count);
}

// The quantised LSTM rounds what it multiplies to 8 bits.
static Node *as_operand(const Cell *cell, Node *x) {
  if (!cell->rounds_operands) return x;
  Quantized rounded = quantize_by_range(x);
  return dequantize(rounded.value, rounded.scale, rounded.zero_point);
}

static CellState step_rnn(const Cell *cell, Node *input, CellState state) {
  return (CellState){.hidden = fire(cell, 0, g_add(input, g_batched_matmul(state.hidden, cell->recurrence)))};
}

static CellState step_gru(const Cell *cell, Node *input, CellState state) {
  Dim size = node_dim(state.hidden, 1), both = dim_times(size, 2);
  Node *weights = cell->resets_after_product ? cell->recurrence : with_length(cell->recurrence, 1, both);
  Node *product = plus_optional(g_batched_matmul(state.hidden, weights), cell->recurrence_bias);
  Node *gates = fire(cell, 0, g_add(with_length(product, 1, both), g_slice(input, 1, dim_const(0), both, 1)));
  Node *update = equal_part(gates, 1, GRU_UPDATE, 2), *reset = equal_part(gates, 1, GRU_RESET, 2);
  Node *recalled = g_mul(reset, cell->resets_after_product ? gate_of(cell, product, GRU_CANDIDATE) : state.hidden);
  if (!cell->resets_after_product)
    recalled = g_batched_matmul(recalled, gate_of(cell, cell->recurrence, GRU_CANDIDATE));
  Node *candidate = fire(cell, 1, g_add(gate_of(cell, input, GRU_CANDIDATE), recalled));
  return (CellState){.hidden = g_add(candidate, g_mul(update, g_sub(state.hidden, candidate)))};
}

static Node *lstm_gate(const Cell *cell, Node *gates, int gate, Node *cell_state) {
  Node *sum = gate_of(cell, gates, gate);
  return fire(cell, 0, cell->peepholes ? g_add(sum, g_mul(cell_state, equal_part(cell->peepholes, 0, gate, 3))) : sum);
}

static CellState step_lstm(const Cell *cell, Node *input, CellState state) {
  Node *gates = g_add(input, g_batched_matmul(as_operand(cell, state.hidden), cell->recurrence));
  Node *admit = lstm_gate(cell, gates, LSTM_INPUT, state.cell_state);
  Node *keep =
      cell->couples_gates ? g_sub(number_like(admit, 1), admit) : lstm_gate(cell, gates, LSTM_FORGET, state.cell_state);
  Node *admitted = g_mul(admit, fire(cell, 1, gate_of(cell, gates, LSTM_CANDIDATE)));
  Node *cell_state = g_add(g_mul(keep, state.cell_state), admitted);
  Node *show = lstm_gate(cell, gates, LSTM_OUTPUT, cell_state);
  return (CellState){g_mul(show, apply(&cell->activations[2], cell_state)), cell_state};
}

static const CellType CELL_TYPES[] = {
    [CELL_RNN] = {1, 1, {"Tanh"}, step_rnn},
    [CELL_GRU] = {3, 2, {"Sigmoid", "Tanh"}, step_gru},
    [CELL_LSTM] = {4, 3, {"Sigmoid", "Tanh", "Tanh"}, step_lstm},
};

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
  Node *x;       // [steps, batch, features]
  Node *lengths; // [batch, 1], or NULL
} Layer;

// [features, gates * size]
static Node *weights_of(const Layer *layer, int index, int direction) {
  Op *op = layer->op;
  Node *weights = pick(in_ranked(op, index, 3), 0, direction);
  if (op->variant != CELL_QUANTIZED_LSTM) return swap_last_axes(weights);
  int scale_index = index == IN_W ? IN_W_SCALE : IN_R_SCALE;
  Node *scale = pick(in(op, scale_index), 0, direction), *zero_point = pick(in(op, scale_index + 1), 0, direction);
  return dequantize(weights, scale, zero_point);
}

static Node *initial_state(const Layer *layer, int index, int direction, Dim size) {
  Node *state = has_input(layer->op, index) ? pick(in_ranked(layer->op, index, 3), layer->is_batch_first, direction)
                                            : number_like(layer->x, 0);
  return g_broadcast(state, SHAPE(node_dim(layer->x, 1), size));
}

// Also gives what the inputs and biases add to the gates: [steps, batch, gates * size].
static Cell prepare_cell(const Layer *layer, int direction, Node **inputs) {
  Op *op = layer->op;
  Cell cell = {.gate_count = layer->type->gate_count,
               .recurrence = weights_of(layer, IN_R, direction),
               .peepholes = has_input(op, IN_PEEPHOLES) ? pick(in_ranked(op, IN_PEEPHOLES, 2), 0, direction) : NULL,
               .activations = &layer->activations[(ptrdiff_t)direction * layer->type->activation_count],
               .clip = attr_float(op, "clip", INFINITY),
               .couples_gates = attr_int(op, "input_forget", 0),
               .resets_after_product = op->variant == CELL_GRU && attr_int(op, "linear_before_reset", 0),
               .rounds_operands = op->variant == CELL_QUANTIZED_LSTM};
  Node *x = as_operand(&cell, layer->x);
  *inputs = g_matmul(x, weights_of(layer, IN_W, direction));
  Dim width = dim_times(node_dim(cell.recurrence, 0), cell.gate_count);
  REQUIRE(dim_decide_eq(node_dim(cell.recurrence, 1), width) && dim_decide_eq(node_dim(*inputs, 2), width),
          "the weights W and R must both make %d gates of size %lld", cell.gate_count,
          (long long)dim_hint(node_dim(cell.recurrence, 0)));
  if (!has_input(op, IN_BIAS)) return cell;
  Node *biases = pick(in_ranked(op, IN_BIAS, 2), 0, direction);
  Node *first = equal_part(biases, 0, 0, 2), *second = equal_part(biases, 0, 1, 2);
  if (cell.resets_after_product) cell.recurrence_bias = second;
  *inputs = g_add(*inputs, cell.resets_after_product ? first : g_add(first, second));
  return cell;
}

// Returns the hidden states of all steps: [steps, batch, size].
static Node *run_direction(const Layer *layer, int direction, bool is_reversed, CellState *state) {
  Node *inputs;
  Cell cell = prepare_cell(layer, direction, &inputs);
  Dim size = node_dim(cell.recurrence, 0);
  state->hidden = initial_state(layer, IN_HIDDEN, direction, size);
  state->cell_state = initial_state(layer, IN_MEMORY, direction, size);
  int64_t steps = dim_specialize(node_dim(inputs, 0));
  if (steps > MAX_STEPS)
    fail(ERROR_UNSUPPORTED, "the sequence has %lld steps; the limit is %d", (long long)steps, MAX_STEPS);
  Node **history = NEW(layer->op->arena, Node *, steps), *zero = number_like(inputs, 0);
  for (int64_t i = 0; i < steps; i++) {
    int64_t time = is_reversed ? steps - 1 - i : i;
    CellState next = layer->type->step(&cell, pick(inputs, 0, time), *state);
    Node *has_ended =
        layer->lengths ? g_with_number(MAP_LE, layer->lengths, (double)time) : g_number(inputs->graph, DT_BOOL, 0);
    history[time] = g_select(has_ended, zero, next.hidden);
    state->hidden = g_select(has_ended, state->hidden, next.hidden);
    if (next.cell_state) state->cell_state = g_select(has_ended, state->cell_state, next.cell_state);
  }
  return steps ? stack(history, (int)steps, 0) : g_broadcast(zero, SHAPE(dim_const(0), node_dim(inputs, 1), size));
}

static void lower_recurrent(Op *op) {
  Direction direction = (Direction)attr_choice(op, "direction");
  Layer layer = {.op = op,
                 .type = &CELL_TYPES[MIN(op->variant, CELL_LSTM)],
                 .is_batch_first = attr_int(op, "layout", 0),
                 .direction_count = direction == BIDIRECTIONAL ? 2 : 1};
  layer.x = g_move_axis(in_ranked(op, IN_X, 3), layer.is_batch_first, 0);
  layer.activations = read_activations(op, layer.type, layer.direction_count * layer.type->activation_count);
  if (has_input(op, IN_LENGTHS))
    layer.lengths = g_reshape(in(op, IN_LENGTHS), SHAPE(node_dim(layer.x, 1), dim_const(1)));

  Node *histories[2], *hidden[2], *cell_state[2];
  for (int i = 0; i < layer.direction_count; i++) {
    CellState state;
    histories[i] = run_direction(&layer, i, i == 1 || direction == REVERSE, &state);
    hidden[i] = state.hidden;
    cell_state[i] = state.cell_state;
  }
  Node *y = stack(histories, layer.direction_count, 1);
  out(op, 0, layer.is_batch_first ? g_move_axis(y, 2, 0) : y);
  out(op, 1, stack(hidden, layer.direction_count, layer.is_batch_first));
  out(op, 2, stack(cell_state, layer.direction_count, layer.is_batch_first));
}

#define LAYER                                                                                                          \
  "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional ~hidden_size "            \
  "layout=0|1 ~output_sequence"

const Operator recurrent_operators[] = {
    {"GRU", "", 1, 22, lower_recurrent, CELL_GRU,
     "X W R B sequence_lens initial_h !initial_c !P -> Y Y_h : input_forget=0 linear_before_reset " LAYER},
    {"LSTM", "", 1, 22, lower_recurrent, CELL_LSTM,
     "X W R B sequence_lens initial_h initial_c P -> Y Y_h Y_c : input_forget " LAYER},
    {"RNN", "", 1, 22, lower_recurrent, CELL_RNN,
     "X W R B sequence_lens initial_h !initial_c !P -> Y Y_h : input_forget=0 " LAYER},
    {"DynamicQuantizeLSTM", MICROSOFT_DOMAIN, 1, 1, lower_recurrent, CELL_QUANTIZED_LSTM,
     "X W R B sequence_lens initial_h initial_c P W_scale W_zero_point R_scale R_zero_point -> Y Y_h Y_c : "
     "input_forget " LAYER},
    {0},
};
