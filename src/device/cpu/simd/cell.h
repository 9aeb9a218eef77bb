// One time step of a fused recurrent cell. The products of all gates for one vector of units stay in registers, where
// the activations and the update of the state follow.
#ifndef TERCEL_DEVICE_CPU_SIMD_CELL_H
#define TERCEL_DEVICE_CPU_SIMD_CELL_H

#include "device/cpu/simd/map.h"
#include "graph/cell.h"

enum { MAX_GATES = 4, CELL_MICRO_ROWS = LANES == 16 ? 6 : 3 };

VECTOR Floats load_units(const LooseFloat *from, int count) {
  return count == LANES ? load(from) : load_part(from, count);
}

VECTOR void store_units(LooseFloat *to, Floats x, int count) {
  if (count == LANES)
    store(to, x);
  else
    store_part(to, x, count);
}

static TARGET __attribute__((noinline, flatten)) Floats any_activation(const CellRule *rule, int which, Floats x) {
  if (which != CELL_H) x = smaller(larger(x, splat(-rule->clip)), splat(rule->clip));
  if (rule->functions[which] == CELL_SIGMOID) return sigmoid(x);
  if (rule->functions[which] == CELL_TANH) return hyperbolic_tangent(x);
  if (rule->functions[which] == CELL_RELU) return larger(x, splat(0));
  return smaller(larger(x * splat(rule->slope) + splat(rule->offset), splat(0)), splat(1));
}

// The usual activations are inlined, so that those of several gates overlap.
VECTOR Floats activation(const CellRule *rule, int which, Floats x) {
  if (rule->clip != INFINITY || rule->functions[which] != (which == CELL_F ? CELL_SIGMOID : CELL_TANH))
    return any_activation(rule, which, x);
  return which == CELL_F ? sigmoid(x) : hyperbolic_tangent(x);
}

VECTOR Floats lstm_gate(const CellArgs *args, ptrdiff_t gate, Floats sum, Floats memory, ptrdiff_t unit, int count) {
  if (args->rule.has_peepholes) sum += memory * load_units(args->extras + gate * args->size + unit, count);
  return activation(&args->rule, CELL_F, sum);
}

static TARGET __attribute__((noinline, flatten)) void finish_cell(const CellArgs *args, const CellRow *row,
                                                                  ptrdiff_t unit, Floats *sums) {
  const CellRule *rule = &args->rule;
  int count = (int)MIN(LANES, args->size - unit);
  const LooseFloat *gates = row->gates + unit;
  Floats hidden;
  bool is_gru = cell_gate_count(rule->kind) == 3;
  for (ptrdiff_t i = 0; !args->is_second_pass && i < (is_gru ? GRU_CANDIDATE : cell_gate_count(rule->kind)); i++)
    sums[i] += load_units(gates + i * args->size, count);
  if (rule->kind == CELL_LSTM) {
    Floats memory = load_units(row->memory + unit, count);
    Floats admit = lstm_gate(args, LSTM_INPUT, sums[LSTM_INPUT], memory, unit, count);
    Floats keep =
        rule->couples_gates ? splat(1) - admit : lstm_gate(args, LSTM_FORGET, sums[LSTM_FORGET], memory, unit, count);
    memory = keep * memory + admit * activation(rule, CELL_G, sums[LSTM_CANDIDATE]);
    store_units(row->memory + unit, memory, count);
    hidden = lstm_gate(args, LSTM_OUTPUT, sums[LSTM_OUTPUT], memory, unit, count) * activation(rule, CELL_H, memory);
  } else if (!is_gru) {
    hidden = any_activation(rule, CELL_F, sums[0]);
  } else {
    Floats reset = args->is_second_pass ? splat(1) : activation(rule, CELL_F, sums[GRU_RESET]);
    hidden = args->is_second_pass ? load_units(row->hidden + unit, count) : activation(rule, CELL_F, sums[GRU_UPDATE]);
    Floats previous = load_units(row->previous + unit, count);
    if (rule->kind == CELL_GRU || args->is_second_pass) {
      Floats recalled =
          args->is_second_pass ? sums[0] : reset * (sums[GRU_CANDIDATE] + load_units(args->extras + unit, count));
      Floats candidate = activation(rule, CELL_G, load_units(gates + GRU_CANDIDATE * args->size, count) + recalled);
      hidden = candidate + hidden * (previous - candidate);
    } else {
      store_units(row->memory + unit, reset * previous, count); // the update gate waits in place of the hidden state
    }
  }
  store_units(row->hidden + unit, hidden, count);
}

