// Declarations shared by the phases of planning, which plan.c runs in this order:
//
//   node_facts.c    finds each node's natural axis order and its position relative to GEMMs and reductions
//   alias.c         gives outputs the memory of inputs: caches before fusion, and states once there are steps
//   loops.c         places the carried values of loops; later phases call it for the rest of their work on loops
//   fuse.c          walks back from the outputs, and stores each node or recomputes it in the groups that request it
//   steps.c         turns each fusion group into a step
//   prologue.c      on a GPU, merges the map that produces a GEMV's input into the GEMV
//   join.c          on a GPU, merges maps into the steps whose results they read (multi-output fusion)
//   norms/fold.c    on Hopper, divides a norm between the epilogues of the GEMMs before and after it
//   attention_prologues.c  on a GPU, merges the steps that make a token's Q, K and V into decoding attention
//   bundle.c        on a GPU, lets small independent steps share a launch (horizontal fusion)
//   dependencies.c  finds the steps' accesses and dependency edges, and the lifetimes of buffers
//   lanes.c         on CUDA, lets independent branches run side by side
#ifndef TERCEL_PLAN_PLANNER_H
#define TERCEL_PLAN_PLANNER_H

#include "plan/plan.h"

typedef struct AxisOrder {
  int axes[MAX_RANK]; // slowest axis first
} AxisOrder;

// Where a tensor's elements lie: element `at` is buffer[offset + sum(at[axis] * strides[axis])]. A slice of a concat is
// an offset into the concat's buffer, spare capacity is a pitch in the strides, and memory that is shared with an input
// is the buffer's alias.
typedef struct Place {
  Buffer *buffer;
  Dim offset, strides[MAX_RANK];
  AxisOrder layout;
  bool is_dense;            // covers its whole buffer, without gaps
  bool is_overwritten;      // a later step changes it, so nothing else may read the tensor from here
  const LoopRegion *region; // if a loop overwrites it, so that each trip must fill it again
} Place;

typedef struct FusionGroup FusionGroup;

// A fusion group's request for the element of a node at some coordinates.
typedef struct ElementRequest {
  FusionGroup *group;
  Shape at;
  const Node *node;
  const struct ElementRequest *parent; // that of the user; NULL at the root
  int depth;
  bool is_direct;    // one to one with the root's elements, through maps, reshapes, transposes and crops alone
  bool is_irregular; // under a mask, or at coordinates from data
} ElementRequest;

// The nodes that are computed together in one step. The root is the node that the step stores.
struct FusionGroup {
  Node *root;
  Shape root_at;
  const LoopRegion *region;
  const Place *destination; // NULL for an optional input of attention
  bool computes_root;       // false if it only copies a root that another group stores
  int axis_count;           // in the order of the root's axes, then row axes that a reduction added
  Axis axes[2 * MAX_RANK];
  int root_axis[2 * MAX_RANK]; // -1 for added ones
  int added_order[MAX_RANK];   // the axes that the root lacks, in the order of the memory that they walk
  unsigned row_axes;
  bool avoids_rows;                     // it unrolls a window for each element, for which a row has no registers
  bool row_is_strided;                  // the added row axes are not the fastest ones of their source
  Node *anchor;                         // the matmul, conv or attention whose epilogue it is
  const ElementRequest *anchor_request; // set once the anchor is fused
  int size;                             // the number of element operations
};

// Where a matmul, conv or attention finds one operand. With all three pointers NULL, it reads a stored node through
// views.
typedef struct OperandSource {
  Node *node;
  const Place *copy;  // a copy in a layout that the kernels accept
  Buffer *weight;     // dense weights
  Matrix *packed;     // quantised or indexed weights
  int split_exponent; // of `weight`, as in Matrix
} OperandSource;

typedef struct OperandUse {
  const Node *gemm;
  int input;
} OperandUse;

typedef struct NodeState {
  Node *node;
  AxisOrder layout;
  int64_t strides[MAX_RANK]; // rough strides of the data behind it; 0 along broadcasts
  const Node *region_end;    // the last node of the element-wise region that all its uses pass through
  Node *anchor;              // the GEMM-like node whose epilogue it can be part of
  bool follows_reduce;       // a reduction's result, perhaps after element-wise work
  bool is_statistic;         // the same, but for a depthwise conv or a max pool
  bool follows_row_norm;     // element-wise work on a statistic that is spread along the last axis
  bool follows_gemm;         // anywhere downstream of a GEMM-like node
  bool feeds_gemm;           // anywhere upstream of one
  bool feeds_suppression;    // with no GEMM-like node between; boxes may be shifted far apart by class there
  bool feeds_softmax;        // reaches a maximum or attention's bias through masks, scales and plain views alone
  bool has_non_sum_use;      // something other than a sum reads it, views aside
  bool is_gathered;          // the table of a gather, views aside
  bool is_broadcast_vector;  // such as a per-channel scale
  bool exceeds_half;         // a literal beyond float16's range, such as a mask's, can reach it
  int sourceless_cost;       // if computing it reads no memory, the number of operations; otherwise -1
  double source_bytes;       // of a constant: the data that it is computed from
  bool is_weight;
  bool is_crop; // a slice that keeps most of a GEMM's result, which an epilogue can do by masking its stores

  LIST(ElementRequest *) requests;
  LIST(const Place *) wanted; // places that must receive it
  bool is_pinned;           // must be stored in `stored_type`, and in its natural layout or one that its readers accept
  LIST(OperandUse) readers; // the GEMM-like nodes that read it in place
  DType stored_type;
  const Place *place; // once it is stored; inputs and aliased outputs have theirs from the start
  bool is_unrolled;   // of a reduce
  OperandSource operands[3];
  FusionGroup *input_groups[ATTENTION_INPUTS]; // of attention's optional inputs
  const Place *next_place; // of a carried value: where a trip leaves its next value, unless that is in place
  Buffer **dense_inputs;   // of a node that is_unfused
} NodeState;

