// Compiles a model of fixed sizes for one of the interpreter's imagined devices, and runs nothing.
#ifndef TERCEL_TOOLS_IMAGINED_H
#define TERCEL_TOOLS_IMAGINED_H

#include "kernels/kernels.h"

// Calls `visit` with the kernels of the model's first segment. Returns false after printing why it could not.
bool imagine(const char *model, const char *target, const char *precision,
             void (*visit)(Plan *plan, const KernelSet *set));

#endif
