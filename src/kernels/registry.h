// The one place that decides which generator makes the kernel of a step.
#ifndef TERCEL_KERNELS_REGISTRY_H
#define TERCEL_KERNELS_REGISTRY_H

#include "kernels/core/gen.h"

// Chooses a generator for gen->step and runs it. The choice may leave guards on sizes.
void registry_generate(Gen *gen);

#endif
