// The stand-in for ONNX Runtime's library: the objects behind its opaque types, and what its files share.
#ifndef TERCEL_ORT_CAPI_H
#define TERCEL_ORT_CAPI_H

#include "devices.h"
#include "functions.h"
#include "runners.h"

// Each served function is declared with the type of its slot, so the compiler checks it against ONNX Runtime's header.
#define SLOT_TYPE(table, name) __typeof__(((table *)0)->name)
#define DECLARE(table, name) extern __typeof__(*(SLOT_TYPE(table, name))0) ort_##name;
#define OMIT(table, name)
FUNCTIONS_OrtApi(DECLARE, OMIT, OMIT, OMIT)

// functions.cmake finds these two in the sources. The second marks a setting that changes no result: it succeeds.
#define API(name, ...) OrtStatus *ort_##name(__VA_ARGS__)
#define NO_EFFECT(name) _Static_assert(sizeof(SLOT_TYPE(OrtApi, name)), #name)

#ifdef _WIN32
#define EXPORTED // by exports.def
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
#define NEW_TASK                                                                                                       \
  { .api = api_table() }
    const OrtApi *api_table(void);

// ---- pairs.c: a cleared OrtKeyValuePairs is empty ----

struct OrtKeyValuePairs {
  char **keys, **values;
  size_t count;
};

char *text_copy(Task *task, const char *text); // for the caller to free
void pairs_set(Task *task, OrtKeyValuePairs *pairs, const char *key, const char *value);
void pairs_add_all(Task *task, OrtKeyValuePairs *pairs, const OrtKeyValuePairs *from);
const char *pairs_text(const OrtKeyValuePairs *pairs, const char *key); // "" if it is absent
void pairs_clear(OrtKeyValuePairs *pairs);

// ---- environment.c ----

typedef struct LogSink {
  OrtLoggingFunction function; // NULL for the environment's
  void *user;
  int level; // -1 for the environment's
  char id[128];
} LogSink;

OrtStatus *status_invalid(const char *message);
void log_message(const LogSink *sink, OrtLoggingLevel level, const char *message);
int environment_threads(const OrtEnv *env); // of the global thread pool; 0 takes every processor

// ---- allocators.c ----

struct OrtMemoryInfo {
  const char *name; // a constant
  OrtAllocatorType allocator;
  int id;
  OrtMemType use;
};

bool memory_is_cuda(const OrtMemoryInfo *info);
OrtAllocator *allocator_for(Task *task, const OrtMemoryInfo *info);  // lasts as long as the process; NULL is the host
tercel_session *memory_owner(Task *task, const OrtMemoryInfo *info); // for tercel_value_wrap
void *allocator_take(Task *task, OrtAllocator *allocator, size_t size); // NULL if the size is 0
OrtStatus *allocator_give_text(OrtAllocator *allocator, const char *text, char **out);

// ---- values.c ----

struct OrtValue {
  atomic_int references;
  tercel_value *value;
  OrtMemoryInfo memory;
  OrtAllocator *allocator; // frees `data`; NULL if the caller or `value` owns the memory
  void *data;
};

OrtValue *value_adopt(Task *task, tercel_value *host); // takes it over, also on failure
OrtValue *value_create_tensor(Task *task, OrtAllocator *allocator, tercel_type type, size_t rank, const int64_t *shape);
OrtValue *value_retain(const OrtValue *value);
bool value_is_numeric(const OrtValue *value); // a tensor that does not hold strings

// ---- type_info.c ----

// `sizes` holds the values that the session's options give to named dimensions.
OrtTypeInfo *type_of_port(Task *task, const tercel_port *port, const OrtKeyValuePairs *sizes);

// ---- options.c ----

enum { MAX_PROVIDERS = 16 };

typedef struct ProviderRequest {
  char name[64];
  OrtKeyValuePairs options;
} ProviderRequest;

typedef struct Attachment { // a weight, or else the caller's bytes of an external file
  struct Attachment *next;
  OrtValue *weight;
  const void *bytes;
  size_t size;
  char name[];
} Attachment;

struct OrtSessionOptions {
  OrtKeyValuePairs config, sizes;
  ProviderRequest providers[MAX_PROVIDERS];
  size_t provider_count;
  Attachment *attachments;
  char *profile_prefix; // NULL if profiling is off
  LogSink log;
  int threads;
  bool uses_global_threads, is_deterministic;
};

// ---- providers.c ----

typedef struct ModelSource {
  char *path; // or else the bytes
  const void *bytes;
  size_t size;
} ModelSource;

// Opens the model on the first provider that is available. `context_options` is for the caller to release.
tercel_session *providers_open(Task *task, const OrtSessionOptions *options, const ModelSource *model,
                               tercel_options **context_options);

// ---- profile.c ----

typedef struct Profile Profile;
Profile *profile_start(Task *task, const char *prefix);
void profile_add(Profile *profile, const char *name, int64_t start_ns); // ends now; the profile may be NULL
void profile_release(Profile *profile);                                 // writes it, unless that has been done

// ---- session.c ----

// A session as one process has opened it.
typedef struct Instance {
  long process;
  tercel_session *session;
  tercel_options *context_options;
  size_t input_count, output_count;         // the inputs include those with a default
  _Atomic(tercel_ports *) inferred_outputs; // NULL until a program asks for an output's type
  bool is_on_cuda;
  Pool runners;
} Instance;

struct OrtSession {
  struct OrtSession *next;
  atomic_int references;
  _Atomic(Instance *) instance;
  OrtSessionOptions *options;
  ModelSource model; // empty unless the session can be opened again after a fork
  Profile *profile;
};

Instance *session_instance(Task *task, const OrtSession *session); // NULL on failure

// ---- run.c ----

typedef struct RunPorts {
  size_t input_count, output_count;
  const char *const *input_names, *const *output_names;
  const OrtValue *const *inputs;
  OrtValue **outputs;          // those that are NULL get a new value, unless the run fails
  const OrtMemoryInfo *places; // for each new value; NULL puts all on the host
} RunPorts;

void run_session(Task *task, const OrtSession *session, const OrtRunOptions *options, const RunPorts *ports);
// Among the session's inputs or outputs. The search starts at `guess`. An unknown name fails the task.
size_t run_find_port(Task *task, const Instance *instance, bool is_input, const char *name, size_t guess);
void run_release_runners(Instance *instance);

#endif
