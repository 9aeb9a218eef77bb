// The linear models and support vector machines of ai.onnx.ml, as GEMMs.
#include <math.h>

#include "onnx/ops/classical.h"

// The attribute as [rows, features], where `x` is [any, features]. These models come from float64 fits of raw
// features, and ONNX Runtime keeps them in float32 even where a program's CUDA provider means TF32.
static Node *attribute_matrix(const Op *op, const char *name, int64_t rows, const Node *x) {
  op->graph->avoids_tf32 = true;
  Reals values = attr_floats(op, name);
  REQUIRE(rows > 0 && values.count && values.count % rows == 0, "attribute '%s' does not have %lld equal rows", name,
          (long long)rows);
  REQUIRE(dim_decide_eq(node_dim(x, 1), dim_const(values.count / rows)),
          "the input must have %lld features, but has %lld", (long long)(values.count / rows),
          (long long)dim_hint(node_dim(x, 1)));
  return constant_of_reals(op->graph, DT_F32, SHAPE(dim_const(rows), dim_const(values.count / rows)), values.at);
}

static Node *linear_scores(Op *op, int64_t targets, const char *intercepts) {
  Node *x = feature_rows(op, DT_F32), *weights = swap_last_axes(attribute_matrix(op, "coefficients", targets, x));
  return g_add(g_matmul(x, weights), attr_vector(op, intercepts, 0));
}

void lower_linear_regressor(Op *op) {
  Node *scores = linear_scores(op, attr_int(op, "targets", 1), "intercepts");
  out(op, 0, post_transform((PostTransform)attr_choice(op, "post_transform"), scores));
}

void lower_linear_classifier(Op *op) {
  int classes = class_count(op, "classlabels_ints"), intercepts = attr_floats(op, "intercepts").count;
  bool has_one_score = classes == 2 && intercepts == 1;
  PostTransform transform = (PostTransform)attr_choice(op, "post_transform");
  Node *scores = linear_scores(op, has_one_score ? 1 : classes, "intercepts");
  out_labels(op, "classlabels_ints",
             has_one_score ? g_binary(MAP_LT, number_like(scores, 0), scores)
                           : arg_extreme(op, MAP_MAX, scores, 1, false));
  out(op, 1,
      has_one_score ? two_class_scores(transform, scores, transform == POST_NONE) : post_transform(transform, scores));
}

// Files list the support vectors class by class, so a float32 sum over them would grow large before it cancels, and
// lose digits. Taking rows from each eighth of the list in turn keeps the partial sums small.
static Node *interleaved_rows(Node *matrix) {
  enum { PARTS = 8 };
  int64_t count = node_dim(matrix, 0).constant, *order = NEW(matrix->graph->arena, int64_t, count),
          run = ceil_div(count, PARTS), at = 0;
  for (int64_t first = 0; first < run; first++)
    for (int64_t row = first; row < count; row += run) order[at++] = row;
  return take(matrix, 0, g_constant_copy(matrix->graph, DT_I64, SHAPE(dim_const(count)), order));
}

static Node *squared_lengths(Node *x) {
  unsigned last = 1U << (x->shape.rank - 1);
  return g_reduce(MAP_ADD, g_mul(x, x), last);
}

// exp(-gamma |x - v|^2). Expanding the square makes it a GEMM, whose terms cancel for rows near a vector, which matter
// most. So it is expanded around the vectors' mean, and only if the terms of the exponent then stay small.
static Node *radial_kernel(const Op *op, Node *x, Node *vectors, double gamma) {
  const double largest_term = 16, farthest_row = 1e15;
  Reals values = attr_floats(op, "support_vectors");
  int count = (int)node_dim(vectors, 0).constant, features = values.count / count;
  double *mean = NEW(op->arena, double, features);
  for (int i = 0; i < values.count; i++) mean[i % features] += values.at[i] / count;
  bool expands = gamma > 1 / farthest_row;
  for (int row = 0; row < count; row++) {
    double length = 0;
    for (int i = 0; i < features; i++) length += pow(values.at[row * features + i] - mean[i], 2);
    expands &= gamma * length <= largest_term;
  }
  if (!expands) {
    Node *distances = drop_axes(squared_lengths(g_sub(insert_axis(x, 1), vectors)), 1U << 2);
    return g_unary(MAP_EXP, g_with_number(MAP_MUL, distances, -gamma));
  }
  Node *centre = table_of(op->graph, DT_F32, features, mean);
  x = clamp(g_sub(x, centre), -farthest_row, farthest_row), vectors = g_sub(vectors, centre);
  Node *dots = g_matmul(x, swap_last_axes(g_with_number(MAP_MUL, vectors, 2 * gamma)));
  dots = g_add(dots, g_with_number(MAP_MUL, flattened(squared_lengths(vectors)), -gamma));
  return g_unary(MAP_EXP, g_add(dots, g_with_number(MAP_MUL, squared_lengths(x), -gamma)));
}

