// The stand-in driver's modules, graphs and tensor maps. A launch is checked against the PTX that it would run.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake.h"

enum { MAX_NODES = 1024, MAX_BUFFERS = 64, DEFAULT_SHARED_BYTES = 48 << 10 };

struct CUlinkState_st {
  char *ptx;
};

struct CUfunc_st {
  int shared_limit;
  char ptx[];
};

struct CUgraphNode_st {
  CudaFunction function;
  CudaGraph body; // of a conditional node, which has no function
  bool repeats;
  int buffer_count;
  void *buffers[MAX_BUFFERS];
};

struct CUgraph_st {
  int count;
  struct CUgraphNode_st nodes[MAX_NODES];
};

struct CUgraphExec_st {
  CudaGraph source;
  struct CUgraph_st graph;
};

static bool rejects(const char *ptx) {
  return fake.rejects_ptx || (fake.rejected_text && strstr(ptx, fake.rejected_text));
}

CudaResult cuLinkCreate_v2(unsigned count, CudaEnum *options, void **values, CudaLinker *linker) {
  ENTER(FALLIBLE);
  NEED(!count || (options && values));
  *linker = fake_create(LINKER, sizeof **linker);
  return 0;
}

CudaResult cuLinkAddData_v2(CudaLinker linker, CudaEnum type, void *data, size_t size, const char *name, unsigned count,
                            CudaEnum *options, void **values) {
  ENTER(FALLIBLE);
  NEED(fake_holds(LINKER, linker, 1) && !linker->ptx && type == CUDA_INPUT_PTX && size == strlen(data) + 1);
  NEED(name && (!count || (options && values)));
  NEED(!strstr(data, "setmaxnreg"));
  if (rejects(data)) return INVALID_PTX;
  linker->ptx = memcpy(fake_create(LINKER, size), data, size);
  return 0;
}

CudaResult cuLinkComplete(CudaLinker linker, void **binary, size_t *size) {
  ENTER(FALLIBLE);
  NEED(fake_holds(LINKER, linker, 1) && linker->ptx);
  *binary = linker->ptx;
  *size = strlen(linker->ptx) + 1;
  return 0;
}

CudaResult cuLinkDestroy(CudaLinker linker) {
  ENTER(TEARDOWN);
  NEED(fake_holds(LINKER, linker, 1));
  if (linker->ptx) fake_destroy(LINKER, linker->ptx, __func__);
  return fake_destroy(LINKER, linker, __func__);
}

static long number_after(const char *text, const char *words) {
  const char *found = strstr(text, words);
  return found ? strtol(found + strlen(words), NULL, 10) : 0;
}

CudaResult cuModuleLoadDataEx(CudaModule *module, const void *image, unsigned count, CudaEnum *options, void **values) {
  ENTER(FALLIBLE);
  NEED(!count || (count == 2 && options[0] == CUDA_ERROR_LOG && options[1] == CUDA_ERROR_LOG_BYTES));
  if (rejects(image) && count) snprintf(values[0], (uintptr_t)values[1], "line 1: the stand-in rejects this");
  if (rejects(image)) return INVALID_PTX;
  NEED(strstr(image, ".version ") && number_after(image, ".target sm_") <= fake.architecture);
  size_t size = strlen(image) + 1;
  CudaFunction function = fake_create(MODULE, sizeof *function + size);
  function->shared_limit = DEFAULT_SHARED_BYTES;
  memcpy(function->ptx, image, size);
  *module = (CudaModule)function;
  return 0;
}

CudaResult cuModuleGetFunction(CudaFunction *function, CudaModule module, const char *name) {
  ENTER(FALLIBLE);
  NEED(fake_holds(MODULE, module, 1));
  char heading[256];
  snprintf(heading, sizeof heading, ".entry %s(", name);
  *function = (CudaFunction)module;
  NEED(strstr((*function)->ptx, heading));
  return 0;
}

CudaResult cuModuleUnload(CudaModule module) {
  ENTER(TEARDOWN);
  return fake_destroy(MODULE, module, __func__);
}

CudaResult cuFuncGetAttribute(int *value, CudaEnum attribute, CudaFunction function) {
  ENTER(FALLIBLE);
  NEED(fake_holds(MODULE, function, 1) && attribute == CUDA_FUNCTION_LOCAL_BYTES);
  const char *word = getenv("FAKE_CUDA_SPILLS"); // a kernel whose PTX has it spills, however it is assembled
  *value =
      (word && strstr(function->ptx, word)) || (fake.spills && !strstr(function->ptx, ".minnctapersm 1\n")) ? 8 : 0;
  return 0;
}

