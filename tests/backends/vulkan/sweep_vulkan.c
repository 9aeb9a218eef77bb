// Stands between Tercel and a real Vulkan driver. It fails each call in turn, or loses the device there, and counts the
// objects that have been made. It also imitates traits of other drivers.
#include "../../unit/rigs/sweep_rig.h"
#include "device/vulkan/device.h"
#include "device/vulkan/provider.h"
#include "emit/spirv/codes.h"

// Every argument is an integer or a pointer, so one signature passes them all on.
typedef uint64_t Word;
typedef Word (*Call)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
typedef OsFunction (*FindFunction)(Handle instance, const char *name);

typedef struct Relay {
  const char *name, *result;
  Call stand_in, real;
} Relay;

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static FindFunction real_find;
static int instances;

// The device that is lost at some submission or wait. Its next waits time out before one reports the loss.
static struct {
  bool is_doomed, is_lost;
  int timeouts;
  Word device, queue;
  Call await_idle;
} victim;

static bool meets_loss(const char *name, Word object) {
  if (!strcmp(name, "vkQueueSubmit") && victim.is_doomed && !victim.is_lost) victim.queue = object;
  if (!strcmp(name, "vkCreateSemaphore") && victim.is_doomed && !victim.is_lost) victim.device = object;
  if (strcmp(name, "vkQueueSubmit") != 0 && strcmp(name, "vkWaitSemaphores") != 0) return false;
  if (victim.is_lost) return object == victim.device || object == victim.queue;
  if (!victim.is_doomed || !is_due(FAULT_DRIVER)) return false;
  victim.await_idle(victim.device, 0, 0, 0, 0, 0, 0, 0, 0, 0); // a lost device touches nothing more
  return victim.is_lost = true;
}

// Traits of other drivers, laid over the real one.
static struct Imitation {
  uint32_t driver_id;
  bool has_small_local_heap; // and is integrated
  bool ties_float_modes;     // and cannot round float32 to the nearest
  bool drops_dispatches;
  int refusals;                        // of the next pipelines
  bool refuses_matrices, has_matrices; // the latter is of the last shader module
  int submissions, dispatches, barriers;
  int lost_dispatch; // its number, from 1 on
} imitation;

enum { SMALL_HEAP_BYTES = 1 << 20 };

static void *at(Word word) { return (void *)(uintptr_t)word; } // NOLINT(performance-no-int-to-ptr)

static bool has_matrices(const VulkanShaderModuleCreateInfo *module) {
  for (size_t i = 0; i < module->codeSize / 4; i++)
    if (module->pCode[i] == (7U << 16 | OP_TYPE_COOPERATIVE_MATRIX_KHR)) return true;
  return false;
}

static void alter_answer(const char *name, const Word *w) {
  if (!strcmp(name, "vkGetPhysicalDeviceProperties") && imitation.has_small_local_heap)
    ((VulkanPhysicalDeviceProperties *)at(w[1]))->deviceType = VULKAN_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  if (!strcmp(name, "vkGetPhysicalDeviceMemoryProperties") && imitation.has_small_local_heap) {
    VulkanPhysicalDeviceMemoryProperties *memory = at(w[1]);
    memory->memoryTypeCount = memory->memoryHeapCount = 2;
    memory->memoryHeaps[0].flags = 0;
    memory->memoryTypes[0].propertyFlags &= ~(uint32_t)VULKAN_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    memory->memoryHeaps[1] = (VulkanMemoryHeap){SMALL_HEAP_BYTES, VULKAN_MEMORY_HEAP_DEVICE_LOCAL_BIT};
    memory->memoryTypes[1] = (VulkanMemoryType){VULKAN_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 1};
  }
  if (!strcmp(name, "vkGetBufferMemoryRequirements") && imitation.has_small_local_heap)
    ((VulkanMemoryRequirements *)at(w[2]))->memoryTypeBits = 3;
  if (strcmp(name, "vkGetPhysicalDeviceProperties2") != 0) return;
  for (VulkanPhysicalDeviceProperties2 *link = at(w[1]); link; link = link->pNext) {
    if (link->sType == VulkanTypeOfPhysicalDeviceDriverProperties && imitation.driver_id)
      ((VulkanPhysicalDeviceDriverProperties *)link)->driverID = imitation.driver_id;
    if (link->sType != VulkanTypeOfPhysicalDeviceFloatControlsProperties || !imitation.ties_float_modes) continue;
    VulkanPhysicalDeviceFloatControlsProperties *floats = (void *)link;
    floats->roundingModeIndependence = VULKAN_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
    floats->shaderRoundingModeRTEFloat32 = false;
  }
}

