// Serialised tensors, sequences and optionals.
#include "exercise.h"
#include "runtime/port.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  for (int kind = 0; kind < 4; kind++) {
    Port port = {.declared = {.element = DT_F32, .is_sequence = kind & 1, .is_optional = kind & 2}};
    tercel_value *value;
    if (accepted(tercel_value_parse(data, size, &port, &value))) read_value(value);
    tercel_value_release(value);
  }
  return 0;
}
