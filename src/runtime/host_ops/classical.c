// The operators of ai.onnx.ml that work on categories, strings and maps, and the ends of classifiers.
#include <math.h>
#include <string.h>

#include "onnx/lower/operators.h"
#include "runtime/host_ops/lookup.h"

static const char *const KINDS[] = {"tensor", "int64s", "floats", "strings", NULL};
static const char *const STRINGS[] = {"strings", NULL}, *const INTEGERS[] = {"int64s", NULL};

static const Value *default_label(const HostCall *call, DType type, bool takes_tensor) {
  const char *kind = type == DT_STRING ? "string" : dtype_is_float(type) ? "float" : "int64";
  const Value *given = takes_tensor ? any_attribute(call, "default", (const char *const[]){"tensor", NULL}) : NULL;
  if (!given) given = any_attribute(call, "default", (const char *const[]){kind, NULL});
  if (given) {
    HOST_REQUIRE(given->type.element == type && given->count == 1, "the default must be one %s", dtype_name(type));
    return given;
  }
  Value *label = tensor_zeros(call->scratch, (TensorType){.element = type});
  if (type == DT_STRING)
    value_set_string(label, 0, (Bytes){(const uint8_t *)"_Unused", strlen("_Unused")});
  else
    scalar_store(type, label->data, 0, dtype_is_float(type) ? (Scalar){.real = -0.0} : (Scalar){.integer = -1});
  return label;
}

typedef struct Translation {
  KeyIndex index;
  const Value *labels, *fallback;
} Translation;

static Translation make_translation(const HostCall *call, const Value *keys, const Value *labels, bool takes_tensor) {
  HOST_REQUIRE(keys && labels && keys->count == labels->count, "there must be keys, and as many values");
  check_comparable(labels, labels);
  return (Translation){index_keys(call->scratch, keys), labels,
                       default_label(call, labels->type.element, takes_tensor)};
}

// Takes one translation for numbers and one for strings.
static void translate(HostCall *call, const Translation *both) {
  const Value *input = host_tensor(call, 0);
  const Translation *translation = &both[input->type.element == DT_STRING];
  const Value *labels = translation->labels;
  const int64_t *found = look_up(call->scratch, input, &translation->index);
  Value *result = host_result(call, 0, with_element(input->type, labels->type.element), 0);
  for (int64_t i = 0; i < input->count; i++)
    value_copy_elements(result, i, found[i] < 0 ? translation->fallback : labels, MAX(found[i], 0), 1);
}

static void *translation_either_way(const HostCall *call, const Value *strings, const Value *integers) {
  Translation both[] = {make_translation(call, integers, strings, false),
                        make_translation(call, strings, integers, false)};
  return arena_copy(call->scratch, both, sizeof both);
}

static void *read_label_encoder(const HostCall *call) {
  if (call->node->opset > 1) {
    Translation *both = NEW(call->scratch, Translation, 2);
    both[0] = both[1] =
        make_translation(call, any_attribute(call, "keys", KINDS), any_attribute(call, "values", KINDS), true);
    return both;
  }
  const Value *classes = any_attribute(call, "classes", STRINGS);
  HOST_REQUIRE(classes, "attribute classes_strings is needed");
  Value *positions = tensor_zeros(call->scratch, with_element(classes->type, DT_I64));
  for (int64_t i = 0; i < positions->count; i++) ((int64_t *)positions->data)[i] = i;
  return translation_either_way(call, classes, positions);
}

static void *read_category_mapper(const HostCall *call) {
  return translation_either_way(call, any_attribute(call, "cats", STRINGS), any_attribute(call, "cats", INTEGERS));
}

static void run_label_encoder(HostCall *call) { translate(call, host_prepared(call, read_label_encoder)); }
static void run_category_mapper(HostCall *call) { translate(call, host_prepared(call, read_category_mapper)); }

// The list of strings, or else that of integers.
static const Value *either_list(const HostCall *call, const char *strings_name, const char *integers_name) {
  const OnnxAttribute *strings = host_strings(call, strings_name), *integers = host_ints(call, integers_name);
  HOST_REQUIRE(strings || integers, "attribute %s or %s is needed", strings_name, integers_name);
  return host_attribute_value(call, strings ? strings : integers);
}

static void store_cast(Value *to, int64_t to_index, const Value *from, int64_t from_index) {
  Scalar number = scalar_load(from->type.element, from->data, from_index);
  scalar_store(to->type.element, to->data, to_index,
               map_op_apply(MAP_CAST, to->type.element, from->type.element, &number));
}

typedef struct Categories {
  KeyIndex index;
  bool allows_unknown;
} Categories;

