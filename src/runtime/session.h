// A model on a device, with what its contexts share: compiled variants and prepared weights.
#ifndef TERCEL_RUNTIME_SESSION_H
#define TERCEL_RUNTIME_SESSION_H

#include "runtime/port.h"

typedef struct tercel_context Context;

struct tercel_session {
  atomic_int references;
  atomic_uint draws; // counts the draws of random numbers, so that each gets another stream
  Arena *arena;      // grows only while opening
  unsigned forks;    // os_fork_count() when it was opened
  Settings settings;
  RunSettings run_defaults;
  atomic_bool has_run; // since the keep-warm thread last looked
  ModelFile file;
  const OnnxModel *model;                 // the file's, or its first nodes
  OnnxModel *editable_model;              // the same object, for supply.c alone, which replaces its weights
  FixedShapes hints;                      // the shapes that an engine was compiled for
  atomic_uint replacements;               // counts the calls that have replaced weights
  int64_t read_ns, device_ns, compile_ns; // what opening took
  Ports inputs, outputs;
  bool has_few_shapes; // each value of an input's size that has no symbol is worth a variant
  LIST(const Port *) needed_inputs;
  LIST(UserOperator) operators;
  Device *device;
  Queue *queue; // for copies outside a run
  OsMutex *queue_lock;
  struct CallersStream *callers_streams; // those of its contexts, under that lock
  struct WeightStore *weights;
  struct VariantCache *variants;
};

typedef struct SessionSource {
  const char *path;
  Bytes bytes;
  bool from_memory;
  const tercel_options *options;
  // May change the session's model and settings before its ports are made; or NULL.
  void (*rewrite)(Session *session, void *context);
  void *rewrite_context;
} SessionSource;

Session *session_open(Arena *arena, const SessionSource *source); // the session lives in the arena
// The three steps of opening, for writing engines. With `collects`, the compiled kernels and tuning are kept for one.
Session *session_read(Arena *arena, const SessionSource *source);
void session_open_device(Session *session, const tercel_options *options, bool collects);
void session_prepare(Session *session, const tercel_options *options);

Session *session_retain(Session *session);
void session_release(Session *session); // accepts NULL
static inline bool session_is_on_host(const Session *session) { return session->device->target.is_cpu; }
// A forked process has none of the session's threads, its locks may be held for ever, and the driver is unusable.
static inline bool session_is_inherited(const Session *session) { return session->forks != os_fork_count(); }
void session_require_own(const Session *session); // fails if it is inherited
bool sessions_share_memory(const Session *a, const Session *b);
const UserOperator *session_user_operator(const Session *session, const OnnxNode *node); // or NULL

#endif
