// Operators on each string of a tensor: joining, splitting, matching, and casts to and from numbers.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/regex.h"
#include "graph/map_op.h"
#include "runtime/host_ops/host.h"

static int64_t size_from_end(const TensorType *type, int from_end) {
  return from_end <= type->rank ? type->sizes[type->rank - from_end] : 1;
}

static TensorType broadcast_type(const TensorType *a, const TensorType *b) {
  TensorType type = a->rank > b->rank ? *a : *b;
  for (int from_end = 1; from_end <= type.rank; from_end++) {
    int64_t first = size_from_end(a, from_end), second = size_from_end(b, from_end);
    HOST_REQUIRE(first == second || first == 1 || second == 1, "%s and %s do not broadcast", tensor_type_text(a).chars,
                 tensor_type_text(b).chars);
    type.sizes[type.rank - from_end] = first == 1 ? second : first;
  }
  return type;
}

static Bytes broadcast_string(const Value *tensor, const TensorType *whole, int64_t position) {
  int64_t index = 0, stride = 1;
  for (int from_end = 1; from_end <= tensor->type.rank; from_end++) {
    int64_t size = size_from_end(&tensor->type, from_end);
    index += position % size * stride;
    stride *= size;
    position /= size_from_end(whole, from_end);
  }
  return value_strings(tensor)[index];
}

static void run_concat(HostCall *call) {
  const Value *a = host_typed(call, 0, DT_STRING), *b = host_typed(call, 1, DT_STRING);
  Value *result = host_result(call, 0, broadcast_type(&a->type, &b->type), 0);
  for (int64_t i = 0; i < result->count; i++) {
    Bytes first = broadcast_string(a, &result->type, i), second = broadcast_string(b, &result->type, i);
    uint8_t *joined = NEW(call->scratch, uint8_t, first.size + second.size);
    memcpy(joined, first.data, first.size);
    memcpy(joined + first.size, second.data, second.size);
    value_set_string(result, i, (Bytes){joined, first.size + second.size});
  }
}

typedef LIST(Bytes) Pieces;

