// A node's inputs, attributes and outputs, with the checks that every operator needs.
#include <string.h>

#include "onnx/lower/lowering.h"
#include "onnx/lower/narrow.h"

bool has_input(const Op *op, int index) { return account_has_input(op->account, index); }

Tensor in_tensor(Op *op, int index) { return lowering_tensor(op->lowering, account_read_input(op->account, index)); }

Node *in(Op *op, int index) {
  Tensor tensor = in_tensor(op, index);
  REQUIRE(!dtype_is_narrow(tensor.type), "input %d cannot be of type %s", index, dtype_name(tensor.type));
  return tensor.node;
}

Node *in_optional(Op *op, int index) { return has_input(op, index) ? in(op, index) : NULL; }

Node *in_ranked(Op *op, int index, int rank) {
  Node *node = in(op, index);
  REQUIRE(node->shape.rank == rank, "input %d must have rank %d, but has the shape %s", index, rank,
          shape_string(op->arena, &node->shape));
  return node;
}

static const Known *in_contents(Op *op, int index, int *count) {
  const Known *elements = known_force(&op->lowering->known, in(op, index), count);
  if (!elements) lowering_end(op->lowering, op->node->inputs[index]);
  return elements;
}

static Dims as_dims(Arena *arena, const Known *elements, int count, DType type) {
  Dim *dims = NEW(arena, Dim, count);
  for (int i = 0; i < count; i++) dims[i] = known_dim(elements[i], type);
  return (Dims){count, dims};
}

static double as_real(Known element, DType type) {
  Scalar number = known_number(element, type);
  return map_op_apply(MAP_CAST, DT_F64, type, &number).real;
}

Dims in_dims(Op *op, int index) {
  int count;
  const Known *elements = in_contents(op, index, &count);
  return as_dims(op->arena, elements, count, in(op, index)->type);
}

Ints in_ints(Op *op, int index) {
  Dims dims = in_dims(op, index);
  int64_t *ints = NEW(op->arena, int64_t, dims.count);
  for (int i = 0; i < dims.count; i++) ints[i] = dim_specialize(dims.at[i]);
  return (Ints){dims.count, ints};
}

Reals in_reals(Op *op, int index) {
  int count;
  const Known *elements = in_contents(op, index, &count);
  double *reals = NEW(op->arena, double, count);
  for (int i = 0; i < count; i++) reals[i] = as_real(elements[i], in(op, index)->type);
  return (Reals){count, reals};
}

Shape in_shape(Op *op, int index) {
  Dims dims = in_dims(op, index);
  Shape shape = {0};
  for (int i = 0; i < dims.count; i++) {
    REQUIRE(dim_decide_le(dim_const(0), dims.at[i]), "input %d has the negative size %lld", index,
            (long long)dim_hint(dims.at[i]));
    shape_push(&shape, dims.at[i]);
  }
  return shape;
}

static void require_single(int index, int count) {
  REQUIRE(count == 1, "input %d must have one element, but has %d", index, count);
}

Dim in_dim(Op *op, int index) {
  Dims dims = in_dims(op, index);
  require_single(index, dims.count);
  return dims.at[0];
}

bool is_for_cpu(const Op *op) { return op->lowering->request->target && op->lowering->request->target->is_cpu; }

bool may_size_by_data(const Op *op) {
  const Target *target = op->lowering->request->target;
  return target && !target->is_cpu && !op->lowering->region;
}

Dim capped_data_size(Op *op, Node *count, Dim bound, bool is_cap) {
  return padding_add_size(&op->lowering->padding, count, bound, is_cap,
                          arena_printf(op->arena, "%s/count", op->node->name));
}

void require_some(Op *op, Dim count, Dim needed, const char *problem) {
  padding_require_some(&op->lowering->padding, count, needed, problem);
}

bool has_device_control(const Op *op) {
  const Target *target = op->lowering->request->target;
  return target && !target->is_cpu && !target->is_portable;
}

bool is_from_data(Op *op, int index) {
  int count;
  return !known_force(&op->lowering->known, in(op, index), &count);
}

Dim in_count(Op *op, int index, Dim bound) {
  return may_size_by_data(op) && is_from_data(op, index) ? data_size(op, in(op, index), bound) : in_dim(op, index);
}

int64_t in_int(Op *op, int index, int64_t fallback) {
  return has_input(op, index) ? dim_specialize(in_dim(op, index)) : fallback;
}

double in_real(Op *op, int index, double fallback) {
  if (!has_input(op, index)) return fallback;
  Reals reals = in_reals(op, index);
  require_single(index, reals.count);
  return reals.at[0];
}

