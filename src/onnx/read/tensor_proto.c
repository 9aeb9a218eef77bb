// TensorProto and SparseTensorProto: raw data, typed fields and external files.
#include "onnx/read/tensor_proto.h"

#include <stdlib.h>
#include <string.h>

#include "onnx/read/formats.h"
#include "onnx/read/location.h"
#include "onnx/read/protobuf.h"

enum { MAX_SMALL_BYTES = 4096 };

#define MAX_ELEMENTS ((int64_t)1 << 48)

static void set_sizes(OnnxTensor *tensor, IntegerList sizes) {
  if (sizes.count > MAX_RANK)
    fail(ERROR_UNSUPPORTED, "tensor '%s' has %d axes; the limit is %d", tensor->name, sizes.count, MAX_RANK);
  tensor->rank = sizes.count;
  tensor->count = 1;
  for (int axis = 0; axis < sizes.count; axis++) {
    int64_t size = tensor->sizes[axis] = sizes.items[axis];
    if (size < 0 || size > MAX_ELEMENTS / MAX(tensor->count, 1))
      fail(ERROR_MODEL, "tensor '%s' has the impossible size %lld", tensor->name, (long long)size);
    tensor->count *= size;
  }
}

static uint64_t bytes_needed(const OnnxTensor *tensor) {
  return (uint64_t)ceil_div(tensor->count * dtype_bits(tensor->narrowed_to ? tensor->narrowed_to : tensor->type), 8);
}

static const char *external_entry(Arena *scratch, Bytes message, const char *key) {
  BytesList entries = proto_all(scratch, message, TENSOR_EXTERNAL);
  for (int i = entries.count; i--;)
    if (!strcmp(proto_string(scratch, entries.items[i], ENTRY_KEY), key))
      return proto_string(scratch, entries.items[i], ENTRY_VALUE);
  return "";
}

static uint64_t external_number(Arena *scratch, Bytes message, const char *key) {
  const char *digits = external_entry(scratch, message, key);
  if (digits[strspn(digits, "0123456789")])
    fail(ERROR_MODEL, "the %s of external data is '%s', which is not a number of bytes", key, digits);
  return strtoull(digits, NULL, 10);
}

typedef struct ExternalFile {
  const TensorSource *source;
  const char *path;
  Bytes bytes;
  LazyFile *lazy;
} ExternalFile;

static void open_external_file(void *context) {
  ExternalFile *file = context;
  file->path = location_path(file->source->scratch, file->source->file.path, file->path);
  file->lazy = lazy_file_open(file->source->arena, file->path, &file->bytes);
}

static const ExternalFile *external_file(TensorSource *source, const char *tensor, const char *location) {
  ExternalFile *file = table_get(&source->files, location, strlen(location));
  if (file) return file;
  file = NEW(source->scratch, ExternalFile, 1);
  table_put(source->scratch, &source->files, location, strlen(location), file);
  for (int i = source->file.file_count; i--;) {
    if (!location_is_same(source->file.files[i].name, location)) continue;
    *file = (ExternalFile){.path = location, .bytes = source->file.files[i].bytes};
    return file;
  }
  if (!source->file.path)
    fail(ERROR_FILE,
         "tensor '%s' has external data in '%s', which needs the model's folder: load the model by its path, or give "
         "that file in memory too",
         tensor, location);
  *file = (ExternalFile){.source = source, .path = location};
  Error error;
  if (!try_call(open_external_file, file, &error))
    fail(error.code, "the external data of tensor '%s' is %s: %s", tensor,
         error.code == ERROR_FILE ? "missing" : "refused", error.message);
  return file;
}

// A file belongs to the model even if the caller has replaced every tensor in it.
static void note_location(TensorSource *source, const char *location) {
  if (!source->file.path || table_get(&source->locations, location, strlen(location))) return;
  table_put(source->scratch, &source->locations, location, strlen(location), source);
  LIST_PUSH(source->arena, &source->paths, location_beside(source->arena, source->file.path, location));
}

