// Checks an engine's header, table and portable sections, and finds the graph's tensors among them.
#include "engine/engine.h"

#include <stdatomic.h>
#include <string.h>
#include <tercel.h>

#include "base/task_group.h"
#include "base/text.h"
#include "onnx/read/protobuf.h"

enum { PIECE_BYTES = 4 * CHECKSUM_BLOCK_BYTES, BYTES_PER_THREAD = 16 << 20, MAX_THREADS = 8, MAX_SECTIONS = 1 << 24 };

Digest section_key(const char *name) {
  Digest key = {{0}};
  memcpy(&key, name, MIN(strlen(name), sizeof key));
  return key;
}

const Section *engine_find(const Engine *engine, SectionKind kind, Digest key) {
  uint64_t words[] = {kind, key.words[0], key.words[1]};
  return engine ? table_get(&engine->by_key, words, sizeof words) : NULL;
}

Bytes engine_contents(const Engine *engine, const Section *section) {
  return bytes_piece(engine->bytes, (size_t)section->offset, (size_t)section->size);
}

bool engine_is_sound(const Engine *engine, const Section *section) {
  return checksum_at(0, engine_contents(engine, section)) == section->checksum;
}

const char *engine_text(Arena *arena, const Engine *engine, SectionKind kind, const char *name) {
  const Section *section = engine_find(engine, kind, section_key(name));
  if (!section || !engine_is_sound(engine, section)) return NULL;
  return (const char *)bytes_terminated(arena, engine_contents(engine, section)).data;
}

// Accepts a magic number that is cut short or has one wrong byte, so that the error can say that the engine is damaged.
// No ONNX model starts like that.
static bool is_engine(Bytes bytes) {
  size_t length = MIN(bytes.size, strlen(ENGINE_MAGIC)), right = 0;
  for (size_t i = 0; i < length; i++) right += bytes.data[i] == (uint8_t)ENGINE_MAGIC[i];
  return right && right + (length == strlen(ENGINE_MAGIC)) >= length;
}

static _Noreturn void damaged(const char *what) { fail(ERROR_MODEL, "the engine is damaged: %s", what); }

static void require_size(Bytes bytes, uint64_t needed) {
  if (bytes.size < needed)
    fail(ERROR_MODEL, "the engine is truncated: it has %zu bytes and needs %llu", bytes.size,
         (unsigned long long)needed);
}

static EngineHeader read_header(Bytes bytes) {
  EngineHeader header;
  require_size(bytes, sizeof header);
  memcpy(&header, bytes.data, sizeof header);
  if (header.checksum != checksum_at(0, bytes_piece(bytes, 0, offsetof(EngineHeader, checksum))) || !header.version)
    damaged("its header has the wrong checksum");
  if (header.version > ENGINE_VERSION)
    fail(ERROR_UNSUPPORTED, "the engine is newer than this release: it has format %u, and Tercel %s reads up to %d",
         (unsigned)header.version, TERCEL_VERSION, ENGINE_VERSION);
  if (header.section_count > MAX_SECTIONS || header.table_offset > INT64_MAX) damaged("its table cannot be that large");
  return header;
}

static void read_table(Arena *arena, Engine *engine) {
  EngineHeader header = read_header(engine->bytes);
  size_t size = header.section_count * sizeof(Section);
  require_size(engine->bytes, header.table_offset + size);
  Bytes table = bytes_piece(engine->bytes, (size_t)header.table_offset, size);
  lazy_file_keep(engine->file, table);
  if (checksum_at(0, table) != header.table_checksum) damaged("its table of sections has the wrong checksum");
  engine->version = (int)header.version;
  engine->section_count = (int)header.section_count;
  engine->sections = arena_copy(arena, table.data, size);
  for (Section *section = engine->sections; section < engine->sections + engine->section_count; section++) {
    if (section->offset > header.table_offset || section->size > header.table_offset - section->offset)
      damaged("a section lies outside it");
    uint64_t words[] = {section->kind, section->key.words[0], section->key.words[1]};
    table_put(arena, &engine->by_key, words, sizeof words, section);
    if (section->kind != SECTION_TENSOR && section->kind != SECTION_PACKED_WEIGHT)
      lazy_file_keep(engine->file, engine_contents(engine, section));
  }
}

