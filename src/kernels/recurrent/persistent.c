// The persistent kernel of a recurrent layer: one launch runs all time steps of both directions.
//
// A group, a cluster or a team takes one direction of a few rows of the batch, and its groups divide the
// units. A unit's `slices` threads divide K. Each keeps its weights for all gates in registers, then in shared memory,
// and reads what fits in neither from L2 on every step. A step is
//
//   multiply   by the last hidden state, of which every group has a whole copy in shared memory
//   reduce     over the slices by shuffles, which also deal the rows out to them
//   update     the state of the thread's own row and unit, which stays in registers
//   exchange   the new hidden state into every group's other copy, with st.async and an mbarrier in a cluster,
//              and as tagged messages through L2 in a team, which needs no clusters and may span the GPU
//
// A GRU that resets first goes through that twice in each step: for its gates, and for its candidate.
//
// Two copies suffice: no group can finish a step before all have sent it their part of the step before, and by then
// they have read the copy that it overwrites.
#include <math.h>

#include "graph/cell.h"
#include "kernels/core/element.h"
#include "kernels/core/gen.h"
#include "kernels/primitives/mbarrier.h"
#include "target/cell_tiling.h"

enum {
  MAX_GATES = 4,
  SPARE_REGISTERS = 56, // of a thread, beside its weights and sums
  MAX_HELD_WEIGHTS = 144,
  PORTABLE_HELD_WEIGHTS = 64,
  STREAM_UNROLL = 2,
  MESSAGE_BYTES = 8,
  PAIRS_IN_FLIGHT = 8,
};

typedef struct CellKernel {
  Gen *gen;
  KirBuilder *k;
  const Step *step;
  CellTiling tiling;
  int gates, threads, rows;
  int register_chunks, shared_chunks;
  int row_bytes;                        // of a row of the hidden state, padded with zeros
  int states, weights;                  // shared bytes
  MbarrierRing arrivals;                // of a step's hidden state, in a cluster
  Val chain;                            // the number of the cluster or team
  Val earlier_exchanges;                // that a team has made for other rows
  Val direction, rank, slice, unit;     // the unit counts from the start of the cell
  Val first_entry, row;                 // of the batch; the thread updates first_entry + row
  Val is_real;                          // its row and unit exist
  Val state_index, plane;               // of its element in one time step of the result, and that step's elements
  Val extras[LSTM_CANDIDATE], length;   // of its unit, and of its row; no value if the cell has none
  Val *held;                            // [register_chunks, gates]: the first of CELL_CHUNK words
  Var sums, hidden, memory, next_gates; // the sums are [rows, gates]
} CellKernel;

// The gates that one product computes.
typedef struct GateRange {
  int first, end;
} GateRange;

static Val as_float(KirBuilder *k, Val word) { return k_convert(k, KIR_BITCAST, KIR_F32, word); }
static Val as_word(KirBuilder *k, Val value) { return k_convert(k, KIR_BITCAST, KIR_I32, value); }

static Val load_input(const CellKernel *c, int input, Val index, Val mask) {
  const Buffer *buffer = c->step->cell.inputs[input];
  return element_load(c->k, buffer->type, gen_element(c->gen, buffer, index), mask);
}

static bool has_cluster(const CellKernel *c) { return c->tiling.groups > 1 && !c->tiling.is_team; }

