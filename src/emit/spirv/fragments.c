// ldmatrix and mma.sync as cooperative matrices, for a driver whose lanes hold the same elements as those
// instructions'. Its compiler sees through the packing and unpacking, and leaves just the two instructions.
#include "emit/spirv/printer.h"

enum { A_WORDS = 4, B_WORDS = 2, SUMS = 4, SIDE = 16 };

static const KirCoopmat SUM_FORM = {DT_F32, SIDE, SIDE / 2, KIR_COOPMAT_ACCUMULATOR, false};

static Id pair_type(SpirvPrinter *p) { return spirv_declare(p, OP_TYPE_VECTOR, 0, WORDS(spirv_half_type(p), 2)); }

static Id operand_type(SpirvPrinter *p, KirCoopmatUse use, int columns) {
  return spirv_matrix_type(p, (KirCoopmat){DT_F16, SIDE, columns, use, false});
}

// Which of a lane's elements is this half of this register. The driver numbers A's quarters row by row.
static uint32_t element_of(KirCoopmatUse use, int word, int half) {
  return (uint32_t)(2 * (use == KIR_COOPMAT_A ? word % 2 * 2 + word / 2 : word) + half);
}

void spirv_print_ldmatrix(SpirvPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  bool goes_across = instruction->attributes.ldmatrix.goes_across;
  KirCoopmatUse use = goes_across || instruction->attributes.ldmatrix.is_transposed ? KIR_COOPMAT_B : KIR_COOPMAT_A;
  Id four = spirv_word(p, 4), type = operand_type(p, use, SIDE);
  Id vector = spirv_value(p, OP_SHIFT_RIGHT_LOGICAL, spirv_type(p, KIR_I32), WORDS(spirv_operand(p, 0), four));
  Id matrix = spirv_load_matrix(p, type, vector, instruction->attributes.ldmatrix.pitch / VECTOR_BYTES, goes_across);
  for (int word = 0; word < instruction->result_count; word++) {
    Id halves[2];
    for (int half = 0; half < 2; half++)
      halves[half] =
          spirv_value(p, OP_COMPOSITE_EXTRACT, spirv_half_type(p), WORDS(matrix, element_of(use, word, half)));
    Id pair = spirv_value(p, OP_COMPOSITE_CONSTRUCT, pair_type(p), COUNT_OF(halves), halves);
    p->function->values[instruction->result + word] = spirv_value(p, OP_BITCAST, spirv_type(p, KIR_I32), WORDS(pair));
  }
}

// The first element fills a new matrix.
static Id with_element(SpirvPrinter *p, Id type, Id matrix, uint32_t place, Id element) {
  return matrix ? spirv_value(p, OP_COMPOSITE_INSERT, type, WORDS(element, matrix, place))
                : spirv_value(p, OP_COMPOSITE_CONSTRUCT, type, WORDS(element));
}

// Most operands serve several MMAs, so each is put together once in each stretch without control flow.
static Id operand_matrix(SpirvPrinter *p, KirCoopmatUse use, int first, int words) {
  uint32_t key[2 + A_WORDS] = {OP_COOPERATIVE_MATRIX_MUL_ADD_KHR, p->function->label};
  for (int word = 0; word < words; word++) key[2 + word] = spirv_operand(p, first + word);
  Id *matrix = spirv_remembered(p, 2 + words, key), type = operand_type(p, use, 4 * words), pair = 0;
  if (*matrix) return *matrix;
  for (int i = 0; i < 2 * words; i++) {
    if (i % 2 == 0) pair = spirv_value(p, OP_BITCAST, pair_type(p), WORDS(key[2 + i / 2]));
    Id half = spirv_value(p, OP_COMPOSITE_EXTRACT, spirv_half_type(p), WORDS(pair, i % 2));
    *matrix = with_element(p, type, *matrix, element_of(use, i / 2, i % 2), half);
  }
  return *matrix;
}

// Whether another MMA takes the sums before anything else can see them.
static bool feeds_later_mma(const SpirvPrinter *p, Var first) {
  const KirInstruction *end = p->kernel->code.items + p->kernel->code.count;
  for (const KirInstruction *at = p->instruction + 1; at < end; at++) {
    if (kir_opens_block(at->op) || at->op == KIR_ELSE || at->op == KIR_END) return false;
    if (at->op == KIR_MMA && at->attributes.mma.accumulators > first - SUMS &&
        at->attributes.mma.accumulators < first + SUMS)
      return at->attributes.mma.accumulators == first;
    if ((at->op == KIR_GET || at->op == KIR_SET) && at->attributes.variable >= first &&
        at->attributes.variable < first + SUMS)
      return false;
  }
  return false;
}

// Sums stay a matrix from one MMA to the next, which makes the module a third as long.
void spirv_print_mma(SpirvPrinter *p) {
  Id a = operand_matrix(p, KIR_COOPMAT_A, 0, A_WORDS), b = operand_matrix(p, KIR_COOPMAT_B, A_WORDS, B_WORDS);
  Var first = p->instruction->attributes.mma.accumulators;
  Id single = spirv_type(p, KIR_F32), type = spirv_matrix_type(p, SUM_FORM), places[SUMS];
  Id *waiting = spirv_remembered(p, WORDS(OP_COMPOSITE_INSERT, (uint32_t)first)), sums = *waiting;
  for (int i = 0; i < SUMS; i++) places[i] = spirv_local(p, &p->function->variables[first + i], single);
  for (int i = 0; i < SUMS && !*waiting; i++)
    sums = with_element(p, type, sums, i, spirv_value(p, OP_LOAD, single, WORDS(places[i])));
  sums = spirv_value(p, OP_COOPERATIVE_MATRIX_MUL_ADD_KHR, type, WORDS(a, b, sums));
  *waiting = feeds_later_mma(p, first) ? sums : 0;
  for (int i = 0; i < SUMS && !*waiting; i++)
    spirv_do(p, OP_STORE, WORDS(places[i], spirv_value(p, OP_COMPOSITE_EXTRACT, single, WORDS(sums, i))));
}
