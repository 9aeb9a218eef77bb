// numpy's .npy format.
#ifndef TERCEL_CLI_FORMATS_NPY_H
#define TERCEL_CLI_FORMATS_NPY_H

#include "support.h"

bool npy_recognize(ByteSpan file);
// The caller releases `*value`, after a failure too.
Failure npy_parse(ByteSpan file, tercel_value **value);
// A type that numpy lacks is written as the nearest one that holds its values, and strings as bytes.
Failure npy_write(const char *path, const tercel_value *value);

#endif
