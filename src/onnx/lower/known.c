// Evaluates small nodes whole, pulling single elements from their operands, which may be large leaves.
#include "onnx/lower/known.h"

#include "graph/build.h"
#include "onnx/lower/known_map.h"

enum { MAX_DEPTH = 96 };

// Which inputs an evaluation may read. Data that passes through arithmetic would need a variant for every value it
// takes, so a kernel computes it instead, except from single integers, which are read as symbols.
typedef enum Reading { READ_ANY, READ_SINGLE_INTEGERS } Reading;

typedef struct Facts {
  const Known *elements;
  bool resists_peeking;
  bool is_judged[2], can_force[2]; // by Reading
} Facts;

typedef struct KnownEvaluation {
  KnownValues *values;
  bool is_forced;
  int depth;
} KnownEvaluation;

static Facts *facts_of(KnownValues *values, const Node *node) {
  Facts *facts = table_get(&values->facts, &node->id, sizeof node->id);
  if (!facts) {
    facts = NEW(values->arena, Facts, 1);
    table_put(values->arena, &values->facts, &node->id, sizeof node->id, facts);
  }
  return facts;
}

static bool is_leaf(const Node *node) {
  return node->prim == PRIM_CONSTANT || node->prim == PRIM_LITERAL || node->prim == PRIM_IOTA;
}

static bool is_small(const Node *node) {
  int64_t count = 1;
  for (int axis = 0; axis < node->shape.rank; axis++) {
    Dim size = node->shape.dims[axis];
    if (!dim_is_const(size) || size.constant > MAX_KNOWN_COUNT) return false;
    count *= size.constant;
    if (count > MAX_KNOWN_COUNT) return false;
  }
  return true;
}

static bool has_rule(const Node *node) {
  for (int i = 0; i < node->input_count; i++)
    if (shape_has_data(&node->inputs[i]->shape)) return false;
  switch (node->prim) {
  case PRIM_MAP:
  case PRIM_VIEW:
  case PRIM_CONCAT:
  case PRIM_GATHER:
  case PRIM_SCATTER:
  case PRIM_REDUCE: return is_small(node);
  default: return false;
  }
}

static Shape coordinates_of(const Shape *shape, int64_t position) {
  Shape at = {.rank = shape->rank};
  for (int axis = shape->rank - 1; axis >= 0; axis--) {
    int64_t size = dim_specialize(shape->dims[axis]);
    at.dims[axis] = dim_const(position % size);
    position /= size;
  }
  return at;
}

static const Known *evaluate(KnownEvaluation *evaluation, Node *node);

static bool as_integer(const KnownEvaluation *evaluation, Dim dim, int64_t *integer) {
  if (!dim_is_const(dim) && !evaluation->is_forced) return false;
  *integer = dim_specialize(dim);
  return true;
}

static bool element_at(KnownEvaluation *evaluation, Node *node, const Shape *at, Known *element) {
  if (node->prim == PRIM_LITERAL) {
    *element = (Known){.number = node->literal};
    return true;
  }
  if (node->prim == PRIM_IOTA) {
    *element = known_of_dim(graph_dim_at(node->graph, node->iota, at));
    return true;
  }
  const Known *all = node->prim == PRIM_CONSTANT ? NULL : evaluate(evaluation, node);
  int64_t position;
  if ((!all && node->prim != PRIM_CONSTANT) || !as_integer(evaluation, shape_flatten(&node->shape, at), &position))
    return false;
  *element = all ? all[position] : (Known){.number = scalar_load(node->type, constant_inspect(node), position)};
  return true;
}

static Narrowing narrowing_for(const KnownEvaluation *evaluation, const Node *node) {
  if (evaluation->is_forced) return NARROW_BY_FIXING;
  return node->shape.rank <= 1 && shape_count(&node->shape).constant <= MAX_RANK ? NARROW_BY_COMPARING : NARROW_NOTHING;
}

static bool map_element(KnownEvaluation *evaluation, Node *node, const Shape *at, Known *element) {
  Known operands[3];
  for (int i = 0; i < node->input_count; i++)
    if (!element_at(evaluation, node->inputs[i], at, &operands[i])) return false;
  DType operand_type = node->inputs[node->input_count - 1]->type;
  return known_map(node->op, node->type, operand_type, operands, narrowing_for(evaluation, node), element);
}

