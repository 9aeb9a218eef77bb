// Greedy non-maximum suppression. A group takes one class of one batch entry, and works in three phases.
//
//   filter    the boxes whose score passes go to a list in scratch memory, in any order
//   sort      a merge sort by ranking, on keys that join the score and the position, so no two are equal
//   choose    32 candidates at a time: each warp tests a few of them against the boxes kept so far and against the
//             earlier ones of the 32, and one warp then settles the 32 in their order
//
// The work follows the number of boxes that pass, and not the size of the tensors.
#include <math.h>

#include "kernels/core/element.h"
#include "kernels/core/gen.h"

enum { THREADS = 512, WARP_CANDIDATES = WARP_SIZE / (THREADS / WARP_SIZE), UNROLL = 4, KEY_BYTES = 8, BOX_BYTES = 16 };
// The words of shared memory. A candidate's has a bit for each earlier one that overlaps it, and its own bit if a kept
// box does.
enum { CANDIDATE_WORDS = 0, PASSED_WORD = WARP_SIZE, KEPT_WORD, SHARED_WORDS };

typedef struct Suppressor {
  Gen *gen;
  KirBuilder *k;
  Buffer *const *inputs;
  SuppressRule rule;
  Dim rows, classes; // a row is one class of one batch entry
  int shared;
  Val row, lane, boxes, most; // the last two count the boxes of a row, and those that it may keep
  Val threshold, near;        // `near` times the sum of two areas is less than any overlap that passes the threshold
} Suppressor;

typedef struct Rectangle {
  Val low[2], high[2], area;
} Rectangle;

static Val as_float(KirBuilder *k, Val word) { return k_convert(k, KIR_BITCAST, KIR_F32, word); }
static Val as_word(KirBuilder *k, Val value) { return k_convert(k, KIR_BITCAST, KIR_I32, value); }
static Val below(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_LT, a, b); }
static Val bit_at(KirBuilder *k, Val place) { return k_binary(k, KIR_SHL, k_int(k, 1), place); }

static KirAddress shared_word(const Suppressor *s, Val word) { return (KirAddress){KIR_SHARED, word, 4, s->shared}; }

static Val load_input(const Suppressor *s, int input, Val index, Val mask) {
  return element_load(s->k, s->inputs[input]->type, gen_element(s->gen, s->inputs[input], index), mask);
}

// Scratch memory holds two lists of keys for each row, and after all of those the kept boxes.
static KirAddress key_at(const Suppressor *s, Val list, Val position) {
  KirBuilder *k = s->k;
  Val first = k_mul(k, k_add(k, k_times(k, s->row, 2), list), s->boxes);
  KirAddress address = gen_launch_word(s->gen, LAUNCH_SCRATCH, k_add(k, first, position));
  address.scale = KEY_BYTES;
  return address;
}

static KirAddress kept_box_at(const Suppressor *s, Val position) {
  KirBuilder *k = s->k;
  Val first = k_add(k, k_mul(k, gen_size(s->gen, s->rows), s->boxes), k_mul(k, s->row, s->most));
  KirAddress address = gen_launch_word(s->gen, LAUNCH_SCRATCH, k_add(k, first, position));
  address.scale = BOX_BYTES;
  return address;
}

