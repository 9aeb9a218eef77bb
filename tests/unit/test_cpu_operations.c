// Every element-wise operation of the CPU, on every type, against map_op_apply.
#include "rigs/cpu_rig.h"

static const DType TYPES[] = {DT_F32, DT_F16, DT_BF16, DT_F64, DT_BOOL, DT_U8, DT_I8,
                              DT_U16, DT_I16, DT_U32,  DT_I32, DT_U64,  DT_I64};
static const double REALS[] = {0,    -0.0, 1,    -1,  0.5,  -2.5,   3.5,  1e-40, 6e-8, 65519,    65520,    -300.7,
                               88.7, -100, -110, 3e9, -3e9, 0x1p31, 1e19, 3e38,  NAN,  INFINITY, -INFINITY};
static const int64_t INTEGERS[] = {0,   1,     -1,        2,         7,          8,         -9,       15,
                                   16,  31,    32,        33,        63,         64,        127,      -128,
                                   255, 32767, INT32_MAX, INT32_MIN, 0x10100001, INT64_MAX, INT64_MIN};
enum { EDGES = COUNT_OF(REALS) };
_Static_assert(COUNT_OF(INTEGERS) == EDGES, "as many of each");

static Node *edge_values(Rig *rig, DType type, Shape shape) {
  void *data = rig_memory(rig, type, EDGES);
  for (int i = 0; i < EDGES; i++) {
    Scalar whole = {.integer = type == DT_BOOL ? i % 3 == 0 : INTEGERS[i]};
    scalar_store(type, data, i, dtype_is_float(type) ? (Scalar){.real = REALS[i]} : whole);
  }
  return rig_input(rig, type, shape, data);
}

static double allowed_error(MapOp op, DType type, double wanted) {
  bool is_approximate = (op >= MAP_EXP && op <= MAP_SIGMOID) || op == MAP_POW;
  if (!is_approximate || !isfinite(wanted)) return 0;
  if (type == DT_F64) return op == MAP_POW || op == MAP_ERF ? 0 : fabs(wanted) * 0x1p-50 + 0x1p-1074;
  double spacing = type == DT_F32 ? 0x1p-22 : type == DT_F16 ? 0x1p-10 : 0x1p-7;
  return fabs(wanted) * spacing + 0x1p-149;
}

static void expect_element(Rig *rig, MapOp op, DType type, const void *results, int64_t index, Scalar wanted) {
  uint64_t stored;
  scalar_store(type, &stored, 0, wanted);
  wanted = scalar_load(type, &stored, 0);
  Scalar found = scalar_load(type, results, index);
  if (found.integer == wanted.integer) return;
  if (dtype_is_float(type) && isnan(found.real) && isnan(wanted.real)) return;
  if (dtype_is_float(type) && fabs(found.real - wanted.real) <= allowed_error(op, type, wanted.real)) return;
  fail(ERROR_INTERNAL, "%s: element %lld of %s to %s has the bits %llx, not %llx", rig->simd->name, (long long)index,
       map_op_name(op), dtype_name(type), (long long)found.integer, (long long)wanted.integer);
}

static void expect_unary(Rig *rig, MapOp op, Node *x, Node *result) {
  const void *results = rig_evaluate(rig, result);
  for (int64_t i = 0; i < element_count(x->shape); i++) {
    Scalar operand = scalar_load(x->type, rig_data(rig, x), i);
    // The payload of a NaN is not defined.
    if (op == MAP_BITCAST && dtype_is_float(x->type) && isnan(operand.real)) continue;
    expect_element(rig, op, result->type, results, i, map_op_apply(op, result->type, x->type, &operand));
  }
}

// A row against a column gives every pair, and each kind of broadcast.
static void expect_binary(Rig *rig, MapOp op, Node *a, Node *b, Node *condition) {
  Node *result = condition ? g_select(condition, a, b) : g_binary(op, a, b);
  const void *results = rig_evaluate(rig, result);
  for (int i = 0; i < EDGES * EDGES; i++) {
    Scalar operands[3] = {{.integer = i % EDGES % 3 == 0}};
    operands[1] = scalar_load(a->type, rig_data(rig, a), a->shape.rank == 1 ? i % EDGES : i / EDGES);
    operands[2] = scalar_load(b->type, rig_data(rig, b), b->shape.rank == 1 ? i % EDGES : i / EDGES);
    expect_element(rig, op, result->type, results, i, map_op_apply(op, result->type, a->type, operands + !condition));
  }
}

static bool is_defined(MapOp op, DType type) {
  if (op == MAP_NOT || (op >= MAP_AND && op <= MAP_XOR)) return !dtype_is_float(type);
  if (type == DT_BOOL) return op == MAP_MIN || op == MAP_MAX || op >= MAP_EQ;
  if ((op >= MAP_FLOOR && op <= MAP_SIGMOID) || op == MAP_POW) return dtype_is_float(type);
  return (op != MAP_SHL && op != MAP_SHR) || !dtype_is_float(type);
}

