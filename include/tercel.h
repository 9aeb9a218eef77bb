/* Tercel: runs ONNX models on the GPU or the CPU. This header is the whole C interface and its manual.
 *
 * Errors    A function that can fail returns NULL on success, or an error that the caller releases. The library never
 *           aborts, exits or prints.
 * Threads   A session may be shared by any number of threads. Every other object serves one thread at a time.
 * Fork      A session and what is made from it serve the process that opened it. In a child, calls on them fail or do
 *           nothing. A child may open its own, unless its parent has used a driver that cannot serve it, as NVIDIA's
 *           cannot: that provider then fails with TERCEL_ERROR_DEVICE, and auto takes the next.
 * Lifetime  Objects may be released in any order: each keeps alive what it needs. Releasing NULL does nothing.
 * Text      Names and paths are UTF-8. Text that an object returns lives as long as the object. Error messages
 *           are safe to print; a model's names are raw, and tercel_escape makes them so.
 */
#ifndef TERCEL_H
#define TERCEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(_WIN32) && defined(TERCEL_BUILDING)
#define TERCEL_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define TERCEL_API __attribute__((visibility("default")))
#else
#define TERCEL_API
#endif

/* ---- Versions ----
 *
 * Within a major version, 0 included, the ABI only grows: a program built against one release runs with every later
 * one. No function is removed or changes its signature, and no constant changes its value. A minor release may add
 * functions, constants, options, and members at the end of structures that the library allocates. A patch release adds
 * nothing. The major version is the number in the soname, and CMake's find_package accepts any later release with it.
 */

#define TERCEL_VERSION_MAJOR 0
#define TERCEL_VERSION_MINOR 1
#define TERCEL_VERSION_PATCH 0

#define TERCEL_QUOTE_(token) #token
#define TERCEL_TEXT_(macro) TERCEL_QUOTE_(macro)
/* This header's version as text, "MAJOR.MINOR.PATCH". */
#define TERCEL_VERSION                                                                                                 \
  TERCEL_TEXT_(TERCEL_VERSION_MAJOR) "." TERCEL_TEXT_(TERCEL_VERSION_MINOR) "." TERCEL_TEXT_(TERCEL_VERSION_PATCH)

/* The version of the library that is loaded, in the same form. */
TERCEL_API const char *tercel_version(void);

/* ---- Errors ---- */

typedef struct tercel_error tercel_error;

/* Later releases may add codes. */
typedef enum tercel_code {
  TERCEL_ERROR_ARGUMENT = 1,    /* an option, name, type, shape or index that the caller gave */
  TERCEL_ERROR_FILE = 2,        /* a file cannot be read or written */
  TERCEL_ERROR_MODEL = 3,       /* the model is damaged or invalid, or does not fit the inputs' shapes */
  TERCEL_ERROR_UNSUPPORTED = 4, /* the model is valid, but uses what Tercel lacks */
  TERCEL_ERROR_DEVICE = 5,      /* no such device, or its driver failed */
  TERCEL_ERROR_MEMORY = 6,
  TERCEL_ERROR_INTERNAL = 7, /* a fault in Tercel */
  TERCEL_ERROR_CANCELLED = 8 /* by the progress function or tercel_context_set_cancelled */
} tercel_code;

TERCEL_API tercel_code tercel_error_code(const tercel_error *error);
TERCEL_API const char *tercel_error_message(const tercel_error *error);
TERCEL_API void tercel_error_release(tercel_error *error);

/* ---- Logging: silent unless a function is set ---- */

/* Later releases may add levels. A higher one matters more. */
typedef enum tercel_log_level {
  TERCEL_LOG_INFO = 1,   /* a decision or a piece of work: the device that a session got, and each compilation */
  TERCEL_LOG_WARNING = 2 /* something failed, and Tercel went on by a slower way */
} tercel_log_level;

/* Gets one message, which is safe to print and has no stable form. Any thread may call it, the library's own too, and
 * several at once. It must not call the library. */
typedef void (*tercel_logger)(void *user, tercel_log_level level, const char *message);
/* Sets the process's one function; NULL removes it. Library calls and background compilations that are in progress
 * may still call the former one. */
TERCEL_API void tercel_set_logger(tercel_logger log, void *user);

/* ---- Providers and devices ---- */

