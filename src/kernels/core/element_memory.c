// Packs elements into the words that memory holds, and unpacks them.
#include "kernels/core/element.h"

KirType register_type(DType type) {
  if (type == DT_BOOL) return KIR_BOOL;
  if (dtype_is_float(type)) return type == DT_F64 ? KIR_F64 : KIR_F32;
  return dtype_size(type) == 8 ? KIR_I64 : KIR_I32;
}

DType register_dtype(DType type) { return dtype_is_half(type) ? DT_F32 : type; }

Val element_literal(KirBuilder *k, DType type, Scalar value) {
  return dtype_is_float(type) ? k_real(k, register_type(type), value.real)
                              : k_integer(k, register_type(type), value.integer);
}

Val elements_load(KirBuilder *k, DType type, KirAddress address, int count, Val mask) {
  return k_load(k, address, count * dtype_size(type), mask);
}

// `next` is the word after, which only an element of 8 bytes needs.
static Val unpack_word(KirBuilder *k, DType type, Val word, Val next, int position) {
  int size = dtype_size(type), bits = 8 * size, shift = position * bits % 32;
  if (dtype_is_half(type)) return k_unpack_half(k, type, word, position % 2);
  if (size == 8) word = kir_emit(k, KIR_JOIN_WORDS, KIR_I64, 1, OPERANDS(word, next), NO_ATTRIBUTES);
  if (size >= 4) return dtype_is_float(type) ? k_convert(k, KIR_BITCAST, register_type(type), word) : word;
  if (dtype_is_signed(type)) return k_with(k, KIR_SHR, k_with(k, KIR_SHL, word, 32 - bits - shift), 32 - bits);
  Val field = k_with(k, KIR_AND, k_with(k, KIR_USHR, word, shift), (1 << bits) - 1);
  return type == DT_BOOL ? k_with(k, KIR_NE, field, 0) : field;
}

Val element_unpack(KirBuilder *k, DType type, Val words, int position) {
  Val word = words + position * dtype_size(type) / 4;
  return unpack_word(k, type, word, word + 1, position);
}

// A barrel shifter moves whole words, and a funnel shift the rest. The elements of a vector share all of that.
Val element_unpack_shifted(KirBuilder *k, DType type, Val low, Val high, int count, Val shift, int position) {
  int size = dtype_size(type), length = count * size / 4, first = position * size / 4;
  Val words[2 * VECTOR_BYTES / 4] = {0}, bytes = k_times(k, shift, size);
  for (int i = 0; i < 2 * length; i++) words[i] = i < length ? low + i : high + i - length;
  for (int step = length / 2; step && 4 * step >= size; step /= 2) {
    Val moves = k_with(k, KIR_NE, k_with(k, KIR_AND, bytes, 4 * (int64_t)step), 0);
    for (int i = 0; i < length + step; i++) words[i] = k_select(k, moves, words[i + step], words[i]);
  }
  if (size >= 4) return unpack_word(k, type, words[first], words[first + 1], position);
  Val pair = kir_emit(k, KIR_JOIN_WORDS, KIR_I64, 1, OPERANDS(words[first], words[first + 1]), NO_ATTRIBUTES);
  Val moved = k_binary(k, KIR_USHR, pair, k_times(k, k_with(k, KIR_AND, bytes, 3), 8));
  return unpack_word(k, type, k_convert(k, KIR_CONVERT, KIR_I32, moved), 0, position);
}

Val element_load(KirBuilder *k, DType type, KirAddress address, Val mask) {
  return element_unpack(k, type, elements_load(k, type, address, 1, mask), 0);
}

static void pack(KirBuilder *k, DType type, int count, const Val *values, Val *words) {
  int size = dtype_size(type), bits = 8 * size;
  for (int i = 0; i < count; i++) {
    Val value = values[i], *word = &words[i * size / 4];
    if (dtype_is_half(type)) {
      if (i % 2 == 0) *word = k_pack_halves(k, type, value, values[MIN(i + 1, count - 1)]);
      continue;
    }
    if (type == DT_BOOL) value = k_select(k, value, k_int(k, 1), k_int(k, 0));
    if (dtype_is_float(type)) value = k_convert(k, KIR_BITCAST, size == 8 ? KIR_I64 : KIR_I32, value);
    if (size == 8) {
      word[0] = k_convert(k, KIR_CONVERT, KIR_I32, value);
      word[1] = k_convert(k, KIR_CONVERT, KIR_I32, k_with(k, KIR_USHR, value, 32));
    } else if (size == 4) {
      *word = value;
    } else {
      Val field = k_with(k, KIR_SHL, k_with(k, KIR_AND, value, (1 << bits) - 1), i * bits % 32);
      *word = i * bits % 32 ? k_binary(k, KIR_OR, *word, field) : field;
    }
  }
}

void elements_store(KirBuilder *k, DType type, KirAddress address, int count, const Val *values, Val mask) {
  Val words[4] = {0};
  pack(k, type, count, values, words);
  k_store(k, address, count * dtype_size(type), words, mask);
}
