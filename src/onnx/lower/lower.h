// What a lowering function works with: one node's inputs, attributes and outputs.
//
// A function may simply fail: its message gets the node's name and operator in front. It need not check what the
// builders check, but must check a rank before it reads that many sizes. It reads its node only through these calls,
// which hold it to the signature in its row. Asking whether the node has something does not count as reading it.
#ifndef TERCEL_ONNX_LOWER_LOWER_H
#define TERCEL_ONNX_LOWER_LOWER_H

#include "graph/build.h"
#include "onnx/lower/account.h"
#include "onnx/lower/segment.h"

// A value as ONNX has it. The node has the same type and shape, except that it holds float8 as DT_U8, and 4-bit and
// 2-bit elements as one axis of packed DT_U8 bytes, lowest bits first. narrow.h converts those.
typedef struct Tensor {
  Node *node;
  DType type;
  Shape shape;
} Tensor;

struct Op {
  struct Lowering *lowering;
  Arena *arena;
  Graph *graph;
  const OnnxNode *node;
  int opset, variant;
  Account *account;
};

typedef struct Ints {
  int count;
  const int64_t *at;
} Ints;

typedef struct Reals {
  int count;
  const double *at;
} Reals;

typedef struct Dims {
  int count;
  const Dim *at;
} Dims;

static inline Tensor tensor_of(Node *node) { return (Tensor){node, node->type, node->shape}; }

bool has_input(const Op *op, int index);
Tensor in_tensor(Op *op, int index);          // of any type; fails if it is left out
Node *in(Op *op, int index);                  // also fails on the types that graphs lack
Node *in_optional(Op *op, int index);         // NULL if it is left out
Node *in_ranked(Op *op, int index, int rank); // also fails on another rank
Sharing in_sharing(const Op *op, int index);  // whether a cache is likely to be updated in place

// The contents of an input while compiling, flattened. Contents that only a run has are read and guarded, or end the
// segment before this node, in which case these calls do not return. Prefer Dims: a size that changes then needs no
// new variant. Prefer plain in() to all of them.
Dims in_dims(Op *op, int index);
Ints in_ints(Op *op, int index);
Reals in_reals(Op *op, int index);
Shape in_shape(Op *op, int index); // fails on a negative size
// These fail unless the input has one element.
Dim in_dim(Op *op, int index);
int64_t in_int(Op *op, int index, int64_t fallback);
double in_real(Op *op, int index, double fallback);
bool is_for_cpu(const Op *op);
// Sizes that come from data. On a GPU they stay on the device, and the tensors that have them are padded to the bound.
// A later node that must know one ends the segment.
bool may_size_by_data(const Op *op);
bool has_device_control(const Op *op); // conditional regions and the primitives for detectors
bool is_from_data(Op *op, int index);  // whether reading that input's contents would end the segment
// Of a one-element integer; only if may_size_by_data. `is_cap` says that the model cuts the count off at the bound.
Dim capped_data_size(Op *op, Node *count, Dim bound, bool is_cap);
static inline Dim data_size(Op *op, Node *count, Dim bound) { return capped_data_size(op, count, bound, false); }
// Has a run fail if `count` is a size from data that turns out to be 0, unless `needed` is 0 too.
void require_some(Op *op, Dim count, Dim needed, const char *problem);
Dim in_count(Op *op, int index, Dim bound); // a size from data where that may be, and otherwise as in_dim
// The contents of a small tensor if they follow from constants and sizes alone. Reads nothing and ends no segment.
bool peek_dims(Op *op, Node *node, Dims *dims);

bool has_attribute(const Op *op, const char *name);
const OnnxAttribute *attr_any(const Op *op, const char *name); // of any kind; NULL if absent
int64_t attr_int(const Op *op, const char *name, int64_t fallback);
int64_t attr_required_int(const Op *op, const char *name);
double attr_float(const Op *op, const char *name, double fallback);
const char *attr_string(const Op *op, const char *name, const char *fallback);
Ints attr_ints(const Op *op, const char *name);    // empty if absent
Reals attr_floats(const Op *op, const char *name); // empty if absent
DType attr_type(const Op *op, const char *name, DType fallback);
// The position of a string attribute among the values that the signature lists; 0 if it is absent.
int attr_choice(const Op *op, const char *name);

// What newer opsets take as an input and older ones as an attribute. Empty if the node has neither. `attribute`
// is NULL if it was only ever an input.
Ints ints_setting(Op *op, int index, const char *attribute);
Dims dims_setting(Op *op, int index, const char *attribute);

bool has_output(const Op *op, int index);
void out(Op *op, int index, Node *node);      // ignores an output that is left out
void out_value(Op *op, int index, int value); // passes on a tensor or a sequence as it is
void out_tensor(Op *op, int index, Tensor tensor);

// Fails as a fault of the model.
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(ERROR_MODEL, __VA_ARGS__))
int checked_axis(int64_t axis, int rank); // a negative one counts from the end
// Leaves the node to a host step.
_Noreturn void run_on_host(Op *op);

#endif
