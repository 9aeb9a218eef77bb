// Assigns the tensors of one dispatch to the device's limited storage buffer bindings. A window is the byte range of a
// buffer that one binding covers.
#ifndef TERCEL_DEVICE_WEBGPU_WINDOWS_H
#define TERCEL_DEVICE_WEBGPU_WINDOWS_H

#include "device/webgpu/device.h"

// The bytes of a kernel's buffer that a dispatch may touch. Both ends are multiples of 16, or the tensor's.
typedef struct WebgpuUse {
  int slot;
  bool is_written;
  bool stays_apart;  // it is never spilled: WGSL lets only read-only memory bound a loop that holds a barrier
  WebgpuPlace place; // of the whole tensor; without a block if the range is empty
  uint64_t first, end;
} WebgpuUse;

// A span that is copied into the spill buffer before the dispatch, and back after it if it is writable.
typedef struct WebgpuSpill {
  WebgpuSpan span;
  uint64_t at;
  bool is_writable;
} WebgpuSpill;

typedef struct WebgpuArrangement {
  LIST(WgslRange) ranges;
  LIST(uint32_t) words;      // the arguments for the pieces
  LIST(WebgpuSpan) bindings; // one without a buffer stands for the spill buffer
  LIST(WebgpuSpill) spills;
  LIST(struct Part) parts; // scratch
  LIST(struct BindingWindow) windows;
} WebgpuArrangement;

// Returns false if the tensors are too large for the bindings. The arrangement's lists grow in the arena.
bool webgpu_arrange(Arena *arena, const WebgpuCapabilities *capabilities, const WebgpuUse *uses, int count,
                    WebgpuArrangement *arrangement);

#endif
