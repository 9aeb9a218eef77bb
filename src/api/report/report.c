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

typedef struct DeviceReport {
  Json *json;
  const char *auto_provider;
} DeviceReport;

static void write_device(void *context, const Device *device, int index) {
  DeviceReport *report = context;
  Json *json = report->json;
  if (!report->auto_provider && !index && !device->target.is_software) report->auto_provider = device->provider;
  json_open(json, NULL, '{');
  json_integer(json, "index", index);
  json_string(json, "name", device->name);
  json_string(json, "driver", device->driver);
  json_string(json, "target", device->target.name);
  json_integer(json, "memory_bytes", device->memory_bytes);
  json_boolean(json, "software", device->target.is_software);
  if (device->ops->report) {
    device->ops->report(device, json);
  } else { // every device has these keys
    json_open(json, "matrices", '[');
    json_close(json, ']');
    json_open(json, "nv2_features", '[');
    json_close(json, ']');
  }
  json_close(json, '}');
}

static void write_provider(DeviceReport *report, const Provider *provider) {
  Json *json = report->json;
  json_open(json, NULL, '{');
  json_string(json, "name", provider->name);
  json_open(json, "devices", '[');
  Error error;
  bool succeeded = provider_visit_devices(provider, write_device, report, &error);
  json_close(json, ']');
  json_string(json, "error", succeeded ? NULL : error.message);
  json_close(json, '}');
}

static void write_devices(Json *json, const ReportRequest *request) {
  (void)request;
  DeviceReport report = {json, NULL};
  json_string(json, "version", tercel_version());
  json_open(json, "providers", '[');
  for (const Provider *provider = PROVIDERS; provider->name; provider++) write_provider(&report, provider);
  json_close(json, ']');
  json_string(json, "auto", report.auto_provider);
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
  static const char *const KEYS[] = {[TERCEL_COUNTER_RUNS] = "runs",
                                     [TERCEL_COUNTER_REPLAYS] = "replays",
                                     [TERCEL_COUNTER_RECORDINGS] = "recordings",
                                     [TERCEL_COUNTER_REBINDS] = "rebinds",
                                     [TERCEL_COUNTER_COMPILATIONS] = "compilations",
                                     [TERCEL_COUNTER_ALLOCATIONS] = "allocations",
                                     [TERCEL_COUNTER_HELD_BYTES] = "held_bytes"};
  for (int i = 0; i < COUNT_OF(KEYS); i++)
    json_integer(json, KEYS[i], tercel_context_counter(context, (tercel_counter)i));
}

static void write_timing(Json *json, Context *context) {
  double span = -1;
  api_rethrow(tercel_context_kernel_span(context, &span));
  if (span >= 0) json_decimal(json, "kernel_span_us", span);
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
