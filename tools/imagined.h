// Compiles a model of fixed sizes for an imagined device, and runs nothing. The targets are the interpreter's, and
// "webgpu", which has WebGPU's default limits.
#ifndef TERCEL_TOOLS_IMAGINED_H
#define TERCEL_TOOLS_IMAGINED_H

#include "kernels/kernels.h"
#include "tercel.h"

typedef void (*KernelVisitor)(Plan *plan, const KernelSet *set);

// Opening with these options then calls `visit` with the kernels of the model's first segment, and is cancelled.
void imagine_device(tercel_options *options, KernelVisitor visit);
// Opens a file in that way. Returns false after printing why it could not.
bool imagine(const char *model, const char *target, const char *precision, KernelVisitor visit);

#endif
