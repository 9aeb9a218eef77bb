// An iteration space: some of a body's axes, flattened into one position.
#ifndef TERCEL_KERNELS_CORE_SPACE_H
#define TERCEL_KERNELS_CORE_SPACE_H

#include "kernels/core/evaluator.h"

typedef struct Space {
  int count, axes[2 * MAX_RANK];
  Dim extents[2 * MAX_RANK], size;
} Space;

// `axes` has a bit for each axis to include. The last axis of the body counts vectors of `width` elements.
Space space_of(const Body *body, unsigned axes, int width);
// Makes each position along the axis stand for `granule` of the former ones.
void space_coarsen(Space *space, int axis, int64_t granule);
// Sets the point's coordinates on these axes. `granule` is as for gen_below.
void space_locate(Gen *gen, const Space *space, Val position, int64_t granule, Point *point);

#endif
