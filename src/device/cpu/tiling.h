// Chooses the two axes that the tiles of a map step span, and their shape.
#ifndef TERCEL_DEVICE_CPU_TILING_H
#define TERCEL_DEVICE_CPU_TILING_H

#include "device/cpu/tile_program.h"

int axis_of_atom(const Body *body, const DimAtom *atom); // body->axis_count if it is the variable of none
// Splits each axis in two whose indices divide it by a factor of its extent, as those of Tile, DepthToSpace and
// transposed convolutions do. The indices are then linear.
const Body *with_divided_axes_split(const Plan *plan, const Body *body);
// May replace the body by the same loop nest with axes split or joined, in the plan's arena.
Tiling choose_tiling(const Plan *plan, const Simd *simd, const Body **body);

// A tile is as wide as the tiling says, or wider if it lacks the rows to be full.
static inline int64_t tile_columns(Tiling tiling, int64_t width, int64_t height, int elements) {
  return MIN(MIN(width, TILE_ELEMENTS), MAX(elements / height / tiling.columns, 1) * tiling.columns);
}

#endif