static void allocate_storage(CellKernel *c) {
  const Target *target = c->gen->target;
  CellTiling tiling = c->tiling;
  int chunk_words = c->gates * CELL_CHUNK, chunk_bytes = 4 * chunk_words * c->threads;
  int registers = MIN(target->sm_registers / (int)round_up(c->threads, 4 * WARP_SIZE), target->max_thread_registers);
  int held = MIN(registers - SPARE_REGISTERS - c->rows * c->gates,
                 target->is_portable ? PORTABLE_HELD_WEIGHTS : MAX_HELD_WEIGHTS);
  c->register_chunks = MIN(tiling.chunks, MAX(held, 0) / chunk_words);
  c->row_bytes = 4 * MAX(tiling.chunks * tiling.slices * CELL_CHUNK, tiling.groups * tiling.units);
  c->states = k_shared(c->k, 2 * c->rows * c->row_bytes, VECTOR_BYTES);
  if (has_cluster(c)) c->arrivals = mbarrier_ring_declare(c->k, 2);
  // Portable targets emulate some shuffles in shared memory of their own.
  int room = target->is_portable
                 ? 0
                 : target->group_shared_bytes - (int)round_up(kir_kernel(c->k)->shared_bytes, VECTOR_BYTES);
  c->shared_chunks = MIN(tiling.chunks - c->register_chunks, room / chunk_bytes);
  if (c->shared_chunks) c->weights = k_shared(c->k, c->shared_chunks * chunk_bytes, VECTOR_BYTES);
}

static void locate_thread(CellKernel *c) {
  KirBuilder *k = c->k;
  CellTiling tiling = c->tiling;
  int directions = c->step->cell.directions, size = c->step->cell.size;
  c->chain = k_over(k, k_group(k, 0), tiling.groups);
  c->rank = k_modulo(k, k_group(k, 0), tiling.groups);
  c->direction = k_modulo(k, c->chain, directions);
  c->slice = k_modulo(k, k_thread(k), tiling.slices);
  c->unit = k_add(k, k_times(k, c->rank, tiling.units), k_over(k, k_thread(k), tiling.slices));
  c->row = k_over(k, c->slice, tiling.slices / c->rows);
  c->plane = gen_size(c->gen, dim_times(c->step->cell.batch, (int64_t)directions * size));
}

static void locate_rows(CellKernel *c, Val block) {
  KirBuilder *k = c->k;
  int directions = c->step->cell.directions, size = c->step->cell.size;
  c->first_entry = k_times(k, block, c->rows);
  Val entry = k_add(k, c->first_entry, c->row);
  c->is_real = k_both(k, k_with(k, KIR_LT, c->unit, size), gen_below(c->gen, entry, c->step->cell.batch, c->rows));
  c->state_index = k_add(k, k_times(k, k_add(k, k_times(k, entry, directions), c->direction), size), c->unit);
}

static Val load_weights(const CellKernel *c, Val chunk, int gate) {
  KirBuilder *k = c->k;
  Val group = k_add(k, k_times(k, c->direction, c->tiling.groups), c->rank);
  Val line = k_plus(k, k_times(k, k_add(k, k_times(k, group, c->tiling.chunks), chunk), c->gates), gate);
  Val index = k_times(k, k_add(k, k_times(k, line, c->threads), k_thread(k)), CELL_CHUNK);
  return k_load(k, gen_element(c->gen, c->step->cell.inputs[CELL_WEIGHTS], index), VECTOR_BYTES, 0);
}

static KirAddress shared_weights(const CellKernel *c, int chunk, int gate) {
  int line = (chunk - c->register_chunks) * c->gates + gate;
  return (KirAddress){KIR_SHARED, k_thread(c->k), VECTOR_BYTES, c->weights + line * c->threads * VECTOR_BYTES};
}

static void hold_weights(CellKernel *c) {
  c->held = NEW(c->gen->arena, Val, c->register_chunks * c->gates);
  for (int chunk = 0; chunk < c->register_chunks + c->shared_chunks; chunk++) {
    for (int gate = 0; gate < c->gates; gate++) {
      Val words = load_weights(c, k_int(c->k, chunk), gate);
      if (chunk < c->register_chunks)
        c->held[chunk * c->gates + gate] = words;
      else
        k_store(c->k, shared_weights(c, chunk, gate), VECTOR_BYTES, (Val[]){words, words + 1, words + 2, words + 3}, 0);
    }
  }
}

static void synchronize(const CellKernel *c) {
  if (!has_cluster(c)) {
    k_do(c->k, KIR_BARRIER);
    return;
  }
  k_effect(c->k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = true));
  k_do(c->k, KIR_CLUSTER_WAIT);
}

