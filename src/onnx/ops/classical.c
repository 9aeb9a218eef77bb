// Operators of ai.onnx.ml: their table, what they share, and the preparation of features.
#include <math.h>

#include "onnx/ops/classical.h"
#include "onnx/ops/integers.h"

Reals attr_numbers(const Op *op, const char *name) {
  const OnnxAttribute *attribute = attr_any(op, name);
  const OnnxTensor *tensor = attribute ? attribute->tensor : NULL;
  if (!tensor) return attr_floats(op, name);
  REQUIRE((dtype_is_float(tensor->type) || tensor->type == DT_U8) && tensor->count <= INT32_MAX,
          "attribute '%s' cannot be this tensor of %s", name, dtype_name(tensor->type));
  double *values = NEW(op->arena, double, tensor->count);
  for (int64_t i = 0; i < tensor->count; i++) {
    Scalar value = scalar_load(tensor->type, tensor->data.data, i);
    values[i] = map_op_apply(MAP_CAST, DT_F64, tensor->type, &value).real;
  }
  return (Reals){(int)tensor->count, values};
}

Node *attr_vector(const Op *op, const char *name, double fallback) {
  Reals values = attr_floats(op, name);
  if (!values.count) return g_number(op->graph, DT_F32, fallback);
  return table_of(op->graph, DT_F32, values.count, values.at);
}

Node *table_of(Graph *graph, DType type, int count, const double *values) {
  return constant_of_reals(graph, type, SHAPE(dim_const(count)), values);
}

Node *feature_rows(Op *op, DType type) {
  Node *x = in(op, 0)->shape.rank == 1 ? insert_axis(in(op, 0), 0) : in_ranked(op, 0, 2);
  return g_cast(x, type);
}

// The operators define the inverse of erf by Winitzki's approximation.
static Node *probit(Node *probability) {
  const double a = 0.147, pi = 3.14159265358979323846;
  Node *x = g_with_number(MAP_SUB, g_add(probability, probability), 1), *one = number_like(x, 1);
  Node *logarithm = g_unary(MAP_LOG, g_mul(g_sub(one, x), g_add(one, x)));
  Node *v = g_with_number(MAP_ADD, g_with_number(MAP_MUL, logarithm, 0.5), 2 / (pi * a));
  Node *root = g_unary(MAP_SQRT, g_sub(g_mul(v, v), g_with_number(MAP_DIV, logarithm, a)));
  Node *size = g_unary(MAP_SQRT, g_with_number(MAP_MUL, g_with_number(MAP_MAX, g_sub(root, v), 0), 2));
  return g_select(g_with_number(MAP_LT, x, 0), g_unary(MAP_NEG, size), size);
}

Node *post_transform(PostTransform transform, Node *scores) {
  if (transform == POST_LOGISTIC) return g_unary(MAP_SIGMOID, scores);
  if (transform == POST_PROBIT) return probit(scores);
  if (transform != POST_SOFTMAX_ZERO) return transform == POST_SOFTMAX ? g_softmax(scores, 1) : scores;
  Node *is_zero = g_with_number(MAP_LE, g_unary(MAP_ABS, scores), 1e-7);
  return g_softmax(g_select(is_zero, number_like(scores, -INFINITY), scores), 1);
}

Node *two_class_scores(PostTransform transform, Node *score, bool is_probability) {
  Node *first = is_probability ? g_sub(number_like(score, 1), score) : g_unary(MAP_NEG, score);
  return post_transform(transform, g_concat((Node *[]){first, score}, 2, 1));
}

int class_count(const Op *op, const char *integer_labels) {
  const OnnxAttribute *strings = attr_any(op, "classlabels_strings");
  int integers = attr_ints(op, integer_labels).count, count = strings && strings->count ? strings->count : integers;
  REQUIRE(count, "attribute '%s' or 'classlabels_strings' is needed", integer_labels);
  return count;
}

void out_labels(Op *op, const char *integer_labels, Node *classes) {
  const OnnxAttribute *strings = attr_any(op, "classlabels_strings");
  Ints labels = attr_ints(op, integer_labels);
  classes = g_cast(flattened(classes), DT_I64);
  if (strings && strings->count)
    out(op, 0, classes);
  else
    out(op, 0, take(g_constant_copy(op->graph, DT_I64, SHAPE(dim_const(labels.count)), labels.at), 0, classes));
}

