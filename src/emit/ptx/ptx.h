// Prints kernels as PTX.
#ifndef TERCEL_EMIT_PTX_PTX_H
#define TERCEL_EMIT_PTX_PTX_H

#include "kir/kir.h"

// A whole module, whose one entry has the kernel's name. The kernel must have passed kir_verify.
void ptx_print(Text *text, const KirKernel *kernel, const Target *target);

#endif
