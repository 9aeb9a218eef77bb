// The graph of primitives. Nodes are immutable and interned: building the same node twice gives the same pointer.
// Passes do not edit a graph; they build new nodes and move its outputs to them.
//
// Float16 and bfloat16 values are computed in float32 and may stay unrounded. Only a cast to them must round.
#ifndef TERCEL_GRAPH_GRAPH_H
#define TERCEL_GRAPH_GRAPH_H

#include "base/lazy_file.h"
#include "base/table.h"
#include "graph/attention.h"
#include "graph/map_op.h"
#include "shape/shape.h"
#include "target/target.h"

typedef struct Graph Graph;
typedef struct Node Node;

typedef enum Prim {
  PRIM_INPUT,
  PRIM_CONSTANT,  // dense data that someone else keeps alive, perhaps unaligned
  PRIM_LITERAL,   // one value for every element
  PRIM_IOTA,      // int64: `iota` at each element
  PRIM_MAP,       // its inputs have its shape
  PRIM_VIEW,      // (source[, fill])
  PRIM_CONCAT,    // (parts...)
  PRIM_GATHER,    // (source, indices...); the indices have its shape
  PRIM_SCATTER,   // (target, updates, indices...); the indices have the shape of the updates
  PRIM_REDUCE,    // reduced axes stay, with size 1
  PRIM_SCAN,      // see ScanRule
  PRIM_SORT,      // int64: the first positions of the last axis in a stable sort, with NaN as the largest value
  PRIM_MATMUL,    // (a[batch..., M, K], b[batch..., K, N]) -> [batch..., M, N]
  PRIM_CONV,      // (x[N, space..., C], w[O, window..., C / groups]) -> [N, space..., O]
  PRIM_ATTENTION, // (q[B, H, S, D], k[B, H, T, D], v[B, H, T, E][, see AttentionInput]) -> [B, H, S, E]
  PRIM_RECURRENT, // a whole RNN, GRU or LSTM layer but for the GEMM of its inputs; see cell.h
  PRIM_FOREST,    // (x[rows, features]) -> [rows, targets]: an ensemble of decision trees; see forest/forest.h
  PRIM_SUPPRESS,  // non-maximum suppression; see SuppressRule
  PRIM_BOX_POOL,  // (images[N, H, W, C], boxes[R, BOX_FIELDS]) -> [R, bins, bins, C] in float32; `op` joins samples
  PRIM_CARRIED,   // (initial): a loop's carried value at the start of a trip, or its counter
  PRIM_LOOP,      // (counter, then each carried value and its value at the end of a trip); has no value of its own
  PRIM_RESULT,    // (loop, carried): the carried value after the last trip
} Prim;

// The body of a loop, or a branch of an If; see loop.h. NULL stands for what lies outside all loops.
typedef struct LoopRegion {
  const struct LoopRegion *outer;
  Dim trips; // at least 1
  int depth;
  // Its first carried value is a condition, which must hold before each trip. `trips` is then only the most that it
  // takes, and ENDLESS_TRIPS sets no limit.
  bool is_conditional;
} LoopRegion;

enum { ENDLESS_TRIPS = INT32_MAX };

// Whether `inner` is the region or is nested in it.
static inline bool region_contains(const LoopRegion *region, const LoopRegion *inner) {
  while (inner && inner != region) inner = inner->outer;
  return inner == region;
}
// How often a run repeats the region's steps. A conditional region counts once.
static inline double region_repeats(const LoopRegion *region, const int64_t *sizes) {
  double repeats = 1;
  for (; region; region = region->outer)
    if (!region->is_conditional) repeats *= (double)dim_evaluate(region->trips, sizes);
  return repeats;
}
static inline const LoopRegion *region_deeper(const LoopRegion *a, const LoopRegion *b) {
  return !a || (b && b->depth > a->depth) ? b : a;
}

typedef struct SortRule {
  bool descending;
  int run; // a power of two: each row consists of runs of this length that are sorted already
} SortRule;

// The inputs of a PRIM_SUPPRESS. Its value is int32 [B, C, 1 + most]: for each class the number of boxes that stay, and
// then their positions, best first. What follows those is undefined.
enum {
  SUPPRESS_BOXES,      // float32 [B, N, 4]
  SUPPRESS_SCORES,     // float32 [B, C, N]
  SUPPRESS_THRESHOLDS, // float32 [2]: of the intersection over union, and of the score
  SUPPRESS_LENGTH,     // int32: how many of the N boxes take part
  SUPPRESS_INPUTS,
};

typedef struct SuppressRule {
  bool is_centered; // a box is its centre and its sides, and not two corners
  bool filters;     // by the score's threshold
} SuppressRule;

// The fields of a PRIM_BOX_POOL's boxes. All but the last come in pairs, for y and x. Each bin is a grid of bilinear
// samples, of which those more than a pixel outside the image are zero. A box without samples gives zeros. One whose
// image is minus infinity is padding, and gives anything.
enum { BOX_START = 0, BOX_BIN_SIZE = 2, BOX_SAMPLES = 4, BOX_IMAGE = 6, BOX_FIELDS };
enum { BOX_DENSE_SAMPLES = 16 }; // more samples than this along a bin's side must lie half a pixel to a pixel apart

