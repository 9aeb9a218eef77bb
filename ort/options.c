// Reads the provider's options: Tercel's own, and those of the TensorRT RTX provider.
#include "option_names.h"
#include "provider.h"

#define PREFIX "ep.tercelexecutionprovider."

const char *config_text(const ExecutionProvider *provider, const char *key) {
  const char *value = provider->api->GetKeyValue(provider->config, key);
  return value ? value : "";
}

bool options_exclude(const ExecutionProvider *provider, const char *op) {
  for (const char *item = config_text(provider, PREFIX "nv_op_types_to_exclude"); *(item += strspn(item, ", "));) {
    size_t length = strcspn(item, ", ");
    if (length == strlen(op) && !strncmp(item, op, length)) return true;
    item += length;
  }
  return false;
}

static ProviderOptions own_options(const ExecutionProvider *provider) {
  ProviderOptions own = {.prefix = PREFIX};
  provider->api->GetKeyValuePairs(provider->config, &own.keys, &own.values, &own.count);
  return own;
}

static void log_those_without_effect(Task *task, const ExecutionProvider *provider) {
  ProviderOptions own = own_options(provider);
  for (size_t i = 0; i < own.count; i++) {
    if (strncmp(own.keys[i], PREFIX, strlen(PREFIX)) != 0) continue;
    const char *key = own.keys[i] + strlen(PREFIX), *reason = own.values[i];
    bool is_read_here = !strcmp(key, "nv_op_types_to_exclude") || !strcmp(key, "nv_profile_opt_shapes");
    if (!is_read_here && !tercel_option_translate(&key, &reason))
      task_log(task, provider->logger, ORT_LOGGING_LEVEL_INFO,
               task_text(task, "option %s has no effect: %s", key, reason));
  }
}

// ONNX Runtime has placed the session's tensors by the chosen device, so an option cannot move it.
static void require_choice(Task *task, const ExecutionProvider *provider, const char *key, const char *chosen) {
  const char *value = config_text(provider, task_text(task, PREFIX "%s", key));
  if (*value && strcmp(value, chosen) != 0)
    task_fail(task, ORT_INVALID_ARGUMENT, "option %s is %s, but the provider was appended for %s device %s", key, value,
              provider->device->provider, provider->device->index);
}

void options_check(Task *task, const ExecutionProvider *provider) {
  require_choice(task, provider, "provider", provider->device->provider);
  require_choice(task, provider, "device", provider->device->index);
  require_choice(task, provider, "device_id", provider->device->index);
  log_those_without_effect(task, provider);
  tercel_options *options = device_options(task, provider->device);
  options_apply(task, options, own_options(provider));
  tercel_options_release(options);
}

// Keeps the entries of "ids:1x128,mask:1x128" that are about the part's own inputs.
static void set_shapes(Task *task, tercel_options *options, const char *entries, const OrtNode *fused) {
  Values inputs = node_inputs(task, fused);
  const char *kept = "";
  bool is_kept = true; // what has no name goes with the entry before it, or the library says what is wrong with it
  for (size_t length; *(entries += strspn(entries, ", ")); entries += length) {
    length = strcspn(entries, ",");
    const char *entry = task_text(task, "%.*s", (int)length, entries), *colon = strrchr(entry, ':');
    const char *name = colon ? task_text(task, "%.*s", (int)(colon - entry), entry) : NULL;
    is_kept &= !name;
    for (size_t i = 0; name && !is_kept && i < inputs.count; i++)
      is_kept = !strcmp(name, value_name(task, inputs.items[i]));
    if (is_kept) kept = task_text(task, "%s%s%s", kept, *kept ? "," : "", entry);
  }
  if (*kept) (void)TERCEL_CALL(task, tercel_options_set(options, "shapes", kept));
}

// The shapes that ONNX Runtime expects for the inputs that other nodes give a part, in a model of fixed shapes; else
// "".
static const char *expected_shapes(Task *task, const ExecutionProvider *provider, const OrtNode *fused) {
  Values inputs = node_inputs(task, fused);
  const char *entries = "";
  for (size_t i = 0; !provider->has_open_inputs && i < inputs.count; i++) {
    const char *name = value_name(task, inputs.items[i]), *sizes = value_fixed_sizes(task, inputs.items[i]);
    if (!sizes || strpbrk(name, ", ")) return "";
    if (*sizes && !provider_is_model_input(task, provider, inputs.items[i]))
      entries = task_text(task, "%s,%s:%s", entries, name, sizes);
  }
  return entries;
}

tercel_options *options_for_session(Task *task, const ExecutionProvider *provider, const OrtNode *fused) {
  tercel_options *options = device_options(task, provider->device);
  if (*expected_shapes(task, provider, fused))
    (void)TERCEL_CALL(task, tercel_options_set(options, "specialize", "eager"));
  options_apply(task, options, own_options(provider));
  set_shapes(task, options, config_text(provider, PREFIX "shapes"), fused);
  return options;
}

void options_add_hints(Task *task, const ExecutionProvider *provider, const OrtNode *fused, tercel_options *options) {
  const char *expected = expected_shapes(task, provider, fused);
  set_shapes(task, options, *expected ? expected : config_text(provider, PREFIX "nv_profile_opt_shapes"), fused);
}

static const char *stream_text(const ExecutionProvider *provider) {
  return option_value(own_options(provider), "stream");
}

void *options_stream(const ExecutionProvider *provider) {
  const char *text = stream_text(provider);
  uintptr_t handle = (uintptr_t)strtoull(text, NULL, 0);
  return !*text ? NULL : handle ? (void *)handle : TERCEL_DEFAULT_STREAM; // NOLINT(performance-no-int-to-ptr)
}

tercel_options *options_for_contexts(Task *task, const ExecutionProvider *provider) {
  const char *stream = stream_text(provider);
  tercel_options *options = NULL;
  if (*stream && TERCEL_CALL(task, tercel_options_create(&options)))
    (void)TERCEL_CALL(task, tercel_options_set(options, "stream", stream));
  return options;
}
