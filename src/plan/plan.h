// The plan: fused steps over buffers, in an order that runs. Every provider starts from it.
// Offsets and strides count elements. No step is empty.
#ifndef TERCEL_PLAN_PLAN_H
#define TERCEL_PLAN_PLAN_H

#include "base/progress.h"
#include "graph/graph.h"
#include "target/target.h"

typedef enum BufferKind { BUFFER_INPUT, BUFFER_OUTPUT, BUFFER_WEIGHT, BUFFER_TEMPORARY } BufferKind;

typedef struct Buffer {
  int id; // its place in plan->buffers
  BufferKind kind;
  DType type;
  Dim count;
  Shape shape;  // of the tensor that it was made for, whose axes it may hold in another order; for reports
  int port;     // of an input or output: its place in the graph's list; row-major, and dense unless it grows
  Node *recipe; // of a weight: the constant node, of the buffer's type, whose dense elements it holds
  int first_step, last_step; // of a temporary: it is alive in these steps and between them
  // Of an output: the growing input whose memory it is. Steps write only what follows that input's elements.
  const struct Buffer *alias;
} Buffer;

typedef enum ExprKind {
  EXPR_LITERAL,
  EXPR_INDEX,    // int64: `index`
  EXPR_IN_RANGE, // bool: 0 <= index < limit
  EXPR_LOAD,     // buffer[index], converted if the buffer holds another float type; zero where `mask` is false
  EXPR_MAP,
  EXPR_REDUCE,      // operands[0] combined by `op` over the step's row axes
  EXPR_ACCUMULATOR, // the element of the product, or the attention score, that is being finished
  // Gives the variable `index` a value from data: operands[0], plus `limit` if negative. If that is outside [0, limit)
  // the variable is 0 and, unless `mask` is false, the run reports step->origin. Has no value of its own.
  EXPR_BIND,
} ExprKind;

typedef struct Expr {
  int id; // its place in its body, after all that it uses, the binds of its variables too
  ExprKind kind;
  DType type; // half types are held as float32
  MapOp op;
  struct Expr *operands[3];
  struct Expr *mask; // or NULL
  Scalar literal;
  Dim index, limit;
  Buffer *buffer;
} Expr;

typedef struct Store {
  Buffer *buffer;
  Dim index;
  Expr *value;
  bool once_per_row; // in a step with row axes: neither the index nor the value uses them
  // Of a scatter: MAP_NONE replaces. Several elements may then meet at one index, and are combined in loop order.
  MapOp combine;
} Store;

typedef struct Axis {
  Dim variable, extent;
} Axis;

// Work for each point of a space. There is at least one axis.
typedef struct Body {
  int axis_count; // slowest first
  Axis axes[2 * MAX_RANK];
  unsigned row_axes; // one bit for each axis that the reductions run over
  LIST(Expr *) exprs;
  LIST(Store) stores;
} Body;

enum { QUANT_VECTOR_BITS = 128, GPU_SCALE_PANEL = 16 };

// Weights that stay quantised: element (k, n) is (level - zero) * scale. The matrix's elements are then int32 words,
// each with the unsigned levels of adjacent rows, and its column_stride counts the words of a column. Those fill whole
// runs of QUANT_VECTOR_BITS.
typedef struct Quantization {
  int bits; // 4 or 8; 0 in a dense matrix
  int64_t block_size,
      block_count; // rows that share a scale and a zero: a multiple of 16, and a power of two unless it is all
  // [blocks, N] of the operand type, in panels: the matrix's own, or GPU_SCALE_PANEL columns.
  Buffer *scales, *zero_points;
  int zero_point; // where `zeros` is NULL
  // For tensor cores, or else 0: the four words of a run take turns with this many adjacent rows, which make one word
  // of the operand type. A word then holds what one lane needs of a fragment.
  int interleave;
} Quantization;

