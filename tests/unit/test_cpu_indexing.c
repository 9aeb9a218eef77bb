// Views, reductions, gathers, scatters, scans and sorts on the CPU against plain loops.
#include "rigs/cpu_rig.h"

static const int64_t BOXES[][3] = {{3, 70, 45}, {2, 3, 2500}, {300, 20, 3}, {5, 1, 17}};
static const DType WIDTHS[] = {DT_F32, DT_I8, DT_F16, DT_I64};

static double number_at(DType type, const void *elements, int64_t index) {
  Scalar value = scalar_load(type, elements, index);
  return dtype_is_float(type) ? value.real : (double)value.integer;
}

// Follows views down to an input, one element at a time.
static double element_of(const Rig *rig, const Node *node, Shape at) {
  for (; node->prim == PRIM_VIEW; node = node->inputs[0]) {
    at = view_source_at(node, &at);
    for (int axis = 0; axis < at.rank; axis++)
      if (at.dims[axis].constant < 0 || at.dims[axis].constant >= node->inputs[0]->shape.dims[axis].constant) return 7;
  }
  return number_at(node->type, rig_data(rig, node), shape_flatten(&node->shape, &at).constant);
}

static void expect_view(Rig *rig, Node *view) {
  const void *found = rig_evaluate(rig, view);
  for (int64_t i = 0; i < element_count(view->shape); i++) {
    double wanted = element_of(rig, view, shape_unflatten(&view->shape, dim_const(i)));
    expect_near(rig, number_at(view->type, found, i), wanted, 0, i);
  }
}

static void check_views(Rig *rig) {
  for (int i = 0; i < COUNT_OF(BOXES) * COUNT_OF(WIDTHS); i++) {
    const int64_t *box = BOXES[i % COUNT_OF(BOXES)];
    Node *x = rig_tensor(rig, WIDTHS[i / COUNT_OF(BOXES)], shape_of_ints(3, box), 1, false);
    Node *fill = g_number(rig->graph, x->type, 7);
    for (int axis = 0; axis < 3; axis++) {
      Node *moved = g_move_axis(x, axis, (axis + 1) % 3), *padded = g_pad(x, axis, dim_const(2), dim_const(9), fill);
      expect_view(rig, moved);
      expect_view(rig, g_move_axis(g_reshape(moved, SIZES(box[2], box[0], box[1])), 2, 1));
      expect_view(rig, g_reshape(padded, SHAPE(shape_count(&padded->shape))));
      expect_view(rig, g_pad(padded, (axis + 1) % 3, dim_const(1), dim_const(1), fill));
      expect_view(rig, g_slice(x, axis, dim_const(box[axis] - 1), dim_const((box[axis] + 1) / 2), -2));
      Shape clamped = graph_axes(rig->graph, 3);
      clamped.dims[axis] = dim_min(dim_max(dim_plus(clamped.dims[axis], -2), dim_const(0)), dim_const(box[axis] - 1));
      expect_view(rig, g_view(x, padded->shape, clamped));
    }
  }
}

static int64_t reduced_position(const int64_t *box, unsigned axes, int64_t position) {
  int64_t at[] = {position / box[2] / box[1], position / box[2] % box[1], position % box[2]}, reduced = 0;
  for (int axis = 0; axis < 3; axis++)
    if (!(axes >> axis & 1U)) reduced = reduced * box[axis] + at[axis];
  return reduced;
}