static void check_operations(Rig *rig) {
  Node *condition = edge_values(rig, DT_BOOL, SIZES(EDGES));
  for (int t = 0; t < COUNT_OF(TYPES); t++) {
    Node *row = edge_values(rig, TYPES[t], SIZES(EDGES)), *column = edge_values(rig, TYPES[t], SIZES(EDGES, 1));
    for (MapOp op = MAP_NEG; op < MAP_OP_COUNT; op++) {
      if (!is_defined(op, TYPES[t])) continue;
      if (map_op_arity(op) == 1) {
        expect_unary(rig, op, row, g_unary(op, row));
        continue;
      }
      expect_binary(rig, op, row, column, op == MAP_SELECT ? condition : NULL);
      expect_binary(rig, op, column, row, op == MAP_SELECT ? condition : NULL);
    }
  }
}

static void check_casts(Rig *rig) {
  for (int from = 0; from < COUNT_OF(TYPES); from++) {
    Node *x = edge_values(rig, TYPES[from], SIZES(EDGES));
    for (int to = 0; to < COUNT_OF(TYPES); to++) {
      expect_unary(rig, MAP_CAST, x, g_cast(x, TYPES[to]));
      if (dtype_size(TYPES[to]) == dtype_size(x->type) && TYPES[to] != DT_BOOL && x->type != DT_BOOL)
        expect_unary(rig, MAP_BITCAST, x, g_bitcast(x, TYPES[to]));
    }
  }
}

static void check_float_range(Rig *rig) {
  enum { COUNT = 1 << 16 };
  void *floats = rig_memory(rig, DT_F32, COUNT), *halves = rig_memory(rig, DT_F16, COUNT);
  for (int i = 0; i < COUNT; i++) {
    uint32_t bits = rig_random(rig);
    scalar_store(DT_U32, floats, i, (Scalar){.integer = i % 4 ? bits : bits & ~0xfffU}); // with ties for the halves
    if (i % 2) scalar_store(DT_F32, floats, i, (Scalar){.real = bits * 0x1p-29 - 4});
    scalar_store(DT_U16, halves, i, (Scalar){.integer = i});
  }
  Node *x = rig_input(rig, DT_F32, SIZES(COUNT), floats), *half = rig_input(rig, DT_F16, SIZES(COUNT), halves);
  for (MapOp op = MAP_FLOOR; op <= MAP_SIGMOID; op++) expect_unary(rig, op, x, g_unary(op, x));
  expect_unary(rig, MAP_CAST, x, g_cast(x, DT_F16));
  expect_unary(rig, MAP_CAST, x, g_cast(x, DT_BF16));
  expect_unary(rig, MAP_CAST, half, g_cast(half, DT_F32));
}

// Random bits, numbers near 1, up to the ends of exp, beside quarter turns, and beside the ties of halves.
static void check_double_range(Rig *rig) {
  enum { COUNT = 1 << 16 };
  void *doubles = rig_memory(rig, DT_F64, COUNT);
  for (int i = 0; i < COUNT; i++) {
    uint64_t high = rig_random(rig), bits = high << 32 | rig_random(rig);
    double unit = (double)bits * 0x1p-63 - 1;
    double kinds[] = {
        0, 4 * unit, 760 * unit, 0x1p21 * unit, (double)(high >> 12) * acos(0), 1 + 0x1p-11 + unit * 1e-9};
    scalar_store(DT_F64, doubles, i, i % 6 ? (Scalar){.real = kinds[i % 6]} : (Scalar){.integer = (int64_t)bits});
  }
  Node *x = rig_input(rig, DT_F64, SIZES(COUNT), doubles);
  for (MapOp op = MAP_FLOOR; op <= MAP_SIGMOID; op++) expect_unary(rig, op, x, g_unary(op, x));
  for (int to = 0; to < COUNT_OF(TYPES); to++) expect_unary(rig, MAP_CAST, x, g_cast(x, TYPES[to]));
}

static void functions_over_all_doubles(Arena *arena) { on_every_instruction_set(arena, check_double_range); }
static void operations_on_edge_values(Arena *arena) { on_every_instruction_set(arena, check_operations); }
static void casts_on_edge_values(Arena *arena) { on_every_instruction_set(arena, check_casts); }
static void functions_over_all_floats(Arena *arena) { on_every_instruction_set(arena, check_float_range); }

UNIT_MAIN(TEST(operations_on_edge_values), TEST(casts_on_edge_values), TEST(functions_over_all_floats),
          TEST(functions_over_all_doubles))