static Word pass_on(const Relay *relay, const Word w[10]) {
  const char *name = relay->name;
  imitation.submissions += !strcmp(name, "vkQueueSubmit");
  imitation.dispatches += !strcmp(name, "vkCmdDispatch");
  imitation.barriers += !strcmp(name, "vkCmdPipelineBarrier");
  if (!strcmp(name, "vkCmdDispatch") && (imitation.drops_dispatches || imitation.dispatches == imitation.lost_dispatch))
    return 0;
  if (!strcmp(name, "vkCreateShaderModule") && imitation.refuses_matrices)
    imitation.has_matrices = has_matrices(at(w[1]));
  if (!strcmp(name, "vkCreateComputePipelines") &&
      (imitation.has_matrices || (imitation.refusals && imitation.refusals--)))
    return (Word)VULKAN_ERROR_INITIALIZATION_FAILED;
  if (meets_loss(name, w[0]))
    return w[0] == victim.device && victim.timeouts-- > 0 ? VULKAN_TIMEOUT : (Word)VULKAN_ERROR_DEVICE_LOST;
  bool is_spared = countdown < 1 && !strcmp(name, "vkWaitSemaphores"); // a wait is repeated until it succeeds
  bool fails = !strcmp(relay->result, "VulkanResult") && !is_spared && !victim.is_doomed && is_due(FAULT_DRIVER);
  if (fails && strcmp(name, "vkEndCommandBuffer") != 0)
    return (Word)VULKAN_ERROR_OUT_OF_HOST_MEMORY; // that always ends
  bool is_parent = !strcmp(name, "vkDestroyDevice");
  live_blocks += starts_with(name, "vkCreate") || !strcmp(name, "vkAllocateMemory");
  live_blocks -= (starts_with(name, "vkDestroy") || !strcmp(name, "vkFreeMemory")) && w[!is_parent];
  instances += !strcmp(name, "vkCreateInstance");
  Word result = relay->real(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9]);
  alter_answer(name, w);
  return fails ? (Word)VULKAN_ERROR_OUT_OF_HOST_MEMORY : result;
}

#define ALL_FUNCTIONS(X) X(vkCreateInstance, VulkanResult, void) VULKAN_FUNCTIONS(X)
#define DEFINE_RELAY(name, Result, ...)                                                                                \
  static Relay relay_##name;                                                                                           \
  static Word call_##name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j) {            \
    return pass_on(&relay_##name, (Word[]){a, b, c, d, e, f, g, h, i, j});                                             \
  }                                                                                                                    \
  static Relay relay_##name = {#name, #Result, call_##name, NULL};
#define LIST_RELAY(name, ...) &relay_##name,
ALL_FUNCTIONS(DEFINE_RELAY)

static OsFunction find_relay(Handle instance, const char *name) {
  static Relay *const RELAYS[] = {ALL_FUNCTIONS(LIST_RELAY)};
  OsFunction real = real_find(instance, name);
  if (instance) victim.await_idle = (Call)real_find(instance, "vkDeviceWaitIdle");
  for (int i = 0; real && i < COUNT_OF(RELAYS); i++) {
    if (strcmp(RELAYS[i]->name, name) != 0) continue;
    RELAYS[i]->real = (Call)real;
    return (OsFunction)RELAYS[i]->stand_in;
  }
  return real;
}

OsFunction __real_os_find_function(void *library, const char *name);

