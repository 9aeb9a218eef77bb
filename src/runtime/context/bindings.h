// The values that the caller has bound to the model's inputs and outputs, or that its allocator gives for outputs.
#ifndef TERCEL_RUNTIME_CONTEXT_BINDINGS_H
#define TERCEL_RUNTIME_CONTEXT_BINDINGS_H

#include "runtime/session.h"

// How an output came by its bound value, or by the lack of one.
typedef enum OutputSource { OUTPUT_BOUND, OUTPUT_ALLOCATED_EARLIER, OUTPUT_ALLOCATED_NOW } OutputSource;

typedef struct Bindings {
  Value **inputs, **outputs; // by port; NULL where nothing is bound
  OutputSource *sources;     // by output port
  tercel_allocator allocate; // or NULL
  void *allocator_state;
} Bindings;

Bindings bindings_create(Arena *arena, const Session *session); // with nothing bound
// Ends the last run, and puts these in place of the present ones. No value is retained or released.
void bindings_replace(Context *context, Bindings bindings);
void bindings_release(Context *context);

// These check the value against the port, and accept NULL to unbind.
void bindings_set_input(Context *context, const char *name, Value *value);
void bindings_set_output(Context *context, const char *name, Value *value);
// Also unbinds what the previous allocator gave.
void bindings_set_allocator(Context *context, tercel_allocator allocate, void *state);

// Begins a run's requests to the allocator. If the shapes are those of the last run, it makes them all at once.
void bindings_renew(Context *context, bool has_same_shapes);
void bindings_drop_earlier(Context *context); // unbinds what the allocator gave to earlier runs
// The value that the caller has bound, or that the allocator gives for this run; or NULL.
Value *bindings_output(Context *context, int port, const TensorType *type);
void bindings_check_output(const Context *context, int port, const Value *result); // against the value bound there
bool bindings_overlap_output(const Context *context, const Value *value);

#endif
