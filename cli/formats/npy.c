// numpy's .npy format.
#include "formats/npy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "formats/element.h"
#include "output.h"

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = 6, MAX_HEADER = 1 << 20, LONGEST_STRING = 1 << 28 };

typedef struct Header {
  tercel_type type;
  Shape shape;
  size_t item_size;
  bool big_endian, fortran_order, is_utf32;
} Header;

bool npy_recognize(ByteSpan file) { return file.size >= MAGIC_SIZE && memcmp(file.data, MAGIC, MAGIC_SIZE) == 0; }

// The text of a key's value in the header's dictionary, or "".
static const char *field(const char *text, const char *key) {
  const char *at = strstr(text, key);
  if (at) at = strchr(at, ':');
  return at ? at + 1 + strspn(at + 1, " ") : "";
}

static Failure parse_type(const char *text, Header *header) {
  if (*text != '\'' && *text != '"') return text_of("only arrays of plain numbers or text are supported");
  const char *name = text + 1;
  header->big_endian = *name == '>';
  if (*name && strchr("<>|=", *name)) name++;
  long size = *name ? strtol(name + 1, NULL, 10) : 0;
  header->item_size = (size_t)size;
  header->is_utf32 = *name == 'U';
  if (header->is_utf32) header->item_size *= 4;
  header->type = size > 0 && size <= 16 ? element_type_for(*name, (int)size * 8) : 0;
  if (size > 0 && size <= LONGEST_STRING && (*name == 'S' || *name == 'U')) header->type = TERCEL_STRING;
  if (header->type) return NULL;
  return text_of("the numpy type '%.*s' is not supported%s", (int)strcspn(text + 1, "'\""), text + 1,
                 *name == 'O' ? ": it holds pickled objects; save text as array.astype(str)" : "");
}

static Failure parse_shape(const char *text, Shape *shape) {
  if (*text != '(') return text_of("the header has no shape");
  for (text += strspn(text, "( "); *text != ')'; text += strspn(text, "L, ")) {
    if (*text < '0' || *text > '9' || shape->rank == MAX_AXES) return text_of("the header's shape is invalid");
    char *end = NULL;
    shape->sizes[shape->rank++] = strtoll(text, &end, 10);
    text = end;
  }
  return NULL;
}

static Failure parse_header(ByteSpan *file, Header *header) {
  if (!npy_recognize(*file)) return text_of("not a .npy file");
  if (file->size < MAGIC_SIZE + 6) return text_of("the file is truncated");
  int version = file->data[MAGIC_SIZE];
  if (version < 1 || version > 3) return text_of("unknown .npy version %d", version);
  size_t start = MAGIC_SIZE + (version == 1 ? 4 : 6);
  uint64_t length = little_endian(file->data + MAGIC_SIZE + 2, version == 1 ? 2 : 4);
  if (length > file->size - start || length > MAX_HEADER) return text_of("the header is truncated or too long");
  char *text = text_of("%.*s", (int)length, (const char *)file->data + start);
  *file = (ByteSpan){file->data + start + length, file->size - start - (size_t)length};
  header->fortran_order = starts_with(field(text, "fortran_order"), "True");
  Failure failure = parse_type(field(text, "descr"), header);
  if (!failure) failure = parse_shape(field(text, "shape"), &header->shape);
  free(text);
  return failure;
}

static bool holds_elements(ByteSpan data, const Header *header) {
  uint64_t room = data.size / header->item_size;
  for (int axis = 0; axis < header->shape.rank; axis++) {
    if (header->shape.sizes[axis] == 0) return true;
    room /= (uint64_t)header->shape.sizes[axis];
  }
  return room > 0;
}

// The row-major index of an element that a file in Fortran order has at `source`.
static size_t index_from_fortran(const Header *header, size_t source) {
  size_t target = 0;
  for (int axis = 0; axis < header->shape.rank; axis++) {
    size_t size = (size_t)header->shape.sizes[axis];
    target = target * size + source % size;
    source /= size;
  }
  return target;
}

static void copy_from_fortran(uint8_t *to, const uint8_t *from, size_t count, const Header *header) {
  size_t size = header->item_size;
  for (size_t i = 0; i < count; i++) memcpy(to + index_from_fortran(header, i) * size, from + i * size, size);
}

static void swap_bytes(uint8_t *data, size_t size, size_t width) {
  for (uint8_t *word = data; word < data + size; word += width) {
    for (size_t i = 0; i < width / 2; i++) {
      uint8_t byte = word[i];
      word[i] = word[width - 1 - i];
      word[width - 1 - i] = byte;
    }
  }
}