OsFunction __wrap_os_find_function(void *library, const char *name) {
  if (strcmp(name, "vkGetInstanceProcAddr") != 0) return __real_os_find_function(library, name);
  real_find = (FindFunction)__real_os_find_function(library, name);
  return (OsFunction)find_relay;
}

static void driver_calls(Arena *arena) { sweep_fault("vulkan", rotating_graph(arena, "n 4"), FAULT_DRIVER, 1); }
static void allocations(Arena *arena) { sweep("vulkan", rotating_graph(arena, "n 4")); }

static void lose_then_open_again(Arena *arena, void *trial) {
  Use use = {.arena = arena, .trial = trial}, again = use;
  Error error;
  victim.is_doomed = true;
  victim.timeouts = 3;
  arm(trial, false);
  bool succeeded = try_call(open_and_run, &use, &error);
  disarm(trial);
  EXPECT(succeeded == !victim.is_lost);
  if (succeeded) return;
  EXPECT(error.code == ERROR_DEVICE && strstr(error.message, "device is lost"));
  if (!use.session) victim.is_lost = false; // it is closed, and another may get its handle
  if (use.session) EXPECT(fails_with(open_and_run, &use, "device is lost"));
  open_and_run(&again);
}

static void device_loss(Arena *arena) {
  with_scratch_arena(open_once, "vulkan");
  swept_fault = FAULT_DRIVER;
  Trial trial = {.provider = "vulkan", .graph = rotating_graph(arena, "n 4"), .failing = 1, .has_failed = true};
  for (; trial.has_failed; trial.failing++) {
    long before = live_blocks;
    with_scratch_arena(lose_then_open_again, &trial);
    victim.is_doomed = victim.is_lost = false;
    EXPECT(live_blocks == before);
  }
  EXPECT(trial.failing > 5);
}

static void one_instance(Arena *arena) {
  (void)arena;
  swept_fault = FAULT_DRIVER;
  countdown = 1;
  EXPECT(instances || !vulkan_device_count()); // a failure is not kept
  countdown = 0;
  for (int turn = 0; turn < 3; turn++) {
    EXPECT(vulkan_device_count() > 0);
    with_scratch_arena(open_once, "vulkan");
  }
  EXPECT(instances == 1);
}

static const VulkanDevice *open_device(Arena *arena, const char *settings) {
  return (const VulkanDevice *)open_graph(rotating_graph(arena, "n 4"), "vulkan", settings)->device;
}

static void lent_device(Arena *arena) {
  const VulkanDevice *lender = open_device(arena, "");
  const char *settings =
      arena_printf(arena, "vulkan %zu,%zu,%zu,%zu,%u", (size_t)lender->driver.instance, (size_t)lender->card.handle,
                   (size_t)lender->handle, (size_t)lender->queue, lender->family);
  expect_no_work_between_calls(arena, "vulkan", settings);
  const VulkanDevice *other = open_device(arena, arena_printf(arena, "%s limits threads=128", settings));
  EXPECT(other->queue_lock == open_device(arena, settings)->queue_lock);
}

static char warning[512];

static void note_warning(void *user, tercel_log_level level, const char *message) {
  (void)user;
  if (level == TERCEL_LOG_WARNING) snprintf(warning, sizeof warning, "%s", message);
}

typedef struct TierTrial {
  struct Imitation imitation;
  const char *settings, *tier, *warning;
} TierTrial;

static void try_tier(Arena *arena, void *context) {
  const TierTrial *trial = context;
  imitation = trial->imitation;
  *warning = 0;
  const char *settings = arena_printf(arena, "precision fp16 threads 1 cache off %s", trial->settings);
  tercel_session *session = open_graph(rotating_graph(arena, "n 4"), "vulkan", settings);
  imitation.drops_dispatches = false;
  run_ramp(arena, new_context(arena, session), 40, 1);
  EXPECT(!strcmp(session->device->target.name, trial->tier));
  EXPECT(trial->warning ? strstr(warning, trial->warning) != NULL : !*warning);
  imitation = (struct Imitation){0};
}

