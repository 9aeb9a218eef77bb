// Compiles a model for an imagined device, and runs nothing. The targets are the interpreter's, and
// "webgpu", which has WebGPU's default limits.
#ifndef TERCEL_TOOLS_IMAGINED_H
#define TERCEL_TOOLS_IMAGINED_H

#include "device/device.h"
#include "kernels/kernels.h"
#include "tercel.h"

typedef void (*KernelVisitor)(Plan *plan, const KernelSet *set);

// Later devices have this target, in place of the one that is named.
void imagine_target(const Target *target);
// Later devices have these operations for `compile`, `kernels` and `record`, and call no visitor.
void imagine_compiler(const DeviceOps *compiler);
// Opening with these options then calls `visit` with the kernels of the model's first segment, and is cancelled.
void imagine_device(tercel_options *options, KernelVisitor visit);
// Opens a file in that way. A model with open sizes needs `shapes`, and keeps them symbolic; for others it may be NULL.
// Returns false after printing why it could not.
bool imagine(const char *model, const char *shapes, const char *target, const char *precision, KernelVisitor visit);
// The kernel as PTX, SPIR-V or WGSL, whichever the plan's target takes.
Bytes imagined_code(Plan *plan, const KirKernel *kernel);

#endif
