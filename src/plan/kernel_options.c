// The environment variables that stand in for kernel options, where a program's own options are out of reach.
#include "plan/kernel_options.h"

#include <stdlib.h>
#include <string.h>

#include "base/os/os.h"

KernelOptions kernel_options_with_environment(KernelOptions options) {
  const char *rank = os_environment("TERCEL_TILING_RANK");
  if (rank && !options.tile_rank) options.tile_rank = (int)strtol(rank, NULL, 10);
  const char *block = os_environment("TERCEL_SIZE_BLOCK");
  if (block && options.size_block == SIZE_BLOCK_AUTO && strcmp(block, "auto") != 0)
    options.size_block = strcmp(block, "on") ? SIZE_BLOCK_OFF : SIZE_BLOCK_ON;
  return options;
}
