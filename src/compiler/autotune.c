// A product's best tiling depends on its neighbours, so each trial is the whole plan, with every product at one rank.
#include "compiler/autotune.h"

#include "base/os/os.h"
#include "base/table.h"
#include "engine/binary_cache.h"
#include "plan/memory_plan.h"

enum { MAX_RANKS = 16, CONFIRMING_ROUNDS = 7, MAX_REPLAYS = 32, NOISE_WORDS = 1 << 18 };
static const double WORTHWHILE_SHARE = 0.98, ROUND_MICROSECONDS = 2000;

// ---- What is remembered ----

typedef struct Record {
  int32_t milliseconds;
  uint8_t ranks[]; // by step
} Record;

static bool is_product(const Step *step) {
  return step->kind == STEP_MATMUL || step->kind == STEP_CONV || step->kind == STEP_ATTENTION;
}

static bool has_products(const Plan *plan) {
  for (int i = 0; i < plan->steps.count; i++)
    if (is_product(plan->steps.items[i])) return true;
  return false;
}

static int64_t *hinted_sizes(Arena *arena, const Plan *plan) {
  int64_t *sizes = NEW(arena, int64_t, dim_pool_size_count(plan->dims));
  for (int i = 0; i < dim_pool_size_count(plan->dims); i++) sizes[i] = dim_pool_hint(plan->dims, i);
  return sizes;
}

static Digest record_key(Arena *scratch, const Device *device, const Plan *plan) {
  Text text = {.arena = scratch};
  text_printf(&text, "tuning in precision %d\n", (int)plan->precision);
  plan_dump(&text, plan);
  size_t size_bytes = (size_t)dim_pool_size_count(plan->dims) * sizeof(int64_t);
  return digest_add(device_cache_key(device, text.chars, text.length), hinted_sizes(scratch, plan), size_bytes);
}

static size_t record_bytes(const Plan *plan) { return sizeof(Record) + (size_t)plan->steps.count; }

typedef struct Tuner {
  Device *device;
  Plan *plan;
  int milliseconds;
  const Memory *weights;
  Arena *arena;
  Queue *queue;
  Binding binding;
  Record *record;
} Tuner;

static void recall(Arena *scratch, void *context) {
  const Tuner *tuner = context;
  Plan *plan = tuner->plan;
  Digest key = record_key(scratch, tuner->device, plan);
  bool is_in_engine = binary_cache_engine_holds(tuner->device->binaries, SECTION_TUNING, key);
  if (!is_in_engine && !tuner->milliseconds) return;
  Bytes bytes = binary_cache_get(tuner->device->binaries, scratch, SECTION_TUNING, key);
  if (bytes.size != record_bytes(plan)) return;
  const Record *record = arena_copy(plan->arena, bytes.data, bytes.size);
  if (is_in_engine || record->milliseconds >= tuner->milliseconds) plan->tiling_ranks = record->ranks;
}

bool tuning_recall(Device *device, Plan *plan, int milliseconds) {
  if (device->target.is_cpu || !has_products(plan)) return false;
  with_scratch_arena(recall, &(Tuner){device, plan, .milliseconds = milliseconds});
  return milliseconds && !plan->tiling_ranks;
}

// ---- Memory to run on ----

typedef struct Loan {
  Device *device;
  Queue *queue;
  void *block;
  Recording *recording;
} Loan;

static void give_back(void *context) {
  const Loan *loan = context;
  if (loan->recording) loan->device->ops->recording_destroy(loan->recording);
  if (loan->block) loan->device->ops->release(loan->device, loan->block);
  if (loan->queue) loan->device->ops->queue_destroy(loan->queue);
}

static Loan *begin_loan(const Tuner *tuner) {
  Loan *loan = NEW(tuner->arena, Loan, 1);
  loan->device = tuner->device;
  arena_defer(tuner->arena, give_back, loan);
  return loan;
}

static void *borrow_block(const Tuner *tuner, size_t bytes) {
  Loan *loan = begin_loan(tuner);
  return loan->block = tuner->device->ops->allocate(tuner->device, MAX(bytes, 1));
}

// Small and finite in every float type. Zeros would draw less power than real data, and so flatter some tilings.
static const uint16_t *make_noise(Arena *arena) {
  uint16_t *words = NEW(arena, uint16_t, NOISE_WORDS);
  for (uint32_t i = 0; i < NOISE_WORDS; i++) words[i] = (uint16_t)((hash_bytes(0, &i, sizeof i) & 0x8737) | 0x3000);
  return words;
}

