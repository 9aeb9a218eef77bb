// A tile program: a step's body compiled into instructions that each work on a whole tile, so that the cost of
// interpreting them is spread over many elements. A tile spans two of the body's axes: `x_axis` along each of its rows,
// and `y_axis` from row to row.
#ifndef TERCEL_DEVICE_CPU_TILE_PROGRAM_H
#define TERCEL_DEVICE_CPU_TILE_PROGRAM_H

#include "base/os/os.h"
#include "device/cpu/operation.h"
#include "device/cpu/run.h"

enum {
  TILE_ELEMENTS = 3072,
  // Room for all tables of an index. The excess keeps registers from sharing cache sets.
  REGISTER_BYTES = 2 * TILE_ELEMENTS * 8 + 13 * 64,
  FEWEST_JOINED_ROWS = 32, // of a tile with short rows, for an operand that they all share to be repeated
  NO_OPERAND = -1,
};

// The directions in which something varies over a tile.
enum { VARIES_ACROSS = 1, VARIES_DOWN = 2, VARIES_BOTH = 3 };

// Joins the axes of every instruction, so that even one without any runs for the first tile.
#define FIRST_TILE (1U << 31)

typedef struct Tiling {
  int x_axis, y_axis; // `y_axis` is body->axis_count where a tile has only one row
  int columns;        // of a map step's tiles; of an epilogue's, the most or 0
} Tiling;

typedef enum Opcode {
  // These give an Index.
  OP_AXIS,
  OP_SIZE,
  OP_SUM, // (terms...)
  OP_PRODUCT,
  OP_QUOTIENT,
  OP_MINIMUM,
  OP_MAXIMUM,
  OP_BIND, // (int32 or int64 value, limit[, mask])
  // This gives a WindowTap.
  OP_TAP, // (the operands of a load without a mask[, weight])
  // These give a TileOperand.
  OP_LITERAL,
  OP_CONSTANTS, // of an idiom
  OP_INDEX,     // (index): int64, or its low word
  OP_IN_RANGE,  // (index, limit)
  OP_LOAD,      // (index, pairs of an index and its limit...[, mask]): elements as the buffer holds them
  OP_ACCUMULATOR,
  OP_MAP,
  OP_WINDOW, // (taps...): their sum or maximum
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
  unsigned varies;     // the directions in which it may vary
  unsigned axes;       // on which it depends: it runs again only once the tile has moved along one of them
  bool is_tabled;      // of an index: it may need a table
  // A store whose memory may take the result at once, or 0.
  int store;
  // An earlier pass leaves it in the memory of that store, so that the last one need not compute it again.
  bool is_parked;
  union {
    int axis;
    Dim dim;
    struct {
      int64_t constant, *factors;
    } sum;
    char literal[sizeof(Scalar)];
    Bytes constants;
    struct {
      Operation operation;
      DType widened;       // the narrow type that it widens, if it does
      const RowFold *fold; // of a reduction, or NULL. If its type is a byte, so is the operand
    } map;
    struct {
      const Buffer *buffer;
      MapOp combine;
      const Expr *source;        // of a load
      int step;                  // how its index grows from column to column, if by 1 or 2
      int bound_count;           // of a load: its pairs, each of which is linear and varies in one direction at most
      char fill[sizeof(Scalar)]; // what a load gives outside its bounds and its mask
    } memory;
  };
} Instruction;

typedef LIST(int) Pass; // instructions, in order

struct TileProgram {
  const Body *body;
  Tiling tiling;
  bool ordered; // stores must happen in loop order
  LIST(Instruction) instructions;
  unsigned moving_axes; // those that may have more than one point
  int most_elements;    // of a tile, whose sides stay within TILE_ELEMENTS
  int register_count;   // register 0 is spare: any instruction may overwrite it
  // `whole` serves where a tile holds whole rows. Elsewhere pass i completes the reductions of level i + 1, and the
  // last pass stores.
  Pass whole;
  LIST(Pass) passes;
};

// Whether a reduction has so few terms that float32 can add them one after another.
bool has_few_terms(const Body *body);

// Chains the kernels, gives the instructions their registers and sorts them into passes.
void tile_program_schedule(Arena *arena, const Simd *simd, TileProgram *program);

// With `bias`, the program applies that expression to the result in place, as attention does to its scores.
const TileProgram *tile_program_compile(Arena *arena, const Simd *simd, const Body *body, Tiling tiling, bool ordered,
                                        const Expr *bias);
bool body_reads(const Body *body, const Buffer *buffer);

#endif
