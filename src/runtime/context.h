// The state of one run at a time.
#ifndef TERCEL_RUNTIME_CONTEXT_H
#define TERCEL_RUNTIME_CONTEXT_H

#include "compiler/variant.h"

typedef struct tercel_context Context;

// One of the model's values. The tensors that a slot keeps are reused from run to run, and so are their addresses.
typedef struct Slot {
  Value *value;                  // NULL unless it exists now
  const char *symbols[MAX_RANK]; // as in LiveValue
  Value *results[2];             // a loop's body writes one while it reads the other
  Value *staged, *fetched;       // copies of the value for the device and for the host
  Value *packed;                 // a dense copy of a growing value
  bool is_staged, is_fetched, is_packed;
  Value *extended; // of an output that grows in place: the bound value, at its new length
  int grows_into;  // of an input: 1 more than the number of the output to which its value is bound too, or 0
  Value *initializer;
  unsigned replacements; // the session's, when `initializer` was made
  int output;            // 1 more than its place among the model's outputs, or 0
} Slot;

typedef struct Counters {
  int64_t runs, replays, recordings, rebinds, allocations;
} Counters;

// What a run of one segment did. While the bindings stay, the next run does the same with no decision to take.
typedef struct Tape {
  bool is_valid;
  LIST(Transfer) transfers;
  int transfers_before; // the replay
  Recording *recording;
  const atomic_uint *site_version;
  unsigned version;
  int *runs_until_hot; // or NULL
} Tape;

// What the caller's allocator has said about an output.
typedef enum Answer { ANSWER_NONE, ANSWER_EARLIER_RUN, ANSWER_THIS_RUN } Answer;

struct tercel_context {
  Tape tape;
  bool is_pending; // between start and wait
  bool is_busy;    // the queue may hold work
  bool has_outputs;
  atomic_bool is_cancelled;
  bool has_callers_stream; // a run waits for it even if it adds no work
  const Device *device;
  Queue *queue;
  Counters counters;
  RunSettings settings;
  bool outputs_on_device;
  Progress progress; // of a warm-up
  Progress listener; // hears of long runs, at intervals
  int64_t quiet_walk, quiet_until_ns;

  Arena *arena;
  Session *session;
  Value **bound_inputs, **bound_outputs; // by port
  Value **outputs, **output_copies;
  tercel_allocator allocate;
  void *allocator_state;
  Answer *answers;  // by port
  int64_t *lengths; // by port: those that growing outputs take when the run ends
  bool has_growth;  // the last walk met a growing value
  bool is_paired;   // the slots' `grows_into` agree with the bindings
  Value *absent;
  Slot *slots;
  LIST(int) live; // the slots that hold a value, oldest first

  Table stations_by_node;
  LIST(struct Station *) stations; // in order of first visit
  int64_t walk;                    // counts the runs that walked the graph
  int64_t steps;                   // segments and host steps in this walk
  bool is_profiling;
  bool has_stand_ins; // the segment's results are numbers that stand for strings, so no caller may see them
  int64_t *sizes;     // room for matching a variant
  int size_capacity;
  void *block; // for temporaries
  size_t block_bytes;
  int64_t block_version;
};

static inline void context_heed_cancellation(Context *context) {
  if (atomic_load_explicit(&context->is_cancelled, memory_order_relaxed)) fail(ERROR_CANCELLED, "the run is cancelled");
}

// ---- context.c ----

void context_bind_output(Context *context, int port, Value *value); // accepts NULL
tercel_error *context_profile(Context *context);                    // a run that times each kernel
void context_forget_run(Context *context); // waits for the last run, and lets go of all that it used and gave

// ---- context_progress.c ----

Progress context_progress(Context *context); // for long work in a run; it also cancels when the context is cancelled

// ---- outputs.c ----

void outputs_deliver(Context *context); // they are complete after context_wait
void outputs_clear(Context *context);
// Starts a run's requests to the allocator. If the shapes are those of the last run, it makes them all at once.
void outputs_renew(Context *context, bool has_same_shapes);
void outputs_drop_earlier(Context *context); // unbinds what the allocator gave to earlier runs
void output_check(const Context *context, int port, const Value *result); // against the value bound there
bool overlaps_an_output(const Context *context, const Value *value);
// Where a segment may write an output of the model directly, or NULL.
Value *context_direct_output(Context *context, int value, const TensorType *type);

// ---- growth.c ----

void growth_pair_bindings(Context *context);
SlotGrowth slot_growth(const Context *context, int number); // all zero unless kernels can use a growing value in place
Value *growth_extend(Context *context, int number, const TensorType *type); // for an output that extends an input
void growth_commit(Context *context);

// ---- execute.c ----

void execute_nodes(Context *context, const OnnxGraph *graph);

// ---- slots.c ----

void context_wait(Context *context); // for the queue; fails on a bad index
void context_transfer(Context *context, Transfer transfer);
void context_copy(Context *context, Value *to, const Value *from); // from the device, it is done after context_wait
// Returns *kept with this type, replacing it if it is too small or if anyone else holds it.
Value *context_reuse(Context *context, Value **kept, bool on_device, const TensorType *type);
// The same value with all of it in host memory. `owner` holds it, so nothing reuses its memory.
Value *context_fetch(Context *context, Arena *owner, Value *value);
size_t context_held_bytes(const Context *context);           // of the device's memory, for temporaries and kept tensors
bool context_may_take(const Context *context, size_t bytes); // within its limit
void context_require_room(const Context *context, size_t bytes);
bool context_can_use_in_place(const Context *context, const Value *tensor);

void slot_set(Context *context, int number, Value *value, const char *const *symbols); // `symbols` NULL: all fixed
void slots_unwind(Context *context, int live_count); // empties those set since `live` had that count
void slots_trim(Context *context);                   // frees the tensors kept for reuse
Value *slot_value(Context *context, int number);     // dense; or else its initialiser
Value *slot_on_host(Context *context, int number);   // a tensor's data is then ready to be read
Value *slot_on_device(Context *context, int number);
Value *slot_result(Context *context, int number, bool on_device, const TensorType *type); // memory to compute it in

#endif
