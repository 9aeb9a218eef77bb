// The command's reader of .npz files, with its ZIP directory and inflation.
#include <stdlib.h>

#include "cli/formats/npz.h"
#include "exercise.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ByteSpan file = {data, size};
  if (!npz_recognize(file)) return 0;
  Npz npz = {0};
  Failure failure = npz_list(file, &npz);
  for (size_t i = 0; !failure && i < npz.count; i++) {
    tercel_value *value = NULL;
    failure = npz_read(&npz, i, &value);
    if (!failure) read_value(value);
    tercel_value_release(value);
  }
  free(failure);
  npz_release(&npz);
  return 0;
}
