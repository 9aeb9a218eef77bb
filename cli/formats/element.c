// The elements and shapes of host tensors, of any type.
#include "formats/element.h"

#include <inttypes.h>
#include <math.h>

#include "narrow_float.h"

enum { FLOAT8_E8M0 = 24, E8M0_BIAS = 127, E8M0_NAN = 255 };

// Indexed by ONNX's type numbers.
static const ElementType TYPES[] = {
    [TERCEL_FLOAT32] = {'f', 32, true},
    [TERCEL_FLOAT64] = {'f', 64, true},
    [TERCEL_FLOAT16] = {'f', 16, true},
    [TERCEL_BFLOAT16] = {'f', 16, false},
    [TERCEL_UINT8] = {'u', 8, true},
    [TERCEL_UINT16] = {'u', 16, true},
    [TERCEL_UINT32] = {'u', 32, true},
    [TERCEL_UINT64] = {'u', 64, true},
    [TERCEL_INT8] = {'i', 8, true},
    [TERCEL_INT16] = {'i', 16, true},
    [TERCEL_INT32] = {'i', 32, true},
    [TERCEL_INT64] = {'i', 64, true},
    [TERCEL_BOOL] = {'b', 8, true},
    [14] = {'c', 64, true},
    [15] = {'c', 128, true},
    [17] = {'f', 8, false},
    [18] = {'f', 8, false},
    [19] = {'f', 8, false},
    [20] = {'f', 8, false},
    [21] = {'u', 4, false},
    [22] = {'i', 4, false},
    [23] = {'f', 4, false},
    [FLOAT8_E8M0] = {'f', 8, false},
    [25] = {'u', 2, false},
    [26] = {'i', 2, false},
    [27] = {'f', 6, false},
    [28] = {'f', 6, false},
};

ElementType element_type(tercel_type type) { return TYPES[(size_t)type < COUNT_OF(TYPES) ? type : 0]; }

tercel_type element_type_for(char kind, int bits) {
  for (tercel_type type = 0; (size_t)type < COUNT_OF(TYPES); type++) {
    ElementType known = TYPES[type];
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

static double decode_narrow(NarrowFloat format, int bits) {
  int code = bits & (format.sign - 1), one = 1 << format.mantissa, exponent = code / one, mantissa = code % one;
  if (bits == format.nan_code) return NAN;
  double number = ldexp(exponent ? one + mantissa : 2 * mantissa, exponent - format.bias - format.mantissa);
  if (code > format.largest_code) number = code == format.infinity_code ? INFINITY : NAN;
  return bits & format.sign ? -number : number;
}

static uint64_t encode_narrow(NarrowFloat format, double number) {
  int exponent = number == 0 ? 1 : ilogb(number) + format.bias;
  if (exponent < 1) exponent = 1;
  // The leading one, and a carry out of the mantissa, each add one to the exponent.
  double mantissa = nearbyint(ldexp(fabs(number), format.bias + format.mantissa - exponent));
  uint64_t sign = number < 0 ? (uint64_t)format.sign : 0;
  return sign | (((uint64_t)(exponent - 1) << format.mantissa) + (uint64_t)mantissa);
}

typedef union Word {
  float f32;
  double f64;
  uint32_t u32;
  uint64_t u64;
} Word;

double element_get(const tercel_value *value, size_t index) {
  tercel_type type = tercel_value_type(value);
  char kind = element_type(type).kind;
  uint64_t bits = element_bits(value, index);
  int width = width_of(value);
  if (kind == 'i') return (double)sign_extended(bits, width);
  if (kind == 'u' || kind == 'b') return (double)bits;
  if (width == 64) return (Word){.u64 = bits}.f64;
  if (width == 32) return (Word){.u32 = (uint32_t)bits}.f32;
  if (type == FLOAT8_E8M0) return bits == E8M0_NAN ? NAN : ldexp(1, (int)bits - E8M0_BIAS);
  return decode_narrow(narrow_float_format(type), (int)bits);
}

char *element_text(const tercel_value *value, size_t index) {
  if (tercel_value_type(value) == TERCEL_STRING) return text_of("'%s'", tercel_value_string(value, index, NULL));
  char kind = element_type(tercel_value_type(value)).kind;
  if (kind == 'i') return text_of("%" PRId64, sign_extended(element_bits(value, index), width_of(value)));
  if (kind == 'u') return text_of("%" PRIu64, element_bits(value, index));
  return text_of("%.6g", element_get(value, index));
}

static uint64_t encode(tercel_type type, int width, double number) {
  char kind = element_type(type).kind;
  if (kind != 'f' && kind != 'c') return (uint64_t)llround(number);
  if (width == 64) return (Word){.f64 = number}.u64;
  uint32_t single = (Word){.f32 = (float)number}.u32;
  if (width == 32) return single;
  NarrowFloat format = type == FLOAT8_E8M0 ? (NarrowFloat){.bias = E8M0_BIAS, .sign = 0x80} : narrow_float_format(type);
  return isfinite(number) ? encode_narrow(format, number) : single >> (32 - width);
}

void element_set(tercel_value *value, size_t index, double number) {
  size_t bytes = (size_t)width_of(value) / 8;
  uint64_t bits = encode(tercel_value_type(value), width_of(value), number);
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
