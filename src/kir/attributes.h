// The fields of KirAttributes that each operation uses, for code that treats all operations alike.
#ifndef TERCEL_KIR_ATTRIBUTES_H
#define TERCEL_KIR_ATTRIBUTES_H

#include "kir/kir.h"

typedef struct KirField {
  const char *name;
  uint8_t offset, size; // within KirAttributes
} KirField;

// The list ends with a field that has no name. The other bytes of the union mean nothing and must not be compared.
const KirField *kir_fields(KirOp op);
int64_t kir_field_value(const KirInstruction *instruction, const KirField *field);

#endif
