// Writes engines.
#include "api/api.h"
#include "compiler/variant_cache.h"
#include "engine/binary_cache.h"
#include "onnx/read/learned.h"
#include "runtime/session.h"
#include "weights/store.h"

typedef struct CompileArguments {
  const char *model, *engine;
  tercel_options options;
} CompileArguments;

static DType narrow_type(Precision precision) {
  return precision_is_fp16(precision) ? DT_F16 : precision == PRECISION_BF16 ? DT_BF16 : DT_NONE;
}

static EngineWriter *write_portable_part(Arena *arena, const CompileArguments *request, const Session *session) {
  const tercel_options *options = &request->options;
  EngineWriter *writer = writer_create(arena, request->engine, options->progress);
  settings_write(writer, &session->settings, options->shapes.count ? options->shapes : session->hints);
  writer_add_graph(writer, &session->file,
                   (GraphChoices){narrow_type(session->settings.precision), options->is_weightless});
  return writer;
}

// Device parts must come from the weights as the engine holds them, so the portable part is written and opened first.
static Session *reopen_as_engine(Arena *arena, const CompileArguments *request, const Session *session) {
  EngineWriter *writer = write_portable_part(arena, request, session);
  writer_finish(writer);
  tercel_options options = request->options;
  options.shapes.count = options.weights.count = options.files.count = 0;
  options.weights_path = NULL;
  Session *reopened = session_read(arena, &(SessionSource){.path = os_draft_close(writer->draft), .options = &options});
  session_open_device(reopened, &options, true);
  return reopened;
}

static bool is_compiled_whole(const Session *session) {
  const OnnxGraph *graph = session->model->graph;
  if (!graph->node_count) return true;
  const VariantList *list = &variant_cache_entry(session->variants, graph->nodes)->list;
  return list->count && list->items[0]->segment->end_node == graph->node_count;
}

// Only a run reaches the segments after the first. If it lacks shapes or fails on zeros, they go without parts.
static void compile_segments(Session *session, const tercel_options *options) {
  session_prepare(session, options);
  if (is_compiled_whole(session)) return;
  tercel_context *context;
  api_rethrow(tercel_context_create(session, NULL, &context));
  tercel_error *error =
      tercel_context_warm_up(context, &(tercel_options){.shapes = session->hints, .progress = options->progress});
  tercel_context_release(context);
  variant_cache_settle(session->variants);
  if (error && tercel_error_code(error) == TERCEL_ERROR_CANCELLED) api_rethrow(error);
  tercel_error_release(error);
}

static void write_device_sections(EngineWriter *writer, const Session *session, bool with_weights) {
  const Device *device = session->device;
  const char *origin = arena_printf(writer->arena, "%s, %s, %s, Tercel %s", device->name, device->target.name,
                                    device->driver, TERCEL_VERSION);
  writer_add_text(writer, SECTION_ORIGIN, "", origin);
  binary_cache_write(device->binaries, writer);
  if (with_weights) weights_write(session->weights, session->queue, writer);
}

// The compiler writes some of what it reads into kernels, as literals.
static bool kernels_may_hold_weights(const Session *session) {
  const OnnxModel *model = session->model;
  for (const OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++)
    if (value->is_learned && weights_were_inspected(session->weights, value->initializer)) return true;
  return false;
}

static void compile(Arena *arena, void *context) {
  const CompileArguments *request = context;
  const tercel_options *options = &request->options;
  REQUIRE_ARGUMENT(request->engine, "the engine's path");
  if (options->settings.nodes) fail(ERROR_ARGUMENT, "an engine holds the whole model, so option nodes must be 0");
  Session *session = session_read(arena, &(SessionSource){.path = request->model, .options = options});
  session_check_output(arena, session, request->engine);
  const char *attribute = options->is_weightless ? onnx_learned_attribute(arena, session->model->graph) : NULL;
  if (attribute) fail(ERROR_UNSUPPORTED, "a weightless engine cannot leave out the weights in %s", attribute);
  if (options->device_parts != DEVICE_PARTS_OFF) session_open_device(session, options, true);
  bool has_parts = session->device && !session_is_on_host(session);
  if (has_parts && !options->is_weightless) session = reopen_as_engine(arena, request, session);
  if (has_parts) compile_segments(session, options);
  if (has_parts && options->is_weightless) has_parts = !kernels_may_hold_weights(session);
  EngineWriter *writer = write_portable_part(arena, request, session);
  if (has_parts) write_device_sections(writer, session, !options->is_weightless);
  writer_finish(writer);
  os_draft_commit(writer->draft);
  if (has_parts) binary_cache_vouch(session->device->binaries, writer);
}

tercel_error *tercel_compile(const char *model, const tercel_options *options, const char *engine) {
  return api_call_with_scratch(compile, &(CompileArguments){model, engine, options ? *options : (tercel_options){0}});
}
