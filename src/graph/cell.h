// Recurrent cells: RNN, GRU and LSTM as a loop over the time steps, and the primitive that fuses the common kinds.
#ifndef TERCEL_GRAPH_CELL_H
#define TERCEL_GRAPH_CELL_H

#include "graph/graph.h"

// The gates are in ONNX's order.
enum { LSTM_INPUT, LSTM_OUTPUT, LSTM_FORGET, LSTM_CANDIDATE };
enum { GRU_UPDATE, GRU_RESET, GRU_CANDIDATE };

// The inputs of a PRIM_RECURRENT, for T steps, a batch of B, D directions, G gates and H units. All but the lengths and
// quantised weights are float32. Its value is [T + S, B, D, H]: the hidden state of each step, and then the S final
// states.
enum {
  CELL_GATES,   // [T, B, D * G * H]: what the step's input and the biases add to the gates
  CELL_WEIGHTS, // [D, H, G * H]; the pass legalize_cells packs them for the target, or pads a GRU's columns
  CELL_INITIAL, // [S, B, D, H]: the hidden state, and an LSTM's cell state
  // [D, cell_extra_count * H]: an LSTM's peepholes, the scale and then the sum of each column of quantised weights, or
  // what a CELL_GRU adds to the candidate's product before the reset gate applies. Unused if there is none.
  CELL_EXTRAS,
  CELL_LENGTHS, // int32 [B], or left out: steps from there on keep the state and give zeros
  CELL_INPUTS,
};

// A quantised cell takes its range from the whole batch, which one task must therefore hold.
enum { QUANTIZED_CELL_BATCH = 12, QUANTIZED_CELL_UNITS = 512 };

static inline int cell_gate_count(CellKind kind) { return kind == CELL_LSTM ? 4 : kind >= CELL_GRU ? 3 : 1; }
static inline int cell_state_count(CellKind kind) { return kind == CELL_LSTM ? 2 : 1; }
static inline int cell_extra_count(CellRule rule) {
  return rule.is_quantized    ? 2 * cell_gate_count(rule.kind)
         : rule.has_peepholes ? LSTM_CANDIDATE
                              : rule.kind == CELL_GRU;
}
static inline bool cell_is_reversed(CellRule rule, int direction) { return direction == 1 || rule.is_reversed; }

// One direction of a layer, in any of the forms that ONNX has. An axis before B and before the weights' H makes it a
// batch of directions.
typedef struct Cell {
  CellKind kind;
  bool is_reversed;
  Node *gates;      // [T, B, G * H]
  Node *weights;    // [H, G * H]
  Node *initial[2]; // [B, H]
  Node *bias;       // [H], or NULL; of a CELL_GRU
  Node *lengths;    // [B], or NULL
  Node *times;      // [T, ...]: the step that each position is, to compare with `lengths`; NULL if it is the position
  Node *peepholes;  // [3 * H], or NULL
  bool couples_gates;
  // Applies activation CELL_F, CELL_G or CELL_H, with any clip.
  Node *(*activate)(const void *context, int which, Node *x);
  const void *context;
  Node *(*round_operand)(Node *hidden); // or NULL
} Cell;

typedef struct CellResults {
  Node *history;  // [T, B, H]
  Node *final[2]; // [B, H]
} CellResults;

CellResults cell_build_loop(const Cell *cell, const LoopRegion *outer);

// inputs[CELL_LENGTHS] may be NULL. No size may be 0.
Node *g_recurrent(CellRule rule, Node *const inputs[CELL_INPUTS]);
Node *recurrent_decompose(const Node *node); // of one that is not quantised

#endif
