// Reads UTF-8.
#ifndef TERCEL_BASE_UTF8_H
#define TERCEL_BASE_UTF8_H

#include "base/os/os.h"

enum { UTF8_INVALID = -1 };

// Takes one character from the front of text that is not empty, or one byte that starts none.
static inline int32_t utf8_take(Bytes *text) {
  static const int32_t LEAST[] = {0, 0, 0x80, 0x800, 0x10000};
  const uint8_t *bytes = text->data;
  size_t length = bytes[0] < 0x80 ? 1 : bytes[0] < 0xC0 ? 0 : bytes[0] < 0xE0 ? 2 : bytes[0] < 0xF0 ? 3 : 4;
  bool is_valid = length && length <= text->size && bytes[0] < 0xF8;
  int32_t code = length == 1 ? bytes[0] : bytes[0] & 0x7F >> length;
  for (size_t i = 1; is_valid && i < length; i++) {
    is_valid = bytes[i] >> 6 == 2;
    code = code << 6 | (bytes[i] & 0x3F);
  }
  is_valid = is_valid && code >= LEAST[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  size_t taken = is_valid ? length : 1;
  *text = (Bytes){bytes + taken, text->size - taken};
  return is_valid ? code : UTF8_INVALID;
}

#endif
