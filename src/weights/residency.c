// Deals weights to blocks, and evicts blocks in the order that costs a run least.
#include "weights/residency.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/os/os.h"
#include "weights/phases.h"

enum {
  SHARES_OF_THE_LIMIT = 32, // a block or a phase takes one, so little more streams than must
  MOST_BLOCKS = 256,        // for one plan, besides those that a single weight fills
  MOST_BLOCK_BYTES = 1 << 30,
  MOST_PHASE_BYTES = 64 << 20,
  SMALL_WEIGHT_BYTES = 256 << 10, // to start its copy takes about as long as the copy itself
  MOST_MARGIN_BYTES = 256 << 20,  // of free memory, for inputs, outputs and the driver's own needs
};

// A block's memory on the device or on the host.
typedef struct Allocation {
  Device *device;
  HostBlock memory;
  bool is_on_host;
  atomic_int references;
} Allocation;

// Blocks are evicted in this order.
typedef enum BlockKind { BLOCK_SPARSE, BLOCK_DENSE, BLOCK_SMALL } BlockKind;

struct WeightBlock {
  Residency *residency;
  WeightBlock *next;
  Allocation *allocation;
  uint64_t bytes, largest;
  BlockKind kind;
  uint32_t turn; // orders equal blocks so that any first few are spread over the model
  int users;
  bool is_published, is_evicted, is_chosen;
};

struct Residency {
  Device *device;
  WeightLimits limits;
  bool streams;
  atomic_uint version;
  OsMutex *lock; // guards the rest, and the blocks
  WeightBlock *blocks;
  uint64_t resident_bytes, set_aside, largest_workspace;
};

Residency *residency_create(Arena *arena, Device *device, WeightLimits limits) {
  Residency *residency = NEW(arena, Residency, 1);
  residency->device = device;
  residency->limits = limits;
  residency->streams = weights_may_stream(device, limits);
  residency->lock = os_mutex_create(arena);
  return residency;
}

unsigned residency_version(const Residency *residency) {
  return atomic_load_explicit(&residency->version, memory_order_relaxed);
}

// ---- Allocations ----

static void release_allocation(void *context) {
  Allocation *allocation = context;
  if (!allocation || atomic_fetch_sub(&allocation->references, 1) > 1) return;
  const DeviceOps *ops = allocation->device->ops;
  if (allocation->memory.block)
    (allocation->is_on_host ? ops->streaming->release_host : ops->release)(allocation->device,
                                                                           allocation->memory.block);
  heap_free(allocation);
}

// Its one reference belongs to `holder`.
static Allocation *allocation_create(Arena *holder, Device *device, uint64_t bytes, bool is_on_host) {
  Allocation *allocation = heap_allocate(sizeof *allocation);
  *allocation = (Allocation){.device = device, .is_on_host = is_on_host, .references = 1};
  arena_defer(holder, release_allocation, allocation);
  if (is_on_host)
    allocation->memory = device->ops->streaming->allocate_host(device, (size_t)MAX(bytes, 1));
  else
    allocation->memory.block = device->ops->allocate(device, (size_t)MAX(bytes, 1));
  return allocation;
}

static void move_to(WeightBlock *block, Allocation *allocation) {
  Residency *residency = block->residency;
  if (block->allocation && !block->is_evicted) residency->resident_bytes -= block->bytes;
  release_allocation(block->allocation);
  block->allocation = allocation;
  if (!allocation) return;
  atomic_fetch_add(&allocation->references, 1);
  block->is_evicted = allocation->is_on_host;
  if (!block->is_evicted) residency->resident_bytes += block->bytes;
}

WeightHome residency_hold(Arena *holder, const WeightPlace *place) {
  if (!place->block) return (WeightHome){.memory = place->memory};
  os_lock(place->block->residency->lock);
  Allocation *allocation = place->block->allocation;
  atomic_fetch_add(&allocation->references, 1);
  os_unlock(place->block->residency->lock);
  arena_defer(holder, release_allocation, allocation);
  size_t offset = place->memory.offset;
  char *mapped = allocation->memory.mapped;
  return (WeightHome){{allocation->memory.block, offset}, allocation->is_on_host, mapped ? mapped + offset : NULL};
}

void residency_publish(const WeightPlace *place) {
  os_lock(place->block->residency->lock);
  place->block->is_published = true;
  os_unlock(place->block->residency->lock);
}

