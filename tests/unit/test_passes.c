// The passes: each rewrite happens where it should, stays away where it should not, and keeps the results.
#include <float.h>

#include "passes/passes.h"
#include "rigs/graph_oracle.h"

static const Target cpu = {.name = "cpu", .is_cpu = true, .weight_panel = 16};
static const Target gpu = {.name = "sm_86", .family = &FAMILY_AMPERE, .mma_k = 16, .has_bf16 = true};
static const ConvWindow same_3x3 = {2, 1, {1, 1}, {1, 1}, {1, 1}};

// Runs the passes on these outputs, which end with NULL, and checks that each keeps its values.
static void compile_all(const Target *target, Precision precision, Node *const *outputs) {
  Graph *graph = outputs[0]->graph;
  graph->outputs.count = 0;
  for (int i = 0; outputs[i]; i++) LIST_PUSH(graph->arena, &graph->outputs, outputs[i]);
  passes_run(graph, target, precision, true);
  for (int i = 0; outputs[i]; i++) EXPECT(nodes_agree(outputs[i], graph->outputs.items[i]));
}
#define COMPILE(target, ...) compile_all(&(target), PRECISION_FP16, (Node *[]){__VA_ARGS__, NULL})

// Leaves out what is computed at load.
static NodeList find_all(const Graph *graph, Prim prim) {
  NodeList nodes = graph_reachable(graph->arena, graph->outputs.items, graph->outputs.count), found = {0};
  for (int i = 0; i < nodes.count; i++)
    if (nodes.items[i]->prim == prim && !nodes.items[i]->is_constant) LIST_PUSH(graph->arena, &found, nodes.items[i]);
  return found;
}

static int count(const Graph *graph, Prim prim) { return find_all(graph, prim).count; }

static Node *the(const Graph *graph, Prim prim) {
  EXPECT(count(graph, prim) == 1);
  return find_all(graph, prim).items[0];
}

typedef struct Heads {
  Graph *graph;
  Node *q, *k, *v, *scores;
} Heads;

static Heads make_heads(Arena *arena, bool is_symbolic) {
  Graph *graph = graph_create(arena);
  Dim batch = is_symbolic ? dim_size(graph->dims, "batch", 2, 0, INT32_MAX) : dim_const(2);
  Dim length = is_symbolic ? dim_size(graph->dims, "length", 4, 0, INT32_MAX) : dim_const(4);
  Node *parts[3];
  for (int i = 0; i < 3; i++) parts[i] = g_input(graph, DT_F32, SHAPE(batch, dim_const(3), length, dim_const(5)));
  return (Heads){graph, parts[0], parts[1], parts[2], g_matmul(parts[0], g_move_axis(parts[1], 2, 3))};
}

static Node *attend(const Heads *heads, Node *scores) { return g_matmul(g_softmax(scores, 3), heads->v); }
static Node *number(const Heads *heads, double value) { return g_number(heads->graph, DT_F32, value); }

static Node *key_mask(const Heads *heads, DType type) {
  return g_input(heads->graph, type, SHAPE(node_dim(heads->k, 0), dim_const(1), dim_const(1), node_dim(heads->k, 2)));
}

static Node *is_later_key(const Heads *heads) {
  Node *keys = g_iota(heads->graph, SHAPE(node_dim(heads->k, 2)), graph_axis(heads->graph, 0));
  return g_binary(MAP_LT, g_reshape(keys, SHAPE(node_dim(keys, 0), dim_const(1))), keys);
}

static Node *flatten_heads(Node *x) {
  return g_reshape(x, SHAPE(shape_product(&x->shape, 0, 2), node_dim(x, 2), node_dim(x, 3)));
}

static void attention_as_sdpa_is_exported(Arena *arena) {
  for (int is_symbolic = 0; is_symbolic < 2; is_symbolic++) {
    Heads heads = make_heads(arena, is_symbolic);
    Node *k = g_reshape(g_move_axis(flatten_heads(heads.k), 1, 2), g_move_axis(heads.k, 2, 3)->shape);
    Node *scores = g_matmul(g_with_number(MAP_MUL, heads.q, 0.5), g_with_number(MAP_MUL, k, 0.5));
    Node *weights = g_softmax(g_add(scores, key_mask(&heads, DT_F32)), 3);
    weights = g_select(g_unary(MAP_NOT, g_binary(MAP_EQ, weights, weights)), number(&heads, 0), weights);
    COMPILE(cpu, g_matmul(weights, heads.v));
    Node *attention = the(heads.graph, PRIM_ATTENTION);
    EXPECT(attention->inputs[0] == heads.q && attention->inputs[1] == heads.k && attention->inputs[2] == heads.v);
    EXPECT(attention->attention.scale == 0.25 && attention->input_count == 4 && !count(heads.graph, PRIM_MAP));
  }
}

