// The public calls for reports, and the short ones themselves.
#include "api/report/report.h"

#include <string.h>

#include "api/api.h"
#include "base/escape.h"

typedef struct ReportRequest {
  void (*write)(Json *json, const struct ReportRequest *request);
  char **result;
  const char *subject; // a path or a topic
  Context *context;
} ReportRequest;

static void write_report(Arena *scratch, void *context) {
  const ReportRequest *request = context;
  REQUIRE_ARGUMENT(request->result, "the place for the result");
  Json json = {.text = {.arena = scratch}};
  json_open(&json, NULL, '{');
  request->write(&json, request);
  json_close(&json, '}');
  *request->result = memcpy(heap_allocate(json.text.length + 1), json.text.chars, json.text.length + 1);
}

static tercel_error *make_report(ReportRequest request) {
  if (request.result) *request.result = NULL;
  return api_call_with_scratch(write_report, &request);
}

void tercel_report_release(char *json) { heap_free(json); }

size_t tercel_escape(const char *text, tercel_escape_form form, char *buffer, size_t size) {
  return escape_text(text ? text : "", (EscapeForm)form, buffer, buffer ? size : 0);
}

typedef struct Survey {
  const Provider *provider;
  Arena *arena;
  LIST(Device) devices; // copies of their descriptions
} Survey;

static void survey_devices(void *context) {
  Survey *survey = context;
  const Provider *provider = survey->provider;
  int count = provider->count ? provider->count() : 1;
  for (int index = 0; index < MAX(count, 1); index++) { // with no device, opening one tells why
    Device *device = provider->open((DeviceRequest){.index = index});
    Device description = *device;
    description.matrices.items =
        arena_copy(survey->arena, device->matrices.items, (size_t)device->matrices.count * sizeof(MatrixForm));
    description.matrix_features.items = arena_copy(survey->arena, (const void *)device->matrix_features.items,
                                                   (size_t)device->matrix_features.count * sizeof(char *));
    device->ops->close(device);
    LIST_PUSH(survey->arena, &survey->devices, description);
  }
}

static void write_matrices(Json *json, const Device *device) {
  static const char *const TYPES[] = {"a", "b", "c", "result"};
  json_open(json, "matrices", '[');
  for (int i = 0; i < device->matrices.count; i++) {
    const MatrixForm *form = &device->matrices.items[i];
    json_open(json, NULL, '{');
    json_integer(json, "m", form->sides.m);
    json_integer(json, "n", form->sides.n);
    json_integer(json, "k", form->sides.k);
    for (int type = 0; type < COUNT_OF(TYPES); type++) json_string(json, TYPES[type], form->types[type]);
    json_string(json, "scope", form->scope);
    json_string(json, "sides", form->is_flexible ? "multiples" : "exact");
    json_string(json, "sums", form->saturates ? "saturating" : "plain");
    json_integer(json, "threads", form->threads);
    json_close(json, '}');
  }
  json_close(json, ']');
  json_open(json, "nv2_features", '[');
  for (int i = 0; i < device->matrix_features.count; i++) {
    json_open(json, NULL, '{');
    json_string(json, "name", device->matrix_features.items[i]);
    json_close(json, '}');
  }
  json_close(json, ']');
}

// Returns whether `auto` would take its first device.
static bool write_provider(Json *json, const Provider *provider) {
  Survey survey = {.provider = provider, .arena = json->text.arena};
  Error error;
  bool succeeded = try_call(survey_devices, &survey, &error);
  json_open(json, NULL, '{');
  json_string(json, "name", provider->name);
  json_string(json, "error", succeeded ? NULL : error.message);
  json_open(json, "devices", '[');
  for (int i = 0; i < survey.devices.count; i++) {
    const Device *device = &survey.devices.items[i];
    json_open(json, NULL, '{');
    json_integer(json, "index", i);
    json_string(json, "name", device->name);
    json_string(json, "driver", device->driver);
    json_string(json, "target", device->target.name);
    json_integer(json, "memory_bytes", device->memory_bytes);
    json_boolean(json, "software", device->target.is_software);
    write_matrices(json, device);
    json_close(json, '}');
  }
  json_close(json, ']');
  json_close(json, '}');
  return survey.devices.count > 0 && !survey.devices.items[0].target.is_software;
}