static void try_forced_tier(void *context) { with_scratch_arena(try_tier, context); }

static void tiers_give_way(Arena *arena) {
  (void)arena;
  enum { RADV = 3 };
  TierTrial trials[] = {
      {{.driver_id = RADV}, "", "khr", NULL},
      {{.driver_id = RADV, .drops_dispatches = true}, "", "plain", "wrong product"},
      {{.driver_id = RADV, .refusals = 1}, "", "plain", "compiling kernel matrix_check"},
      {{.refuses_matrices = true}, "", "plain", "compiling kernel matmul_khr"},
      {{.driver_id = VULKAN_DRIVER_ID_AMD_PROPRIETARY}, "", "plain", NULL},
      {{.driver_id = VULKAN_DRIVER_ID_INTEL_OPEN_SOURCE_MESA}, "", "plain", NULL},
      {{.driver_id = VULKAN_DRIVER_ID_INTEL_OPEN_SOURCE_MESA}, "target khr", "khr", NULL},
      {{.ties_float_modes = true}, "", "plain", NULL},
  };
  tercel_set_logger(note_warning, NULL);
  for (int i = 0; i < COUNT_OF(trials); i++) with_scratch_arena(try_tier, &trials[i]);
  EXPECT(fails_with(try_forced_tier, &(TierTrial){{.refuses_matrices = true}, "target khr", "", NULL},
                    "compiling kernel"));
}

static void integrated_heaps(Arena *arena) {
  imitation.has_small_local_heap = true;
  tercel_session *session = open_graph(rotating_graph(arena, "n 4"), "vulkan", "");
  run_ramp(arena, new_context(arena, session), SMALL_HEAP_BYTES / 8, 1);
}

// Each of the two products has over 3 million operations.
static void short_submissions(Arena *arena) {
  int counts[2][2];
  for (int is_cut = 0; is_cut < 2; is_cut++) {
    const char *settings = is_cut ? "specialize off limits submission=1" : "specialize off";
    tercel_context *context = new_context(arena, open_graph(rotating_graph(arena, "n 4"), "vulkan", settings));
    imitation = (struct Imitation){0};
    run_ramp(arena, context, 100000, 1);
    counts[is_cut][0] = imitation.submissions;
    counts[is_cut][1] = imitation.dispatches;
  }
  EXPECT(counts[1][0] >= counts[0][0] + 6 && counts[1][1] >= counts[0][1] + 4);
}

// Six products, of which the first four turn the columns back to where they were.
static Message chain_graph(Arena *arena) {
  float rotation[COLUMNS][COLUMNS] = {{0}};
  for (int i = 0; i < COLUMNS; i++) rotation[i][(i + 1) % COLUMNS] = 1;
  Message graph = new_message(arena);
  add_input(&graph, "x", TERCEL_FLOAT32, "n 4");
  add_matrix(&graph, "w", COLUMNS, COLUMNS, &rotation[0][0]);
  for (int i = 0; i < COLUMNS + 2; i++) {
    add_node(&graph, "MatMul", i ? arena_printf(arena, "kept%d w", i - 1) : "x w", arena_printf(arena, "turned%d", i));
    add_node(&graph, "Abs", arena_printf(arena, "turned%d", i), arena_printf(arena, "kept%d", i));
  }
  return graph;
}

static tercel_context *open_chain(Arena *arena, const char *limits) {
  Message graph = chain_graph(arena);
  add_node(&graph, "Add", "kept5 x", "y");
  add_output(&graph, "y", TERCEL_FLOAT32);
  return new_context(arena, open_graph(graph, "vulkan", arena_printf(arena, "specialize off limits %s", limits)));
}

