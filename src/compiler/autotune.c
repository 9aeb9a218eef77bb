// A kernel's best tile configuration depends on the kernels around it, so each trial runs the whole plan: first with
// every step at its cost model's first choice, then at the second, and so on. The fastest configuration of each step
// is kept, provided that the plan made of them all beats the untuned one.
#include "compiler/autotune.h"

#include <tercel.h>

#include "base/log.h"
#include "base/os/os.h"
#include "base/table.h"
#include "compiler/trial.h"
#include "engine/binary_cache.h"
#include "kernels/kernels.h"
#include "plan/memory_plan.h"

enum { MAX_RANKS = 16, CONFIRMING_ROUNDS = 7, MAX_REPLAYS = 32 };
static const double WORTHWHILE_SHARE = 0.98; // of the first choice's time; a smaller gain is taken for noise
static const double ROUND_MICROSECONDS = 2000;

typedef struct Tuner {
  Device *device;
  Plan *plan;
  int32_t milliseconds;
  const PlanWeights *weights;
  const WeightLayout *layout;
  Arena *arena; // of the search
  TrialQueue trials;
  Binding binding;
} Tuner;

static bool has_tunable_steps(const Plan *plan) {
  for (int i = 0; i < plan->steps.count; i++)
    if (step_has_tiles(plan->steps.items[i])) return true;
  return false;
}

// ---- The stored result ----
//
// A record is the milliseconds of its search as an int32_t, and then the key of each step's tile configuration, ended
// by a zero byte. An empty key leaves the step to its cost model.

// The version is part of it because another release generates other code for the same configuration.
static Digest record_key(Arena *scratch, const Device *device, const Plan *plan) {
  Text text = {.arena = scratch};
  text_printf(&text, "tile configurations of %s in precision %d, options %d %d\n", TERCEL_VERSION, (int)plan->precision,
              plan->kernel_options.avoids_gemv, (int)plan->kernel_options.size_block);
  plan_dump(&text, plan);
  size_t size_bytes = (size_t)dim_pool_size_count(plan->dims) * sizeof(int64_t);
  return digest_add(device_cache_key(device, text.chars, text.length), plan_hinted_sizes(scratch, plan), size_bytes);
}

// NULL unless the bytes hold exactly one key for each step.
static const char **read_keys(const Plan *plan, Bytes bytes) {
  const char **keys = NEW(plan->arena, const char *, plan->steps.count);
  const char *at = arena_copy(plan->arena, bytes.data, bytes.size), *end = at + bytes.size;
  for (int i = 0; i < plan->steps.count; i++) {
    const char *zero = memchr(at, 0, (size_t)(end - at));
    if (!zero) return NULL;
    keys[i] = at;
    at = zero + 1;
  }
  return at == end ? keys : NULL;
}

static void load_record(Arena *scratch, void *context) {
  const Tuner *tuner = context;
  Plan *plan = tuner->plan;
  Digest key = record_key(scratch, tuner->device, plan);
  bool is_in_engine = binary_cache_engine_holds(tuner->device->binaries, SECTION_TUNING, key);
  if (!is_in_engine && !tuner->milliseconds) return;
  Bytes record = binary_cache_get(tuner->device->binaries, scratch, SECTION_TUNING, key);
  int32_t milliseconds;
  if (record.size <= sizeof milliseconds) return;
  memcpy(&milliseconds, record.data, sizeof milliseconds);
  if (is_in_engine || milliseconds >= tuner->milliseconds)
    plan->tile_keys = read_keys(plan, (Bytes){record.data + sizeof milliseconds, record.size - sizeof milliseconds});
}

static void store_record(Arena *scratch, void *context) {
  const Tuner *tuner = context;
  const Plan *plan = tuner->plan;
  size_t size = sizeof tuner->milliseconds;
  for (int i = 0; i < plan->steps.count; i++) size += strlen(plan->tile_keys[i]) + 1;
  uint8_t *record = NEW(scratch, uint8_t, size), *at = record + sizeof tuner->milliseconds;
  memcpy(record, &tuner->milliseconds, sizeof tuner->milliseconds);
  for (int i = 0; i < plan->steps.count; i++) {
    size_t bytes = strlen(plan->tile_keys[i]) + 1;
    memcpy(at, plan->tile_keys[i], bytes);
    at += bytes;
  }
  binary_cache_put(tuner->device->binaries, SECTION_TUNING, record_key(scratch, tuner->device, plan),
                   (Bytes){record, size});
}

bool tuning_recall(Device *device, Plan *plan, int milliseconds) {
  if (device->target.is_cpu || plan->kernel_options.tile_rank || !has_tunable_steps(plan)) return false;
  with_scratch_arena(load_record, &(Tuner){device, plan, .milliseconds = milliseconds});
  return milliseconds && !plan->tile_keys;
}