// Returns how many pass. Of two keys the greater, as a 64-bit integer, comes first.
static Val filter(const Suppressor *s) {
  KirBuilder *k = s->k;
  KirAddress passed = shared_word(s, k_int(k, PASSED_WORD));
  Val length = load_input(s, SUPPRESS_LENGTH, k_int(k, 0), 0),
      least = load_input(s, SUPPRESS_THRESHOLDS, k_int(k, 1), 0);
  k_store(k, passed, 4, (Val[]){k_int(k, 0)}, k_with(k, KIR_EQ, k_thread(k), 0));
  k_do(k, KIR_BARRIER);
  Val first = k_add(k, k_for(k, k_int(k, 0), length, k_int(k, UNROLL * THREADS)), k_thread(k)), scores[UNROLL];
  for (int i = 0; i < UNROLL; i++) {
    Val box = k_plus(k, first, i * THREADS);
    scores[i] = load_input(s, SUPPRESS_SCORES, k_add(k, k_mul(k, s->row, s->boxes), box), below(k, box, length));
  }
  for (int i = 0; i < UNROLL; i++) {
    Val box = k_plus(k, first, i * THREADS);
    Val bits = as_word(k, k_binary(k, KIR_MAX, scores[i], k_real(k, KIR_F32, -INFINITY))); // NaN ranks as that does
    k_if(k, k_both(k, below(k, box, length), s->rule.filters ? below(k, least, scores[i]) : 0));
    Val order = k_select(k, k_with(k, KIR_LT, bits, 0), k_sub(k, k_int(k, INT32_MIN), bits), bits);
    Val place = k_atomic(k, KIR_ATOMIC_ADD, passed, k_int(k, 1), 0);
    k_store(k, key_at(s, k_int(k, 0), place), KEY_BYTES, (Val[]){k_unary(k, KIR_NOT, box), order}, 0);
    k_end(k);
  }
  k_end(k);
  k_do(k, KIR_BARRIER);
  return k_load(k, passed, 4, 0);
}

static Val joined(KirBuilder *k, Val words) { return element_unpack(k, DT_I64, words, 0); }

// Merges pairs of runs of 2^pass keys into the other list. A key's place follows from a search in the other run.
static void merge_runs(const Suppressor *s, Val count, Val pass) {
  KirBuilder *k = s->k;
  Val run = bit_at(k, pass), list = k_modulo(k, pass, 2);
  Var ahead = k_variables(k, KIR_I32, 1);
  Val position = k_add(k, k_for(k, k_int(k, 0), count, k_int(k, THREADS)), k_thread(k));
  k_if(k, below(k, position, count));
  Val key = k_load(k, key_at(s, list, position), KEY_BYTES, 0);
  Val other = k_binary(k, KIR_AND, k_binary(k, KIR_XOR, position, run), k_unary(k, KIR_NEG, run));
  Val other_length = k_binary(k, KIR_MIN, run, k_sub(k, count, other));
  k_set(k, ahead, k_int(k, 0));
  Val step = k_binary(k, KIR_USHR, run, k_for(k, k_int(k, 0), k_plus(k, pass, 1), k_int(k, 1)));
  Val so_far = k_get(k, ahead), probe = k_add(k, so_far, step), exists = k_binary(k, KIR_LE, probe, other_length);
  Val rival = k_load(k, key_at(s, list, k_plus(k, k_add(k, other, probe), -1)), KEY_BYTES, exists);
  k_set(k, ahead, k_select(k, k_both(k, exists, below(k, joined(k, key), joined(k, rival))), probe, so_far));
  k_end(k);
  Val place = k_add(k, k_binary(k, KIR_AND, position, k_unary(k, KIR_NOT, run)), k_get(k, ahead));
  k_store(k, key_at(s, k_with(k, KIR_XOR, list, 1), place), KEY_BYTES, (Val[]){key, key + 1}, 0);
  k_end(k);
  k_end(k);
  k_do(k, KIR_BARRIER);
}

// Returns the list that holds the sorted keys.
static Val sort(const Suppressor *s, Val count) {
  KirBuilder *k = s->k;
  Val passes = k_int(k, 0);
  for (int bit = 0; bit < 31; bit++)
    passes = k_select(k, k_with(k, KIR_LE, count, 1 << bit), passes, k_int(k, bit + 1));
  merge_runs(s, count, k_for(k, k_int(k, 0), passes, k_int(k, 1)));
  k_end(k);
  return k_modulo(k, passes, 2);
}

static Rectangle with_area(KirBuilder *k, Rectangle box) {
  box.area = k_mul(k, k_sub(k, box.high[0], box.low[0]), k_sub(k, box.high[1], box.low[1]));
  return box;
}

static Val load_box(const Suppressor *s, Val box, Val mask) {
  KirBuilder *k = s->k;
  Val entry = k_binary(k, KIR_UDIV, s->row, gen_size(s->gen, s->classes));
  Val index = k_times(k, k_add(k, k_mul(k, entry, s->boxes), box), 4);
  return k_load(k, gen_element(s->gen, s->inputs[SUPPRESS_BOXES], index), BOX_BYTES, mask);
}

