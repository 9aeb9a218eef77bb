// Gives weights their memory, and counts the variants that use each.
#include "weights/store.h"

#include <string.h>

#include "plan/memory_plan.h"
#include "weights/folding_budget.h"
#include "weights/phases.h"
#include "weights/recipes.h"

typedef struct Weight {
  WeightStore *store;
  int users;
  Arena *arena; // of the recipe; NULL while no variant uses it
  Recipe recipe;
  WeightPlace place;
} Weight;

struct WeightStore {
  WeightPreparer preparer;
  Arena *arena;
  Table weights; // by WeightKey
  LIST(Weight *) list;
  LIST(WeightSource *) changed;
  Residency *residency;
  bool has_files; // some initialiser may not have been read
  OsMutex *lock;  // guards the counts of users, since any thread may release a variant
};

typedef struct WeightKey {
  uint64_t fingerprint, bytes, type;
} WeightKey;

static void destroy_store(void *store) { arena_destroy(((WeightStore *)store)->arena); }

static void add_source(WeightStore *store, const OnnxTensor *tensor) {
  WeightSource source = {.data = tensor->data, .checksum = tensor->checksum};
  store->has_files |= !lazy_file_is_kept(tensor->file, tensor->data);
  table_put(store->arena, &store->preparer.sources, &tensor->data.data, sizeof(void *),
            arena_copy(store->arena, &source, sizeof source));
}

WeightStore *weight_store_create(Arena *arena, const OnnxModel *model, Device *device, int threads,
                                 WeightLimits limits) {
  WeightStore *store = NEW(arena, WeightStore, 1);
  store->preparer.device = device;
  store->preparer.threads = threads;
  store->residency = residency_create(arena, device, limits);
  store->lock = os_mutex_create(arena);
  arena_defer(arena, destroy_store, store);
  store->arena = arena_create();
  for (int i = 0; i < model->values.count; i++) {
    const OnnxTensor *tensor = model->values.items[i].initializer;
    if (tensor && tensor->data.size) add_source(store, tensor);
  }
  return store;
}

CacheCounts weight_store_counts(const WeightStore *store) {
  return (CacheCounts){.from_engine = atomic_load(&store->preparer.from_engine),
                       .made = atomic_load(&store->preparer.made)};
}

Residency *weight_store_residency(const WeightStore *store) { return store->residency; }

static void release_weight(void *context) {
  Weight *weight = context;
  WeightStore *store = weight->store;
  os_lock(store->lock);
  Weight unused = --weight->users ? (Weight){0} : *weight;
  if (!weight->users) *weight = (Weight){.store = store};
  os_unlock(store->lock);
  residency_remove(unused.place);
  arena_destroy(unused.arena);
}

// No other thread touches a weight while it has a user. True if it had one already, and so has been prepared.
static bool hold(Arena *owner, Weight *weight) {
  os_lock(weight->store->lock);
  bool was_used = weight->users++ > 0;
  os_unlock(weight->store->lock);
  arena_defer(owner, release_weight, weight);
  return was_used;
}

static Weight *find_weight(WeightStore *store, const Buffer *buffer) {
  WeightKey key = {buffer->recipe->fingerprint, buffer_bytes(buffer, NULL), buffer->type};
  Weight *weight = table_get(&store->weights, &key, sizeof key);
  if (weight) return weight;
  weight = NEW(store->arena, Weight, 1);
  weight->store = store;
  LIST_PUSH(store->arena, &store->list, weight);
  table_put(store->arena, &store->weights, &key, sizeof key, weight);
  return weight;
}

typedef struct WeightAcquisition {
  WeightStore *store;
  PlanWeights *weights;
  Graph *spent;
  bool must_fit;
  void (*meanwhile)(void *context);
  void *context;
  LIST(Weight *) fresh;
  bool *is_fresh; // by buffer
  FoldingBudget budget;
} WeightAcquisition;

// With symbolic sizes, each context checks the temporaries once it knows the sizes. Where weights can stream, those of
// the first run are counted already, so that little has to be evicted then.
static uint64_t expected_temporaries(Arena *scratch, const Plan *plan, const Device *device) {
  if (dim_pool_size_count(plan->dims) && !device->ops->streaming) return 0;
  MemoryPlan *memory_plan = memory_plan_create(scratch, plan);
  memory_plan_fit(memory_plan, plan_hinted_sizes(scratch, plan));
  return memory_plan->bytes;
}

