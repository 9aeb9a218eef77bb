// Runs regions inside a CUDA graph, as conditional nodes.
#ifndef TERCEL_DEVICE_CUDA_CONDITIONS_H
#define TERCEL_DEVICE_CUDA_CONDITIONS_H

#include "device/cuda/device.h"

#define LOOP_TEST_NAME "loop_test"

// Whether the plan has a conditional region, and the driver has the nodes for it.
bool cuda_wants_conditions(const CudaDevice *device, const Plan *plan);
void cuda_print_loop_test(Text *ptx, const Target *target);

typedef struct LoopTest LoopTest;

typedef struct CudaConditions {
  Arena *arena;
  CudaQueue *queue;
  const CudaProgram *program;
  const Schedule *schedule;
  const Memory *buffers; // of the last binding
  CudaStatus *status;
  // Adds a basic block's kernels as a line that follows `after`, which may be NULL. Returns the last of them.
  CudaNode (*add_block)(void *context, CudaGraph graph, CudaNode after, int block);
  void *context;
  LIST(LoopTest *) tests;
  bool has_loops; // of more than one trip
  OsMutex *lock;  // these two are only for sleeping
  OsCondition *never;
} CudaConditions;

void cuda_conditions_record(CudaConditions *conditions, CudaGraph graph); // the whole schedule
void cuda_conditions_rebind(const CudaConditions *conditions, CudaExecutable executable);
// A graph with loops has ended when this returns, since it listens for a cancellation meanwhile.
void cuda_conditions_launch(const CudaConditions *conditions, CudaExecutable executable);
// Where there are no conditional nodes: waits for the stream, and reads the region's condition.
bool cuda_condition_holds(const CudaConditions *conditions, const LoopRegion *region);

#endif
