// Orders the loop axes of a map or scatter, and coalesces neighbouring axes that every access walks as one. A last axis
// that repeats its data is split instead, and so are the axes of a permutation.
#include "plan/planner.h"

enum { SHORTEST_RUN = 8 }; // along the last axis

Axis axis_new(Planner *planner, Dim extent) { return (Axis){dim_index(planner->graph->dims, extent), extent}; }

static void append_axis(const FusionGroup *group, int axis, Body *body) {
  body->row_axes |= (group->row_axes >> axis & 1U) << body->axis_count;
  body->axes[body->axis_count++] = group->axes[axis];
}

void axes_arrange(const FusionGroup *group, Body *body) {
  // A scatter's loop order decides which of several updates comes last.
  bool is_scatter = group->root->prim == PRIM_SCATTER && group->computes_root;
  AxisOrder layout = is_scatter ? axis_order_row_major() : group->destination->layout;
  int order[MAX_RANK], count = 0;
  for (int i = 0; i < group->root_at.rank; i++)
    for (int axis = 0; axis < group->axis_count; axis++)
      if (group->root_axis[axis] == layout.axes[i]) order[count++] = axis;

  int before_row = group->row_is_strided && count ? count - 1 : count;
  for (int i = 0; i < before_row; i++) append_axis(group, order[i], body);
  for (int axis = count; axis < group->axis_count; axis++) append_axis(group, group->added_order[axis - count], body);
  for (int i = before_row; i < count; i++) append_axis(group, order[i], body);
}

static bool walks_as_one(Dim index, Axis outer, Axis inner) {
  Dim outer_stride, inner_stride;
  return dim_split_linear(index, outer.variable, &outer_stride, &index) &&
         dim_split_linear(index, inner.variable, &inner_stride, &index) &&
         dim_same(outer_stride, dim_mul(inner_stride, inner.extent));
}

static bool can_merge(const Body *body, int outer, int inner) {
  if ((body->row_axes >> outer & 1U) != (body->row_axes >> inner & 1U)) return false;
  for (int i = 0; i < body->exprs.count; i++)
    if (!walks_as_one(body->exprs.items[i]->index, body->axes[outer], body->axes[inner])) return false;
  for (int i = 0; i < body->stores.count; i++)
    if (!walks_as_one(body->stores.items[i].index, body->axes[outer], body->axes[inner])) return false;
  return true;
}

// The merged axis takes the place of the inner one.
static void merge(Planner *planner, Body *body, int outer, int inner) {
  Axis merged = axis_new(planner, dim_mul(body->axes[outer].extent, body->axes[inner].extent));
  Dim from[] = {body->axes[outer].variable, body->axes[inner].variable}, to[] = {dim_const(0), merged.variable};
  for (int i = 0; i < body->exprs.count; i++)
    body->exprs.items[i]->index = dim_substitute(body->exprs.items[i]->index, 2, from, to);
  for (int i = 0; i < body->stores.count; i++)
    body->stores.items[i].index = dim_substitute(body->stores.items[i].index, 2, from, to);
  body->axes[inner] = merged;
  body->axis_count--;
  for (int axis = outer; axis < body->axis_count; axis++) body->axes[axis] = body->axes[axis + 1];
  unsigned kept = (1U << outer) - 1;
  body->row_axes = (body->row_axes & kept) | (body->row_axes >> 1 & ~kept);
}

void axes_merge(Planner *planner, Body *body) {
  for (int outer = body->axis_count - 2; outer >= 0; outer--)
    if (can_merge(body, outer, outer + 1)) merge(planner, body, outer, outer + 1);
  // The columns of a strided row may have several axes, such as the groups and their channels in a norm.
  bool is_strided = body->row_axes && !(body->row_axes >> (body->axis_count - 1) & 1U);
  for (int outer = body->axis_count - 3; is_strided && outer >= 0; outer--)
    if (can_merge(body, outer, body->axis_count - 1)) merge(planner, body, outer, body->axis_count - 1);
  if (!body->axis_count) body->axes[body->axis_count++] = axis_new(planner, dim_const(1));
}

static Dim with_last_axis(const Body *body, Dim index, Dim position) {
  return dim_substitute(index, 1, &body->axes[body->axis_count - 1].variable, &position);
}

// Whether the body reads data along its last axis, and the same in each of its repeats.
static bool repeats_data(const Body *body, Dim position, Dim repeat) {
  bool reads_along = false;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || load->buffer->kind == BUFFER_WEIGHT) continue;
    if (dim_uses(with_last_axis(body, load->index, position), repeat)) return false;
    reads_along |= dim_uses(load->index, body->axes[body->axis_count - 1].variable);
  }
  return reads_along;
}

void body_split_axis(Body *body, int axis, Axis outer, Axis inner) {
  Dim variable = body->axes[axis].variable, position = dim_add(dim_mul(outer.variable, inner.extent), inner.variable);
  for (int i = 0; i < body->exprs.count; i++)
    body->exprs.items[i]->index = dim_substitute(body->exprs.items[i]->index, 1, &variable, &position);
  for (int i = 0; i < body->stores.count; i++)
    body->stores.items[i].index = dim_substitute(body->stores.items[i].index, 1, &variable, &position);
  for (int later = body->axis_count++; later > axis; later--) body->axes[later] = body->axes[later - 1];
  body->axes[axis] = outer;
  body->axes[axis + 1] = inner;
}

static void split_repeats(Planner *planner, Body *body) {
  Dim extent = body->axes[body->axis_count - 1].extent;
  if (!dim_is_const(extent) || body->axis_count == COUNT_OF(body->axes)) return;
  for (int64_t count = MAX_REPEATS; count > 1; count--) {
    if (!extent.constant || extent.constant % (count * SHORTEST_RUN)) continue;
    Axis repeat = axis_new(planner, dim_const(count)), run = axis_new(planner, dim_const(extent.constant / count));
    Dim position = dim_add(dim_mul(repeat.variable, run.extent), run.variable);
    if (!repeats_data(body, position, repeat.variable)) continue;
    body_split_axis(body, body->axis_count - 1, repeat, run);
    return;
  }
}

// A constant that divides both the axis and, in the index, its variable; or 0.
static int64_t divisor_of(Dim index, Axis axis) {
  for (int i = 0; index.sum && i < index.sum->count; i++) {
    const DimAtom *atom = index.sum->terms[i].product->atoms[0];
    if (atom->kind == ATOM_DIV && dim_same(atom->a, axis.variable) && dim_is_const(atom->b) &&
        dim_proves_multiple(axis.extent, atom->b.constant))
      return atom->b.constant;
  }
  return 0;
}

// A copy into windows or patches becomes linear in its axes. It can then be inverted, and join the step before it.
static void split_permutation(Planner *planner, Body *body) {
  const Expr *load = body->exprs.items[0];
  if (body->exprs.count > 1 || load->kind != EXPR_LOAD || load->buffer->kind != BUFFER_TEMPORARY) return;
  for (int axis = 0; axis < body->axis_count && body->axis_count < COUNT_OF(body->axes);) {
    int64_t inner = divisor_of(load->index, body->axes[axis]);
    if (inner && (axis + 1 < body->axis_count || inner % SHORTEST_RUN == 0)) {
      Axis outer = axis_new(planner, dim_div(body->axes[axis].extent, dim_const(inner)));
      body_split_axis(body, axis, outer, axis_new(planner, dim_const(inner)));
    } else {
      axis++;
    }
  }
}

void axes_split(Planner *planner, Body *body) {
  if (body->row_axes) return;
  split_repeats(planner, body);
  split_permutation(planner, body);
}
