// Prints a line for each model: its number of launches, a digest of its plan and a digest of its generated code.
// Names of kernels are left out of both. Usage: digest-kernels TARGET PRECISION [MODEL SHAPES]...
#include <stdio.h>

#include "base/checksum.h"
#include "imagined.h"

static uint64_t add_number(uint64_t digest, int64_t number) {
  return xxh64(digest, (Bytes){(const uint8_t *)&number, sizeof number});
}

static uint64_t add_launch(uint64_t digest, const Launch *launch) {
  digest = add_number(digest, launch->kernel);
  for (int axis = 0; axis < 3; axis++) digest = add_number(digest, dim_hint(launch->grid[axis]));
  for (int i = 0; i < launch->buffers.count; i++) digest = add_number(digest, launch->buffers.items[i]);
  for (int i = 0; i < launch->params.count; i++) digest = add_number(digest, dim_hint(launch->params.items[i]));
  return digest;
}

static void print_digests(Plan *plan, const KernelSet *set) {
  uint64_t of_plan = 0, of_code = 0;
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    of_plan = add_number(add_number(of_plan, buffer->type), dim_hint(buffer->count));
  }
  for (int i = 0; i < set->launches.count; i++) of_plan = add_launch(of_plan, &set->launches.items[i]);
  for (int i = 0; i < set->kernels.count; i++) {
    KirKernel unnamed = *set->kernels.items[i];
    unnamed.name = "unnamed";
    of_code = xxh64(of_code, imagined_code(plan, &unnamed));
  }
  printf("%d %08x %08x\n", set->launches.count, (unsigned)of_plan, (unsigned)of_code);
}

int main(int count, char **words) {
  if (count < 5 || count % 2 == 0) {
    fputs("usage: digest-kernels TARGET PRECISION [MODEL SHAPES]...\n", stderr);
    return 2;
  }
  for (int i = 3; i < count; i += 2)
    if (!imagine(words[i], words[i + 1], words[1], words[2], print_digests)) return 1;
  return 0;
}
