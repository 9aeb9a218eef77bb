// Compares an output with the expected value.
#include "compare.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats/element.h"

static Failure compare_forms(const tercel_value *actual, const tercel_value *expected) {
  tercel_type type = tercel_value_type(actual), expected_type = tercel_value_type(expected);
  if (type != expected_type)
    return text_of("the type is %s, expected %s", tercel_type_name(type), tercel_type_name(expected_type));
  char *shape = shape_text(value_shape(actual)), *expected_shape = shape_text(value_shape(expected));
  Failure failure =
      strcmp(shape, expected_shape) ? text_of("the shape is %s, expected %s", shape, expected_shape) : NULL;
  free(shape);
  free(expected_shape);
  return failure;
}

static bool is_close(double actual, double expected, Tolerance tolerance) {
  if (!isfinite(actual) || !isfinite(expected)) return actual == expected || (isnan(actual) && isnan(expected));
  return tolerance.l2 >= 0 || fabs(actual - expected) <= tolerance.absolute + tolerance.relative * fabs(expected);
}

static Failure describe_mismatch(const tercel_value *actual, const tercel_value *expected, size_t wrong, size_t first) {
  char *got = element_text(actual, first), *wanted = element_text(expected, first);
  Failure failure = text_of("%zu of %zu elements differ; element %zu is %s, expected %s", wrong, element_count(actual),
                            first, got, wanted);
  free(got);
  free(wanted);
  return failure;
}

static Failure compare_numbers(const tercel_value *actual, const tercel_value *expected, Tolerance tolerance,
                               double *worst_l2) {
  char kind = element_type(tercel_value_type(actual)).kind;
  bool is_real = kind == 'f' || kind == 'c';
  // As in ONNX's own runner: bfloat16 is too coarse for the usual tolerance.
  if (tercel_value_type(actual) == TERCEL_BFLOAT16) tolerance.relative = fmax(tolerance.relative, 0x1p-6);
  size_t count = element_count(actual), wrong = 0, first = 0;
  double error = 0, norm = 0;
  for (size_t i = 0; i < count; i++) {
    double got = element_get(actual, i), wanted = element_get(expected, i);
    bool agrees = is_real ? is_close(got, wanted, tolerance) : element_bits(actual, i) == element_bits(expected, i);
    if (!agrees && wrong++ == 0) first = i;
    if (!isfinite(wanted)) continue;
    error += (got - wanted) * (got - wanted);
    norm += wanted * wanted;
  }
  if (wrong) return describe_mismatch(actual, expected, wrong, first);
  double l2 = error == 0 ? 0 : sqrt(error / norm);
  *worst_l2 = fmax(*worst_l2, l2);
  if (tolerance.l2 < 0 || l2 <= tolerance.l2) return NULL;
  return text_of("the relative L2 error is %.3g, above %g", l2, tolerance.l2);
}

static Failure compare_strings(const tercel_value *actual, const tercel_value *expected) {
  size_t count = element_count(actual);
  for (size_t i = 0; i < count; i++) {
    size_t size = 0, expected_size = 0;
    const char *got = tercel_value_string(actual, i, &size), *wanted = tercel_value_string(expected, i, &expected_size);
    if (size != expected_size || memcmp(got, wanted, size) != 0)
      return text_of("element %zu is '%s', expected '%s'", i, got, wanted);
  }
  return NULL;
}

static Failure compare_sequences(const tercel_value *actual, const tercel_value *expected, Tolerance tolerance,
                                 double *worst_l2) {
  size_t count = element_count(actual);
  if (count != element_count(expected))
    return text_of("the sequence has %zu items, expected %zu", count, element_count(expected));
  for (size_t i = 0; i < count; i++) {
    char item[32];
    snprintf(item, sizeof item, "item %zu", i);
    TRY(about(item, compare_values(tercel_value_item(actual, i), tercel_value_item(expected, i), tolerance, worst_l2)));
  }
  return NULL;
}

Failure compare_values(const tercel_value *actual, const tercel_value *expected, Tolerance tolerance,
                       double *worst_l2) {
  static const char *const KINDS[] = {"a tensor", "a sequence", "absent"};
  tercel_kind kind = tercel_value_kind(actual);
  if (kind != tercel_value_kind(expected))
    return text_of("is %s, expected %s", KINDS[kind], KINDS[tercel_value_kind(expected)]);
  if (kind == TERCEL_ABSENT) return NULL;
  if (kind == TERCEL_SEQUENCE) return compare_sequences(actual, expected, tolerance, worst_l2);
  TRY(compare_forms(actual, expected));
  if (tercel_value_type(actual) == TERCEL_STRING) return compare_strings(actual, expected);
  return compare_numbers(actual, expected, tolerance, worst_l2);
}