static void attention_with_heads_in_the_batch(Arena *arena) {
  Heads heads = make_heads(arena, true);
  Node *scores = g_matmul(flatten_heads(heads.q), g_move_axis(flatten_heads(heads.k), 1, 2));
  scores = g_add(key_mask(&heads, DT_F32), g_reshape(scores, heads.scores->shape));
  COMPILE(cpu, g_matmul(g_softmax(g_with_number(MAP_DIV, flatten_heads(scores), 2), 2), flatten_heads(heads.v)));
  EXPECT(the(heads.graph, PRIM_ATTENTION)->inputs[1] == heads.k);
}

static void attention_finds_causal_masks(Arena *arena) {
  Heads heads = make_heads(arena, true);
  Node *triangle = g_select(is_later_key(&heads), number(&heads, -FLT_MAX), number(&heads, 0));
  COMPILE(cpu, attend(&heads, g_add(heads.scores, triangle)));
  EXPECT(the(heads.graph, PRIM_ATTENTION)->attention.causal && the(heads.graph, PRIM_ATTENTION)->input_count == 3);

  Node *padded = g_add(heads.scores, key_mask(&heads, DT_F32));
  COMPILE(cpu, attend(&heads, g_select(is_later_key(&heads), number(&heads, -INFINITY), padded)));
  EXPECT(the(heads.graph, PRIM_ATTENTION)->attention.causal && !count(heads.graph, PRIM_MAP));

  heads = make_heads(arena, false);
  uint8_t lower[6 * 6];
  for (int i = 0; i < 6 * 6; i++) lower[i] = i % 6 <= i / 6;
  Node *rows = g_slice(constant_at(heads.graph, DT_BOOL, SIZES(6, 6), lower), 0, dim_const(1), dim_const(4), 1);
  Node *is_seen = g_slice(rows, 1, dim_const(0), dim_const(4), 1);
  COMPILE(cpu, attend(&heads, g_select(is_seen, heads.scores, number(&heads, -1e4))));
  EXPECT(!the(heads.graph, PRIM_ATTENTION)->attention.causal); // a score could outweigh so mild a mask
  COMPILE(cpu, attend(&heads, g_select(is_seen, heads.scores, number(&heads, -FLT_MAX))));
  EXPECT(dim_is(the(heads.graph, PRIM_ATTENTION)->attention.causal_offset, 1));
}

static void attention_keeps_rows_with_every_key_hidden(Arena *arena) {
  Heads heads = make_heads(arena, false);
  Node *is_padding = g_input(heads.graph, DT_BOOL, SIZES(2, 3, 4, 1));
  COMPILE(cpu, attend(&heads, g_select(is_padding, number(&heads, -1e4), heads.scores)));
  EXPECT(count(heads.graph, PRIM_ATTENTION) == 1);
  Node *padded = g_add(heads.scores, g_select(is_padding, number(&heads, -FLT_MAX), number(&heads, 0)));
  COMPILE(cpu, attend(&heads, g_select(is_later_key(&heads), number(&heads, -FLT_MAX), padded)));
  EXPECT(!the(heads.graph, PRIM_ATTENTION)->attention.causal);
}

enum { MASK_FORMS = 12 };

static Node *apply_mask(const Heads *heads, Node *scores, int form) {
  Node *fill = number(heads, (double[]){-1e4, -1e35, -INFINITY}[form % 3]), *zero = number(heads, 0);
  // Minus infinity never hides the first key, as a row of it has no softmax.
  Node *hidden = form / 3 % 2 ? is_later_key(heads) : key_mask(heads, DT_BOOL);
  if (form % 3 == 2) hidden = g_binary(MAP_AND, hidden, is_later_key(heads));
  if (form < MASK_FORMS / 2) return g_select(hidden, fill, scores);
  // In float32, adding -1e4 to a whole row would round its scores away.
  if (form % 3 == 0) fill = number(heads, -2);
  return g_add(scores, g_select(g_unary(MAP_NOT, hidden), zero, fill));
}