static void lower_array_feature_extractor(Op *op) {
  Node *x = in(op, 0)->shape.rank == 1 ? insert_axis(in(op, 0), 0) : in(op, 0);
  out(op, 0, take(x, checked_axis(-1, x->shape.rank), flattened(in(op, 1))));
}

static void lower_binarizer(Op *op) {
  Node *x = in(op, 0);
  double threshold = attr_float(op, "threshold", 0);
  Node *is_above =
      dtype_is_float(x->type) ? g_binary(MAP_LT, number_like(x, threshold), x) : integer_is_above(x, threshold);
  out(op, 0, g_cast(is_above, x->type));
}

static void lower_scaler(Op *op) {
  Node *x = g_cast(in(op, 0), DT_F32), *centered = g_sub(x, attr_vector(op, "offset", 0));
  out(op, 0, g_mul(centered, attr_vector(op, "scale", 1)));
}

static void lower_normalizer(Op *op) {
  Node *x = g_cast(in(op, 0), DT_F32);
  int order = attr_choice(op, "norm");
  unsigned axes = 1U << checked_axis(-1, x->shape.rank);
  Node *norm = order ? p_norm(op, x, axes, order) : g_reduce(MAP_MAX, x, axes), *scaled = g_div(x, norm);
  out(op, 0, g_select(g_with_number(MAP_EQ, norm, 0), x, scaled));
}

static void lower_imputer(Op *op) {
  Node *x = in(op, 0), *is_missing, *fill;
  if (dtype_is_float(x->type)) {
    double missing = attr_float(op, "replaced_value_float", 0);
    REQUIRE(attr_floats(op, "imputed_value_floats").count, "attribute 'imputed_value_floats' is missing");
    is_missing = isnan(missing) ? is_nan(x) : g_with_number(MAP_EQ, x, missing);
    fill = attr_vector(op, "imputed_value_floats", 0);
  } else {
    Ints values = attr_ints(op, "imputed_value_int64s");
    REQUIRE(values.count, "attribute 'imputed_value_int64s' is missing");
    Scalar missing = {.integer = attr_int(op, "replaced_value_int64", 0)};
    is_missing = g_binary(MAP_EQ, g_cast(x, DT_I64), g_literal(op->graph, DT_I64, (Shape){0}, missing));
    fill = g_constant_copy(op->graph, DT_I64, SHAPE(dim_const(values.count)), values.at);
  }
  out(op, 0, g_select(is_missing, g_cast(fill, x->type), x));
}

// Each input is cut or padded with zeros to its stated width.
static void lower_feature_vectorizer(Op *op) {
  Ints widths = attr_ints(op, "inputdimensions");
  REQUIRE(widths.count && widths.count == op->node->input_count,
          "attribute 'inputdimensions' must have one size for each input");
  Node **parts = NEW(op->arena, Node *, widths.count);
  for (int i = 0; i < widths.count; i++) {
    Node *x = in(op, i)->shape.rank == 1 ? insert_axis(in(op, i), 0) : in_ranked(op, i, 2);
    REQUIRE(widths.at[i] >= 0, "attribute 'inputdimensions' cannot hold %lld", (long long)widths.at[i]);
    parts[i] = with_length(g_cast(x, DT_F32), 1, dim_const(widths.at[i]));
  }
  out(op, 0, g_concat(parts, widths.count, 1));
}

#define POST "post_transform=NONE|SOFTMAX|LOGISTIC|SOFTMAX_ZERO|PROBIT"
#define KERNEL "kernel_params kernel_type=LINEAR|POLY|RBF|SIGMOID support_vectors coefficients rho " POST
#define NODES                                                                                                          \
  "base_values base_values_as_tensor nodes_falsenodeids nodes_featureids ~nodes_hitrates ~nodes_hitrates_as_tensor "   \
  "nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids nodes_truenodeids nodes_values "            \
  "nodes_values_as_tensor " POST

