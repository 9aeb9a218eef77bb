// Compiles variants one at a time, in the foreground or the background, and publishes them.
#include "compiler/variant_cache.h"

#include <string.h>

#include "base/log.h"

// Of each kind at one node. They never evict each other, so results do not change back.
enum { MAX_BACKGROUND_VARIANTS = 16 };

// The graphs, plans and kernels of the variants beyond the most recently used one of each node.
enum { MAX_SPARE_BYTES = 256 << 20 };

typedef struct CompileJob {
  VariantCache *cache;
  CacheEntry *entry;
  unsigned version;
  CompileInputs *inputs;
  bool is_in_background, is_done;
  Arena *arena; // the variant's, until that is published
} CompileJob;

struct VariantCache {
  Compiler compiler;
  atomic_uint compilations;
  atomic_uint clock; // by which variants age: it ticks at each compilation and trim
  OsMutex *lock;     // guards what is in `arena` and the entries' lists; never held for long
  Arena *arena;
  Table entries, symbols;
  LIST(CacheEntry *) entry_list;
  LIST(Variant *) retired; // the next compilation shares their kernels and weights
  OsMutex *compile_lock;   // taken before `lock`

  atomic_int background_holders; // the thread that starts the job and the one that does it
  atomic_bool is_closing;
  Arena *background_arena;
  OsThread *background_thread;
};

static void end_background(VariantCache *cache) {
  if (cache->background_thread) os_thread_join(cache->background_thread);
  arena_destroy(cache->background_arena);
  cache->background_thread = NULL;
  cache->background_arena = NULL;
}

static void release_retired(VariantCache *cache) {
  while (cache->retired.count) variant_release(cache->retired.items[--cache->retired.count]);
}

static void destroy_cache(void *context) {
  VariantCache *cache = context;
  atomic_store(&cache->is_closing, true);
  end_background(cache);
  release_retired(cache);
  arena_destroy(cache->arena);
}

VariantCache *variant_cache_create(Arena *arena, Compiler compiler) {
  VariantCache *cache = NEW(arena, VariantCache, 1);
  const OnnxGraph *graph = compiler.model->graph;
  bool *is_input = NEW(arena, bool, compiler.model->values.count);
  for (int i = 0; i < graph->input_count; i++) is_input[graph->inputs[i]] = true;
  cache->compiler = compiler;
  cache->compiler.is_input = is_input;
  cache->lock = os_mutex_create(arena);
  cache->compile_lock = os_mutex_create(arena);
  arena_defer(arena, destroy_cache, cache);
  cache->arena = arena_create();
  return cache;
}

int64_t variant_cache_compilations(const VariantCache *cache) { return atomic_load(&cache->compilations); }

void variant_cache_touch(const VariantCache *cache, Variant *variant) {
  unsigned now = atomic_load_explicit(&cache->clock, memory_order_relaxed);
  if (atomic_load_explicit(&variant->last_use, memory_order_relaxed) != now)
    atomic_store_explicit(&variant->last_use, now, memory_order_relaxed);
}

static void destroy_entry(void *context) {
  const CacheEntry *entry = context;
  for (int i = 0; i < entry->list.count; i++) variant_release(entry->list.items[i]);
}

typedef struct EntrySearch {
  VariantCache *cache;
  const OnnxNode *node;
  CacheEntry *entry;
} EntrySearch;

static void find_entry(void *context) {
  EntrySearch *search = context;
  VariantCache *cache = search->cache;
  search->entry = table_get(&cache->entries, &search->node, sizeof(void *));
  if (search->entry) return;
  search->entry = NEW(cache->arena, CacheEntry, 1);
  search->entry->twin = *search->node;
  search->entry->alone = (OnnxGraph){.name = search->node->name, .node_count = 1, .nodes = &search->entry->twin};
  arena_defer(cache->arena, destroy_entry, search->entry);
  LIST_PUSH(cache->arena, &cache->entry_list, search->entry);
  table_put(cache->arena, &cache->entries, &search->node, sizeof(void *), search->entry);
}

