// Prints kernels as WGSL modules. WebGPU has few bindings of limited size, so a module is printed for one assignment of
// the kernel's buffers to bindings.
#ifndef TERCEL_EMIT_WGSL_WGSL_H
#define TERCEL_EMIT_WGSL_WGSL_H

#include "kir/kir.h"

// The range of a kernel's buffer that one binding holds. Ranges that share a binding must have the same flags.
typedef struct WgslRange {
  uint16_t buffer, binding;
  uint16_t is_shifted; // otherwise the range is the whole buffer and starts where the binding does
  uint8_t is_writable;
  uint8_t is_padded; // the binding's size is a multiple of 16 bytes, so a narrow load may read part of a vector
} WgslRange;

// The ranges of a buffer are adjacent and in order. Each buffer that the kernel touches has at least one.
typedef struct WgslLayout {
  const WgslRange *ranges;
  int count;
} WgslLayout;

typedef struct WgslModule {
  const char *text; // the entry point is "main"
  // The size of the uniform that follows the last binding, or 0 if there is none. It holds the params, and then two
  // words for each shifted range, in units of 16 bytes: the offset from an index in the buffer to one in the binding,
  // and the range's end in the buffer.
  int argument_words;
} WgslModule;

// The kernel must come from kir_legalize, for a target without 64-bit types or narrow storage.
WgslModule wgsl_print(Arena *arena, const KirKernel *kernel, const Target *target, WgslLayout layout,
                      bool declares_subgroups);

#endif