/* The providers of this build, in the order in which auto tries them. NULL past the last. */
TERCEL_API const char *tercel_provider_name(size_t index);
/* Tercel's name for what the option `provider` takes, such as cuda for TensorrtExecutionProvider. NULL if it is none.
 */
TERCEL_API const char *tercel_provider_named(const char *name);

typedef struct tercel_device {
  const char *provider; /* this and `index` are the values for the options provider and device */
  int index;
  const char *name, *driver;
  const char *target;   /* such as sm_86 */
  int64_t memory_bytes; /* 0 if unknown */
  int is_software;      /* a GPU that the CPU emulates, which auto never takes */
} tercel_device;

typedef struct tercel_devices tercel_devices;

/* Opens every device in turn to describe it. A provider that has none is not an error. */
TERCEL_API tercel_error *tercel_devices_list(tercel_devices **devices);
/* GPUs come first, in the providers' order, then the CPU, then emulated GPUs. Auto takes the first. NULL past the last.
 */
TERCEL_API const tercel_device *tercel_devices_item(const tercel_devices *devices, size_t index);
/* Why this provider has no device, or lacks one that its driver counts. NULL if nothing failed. */
TERCEL_API const char *tercel_devices_failure(const tercel_devices *devices, const char *provider);
TERCEL_API void tercel_devices_release(tercel_devices *devices);

/* ---- Options ----
 *
 *   provider   auto (default), cpu, cuda, vulkan or webgpu, in any letter case, or ONNX Runtime's name for one. A
 *              provider asked for by name is used, or the call fails. dry compiles for `target`, and runs nothing.
 *   device     the provider's device number; default 0
 *   precision  fp32 (default), tf32, fp16, bf16 or fp16acc: the narrowest form that float32 work may take
 *   target     compile as for this card, such as sm_86; on Vulkan, in this tier: plain, khr or nv2
 *   limits     does without features and lowers limits, as docs/vulkan.md and docs/webgpu.md list:
 *              "subgroups=0,threads=256"; on WebGPU also "default"
 *   vulkan     the application's own handles as decimal numbers, which must outlive the session and all that it makes:
 *              "VkInstance,VkPhysicalDevice,VkDevice,VkQueue,queue family". docs/vulkan.md has the rules.
 *   webgpu     the application's own WGPUDevice as a decimal number. docs/webgpu.md has the rules.
 *   threads    CPU threads; default 0, which takes every processor
 *   seed       a 32-bit number for random operators that have no seed of their own; by default they follow the clock
 *   shapes     fixes the sizes of inputs that the model leaves open: "ids:1x128,mask:1x128"
 *   specialize when kernels are compiled for exact sizes that the model leaves open. lazy (default): in the background,
 *              once a shape has run often; its results may then change once in their last bits. eager: at the first
 *              run of each shape. off: never.
 *   fuse       on (default) or off, which gives each operation a kernel of its own, to find faults
 *   nodes      runs only this many nodes of the main graph; the outputs are then what they hand to the rest. Default 0,
 *              which runs all.
 *   tune       seconds, such as 2 or 0.5, for timing other tile configurations whenever a plan is compiled for a GPU.
 *              The result is remembered, and may change the last bits. Default 0, which is off.
 *   tile_rank  takes the tile configuration of this rank in the cost model in every GPU kernel, in place of tuning, to
 *              test kernels. Default 0, the best; -1 is the worst.
 *   gemv       on (default), or off, which gives dense weights a tiled GEMM kernel however few the rows are
 *   int8_activations on (default) or off: whether the CPU quantises the activations of 4-bit weights where the model's
 *              accuracy_level allows it
 *   size_block auto (default), on or off: whether GPU kernels read open sizes from memory, as docs/latency.md explains
 *   keep_warm  milliseconds: whenever this long passes without a run, a thread gives the GPU a little work, so that it
 *              does not fall idle. Default 0, which is off. Release such a session before the process exits. It is
 *              refused together with the options vulkan and webgpu.
 *   weights    an ONNX file or an engine whose weights replace the model's of the same names. All must match.
 *   partial_weights  off (default), or on, which lets that file replace only the weights that match
 *   data_folder    where a model in memory has its external data; default none
 *   device_parts   whether an engine's kernels, packed weights and tuning are used. auto (default): if this user's
 *              cache vouches for them. on: always, which runs its machine code. off: never. See docs/engines.md.
 *   cache      the folder for compiled kernels, or off; default TERCEL_CACHE_DIR, or else in the user's cache folder
 *   cache_limit    the cache's size, in bytes or with K, M or G; default 256M
 *   memory_budget  the most of the device's memory for prepared weights and temporaries; default: what is free. On CUDA
 *              and Vulkan the other weights stream from the host. Elsewhere the model, or the run, is refused.
 *   weight_budget  the most weights that stay on such a device, in bytes or as a share such as 50%; default:
 *              all that fit. 100% forbids streaming, so a model that does not fit is refused.
 *
 * Sessions take the options above, and contexts those below. The first three also set a session's defaults for them.
 *
 *   replay     on (default) or off, which launches kernels one by one, to find faults
 *   wait       how a thread waits for the GPU: auto (default; the driver's policy), spin or sleep
 *   memory_limit  the most bytes of the device's memory that the context may hold for tensors, with the outputs that
 *              its allocator gives; a run that needs more fails with TERCEL_ERROR_MEMORY. Default 0, which is no limit.
 *   outputs    host (default) or device: where outputs that are not bound end up, if the device computes them
 *   stream     the caller's CUDA stream as an integer, on which runs are then ordered; 0 is the default stream
 */