// Fills the first copy of the hidden state, and the padding of both.
static void load_initial_state(const CellKernel *c) {
  KirBuilder *k = c->k;
  int size = c->step->cell.size, directions = c->step->cell.directions, row_words = c->row_bytes / 4;
  for (int row = 0; row < c->rows; row++) {
    Val entry = k_plus(k, c->first_entry, row);
    Val start = k_times(k, k_add(k, k_times(k, entry, directions), c->direction), size);
    for (int first = 0; first < row_words; first += c->threads) {
      Val unit = k_plus(k, k_thread(k), first), is_inside = k_with(k, KIR_LT, unit, row_words);
      Val exists = k_both(k, k_with(k, KIR_LT, unit, size), gen_below(c->gen, entry, c->step->cell.batch, c->rows));
      Val words[] = {as_word(k, load_input(c, CELL_INITIAL, k_add(k, start, unit), exists)), k_int(k, 0)};
      for (int copy = 0; copy < 2; copy++)
        k_store(k, (KirAddress){KIR_SHARED, unit, 4, c->states + (copy * c->rows + row) * c->row_bytes}, 4,
                &words[copy], is_inside);
    }
  }
  k_set(k, c->hidden, load_input(c, CELL_INITIAL, c->state_index, c->is_real));
  if (c->step->cell.rule.kind == CELL_LSTM)
    k_set(k, c->memory, load_input(c, CELL_INITIAL, k_add(k, c->plane, c->state_index), c->is_real));
}

static Val time_of(const CellKernel *c, Val step) {
  KirBuilder *k = c->k;
  Val backwards = k_sub(k, gen_size(c->gen, dim_plus(c->step->cell.steps, -1)), step);
  if (c->step->cell.rule.is_reversed) return backwards;
  return k_select(k, k_with(k, KIR_EQ, c->direction, 1), backwards, step);
}

// The inputs of a step are loaded one step ahead, which hides their latency.
static void fetch_gates(const CellKernel *c, Val step) {
  KirBuilder *k = c->k;
  Val mask = k_both(k, c->is_real, k_binary(k, KIR_LT, step, gen_size(c->gen, c->step->cell.steps)));
  Val row = k_add(k, k_mul(k, time_of(c, step), c->plane), k_sub(k, c->state_index, c->unit));
  Val first = k_add(k, k_times(k, row, c->gates), c->unit);
  for (int gate = 0; gate < c->gates; gate++)
    k_set(k, c->next_gates + gate,
          load_input(c, CELL_GATES, k_plus(k, first, (int64_t)gate * c->step->cell.size), mask));
}

static void multiply_chunk(const CellKernel *c, GateRange gates, Val state, Val chunk, const Val *weights) {
  KirBuilder *k = c->k;
  Val byte = k_add(k, state, k_times(k, k_add(k, k_times(k, chunk, c->tiling.slices), c->slice), VECTOR_BYTES));
  for (int row = 0; row < c->rows; row++) {
    Val hidden = k_load(k, k_shared_at(k_plus(k, byte, (int64_t)row * c->row_bytes)), VECTOR_BYTES, 0);
    for (int gate = gates.first; gate < gates.end; gate++) {
      Val sum = k_get(k, c->sums + row * c->gates + gate);
      for (int i = 0; i < CELL_CHUNK; i++) sum = k_fma(k, as_float(k, hidden + i), as_float(k, weights[gate] + i), sum);
      k_set(k, c->sums + row * c->gates + gate, sum);
    }
  }
}

static void multiply_streamed(const CellKernel *c, GateRange gates, Val state, Val first, int count) {
  Val weights[STREAM_UNROLL][MAX_GATES];
  for (int i = 0; i < count; i++)
    for (int gate = gates.first; gate < gates.end; gate++)
      weights[i][gate] = load_weights(c, k_plus(c->k, first, i), gate);
  for (int i = 0; i < count; i++) multiply_chunk(c, gates, state, k_plus(c->k, first, i), weights[i]);
}