// A GRU applies its reset gate after its product, or first.
typedef enum CellKind { CELL_RNN, CELL_GRU, CELL_GRU_RESET_FIRST, CELL_LSTM } CellKind;
typedef enum CellFunction { CELL_SIGMOID, CELL_TANH, CELL_RELU, CELL_HARD_SIGMOID } CellFunction;
enum {
  CELL_F,
  CELL_G,
  CELL_H,
  CELL_FUNCTIONS
}; // as ONNX names the activations of gates, candidates and an LSTM's state

typedef struct CellRule {
  CellKind kind;
  bool is_reversed; // of the first direction; a second always is
  bool has_peepholes, couples_gates;
  bool is_quantized; // an LSTM on the CPU, whose weights are int8 and whose hidden state is rounded to uint8 on each
                     // step
  CellFunction functions[CELL_FUNCTIONS];
  float slope, offset; // of the hard sigmoid
  float clip;          // of the inputs of f and g; infinite for none
} CellRule;

// A GPU has only inclusive scans that go forward along the last axis.
typedef struct ScanRule {
  MapOp op; // as of a reduce
  int axis;
  bool is_reversed, is_exclusive;
} ScanRule;

typedef enum ViewKind {
  VIEW_RESHAPE,
  VIEW_TRANSPOSE, // axis i is the source's axis order[i]
  VIEW_INDEX,     // slices, broadcasts, windows, tiles and the like; `at` never leaves the source
  VIEW_PAD,       // as VIEW_INDEX, but gives the scalar `fill` where `at` leaves the source
} ViewKind;

// Of a block-scaled matmul, and all zero in any other. Each row of `a` and column of `b` holds the codes of its
// elements, two to a byte in the case of float4, and then its scales. Both operands are typed as float8.
typedef struct BlockScaling {
  DType element, scale;
  int scale_bytes; // of a row or column, with padding
} BlockScaling;

// The rows of a GEMM's result that one warp holds on NVIDIA's tensor cores, and that an epilogue can thus reduce.
enum { REDUCED_ROWS = 16 };

enum { MAX_CONV_RANK = 3 };

typedef struct ConvWindow {
  int rank, groups;
  int stride[MAX_CONV_RANK], dilation[MAX_CONV_RANK];
  int pad[MAX_CONV_RANK]; // zeros before the data; the output's size implies those after it
} ConvWindow;

struct Node {
  Graph *graph;
  int id; // greater than that of every input
  Prim prim;
  DType type;
  DType exact_type; // `type`, or for a float32 node the half type that is known to hold all its values
  Shape shape;
  int input_count;
  Node **inputs;
  const char *origin;       // the ONNX node that it came from, or NULL
  bool is_constant;         // depends on no input and on no symbolic size
  bool owns_data;           // of a PRIM_CONSTANT: it lies in the graph's arena
  bool is_inspected;        // of a PRIM_CONSTANT: see constant_inspect
  LazyFile *file;           // of a PRIM_CONSTANT: its data must be read through this
  uint64_t fingerprint;     // of a constant node: equal in every graph of one model for the same computation
  const LoopRegion *region; // the innermost loop from whose carried values it is computed
  union {
    int input_index;
    int slot; // of a PRIM_CARRIED; negative for the counter and the condition
    const void *data;
    Scalar literal;
    Dim iota; // in terms of graph_axis
    MapOp op;
    int concat_axis;
    ScanRule scan;
    SortRule sort;
    SuppressRule suppress;
    CellRule cell;
    const struct Forest *forest;
    ConvWindow conv;
    BlockScaling blocks;
    AttentionRule attention;
    struct {
      ViewKind kind;
      int order[MAX_RANK];
      Shape at; // source coordinates in terms of graph_axis; not set for a reshape
    } view;
    struct {
      // Coordinates in the source or target, in terms of graph_axis. Where operand[axis] is not 0, that input supplies
      // the coordinate instead: a negative one counts from the end, and one out of range is reported by the run.
      Shape at;
      int operand[MAX_RANK];
      MapOp combine; // of a scatter: MAP_NONE replaces
    } indexed;
    struct {
      MapOp op;      // MAP_ADD, MAP_MUL, MAP_MIN or MAP_MAX
      unsigned axes; // one bit an axis
    } reduce;
  };
};

