// Failures and scratch memory of one call from ONNX Runtime.
#include "task.h"

#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

typedef union Scratch {
  union Scratch *next;
  max_align_t alignment;
} Scratch;

static OrtErrorCode code_of(const tercel_error *error) {
  switch (tercel_error_code(error)) {
  case TERCEL_ERROR_ARGUMENT: return ORT_INVALID_ARGUMENT;
  case TERCEL_ERROR_FILE: return ORT_NO_SUCHFILE;
  case TERCEL_ERROR_MODEL: return ORT_INVALID_GRAPH;
  case TERCEL_ERROR_UNSUPPORTED: return ORT_NOT_IMPLEMENTED;
  default: return ORT_FAIL; // on ORT_EP_FAIL, onnxruntime's Python package moves to the CPU unasked
  }
}

bool task_take_error(Task *task, tercel_error *error) {
  if (error) task_fail(task, code_of(error), "%s", tercel_error_message(error));
  tercel_error_release(error);
  return !task->status;
}

void task_fail(Task *task, OrtErrorCode code, const char *format, ...) {
  if (task->status) return;
  char message[4096] = "Tercel: ";
  size_t start = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + start, sizeof message - start, format, arguments);
  va_end(arguments);
  char safe[sizeof message];
  tercel_escape(message, TERCEL_ESCAPE_LINES, safe, sizeof safe);
  task->status = task->api->CreateStatus(code, safe);
}

bool task_clear_failure(Task *task) {
  if (!task->status) return false;
  task->api->ReleaseStatus(task->status);
  task->status = NULL;
  return true;
}

OrtStatus *task_finish(Task *task) {
  while (task->scratch) {
    Scratch *next = task->scratch->next;
    free(task->scratch);
    task->scratch = next;
  }
  return task->status;
}

void *task_allocate(Task *task, size_t count, size_t size) {
  void *memory = task->status ? NULL : calloc(count ? count : 1, size);
  if (!memory) task_fail(task, ORT_FAIL, "out of memory");
  return memory;
}

void *task_scratch(Task *task, size_t count, size_t size) {
  bool fits = count <= (SIZE_MAX - sizeof(Scratch)) / size;
  Scratch *block = task_allocate(task, fits ? sizeof(Scratch) + count * size : SIZE_MAX, 1);
  if (!block) return NULL;
  block->next = task->scratch;
  task->scratch = block;
  return block + 1;
}

char *task_text(Task *task, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
  va_end(arguments);
  char *text = task_scratch(task, size, 1);
  if (!text) return "";
  va_start(arguments, format);
  vsnprintf(text, size, format, arguments);
  va_end(arguments);
  return text;
}

void task_log(Task *task, const OrtLogger *logger, OrtLoggingLevel level, const char *message) {
  size_t size = tercel_escape(message, TERCEL_ESCAPE_LINE, NULL, 0) + 1;
  char *safe = task_scratch(task, size, 1);
  tercel_escape(message, TERCEL_ESCAPE_LINE, safe, size);
  (void)ORT_CALL(task, Logger_LogMessage(logger, level, safe, ORT_TSTR("tercel"), 0, PROVIDER_NAME));
}
