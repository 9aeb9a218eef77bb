// The elements and shapes of host tensors, of any type.
#include "formats/element.h"

#include <inttypes.h>
#include <math.h>

typedef enum Specials { IEEE, NAN_IS_ALL_ONES, NAN_IS_MINUS_ZERO, ALL_FINITE } Specials;

typedef struct Format {
  ElementType type;
  int mantissa_bits, bias;
  Specials specials;
} Format;

enum { FLOAT8_E8M0 = 24 };

// Indexed by ONNX's type numbers.
static const Format FORMATS[] = {
    [TERCEL_FLOAT32] = {.type = {'f', 32, true}},
    [TERCEL_FLOAT64] = {.type = {'f', 64, true}},
    [TERCEL_FLOAT16] = {{'f', 16, true}, 10, 15, IEEE},
    [TERCEL_BFLOAT16] = {{'f', 16, false}, 7, 127, IEEE},
    [TERCEL_UINT8] = {.type = {'u', 8, true}},
    [TERCEL_UINT16] = {.type = {'u', 16, true}},
    [TERCEL_UINT32] = {.type = {'u', 32, true}},
    [TERCEL_UINT64] = {.type = {'u', 64, true}},
    [TERCEL_INT8] = {.type = {'i', 8, true}},
    [TERCEL_INT16] = {.type = {'i', 16, true}},
    [TERCEL_INT32] = {.type = {'i', 32, true}},
    [TERCEL_INT64] = {.type = {'i', 64, true}},
    [TERCEL_BOOL] = {.type = {'b', 8, true}},
    [14] = {.type = {'c', 64, true}},
    [15] = {.type = {'c', 128, true}},
    [17] = {{'f', 8, false}, 3, 7, NAN_IS_ALL_ONES},
    [18] = {{'f', 8, false}, 3, 8, NAN_IS_MINUS_ZERO},
    [19] = {{'f', 8, false}, 2, 15, IEEE},
    [20] = {{'f', 8, false}, 2, 16, NAN_IS_MINUS_ZERO},
    [21] = {.type = {'u', 4, false}},
    [22] = {.type = {'i', 4, false}},
    [23] = {{'f', 4, false}, 1, 1, ALL_FINITE},
    [FLOAT8_E8M0] = {{'f', 8, false}, 0, 127, NAN_IS_ALL_ONES},
    [25] = {.type = {'u', 2, false}},
    [26] = {.type = {'i', 2, false}},
    [27] = {{'f', 6, false}, 3, 1, ALL_FINITE},
    [28] = {{'f', 6, false}, 2, 3, ALL_FINITE},
};

static const Format *format_of(tercel_type type) { return &FORMATS[(size_t)type < COUNT_OF(FORMATS) ? type : 0]; }

ElementType element_type(tercel_type type) { return format_of(type)->type; }

tercel_type element_type_for(char kind, int bits) {
  for (tercel_type type = 0; (size_t)type < COUNT_OF(FORMATS); type++) {
    ElementType known = FORMATS[type].type;
    if (known.in_numpy && known.kind == kind && known.bits == bits) return type;
  }
  return 0;
}

static int width_of(const tercel_value *value) {
  ElementType type = element_type(tercel_value_type(value));
  return type.kind == 'c' ? type.bits / 2 : type.bits;
}

size_t element_count(const tercel_value *value) {
  bool is_complex = tercel_value_kind(value) == TERCEL_TENSOR && element_type(tercel_value_type(value)).kind == 'c';
  size_t count = is_complex ? 2 : 1;
  for (int axis = 0; axis < tercel_value_rank(value); axis++) count *= (size_t)tercel_value_shape(value)[axis];
  return count;
}

uint64_t element_bits(const tercel_value *value, size_t index) {
  const uint8_t *data = tercel_value_data(value);
  size_t width = (size_t)width_of(value);
  if (width >= 8) return little_endian(data + index * (width / 8), (int)width / 8);
  size_t shift = index * width % 8;
  return little_endian(data + index * width / 8, shift + width > 8 ? 2 : 1) >> shift & ((1U << width) - 1);
}

static int64_t sign_extended(uint64_t bits, int width) {
  uint64_t sign = (uint64_t)1 << (width - 1);
  return (int64_t)((bits ^ sign) - sign);
}

