// Cuts and joins tensors in host memory, strings too.
#include <string.h>

#include "runtime/host_ops/host.h"

int host_axis(int64_t axis, int rank) {
  HOST_REQUIRE(axis >= -rank && axis < rank, "axis %lld is out of range for rank %d", (long long)axis, rank);
  return (int)(axis < 0 ? axis + rank : axis);
}

TensorType type_with_axis(TensorType type, int axis, int64_t size) {
  if (type.rank == MAX_RANK) fail(ERROR_UNSUPPORTED, "ranks above %d are not supported", MAX_RANK);
  for (int i = type.rank++; i > axis; i--) type.sizes[i] = type.sizes[i - 1];
  type.sizes[axis] = size;
  return type;
}

TensorType type_without_axis(TensorType type, int axis) {
  type.rank--;
  for (int i = axis; i < type.rank; i++) type.sizes[i] = type.sizes[i + 1];
  return type;
}

static Value *create_private(Arena *owner, const TensorType *type) {
  Value *tensor = value_create(owner, NULL, type, 0);
  tensor->is_private = true;
  return tensor;
}

// Each tensor is `rows` runs of equal length.
static void copy_runs(Value *to, int64_t to_start, const Value *from, int64_t from_start, int64_t rows, int64_t count) {
  for (int64_t row = 0; count && row < rows; row++)
    value_copy_elements(to, row * (to->count / rows) + to_start, from, row * (from->count / rows) + from_start, count);
}

void tensor_copy_slices(Value *to, int64_t to_start, const Value *from, int64_t from_start, int axis, int64_t count) {
  const TensorType *type = &from->type;
  int64_t inner = sizes_product(type->sizes, axis + 1, type->rank);
  copy_runs(to, to_start * inner, from, from_start * inner, sizes_product(type->sizes, 0, axis), count * inner);
}

Value *tensor_slice(Arena *owner, const Value *tensor, int axis, int64_t start, int64_t count) {
  TensorType type = tensor->type;
  type.sizes[axis] = count;
  Value *slice = create_private(owner, &type);
  tensor_copy_slices(slice, 0, tensor, start, axis, count);
  return slice;
}

Value *tensor_pick(Arena *owner, const Value *tensor, int axis, int64_t position) {
  Value *slice = tensor_slice(owner, tensor, axis, position, 1);
  slice->type = type_without_axis(slice->type, axis);
  return slice;
}

static void check_joinable(TensorType first, const Value *part, int free_axis) {
  TensorType expected = first;
  if (free_axis >= 0 && part->type.rank == first.rank) expected.sizes[free_axis] = part->type.sizes[free_axis];
  HOST_REQUIRE(tensor_type_same(&expected, &part->type), "cannot join %s to %s", value_text(part).chars,
               tensor_type_text(&first).chars);
}

static Value *join(Arena *owner, const TensorType *type, Value *const *parts, int64_t count, int axis) {
  Value *whole = create_private(owner, type);
  int64_t rows = sizes_product(type->sizes, 0, axis);
  for (int64_t i = 0, start = 0; rows && i < count; start += parts[i++]->count / rows)
    copy_runs(whole, start, parts[i], 0, rows, parts[i]->count / rows);
  return whole;
}

Value *tensor_concatenate(Arena *owner, Value *const *parts, int64_t count, int axis) {
  TensorType type = parts[0]->type;
  for (int64_t i = 1; i < count; i++) {
    check_joinable(parts[0]->type, parts[i], axis);
    HOST_REQUIRE(!__builtin_add_overflow(type.sizes[axis], parts[i]->type.sizes[axis], &type.sizes[axis]),
                 "the joined size overflows");
  }
  return join(owner, &type, parts, count, axis);
}

Value *tensor_stack(Arena *owner, Value *const *parts, int64_t count, int axis) {
  for (int64_t i = 1; i < count; i++) check_joinable(parts[0]->type, parts[i], -1);
  TensorType type = type_with_axis(parts[0]->type, axis, count);
  return join(owner, &type, parts, count, axis);
}

Value *tensor_zeros(Arena *owner, TensorType type) {
  Value *tensor = create_private(owner, &type);
  if (type.element != DT_STRING) memset(tensor->data, 0, tensor->bytes);
  return tensor;
}

int64_t *sorted_positions(Arena *arena, int64_t count, int (*compare)(const void *context, int64_t a, int64_t b),
                          const void *context) {
  int64_t *from = NEW(arena, int64_t, count), *to = NEW(arena, int64_t, count);
  for (int64_t i = 0; i < count; i++) from[i] = i;
  for (int64_t width = 1; width < count; width *= 2) {
    for (int64_t start = 0; start < count; start += 2 * width) {
      int64_t middle = MIN(start + width, count), end = MIN(middle + width, count);
      for (int64_t at = start, left = start, right = middle; at < end; at++) {
        bool from_left = left < middle && (right == end || compare(context, from[left], from[right]) <= 0);
        to[at] = from_left ? from[left++] : from[right++];
      }
    }
    int64_t *merged = to;
    to = from;
    from = merged;
  }
  return from;
}
