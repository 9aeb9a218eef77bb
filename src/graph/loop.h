// Builds loops. A loop's body lies in the same graph as the rest: it consists of the nodes that depend on a
// carried value. Passes therefore need not know of loops, and whatever is loop-invariant is hoisted by construction.
#ifndef TERCEL_GRAPH_LOOP_H
#define TERCEL_GRAPH_LOOP_H

#include "graph/graph.h"

typedef struct CarriedSlot {
  Node *value; // at the start of a trip
  Node *next;  // at its end
} CarriedSlot;

// A loop of no trips or of one gets no region: its body is built once, on the initial values.
typedef struct LoopBuilder {
  Dim trips;
  bool is_empty;
  const LoopRegion *region; // of the body; the enclosing one if the loop needs none
  Node *counter;            // int32, rank 0: the number of the trip
  CarriedSlot condition;    // of a conditional region
  LIST(CarriedSlot) slots;
  Node *node; // the PRIM_LOOP, once a result has been taken
} LoopBuilder;

// `outer` is the region whose body holds the loop, or NULL. Fails if there are more than INT32_MAX trips.
LoopBuilder *loop_begin(Graph *graph, const LoopRegion *outer, Dim trips);
// Lowers the trip count, once the body shows where it ends. Only before any use of a position.
void loop_shorten(LoopBuilder *loop, Dim trips);
// Makes a loop that has a region take a trip only while a condition holds: `first`, and then each trip's `next`.
void loop_set_condition(LoopBuilder *loop, Node *first, Node *next);
// A loop of one trip, which is taken only if the condition holds.
LoopBuilder *loop_begin_branch(const LoopRegion *outer, Node *condition);
// Adds a carried value, and returns its slot. It keeps its value unless loop_update says otherwise.
int loop_carry(LoopBuilder *loop, Node *initial);
static inline Node *loop_value(const LoopBuilder *loop, int slot) { return loop->slots.items[slot].value; }
void loop_update(LoopBuilder *loop, int slot, Node *next); // of the same type and shape
// The trip's position along a sequence, which it walks from either end.
Node *loop_position(const LoopBuilder *loop, bool is_reversed);
// The region whose position the index is, forwards or reversed, or NULL.
const LoopRegion *loop_of_position(const Node *index);
// The slice of `x` at that position of `axis`, without the axis.
Node *loop_slice(const LoopBuilder *loop, Node *x, int axis, bool is_reversed);
// Adds a scan output: a slot whose result holds each trip's `value` at its position of a new first axis.
int loop_stack(LoopBuilder *loop, Node *value, bool is_reversed);
// The slot's value after the last trip. The first call ends the body.
Node *loop_result(LoopBuilder *loop, int slot);
Node *loop_trips_taken(LoopBuilder *loop); // int32; it ends the body too
// A PRIM_CARRIED, PRIM_LOOP or PRIM_RESULT on other inputs, which give it another shape.
Node *loop_node_resized(const Node *node, Node *const *inputs, Shape shape);

#endif