static double decode_narrow(const Format *format, uint32_t bits) {
  uint32_t sign = 1U << (format->type.bits - 1), magnitude = bits & (sign - 1), one = 1U << format->mantissa_bits;
  uint32_t exponent = magnitude / one, mantissa = magnitude % one;
  if (format->specials == NAN_IS_ALL_ONES && magnitude == sign - 1) return NAN;
  if (format->specials == NAN_IS_MINUS_ZERO && bits == sign) return NAN;
  double number = ldexp(exponent ? one + mantissa : 2 * mantissa, (int)exponent - format->bias - format->mantissa_bits);
  if (format->specials == IEEE && exponent == (sign - 1) / one) number = mantissa ? NAN : INFINITY;
  return bits & sign ? -number : number;
}

static uint64_t encode_narrow(const Format *format, double number) {
  int exponent = number == 0 ? 1 : ilogb(number) + format->bias;
  if (exponent < 1) exponent = 1;
  // The leading one, and a carry out of the mantissa, each add one to the exponent.
  double mantissa = nearbyint(ldexp(fabs(number), format->bias + format->mantissa_bits - exponent));
  uint64_t sign = (uint64_t)(number < 0) << (format->type.bits - 1);
  return sign | (((uint64_t)(exponent - 1) << format->mantissa_bits) + (uint64_t)mantissa);
}

typedef union Word {
  float f32;
  double f64;
  uint32_t u32;
  uint64_t u64;
} Word;

double element_get(const tercel_value *value, size_t index) {
  const Format *format = format_of(tercel_value_type(value));
  uint64_t bits = element_bits(value, index);
  int width = width_of(value);
  if (format->type.kind == 'i') return (double)sign_extended(bits, width);
  if (format->type.kind == 'u' || format->type.kind == 'b') return (double)bits;
  if (width == 64) return (Word){.u64 = bits}.f64;
  if (width == 32) return (Word){.u32 = (uint32_t)bits}.f32;
  if (tercel_value_type(value) == FLOAT8_E8M0) return bits == 255 ? NAN : ldexp(1, (int)bits - format->bias);
  return decode_narrow(format, (uint32_t)bits);
}

char *element_text(const tercel_value *value, size_t index) {
  if (tercel_value_type(value) == TERCEL_STRING) return text_of("'%s'", tercel_value_string(value, index, NULL));
  char kind = element_type(tercel_value_type(value)).kind;
  if (kind == 'i') return text_of("%" PRId64, sign_extended(element_bits(value, index), width_of(value)));
  if (kind == 'u') return text_of("%" PRIu64, element_bits(value, index));
  return text_of("%.6g", element_get(value, index));
}

static uint64_t encode(const Format *format, int width, double number) {
  if (format->type.kind != 'f' && format->type.kind != 'c') return (uint64_t)llround(number);
  if (width == 64) return (Word){.f64 = number}.u64;
  uint32_t single = (Word){.f32 = (float)number}.u32;
  if (width == 32) return single;
  return isfinite(number) ? encode_narrow(format, number) : single >> (32 - width);
}

void element_set(tercel_value *value, size_t index, double number) {
  size_t bytes = (size_t)width_of(value) / 8;
  uint64_t bits = encode(format_of(tercel_value_type(value)), width_of(value), number);
  uint8_t *element = (uint8_t *)tercel_value_data(value) + index * bytes;
  for (size_t i = 0; i < bytes; i++) element[i] = (uint8_t)(bits >> (8 * i));
}

Failure convert_elements(const tercel_value *from, tercel_type type, tercel_value **to) {
  TRY(checked(tercel_value_create(NULL, type, tercel_value_rank(from), tercel_value_shape(from), to)));
  size_t count = element_count(from);
  for (size_t i = 0; i < count; i++) element_set(*to, i, element_get(from, i));
  return NULL;
}

Shape value_shape(const tercel_value *value) {
  Shape shape = {0};
  for (; shape.rank < tercel_value_rank(value) && shape.rank < MAX_AXES; shape.rank++)
    shape.sizes[shape.rank] = tercel_value_shape(value)[shape.rank];
  return shape;
}

double shape_elements(Shape shape) {
  double count = 1;
  for (int axis = 0; axis < shape.rank; axis++) count *= (double)shape.sizes[axis];
  return count;
}

char *shape_text(Shape shape) {
  char *text = text_of("%s", shape.rank ? "" : "scalar");
  for (int axis = 0; axis < shape.rank; axis++) append(&text, "%s%" PRId64, axis ? "x" : "", shape.sizes[axis]);
  return text;
}
