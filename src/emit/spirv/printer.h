// What the files of the SPIR-V printer share.
#ifndef TERCEL_EMIT_SPIRV_PRINTER_H
#define TERCEL_EMIT_SPIRV_PRINTER_H

#include "emit/spirv/codes.h"
#include "emit/spirv/spirv.h"
#include "kir/ops.h"

typedef uint32_t Id;

typedef struct SpirvFunction {
  Id id, label;                       // of the block being printed
  SpirvWords head, opening, body;     // `head` ends with the variables, and `opening` reads the arguments
  Id *values;                         // by Val
  Id *variables, *matrices, *buffers; // each made at its first use
} SpirvFunction;

typedef struct SpirvBlock {
  const KirInstruction *head;
  Id start, other, merge, next_count; // `other` is the else branch, until it is begun, or where a loop continues
} SpirvBlock;

typedef struct SpirvPrinter {
  Arena *arena;
  const KirKernel *kernel;
  const Target *target;
  SpirvOptions options;
  const KirInstruction *instruction;
  Id last_id, glsl;
  SpirvWords capabilities, interface, decorations, declarations, functions;
  Table declared;
  SpirvFunction *function, *main;
  LIST(SpirvBlock) blocks;
  Id *constants;                           // by Val
  Id pushed, shared;                       // variables
  Id shared_views[VECTOR_BYTES / 4 + 1];   // in place of `shared`: by the words in an element
  int shared_bytes, shared_element_bytes;  // the bytes of an element of shared memory: 4 or 16
  bool *is_coherent;                       // by buffer: other groups read what this kernel writes there
  const KirInstruction *first_global_sync; // from here on, barriers order device memory too; or NULL
} SpirvPrinter;

#define WORDS(...) COUNT_OF(((const uint32_t[]){__VA_ARGS__})), ((const uint32_t[]){__VA_ARGS__})

// ---- The module ----

static inline Id spirv_new_id(SpirvPrinter *p) { return ++p->last_id; }
void spirv_append(SpirvPrinter *p, SpirvWords *to, SpirvOp op, int count, const uint32_t *words);
Id *spirv_remembered(SpirvPrinter *p, int count, const uint32_t *key); // the id that goes with a key: 0 at first
void spirv_need(SpirvPrinter *p, uint32_t capability);
// A type, or with `type` a constant. Equal ones share an id.
Id spirv_declare(SpirvPrinter *p, SpirvOp op, Id type, int count, const uint32_t *words);
Id spirv_type(SpirvPrinter *p, KirType type);
Id spirv_half_type(SpirvPrinter *p);
Id spirv_words_type(SpirvPrinter *p, int count); // a word, or a vector of them
Id spirv_pointer_type(SpirvPrinter *p, uint32_t storage, Id type);
// A struct that holds just an array, of any length if `length` is 0.
Id spirv_block_type(SpirvPrinter *p, Id element, int stride, int length);
Id spirv_constant(SpirvPrinter *p, KirType type, uint64_t bits);
static inline Id spirv_word(SpirvPrinter *p, int64_t word) { return spirv_constant(p, KIR_I32, (uint32_t)word); }
Id spirv_global(SpirvPrinter *p, uint32_t storage, Id type);
Id spirv_built_in(SpirvPrinter *p, uint32_t which, Id type);
SpirvWords spirv_assemble(SpirvPrinter *p);

// ---- Functions ----

// Makes it the current one. Its parameters get the ids that follow its own.
SpirvFunction *spirv_function_begin(SpirvPrinter *p, Id result, int count, const Id *parameter_types);
void spirv_function_end(SpirvPrinter *p); // goes back to the main one
void spirv_do(SpirvPrinter *p, SpirvOp op, int count, const uint32_t *words);
Id spirv_value(SpirvPrinter *p, SpirvOp op, Id type, int count, const uint32_t *words);
void spirv_label(SpirvPrinter *p, Id label);
Id spirv_local(SpirvPrinter *p, Id *variable, Id type);
Id spirv_id_of(const SpirvPrinter *p, Val value);
static inline Id spirv_operand(const SpirvPrinter *p, int place) {
  return spirv_id_of(p, p->instruction->operands[place]);
}

// ---- Instructions ----

Id spirv_argument(SpirvPrinter *p, int word, KirType type);
Id spirv_word_at(SpirvPrinter *p, Id low, Id high, Id index); // a pointer, from the two halves of an address
Id spirv_device_pointer(SpirvPrinter *p, Id pointee);         // to the current instruction's address
Id spirv_shared_word(SpirvPrinter *p, Id word);
Id spirv_shared_vector(SpirvPrinter *p, Id vector); // a pointer

Id spirv_matrix_type(SpirvPrinter *p, KirCoopmat form);
Id spirv_load_matrix(SpirvPrinter *p, Id type, Id vector, int stride, bool is_column_major); // from shared memory

Id spirv_print_scalar(SpirvPrinter *p);
void spirv_print_memory(SpirvPrinter *p);
void spirv_print_coopmat(SpirvPrinter *p);
void spirv_print_ldmatrix(SpirvPrinter *p);
void spirv_print_mma(SpirvPrinter *p);
// Of shared memory: where a link has its word, after all that the kernel declares.
static inline int spirv_link_byte(const KirKernel *kernel) { return (int)round_up(kernel->shared_bytes, VECTOR_BYTES); }
void spirv_link_wait(SpirvPrinter *p);
void spirv_link_signal(SpirvPrinter *p);

#endif