static Rectangle rectangle_of(const Suppressor *s, const Val *words) {
  KirBuilder *k = s->k;
  bool is_centered = s->rule.is_centered;
  Rectangle corners = {0};
  for (int axis = 0; axis < 2; axis++) {
    Val first = as_float(k, words[axis]), second = as_float(k, words[axis + 2]);
    Val half = k_mul(k, second, k_real(k, KIR_F32, 0.5));
    corners.low[axis] = is_centered ? k_sub(k, first, half) : k_binary(k, KIR_MIN, first, second);
    corners.high[axis] = is_centered ? k_add(k, first, half) : k_binary(k, KIR_MAX, first, second);
  }
  return with_area(k, corners);
}

static Val shared_area(KirBuilder *k, const Rectangle *a, const Rectangle *b) {
  Val sides[2];
  for (int axis = 0; axis < 2; axis++) {
    Val side =
        k_sub(k, k_binary(k, KIR_MIN, a->high[axis], b->high[axis]), k_binary(k, KIR_MAX, a->low[axis], b->low[axis]));
    sides[axis] = k_binary(k, KIR_MAX, side, k_real(k, KIR_F32, 0));
  }
  return k_mul(k, sides[0], sides[1]);
}

// Sets `bits[c]` in the word of each of the warp's candidates that one of the boxes overlaps. Few pairs come near the
// threshold, so most are spared the division.
static void mark_overlaps(const Suppressor *s, const Rectangle *candidates, const Rectangle *boxes, int count,
                          const Val *bits, Var words) {
  KirBuilder *k = s->k;
  Val shared[UNROLL][WARP_CANDIDATES], both[UNROLL][WARP_CANDIDATES], any_is_near = k_integer(k, KIR_BOOL, false);
  for (int i = 0; i < count; i++) {
    for (int c = 0; c < WARP_CANDIDATES; c++) {
      shared[i][c] = shared_area(k, &candidates[c], &boxes[i]);
      both[i][c] = k_add(k, candidates[c].area, boxes[i].area);
      any_is_near = k_binary(k, KIR_OR, any_is_near, below(k, k_mul(k, s->near, both[i][c]), shared[i][c]));
    }
  }
  k_if(k, any_is_near);
  for (int c = 0; c < WARP_CANDIDATES; c++) {
    Val word = k_get(k, words + c);
    for (int i = 0; i < count; i++) {
      Val ratio = k_binary(k, KIR_DIV, shared[i][c], k_sub(k, both[i][c], shared[i][c]));
      Val overlaps = k_both(k, below(k, k_real(k, KIR_F32, 0), shared[i][c]), below(k, s->threshold, ratio));
      word = k_binary(k, KIR_OR, word, k_select(k, overlaps, bits[c], k_int(k, 0)));
    }
    k_set(k, words + c, word);
  }
  k_end(k);
}

