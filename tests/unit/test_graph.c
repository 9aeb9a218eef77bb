// The builders of the graph: what they simplify, what they refuse, and what the decompositions compute.
#include "rigs/graph_oracle.h"

static Dim size(Graph *graph, const char *name, int64_t hint) {
  return dim_size(graph->dims, name, hint, 0, INT32_MAX);
}

static void equal_nodes_are_one_node(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SIZES(2, 3)), *y = g_input(graph, DT_F32, SIZES(2, 3));
  EXPECT(x != y && g_add(x, y) == g_add(x, y) && g_add(x, y) != g_sub(x, y));
  float a[] = {1, 2}, b[] = {1, 2};
  EXPECT(constant_at(graph, DT_F32, SIZES(2), a) != constant_at(graph, DT_F32, SIZES(2), b));
  Node *copy = g_constant_copy(graph, DT_F32, SIZES(2), a);
  a[0] = 5;
  EXPECT(copy == g_constant_copy(graph, DT_F32, SIZES(2), b) && scalar_load(DT_F32, copy->data, 0).real == 1);
}

static Node *recipe(Graph *graph, const float *data, int64_t divisor) {
  Shape axes = graph_axes(graph, 2);
  Dim at = dim_add(dim_div(axes.dims[0], dim_const(divisor)), dim_div(axes.dims[1], dim_const(4)));
  return g_unary(MAP_EXP, g_view(constant_at(graph, DT_F32, SIZES(8), data), SIZES(6, 6), SHAPE(at)));
}

static void fingerprints_do_not_depend_on_the_graph(Arena *arena) {
  static const float data[9] = {0};
  Graph *first = graph_create(arena), *second = graph_create(arena);
  Node *sized = g_iota(second, SHAPE(size(second, "n", 9)), dim_div(graph_axis(second, 0), dim_const(3)));
  dim_div(graph_axis(second, 1), dim_const(4));
  Node *node = recipe(first, data, 2);
  EXPECT(node->is_constant && !sized->is_constant && !g_dim(second, size(second, "m", 2))->is_constant);
  EXPECT(node->fingerprint == recipe(second, data, 2)->fingerprint);
  EXPECT(node->fingerprint != recipe(second, data, 3)->fingerprint);
  EXPECT(node->fingerprint != recipe(second, data + 1, 2)->fingerprint);
}

static void views_compose(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SIZES(4, 1, 6));
  EXPECT(g_reshape(g_reshape(x, SIZES(24)), x->shape) == x);
  EXPECT(g_move_axis(g_move_axis(x, 0, 2), 2, 0) == x);
  EXPECT(g_move_axis(x, 1, 0) == g_reshape(x, SIZES(1, 4, 6)));
  EXPECT(g_slice(x, 2, dim_const(0), dim_const(6), 1) == x);
  Node *reversed = g_slice(x, 2, dim_const(5), dim_const(6), -1);
  EXPECT(reversed != x && g_slice(reversed, 2, dim_const(5), dim_const(6), -1) == x);
  Node *padded = g_pad(x, 2, dim_const(2), dim_const(1), NULL);
  EXPECT(g_slice(padded, 2, dim_const(2), dim_const(6), 1) == x);
  EXPECT(node_is_view(g_slice(padded, 2, dim_const(3), dim_const(6), 1), VIEW_PAD));
}

static void views_of_iotas_are_iotas(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *node = g_move_axis(g_reshape(g_iota(graph, SIZES(6), graph_axis(graph, 0)), SIZES(2, 3)), 0, 1);
  EXPECT(node->prim == PRIM_IOTA && oracle_evaluate(node)[1].integer == 3 && oracle_evaluate(node)[4].integer == 2);
}

static void concats_drop_and_give_back_parts(Arena *arena) {
  Graph *graph = graph_create(arena);
  Dim n = size(graph, "n", 3);
  Node *a = g_input(graph, DT_F32, SHAPE(n)), *none = g_input(graph, DT_F32, SIZES(0));
  Node *b = g_input(graph, DT_F32, SIZES(2)), *joined = g_concat((Node *[]){a, none, b}, 3, 0);
  EXPECT(joined->input_count == 2 && g_concat((Node *[]){none, b}, 2, 0) == b);
  EXPECT(g_slice(joined, 0, dim_const(0), n, 1) == a && g_slice(joined, 0, n, dim_const(2), 1) == b);
  EXPECT(g_slice(joined, 0, dim_const(1), n, 1)->inputs[0] == joined);
}

