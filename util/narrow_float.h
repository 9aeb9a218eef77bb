// The layouts of ONNX's signed floating-point types of fewer than 32 bits. The library builds graph nodes from them,
// and the command decodes single elements.
#ifndef TERCEL_UTIL_NARROW_FLOAT_H
#define TERCEL_UTIL_NARROW_FLOAT_H

enum { NO_CODE = -1 };

// A code is a bit pattern without the sign. The FNUZ formats have no negative zero, and their `nan_code` is `sign`.
typedef struct NarrowFloat {
  int mantissa, bias; // the mantissa's bits and the exponent's bias
  int sign;           // the mask of the sign bit
  int largest_code, infinity_code, nan_code;
} NarrowFloat;

// `type` is a TensorProto.DataType. For any type that is not listed here, every member of the result is 0.
static inline NarrowFloat narrow_float_format(int type) {
  switch (type) {
  case 10: return (NarrowFloat){10, 15, 0x8000, 0x7BFF, 0x7C00, 0x7E00}; // float16
  case 16: return (NarrowFloat){7, 127, 0x8000, 0x7F7F, 0x7F80, 0x7FC0}; // bfloat16
  case 17: return (NarrowFloat){3, 7, 0x80, 0x7E, NO_CODE, 0x7F};        // float8 E4M3FN
  case 18: return (NarrowFloat){3, 8, 0x80, 0x7F, NO_CODE, 0x80};        // float8 E4M3FNUZ
  case 19: return (NarrowFloat){2, 15, 0x80, 0x7B, 0x7C, 0x7E};          // float8 E5M2
  case 20: return (NarrowFloat){2, 16, 0x80, 0x7F, NO_CODE, 0x80};       // float8 E5M2FNUZ
  case 23: return (NarrowFloat){1, 1, 0x08, 0x07, NO_CODE, NO_CODE};     // float4 E2M1
  case 27: return (NarrowFloat){3, 1, 0x20, 0x1F, NO_CODE, NO_CODE};     // float6 E2M3
  case 28: return (NarrowFloat){2, 3, 0x20, 0x1F, NO_CODE, NO_CODE};     // float6 E3M2
  default: return (NarrowFloat){0};
  }
}

#endif