static void multiply(const CellKernel *c, GateRange gates, Val state) {
  KirBuilder *k = c->k;
  int resident = c->register_chunks + c->shared_chunks, rest = (c->tiling.chunks - resident) % STREAM_UNROLL;
  for (int i = 0; i < c->rows * c->gates; i++) k_set(k, c->sums + i, k_real(k, KIR_F32, 0));
  for (int chunk = 0; chunk < resident; chunk++) {
    Val weights[MAX_GATES];
    for (int gate = gates.first; gate < gates.end; gate++)
      weights[gate] = chunk < c->register_chunks ? c->held[chunk * c->gates + gate]
                                                 : k_load(k, shared_weights(c, chunk, gate), VECTOR_BYTES, 0);
    multiply_chunk(c, gates, state, k_int(k, chunk), weights);
  }
  multiply_streamed(c, gates, state, k_int(k, resident), rest);
  if (resident + rest == c->tiling.chunks) return;
  Val chunk = k_for(k, k_int(k, resident + rest), k_int(k, c->tiling.chunks), k_int(k, STREAM_UNROLL));
  multiply_streamed(c, gates, state, chunk, STREAM_UNROLL);
  k_end(k);
}

// Leaves the totals of the thread's row at the start of `sums`. While a thread has several rows, each round halves
// them.
static void reduce(const CellKernel *c, GateRange gates, Val *sums) {
  KirBuilder *k = c->k;
  int width = gates.end - gates.first, count = c->rows * width;
  for (int i = 0; i < count; i++) sums[i] = k_get(k, c->sums + i / width * c->gates + gates.first + i % width);
  for (int distance = c->tiling.slices / 2; distance; distance /= 2) {
    Val is_upper = k_with(k, KIR_NE, k_with(k, KIR_AND, c->slice, distance), 0);
    int upper = count > width ? count / 2 : 0;
    count -= upper;
    for (int i = 0; i < count; i++) {
      Val kept = upper ? k_select(k, is_upper, sums[upper + i], sums[i]) : sums[i];
      Val given = upper ? k_select(k, is_upper, sums[i], sums[upper + i]) : sums[i];
      sums[i] = k_add(k, kept, k_shuffle_xor(k, given, distance));
    }
  }
}

static Val apply(KirBuilder *k, MapOp op, Val x, double operand) {
  return element_apply(k, op, DT_F32, DT_F32, (Val[3]){x, k_real(k, KIR_F32, operand)}, false);
}

static Val activate(const CellKernel *c, int which, Val x) {
  KirBuilder *k = c->k;
  const CellRule *rule = &c->step->cell.rule;
  if (which != CELL_H && rule->clip != INFINITY) x = apply(k, MAP_MIN, apply(k, MAP_MAX, x, -rule->clip), rule->clip);
  if (rule->functions[which] == CELL_SIGMOID) return apply(k, MAP_SIGMOID, x, 0);
  if (rule->functions[which] == CELL_TANH) return apply(k, MAP_TANH, x, 0);
  if (rule->functions[which] == CELL_RELU) return apply(k, MAP_MAX, x, 0);
  x = k_fma(k, x, k_real(k, KIR_F32, rule->slope), k_real(k, KIR_F32, rule->offset));
  return apply(k, MAP_MIN, apply(k, MAP_MAX, x, 0), 1);
}

static Val lstm_gate(const CellKernel *c, const Val *sums, int gate, Val memory) {
  return activate(c, CELL_F, c->extras[gate] ? k_fma(c->k, memory, c->extras[gate], sums[gate]) : sums[gate]);
}

// Returns the new hidden state, and updates `memory`.
static Val update_lstm(const CellKernel *c, const Val *sums, Val *memory) {
  KirBuilder *k = c->k;
  Val admit = lstm_gate(c, sums, LSTM_INPUT, *memory), candidate = activate(c, CELL_G, sums[LSTM_CANDIDATE]);
  Val keep = c->step->cell.rule.couples_gates ? k_sub(k, k_real(k, KIR_F32, 1), admit)
                                              : lstm_gate(c, sums, LSTM_FORGET, *memory);
  *memory = k_fma(k, keep, *memory, k_mul(k, admit, candidate));
  Val show = lstm_gate(c, sums, LSTM_OUTPUT, *memory);
  return k_mul(k, show, activate(c, CELL_H, *memory));
}

