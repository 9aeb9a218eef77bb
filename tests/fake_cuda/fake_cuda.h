// Controls the stand-in for NVIDIA's driver. It keeps memory on the host, delays copies until they are waited for,
// and checks arguments and lifetimes. It runs no kernel.
#ifndef TERCEL_TESTS_FAKE_CUDA_H
#define TERCEL_TESTS_FAKE_CUDA_H

#include <stdbool.h>

#define FAKE_EXPORT __attribute__((visibility("default")))

typedef struct FakeCuda {
  int version, device_count, architecture;
  long failing_call; // this one, counted from 1 among those that create or do something, fails
  bool rejects_ptx, is_integrated;
  const char *rejected_text;   // or NULL: PTX that holds it is rejected too
  bool spills;                 // every kernel does, unless it is assembled for one group on each SM
  unsigned long foreign_bytes; // of the card's 1 GiB, which other programs hold
  bool is_capturing;           // the application captures a graph in the global mode
  unsigned status;             // each launch stores this in the mapped host memory among its arguments

  long calls;
  const char *failed_function;
  int live_objects, programmatic_edges, plain_edges;
  char misuse[256]; // the first

  bool loops_forever;          // a WHILE node keeps its stream busy until the host cancels it
  const unsigned *cancel_word; // of such a node that is running
} FakeCuda;

FAKE_EXPORT FakeCuda *fake_cuda_reset(void); // to one Hopper card; keeps the count of live objects
FAKE_EXPORT long fake_cuda_calls(const char *symbol);
FAKE_EXPORT int fake_cuda_all_calls(void);         // `calls`, for tests in other languages
FAKE_EXPORT int fake_cuda_context_depth(void);     // of this thread
FAKE_EXPORT unsigned fake_cuda_capture_mode(void); // of this thread

#endif