typedef struct tercel_options tercel_options;

TERCEL_API tercel_error *tercel_options_create(tercel_options **options);
/* Fails on an unknown key or a bad value. */
TERCEL_API tercel_error *tercel_options_set(tercel_options *options, const char *key, const char *value);
/* Turns an option of ONNX Runtime's CUDA or TensorRT providers into Tercel's, and leaves any other as it is. Where two
 * give the same key, the one with the higher result counts. 0 means that it has no effect; `*value` then says why. */
TERCEL_API int tercel_option_translate(const char **key, const char **value);
/* External data at this location, or a model of this path, is read from a copy of these bytes, which must last as long
 * as the options. */
TERCEL_API tercel_error *tercel_options_add_file(tercel_options *options, const char *location, const void *bytes,
                                                 size_t size);
TERCEL_API void tercel_options_release(tercel_options *options);

/* Hears how far a stage of long work has come, on the thread that called the library. Stages include "kernels" and
 * "weights", and may come several times. Returning other than 0 cancels: the call fails with TERCEL_ERROR_CANCELLED. */
typedef int (*tercel_progress)(void *user, const char *stage, int64_t done, int64_t total);
/* It serves the call that takes these options, and is not kept beyond it. */
TERCEL_API tercel_error *tercel_options_set_progress(tercel_options *options, tercel_progress report, void *user);

/* ---- Sessions: a model on a device ---- */

typedef struct tercel_session tercel_session;
typedef struct tercel_port tercel_port; /* an input or output of a model */

/* The values are those of ONNX's TensorProto.DataType; its other types may appear too. */
typedef int32_t tercel_type;
enum {
  TERCEL_FLOAT32 = 1,
  TERCEL_UINT8 = 2,
  TERCEL_INT8 = 3,
  TERCEL_UINT16 = 4,
  TERCEL_INT16 = 5,
  TERCEL_INT32 = 6,
  TERCEL_INT64 = 7,
  TERCEL_STRING = 8,
  TERCEL_BOOL = 9,
  TERCEL_FLOAT16 = 10,
  TERCEL_FLOAT64 = 11,
  TERCEL_UINT32 = 12,
  TERCEL_UINT64 = 13,
  TERCEL_BFLOAT16 = 16
};

/* Later releases may add kinds. An optional that is present is just its tensor or sequence. */
typedef enum tercel_kind { TERCEL_TENSOR = 0, TERCEL_SEQUENCE = 1, TERCEL_ABSENT = 2, TERCEL_MAP = 3 } tercel_kind;

TERCEL_API const char *tercel_type_name(tercel_type type); /* numpy's: "float32" */

/* Opens a model or an engine. `options` may be NULL. Later changes to the files never reach the session.
 * If a model of over 128 MiB is overwritten in place, a run that must read it again fails and names the file. */