// Each lane holds one of the 32 candidates as `own`. Leaves their words in shared memory.
static void test_candidates(const Suppressor *s, const Rectangle *own, Val kept) {
  KirBuilder *k = s->k;
  Var words = k_variables(k, KIR_I32, WARP_CANDIDATES);
  Rectangle candidates[WARP_CANDIDATES], boxes[UNROLL];
  Val numbers[WARP_CANDIDATES], bits[WARP_CANDIDATES];
  for (int c = 0; c < WARP_CANDIDATES; c++) {
    numbers[c] = k_plus(k, k_times(k, k_over(k, k_thread(k), WARP_SIZE), WARP_CANDIDATES), c);
    for (int axis = 0; axis < 2; axis++) {
      candidates[c].low[axis] = k_shuffle(k, own->low[axis], numbers[c]);
      candidates[c].high[axis] = k_shuffle(k, own->high[axis], numbers[c]);
    }
    candidates[c] = with_area(k, candidates[c]);
    bits[c] = k_select(k, below(k, s->lane, numbers[c]), bit_at(k, s->lane), k_int(k, 0));
    k_set(k, words + c, k_int(k, 0));
  }
  mark_overlaps(s, candidates, own, 1, bits, words);
  for (int c = 0; c < WARP_CANDIDATES; c++) bits[c] = bit_at(k, numbers[c]);
  Val first = k_add(k, k_for(k, k_int(k, 0), kept, k_int(k, UNROLL * WARP_SIZE)), s->lane);
  for (int i = 0; i < UNROLL; i++) {
    Val position = k_plus(k, first, i * WARP_SIZE);
    Val box = k_load(k, kept_box_at(s, position), BOX_BYTES, below(k, position, kept));
    boxes[i] = with_area(k, (Rectangle){.low = {as_float(k, box), as_float(k, box + 1)},
                                        .high = {as_float(k, box + 2), as_float(k, box + 3)}});
  }
  mark_overlaps(s, candidates, boxes, UNROLL, bits, words);
  k_end(k);
  for (int c = 0; c < WARP_CANDIDATES; c++) {
    Val word = k_get(k, words + c);
    for (int distance = 1; distance < WARP_SIZE; distance *= 2)
      word = k_binary(k, KIR_OR, word, k_shuffle_xor(k, word, distance));
    k_store(k, shared_word(s, k_plus(k, numbers[c], CANDIDATE_WORDS)), 4, &word, k_with(k, KIR_EQ, s->lane, 0));
  }
}

static Val count_bits(KirBuilder *k, Val bits) {
  static const int32_t HALVES[] = {0x55555555, 0x33333333, 0x0f0f0f0f};
  for (int i = 0; i < COUNT_OF(HALVES); i++)
    bits =
        k_add(k, k_with(k, KIR_AND, bits, HALVES[i]), k_with(k, KIR_AND, k_with(k, KIR_USHR, bits, 1 << i), HALVES[i]));
  return k_with(k, KIR_USHR, k_times(k, bits, 0x01010101), 24);
}

static void store_result(const Suppressor *s, Val position, Val value, Val mask) {
  KirBuilder *k = s->k;
  Val index = k_add(k, k_mul(k, s->row, k_plus(k, s->most, 1)), position);
  k_store(k, gen_element_to_write(s->gen, s->gen->step->detector.result, index), 4, &value, mask);
}

// Keeps each of the first `count` candidates that nothing kept overlaps, and leaves the new number in shared memory.
static void settle_candidates(const Suppressor *s, const Rectangle *own, Val box, Val count, Val kept) {
  KirBuilder *k = s->k;
  Val alive = k_int(k, 0);
  for (int c = 0, words = 0; c < WARP_SIZE; c++) {
    if (c % 4 == 0) words = k_load(k, shared_word(s, k_int(k, CANDIDATE_WORDS + c)), VECTOR_BYTES, 0);
    Val with_own = k_binary(k, KIR_OR, alive, bit_at(k, k_int(k, c)));
    Val stays = k_with(k, KIR_EQ, k_binary(k, KIR_AND, words + c % 4, with_own), 0);
    alive = k_select(k, k_both(k, stays, below(k, k_int(k, c), count)), with_own, alive);
  }
  Val bit = bit_at(k, s->lane), place = k_add(k, kept, count_bits(k, k_binary(k, KIR_AND, alive, k_plus(k, bit, -1))));
  Val is_kept = k_both(k, k_with(k, KIR_NE, k_binary(k, KIR_AND, alive, bit), 0), below(k, place, s->most));
  Val corners[] = {as_word(k, own->low[0]), as_word(k, own->low[1]), as_word(k, own->high[0]),
                   as_word(k, own->high[1])};
  k_store(k, kept_box_at(s, place), BOX_BYTES, corners, is_kept);
  store_result(s, k_plus(k, place, 1), box, is_kept);
  Val total = k_binary(k, KIR_MIN, k_add(k, kept, count_bits(k, alive)), s->most);
  k_store(k, shared_word(s, k_int(k, KEPT_WORD)), 4, &total, k_with(k, KIR_EQ, s->lane, 0));
}

static Val load_position(const Suppressor *s, Val list, Val count, Val first) {
  Val position = k_add(s->k, first, s->lane);
  return k_load(s->k, key_at(s, list, position), 4, below(s->k, position, count));
}