// ---- Trials ----

static Binding bind_own_memory(const Tuner *tuner) {
  const Plan *plan = tuner->plan;
  const int64_t *sizes = plan_hinted_sizes(tuner->arena, plan);
  Memory *buffers = NEW(tuner->arena, Memory, plan->buffers.count);
  weight_layout_bind(tuner->layout, (Memory){0}, buffers);
  MemoryPlan *memory_plan = memory_plan_create(tuner->arena, plan);
  memory_plan_fit_tightly(memory_plan, sizes);
  memory_plan_bind(memory_plan, trial_allocate(tuner->trials, memory_plan->bytes, TRIAL_UNDEFINED), buffers);
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    if ((buffer->kind != BUFFER_INPUT && buffer->kind != BUFFER_OUTPUT) || buffer->alias) continue;
    // Integer inputs may be indices, and 0 is always in range.
    TrialContents contents = dtype_is_float(buffer->type) ? TRIAL_NOISE : TRIAL_ZEROS;
    if (buffer->kind == BUFFER_OUTPUT) contents = TRIAL_UNDEFINED;
    buffers[i] = (Memory){trial_allocate(tuner->trials, buffer_bytes(buffer, sizes), contents), 0};
  }
  for (int i = 0; i < plan->buffers.count; i++)
    if (plan->buffers.items[i]->alias) buffers[i] = buffers[plan->buffers.items[i]->alias->id];
  return (Binding){.sizes = sizes, .buffers = buffers};
}

// Whatever is generated from the copy lives in the search's arena.
static Plan *trial_plan(const Tuner *tuner, const char *const *keys) {
  Plan *plan = arena_copy(tuner->arena, tuner->plan, sizeof *plan);
  plan->arena = tuner->arena;
  plan->progress = (Progress){0};
  plan->tile_keys = keys;
  return plan;
}

typedef struct Trial {
  Recording *recording;
  double microseconds, *step_microseconds;
  uint64_t *code_hashes; // by step
} Trial;

// Trials last to the end of the search, so that a kernel which several have in common is compiled once.
static Trial run_trial(const Tuner *tuner, const char *const *keys) {
  const DeviceOps *ops = tuner->device->ops;
  const Program *program = ops->compile(tuner->device, trial_plan(tuner, keys));
  Recording *recording = trial_record(tuner->trials, program, tuner->binding);
  const KernelInfo *kernels;
  int count = ops->kernels(program, &kernels), steps = tuner->plan->steps.count;
  double *microseconds = NEW(tuner->arena, double, count);
  ops->profile(recording, microseconds);
  Trial trial = {recording, 0, NEW(tuner->arena, double, steps), NEW(tuner->arena, uint64_t, steps)};
  for (int i = 0; i < count; i++) {
    const char *text = kernels[i].code ? kernels[i].code : kernels[i].name;
    trial.microseconds += microseconds[i];
    trial.step_microseconds[kernels[i].step] += microseconds[i];
    trial.code_hashes[kernels[i].step] = hash_bytes(trial.code_hashes[kernels[i].step], text, strlen(text));
  }
  return trial;
}

// Steps with the same kernel and sizes are tuned as one: the sum of their times is steadier than each, and they go on
// sharing their code.
typedef struct StepClass {
  TileRanking ranking;
  double best_microseconds, trial_microseconds;
  int best_rank;
} StepClass;

// By step; NULL for a step that cannot be tuned.
static StepClass **classify_steps(const Tuner *tuner, const Trial *untuned) {
  Plan *plan = trial_plan(tuner, NULL);
  StepClass **classes = NEW(tuner->arena, StepClass *, plan->steps.count);
  Table table = {0};
  for (int i = 0; i < plan->steps.count; i++) {
    const Step *step = plan->steps.items[i];
    if (!step_has_tiles(step)) continue;
    Dim summed = step->kind == STEP_ATTENTION ? step->attention.keys : step->gemm.k;
    uint64_t key[5] = {untuned->code_hashes[i], (uint64_t)dim_hint(summed)};
    for (int axis = 0; axis < 3; axis++) key[2 + axis] = (uint64_t)dim_hint(step->body.axes[axis].extent);
    classes[i] = table_get(&table, key, sizeof key);
    if (!classes[i]) {
      table_put(tuner->arena, &table, key, sizeof key, classes[i] = NEW(tuner->arena, StepClass, 1));
      classes[i]->ranking = kernels_rank_tiles(plan, i);
    }
    classes[i]->best_microseconds += untuned->step_microseconds[i] * WORTHWHILE_SHARE;
  }
  return classes;
}

// Empty where the step has no candidate of that rank.
static const char *key_of_rank(Arena *arena, const StepClass *steps, int rank) {
  return steps && rank < steps->ranking.count ? steps->ranking.key(arena, steps->ranking.search, rank) : "";
}