// With few sums, each is split over `ways` interleaved runs of k, so that no FMA waits for the one before.
VECTOR_LOOP void cell_micro(const CellArgs *args, const CellRow *row, int rows, int gates, ptrdiff_t group) {
  const int ways = gates * rows <= 2 ? MAX_WAYS : gates * rows <= 6 ? MIN(2, MAX_WAYS) : 1;
  Floats acc[MAX_WAYS][CELL_MICRO_ROWS][MAX_GATES];
  const LooseFloat *previous[CELL_MICRO_ROWS];
  UNROLL for (int i = 0; i < rows; i++) {
    previous[i] = args->is_second_pass ? row[i].memory : row[i].previous;
    UNROLL for (int w = 0; w < ways; w++) UNROLL for (int j = 0; j < gates; j++) acc[w][i][j] = splat(0);
  }
  ptrdiff_t size = args->size, pitch = gates > 2 ? gates : cell_gate_count(args->rule.kind), k = 0;
  const LooseFloat *weights =
      args->weights + (group * size * pitch + (args->is_second_pass ? GRU_CANDIDATE : 0)) * LANES;
  for (; k + ways <= size; k += ways) {
    UNROLL for (ptrdiff_t w = 0; w < ways; w++) UNROLL for (ptrdiff_t j = 0; j < gates; j++) {
      Floats line = load(weights + ((k + w) * pitch + j) * LANES);
      UNROLL for (int i = 0; i < rows; i++) acc[w][i][j] = fused(splat(previous[i][k + w]), line, acc[w][i][j]);
    }
  }
  for (; k < size; k++) {
    UNROLL for (ptrdiff_t j = 0; j < gates; j++) UNROLL for (int i = 0; i < rows; i++) {
      acc[0][i][j] = fused(splat(previous[i][k]), load(weights + (k * pitch + j) * LANES), acc[0][i][j]);
    }
  }
  Floats sums[CELL_MICRO_ROWS][MAX_GATES];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < gates; j++) {
    sums[i][j] = acc[0][i][j];
    UNROLL for (int w = 1; w < ways; w++) sums[i][j] += acc[w][i][j];
  }
  for (int i = 0; i < rows; i++) finish_cell(args, row + i, group * LANES, sums[i]);
}

VECTOR_LOOP void cell_rows(const CellArgs *args, int gates, ptrdiff_t group) {
  const CellRow *row = args->rows, *end = row + args->row_count;
  // Two rows cannot hide the loads of the weights, so eight go as twice four where the registers allow.
  for (; end - row >= CELL_MICRO_ROWS && (CELL_MICRO_ROWS < 4 || end - row != 8); row += CELL_MICRO_ROWS)
    cell_micro(args, row, CELL_MICRO_ROWS, gates, group);
  for (; CELL_MICRO_ROWS > 4 && end - row >= 4; row += 4) cell_micro(args, row, MIN(4, CELL_MICRO_ROWS), gates, group);
  for (; end - row >= 2; row += 2) cell_micro(args, row, 2, gates, group);
  if (row < end) cell_micro(args, row, 1, gates, group);
}

VECTOR Floats as_byte(Floats x) { return if_less(if_greater(x, splat(0)), splat(UINT8_MAX)); }

static TARGET void round_cell_state(CellArgs *args, uint8_t *rows, ptrdiff_t pitch) {
  Floats low = splat(0), high = low;
  for (int row = 0; row < args->row_count; row++) {
    for (ptrdiff_t unit = 0; unit < args->size; unit += LANES) {
      Floats x = load_units(args->rows[row].previous + unit, (int)MIN(LANES, args->size - unit));
      low = smaller(low, x);
      high = larger(high, x);
    }
  }
  float least = fold_lanes(low, smaller), step = (fold_lanes(high, larger) - least) / UINT8_MAX;
  args->scale = step == 0 ? 1 : step;
  args->zero_point = as_byte(nearest_integer(splat(-least / args->scale)))[0];
  for (int row = 0; row < args->row_count; row++) {
    for (ptrdiff_t unit = 0; unit < args->size; unit += LANES) {
      Floats x = load_units(args->rows[row].previous + unit, (int)MIN(LANES, args->size - unit));
      x = as_byte(nearest_integer(x / args->scale) + args->zero_point);
      store_sized(rows + row * pitch + unit, (Floats) __builtin_convertvector(x, Ints), 1);
    }
  }
}

static TARGET void finish_quantized_cell(const CellArgs *args, ptrdiff_t unit) {
  int count = (int)MIN(LANES, args->size - unit);
  for (ptrdiff_t row = 0; row < args->row_count; row++) {
    Floats sums[MAX_GATES];
    for (ptrdiff_t gate = 0; gate < MAX_GATES; gate++) {
      const LooseFloat *scales = args->extras + gate * args->size + unit;
      Floats offset = load_units(scales + MAX_GATES * args->size, count) * args->zero_point;
      Ints exact =
          (Ints)load(args->products + (row * MAX_GATES + gate) * LANES) - __builtin_convertvector(offset, Ints);
      sums[gate] = __builtin_convertvector(exact, Floats) * (load_units(scales, count) * args->scale);
    }
    finish_cell(args, args->rows + row, unit, sums);
  }
}

static TARGET void cell_step(const CellArgs *args, int64_t group) {
  if (args->rule.is_quantized)
    finish_quantized_cell(args, (ptrdiff_t)group * LANES);
  else if (args->rule.kind == CELL_LSTM)
    cell_rows(args, 4, (ptrdiff_t)group);
  else if (args->rule.kind == CELL_GRU)
    cell_rows(args, 3, (ptrdiff_t)group);
  else if (args->rule.kind == CELL_GRU_RESET_FIRST && !args->is_second_pass)
    cell_rows(args, 2, (ptrdiff_t)group);
  else
    cell_rows(args, 1, (ptrdiff_t)group);
}

#endif
