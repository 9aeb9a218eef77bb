// Matches dequantisation through views, concats and arithmetic, and finds how its scales and zero points vary.
#include "graph/dequantized.h"

#include "graph/build.h"

enum { MAX_DEPTH = 20, MAX_VISITS = 2048 };

typedef struct MatchBudget {
  int depth, visits;
} MatchBudget;

static bool match(MatchBudget *budget, Node *node, Dequantized *parts);

static Node *joined(const Node *concat, Node **parts) {
  bool is_uniform = true;
  for (int i = 0; i < concat->input_count; i++)
    is_uniform &= parts[i]->prim == PRIM_LITERAL && parts[i]->literal.integer == parts[0]->literal.integer;
  if (is_uniform) return g_literal(concat->graph, parts[0]->type, concat->shape, parts[0]->literal);
  return g_concat(parts, concat->input_count, concat->concat_axis);
}

static bool match_concat(MatchBudget *budget, const Node *concat, Dequantized *parts) {
  int count = concat->input_count;
  Node **values = NEW(concat->graph->arena, Node *, 3 * (size_t)count);
  Node **zero_points = values + count, **scales = zero_points + count;
  for (int i = 0; i < count; i++) {
    DType format = parts->format;
    if (!match(budget, concat->inputs[i], parts)) return false;
    if (i && (parts->values->type != values[0]->type || parts->format != format)) return false;
    values[i] = parts->values;
    zero_points[i] = parts->zero_point;
    scales[i] = parts->scale;
  }
  parts->values = joined(concat, values);
  parts->zero_point = joined(concat, zero_points);
  parts->scale = joined(concat, scales);
  return true;
}

static bool match_map(MatchBudget *budget, const Node *map, Dequantized *parts) {
  Node *const *inputs = map->inputs;
  bool is_float = dtype_is_float(map->type);
  if (map->op == MAP_CAST) return (is_float || !dtype_is_float(inputs[0]->type)) && match(budget, inputs[0], parts);
  if (map->op == MAP_SUB) {
    if (!match(budget, inputs[0], parts) || !node_is_number(parts->scale, 1) || parts->format) return false;
    parts->zero_point = g_add(parts->zero_point, g_cast(inputs[1], DT_F32));
    return true;
  }
  int sides = !is_float ? 0 : map->op == MAP_MUL ? 2 : map->op == MAP_DIV;
  for (int side = 0; side < sides; side++) {
    if (!match(budget, inputs[side], parts)) continue;
    parts->scale = g_binary(map->op, parts->scale, g_cast(inputs[1 - side], DT_F32));
    return true;
  }
  return false;
}

static bool match_inputs(MatchBudget *budget, const Node *node, Dequantized *parts) {
  if (node->prim == PRIM_MAP) return match_map(budget, node, parts);
  if (node->prim == PRIM_CONCAT) return match_concat(budget, node, parts);
  if (node->prim != PRIM_VIEW || node->view.kind == VIEW_PAD || !match(budget, node->inputs[0], parts)) return false;
  parts->values = g_rebuild(node, &parts->values);
  parts->zero_point = g_rebuild(node, &parts->zero_point);
  parts->scale = g_rebuild(node, &parts->scale);
  return true;
}

// With its sign and its other three bits moved to their places in a float8_e4m3fn, a float4 is 64 times that.
Node *float4_values(Node *codes) {
  Node *sign = g_with_number(MAP_SHL, g_with_number(MAP_AND, codes, 8), 4);
  Node *spread = g_binary(MAP_OR, sign, g_with_number(MAP_SHL, g_with_number(MAP_AND, codes, 7), 2));
  return g_with_number(MAP_MUL, g_cast(g_bitcast(spread, DT_F8E4M3FN), DT_F32), 64);
}

// The codes of which the node is float4_values, or NULL.
static Node *float4_codes(Node *node) {
  static const MapOp PATH[] = {MAP_MUL, MAP_CAST, MAP_BITCAST, MAP_OR, MAP_SHL, MAP_AND};
  Node *codes = node;
  for (int i = 0; i < COUNT_OF(PATH); i++, codes = codes->inputs[0])
    if (!node_is_map(codes, PATH[i])) return NULL;
  return codes->type == DT_U8 && float4_values(codes) == node ? codes : NULL;
}