static void write_devices(Json *json, const ReportRequest *request) {
  (void)request;
  const char *first_usable = NULL;
  json_string(json, "version", tercel_version());
  json_open(json, "providers", '[');
  for (const Provider *provider = PROVIDERS; provider->name; provider++)
    if (write_provider(json, provider) && !first_usable) first_usable = provider->name;
  json_close(json, ']');
  json_string(json, "auto", first_usable);
}

tercel_error *tercel_report_devices(char **json) {
  return make_report((ReportRequest){write_devices, json, NULL, NULL});
}

static void write_model(Json *json, const ReportRequest *request) {
  REQUIRE_ARGUMENT(request->subject, "the path");
  ModelFile file = model_file_read(json->text.arena, onnx_open_file(json->text.arena, request->subject));
  report_model(json, file.model, file.engine);
}

tercel_error *tercel_report_model(const char *path, char **json) {
  return make_report((ReportRequest){write_model, json, path, NULL});
}

static void write_counters(Json *json, const Context *context) {
  const RunCounters *counters = &context->counters;
  json_integer(json, "runs", counters->runs);
  json_integer(json, "replays", counters->replays);
  json_integer(json, "recordings", counters->recordings);
  json_integer(json, "rebinds", counters->rebinds);
  json_integer(json, "compilations", variant_cache_compilations(context->session->variants));
  json_integer(json, "allocations", counters->allocations);
  json_integer(json, "held_bytes", (int64_t)memory_held_bytes(context));
}

static void write_timing(Json *json, Context *context) {
  run_advance(context, RUN_WAIT);
  const DeviceOps *ops = context->device->ops;
  if (!ops->kernel_span || !context->outputs.are_ready) return;
  double span = 0;
  for (int i = 0; i < context->dispatch.entries.count; i++) {
    const DispatchEntry *entry = context->dispatch.entries.items[i];
    for (const BoundVariant *bound = entry->variants; bound < entry->variants + entry->variant_count; bound++)
      if (bound->traversal == context->run.traversal && bound->latest && bound->latest->recording)
        span += (double)bound->calls * ops->kernel_span(bound->latest->recording);
  }
  json_decimal(json, "kernel_span_us", span);
}

static void write_profile(Json *json, Context *context) {
  run_profile(context);
  report_run(json, context, TOPIC_PROFILE);
}

static void write_topic(Json *json, const ReportRequest *request) {
  Context *context = request->context;
  const char *topic = request->subject;
  REQUIRE_ARGUMENT(context, "the context");
  REQUIRE_ARGUMENT(topic, "the topic");
  session_require_own(context->session);
  if (!strcmp(topic, "plan"))
    report_run(json, context, TOPIC_PLAN);
  else if (!strcmp(topic, "profile"))
    write_profile(json, context);
  else if (!strcmp(topic, "counters"))
    write_counters(json, context);
  else if (!strcmp(topic, "timing"))
    write_timing(json, context);
  else if (!strcmp(topic, "model"))
    report_model(json, context->session->model, context->session->file.engine);
  else if (!strcmp(topic, "outputs"))
    report_outputs(json, context->session);
  else if (!strcmp(topic, "loading"))
    report_loading(json, context->session);
  else if (!strcmp(topic, "code"))
    report_run(json, context, TOPIC_CODE);
  else
    fail(ERROR_ARGUMENT,
         "unknown topic '%s': the topics are plan, profile, counters, timing, loading, model, outputs and code", topic);
}

tercel_error *tercel_report_context(tercel_context *context, const char *topic, char **json) {
  return make_report((ReportRequest){write_topic, json, topic, context});
}
