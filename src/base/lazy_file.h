// A file whose bytes have addresses from the start, but are read only when asked for. Unlike a mapping, it never shows
// what someone writes to the file later, and raises no signal if the file shrinks: reading fails and names the file.
//
// Any thread may make these calls. A NULL file stands for bytes that are all in memory.
#ifndef TERCEL_BASE_LAZY_FILE_H
#define TERCEL_BASE_LAZY_FILE_H

#include "base/os/os.h"

typedef struct LazyFile LazyFile;

// Sets `bytes`, which last as long as the arena. Only their first page, and the parts that are kept, may be touched.
// A small file is read at once, and gives NULL.
LazyFile *lazy_file_open(Arena *arena, const char *path, Bytes *bytes);

// Reads a part into its place, where it stays. The caller may then change it.
void lazy_file_keep(LazyFile *file, Bytes part);
bool lazy_file_is_kept(LazyFile *file, Bytes part);
// Lets lazy_file_preserve use a private copy on a disk, where that is possible and pays. It must come before other
// threads have the file.
void lazy_file_allow_spill(Arena *arena, LazyFile *file);
// Makes a part readable whatever becomes of the file: it goes into that copy, or is kept. One thread at a time may
// call it.
void lazy_file_preserve(LazyFile *file, Bytes part);
// Returns the part itself if it is kept, and otherwise a copy in `buffer`.
Bytes lazy_file_read(LazyFile *file, Bytes part, void *buffer);

// Reads a part a checksum's block at a time, and keeps nothing. `offset` counts from the part's start.
typedef void (*BlockVisitor)(void *context, size_t offset, Bytes block);
void lazy_file_visit(LazyFile *file, Bytes part, BlockVisitor visit, void *context);
uint64_t lazy_file_checksum(LazyFile *file, uint64_t offset, Bytes part); // as checksum_at

Bytes read_whole_file(Arena *arena, const char *path);

#endif
