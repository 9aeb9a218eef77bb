// A model on a device, with what its contexts share: compiled variants and prepared weights.
#ifndef TERCEL_RUNTIME_SESSION_H
#define TERCEL_RUNTIME_SESSION_H

#include "runtime/port.h"

struct tercel_session {
  atomic_int references;
  atomic_uint draws; // of random numbers
  Arena *arena;      // grows only while opening
  unsigned forks;    // of the process that opened it
  Settings settings;
  RunSettings run_defaults;
  atomic_bool has_run; // since the warmer last looked
  ModelFile file;
  const OnnxModel *model; // the file's, or its first nodes
  FixedShapes hints;
  atomic_uint replacements;               // of weights
  int64_t read_ns, device_ns, compile_ns; // what opening took
  Ports inputs, outputs;
  LIST(const Port *) needed_inputs;
  LIST(UserOperator) operators;
  Device *device;
  Queue *queue; // for copies outside a run
  OsMutex *queue_lock;
  struct CallersStream *callers_streams; // those of its contexts, under that lock
  struct WeightStore *weights;
  struct VariantCache *variants;
};

typedef struct Opening {
  const char *path;
  Bytes bytes;
  bool from_memory;
  const tercel_options *options;
} Opening;

// Opening has three steps. The session lives in the arena. With `collects`, it holds its parts for an engine.
Session *session_read(Arena *arena, const Opening *opening);
void session_open_device(Session *session, const tercel_options *options, bool collects);
void session_prepare(Session *session, Progress progress);

// Puts the weights that the options give into the model, and fails if any is then missing.
void session_supply_weights(Session *session, const tercel_options *options);

// Fails if writing to this path would replace a file that the session was opened from.
void session_check_output(Arena *scratch, const Session *session, const char *path);

Session *session_retain(Session *session);
void session_release(Session *session); // accepts NULL
static inline bool session_is_on_host(const Session *session) { return session->device->target.is_cpu; }
// A forked process has none of the session's threads, its locks may be held for ever, and the driver is unusable.
static inline bool session_is_inherited(const Session *session) { return session->forks != os_fork_count(); }
void session_require_own(const Session *session); // fails if it is inherited
bool sessions_share_memory(const Session *a, const Session *b);
const UserOperator *session_user_operator(const Session *session, const OnnxNode *node); // or NULL

typedef enum TransferKind { TRANSFER_ON_HOST, TRANSFER_UPLOAD, TRANSFER_DOWNLOAD, TRANSFER_ON_DEVICE } TransferKind;

typedef struct Transfer {
  TransferKind kind;
  void *to;
  const void *from;
  size_t bytes;
} Transfer;

// Copies between tensors of one type and shape: in one transfer, or in one for each row where either grows.
void transfers_between(const Value *to, const Value *from, void (*take)(void *context, Transfer transfer),
                       void *context);
void transfer_enqueue(const Device *device, Queue *queue, const Transfer *transfer);
void session_copy(Session *session, const Value *to, const Value *from); // waits

// Copies of the session's values wait for the work on this stream, until the owner is destroyed.
void session_follow_stream(Session *session, Arena *owner, void *stream);

#endif