typedef struct ChecksumChunk {
  int section;
  size_t offset;
  uint64_t checksum;
} ChecksumChunk;

typedef struct ChecksumJob {
  const Engine *engine;
  LIST(ChecksumChunk) chunks;
} ChecksumJob;

static void check_chunk(void *context, int64_t index, int worker) {
  (void)worker;
  const ChecksumJob *job = context;
  const Engine *engine = job->engine;
  ChecksumChunk *chunk = &job->chunks.items[index];
  Bytes bytes = bytes_piece(engine_contents(engine, &engine->sections[chunk->section]), chunk->offset, PIECE_BYTES);
  chunk->checksum = lazy_file_checksum(engine->file, chunk->offset, bytes);
}

static void check_portable_part(Arena *scratch, void *context) {
  ChecksumJob job = {.engine = context};
  const Engine *engine = job.engine;
  for (int i = 0; i < engine->section_count; i++)
    for (size_t at = 0; engine->sections[i].kind < FIRST_DEVICE_SECTION && at < engine->sections[i].size;
         at += PIECE_BYTES)
      LIST_PUSH(scratch, &job.chunks, (ChecksumChunk){i, at, 0});
  size_t threads = MIN(engine->bytes.size / BYTES_PER_THREAD + 1, MAX_THREADS);
  task_group_run(MIN((int)threads, os_processor_count()), job.chunks.count, check_chunk, &job);
  uint64_t *sums = NEW(scratch, uint64_t, engine->section_count);
  for (int i = 0; i < job.chunks.count; i++) sums[job.chunks.items[i].section] += job.chunks.items[i].checksum;
  for (int i = 0; i < engine->section_count; i++) {
    const Section *section = &engine->sections[i];
    if (section->kind < FIRST_DEVICE_SECTION && sums[i] != section->checksum)
      damaged(arena_printf(scratch, "the %llu bytes at offset %llu have the wrong checksum",
                           (unsigned long long)section->size, (unsigned long long)section->offset));
  }
}

static void find_tensor(const void *context, const char *location, OnnxTensor *tensor) {
  const Engine *engine = context;
  tensor->is_missing = !*location;
  if (tensor->is_missing) return;
  const Section *section = engine_find(engine, SECTION_TENSOR, section_key(location));
  if (!section) damaged("it lacks the data of a tensor");
  DType stored = section->stored_type < DT_COUNT ? (DType)section->stored_type : DT_COUNT;
  if (stored && (tensor->type != DT_F32 || !dtype_is_half(stored))) damaged("a tensor is stored in the wrong type");
  tensor->data = engine_contents(engine, section);
  tensor->narrowed_to = stored;
  tensor->file = engine->file;
  tensor->checksum = section->checksum;
}

typedef struct FileReading {
  Arena *arena;
  ModelFile file;
} FileReading;

static void read_file(void *context) {
  FileReading *reading = context;
  OnnxFile *onnx = &reading->file.onnx;
  if (is_engine(onnx->bytes)) {
    Engine *engine = NEW(reading->arena, Engine, 1);
    *engine = (Engine){.bytes = onnx->bytes, .file = onnx->lazy};
    read_table(reading->arena, engine);
    with_scratch_arena(check_portable_part, engine);
    const Section *graph = engine_find(engine, SECTION_GRAPH, section_key(""));
    if (!graph) damaged("it has no graph");
    onnx->bytes = engine_contents(engine, graph);
    onnx->lazy = NULL;
    onnx->is_unchecked = !engine_find(engine, SECTION_OPTION, section_key(OPTION_CHECKED));
    onnx->find_tensor = find_tensor;
    onnx->context = reading->file.engine = engine;
  }
  reading->file.model = onnx_read(reading->arena, onnx);
}

ModelFile model_file_read(Arena *arena, OnnxFile onnx) {
  FileReading reading = {arena, {.onnx = onnx}};
  Error error;
  if (try_call(read_file, &reading, &error)) return reading.file;
  if (onnx.path) fail(error.code, "%s: %s", onnx.path, error.message);
  rethrow(&error);
}
