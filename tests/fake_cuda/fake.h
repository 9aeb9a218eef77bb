// What the files of the stand-in driver share. One lock serialises every call.
#ifndef TERCEL_TESTS_FAKE_H
#define TERCEL_TESTS_FAKE_H

#include "device/cuda/driver.h"
#include "fake_cuda.h"

#define FAKE_DECLARE(name, suffix, need, ...) FAKE_EXPORT CudaResult name##suffix(__VA_ARGS__);
CUDA_FUNCTIONS(FAKE_DECLARE)

enum { INVALID_VALUE = 1, INVALID_PTX = 218, UNKNOWN_ERROR = 999 };

typedef enum Kind {
  DEVICE_MEMORY,
  PINNED_MEMORY,
  MAPPED_MEMORY,
  STREAM,
  EVENT,
  LINKER,
  MODULE,
  GRAPH,
  EXECUTABLE
} Kind;

extern FakeCuda fake;

// Objects are cleared blocks of memory.
void *fake_create(Kind kind, size_t bytes);
CudaResult fake_destroy(Kind kind, void *start, const char *function);
bool fake_holds(Kind kind, const void *start, size_t bytes); // whether a live object spans these bytes
CudaResult fake_misuse(const char *function, const char *need);
static inline void *fake_pointer(CudaAddress address) { return (void *)(uintptr_t)address; } // NOLINT

typedef enum CallKind { WITHOUT_CONTEXT, FALLIBLE, TEARDOWN } CallKind;
CudaResult fake_enter(const char *function, CallKind kind);
void fake_leave(const CudaResult *entry);

#define ENTER(kind)                                                                                                    \
  __attribute__((cleanup(fake_leave))) const CudaResult entry = fake_enter(__func__, kind);                            \
  if (entry) return entry
#define NEED(condition)                                                                                                \
  if (!(condition)) return fake_misuse(__func__, #condition)

#endif
