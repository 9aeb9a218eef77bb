// NonMaxSuppression and Unique, whose sizes depend on a serial pass over the data.
#include <math.h>
#include <string.h>

#include "base/table.h"
#include "runtime/host_ops/host.h"

typedef struct Box {
  float low[2], high[2], area;
} Box;

static Box box_at(const float *numbers, bool is_centered) {
  Box box;
  for (int axis = 0; axis < 2; axis++) {
    float first = numbers[axis], second = numbers[axis + 2];
    box.low[axis] = is_centered ? first - second / 2 : fminf(first, second);
    box.high[axis] = is_centered ? first + second / 2 : fmaxf(first, second);
  }
  box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
  return box;
}

static bool overlaps_more_than(const Box *a, const Box *b, float threshold) {
  float shared = 1;
  for (int axis = 0; axis < 2; axis++)
    shared *= MAX(MIN(a->high[axis], b->high[axis]) - MAX(a->low[axis], b->low[axis]), 0);
  return shared > 0 && shared / (a->area + b->area - shared) > threshold;
}

typedef struct Triple {
  int64_t batch, class_index, box;
} Triple;

typedef struct Candidate {
  float score;
  int64_t box;
} Candidate;

static bool comes_before(Candidate a, Candidate b) {
  return (a.score > b.score) | ((a.score == b.score) & (a.box < b.box));
}

static void sift_down(Candidate *heap, int64_t count, int64_t at) {
  Candidate moved = heap[at];
  for (int64_t child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && comes_before(heap[child + 1], heap[child]);
    if (!comes_before(heap[child], moved)) break;
    heap[at] = heap[child];
  }
  heap[at] = moved;
}

typedef struct Suppression {
  int64_t box_count, most_per_class;
  float overlap_threshold, score_threshold;
  bool is_centered, has_score_threshold;
  const float *boxes, *scores; // of the present entry and class
  Triple next;
  Candidate *heap;
  Arena *arena;
  LIST(Triple) chosen;
} Suppression;

// Most candidates are never reached, so they wait in a heap and are not sorted.
static void suppress_class(Arena *scratch, void *context) {
  Suppression *state = context;
  Candidate *heap = state->heap;
  int64_t count = 0, kept_count = 0;
  for (int64_t i = 0; i < state->box_count; i++) {
    heap[count] = (Candidate){isnan(state->scores[i]) ? -INFINITY : state->scores[i], i};
    count += !state->has_score_threshold || state->scores[i] > state->score_threshold;
  }
  for (int64_t i = count / 2 - 1; i >= 0; i--) sift_down(heap, count, i);
  Box *kept = NEW(scratch, Box, MIN(count, state->most_per_class));
  while (count && kept_count < state->most_per_class) {
    state->next.box = heap[0].box;
    heap[0] = heap[--count];
    sift_down(heap, count, 0);
    Box box = box_at(state->boxes + 4 * state->next.box, state->is_centered);
    int64_t rival = 0;
    while (rival < kept_count && !overlaps_more_than(&box, &kept[rival], state->overlap_threshold)) rival++;
    if (rival < kept_count) continue;
    kept[kept_count++] = box;
    LIST_PUSH(state->arena, &state->chosen, state->next);
  }
}

// An empty tensor counts as a setting that is left out.
static bool has_setting(const HostCall *call, int index) {
  return host_has_input(call, index) && host_tensor(call, index)->count;
}

static void run_suppression(HostCall *call) {
  const Value *boxes = host_typed(call, 0, DT_F32), *scores = host_typed(call, 1, DT_F32);
  const int64_t *box_sizes = boxes->type.sizes, *sizes = scores->type.sizes;
  HOST_REQUIRE(boxes->type.rank == 3 && scores->type.rank == 3 && box_sizes[0] == sizes[0] &&
                   box_sizes[1] == sizes[2] && box_sizes[2] == 4,
               "boxes must be [batch,n,4] and scores [batch,classes,n], but they are %s and %s",
               value_text(boxes).chars, value_text(scores).chars);
  Suppression state = {.box_count = sizes[2], .arena = call->scratch, .has_score_threshold = has_setting(call, 4)};
  state.most_per_class = has_setting(call, 2) ? host_integer(call, 2, 0) : 0;
  state.overlap_threshold = has_setting(call, 3) ? (float)host_real(call, 3, 0) : 0;
  state.score_threshold = state.has_score_threshold ? (float)host_real(call, 4, 0) : 0;
  state.is_centered = host_attribute_int(call, "center_point_box", 0);
  state.heap = NEW(call->scratch, Candidate, scores->count ? state.box_count : 0);
  for (int64_t row = 0; state.most_per_class > 0 && row * state.box_count < scores->count; row++) {
    state.next = (Triple){row / sizes[1], row % sizes[1], 0};
    state.boxes = (const float *)boxes->data + state.next.batch * state.box_count * 4;
    state.scores = (const float *)scores->data + row * state.box_count;
    with_scratch_arena(suppress_class, &state);
  }
  Value *result = host_result(call, 0, (TensorType){DT_I64, 2, {state.chosen.count, 3}}, 1);
  if (state.chosen.count) memcpy(result->data, state.chosen.items, result->bytes);
}

static uint64_t key_of(const Value *tensor, int64_t at) {
  return scalar_order_key(tensor->type.element, scalar_load(tensor->type.element, tensor->data, at));
}