static bool view_element(KnownEvaluation *evaluation, Node *node, const Shape *at, Known *element) {
  Node *source = node->inputs[0];
  Shape from = view_source_at(node, at);
  for (int axis = 0; node->view.kind == VIEW_PAD && axis < from.rank; axis++)
    if (!dim_decide_le(dim_const(0), from.dims[axis]) || !dim_decide_lt(from.dims[axis], source->shape.dims[axis]))
      return element_at(evaluation, node->inputs[1], &(Shape){0}, element);
  return element_at(evaluation, source, &from, element);
}

static bool concat_element(KnownEvaluation *evaluation, Node *node, Shape at, Known *element) {
  Dim *along = &at.dims[node->concat_axis];
  for (int i = 0; i < node->input_count; i++) {
    Dim size = node->inputs[i]->shape.dims[node->concat_axis];
    if (dim_decide_lt(*along, size)) return element_at(evaluation, node->inputs[i], &at, element);
    *along = dim_sub(*along, size);
  }
  return false;
}

// Where a gather reads or a scatter writes. An index out of range is left for the run to report.
static bool indexed_coordinates(KnownEvaluation *evaluation, Node *node, const Shape *at, Shape *place) {
  const Shape *bounds = &node->inputs[0]->shape;
  place->rank = bounds->rank;
  for (int axis = 0; axis < bounds->rank; axis++) {
    if (!node->indexed.operand[axis]) {
      place->dims[axis] = graph_dim_at(node->graph, node->indexed.at.dims[axis], at);
      continue;
    }
    Node *indices = node->inputs[node->indexed.operand[axis]];
    Known index;
    int64_t value;
    if (!element_at(evaluation, indices, at, &index) ||
        !as_integer(evaluation, known_dim(index, indices->type), &value))
      return false;
    Dim found = value < 0 ? dim_plus(bounds->dims[axis], value) : dim_const(value);
    if (!dim_decide_le(dim_const(0), found) || !dim_decide_lt(found, bounds->dims[axis])) return false;
    place->dims[axis] = found;
  }
  return true;
}

static bool combine(KnownEvaluation *evaluation, const Node *node, MapOp op, Known *total, Known next) {
  return known_map(op, node->type, node->type, (Known[]){*total, next}, narrowing_for(evaluation, node), total);
}

static bool scatter_element(KnownEvaluation *evaluation, Node *node, const Shape *at, Known *element) {
  Node *updates = node->inputs[1];
  if (!is_small(updates) || !element_at(evaluation, node->inputs[0], at, element)) return false;
  for (int64_t i = 0; i < shape_count(&updates->shape).constant; i++) {
    Shape from = coordinates_of(&updates->shape, i), place;
    Known update;
    if (!indexed_coordinates(evaluation, node, &from, &place) || !element_at(evaluation, updates, &from, &update))
      return false;
    if (!dim_decide_eq(shape_flatten(&node->shape, &place), shape_flatten(&node->shape, at))) continue;
    if (node->indexed.combine == MAP_NONE)
      *element = update;
    else if (!combine(evaluation, node, node->indexed.combine, element, update))
      return false;
  }
  return true;
}

static bool reduce_element(KnownEvaluation *evaluation, Node *node, const Shape *at, Known *element) {
  Node *source = node->inputs[0];
  if (!is_small(source)) return false;
  Shape reduced = source->shape;
  for (int axis = 0; axis < reduced.rank; axis++)
    if (!(node->reduce.axes >> axis & 1U)) reduced.dims[axis] = dim_const(1);
  for (int64_t i = 0; i < shape_count(&reduced).constant; i++) {
    Shape from = coordinates_of(&reduced, i);
    for (int axis = 0; axis < from.rank; axis++) from.dims[axis] = dim_add(from.dims[axis], at->dims[axis]);
    Known next;
    if (!element_at(evaluation, source, &from, i ? &next : element)) return false;
    if (i && !combine(evaluation, node, node->reduce.op, element, next)) return false;
  }
  return true;
}

static bool compute_element(KnownEvaluation *evaluation, Node *node, const Shape *at, Known *element) {
  Shape place;
  switch (node->prim) {
  case PRIM_MAP: return map_element(evaluation, node, at, element);
  case PRIM_VIEW: return view_element(evaluation, node, at, element);
  case PRIM_CONCAT: return concat_element(evaluation, node, *at, element);
  case PRIM_GATHER:
    return indexed_coordinates(evaluation, node, at, &place) &&
           element_at(evaluation, node->inputs[0], &place, element);
  case PRIM_SCATTER: return scatter_element(evaluation, node, at, element);
  case PRIM_REDUCE: return reduce_element(evaluation, node, at, element);
  default: return element_at(evaluation, node, at, element);
  }
}