CacheEntry *variant_cache_entry(VariantCache *cache, const OnnxNode *node) {
  EntrySearch search = {cache, node, NULL};
  with_lock(cache->lock, find_entry, &search);
  return search.entry;
}

void variant_cache_copy_list(VariantCache *cache, const CacheEntry *entry, VariantList *copy) {
  os_lock(cache->lock);
  *copy = entry->list;
  for (int i = 0; i < copy->count; i++) variant_retain(copy->items[i]);
  os_unlock(cache->lock);
}

// The name outlives the variant, as the values that carry it may.
static const char *symbol_of(VariantCache *cache, Arena *scratch, Dim size) {
  if (dim_is_const(size)) return NULL;
  Text text = {.arena = scratch};
  dim_print(&text, size);
  char *symbol = table_get(&cache->symbols, text.chars, text.length);
  if (symbol) return symbol;
  symbol = arena_printf(cache->arena, "%s", text_string(&text));
  table_put(cache->arena, &cache->symbols, text.chars, text.length, symbol);
  return symbol;
}

typedef struct OutputNaming {
  VariantCache *cache;
  Variant *variant;
} OutputNaming;

static void name_output_sizes(void *context) {
  const OutputNaming *naming = context;
  Variant *variant = naming->variant;
  const Segment *segment = variant->segment;
  variant->output_symbols =
      arena_allocate(variant->arena, (size_t)segment->outputs.count, sizeof *variant->output_symbols);
  for (int i = 0; i < segment->outputs.count; i++) {
    const Shape *shape = &segment->outputs.items[i].shape;
    for (int axis = 0; axis < shape->rank; axis++)
      variant->output_symbols[i][axis] = symbol_of(naming->cache, variant->arena, shape->dims[axis]);
  }
}

static Variant *remove_variant(VariantList *list, int index) {
  Variant *variant = list->items[index];
  memmove(&list->items[index], &list->items[index + 1], (size_t)(--list->count - index) * sizeof(Variant *));
  return variant;
}

static unsigned last_use(const VariantList *list, int index) { return atomic_load(&list->items[index]->last_use); }

static int least_recent(const VariantList *list) {
  int oldest = 0;
  for (int i = 1; i < list->count; i++)
    if (last_use(list, i) < last_use(list, oldest)) oldest = i;
  return oldest;
}

// Removes the least recently used spare variant, if the spare ones take more than `limit` bytes. A variant is spare if
// another at its node has been used later.
static Variant *evict_spare(VariantCache *cache, size_t limit) {
  CacheEntry *owner = NULL;
  int oldest = 0;
  size_t bytes = 0;
  for (int i = 0; i < cache->entry_list.count; i++) {
    const VariantList *list = &cache->entry_list.items[i]->list;
    unsigned latest = 0;
    for (int j = 0; j < list->count; j++) latest = MAX(latest, last_use(list, j));
    for (int j = 0; j < list->count; j++) {
      if (last_use(list, j) >= latest) continue;
      bytes += list->items[j]->bytes;
      if (owner && last_use(&owner->list, oldest) <= last_use(list, j)) continue;
      owner = cache->entry_list.items[i];
      oldest = j;
    }
  }
  if (bytes <= limit) return NULL;
  atomic_store(&owner->version, ++owner->list.version);
  return remove_variant(&owner->list, oldest);
}

static void shrink_to(VariantCache *cache, size_t limit) {
  for (;;) {
    os_lock(cache->lock);
    Variant *evicted = evict_spare(cache, limit);
    os_unlock(cache->lock);
    if (!evicted) return;
    variant_release(evicted);
  }
}

void variant_cache_trim(VariantCache *cache) {
  shrink_to(cache, 0);
  atomic_fetch_add(&cache->clock, 1);
}

static bool is_for_hot_shape(const CompileJob *job) { return job->is_in_background && !job->inputs->with_symbols; }