bool peek_dims(Op *op, Node *node, Dims *dims) {
  const Known *elements = known_peek(&op->lowering->known, node);
  if (elements) *dims = as_dims(op->arena, elements, (int)shape_count(&node->shape).constant, node->type);
  return elements;
}

bool has_attribute(const Op *op, const char *name) { return account_has_attribute(op->account, name); }

const OnnxAttribute *attr_any(const Op *op, const char *name) { return account_read_attribute(op->account, name); }

Ints attr_ints(const Op *op, const char *name) {
  const OnnxAttribute *attribute = attr_any(op, name);
  if (!attribute || !attribute->count) return (Ints){0};
  REQUIRE(attribute->ints, "attribute '%s' must hold integers", name);
  return (Ints){attribute->count, attribute->ints};
}

Reals attr_floats(const Op *op, const char *name) {
  const OnnxAttribute *attribute = attr_any(op, name);
  if (!attribute || !attribute->count) return (Reals){0};
  REQUIRE(attribute->floats || attribute->ints, "attribute '%s' must hold numbers", name);
  double *reals = NEW(op->arena, double, attribute->count);
  for (int i = 0; i < attribute->count; i++)
    reals[i] = attribute->floats ? attribute->floats[i] : (double)attribute->ints[i];
  return (Reals){attribute->count, reals};
}

int64_t attr_int(const Op *op, const char *name, int64_t fallback) {
  Ints ints = attr_ints(op, name);
  return ints.count ? ints.at[0] : fallback;
}

int64_t attr_required_int(const Op *op, const char *name) {
  REQUIRE(attr_ints(op, name).count, "attribute '%s' is missing", name);
  return attr_int(op, name, 0);
}

double attr_float(const Op *op, const char *name, double fallback) {
  Reals reals = attr_floats(op, name);
  return reals.count ? reals.at[0] : fallback;
}

const char *attr_string(const Op *op, const char *name, const char *fallback) {
  const OnnxAttribute *attribute = attr_any(op, name);
  if (!attribute) return fallback;
  REQUIRE(attribute->strings, "attribute '%s' must be a string", name);
  return (const char *)attribute->strings->data;
}

DType attr_type(const Op *op, const char *name, DType fallback) {
  int64_t type = attr_int(op, name, DT_NONE);
  if (type == DT_NONE) return fallback;
  if (type < 0 || type >= DT_COUNT || type == DT_COMPLEX64 || type == DT_COMPLEX128)
    fail(ERROR_UNSUPPORTED, "attribute '%s' names the element type %lld, which is not supported", name,
         (long long)type);
  return (DType)type;
}

int attr_choice(const Op *op, const char *name) { return account_read_choice(op->account, name); }

bool has_output(const Op *op, int index) { return index < op->node->output_count && op->node->outputs[index] >= 0; }

void out_tensor(Op *op, int index, Tensor tensor) {
  if (!has_output(op, index)) return;
  tensor.node = known_fold(&op->lowering->known, tensor.node);
  lowering_define(op->lowering, op->node->outputs[index], tensor);
}

void out_value(Op *op, int index, int value) {
  const Sequence *sequence = lowering_sequence(op->lowering, value);
  if (!sequence)
    out_tensor(op, index, lowering_tensor(op->lowering, value));
  else if (has_output(op, index))
    lowering_define_sequence(op->lowering, op->node->outputs[index], sequence);
}

void out(Op *op, int index, Node *node) {
  if (has_output(op, index)) out_tensor(op, index, tensor_of(node));
}

int checked_axis(int64_t axis, int rank) {
  REQUIRE(axis >= -rank && axis < rank, "axis %lld is out of range for rank %d", (long long)axis, rank);
  return (int)(axis < 0 ? axis + rank : axis);
}

_Noreturn void run_on_host(Op *op) { lowering_end(op->lowering, -1); }

Ints ints_setting(Op *op, int index, const char *attribute) {
  return has_input(op, index) ? in_ints(op, index) : attribute ? attr_ints(op, attribute) : (Ints){0};
}

Dims dims_setting(Op *op, int index, const char *attribute) {
  if (has_input(op, index)) return in_dims(op, index);
  Ints ints = ints_setting(op, index, attribute);
  Dim *dims = NEW(op->arena, Dim, ints.count);
  for (int i = 0; i < ints.count; i++) dims[i] = dim_const(ints.at[i]);
  return (Dims){ints.count, dims};
}