// The type in which values of this type are computed. A partial result loses nothing when it is stored in it.
static inline DType dtype_widened(DType type) { return dtype_is_half(type) ? DT_F32 : type; }
// A negative axis counts from the end.
static inline Dim node_dim(const Node *node, int axis) {
  return node->shape.dims[axis < 0 ? node->shape.rank + axis : axis];
}
static inline bool node_is_map(const Node *node, MapOp op) { return node->prim == PRIM_MAP && node->op == op; }
static inline bool node_is_view(const Node *node, ViewKind kind) {
  return node->prim == PRIM_VIEW && node->view.kind == kind;
}
static inline bool node_is_number(const Node *node, int value) {
  if (node->prim != PRIM_LITERAL) return false;
  return dtype_is_float(node->type) ? node->literal.real == value : node->literal.integer == value;
}
// These exist only on CUDA, and their kernels' work follows the data.
static inline bool is_for_detectors(const Node *node) {
  return node->prim == PRIM_SUPPRESS || node->prim == PRIM_BOX_POOL;
}
static inline bool conv_is_depthwise(const Node *conv) {
  return conv->conv.groups > 1 && dim_is(node_dim(conv->inputs[1], -1), 1);
}
// Whether it has one input channel and one output channel.
static inline bool conv_is_plain_filter(const Node *conv) {
  return dim_is(node_dim(conv->inputs[0], -1), 1) && dim_is(node_dim(conv, -1), 1);
}
// A matmul or conv of int8 or uint8 by int8 gives int32, and one of float8 gives float32. In any other, operands and
// result share a type.
static inline bool is_integer_pair(const Node *a, const Node *b) { return dtype_is_byte(a->type) && b->type == DT_I8; }
static inline bool is_integer_gemm(const Node *node) {
  return (node->prim == PRIM_MATMUL || node->prim == PRIM_CONV) && is_integer_pair(node->inputs[0], node->inputs[1]);
}
static inline bool is_float8_gemm(const Node *node) {
  return (node->prim == PRIM_MATMUL || node->prim == PRIM_CONV) && dtype_is_float8(node->inputs[0]->type);
}
// Whether the half type holds every value of the node. Unlike exact_type, it also looks at a literal's value.
bool node_fits_half(const Node *node, DType half);
// Whether the node's elements are those of this input and others like it, but for their sign or type.
bool node_copies_input(const Node *node, int input);
// The narrowest type in which a matmul, conv or attention can multiply without loss. A float32 GEMM on operands that
// are exact in half needs only half products, as it sums them in float32.
DType gemm_input_type(const Node *gemm);
// The type in which the target's kernels read a matmul or conv of floats. DT_NONE where it must be decomposed.
DType gemm_operand_type(const Node *gemm, const Target *target, Precision precision);
static inline bool node_widens_half(const Node *node) {
  return node_is_map(node, MAP_CAST) && node->type == DT_F32 && dtype_is_half(node->inputs[0]->type);
}
// One bit for each axis along which the node is not plainly a broadcast.
unsigned node_varying_axes(const Node *node);

typedef LIST(Node *) NodeList;

// The layout of a tensor with room to append, such as a KV cache: row-major, as if it had `capacity` elements along
// `axis`. All zero in a dense tensor. The public API calls such tensors growing values.
typedef struct AppendLayout {
  int axis;
  int64_t capacity;
} AppendLayout;

// An input that has room to append, or whose tensor is bound to an output too, or both.
typedef struct AppendableInput {
  int port;
  AppendLayout layout;
  int output; // the port of an output that may take over its memory, or -1
} AppendableInput;

struct Graph {
  Arena *arena;
  Arena *node_arena; // of the nodes and `interned`: the same, unless graph_create_droppable made it
  DimPool *dims;
  NodeList inputs, outputs;
  LIST(AppendableInput) appendable;
  int node_count;
  const char *origin; // given to new nodes
  Table interned;
  NodeList coarse_weights;      // quantised constants whose products the model allows to take 8-bit activations
  LIST(const void *) inspected; // the data of constants whose contents may have shaped the graph
  bool avoids_tf32;
};

Graph *graph_create(Arena *arena);
// Each pass leaves a generation of nodes behind, so the nodes of a whole model may outweigh its weights. Those of such
// a graph can be freed ahead of its arena, which ends every use of the graph but that of its sizes and constants' data.
Graph *graph_create_droppable(Arena *arena);
void graph_drop_nodes(Graph *graph);
// Stands for the coordinate along an axis of the node being described.
static inline Dim graph_axis(const Graph *graph, int axis) { return dim_placeholder(graph->dims, axis); }
Shape graph_axes(const Graph *graph, int rank);
// Fills graph_axis in with coordinates.
Dim graph_dim_at(const Graph *graph, Dim dim, const Shape *coordinates);
// Where a view reads its source.
Shape view_source_at(const Node *view, const Shape *coordinates);

static inline size_t constant_bytes(const Node *constant) {
  return (size_t)shape_count(&constant->shape).constant * (size_t)dtype_size(constant->type);
}
// The data of a PRIM_CONSTANT. The compiler must read it through this, so that replacing a weight compiles anew.
const void *constant_inspect(const Node *constant);
void constant_visit(const Node *constant, BlockVisitor visit, void *context); // likewise, but keeps nothing in memory
// The same constant computation in a new graph, which may outlive the node's.
Node *graph_copy_constant(Arena *arena, Arena *scratch, Node *root);

// Every node that the roots need, in order of id.
NodeList graph_reachable(Arena *arena, Node *const *roots, int root_count);
// Rebuilds the graph from its inputs on. `rule` gets each old node and its copy on the rewritten inputs, and returns
// that copy or a replacement of the same type and shape.
void graph_rewrite(Graph *graph, Node *(*rule)(void *context, const Node *old, Node *rebuilt), void *context);

#endif
