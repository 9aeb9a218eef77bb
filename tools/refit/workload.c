// Builds the graph of a workload, and plans it as a session would.
#include "workload.h"

#include <stdlib.h>
#include <string.h>

#include "graph/build.h"
#include "passes/passes.h"

enum { MAX_NUMBERS = 8, MAX_NUMBER = 1 << 20, QUANT_BLOCK = 128, FLUSH_ROW = 4096 };
enum { EPILOGUE_RELU = 1, EPILOGUE_RESIDUAL, EPILOGUE_GELU };
enum { MASK_CAUSAL = 1, MASK_BIAS, BIAS_HEADS = 12 };

// A candidate is ruled out if its predicted time exceeds the best one's by this factor and by this many nanoseconds.
static const double HOPELESS_FACTOR = 2, HOPELESS_NS = 2000;

typedef struct Operation {
  Graph *graph;
  DType type;
  Dim numbers[MAX_NUMBERS];
} Operation;

// Planning reads only float32 weights, for their spread. The pages of the others are never touched.
static Node *weight(const Operation *op, DType type, Shape shape) {
  void *data = heap_allocate((size_t)shape_count(&shape).constant * (size_t)dtype_size(type));
  arena_defer(op->graph->arena, heap_free, data);
  for (int64_t i = 0; type == DT_F32 && i < shape_count(&shape).constant; i++) ((float *)data)[i] = 1;
  return g_named_constant(op->graph, type, shape, data, (uint64_t)op->graph->node_count + 1);
}

static Node *with_epilogue(const Operation *op, Node *y, Dim epilogue) {
  y = g_add(y, weight(op, op->type, SHAPE(node_dim(y, -1))));
  if (dim_is(epilogue, EPILOGUE_RELU)) return g_with_number(MAP_MAX, y, 0);
  if (dim_is(epilogue, EPILOGUE_RESIDUAL)) return g_add(y, g_input(op->graph, op->type, y->shape));
  if (!dim_is(epilogue, EPILOGUE_GELU)) return y;
  Node *erf = g_unary(MAP_ERF, g_with_number(MAP_MUL, y, 0.7071067811865476));
  return g_mul(g_with_number(MAP_MUL, y, 0.5), g_with_number(MAP_ADD, erf, 1));
}

// `b` is [N, K].
static Node *linear(const Operation *op, Node *b) {
  Node *a = g_input(op->graph, op->type, SHAPE(op->numbers[0], op->numbers[2]));
  return with_epilogue(op, g_matmul(a, g_move_axis(b, 0, 1)), op->numbers[3]);
}

static Node *build_gemm(const Operation *op) {
  return linear(op, weight(op, op->type, SHAPE(op->numbers[1], op->numbers[2])));
}

static Node *build_gemm4(const Operation *op) {
  Dim n = op->numbers[1], k = op->numbers[2], blocks = dim_ceil_div(k, dim_const(QUANT_BLOCK));
  Node *values = g_with_number(MAP_AND, weight(op, DT_U8, SHAPE(n, blocks, dim_const(QUANT_BLOCK))), 15);
  Node *scales = g_cast(weight(op, op->type, SHAPE(n, blocks, dim_const(1))), DT_F32);
  Node *b = g_mul(g_with_number(MAP_SUB, g_cast(values, DT_F32), 8), scales);
  return linear(op, g_reshape(g_cast(b, op->type), SHAPE(n, k)));
}

static Node *grouped_conv(const Operation *op, int groups) {
  Dim side = op->numbers[1], channels = op->numbers[2], size = op->numbers[4];
  int stride = (int)MAX(op->numbers[5].constant, 1), pad = (int)size.constant / 2;
  Dim output = dim_ceil_div(side, dim_const(stride));
  ConvWindow window = {.rank = 2, .groups = groups, .stride = {stride, stride}, .dilation = {1, 1}, .pad = {pad, pad}};
  Node *x = g_input(op->graph, op->type, SHAPE(op->numbers[0], side, side, channels));
  Node *w = weight(op, op->type, SHAPE(op->numbers[3], size, size, dim_div(channels, dim_const(groups))));
  return with_epilogue(op, g_conv(x, w, window, (Dim[]){output, output}), op->numbers[6]);
}

static Node *build_conv(const Operation *op) { return grouped_conv(op, 1); }
static Node *build_grouped(const Operation *op) { return grouped_conv(op, (int)MAX(op->numbers[7].constant, 1)); }

