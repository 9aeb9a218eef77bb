// Compiles variants one at a time, in the foreground or the background, and publishes them.
#include "compiler/variant_cache.h"

#include <string.h>

enum { MAX_HOT_VARIANTS = 16 }; // at one node; they never make way for each other, so results change only once

typedef struct Job {
  VariantCache *cache;
  Site *site;
  unsigned version;
  Situation *situation;
  bool is_hot, is_done;
  Arena *arena; // the variant's, until that is published
} Job;

struct VariantCache {
  Session *session;
  atomic_uint compilations; // also the clock by which variants age
  OsMutex *lock;            // guards what is in `arena` and the sites' lists; never held for long
  Arena *arena;
  Table sites, symbols;
  LIST(Site *) site_list;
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

VariantCache *variant_cache_create(Session *session) {
  VariantCache *cache = NEW(session->arena, VariantCache, 1);
  cache->session = session;
  cache->lock = os_mutex_create(session->arena);
  cache->compile_lock = os_mutex_create(session->arena);
  arena_defer(session->arena, destroy_cache, cache);
  cache->arena = arena_create();
  return cache;
}

int64_t variant_cache_compilations(const VariantCache *cache) { return atomic_load(&cache->compilations); }

void variant_cache_touch(const VariantCache *cache, Variant *variant) {
  unsigned now = atomic_load_explicit(&cache->compilations, memory_order_relaxed);
  if (atomic_load_explicit(&variant->last_use, memory_order_relaxed) != now)
    atomic_store_explicit(&variant->last_use, now, memory_order_relaxed);
}

static void destroy_site(void *context) {
  const Site *site = context;
  for (int i = 0; i < site->list.count; i++) variant_release(site->list.items[i]);
}

typedef struct SiteSearch {
  VariantCache *cache;
  const OnnxNode *node;
  Site *site;
} SiteSearch;

static void find_site(void *context) {
  SiteSearch *search = context;
  VariantCache *cache = search->cache;
  search->site = table_get(&cache->sites, &search->node, sizeof(void *));
  if (search->site) return;
  search->site = NEW(cache->arena, Site, 1);
  search->site->twin = *search->node;
  search->site->alone = (OnnxGraph){.name = search->node->name, .node_count = 1, .nodes = &search->site->twin};
  arena_defer(cache->arena, destroy_site, search->site);
  LIST_PUSH(cache->arena, &cache->site_list, search->site);
  table_put(cache->arena, &cache->sites, &search->node, sizeof(void *), search->site);
}

Site *variant_cache_site(VariantCache *cache, const OnnxNode *node) {
  SiteSearch search = {cache, node, NULL};
  with_lock(cache->lock, find_site, &search);
  return search.site;
}

void site_copy_list(VariantCache *cache, const Site *site, VariantList *copy) {
  os_lock(cache->lock);
  *copy = site->list;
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

typedef struct Naming {
  VariantCache *cache;
  Variant *variant;
} Naming;

static void name_output_sizes(void *context) {
  const Naming *naming = context;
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

static Variant *remove_stalest(VariantList *list) {
  int stalest = 0;
  for (int i = 1; i < list->count; i++)
    if (atomic_load(&list->items[i]->last_use) < atomic_load(&list->items[stalest]->last_use)) stalest = i;
  Variant *variant = list->items[stalest];
  memmove(&list->items[stalest], &list->items[stalest + 1], (size_t)(--list->count - stalest) * sizeof(Variant *));
  return variant;
}

// A new variant goes last, so that shapes stay with the variant that first served them.
static void publish(const Job *job, Variant *variant) {
  VariantCache *cache = job->cache;
  VariantList *list = &job->site->list;
  if (!variant->is_host_step) atomic_fetch_add(&cache->compilations, 1);
  variant_cache_touch(cache, variant);
  os_lock(cache->lock);
  Variant *evicted = list->count == MAX_VARIANTS ? remove_stalest(list) : NULL;
  if (job->is_hot) memmove(&list->items[1], &list->items[0], (size_t)list->count * sizeof(Variant *));
  list->items[job->is_hot ? 0 : list->count] = variant;
  list->count++;
  atomic_store(&job->site->version, ++list->version);
  os_unlock(cache->lock);
  if (evicted) variant_release(evicted);
}

static void compile_and_publish(void *context) {
  Job *job = context;
  VariantCache *cache = job->cache;
  if (atomic_load(&job->site->version) != job->version && !job->is_hot) return;
  if (atomic_load(&cache->is_closing)) return;
  job->arena = arena_create();
  Variant *variant = variant_compile(job->arena, cache->session, job->situation);
  if (job->is_hot && variant->is_host_step) return;
  with_lock(cache->lock, name_output_sizes, &(Naming){cache, variant});
  job->arena = NULL;
  job->is_done = true;
  if (!variant->is_host_step) release_retired(cache);
  publish(job, variant);
}

static bool try_job(Job *job, Error *error) {
  os_lock(job->cache->compile_lock);
  bool succeeded = try_call(compile_and_publish, job, error);
  arena_destroy(job->arena);
  os_unlock(job->cache->compile_lock);
  return succeeded;
}

// Sizes that earlier segments took for constant, or that host steps made, turn symbolic once they are seen to change.
static void generalize(Situation *situation, const Variant *earlier) {
  for (int i = 0; !earlier->is_host_step && i < earlier->segment->inputs.count; i++) {
    const SegmentInput *input = &earlier->segment->inputs.items[i];
    KnownValue *known = situation_find(situation, input->value);
    if (!known || known->live.rank != input->shape.rank) continue;
    for (int axis = 0; axis < input->shape.rank; axis++)
      if (!known->live.symbols[axis] && !(situation->grows && known->live.sizes[axis] == 1) &&
          !dim_is(input->shape.dims[axis], known->live.sizes[axis]))
        known->live.symbols[axis] = "";
  }
}

static void generalize_from_all(void *context) {
  const Job *job = context;
  for (int i = 0; i < job->site->list.count; i++) generalize(job->situation, job->site->list.items[i]);
}

bool site_compile(VariantCache *cache, Site *site, unsigned version, Situation *situation) {
  Job job = {.cache = cache, .site = site, .version = version, .situation = situation};
  if (cache->session->settings.specialize != SPECIALIZE_EAGER) with_lock(cache->lock, generalize_from_all, &job);
  Error error;
  if (!try_job(&job, &error)) rethrow(&error);
  return job.is_done;
}

typedef struct Preparing {
  VariantCache *cache;
  Progress progress;
} Preparing;

static void prepare_first_segment(Arena *scratch, void *context) {
  const Preparing *preparing = context;
  VariantCache *cache = preparing->cache;
  const Session *session = cache->session;
  Situation situation = {.arena = scratch, .graph = session->model->graph, .progress = preparing->progress};
  for (int i = 0; i < session->needed_inputs.count; i++) {
    const Port *port = session->needed_inputs.items[i];
    if (port->hinted) port = port->hinted;
    if (!port_is_fixed_tensor(port)) return;
    TensorType type = tensor_type(port->required.element, port->required.rank, port->required.sizes);
    situation_add(&situation, port->value, &type);
  }
  Job job = {.cache = cache, .site = variant_cache_site(cache, situation.graph->nodes), .situation = &situation};
  Error error;
  if (!try_job(&job, &error) && !situation.lacked_contents) rethrow(&error);
}

void variant_cache_prepare(VariantCache *cache, Progress progress) {
  if (cache->session->model->graph->node_count)
    with_scratch_arena(prepare_first_segment, &(Preparing){cache, progress});
}

// A failure only costs speed: the symbolic variant goes on serving the shape.
static void work_in_background(void *context) {
  Job *job = context;
  Error ignored;
  try_job(job, &ignored);
  atomic_fetch_sub(&job->cache->background_holders, 1);
}

typedef struct Launching {
  VariantCache *cache;
  Site *site;
  void (*capture)(Situation *situation, void *context);
  void *context;
} Launching;

static void launch_background(void *context) {
  const Launching *launching = context;
  VariantCache *cache = launching->cache;
  end_background(cache);
  Arena *arena = cache->background_arena = arena_create();
  Job *job = NEW(arena, Job, 1);
  *job = (Job){.cache = cache, .site = launching->site, .situation = NEW(arena, Situation, 1), .is_hot = true};
  job->situation->arena = arena;
  launching->capture(job->situation, launching->context);
  if (!cache->session->device->is_adopted) cache->background_thread = os_thread_start(arena, work_in_background, job);
  if (!cache->background_thread) work_in_background(job);
}

bool site_specialize(VariantCache *cache, Site *site, unsigned version,
                     void (*capture)(Situation *situation, void *context), void *context) {
  int idle = 0;
  if (!atomic_compare_exchange_strong(&cache->background_holders, &idle, 2)) return false;
  bool is_current = atomic_load(&site->version) == version; // or another context has just had this shape compiled
  bool is_wanted = is_current && site->hot_variants < MAX_HOT_VARIANTS;
  site->hot_variants += is_wanted;
  Error error;
  bool succeeded = !is_wanted || try_call(launch_background, &(Launching){cache, site, capture, context}, &error);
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
  for (int i = 0; i < cache->site_list.count; i++) {
    Site *site = cache->site_list.items[i];
    atomic_store(&site->version, ++site->list.version);
    for (; site->list.count; site->list.count--)
      LIST_PUSH(cache->arena, &cache->retired, site->list.items[site->list.count - 1]);
    site->hot_variants = 0;
  }
}

void variant_cache_retire(VariantCache *cache) { with_lock(cache->lock, retire_variants, cache); }
