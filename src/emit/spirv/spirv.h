// Prints kernels as SPIR-V modules for Vulkan. Buffers are reached by their device addresses.
#ifndef TERCEL_EMIT_SPIRV_SPIRV_H
#define TERCEL_EMIT_SPIRV_SPIRV_H

#include "kir/kir.h"

typedef LIST(uint32_t) SpirvWords;

typedef struct SpirvOptions {
  int push_words; // the room for push constants
  // The float widths that get each execution mode: 1 for 16 bits, 2 for 32, 4 for 64.
  unsigned keeps_specials, keeps_subnormals, rounds_to_nearest;
  bool lacks_1_6; // as on Vulkan 1.2, where the pipeline asks for full subgroups instead
} SpirvOptions;

// Arguments are words without padding: two for each buffer, then one or two for each param.
int spirv_argument_words(const KirKernel *kernel);
// How many of those words are push constants. If not all fit, the next two hold the device address of the rest.
static inline int spirv_pushed_words(int words, int room) { return words <= room ? words : room - 2; }

// The entry point is "main". The kernel must come from kir_legalize.
SpirvWords spirv_print(Arena *arena, const KirKernel *kernel, const Target *target, SpirvOptions options);

#endif
