// Writes an engine's sections, and then its table and header.
#include "engine/writer.h"

#include <string.h>

EngineWriter *writer_create(Arena *arena, const char *path, Progress progress) {
  EngineWriter *writer = NEW(arena, EngineWriter, 1);
  *writer = (EngineWriter){
      .arena = arena, .draft = os_draft_for_output(arena, path), .progress = progress, .end = sizeof(EngineHeader)};
  return writer;
}

static uint64_t align_end(EngineWriter *writer) {
  return writer->end = (uint64_t)round_up((int64_t)writer->end, ENGINE_ALIGNMENT);
}

void writer_begin(EngineWriter *writer, SectionKind kind, Digest key, DType stored_type) {
  LIST_PUSH(writer->arena, &writer->sections,
            (Section){.kind = kind, .stored_type = stored_type, .key = key, .offset = align_end(writer)});
}

void writer_append(EngineWriter *writer, Bytes bytes) {
  Section *section = &writer->sections.items[writer->sections.count - 1];
  CHECK(section->size % CHECKSUM_BLOCK_BYTES == 0);
  os_draft_write(writer->draft, writer->end, bytes);
  section->checksum += checksum_at(section->size, bytes);
  section->size += bytes.size;
  writer->end += bytes.size;
}

void writer_add(EngineWriter *writer, SectionKind kind, Digest key, Bytes bytes) {
  writer_begin(writer, kind, key, DT_NONE);
  writer_append(writer, bytes);
}

void writer_add_text(EngineWriter *writer, SectionKind kind, const char *name, const char *text) {
  writer_add(writer, kind, section_key(name), (Bytes){(const uint8_t *)text, strlen(text)});
}

void writer_finish(EngineWriter *writer) {
  Bytes table = {(const uint8_t *)writer->sections.items, (size_t)writer->sections.count * sizeof(Section)};
  EngineHeader header = {.version = ENGINE_VERSION,
                         .section_count = (uint32_t)writer->sections.count,
                         .table_offset = align_end(writer),
                         .table_checksum = checksum_at(0, table)};
  memcpy(header.magic, ENGINE_MAGIC, sizeof header.magic);
  header.checksum = checksum_at(0, (Bytes){(const uint8_t *)&header, offsetof(EngineHeader, checksum)});
  os_draft_write(writer->draft, header.table_offset, table);
  os_draft_write(writer->draft, 0, (Bytes){(const uint8_t *)&header, sizeof header});
}