// Any other new variant goes last, so that shapes stay with the variant that first served them.
static void publish(const CompileJob *job, Variant *variant) {
  VariantCache *cache = job->cache;
  VariantList *list = &job->entry->list;
  atomic_fetch_add(&cache->compilations, !variant->is_host_step);
  atomic_fetch_add(&cache->clock, !variant->is_host_step);
  variant_cache_touch(cache, variant);
  const Arena *nodes = variant->segment->graph->node_arena;
  variant->bytes = arena_bytes(variant->arena) + (nodes ? arena_bytes(nodes) : 0);
  os_lock(cache->lock);
  Variant *evicted = list->count == MAX_VARIANTS ? remove_variant(list, least_recent(list)) : NULL;
  if (is_for_hot_shape(job)) memmove(&list->items[1], &list->items[0], (size_t)list->count * sizeof(Variant *));
  list->items[is_for_hot_shape(job) ? 0 : list->count] = variant;
  bool has_siblings = list->count++ > 0;
  atomic_store(&job->entry->version, ++list->version);
  os_unlock(cache->lock);
  if (evicted) variant_release(evicted);
  if (has_siblings) shrink_to(cache, MAX_SPARE_BYTES);
}

static void log_variant(const CompileJob *job, const Variant *variant, int64_t start_ns) {
  const OnnxNode *first = &variant->graph->nodes[variant->first_node];
  if (variant->is_host_step) {
    log_message(TERCEL_LOG_INFO, "node '%s' (%s) runs on the host", first->name, first->op);
    return;
  }
  log_message(TERCEL_LOG_INFO, "compiled %d nodes from '%s' (%s) into %d steps for %s shapes in %.1f ms%s",
              variant->segment->end_node - variant->first_node, first->name, first->op, variant->plan->steps.count,
              variant->is_specialized ? "fixed" : "symbolic", (double)(os_now_ns() - start_ns) * 1e-6,
              is_for_hot_shape(job)   ? ", because the shape runs often"
              : job->is_in_background ? ", because other kernels suit them better"
                                      : "");
}

static void compile_and_publish(void *context) {
  CompileJob *job = context;
  VariantCache *cache = job->cache;
  if (atomic_load(&job->entry->version) != job->version && !job->is_in_background) return;
  if (atomic_load(&cache->is_closing)) return;
  int64_t start_ns = os_now_ns();
  job->arena = arena_create();
  Variant *variant = variant_compile(job->arena, &cache->compiler, job->inputs);
  if (job->is_in_background && variant->is_host_step) return;
  with_lock(cache->lock, name_output_sizes, &(OutputNaming){cache, variant});
  job->arena = NULL;
  job->is_done = true;
  if (!variant->is_host_step) release_retired(cache);
  log_variant(job, variant, start_ns);
  publish(job, variant);
}

static bool try_job(CompileJob *job, Error *error) {
  os_lock(job->cache->compile_lock);
  // A device whose driver refuses a kernel may lower its target, for which the job is then done again.
  const Target *target = &job->cache->compiler.device->target;
  bool succeeded;
  int losses;
  do {
    losses = target->losses;
    succeeded = try_call(compile_and_publish, job, error);
    arena_destroy(job->arena);
    job->arena = NULL;
  } while (!succeeded && target->losses != losses);
  os_unlock(job->cache->compile_lock);
  return succeeded;
}

// Sizes that earlier segments took for constant, or that host steps made, turn symbolic once they are seen to change.
static void generalize(CompileInputs *inputs, const Variant *earlier) {
  for (int i = 0; !earlier->is_host_step && i < earlier->segment->inputs.count; i++) {
    const SegmentInput *input = &earlier->segment->inputs.items[i];
    KnownValue *known = compile_inputs_find(inputs, input->value);
    if (!known || known->live.rank != input->shape.rank) continue;
    for (int axis = 0; axis < input->shape.rank; axis++) {
      Dim before = input->shape.dims[axis];
      int64_t size = known->live.sizes[axis];
      bool is_unchanged = known->growth.into ? dim_hint(before) == size : dim_is(before, size);
      if (!known->live.symbols[axis] && !(inputs->grows && size == 1) && !is_unchanged) known->live.symbols[axis] = "";
    }
  }
}

static void generalize_from_all(void *context) {
  const CompileJob *job = context;
  for (int i = 0; i < job->entry->list.count; i++) generalize(job->inputs, job->entry->list.items[i]);
}

