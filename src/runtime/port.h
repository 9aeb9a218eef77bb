// A model's inputs and outputs, and the checks on what is bound to them.
#ifndef TERCEL_RUNTIME_PORT_H
#define TERCEL_RUNTIME_PORT_H

#include "runtime/options.h"
#include "runtime/value.h"

typedef struct tercel_port {
  const char *name;
  int value;        // the model's number for it
  bool has_default; // an input that is also an initialiser
  OnnxType declared;
  OnnxType required;                // as declared, with the sizes that the options fix
  const char *symbols[MAX_RANK];    // of an input, as in LiveValue
  const struct tercel_port *hinted; // the same with the sizes that an engine expects; or NULL
} Port;

typedef struct Ports {
  int count;
  Port *items;
  Table by_name;
} Ports;

Ports ports_create(Arena *arena, const OnnxModel *model, const int *values, int count);
// `role` is "input" or "output". Fails with the names that there are.
Port *ports_find(const Ports *ports, const char *role, const char *name);

tercel_kind port_kind(const Port *port);
void port_fix_shape(Port *port, const FixedShape *shape);
bool port_is_fixed_tensor(const Port *port);
void port_check_input(const Port *port, const Value *value);

#endif
