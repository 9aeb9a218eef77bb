// Evaluates recipes and uploads their results, a tensor at a time on each of a few threads.
#include "weights/recipes.h"

#include <string.h>
#include <tercel.h>

#include "base/log.h"
#include "base/task_group.h"
#include "device/cpu/device.h"
#include "engine/binary_cache.h"
#include "engine/engine.h"
#include "plan/memory_plan.h"

enum {
  MAX_READS = 4, // a tensor that more recipes of a batch read, such as by slices, is kept in memory instead
  LEAF_ALIGNMENT = 64,
  BYTES_PER_WORKER = 24 << 20, // less does not pay for a thread and its staging memory
  MAX_WORKERS = 6,
  WORKING_BYTES = 320 << 20, // of host memory, for the tensors that are in work at once
};

static Bytes leaf_bytes(const Node *leaf) { return (Bytes){leaf->data, constant_bytes(leaf)}; }

typedef struct RecipeCopy {
  Arena *arena;
  Recipe recipe;
} RecipeCopy;

static void copy_recipe(Arena *scratch, void *context) {
  RecipeCopy *copy = context;
  copy->recipe.root = graph_copy_constant(copy->arena, scratch, copy->recipe.root);
  NodeList nodes = graph_reachable(scratch, &copy->recipe.root, 1);
  for (int i = 0; i < nodes.count; i++)
    if (nodes.items[i]->prim == PRIM_CONSTANT) LIST_PUSH(copy->arena, &copy->recipe.leaves, nodes.items[i]);
}

Recipe recipe_create(Arena *arena, Node *root, size_t bytes) {
  RecipeCopy copy = {arena, {.root = root, .bytes = bytes}};
  with_scratch_arena(copy_recipe, &copy);
  return copy.recipe;
}

Digest recipe_key(const WeightPreparer *preparer, const Recipe *recipe) {
  uint64_t contents = 0;
  for (int i = 0; i < recipe->leaves.count; i++) {
    const Node *leaf = recipe->leaves.items[i];
    const WeightSource *source = preparer_source(preparer, leaf->data);
    uint64_t checksum = source ? source->checksum : 0;
    if (!checksum) checksum = lazy_file_checksum(leaf->file, 0, leaf_bytes(leaf));
    contents += xxh64(leaf->fingerprint, (Bytes){(const uint8_t *)&checksum, sizeof checksum});
  }
  uint64_t words[] = {recipe->root->fingerprint, recipe->bytes, contents};
  return digest_add(digest_add((Digest){{0}}, TERCEL_VERSION, strlen(TERCEL_VERSION)), words, sizeof words);
}

// What one thread works with. Each part is made when first needed.
typedef struct RecipeWorker {
  Queue *cpu_queue, *queue;
  void *result; // large enough for any result of the batch
  void *leaves; // for the initialisers that are read from files
  size_t leaves_capacity;
} RecipeWorker;

typedef struct RecipeBatch {
  WeightPreparer *preparer;
  RecipeList recipes;
  Progress progress;
  void (*meanwhile)(void *context);
  void *context;
  Device *cpu;
  size_t largest;
  uint64_t working_budget;
  RecipeWorker workers[MAX_WORKERS];
} RecipeBatch;

typedef struct RecipeTask {
  RecipeBatch *batch;
  RecipeWorker *worker;
  const Recipe *recipe;
} RecipeTask;

// Unlike an arena's memory, this is not cleared and has the alignment of the CPU device's.
static void *host_block(Arena *scratch, size_t bytes) {
  void *block = heap_allocate(MAX(bytes, 1));
  arena_defer(scratch, heap_free, block);
  return block;
}

static size_t room_to_read(const Buffer *buffer) {
  const Node *leaf = buffer->recipe;
  if (buffer->kind != BUFFER_WEIGHT || lazy_file_is_kept(leaf->file, leaf_bytes(leaf))) return 0;
  return (size_t)round_up((int64_t)constant_bytes(leaf), LEAF_ALIGNMENT);
}

