// Reads the pages of a file on demand into address space that is reserved for all of it.
#include "base/lazy_file.h"

#include <string.h>

#include "base/checksum.h"

enum { PAGE_BYTES = 4096, SMALL_FILE_BYTES = 256 << 10, SPILLED_FILE_BYTES = 2 << 20, SPILLED_PART_BYTES = 16 << 10 };

struct LazyFile {
  OsFile *source;
  Bytes bytes;
  OsMutex *lock;              // guards the next two
  bool *is_kept, *is_spilled; // by page; the latter is NULL until a spill has been asked for
  OsFile *spill;              // or NULL; it has each page at the same offset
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

static bool all_set(const bool *flags, Pages pages) {
  return flags && !memchr(flags + pages.first, false, pages.end - pages.first);
}

static const OsFile *holder_of(Pages pages) {
  return all_set(pages.file->is_spilled, pages) ? pages.file->spill : pages.file->source;
}

static void keep_pages(void *context) {
  const Pages *pages = context;
  LazyFile *file = pages->file;
  for (size_t first = pages->first, end; first < pages->end; first = end + 1) {
    for (end = first; end < pages->end && !file->is_kept[end];) end++;
    if (end == first) continue;
    Bytes run = bytes_piece(file->bytes, first * PAGE_BYTES, (end - first) * PAGE_BYTES);
    os_commit(run);
    os_file_read(holder_of((Pages){file, first, end}), first * PAGE_BYTES, (void *)run.data, run.size);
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
  os_lock(file->lock);
  bool is_kept = all_set(file->is_kept, pages_of(file, part));
  os_unlock(file->lock);
  return is_kept;
}

Bytes lazy_file_read(LazyFile *file, Bytes part, void *buffer) {
  if (lazy_file_is_kept(file, part)) return part;
  os_lock(file->lock);
  const OsFile *holder = holder_of(pages_of(file, part));
  os_unlock(file->lock);
  os_file_read(holder, offset_of(file, part), buffer, part.size);
  return (Bytes){buffer, part.size};
}

void lazy_file_allow_spill(Arena *arena, LazyFile *file) {
  if (!file || file->is_spilled || file->bytes.size < SPILLED_FILE_BYTES) return;
  file->is_spilled = NEW(arena, bool, file->bytes.size / PAGE_BYTES + 1);
  file->spill = os_spill_create(arena, file->bytes.size);
}

static void spill_pages(Arena *scratch, void *context) {
  enum { PAGES_AT_ONCE = 16 };
  const Pages *pages = context;
  LazyFile *file = pages->file;
  uint8_t *buffer = NEW(scratch, uint8_t, PAGES_AT_ONCE * PAGE_BYTES);
  for (size_t first = pages->first; first < pages->end; first += PAGES_AT_ONCE) {
    size_t offset = first * PAGE_BYTES, count = MIN(PAGES_AT_ONCE, pages->end - first);
    size_t size = MIN(count * PAGE_BYTES, file->bytes.size - offset);
    os_file_read(file->source, offset, buffer, size);
    if (!os_spill_write(file->spill, offset, (Bytes){buffer, size})) return;
    os_lock(file->lock);
    memset(file->is_spilled + first, true, count);
    os_unlock(file->lock);
  }
}

void lazy_file_preserve(LazyFile *file, Bytes part) {
  if (lazy_file_is_kept(file, part)) return;
  Pages pages = pages_of(file, part);
  if (file->spill && part.size >= SPILLED_PART_BYTES) with_scratch_arena(spill_pages, &pages);
  if (holder_of(pages) == file->source) lazy_file_keep(file, part);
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
  *file = (LazyFile){source, *bytes, os_mutex_create(arena), .is_kept = NEW(arena, bool, size / PAGE_BYTES + 1)};
  lazy_file_keep(file, bytes_piece(*bytes, 0, PAGE_BYTES));
  return file;
}
