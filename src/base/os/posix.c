// The operating system calls of base/os/os.h on Linux, macOS and other POSIX systems.
#ifndef _WIN32
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#endif

#include "base/os/os.h"

#ifndef _WIN32

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// The compiler keeps shapes on the stack, and musl's threads get only 128 KB by default.
enum { THREAD_STACK_BYTES = 8 << 20 };

const char *os_environment(const char *name) { return getenv(name); }

// A container's share of the machine, in whole processors; 0 if it has no limit.
static long quota_processors(void) {
  FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (!file) return 0;
  char line[64] = "", *rest = line;
  long quota = fgets(line, sizeof line, file) ? strtol(line, &rest, 10) : 0;
  long period = strtol(rest, NULL, 10);
  fclose(file);
  return quota > 0 && period > 0 ? (long)ceil_div(quota, period) : 0;
}

int os_processor_count(void) {
  long count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) count = CPU_COUNT(&allowed);
#endif
  long quota = quota_processors();
  if (quota > 0) count = MIN(count, quota);
  return (int)MAX(count, 1);
}

void os_yield(void) { sched_yield(); }

// Counted, as asking for the process's id would cost each run a system call.
static unsigned forks;
static void count_fork(void) { forks++; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

unsigned os_fork_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  return forks;
}

struct OsMutex {
  pthread_mutex_t handle;
};

static void destroy_mutex(void *mutex) { pthread_mutex_destroy(&((OsMutex *)mutex)->handle); }

OsMutex *os_mutex_create(Arena *arena) {
  OsMutex *mutex = NEW(arena, OsMutex, 1);
  if (pthread_mutex_init(&mutex->handle, NULL)) fail(ERROR_MEMORY, "cannot create a mutex");
  arena_defer(arena, destroy_mutex, mutex);
  return mutex;
}

void os_lock(OsMutex *mutex) { pthread_mutex_lock(&mutex->handle); }
void os_unlock(OsMutex *mutex) { pthread_mutex_unlock(&mutex->handle); }

struct OsCondition {
  pthread_cond_t handle;
};

static void destroy_condition(void *condition) { pthread_cond_destroy(&((OsCondition *)condition)->handle); }

OsCondition *os_condition_create(Arena *arena) {
  OsCondition *condition = NEW(arena, OsCondition, 1);
  if (pthread_cond_init(&condition->handle, NULL)) fail(ERROR_MEMORY, "cannot create a condition variable");
  arena_defer(arena, destroy_condition, condition);
  return condition;
}

void os_wait(OsCondition *condition, OsMutex *mutex) { pthread_cond_wait(&condition->handle, &mutex->handle); }

void os_wait_at_most(OsCondition *condition, OsMutex *mutex, int64_t nanoseconds) {
  struct timespec end;
  clock_gettime(CLOCK_REALTIME, &end);
  nanoseconds += end.tv_nsec;
  end.tv_sec += (time_t)(nanoseconds / 1000000000);
  end.tv_nsec = (long)(nanoseconds % 1000000000);
  pthread_cond_timedwait(&condition->handle, &mutex->handle, &end);
}

void os_wake_all(OsCondition *condition) { pthread_cond_broadcast(&condition->handle); }

struct OsThread {
  pthread_t handle;
  void (*body)(void *context);
  void *context;
};

static void *enter_thread(void *argument) {
  const OsThread *thread = argument;
  thread->body(thread->context);
  return NULL;
}

OsThread *os_thread_start(Arena *arena, void (*body)(void *context), void *context) {
  OsThread *thread = NEW(arena, OsThread, 1);
  thread->body = body;
  thread->context = context;
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return NULL;
  pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
  int failed = pthread_create(&thread->handle, &attributes, enter_thread, thread);
  pthread_attr_destroy(&attributes);
  return failed ? NULL : thread;
}

void os_thread_join(OsThread *thread) { pthread_join(thread->handle, NULL); }

#endif