// False if no step has a candidate of that rank.
static bool try_rank(const Tuner *tuner, StepClass **classes, int rank) {
  int steps = tuner->plan->steps.count;
  const char **keys = NEW(tuner->arena, const char *, steps);
  bool has_any = false;
  for (int i = 0; i < steps; i++) {
    keys[i] = key_of_rank(tuner->arena, classes[i], rank);
    if (!*keys[i]) continue;
    has_any = true;
    classes[i]->trial_microseconds = 0;
  }
  if (!has_any) return false;
  Trial trial = run_trial(tuner, keys);
  for (int i = 0; i < steps; i++)
    if (*keys[i]) classes[i]->trial_microseconds += trial.step_microseconds[i];
  for (int i = 0; i < steps; i++) {
    if (!*keys[i] || classes[i]->trial_microseconds >= classes[i]->best_microseconds) continue;
    classes[i]->best_microseconds = classes[i]->trial_microseconds;
    classes[i]->best_rank = rank;
  }
  return true;
}

// Stops before the trial that would exceed the time, but makes at least one.
static void sweep_ranks(const Tuner *tuner, StepClass **classes) {
  int64_t start = os_now_ns(), allowed = tuner->milliseconds * INT64_C(1000000), spent = 0;
  for (int rank = 1; rank < MAX_RANKS; rank++) {
    progress_report(tuner->plan->progress, "tuning", MAX(spent, allowed / MAX_RANKS * rank), allowed);
    if (!try_rank(tuner, classes, rank)) return;
    spent = os_now_ns() - start;
    if (spent + spent / rank > allowed) return;
  }
}

static int64_t time_replays(const Tuner *tuner, const Trial *trial, int count) {
  int64_t start = os_now_ns();
  for (int i = 0; i < count; i++) tuner->device->ops->replay(trial->recording);
  tuner->device->ops->wait(tuner->trials.queue);
  return os_now_ns() - start;
}

// The two alternate in going first, since a card slows down as it heats up.
static bool is_faster(const Tuner *tuner, const Trial *trial, const Trial *rival) {
  int replays = (int)MIN(1 + ROUND_MICROSECONDS / MAX(rival->microseconds, 1), MAX_REPLAYS), wins = 0;
  for (int round = 0; round < CONFIRMING_ROUNDS; round++) {
    int64_t earlier = time_replays(tuner, round % 2 ? trial : rival, replays);
    int64_t later = time_replays(tuner, round % 2 ? rival : trial, replays);
    wins += round % 2 ? earlier < later : later < earlier;
  }
  return 2 * wins > CONFIRMING_ROUNDS;
}

// The keys of each class's best_rank, in the plan's arena. Rank 0 is spelled out too, so that a tuned plan keeps its
// kernels when a cost model is refitted.
static const char **best_keys(const Plan *plan, StepClass **classes) {
  const char **keys = NEW(plan->arena, const char *, plan->steps.count);
  for (int i = 0; i < plan->steps.count; i++)
    keys[i] = key_of_rank(plan->arena, classes[i], classes[i] ? classes[i]->best_rank : 0);
  return keys;
}

static void resume_collecting(void *binaries) { binary_cache_pause_collecting(binaries, false); }

static void search(Arena *scratch, void *context) {
  Tuner *tuner = context;
  Plan *plan = tuner->plan;
  tuner->arena = scratch;
  arena_defer(scratch, resume_collecting, tuner->device->binaries);
  binary_cache_pause_collecting(tuner->device->binaries, true);
  tuner->layout = weight_layout_create(scratch, tuner->weights);
  if (tuner->layout->has_host_weights) {
    log_message(TERCEL_LOG_WARNING, "a model whose weights stream is not tuned");
    return;
  }
  tuner->trials = trial_queue_create(scratch, tuner->device);
  tuner->binding = bind_own_memory(tuner);
  Trial untuned = run_trial(tuner, NULL);
  StepClass **classes = classify_steps(tuner, &untuned);
  plan->tile_keys = best_keys(plan, classes);
  sweep_ranks(tuner, classes);

  bool has_changes = false;
  for (int i = 0; i < plan->steps.count; i++) has_changes |= classes[i] && classes[i]->best_rank;
  if (!has_changes) return;
  const char **keys = best_keys(plan, classes);
  Trial tuned = run_trial(tuner, keys);
  if (is_faster(tuner, &tuned, &untuned)) plan->tile_keys = keys;
}

void tuning_search(Device *device, Plan *plan, const PlanWeights *weights, int milliseconds) {
  Tuner tuner = {device, plan, milliseconds, .weights = weights};
  with_scratch_arena(search, &tuner);
  if (plan->tile_keys) with_scratch_arena(store_record, &tuner);
}
