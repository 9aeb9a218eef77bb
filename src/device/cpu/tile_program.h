// A tile program: a step's body compiled into instructions that each work on a whole tile, so that the cost of
// interpreting them is spread over many elements. A tile spans two of the body's axes: `x_axis` along each of its rows,
// and `y_axis` from row to row.
#ifndef TERCEL_DEVICE_CPU_TILE_PROGRAM_H
#define TERCEL_DEVICE_CPU_TILE_PROGRAM_H

#include "device/cpu/operation.h"
#include "device/cpu/run.h"

enum {
  TILE_ELEMENTS = 2048,
  // Room for all tables of an index. The excess keeps registers from sharing cache sets.
  REGISTER_BYTES = 2 * TILE_ELEMENTS * 8 + 13 * 64,
  NO_OPERAND = -1,
};

typedef enum Opcode {
  // These give an Index.
  OP_AXIS,
  OP_SIZE,
  OP_SUM, // (terms...)
  OP_PRODUCT,
  OP_QUOTIENT,
  OP_MINIMUM,
  OP_MAXIMUM,
  OP_BIND, // (int64 value, limit[, mask])
  // These give a TileOperand.
  OP_LITERAL,
  OP_INDEX,    // (index)
  OP_IN_RANGE, // (index, limit)
  OP_LOAD,     // (index[, mask]): elements as the buffer holds them
  OP_ACCUMULATOR,
  OP_MAP,
  OP_REDUCE,
  // These give nothing.
  OP_STORE,              // (index, value)
  OP_SUM_TO_ACCUMULATOR, // (a, b)
} Opcode;

static inline Opcode opcode_of_atom(const DimAtom *atom) {
  return atom->kind == ATOM_DIV ? OP_QUOTIENT : atom->kind == ATOM_MIN ? OP_MINIMUM : OP_MAXIMUM;
}

typedef struct Instruction {
  Opcode code;
  int operand_count;
  int *operands;       // earlier instructions
  int result_register; // where its result goes
  int size;            // bytes in an element of the value that it gives or stores
  int level;           // how many reductions must run, one after another, before it is known
  union {
    int axis;
    Dim dim;
    struct {
      int64_t constant, *factors;
    } sum;
    char literal[sizeof(Scalar)];
    struct {
      Operation operation;
      DType widened;          // the narrow type that it widens, if it does
      int store_index, store; // a store whose memory may take the result at once, or NO_OPERAND
    } map;
    struct {
      const Buffer *buffer;
      MapOp combine;
    } memory;
  };
} Instruction;

typedef LIST(int) Pass; // instructions, in order

struct TileProgram {
  const Body *body;
  int x_axis, y_axis; // `y_axis` is body->axis_count where a tile has only one row
  bool ordered;       // stores must happen in loop order
  LIST(Instruction) instructions;
  int register_count; // register 0 is spare: any instruction may overwrite it
  // `whole` serves where a tile holds whole rows. Elsewhere pass i completes the reductions of level i + 1, and the
  // last pass stores.
  Pass whole;
  LIST(Pass) passes;
};

// With `bias`, the program applies that expression to the result in place, as attention does to its scores.
const TileProgram *tile_program_compile(Arena *arena, const Simd *simd, const Body *body, int x_axis, int y_axis,
                                        bool ordered, const Expr *bias);

#endif
