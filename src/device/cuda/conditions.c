// A region becomes a conditional node. A kernel of one thread decides whether its body runs:
//
//   ... -> test -> WHILE [ body ... -> test ] -> ...          ... -> test -> IF [ body ... ] -> ...
//
// Every few trips the test also reads a word of host memory, by which the host ends the loops of a cancelled run.
#include "device/cuda/conditions.h"

enum { CONDITIONS_DRIVER_VERSION = 12040, POLL_NS = 50000 };
enum { CANCEL_WORD = 1, CONDITION_WORD }; // after a status word

bool cuda_wants_conditions(const CudaDevice *device, const Plan *plan) {
  const CudaDriver *driver = &device->driver;
  return driver->version >= CONDITIONS_DRIVER_VERSION && driver->cuGraphConditionalHandleCreate &&
         driver->cuGraphAddNode && plan_has_conditions(plan);
}

// The kernel IR has no calls, and the driver supplies cudaGraphSetConditional as it loads the module.
void cuda_print_loop_test(Text *ptx, const Target *target) {
  text_printf(ptx, ".version 8.0\n.target sm_%d\n.address_size 64\n", MIN(target->architecture, 90) / 10 * 10);
  text_printf(ptx,
              ".extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);\n"
              ".visible .entry " LOOP_TEST_NAME "(\n"
              "  .param .b64 buffer_counter,\n"
              "  .param .b64 buffer_condition,\n"
              "  .param .b64 buffer_status,\n"
              "  .param .b64 most_trips,\n"
              "  .param .b64 node_handle\n"
              ") .reqntid 1 {\n"
              "  .reg .b64 counter, condition, status, most, handle, trips;\n"
              "  .reg .b32 word, holds, cancelled;\n"
              "  .reg .pred reads, goes;\n"
              "  ld.param.b64 counter, [buffer_counter];\n"
              "  ld.param.b64 condition, [buffer_condition];\n"
              "  ld.param.b64 status, [buffer_status];\n"
              "  ld.param.b64 most, [most_trips];\n"
              "  ld.param.b64 handle, [node_handle];\n"
              "  ld.volatile.global.u32 word, [counter];\n"
              "  mov.b32 holds, 1;\n"
              "  setp.ne.u64 reads, condition, 0;\n"
              "  @reads ld.volatile.global.u8 holds, [condition];\n"
              "  cvt.u64.u32 trips, word;\n"
              "  and.b32 word, word, 7;\n"
              "  setp.eq.u32 reads, word, 7;\n"
              "  mov.b32 cancelled, 0;\n"
              "  @reads ld.volatile.global.u32 cancelled, [status+%d];\n"
              "  setp.lt.s64 goes, trips, most;\n"
              "  setp.ne.and.u32 goes, holds, 0, goes;\n"
              "  setp.eq.and.u32 goes, cancelled, 0, goes;\n"
              "  selp.b32 word, 1, 0, goes;\n"
              "  {\n"
              "    .param .b64 first;\n"
              "    .param .b32 second;\n"
              "    st.param.b64 [first], handle;\n"
              "    st.param.b32 [second], word;\n"
              "    call.uni cudaGraphSetConditional, (first, second);\n"
              "  }\n"
              "  ret;\n"
              "}\n",
              CANCEL_WORD * (int)sizeof(uint32_t));
}

enum { TEST_COUNTER, TEST_CONDITION, TEST_STATUS, TEST_MOST_TRIPS, TEST_HANDLE, TEST_ARGUMENTS };

struct LoopTest {
  const LoopControl *control;
  CudaNode node;
  uint64_t values[TEST_ARGUMENTS];
  void *arguments[TEST_ARGUMENTS];
};

// Returns whether any argument has changed.
static bool bind_test(const CudaConditions *conditions, LoopTest *test) {
  const LoopControl *control = test->control;
  const uint64_t values[] = {[TEST_COUNTER] = cuda_address(conditions->buffers[control->counter->id]),
                             [TEST_CONDITION] =
                                 control->condition ? cuda_address(conditions->buffers[control->condition->id]) : 0,
                             [TEST_STATUS] = cuda_address(conditions->status->memory),
                             [TEST_MOST_TRIPS] = (uint64_t)schedule_most_trips(conditions->schedule, control->region)};
  bool has_changed = false;
  for (int i = 0; i < COUNT_OF(values); i++) {
    has_changed |= test->values[i] != values[i];
    test->values[i] = values[i];
  }
  return has_changed;
}

static CudaKernelCall test_call(const CudaConditions *conditions, LoopTest *test) {
  return (CudaKernelCall){.function = conditions->program->loop_test.function,
                          .grid = {1, 1, 1},
                          .group = {1, 1, 1},
                          .arguments = test->arguments};
}

// The end of a line of nodes, in a graph or in the body of a conditional node.
typedef struct Chain {
  CudaGraph graph;
  CudaNode last;
} Chain;