static void *read_categories(const HostCall *call) {
  Categories categories = {index_keys(call->scratch, either_list(call, "cats_strings", "cats_int64s")),
                           host_attribute_int(call, "zeros", 1)};
  return arena_copy(call->scratch, &categories, sizeof categories);
}

static void run_one_hot_encoder(HostCall *call) {
  const Categories *known = host_prepared(call, read_categories);
  const Value *input = host_tensor(call, 0), *categories = known->index.keys;
  if (dtype_is_float(input->type.element)) {
    Value *whole = tensor_zeros(call->scratch, with_element(input->type, DT_I64));
    for (int64_t i = 0; i < input->count; i++) store_cast(whole, i, input, i);
    input = whole;
  }
  const int64_t *found = look_up(call->scratch, input, &known->index);
  Value *result =
      host_result(call, 0, type_with_axis(with_element(input->type, DT_F32), input->type.rank, categories->count), 0);
  memset(result->data, 0, result->bytes);
  for (int64_t i = 0; i < input->count; i++) {
    if (found[i] >= 0)
      ((float *)result->data)[i * categories->count + found[i]] = 1;
    else if (!known->allows_unknown)
      fail(ERROR_ARGUMENT, "element %lld is not one of the categories", (long long)i);
  }
}

static void *read_class_labels(const HostCall *call) { return (void *)any_attribute(call, "classlabels", STRINGS); }

static void run_class_label(HostCall *call) {
  const Value *classes = host_typed(call, 0, DT_I64), *labels = host_prepared(call, read_class_labels);
  HOST_REQUIRE(labels && labels->type.element == DT_STRING, "attribute classlabels_strings must hold strings");
  Value *result = host_result(call, 0, with_element(classes->type, DT_STRING), 0);
  for (int64_t i = 0; i < classes->count; i++) {
    int64_t position = ((const int64_t *)classes->data)[i];
    HOST_REQUIRE(position >= 0 && position < labels->count, "there is no class %lld", (long long)position);
    value_copy_elements(result, i, labels, position, 1);
  }
}

// The second method of Wu, Lin and Weng, "Probability estimates for multi-class classification by pairwise coupling".
// It minimises p'Qp on the simplex a coordinate at a time. The tolerance is libsvm's, since results depend on it.
static void couple(int64_t classes, const double *q, double *p, double *qp) {
  for (int64_t i = 0; i < classes; i++) p[i] = 1 / (double)classes;
  for (int sweep = 0; sweep < 100; sweep++) {
    double value = 0, worst = 0;
    for (int64_t i = 0; i < classes; i++) {
      qp[i] = 0;
      for (int64_t j = 0; j < classes; j++) qp[i] += q[i * classes + j] * p[j];
      value += p[i] * qp[i];
    }
    for (int64_t i = 0; i < classes; i++) worst = fmax(worst, fabs(qp[i] - value));
    if (worst < 0.005 / (double)classes && !isnan(value)) return;
    for (int64_t i = 0; i < classes; i++) {
      const double *row = q + i * classes, step = (value - qp[i]) / row[i], total = 1 + step;
      p[i] += step;
      value = (value + step * (step * row[i] + 2 * qp[i])) / (total * total);
      for (int64_t j = 0; j < classes; j++) qp[j] = (qp[j] + step * row[j]) / total, p[j] /= total;
    }
  }
}

// Takes, for each pair of classes i < j, the probability of i.
static void run_couple_probabilities(HostCall *call) {
  const Value *pairs = host_typed(call, 0, DT_F32);
  HOST_REQUIRE(pairs->type.rank == 2, "the input must have rank 2");
  int64_t rows = pairs->type.sizes[0], classes = 2;
  while (classes * (classes - 1) / 2 < pairs->type.sizes[1]) classes++;
  HOST_REQUIRE(classes * (classes - 1) / 2 == pairs->type.sizes[1], "the input must have a column for each pair");
  float *result = host_result(call, 0, (TensorType){DT_F32, 2, {rows, classes}}, 0)->data;
  double *q = NEW(call->scratch, double, classes *classes), *p = NEW(call->scratch, double, 2 * classes);
  const float *pair = pairs->data;
  for (int64_t row = 0; row < rows; row++) {
    memset(q, 0, (size_t)(classes * classes) * sizeof *q);
    for (int64_t i = 0; i < classes; i++) {
      for (int64_t j = i + 1; j < classes; j++) {
        double wins = *pair++, loses = 1 - wins;
        q[i * classes + i] += loses * loses;
        q[j * classes + j] += wins * wins;
        q[i * classes + j] = q[j * classes + i] = -wins * loses;
      }
    }
    couple(classes, q, p, p + classes);
    for (int64_t i = 0; i < classes; i++) *result++ = (float)p[i];
  }
}

