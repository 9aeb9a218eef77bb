// Reads the pages of a file on demand into address space that is reserved for all of it.
#include "base/lazy_file.h"

#include <string.h>

#include "base/checksum.h"

enum { PAGE_BYTES = 4096, SMALL_FILE_BYTES = 256 << 10 };

struct LazyFile {
  OsFile *source;
  Bytes bytes;
  OsMutex *lock; // guards `is_kept`
  bool *is_kept; // by page
};

typedef struct Pages {
  LazyFile *file;
  size_t first, end;
} Pages;

static size_t offset_of(const LazyFile *file, Bytes part) { return (size_t)(part.data - file->bytes.data); }

static Pages pages_of(LazyFile *file, Bytes part) {
  size_t offset = offset_of(file, part);
  return (Pages){file, offset / PAGE_BYTES, (offset + part.size - 1) / PAGE_BYTES + 1};
}

static void keep_pages(void *context) {
  const Pages *pages = context;
  LazyFile *file = pages->file;
  for (size_t first = pages->first, end; first < pages->end; first = end + 1) {
    for (end = first; end < pages->end && !file->is_kept[end];) end++;
    if (end == first) continue;
    Bytes run = bytes_piece(file->bytes, first * PAGE_BYTES, (end - first) * PAGE_BYTES);
    os_commit(run);
    os_file_read(file->source, first * PAGE_BYTES, (void *)run.data, run.size);
    memset(file->is_kept + first, true, end - first);
  }
}

void lazy_file_keep(LazyFile *file, Bytes part) {
  if (!file || !part.size) return;
  Pages pages = pages_of(file, part);
  with_lock(file->lock, keep_pages, &pages);
}

bool lazy_file_is_kept(LazyFile *file, Bytes part) {
  if (!file || !part.size) return true;
  Pages pages = pages_of(file, part);
  os_lock(file->lock);
  bool is_kept = !memchr(file->is_kept + pages.first, false, pages.end - pages.first);
  os_unlock(file->lock);
  return is_kept;
}

Bytes lazy_file_read(LazyFile *file, Bytes part, void *buffer) {
  if (lazy_file_is_kept(file, part)) return part;
  os_file_read(file->source, offset_of(file, part), buffer, part.size);
  return (Bytes){buffer, part.size};
}

typedef struct BlockVisit {
  LazyFile *file;
  Bytes part;
  BlockVisitor visit;
  void *context;
} BlockVisit;

static void visit_blocks(Arena *scratch, void *context) {
  const BlockVisit *visit = context;
  void *buffer = heap_allocate(MIN(visit->part.size, CHECKSUM_BLOCK_BYTES));
  arena_defer(scratch, heap_free, buffer);
  for (size_t at = 0; at < visit->part.size; at += CHECKSUM_BLOCK_BYTES)
    visit->visit(visit->context, at,
                 lazy_file_read(visit->file, bytes_piece(visit->part, at, CHECKSUM_BLOCK_BYTES), buffer));
}

void lazy_file_visit(LazyFile *file, Bytes part, BlockVisitor visit, void *context) {
  if (part.size) with_scratch_arena(visit_blocks, &(BlockVisit){file, part, visit, context});
}

typedef struct ChecksumState {
  uint64_t offset, checksum;
} ChecksumState;

static void add_block(void *context, size_t offset, Bytes block) {
  ChecksumState *summing = context;
  summing->checksum += checksum_at(summing->offset + offset, block);
}

uint64_t lazy_file_checksum(LazyFile *file, uint64_t offset, Bytes part) {
  ChecksumState summing = {offset, 0};
  lazy_file_visit(file, part, add_block, &summing);
  return summing.checksum;
}

static Bytes read_and_close(Arena *arena, OsFile *source, size_t size) {
  void *data = heap_allocate(MAX(size, 1));
  arena_defer(arena, heap_free, data);
  os_file_read(source, 0, data, size);
  os_file_close(source);
  return (Bytes){data, size};
}

Bytes read_whole_file(Arena *arena, const char *path) {
  size_t size;
  OsFile *source = os_file_open(arena, path, &size);
  return read_and_close(arena, source, size);
}

LazyFile *lazy_file_open(Arena *arena, const char *path, Bytes *bytes) {
  size_t size;
  OsFile *source = os_file_open(arena, path, &size);
  *bytes = (Bytes){size > SMALL_FILE_BYTES ? os_reserve(arena, size) : NULL, size};
  if (!bytes->data) {
    *bytes = read_and_close(arena, source, size);
    return NULL;
  }
  LazyFile *file = NEW(arena, LazyFile, 1);
  *file = (LazyFile){source, *bytes, os_mutex_create(arena), NEW(arena, bool, size / PAGE_BYTES + 1)};
  lazy_file_keep(file, bytes_piece(*bytes, 0, PAGE_BYTES));
  return file;
}