static Node *build_attention(const Operation *op) {
  Dim queries = op->numbers[1], keys = op->numbers[2];
  bool has_bias = dim_is(op->numbers[4], MASK_BIAS);
  Dim heads = has_bias ? dim_const(BIAS_HEADS) : op->numbers[0];
  Dim batch = has_bias ? dim_ceil_div(op->numbers[0], heads) : dim_const(1);
  Node *qkv[3], *bias = has_bias ? weight(op, op->type, SHAPE(dim_const(1), heads, queries, keys)) : NULL;
  for (int i = 0; i < 3; i++)
    qkv[i] = g_input(op->graph, op->type, SHAPE(batch, heads, i ? keys : queries, op->numbers[3]));
  AttentionRule rule = {.scale = 0.125, .causal = dim_is(op->numbers[4], MASK_CAUSAL)};
  if (rule.causal) rule.causal_offset = dim_sub(keys, queries);
  return g_attention(qkv[0], qkv[1], qkv[2], bias, rule);
}

typedef struct OperationKind {
  const char *name;
  int number_count;
  Node *(*build)(const Operation *op);
} OperationKind;

static const OperationKind KINDS[] = {{"gemm ", 4, build_gemm},
                                      {"gemm4 ", 4, build_gemm4},
                                      {"conv ", 7, build_conv},
                                      {"grouped ", 8, build_grouped},
                                      {"attention ", 5, build_attention}};

static const OperationKind *parse(const char *line, Operation *op) {
  for (const OperationKind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
    if (strncmp(line, kind->name, strlen(kind->name)) != 0) continue;
    const char *at = line + strlen(kind->name);
    op->type = !strncmp(at, "f16 ", 4) ? DT_F16 : DT_F32;
    if (op->type == DT_F32 && strncmp(at, "f32 ", 4) != 0) break;
    at += 3;
    int count = 0;
    for (char *end; count < kind->number_count; count++, at = end) {
      long number = strtol(at, &end, 10);
      if (end == at || number < 0 || number > MAX_NUMBER) break;
      op->numbers[count] = dim_const(number);
    }
    if (count == kind->number_count && !*at) return kind;
  }
  fail(ERROR_ARGUMENT, "'%s' is not a workload; tools/refit/workload.h gives the forms", line);
}

Workload workload_create(Arena *arena, const Target *target, const char *line, int copies, int64_t flush_bytes) {
  Graph *graph = graph_create(arena);
  Operation op = {.graph = graph};
  const OperationKind *kind = parse(line, &op);
  if (flush_bytes) {
    Shape shape = SHAPE(dim_const(ceil_div(flush_bytes / 4, FLUSH_ROW)), dim_const(FLUSH_ROW));
    Node *sums = g_reduce(MAP_ADD, g_input(graph, DT_F32, shape), 1U << 1);
    LIST_PUSH(arena, &graph->outputs, sums);
  }
  for (int i = 0; i < copies; i++) {
    Node *result = kind->build(&op);
    LIST_PUSH(arena, &graph->outputs, result);
  }
  passes_run(graph, target, PRECISION_FP32, true);
  Workload workload = {.plan = plan_create(graph, target, PRECISION_FP32, true, (KernelOptions){0})};
  int found = 0;
  for (int i = 0; i < workload.plan->steps.count; i++) {
    if (!step_has_tiles(workload.plan->steps.items[i])) continue;
    if (found < copies) workload.steps[found] = i;
    found++;
  }
  // The passes make a reduction of a very small GEMM, and two GEMMs of an attention that no kernel takes.
  if (found == copies) workload.ranking = kernels_rank_tiles(workload.plan, workload.steps[0]);
  return workload;
}

int workload_sample_ranks(const Workload *workload, const char *line, int ranks[MAX_SAMPLED_TILES]) {
  const TileRanking *ranking = &workload->ranking;
  int count = MIN(ranking->count, MAX_SAMPLED_TILES), favourites = count / 2, hopeful = count;
  while (hopeful < ranking->count && ranking->nanoseconds(ranking->search, hopeful) <
                                         HOPELESS_FACTOR * ranking->nanoseconds(ranking->search, 0) + HOPELESS_NS)
    hopeful++;
  for (int i = 0; i < favourites; i++) ranks[i] = i;
  // The other hopeful ranks are cut into equal ranges, and a hash of the line picks one from each.
  for (int i = 0, others = count - favourites; i < others; i++) {
    int first = (hopeful - favourites) * i / others, end = (hopeful - favourites) * (i + 1) / others;
    uint64_t hash = hash_bytes((uint64_t)i, line, strlen(line));
    ranks[favourites + i] = favourites + first + (int)(hash % (uint64_t)(end - first));
  }
  return count;
}