static void find_external_data(TensorSource *source, OnnxTensor *tensor, Bytes message) {
  const char *location = external_entry(source->scratch, message, "location");
  if (source->file.find_tensor) {
    source->file.find_tensor(source->file.context, location, tensor);
    return;
  }
  note_location(source, location);
  tensor->is_missing = table_get(&source->file.replaced, tensor->name, strlen(tensor->name));
  if (tensor->is_missing) return;
  const ExternalFile *file = external_file(source, tensor->name, location);
  const char *placeholder = placeholder_description(file->bytes);
  if (placeholder)
    fail(ERROR_FILE, "the external data file %s of tensor '%s' is %s", file->path, tensor->name, placeholder);
  uint64_t offset = external_number(source->scratch, message, "offset");
  uint64_t length = external_number(source->scratch, message, "length");
  if (!length) length = bytes_needed(tensor);
  if (offset > file->bytes.size || length > file->bytes.size - offset)
    fail(ERROR_FILE,
         "the external data file %s is too short: it has %llu bytes, and tensor '%s' needs %llu at offset %llu",
         file->path, (unsigned long long)file->bytes.size, tensor->name, (unsigned long long)length,
         (unsigned long long)offset);
  tensor->data = (Bytes){length ? file->bytes.data + offset : NULL, (size_t)length};
  tensor->file = file->lazy;
}

static Bytes packed_six_bits(Arena *arena, IntegerList codes) {
  size_t bits = 6 * (size_t)codes.count, size = (bits + 7) / 8;
  uint8_t *data = NEW(arena, uint8_t, size);
  for (size_t i = 0; i < bits; i++) data[i / 8] |= (uint8_t)(((uint64_t)codes.items[i / 6] >> i % 6 & 1) << i % 8);
  return (Bytes){data, size};
}

// Each integer holds the bits of one element, or of one byte of 4-bit or 2-bit elements.
static Bytes integer_data(TensorSource *source, DType type, Bytes message) {
  int field = TENSOR_INT32S;
  if (type == DT_I64) field = TENSOR_INT64S;
  if (type == DT_U32 || type == DT_U64) field = TENSOR_UINT64S;
  IntegerList integers = proto_integers(source->scratch, message, field);
  if (dtype_bits(type) == 6) return packed_six_bits(source->arena, integers);
  size_t width = (size_t)MAX(dtype_size(type), 1), size = (size_t)integers.count * width;
  uint8_t *data = NEW(source->arena, uint8_t, size);
  for (size_t i = 0; i < size; i++) data[i] = (uint8_t)((uint64_t)integers.items[i / width] >> 8 * (i % width));
  return (Bytes){data, size};
}

static Bytes typed_data(TensorSource *source, DType type, Bytes message) {
  if (type == DT_F32 || type == DT_COMPLEX64) return proto_fixed(source->arena, message, TENSOR_FLOATS);
  if (type == DT_F64 || type == DT_COMPLEX128) return proto_fixed(source->arena, message, TENSOR_DOUBLES);
  return integer_data(source, type, message);
}

// The file that holds these bytes, unless they are a copy.
static LazyFile *file_of(const TensorSource *source, Bytes part) {
  Bytes whole = source->file.bytes;
  return (uintptr_t)part.data - (uintptr_t)whole.data < whole.size ? source->file.lazy : NULL;
}

static void read_strings(TensorSource *source, OnnxTensor *tensor, Bytes message) {
  lazy_file_keep(file_of(source, message), message); // an engine takes the message as it is
  BytesList strings = proto_all(source->arena, message, TENSOR_STRINGS);
  if (strings.count != tensor->count)
    fail(ERROR_MODEL, "tensor '%s' has %d strings where its shape needs %lld", tensor->name, strings.count,
         (long long)tensor->count);
  for (int i = 0; i < strings.count; i++) strings.items[i] = bytes_terminated(source->arena, strings.items[i]);
  tensor->strings = strings.items;
}

// Tensors that share their data share a number.
static unsigned number_of(TensorSource *source, const void *data) {
  unsigned *number = table_get(&source->numbers, &data, sizeof data);
  if (number) return *number;
  number = NEW(source->scratch, unsigned, 1);
  table_put(source->scratch, &source->numbers, &data, sizeof data, number);
  return *number = (unsigned)source->numbers.count;
}

static void read_numbers(TensorSource *source, OnnxTensor *tensor, Bytes message) {
  if (proto_integer(message, TENSOR_LOCATION, 0) == 1) {
    find_external_data(source, tensor, message);
  } else {
    tensor->data = proto_bytes(message, TENSOR_RAW);
    if (!tensor->data.size) tensor->data = typed_data(source, tensor->type, message);
    tensor->file = file_of(source, tensor->data);
  }
  if (tensor->data.size) tensor->number = number_of(source, tensor->data.data);
  if (!tensor->is_missing && tensor->data.size != bytes_needed(tensor))
    fail(ERROR_MODEL, "tensor '%s' has %llu bytes of data where its type and shape need %llu", tensor->name,
         (unsigned long long)tensor->data.size, (unsigned long long)bytes_needed(tensor));
  if (tensor->data.size <= MAX_SMALL_BYTES) lazy_file_keep(tensor->file, tensor->data);
}

