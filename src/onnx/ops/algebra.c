// Einsum and Det.
#include <string.h>

#include "onnx/ops/parts.h"

// The axes that an ellipsis stands for come first, aligned at their ends. Letters follow in the order of ASCII.
enum { LETTER_COUNT = 26, FIRST_LETTER = MAX_RANK, LABEL_COUNT = FIRST_LETTER + 2 * LETTER_COUNT };

typedef uint64_t LabelSet;

typedef struct Labels {
  int count;
  int at[MAX_RANK];
} Labels;

typedef struct Term {
  Node *node;
  Labels labels;
} Term;

static LabelSet set_of(const Labels *labels) {
  LabelSet set = 0;
  for (int i = 0; i < labels->count; i++) set |= (LabelSet)1 << labels->at[i];
  return set;
}

static void push_label(Labels *labels, int label) {
  if (labels->count == MAX_RANK) fail(ERROR_UNSUPPORTED, "the equation needs more than %d axes", MAX_RANK);
  labels->at[labels->count++] = label;
}

// Appends, in their order, those of `from` that are in the set.
static void push_labels(Labels *labels, const Labels *from, LabelSet set) {
  for (int i = 0; i < from->count; i++)
    if (set >> from->at[i] & 1) push_label(labels, from->at[i]);
}

static int position_of(const Labels *labels, int label) {
  for (int i = 0; i < labels->count; i++)
    if (labels->at[i] == label) return i;
  return -1;
}

static int letter_label(char letter) {
  if (letter >= 'A' && letter <= 'Z') return FIRST_LETTER + letter - 'A';
  return letter >= 'a' && letter <= 'z' ? FIRST_LETTER + LETTER_COUNT + letter - 'a' : -1;
}

static Labels parse_labels(const char *text, size_t length, int ellipsis_rank) {
  Labels labels = {0};
  bool has_ellipsis = false;
  for (size_t i = 0; i < length; i++) {
    if (text[i] == ' ') continue;
    if (!has_ellipsis && !strncmp(text + i, "...", 3)) {
      for (int axis = FIRST_LETTER - ellipsis_rank; axis < FIRST_LETTER; axis++) push_label(&labels, axis);
      has_ellipsis = true;
      i += 2;
      continue;
    }
    REQUIRE(letter_label(text[i]) >= 0, "the equation has a stray '%c'", text[i]);
    push_label(&labels, letter_label(text[i]));
  }
  return labels;
}

static Term parse_term(Node *node, const char *text, size_t length) {
  int letters = parse_labels(text, length, 0).count;
  Term term = {node, parse_labels(text, length, MAX(node->shape.rank - letters, 0))};
  REQUIRE(term.labels.count == node->shape.rank, "the term '%.*s' does not fit the shape %s", (int)length, text,
          shape_string(node->graph->arena, &node->shape));
  return term;
}

// `text` is what follows the inputs. With no arrow, the result has the ellipsis and the letters that appear once.
static Labels parse_result(const char *text, const Term *terms, int count) {
  int uses[LABEL_COUNT] = {0}, ellipsis_rank = 0;
  for (int t = 0; t < count; t++)
    for (int i = 0; i < terms[t].labels.count; i++) uses[terms[t].labels.at[i]]++;
  for (int label = 0; label < FIRST_LETTER; label++) ellipsis_rank += uses[label] > 0;
  Labels result = {0};
  if (!*text) {
    for (int label = 0; label < LABEL_COUNT; label++)
      if (label < FIRST_LETTER ? uses[label] : uses[label] == 1) push_label(&result, label);
    return result;
  }
  REQUIRE(!strncmp(text, "->", 2), "the equation does not have one term for each of the %d inputs", count);
  result = parse_labels(text + 2, strlen(text + 2), ellipsis_rank);
  for (int i = 0; i < result.count; i++)
    REQUIRE(uses[result.at[i]] && position_of(&result, result.at[i]) == i,
            "each letter of the result '%s' must appear there once, and in an input", text + 2);
  return result;
}