void residency_remove(WeightPlace place) {
  WeightBlock *block = place.block;
  if (!block) return;
  Residency *residency = block->residency;
  os_lock(residency->lock);
  if (!--block->users) {
    WeightBlock **link = &residency->blocks;
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    move_to(block, NULL);
    heap_free(block);
  }
  os_unlock(residency->lock);
}

// ---- The limit ----

typedef struct Limit {
  uint64_t bytes; // for resident weights and one workspace
  const char *holder, *verb;
} Limit;

static Limit find_limit(const Residency *residency, uint64_t held) {
  Device *device = residency->device;
  const StreamingOps *streaming = residency->streams ? device->ops->streaming : NULL;
  Limit limit = {(uint64_t)device->memory_bytes, device->name, "has"};
  if (!limit.bytes || limit.bytes > SIZE_MAX / 2) // offsets into a GPU's memory are size_t too
    limit = (Limit){SIZE_MAX / 2, "the address space", "has"};
  int64_t vacant = streaming && streaming->free_bytes ? streaming->free_bytes(device) : -1;
  uint64_t usable = (uint64_t)(vacant - MIN(vacant / 8, MOST_MARGIN_BYTES)) + residency->resident_bytes + held;
  if (vacant >= 0 && usable < limit.bytes) limit = (Limit){usable, device->name, "has room for"};
  uint64_t budget = residency->limits.memory_budget, left = budget - MIN(budget, residency->set_aside);
  return budget && left < limit.bytes ? (Limit){left, "option memory_budget", "allows"} : limit;
}

static uint64_t phase_bytes(Limit limit) { return MIN(limit.bytes / SHARES_OF_THE_LIMIT, MOST_PHASE_BYTES); }

typedef struct SetAside {
  Residency *residency;
  uint64_t bytes;
} SetAside;

static void give_back(void *context) {
  const SetAside *aside = context;
  os_lock(aside->residency->lock);
  aside->residency->set_aside -= aside->bytes;
  os_unlock(aside->residency->lock);
}

void residency_set_aside(Residency *residency, Arena *arena, uint64_t bytes) {
  SetAside *aside = arena_copy(arena, &(SetAside){residency, bytes}, sizeof *aside);
  os_lock(residency->lock);
  residency->set_aside += bytes;
  os_unlock(residency->lock);
  arena_defer(arena, give_back, aside);
}

bool residency_has_room(Residency *residency, uint64_t workspace, uint64_t held) {
  os_lock(residency->lock);
  bool has_room = residency->resident_bytes + workspace <= find_limit(residency, held).bytes;
  os_unlock(residency->lock);
  return has_room;
}

// ---- Choosing what streams ----

typedef struct Eviction {
  Arena *scratch;
  const PlanWeights *weights;
  Limit limit;
  uint64_t temporaries, held;
  uint64_t resident, most_resident; // without the chosen blocks, and what the option weight_budget allows
  LIST(WeightBlock *) candidates;
  const bool *is_fresh;
  bool must_fit;
  Queue *queue;
  uint64_t window; // the need that the last call of `fits` found
  bool overlaps;
} Eviction;

static bool *copied_buffers(Arena *arena, const PlanWeights *weights, bool if_all_were_evicted) {
  bool *is_copied = NEW(arena, bool, weights->plan->buffers.count);
  for (int i = 0; i < weights->plan->buffers.count; i++) {
    const WeightBlock *block = weights->places[i] ? weights->places[i]->block : NULL;
    is_copied[i] = block && (if_all_were_evicted || block->is_evicted || block->is_chosen) && !weights->is_sparse[i];
  }
  return is_copied;
}

static void measure_window(Arena *scratch, void *context) {
  Eviction *e = context;
  const Plan *plan = e->weights->plan;
  const bool *is_copied = copied_buffers(scratch, e->weights, false);
  e->window = e->overlaps ? phases_divide(scratch, plan, is_copied, phase_bytes(e->limit), SIZE_MAX / 2).window
                          : phases_least_window(scratch, plan, is_copied);
}

static bool fits(Eviction *e, bool overlaps) {
  if (e->resident + e->temporaries > e->limit.bytes) return false;
  e->overlaps = overlaps;
  with_scratch_arena(measure_window, e);
  return e->resident + e->temporaries + e->window <= e->limit.bytes;
}