// The worker's memory serves one recipe after another, since fresh pages cost more than the reading.
static void read_leaves(Arena *scratch, RecipeWorker *worker, const Plan *plan, Memory *buffers) {
  size_t *offsets = NEW(scratch, size_t, plan->buffers.count), size = 0;
  for (int i = 0; i < plan->buffers.count; size += room_to_read(plan->buffers.items[i++])) offsets[i] = size;
  if (size >= worker->leaves_capacity) {
    heap_free(worker->leaves);
    worker->leaves = NULL;
    worker->leaves_capacity = 0;
    worker->leaves = heap_allocate(size + 1);
    worker->leaves_capacity = size + 1;
  }
  for (int i = 0; i < plan->buffers.count; i++) {
    if (plan->buffers.items[i]->kind != BUFFER_WEIGHT) continue;
    const Node *leaf = plan->buffers.items[i]->recipe;
    buffers[i].block = (void *)lazy_file_read(leaf->file, leaf_bytes(leaf), (char *)worker->leaves + offsets[i]).data;
  }
}

static Memory *bind_recipe(Arena *scratch, RecipeWorker *worker, const Plan *plan, void *result) {
  MemoryPlan *memory_plan = memory_plan_create(scratch, plan);
  memory_plan_fit(memory_plan, NULL);
  Memory *buffers = NEW(scratch, Memory, plan->buffers.count);
  memory_plan_bind(memory_plan, host_block(scratch, memory_plan->bytes), buffers);
  read_leaves(scratch, worker, plan, buffers);
  for (int i = 0; i < plan->buffers.count; i++)
    if (plan->buffers.items[i]->kind == BUFFER_OUTPUT) buffers[i].block = result;
  return buffers;
}

typedef struct RecipeEvaluation {
  const DeviceOps *ops;
  Recording *recording;
} RecipeEvaluation;

static void end_evaluation(void *context) {
  const RecipeEvaluation *evaluation = context;
  if (evaluation->recording) evaluation->ops->recording_destroy(evaluation->recording);
}

static void evaluate(Arena *scratch, const RecipeTask *task, void *result) {
  Device *cpu = task->batch->cpu;
  RecipeWorker *worker = task->worker;
  if (!worker->cpu_queue) worker->cpu_queue = cpu->ops->queue_create(cpu, NULL);
  Plan *plan = plan_create_recipe(graph_copy_constant(scratch, scratch, task->recipe->root), &cpu->target);
  const Program *program = cpu->ops->compile(cpu, plan);
  Binding binding = {.sizes = NEW(scratch, int64_t, dim_pool_size_count(plan->dims)),
                     bind_recipe(scratch, worker, plan, result)};
  RecipeEvaluation *evaluation = NEW(scratch, RecipeEvaluation, 1);
  evaluation->ops = cpu->ops;
  arena_defer(scratch, end_evaluation, evaluation);
  evaluation->recording = cpu->ops->record(worker->cpu_queue, program, binding);
  cpu->ops->replay(evaluation->recording);
  const Step *faulty = cpu->ops->wait(worker->cpu_queue);
  if (faulty) fail(ERROR_MODEL, "node '%s': a constant index is out of range", faulty->origin ? faulty->origin : "?");
}

static void upload(void *context, size_t offset, Bytes bytes) {
  const RecipeTask *task = context;
  Device *device = task->batch->preparer->device;
  if (task->recipe->home.mapped) {
    memcpy(task->recipe->home.mapped + offset, bytes.data, bytes.size);
    return;
  }
  if (!task->worker->queue) task->worker->queue = device->ops->queue_create(device, NULL);
  Memory to = task->recipe->home.memory;
  to.offset += offset;
  device->ops->upload(task->worker->queue, to, bytes.data, bytes.size);
}

typedef struct SectionUpload {
  RecipeTask *task;
  const Engine *engine;
  const Section *section;
  uint64_t checksum;
} SectionUpload;

