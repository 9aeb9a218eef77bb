// Tensors that are bound to both an input and an output, such as KV caches, which a plan may then update in place. A
// growing one also takes its new length when the run ends.
#ifndef TERCEL_RUNTIME_CONTEXT_GROWTH_H
#define TERCEL_RUNTIME_CONTEXT_GROWTH_H

#include "compiler/variant.h"
#include "runtime/session.h"

typedef struct GrowthState {
  bool is_present;  // the last traversal met a growing value
  bool is_paired;   // `grows_into` agrees with the bindings
  int *grows_into;  // by value number, for an input: 1 + the number of the output that has the same bound value, or 0
  Value **views;    // by output port: the bound value at its new length, for the rest of the run
  int64_t *lengths; // by output port: the length to take when the run ends
} GrowthState;

void growth_create(Context *context);
void growth_unpair(Context *context);                                     // the bindings have changed
void growth_begin(Context *context);                                      // at the start of a traversal
void growth_note_value(Context *context, const Value *value);             // a slot takes this value
void growth_note_output(Context *context, int port, const Value *result); // it goes to the value bound to that port
SlotGrowth slot_growth(const Context *context, int number); // all zero unless kernels can use its memory in place
Value *growth_extend(Context *context, int number, const TensorType *type); // for an output that aliases an input
void growth_commit(Context *context);                                       // when the run has ended without error

#endif
