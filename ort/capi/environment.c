// Statuses, the process's one environment, and logging.
#include <stdio.h>

#include "capi.h"

struct OrtStatus {
  OrtErrorCode code;
  const char *message;
};

static OrtStatus out_of_memory = {ORT_FAIL, "out of memory"};

API(CreateStatus, OrtErrorCode code, const char *message) {
  size_t size = strlen(message) + 1;
  OrtStatus *status = malloc(sizeof *status + size);
  if (!status) return &out_of_memory;
  *status = (OrtStatus){code, memcpy(status + 1, message, size)};
  return status;
}

OrtErrorCode ort_GetErrorCode(const OrtStatus *status) { return status->code; }
const char *ort_GetErrorMessage(const OrtStatus *status) { return status->message; }
void ort_ReleaseStatus(OrtStatus *status) {
  if (status != &out_of_memory) free(status);
}

OrtStatus *status_invalid(const char *message) { return ort_CreateStatus(ORT_INVALID_ARGUMENT, message); }

struct OrtThreadingOptions {
  int threads;
};

// As in ONNX Runtime, the first creation decides its settings, and later ones share it.
static struct OrtEnv {
  atomic_bool lock;
  int references, threads;
  LogSink log;
} environment = {.log.level = ORT_LOGGING_LEVEL_WARNING};

void log_message(const LogSink *sink, OrtLoggingLevel level, const char *message) {
  spin_lock(&environment.lock);
  LogSink shared = environment.log;
  spin_unlock(&environment.lock);
  if ((int)level < (sink && sink->level >= 0 ? sink->level : shared.level)) return;
  const LogSink *target = sink && sink->function ? sink : &shared;
  const char *id = sink && *sink->id ? sink->id : shared.id;
  char safe[4096];
  tercel_escape(message, TERCEL_ESCAPE_LINES, safe, sizeof safe);
  if (target->function)
    target->function(target->user, level, "tercel", id, "", safe);
  else
    fprintf(stderr, "[%c:tercel:%s] %s\n", "VIWEF"[level], id, safe);
}

static void log_from_library(void *user, tercel_log_level level, const char *message) {
  log_message(user, level >= TERCEL_LOG_WARNING ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO, message);
}

int environment_threads(const OrtEnv *env) { return env->threads; }

API(CreateEnvWithCustomLoggerAndGlobalThreadPools, OrtLoggingFunction function, void *user, OrtLoggingLevel level,
    const char *id, const OrtThreadingOptions *threading, OrtEnv **out) {
  LogSink log = {function, user, (int)level, ""};
  snprintf(log.id, sizeof log.id, "%s", id ? id : "");
  spin_lock(&environment.lock);
  if (!environment.references++) environment.log = log, environment.threads = threading ? threading->threads : 0;
  spin_unlock(&environment.lock);
  tercel_set_logger(log_from_library, NULL);
  *out = &environment;
  return NULL;
}

API(CreateEnv, OrtLoggingLevel level, const char *id, OrtEnv **out) {
  return ort_CreateEnvWithGlobalThreadPools(level, id, NULL, out);
}

API(CreateEnvWithCustomLogger, OrtLoggingFunction function, void *user, OrtLoggingLevel level, const char *id,
    OrtEnv **out) {
  return ort_CreateEnvWithCustomLoggerAndGlobalThreadPools(function, user, level, id, NULL, out);
}

API(CreateEnvWithGlobalThreadPools, OrtLoggingLevel level, const char *id, const OrtThreadingOptions *threading,
    OrtEnv **out) {
  return ort_CreateEnvWithCustomLoggerAndGlobalThreadPools(NULL, NULL, level, id, threading, out);
}

API(CreateEnvWithOptions, const OrtEnvCreationOptions *options, OrtEnv **out) {
  return ort_CreateEnvWithCustomLoggerAndGlobalThreadPools(
      options->custom_logging_function, options->custom_logging_param, (OrtLoggingLevel)options->logging_severity_level,
      options->log_id, options->threading_options, out);
}

API(UpdateEnvWithCustomLogLevel, OrtEnv *env, OrtLoggingLevel level) {
  spin_lock(&env->lock);
  env->log.level = (int)level;
  spin_unlock(&env->lock);
  return NULL;
}

void ort_ReleaseEnv(OrtEnv *env) {
  if (!env) return;
  spin_lock(&env->lock);
  if (!--env->references) env->log.function = NULL;
  spin_unlock(&env->lock);
}

// No plugin can be registered, so programs go on to append a provider by its name.
API(GetEpDevices, const OrtEnv *env, const OrtEpDevice *const **devices, size_t *count) {
  static const OrtEpDevice *const NONE[1];
  (void)env;
  *devices = NONE, *count = 0;
  return NULL;
}

API(CreateThreadingOptions, OrtThreadingOptions **out) {
  return (*out = calloc(1, sizeof **out)) ? NULL : &out_of_memory;
}

API(SetGlobalIntraOpNumThreads, OrtThreadingOptions *options, int threads) {
  options->threads = threads;
  return NULL;
}

void ort_ReleaseThreadingOptions(OrtThreadingOptions *options) { free(options); }

NO_EFFECT(EnableTelemetryEvents);
NO_EFFECT(DisableTelemetryEvents);
NO_EFFECT(SetLanguageProjection);
NO_EFFECT(SetGlobalInterOpNumThreads);
NO_EFFECT(SetGlobalSpinControl);
NO_EFFECT(SetGlobalDenormalAsZero);