// x - max(x) and its sum: a reduction that depends on another, with stores for each element and for each row.
static void expect_reductions(Rig *rig, DType type, const int64_t *box, unsigned axes) {
  Node *x =
      g_mul(rig_tensor(rig, type, shape_of_ints(3, box), 1, false), rig_tensor(rig, type, SIZES(box[2]), 1, false));
  Node *below = g_sub(x, g_reduce(MAP_MAX, x, axes)), *sums = g_reduce(MAP_ADD, below, axes);
  const void *data = rig_evaluate(rig, x), *found_sums = rig_evaluate(rig, sums);
  const void *found = rig_evaluate(rig, g_sub(below, sums));
  int64_t count = element_count(x->shape), rows = element_count(sums->shape);
  double *peaks = NEW(rig->arena, double, rows), *totals = NEW(rig->arena, double, rows);
  for (int64_t row = 0; row < rows; row++) peaks[row] = -INFINITY;
  for (int pass = 0; pass < 3; pass++) {
    for (int64_t i = 0; i < count; i++) {
      int64_t row = reduced_position(box, axes, i);
      double value = number_at(type, data, i);
      if (pass == 0) peaks[row] = fmax(peaks[row], value);
      if (pass == 1) totals[row] += value - peaks[row];
      if (pass == 2) expect_near(rig, number_at(type, found, i), value - peaks[row] - totals[row], 0, i);
    }
  }
  for (int64_t row = 0; row < rows; row++) expect_near(rig, number_at(type, found_sums, row), totals[row], 0, row);
}

static void check_reductions(Rig *rig) {
  static const DType TYPES[] = {DT_F32, DT_I32, DT_F64};
  for (int i = 0; i < COUNT_OF(BOXES) * COUNT_OF(TYPES); i++)
    for (unsigned axes = 1; axes < 8; axes++)
      expect_reductions(rig, TYPES[i / COUNT_OF(BOXES)], BOXES[i % COUNT_OF(BOXES)], axes);
}

// Windows of 3 by 4 and of 1 by 12 taps over planes with a border, whose widths leave a part of a vector or exceed a
// tile.
static void check_windows(Rig *rig) {
  static const int64_t WIDTHS_OF_PLANES[] = {5, 19, 70, 2300};
  for (int i = 0; i < 8 * COUNT_OF(WIDTHS_OF_PLANES); i++) {
    int64_t width = WIDTHS_OF_PLANES[i / 8], height = i / 4 % 2 ? 1 : 3, step = 1 + i % 2, columns = width / step,
            rows = width > 100 ? 2 : 35;
    MapOp op = i / 2 % 2 ? MAP_MAX : MAP_ADD;
    Node *x = rig_floats(rig, SIZES(rows, width));
    scalar_store(DT_F32, (void *)rig_data(rig, x), width + 3, (Scalar){.real = NAN});
    Shape axes = graph_axes(rig->graph, 4);
    Shape at = SHAPE(dim_plus(dim_add(axes.dims[0], axes.dims[2]), -height / 2),
                     dim_plus(dim_add(dim_times(axes.dims[1], step), axes.dims[3]), -6 / height));
    Node *taps = g_padded_view(x, SIZES(rows, columns, height, 12 / height), at,
                               g_number(rig->graph, DT_F32, op == MAP_MAX ? -INFINITY : 0));
    const void *found = rig_evaluate(rig, g_reduce(op, taps, 12)), *elements = rig_evaluate(rig, taps);
    for (int64_t place = 0; place < rows * columns; place++) {
      Scalar pair[] = {map_op_identity(op, DT_F32), {0}};
      for (int tap = 0; tap < 12; tap++) {
        pair[1] = scalar_load(DT_F32, elements, place * 12 + tap);
        pair[0] = map_op_apply(op, DT_F32, DT_F32, pair);
      }
      expect_near(rig, float_at(found, place), pair[0].real, 0, place);
    }
  }
}

static void check_long_sum(Rig *rig) {
  enum { COUNT = 1 << 22 };
  Node *x = rig_tensor(rig, DT_F32, SIZES(1), 1, false);
  Node *tenths = g_with_number(MAP_ADD, g_with_number(MAP_MUL, g_broadcast(x, SIZES(COUNT)), 1e-30), 0.1);
  expect_near(rig, float_at(rig_evaluate(rig, g_reduce(MAP_ADD, tenths, 1)), 0) / COUNT, 0.1, 1e-7, 0);
}

