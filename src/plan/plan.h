// The plan: a list of fused steps over buffers, in a valid execution order, with the dependency edges between them.
// Every provider compiles from it. Offsets and strides count elements. No step is empty.
#ifndef TERCEL_PLAN_PLAN_H
#define TERCEL_PLAN_PLAN_H

#include "base/progress.h"
#include "graph/cell.h"
#include "plan/kernel_options.h"
#include "target/target.h"

typedef enum BufferKind { BUFFER_INPUT, BUFFER_OUTPUT, BUFFER_WEIGHT, BUFFER_TEMPORARY } BufferKind;

typedef struct Buffer {
  int id; // its index in plan->buffers
  BufferKind kind;
  DType type;
  Dim count;
  Shape shape;               // of the tensor that it was made for, whose axes it may hold in another order; for reports
  int port;                  // of an input or output: its index in the graph's list; row-major, dense unless appendable
  Node *recipe;              // of a weight: the constant node, of the buffer's type, whose dense elements it holds
  int first_step, last_step; // of a temporary: it is live from the first to the last, inclusive
  // Of an output, or NULL: the input whose memory it shares. It starts out holding that input's elements, and the
  // steps write only the elements that differ.
  const struct Buffer *alias;
} Buffer;

// The buffer that owns the memory.
static inline const Buffer *buffer_base(const Buffer *buffer) { return buffer->alias ? buffer->alias : buffer; }

typedef enum AccessMode {
  ACCESS_READ,
  ACCESS_FILL,      // writes elements that hold no value yet; several steps may fill different parts of a buffer
  ACCESS_OVERWRITE, // changes elements that may hold a value
} AccessMode;

typedef struct BufferAccess {
  Buffer *buffer;
  AccessMode mode;
} BufferAccess;

typedef enum ExprKind {
  EXPR_LITERAL,
  EXPR_INDEX,    // int64: `index`
  EXPR_IN_RANGE, // bool: 0 <= index < limit
  EXPR_LOAD,     // buffer[index], converted if the buffer holds another float type; zero where `mask` is false
  EXPR_MAP,
  EXPR_REDUCE,      // operands[0] combined by `op` over the step's row axes, or in an epilogue over a block
  EXPR_ACCUMULATOR, // in an epilogue: the element of the GEMM's or attention's result
  // Gives the variable `index` a value from data: operands[0], plus `limit` if negative. If that is outside [0, limit)
  // the variable is 0 and, unless `mask` is false, the run reports step->origin. Has no value of its own.
  EXPR_BIND,
} ExprKind;

typedef struct Expr {
  int id; // its index in its body, which is after its operands and the binds of its variables
  ExprKind kind;
  DType type; // half types are held as float32
  MapOp op;
  struct Expr *operands[3];
  struct Expr *mask; // or NULL
  Scalar literal;
  Dim index, limit;
  Buffer *buffer;
  bool sums_window; // of an addition: it adds a term of an unrolled sum, so a product in it may stay unrounded (FMA)
  bool is_in_range; // of a bind: its value is proved to lie in [0, limit), so it needs no check
} Expr;

typedef struct Store {
  Buffer *buffer;
  Dim index;
  Expr *value;
  Expr *mask;        // or NULL; only the epilogue of a matmul or conv on a GPU has one, where it crops the result
  Dim kept_points;   // with a mask: the number of points that pass it
  bool once_per_row; // in a step with row axes: neither the index nor the value uses them
  int block_columns; // in an epilogue that reduces blocks: their width, if it stores once for each; otherwise 0
  bool overwrites;   // the elements may hold a value already
  // Of a scatter: how updates to one element are combined, in loop order. MAP_NONE keeps the last.
  MapOp combine;
} Store;

typedef struct Axis {
  Dim variable, extent;
} Axis;

// A loop nest with at least one axis, and the expressions and stores that run at each of its points.
typedef struct Body {
  int axis_count; // slowest first
  Axis axes[2 * MAX_RANK];
  unsigned row_axes; // one bit for each axis that the reductions run over
  LIST(Expr *) exprs;
  LIST(Store) stores;
} Body;

enum { QUANT_VECTOR_BITS = 128, GPU_SCALE_PANEL = 16 };

