// The values that flow through a run, and that callers hold: tensors, sequences, maps and absent optionals.
#ifndef TERCEL_RUNTIME_VALUE_H
#define TERCEL_RUNTIME_VALUE_H

#include <stdatomic.h>
#include <tercel.h>

#include "device/device.h"
#include "onnx/read/model.h"

typedef struct tercel_session Session;
typedef struct tercel_value Value;

typedef struct TensorType {
  DType element;
  int rank;
  int64_t sizes[MAX_RANK];
} TensorType;

struct tercel_value {
  atomic_int references;
  tercel_kind kind;
  TensorType type; // of a sequence: its items' element type, and its length as the one size
  int64_t count;
  void *data; // strings are Bytes, and a sequence's items are pointers
  size_t bytes;
  size_t capacity;     // of the memory that it owns; 0 if that is borrowed
  Session *device;     // NULL in host memory, which the CPU provider uses too
  Session *pinned_by;  // the session whose device has page-locked this host memory, or NULL
  Arena *text;         // holds the strings' characters
  AppendLayout growth; // a growing tensor's `bytes` span its whole capacity
  Value *storage;      // that of a growing tensor
  bool is_adopted;     // `data` is a block that stands for the caller's handle, or the caller's pinned memory
  bool is_private;     // made by a run, so no caller writes to it
};

TensorType tensor_type(DType element, int rank, const int64_t *sizes); // fails on what no tensor can be
size_t tensor_bytes(const TensorType *type);                           // fails if they exceed the address space
int64_t sizes_product(const int64_t *sizes, int first, int end);       // within the sizes of a tensor
bool tensor_type_same(const TensorType *a, const TensorType *b);
static inline size_t element_size(DType type) { return type == DT_STRING ? sizeof(Bytes) : (size_t)dtype_size(type); }

typedef struct TypeText {
  char chars[32 + 22 * MAX_RANK];
} TypeText;

TypeText tensor_type_text(const TensorType *type); // "float32[2,3]"
TypeText value_text(const Value *value);

void value_pin(Value *value, Session *session); // page-locks the caller's host memory, if the device can

// Each of these returns a value that lives until `owner` is destroyed, or for longer if it is retained.
Value *value_create(Arena *owner, Session *device, const TensorType *type, size_t least_capacity);
Value *value_create_pinned(Arena *owner, Session *session,
                           const TensorType *type); // on the host; page-locked if it can be
Value *value_wrap(Arena *owner, Session *device, const TensorType *type, void *data);
Value *value_create_sequence(Arena *owner, DType element, int64_t count); // the caller then sets each item
// Shares two host vectors of one length, which nobody may change afterwards.
Value *value_create_map(Arena *owner, Value *keys, Value *values);
Value *value_create_maps(Arena *owner, Value *keys, const Value *table); // a sequence, of each row of numbers
Value *value_create_absent(Arena *owner);
// With `borrow`, the value may use the tensor's own data.
Value *value_from_onnx(Arena *owner, const OnnxTensor *tensor, bool borrow);

Value *value_keep(Arena *owner, Value *value);           // retains it until `owner` is destroyed
Value *value_retain(Value *value);                       // accepts NULL
void value_release(Value *value);                        // accepts NULL
void value_assign(Value **place, Value *value);          // retains the new and releases the old
void values_release(Value **values, int count);          // sets each to NULL; accepts NULL
void value_retype(Value *value, const TensorType *type); // within its capacity
void value_set_length(Value *growing, int64_t length);
bool values_overlap(const Value *tensor, const Value *other); // `other` may be NULL

static inline bool value_is_unshared(const Value *value) {
  return atomic_load_explicit(&value->references, memory_order_acquire) == 1;
}

static inline Memory value_memory(const Value *value) { return (Memory){value->data, 0}; }
static inline bool value_has_items(const Value *value) {
  return value->kind == TERCEL_SEQUENCE || value->kind == TERCEL_MAP;
}
static inline Value **value_items(const Value *sequence) { return sequence->data; }
static inline const Bytes *value_strings(const Value *value) { return value->data; }
void value_set_item(Value *sequence, int64_t index, Value *item); // fails unless it is a tensor of the right type
void value_set_string(Value *value, int64_t index, Bytes text);   // copies the text
// Between host tensors of one element type.
void value_copy_elements(Value *to, int64_t to_index, const Value *from, int64_t from_index, int64_t count);

#endif
