// Builds the loop of a recurrent layer, and the primitive that stands for one.
#include "graph/cell.h"

#include <math.h>

#include "graph/loop.h"
#include "graph/node.h"

static Node *activate(const Cell *cell, int which, Node *x) { return cell->activate(cell->context, which, x); }

static Node *between(Node *x, double low, double high) {
  return g_with_number(MAP_MIN, g_with_number(MAP_MAX, x, low), high);
}

static Node *activate_by_rule(const void *context, int which, Node *x) {
  const CellRule *rule = context;
  if (which != CELL_H && rule->clip != INFINITY) x = between(x, -rule->clip, rule->clip);
  switch (rule->functions[which]) {
  case CELL_SIGMOID: return g_unary(MAP_SIGMOID, x);
  case CELL_TANH: return g_unary(MAP_TANH, x);
  case CELL_RELU: return g_with_number(MAP_MAX, x, 0);
  default: return between(g_with_number(MAP_ADD, g_with_number(MAP_MUL, x, rule->slope), rule->offset), 0, 1);
  }
}

static Node *gates_of(const Cell *cell, Node *x, int first, int count) {
  Dim size = node_dim(cell->weights, -2);
  return g_slice(x, x->shape.rank - 1, dim_times(size, first), dim_times(size, count), 1);
}

static Node *step_gru(const Cell *cell, Node *input, Node *hidden) {
  bool resets_first = cell->kind == CELL_GRU_RESET_FIRST;
  Node *product =
      g_batched_matmul(hidden, resets_first ? gates_of(cell, cell->weights, 0, GRU_CANDIDATE) : cell->weights);
  Node *gates[GRU_CANDIDATE], *recalled;
  for (int i = 0; i < GRU_CANDIDATE; i++)
    gates[i] = activate(cell, CELL_F, g_add(gates_of(cell, product, i, 1), gates_of(cell, input, i, 1)));
  if (resets_first) {
    recalled = g_batched_matmul(g_mul(gates[GRU_RESET], hidden), gates_of(cell, cell->weights, GRU_CANDIDATE, 1));
  } else {
    recalled = gates_of(cell, product, GRU_CANDIDATE, 1);
    recalled = g_mul(gates[GRU_RESET], cell->bias ? g_add(recalled, cell->bias) : recalled);
  }
  Node *candidate = activate(cell, CELL_G, g_add(gates_of(cell, input, GRU_CANDIDATE, 1), recalled));
  return g_add(candidate, g_mul(gates[GRU_UPDATE], g_sub(hidden, candidate)));
}

static Node *lstm_gate(const Cell *cell, Node *gates, int gate, Node *memory) {
  Node *sum = gates_of(cell, gates, gate, 1);
  return activate(cell, CELL_F,
                  cell->peepholes ? g_add(sum, g_mul(memory, gates_of(cell, cell->peepholes, gate, 1))) : sum);
}

// Replaces the hidden state, and an LSTM's cell state, by those after one step.
static void advance(const Cell *cell, Node *input, Node **state) {
  if (cell->kind == CELL_GRU || cell->kind == CELL_GRU_RESET_FIRST) {
    state[0] = step_gru(cell, input, state[0]);
    return;
  }
  Node *operand = cell->round_operand ? cell->round_operand(state[0]) : state[0];
  Node *gates = g_add(input, g_batched_matmul(operand, cell->weights));
  if (cell->kind != CELL_LSTM) {
    state[0] = activate(cell, CELL_F, gates);
    return;
  }
  Node *admit = lstm_gate(cell, gates, LSTM_INPUT, state[1]);
  Node *keep = cell->couples_gates ? g_sub(g_number(admit->graph, admit->type, 1), admit)
                                   : lstm_gate(cell, gates, LSTM_FORGET, state[1]);
  Node *admitted = g_mul(admit, activate(cell, CELL_G, gates_of(cell, gates, LSTM_CANDIDATE, 1)));
  state[1] = g_add(g_mul(keep, state[1]), admitted);
  Node *show = lstm_gate(cell, gates, LSTM_OUTPUT, state[1]);
  state[0] = g_mul(show, activate(cell, CELL_H, state[1]));
}