TERCEL_API tercel_error *tercel_session_open(const char *path, const tercel_options *options, tercel_session **session);
/* Copies the bytes. */
TERCEL_API tercel_error *tercel_session_open_memory(const void *bytes, size_t size, const tercel_options *options,
                                                    tercel_session **session);
/* Fails unless `location`, a relative path that the model at this path holds, names a file inside that model's folder.
 * Sessions check external data so by themselves. */
TERCEL_API tercel_error *tercel_check_location(const char *model, const char *location);
TERCEL_API void tercel_session_release(tercel_session *session);
/* Waits until nothing is compiled in the background. Call it after warming up, and before the process exits with the
 * session unreleased, since the driver shuts down then. */
TERCEL_API void tercel_session_settle(tercel_session *session);
/* On CUDA, waits for the work that anyone has queued on this stream, or with NULL on every stream of the session's
 * device. On other providers it does nothing. */
TERCEL_API tercel_error *tercel_session_synchronize(tercel_session *session, void *stream);
#define TERCEL_DEFAULT_STREAM ((void *)1) /* CUDA's legacy default stream */

TERCEL_API const char *tercel_session_provider(const tercel_session *session);
/* The inputs that a run needs, and the outputs. Each returns NULL past the last. */
TERCEL_API const tercel_port *tercel_session_input(const tercel_session *session, size_t index);
TERCEL_API const tercel_port *tercel_session_output(const tercel_session *session, size_t index);
/* Every input that the model declares, with those that have a default and that a run may leave unbound. */
TERCEL_API const tercel_port *tercel_session_declared_input(const tercel_session *session, size_t index);

/* The outputs, with the types and shapes that the model leaves out inferred as far as they do not depend on data. The
 * list must not outlive the session. */
typedef struct tercel_ports tercel_ports;
TERCEL_API tercel_error *tercel_session_infer_outputs(const tercel_session *session, tercel_ports **outputs);
TERCEL_API const tercel_port *tercel_ports_item(const tercel_ports *ports, size_t index); /* NULL past the last */
TERCEL_API void tercel_ports_release(tercel_ports *ports);

/* Later releases may add fields. */
typedef enum tercel_model_field {
  TERCEL_MODEL_PRODUCER = 0,
  TERCEL_MODEL_DOMAIN = 1,
  TERCEL_MODEL_DESCRIPTION = 2,
  TERCEL_MODEL_GRAPH_NAME = 3,
  TERCEL_MODEL_GRAPH_DESCRIPTION = 4
} tercel_model_field;

/* "" if the model leaves it out, and NULL for a field that this release does not know. */
TERCEL_API const char *tercel_session_model_text(const tercel_session *session, tercel_model_field field);
TERCEL_API int64_t tercel_session_model_version(const tercel_session *session);
/* The key and the value of an entry of the model's metadata_props. Each returns NULL past the last. */
TERCEL_API const char *tercel_session_metadata_key(const tercel_session *session, size_t index);
TERCEL_API const char *tercel_session_metadata_value(const tercel_session *session, size_t index);

/* What the model declares. */
TERCEL_API const char *tercel_port_name(const tercel_port *port);
TERCEL_API tercel_type tercel_port_type(const tercel_port *port);
TERCEL_API int tercel_port_rank(const tercel_port *port);                     /* -1 if unknown */
TERCEL_API int64_t tercel_port_size(const tercel_port *port, int axis);       /* -1 if left open */
TERCEL_API const char *tercel_port_symbol(const tercel_port *port, int axis); /* NULL if unnamed */
TERCEL_API tercel_kind tercel_port_kind(const tercel_port *port); /* a sequence's type and sizes are its items' */
/* The type of the keys of a map, or of the maps in a sequence; otherwise 0. The port's own type is that of the values.
 */
TERCEL_API tercel_type tercel_port_key_type(const tercel_port *port);
TERCEL_API int tercel_port_is_optional(const tercel_port *port); /* such an input is absent unless it is bound */
TERCEL_API int tercel_port_has_default(const tercel_port *port); /* an input that is also an initialiser */

/* ---- Values: dense row-major tensors, on the host or on a session's device ---- */

typedef struct tercel_value tercel_value;

/* With `device` NULL the tensor is on the host. Its contents are undefined. */
TERCEL_API tercel_error *tercel_value_create(tercel_session *device, tercel_type type, int rank, const int64_t *shape,
                                             tercel_value **value);