// Only the barrier after the first launch stays. A second run finds the counters of the first.
static void links_replace_barriers(Arena *arena) {
  static const char *const LIMITS[] = {"links=0", "links=1", "arguments=32,groups=1"};
  int barriers[COUNT_OF(LIMITS)];
  for (int i = 0; i < COUNT_OF(LIMITS); i++) {
    tercel_context *context = open_chain(arena, LIMITS[i]);
    imitation = (struct Imitation){0};
    run_ramp(arena, context, 200, 1);
    barriers[i] = imitation.barriers;
    run_ramp(arena, context, 200, 2);
  }
  EXPECT(barriers[1] == barriers[0] - 4 + 1); // the one comes before clearing the flag
}

// The kernel after a dispatch that is lost waits in vain, as it would for one that the driver has put off.
static void stall_in_chain(Arena *arena, void *lost_dispatch) {
  tercel_context *context = open_chain(arena, "links=1"), *other = open_chain(arena, "links=1");
  run_ramp(arena, other, 3, 5);
  imitation = (struct Imitation){.lost_dispatch = *(int *)lost_dispatch};
  *warning = 0;
  run_ramp(arena, context, 3, 1);
  EXPECT(strstr(warning, "waited in vain"));
  *warning = 0;
  imitation = (struct Imitation){0};
  run_ramp(arena, context, 3, 2);
  EXPECT(imitation.dispatches == 0);
  run_ramp(arena, other, 3, 3);
  EXPECT(imitation.dispatches == 6 && imitation.barriers >= 5 && !*warning);
}

// The running sums of x say to which rows of the cache its elements go. A barrier follows the scan, so the scatter
// waits for no link.
static void stall_before_cache(Arena *arena, void *lost_dispatch) {
  enum { ROWS = 16, FIRST_ROW = 2, FIRST_VALUE = 100, INTEGER_ATTRIBUTE = 2 };
  Message graph = chain_graph(arena), cast = new_node(arena, "Cast", "summed", "places"), to = new_message(arena);
  put_text(&to, 1, "to");
  put_number(&to, 3, TERCEL_INT64);
  put_number(&to, 20, INTEGER_ATTRIBUTE);
  put_message(&cast, 5, to);
  add_input(&graph, "axis", TERCEL_INT64, "");
  add_input(&graph, "past", TERCEL_FLOAT32, "16 4");
  add_node(&graph, "CumSum", "kept3 axis", "summed");
  put_message(&graph, 1, cast);
  add_node(&graph, "ScatterElements", "past places x", "present");
  add_output(&graph, "present", TERCEL_FLOAT32);
  tercel_session *session = open_graph(graph, "vulkan", "specialize off");
  tercel_context *context = new_context(arena, session);
  tercel_value *cache = new_ramp(arena, session, ROWS, FIRST_VALUE);
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, 2, FIRST_ROW)));
  succeed(tercel_context_set_input(context, "axis", new_index(arena, 0)));
  succeed(tercel_context_set_input(context, "past", cache));
  succeed(tercel_context_set_output(context, "present", cache));
  imitation = (struct Imitation){.lost_dispatch = *(int *)lost_dispatch};
  *warning = 0;
  succeed(tercel_context_run(context));
  EXPECT(strstr(warning, "waited in vain"));
  const float *held = floats_of(arena, cache);
  for (int i = 0; i < ROWS * COLUMNS; i++) {
    int row = i / COLUMNS, upper = FIRST_ROW + i % COLUMNS, lower = upper + COLUMNS;
    EXPECT(held[i] == (float)(row == upper ? upper : row == upper + lower ? lower : FIRST_VALUE + i));
  }
}

static void stalls_are_repaired(Arena *arena) {
  (void)arena;
  tercel_set_logger(note_warning, NULL);
  for (int lost = 2; lost <= 5; lost++) with_scratch_arena(stall_in_chain, &lost);
  for (int lost = 2; lost <= 3; lost++) with_scratch_arena(stall_before_cache, &lost);
  imitation = (struct Imitation){0};
}

UNIT_MAIN(TEST(one_instance), TEST(lent_device), TEST(driver_calls), TEST(device_loss), TEST(allocations),
          TEST(tiers_give_way), TEST(integrated_heaps), TEST(short_submissions), TEST(links_replace_barriers),
          TEST(stalls_are_repaired))
