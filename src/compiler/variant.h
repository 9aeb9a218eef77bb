// A variant is one compilation of the segment that starts at a node. It is immutable, and contexts share it.
#ifndef TERCEL_COMPILER_VARIANT_H
#define TERCEL_COMPILER_VARIANT_H

#include "onnx/lower/segment.h"
#include "runtime/session.h"

// What there is to know of the values that exist when a segment starts.
typedef struct Situation {
  Arena *arena;
  const OnnxGraph *graph;
  int first_node;
  Table known;                                             // KnownValue by number
  const void *(*read)(void *context, int value);           // NULL outside a run
  void (*look_up)(struct Situation *situation, int value); // adds it if it exists; NULL if `known` is complete
  void *context;
  bool with_symbols; // sizes that the model leaves open stay so
  Progress progress;
  bool grows;           // a value may be extended in place
  bool lacked_contents; // lowering failed for want of `read`
} Situation;

typedef struct SlotGrowth {
  AppendLayout layout;
  int into; // 1 more than the number of the output that may extend it, or 0
} SlotGrowth;

typedef struct KnownValue {
  LiveValue live;
  SlotGrowth growth;
  const void *contents; // or NULL
} KnownValue;

KnownValue *situation_add(Situation *situation, int value, const TensorType *type); // `type` NULL: not a tensor
KnownValue *situation_find(Situation *situation, int value);

// Something that lowering was told of a value, and that decided where the segment ends or what it takes as constant.
typedef struct Premise {
  int value;
  bool exists, is_tensor;
  DType type;
  SlotGrowth growth;
} Premise;

typedef struct Variant {
  atomic_int references;
  atomic_uint last_use; // by the cache's clock
  Arena *arena;
  const OnnxGraph *graph;
  int first_node;
  const Segment *segment;
  LIST(Premise) premises;
  bool is_host_step;   // it then has nothing below
  bool is_specialized; // every input's shape is constant
  bool reads_contents; // whether it fits a run depends on more than types and shapes
  int size_count;
  const Plan *plan;
  const Program *program;                  // NULL if the plan has no step
  const Memory *weights;                   // for each of the plan's buffers
  int *input_buffers, *output_buffers;     // by port
  const char *(*output_symbols)[MAX_RANK]; // by port, as in LiveValue
} Variant;

// Builds a variant with one reference in `arena`, which it then owns. One thread at a time may compile for a session.
Variant *variant_compile(Arena *arena, Session *session, Situation *situation);
Variant *variant_retain(Variant *variant);
void variant_release(Variant *variant);

#endif