static void fill(const Tuner *tuner, void *block, size_t bytes, const uint16_t *words) {
  for (size_t at = 0, piece = NOISE_WORDS * sizeof *words; at < bytes; at += piece)
    tuner->device->ops->upload(tuner->queue, (Memory){block, at}, words, MIN(piece, bytes - at));
}

static Binding bind_own_memory(const Tuner *tuner) {
  const Plan *plan = tuner->plan;
  const int64_t *sizes = hinted_sizes(tuner->arena, plan);
  Memory *buffers = arena_copy(tuner->arena, tuner->weights, (size_t)plan->buffers.count * sizeof(Memory));
  MemoryPlan *memory_plan = memory_plan_create(tuner->arena, plan);
  memory_plan_fit_tightly(memory_plan, sizes);
  memory_plan_bind(memory_plan, borrow_block(tuner, memory_plan->bytes), buffers);
  const uint16_t *noise = make_noise(tuner->arena), *zeros = NEW(tuner->arena, uint16_t, NOISE_WORDS);
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    if ((buffer->kind != BUFFER_INPUT && buffer->kind != BUFFER_OUTPUT) || buffer->alias) continue;
    size_t bytes = buffer_bytes(buffer, sizes);
    buffers[i] = (Memory){borrow_block(tuner, bytes), 0};
    if (buffer->kind == BUFFER_INPUT)
      fill(tuner, buffers[i].block, bytes, dtype_is_float(buffer->type) ? noise : zeros);
  }
  for (int i = 0; i < plan->buffers.count; i++)
    if (plan->buffers.items[i]->alias) buffers[i] = buffers[plan->buffers.items[i]->alias->id];
  return (Binding){sizes, buffers};
}

// ---- Trials ----

typedef struct Trial {
  Recording *recording;
  double microseconds, *step_microseconds;
  uint64_t *kernels; // by step: tells its code from any other
} Trial;

// Trials last to the end of the search, so that they share the kernels that they have in common.
static Trial run_trial(const Tuner *tuner, const uint8_t *ranks) {
  const DeviceOps *ops = tuner->device->ops;
  Plan *plan = arena_copy(tuner->arena, tuner->plan, sizeof *plan);
  plan->arena = tuner->arena;
  plan->progress = (Progress){0};
  plan->tiling_ranks = ranks;
  const Program *program = ops->compile(tuner->device, plan);
  Loan *loan = begin_loan(tuner);
  loan->recording = ops->record(tuner->queue, program, tuner->binding);
  const KernelInfo *kernels;
  int count = ops->kernels(program, &kernels), steps = plan->steps.count;
  double *microseconds = NEW(tuner->arena, double, count);
  ops->profile(loan->recording, microseconds);
  Trial trial = {loan->recording, 0, NEW(tuner->arena, double, steps), NEW(tuner->arena, uint64_t, steps)};
  for (int i = 0; i < count; i++) {
    const char *text = kernels[i].code ? kernels[i].code : kernels[i].name;
    trial.microseconds += microseconds[i];
    trial.step_microseconds[kernels[i].step] += microseconds[i];
    trial.kernels[kernels[i].step] = hash_bytes(trial.kernels[kernels[i].step], text, strlen(text));
  }
  return trial;
}

// Products with the same kernel and sizes take the same tiling: their sum is steadier, and they keep sharing code.
typedef struct Family {
  double best, latest; // microseconds
  uint8_t rank;
} Family;

static Family **find_families(const Tuner *tuner, const Trial *first) {
  Family **families = NEW(tuner->arena, Family *, tuner->plan->steps.count);
  Table table = {0};
  for (int i = 0; i < tuner->plan->steps.count; i++) {
    const Step *step = tuner->plan->steps.items[i];
    if (!is_product(step)) continue;
    Dim summed = step->kind == STEP_ATTENTION ? step->attention.keys : step->gemm.k;
    uint64_t key[5] = {first->kernels[i], (uint64_t)dim_hint(summed)};
    for (int axis = 0; axis < 3; axis++) key[2 + axis] = (uint64_t)dim_hint(step->body.axes[axis].extent);
    families[i] = table_get(&table, key, sizeof key);
    if (!families[i]) table_put(tuner->arena, &table, key, sizeof key, families[i] = NEW(tuner->arena, Family, 1));
    families[i]->best += first->step_microseconds[i] * WORTHWHILE_SHARE;
  }
  return families;
}