static void require_room(const Eviction *e) {
  unsigned long long weights = e->resident, temporaries = e->temporaries;
  const char *which = "weights";
  if (e->weights->residency->streams && !e->must_fit) {
    uint64_t of_a_step =
        phases_least_window(e->scratch, e->weights->plan, copied_buffers(e->scratch, e->weights, true));
    if (of_a_step < weights) which = "the weights of one step";
    weights = of_a_step;
  }
  if (weights + temporaries <= e->limit.bytes) return;
  fail(ERROR_MEMORY, "out of memory: the model needs %llu bytes (%llu of %s and %llu of temporaries), but %s %s %llu",
       weights + temporaries, weights, which, temporaries, e->limit.holder, e->limit.verb,
       (unsigned long long)e->limit.bytes);
}

// A block with a large weight goes late, since the window would have to hold that weight anyway.
static int compare_blocks(const void *a, const void *b) {
  const WeightBlock *x = *(WeightBlock *const *)a, *y = *(WeightBlock *const *)b;
  if (x->kind != y->kind) return x->kind < y->kind ? -1 : 1;
  if (x->largest != y->largest) return x->largest < y->largest ? -1 : 1;
  return (x->turn > y->turn) - (x->turn < y->turn);
}

// Small weights stay unless the plan could not run otherwise, or none at all may stay.
static void choose(Eviction *e) {
  if (!e->weights->residency->streams || !e->candidates.count) return;
  qsort((void *)e->candidates.items, (size_t)e->candidates.count, sizeof(WeightBlock *), compare_blocks);
  for (int i = 0; i < e->candidates.count; i++) {
    WeightBlock *block = e->candidates.items[i];
    if (e->resident <= e->most_resident && fits(e, block->kind != BLOCK_SMALL)) return;
    block->is_chosen = true;
    e->resident -= block->bytes;
  }
}

static void forget_choice(void *context) {
  for (WeightBlock *block = ((Residency *)context)->blocks; block; block = block->next) block->is_chosen = false;
}

static void with_eviction(void *context, void (*body)(Arena *scratch, void *eviction)) {
  Residency *residency = ((Eviction *)context)->weights->residency;
  Error error;
  os_lock(residency->lock);
  bool succeeded = try_with_scratch_arena(body, context, &error);
  forget_choice(residency);
  os_unlock(residency->lock);
  if (!succeeded) rethrow(&error);
}

// ---- New weights ----

static WeightBlock *add_block(Eviction *e, BlockKind kind) {
  Residency *residency = e->weights->residency;
  LIST_PUSH(e->scratch, &e->candidates, NULL);
  WeightBlock *block = e->candidates.items[e->candidates.count - 1] = heap_allocate(sizeof *block);
  *block = (WeightBlock){.residency = residency,
                         .next = residency->blocks,
                         .kind = kind,
                         .turn = (uint32_t)e->candidates.count * UINT32_C(0x9e3779b9)};
  return residency->blocks = block;
}

static void add_to_block(Eviction *e, WeightBlock *block, int buffer) {
  uint64_t bytes = weight_room(e->weights->plan->buffers.items[buffer]);
  *e->weights->places[buffer] = (WeightPlace){block, {NULL, (size_t)block->bytes}};
  block->users++;
  block->bytes += bytes;
  block->largest = MAX(block->largest, MAX(bytes, phase_bytes(e->limit)));
  e->resident += bytes;
}

// Dense weights go round the blocks, so that what streams is spread over the model and its copies hide behind the rest.
static void deal_to_blocks(Eviction *e, uint64_t total, uint64_t block_bytes) {
  const Plan *plan = e->weights->plan;
  int count = (int)(total / block_bytes + 1), next = 0;
  WeightBlock **dense = NEW(e->scratch, WeightBlock *, count), *small = NULL;
  for (int i = 0; i < plan->buffers.count; i++) {
    if (!e->is_fresh[i]) continue;
    uint64_t bytes = weight_room(plan->buffers.items[i]);
    bool is_small = count > 1 && bytes < MIN(SMALL_WEIGHT_BYTES, block_bytes / 8);
    bool is_sparse = count > 1 && !is_small && e->weights->is_sparse[i];
    WeightBlock *own = NULL, **block = is_small                           ? &small
                                       : is_sparse || bytes > block_bytes ? &own
                                                                          : &dense[next++ % count];
    if (!*block || (*block)->bytes + bytes > block_bytes)
      *block = add_block(e, is_small ? BLOCK_SMALL : is_sparse ? BLOCK_SPARSE : BLOCK_DENSE);
    add_to_block(e, *block, i);
  }
}

