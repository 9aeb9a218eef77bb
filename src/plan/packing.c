// Weight packing: builds the recipes that lay dense weights out in panels, and quantised ones as a Quantization
// describes.
#include <math.h>

#include "graph/build.h"
#include "graph/dequantized.h"
#include "plan/planner.h"
#include "target/word_dot.h"

enum { LONGEST_BLOCK = 256, SHORTEST_BLOCK = 16, LARGEST_ZERO = 512, VECTOR_WORDS = QUANT_VECTOR_BITS / 32 };

static Node *padded_to(Node *x, int axis, Dim size) {
  return g_pad(x, axis, dim_const(0), dim_sub(size, node_dim(x, axis)), NULL);
}

Node *pack_panels(Node *matrices, int panel) {
  int columns = matrices->shape.rank - 1;
  Dim padded = dim_round_up(node_dim(matrices, columns), panel);
  Shape split = SHAPE(shape_product(&matrices->shape, 0, columns - 1), matrices->shape.dims[columns - 1],
                      dim_div(padded, dim_const(panel)), dim_const(panel));
  return g_move_axis(g_reshape(padded_to(matrices, columns, padded), split), 2, 1);
}

// Whether the constant only rearranges halves. One that is computed from them has more bits than they hold.
static bool copies_halves(const Node *node, DType half) {
  if (node->prim == PRIM_LITERAL) return node_is_number(node, 0);
  if (node->prim == PRIM_CONSTANT || (node_is_map(node, MAP_CAST) && node->type == half)) return node->type == half;
  bool copies = node->prim == PRIM_VIEW || node->prim == PRIM_CONCAT || node_is_map(node, MAP_CAST);
  for (int i = 0; copies && i < node->input_count; i++) copies = copies_halves(node->inputs[i], half);
  return copies;
}

// The elements of the panels are words of adjacent k. Halves stay halves, and are widened as they are used.
Buffer *pack_for_cpu(Planner *planner, Node *matrices, DType type) {
  int length = word_length(type);
  if (type == DT_F32 && dtype_is_half(matrices->exact_type) && copies_halves(matrices, matrices->exact_type))
    type = matrices->exact_type;
  if (length > 1) {
    Dim batch = shape_product(&matrices->shape, 0, matrices->shape.rank - 2), columns = node_dim(matrices, -1);
    Dim words = dim_div(node_dim(matrices, -2), dim_const(length));
    Node *interleaved = g_move_axis(g_reshape(matrices, SHAPE(batch, words, dim_const(length), columns)), 2, 3);
    matrices = g_reshape(interleaved, SHAPE(batch, words, dim_times(columns, length)));
  }
  return weight_buffer(planner, g_cast(pack_panels(matrices, planner->plan->target.weight_panel * length), type));
}

// Strips the padding along K. The other operand is zero there, so those rows may hold any finite weights.
static Node *without_added_rows(Node *matrices) {
  if (!node_is_view(matrices, VIEW_PAD) || matrices->inputs[0]->shape.rank != matrices->shape.rank) return matrices;
  Node *source = matrices->inputs[0];
  int rows = matrices->shape.rank - 2;
  Dim k = node_dim(matrices, rows);
  return dim_proves_le(node_dim(source, rows), k) && padded_to(source, rows, k) == matrices ? source : matrices;
}

static bool has_blocks_of(const Dequantized *parts, int64_t block) {
  return node_is_blockwise(parts->scale, 0, dim_const(block)) &&
         node_is_blockwise(parts->zero_point, 0, dim_const(block));
}

// The number of k that share a scale and a zero point, or 0 if that is too few for the kernels.
static int64_t block_length(const Dequantized *parts) {
  int64_t k = node_dim(parts->values, 0).constant;
  if (has_blocks_of(parts, k)) return round_up(k, LONGEST_BLOCK);
  for (int block = LONGEST_BLOCK; block >= SHORTEST_BLOCK; block /= 2)
    if (has_blocks_of(parts, block)) return block;
  return 0;
}

// Packs [K, N] quantised values into [N, words]. Concatenated matrices are packed one by one, which needs no masks.
static Node *words_of(Node *values, const Quantization *quant, int low, Dim k) {
  Graph *graph = values->graph;
  if (values->prim == PRIM_CONCAT && values->concat_axis == 1) {
    Node **parts = NEW(graph->arena, Node *, values->input_count);
    for (int i = 0; i < values->input_count; i++) parts[i] = words_of(values->inputs[i], quant, low, k);
    return g_concat(parts, values->input_count, 0);
  }
  if (dtype_is_float8(values->type)) values = g_bitcast(values, DT_U8);
  int bits = quant->bits, per_word = 32 / bits, chunk = quant->interleave ? quant->interleave : per_word;
  Dim word = graph_axis(graph, 1), vector = dim_div(word, dim_const(VECTOR_WORDS));
  Dim first = dim_add(dim_times(word, chunk), dim_times(vector, (int64_t)VECTOR_WORDS * (per_word - chunk)));
  Shape shape = SHAPE(node_dim(values, 1), dim_div(k, dim_const(per_word)));
  Node *words = g_number(graph, DT_I32, 0);
  for (int i = 0; i < per_word; i++) {
    Shape at = SHAPE(dim_plus(first, i / chunk * VECTOR_WORDS * chunk + i % chunk), graph_axis(graph, 0));
    Node *field = g_with_number(MAP_SUB, g_cast(g_padded_view(values, shape, at, NULL), DT_I32), low);
    words = g_binary(MAP_OR, words, g_with_number(MAP_SHL, field, quant_shift(bits, i)));
  }
  return words;
}

