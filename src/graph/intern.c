// Hash-consing of nodes. Also finds which nodes are constant, and computes their fingerprints.
#include <string.h>

#include "graph/node.h"

enum { MAX_WORDS = 8 + 4 * MAX_CONV_RANK + MAX_RANK, MAX_DIMS = 2 * MAX_RANK, FEW_INPUTS = 16 };
enum { MAX_PRIMITIVES = 1 << 22 };

// Everything that distinguishes a node from others with the same inputs.
typedef struct NodeKey {
  int word_count, dim_count;
  uint64_t words[MAX_WORDS];
  Dim dims[MAX_DIMS];
} NodeKey;

static void add_word(NodeKey *description, uint64_t word) { description->words[description->word_count++] = word; }
static void add_dim(NodeKey *description, Dim dim) { description->dims[description->dim_count++] = dim; }

static void add_ints(NodeKey *description, const int *values, int count) {
  for (int i = 0; i < count; i++) add_word(description, (uint64_t)values[i]);
}

static void add_shape(NodeKey *description, const Shape *shape) {
  add_word(description, (uint64_t)shape->rank);
  for (int i = 0; i < shape->rank; i++) add_dim(description, shape->dims[i]);
}

static void add_cell_rule(NodeKey *description, const CellRule *rule) {
  add_word(description, 16 * rule->kind + 8 * rule->is_quantized + 4 * rule->has_peepholes + 2 * rule->couples_gates +
                            rule->is_reversed);
  const double numbers[CELL_FUNCTIONS] = {rule->slope, rule->offset, rule->clip};
  for (int i = 0; i < CELL_FUNCTIONS; i++) {
    add_word(description, rule->functions[i]);
    add_word(description, (uint64_t)(Scalar){.real = numbers[i]}.integer);
  }
}

static void add_attention_rule(NodeKey *description, const AttentionRule *rule) {
  add_word(description, (uint64_t)(Scalar){.real = rule->scale}.integer);
  add_word(description, (uint64_t)(Scalar){.real = rule->floor}.integer);
  add_word(description, 16 * rule->given_inputs + 8 * rule->nan_row_is_zero + 4 * rule->has_window +
                            2 * rule->empty_row_is_nan + rule->causal);
  for (int i = 0; i < rule->score_op_count; i++) {
    add_word(description, rule->score_ops[i].op);
    add_word(description, (uint64_t)(Scalar){.real = rule->score_ops[i].operand}.integer);
  }
  add_dim(description, rule->causal_offset);
  add_dim(description, rule->window_offset);
}

static void describe(NodeKey *description, const Node *node) {
  description->word_count = description->dim_count = 0;
  add_ints(description, (int[]){node->prim, node->type, node->input_count}, 3);
  add_shape(description, &node->shape);
  switch (node->prim) {
  case PRIM_INPUT: add_word(description, (uint64_t)node->input_index); break;
  case PRIM_CONSTANT: add_word(description, node->fingerprint); break;
  case PRIM_LITERAL: add_word(description, (uint64_t)node->literal.integer); break;
  case PRIM_IOTA: add_dim(description, node->iota); break;
  case PRIM_MAP: add_word(description, node->op); break;
  case PRIM_CONCAT: add_word(description, (uint64_t)node->concat_axis); break;
  case PRIM_SORT: add_word(description, 2 * (int64_t)node->sort.run + node->sort.descending); break;
  case PRIM_MATMUL:
    add_ints(description, (int[]){node->blocks.element, node->blocks.scale, node->blocks.scale_bytes}, 3);
    break;
  case PRIM_LOOP:
  case PRIM_RESULT: break;
  case PRIM_RECURRENT: add_cell_rule(description, &node->cell); break;
  case PRIM_FOREST: add_word(description, (uintptr_t)node->forest); break;
  case PRIM_BOX_POOL: add_word(description, node->op); break;
  case PRIM_SUPPRESS: add_word(description, 2 * node->suppress.is_centered + node->suppress.filters); break;
  case PRIM_CARRIED:
    add_word(description, (uintptr_t)node->region);
    add_word(description, (uint64_t)node->slot);
    break;
  case PRIM_VIEW:
    add_word(description, node->view.kind);
    add_shape(description, &node->view.at);
    break;
  case PRIM_GATHER:
  case PRIM_SCATTER:
    add_word(description, node->indexed.combine);
    add_shape(description, &node->indexed.at);
    add_ints(description, node->indexed.operand, node->indexed.at.rank);
    break;
  case PRIM_SCAN:
    add_ints(description, (int[]){node->scan.op, node->scan.axis, node->scan.is_reversed, node->scan.is_exclusive}, 4);
    break;
  case PRIM_REDUCE: add_ints(description, (int[]){node->reduce.op, (int)node->reduce.axes}, 2); break;
  case PRIM_CONV:
    add_word(description, (uint64_t)node->conv.groups);
    add_ints(description, node->conv.stride, node->conv.rank);
    add_ints(description, node->conv.dilation, node->conv.rank);
    add_ints(description, node->conv.pad, node->conv.rank);
    break;
  case PRIM_ATTENTION: add_attention_rule(description, &node->attention); break;
  }
}

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ (hash >> 32)) * 0x9e3779b97f4a7c15u + word;
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9u;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111ebu;
  return hash ^ (hash >> 31);
}