const Operator classical_operators[] = {
    {"ArrayFeatureExtractor", ML_DOMAIN, 1, 1, lower_array_feature_extractor, 0, "X Y -> Z"},
    {"Binarizer", ML_DOMAIN, 1, 1, lower_binarizer, 0, "X -> Y : threshold"},
    {"Normalizer", ML_DOMAIN, 1, 1, lower_normalizer, 0, "X -> Y : norm=MAX|L1|L2"},
    {"Scaler", ML_DOMAIN, 1, 1, lower_scaler, 0, "X -> Y : offset scale"},
    {"TreeEnsemble", ML_DOMAIN, 5, 5, lower_tree_ensemble, 0,
     "X -> Y : aggregate_function=0|1|2|3 leaf_targetids leaf_weights membership_values n_targets "
     "nodes_falseleafs nodes_falsenodeids nodes_featureids ~nodes_hitrates nodes_missing_value_tracks_true "
     "nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids post_transform=0|1|2|3|4 tree_roots"},
    {"CastMap", ML_DOMAIN, 1, 1, NULL, 0,
     "X -> Y : cast_to=TO_FLOAT|TO_STRING|TO_INT64 map_form=DENSE|SPARSE ~max_map"},
    {"CategoryMapper", ML_DOMAIN, 1, 1, NULL, 0, "X -> Y : cats_int64s cats_strings ~default_int64 ~default_string"},
    {"ClassLabel", INTERNAL_DOMAIN, 1, 1, NULL, 0, "classes -> labels : classlabels_strings"},
    {"CoupleProbabilities", INTERNAL_DOMAIN, 1, 1, NULL, 0, "pairwise -> probabilities"},
    {"DictVectorizer", ML_DOMAIN, 1, 1, NULL, 0, "X -> Y : int64_vocabulary string_vocabulary"},
    {"FeatureVectorizer", ML_DOMAIN, 1, 1, lower_feature_vectorizer, 0, "X* -> Y : inputdimensions"},
    {"Imputer", ML_DOMAIN, 1, 1, lower_imputer, 0,
     "X -> Y : ~imputed_value_floats ~imputed_value_int64s ~replaced_value_float ~replaced_value_int64"},
    {"LabelEncoder", ML_DOMAIN, 1, 1, NULL, 0, "X -> Y : classes_strings ~default_int64 ~default_string"},
    {"LabelEncoder", ML_DOMAIN, 2, 4, NULL, 0,
     "X -> Y : ~default_float ~default_int64 ~default_string default_tensor keys_floats keys_int64s "
     "keys_strings keys_tensor values_floats values_int64s values_strings values_tensor"},
    {"LinearClassifier", ML_DOMAIN, 1, 1, lower_linear_classifier, 0,
     "X -> Y Z : classlabels_ints classlabels_strings coefficients intercepts ~multi_class " POST},
    {"LinearRegressor", ML_DOMAIN, 1, 1, lower_linear_regressor, 0, "X -> Y : coefficients intercepts targets " POST},
    {"OneHotEncoder", ML_DOMAIN, 1, 1, NULL, 0, "X -> Y : cats_int64s cats_strings zeros"},
    {"SVMClassifier", ML_DOMAIN, 1, 1, lower_svm_classifier, 0,
     "X -> Y Z : classlabels_ints classlabels_strings prob_a prob_b vectors_per_class " KERNEL},
    {"SVMRegressor", ML_DOMAIN, 1, 1, lower_svm_regressor, 0, "X -> Y : n_supports one_class " KERNEL},
    {"TreeEnsembleClassifier", ML_DOMAIN, 1, 5, lower_tree_classifier, 0,
     "X -> Y Z : class_ids class_nodeids class_treeids class_weights class_weights_as_tensor classlabels_int64s "
     "classlabels_strings " NODES},
    {"TreeEnsembleRegressor", ML_DOMAIN, 1, 5, lower_tree_regressor, 0,
     "X -> Y : aggregate_function=SUM|AVERAGE|MIN|MAX n_targets target_ids target_nodeids target_treeids "
     "target_weights target_weights_as_tensor " NODES},
    {"ZipMap", ML_DOMAIN, 1, 1, NULL, 0, "X -> Z : classlabels_int64s classlabels_strings"},
    {0},
};
