// Finds the tilings of a plan's products by timing them in place, and remembers the result.
#ifndef TERCEL_COMPILER_AUTOTUNE_H
#define TERCEL_COMPILER_AUTOTUNE_H

#include "device/device.h"

// Sets the plan's tiling ranks from the engine or, if there is time for tuning, from the cache. Returns whether a
// search is needed instead: a result from a shorter search does not count.
bool tuning_recall(Device *device, Plan *plan, int milliseconds);
// Sets them by a search. It runs the plan on memory of its own, with these weights.
void tuning_search(Device *device, Plan *plan, const Memory *weights, int milliseconds);

#endif