/* A host tensor that the session's GPU can copy to and from without staging: on CUDA, page-locked memory. */
TERCEL_API tercel_error *tercel_value_create_pinned(tercel_session *session, tercel_type type, int rank,
                                                    const int64_t *shape, tercel_value **value);
/* Uses the caller's memory, which must outlive the value and every run that uses it. On CUDA `data` is a device pointer
 * of the primary context, on Vulkan a buffer device address, and on WebGPU a WGPUBuffer. */
TERCEL_API tercel_error *tercel_value_wrap(tercel_session *device, tercel_type type, int rank, const int64_t *shape,
                                           void *data, tercel_value **value);
/* A host tensor in the caller's memory, which on CUDA is page-locked until the value is released. Locking is slow, so
 * wrap a buffer once and keep the value. It should share no page with other memory that CUDA copies. */
TERCEL_API tercel_error *tercel_value_wrap_pinned(tercel_session *session, tercel_type type, int rank,
                                                  const int64_t *shape, void *data, tercel_value **value);
/* A tensor that grows along `axis` inside `storage`, whose size there is its capacity. Its length along that axis
 * starts at 0, and its data and bytes are the storage's. Bound as an output, it takes that output's length when the run
 * ends. Bound also as the input that the output appends to, as a key/value cache is, only the new part is written. */
TERCEL_API tercel_error *tercel_value_create_growing(tercel_value *storage, int axis, tercel_value **value);
/* Of a growing tensor, from 0 to its capacity. No element moves or changes. */
TERCEL_API tercel_error *tercel_value_set_length(tercel_value *value, int64_t length);
/* Reads a serialised ONNX TensorProto into a host value; or a SequenceProto or OptionalProto, if that is what `port`
 * declares. `port` may be NULL. */
TERCEL_API tercel_error *tercel_value_parse(const void *bytes, size_t size, const tercel_port *port,
                                            tercel_value **value);
/* Copies between tensors of one type and shape, wherever they are, and waits. */
TERCEL_API tercel_error *tercel_value_copy(tercel_value *to, const tercel_value *from);
TERCEL_API void tercel_value_release(tercel_value *value);

TERCEL_API tercel_type tercel_value_type(const tercel_value *value);
TERCEL_API int tercel_value_rank(const tercel_value *value);
TERCEL_API const int64_t *tercel_value_shape(const tercel_value *value);
TERCEL_API size_t tercel_value_bytes(const tercel_value *value);
/* On WebGPU its WGPUBuffer, or NULL if it is too large for one. */
TERCEL_API void *tercel_value_data(const tercel_value *value);
/* The provider whose memory holds it, "cpu" for the host's. `device` gets the device's number, and may be NULL. */
TERCEL_API const char *tercel_value_provider(const tercel_value *value, int *device);

/* String tensors are on the host and start as empty strings. They have no bytes or data: use these, with a row-major
 * index. Setting copies. Getting gives text followed by a NUL, or NULL past the last; `size` may be NULL. */
TERCEL_API tercel_error *tercel_value_set_string(tercel_value *value, size_t index, const char *text, size_t size);
TERCEL_API const char *tercel_value_string(const tercel_value *value, size_t index, size_t *size);

/* Sequences hold tensors of one type, which they share and do not copy. The shape of one is its length. */
TERCEL_API tercel_error *tercel_value_create_sequence(tercel_type type, size_t count, tercel_value *const *items,
                                                      tercel_value **value);
/* A map is on the host, and its two items are vectors: the keys, of int64 or strings, and as many values. This copies
 * both from the host. A map's type is that of its values, and its shape is its length. ZipMap gives a sequence of maps.
 */
TERCEL_API tercel_error *tercel_value_create_map(const tercel_value *keys, const tercel_value *values,
                                                 tercel_value **value);
TERCEL_API tercel_kind tercel_value_kind(const tercel_value *value);
TERCEL_API const tercel_value *tercel_value_item(const tercel_value *value, size_t index); /* NULL past the last */

/* ---- Engines and weights: see docs/engines.md ---- */

/* Writes a model, or another engine, as an engine, as tercel_write_file does and never over a file that it reads. It
 * keeps the options precision, specialize and fuse, and keeps shapes as hints. Besides a session's options, this takes:
 *
 *   device_parts  auto (default) or on adds kernels and packed weights if the provider is a GPU's; off opens no device
 *   weightless    off (default), or on, which leaves out the weights: a session must then be given them
 */