static uint64_t hash_dim(const Graph *graph, Dim dim, bool *is_constant);

static uint64_t hash_atom(const Graph *graph, const DimAtom *atom, bool *is_constant) {
  if (atom->kind == ATOM_SIZE || atom->kind == ATOM_INDEX) {
    for (int axis = 0; atom->kind == ATOM_INDEX && axis < MAX_RANK; axis++)
      if (dim_as_atom(graph_axis(graph, axis)) == atom) return mix(ATOM_INDEX, (uint64_t)axis);
    *is_constant = false;
    return 0;
  }
  uint64_t a = hash_dim(graph, atom->a, is_constant), b = hash_dim(graph, atom->b, is_constant);
  return mix(atom->kind, atom->kind == ATOM_DIV ? mix(a, b) : a + b);
}

// Terms and atoms are ordered by ids, which differ between graphs, so their hashes are summed.
static uint64_t hash_dim(const Graph *graph, Dim dim, bool *is_constant) {
  uint64_t terms = 0;
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    const DimTerm *term = &dim.sum->terms[i];
    uint64_t atoms = 0;
    for (int j = 0; j < term->product->count; j++) atoms += hash_atom(graph, term->product->atoms[j], is_constant);
    terms += mix(atoms, (uint64_t)term->factor);
  }
  return mix(terms + 1, (uint64_t)dim.constant);
}

static void take_fingerprint(Node *node, const NodeKey *description) {
  // Constant folding runs no loops, and no primitive that the CPU lacks.
  bool is_constant =
      node->prim != PRIM_INPUT && node->prim != PRIM_CARRIED && node->prim != PRIM_RECURRENT && !is_for_detectors(node);
  uint64_t hash = 1;
  for (int i = 0; i < node->input_count; i++) {
    is_constant &= node->inputs[i]->is_constant;
    hash = mix(hash, node->inputs[i]->fingerprint);
  }
  for (int i = 0; i < description->word_count; i++) hash = mix(hash, description->words[i]);
  for (int i = 0; is_constant && i < description->dim_count; i++)
    hash = mix(hash, hash_dim(node->graph, description->dims[i], &is_constant));
  node->is_constant = is_constant;
  node->fingerprint = is_constant ? hash : 0;
}

Node *node_intern(const Node *draft) {
  Graph *graph = draft->graph;
  NodeKey description;
  describe(&description, draft);

  uint64_t short_key[MAX_WORDS + 2 * MAX_DIMS + FEW_INPUTS], *key = short_key;
  if (draft->input_count > FEW_INPUTS) key = NEW(graph->node_arena, uint64_t, COUNT_OF(short_key) + draft->input_count);
  size_t length = 0;
  for (int i = 0; i < description.word_count; i++) key[length++] = description.words[i];
  for (int i = 0; i < description.dim_count; i++) {
    key[length++] = (uint64_t)description.dims[i].constant;
    key[length++] = (uintptr_t)description.dims[i].sum;
  }
  for (int i = 0; i < draft->input_count; i++) key[length++] = (uint64_t)draft->inputs[i]->id;

  Node *node = table_get(&graph->interned, key, length * sizeof *key);
  if (node) return node;
  if (graph->node_count == MAX_PRIMITIVES)
    fail(ERROR_UNSUPPORTED, "the model needs more than %d primitives", MAX_PRIMITIVES);
  node = arena_copy(graph->node_arena, draft, sizeof *draft);
  node->id = graph->node_count++;
  node->origin = graph->origin;
  if (draft->input_count)
    node->inputs = arena_copy(graph->node_arena, draft->inputs, (size_t)draft->input_count * sizeof(Node *));
  node->region = find_region(node);
  node->exact_type = find_exact_type(node);
  take_fingerprint(node, &description);
  table_put(graph->node_arena, &graph->interned, key, length * sizeof *key, node);
  return node;
}
