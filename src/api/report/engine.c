// The reports of what an engine holds, and of how a session was loaded.
#include "api/report/report.h"
#include "engine/binary_cache.h"
#include "weights/store.h"

static void write_sections(Json *json, const char *key, const Engine *engine, SectionKind kind) {
  int64_t count = 0, bytes = 0;
  for (int i = 0; i < engine->section_count; i++) {
    if (engine->sections[i].kind != kind) continue;
    count++;
    bytes += (int64_t)engine->sections[i].size;
  }
  json_open(json, key, '{');
  json_integer(json, "count", count);
  json_integer(json, "bytes", bytes);
  json_close(json, '}');
}

static int64_t missing_weights(const OnnxModel *model) {
  int64_t count = 0;
  for (int i = 0; i < model->values.count; i++)
    count += model->values.items[i].initializer && model->values.items[i].initializer->is_missing;
  return count;
}

void report_engine(Json *json, const OnnxModel *model, const Engine *engine) {
  static const char *const OPTIONS[] = {"precision", "specialize", "fuse", "shapes"};
  if (!engine) {
    json_string(json, "engine", NULL);
    return;
  }
  json_open(json, "engine", '{');
  json_integer(json, "format", engine->version);
  for (int i = 0; i < COUNT_OF(OPTIONS); i++)
    json_string(json, OPTIONS[i], engine_text(json->text.arena, engine, SECTION_OPTION, OPTIONS[i]));
  write_sections(json, "tensors", engine, SECTION_TENSOR);
  json_integer(json, "missing_weights", missing_weights(model));
  json_string(json, "parts_for", engine_text(json->text.arena, engine, SECTION_ORIGIN, ""));
  write_sections(json, "kernels", engine, SECTION_KERNEL);
  write_sections(json, "packed_weights", engine, SECTION_PACKED_WEIGHT);
  write_sections(json, "tuning", engine, SECTION_TUNING);
  json_close(json, '}');
}

static void write_counts(Json *json, const char *key, CacheCounts counts) {
  json_open(json, key, '{');
  json_integer(json, "from_engine", counts.from_engine);
  json_integer(json, "from_cache", counts.from_cache);
  json_integer(json, "made", counts.made);
  json_close(json, '}');
}

void report_loading(Json *json, const Session *session) {
  json_decimal(json, "read_ms", (double)session->read_ns / 1e6);
  json_decimal(json, "device_ms", (double)session->device_ns / 1e6);
  json_decimal(json, "compile_ms", (double)session->compile_ns / 1e6);
  write_counts(json, "kernels", binary_cache_counts(session->device->binaries, SECTION_KERNEL));
  write_counts(json, "tuning", binary_cache_counts(session->device->binaries, SECTION_TUNING));
  write_counts(json, "packed_weights", weight_store_counts(session->weights));
}