// Several slices end up with the same row, and this one stores it.
static Val is_first_copy(const CellKernel *c) {
  return k_with(c->k, KIR_EQ, k_modulo(c->k, c->slice, c->tiling.slices / c->rows), 0);
}

static void store_result(const CellKernel *c, Val time, Val value) {
  KirBuilder *k = c->k;
  KirAddress address =
      gen_element_to_write(c->gen, c->step->cell.result, k_add(k, k_mul(k, time, c->plane), c->state_index));
  elements_store(k, DT_F32, address, 1, &value, k_both(k, c->is_real, is_first_copy(c)));
}

static Val state_byte(const CellKernel *c, Val copy) {
  return k_plus(c->k, k_times(c->k, copy, (int64_t)c->rows * c->row_bytes), c->states);
}

// A warp has four adjacent units, which travel as one vector. The lanes that hold the same row share out the groups.
static void send_to_cluster(const CellKernel *c, Val row_byte, Val barrier, Val hidden) {
  KirBuilder *k = c->k;
  enum { UNITS = WARP_SIZE / CELL_CLUSTER_SLICES };
  int copies = CELL_CLUSTER_SLICES / c->rows;
  Val words[UNITS], position = k_modulo(k, c->unit, UNITS);
  for (int i = 0; i < UNITS; i++)
    words[i] = k_shuffle(k, as_word(k, hidden), k_plus(k, c->slice, (int64_t)i * CELL_CLUSTER_SLICES));
  Val byte = k_add(k, row_byte, k_times(k, k_sub(k, c->unit, position), 4));
  Val sender = k_add(k, k_times(k, position, copies), k_modulo(k, c->slice, copies));
  k_do(k, KIR_SUBGROUP_BARRIER); // a lane's store vouches for the reads of its whole warp
  for (int first = 0; first < c->tiling.groups; first += UNITS * copies) {
    Val rank = k_plus(k, sender, first);
    k_if(k, k_with(k, KIR_LT, rank, c->tiling.groups));
    k_effect(k, KIR_STORE_ASYNC, OPERANDS(byte, rank, barrier, words[0], words[1], words[2], words[3]), NO_ATTRIBUTES);
    k_end(k);
  }
}

// A team's mailbox holds a message for each element of both copies. It lies among the counters, which are zero between
// launches, behind one counter for each team. An exchange's tag is its number from 1.
static int copy_messages(const CellKernel *c) { return c->rows * c->tiling.groups * c->tiling.units; }
static int mailbox_start(const CellKernel *c) {
  return (int)round_up(4 * (int64_t)c->gen->target->sm_count, CACHE_LINE_BYTES);
}

static KirAddress mailbox(const CellKernel *c, Val copy, Val message) {
  KirBuilder *k = c->k;
  Val index = k_add(k, k_times(k, k_add(k, k_times(k, c->chain, 2), copy), copy_messages(c)), message);
  return (KirAddress){gen_launch_word(c->gen, LAUNCH_COUNTERS, 0).buffer, index, MESSAGE_BYTES, mailbox_start(c)};
}

static void send_to_team(const CellKernel *c, Val number, Val hidden) {
  KirBuilder *k = c->k;
  Val message = k_add(k, k_times(k, c->row, copy_messages(c) / c->rows), c->unit);
  KirAddress to = mailbox(c, k_modulo(k, number, 2), message);
  Val mask = c->rows < c->tiling.slices ? is_first_copy(c) : 0;
  k_effect(k, KIR_SEND, OPERANDS(to.index, mask, as_word(k, hidden), k_plus(k, number, 1)),
           ACCESS_AT(to, .bytes = MESSAGE_BYTES));
}