static Buffer *block_table(Planner *planner, Node *values, const Quantization *quant, DType type) {
  Dim blocks = dim_ceil_div(node_dim(values, 0), dim_const(quant->block_size));
  Node *firsts =
      padded_to(g_slice(values, 0, dim_const(0), blocks, quant->block_size), 0, dim_const(quant->block_count));
  int panel = planner->plan->target.weight_panel;
  return weight_buffer(planner, g_cast(pack_panels(firsts, panel ? panel : GPU_SCALE_PANEL), type));
}

static bool is_small_whole_number(const Node *x) {
  return x->prim == PRIM_LITERAL && fabs(x->literal.real) <= LARGEST_ZERO && x->literal.real == floor(x->literal.real);
}

// A vector of 2-bit weights spans 64 of K. That is more than a k-tile of tf32, and more blocks of 16 than a GPU's
// loaders have room for. Cooperative matrices decode only 4 bits as they load.
static int packed_bits(const Target *target, const Quantization *quant, QuantRange range) {
  bool takes_2_bits = quant->interleave != 1 && quant->block_size > SHORTEST_BLOCK && !target->workgroup_coopmat[0].m;
  return range.high - range.low >= 16 ? 8 : range.high - range.low >= 4 || !takes_2_bits ? 4 : 2;
}

// Twice a float4 is a small integer, which the CPU's kernels take.
static Dequantized float4_as_integers(Dequantized parts) {
  Node *values = g_cast(g_with_number(MAP_MUL, float4_values(parts.values), 2), DT_I8);
  return (Dequantized){values, parts.zero_point, g_with_number(MAP_MUL, parts.scale, 0.5), DT_NONE};
}

static bool are_coarse(Planner *planner, Node *values) {
  const NodeList *coarse = &planner->graph->coarse_weights;
  NodeList nodes = coarse->count ? graph_reachable(planner->arena, &values, 1) : (NodeList){0};
  for (int i = 0; i < nodes.count; i++) {
    int found = 0;
    while (found < coarse->count && coarse->items[found] != nodes.items[i]) found++;
    if (nodes.items[i]->prim == PRIM_CONSTANT && found == coarse->count) return false;
  }
  return coarse->count;
}

bool pack_quantized(Planner *planner, Node *matrices, DType type, Matrix *packed) {
  Dequantized parts;
  Node *source = without_added_rows(matrices);
  if (!dim_is(shape_product(&source->shape, 0, source->shape.rank - 2), 1)) return false;
  if (!dequantized_match(g_reshape(source, SHAPE(node_dim(source, -2), node_dim(source, -1))), &parts)) return false;
  if (planner->plan->target.is_cpu && parts.format == DT_F4E2M1) parts = float4_as_integers(parts);
  if (parts.format == DT_F8E8M0) return false;
  QuantRange range = parts.format ? (QuantRange){0, (1 << dtype_bits(parts.format)) - 1} : quant_range(parts.values);
  Quantization quant = {.format = parts.format, .block_size = block_length(&parts)};
  if (!quant.block_size) return false;
  if (target_uses_mma(&planner->plan->target, planner->plan->precision, type)) quant.interleave = 4 / dtype_size(type);
  quant.bits = packed_bits(&planner->plan->target, &quant, range);
  quant.takes_bytes = planner->plan->target.is_cpu && !planner->plan->kernel_options.keeps_activations &&
                      quant.bits == 4 && are_coarse(planner, parts.values);

  Dim k = dim_round_up(node_dim(matrices, -2), QUANT_VECTOR_BITS / quant.bits);
  quant.block_count = ceil_div(k.constant, quant.block_size);
  quant.scales =
      block_table(planner, g_with_number(MAP_MUL, parts.scale, quant_scale_factor(quant.format, type)), &quant, type);
  Node *zero_point = g_with_number(MAP_SUB, parts.zero_point, range.low);
  if (is_small_whole_number(zero_point))
    quant.zero_point = (int)zero_point->literal.real;
  else
    quant.zero_points = block_table(planner, zero_point, &quant, type);

  Node *words = words_of(parts.values, &quant, range.low, k);
  int panel = planner->plan->target.weight_panel;
  *packed = (Matrix){.buffer = weight_buffer(planner, panel ? pack_panels(g_move_axis(words, 0, 1), panel) : words),
                     .row_stride = dim_const(1),
                     .column_stride = node_dim(words, 1),
                     .panel = panel,
                     .quant = quant};
  return true;
}

Matrix pack_indexed(Planner *planner, Node *table, DType type) {
  Graph *graph = table->graph;
  int panel = planner->plan->target.weight_panel;
  Node *source = without_added_rows(table);
  Dim count = node_dim(table, 0), k = node_dim(table, 1), n = node_dim(table, 2);
  Dim columns = dim_round_up(n, panel ? panel : GPU_SCALE_PANEL), column = graph_axis(graph, 2);
  // The last column is repeated, since padding with zeros would hide that the table is quantised.
  if (!dim_same(columns, n)) column = dim_min(column, dim_plus(n, -1));
  Node *wide = g_view(source, SHAPE(node_dim(source, 1), count, columns),
                      SHAPE(graph_axis(graph, 1), graph_axis(graph, 0), column));
  wide = padded_to(g_reshape(wide, SHAPE(node_dim(source, 1), dim_mul(count, columns))), 0, k);
  Matrix packed;
  if (!pack_quantized(planner, wide, type, &packed)) {
    Node *dense = panel ? pack_panels(wide, panel) : g_move_axis(wide, 1, 0);
    packed = (Matrix){.buffer = weight_buffer(planner, g_cast(dense, type)),
                      .row_stride = dim_const(panel ? panel : 1),
                      .column_stride = panel ? dim_const(1) : k,
                      .panel = panel};
  }
  packed.index = (MatrixIndex){.count = count.constant, .columns = columns.constant};
  return packed;
}