CellResults cell_build_loop(const Cell *cell, const LoopRegion *outer) {
  Graph *graph = cell->gates->graph;
  LoopBuilder *loop = loop_begin(graph, outer, node_dim(cell->gates, 0));
  int count = cell_state_count(cell->kind);
  Node *state[2] = {0}, *has_ended = g_number(graph, DT_BOOL, 0);
  for (int i = 0; i < count; i++) state[i] = loop_value(loop, loop_carry(loop, cell->initial[i]));
  advance(cell, loop_slice(loop, cell->gates, 0, cell->is_reversed), state);
  if (cell->lengths) {
    Node *lengths = g_reshape(cell->lengths, SHAPE(node_dim(cell->gates, -2), dim_const(1)));
    Node *time =
        cell->times ? loop_slice(loop, cell->times, 0, cell->is_reversed) : loop_position(loop, cell->is_reversed);
    has_ended = g_binary(MAP_LE, lengths, g_cast(time, lengths->type));
  }
  for (int i = 0; i < count; i++) loop_update(loop, i, g_select(has_ended, loop_value(loop, i), state[i]));
  int history = loop_stack(loop, g_select(has_ended, g_number(graph, state[0]->type, 0), state[0]), cell->is_reversed);
  CellResults results = {.history = loop_result(loop, history)};
  for (int i = 0; i < count; i++) results.final[i] = loop_result(loop, i);
  return results;
}

Node *g_recurrent(CellRule rule, Node *const inputs[CELL_INPUTS]) {
  Shape shape = inputs[CELL_INITIAL]->shape;
  shape.dims[0] = dim_add(node_dim(inputs[CELL_GATES], 0), shape.dims[0]);
  return node_intern(&(Node){.graph = inputs[0]->graph,
                             .prim = PRIM_RECURRENT,
                             .type = DT_F32,
                             .shape = shape,
                             .input_count = inputs[CELL_LENGTHS] ? CELL_INPUTS : CELL_LENGTHS,
                             .inputs = (Node **)inputs,
                             .cell = rule});
}

// Both directions share one loop, and so each of its launches. It sees the second with its time reversed.
Node *recurrent_decompose(const Node *node) {
  Graph *graph = node->graph;
  Node *const *inputs = node->inputs;
  Dim steps = node_dim(inputs[CELL_GATES], 0), batch = node_dim(node, 1), count = node_dim(node, 2);
  Dim size = node_dim(node, 3), width = dim_times(size, cell_gate_count(node->cell.kind)), one = dim_const(1);
  Dim position = graph_axis(graph, 0), direction = graph_axis(graph, 1);
  Dim time = dim_add(position, dim_mul(direction, dim_sub(dim_plus(steps, -1), dim_times(position, 2))));
  Shape at = SHAPE(time, graph_axis(graph, 2), dim_add(dim_mul(direction, width), graph_axis(graph, 3)));
  Node *extras = g_reshape(inputs[CELL_EXTRAS], SHAPE(count, one, node_dim(inputs[CELL_EXTRAS], 1)));
  Cell cell = {.kind = node->cell.kind,
               .is_reversed = node->cell.is_reversed,
               .gates = g_view(inputs[CELL_GATES], SHAPE(steps, count, batch, width), at),
               .weights = inputs[CELL_WEIGHTS],
               .bias = node->cell.kind == CELL_GRU ? extras : NULL,
               .peepholes = node->cell.has_peepholes ? extras : NULL,
               .couples_gates = node->cell.couples_gates,
               .activate = activate_by_rule,
               .context = &node->cell,
               .lengths = node->input_count > CELL_LENGTHS ? inputs[CELL_LENGTHS] : NULL,
               .times = g_iota(graph, SHAPE(steps, count, one, one), time)};
  Node *initial = g_move_axis(inputs[CELL_INITIAL], 2, 1);
  int states = cell_state_count(cell.kind);
  for (int i = 0; i < states; i++)
    cell.initial[i] = g_reshape(g_slice(initial, 0, dim_const(i), one, 1), SHAPE(count, batch, size));
  CellResults results = cell_build_loop(&cell, node->region);
  at = SHAPE(time, direction, graph_axis(graph, 2), graph_axis(graph, 3));
  Node *parts[3] = {g_view(results.history, results.history->shape, at)};
  for (int i = 0; i < states; i++) parts[1 + i] = g_reshape(results.final[i], SHAPE(one, count, batch, size));
  return g_move_axis(g_concat(parts, 1 + states, 0), 1, 2);
}
