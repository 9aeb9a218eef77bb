// Iteration spaces: flattens some axes of a body, and recovers their coordinates and bounds masks.
#include "kernels/core/space.h"

Space space_of(const Body *body, unsigned axes, int width) {
  Space space = {.size = dim_const(1)};
  for (int axis = 0; axis < body->axis_count; axis++) {
    if (!(axes >> axis & 1U)) continue;
    Dim extent = dim_div(body->axes[axis].extent, dim_const(axis == body->axis_count - 1 ? width : 1));
    space.axes[space.count] = axis;
    space.extents[space.count++] = extent;
    space.size = dim_mul(space.size, extent);
  }
  if (!dim_decide_le(space.size, dim_const(INT32_MAX - (1 << 20))))
    fail(ERROR_UNSUPPORTED, "a step walks %lld elements; on a GPU it must walk fewer than 2^31",
         (long long)dim_hint(space.size));
  return space;
}

void space_coarsen(Space *space, int axis, int64_t granule) {
  space->size = dim_const(1);
  for (int i = 0; i < space->count; i++) {
    if (space->axes[i] == axis) space->extents[i] = dim_ceil_div(space->extents[i], dim_const(granule));
    space->size = dim_mul(space->size, space->extents[i]);
  }
}

// Past the end only the slowest coordinate is out of range, so it alone needs a mask.
void space_locate(Gen *gen, const Space *space, Val position, int64_t granule, Point *point) {
  Val coordinates[2 * MAX_RANK];
  gen_unflatten(gen, position, space->count, space->extents, coordinates);
  for (int i = 0; i < space->count; i++) point->at[space->axes[i]] = coordinates[i];
  if (space->count) point->inside[space->axes[0]] = gen_below(gen, position, space->size, granule);
}