// The kernel function of each row and each support vector: [rows, vectors], interleaved. NULL if there are none, as in
// liblinear.
static Node *kernel_values(Op *op, int64_t vector_count) {
  enum { LINEAR, POLY, RBF, SIGMOID };
  int kernel = attr_choice(op, "kernel_type");
  Reals given = attr_floats(op, "kernel_params");
  REQUIRE(!given.count || given.count == 3, "attribute 'kernel_params' must hold gamma, coef0 and the degree");
  double gamma = given.count ? given.at[0] : 0, offset = given.count ? given.at[1] : 0;
  if (!attr_floats(op, "support_vectors").count && !vector_count) return NULL;
  Node *x = feature_rows(op, DT_F32),
       *vectors = interleaved_rows(attribute_matrix(op, "support_vectors", vector_count, x));
  if (kernel == RBF) return radial_kernel(op, x, vectors, gamma);
  if (kernel == LINEAR) return g_matmul(x, swap_last_axes(vectors));
  Node *dots = g_with_number(MAP_ADD, g_matmul(x, swap_last_axes(g_with_number(MAP_MUL, vectors, gamma))), offset);
  return kernel == SIGMOID ? g_unary(MAP_TANH, dots) : g_with_number(MAP_POW, dots, given.count ? given.at[2] : 0);
}

void lower_svm_regressor(Op *op) {
  Node *kernels = kernel_values(op, attr_int(op, "n_supports", 0));
  Node *scores =
      kernels
          ? g_add(g_matmul(kernels, interleaved_rows(swap_last_axes(attribute_matrix(op, "coefficients", 1, kernels)))),
                  attr_vector(op, "rho", 0))
          : linear_scores(op, 1, "rho");
  if (attr_int(op, "one_class", 0))
    scores =
        g_select(g_binary(MAP_LT, number_like(scores, 0), scores), number_like(scores, 1), number_like(scores, -1));
  out(op, 0, post_transform((PostTransform)attr_choice(op, "post_transform"), scores));
}

// libsvm has a classifier for each pair of classes i < j, which weighs the vectors of i by row j - 1 of the
// coefficients and those of j by row i. Its vote goes to i if its score is positive. Returns the pairs' scores.
static Node *vote_by_pairs(Op *op, Node *kernels, Ints per_class, int64_t vector_count) {
  int64_t classes = per_class.count, pairs = classes * (classes - 1) / 2;
  Reals coefficients = attr_floats(op, "coefficients");
  REQUIRE(pairs && coefficients.count == (classes - 1) * vector_count && attr_floats(op, "rho").count == pairs,
          "attributes 'coefficients' and 'rho' do not fit %lld classes and %lld vectors", (long long)classes,
          (long long)vector_count);
  REQUIRE(pairs <= INT32_MAX / MAX(vector_count, classes), "%lld classes are too many", (long long)classes);
  double *weights = NEW(op->arena, double, vector_count *pairs), *gains = NEW(op->arena, double, pairs *classes);
  for (int64_t i = 0, pair = 0, first_of_i = 0; i < classes; first_of_i += per_class.at[i++]) {
    for (int64_t j = i + 1, first_of_j = first_of_i + per_class.at[i]; j < classes;
         first_of_j += per_class.at[j++], pair++) {
      for (int64_t v = first_of_i; v < first_of_i + per_class.at[i]; v++)
        weights[v * pairs + pair] = coefficients.at[(j - 1) * vector_count + v];
      for (int64_t v = first_of_j; v < first_of_j + per_class.at[j]; v++)
        weights[v * pairs + pair] = coefficients.at[i * vector_count + v];
      gains[pair * classes + i] = 1;
      gains[pair * classes + j] = -1;
    }
  }
  Node *scores = g_matmul(kernels, interleaved_rows(constant_of_reals(
                                       op->graph, DT_F32, SHAPE(dim_const(vector_count), dim_const(pairs)), weights)));
  scores = g_add(scores, attr_vector(op, "rho", 0));
  // A class's wins less its losses rank the classes as its votes do.
  Node *outcomes =
      g_select(g_binary(MAP_LT, number_like(scores, 0), scores), number_like(scores, 1), number_like(scores, -1));
  Node *votes =
      g_matmul(outcomes, constant_of_reals(op->graph, DT_F32, SHAPE(dim_const(pairs), dim_const(classes)), gains));
  out_labels(op, "classlabels_ints", arg_extreme(op, MAP_MAX, votes, 1, false));
  return scores;
}

void lower_svm_classifier(Op *op) {
  int classes = class_count(op, "classlabels_ints");
  PostTransform transform = (PostTransform)attr_choice(op, "post_transform");
  Ints per_class = attr_ints(op, "vectors_per_class");
  int64_t vector_count = 0;
  for (int i = 0; i < per_class.count; i++) {
    REQUIRE(per_class.count == classes && per_class.at[i] >= 0 && per_class.at[i] < INT32_MAX,
            "attribute 'vectors_per_class' does not fit the classes");
    vector_count += per_class.at[i];
  }
  Node *kernels = kernel_values(op, vector_count);
  Node *scores = kernels ? vote_by_pairs(op, kernels, per_class, vector_count) : linear_scores(op, classes, "rho");
  if (!kernels) out_labels(op, "classlabels_ints", arg_extreme(op, MAP_MAX, scores, 1, false));
  Node *slopes = attr_vector(op, "prob_a", 0), *offsets = attr_vector(op, "prob_b", 0);
  if (!slopes->shape.rank) {
    out(op, 1,
        kernels && classes == 2 ? two_class_scores(transform, scores, false) : post_transform(transform, scores));
    return;
  }
  if (!kernels || transform != POST_NONE)
    fail(ERROR_UNSUPPORTED, "probabilities need support vectors, and no post_transform");
  // Platt scaling gives each pair's probability. The reader has added the node that couples them.
  out(op, 1, clamp(g_unary(MAP_SIGMOID, g_unary(MAP_NEG, g_add(g_mul(scores, slopes), offsets))), 1e-7, 1 - 1e-7));
}
