// RunAsync, which gives each run a thread. As in ONNX Runtime, the caller keeps its arrays until the callback.
#ifdef _WIN32
#include <process.h>
#else
#include <pthread.h>
#endif

#include "capi.h"

typedef struct Job {
  OrtSession *session;
  const OrtRunOptions *options;
  RunPorts ports;
  RunAsyncCallbackFn callback;
  void *user;
} Job;

static void run_job(void *argument) {
  Job job = *(Job *)argument;
  free(argument);
  Task task = NEW_TASK;
  run_session(&task, job.session, job.options, &job.ports);
  ort_ReleaseSession(job.session); // before the callback, after which the process may exit
  OrtStatus *status = task_finish(&task);
  job.callback(job.user, job.ports.outputs, status ? 0 : job.ports.output_count, status);
}

#ifdef _WIN32
static bool start_thread(Job *job) { return _beginthread(run_job, 0, job) != (uintptr_t)-1; }
#else
static void *thread_main(void *job) { return run_job(job), NULL; }

static bool start_thread(Job *job) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, thread_main, job)) return false;
  pthread_detach(thread);
  return true;
}
#endif

API(RunAsync, OrtSession *session, const OrtRunOptions *options, const char *const *input_names,
    const OrtValue *const *inputs, size_t input_count, const char *const *output_names, size_t output_count,
    OrtValue **outputs, RunAsyncCallbackFn callback, void *user) {
  Task task = NEW_TASK;
  Job *job = task_allocate(&task, 1, sizeof *job);
  if (!job) return task_finish(&task);
  *job = (Job){
      session, options, {input_count, output_count, input_names, output_names, inputs, outputs, NULL}, callback, user};
  session->references++;
  if (start_thread(job)) return NULL;
  session->references--;
  free(job);
  return ort_CreateStatus(ORT_FAIL, "no thread can be started for the run");
}