// Weights that stay quantised in memory: element (k, n) is (q - zero point) * scale, where q is an unsigned integer of
// `bits` bits. The matrix's elements are then int32 words, each holding the q of adjacent k, and its column_stride
// counts the words of a column. A column is padded to a multiple of QUANT_VECTOR_BITS.
typedef struct Quantization {
  int bits; // 2, 4 or 8; 0 in a dense matrix
  // DT_NONE, or the narrow float of which q is a code (never float4 on the CPU). There is then no zero point, and the
  // scales are stored multiplied by quant_scale_factor.
  DType format;
  // The k that share a scale and a zero point: a multiple of 16, and a power of two unless one block spans all of K.
  int64_t block_size, block_count;
  // [block_count, N] of the operand type, in panels of the matrix's own width on the CPU, or GPU_SCALE_PANEL columns.
  Buffer *scales, *zero_points;
  int zero_point; // of all blocks, where `zero_points` is NULL
  // For tensor cores, else 0: k is dealt to the four words of a vector in turn, this many at a time (as many as fill
  // 32 bits in the operand type). Each word then holds exactly what one lane needs of an MMA fragment, as in Marlin.
  int interleave;
  bool takes_bytes; // on the CPU: the other operand may be quantised to int8, with a scale for each block
} Quantization;

// Scales of float8 weights are so small that float16 would otherwise hold them as subnormals.
static inline int quant_scale_factor(DType format, DType scale_type) {
  return dtype_is_float8(format) && scale_type == DT_F16 ? 256 : 1;
}

// The bit position of a word's value number `row`. Neighbours lie 16 bits apart, so one mask extracts a pair of halves.
static inline int quant_shift(int bits, int row) { return row % 2 * 16 + row / 2 * bits; }

// Weights that data selects. All the matrices of the table lie side by side as one wide matrix, which is packed like
// any other. Element b of the batch is the part of it that starts at column indices[b] * columns.
typedef struct MatrixIndex {
  Buffer *indices; // int32 and in range; NULL if the matrix is not indexed
  int64_t count;   // of the table's matrices
  int64_t columns; // N, rounded up to whole panels
} MatrixIndex;

enum { SPLIT_BLOCK = 16, SPLIT_TOP_EXPONENT = 14 };

// A batch of matrices. The offset is in terms of the batch axes.
typedef struct Matrix {
  Buffer *buffer;
  Dim offset, row_stride, column_stride;
  // CPU weights only; 0 otherwise. Element (k, n) is at offset + n / panel * panel * K + k * panel + n % panel, and the
  // last panel is filled up with zeros. A GEMM of float32 may have panels of halves.
  int panel;
  Quantization quant; // only of a matmul's `b`
  MatrixIndex index;  // the same
  // 0, or the biased exponent that bounds float32 weights which are split for float16 tensor cores. They are scaled so
  // that this exponent becomes SPLIT_TOP_EXPONENT. Each SPLIT_BLOCK of k holds its high parts and then its low parts.
  // On CUDA, word t of each four holds k = t and k = t + 4, which is how a thread receives a float32 A.
  int split_exponent;
} Matrix;

// One spatial axis of a convolution's input, and the window that slides along it.
typedef struct ConvAxis {
  Dim size, pitch, outputs; // the pitch is the distance in memory between neighbouring pixels
  int taps, stride, dilation, pad;
} ConvAxis;

enum { CONV_Z, CONV_Y, CONV_X, CONV_AXES };

// The channels-last input of a convolution. Group g starts at channel g * channels.
typedef struct Image {
  Buffer *buffer;
  Dim offset, batch, batch_stride, channels;
  int groups;
  // 0, or the channels of each diagonal block of the weights, where a group stands for several of the model's. The
  // kernel must keep the blocks apart, since a NaN times the zeros between them would spread.
  int block_channels;
  // On a GPU, where conv_is_direct: the model's groups are described as one, and each output reads only the K / taps
  // channels of its own. The weights are float32 with any strides, and the channels lie `channel_pitch` apart.
  bool is_direct;
  bool is_gathered; // where conv_is_gathered, which implies is_direct
  Dim channel_pitch;
  int first_axis; // CONV_Z only in a 3D convolution on a GPU; otherwise that axis has one pixel and one tap
  ConvAxis axes[CONV_AXES];
} Image;

static inline int64_t image_taps(const Image *image) {
  return (int64_t)image->axes[CONV_Z].taps * image->axes[CONV_Y].taps * image->axes[CONV_X].taps;
}

