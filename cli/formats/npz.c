// numpy's .npz format: a ZIP archive of .npy files.
#include "formats/npz.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#ifndef TERCEL_WITHOUT_ZLIB
#define ZLIB_CONST
#include <zlib.h>
#endif

#include "formats/npy.h"

enum { LOCAL_SIZE = 30, ENTRY_SIZE = 46, END_SIZE = 22, LOCATOR_SIZE = 20, END64_SIZE = 56 };
enum { STORED = 0, DEFLATED = 8, BEST_DEFLATE_RATIO = 1032 };

static Failure damaged(void) { return text_of("the archive is truncated or damaged"); }

static bool contains(ByteSpan file, uint64_t offset, uint64_t size) {
  return offset <= file.size && size <= file.size - offset;
}

static const uint8_t *record_at(ByteSpan file, uint64_t offset, const char *signature, size_t size) {
  return contains(file, offset, size) && memcmp(file.data + offset, signature, 4) == 0 ? file.data + offset : NULL;
}

bool npz_recognize(ByteSpan file) { return record_at(file, 0, "PK\3\4", 4) || record_at(file, 0, "PK\5\6", 4); }

static bool find_directory(ByteSpan file, uint64_t *offset, uint64_t *count) {
  size_t position = file.size;
  const uint8_t *end = NULL;
  while (position > 0 && !end) end = record_at(file, --position, "PK\5\6", END_SIZE);
  if (!end) return false;
  const uint8_t *locator = record_at(file, (uint64_t)position - LOCATOR_SIZE, "PK\6\7", LOCATOR_SIZE);
  const uint8_t *end64 = locator ? record_at(file, little_endian(locator + 8, 8), "PK\6\6", END64_SIZE) : NULL;
  *count = end64 ? little_endian(end64 + 32, 8) : little_endian(end + 10, 2);
  *offset = end64 ? little_endian(end64 + 48, 8) : little_endian(end + 16, 4);
  return true;
}

// A number that does not fit 32 bits is in the ZIP64 extra field.
static void read_large_numbers(ByteSpan extra, NpzMember *member) {
  uint64_t at = 0;
  while (contains(extra, at, 4) && little_endian(extra.data + at, 2) != 1)
    at += 4 + little_endian(extra.data + at + 2, 2);
  at += 4;
  uint64_t *numbers[] = {&member->size, &member->packed_size, &member->offset};
  for (size_t i = 0; i < COUNT_OF(numbers); i++) {
    if (*numbers[i] != UINT32_MAX || !contains(extra, at, 8)) continue;
    *numbers[i] = little_endian(extra.data + at, 8);
    at += 8;
  }
}

#ifdef TERCEL_WITHOUT_ZLIB
static Failure inflate_exactly(ByteSpan packed, uint8_t *contents, size_t size) {
  (void)packed, (void)contents, (void)size;
  return text_of("this build has no zlib, so it reads no compressed array: use numpy.savez, or build with zlib");
}

static Failure parse_verified(ByteSpan contents, const NpzMember *member, tercel_value **value) {
  (void)member;
  return npy_parse(contents, value);
}
#else
// zlib counts in 32 bits, so it is given the stream and the room piece by piece.
static uInt piece_of(size_t size) { return size < UINT_MAX ? (uInt)size : UINT_MAX; }

static Failure inflate_exactly(ByteSpan packed, uint8_t *contents, size_t size) {
  z_stream stream = {.next_in = packed.data};
  stream.next_out = contents;
  int status = inflateInit2(&stream, -MAX_WBITS);
  while (status == Z_OK) {
    stream.avail_in = piece_of(packed.size - (size_t)(stream.next_in - packed.data));
    stream.avail_out = piece_of(size - (size_t)(stream.next_out - contents));
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  return status == Z_STREAM_END && stream.next_out == contents + size ? NULL : damaged();
}

static Failure parse_verified(ByteSpan contents, const NpzMember *member, tercel_value **value) {
  return crc32_z(0, contents.data, contents.size) == member->checksum ? npy_parse(contents, value) : damaged();
}
#endif

static Failure read_member(ByteSpan file, const NpzMember *member, tercel_value **value) {
  const uint8_t *local = record_at(file, member->offset, "PK\3\4", LOCAL_SIZE);
  if (!local) return damaged();
  if (member->is_encrypted) return text_of("the archive is encrypted");
  uint64_t start = member->offset + LOCAL_SIZE + little_endian(local + 26, 2) + little_endian(local + 28, 2);
  if (!contains(file, start, member->packed_size)) return damaged();
  ByteSpan packed = {file.data + start, (size_t)member->packed_size};
  if (member->method == STORED) return parse_verified(packed, member, value);
  if (member->method != DEFLATED) return text_of("compression method %d is not supported", member->method);
  size_t size = (size_t)member->size;
  if (size != member->size || size / BEST_DEFLATE_RATIO > packed.size) return damaged();
  uint8_t *contents = allocate(size, 1);
  Failure failure = inflate_exactly(packed, contents, size);
  if (!failure) failure = parse_verified((ByteSpan){contents, size}, member, value);
  free(contents);
  return failure;
}

static Failure read_entry(ByteSpan file, uint64_t *offset, NpzMember *member) {
  const uint8_t *entry = record_at(file, *offset, "PK\1\2", ENTRY_SIZE);
  if (!entry) return damaged();
  uint64_t name_size = little_endian(entry + 28, 2), extra_size = little_endian(entry + 30, 2);
  if (!contains(file, *offset + ENTRY_SIZE, name_size + extra_size)) return damaged();
  *offset += ENTRY_SIZE + name_size + extra_size + little_endian(entry + 32, 2);
  *member = (NpzMember){.is_encrypted = entry[8] & 1,
                        .method = (int)little_endian(entry + 10, 2),
                        .checksum = (uint32_t)little_endian(entry + 16, 4),
                        .packed_size = little_endian(entry + 20, 4),
                        .size = little_endian(entry + 24, 4),
                        .offset = little_endian(entry + 42, 4)};
  read_large_numbers((ByteSpan){entry + ENTRY_SIZE + name_size, (size_t)extra_size}, member);
  member->name = text_of("%.*s", (int)name_size, (const char *)entry + ENTRY_SIZE);
  if (ends_with(member->name, ".npy")) member->name[strlen(member->name) - 4] = 0;
  return NULL;
}

// What an archiver adds when it packs a folder of arrays.
static bool is_clutter(const char *name) { return ends_with(name, "/") || starts_with(name, "__MACOSX/"); }

Failure npz_list(ByteSpan file, Npz *npz) {
  *npz = (Npz){.file = file};
  uint64_t offset = 0, count = 0;
  if (!find_directory(file, &offset, &count) || count > file.size / ENTRY_SIZE) return damaged();
  npz->members = allocate((size_t)count, sizeof *npz->members);
  for (uint64_t i = 0; i < count; i++) {
    NpzMember *member = &npz->members[npz->count];
    TRY(read_entry(file, &offset, member));
    if (is_clutter(member->name))
      free(member->name);
    else
      npz->count++;
  }
  return NULL;
}

Failure npz_read(const Npz *npz, size_t index, tercel_value **value) {
  return about(npz->members[index].name, read_member(npz->file, &npz->members[index], value));
}

void npz_release(Npz *npz) {
  for (size_t i = 0; i < npz->count; i++) free(npz->members[i].name);
  free(npz->members);
  *npz = (Npz){0};
}