static void maps_simplify(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SIZES(3)), *flag = g_input(graph, DT_BOOL, SIZES(3));
  EXPECT(g_with_number(MAP_MUL, x, 1) == x && g_add(g_number(graph, DT_F32, 0), x) == x);
  EXPECT(node_is_map(g_with_number(MAP_MUL, x, 0), MAP_MUL));
  EXPECT(node_is_map(g_sub(g_number(graph, DT_F32, 0), x), MAP_SUB));
  EXPECT(g_unary(MAP_NOT, g_unary(MAP_NOT, flag)) == flag);
  EXPECT(g_select(g_number(graph, DT_BOOL, 0), g_unary(MAP_EXP, x), x) == x);
  EXPECT(g_with_number(MAP_POW, x, 2) == g_mul(x, x) &&
         node_is_map(g_with_number(MAP_POW, x, 0.5)->inputs[0], MAP_SQRT));
  EXPECT(node_is_number(g_with_number(MAP_MUL, constant_at(graph, DT_I32, SIZES(1), &(int32_t){7}), 6), 42));
  Node *wide = g_unary(MAP_EXP, g_broadcast(x, SIZES(5, 3)));
  EXPECT(node_is_view(wide, VIEW_INDEX) && oracle_count(wide->inputs[0]) == 3);
}

static void gathers_at_known_places_are_views(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SIZES(4)), *last = g_number(graph, DT_I64, -1), *past = g_number(graph, DT_I64, 4);
  EXPECT(g_gather(x, SIZES(1), SIZES(0), &last) == g_slice(x, 0, dim_const(3), dim_const(1), 1));
  EXPECT(g_gather(x, SIZES(1), SIZES(0), &past)->prim == PRIM_GATHER);
}

static void broadcasting_guards_only_what_it_must(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *a = g_input(graph, DT_F32, SHAPE(size(graph, "a", 1))), *b = g_input(graph, DT_F32, SHAPE(size(graph, "b", 1)));
  g_add(a, g_input(graph, DT_F32, SIZES(1)));
  EXPECT(dim_pool_guards_hold(graph->dims, (int64_t[]){5, 7}) && !dim_pool_guards_hold(graph->dims, (int64_t[]){0, 7}));
  g_add(a, b);
  EXPECT(dim_pool_guards_hold(graph->dims, (int64_t[]){5, 5}) && !dim_pool_guards_hold(graph->dims, (int64_t[]){5, 7}));
  g_add(a, g_input(graph, DT_F32, SIZES(4)));
  EXPECT(dim_pool_guards_hold(graph->dims, (int64_t[]){1, 1}) && !dim_pool_guards_hold(graph->dims, (int64_t[]){4, 4}));
}

static void work_on_nothing_is_a_literal(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SHAPE(dim_const(2), size(graph, "n", 0)));
  EXPECT(g_unary(MAP_EXP, x)->prim == PRIM_LITERAL && node_is_number(g_reduce(MAP_MUL, x, 2), 1));
  EXPECT(node_is_number(g_matmul(x, g_move_axis(x, 0, 1)), 0));
  EXPECT(node_is_number(g_pad(x, 1, dim_const(1), dim_const(0), g_number(graph, DT_F32, 3)), 3));
}

static void add_pair(void *pair) { g_add(((Node **)pair)[0], ((Node **)pair)[1]); }
static void multiply_pair(void *pair) { g_matmul(((Node **)pair)[0], ((Node **)pair)[1]); }
static void join_pair(void *pair) { g_concat(pair, 2, 0); }
static void reshape_to_five(void *x) { g_reshape(x, SIZES(5)); }

static void misfits_are_named(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *pair[] = {g_input(graph, DT_F32, SIZES(2, 3)), g_input(graph, DT_F32, SIZES(2, 4))};
  EXPECT(fails_with(add_pair, pair, "[2,3] and [2,4] do not broadcast"));
  EXPECT(fails_with(multiply_pair, pair, "[2,3] and [2,4]") && fails_with(join_pair, pair, "[2,3] and [2,4]"));
  EXPECT(fails_with(reshape_to_five, pair[0], "[2,3] to [5]"));
  EXPECT(fails_with(add_pair, (Node *[]){pair[0], g_cast(pair[0], DT_I32)}, "float32 and int32"));
}

