// The life of an OrtSession: opening it, opening it again in the child of a fork, and releasing it.
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "capi.h"
#include "option_names.h"
#include "paths.h"
#include "platform.h"

static atomic_bool sessions_lock;
static OrtSession *sessions;

// In the child of a fork the library's calls do nothing, and the pool may be locked, so the parent's runners stay.
static void instance_release(Instance *instance) {
  if (!instance) return;
  if (instance->process == getpid()) run_release_runners(instance);
  tercel_ports_release(instance->inferred_outputs);
  tercel_options_release(instance->context_options);
  tercel_session_release(instance->session);
  free(instance);
}

static Instance *instance_open(Task *task, const OrtSessionOptions *options, const ModelSource *model) {
  Instance *instance = task_allocate(task, 1, sizeof *instance);
  if (!instance) return NULL;
  instance->process = getpid();
  instance->session = providers_open(task, options, model, &instance->context_options);
  if (!instance->session) {
    instance_release(instance);
    return NULL;
  }
  while (tercel_session_declared_input(instance->session, instance->input_count)) instance->input_count++;
  while (tercel_session_output(instance->session, instance->output_count)) instance->output_count++;
  instance->is_on_cuda = !strcmp(tercel_session_provider(instance->session), "cuda");
  return instance;
}

// Web servers load a model and then fork. The child has none of the library's threads, so it opens its own session.
// The parent's instance is not freed there, since another thread may be reading it.
Instance *session_instance(Task *task, const OrtSession *session) {
  Instance *known = session->instance;
  if (known->process == getpid()) return known;
  if (!session->model.path && !session->model.bytes)
    task_fail(task, ORT_FAIL, "only a session on the CPU whose weights come from its model survives a fork");
  Instance *own = instance_open(task, session->options, &session->model);
  if (!own || atomic_compare_exchange_strong(&((OrtSession *)session)->instance, &known, own)) return own;
  instance_release(own);
  return known;
}

// The driver must not shut down under a compilation in the background, and programs often leave sessions open.
static void settle_sessions(void) {
  spin_lock(&sessions_lock);
  for (const OrtSession *session = sessions; session; session = session->next)
    tercel_session_settle(session->instance->session);
  spin_unlock(&sessions_lock);
}

static void keep_source(Task *task, OrtSession *session, const ModelSource *model) {
#ifdef _WIN32
  (void)task, (void)session, (void)model;
#else
  // The caller may free its initialisers and files in memory once the session is open.
  if (strcmp(tercel_session_provider(session->instance->session), "cpu") != 0 || session->options->attachments) return;
  if (model->path) {
    char *folder = *model->path == '/' ? NULL : getcwd(NULL, 0);
    session->model.path = text_copy(task, folder ? task_text(task, "%s/%s", folder, model->path) : model->path);
    free(folder);
    return;
  }
  void *bytes = task_allocate(task, model->size, 1);
  if (bytes) session->model = (ModelSource){NULL, memcpy(bytes, model->bytes, model->size), model->size};
#endif
}

static OrtSession *session_create(Task *task, const OrtEnv *env, const OrtSessionOptions *options, ModelSource model) {
  if (options && option_is_on(pairs_text(&options->config, "ep.context_enable")))
    task_fail(task, ORT_NOT_IMPLEMENTED, "ep.context_enable is not supported: `tercel compile` writes an engine");
  OrtSession *session = task_allocate(task, 1, sizeof *session);
  if (!session) return NULL;
  session->references = 1;
  task->status =
      options ? ort_CloneSessionOptions(options, &session->options) : ort_CreateSessionOptions(&session->options);
  if (!task->status) {
    if (session->options->uses_global_threads) session->options->threads = environment_threads(env);
    if (session->options->profile_prefix) session->profile = profile_start(task, session->options->profile_prefix);
    int64_t start = os_now_ns();
    session->instance = instance_open(task, session->options, &model);
    if (session->instance) keep_source(task, session, &model);
    if (session->instance) profile_add(session->profile, "session_initialization", start);
  }
  if (task->status) {
    ort_ReleaseSession(session);
    return NULL;
  }
  // Handlers run in reverse order, so this one must be registered after the driver's own.
  static atomic_bool settles;
  if (strcmp(tercel_session_provider(session->instance->session), "cpu") != 0 && !atomic_exchange(&settles, true))
    atexit(settle_sessions);
  spin_lock(&sessions_lock);
  session->next = sessions, sessions = session;
  spin_unlock(&sessions_lock);
  return session;
}

void ort_ReleaseSession(OrtSession *session) {
  if (!session || --session->references) return;
  spin_lock(&sessions_lock);
  OrtSession **link = &sessions;
  while (*link && *link != session) link = &(*link)->next;
  if (*link) *link = session->next;
  spin_unlock(&sessions_lock);
  profile_release(session->profile);
  instance_release(session->instance);
  ort_ReleaseSessionOptions(session->options);
  free(session->model.path), free((void *)session->model.bytes), free(session);
}

API(CreateSession, const OrtEnv *env, const ORTCHAR_T *path, const OrtSessionOptions *options, OrtSession **out) {
  Task task = NEW_TASK;
  *out = session_create(&task, env, options, (ModelSource){.path = (char *)path_from_native(&task, path)});
  return task_finish(&task);
}

API(CreateSessionFromArray, const OrtEnv *env, const void *bytes, size_t size, const OrtSessionOptions *options,
    OrtSession **out) {
  Task task = NEW_TASK;
  *out = session_create(&task, env, options, (ModelSource){NULL, bytes, size});
  return task_finish(&task);
}

API(CreateSessionWithPrepackedWeightsContainer, const OrtEnv *env, const ORTCHAR_T *path,
    const OrtSessionOptions *options, OrtPrepackedWeightsContainer *container, OrtSession **out) {
  (void)container;
  return ort_CreateSession(env, path, options, out);
}

API(CreateSessionFromArrayWithPrepackedWeightsContainer, const OrtEnv *env, const void *bytes, size_t size,
    const OrtSessionOptions *options, OrtPrepackedWeightsContainer *container, OrtSession **out) {
  (void)container;
  return ort_CreateSessionFromArray(env, bytes, size, options, out);
}
