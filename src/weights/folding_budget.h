// Bounds the work of folding constants, so that a small file cannot keep a compilation busy for hours.
#ifndef TERCEL_WEIGHTS_FOLDING_BUDGET_H
#define TERCEL_WEIGHTS_FOLDING_BUDGET_H

#include "graph/graph.h"

// Of one compilation. Start one with (FoldingBudget){.arena = arena}.
typedef struct FoldingBudget {
  Arena *arena;
  Table sources; // the data that has been counted in `source_bytes`
  double source_bytes, work;
} FoldingBudget;

void folding_budget_charge(FoldingBudget *budget, Node *recipe); // fails if it is spent

#endif
