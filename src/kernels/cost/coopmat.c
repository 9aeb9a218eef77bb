// What a tiling on cooperative matrices is expected to cost, in nanoseconds.
//
// The constants are a least-squares fit to kernel times inside real models on Hopper cards, per multiprocessor.
#include <math.h>

#include "kernels/primitives/coopmat.h"

enum { OTHER_REGISTERS = 72, BUSY_SUBGROUPS = 4 };

static double turns_of_a_unit(const Product *product, const Tiling *t) {
  return ceil((double)(tiling_tile_count(product, t) * t->split) / product->gen->target->units);
}

static double epilogue_loads(const Body *body) {
  int loads = 0;
  for (int i = 0; i < body->exprs.count; i++)
    loads += body->exprs.items[i]->kind == EXPR_LOAD && body->exprs.items[i]->buffer->kind != BUFFER_WEIGHT;
  return loads;
}

static double resident_groups(const Product *product, const Tiling *t, double registers) {
  double by_registers = UNIT_REGISTERS / (MIN(registers, MAX_THREAD_REGISTERS) * subgroup_loop_threads(product, t));
  return MAX(1,
             floor(MIN(by_registers, (double)product->gen->target->unit_shared_bytes / subgroup_loop_shared_bytes(t))));
}

static double slab_time(const Product *product, const Tiling *t, double subgroups) {
  int down = t->team ? 2 : t->down, across = t->team ? t->team / 2 : t->across;
  double products = t->rows * t->columns * product->slab_depth / 2160.0 * MAX(1, BUSY_SUBGROUPS / subgroups);
  double shared = (t->rows * (across + 1) + t->columns * (down + 1)) * SLAB_BYTES / 215.0;
  return tiling_overlap(products, shared, (t->rows + t->columns) * SLAB_BYTES / 148.0);
}

// The work of a unit's groups adds up, while the waiting of those that are resident together overlaps.
static double subgroup_loop_cost(const Product *product, const Tiling *t) {
  const Body *body = &product->step->body;
  double threads = subgroup_loop_threads(product, t), area = t->rows * t->columns, turns = turns_of_a_unit(product, t);
  double rounds = (double)ceil_div(dim_hint(product_slabs(product, t->loop)), (int64_t)t->split * t->stages);
  double loads = t->stages * (t->rows + t->columns) * SLAB_PIECES / threads;
  double ahead = (double)subgroup_loop_depth(product, t) / t->stages;
  double registers = area * t->slices / threads + 4 * loads * MIN(ahead, rounds) + OTHER_REGISTERS;
  double resident = resident_groups(product, t, registers);
  double subgroups = MIN(turns, resident) * threads / product->gen->target->subgroup_size;
  double work = rounds * t->stages * slab_time(product, t, subgroups) +
                area * (body->exprs.count / 95.0 + (t->slices + epilogue_loads(body)) / 21);
  double waiting =
      rounds * (15 * loads + 25) + ceil(rounds / ahead) * 47 + area * (body->exprs.count + 3 * t->slices) / threads;
  double meeting = t->split > 1 ? 1180 + t->split * area / 9 : 0;
  return (turns * work + ceil(turns / resident) * waiting + meeting) * (t->team ? 1.04 : 1);
}

// The driver's pipeline drains at the end of each unrolled pass.
static double group_loop_cost(const Product *product, const Tiling *t) {
  const Body *body = &product->step->body;
  int threads = t->team * SUBGROUP, depth = t->stages * GROUP_STEP_DEPTH;
  double area = t->rows * t->columns, turns = turns_of_a_unit(product, t);
  double steps = (double)ceil_div(dim_hint(product->depth), depth);
  double step = depth * (area / 1700 + (t->rows + t->columns) / 82.0) * (product_packed_bits(product) ? 1.2 : 1);
  double work = steps * step + area * (body->exprs.count + 4 + 8 * epilogue_loads(body)) / 47;
  double resident = (area / threads >= 128 ? 256.0 : 512.0) / threads;
  double draining = ceil(turns / resident) * ceil(steps / group_loop_unrolling(product, t)) * 1650;
  bool is_clipped = !dim_proves_multiple(product->rows, t->rows) ||
                    !dim_proves_multiple(product->columns, t->columns) || !dim_proves_multiple(product->depth, depth);
  return (turns * work + draining) * (is_clipped ? 1.33 : 1);
}

double matrix_tiling_cost(const Product *product, const Tiling *tiling) {
  return (tiling->loop == LOOP_GROUP ? group_loop_cost : subgroup_loop_cost)(product, tiling);
}