CudaResult cuFuncSetAttribute(CudaFunction function, CudaEnum attribute, int value) {
  ENTER(FALLIBLE);
  NEED(fake_holds(MODULE, function, 1));
  if (attribute == CUDA_FUNCTION_SHARED_BYTES) function->shared_limit = value;
  return 0;
}

static CudaResult read_call(CudaNode node, const CudaKernelCall *call) {
  NEED(fake_holds(MODULE, call->function, 1) && !call->extra);
  const char *ptx = call->function->ptx;
  long cluster = number_after(ptx, ".reqnctapercluster ");
  NEED(call->group[0] == number_after(ptx, ".reqntid ") && call->group[1] == 1 && call->group[2] == 1);
  NEED(call->grid[0] && call->grid[1] - 1 < 65535 && call->grid[2] - 1 < 65535);
  NEED(!cluster || call->grid[0] % cluster == 0);
  NEED(call->shared_bytes <= (unsigned)call->function->shared_limit);
  node->function = call->function;
  node->buffer_count = 0;
  void **argument = call->arguments;
  for (const char *line = ptx; (line = strstr(line + 1, "\n  .param ")); argument++) {
    NEED(*argument && node->buffer_count < MAX_BUFFERS);
    bool is_map = line == strstr(line, "\n  .param .align"), is_buffer = line == strstr(line, "\n  .param .b64 buffer");
    if (is_map || is_buffer) memcpy(&node->buffers[node->buffer_count++], *argument, sizeof(void *));
  }
  return 0;
}

static CudaResult launch(CudaNode node);

// A body runs once. That of a loop ends with the test, whose last buffer is the status.
static CudaResult launch_body(CudaNode node) {
  CudaGraph body = node->body;
  NEED(body->count);
  for (int i = 0; i < body->count; i++)
    if (launch(&body->nodes[i])) return INVALID_VALUE;
  CudaNode test = &body->nodes[body->count - 1];
  NEED(!node->repeats || (test->function && strstr(test->function->ptx, "cudaGraphSetConditional")));
  if (node->repeats && fake.loops_forever) fake.cancel_word = (uint32_t *)test->buffers[test->buffer_count - 1] + 1;
  return 0;
}

static CudaResult launch(CudaNode node) {
  if (node->body) return launch_body(node);
  NEED(fake_holds(MODULE, node->function, 1));
  for (int i = 0; i < node->buffer_count; i++) {
    void *buffer = node->buffers[i];
    bool is_status = fake_holds(MAPPED_MEMORY, buffer, sizeof fake.status);
    NEED((is_status || !buffer || fake_holds(DEVICE_MEMORY, buffer, 0)) && (uintptr_t)buffer % 16 == 0);
    if (is_status && fake.status) memcpy(buffer, &fake.status, sizeof fake.status);
  }
  return 0;
}

CudaResult cuLaunchKernel(CudaFunction function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                          unsigned depth, unsigned shared_bytes, CudaStream stream, void **arguments, void **extra) {
  ENTER(FALLIBLE);
  NEED(fake_holds(STREAM, stream, 1));
  struct CUgraphNode_st node = {0};
  CudaKernelCall call = {function, {x, y, z}, {width, height, depth}, shared_bytes, arguments, extra, NULL, NULL};
  return read_call(&node, &call) ? INVALID_VALUE : launch(&node);
}

CudaResult cuLaunchCooperativeKernel(CudaFunction function, unsigned x, unsigned y, unsigned z, unsigned width,
                                     unsigned height, unsigned depth, unsigned shared_bytes, CudaStream stream,
                                     void **arguments) {
  return cuLaunchKernel(function, x, y, z, width, height, depth, shared_bytes, stream, arguments, NULL);
}

CudaResult cuGraphKernelNodeSetAttribute(CudaNode node, CudaEnum attribute, const CudaNodeAttribute *value) {
  ENTER(FALLIBLE);
  NEED(node && attribute == CUDA_NODE_IS_COOPERATIVE && value->is_cooperative == 1);
  return 0;
}

CudaResult cuLaunchKernelEx(const CudaLaunchConfig *config, CudaFunction function, void **arguments, void **extra) {
  ENTER(FALLIBLE);
  NEED(fake_holds(STREAM, config->stream, 1) && config->attribute_count == 1 &&
       config->attributes->id == CUDA_LAUNCH_STARTS_EARLY);
  struct CUgraphNode_st node = {0};
  CudaKernelCall call = {
      .function = function, .shared_bytes = config->shared_bytes, .arguments = arguments, .extra = extra};
  memcpy(call.grid, config->grid, sizeof call.grid);
  memcpy(call.group, config->group, sizeof call.group);
  return read_call(&node, &call) ? INVALID_VALUE : launch(&node);
}

