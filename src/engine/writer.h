// Writes an engine file, a section at a time.
#ifndef TERCEL_ENGINE_WRITER_H
#define TERCEL_ENGINE_WRITER_H

#include "base/os/files.h"
#include "base/progress.h"
#include "engine/engine.h"

typedef struct EngineWriter {
  Arena *arena;
  OsDraft *draft;
  Progress progress;
  uint64_t end;
  LIST(Section) sections;
} EngineWriter;

EngineWriter *writer_create(Arena *arena, const char *path, Progress progress);
void writer_begin(EngineWriter *writer, SectionKind kind, Digest key, DType stored_type);
// Appends to the latest section. Each piece but its last is a multiple of CHECKSUM_BLOCK_BYTES.
void writer_append(EngineWriter *writer, Bytes bytes);
void writer_add(EngineWriter *writer, SectionKind kind, Digest key, Bytes bytes);
void writer_add_text(EngineWriter *writer, SectionKind kind, const char *name, const char *text);
// The draft is then a whole engine.
void writer_finish(EngineWriter *writer);

typedef struct GraphChoices {
  DType narrow_to; // for the float32 weights of GEMMs and convolutions; or DT_NONE
  bool is_weightless;
} GraphChoices;

// Adds the graph and its tensors. Initialisers are taken from the model, in which they may have been replaced.
void writer_add_graph(EngineWriter *writer, const ModelFile *file, GraphChoices choices);

#endif