TERCEL_API tercel_error *tercel_compile(const char *model, const tercel_options *options, const char *engine);

/* A weight is an initialiser or another constant of the model. What replaces it is a host tensor of its type and shape,
 * and is copied. Sessions opened with these options take this value for the weight. */
TERCEL_API tercel_error *tercel_options_add_weight(tercel_options *options, const char *name, tercel_value *value);
/* Replaces weights in a live session, which no other thread may be using and which may have no run in progress.
 * Nothing is compiled, unless the compiler had read the old contents, as it does for scalars and shapes. */
TERCEL_API tercel_error *tercel_session_set_weights(tercel_session *session, size_t count, const char *const *names,
                                                    tercel_value *const *values);

/* ---- Contexts: the state of one run at a time. Make one for each thread; they share the session's weights. ---- */

typedef struct tercel_context tercel_context;

/* `options` may be NULL. */
TERCEL_API tercel_error *tercel_context_create(tercel_session *session, const tercel_options *options,
                                               tercel_context **context);
TERCEL_API void tercel_context_release(tercel_context *context);

/* A binding lasts until it is replaced, or removed with NULL. Each run reads the value's contents anew. */
TERCEL_API tercel_error *tercel_context_set_input(tercel_context *context, const char *name, tercel_value *value);
/* Runs write the output here, and fail if its type or shape is another. */
TERCEL_API tercel_error *tercel_context_set_output(tercel_context *context, const char *name, tercel_value *value);

/* Gives the place for an output whose shape has just become known: a value of that type and shape, which then counts as
 * bound for this run, or NULL to leave it unbound. Runs are cheapest while it returns the same value. */
typedef tercel_value *(*tercel_allocator)(void *user, size_t output, tercel_type type, int rank, const int64_t *shape);
/* Each run calls it once, on its own thread, for each tensor output that has no binding. NULL removes it. */
TERCEL_API void tercel_context_set_allocator(tercel_context *context, tercel_allocator allocate, void *user);

/* Runs the model once and waits. Compiles first if no compiled variant fits the inputs' shapes. */
TERCEL_API tercel_error *tercel_context_run(tercel_context *context);
/* The same in two halves. Bound values must be left alone between them. */
TERCEL_API tercel_error *tercel_context_start(tercel_context *context);
TERCEL_API tercel_error *tercel_context_wait(tercel_context *context);
/* While this is set, runs fail with TERCEL_ERROR_CANCELLED: one in progress before its next segment, pass of a loop or
 * piece of compiling. Any thread and any signal handler may call it. */
TERCEL_API void tercel_context_set_cancelled(tercel_context *context, int is_cancelled);
/* A run that compiles or loops for long calls this about every 50 ms; other runs never do. The stage "loop" has the
 * total 0. NULL removes it. */
TERCEL_API void tercel_context_set_progress(tercel_context *context, tercel_progress report, void *user);

/* Compiles, allocates and records for the shapes in the option `shapes`, by running the model on zeros; other inputs
 * are read as bound. It writes no bound output, and ends the last run's outputs. `options` may be NULL. */
TERCEL_API tercel_error *tercel_context_warm_up(tercel_context *context, const tercel_options *options);
/* Ends the last run and its outputs, and frees the memory and recordings that only make later runs faster. The session
 * also drops the compiled variants that it has not used lately. */
TERCEL_API void tercel_context_trim(tercel_context *context);

/* An output of the last run: the bound value, or else a value that the context owns until its next run. */
TERCEL_API const tercel_value *tercel_context_output(const tercel_context *context, size_t index);
/* The same for the caller to keep and release: later runs leave it alone unless it is bound, and it may be an input. */
TERCEL_API tercel_value *tercel_context_take_output(tercel_context *context, size_t index);

/* Later releases may add counters. docs/reports.md says what each counts. */
typedef enum tercel_counter {
  TERCEL_COUNTER_RUNS = 0,
  TERCEL_COUNTER_REPLAYS = 1,
  TERCEL_COUNTER_RECORDINGS = 2,
  TERCEL_COUNTER_REBINDS = 3,
  TERCEL_COUNTER_COMPILATIONS = 4, /* of the whole session */
  TERCEL_COUNTER_ALLOCATIONS = 5,
  TERCEL_COUNTER_HELD_BYTES = 6
} tercel_counter;

