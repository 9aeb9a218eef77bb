// Chooses a session's provider by ONNX Runtime's rules, unless TERCEL_PROVIDER or TERCEL_PRECISION overrides them.
#include <ctype.h>
#include <stdio.h>

#include "capi.h"
#include "option_names.h"

// Without the spaces around it; "" if it is not set.
static const char * override(Task *task, const char *variable) {
  const char *text = getenv(variable);
  size_t length = text ? strlen(text += strspn(text, " \t")) : 0;
  while (length && isspace((unsigned char)text[length - 1])) length--;
  return length ? task_text(task, "%.*s", (int)length, text) : "";
}

static void set_if_given(Task *task, tercel_options *options, const char *key, const char *value) {
  if (*value) (void)TERCEL_CALL(task, tercel_options_set(options, key, value));
}

static void apply_session_options(Task *task, tercel_options *settings, const OrtSessionOptions *options) {
  if (options->threads > 0) set_if_given(task, settings, "threads", task_text(task, "%d", options->threads));
  if (options->is_deterministic) set_if_given(task, settings, "specialize", "off");
  set_if_given(task, settings, "data_folder",
               pairs_text(&options->config, "session.model_external_initializers_file_folder_path"));
  for (const Attachment *item = options->attachments; item; item = item->next)
    (void)TERCEL_CALL(task, item->weight ? tercel_options_add_weight(settings, item->name, item->weight->value)
                                         : tercel_options_add_file(settings, item->name, item->bytes, item->size));
}

static void apply_provider_options(Task *task, tercel_options *settings, tercel_options *for_contexts,
                                   const OrtKeyValuePairs *own) {
  ProviderOptions given = {(const char *const *)own->keys, (const char *const *)own->values, own->count, ""};
  options_apply(task, settings, given);
  set_if_given(task, settings, "device", option_value(given, "device"));
  set_if_given(task, settings, "shapes", option_value(given, "shapes"));
  const char *stream = option_value(given, "stream");
  if (strtoull(stream, NULL, 0) || option_is_on(pairs_text(own, "has_user_compute_stream")))
    set_if_given(task, for_contexts, "stream", stream);
}

typedef struct Attempt {
  const char *provider;
  const ProviderRequest *request; // NULL if the program gave this provider no options
  bool is_last;                   // otherwise a provider without a device is passed over, and the task does not fail
} Attempt;

static tercel_session *try_provider(Task *task, const OrtSessionOptions *options, const ModelSource *model,
                                    Attempt attempt, tercel_options **for_contexts) {
  tercel_options *settings = NULL;
  tercel_options_release(*for_contexts);
  *for_contexts = NULL;
  (void)TERCEL_CALL(task, tercel_options_create(&settings));
  (void)TERCEL_CALL(task, tercel_options_create(for_contexts));
  set_if_given(task, settings, "provider", attempt.provider);
  apply_session_options(task, settings, options);
  if (!attempt.is_last && !strcmp(attempt.provider, "cuda") && !ort_GetKeyValue(&attempt.request->options, "use_tf32"))
    set_if_given(task, settings, "precision", "tf32");
  if (attempt.request) apply_provider_options(task, settings, *for_contexts, &attempt.request->options);
  set_if_given(task, settings, "precision", override(task, "TERCEL_PRECISION"));
  tercel_session *session = NULL;
  tercel_error *error = task->status  ? NULL
                        : model->path ? tercel_session_open(model->path, settings, &session)
                                      : tercel_session_open_memory(model->bytes, model->size, settings, &session);
  tercel_options_release(settings);
  if (error && !attempt.is_last && tercel_error_code(error) == TERCEL_ERROR_DEVICE) {
    log_message(&options->log, ORT_LOGGING_LEVEL_WARNING,
                task_text(task, "passing over %s: %s", attempt.request->name, tercel_error_message(error)));
    tercel_error_release(error);
  } else {
    task_take_error(task, error);
  }
  return session;
}

tercel_session *providers_open(Task *task, const OrtSessionOptions *options, const ModelSource *model,
                               tercel_options **context_options) {
  const char *forced = override(task, "TERCEL_PROVIDER"), *meant = tercel_provider_named(forced);
  Attempt last = {*forced ? forced : "cpu", NULL, true};
  for (size_t i = 0; i < options->provider_count; i++) {
    const ProviderRequest *request = &options->providers[i];
    const char *provider = tercel_provider_named(request->name);
    if (*forced) {
      // A device number or a stream has a meaning only on the provider that it was given for.
      if (!last.request && provider && meant && !strcmp(provider, meant)) last.request = request;
    } else if (!provider) {
      log_message(&options->log, ORT_LOGGING_LEVEL_WARNING,
                  task_text(task, "passing over %s: Tercel has no such provider", request->name));
    } else {
      tercel_session *session =
          try_provider(task, options, model, (Attempt){provider, request, false}, context_options);
      if (session || task->status) return session;
    }
  }
  if (!*forced && options->provider_count &&
      option_is_on(pairs_text(&options->config, "session.disable_cpu_ep_fallback")))
    task_fail(task, ORT_FAIL, "no appended provider is available, and session.disable_cpu_ep_fallback is set");
  return try_provider(task, options, model, last, context_options);
}

static bool has_device(const tercel_devices *devices, const char *provider) {
  const tercel_device *device;
  for (size_t i = 0; (device = tercel_devices_item(devices, i)); i++)
    if (!strcmp(device->provider, provider)) return true;
  return false;
}

// Under an override every request is served, so a program that insists on CUDA must find it listed.
API(GetAvailableProviders, char ***out, int *count) {
  static char *const NAMES[] = {"CUDAExecutionProvider", "VulkanExecutionProvider", "WebGpuExecutionProvider",
                                "CPUExecutionProvider"};
  Task task = NEW_TASK;
  tercel_devices *devices = NULL;
  (void)TERCEL_CALL(&task, tercel_devices_list(&devices));
  bool is_forced = *override(&task, "TERCEL_PROVIDER");
  *out = task_allocate(&task, 1, sizeof NAMES);
  *count = 0;
  for (size_t i = 0; *out && i < sizeof NAMES / sizeof *NAMES; i++) {
    const char *provider = tercel_provider_named(NAMES[i]);
    if ((!i && is_forced) || (provider && has_device(devices, provider))) (*out)[(*count)++] = NAMES[i];
  }
  tercel_devices_release(devices);
  return task_finish(&task);
}

API(ReleaseAvailableProviders, char **names, int count) {
  (void)count;
  free(names);
  return NULL;
}
