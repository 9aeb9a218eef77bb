// Prints kernels as WGSL modules, for one way of dealing their buffers out to bindings.
#ifndef TERCEL_EMIT_WGSL_WGSL_H
#define TERCEL_EMIT_WGSL_WGSL_H

#include "kir/kir.h"

// The part of a kernel's buffer that one binding holds. Several pieces may share a binding, and then agree on its
// flags.
typedef struct WgslPiece {
  uint16_t buffer, binding;
  uint16_t is_shifted; // or else the buffer and the binding start together, and the piece is the buffer's only one
  uint8_t is_writable;
  uint8_t is_padded; // the binding holds whole units of 16 bytes, so narrow loads may take part of a wide element
} WgslPiece;

// The pieces of a buffer are adjacent and in order. Each buffer that the kernel touches has at least one.
typedef struct WgslLayout {
  const WgslPiece *pieces;
  int count;
} WgslLayout;

typedef struct WgslModule {
  const char *text; // the entry point is "main"
  // Of the uniform that is bound after the last piece's binding; 0 if there is none. The params come first. Then each
  // shifted piece has two, in units of 16 bytes: what turns a place in the buffer into one in the binding, and where
  // in the buffer the piece ends.
  int argument_words;
} WgslModule;

// The kernel must come from kir_legalize, for a target without 64-bit types or narrow storage.
WgslModule wgsl_print(Arena *arena, const KirKernel *kernel, const Target *target, WgslLayout layout,
                      bool declares_subgroups);

#endif