static void add(Arena *scratch, void *context) {
  Eviction *e = context;
  Residency *residency = e->weights->residency;
  const Plan *plan = e->weights->plan;
  WeightLimits limits = residency->limits;
  uint64_t total = 0;
  for (int i = 0; i < plan->buffers.count; i++) total += e->is_fresh[i] ? weight_room(plan->buffers.items[i]) : 0;
  e->scratch = scratch;
  e->limit = find_limit(residency, residency->largest_workspace);
  e->resident = residency->resident_bytes;
  e->most_resident = MIN(limits.weight_budget ? limits.weight_budget : UINT64_MAX,
                         e->resident + total - total * (uint64_t)limits.streamed_percent / 100);
  uint64_t kept = e->most_resident < e->resident + total ? MIN(total, e->limit.bytes) : e->limit.bytes;
  uint64_t block_bytes = MIN(MAX(kept / SHARES_OF_THE_LIMIT, total / MOST_BLOCKS) + 1, MOST_BLOCK_BYTES);
  deal_to_blocks(e, total, residency->device->ops->streaming ? block_bytes : UINT64_MAX);
  require_room(e);
  e->temporaries = MAX(e->temporaries, residency->largest_workspace);
  if (!e->must_fit || e->resident > e->most_resident) choose(e);
  uint64_t evicted = 0;
  for (int i = 0; i < e->candidates.count; i++) {
    WeightBlock *block = e->candidates.items[i];
    move_to(block, allocation_create(scratch, residency->device, block->bytes, block->is_chosen));
    evicted += block->is_chosen ? block->bytes : 0;
  }
  if (evicted)
    log_message(TERCEL_LOG_INFO, "%llu of %llu bytes of weights stay in the host's memory, and stream",
                (unsigned long long)evicted, (unsigned long long)total);
}

void residency_add(const PlanWeights *weights, const bool *is_fresh, uint64_t temporaries, bool must_fit) {
  with_eviction(&(Eviction){.weights = weights, .temporaries = temporaries, .is_fresh = is_fresh, .must_fit = must_fit},
                add);
}

// ---- Room for a workspace ----

static void evict(const Eviction *e, WeightBlock *block) {
  Residency *residency = block->residency;
  const DeviceOps *ops = residency->device->ops;
  Allocation *host = allocation_create(e->scratch, residency->device, block->bytes, true);
  if (host->memory.mapped) {
    ops->download(e->queue, host->memory.mapped, (Memory){block->allocation->memory.block, 0}, (size_t)block->bytes);
    ops->wait(e->queue);
  }
  move_to(block, host);
  atomic_fetch_add(&residency->version, 1);
}

static void make_room(Arena *scratch, void *context) {
  Eviction *e = context;
  Residency *residency = e->weights->residency;
  e->scratch = scratch;
  e->limit = find_limit(residency, e->held);
  uint64_t before = e->resident = residency->resident_bytes;
  e->most_resident = UINT64_MAX;
  require_room(e);
  for (WeightBlock *block = residency->blocks; block; block = block->next)
    if (block->is_published && !block->is_evicted) LIST_PUSH(scratch, &e->candidates, block);
  choose(e);
  for (int i = 0; i < e->candidates.count; i++)
    if (e->candidates.items[i]->is_chosen) evict(e, e->candidates.items[i]);
  if (e->resident < before)
    log_message(TERCEL_LOG_INFO, "%llu more bytes of weights stream, to make room for %llu of temporaries",
                (unsigned long long)(before - e->resident), (unsigned long long)e->temporaries);
  // What another thread is still preparing cannot be evicted, so the limit may be exceeded until that has ended.
  e->overlaps = false;
  with_scratch_arena(measure_window, e);
  e->window = MAX(e->window, e->limit.bytes - MIN(e->limit.bytes, e->resident + e->temporaries));
  residency->largest_workspace = MAX(residency->largest_workspace, e->temporaries);
}

WindowSize residency_make_room(const PlanWeights *weights, Queue *queue, uint64_t temporaries, uint64_t held) {
  Eviction e = {.weights = weights, .temporaries = temporaries, .held = held, .queue = queue};
  with_eviction(&e, make_room);
  return (WindowSize){e.window, phase_bytes(e.limit)};
}