// Copies the exchange's messages to `state`. A thread without a pair of its own waits for the last.
static void receive_from_team(const CellKernel *c, Val number, Val state) {
  KirBuilder *k = c->k;
  int pairs = copy_messages(c) / 2, row_pairs = pairs / c->rows;
  if (pairs < c->threads) k_if(k, k_with(k, KIR_LT, k_thread(k), pairs));
  for (int first = 0; first < pairs; first += PAIRS_IN_FLIGHT * c->threads) {
    int count = (int)MIN(ceil_div(pairs - first, c->threads), PAIRS_IN_FLIGHT);
    Val operands[1 + PAIRS_IN_FLIGHT] = {k_plus(k, number, 1)};
    KirAddress from = {0};
    for (int i = 0, start = first; i < count; i++, start += c->threads) {
      Val pair = k_plus(k, k_thread(k), start);
      if (start && start + c->threads > pairs) pair = k_with(k, KIR_MIN, pair, pairs - 1);
      from = mailbox(c, k_modulo(k, number, 2), k_times(k, pair, 2));
      operands[1 + i] = from.index;
    }
    Val words =
        kir_emit(k, KIR_RECEIVE, KIR_I32, 2 * count, 1 + count, operands, ACCESS_AT(from, .bytes = MESSAGE_BYTES));
    for (int i = 0, start = first; i < count; i++, start += c->threads, words += 2) {
      Val pair = k_plus(k, k_thread(k), start);
      Val padding = k_times(k, k_over(k, pair, row_pairs), c->row_bytes - 8 * row_pairs);
      k_store(k, k_shared_at(k_add(k, state, k_add(k, k_times(k, pair, 8), padding))), 8, (Val[]){words, words + 1},
              start && start + c->threads > pairs ? k_with(k, KIR_LT, pair, pairs) : 0);
    }
  }
  if (pairs < c->threads) k_end(k);
}

// The last group of the team to finish does this, since by then nobody waits for a message.
static void clear_mailbox(const CellKernel *c, Dim chains) {
  KirBuilder *k = c->k;
  KernelSet *set = c->gen->set;
  int messages = 2 * copy_messages(c);
  set->counter_bytes =
      dim_max(set->counter_bytes, dim_plus(dim_times(chains, (int64_t)messages * MESSAGE_BYTES), mailbox_start(c)));
  k_if(k, gen_arrives_last(c->gen, c->chain, c->tiling.groups));
  Val zero = k_int(k, 0),
      message = k_for(k, k_times(k, k_thread(k), 2), k_int(k, messages), k_int(k, 2 * (int64_t)c->threads));
  k_store(k, mailbox(c, zero, message), VECTOR_BYTES, (Val[]){zero, zero, zero, zero}, 0);
  k_end(k);
  k_end(k);
}

// Exchanges are numbered, and each multiplies one copy of the state and then fills the other.
static void start_exchange(const CellKernel *c, Val number) {
  if (!has_cluster(c)) return;
  k_if(c->k, k_with(c->k, KIR_EQ, k_thread(c->k), 0));
  mbarrier_expect_tx(&c->arrivals, number, 4 * c->rows * c->tiling.groups * c->tiling.units);
  k_end(c->k);
}

// Leaves the products of the thread's row and unit at the start of `sums`.
static void compute_products(const CellKernel *c, Val number, GateRange gates, Val *sums) {
  KirBuilder *k = c->k;
  multiply(c, gates, state_byte(c, k_modulo(k, number, 2)));
  reduce(c, gates, sums);
}

static Val filled_copy(const CellKernel *c, Val number) {
  return state_byte(c, k_with(c->k, KIR_XOR, k_modulo(c->k, number, 2), 1));
}

static void send(const CellKernel *c, Val number, Val value) {
  KirBuilder *k = c->k;
  Val row_byte = k_add(k, filled_copy(c, number), k_times(k, c->row, c->row_bytes));
  if (has_cluster(c))
    send_to_cluster(c, row_byte, mbarrier_of(&c->arrivals, number), value);
  else if (c->tiling.is_team)
    send_to_team(c, k_add(k, c->earlier_exchanges, number), value);
  else
    elements_store(k, DT_F32, k_shared_at(k_add(k, row_byte, k_times(k, c->unit, 4))), 1, &value, is_first_copy(c));
}