static bool is_one(Dim size) { return dim_hint(size) == 1 && dim_decide_eq(size, dim_const(1)); }

static void find_sizes(const Term *terms, int count, Dim *sizes) {
  for (int label = 0; label < LABEL_COUNT; label++) sizes[label] = dim_const(1);
  for (int t = 0; t < count; t++)
    for (int i = 0; i < terms[t].labels.count; i++) {
      Dim *size = &sizes[terms[t].labels.at[i]], own = node_dim(terms[t].node, i);
      if (dim_same(*size, own) || dim_is(own, 1)) continue;
      if (is_one(*size))
        *size = own;
      else
        REQUIRE(is_one(own) || dim_decide_eq(*size, own), "axis %d of input %d has the size %lld, not %lld", i, t,
                (long long)dim_hint(own), (long long)dim_hint(*size));
    }
}

// Takes diagonals and broadcasts, so that each label has one axis, of its full size.
static Term with_distinct_labels(Term term, const Dim *sizes) {
  Labels distinct = {0};
  Shape shape = {0}, at = {0};
  for (int i = 0; i < term.labels.count; i++) {
    int label = term.labels.at[i];
    if (position_of(&distinct, label) < 0) {
      push_label(&distinct, label);
      shape_push(&shape, sizes[label]);
    }
    bool is_full = dim_decide_eq(node_dim(term.node, i), sizes[label]);
    shape_push(&at, is_full ? graph_axis(term.node->graph, position_of(&distinct, label)) : dim_const(0));
  }
  return (Term){g_view(term.node, shape, at), distinct};
}

static Term sum_all_but(Term term, LabelSet kept) {
  unsigned axes = 0;
  for (int i = 0; i < term.labels.count; i++) axes |= (unsigned)!(kept >> term.labels.at[i] & 1) << i;
  Term sum = {drop_axes(g_reduce(MAP_ADD, term.node, axes), axes), {0}};
  push_labels(&sum.labels, &term.labels, kept);
  return sum;
}

static Node *arranged(Term term, const Labels *labels) {
  int order[MAX_RANK] = {0};
  for (int i = 0; i < labels->count; i++) order[i] = position_of(&term.labels, labels->at[i]);
  return g_transpose(term.node, order);
}

static Node *as_matrices(Term term, const Labels *batch, const Labels *rows, const Labels *columns) {
  Labels labels = *batch;
  push_labels(&labels, rows, set_of(rows));
  push_labels(&labels, columns, set_of(columns));
  Node *x = arranged(term, &labels);
  Shape shape = shape_of(batch->count, x->shape.dims);
  shape_push(&shape, shape_product(&x->shape, batch->count, batch->count + rows->count));
  shape_push(&shape, shape_product(&x->shape, batch->count + rows->count, labels.count));
  return g_reshape(x, shape);
}

static Term multiply(Term a, Term b, LabelSet kept, const Dim *sizes) {
  a = sum_all_but(a, kept | set_of(&b.labels));
  b = sum_all_but(b, kept | set_of(&a.labels));
  LabelSet common = set_of(&a.labels) & set_of(&b.labels);
  Labels batch = {0}, depth = {0}, rows = {0}, columns = {0};
  push_labels(&batch, &a.labels, common & kept);
  push_labels(&depth, &a.labels, common & ~kept);
  push_labels(&rows, &a.labels, ~common);
  push_labels(&columns, &b.labels, ~common);
  Node *left = as_matrices(a, &batch, &rows, &depth), *right = as_matrices(b, &batch, &depth, &columns);
  Term product = {depth.count ? g_cast(g_batched_matmul(left, right), left->type) : g_mul(left, right), batch};
  push_labels(&product.labels, &rows, ~common);
  push_labels(&product.labels, &columns, ~common);
  Shape shape = {0};
  for (int i = 0; i < product.labels.count; i++) shape_push(&shape, sizes[product.labels.at[i]]);
  product.node = g_reshape(product.node, shape);
  return product;
}

