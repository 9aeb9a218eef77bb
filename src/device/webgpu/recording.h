// A program as a list of dispatches with their bind groups. WebGPU cannot submit a command buffer twice, so each run
// encodes the list again.
#ifndef TERCEL_DEVICE_WEBGPU_RECORDING_H
#define TERCEL_DEVICE_WEBGPU_RECORDING_H

#include "device/webgpu/windows.h"

// Some of a launch's groups along axis 0.
typedef struct WebgpuDispatch {
  int launch;
  uint32_t grid[3];
  double work;
  const WebgpuPipeline *pipeline;
  LIST(WebgpuSpan) bindings;
  LIST(WebgpuSpill) spills;
  uint64_t arguments; // their first byte
  Handle group;       // NULL when it must be made anew
} WebgpuDispatch;

struct WebgpuRecording {
  WebgpuGpu *gpu;
  WebgpuQueue *queue;
  WebgpuProgram *program;
  Arena *arena;
  BoundLaunch *launches;
  Schedule schedule;
  int *block_starts;     // the first dispatch of each basic block, and then `count`
  int64_t *shared_sizes; // as last bound
  Memory *buffers;
  WebgpuPlace *places; // these two by the plan's buffer
  uint64_t *serials;
  unsigned releases; // the GPU's count when the places were found
  unsigned faults;   // the GPU's count when the bind groups were last trusted
  OwnBlock status, scratch, size_block;
  uint32_t status_word;
  bool has_old_status; // on the device, to be cleared before the next replay

  LIST(WebgpuDispatch) dispatches; // those past `count` only keep their lists' room
  int count;
  LIST(uint32_t) words; // of all dispatches, as in `arguments`
  int word_count;
  WebgpuBuffer arguments, spilled;
  uint64_t spilled_bytes;
  LIST(WebgpuUse) uses; // scratch
  WebgpuArrangement arrangement;
  bool has_new_words, has_new_commands; // since the last upload, and since the last replay

  bool is_stale;    // the dispatches must be updated
  bool is_steady;   // the last two replays had the same commands
  Handle ahead;     // the next replay's commands, or NULL; never of a program with loops
  unsigned batches; // that the last replay has submitted
};

// Brings the dispatches up to date with the launches and their memory.
void webgpu_dispatches_update(WebgpuRecording *recording);
// With `clocks`, a pass of its own around each of these dispatches writes two timestamps.
void webgpu_dispatches_encode(const WebgpuRecording *recording, Handle encoder, int first, int end, Handle clocks);
// Where a submission that starts at dispatch `first` must end, at `end` or before. `filled` is its work so far.
int webgpu_dispatches_fitting(const WebgpuRecording *recording, int first, int end, double *filled);
// Makes ready for a replay, which the caller then submits.
void webgpu_recording_start(WebgpuRecording *recording);

#endif
