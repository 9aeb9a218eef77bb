// Host steps: the operators that have no parallel form, and what they work with.
//
// A step may simply fail: its message gets the node's name and operator in front. It reads its node only through these
// calls, which hold it to the signature in the operator's row.
#ifndef TERCEL_RUNTIME_HOST_OPS_HOST_H
#define TERCEL_RUNTIME_HOST_OPS_HOST_H

#include "onnx/lower/account.h"
#include "runtime/context/context.h"

typedef struct HostCall {
  Context *context;
  const OnnxNode *node;
  const OnnxGraph *alone; // a graph of just this node
  Arena *scratch;
  Account *account;
  struct HostMemo *memo;
} HostCall;

typedef struct HostOperator {
  const char *name, *domain;
  void (*run)(HostCall *call);
} HostOperator;

// Each list ends with a cleared row.
extern const HostOperator control_steps[], sequence_steps[], string_steps[], text_steps[], selection_steps[],
    stand_in_steps[], draw_steps[], classical_steps[], tokenizer_steps[];

// `*memo` is NULL at first, and then holds what the context's later runs of the node need not work out again.
void host_step_run(Context *context, const OnnxNode *node, const OnnxGraph *alone, struct HostMemo **memo);
void host_run_user_operator(HostCall *host, const UserOperator *user);

#define HOST_REQUIRE(condition, ...) ((condition) ? (void)0 : fail(ERROR_MODEL, __VA_ARGS__))

bool host_has_input(const HostCall *call, int index);
Value *host_input(const HostCall *call, int index);    // of any kind, wherever it is
Value *host_sequence(const HostCall *call, int index); // its items may be on the device
Value *host_tensor(const HostCall *call, int index);   // in host memory
Value *host_typed(const HostCall *call, int index, DType type);
Value *host_slot_tensor(const HostCall *call, int number); // in host memory
// These fail unless the input has one element.
int64_t host_integer(const HostCall *call, int index, int64_t fallback);
double host_real(const HostCall *call, int index, double fallback);
int64_t host_sole_integer(const Value *tensor);

const OnnxAttribute *host_attribute(const HostCall *call, const char *name); // of any kind; NULL if absent
// The attribute, which must hold what the name says, or NULL.
const OnnxAttribute *host_ints(const HostCall *call, const char *name);
const OnnxAttribute *host_floats(const HostCall *call, const char *name);
const OnnxAttribute *host_strings(const HostCall *call, const char *name);
int64_t host_attribute_int(const HostCall *call, const char *name, int64_t fallback);
Bytes host_attribute_string(const HostCall *call, const char *name, const char *fallback);
Value *host_attribute_value(const HostCall *call, const OnnxAttribute *attribute); // NULL for a graph or a type
// What `prepare` makes of the attributes. It is called once in a context, with a scratch arena that lasts as long.
const void *host_prepared(const HostCall *call, void *(*prepare)(const HostCall *call));

void host_set(const HostCall *call, int index, Value *value); // ignores an output that is left out
// An output in host memory, to be filled. `open_axes` has a bit for each size that depends on data.
Value *host_result(const HostCall *call, int index, TensorType type, unsigned open_axes);

// ---- tensors.c: in host memory ----

static inline TensorType with_element(TensorType type, DType element) {
  type.element = element;
  return type;
}

int host_axis(int64_t axis, int rank); // a negative one counts from the end
TensorType type_with_axis(TensorType type, int axis, int64_t size);
TensorType type_without_axis(TensorType type, int axis);
// Copies `count` positions along the axis. The tensors have the same sizes on every other axis.
void tensor_copy_slices(Value *to, int64_t to_start, const Value *from, int64_t from_start, int axis, int64_t count);
Value *tensor_slice(Arena *owner, const Value *tensor, int axis, int64_t start, int64_t count);
Value *tensor_pick(Arena *owner, const Value *tensor, int axis, int64_t position); // without that axis
Value *tensor_concatenate(Arena *owner, Value *const *parts, int64_t count, int axis);
Value *tensor_stack(Arena *owner, Value *const *parts, int64_t count, int axis); // along a new axis
Value *tensor_zeros(Arena *owner, TensorType type);

// The positions from 0 to `count` in a stable order.
int64_t *sorted_positions(Arena *arena, int64_t count, int (*compare)(const void *context, int64_t a, int64_t b),
                          const void *context);

#endif