static bool match(MatchBudget *budget, Node *node, Dequantized *parts) {
  Node *codes = float4_codes(node);
  if (codes || dtype_is_byte(node->type) || dtype_is_coded(node->type)) {
    parts->values = codes ? codes : node;
    parts->format = codes ? DT_F4E2M1 : dtype_is_coded(node->type) ? node->type : DT_NONE;
    parts->zero_point = g_literal(node->graph, DT_F32, node->shape, (Scalar){.real = 0});
    parts->scale = g_literal(node->graph, DT_F32, node->shape, (Scalar){.real = 1});
    return true;
  }
  if (node->type != DT_F32 && node->type != DT_I32 && !dtype_is_half(node->type)) return false;
  if (budget->depth == MAX_DEPTH || ++budget->visits > MAX_VISITS) return false;
  budget->depth++;
  bool matches = match_inputs(budget, node, parts);
  budget->depth--;
  return matches;
}

bool dequantized_match(Node *node, Dequantized *parts) {
  *parts = (Dequantized){0};
  return match(&(MatchBudget){0}, node, parts);
}

static QuantRange range_within(const Node *node, int depth);

// The node's range if no arithmetic wrapped around, or `whole` if that is unknown.
static QuantRange unwrapped_range(const Node *node, int depth, QuantRange whole) {
  if (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD) return range_within(node->inputs[0], depth);
  if (node->prim == PRIM_CONCAT) {
    QuantRange all = {whole.high, whole.low};
    for (int i = 0; i < node->input_count; i++) {
      QuantRange part = range_within(node->inputs[i], MAX(depth, MAX_DEPTH / 2));
      all = (QuantRange){MIN(all.low, part.low), MAX(all.high, part.high)};
    }
    return all;
  }
  if (node->prim != PRIM_MAP || !dtype_is_byte(node->inputs[0]->type)) return whole;
  if (node->op == MAP_CAST) return range_within(node->inputs[0], depth);
  if (node->input_count != 2 || node->inputs[1]->prim != PRIM_LITERAL) return whole;
  int number = (int)node->inputs[1]->literal.integer;
  if (node->op == MAP_AND && number >= 0) return (QuantRange){0, number};
  QuantRange source = range_within(node->inputs[0], depth);
  if (node->op == MAP_SUB) return (QuantRange){source.low - number, source.high - number};
  bool fills_bits = source.low == 0 && !(source.high & (source.high + 1));
  return node->op == MAP_XOR && fills_bits && number >= 0 && number <= source.high ? source : whole;
}

static QuantRange range_within(const Node *node, int depth) {
  QuantRange whole = node->type == DT_I8 ? (QuantRange){INT8_MIN, INT8_MAX} : (QuantRange){0, UINT8_MAX};
  QuantRange range = depth < MAX_DEPTH ? unwrapped_range(node, depth + 1, whole) : whole;
  return range.low >= whole.low && range.high <= whole.high ? range : whole;
}

QuantRange quant_range(const Node *values) { return range_within(values, 0); }

static bool may_depend(const Node *node, Shape at, Dim variable, int depth, int *visits) {
  bool is_used = false;
  for (int axis = 0; axis < at.rank; axis++) is_used |= dim_uses(at.dims[axis], variable);
  if (!is_used || node->prim == PRIM_LITERAL) return false;
  if (depth == MAX_DEPTH || ++*visits > MAX_VISITS) return true;
  if (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD)
    return may_depend(node->inputs[0], view_source_at(node, &at), variable, depth + 1, visits);
  bool is_concat = node->prim == PRIM_CONCAT;
  if (is_concat ? dim_uses(at.dims[node->concat_axis], variable) : node->prim != PRIM_MAP) return true;
  for (int i = 0; i < node->input_count; i++) {
    if (is_concat)
      at.dims[node->concat_axis] = dim_index(node->graph->dims, node_dim(node->inputs[i], node->concat_axis));
    if (may_depend(node->inputs[i], at, variable, depth + 1, visits)) return true;
  }
  return false;
}

bool node_is_blockwise(const Node *node, int axis, Dim block) {
  DimPool *dims = node->graph->dims;
  Shape at = node->shape;
  Dim within = dim_index(dims, block);
  for (int i = 0; i < at.rank; i++) {
    Dim extent = i != axis ? at.dims[i] : dim_same(at.dims[i], block) ? dim_const(1) : dim_ceil_div(at.dims[i], block);
    at.dims[i] = dim_is(extent, 1) ? dim_const(0) : dim_index(dims, extent);
  }
  at.dims[axis] = dim_add(dim_mul(at.dims[axis], block), within);
  return !may_depend(node, at, within, 0, &(int){0});
}