// In place, which works as no character takes more than four bytes.
static Failure utf8_from_utf32(char *text, size_t *size, bool big_endian) {
  size_t length = 0;
  if (big_endian) swap_bytes((uint8_t *)text, *size, 4);
  for (size_t at = 0; at < *size; at += 4) {
    uint32_t code = (uint32_t)little_endian((uint8_t *)text + at, 4);
    if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
      return text_of("the text holds U+%04" PRIX32 ", which is no character", code);
    length += utf8_put(code, text + length);
  }
  *size = length;
  return NULL;
}

// numpy pads each string with NULs to the longest.
static Failure read_string(const uint8_t *item, const Header *header, char *text, tercel_value *value, size_t index) {
  size_t size = header->item_size;
  memcpy(text, item, size);
  if (header->is_utf32) TRY(utf8_from_utf32(text, &size, header->big_endian));
  while (size && !text[size - 1]) size--;
  return checked(
      tercel_value_set_string(value, header->fortran_order ? index_from_fortran(header, index) : index, text, size));
}

static Failure read_strings(const uint8_t *data, const Header *header, tercel_value *value) {
  size_t count = element_count(value);
  char *text = allocate(count ? header->item_size : 0, 1);
  Failure failure = NULL;
  for (size_t i = 0; !failure && i < count; i++)
    failure = read_string(data + i * header->item_size, header, text, value, i);
  free(text);
  return failure;
}

Failure npy_parse(ByteSpan file, tercel_value **value) {
  Header header = {0};
  TRY(parse_header(&file, &header));
  if (!holds_elements(file, &header))
    return text_of("the file is truncated: its shape needs more than the %zu bytes of data that it has", file.size);
  TRY(checked(tercel_value_create(NULL, header.type, header.shape.rank, header.shape.sizes, value)));
  uint8_t *data = tercel_value_data(*value);
  size_t size = tercel_value_bytes(*value);
  if (header.type == TERCEL_STRING) return read_strings(file.data, &header, *value);
  if (size == 0) return NULL;
  if (header.fortran_order)
    copy_from_fortran(data, file.data, size / header.item_size, &header);
  else
    memcpy(data, file.data, size);
  if (header.big_endian) swap_bytes(data, size, header.item_size / (element_type(header.type).kind == 'c' ? 2 : 1));
  return NULL;
}

static size_t longest_string(const tercel_value *value) {
  size_t longest = 1, size = 0;
  for (size_t i = 0; tercel_value_string(value, i, &size); i++) longest = size > longest ? size : longest;
  return longest;
}

static Failure write_array(const char *path, const tercel_value *value, char kind, size_t item_size, ByteSpan data) {
  char *fields = text_of("{'descr': '<%c%zu', 'fortran_order': False, 'shape': (", kind, item_size);
  for (int axis = 0; axis < tercel_value_rank(value); axis++)
    append(&fields, "%" PRId64 ", ", tercel_value_shape(value)[axis]);
  append(&fields, ")}");
  int length = ((int)strlen(fields) + MAGIC_SIZE + 5 + 63) / 64 * 64 - MAGIC_SIZE - 4;
  char *header = text_of("%s%c%c%c%c%-*s\n", MAGIC, 1, 0, length % 256, length / 256, length - 1, fields);
  Failure failure = write_file(path, (ByteSpan){(const uint8_t *)header, MAGIC_SIZE + 4 + (size_t)length}, data);
  free(header);
  free(fields);
  return failure;
}

static Failure write_strings(const char *path, const tercel_value *value) {
  size_t width = longest_string(value), count = element_count(value);
  uint8_t *data = allocate(count, width);
  for (size_t i = 0; i < count; i++) {
    size_t size = 0;
    const char *text = tercel_value_string(value, i, &size);
    memcpy(data + i * width, text, size);
  }
  Failure failure = write_array(path, value, 'S', width, (ByteSpan){data, count * width});
  free(data);
  return failure;
}

static Failure write_numbers(const char *path, const tercel_value *value) {
  ElementType type = element_type(tercel_value_type(value));
  ByteSpan data = {tercel_value_data(value), tercel_value_bytes(value)};
  return write_array(path, value, type.kind, (size_t)type.bits / 8, data);
}

Failure npy_write(const char *path, const tercel_value *value) {
  ElementType type = element_type(tercel_value_type(value));
  if (tercel_value_type(value) == TERCEL_STRING) return write_strings(path, value);
  if (type.in_numpy) return write_numbers(path, value);
  tercel_value *wide = NULL;
  TRY(convert_elements(value, element_type_for(type.kind, type.kind == 'f' ? 32 : 8), &wide));
  Failure failure = write_numbers(path, wide);
  tercel_value_release(wide);
  return failure;
}
