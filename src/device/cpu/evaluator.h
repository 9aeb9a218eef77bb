// Runs a routine on one tile at a time.
#ifndef TERCEL_DEVICE_CPU_EVALUATOR_H
#define TERCEL_DEVICE_CPU_EVALUATOR_H

#include "device/cpu/index.h"

enum { MAX_AXES = 2 * MAX_RANK + 1 };

typedef union Slot {
  Index index;
  Value value;
} Slot;

typedef struct Evaluator {
  const Routine *routine;
  const Run *run;
  char *registers;
  Slot *slots;             // what each instruction gave
  int64_t point[MAX_AXES]; // the first element of the tile
  Extent extent;
  bool starts_rows; // no earlier tile of this pass has added to the reductions
  bool storing;     // this pass has the stores
  Tile result;      // of a product
} Evaluator;

size_t evaluator_scratch_bytes(const Routine *routine); // a multiple of 64
Evaluator evaluator_start(const Routine *routine, const Run *run, void *scratch);
void evaluator_run(Evaluator *evaluator, const Pass *pass);
// Runs the whole routine over a block of results, at most TILE_ELEMENTS wide, that starts at evaluator->point.
void evaluator_finish(Evaluator *evaluator, Tile result);

#endif