// The axes of an attention step's bodies. The last runs over V's columns in the epilogue, and over the keys in the
// bias.
enum { ATTENTION_AXIS_BATCH, ATTENTION_AXIS_HEAD, ATTENTION_AXIS_QUERY, ATTENTION_AXIS_VALUE, ATTENTION_AXES };
enum { ATTENTION_AXIS_KEY = ATTENTION_AXIS_VALUE };

// A tensor whose elements a kernel computes where it needs them.
typedef struct ElementFunction {
  Body body; // shares its first three axis variables with the step's body; has no stores
  Expr *value;
} ElementFunction;

// All that an attention step computes, but for its epilogue. Every GPU generator and the CPU read this and nothing
// else.
typedef struct AttentionDesc {
  Dim batch, heads, queries, keys, head_dim, value_dim;
  // [queries, head_dim], [keys, head_dim] and [keys, value_dim] for each batch and head. Query heads that share a KV
  // head have the same offsets in `k` and `v`.
  Matrix q, k, v;
  AttentionRule rule;
  const ElementFunction *functions[ATTENTION_INPUTS]; // of the optional inputs that the step has; NULL for the others
  bool decodes; // a few queries meet a KV cache, on a target that has a kernel for just that
  // Only if it decodes, or NULL: the map that fills Q, and the steps that put a new row in each head of K and V.
  // No other step writes what they do.
  const struct Step *prologues[ATTENTION_INPUT_V + 1];
  // Only if it decodes, or NULL: the elements of K and V, over batch, head, key and column, where the kernel computes
  // them as it loads. The matrix's buffer then only tells their type.
  const ElementFunction *computed[ATTENTION_INPUT_V + 1];
} AttentionDesc;

static inline const Matrix *attention_matrix(const AttentionDesc *desc, int operand) {
  return operand == ATTENTION_INPUT_Q ? &desc->q : operand == ATTENTION_INPUT_K ? &desc->k : &desc->v;
}

typedef enum StepKind {
  STEP_MAP,       // the body alone
  STEP_SCATTER,   // a body that stores at indices from data, into a buffer that an earlier step filled
  STEP_MATMUL,    // body axes: batch, M, N
  STEP_CONV,      // body axes: group, output pixel (image, z, y, x), output channel in the group
  STEP_ATTENTION, // body axes: batch, head, query, column of V
  STEP_SCAN,
  STEP_SORT,
  STEP_RECURRENT,
  STEP_FOREST,   // only on the CPU
  STEP_DETECTOR, // a primitive that is_for_detectors
} StepKind;

// The aligned blocks of a GEMM's result that its epilogue reduces, or zeros. One warp holds a block, which is
// REDUCED_ROWS rows of at most 8 columns, or NORM_BLOCK columns of one row.
typedef struct ReducedBlock {
  int rows, columns;
} ReducedBlock;

enum { NORM_BLOCK = 32 };

// The norm of a matmul's rows, which its epilogue applies. All zero without one.
typedef struct FoldedNorm {
  // float32 [1 + is_centred, K / NORM_BLOCK, M]: the sum of squares of each block about its mean, and that mean.
  Buffer *blocks;
  Buffer *moments; // or NULL. The step fills it with float32 [1 + is_centred, M]: the inverse deviation and the mean
  bool is_centred;
  double epsilon;
} FoldedNorm;

// The index of an EXPR_ACCUMULATOR names a paired column, or else one of these moments of its row.
enum { GIVEN_INVERSE_DEVIATION = 4, GIVEN_MEAN };

enum { MAX_LANES = 4 };
enum { MAX_REPEATS = 4 }; // of the same data along a map's axis, for one thread to take them all