static void lower_einsum(Op *op) {
  const char *text = attr_string(op, "equation", "");
  int count = MAX(op->node->input_count, 1);
  Term *terms = NEW(op->arena, Term, count);
  for (int i = 0; i < count; i++) {
    REQUIRE(!i || *text++ == ',', "the equation does not have one term for each of the %d inputs", count);
    size_t length = strcspn(text, ",-");
    terms[i] = parse_term(in(op, i), text, length);
    text += length;
  }
  Labels result = parse_result(text, terms, count);
  Dim sizes[LABEL_COUNT];
  find_sizes(terms, count, sizes);
  LabelSet *needed_after = NEW(op->arena, LabelSet, count);
  needed_after[count - 1] = set_of(&result);
  for (int i = count - 1; i > 0; i--) needed_after[i - 1] = needed_after[i] | set_of(&terms[i].labels);

  Term product = with_distinct_labels(terms[0], sizes);
  for (int i = 1; i < count; i++)
    product = multiply(product, with_distinct_labels(terms[i], sizes), needed_after[i], sizes);
  out(op, 0, arranged(sum_all_but(product, set_of(&result)), &result));
}

static Node *first_along(Node *x, int axis) { return g_slice(x, axis, dim_const(0), dim_const(1), 1); }
static Node *rest_along(Node *x, int axis) {
  return g_slice(x, axis, dim_const(1), dim_plus(node_dim(x, axis), -1), 1);
}

// One step of Gaussian elimination with partial pivoting on [batch, n, n]. Returns the factor that it takes out.
static Node *eliminate_column(const Op *op, Node **matrices) {
  Node *a = *matrices;
  Node *best = arg_extreme(op, MAP_MAX, g_unary(MAP_ABS, first_along(a, 2)), 1, false);
  Node *pivot_row = take_along(a, 1, g_broadcast(best, first_along(a, 1)->shape)), *pivot = first_along(pivot_row, 2);
  Node *is_best = g_binary(MAP_EQ, positions(a->graph, node_dim(a, 1), 1, 3), best);
  Node *others = rest_along(g_select(is_best, first_along(a, 1), a), 1), *one = number_like(a, 1);
  Node *divisor = g_select(g_with_number(MAP_EQ, pivot, 0), one, pivot);
  Node *multiples = g_div(first_along(others, 2), divisor);
  *matrices = rest_along(g_sub(others, g_mul(multiples, pivot_row)), 2);
  Node *negated = g_unary(MAP_NEG, pivot);
  return g_select(g_with_number(MAP_EQ, best, 0), pivot, negated);
}

static void lower_det(Op *op) {
  Node *x = in(op, 0);
  REQUIRE(x->shape.rank >= 2 && dim_decide_eq(node_dim(x, -1), node_dim(x, -2)), "%s does not hold square matrices",
          shape_string(op->arena, &x->shape));
  Shape batch = shape_of(x->shape.rank - 2, x->shape.dims);
  int64_t size = dim_specialize(node_dim(x, -1));
  Node *matrices = g_reshape(widened(x), SHAPE(shape_count(&batch), dim_const(size), dim_const(size)));
  Node *determinant = g_broadcast(number_like(matrices, 1), batch);
  for (int64_t i = 0; i < size; i++)
    determinant = g_mul(determinant, g_reshape(eliminate_column(op, &matrices), batch));
  out(op, 0, g_cast(determinant, x->type));
}

const Operator algebra_operators[] = {
    {"Det", "", 11, 22, lower_det, 0, "X -> Y"},
    {"Einsum", "", 12, 28, lower_einsum, 0, "Inputs* -> Output : equation"},
    {0},
};
