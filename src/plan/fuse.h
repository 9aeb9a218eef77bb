// Declarations shared by the files of the fusion phase.
#ifndef TERCEL_PLAN_FUSE_H
#define TERCEL_PLAN_FUSE_H

#include "plan/planner.h"

enum { MAX_REQUESTS = 128, MAX_INLINE_PARTS = 8 };

// How a node reads one of its inputs.
typedef enum InputUse {
  USE_ONE_TO_ONE, // each element once, as a map, reshape or transpose does
  USE_REINDEXED,  // at computed coordinates, as a broadcast, slice or reduction does
  USE_IRREGULAR,  // under a mask, or at coordinates that come from data
} InputUse;

// requests.c
FusionGroup *group_over(Planner *planner, Node *root, const Shape *shape);
ElementRequest root_request(FusionGroup *group);
void add_request(Planner *planner, ElementRequest request);
void request_input(Planner *planner, const ElementRequest *user, const Node *input, Shape at, InputUse use);
void request_indexed(Planner *planner, const ElementRequest *request, const Node *node);
// Requests the input elements that computing the node inside the request's group needs.
void request_inputs(Planner *planner, const ElementRequest *request, NodeState *state);

// recompute.c
// Whether computing the node `requested` times over, inside the groups that request it, costs less than storing it.
bool recomputing_is_cheaper(const Planner *planner, const NodeState *state, double requested);

// Whether selecting among the parts, which computes all of them for each element, costs more than a step for each.
bool concat_has_heavy_parts(const Planner *planner, const Node *concat);

// fusibility.c
// Whether every part of the concat is a literal or the result of a GEMM without an epilogue.
bool concatenates_gemms(const Node *concat);
// Whether the node can and should be computed inside the groups that request it. If so, reserves what it needs of them:
// their row axes, or their anchor.
bool try_to_fuse(Planner *planner, NodeState *state);
// Whether the reduction is short enough to be unrolled into element-wise operations.
bool is_small_window(const Planner *planner, const Node *reduce);
// Adds the reduced axes to the group's loops, as its row axes.
void add_row_axes(Planner *planner, FusionGroup *group, const Node *reduce);

#endif
