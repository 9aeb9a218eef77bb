// Runs a tile program on one tile at a time.
#ifndef TERCEL_DEVICE_CPU_EVALUATOR_H
#define TERCEL_DEVICE_CPU_EVALUATOR_H

#include "device/cpu/index.h"

enum { MAX_AXES = 2 * MAX_RANK + 1 };

// A load that its window carries out.
typedef struct WindowTap {
  int64_t base, row_stride;
  TileBox inside;
  float weight;
} WindowTap;

typedef union InstructionResult {
  WindowTap tap;
  Index index;
  TileOperand value;
} InstructionResult;

typedef struct TileEvaluator {
  const TileProgram *program;
  const CpuRun *run;
  char *registers;
  InstructionResult *slots; // what each instruction gave
  int64_t point[MAX_AXES];  // the first element of the tile
  Extent extent;
  bool takes_passes; // the rows exceed a tile
  bool starts_rows;  // no earlier tile of this pass has added to the reductions
  bool storing;      // this pass has the stores
  CpuTile result;    // a GEMM's accumulators
} TileEvaluator;

size_t evaluator_scratch_bytes(const TileProgram *program); // a multiple of 64
TileEvaluator evaluator_start(const TileProgram *program, const CpuRun *run, void *scratch);
// `moved` has the axes along which the tile lies elsewhere than the last one of the same pass, or FIRST_TILE.
void evaluator_run(TileEvaluator *evaluator, const Pass *pass, unsigned moved);
// Runs the whole program over a block of results, at most TILE_ELEMENTS wide, that starts at evaluator->point.
void evaluator_finish(TileEvaluator *evaluator, CpuTile result);

#endif