static void attention_keeps_results_under_any_two_masks(Arena *arena) {
  for (int first = 0; first < MASK_FORMS; first++) {
    for (int second = -1; second < MASK_FORMS; second++) {
      Heads heads = make_heads(arena, first % 2);
      Node *scores = g_with_number(MAP_MUL, apply_mask(&heads, heads.scores, first), 2);
      COMPILE(cpu, attend(&heads, second < 0 ? scores : apply_mask(&heads, scores, second)));
      EXPECT(count(heads.graph, PRIM_ATTENTION) == 1);
    }
  }
}

static void attention_drops_a_bias_of_zeros(Arena *arena) {
  Heads heads = make_heads(arena, false);
  static const float zeros[16];
  COMPILE(cpu, attend(&heads, g_add(heads.scores, constant_at(heads.graph, DT_F32, SIZES(4, 4), zeros))));
  EXPECT(the(heads.graph, PRIM_ATTENTION)->input_count == 3);
}

static void attention_takes_a_temperature_for_each_head(Arena *arena) {
  for (int is_symbolic = 0; is_symbolic < 2; is_symbolic++) {
    Heads heads = make_heads(arena, is_symbolic);
    Node *temperature = g_unary(MAP_EXP, g_input(heads.graph, DT_F32, SIZES(3, 1, 1)));
    Node *forms[] = {g_mul(heads.scores, temperature), g_mul(temperature, heads.scores),
                     g_div(heads.scores, temperature), g_with_number(MAP_MUL, heads.scores, -2)};
    for (int i = 0; i < COUNT_OF(forms); i++) {
      COMPILE(cpu, attend(&heads, g_add(forms[i], key_mask(&heads, DT_F32))));
      EXPECT(count(heads.graph, PRIM_ATTENTION) == 1);
    }
    COMPILE(cpu, attend(&heads, g_div(temperature, heads.scores)));
    EXPECT(!count(heads.graph, PRIM_ATTENTION));
    COMPILE(cpu, attend(&heads, g_mul(heads.scores, key_mask(&heads, DT_F32))));
    EXPECT(!count(heads.graph, PRIM_ATTENTION));
  }
}

static void attention_leaves_other_computations(Arena *arena) {
  Heads heads = make_heads(arena, false);
  COMPILE(cpu, attend(&heads, heads.scores), g_softmax(heads.scores, 3));
  EXPECT(!count(heads.graph, PRIM_ATTENTION));
  COMPILE(cpu, g_matmul(g_softmax(heads.scores, 2), heads.v));
  EXPECT(!count(heads.graph, PRIM_ATTENTION));
  COMPILE(cpu, attend(&heads, g_select(is_later_key(&heads), number(&heads, -1), heads.scores)));
  EXPECT(!count(heads.graph, PRIM_ATTENTION));
}

static Node *batch_norm(Node *x) {
  Node *parameters[4];
  for (int i = 0; i < 4; i++) parameters[i] = random_constant(x->graph, SIZES(node_dim(x, 1).constant, 1, 1));
  Node *normal = g_div(g_sub(x, parameters[0]), g_with_number(MAP_ADD, parameters[1], 2));
  return g_sub(parameters[3], g_mul(parameters[2], normal));
}

static void batch_norm_and_padding_fold_into_a_conv(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x =
      g_input(graph, DT_F32, SHAPE(dim_size(graph->dims, "n", 2, 0, 99), dim_const(3), dim_const(4), dim_const(4)));
  Node *padded = g_pad(g_pad(x, 2, dim_const(1), dim_const(0), NULL), 3, dim_const(2), dim_const(1), NULL);
  Node *conv = g_conv(g_move_axis(padded, 1, 3), random_constant(graph, SIZES(5, 3, 3, 3)), same_3x3, SIZES(5, 7).dims);
  COMPILE(cpu, batch_norm(g_move_axis(conv, 3, 1)));
  EXPECT(the(graph, PRIM_MAP)->op == MAP_ADD && the(graph, PRIM_MAP)->inputs[0] == the(graph, PRIM_CONV));
  EXPECT(the(graph, PRIM_CONV)->inputs[0] == g_move_axis(x, 1, 3) && the(graph, PRIM_CONV)->conv.pad[1] == 3);
  // This one's constants run along the rows.
  COMPILE(cpu, batch_norm(conv));
  EXPECT(count(graph, PRIM_MAP) == 4);
}

