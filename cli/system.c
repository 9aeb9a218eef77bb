// The command's own calls to the operating system: arguments, folders, sleeping and threads.
#define _GNU_SOURCE
#include "system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"

typedef struct ThreadJob {
  void (*work)(void *item);
  void *item;
} ThreadJob;

static void add_name(Names *names, const char *name) {
  if (name[0] == '.') return;
  names->items = reallocate(names->items, names->count + 1, sizeof *names->items);
  names->items[names->count++] = text_of("%s", name);
}

#ifdef _WIN32
#include <direct.h>
#include <windows.h>

#define SEPARATORS "/\\"
typedef HANDLE Thread;

static wchar_t *widened(const char *text) {
  int count = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
  wchar_t *wide = allocate((size_t)count, sizeof *wide);
  MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
  return wide;
}

static char *narrowed(const wchar_t *wide) {
  int count = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
  char *text = allocate((size_t)count, 1);
  WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, count, NULL, NULL);
  return text;
}

char **system_arguments(char **argv) {
  int count = 0;
  wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), &count);
  if (!wide) return argv;
  char **arguments = allocate((size_t)count + 1, sizeof *arguments);
  for (int i = 0; i < count; i++) arguments[i] = narrowed(wide[i]);
  LocalFree(wide);
  SetConsoleOutputCP(CP_UTF8);
  return arguments;
}

FILE *system_open(const char *path) {
  wchar_t *wide = widened(path);
  FILE *file = _wfopen(wide, L"rb");
  free(wide);
  return file;
}

bool system_is_stream(const char *path) {
  wchar_t *wide = widened(path);
  HANDLE file = CreateFileW(wide, 0, FILE_SHARE_READ | FILE_SHARE_WRITE, NULL, OPEN_EXISTING, 0, NULL);
  free(wide);
  if (file == INVALID_HANDLE_VALUE) return true;
  bool is_stream = GetFileType(file) != FILE_TYPE_DISK;
  CloseHandle(file);
  return is_stream;
}

static bool exists_as(const char *path, bool folder) {
  wchar_t *wide = widened(path);
  DWORD attributes = GetFileAttributesW(wide);
  free(wide);
  return attributes != INVALID_FILE_ATTRIBUTES && !!(attributes & FILE_ATTRIBUTE_DIRECTORY) == folder;
}

static void make_folder(const char *path) {
  wchar_t *wide = widened(path);
  _wmkdir(wide);
  free(wide);
}

static bool list_folder(const char *folder, Names *names) {
  char *pattern = text_of("%s\\*", folder);
  wchar_t *wide = widened(pattern);
  WIN32_FIND_DATAW entry;
  HANDLE search = FindFirstFileW(wide, &entry);
  free(pattern);
  free(wide);
  errno = ENOENT;
  if (search == INVALID_HANDLE_VALUE) return false;
  do {
    char *name = narrowed(entry.cFileName);
    add_name(names, name);
    free(name);
  } while (FindNextFileW(search, &entry));
  FindClose(search);
  return true;
}

void system_replace_process(char **words) { (void)words; }

bool system_errors_reach_terminal(void) {
  DWORD mode;
  return GetConsoleMode(GetStdHandle(STD_ERROR_HANDLE), &mode);
}

void system_sleep(double seconds) {
  if (seconds > 0) Sleep((DWORD)(seconds * 1e3));
}

long system_preemptions(void) { return 0; }

static DWORD WINAPI run_job(void *job) {
  ((ThreadJob *)job)->work(((ThreadJob *)job)->item);
  return 0;
}

static bool start_thread(Thread *thread, ThreadJob *job) {
  *thread = CreateThread(NULL, 0, run_job, job, 0, NULL);
  return *thread != NULL;
}

static void join_thread(Thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

#else
#include <dirent.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define SEPARATORS "/"
typedef pthread_t Thread;

char **system_arguments(char **argv) { return argv; }

FILE *system_open(const char *path) { return fopen(path, "rb"); }

bool system_is_stream(const char *path) {
  struct stat file, output;
  if (starts_with(path, "/dev/fd/") || stat(path, &file) || !S_ISREG(file.st_mode)) return true;
  return !fstat(STDOUT_FILENO, &output) && file.st_dev == output.st_dev && file.st_ino == output.st_ino;
}

static bool exists_as(const char *path, bool folder) {
  struct stat status;
  return stat(path, &status) == 0 && !!S_ISDIR(status.st_mode) == folder;
}

static void make_folder(const char *path) { mkdir(path, 0777); }

static bool list_folder(const char *folder, Names *names) {
  DIR *stream = opendir(folder);
  if (!stream) return false;
  for (struct dirent *entry = readdir(stream); entry; entry = readdir(stream)) add_name(names, entry->d_name);
  closedir(stream);
  return true;
}

void system_replace_process(char **words) { execvp(words[0], words); }

bool system_errors_reach_terminal(void) { return isatty(STDERR_FILENO); }

void system_sleep(double seconds) {
  if (seconds <= 0) return;
  struct timespec span = {.tv_sec = (time_t)seconds};
  span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
  nanosleep(&span, NULL);
}

long system_preemptions(void) {
#ifdef RUSAGE_THREAD
  struct rusage usage;
  if (!getrusage(RUSAGE_THREAD, &usage)) return usage.ru_nivcsw;
#endif
  return 0;
}

static void *run_job(void *job) {
  ((ThreadJob *)job)->work(((ThreadJob *)job)->item);
  return NULL;
}

static bool start_thread(Thread *thread, ThreadJob *job) { return pthread_create(thread, NULL, run_job, job) == 0; }

static void join_thread(Thread thread) { pthread_join(thread, NULL); }
#endif

double system_seconds(void) { return (double)os_now_ns() * 1e-9; }

bool system_is_file(const char *path) { return exists_as(path, false); }

bool system_is_folder(const char *path) { return exists_as(path, true); }

Failure system_make_folders(const char *path) {
  for (size_t i = 0; path[i]; i++) {
    if (!strchr(SEPARATORS, path[i])) continue;
    char *parent = text_of("%.*s/", (int)i, path);
    make_folder(parent);
    free(parent);
  }
  make_folder(path);
  int cause = errno;
  return system_is_folder(path) ? NULL : text_of("cannot make the folder %s: %s", path, strerror(cause));
}

static int compare_names(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

Failure system_list(const char *folder, Names *names) {
  *names = (Names){0};
  if (!list_folder(folder, names)) return text_of("cannot list %s: %s", folder, strerror(errno));
  if (names->count) qsort(names->items, names->count, sizeof *names->items, compare_names);
  return NULL;
}

void names_release(Names *names) {
  for (size_t i = 0; i < names->count; i++) free(names->items[i]);
  free(names->items);
  *names = (Names){0};
}

Failure system_in_parallel(void (*work)(void *item), void *items, size_t count, size_t item_size) {
  Thread *threads = allocate(count, sizeof *threads);
  ThreadJob *jobs = allocate(count, sizeof *jobs);
  size_t started = 1;
  for (; started < count; started++) {
    jobs[started] = (ThreadJob){work, (char *)items + started * item_size};
    if (!start_thread(&threads[started], &jobs[started])) break;
  }
  work(items);
  for (size_t i = 1; i < started; i++) join_thread(threads[i]);
  free(threads);
  free(jobs);
  return started < count ? text_of("could start only %zu of %zu threads", started, count) : NULL;
}