static WeightPlace *claim(Arena *scratch, WeightAcquisition *acquisition, const Buffer *buffer) {
  Weight *weight = find_weight(acquisition->store, buffer);
  if (hold(acquisition->weights->plan->arena, weight)) return &weight->place;
  folding_budget_charge(&acquisition->budget, buffer->recipe);
  weight->arena = arena_create();
  weight->recipe = recipe_create(weight->arena, buffer->recipe, buffer_bytes(buffer, NULL));
  acquisition->is_fresh[buffer->id] = true;
  LIST_PUSH(scratch, &acquisition->fresh, weight);
  return &weight->place;
}

// Points the recipe at the weight's present home.
static const Recipe *aimed_recipe(Arena *holder, Weight *weight) {
  weight->recipe.home = residency_hold(holder, &weight->place);
  return &weight->recipe;
}

// The CPU reads it where it lies.
typedef struct UnchangedWeight {
  LazyFile *file;
  Bytes data;
} UnchangedWeight;

static void acquire(Arena *scratch, void *context) {
  WeightAcquisition *acquisition = context;
  const Plan *plan = acquisition->weights->plan;
  WeightPlace **places = acquisition->weights->places;
  WeightPreparer *preparer = &acquisition->store->preparer;
  acquisition->budget.arena = scratch;
  acquisition->is_fresh = NEW(scratch, bool, plan->buffers.count);
  LIST(UnchangedWeight) unchanged = {0};
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    if (buffer->kind != BUFFER_WEIGHT) continue;
    const Node *root = buffer->recipe;
    if (!preparer->device->target.is_cpu || root->prim != PRIM_CONSTANT) {
      places[i] = claim(scratch, acquisition, buffer);
      continue;
    }
    places[i] = arena_copy(plan->arena, &(WeightPlace){.memory.block = (void *)root->data}, sizeof **places);
    LIST_PUSH(scratch, &unchanged, (UnchangedWeight){root->file, {root->data, constant_bytes(root)}});
  }
  // The weights can then have the nodes' memory.
  if (acquisition->spent) graph_drop_nodes(acquisition->spent);
  residency_add(acquisition->weights, acquisition->is_fresh, expected_temporaries(scratch, plan, preparer->device),
                acquisition->must_fit);
  for (int i = 0; i < unchanged.count; i++) lazy_file_keep(unchanged.items[i].file, unchanged.items[i].data);
  RecipeList recipes = {0};
  for (int i = 0; i < acquisition->fresh.count; i++)
    LIST_PUSH(scratch, &recipes, aimed_recipe(scratch, acquisition->fresh.items[i]));
  recipes_prepare(preparer, recipes, plan->progress, acquisition->meanwhile, acquisition->context);
  for (int i = 0; i < acquisition->fresh.count; i++) residency_publish(&acquisition->fresh.items[i]->place);
}

const PlanWeights *weights_acquire(WeightStore *store, const Plan *plan, Graph *spent, bool must_fit,
                                   void (*meanwhile)(void *context), void *context) {
  PlanWeights *weights = NEW(plan->arena, PlanWeights, 1);
  *weights = (PlanWeights){store->residency, plan, NEW(plan->arena, WeightPlace *, plan->buffers.count),
                           weights_read_sparsely(plan->arena, plan)};
  WeightAcquisition acquisition = {.store = store,
                                   .weights = weights,
                                   .spent = spent,
                                   .must_fit = must_fit,
                                   .meanwhile = meanwhile,
                                   .context = context};
  with_scratch_arena(acquire, &acquisition);
  return weights;
}

void weights_note_inspections(WeightStore *store, const Graph *graph) {
  for (int i = 0; i < graph->inspected.count; i++) {
    WeightSource *source = preparer_source(&store->preparer, graph->inspected.items[i]);
    if (source) source->is_inspected = true;
  }
}

bool weights_were_inspected(const WeightStore *store, const OnnxTensor *tensor) {
  const WeightSource *source = preparer_source(&store->preparer, tensor->data.data);
  return !tensor->number || (source && source->is_inspected); // graphs copy a tensor that has no number
}

OnnxTensor *weights_add(WeightStore *store, const OnnxTensor *like, const void *data) {
  OnnxTensor *tensor = arena_copy(store->arena, like, sizeof *like);
  tensor->data.data = arena_copy(store->arena, data, like->data.size);
  tensor->file = NULL;
  tensor->checksum = 0;
  add_source(store, tensor);
  return tensor;
}