typedef struct Planner {
  Arena *arena;
  Graph *graph;
  Plan *plan;
  bool fuses, folds; // whether fusion and constant folding are on
  NodeList nodes;
  Table states, weights;
  LIST(FusionGroup *) groups; // last step first
} Planner;

static inline NodeState *state_of(const Planner *planner, const Node *node) {
  return table_get(&planner->states, &node->id, sizeof node->id);
}
static inline bool is_gemm_like(const Node *node) {
  return node->prim == PRIM_MATMUL || node->prim == PRIM_CONV || node->prim == PRIM_ATTENTION;
}
// Whether its step has no body, and reads and writes dense buffers of the nodes' own types.
static inline bool is_unfused(const Node *node) {
  return node->prim == PRIM_SCAN || node->prim == PRIM_SORT || node->prim == PRIM_RECURRENT ||
         node->prim == PRIM_FOREST || is_for_detectors(node);
}
static inline bool is_one_to_one(const Node *node) {
  if (node->prim == PRIM_VIEW) return node->view.kind == VIEW_RESHAPE || node->view.kind == VIEW_TRANSPOSE;
  return node->prim == PRIM_MAP;
}

// Whether the step may be merged with others. One that takes indices from data may not, because a launch can name only
// one step as the cause of a bad index.
static inline bool step_is_plain_map(const Step *step) { return step->kind == STEP_MAP && !step->origin; }

// alias.c
void aliases_place_caches(Planner *planner); // also gives growing inputs their pitch
void aliases_replace_states(Planner *planner);

// dependencies.c
// Sets the accesses and dependencies of every step. Merging or reordering steps outdates them.
void plan_find_dependencies(Plan *plan, Arena *scratch);
void plan_choose_directions(Plan *plan, Arena *scratch);
void plan_find_lifetimes(Plan *plan);
// The largest of positions[d] over the step's dependencies d, or -1 if it has none.
int step_latest_dependency(const Step *step, const int *positions);
bool step_overwrites(const Step *step);
// By buffer: how often the steps load or store it.
int *count_buffer_uses(const Planner *planner);

// node_facts.c
AxisOrder axis_order_row_major(void);
void analyze_nodes(Planner *planner, Node *const *outputs, int output_count);

// index_ranges.c
// Whether every element of the integer node is proved to lie in [0, size).
bool index_is_within(const Node *index, Dim size);

// place.c
Buffer *buffer_add(Planner *planner, BufferKind kind, DType type, const Shape *shape);
Place *place_in(Planner *planner, Buffer *buffer, const Shape *shape, AxisOrder layout);
// A row-major place with the strides of `allocated`, which is at least the tensor's shape. Sizes the buffer to match.
Place *place_pitched(Planner *planner, Buffer *buffer, const Shape *allocated);
Place *place_temporary(Planner *planner, DType type, const Shape *shape, AxisOrder layout);
// Returns a dense place that will hold the node in this type and order, shared with other users that want the same.
const Place *place_want(Planner *planner, Node *node, DType type, AxisOrder layout);
// Has the node stored at exactly this place, unless it lies there already, as an input does in its alias.
void place_require(Planner *planner, const Node *node, Place place);
bool place_matches(const Place *place, const Shape *shape, DType type, AxisOrder layout);
Dim place_index(const Place *place, const Shape *at);
Buffer *weight_buffer(Planner *planner, Node *recipe);
const Place *weight_place(Planner *planner, Node *node);
// For a matrix that attention adds to its scores: the keys are adjacent, and each row starts at a whole vector.
const Place *bias_place(Planner *planner, const NodeState *state, int key_axis);
DType natural_stored_type(const Planner *planner, const NodeState *state);

// loops.c
void loops_place_carried(Planner *planner);
void loop_require_initial(Planner *planner, const NodeState *carried);
void loop_require_next(Planner *planner, Node *loop);
// Whether a loop that does not change the node requests it. Fusing it there would compute it on each trip.
bool is_loop_invariant(const NodeState *state);
// Moves the loop's steps to the end of those built so far, and adds the ones that end a trip.
void loop_close_region(Planner *planner, const Node *loop);
// A temporary that is live when a loop starts, and that the loop uses, stays live until the loop ends.
void loops_extend_lifetimes(Plan *plan);