static int fixed_count(const Node *node) {
  int64_t count = dim_specialize(shape_count(&node->shape));
  if (count > 1 << 20) fail(ERROR_MODEL, "a tensor of sizes or settings has %lld elements", (long long)count);
  return (int)count;
}

static const Known *compute_all(KnownEvaluation *evaluation, Node *node) {
  int count = fixed_count(node);
  KnownValues *values = evaluation->values;
  if (node->prim == PRIM_INPUT) return values->read_input(values->context, node, count);
  Known *elements = NEW(values->arena, Known, MAX(count, 1));
  for (int i = 0; i < count; i++) {
    Shape at = coordinates_of(&node->shape, i);
    if (!compute_element(evaluation, node, &at, &elements[i])) return NULL;
  }
  return elements;
}

static const Known *evaluate(KnownEvaluation *evaluation, Node *node) {
  Facts *facts = facts_of(evaluation->values, node);
  if (facts->elements || (facts->resists_peeking && !evaluation->is_forced)) return facts->elements;
  bool is_taken_whole =
      evaluation->is_forced ? is_leaf(node) || node->prim == PRIM_INPUT : is_leaf(node) && is_small(node);
  if ((!is_taken_whole && !has_rule(node)) || evaluation->depth == MAX_DEPTH) return NULL;
  evaluation->depth++;
  facts->elements = compute_all(evaluation, node);
  facts->resists_peeking = !facts->elements;
  evaluation->depth--;
  return facts->elements;
}

static bool only_moves(const Node *node) {
  return node->prim == PRIM_VIEW || node->prim == PRIM_CONCAT ||
         (node->prim == PRIM_MAP && node->op == MAP_CAST && !dtype_is_float(node->inputs[0]->type));
}

static bool can_force(KnownValues *values, const Node *node, Reading reading, int depth) {
  Facts *facts = facts_of(values, node);
  if (facts->elements || is_leaf(node)) return true;
  if (node->prim == PRIM_INPUT && reading == READ_ANY) return !depth || is_small(node);
  if (node->prim == PRIM_INPUT) return !dtype_is_float(node->type) && dim_is(shape_count(&node->shape), 1);
  if (!has_rule(node) || depth == MAX_DEPTH / 2) return false;
  if (!facts->is_judged[reading]) {
    bool can = true;
    for (int i = 0; can && i < node->input_count; i++)
      can = can_force(values, node->inputs[i], only_moves(node) ? reading : READ_SINGLE_INTEGERS, depth + 1);
    facts->is_judged[reading] = true;
    facts->can_force[reading] = can;
  }
  return facts->can_force[reading];
}

const Known *known_peek(KnownValues *values, Node *node) {
  return is_small(node) ? evaluate(&(KnownEvaluation){.values = values}, node) : NULL;
}

const Known *known_force(KnownValues *values, Node *node, int *count) {
  if (!can_force(values, node, READ_ANY, 0)) return NULL;
  *count = fixed_count(node);
  return evaluate(&(KnownEvaluation){.values = values, .is_forced = true}, node);
}

Node *known_fold(KnownValues *values, Node *node) {
  const Known *elements = has_rule(node) ? known_peek(values, node) : NULL;
  if (!elements) return node;
  int64_t count = shape_count(&node->shape).constant;
  bool is_uniform = true, is_symbolic = false;
  for (int64_t i = 0; i < count; i++) {
    is_symbolic |= !dim_is_const(elements[i].size);
    is_uniform &= elements[i].number.integer == elements->number.integer && dim_same(elements[i].size, elements->size);
  }
  if (is_symbolic) return is_uniform && node->type == DT_I64 ? g_iota(node->graph, node->shape, elements->size) : node;
  // Float weights are left to the passes, which keep track of where they come from. So are float reductions, whose
  // operands a later operator may use to gain accuracy.
  if (dtype_is_float(node->type) && node->is_constant && (!is_uniform || node->prim == PRIM_REDUCE)) return node;
  if (is_uniform) return g_literal(node->graph, node->type, node->shape, elements->number);
  uint8_t data[MAX_KNOWN_COUNT * sizeof(int64_t)];
  for (int64_t i = 0; i < count; i++) scalar_store(node->type, data, i, elements[i].number);
  return g_constant_copy(node->graph, node->type, node->shape, data);
}