static int64_t on_integers(MapOp op, DType type, int64_t a, int64_t b) {
  return map_op_apply(op, type, type, (Scalar[]){{.integer = a}, {.integer = b}}).integer;
}

static Scalar cast_real(DType type, double value) { return map_op_apply(MAP_CAST, type, DT_F64, &(Scalar){value}); }

static void operations_define_their_edge_cases(Arena *arena) {
  (void)arena;
  EXPECT(on_integers(MAP_DIV, DT_I64, INT64_MIN, -1) == INT64_MIN && on_integers(MAP_REM, DT_I32, 7, 0) == 0);
  EXPECT(on_integers(MAP_ADD, DT_I8, 127, 1) == -128 && on_integers(MAP_LT, DT_U64, -1, 1) == 0);
  EXPECT(on_integers(MAP_SHR, DT_I8, -8, 9) == -1 && on_integers(MAP_SHL, DT_U8, 1, 8) == 0);
  EXPECT(cast_real(DT_I32, 1e20).integer == INT32_MAX && cast_real(DT_U8, -1).integer == 255);
  EXPECT(cast_real(DT_I64, NAN).integer == 0 && cast_real(DT_BOOL, 0.25).integer == 1);
  EXPECT(cast_real(DT_F16, 1 + 0x1p-11 + 0x1p-40).real == 1 + 0x1p-10);
  EXPECT(isnan(map_op_apply(MAP_MAX, DT_F32, DT_F32, (Scalar[]){{1}, {NAN}}).real));
  EXPECT(map_op_identity(MAP_MAX, DT_I16).integer == INT16_MIN && map_op_identity(MAP_MIN, DT_U8).integer == 255);
}

static void decompositions_agree_with_definitions(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SHAPE(size(graph, "n", 2), dim_const(5), dim_const(6), dim_const(4)));
  for (int groups = 1; groups <= 4; groups *= 2) {
    ConvWindow window = {2, groups, {2, 1}, {1, 2}, {1, 2}};
    Node *conv = g_conv(x, random_constant(graph, SIZES(8, 3, 2, 4 / groups)), window, SIZES(3, 7).dims);
    EXPECT(nodes_agree(conv, g_decompose(conv)));
  }
  Node *contract = g_batched_matmul(x, random_constant(graph, SIZES(5, 4, 3)));
  EXPECT(nodes_agree(contract, g_decompose(contract)));
  AttentionRule rule = {.scale = 0.5, .causal = true, .causal_offset = dim_const(-1)};
  Node *attention = g_attention(x, x, g_unary(MAP_SIN, x), random_constant(graph, SIZES(6, 6)), rule);
  EXPECT(nodes_agree(attention, g_decompose(attention)));
}

static Node *sine_to_cosine(void *context, const Node *old, Node *twin) {
  (void)context;
  return node_is_map(old, MAP_SIN) ? g_unary(MAP_COS, twin->inputs[0]) : twin;
}

static void long_chains_are_rewritten(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *sines = g_input(graph, DT_F32, SIZES(2)), *cosines = sines;
  for (int i = 0; i < 30000; i++) {
    sines = g_unary(MAP_SIN, sines);
    cosines = g_unary(MAP_COS, cosines);
  }
  LIST_PUSH(arena, &graph->outputs, sines);
  graph_rewrite(graph, sine_to_cosine, NULL);
  EXPECT(graph->outputs.items[0] == cosines);
}

UNIT_MAIN(TEST(equal_nodes_are_one_node), TEST(fingerprints_do_not_depend_on_the_graph), TEST(views_compose),
          TEST(views_of_iotas_are_iotas), TEST(concats_drop_and_give_back_parts), TEST(maps_simplify),
          TEST(gathers_at_known_places_are_views), TEST(broadcasting_guards_only_what_it_must),
          TEST(work_on_nothing_is_a_literal), TEST(misfits_are_named), TEST(operations_define_their_edge_cases),
          TEST(decompositions_agree_with_definitions), TEST(long_chains_are_rewritten))