CudaResult cuGraphCreate(CudaGraph *graph, unsigned flags) {
  ENTER(FALLIBLE);
  NEED(!flags);
  *graph = fake_create(GRAPH, sizeof **graph);
  return 0;
}

CudaResult cuGraphAddKernelNode_v2(CudaNode *node, CudaGraph graph, const CudaNode *after, size_t count,
                                   const CudaKernelCall *call) {
  ENTER(FALLIBLE);
  NEED(fake_holds(GRAPH, graph, 1) && graph->count < MAX_NODES);
  *node = &graph->nodes[graph->count++];
  for (size_t i = 0; i < count; i++) NEED(after[i] >= graph->nodes && after[i] < *node);
  fake.plain_edges += (int)count;
  return read_call(*node, call);
}

CudaResult cuGraphAddDependencies_v2(CudaGraph graph, const CudaNode *from, const CudaNode *to, const CudaEdge *edge,
                                     size_t count) {
  ENTER(FALLIBLE);
  static const CudaEdge programmatic = {.from_port = CUDA_PORT_PROGRAMMATIC, .type = CUDA_EDGE_PROGRAMMATIC};
  NEED(fake_holds(GRAPH, graph, 1) && count == 1 && *from >= graph->nodes && *from < *to);
  NEED(!memcmp(edge, &programmatic, sizeof *edge) && strstr((*to)->function->ptx, "griddepcontrol.wait"));
  fake.programmatic_edges++;
  return 0;
}

CudaResult cuGraphConditionalHandleCreate(uint64_t *handle, CudaGraph graph, CudaContext context, unsigned value,
                                          unsigned flags) {
  ENTER(FALLIBLE);
  NEED(fake_holds(GRAPH, graph, 1) && context && !value && !flags);
  *handle = (uintptr_t)graph;
  return 0;
}

CudaResult cuGraphAddNode_v2(CudaNode *node, CudaGraph graph, const CudaNode *after, const CudaEdge *edges,
                             size_t count, CudaConditionalNode *settings) {
  ENTER(FALLIBLE);
  NEED(fake_holds(GRAPH, graph, 1) && graph->count < MAX_NODES && !edges && settings->handle == (uintptr_t)graph);
  NEED(settings->node_type == CUDA_NODE_CONDITIONAL && settings->body_count == 1);
  NEED(count == 1 && *after + 1 == &graph->nodes[graph->count]);
  *node = &graph->nodes[graph->count++];
  (*node)->body = fake_create(GRAPH, sizeof *graph);
  (*node)->repeats = settings->type == CUDA_CONDITION_WHILE;
  settings->bodies = &(*node)->body;
  return 0;
}

static bool lies_in_a_body(CudaGraph graph, CudaNode node) {
  for (int i = 0; i < graph->count; i++) {
    CudaGraph body = graph->nodes[i].body;
    if (body && ((uintptr_t)node - (uintptr_t)body < sizeof *body || lies_in_a_body(body, node))) return true;
  }
  return false;
}

CudaResult cuGraphInstantiateWithFlags(CudaExecutable *executable, CudaGraph graph, unsigned long long flags) {
  ENTER(FALLIBLE);
  NEED(fake_holds(GRAPH, graph, 1) && !flags);
  *executable = fake_create(EXECUTABLE, sizeof **executable);
  (*executable)->source = graph;
  (*executable)->graph = *graph;
  return 0;
}

CudaResult cuGraphExecKernelNodeSetParams_v2(CudaExecutable executable, CudaNode node, const CudaKernelCall *call) {
  ENTER(FALLIBLE);
  NEED(fake_holds(EXECUTABLE, executable, 1) && fake_holds(GRAPH, executable->source, 1));
  if (lies_in_a_body(executable->source, node)) return read_call(node, call);
  ptrdiff_t index = node - executable->source->nodes;
  NEED(index >= 0 && index < executable->graph.count && node->function == call->function);
  return read_call(&executable->graph.nodes[index], call);
}

CudaResult cuGraphUpload(CudaExecutable executable, CudaStream stream) {
  ENTER(FALLIBLE);
  NEED(fake_holds(EXECUTABLE, executable, 1) && fake_holds(STREAM, stream, 1));
  return 0;
}