const char *tensor_proto_name(Arena *arena, Bytes message) { return proto_string(arena, message, TENSOR_NAME); }

OnnxTensor read_tensor(TensorSource *source, Bytes message) {
  OnnxTensor tensor = {.name = tensor_proto_name(source->arena, message), .origin = message.data};
  int64_t type = proto_integer(message, TENSOR_TYPE, DT_NONE);
  if (type <= DT_NONE || type >= DT_COUNT)
    fail(type ? ERROR_UNSUPPORTED : ERROR_MODEL, "tensor '%s' has the unknown element type %lld", tensor.name,
         (long long)type);
  tensor.type = (DType)type;
  set_sizes(&tensor, proto_integers(source->scratch, message, TENSOR_DIMS));
  if (tensor.type == DT_STRING)
    read_strings(source, &tensor, message);
  else
    read_numbers(source, &tensor, message);
  return tensor;
}

void keep_tensor(const OnnxTensor *tensor) {
  if (tensor->is_missing || tensor->narrowed_to)
    fail(ERROR_MODEL, "tensor '%s' is no weight, and must be stored whole", tensor->name);
  lazy_file_keep(tensor->file, tensor->data);
}

Bytes encode_tensor(Arena *arena, const OnnxTensor *tensor, const char *location) {
  ProtoWriter message = proto_writer_in(arena), entry = proto_writer_in(arena);
  for (int axis = 0; axis < tensor->rank; axis++) proto_put_integer(&message, TENSOR_DIMS, tensor->sizes[axis]);
  proto_put_integer(&message, TENSOR_TYPE, tensor->type);
  proto_put_string(&message, TENSOR_NAME, tensor->name);
  if (location) {
    proto_put_string(&entry, ENTRY_KEY, "location");
    proto_put_string(&entry, ENTRY_VALUE, location);
    proto_put_span(&message, TENSOR_EXTERNAL, proto_written(&entry));
    proto_put_integer(&message, TENSOR_LOCATION, LOCATION_EXTERNAL);
  } else {
    proto_put_span(&message, TENSOR_RAW, tensor->data);
  }
  return proto_written(&message);
}

// An index is one position in the flattened tensor, or a row of coordinates.
static int64_t sparse_position(const OnnxTensor *dense, const OnnxTensor *indices, int64_t entry) {
  int64_t width = indices->rank == 2 ? dense->rank : 1, position = 0;
  for (int axis = 0; axis < width; axis++) {
    int64_t at = scalar_load(indices->type, indices->data.data, entry * width + axis).integer;
    int64_t size = indices->rank == 2 ? dense->sizes[axis] : dense->count;
    if (at < 0 || at >= size) fail(ERROR_MODEL, "sparse tensor '%s' has an index out of range", dense->name);
    position = position * size + at;
  }
  return position;
}

OnnxTensor read_sparse_tensor(TensorSource *source, Bytes message) {
  OnnxTensor values = read_tensor(source, proto_message(source->arena, message, SPARSE_VALUES));
  OnnxTensor indices = read_tensor(source, proto_message(source->arena, message, SPARSE_INDICES));
  keep_tensor(&values);
  keep_tensor(&indices);
  OnnxTensor dense = {.name = values.name, .type = values.type, .origin = message.data};
  set_sizes(&dense, proto_integers(source->scratch, message, SPARSE_DIMS));
  size_t width = (size_t)dtype_size(dense.type);
  if (!width) fail(ERROR_UNSUPPORTED, "sparse tensor '%s' has the type %s", dense.name, dtype_name(dense.type));
  bool is_signed = indices.type == DT_I8 || indices.type == DT_I16 || indices.type == DT_I32 || indices.type == DT_I64;
  if (!is_signed || indices.count != values.count * (indices.rank == 2 ? dense.rank : 1))
    fail(ERROR_MODEL, "sparse tensor '%s' needs one signed integer as the index for each value", dense.name);
  if (bytes_needed(&dense) > INT32_MAX)
    fail(ERROR_UNSUPPORTED, "sparse tensor '%s' would fill 2 GB or more", dense.name);
  uint8_t *data = arena_allocate(source->arena, (size_t)dense.count, width);
  for (int64_t i = 0; i < values.count; i++)
    memcpy(data + (size_t)sparse_position(&dense, &indices, i) * width, values.data.data + (size_t)i * width, width);
  dense.data = (Bytes){data, (size_t)dense.count * width};
  dense.number = number_of(source, data);
  return dense;
}

OnnxTensor onnx_read_tensor(Arena *arena, Bytes tensor_proto) {
  return read_tensor(&(TensorSource){.arena = arena, .scratch = arena}, tensor_proto);
}
