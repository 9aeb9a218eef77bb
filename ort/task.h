// One call from ONNX Runtime. The first failure is kept and later steps are skipped, so results must start as zero.
#ifndef TERCEL_ORT_TASK_H
#define TERCEL_ORT_TASK_H

#include <onnxruntime_c_api.h>
#include <stdatomic.h>

#include "tercel.h"

#define PROVIDER_NAME "TercelExecutionProvider"
#if defined(__MINGW32__) && !defined(__clang__)
#define PRINTF_STYLE gnu_printf // GCC's plain name stands for Microsoft's formats there
#else
#define PRINTF_STYLE printf
#endif

typedef struct Task {
  const OrtApi *api;
  OrtStatus *status;
  union Scratch *scratch;
} Task;

// Each is true if the task has not failed.
#define ORT_CALL(task, call) (!(task)->status && task_take_status(task, (task)->api->call))
#define TERCEL_CALL(task, call) (!(task)->status && task_take_error(task, call))

static inline bool task_take_status(Task *task, OrtStatus *status) {
  task->status = status;
  return !status;
}

bool task_take_error(Task *task, tercel_error *error);
void task_fail(Task *task, OrtErrorCode code, const char *format, ...) __attribute__((format(PRINTF_STYLE, 3, 4)));
bool task_clear_failure(Task *task); // forgets a failure, and says whether there was one
OrtStatus *task_finish(Task *task);  // frees the scratch memory

// These give zeroed memory, or NULL if the task has failed.
void *task_allocate(Task *task, size_t count, size_t size); // for the caller to free
void *task_scratch(Task *task, size_t count, size_t size);
char *task_text(Task *task, const char *format, ...)
    __attribute__((format(PRINTF_STYLE, 2, 3))); // scratch; "" on failure

void task_log(Task *task, const OrtLogger *logger, OrtLoggingLevel level, const char *message);

// Guards a few instructions on a list.
static inline void spin_lock(atomic_bool *lock) {
  while (atomic_exchange_explicit(lock, true, memory_order_acquire)) continue;
}
static inline void spin_unlock(atomic_bool *lock) { atomic_store_explicit(lock, false, memory_order_release); }

#endif
