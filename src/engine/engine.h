// Reads a model from an engine or from an ONNX file.
#ifndef TERCEL_ENGINE_ENGINE_H
#define TERCEL_ENGINE_ENGINE_H

#include "base/table.h"
#include "engine/format.h"
#include "onnx/read/model.h"

// An engine whose portable part has been checked. It is immutable.
typedef struct Engine {
  Bytes bytes;
  LazyFile *file; // of the bytes. Tensors and packed weights are not kept; all other sections are.
  int version, section_count;
  Section *sections;
  Table by_key;
} Engine;

typedef struct ModelFile {
  OnnxFile onnx;
  const Engine *engine; // or NULL
  OnnxModel *model;
} ModelFile;

// `onnx` gives the bytes, which may be an engine's. Failures say whether that is damaged, truncated or too new.
ModelFile model_file_read(Arena *arena, OnnxFile onnx);

// These accept a NULL engine, and return NULL for what is not there.
const Section *engine_find(const Engine *engine, SectionKind kind, Digest key);
const char *engine_text(Arena *arena, const Engine *engine, SectionKind kind, const char *name);

Bytes engine_contents(const Engine *engine, const Section *section); // unchecked, if it is a device part
bool engine_is_sound(const Engine *engine, const Section *section);

#endif
