// Generates a body's expressions for a vector of lanes: adjacent points along its last axis.
// Loads are remembered, so asking for them early (evaluator_preload) hides their latency.
#ifndef TERCEL_KERNELS_CORE_EVALUATOR_H
#define TERCEL_KERNELS_CORE_EVALUATOR_H

#include "kernels/core/element.h"
#include "kernels/core/gen.h"

typedef struct ValVector {
  Val at[MAX_VECTOR_WIDTH];
} ValVector;

typedef struct Point {
  Val at[2 * MAX_RANK];     // along the last axis it counts vectors
  Val inside[2 * MAX_RANK]; // masks: whether that coordinate is in range
  ValVector result;         // for EXPR_ACCUMULATOR
  int crossing;             // the lane along a cross axis, where `at` counts vectors too
} Point;

typedef struct Evaluator Evaluator;

typedef enum Preload { PRELOAD_WEIGHTS, PRELOAD_ALL } Preload;

// The most lanes, up to `limit`, that provably divide the last axis.
int body_vector_width(const Body *body, int limit);
// The lanes that make 16 bytes of the narrowest buffer that the body walks.
int body_natural_width(const Body *body);

Evaluator *evaluator_create(Gen *gen, const Body *body, int lanes);
// For bodies that read across their last axis: points that differ only in `crossing` then share vector loads.
Evaluator *evaluator_create_crossed(Gen *gen, const Body *body, int lanes, int cross_axis, int cross_lanes);
Dim evaluator_extent(const Evaluator *evaluator, int axis); // of Point.at
ValVector evaluator_value(Evaluator *evaluator, const Point *point, const Expr *expr);
void evaluator_set_reduced(Evaluator *evaluator, const Expr *reduce, ValVector value);
// Issues the loads that need no product or reduction.
void evaluator_preload(Evaluator *evaluator, const Point *point, Preload which);
void evaluator_store(Evaluator *evaluator, const Point *point, const Store *store, Val mask);
Val evaluator_store_index(Evaluator *evaluator, const Point *point, const Store *store); // of the first lane

// What is loaded inside a loop or branch must be forgotten at its end.
int evaluator_mark(const Evaluator *evaluator);
void evaluator_forget(Evaluator *evaluator, int mark);

#endif
