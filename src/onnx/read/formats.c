#include "onnx/read/formats.h"

#include <string.h>

typedef struct Signature {
  size_t offset, size;
  const char *bytes, *description;
} Signature;

#define AT(offset, bytes, description)                                                                                 \
  { offset, sizeof(bytes) - 1, bytes, description }
#define UNPACK ": unpack it first"
#define EXPORT ": export the model to ONNX"
#define WEB_PAGE "a web page: download the raw file, not the page that shows it"

static const Signature PLACEHOLDERS[] = {
    AT(0, "version https://git-lfs", "a Git LFS pointer: fetch the file itself with 'git lfs pull'"),
    AT(0, "/annex/objects/", "a git-annex pointer: fetch the file itself with 'git annex get'"),
    AT(0, "<!DOCTYPE html", WEB_PAGE),
    AT(0, "<!doctype html", WEB_PAGE),
    AT(0, "<!DOCTYPE HTML", WEB_PAGE),
};

static const Signature FORMATS[] = {
    AT(0, "\x1F\x8B", "compressed with gzip" UNPACK),
    AT(0, "BZh", "compressed with bzip2" UNPACK),
    AT(0, "\3757zXZ", "compressed with xz" UNPACK),
    AT(0, "\x28\xB5\x2F\xFD", "compressed with zstd" UNPACK),
    AT(0, "\x04\x22\x4D\x18", "compressed with lz4" UNPACK),
    AT(0, "7z\xBC\xAF", "a 7z archive" UNPACK),
    AT(0, "Rar!", "a RAR archive" UNPACK),
    AT(257, "ustar", "a tar archive" UNPACK),
    AT(0, "PK\3\4", "a zip archive: unpack the model in it or, if it is a PyTorch or Keras file, export that to ONNX"),
    AT(4, "ORTM", "in ONNX Runtime's own .ort format: use the .onnx file that it was made from"),
    AT(4, "TFL3", "a TensorFlow Lite (TFLite) model" EXPORT),
    AT(0, "GGUF", "a GGUF file" EXPORT),
    AT(4, "\0\0\0\0{", "a safetensors file, which holds only weights" EXPORT),
    AT(0, "\x89HDF", "an HDF5 file, as Keras writes" EXPORT),
    AT(0, "\x80\x02", "a Python pickle, as PyTorch writes" EXPORT),
    AT(0, "\x80\x03", "a Python pickle" EXPORT),
    AT(0, "\x80\x04", "a Python pickle" EXPORT),
    AT(0, "\x80\x05", "a Python pickle" EXPORT),
    AT(0, "ftrt", "a TensorRT engine: use the .onnx file that it was built from"),
    AT(0, "\x93NUMPY", "a numpy .npy array"),
    AT(0, "\x89PNG", "a PNG image"),
    AT(0, "\xFF\xD8\xFF", "a JPEG image"),
    AT(0, "\xFF\xFE", "UTF-16 text, which PowerShell's > makes of any data: copy or download the file again"),
};

static const char *find_signature(Bytes file, const Signature *signatures, int count) {
  for (const Signature *known = signatures; known < signatures + count; known++)
    if (file.size >= known->offset + known->size && !memcmp(file.data + known->offset, known->bytes, known->size))
      return known->description;
  return NULL;
}

// A model's first bytes are never those of text, as its field numbers and lengths are small.
static const char *text_description(Bytes file) {
  enum { SAMPLE = 1024 };
  uint8_t first = 0;
  for (size_t i = 0; i < MIN(file.size, SAMPLE); i++) {
    uint8_t byte = file.data[i];
    if (byte < ' ' && byte != '\t' && byte != '\n' && byte != '\r') return NULL;
    if (!first && byte > ' ' && byte < 0x80) first = byte;
  }
  if (first == '{') return "JSON text: if it holds a model, convert that to the binary form with onnx.save";
  return first ? "text: if it holds a model, convert that to the binary form with onnx.save" : NULL;
}

const char *placeholder_description(Bytes file) {
  enum { MOST_BLANK_LINES = 16 };
  for (int i = 0; i < MOST_BLANK_LINES && file.size && *file.data == '\n'; i++) file = bytes_piece(file, 1, SIZE_MAX);
  return find_signature(file, PLACEHOLDERS, COUNT_OF(PLACEHOLDERS));
}

const char *format_description(Bytes file) {
  const char *description = placeholder_description(file);
  if (!description) description = find_signature(file, FORMATS, COUNT_OF(FORMATS));
  return description ? description : text_description(file);
}