bool weights_overwrite(WeightStore *store, const OnnxTensor *tensor, const void *data) {
  if (!tensor->data.size || !memcmp(tensor->data.data, data, tensor->data.size)) return false;
  WeightSource *source = preparer_source(&store->preparer, tensor->data.data);
  if (!source->is_changed) LIST_PUSH(store->arena, &store->changed, source);
  *source = (WeightSource){.data = source->data, .is_inspected = source->is_inspected, .is_changed = true};
  memcpy((void *)tensor->data.data, data, tensor->data.size);
  return source->is_inspected;
}

static RecipeList hold_those_in_use(Arena *owner, const WeightStore *store) {
  RecipeList recipes = {0};
  for (int i = 0; i < store->list.count; i++)
    if (hold(owner, store->list.items[i])) LIST_PUSH(owner, &recipes, aimed_recipe(owner, store->list.items[i]));
  return recipes;
}

typedef struct KeepRequest {
  WeightStore *store;
  const OnnxTensor *tensor;
} KeepRequest;

static void keep_sources(Arena *scratch, void *context) {
  const KeepRequest *request = context;
  lazy_file_keep(request->tensor->file, request->tensor->data);
  RecipeList used = hold_those_in_use(scratch, request->store);
  for (int i = 0; i < used.count; i++) {
    NodeList leaves = used.items[i]->leaves;
    bool reads_it = false;
    for (int k = 0; k < leaves.count; k++) reads_it |= leaves.items[k]->data == request->tensor->data.data;
    for (int k = 0; reads_it && k < leaves.count; k++)
      lazy_file_keep(leaves.items[k]->file, (Bytes){leaves.items[k]->data, constant_bytes(leaves.items[k])});
  }
}

bool weights_keep_sources(WeightStore *store, const OnnxTensor *tensor) {
  Error error;
  if (!store->has_files || try_with_scratch_arena(keep_sources, &(KeepRequest){store, tensor}, &error)) return true;
  if (error.code != ERROR_FILE) rethrow(&error);
  return false;
}

static bool is_stale(const WeightPreparer *preparer, const Recipe *recipe) {
  for (int i = 0; i < recipe->leaves.count; i++) {
    const WeightSource *source = preparer_source(preparer, recipe->leaves.items[i]->data);
    if (source && source->is_changed) return true;
  }
  return false;
}

static void refresh(Arena *scratch, void *context) {
  WeightStore *store = context;
  RecipeList used = hold_those_in_use(scratch, store), stale = {0};
  for (int i = 0; i < used.count; i++)
    if (is_stale(&store->preparer, used.items[i])) LIST_PUSH(scratch, &stale, used.items[i]);
  recipes_prepare(&store->preparer, stale, (Progress){0}, NULL, NULL);
  while (store->changed.count) store->changed.items[--store->changed.count]->is_changed = false;
}

void weights_refresh(WeightStore *store) { with_scratch_arena(refresh, store); }

void weights_write(WeightStore *store, Queue *queue, EngineWriter *writer) {
  const DeviceOps *ops = store->preparer.device->ops;
  uint8_t *block = NEW(writer->arena, uint8_t, CHECKSUM_BLOCK_BYTES);
  for (int i = 0; i < store->list.count; i++) {
    Weight *weight = store->list.items[i];
    if (!weight->recipe.root || weight->recipe.root->prim == PRIM_CONSTANT) continue;
    WeightHome home = aimed_recipe(writer->arena, weight)->home;
    const Recipe *recipe = &weight->recipe;
    progress_report(writer->progress, "writing", i, store->list.count);
    writer_begin(writer, SECTION_PACKED_WEIGHT, recipe_key(&store->preparer, recipe), DT_NONE);
    for (size_t at = 0; at < recipe->bytes; at += CHECKSUM_BLOCK_BYTES) {
      size_t size = MIN(recipe->bytes - at, CHECKSUM_BLOCK_BYTES);
      if (!home.mapped) ops->download(queue, block, (Memory){home.memory.block, home.memory.offset + at}, size);
      ops->wait(queue);
      writer_append(writer, (Bytes){home.mapped ? (uint8_t *)home.mapped + at : block, size});
    }
  }
}