static void scales_fold_only_where_nothing_is_lost(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *product = g_matmul(g_input(graph, DT_F32, SIZES(3, 8)), random_constant(graph, SIZES(8, 2)));
  static const float usual[] = {0, -3}, huge[] = {1, 0x1p100F};
  Node *scaled = g_mul(product, constant_at(graph, DT_F32, SIZES(2), usual));
  compile_all(&gpu, PRECISION_TF32, (Node *[]){scaled, NULL});
  EXPECT(!count(graph, PRIM_MAP));
  // Weights that may be split into halves must stay even.
  compile_all(&gpu, PRECISION_FP32, (Node *[]){scaled, NULL});
  EXPECT(the(graph, PRIM_MAP)->op == MAP_MUL);
  compile_all(&cpu, PRECISION_FP32, (Node *[]){scaled, NULL});
  EXPECT(!count(graph, PRIM_MAP));
  compile_all(&gpu, PRECISION_BF16, (Node *[]){scaled, NULL});
  EXPECT(!count(graph, PRIM_MAP));
  compile_all(&gpu, PRECISION_FP16, (Node *[]){scaled, NULL});
  EXPECT(the(graph, PRIM_MAP)->op == MAP_MUL);
  COMPILE(cpu, g_mul(product, constant_at(graph, DT_F32, SIZES(2), huge)));
  EXPECT(the(graph, PRIM_MAP)->op == MAP_MUL);
}

static void cropping_does_not_fold_into_a_conv(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *cropped = g_pad(g_input(graph, DT_F32, SIZES(1, 4, 4, 2)), 1, dim_const(1), dim_const(-1), NULL);
  COMPILE(cpu, g_conv(cropped, random_constant(graph, SIZES(2, 3, 3, 2)), same_3x3, SIZES(4, 4).dims));
  EXPECT(the(graph, PRIM_CONV)->inputs[0] == cropped);
}

static Node *linear(Node *x) {
  return g_add(g_matmul(x, random_constant(x->graph, SIZES(8, 8))), random_constant(x->graph, SIZES(8)));
}

static void siblings_merge_with_their_biases(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SHAPE(dim_const(2), dim_size(graph->dims, "n", 3, 0, 99), dim_const(8)));
  Node *q = g_with_number(MAP_MUL, linear(x), 0.5), *k = g_matmul(x, random_constant(graph, SIZES(8, 8)));
  COMPILE(cpu, g_matmul(g_softmax(g_matmul(q, g_move_axis(k, 1, 2)), 2), linear(x)));
  EXPECT(dim_is(node_dim(the(graph, PRIM_MATMUL), 1), 24) && count(graph, PRIM_ATTENTION) == 1);
  EXPECT(the(graph, PRIM_MAP)->inputs[0] == the(graph, PRIM_MATMUL));
}

static void siblings_merge_only_if_no_kernel_is_added(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SIZES(2, 3, 8)), *gate = linear(x), *up = linear(x);
  COMPILE(gpu, g_mul(g_mul(gate, g_unary(MAP_SIGMOID, gate)), up));
  EXPECT(count(graph, PRIM_MATMUL) == 1);
  COMPILE(gpu, g_unary(MAP_TANH, gate), g_unary(MAP_SIN, up));
  EXPECT(count(graph, PRIM_MATMUL) == 2);
  COMPILE(gpu, gate, up);
  EXPECT(count(graph, PRIM_MATMUL) == 2);
}

static void patch_convs_become_matmuls(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SIZES(2, 5, 4, 3));
  ConvWindow patches = {2, 1, {2, 2}, {1, 1}, {0, 0}}, points = {2, 1, {1, 1}, {1, 1}, {0, 0}};
  COMPILE(cpu, g_conv(x, random_constant(graph, SIZES(4, 2, 2, 3)), patches, SIZES(2, 2).dims));
  EXPECT(!count(graph, PRIM_CONV) && count(graph, PRIM_MATMUL) == 1);
  COMPILE(cpu, g_conv(x, random_constant(graph, SIZES(4, 1, 1, 3)), points, SIZES(5, 4).dims));
  EXPECT(the(graph, PRIM_MATMUL)->inputs[0] == g_reshape(x, SIZES(40, 3)));
}

static void outer_products_become_maps(Arena *arena) {
  Graph *graph = graph_create(arena);
  COMPILE(gpu, g_matmul(random_constant(graph, SIZES(4, 1)), g_input(graph, DT_F32, SIZES(2, 1, 3))));
  EXPECT(!count(graph, PRIM_MATMUL));
}