// A candidate takes two dependent loads, so its position is fetched two rounds ahead and its corners one.
static void choose(const Suppressor *s, Val list, Val count) {
  KirBuilder *k = s->k;
  Var total = k_variables(k, KIR_I32, 1);
  k_set(k, total, k_int(k, 0));
  Var positions = k_variables(k, KIR_I32, 2), corners = k_variables(k, KIR_I32, 4);
  Val position = load_position(s, list, count, k_int(k, 0));
  k_set(k, positions, position);
  k_set(k, positions + 1, load_position(s, list, count, k_int(k, WARP_SIZE)));
  Val loaded = load_box(s, k_unary(k, KIR_NOT, position), below(k, s->lane, count)), words[4];
  for (int i = 0; i < 4; i++) k_set(k, corners + i, loaded + i);
  Val first = k_for(k, k_int(k, 0), count, k_int(k, WARP_SIZE)), kept = k_get(k, total);
  k_if(k, below(k, kept, s->most));
  Val box = k_unary(k, KIR_NOT, k_get(k, positions)), next = k_get(k, positions + 1);
  for (int i = 0; i < 4; i++) words[i] = k_get(k, corners + i);
  loaded = load_box(s, k_unary(k, KIR_NOT, next), below(k, k_plus(k, k_add(k, first, s->lane), WARP_SIZE), count));
  position = load_position(s, list, count, k_plus(k, first, 2 * WARP_SIZE));
  Rectangle own = rectangle_of(s, words);
  test_candidates(s, &own, kept);
  k_do(k, KIR_BARRIER);
  k_if(k, k_with(k, KIR_LT, k_thread(k), WARP_SIZE));
  settle_candidates(s, &own, box, k_sub(k, count, first), kept);
  k_end(k);
  k_do(k, KIR_BARRIER);
  k_set(k, total, k_load(k, shared_word(s, k_int(k, KEPT_WORD)), 4, 0));
  k_set(k, positions, next);
  k_set(k, positions + 1, position);
  for (int i = 0; i < 4; i++) k_set(k, corners + i, loaded + i);
  k_end(k);
  k_end(k);
  store_result(s, k_int(k, 0), k_get(k, total), k_with(k, KIR_EQ, k_thread(k), 0));
}

void generate_suppress(Gen *gen) {
  const Node *node = gen->step->detector.node, *scores = node->inputs[SUPPRESS_SCORES];
  KirBuilder *k = gen_begin(gen, "suppress", THREADS);
  Dim rows = shape_product(&node->shape, 0, 2), boxes = node_dim(scores, 2), most = dim_plus(node_dim(node, 2), -1);
  Dim scratch = dim_mul(rows, dim_add(boxes, most));
  if (!dim_decide_le(scratch, dim_const(INT32_MAX / 2)))
    fail(ERROR_UNSUPPORTED, "non-maximum suppression has %lld scores, which is too many for a GPU",
         (long long)dim_hint(shape_count(&scores->shape)));
  gen->set->scratch_bytes = dim_max(gen->set->scratch_bytes, dim_times(scratch, BOX_BYTES));
  gen_grid(gen, rows, dim_const(1), dim_const(1));
  Suppressor s = {.gen = gen,
                  .k = k,
                  .inputs = gen->step->detector.inputs,
                  .rule = node->suppress,
                  .rows = rows,
                  .classes = node_dim(node, 1),
                  .row = k_group(k, 0)};
  s.shared = k_shared(k, 4 * SHARED_WORDS, VECTOR_BYTES);
  s.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  s.boxes = gen_size(gen, boxes);
  s.most = gen_size(gen, most);
  gen_await_inputs(gen);
  s.threshold = load_input(&s, SUPPRESS_THRESHOLDS, k_int(k, 0), 0);
  Val positive = k_binary(k, KIR_MAX, s.threshold, k_real(k, KIR_F32, 0));
  s.near = k_binary(k, KIR_DIV, positive, k_fma(k, positive, k_real(k, KIR_F32, 1.001), k_real(k, KIR_F32, 1.001)));
  Val count = filter(&s);
  choose(&s, sort(&s, count), count);
}