// packing.c
Node *pack_panels(Node *matrices, int panel);
// Dense weights in the CPU's panels, for a GEMM of this operand type.
Buffer *pack_for_cpu(Planner *planner, Node *matrices, DType type);
// Fails unless the constant is one dequantised matrix whose scales and zero points vary only by column and block of k.
bool pack_quantized(Planner *planner, Node *matrices, DType type, Matrix *packed);
// Packs the constant table [count, K, N] as MatrixIndex describes. The caller supplies the indices.
Matrix pack_indexed(Planner *planner, Node *table, DType type);

// split/packing.c
// The Matrix.split_exponent of a GEMM's float32 weights, which is 0 unless splitting them is both safe and faster.
int split_exponent_for(const Planner *planner, const Node *gemm, const Node *weights);
Buffer *pack_split(Planner *planner, Node *columns, int exponent); // from [..., N, K]

// operands.c
void operands_choose(Planner *planner, NodeState *gemm);
// Whether all GEMM-like nodes that read the node in place could do so from here.
bool operands_accept(Planner *planner, const NodeState *state, const Place *place);
// Sets the axes of the step's body and its operands, and returns the coordinates of the accumulator's element.
Shape operands_describe(Planner *planner, const NodeState *gemm, Step *step);

// fuse.c
void fuse_nodes(Planner *planner);

// requests.c
// Where a reduce reads its input: at one position of an unrolled window, or along the group's row.
Shape reduce_window_at(const Node *reduce, const Shape *at, Dim position);
Shape reduce_row_at(const Node *reduce, const Shape *at, const FusionGroup *group);
Shape reduce_window(const Node *reduce);

// body.c
typedef struct BodyBuilder {
  Planner *planner;
  Step *step;
  Body *body;
  const FusionGroup *group;
  Expr *crop; // in an epilogue that crops: the mask of the elements that it keeps
  Table exprs, pulled, origins;
} BodyBuilder;

Expr *body_pull(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask);
// The coordinates in the source of a gather or the target of a scatter.
Shape body_indexed_at(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask);
// The mask of the coordinates that lie inside the shape, and inside `mask`. NULL stands for true.
Expr *body_inside(BodyBuilder *builder, const Shape *at, const Shape *shape, Expr *mask);
// Whether the load is safe without the mask of a crop. The rows of a tile can then share it, as they do a bias.
bool load_ignores_crop(const Buffer *buffer, Dim index);
void body_note_origin(BodyBuilder *builder, const Node *node);

// axes.c
Axis axis_new(Planner *planner, Dim extent);
static inline Dim axis_at(Axis axis) { return dim_is(axis.extent, 1) ? dim_const(0) : axis.variable; }
void axes_arrange(const FusionGroup *group, Body *body);
void axes_merge(Planner *planner, Body *body);
// If the last axis runs over the same data a few times, the repeats become an axis, so that one thread can take them
// all. A copy that permutes its elements gets an axis for each digit of their index.
void axes_split(Planner *planner, Body *body);
void body_split_axis(Body *body, int axis, Axis outer, Axis inner); // the caller must mend `row_axes`

// fusibility.c
// Whether the group folds sliding windows on the CPU, by a kernel that computes nothing else.
bool group_is_pool(const Planner *planner, const FusionGroup *group);

// steps.c
void steps_build(Planner *planner);

// attention_prologues.c
void steps_attach_attention_prologues(Planner *planner);

// bundle.c
void steps_bundle(Planner *planner);
void step_add_origins(Plan *plan, Step *step, const Step *other);

// join.c
Dim body_point_count(const Body *body, unsigned axes);
bool body_is_unconditional(const Body *body); // it has no masks, and no indices from data
// Whether the step is a GEMM whose kernel could reduce blocks of its result.
bool step_can_reduce_blocks(const Plan *plan, const Step *step);
void steps_join(Planner *planner);
// Joins only the maps that combine pairs of a GEMM's columns. It changes the weights' layout, so it must come before
// any fusion that depends on M: the variants of a model then share their weights.
void steps_join_gates(Planner *planner);

// pair_columns.c
typedef struct ColumnPairing {
  int count;        // of the columns of the host's result that make one point of the guest; 0 if they cannot be paired
  int64_t distance; // from each to the next
} ColumnPairing;

ColumnPairing column_pairing(const Step *host, const Step *guest, const int *uses);
bool body_is_uniform(const Body *body); // it has no masks, and each index from data is one number for all its points
// The same step with an epilogue over those sets. It is right once its weights have been interleaved.
Step step_with_paired_columns(Planner *planner, const Step *host, ColumnPairing pairing);
void interleave_weight_columns(const Step *step, int64_t distance);

// norms/fold.c
void steps_fold_norms(Planner *planner);

// lanes.c
void plan_deal_to_lanes(Plan *plan, Arena *scratch); // once dependencies and lifetimes are final

// prologue.c
void steps_attach_prologues(Planner *planner);

#endif