static Node *strided_conv(Graph *graph, int rank, int channels, int groups, int taps) {
  Shape image = SIZES(2), filter = SIZES(6);
  for (int i = 0; i < rank; i++) {
    shape_push(&image, dim_const(5));
    shape_push(&filter, dim_const(taps));
  }
  shape_push(&image, dim_const(channels));
  shape_push(&filter, dim_const(channels / groups));
  ConvWindow window = {rank, groups, {2, 2, 2}, {1, 1, 1}, {taps / 2, taps / 2, taps / 2}};
  return g_conv(g_input(graph, DT_F32, image), random_constant(graph, filter), window, SIZES(3, 3, 3).dims);
}

static void convs_are_legalised(Arena *arena) {
  Graph *graph = graph_create(arena);
  COMPILE(cpu, strided_conv(graph, 1, 3, 3, 3));
  EXPECT(the(graph, PRIM_CONV)->conv.rank == 2);
  COMPILE(cpu, strided_conv(graph, 3, 4, 2, 3));
  Shape flat = SIZES(6, 3, 3, 6);
  EXPECT(shape_same(&the(graph, PRIM_CONV)->inputs[1]->shape, &flat));
  COMPILE(gpu, strided_conv(graph, 2, 3, 3, 3));
  EXPECT(!count(graph, PRIM_CONV) && !count(graph, PRIM_MATMUL));
  COMPILE(gpu, strided_conv(graph, 2, 10, 2, 3));
  EXPECT(dim_is(node_dim(the(graph, PRIM_CONV)->inputs[0], 3), 10)); // the direct kernel needs no padding
  COMPILE(gpu, strided_conv(graph, 2, 42, 2, 3));
  EXPECT(dim_is(node_dim(the(graph, PRIM_CONV)->inputs[0], 3), 48));
  COMPILE(gpu, strided_conv(graph, 2, 3, 1, 3));
  EXPECT(dim_is(node_dim(the(graph, PRIM_MATMUL)->inputs[0], 1), 32));
  COMPILE(gpu, strided_conv(graph, 2, 3, 1, 7));
  Shape folded = SIZES(6, 7, 1, 32);
  EXPECT(shape_same(&the(graph, PRIM_CONV)->inputs[1]->shape, &folded));
}

static void matmuls_and_attention_are_legalised(Arena *arena) {
  Heads heads = make_heads(arena, true);
  COMPILE(gpu, attend(&heads, heads.scores));
  EXPECT(dim_is(node_dim(the(heads.graph, PRIM_ATTENTION), 3), 8));
  // This target has no shared memory for the FMA kernel.
  compile_all(&gpu, PRECISION_FP32, (Node *[]){attend(&heads, heads.scores), NULL});
  NodeList matmuls = find_all(heads.graph, PRIM_MATMUL);
  EXPECT(matmuls.count == 2);
  for (int i = 0; i < 2; i++) EXPECT(dim_proves_multiple(node_dim(matmuls.items[i]->inputs[0], -1), 4));
  Node *integers = g_input(heads.graph, DT_I32, SIZES(3, 3));
  COMPILE(cpu, g_matmul(integers, integers));
  EXPECT(!count(heads.graph, PRIM_MATMUL));
}

static void long_reductions_are_split_on_a_gpu(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *x = g_input(graph, DT_F32, SHAPE(dim_size(graph->dims, "n", 33001, 0, INT32_MAX), dim_const(2)));
  COMPILE(gpu, g_reduce(MAP_ADD, x, 1), g_reduce(MAP_MAX, g_with_number(MAP_SUB, x, 2), 3));
  EXPECT(count(graph, PRIM_REDUCE) == 4);
  COMPILE(cpu, g_reduce(MAP_ADD, x, 1));
  EXPECT(count(graph, PRIM_REDUCE) == 1);
}

UNIT_MAIN(TEST(attention_as_sdpa_is_exported), TEST(attention_with_heads_in_the_batch),
          TEST(attention_finds_causal_masks), TEST(attention_keeps_rows_with_every_key_hidden),
          TEST(attention_keeps_results_under_any_two_masks), TEST(attention_drops_a_bias_of_zeros),
          TEST(attention_takes_a_temperature_for_each_head), TEST(attention_leaves_other_computations),
          TEST(batch_norm_and_padding_fold_into_a_conv), TEST(scales_fold_only_where_nothing_is_lost),
          TEST(cropping_does_not_fold_into_a_conv), TEST(siblings_merge_with_their_biases),
          TEST(siblings_merge_only_if_no_kernel_is_added), TEST(patch_convs_become_matmuls),
          TEST(outer_products_become_maps), TEST(convs_are_legalised), TEST(matmuls_and_attention_are_legalised),
          TEST(long_reductions_are_split_on_a_gpu))