// False if no product has a tiling of that rank.
static bool try_rank(const Tuner *tuner, const Trial *first, Family **families, uint8_t rank) {
  int steps = tuner->plan->steps.count;
  Trial trial = run_trial(tuner, memset(NEW(tuner->arena, uint8_t, steps), rank, (size_t)steps));
  for (int i = 0; i < steps; i++)
    if (families[i]) families[i]->latest = 0;
  for (int i = 0; i < steps; i++)
    if (families[i]) families[i]->latest += trial.step_microseconds[i];
  bool differs = false;
  for (int i = 0; i < steps; i++) {
    Family *family = families[i];
    if (!family || trial.kernels[i] == first->kernels[i]) continue;
    differs = true;
    if (family->latest < family->best) *family = (Family){family->latest, family->latest, rank};
  }
  return differs;
}

static int64_t time_replays(const Tuner *tuner, const Trial *trial, int count) {
  int64_t start = os_now_ns();
  for (int i = 0; i < count; i++) tuner->device->ops->replay(trial->recording);
  tuner->device->ops->wait(tuner->queue);
  return os_now_ns() - start;
}

// In turns, since a card slows down as it heats up.
static bool is_faster(const Tuner *tuner, const Trial *trial, const Trial *rival) {
  int replays = (int)MIN(1 + ROUND_MICROSECONDS / MAX(rival->microseconds, 1), MAX_REPLAYS), wins = 0;
  for (int round = 0; round < CONFIRMING_ROUNDS; round++) {
    int64_t earlier = time_replays(tuner, round % 2 ? trial : rival, replays);
    int64_t later = time_replays(tuner, round % 2 ? rival : trial, replays);
    wins += round % 2 ? earlier < later : later < earlier;
  }
  return 2 * wins > CONFIRMING_ROUNDS;
}

static void sweep(const Tuner *tuner, const Trial *first, Family **families) {
  int64_t start = os_now_ns(), allowed = tuner->milliseconds * INT64_C(1000000), spent = 0;
  for (int rank = 1; rank < MAX_RANKS; rank++) {
    progress_report(tuner->plan->progress, "tuning", MAX(spent, allowed / MAX_RANKS * rank), allowed);
    if (!try_rank(tuner, first, families, (uint8_t)rank)) return;
    spent = os_now_ns() - start;
    if (spent + spent / rank > allowed) return;
  }
}

static void resume_collecting(void *parts) { binary_cache_pause_collecting(parts, false); }

static void search(Arena *scratch, void *context) {
  Tuner *tuner = context;
  Device *device = tuner->device;
  tuner->arena = scratch;
  arena_defer(scratch, resume_collecting, device->binaries);
  binary_cache_pause_collecting(device->binaries, true);
  Loan *loan = begin_loan(tuner);
  tuner->queue = loan->queue = device->ops->queue_create(device, NULL);
  tuner->binding = bind_own_memory(tuner);
  Trial first = run_trial(tuner, NULL);
  Family **families = find_families(tuner, &first);
  sweep(tuner, &first, families);

  int steps = tuner->plan->steps.count, changes = 0;
  uint8_t *ranks = NEW(scratch, uint8_t, steps);
  for (int i = 0; i < steps; i++) {
    ranks[i] = families[i] ? families[i]->rank : 0;
    changes += ranks[i] > 0;
  }
  if (!changes) return;
  Trial best = run_trial(tuner, ranks);
  if (is_faster(tuner, &best, &first)) memcpy(tuner->record->ranks, ranks, (size_t)steps);
}

static void remember(Arena *scratch, void *context) {
  const Tuner *tuner = context;
  binary_cache_put(tuner->device->binaries, SECTION_TUNING, record_key(scratch, tuner->device, tuner->plan),
                   (Bytes){(const uint8_t *)tuner->record, record_bytes(tuner->plan)});
}

void tuning_search(Device *device, Plan *plan, const Memory *weights, int milliseconds) {
  Tuner tuner = {device, plan, milliseconds, weights, .record = arena_allocate(plan->arena, 1, record_bytes(plan))};
  tuner.record->milliseconds = milliseconds;
  with_scratch_arena(search, &tuner);
  with_scratch_arena(remember, &tuner);
  plan->tiling_ranks = tuner.record->ranks;
}
