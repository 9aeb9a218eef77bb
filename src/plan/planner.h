// What the phases of planning share.
//
// survey   finds each node's natural layout and where it lies relative to products and reductions
// fuse     walks from the outputs back, and either computes a node inside the group that asks for it or stores it
// steps    turns each group into a step, pulling its expression from the root
#ifndef TERCEL_PLAN_PLANNER_H
#define TERCEL_PLAN_PLANNER_H

#include "plan/plan.h"

typedef struct Layout {
  int order[MAX_RANK]; // slowest axis first
} Layout;

// Where a tensor's elements lie.
typedef struct Place {
  Buffer *buffer;
  Dim offset, strides[MAX_RANK];
  Layout layout;
  bool is_whole;   // fills its buffer densely
  bool is_private; // will be overwritten, so nothing else may read the tensor from here
} Place;

typedef struct Group Group;

// A group's need for a node's element at some coordinates.
typedef struct Request {
  Group *group;
  Shape at;
  const Node *node;
  const struct Request *parent; // that of the user; NULL at the root
  int depth;
  bool is_direct;    // one to one with the root's elements, through maps, reshapes and transposes alone
  bool is_irregular; // under a mask, or at coordinates from data
} Request;

// Work that becomes one step.
struct Group {
  Node *root;
  Shape root_at;
  const Place *destination; // NULL for an attention bias
  bool computes_root;       // even though the root is stored: this is the group that stores it
  int axis_count;           // in the order of the root's axes, then row axes that a reduction added
  Axis axes[2 * MAX_RANK];
  int root_axis[2 * MAX_RANK]; // -1 for added ones
  int added_order[MAX_RANK];   // the axes that the root lacks, in the order of the memory that they walk
  unsigned row_axes;
  bool row_is_strided;           // the added row axes are not the fastest ones of their source
  Node *anchor;                  // the contract, conv or attention that it has reserved
  const Request *anchor_request; // set once it is computed here
  int size;
};

// How a product reads one input.
typedef struct Operand {
  Node *node;
  const Place *copy; // or NULL to read through views of a stored node
  Buffer *weight;    // or NULL
  Matrix *packed;    // or NULL
} Operand;

typedef struct NodeState {
  Node *node;
  Layout layout;
  int64_t pace[MAX_RANK]; // rough strides of the data behind it; 0 along broadcasts
  const Node *tail;       // the last node of the element-wise region that all its uses pass through
  Node *anchor;           // the product whose epilogue it can be part of
  bool follows_reduce;    // a reduction's result, perhaps after element-wise work
  bool is_statistic;      // the same, but for a depthwise conv or a max pool
  bool follows_product;   // anywhere downstream of one
  bool feeds_product;     // anywhere upstream of one
  bool feeds_softmax;     // reaches a maximum or attention's bias through masks, scales and plain views alone
  bool is_used_whole;     // by anything but a sum, views aside
  bool is_gathered;       // the table of a gather, views aside
  bool is_factor;         // a vector that is broadcast
  bool exceeds_half;      // a literal beyond float16's range, such as a mask's, can reach it
  int sourceless_cost;    // operations, if it reads no memory; otherwise -1
  double source_bytes;    // of a constant: the data that it is computed from
  bool is_weight;

  LIST(Request *) requests;
  LIST(const Place *) wanted; // places that must receive it
  bool is_pinned;             // must be stored in its natural layout and in `stored_type`
  DType stored_type;
  const Place *place; // once stored
  bool is_growing;    // it has its place from the start, in the memory of a growing input
  bool is_unrolled;   // of a reduce
  Operand operands[3];
  Group *bias_group;
} NodeState;

typedef struct Planner {
  Arena *arena;
  Graph *graph;
  Plan *plan;
  bool fuses, folds;
  NodeList nodes;
  Table states, weights;
  LIST(Group *) groups; // last step first
} Planner;

static inline NodeState *state_of(const Planner *planner, const Node *node) {
  return table_get(&planner->states, &node->id, sizeof node->id);
}
static inline bool is_product(const Node *node) {
  return node->prim == PRIM_MATMUL || node->prim == PRIM_CONV || node->prim == PRIM_ATTENTION;
}
static inline bool is_one_to_one(const Node *node) {
  if (node->prim == PRIM_VIEW) return node->view.kind == VIEW_RESHAPE || node->view.kind == VIEW_TRANSPOSE;
  return node->prim == PRIM_MAP;
}

// plan.c
// By buffer: how often the steps load or store it.
int *count_buffer_uses(const Planner *planner);

// survey.c
Layout layout_row_major(void);
void survey_nodes(Planner *planner, Node *const *outputs, int output_count);

// place.c
Buffer *buffer_add(Planner *planner, BufferKind kind, DType type, const Shape *shape);
Place *place_in(Planner *planner, Buffer *buffer, const Shape *shape, Layout layout);
Place *place_temporary(Planner *planner, DType type, const Shape *shape, Layout layout);
// A place that is to receive the node, shared with others who want the same.
const Place *place_want(Planner *planner, Node *node, DType type, Layout layout);
bool place_matches(const Place *place, const Shape *shape, DType type, Layout layout);
Dim place_index(const Place *place, const Shape *at);
Buffer *weight_buffer(Planner *planner, Node *recipe);
const Place *weight_place(Planner *planner, Node *node);
DType natural_stored_type(const Planner *planner, const NodeState *state);

// packing.c
Node *pack_panels(Node *matrices, int panel);
// False unless the constant is one matrix of dequantised levels, whose parameters go by column and by blocks of rows.
bool pack_quantized(Planner *planner, Node *matrices, DType type, Matrix *packed);

// operands.c
void operands_choose(Planner *planner, NodeState *product);
// Sets the axes of the step's body and its operands, and returns the coordinates of the product's element.
Shape operands_describe(Planner *planner, const NodeState *product, Step *step);

// fuse.c
void fuse_nodes(Planner *planner);

// requests.c
// Where a reduce reads its input: at one position of an unrolled window, or along the group's row.
Shape reduce_window_at(const Node *reduce, const Shape *at, Dim position);
Shape reduce_row_at(const Node *reduce, const Shape *at, const Group *group);
Shape reduce_window(const Node *reduce);

// body.c
typedef struct BodyBuilder {
  Planner *planner;
  Step *step;
  Body *body;
  const Group *group;
  Table exprs, pulled, origins;
} BodyBuilder;

Expr *body_pull(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask);
// The coordinates in the source of a gather or the target of a scatter.
Shape body_indexed_at(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask);
void body_note_origin(BodyBuilder *builder, const Node *node);

// axes.c
Axis axis_new(Planner *planner, Dim extent);
static inline Dim axis_at(Axis axis) { return dim_is(axis.extent, 1) ? dim_const(0) : axis.variable; }
void axes_arrange(const Group *group, Body *body);
void axes_merge(Planner *planner, Body *body);

// steps.c
void steps_build(Planner *planner);

// bundle.c
void steps_bundle(Planner *planner);
void step_add_origins(Plan *plan, Step *step, const Step *other);

// join.c
void steps_join(Planner *planner);

// prologue.c
void steps_attach_prologues(Planner *planner);

#endif
