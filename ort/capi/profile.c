// A session's loading and runs as a Chrome trace, in the form of ONNX Runtime's profiler.
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "capi.h"
#include "platform.h"
#include "proto_writer.h"

struct Profile {
  atomic_bool lock, has_ended;
  char *path;
  int64_t origin_ns, start_since_epoch_ns;
  ProtoWriter events; // used as a growing buffer of text
};

Profile *profile_start(Task *task, const char *prefix) {
  static atomic_uint serial; // sessions that start in the same second must not share a file
  Profile *profile = task_allocate(task, 1, sizeof *profile);
  if (!profile) return NULL;
  profile->origin_ns = os_now_ns();
  profile->start_since_epoch_ns = (int64_t)time(NULL) * 1000000000;
  profile->path = text_copy(task, task_text(task, "%s_%" PRId64 "_%u.json", prefix,
                                            profile->start_since_epoch_ns + profile->origin_ns % 1000000000, serial++));
  profile->has_ended = !profile->path;
  return profile;
}

void profile_add(Profile *profile, const char *name, int64_t start_ns) {
  if (!profile) return;
  char event[256];
  int size =
      snprintf(event, sizeof event,
               ",\n{\"cat\": \"Session\", \"name\": \"%s\", \"ph\": \"X\", \"pid\": 0, \"tid\": 0, \"ts\": %" PRId64
               ", \"dur\": %" PRId64 ", \"args\": {}}",
               name, (start_ns - profile->origin_ns) / 1000, (os_now_ns() - start_ns) / 1000);
  spin_lock(&profile->lock);
  size_t comma = !profile->events.size;
  if (!profile->has_ended) proto_put_raw(&profile->events, event + comma, (size_t)size - comma);
  spin_unlock(&profile->lock);
}

// Returns the file's path, or "" if the profile has ended before.
static const char *profile_end(Task *task, Profile *profile) {
  if (!profile) return "";
  spin_lock(&profile->lock);
  bool had_ended = atomic_exchange(&profile->has_ended, true);
  spin_unlock(&profile->lock);
  if (had_ended || !profile->events.size) return "";
  const void *pieces[] = {"[", profile->events.data, "\n]\n"};
  if (profile->events.has_failed) task_fail(task, ORT_FAIL, "the profile has run out of memory");
  (void)TERCEL_CALL(task, tercel_write_file(profile->path, 3, pieces, (size_t[]){1, profile->events.size, 3}));
  return profile->path;
}

void profile_release(Profile *profile) {
  if (!profile) return;
  Task task = NEW_TASK;
  profile_end(&task, profile);
  if (task.status) log_message(NULL, ORT_LOGGING_LEVEL_ERROR, ort_GetErrorMessage(task.status));
  task_clear_failure(&task);
  free(profile->events.data), free(profile->path), free(profile);
}

API(SessionEndProfiling, OrtSession *session, OrtAllocator *allocator, char **out) {
  Task task = NEW_TASK;
  const char *path = profile_end(&task, session->profile);
  return task.status ? task_finish(&task) : allocator_give_text(allocator, path, out);
}

API(SessionGetProfilingStartTimeNs, const OrtSession *session, uint64_t *out) {
  return *out = session->profile ? (uint64_t)session->profile->start_since_epoch_ns : 0, NULL;
}
