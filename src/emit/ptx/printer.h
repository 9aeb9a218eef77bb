// What the files of the PTX printer share.
#ifndef TERCEL_EMIT_PTX_PRINTER_H
#define TERCEL_EMIT_PTX_PRINTER_H

#include "kir/ops.h"

// A register that the printer computes from values, such as an address. It is reused until its block ends.
typedef struct PtxDerived {
  int number;
  bool is_visible;
} PtxDerived;

typedef struct PtxBlock {
  const KirInstruction *head;
  int label, derived_before;
  bool has_else;
} PtxBlock;

typedef struct PtxPrinter {
  Arena *arena;
  Text body;
  const KirKernel *kernel;
  const Target *target;
  const KirInstruction *instruction;
  const KirInstruction **sources; // by Val
  int *registers;                 // by Val: the number within its class
  int register_counts[3];         // predicates, words, double words
  Table derived;
  LIST(PtxDerived *) visible_derived;
  LIST(PtxBlock) blocks;
  int label_count;
  bool uses[KIR_OP_COUNT];
  int least_version; // of PTX: the latest that an instruction has asked for
  bool has_unfenced_mbarrier;
} PtxPrinter;

// Prints instructions, separated by semicolons, from a pattern about the current instruction:
//   $r        its result                      $0 to $9  its operands
//   #{name}   one of its attributes           $?        each `const char *` argument in turn
//   $s $u $b  its first operand's type as signed, unsigned or bits; $S $U $B likewise for its result
//   ?         at the start of an instruction, predicates it on the mask, operand 1
// %t0, %t1 (words), %h0, %h1 (halves), %w (a double word) and %q (a predicate) are free for use within a pattern.
void ptx_emit(PtxPrinter *p, const char *pattern, ...);
const char *ptx_register(const PtxPrinter *p, Val value);
const char *ptx_operands(const PtxPrinter *p, int first, int count); // "{%r1, %r2}"
const char *ptx_results(const PtxPrinter *p);
const char *ptx_variables(const PtxPrinter *p, int64_t first, int64_t count);
const char *ptx_number(const PtxPrinter *p, int64_t number);
const char *ptx_new_label(PtxPrinter *p);
bool ptx_is_constant(const PtxPrinter *p, Val value, int64_t *number);

// A key starts with a buffer, KIR_SHARED or one of these.
enum { PTX_KEY_REMOTE = -2, PTX_KEY_DESCRIPTOR = -3 };
// Names the register for a key. Returns true if the caller must now compute it.
bool ptx_derive(PtxPrinter *p, const int64_t key[3], KirType type, const char **name);
// Splits an operand into *rest, which may be no value, and a constant that is a multiple of `step`.
int64_t ptx_split(const PtxPrinter *p, int operand, int step, Val *rest);
const char *ptx_shared_address(PtxPrinter *p, int operand); // "[%r1+16]"

// Each prints the current instruction and returns true if it belongs to that file, and otherwise returns false.
const char *ptx_element_name(DType type); // as instructions spell it

bool ptx_print_scalar(PtxPrinter *p);
bool ptx_print_memory(PtxPrinter *p);
bool ptx_print_cooperative(PtxPrinter *p);

#endif
