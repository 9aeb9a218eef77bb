// Writes the SPIR-V modules that a model gets on one of the interpreter's imagined devices, so
// that they can be validated where no such device is. Usage: print-spirv MODEL PREFIX TARGET [PRECISION [SHAPES]]
#include <stdio.h>

#include "emit/spirv/spirv.h"
#include "imagined.h"
#include "kir/legalize.h"

static const char *prefix;

static void write_modules(Plan *plan, const KernelSet *set) {
  const Target *target = &plan->target;
  for (int i = 0; i < set->kernels.count; i++) {
    const KirKernel *kernel = kir_legalize(plan->arena, set->kernels.items[i], &plan->target);
    SpirvWords code = spirv_print(plan->arena, kernel, target,
                                  (SpirvOptions){64, 7, 1, 1, target->has_fragments, target->has_fragments, false});
    const char *path = arena_printf(plan->arena, "%s%d-%s.spv", prefix, i, kernel->name);
    FILE *file = fopen(path, "wb");
    if (!file || (fwrite(code.items, 4, (size_t)code.count, file) != (size_t)code.count) | fclose(file))
      fail(ERROR_FILE, "cannot write %s", path);
    puts(path);
  }
}

int main(int count, char **words) {
  if (count < 4 || count > 6) {
    fputs("usage: print-spirv MODEL PREFIX TARGET [PRECISION [SHAPES]]\n", stderr);
    return 2;
  }
  prefix = words[2];
  return !imagine(words[1], count > 5 ? words[5] : NULL, words[3], count > 4 ? words[4] : "fp16", write_modules);
}
