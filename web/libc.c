// The functions of the C library that JavaScript has already, and whose code and tables a page need not download.
#include <math.h>
#include <stdlib.h>

#include "base/os/web.h"

#ifdef __wasm__
// The C library's own conversion would bring 128-bit floats with it. `length` gets that of the number's text.
WEB_IMPORT(os, parseReal) double web_parse_real(const char *text, size_t *length);

double strtod(const char *text, char **end) {
  size_t length;
  double value = web_parse_real(text, &length);
  if (end) *end = (char *)text + length;
  return value;
}

float strtof(const char *text, char **end) { return (float)strtod(text, end); }

#define FROM_MATH(name)                                                                                                \
  WEB_IMPORT(Math, name) double web_##name(double x);                                                                  \
  double name(double x) { return web_##name(x); }

FROM_MATH(exp)
FROM_MATH(log)
FROM_MATH(log2)
FROM_MATH(log10)
FROM_MATH(sin)
FROM_MATH(cos)
FROM_MATH(tanh)
FROM_MATH(cbrt)
WEB_IMPORT(Math, pow) double web_pow(double x, double y);

// In these two cases JavaScript gives NaN.
double pow(double x, double y) { return x == 1 || (x == -1 && isinf(y)) ? 1 : web_pow(x, y); }
double exp2(double x) { return web_pow(2, x); }
float sinf(float x) { return (float)web_sin(x); }
float cosf(float x) { return (float)web_cos(x); }
#endif
