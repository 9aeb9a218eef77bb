// What the files of the fusing phase share.
#ifndef TERCEL_PLAN_FUSE_H
#define TERCEL_PLAN_FUSE_H

#include "plan/planner.h"

enum { MAX_REQUESTS = 128, MAX_INLINE_PARTS = 8 };

typedef enum Link { LINK_DIRECT, LINK_INDIRECT, LINK_IRREGULAR } Link;

// requests.c
Group *group_over(Planner *planner, Node *root, const Shape *shape);
Request root_request(Group *group);
void add_request(Planner *planner, Request request);
void request_input(Planner *planner, const Request *user, const Node *input, Shape at, Link link);
void request_indexed(Planner *planner, const Request *request, const Node *node);
// Asks for what computing the node inside the request's group takes.
void request_inputs(Planner *planner, const Request *request, NodeState *state);

// admit.c
// Whether the node can be computed inside the groups that ask for it. If so, claims what it needs of them.
// Whether it is a concat of nothing but the plain results of products, and fills.
bool joins_products(const Node *concat);
bool admit(Planner *planner, NodeState *state);
bool is_small_window(const Planner *planner, const Node *reduce);
void add_row_axes(Planner *planner, Group *group, const Node *reduce);

#endif