// A copy, since the maps may outlive the model.
static void *read_zip_keys(const HostCall *call) {
  const Value *keys = either_list(call, "classlabels_strings", "classlabels_int64s");
  return tensor_slice(call->scratch, keys, 0, 0, keys->count);
}

static void run_zip_map(HostCall *call) {
  const Value *scores = host_typed(call, 0, DT_F32);
  Value *keys = (Value *)host_prepared(call, read_zip_keys);
  int rank = scores->type.rank;
  HOST_REQUIRE((rank == 1 || rank == 2) && scores->type.sizes[rank - 1] == keys->count,
               "%s does not have a column for each of the %lld labels", value_text(scores).chars,
               (long long)keys->count);
  host_set(call, 0, value_create_maps(call->scratch, keys, scores));
}

static Value **map_items(const HostCall *call) {
  const Value *map = host_input(call, 0);
  HOST_REQUIRE(map->kind == TERCEL_MAP, "the input must be a map, but is %s", value_text(map).chars);
  return value_items(map);
}

static void *read_vocabulary(const HostCall *call) {
  KeyIndex index = index_keys(call->scratch, either_list(call, "string_vocabulary", "int64_vocabulary"));
  return arena_copy(call->scratch, &index, sizeof index);
}

static void run_dict_vectorizer(HostCall *call) {
  Value **map = map_items(call);
  const KeyIndex *vocabulary = host_prepared(call, read_vocabulary);
  Value *result = tensor_zeros(call->scratch, (TensorType){map[1]->type.element, 2, {1, vocabulary->keys->count}});
  if (vocabulary->positions.count == (size_t)vocabulary->keys->count) {
    const int64_t *columns = look_up(call->scratch, map[0], vocabulary);
    for (int64_t i = 0; i < map[0]->count; i++)
      if (columns[i] >= 0) value_copy_elements(result, columns[i], map[1], i, 1);
  } else { // a word that is listed twice fills both columns
    KeyIndex given = index_keys(call->scratch, map[0]);
    const int64_t *found = look_up(call->scratch, vocabulary->keys, &given);
    for (int64_t i = 0; i < result->count; i++)
      if (found[i] >= 0) value_copy_elements(result, i, map[1], found[i], 1);
  }
  host_set(call, 0, result);
}

static int compare_keys(const void *keys, int64_t a, int64_t b) {
  const int64_t *key = keys;
  return (key[a] > key[b]) - (key[a] < key[b]);
}

// The values go in the order of their keys, or in the sparse form each to the column that its key names.
static void run_cast_map(HostCall *call) {
  static const DType TYPES[] = {DT_F32, DT_STRING, DT_I64};
  Value **map = map_items(call);
  HOST_REQUIRE(map[0]->type.element == DT_I64, "the keys must be int64");
  DType type = TYPES[account_read_choice(call->account, "cast_to")];
  if ((type == DT_STRING) != (map[1]->type.element == DT_STRING))
    fail(ERROR_UNSUPPORTED, "a map of %s cannot be cast to %s", dtype_name(map[1]->type.element), dtype_name(type));
  bool is_sparse = account_read_choice(call->account, "map_form");
  int64_t width = is_sparse ? host_attribute_int(call, "max_map", 1) : map[0]->count;
  const int64_t *keys = map[0]->data, *order = sorted_positions(call->scratch, map[0]->count, compare_keys, keys);
  Value *result = tensor_zeros(call->scratch, tensor_type(type, 2, (int64_t[]){1, width}));
  for (int64_t i = 0; type == DT_STRING && i < width; i++)
    value_set_string(result, i, (Bytes){(const uint8_t *)"0.f", 3});
  for (int64_t i = 0; i < map[0]->count; i++) {
    int64_t column = is_sparse ? keys[order[i]] : i;
    HOST_REQUIRE(column >= 0, "the key %lld is negative", (long long)column);
    if (column >= width) break;
    if (type == DT_STRING)
      value_copy_elements(result, column, map[1], order[i], 1);
    else
      store_cast(result, column, map[1], order[i]);
  }
  host_set(call, 0, result);
}

const HostOperator classical_steps[] = {
    {"CastMap", ML_DOMAIN, run_cast_map},
    {"CategoryMapper", ML_DOMAIN, run_category_mapper},
    {"ClassLabel", INTERNAL_DOMAIN, run_class_label},
    {"CoupleProbabilities", INTERNAL_DOMAIN, run_couple_probabilities},
    {"DictVectorizer", ML_DOMAIN, run_dict_vectorizer},
    {"LabelEncoder", ML_DOMAIN, run_label_encoder},
    {"OneHotEncoder", ML_DOMAIN, run_one_hot_encoder},
    {"ZipMap", ML_DOMAIN, run_zip_map},
    {0},
};