static void check_indexed(Rig *rig) {
  enum { SOURCES = 5, PICKS = 150, WIDTH = 21 };
  Node *table = rig_floats(rig, SIZES(SOURCES, WIDTH)), *updates = rig_floats(rig, SIZES(PICKS, WIDTH));
  for (int per_element = 0; per_element < 2; per_element++) {
    Node *picks = rig_tensor(rig, DT_I32, SIZES(PICKS, per_element ? WIDTH : 1), 1, false), *indices[] = {picks, NULL};
    Shape at = graph_axes(rig->graph, 2);
    Node *nodes[] = {g_gather(table, updates->shape, at, indices), g_scatter(table, updates, at, indices, MAP_NONE),
                     g_scatter(table, updates, at, indices, MAP_ADD), g_scatter(table, updates, at, indices, MAP_MIN)};
    const void *gathered = rig_evaluate(rig, nodes[0]);
    double wanted[3][SOURCES * WIDTH];
    for (int i = 0; i < SOURCES * WIDTH; i++)
      wanted[0][i] = wanted[1][i] = wanted[2][i] = float_at(rig_data(rig, table), i);
    for (int i = 0; i < PICKS * WIDTH; i++) {
      int64_t pick = scalar_load(DT_I32, rig_data(rig, picks), per_element ? i : i / WIDTH).integer;
      int64_t place = (pick + SOURCES) % SOURCES * WIDTH + i % WIDTH;
      expect_near(rig, float_at(gathered, i), float_at(rig_data(rig, table), place), 0, i);
      wanted[0][place] = float_at(rig_data(rig, updates), i);
      wanted[1][place] += wanted[0][place];
      wanted[2][place] = fmin(wanted[2][place], wanted[0][place]);
    }
    for (int kind = 0; kind < 3; kind++) {
      const void *found = rig_evaluate(rig, nodes[kind + 1]);
      for (int i = 0; i < SOURCES * WIDTH; i++) expect_near(rig, float_at(found, i), wanted[kind][i], 0, i);
      EXPECT(!rig->met_bad_index);
    }
    for (int kind = 0; kind < COUNT_OF(nodes); kind++) {
      scalar_store(DT_I32, (void *)rig_data(rig, picks), 99, (Scalar){.integer = kind % 2 ? SOURCES : INT32_MIN});
      rig_evaluate(rig, nodes[kind]);
      EXPECT(rig->met_bad_index);
    }
  }
}

static void check_lines(Rig *rig) {
  enum { ROWS = 40, LENGTH = 301 };
  for (int i = 0; i < 4; i++) {
    DType type = i / 2 ? DT_I32 : DT_F32;
    Node *x = rig_tensor(rig, type, SIZES(ROWS, LENGTH), 1, false);
    if (type == DT_F32) scalar_store(type, (void *)rig_data(rig, x), 200, (Scalar){.real = NAN});
    const void *sums = rig_evaluate(rig, g_scan(MAP_ADD, x)), *order = rig_evaluate(rig, g_sort(x, i % 2));
    double sum = 0, previous = 0;
    for (int at = 0; at < ROWS * LENGTH; at++) {
      int column = at % LENGTH;
      sum = (column ? sum : 0) + number_at(type, rig_data(rig, x), at);
      expect_near(rig, number_at(type, sums, at), sum, 0, at);
      int64_t position = scalar_load(DT_I64, order, at).integer;
      EXPECT(position >= 0 && position < LENGTH);
      double value = number_at(type, rig_data(rig, x), at - column + position);
      double rank = (isnan(value) ? 5 : value) * (i % 2 ? -LENGTH : LENGTH) + (double)position;
      EXPECT(column == 0 || rank > previous);
      previous = rank;
    }
  }
}

static void views_read_the_right_elements(Arena *arena) { on_every_instruction_set(arena, check_views); }
static void reductions_over_any_axes(Arena *arena) { on_every_instruction_set(arena, check_reductions); }
static void windows_with_borders(Arena *arena) { on_every_instruction_set(arena, check_windows); }
static void long_sums_stay_accurate(Arena *arena) { on_every_instruction_set(arena, check_long_sum); }
static void gathers_and_scatters(Arena *arena) { on_every_instruction_set(arena, check_indexed); }
static void scans_and_stable_sorts(Arena *arena) { on_every_instruction_set(arena, check_lines); }

UNIT_MAIN(TEST(views_read_the_right_elements), TEST(reductions_over_any_axes), TEST(windows_with_borders),
          TEST(long_sums_stay_accurate), TEST(gathers_and_scatters), TEST(scans_and_stable_sorts))