/* -1 for a counter that this release does not know. */
TERCEL_API int64_t tercel_context_counter(const tercel_context *context, tercel_counter counter);
/* Waits for the last run, and gives the time from the start of its first kernel to that of its last by the GPU's own
 * clock, summed over its segments. It gives -1 where the provider has no such clock or no run has finished. */
TERCEL_API tercel_error *tercel_context_kernel_span(tercel_context *context, double *microseconds);

/* ---- Generators: tokens from a decoder-only language model. See docs/language-models.md. ---- */

typedef struct tercel_generator tercel_generator;

/* Opens a decoder as onnxruntime-genai's builder or Optimum exports it, and takes the memory for its caches. `options`
 * may be NULL. Besides those of sessions and contexts, it takes:
 *
 *   context_length      the most tokens of a prompt and its answer. Default 0, which takes max_context_length, or less
 *                       if memory is short.
 *   max_context_length  what the model supports. Default 0, which takes the length of its rotary tables, or else 4096.
 *   max_batch           the most requests that run at once, or fewer if memory is short; others wait. Default 1.
 *   prefill_chunk       the most tokens of a prompt that one step runs. Default 2048 on CUDA, and otherwise 512.
 */
TERCEL_API tercel_error *tercel_generator_open(const char *path, const tercel_options *options,
                                               tercel_generator **generator);
TERCEL_API void tercel_generator_release(tercel_generator *generator);
TERCEL_API const char *tercel_generator_provider(const tercel_generator *generator);
/* The context that it runs and owns: only for counters, the report "plan", progress and cancelling a step. */
TERCEL_API tercel_context *tercel_generator_context(tercel_generator *generator);

/* Later releases may add quantities. */
typedef enum tercel_generator_quantity {
  TERCEL_GENERATOR_CONTEXT_LENGTH = 0,
  TERCEL_GENERATOR_MAX_BATCH = 1,
  TERCEL_GENERATOR_VOCABULARY = 2,
  TERCEL_GENERATOR_REQUESTS = 3 /* that wait or run */
} tercel_generator_quantity;

/* -1 for a quantity that this release does not know. */
TERCEL_API int64_t tercel_generator_count(const tercel_generator *generator, tercel_generator_quantity quantity);

/* A member that is 0 has no effect, so a request with only `size` and a prompt is greedy and ends with the context. The
 * sampler applies the members from repetition_penalty to min_p in this order. */
typedef struct tercel_request {
  size_t size; /* sizeof(tercel_request), by which later releases can add members */
  const int32_t *prompt;
  size_t prompt_length;
  const int32_t *stop_tokens;
  size_t stop_token_count;
  int64_t max_new_tokens;
  float repetition_penalty; /* above 1, it lowers the logits of the tokens in the prompt and the answer so far */
  float temperature;        /* 0 takes the most likely token */
  int64_t top_k;            /* keeps this many of the most likely tokens, and those that tie with the last */
  float top_p;              /* keeps the fewest that hold this share of the probability, and ties */
  float min_p;              /* keeps those that are at least this share as likely as the first */
  uint64_t seed;
} tercel_request;

/* Copies the request, which joins the batch at a later step. `id` gets a number above 0, and may be NULL. */
TERCEL_API tercel_error *tercel_generator_submit(tercel_generator *generator, const tercel_request *request,
                                                 int64_t *id);
/* The request gets no more tokens. One that has ended is ignored. */
TERCEL_API void tercel_generator_cancel(tercel_generator *generator, int64_t id);

/* Later releases may add reasons. */
typedef enum tercel_finish {
  TERCEL_FINISH_NONE = 0,
  TERCEL_FINISH_STOP = 1,  /* this token is one of the stop tokens */
  TERCEL_FINISH_LENGTH = 2 /* max_new_tokens or the context length is reached */
} tercel_finish;

typedef struct tercel_token {
  int64_t request;
  int32_t token;
  tercel_finish finish;
  int64_t reused_tokens; /* of the request's prompt, which a cache already held */
} tercel_token;