// Where a word holds each of its rows. Neighbours lie 16 bits apart, so that one mask yields a pair of halves.
static inline int quant_shift(int bits, int row) { return row % 2 * 16 + row / 2 * bits; }

// A batch of matrices. The offset is in terms of the batch axes.
typedef struct Matrix {
  Buffer *buffer;
  Dim offset, row_stride, column_stride;
  // CPU weights only; 0 otherwise. Element (k, n) is at offset + n / panel * panel * K + k * panel + n % panel, and the
  // last panel is filled up with zeros.
  int panel;
  Quantization quant; // only of a matmul's `b`
} Matrix;

// Channels are adjacent. Group g starts at channel g * channels.
typedef struct Image {
  Buffer *buffer;
  Dim offset, batch, height, width, channels;
  Dim batch_stride, row_stride, pixel_stride;
} Image;

typedef enum StepKind {
  STEP_MAP,       // the body alone
  STEP_SCATTER,   // a body that stores at indices from data, into a buffer that an earlier step filled
  STEP_MATMUL,    // body axes: batch, M, N
  STEP_CONV,      // body axes: group, output pixel (image, y, x), output channel in the group
  STEP_ATTENTION, // body axes: B, H, S, E
  STEP_SCAN,
  STEP_SORT,
} StepKind;

// Operands of matmul, conv and attention hold target_operand_type, or the 8-bit types of an integer product. Columns
// are adjacent, except that the `b` of a product may have adjacent rows instead. On a GPU each run of adjacent elements
// starts at a multiple of 16 bytes and fills whole 16-byte pieces, and `b` has adjacent rows unless it is a matmul's
// and holds halves.
typedef struct Step {
  StepKind kind;
  LIST(const char *) origins; // the ONNX nodes fused here, and in its companions
  const char *origin;         // the one to blame for a bad index
  int bundled_steps; // this many of the next steps are independent maps like this one, and may share its launch
  const struct Step *prologue; // on a GPU, or NULL: the map that fills `a`, a matmul's only row, and runs before it
  Body body;
  union {
    struct {
      Matrix a, b; // [M, K] and [K, N]; a conv has no `a`, and its k runs over (window y, window x, channel)
      Dim k;
      Image image;
      ConvWindow window;
      int window_height, window_width;
      Dim output_height, output_width;
    } gemm;
    struct {
      Matrix q, k, v;  // [S, D], [T, D] and [T, E]
      Dim keys, depth; // T and D
      AttentionRule rule;
      Body bias_body; // axes B, H, S (the same variables as in `body`) and T; no stores
      Expr *bias;     // or NULL
    } attention;
    struct {
      Buffer *source, *result; // dense [rows, length]
      Dim rows, length;
      MapOp op;
      SortRule sort;
    } rowwise;
  };
} Step;

typedef struct Plan {
  Arena *arena;
  DimPool *dims;
  Target target;
  Precision precision;
  bool sizes_change_each_run; // an output extends an input, so sizes change from run to run
  LIST(Buffer *) buffers;     // every input and output has one, even if no step uses it
  LIST(Step *) steps;
  const uint8_t *tiling_ranks; // by step, or NULL for all 0: a product takes the tiling of that rank in the cost model
  Progress progress;           // of compiling it
} Plan;

// The plan lives in the graph's arena. Without `fuse`, each computing node gets a step of its own.
Plan *plan_create(Graph *graph, const Target *target, Precision precision, bool fuse);
// A CPU plan whose output 0 is the constant node. Its weights' recipes are all PRIM_CONSTANT. It adds nodes and
// dimensions to the node's graph, so only the thread that compiles may call it.
Plan *plan_create_recipe(Node *recipe, const Target *cpu);

const char *step_kind_name(StepKind kind);
// Calls `visit` for each use of a buffer by the step.
void step_visit_buffers(const Step *step, void (*visit)(void *context, Buffer *buffer, bool written), void *context);
bool body_stores_halves(const Body *body); // and nothing else
void plan_dump(Text *text, const Plan *plan);

#endif