// Operands of matmul, conv and attention hold gemm_operand_type, or the 8-bit types of an integer GEMM. They are
// row-major, except that a GEMM's `b` may be K-major. On a GPU the start and length of each contiguous row are
// multiples of VECTOR_BYTES, and `b` is always K-major unless it is a matmul's and holds halves.
typedef struct Step {
  StepKind kind;
  // The innermost loop that repeats it, or NULL. The steps of a loop, with those of its inner loops, are consecutive.
  const LoopRegion *region;
  LIST(const char *) origins;  // the ONNX nodes fused here, and in the steps bundled with it
  const char *origin;          // the node to name if an index from data is out of range
  bool is_between_gemms;       // its result comes from a GEMM-like step and goes on to another
  bool is_pool;                // on the CPU: its rows are sliding windows over a stored tensor
  int bundled_steps;           // the number of following steps that are independent of it and may share its launch
  const struct Step *prologue; // on a GPU, or NULL: the map that fills `a`, a matmul's only row, and runs before it
  LIST(BufferAccess) accesses; // all that it reads and writes, each pair of buffer and mode once
  // The indices of the earlier steps that must finish first. They order the buffers' contents only: temporaries whose
  // lifetimes do not overlap may also share memory.
  LIST(int) dependencies;
  // In a plan with side lanes: the lane that runs it, and for each lane the first step of a launch that must finish
  // before it starts, or -1. These waits order all memory, and imply the dependencies.
  int lane, waits[MAX_LANES];
  Body body; // of a matmul, conv or attention: the epilogue
  union {
    struct {
      Matrix a, b; // [M, K] and [K, N]; a conv has no `a`, and its k runs over (taps along each axis, channel)
      Dim k;
      Image image;
      // 0, or 2 or 4 if the body's last axis counts runs of so many adjacent columns. An EXPR_ACCUMULATOR's index then
      // says which it takes.
      int paired_columns;
      bool walks_backward; // on a GPU: it takes its tiles from the last to the first
      ReducedBlock block;
      FoldedNorm norm;
      DType format;        // or DT_NONE: the float8 that both operands hold, in buffers that may be of uint8
      BlockScaling blocks; // `k` then counts the bytes before the scales
    } gemm;
    AttentionDesc attention;
    struct {
      Buffer *source, *result; // dense [rows, length] and [rows, count]
      Dim rows, length, count; // a partial sort and a forest have fewer results than elements
      const struct Forest *forest;
      ScanRule scan;
      Dim lines; // of a scan, each row is [length, lines]
      SortRule sort;
    } rowwise;
    struct {
      Buffer *inputs[CELL_INPUTS], *result; // dense, as graph/cell.h describes them; NULL if unused
      CellRule rule;
      Dim steps, batch;
      int directions, size;
    } cell;
    struct {
      const Node *node;
      Buffer *inputs[SUPPRESS_INPUTS], *result; // dense, as the node has them
    } detector;
  };
} Step;

// What decides whether a region takes another trip. Both hold their values from before its first step to its last.
typedef struct LoopControl {
  const LoopRegion *region;
  const Buffer *counter;   // int32: the trips so far
  const Buffer *condition; // bool, or NULL
} LoopControl;

typedef struct Plan {
  Arena *arena;
  DimPool *dims;
  Target target;
  Precision precision;
  bool sizes_change_each_run; // it updates a cache in place, so specialising for one run's sizes would not pay
  bool advances_state;        // an output replaces its alias, so a second run has other inputs
  LIST(Buffer *) buffers;     // every input and output has one, even if no step uses it
  LIST(Step *) steps;
  int side_lanes; // beside lane 0. A device may overlap the lanes, or run the steps in order
  LIST(LoopControl) loops;
  KernelOptions kernel_options;
  // By step, the key of the tile configuration that tuning found, or "" for the cost model's choice. NULL if untuned.
  const char *const *tile_keys;
  const int *spills; // or NULL: for each step, how many of its best kernels have been found to spill registers
  Progress progress; // of compiling it
} Plan;

// The plan lives in the graph's arena. Without `fuse`, each computing node gets a step of its own.
Plan *plan_create(Graph *graph, const Target *target, Precision precision, bool fuse, KernelOptions options);
// A CPU plan whose output 0 is the constant node. Its weights' recipes are all PRIM_CONSTANT. It adds nodes and
// dimensions to the node's graph, so only the thread that compiles may call it.
Plan *plan_create_recipe(Node *recipe, const Target *cpu);

const LoopControl *plan_loop_control(const Plan *plan, const LoopRegion *region);
bool plan_has_conditions(const Plan *plan);

const char *step_kind_name(StepKind kind);
// Whether the step is of a kind whose kernels have tile configurations.
static inline bool step_has_tiles(const Step *step) {
  return step->kind == STEP_MATMUL || step->kind == STEP_CONV || step->kind == STEP_ATTENTION;
}
static inline bool step_is_rowwise(const Step *step) {
  return step->kind == STEP_SCAN || step->kind == STEP_SORT || step->kind == STEP_FOREST;
}
static inline int gemm_columns_per_point(const Step *step) { return MAX(step->gemm.paired_columns, 1); }
bool body_stores_halves(const Body *body); // whether every store of a point is to floats of 16 bits or fewer
void plan_dump(Text *text, const Plan *plan);

#endif
