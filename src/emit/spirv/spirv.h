// Prints kernels as SPIR-V modules for Vulkan. Buffers are reached by their device addresses.
#ifndef TERCEL_EMIT_SPIRV_SPIRV_H
#define TERCEL_EMIT_SPIRV_SPIRV_H

#include "kir/kir.h"

typedef LIST(uint32_t) SpirvWords;

typedef struct SpirvOptions {
  int push_words; // the room for push constants
  // The float widths that get each execution mode: 1 for 16 bits, 2 for 32, 4 for 64.
  unsigned keeps_specials, keeps_subnormals, rounds_to_nearest;
  bool has_shared_views; // VK_KHR_workgroup_memory_explicit_layout
  bool has_links;        // kernels can be ordered by counters in place of barriers
  bool lacks_1_6;        // as on Vulkan 1.2, where the pipeline asks for full subgroups instead
} SpirvOptions;

// The arguments of a link (device/vulkan/links.h). A wave has several copies of its counter, so that its successor's
// groups do not all poll one part of L2.
typedef enum LinkWord {
  LINK_COUNTERS,                    // their address; the first is no counter, but is set once a group has given up
  LINK_STALLED = LINK_COUNTERS + 2, // the address of a word that tells the host the same
  LINK_FIRST = LINK_STALLED + 2,    // the first counter that it awaits, after whose copies lie those that it signals
  LINK_AWAITED,                     // one more than the groups that it waits for, or 0 if it always runs
  LINK_SIGNALS,                     // whether its own are counted
  LINK_CLEARED,                     // the counters that it clears
  LINK_WORDS,
} LinkWord;

enum { LINK_COPIES = 8, LINK_COUNTER_BYTES = 128 };

bool spirv_can_link(const KirKernel *kernel, const Target *target);

// Arguments are words without padding: two for each buffer, then one or two for each param, and then any of a link.
int spirv_argument_words(const KirKernel *kernel, SpirvOptions options);
// How many of those words are push constants. If not all fit, the next two hold the device address of the rest.
static inline int spirv_pushed_words(int words, int room) { return words <= room ? words : room - 2; }

// The entry point is "main". The kernel must come from kir_legalize.
SpirvWords spirv_print(Arena *arena, const KirKernel *kernel, const Target *target, SpirvOptions options);

#endif