static bool is_space(uint8_t byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

static void split_at_spaces(Arena *arena, Bytes text, int64_t cuts, Pieces *pieces) {
  for (size_t start = 0, end = 0;; start = end, cuts--) {
    while (start < text.size && is_space(text.data[start])) start++;
    if (start == text.size) return;
    for (end = start; end < text.size && (!cuts || !is_space(text.data[end]));) end++;
    LIST_PUSH(arena, pieces, (Bytes){text.data + start, end - start});
  }
}

static void split_at_delimiter(Arena *arena, Bytes text, Bytes delimiter, int64_t cuts, Pieces *pieces) {
  size_t start = 0;
  for (size_t at = 0; cuts && at + delimiter.size <= text.size;) {
    if (memcmp(text.data + at, delimiter.data, delimiter.size) != 0) {
      at++;
      continue;
    }
    LIST_PUSH(arena, pieces, (Bytes){text.data + start, at - start});
    start = at += delimiter.size;
    cuts--;
  }
  LIST_PUSH(arena, pieces, (Bytes){text.data + start, text.size - start});
}

static void run_split(HostCall *call) {
  const Value *input = host_typed(call, 0, DT_STRING);
  Bytes delimiter = host_attribute_string(call, "delimiter", "");
  int64_t cuts = host_attribute_int(call, "maxsplit", -1), most = 0;
  if (cuts < 0) cuts = INT64_MAX;
  int64_t *counts = host_result(call, 1, with_element(input->type, DT_I64), 0)->data;
  Pieces pieces = {0};
  for (int64_t i = 0; i < input->count; i++) {
    int before = pieces.count;
    if (delimiter.size)
      split_at_delimiter(call->scratch, value_strings(input)[i], delimiter, cuts, &pieces);
    else
      split_at_spaces(call->scratch, value_strings(input)[i], cuts, &pieces);
    counts[i] = pieces.count - before;
    most = MAX(most, counts[i]);
  }
  Value *result = host_result(call, 0, type_with_axis(input->type, input->type.rank, most), 1U << input->type.rank);
  for (int64_t i = 0, next = 0; next < pieces.count; i++)
    for (int64_t k = 0; k < counts[i]; k++) value_set_string(result, i * most + k, pieces.items[next++]);
}

static void run_match(HostCall *call) {
  const Value *input = host_typed(call, 0, DT_STRING);
  Regex *regex = regex_compile(call->scratch, host_attribute_string(call, "pattern", ""));
  uint8_t *matches = host_result(call, 0, with_element(input->type, DT_BOOL), 0)->data;
  for (int64_t i = 0; i < input->count; i++) matches[i] = regex_matches(regex, value_strings(input)[i]);
}

enum { NUMBER_CHARS = 48 };

// What the C library writes and reads for the decimal point in the process's locale.
static char local_point(void) {
  char half[8];
  snprintf(half, sizeof half, "%.1f", 0.5);
  return half[1];
}

static void replace_first(char *text, char from, char to) {
  char *place = strchr(text, from);
  if (place) *place = to;
}

// The fewest digits that read back as the same number.
static void format_real(char *text, double number, bool is_double) {
  if (!isfinite(number)) {
    snprintf(text, NUMBER_CHARS, "%s", isnan(number) ? "NaN" : number > 0 ? "INF" : "-INF");
    return;
  }
  for (int digits = is_double ? 15 : 6; digits <= 17; digits++) {
    snprintf(text, NUMBER_CHARS, "%.*g", digits, number);
    if (is_double ? strtod(text, NULL) == number : strtof(text, NULL) == (float)number) break;
  }
  replace_first(text, local_point(), '.');
}

static void format_element(Value *strings, const Value *numbers, int64_t index) {
  DType type = numbers->type.element;
  Scalar number = scalar_load(type, numbers->data, index);
  char text[NUMBER_CHARS];
  if (dtype_is_float(type))
    format_real(text, number.real, type == DT_F64);
  else if (type == DT_U64)
    snprintf(text, sizeof text, "%llu", (unsigned long long)number.integer);
  else
    snprintf(text, sizeof text, "%lld", (long long)number.integer);
  value_set_string(strings, index, (Bytes){(const uint8_t *)text, strlen(text)});
}

static Scalar parse_number(Arena *scratch, Bytes word, DType type) {
  char *text = arena_copy(scratch, word.data, word.size + 1), *end = text;
  if (!dtype_is_float(type)) {
    Scalar whole = {.integer = type == DT_U64 ? (int64_t)strtoull(text, &end, 10) : strtoll(text, &end, 10)};
    if (word.size && end == text + word.size) return map_op_apply(MAP_CAST, type, DT_I64, &whole);
  }
  replace_first(text, '.', local_point());
  Scalar real = {.real = strtod(text, &end)};
  if (!word.size || end != text + word.size) fail(ERROR_ARGUMENT, "'%.100s' is not a number", (const char *)word.data);
  return map_op_apply(MAP_CAST, type, DT_F64, &real);
}

static bool is_castable(int64_t type) { return (type > DT_NONE && type <= DT_U64) || type == DT_BF16; }

static void cast_to(const HostCall *call, int64_t to) {
  Value *input = host_tensor(call, 0);
  DType from = input->type.element;
  if (from == to) {
    host_set(call, 0, input);
    return;
  }
  if (!is_castable(from) || !is_castable(to) || (from != DT_STRING && to != DT_STRING))
    fail(ERROR_UNSUPPORTED, "a cast from %s to type %lld is not supported", dtype_name(from), (long long)to);
  Value *result = host_result(call, 0, with_element(input->type, (DType)to), 0);
  for (int64_t i = 0; i < input->count; i++) {
    if (to == DT_STRING)
      format_element(result, input, i);
    else
      scalar_store((DType)to, result->data, i, parse_number(call->scratch, value_strings(input)[i], (DType)to));
  }
}

static void run_cast(HostCall *call) { cast_to(call, host_attribute_int(call, "to", DT_NONE)); }
static void run_cast_like(HostCall *call) { cast_to(call, host_input(call, 1)->type.element); }

const HostOperator string_steps[] = {
    {"StringConcat", "", run_concat}, {"StringSplit", "", run_split},  {"RegexFullMatch", "", run_match},
    {"Cast", "", run_cast},           {"CastLike", "", run_cast_like}, {0},
};
