// The values of a traversal, one slot for each of the model's values, and their copies on the host or the device.
#ifndef TERCEL_RUNTIME_CONTEXT_SLOTS_H
#define TERCEL_RUNTIME_CONTEXT_SLOTS_H

#include "runtime/session.h"

// The tensors that a slot keeps are reused from run to run, so their addresses stay the same and recordings stay valid.
typedef struct ValueSlot {
  Value *value;                          // NULL unless it exists now
  const char *symbols[MAX_RANK];         // as in LiveValue
  Value *results[2];                     // a loop's body writes one while it reads the other
  Value *staged, *fetched;               // copies of the value on the device and on the host
  Value *packed;                         // a dense copy of a growing value
  Value *counts[2];                      // of the segment whose first output it is: on the device and on the host
  bool is_staged, is_fetched, is_packed; // those copies are current
  Value *initializer;
  unsigned replacements; // the session's count of weight replacements when `initializer` was made
  int output;            // 1 + its port if it is an output of the model, or 0
} ValueSlot;

typedef struct ValueSlots {
  ValueSlot *items; // by value number
  LIST(int) live;   // the slots that hold a value, oldest first
} ValueSlots;

void slots_create(Context *context);
void slots_unwind(Context *context, int live_count); // empties those set since `live` had that count
void slots_trim(Context *context);                   // frees the tensors kept for reuse
size_t slots_held_bytes(const Context *context);     // of those tensors, in the device's memory

void slot_set(Context *context, int number, Value *value, const char *const *symbols); // `symbols` NULL: all fixed
Value *slot_value(Context *context, int number);   // dense, wherever it is; or else its initialiser
Value *slot_on_host(Context *context, int number); // a tensor's data is then ready to be read
Value *slot_on_device(Context *context, int number);
Value *slot_result(Context *context, int number, bool on_device, const TensorType *type); // memory to compute it in
// Starts to copy a device tensor to the host. The caller must wait for the queue before anything reads the slot.
void slot_prefetch(Context *context, int number);
void slot_shrink(Context *context, int number, const TensorType *type);      // to the elements at the start of a result
Value *slot_counts(Context *context, int number, bool on_device, int count); // memory for a segment's sizes from data

bool context_can_use_in_place(const Context *context, const Value *tensor); // kernels can read and write it
// The same value with all of it in host memory. `owner` holds it, so nothing reuses its memory.
Value *context_fetch(Context *context, Arena *owner, Value *value);

#endif
