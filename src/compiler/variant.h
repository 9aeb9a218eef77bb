// A variant is one compilation of the segment that starts at a node, with the guards under which it is right. It is
// immutable, and contexts share it.
#ifndef TERCEL_COMPILER_VARIANT_H
#define TERCEL_COMPILER_VARIANT_H

#include <stdatomic.h>

#include "onnx/lower/segment.h"
#include "weights/store.h"

typedef enum Specialize { SPECIALIZE_LAZY, SPECIALIZE_EAGER, SPECIALIZE_OFF } Specialize;

// What all the compilations of one model for one device have in common.
typedef struct Compiler {
  const OnnxModel *model;
  Device *device;
  WeightStore *weights;
  Precision precision;
  Specialize specialize;
  bool fuses;
  KernelOptions kernels;
  int tune_ms;          // 0 for no autotuning
  bool has_engine;      // which may hold tuning results
  const bool *is_input; // by value number; variant_cache_create fills it in
} Compiler;

// What the compiler may know of the values that exist where a segment starts.
typedef struct CompileInputs {
  Arena *arena;
  const OnnxGraph *graph;
  int first_node;
  Table known;                                              // KnownValue by number
  const void *(*read)(void *context, int value);            // gives a tensor's data; NULL outside a run
  void (*look_up)(struct CompileInputs *inputs, int value); // adds the value if it exists; NULL if `known` is complete
  void *context;
  bool with_symbols; // sizes that the model leaves open stay symbolic
  bool keeps_sizes;  // the others stay constant, even if earlier variants had them otherwise
  Progress progress;
  bool grows;           // some input is bound to the same memory as an output
  bool is_optional;     // another variant serves these inputs, so this one is not worth streaming weights for
  bool lacked_contents; // set if lowering failed because there was no `read`
} CompileInputs;

typedef struct SlotGrowth {
  AppendLayout layout;
  int into; // 1 + the number of the output that is bound to the same memory, or 0
} SlotGrowth;

typedef struct KnownValue {
  LiveValue live;
  SlotGrowth growth;
  const void *contents; // or NULL
} KnownValue;

KnownValue *compile_inputs_add(CompileInputs *inputs, int value); // not as a tensor, until the next call says so
void known_value_set_tensor(KnownValue *known, DType type, int rank, const int64_t sizes[MAX_RANK]);
KnownValue *compile_inputs_find(CompileInputs *inputs, int value); // NULL if it does not exist

// A fact about a value on which lowering relied, to end the segment or to take a default as constant. The variant
// serves a run only if the fact holds there too. Guards on sizes are in the plan.
typedef struct InputGuard {
  int value;
  bool exists, is_tensor;
  DType type;
  SlotGrowth growth;
} InputGuard;

typedef struct Variant {
  atomic_int references;
  atomic_uint last_use; // by the cache's clock
  Arena *arena;
  size_t bytes; // of that arena and its graph's nodes, when it was published
  const OnnxGraph *graph;
  int first_node;
  const Segment *segment;
  LIST(InputGuard) guards;
  bool is_host_step;   // it then has nothing below
  bool is_specialized; // every input's shape is constant
  bool reads_contents; // whether it fits a run depends on more than types and shapes
  int size_count;
  const Plan *plan;
  const Program *program; // NULL if the plan has no step
  const PlanWeights *weights;
  int *input_buffers, *output_buffers;     // by port
  const char *(*output_symbols)[MAX_RANK]; // by port, as in LiveValue
} Variant;

// Builds a variant with one reference in `arena`, which it then owns. One thread at a time may use a compiler.
Variant *variant_compile(Arena *arena, const Compiler *compiler, CompileInputs *inputs);
Variant *variant_retain(Variant *variant);
void variant_release(Variant *variant);

#endif