CudaResult cuGraphLaunch(CudaExecutable executable, CudaStream stream) {
  ENTER(FALLIBLE);
  NEED(fake_holds(EXECUTABLE, executable, 1) && fake_holds(STREAM, stream, 1));
  for (int i = 0; i < executable->graph.count; i++)
    if (launch(&executable->graph.nodes[i])) return INVALID_VALUE;
  return 0;
}

CudaResult cuGraphExecDestroy(CudaExecutable executable) {
  ENTER(TEARDOWN);
  return fake_destroy(EXECUTABLE, executable, __func__);
}

static CudaResult destroy_graph(CudaGraph graph) {
  NEED(fake_holds(GRAPH, graph, 1));
  for (int i = 0; i < graph->count; i++)
    if (graph->nodes[i].body) destroy_graph(graph->nodes[i].body);
  return fake_destroy(GRAPH, graph, __func__);
}

CudaResult cuGraphDestroy(CudaGraph graph) {
  ENTER(TEARDOWN);
  return destroy_graph(graph);
}

typedef struct MapRequest {
  CudaEnum type;
  uint32_t rank, row;
  void *start;
  const uint64_t *sizes, *strides;
  const uint32_t *steps;
  CudaEnum interleave, swizzle, promotion, fill;
} MapRequest;

// The rules are those that cuda.h states. The encoded map starts with the tensor's address.
static CudaResult encode(CudaTensorMap *map, MapRequest request) {
  uint32_t element_bytes = request.type == CUDA_MAP_64_BITS ? 8
                           : request.type == CUDA_MAP_TF32  ? 4
                                                            : 1U << request.type,
           row_bytes = request.row * element_bytes;
  NEED((uintptr_t)map % 64 == 0 && (uintptr_t)request.start % 16 == 0 && request.rank - 1 < 5);
  NEED(!request.interleave && !request.fill && request.promotion <= CUDA_MAP_PROMOTE_128 + 1);
  NEED(request.row - 1 < 256 && row_bytes % 16 == 0 && (!request.swizzle || row_bytes <= 16U << request.swizzle));
  uint64_t span = request.sizes[0] * element_bytes;
  for (uint32_t axis = 0; axis < request.rank; axis++) {
    NEED(request.sizes[axis] - 1 < 1ULL << 32 && request.steps[axis] - 1 < 8);
    if (!axis) continue;
    NEED(request.strides[axis - 1] % 16 == 0 && request.strides[axis - 1] < 1ULL << 40);
    span += (request.sizes[axis] - 1) * request.strides[axis - 1];
  }
  NEED(fake_holds(DEVICE_MEMORY, request.start, span));
  *map = (CudaTensorMap){{(uintptr_t)request.start}};
  return 0;
}

CudaResult cuTensorMapEncodeTiled(CudaTensorMap *map, CudaEnum type, uint32_t rank, void *start, const uint64_t *sizes,
                                  const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                                  CudaEnum interleave, CudaEnum swizzle, CudaEnum promotion, CudaEnum fill) {
  ENTER(FALLIBLE);
  for (uint32_t axis = 0; axis < rank; axis++) NEED(box[axis] - 1 < 256);
  return encode(map,
                (MapRequest){type, rank, box[0], start, sizes, strides, steps, interleave, swizzle, promotion, fill});
}

CudaResult cuTensorMapEncodeIm2col(CudaTensorMap *map, CudaEnum type, uint32_t rank, void *start, const uint64_t *sizes,
                                   const uint64_t *strides, const int *lower, const int *upper, uint32_t channels,
                                   uint32_t pixels, const uint32_t *steps, CudaEnum interleave, CudaEnum swizzle,
                                   CudaEnum promotion, CudaEnum fill) {
  ENTER(FALLIBLE);
  NEED(rank >= 3 && rank <= 5 && pixels - 1 < 1024);
  int reach = 1 << (16 / (rank - 2) - 1);
  for (uint32_t axis = 0; axis < rank - 2; axis++) {
    NEED(lower[axis] >= -reach && lower[axis] < reach && upper[axis] >= -reach && upper[axis] < reach);
    NEED((int64_t)sizes[axis + 1] + upper[axis] > lower[axis]);
  }
  return encode(map,
                (MapRequest){type, rank, channels, start, sizes, strides, steps, interleave, swizzle, promotion, fill});
}

// What the stand-in compiles must not reach the user's cache, and it cannot load what a real driver's library compiles.
__attribute__((constructor)) static void keep_to_itself(void) {
  setenv("TERCEL_CACHE_DIR", "off", 0);
  setenv("TERCEL_CUDA_ASSEMBLER", "off", 0);
}