static void finish_exchange(const CellKernel *c, Val number) {
  if (c->tiling.is_team) receive_from_team(c, k_add(c->k, c->earlier_exchanges, number), filled_copy(c, number));
  if (has_cluster(c))
    mbarrier_wait(&c->arrivals, number);
  else
    k_do(c->k, KIR_BARRIER);
}

static int exchanges_per_step(const CellKernel *c) { return c->step->cell.rule.kind == CELL_GRU_RESET_FIRST ? 2 : 1; }

// Returns the new hidden state. If the GRU resets first, this moves on to the step's second exchange.
static Val update_gru(const CellKernel *c, Val *sums, const Val *inputs, Val hidden, Val *number) {
  KirBuilder *k = c->k;
  Val reset = activate(c, CELL_F, sums[GRU_RESET]), keep = activate(c, CELL_F, sums[GRU_UPDATE]), candidate;
  if (exchanges_per_step(c) == 1) {
    candidate = k_fma(k, reset, k_add(k, sums[GRU_CANDIDATE], c->extras[0]), inputs[GRU_CANDIDATE]);
  } else {
    send(c, *number, k_select(k, c->is_real, k_mul(k, reset, hidden), hidden));
    finish_exchange(c, *number);
    start_exchange(c, *number = k_plus(k, *number, 1));
    compute_products(c, *number, (GateRange){GRU_CANDIDATE, c->gates}, sums);
    candidate = k_add(k, sums[0], inputs[GRU_CANDIDATE]);
  }
  candidate = activate(c, CELL_G, candidate);
  return k_fma(k, keep, k_sub(k, hidden, candidate), candidate);
}

static void run_step(const CellKernel *c, Val step) {
  KirBuilder *k = c->k;
  CellKind kind = c->step->cell.rule.kind;
  bool is_lstm = kind == CELL_LSTM, is_gru = !is_lstm && kind != CELL_RNN;
  Val number = k_times(k, step, exchanges_per_step(c)), time = time_of(c, step);
  Val inputs[MAX_GATES] = {0}, sums[CELL_MAX_ROWS * MAX_GATES] = {0};
  start_exchange(c, number); // first, so that its branch does not part the loads from the products
  for (int gate = 0; gate < c->gates; gate++) inputs[gate] = k_get(k, c->next_gates + gate);
  fetch_gates(c, k_plus(k, step, 1));
  compute_products(c, number, (GateRange){0, kind == CELL_GRU_RESET_FIRST ? GRU_CANDIDATE : c->gates}, sums);
  for (int i = 0; i < (is_gru ? GRU_CANDIDATE : c->gates); i++) sums[i] = k_add(k, sums[i], inputs[i]);

  Val old_hidden = k_get(k, c->hidden), old_memory = is_lstm ? k_get(k, c->memory) : 0, memory = old_memory;
  Val hidden = is_lstm  ? update_lstm(c, sums, &memory)
               : is_gru ? update_gru(c, sums, inputs, old_hidden, &number)
                        : activate(c, CELL_F, sums[0]);
  Val is_live = k_both(k, c->is_real, c->length ? k_binary(k, KIR_LT, time, c->length) : 0);
  hidden = k_select(k, is_live, hidden, old_hidden);
  k_set(k, c->hidden, hidden);
  if (is_lstm) k_set(k, c->memory, k_select(k, is_live, memory, old_memory));
  send(c, number, hidden);
  store_result(c, time, c->length ? k_select(k, is_live, hidden, k_real(k, KIR_F32, 0)) : hidden);
  finish_exchange(c, number);
}

static void create_barriers(const CellKernel *c) {
  KirBuilder *k = c->k;
  k_if(k, k_with(k, KIR_EQ, k_thread(k), 0));
  mbarrier_ring_init(&c->arrivals, 1);
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
}

