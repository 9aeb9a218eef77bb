// Scatters with a reduction. Atomics would combine in any order, so these apply the updates of each element in theirs.
// A line is all the updates that might collide with each other.
#include "kernels/core/space.h"

enum { THREADS = 128, LONGEST_TILE = 256, SHORTEST_TILED_LINE = 16, MOST_TILED_LINES_PER_SM = 32, SCAN_UNROLL = 32 };

// The axes along which updates cannot collide: those that step through the target at strides that do not overlap.
static unsigned disjoint_axes(const Body *body, Dim index) {
  unsigned axes = 0;
  Dim reach = dim_const(1);
  for (int axis = body->axis_count - 1; axis >= 0; axis--) {
    Dim stride, rest;
    if (!dim_uses(index, body->axes[axis].variable)) continue;
    if (!dim_split_linear(index, body->axes[axis].variable, &stride, &rest) || dim_has_index(stride)) return 0;
    if (!dim_decide_le(reach, stride)) return 0;
    reach = dim_mul(stride, body->axes[axis].extent);
    axes |= 1U << axis;
  }
  return axes;
}

// A thread walks a whole line, and applies the updates of the elements that it owns.
static void combine_by_owners(Gen *gen, Space parallel, Space serial) {
  const Body *body = &gen->step->body;
  const Store *store = &body->stores.items[0];
  int64_t wanted = (int64_t)gen->target->sm_count * THREADS / dim_hint(parallel.size);
  // An odd number spreads targets at power-of-two strides evenly.
  int64_t owners = MIN(wanted, dim_hint(serial.size) / 2) | 1;

  KirBuilder *k = gen_begin(gen, "scatter_combine", THREADS);
  gen_grid(gen, dim_ceil_div(parallel.size, dim_const(THREADS)), dim_const(owners), dim_const(1));
  Evaluator *evaluator = evaluator_create(gen, body, 1);
  Val position = k_add(k, k_times(k, k_group(k, 0), THREADS), k_thread(k));
  gen_await_inputs(gen);
  k_if(k, gen_below(gen, position, parallel.size, 0));
  Point point = {0};
  space_locate(gen, &parallel, position, 1, &point);
  space_locate(gen, &serial, k_for(k, k_int(k, 0), gen_size(gen, serial.size), k_int(k, 1)), 1, &point);
  Val index = evaluator_store_index(evaluator, &point, store);
  k_if(k, k_binary(k, KIR_EQ, k_modulo(k, index, owners), k_group(k, 1)));
  DType type = store->buffer->type;
  KirAddress address = gen_element_to_write(gen, store->buffer, index);
  Val update = evaluator_value(evaluator, &point, store->value).at[0];
  Val combined = element_combine(k, store->combine, type, element_load(k, type, address, 0), update);
  elements_store(k, type, address, 1, &combined, 0);
  k_end(k);
  k_end(k);
  k_end(k);
}

typedef struct PendingUpdate {
  Var index, value; // the index is -1 past the end of the line
} PendingUpdate;

static void fetch_update(Gen *gen, const Space *serial, Point point, Val position, PendingUpdate update) {
  KirBuilder *k = gen->k;
  const Store *store = &gen->step->body.stores.items[0];
  Evaluator *evaluator = evaluator_create(gen, &gen->step->body, 1);
  space_locate(gen, serial, position, 0, &point);
  Val is_inside = gen_below(gen, position, serial->size, 0);
  k_set(k, update.index, k_select(k, is_inside, evaluator_store_index(evaluator, &point, store), k_int(k, -1)));
  k_set(k, update.value, evaluator_value(evaluator, &point, store->value).at[0]);
}

// Combines the total with each update of the tile in shared memory that has this index.
static void scan_tile(Gen *gen, const int bytes[2], int tile, Val index, Var total) {
  KirBuilder *k = gen->k;
  const Store *store = &gen->step->body.stores.items[0];
  DType type = store->buffer->type, types[] = {DT_I32, register_dtype(type)};
  Val first = k_for(k, k_int(k, 0), k_int(k, tile), k_int(k, SCAN_UNROLL)), words[2] = {0}, entry[2];
  for (int i = 0; i < SCAN_UNROLL; i++) {
    for (int part = 0; part < 2; part++) {
      int size = dtype_size(types[part]), run = VECTOR_BYTES / size;
      if (i % run == 0)
        words[part] =
            elements_load(k, types[part], (KirAddress){KIR_SHARED, first, size, bytes[part] + i * size}, run, 0);
      entry[part] = element_unpack(k, types[part], words[part], i % run);
    }
    Val before = k_get(k, total), after = element_combine(k, store->combine, type, before, entry[1]);
    k_set(k, total, k_select(k, k_binary(k, KIR_EQ, entry[0], index), after, before));
  }
  k_end(k);
}

// With few lines, a group takes one, a tile at a time. Each thread has one update, and works out what the whole tile
// makes of that element, so threads that collide store the same value.
static void combine_in_tiles(Gen *gen, Space parallel, Space serial) {
  Buffer *target = gen->step->body.stores.items[0].buffer;
  DType held = register_dtype(target->type);
  int tile = (int)MIN(round_up(typical_size(serial.size), WARP_SIZE), LONGEST_TILE);
  KirBuilder *k = gen_begin(gen, "scatter_combine_tiles", tile);
  gen_grid(gen, parallel.size, dim_const(1), dim_const(1));
  int bytes[] = {k_shared(k, tile * 4, VECTOR_BYTES), k_shared(k, tile * dtype_size(held), VECTOR_BYTES)};
  PendingUpdate next = {k_variables(k, KIR_I32, 1), k_variables(k, register_type(held), 1)};
  Var total = k_variables(k, register_type(held), 1);
  Val thread = k_thread(k);
  Point line = {0};
  space_locate(gen, &parallel, k_group(k, 0), 1, &line);
  gen_await_inputs(gen);
  fetch_update(gen, &serial, line, thread, next);

  Val start = k_for(k, k_int(k, 0), gen_size(gen, serial.size), k_int(k, tile));
  Val index = k_get(k, next.index), value = k_get(k, next.value), is_inside = k_with(k, KIR_NE, index, -1);
  elements_store(k, DT_I32, (KirAddress){KIR_SHARED, thread, 4, bytes[0]}, 1, &index, 0);
  elements_store(k, held, (KirAddress){KIR_SHARED, thread, dtype_size(held), bytes[1]}, 1, &value, 0);
  k_do(k, KIR_BARRIER);
  KirAddress address = gen_element_to_write(gen, target, index);
  k_set(k, total, element_load(k, target->type, address, is_inside));
  fetch_update(gen, &serial, line, k_plus(k, k_add(k, start, thread), tile), next);
  scan_tile(gen, bytes, tile, index, total);
  k_do(k, KIR_BARRIER);
  elements_store(k, target->type, address, 1, (Val[]){k_get(k, total)}, is_inside);
  k_end(k);
}

void generate_combining_scatter(Gen *gen) {
  const Body *body = &gen->step->body;
  unsigned disjoint = disjoint_axes(body, body->stores.items[0].index);
  Space parallel = space_of(body, disjoint, 1), serial = space_of(body, ~disjoint, 1);
  bool takes_tiles = !gen->target->is_portable && dim_hint(serial.size) >= SHORTEST_TILED_LINE &&
                     dim_prefer_le(parallel.size, dim_const((int64_t)gen->target->sm_count * MOST_TILED_LINES_PER_SM));
  (takes_tiles ? combine_in_tiles : combine_by_owners)(gen, parallel, serial);
}
