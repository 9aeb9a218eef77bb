// ONNX models, through compiling and running. Most mutations keep the encoding valid, so that they get past the reader.
#include <string.h>

#include "base/os/os.h"
#include "exercise.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

enum { MAX_FIELDS = 256, ROOM = 1 << 15, WIRE_NUMBER = 0, WIRE_BYTES = 2, WIRE_FLOAT = 5, MODEL_GRAPH = 7 };

static const int64_t EDGES[] = {0,     1,         2,         3,         4,         5,         7,         9,        10,
                                11,    13,        16,        17,        -1,        -2,        -3,        -5,       255,
                                65536, INT32_MAX, INT32_MIN, 1LL << 31, 1LL << 32, 1LL << 62, INT64_MAX, INT64_MIN};
static const uint32_t FLOAT_EDGES[] = {0,          1,          0x3f000000, 0xbf800000, 0x4f000000,
                                       0x7f7fffff, 0x7f800000, 0xff800000, 0x7fc00000};

typedef struct Field {
  uint64_t tag;
  Bytes whole, contents;
} Field;

typedef struct Buffer {
  size_t size;
  uint8_t data[ROOM];
} Buffer;

static int pick(uint64_t *seed, size_t count) {
  *seed = *seed * 6364136223846793005U + 1442695040888963407U;
  return (int)((*seed >> 33) % count);
}

static void put(Buffer *buffer, Bytes bytes) {
  size_t size = MIN(bytes.size, ROOM - buffer->size);
  memcpy(buffer->data + buffer->size, bytes.data, size);
  buffer->size += size;
}

static void put_number(Buffer *buffer, uint64_t number) {
  do put(buffer, (Bytes){&(uint8_t){(number & 127) | (number > 127) << 7}, 1});
  while (number >>= 7);
}

static bool take_number(Bytes message, size_t *at, uint64_t *number) {
  *number = 0;
  for (int shift = 0; shift < 64 && *at < message.size; shift += 7) {
    *number |= (uint64_t)(message.data[*at] & 127) << shift;
    if (message.data[(*at)++] < 128) return true;
  }
  return false;
}

// Returns how many there are, or 0 if the bytes are no message.
static int split_fields(Bytes message, Field *fields) {
  int count = 0;
  for (size_t at = 0, start = 0; at < message.size; start = at) {
    uint64_t tag, size = 4;
    if (count == MAX_FIELDS || !take_number(message, &at, &tag) || tag < 8) return 0;
    if (tag % 8 != WIRE_FLOAT && ((tag % 8 | WIRE_BYTES) != WIRE_BYTES || !take_number(message, &at, &size))) return 0;
    if (tag % 8 == WIRE_NUMBER) size = 0;
    if (size > message.size - at) return 0;
    fields[count++] = (Field){tag, bytes_piece(message, start, at + size - start), bytes_piece(message, at, size)};
    at += size;
  }
  return count;
}

static void mutate_leaf(Buffer *leaf, uint64_t *seed) {
  if (leaf->size && leaf->size % 8 == 0 && pick(seed, 3))
    memcpy(leaf->data + 8 * (size_t)pick(seed, leaf->size / 8), &EDGES[pick(seed, COUNT_OF(EDGES))], 8);
  else if (leaf->size && leaf->size % 4 == 0 && pick(seed, 3))
    memcpy(leaf->data + 4 * (size_t)pick(seed, leaf->size / 4), &FLOAT_EDGES[pick(seed, COUNT_OF(FLOAT_EDGES))], 4);
  else
    leaf->size = LLVMFuzzerMutate(leaf->data, leaf->size, MIN(leaf->size + 16, ROOM));
}

static void mutate_message(Buffer *result, Bytes message, int depth, uint64_t *seed);

static void mutate_field(Buffer *result, Field field, int depth, uint64_t *seed) {
  put_number(result, field.tag);
  if (field.tag % 8 == WIRE_NUMBER) {
    put_number(result, (uint64_t)EDGES[pick(seed, COUNT_OF(EDGES))]);
  } else if (field.tag % 8 == WIRE_FLOAT) {
    put(result, (Bytes){(const uint8_t *)&FLOAT_EDGES[pick(seed, COUNT_OF(FLOAT_EDGES))], 4});
  } else {
    Buffer inner = {0};
    mutate_message(&inner, field.contents, depth + 1, seed);
    put_number(result, inner.size);
    put(result, (Bytes){inner.data, inner.size});
  }
}

// Names seldom matter, and they are what is neither a number nor a message.
static int choose_field(const Field *fields, int count, int depth, uint64_t *seed) {
  int chosen = 0;
  for (int tries = 0; tries < 8; tries++) {
    const Field *field = &fields[chosen = pick(seed, (size_t)count)];
    bool is_name = field->contents.size && field->contents.data[0] >= 'A' && field->contents.data[0] <= 'z';
    if (depth ? !is_name || field->tag % 8 != WIRE_BYTES : field->tag / 8 == MODEL_GRAPH || !pick(seed, 16)) break;
  }
  return chosen;
}

static void mutate_message(Buffer *result, Bytes message, int depth, uint64_t *seed) {
  Field fields[MAX_FIELDS];
  int count = depth < 32 ? split_fields(message, fields) : 0;
  if (!count) {
    put(result, message);
    mutate_leaf(result, seed);
    return;
  }
  int chosen = choose_field(fields, count, depth, seed), action = depth ? pick(seed, 16) : 2;
  for (int i = 0; i < count; i++) {
    for (int copies = i != chosen ? 1 : action < 2 ? 2 * action : 0; copies--;) put(result, fields[i].whole);
    if (i == chosen && action >= 2) mutate_field(result, fields[i], depth, seed);
  }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned number) {
  uint64_t seed = number;
  if (!pick(&seed, 16)) return LLVMFuzzerMutate(data, size, capacity);
  Buffer result = {0};
  mutate_message(&result, (Bytes){data, size}, 0, &seed);
  if (result.size > capacity) return size;
  memcpy(data, result.data, result.size);
  return result.size;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  exercise_model(data, size);
  return 0;
}
