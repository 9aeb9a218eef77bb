// The layout of an engine file, as docs/engines.md specifies it. Numbers are little-endian, like the hosts.
#ifndef TERCEL_ENGINE_FORMAT_H
#define TERCEL_ENGINE_FORMAT_H

#include "base/checksum.h"

#define ENGINE_MAGIC "\x89TERCEL\n"
#define OPTION_CHECKED "checked" // present if the writer held the nodes to their operators' signatures
enum { ENGINE_VERSION = 1, ENGINE_ALIGNMENT = 256 };

typedef struct EngineHeader {
  char magic[8];
  uint32_t version, section_count;
  uint64_t table_offset, table_checksum;
  uint64_t checksum; // of the bytes before it
} EngineHeader;

typedef enum SectionKind {
  SECTION_GRAPH = 1,
  SECTION_TENSOR = 2,
  SECTION_OPTION = 3,
  FIRST_DEVICE_SECTION = 256,
  SECTION_ORIGIN = FIRST_DEVICE_SECTION,
  SECTION_KERNEL = 257,
  SECTION_PACKED_WEIGHT = 258,
  SECTION_TUNING = 259,
} SectionKind;

typedef struct Section {
  uint32_t kind;
  uint32_t stored_type; // of a float32 tensor that is kept as a half type, and otherwise 0
  Digest key;
  uint64_t offset, size, checksum;
} Section;

_Static_assert(sizeof(EngineHeader) == 40 && sizeof(Section) == 48, "the structures must have no padding");

// The key of a tensor or an option is its name, filled up with zeros.
Digest section_key(const char *name);

#endif
