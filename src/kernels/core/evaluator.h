// Generates the code of a body (a fused element-wise expression) for a vector: `width` adjacent points along the body's
// last axis. Loads are cached, so issuing them early with evaluator_preload hides their latency.
#ifndef TERCEL_KERNELS_CORE_EVALUATOR_H
#define TERCEL_KERNELS_CORE_EVALUATOR_H

#include "kernels/core/element.h"
#include "kernels/core/gen.h"

// One value for each element of a vector.
typedef struct ValVector {
  Val at[MAX_VECTOR_WIDTH];
} ValVector;

// The coordinates of one vector in a body's iteration space.
typedef struct Point {
  Val at[2 * MAX_RANK];     // along the last axis it counts vectors
  Val inside[2 * MAX_RANK]; // masks: whether that coordinate is in range
  ValVector result;         // for EXPR_ACCUMULATOR
  ValVector partners[3];    // the same where its index is 1, 2 or 3
  Val moments[2];           // the same from GIVEN_INVERSE_DEVIATION on
  const Expr *given;        // or NULL: a load whose values the caller has put in `result`
  int cross_element;        // the element along the cross axis, where `at` counts vectors too
} Point;

typedef struct Evaluator Evaluator;

typedef enum Preload { PRELOAD_WEIGHTS, PRELOAD_ALL } Preload;

// The widest vector, up to `limit`, that provably divides the last axis.
int body_vector_width(const Body *body, int limit);
// The width at which the narrowest buffer that the body accesses is read or written in 16-byte vectors.
int body_natural_width(const Body *body);
// By what factor an odd or open last axis has lowered that width. A thread then takes more points, which keeps as many
// bytes in flight.
int body_narrowing(const Body *body);

Evaluator *evaluator_create(Gen *gen, const Body *body, int width);
// The same where `width` need not divide the last axis. Elements past its end get any value, so it cannot store.
Evaluator *evaluator_create_ragged(Gen *gen, const Body *body, int width);
// For transposes and sliding windows, a thread also takes `cross_width` adjacent points along a second axis. Points
// that differ only in `cross_element` then share their loads.
Evaluator *evaluator_create_crossed(Gen *gen, const Body *body, int width, int cross_axis, int cross_width);
// The same where those points are `step` apart and may start anywhere. `at` then holds the first one's coordinate.
Evaluator *evaluator_create_strided(Gen *gen, const Body *body, int width, int cross_axis, int cross_width, int step);
// For the vectors of peeled rows. `at` holds the first element's coordinate, where the index `lead` must be aligned.
Evaluator *evaluator_create_peeled(Gen *gen, const Body *body, int width, Dim lead);
Dim evaluator_extent(const Evaluator *evaluator, int axis); // of Point.at
ValVector evaluator_value(Evaluator *evaluator, const Point *point, const Expr *expr);
void evaluator_set_reduced(Evaluator *evaluator, const Expr *reduce, ValVector value);
// Issues the loads that depend on no accumulator or reduction.
void evaluator_preload(Evaluator *evaluator, const Point *point, Preload which);
void evaluator_store(Evaluator *evaluator, const Point *point, const Store *store, Val mask);
// Brings into L2 what the point loads of tensors as large as the result, such as a residual.
void evaluator_prefetch(Evaluator *e, const Point *point);
Val evaluator_store_index(Evaluator *evaluator, const Point *point, const Store *store); // of the first element

// Loads cached inside a loop or branch must be forgotten at its end: take a mark before it, and pass that afterwards.
int evaluator_mark(const Evaluator *evaluator);
void evaluator_forget(Evaluator *evaluator, int mark);

#endif
