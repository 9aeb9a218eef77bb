// numpy's .npz format: a ZIP archive of .npy files.
#ifndef TERCEL_CLI_FORMATS_NPZ_H
#define TERCEL_CLI_FORMATS_NPZ_H

#include "support.h"

typedef struct NpzMember {
  char *name; // without ".npy"
  uint64_t size, packed_size, offset;
  uint32_t checksum;
  int method;
  bool is_encrypted;
} NpzMember;

typedef struct Npz {
  ByteSpan file;
  NpzMember *members;
  size_t count;
} Npz;

bool npz_recognize(ByteSpan file);
// Reads the directory alone. The file must outlive `npz`, which the caller releases, after a failure too.
Failure npz_list(ByteSpan file, Npz *npz);
Failure npz_read(const Npz *npz, size_t index, tercel_value **value);
void npz_release(Npz *npz);

#endif