static void check_and_upload(void *context, size_t offset, Bytes block) {
  SectionUpload *section_upload = context;
  section_upload->checksum += checksum_at(offset, block);
  upload(section_upload->task, offset, block);
}

static void upload_section(void *context) {
  SectionUpload *section_upload = context;
  lazy_file_visit(section_upload->engine->file, engine_contents(section_upload->engine, section_upload->section),
                  check_and_upload, section_upload);
}

// A packed weight that is damaged, or can no longer be read, may still be made from its recipe.
static bool upload_from_engine(RecipeTask *task) {
  const WeightPreparer *preparer = task->batch->preparer;
  SectionUpload section_upload = {.task = task, .engine = binary_cache_engine(preparer->device->binaries)};
  if (!engine_find(section_upload.engine, SECTION_ORIGIN, section_key(""))) return false;
  section_upload.section =
      engine_find(section_upload.engine, SECTION_PACKED_WEIGHT, recipe_key(preparer, task->recipe));
  if (!section_upload.section || section_upload.section->size != task->recipe->bytes) return false;
  Error error;
  if (try_call(upload_section, &section_upload, &error))
    return section_upload.checksum == section_upload.section->checksum;
  if (error.code != ERROR_FILE) rethrow(&error);
  log_message(TERCEL_LOG_WARNING, "a packed weight of the engine cannot be read, and is packed anew: %s",
              error.message);
  return false;
}

static void fill(Arena *scratch, void *context) {
  RecipeTask *task = context;
  const Recipe *recipe = task->recipe;
  WeightPreparer *preparer = task->batch->preparer;
  if (preparer->device->target.is_cpu) {
    evaluate(scratch, task, (char *)recipe->home.memory.block + recipe->home.memory.offset);
    atomic_fetch_add(&preparer->made, 1);
  } else if (recipe->root->prim == PRIM_CONSTANT) {
    lazy_file_visit(recipe->root->file, (Bytes){recipe->root->data, recipe->bytes}, upload, task);
  } else if (upload_from_engine(task)) {
    atomic_fetch_add(&preparer->from_engine, 1);
  } else {
    if (!task->worker->result) task->worker->result = heap_allocate(MAX(task->batch->largest, 1));
    evaluate(scratch, task, task->worker->result);
    upload(task, 0, (Bytes){task->worker->result, recipe->bytes});
    atomic_fetch_add(&preparer->made, 1);
  }
}

static void run_task(void *context, int64_t index, int number) {
  RecipeBatch *batch = context;
  if (!number) progress_report(batch->progress, "weights", index, batch->recipes.count);
  with_scratch_arena(fill, &(RecipeTask){batch, &batch->workers[number], batch->recipes.items[index]});
}

static void destroy_workers(void *context) {
  const RecipeBatch *batch = context;
  Device *device = batch->preparer->device;
  for (const RecipeWorker *worker = batch->workers; worker < batch->workers + MAX_WORKERS; worker++) {
    if (worker->queue) device->ops->queue_destroy(worker->queue);
    if (worker->cpu_queue) batch->cpu->ops->queue_destroy(worker->cpu_queue);
    heap_free(worker->result);
    heap_free(worker->leaves);
  }
  if (batch->cpu && batch->cpu != device) batch->cpu->ops->close(batch->cpu);
}

// Inserts a load into the list of the greatest so far, which is in descending order.
static void rank_load(uint64_t heaviest[MAX_WORKERS], uint64_t bytes) {
  for (int i = 0; i < MAX_WORKERS; i++) {
    uint64_t lesser = MIN(heaviest[i], bytes);
    heaviest[i] = MAX(heaviest[i], bytes);
    bytes = lesser;
  }
}

static uint64_t working_bytes(const Recipe *recipe) {
  if (recipe->root->prim == PRIM_CONSTANT) return 0;
  uint64_t bytes = recipe->bytes;
  for (int i = 0; i < recipe->leaves.count; i++) bytes += constant_bytes(recipe->leaves.items[i]);
  return bytes;
}