static void run_rows(CellKernel *c, Val block) {
  KirBuilder *k = c->k;
  const Step *step = c->step;
  Val steps = gen_size(c->gen, step->cell.steps);
  locate_rows(c, block);
  for (int i = 0, count = cell_extra_count(step->cell.rule); i < count; i++) {
    Val line = k_plus(k, k_times(k, c->direction, count), i);
    c->extras[i] = load_input(c, CELL_EXTRAS, k_add(k, k_times(k, line, step->cell.size), c->unit), c->is_real);
  }
  if (step->cell.inputs[CELL_LENGTHS])
    c->length = load_input(c, CELL_LENGTHS, k_add(k, c->first_entry, c->row), c->is_real);
  load_initial_state(c);
  fetch_gates(c, k_int(k, 0));
  synchronize(c);
  run_step(c, k_for(k, k_int(k, 0), steps, k_int(k, 1)));
  k_end(k);
  for (int i = 0; i < cell_state_count(step->cell.rule.kind); i++)
    store_result(c, k_plus(k, steps, i), k_get(k, c->hidden + i));
}

// All teams must run at once, so a batch beyond the one that they were chosen for takes several rounds.
static void run_rounds(CellKernel *c, Val first_block, Dim blocks, int at_once) {
  KirBuilder *k = c->k;
  Val block = k_for(k, first_block, gen_size(c->gen, blocks), k_int(k, at_once));
  c->earlier_exchanges =
      k_mul(k, k_over(k, block, at_once), gen_size(c->gen, dim_times(c->step->cell.steps, exchanges_per_step(c))));
  run_rows(c, block);
  k_end(k);
}

void generate_recurrent(Gen *gen) {
  const Step *step = gen->step;
  CellKind kind = step->cell.rule.kind;
  CellKernel c = {.gen = gen, .step = step, .gates = cell_gate_count(kind)};
  c.tiling = cell_tiling(gen->target, (CellSizes){c.gates, step->cell.directions, step->cell.size, step->cell.batch});
  c.threads = c.tiling.units * c.tiling.slices;
  c.rows = c.tiling.rows;
  KirBuilder *k = c.k = gen_begin(gen, arena_printf(gen->arena, "recurrent_%dx%d", c.tiling.groups, c.rows), c.threads);
  *(c.tiling.is_team ? &kir_kernel(k)->team_size : &kir_kernel(k)->cluster_size) = c.tiling.groups;
  kir_kernel(k)->groups_per_sm = 1;
  int at_once = gen->target->sm_count / (c.tiling.groups * step->cell.directions);
  Dim blocks = dim_ceil_div(step->cell.batch, dim_const(c.rows));
  Dim chains = dim_times(c.tiling.is_team ? dim_min(blocks, dim_const(at_once)) : blocks, step->cell.directions);
  gen_grid(gen, dim_times(chains, c.tiling.groups), dim_const(1), dim_const(1));
  c.sums = k_variables(k, KIR_F32, c.rows * c.gates);
  c.next_gates = k_variables(k, KIR_F32, c.gates);
  c.hidden = k_variables(k, KIR_F32, cell_state_count(kind));
  c.memory = c.hidden + 1;
  allocate_storage(&c);
  locate_thread(&c);
  if (has_cluster(&c)) create_barriers(&c);
  bool has_constant_weights = step->cell.inputs[CELL_WEIGHTS]->kind == BUFFER_WEIGHT;
  if (has_constant_weights) hold_weights(&c);
  gen_await_inputs(gen);
  if (!has_constant_weights) hold_weights(&c);

  Val block = k_over(k, c.chain, step->cell.directions);
  if (c.tiling.is_team) {
    run_rounds(&c, block, blocks, at_once);
    clear_mailbox(&c, chains);
  } else {
    run_rows(&c, block);
  }
  // No group may exit while its stores to others are in flight.
  if (has_cluster(&c)) synchronize(&c);
}
