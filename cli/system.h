// The command's own calls to the operating system, beside those of util/platform.h. Paths are UTF-8.
#ifndef TERCEL_CLI_SYSTEM_H
#define TERCEL_CLI_SYSTEM_H

#include "support.h"

typedef struct Names {
  char **items;
  size_t count;
} Names;

char **system_arguments(char **argv); // as UTF-8, ending with NULL
FILE *system_open(const char *path);  // for reading
bool system_is_file(const char *path);
bool system_is_stream(const char *path); // a pipe, a device or an open descriptor: what was written cannot be read back
bool system_is_folder(const char *path);
Failure system_make_folders(const char *path);
Failure system_list(const char *folder, Names *names); // sorted, without names that start with a dot
void names_release(Names *names);
bool system_errors_reach_terminal(void);
// Becomes the program that `words` start with, which is sought on the PATH. Returns if it cannot, as always on Windows.
void system_replace_process(char **words);

double system_seconds(void); // monotonic
void system_sleep(double seconds);
long system_preemptions(void); // how often this thread has had to give up its processor; 0 where that is unknown
// Calls `work` on each of `count` items, each on a thread of its own, and waits.
Failure system_in_parallel(void (*work)(void *item), void *items, size_t count, size_t item_size);

#endif