/* Waits for one step: a chunk of a prompt, or a token for each request in the batch. A GPU goes on with the next step
 * meanwhile. Call it while TERCEL_GENERATOR_REQUESTS is above 0. A failure ends every request. */
TERCEL_API tercel_error *tercel_generator_step(tercel_generator *generator);
/* The tokens of the last step, of which there may be none. NULL past the last. */
TERCEL_API const tercel_token *tercel_generator_token(const tercel_generator *generator, size_t index);

/* ---- Your own operators, which run on the host between stretches of compiled nodes ---- */

typedef struct tercel_call tercel_call; /* one execution of one node; it and what it gives end with the callback */

/* Sets each output, and returns NULL or the reason for a failure, which is copied at once. It is called on the thread
 * that runs a context, so by several at once if they share the session. */
typedef const char *(*tercel_operator)(void *user, tercel_call *call);

/* Whether Tercel has this operator itself. "" is ONNX's domain. */
TERCEL_API int tercel_has_operator(const char *domain, const char *name);
/* NULL if Tercel implements every input, output and attribute of this serialised NodeProto at this opset of its domain;
 * otherwise an error with the reasons. Types, shapes and the nodes of its subgraphs are not looked at. */
TERCEL_API tercel_error *tercel_check_node(const void *node, size_t size, int64_t opset);
/* Sessions opened with these options call `run` for nodes of this domain ("" is ONNX's) and name. An operator that
 * Tercel has is not replaced. */
TERCEL_API tercel_error *tercel_options_add_operator(tercel_options *options, const char *domain, const char *name,
                                                     tercel_operator run, void *user);
/* On the host. NULL where the node leaves it out, and past the last. */
TERCEL_API const tercel_value *tercel_call_input(const tercel_call *call, size_t index);
/* A tensor as it is; numbers and strings, also single ones, as rank 1 of int64, float32 or string. NULL if absent. */
TERCEL_API const tercel_value *tercel_call_attribute(const tercel_call *call, const char *name);
/* Keeps the value, which must be on the host and must not change until the run ends. Ignores an index past the last. */
TERCEL_API void tercel_call_set_output(tercel_call *call, size_t index, tercel_value *value);

/* ---- Reports: JSON text, described in docs/reports.md. Later releases may add keys. ---- */

/* Every provider's devices, and why a provider has none. */
TERCEL_API tercel_error *tercel_report_devices(char **json);
/* A model's inputs, outputs, metadata and unsupported nodes. Needs no device, and works where opening would fail. */
TERCEL_API tercel_error *tercel_report_model(const char *path, char **json);
/* Of the context's last run. Topics: "plan" (kernels, memory), "profile" (runs again, timing each kernel), "counters",
 * "timing", "loading", "model", "outputs" (inferred types and shapes), and "code" (the steps and kernels as text of no
 * stable form). */
TERCEL_API tercel_error *tercel_report_context(tercel_context *context, const char *topic, char **json);
TERCEL_API void tercel_report_release(char *json);

/* ---- For front ends: output files, and text from models ---- */

/* Fails if `path` names, by any spelling or link, one of `inputs` or a file that the session was opened from: its
 * model, external data or weights. `session` may be NULL. Relative paths start at the present working folder. */
TERCEL_API tercel_error *tercel_check_output(const char *path, const tercel_session *session, size_t count,
                                             const char *const *inputs);
/* Writes the pieces end to end, whole or not at all: a failure leaves the old file as it was. Links are followed, and
 * a file that is replaced hands on its permissions. A pipe, a device or /dev/stdout is written to, not replaced. */
TERCEL_API tercel_error *tercel_write_file(const char *path, size_t count, const void *const *pieces,
                                           const size_t *sizes);

typedef enum tercel_escape_form {
  TERCEL_ESCAPE_LINE = 0,  /* for a terminal: control characters and invalid UTF-8 become \n, \x1b or \u202e */
  TERCEL_ESCAPE_LINES = 1, /* the same, but line feeds stay */
  TERCEL_ESCAPE_JSON = 2   /* for the inside of a JSON string */
} tercel_escape_form;

/* Like snprintf, writes what fits of the escaped text and a NUL, and returns the length of the whole. */
TERCEL_API size_t tercel_escape(const char *text, tercel_escape_form form, char *buffer, size_t size);

#ifdef __cplusplus
}
#endif

#endif