bool variant_cache_compile(VariantCache *cache, CacheEntry *entry, unsigned version, CompileInputs *inputs) {
  CompileJob job = {.cache = cache, .entry = entry, .version = version, .inputs = inputs};
  if (cache->compiler.specialize != SPECIALIZE_EAGER && !inputs->keeps_sizes)
    with_lock(cache->lock, generalize_from_all, &job);
  Error error;
  if (!try_job(&job, &error)) rethrow(&error);
  return job.is_done;
}

void variant_cache_precompile(VariantCache *cache, CompileInputs *inputs) {
  CompileJob job = {.cache = cache, .entry = variant_cache_entry(cache, inputs->graph->nodes), .inputs = inputs};
  Error error;
  if (!try_job(&job, &error) && !inputs->lacked_contents) rethrow(&error);
}

// A failure only costs speed: the symbolic variant goes on serving the shape.
static void work_in_background(void *context) {
  CompileJob *job = context;
  Error error;
  if (!try_job(job, &error))
    log_message(TERCEL_LOG_WARNING, "a frequent shape keeps its symbolic kernels: %s", error.message);
  atomic_fetch_sub(&job->cache->background_holders, 1);
}

typedef struct BackgroundRequest {
  VariantCache *cache;
  CacheEntry *entry;
  bool with_symbols;
  void (*capture)(CompileInputs *inputs, void *context);
  void *context;
} BackgroundRequest;

static void launch_background(void *context) {
  const BackgroundRequest *request = context;
  VariantCache *cache = request->cache;
  end_background(cache);
  Arena *arena = cache->background_arena = arena_create();
  CompileJob *job = NEW(arena, CompileJob, 1);
  *job = (CompileJob){
      .cache = cache, .entry = request->entry, .inputs = NEW(arena, CompileInputs, 1), .is_in_background = true};
  *job->inputs = (CompileInputs){.arena = arena, .with_symbols = request->with_symbols, .is_optional = true};
  request->capture(job->inputs, request->context);
  if (request->with_symbols && !job->inputs->keeps_sizes) with_lock(cache->lock, generalize_from_all, job);
  if (!cache->compiler.device->is_adopted) cache->background_thread = os_thread_start(arena, work_in_background, job);
  if (!cache->background_thread) work_in_background(job);
}

bool variant_cache_specialize(VariantCache *cache, CacheEntry *entry, unsigned version, bool with_symbols,
                              void (*capture)(CompileInputs *inputs, void *context), void *context) {
  int idle = 0;
  if (!atomic_compare_exchange_strong(&cache->background_holders, &idle, 2)) return false;
  bool is_current = atomic_load(&entry->version) == version; // or another context has just had this shape compiled
  bool is_wanted = is_current && entry->background_variants[with_symbols] < MAX_BACKGROUND_VARIANTS;
  entry->background_variants[with_symbols] += is_wanted;
  Error error;
  bool succeeded = !is_wanted || try_call(launch_background,
                                          &(BackgroundRequest){cache, entry, with_symbols, capture, context}, &error);
  atomic_fetch_sub(&cache->background_holders, is_wanted && succeeded ? 1 : 2);
  if (!succeeded) rethrow(&error);
  return is_current;
}

void variant_cache_settle(VariantCache *cache) {
  while (atomic_load(&cache->background_holders)) {
    os_lock(cache->compile_lock); // the job holds it for nearly all of its time
    os_unlock(cache->compile_lock);
    os_yield();
  }
}

static void retire_variants(void *context) {
  VariantCache *cache = context;
  for (int i = 0; i < cache->entry_list.count; i++) {
    CacheEntry *entry = cache->entry_list.items[i];
    atomic_store(&entry->version, ++entry->list.version);
    for (; entry->list.count; entry->list.count--)
      LIST_PUSH(cache->arena, &cache->retired, entry->list.items[entry->list.count - 1]);
    memset(entry->background_variants, 0, sizeof entry->background_variants);
  }
}

void variant_cache_retire(VariantCache *cache) { with_lock(cache->lock, retire_variants, cache); }
