// The command's reader of .npy files.
#include <stdlib.h>

#include "cli/formats/npy.h"
#include "exercise.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ByteSpan file = {data, size};
  if (!npy_recognize(file)) return 0;
  tercel_value *value = NULL;
  Failure failure = npy_parse(file, &value);
  if (!failure) read_value(value);
  free(failure);
  tercel_value_release(value);
  return 0;
}