static void add_test(CudaConditions *conditions, Chain *chain, const LoopRegion *region, uint64_t handle) {
  const CudaDevice *device = conditions->queue->device;
  LoopTest *test = NEW(conditions->arena, LoopTest, 1);
  LIST_PUSH(conditions->arena, &conditions->tests, test);
  test->control = plan_loop_control(conditions->program->plan, region);
  test->values[TEST_HANDLE] = handle;
  for (int i = 0; i < TEST_ARGUMENTS; i++) test->arguments[i] = &test->values[i];
  bind_test(conditions, test);
  CudaKernelCall call = test_call(conditions, test);
  CUDA_CALL(device, cuGraphAddKernelNode, &test->node, chain->graph, chain->last ? &chain->last : NULL,
            chain->last != NULL, &call);
  chain->last = test->node;
}

static void add_trip(CudaConditions *conditions, Chain *chain, const LoopRegion *region, int block);

static void add_region(CudaConditions *conditions, Chain *chain, const LoopRegion *region, int block) {
  const CudaDevice *device = conditions->queue->device;
  bool repeats = !dim_is(region->trips, 1);
  CudaConditionalNode node = {.node_type = CUDA_NODE_CONDITIONAL,
                              .type = repeats ? CUDA_CONDITION_WHILE : CUDA_CONDITION_IF,
                              .body_count = 1,
                              .context = device->context};
  CUDA_CALL(device, cuGraphConditionalHandleCreate, &node.handle, chain->graph, device->context, 0, 0);
  add_test(conditions, chain, region, node.handle);
  CudaNode test = chain->last;
  CUDA_CALL(device, cuGraphAddNode, &chain->last, chain->graph, &test, NULL, 1, &node);
  Chain body = {.graph = node.bodies[0]};
  add_trip(conditions, &body, region, block);
  if (repeats) add_test(conditions, &body, region, node.handle);
  conditions->has_loops |= repeats;
}

static void add_trip(CudaConditions *conditions, Chain *chain, const LoopRegion *region, int block) {
  const BasicBlocks *blocks = &conditions->schedule->blocks;
  while (block < blocks->count && region_contains(region, blocks->items[block].region)) {
    int first = block;
    if (blocks->items[block].region != region) {
      add_region(conditions, chain, schedule_inner_region(conditions->schedule, region, first, &block), first);
      continue;
    }
    chain->last = conditions->add_block(conditions->context, chain->graph, chain->last, block++);
  }
}

void cuda_conditions_record(CudaConditions *conditions, CudaGraph graph) {
  conditions->lock = os_mutex_create(conditions->arena);
  conditions->never = os_condition_create(conditions->arena);
  add_trip(conditions, &(Chain){.graph = graph}, NULL, 0);
}

void cuda_conditions_rebind(const CudaConditions *conditions, CudaExecutable executable) {
  for (int i = 0; i < conditions->tests.count; i++) {
    LoopTest *test = conditions->tests.items[i];
    if (!bind_test(conditions, test)) continue;
    CudaKernelCall call = test_call(conditions, test);
    CUDA_CALL(conditions->queue->device, cuGraphExecKernelNodeSetParams, executable, test->node, &call);
  }
}

static void listen_until_done(void *context) {
  const CudaConditions *conditions = context;
  const CudaQueue *queue = conditions->queue;
  CudaResult result;
  while ((result = CUDA_TRY(queue->device, cuStreamQuery, queue->stream)) == CUDA_NOT_READY) {
    progress_report(conditions->schedule->progress, "loop", 0, 0);
    if (queue->style.wait != WAIT_SLEEP) continue;
    os_lock(conditions->lock);
    os_wait_at_most(conditions->never, conditions->lock, POLL_NS);
    os_unlock(conditions->lock);
  }
  cuda_check(&queue->device->driver, result, "cuStreamQuery", NULL);
}

void cuda_conditions_launch(const CudaConditions *conditions, CudaExecutable executable) {
  const CudaQueue *queue = conditions->queue;
  conditions->status->word[CANCEL_WORD] = 0;
  CUDA_CALL(queue->device, cuGraphLaunch, executable, queue->stream);
  Error error;
  if (!conditions->has_loops || try_call(listen_until_done, (void *)conditions, &error)) return;
  conditions->status->word[CANCEL_WORD] = 1;
  CUDA_RELEASE(queue->device, cuStreamSynchronize, queue->stream);
  rethrow(&error);
}

bool cuda_condition_holds(const CudaConditions *conditions, const LoopRegion *region) {
  const CudaQueue *queue = conditions->queue;
  const Buffer *condition = plan_loop_control(conditions->program->plan, region)->condition;
  volatile uint32_t *word = &conditions->status->word[CONDITION_WORD];
  *word = 0;
  CUDA_CALL(queue->device, cuMemcpyDtoHAsync, (void *)word, cuda_address(conditions->buffers[condition->id]), 1,
            queue->stream);
  CUDA_CALL(queue->device, cuStreamSynchronize, queue->stream);
  return *word;
}
