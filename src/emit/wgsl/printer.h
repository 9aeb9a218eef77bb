// What the files of the WGSL printer share. Integers are all u32, which wraps in every language that WGSL becomes.
#ifndef TERCEL_EMIT_WGSL_PRINTER_H
#define TERCEL_EMIT_WGSL_PRINTER_H

#include "emit/wgsl/wgsl.h"
#include "kir/ops.h"

// Shared memory, or a binding. It has one type of element for all accesses.
typedef struct WgslArray {
  const char *name;
  int unit; // bytes; 0 if the kernel never touches it
  bool is_atomic, is_writable;
} WgslArray;

typedef struct WgslPrinter {
  Arena *arena;
  const KirKernel *kernel;
  const Target *target;
  WgslLayout layout;
  const KirInstruction *instruction;
  Text body;
  const char **names;             // by Val
  const KirInstruction **sources; // by Val
  WgslArray shared, *bindings;
  int binding_count;
  bool reads_arguments, has_shuffles, has_halves, has_high_products, hides_values;
} WgslPrinter;

static inline const char *wgsl_operand(const WgslPrinter *p, int place) {
  return p->names[p->instruction->operands[place]];
}

const char *wgsl_argument(WgslPrinter *p, int word);
const char *wgsl_scalar(WgslPrinter *p); // the expression for a pure instruction
void wgsl_declare_functions(const WgslPrinter *p, Text *text);

void wgsl_survey_memory(WgslPrinter *p);
void wgsl_declare_memory(const WgslPrinter *p, Text *text);
void wgsl_print_access(WgslPrinter *p);
int wgsl_argument_words(const WgslPrinter *p, int ranges); // of the params and the first `ranges` ranges

#endif