// Opens the CPU, and returns the number of workers. Where tensors are too large for many, the CPU's own threads share
// each.
static int divide_work(RecipeBatch *batch) {
  const WeightPreparer *preparer = batch->preparer;
  uint64_t total = 0, heaviest[MAX_WORKERS] = {0};
  for (int i = 0; i < batch->recipes.count; i++) {
    const Recipe *recipe = batch->recipes.items[i];
    total += recipe->bytes;
    if (recipe->root->prim == PRIM_CONSTANT) continue;
    rank_load(heaviest, working_bytes(recipe));
    batch->largest = MAX(batch->largest, recipe->bytes);
  }
  int threads = preparer->threads ? preparer->threads : os_processor_count();
  int wanted = MIN((int)MIN(total / BYTES_PER_WORKER + 1, MAX_WORKERS), threads);
  int workers = 1;
  for (uint64_t load = heaviest[0]; workers < wanted && load + heaviest[workers] <= batch->working_budget; workers++)
    load += heaviest[workers];
  bool is_on_host = preparer->device->target.is_cpu;
  batch->cpu =
      is_on_host ? preparer->device : cpu_open((DeviceRequest){.threads = workers * 2 <= wanted ? threads : 1});
  return is_on_host ? 1 : workers;
}

static void keep_shared_leaves(Arena *scratch, RecipeList recipes) {
  Table reads = {0};
  for (int i = 0; i < recipes.count; i++)
    for (int k = 0; k < recipes.items[i]->leaves.count; k++) {
      const Node *leaf = recipes.items[i]->leaves.items[k];
      int *count = table_get(&reads, &leaf->data, sizeof leaf->data);
      if (!count) table_put(scratch, &reads, &leaf->data, sizeof leaf->data, count = NEW(scratch, int, 1));
      if (++*count == MAX_READS + 1) lazy_file_keep(leaf->file, leaf_bytes(leaf));
    }
}

static void prepare(Arena *scratch, void *context) {
  RecipeBatch *batch = context;
  arena_defer(scratch, destroy_workers, batch);
  int workers = batch->recipes.count ? divide_work(batch) : 1;
  TaskGroup *group = task_group_start(scratch, workers, batch->recipes.count, run_task, batch);
  if (batch->meanwhile) batch->meanwhile(batch->context);
  task_group_finish(group);
  for (int i = 0; i < workers; i++)
    if (batch->workers[i].queue) batch->preparer->device->ops->wait(batch->workers[i].queue);
  progress_report(batch->progress, "weights", batch->recipes.count, batch->recipes.count);
}

// An outsized tensor, such as a language model's head, goes first and alone. The others then share the memory that it
// has taken, and so get several workers.
static void prepare_all(Arena *scratch, void *context) {
  RecipeBatch *batch = context;
  RecipeList recipes = batch->recipes, others = {0};
  keep_shared_leaves(scratch, recipes);
  const Recipe *outsized = NULL;
  batch->working_budget = WORKING_BYTES;
  for (int i = 0; i < recipes.count; i++) {
    if (working_bytes(recipes.items[i]) <= batch->working_budget) continue;
    outsized = recipes.items[i];
    batch->working_budget = working_bytes(outsized);
  }
  for (int i = 0; i < recipes.count; i++)
    if (recipes.items[i] != outsized) LIST_PUSH(scratch, &others, recipes.items[i]);
  if (outsized) {
    progress_report(batch->progress, "weights", 0, others.count);
    with_scratch_arena(prepare, &(RecipeBatch){batch->preparer, .recipes = {.items = &outsized, .count = 1}});
  }
  batch->recipes = others;
  with_scratch_arena(prepare, batch);
}

void recipes_prepare(WeightPreparer *preparer, RecipeList recipes, Progress progress, void (*meanwhile)(void *context),
                     void *context) {
  RecipeBatch batch = {
      .preparer = preparer, .recipes = recipes, .progress = progress, .meanwhile = meanwhile, .context = context};
  with_scratch_arena(prepare_all, &batch);
}