static int compare_elements(const Value *tensor, int64_t a, int64_t b) {
  if (tensor->type.element == DT_STRING) {
    Bytes first = value_strings(tensor)[a], second = value_strings(tensor)[b];
    int order = memcmp(first.data, second.data, MIN(first.size, second.size));
    return order ? order : (first.size > second.size) - (first.size < second.size);
  }
  uint64_t x = key_of(tensor, a), y = key_of(tensor, b);
  return (x > y) - (x < y);
}

typedef struct Slices {
  const Value *tensor;
  int64_t outer, count, inner;
  int64_t *leaders; // the slices that are sorted, each for itself and for later ones that equal it
  uint64_t *keys;   // of the leaders, if a slice is one number; otherwise NULL
} Slices;

static int compare_slices(const Slices *slices, int64_t a, int64_t b) {
  for (int64_t row = 0; slices->inner && row < slices->outer; row++) {
    int64_t first = (row * slices->count + a) * slices->inner, second = (row * slices->count + b) * slices->inner;
    for (int64_t i = 0; i < slices->inner; i++) {
      int order = compare_elements(slices->tensor, first + i, second + i);
      if (order) return order;
    }
  }
  return 0;
}

static int compare_leaders(const void *context, int64_t a, int64_t b) {
  const Slices *slices = context;
  if (slices->keys) return (slices->keys[a] > slices->keys[b]) - (slices->keys[a] < slices->keys[b]);
  return compare_slices(slices, slices->leaders[a], slices->leaders[b]);
}

// Gives each slice the number of its leader, and returns how many there are. Short slices of numbers find theirs by
// hashing. Other slices each lead themselves, since a few elements mostly tell them apart.
static int64_t find_leaders(Arena *scratch, Slices *slices, int64_t *numbers) {
  enum { LONGEST_HASHED = 8 };
  int64_t length = slices->outer * slices->inner, count = 0;
  bool hashes = length <= LONGEST_HASHED && slices->tensor->type.element != DT_STRING;
  slices->leaders = NEW(scratch, int64_t, slices->count);
  slices->keys = hashes && length == 1 ? NEW(scratch, uint64_t, slices->count) : NULL;
  Table known = {0};
  for (int64_t i = 0; i < slices->count; i++) {
    uint64_t keys[LONGEST_HASHED] = {0};
    for (int64_t row = 0, at = 0; hashes && at < length; row++)
      for (int64_t j = 0; j < slices->inner; j++)
        keys[at++] = key_of(slices->tensor, (row * slices->count + i) * slices->inner + j);
    const int64_t *leader = hashes ? table_get(&known, keys, (size_t)length * sizeof *keys) : NULL;
    numbers[i] = leader ? leader - slices->leaders : count;
    if (leader) continue;
    if (hashes) table_put(scratch, &known, keys, (size_t)length * sizeof *keys, &slices->leaders[count]);
    if (slices->keys) slices->keys[count] = *keys;
    slices->leaders[count++] = i;
  }
  return count;
}

// Numbers the groups of equal slices, by value or by first appearance, and returns how many there are.
static int64_t group_slices(Arena *scratch, Slices *slices, bool by_value, int64_t *groups) {
  int64_t leaders = find_leaders(scratch, slices, groups), count = 0, *group_of = NEW(scratch, int64_t, leaders);
  const int64_t *order = sorted_positions(scratch, leaders, compare_leaders, slices);
  for (int64_t i = 0; i < leaders; i++) {
    count += !i || compare_leaders(slices, order[i - 1], order[i]);
    group_of[order[i]] = count - 1;
  }
  for (int64_t i = 0; i < slices->count; i++) groups[i] = group_of[groups[i]];
  int64_t *ranks = NEW(scratch, int64_t, count); // 1 more than the new number
  for (int64_t i = 0, seen = 0; !by_value && i < slices->count; i++) {
    if (!ranks[groups[i]]) ranks[groups[i]] = ++seen;
    groups[i] = ranks[groups[i]] - 1;
  }
  return count;
}

static void run_unique(HostCall *call) {
  const Value *input = host_tensor(call, 0);
  if (input->type.element > DT_BF16 || input->type.element == DT_COMPLEX64 || input->type.element == DT_COMPLEX128)
    fail(ERROR_UNSUPPORTED, "%s elements are not supported", dtype_name(input->type.element));
  bool has_axis = host_ints(call, "axis");
  TensorType type = has_axis ? input->type : (TensorType){input->type.element, 1, {input->count}};
  const Value *tensor = value_wrap(call->scratch, NULL, &type, input->data);
  int axis = host_axis(host_attribute_int(call, "axis", 0), type.rank);
  Slices slices = {tensor, sizes_product(type.sizes, 0, axis), type.sizes[axis],
                   .inner = sizes_product(type.sizes, axis + 1, type.rank)};
  int64_t *groups = host_result(call, 2, (TensorType){DT_I64, 1, {slices.count}}, 0)->data;
  int64_t count = group_slices(call->scratch, &slices, host_attribute_int(call, "sorted", 1), groups);

  type.sizes[axis] = count;
  Value *unique = host_result(call, 0, type, 1U << axis);
  int64_t *firsts = host_result(call, 1, (TensorType){DT_I64, 1, {count}}, 1)->data;
  int64_t *sizes = host_result(call, 3, (TensorType){DT_I64, 1, {count}}, 1)->data;
  memset(sizes, 0, (size_t)count * sizeof *sizes);
  for (int64_t i = 0; i < slices.count; i++) {
    if (sizes[groups[i]]++) continue;
    firsts[groups[i]] = i;
    tensor_copy_slices(unique, groups[i], tensor, i, axis, 1);
  }
}

const HostOperator selection_steps[] = {{"NonMaxSuppression", "", run_suppression}, {"Unique", "", run_unique}, {0}};
