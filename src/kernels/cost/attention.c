// Lists the tilings of attention that fit a card, and ranks them by a cost model. Its constants, in nanoseconds, are a
// least-squares fit to 460 kernels of 16 shapes on a Hopper card.
#include "kernels/cost/attention.h"

#include <math.h>

enum { SCHEDULERS = 4, SPARE_REGISTERS = 40 };
enum { MAX_QUERY_PARTS = 8, MAX_KEY_PARTS = 4, MAX_SUBGROUPS = 20, FRAGMENT_KEYS = 16 };

typedef struct Candidate {
  AttentionTiling tiling;
  double nanoseconds;
} Candidate;

typedef struct Search {
  const AttentionKernel *kernel;
  const Target *target;
  int64_t heads, queries, keys, most_keys;
  LIST(Candidate) ranking;
} Search;

static int block_queries(const AttentionTiling *t) { return t->query_parts * t->rows * 8; }
static int block_keys(const AttentionTiling *t) { return t->key_parts * t->keys; }
static int subgroups(const AttentionTiling *t) { return t->query_parts * t->key_parts; }

static int registers(const AttentionKernel *s, const AttentionTiling *t) {
  return t->rows * (t->keys + s->value_dim + (t->holds_queries ? s->head_dim / 2 : 0)) / 4 + SPARE_REGISTERS;
}

static void lay_out(const AttentionKernel *s, AttentionTiling *t) {
  t->stage_bytes = block_keys(t) * (attention_pitch(s->head_dim) + attention_pitch(s->value_dim));
  t->query_tile = (t->stages - t->holds_queries) * t->stage_bytes;
  int merge_bytes = t->key_parts > 1 ? (subgroups(t) * WARP_SIZE * (s->value_dim / 8 + 1) + 1) * VECTOR_BYTES : 0;
  int query_end = t->query_tile + block_queries(t) * attention_pitch(s->head_dim);
  t->shared_bytes = MAX(MAX(t->stages * t->stage_bytes, query_end), merge_bytes);
}

// What one subgroup spends on one block of keys: products, softmax, copies and reads of shared memory.
static double turn_time(const AttentionKernel *s, const AttentionTiling *t) {
  double both = s->head_dim + s->value_dim, products = t->rows * t->keys * both / 256;
  double copies = block_keys(t) * both / (8.0 * WARP_SIZE * subgroups(t));
  double reads = (t->keys * both + (t->holds_queries ? 0 : t->rows * 8 * s->head_dim)) / 64;
  return 2.39 * products + t->rows * (0.55 * t->keys + 19.6) + 9.9 * copies + 0.77 * reads;
}

static double cost(const Search *search, const AttentionTiling *t) {
  const AttentionKernel *s = search->kernel;
  int64_t blocks = ceil_div(search->keys, block_keys(t)), busy_groups = blocks >= LONG_BLOCKS ? t->key_groups : 1;
  int64_t groups = search->heads * ceil_div(search->queries, block_queries(t)) * busy_groups;
  int by_registers = search->target->sm_registers / SCHEDULERS /
                     (MIN(registers(s, t), search->target->max_thread_registers) * WARP_SIZE) * SCHEDULERS /
                     subgroups(t);
  int by_memory = search->target->sm_shared_bytes / (t->shared_bytes + search->target->reserved_shared_bytes);
  int64_t rounds = ceil_div(groups, search->target->sm_count),
          together = MAX(MIN(MIN(by_registers, by_memory), rounds), 1);
  double waves = (double)rounds / (double)together, turns = (double)ceil_div(blocks, busy_groups);
  if (s->desc->rule.causal) {
    double seen = MAX((double)search->keys - (double)(search->queries - block_queries(t) - block_keys(t)) / 2, 1);
    turns = MIN(turns, MAX(seen / block_keys(t) / (double)busy_groups, 0.81 * turns / waves));
  }
  // The subgroups of a lone group all wait at the same barriers.
  double in_line = (double)ceil_div(subgroups(t) * together, SCHEDULERS);
  double turn = turn_time(s, t) * (in_line * (together == 1 ? 1.07 : 1) + 0.27) + 31;
  double ends = 1877 + 0.253 * (double)together * block_queries(t) * s->value_dim + (busy_groups > 1 ? 1818 : 0);
  if (t->key_parts > 1) ends += 42 * t->rows * (1 + in_line * s->value_dim / 64);
  return waves * (turns * turn + ends);
}

static bool fits(const Search *search, const AttentionTiling *t) {
  const Target *target = search->target;
  int in_line = (int)ceil_div(subgroups(t), SCHEDULERS);
  // The next kernel starts early only if it finds room.
  bool leaves_room = !target->has_dependent_launch || t->keys <= 32;
  return subgroups(t) <= MAX_SUBGROUPS && t->shared_bytes <= target->group_shared_bytes / (leaves_room ? 1 : 2) &&
         registers(search->kernel, t) <= MIN(search->target->sm_registers / SCHEDULERS / WARP_SIZE / in_line,
                                             search->target->max_thread_registers) +
                                             5;
}

static void consider(Search *search, AttentionTiling t) {
  int64_t most_blocks = ceil_div(search->most_keys, block_keys(&t));
  t.stages = most_blocks > 1 ? 2 : 1;
  if (t.holds_queries && (t.stages == 1 || search->kernel->head_dim > MAX_HELD_DEPTH)) return;
  bool has_idle_half = search->keys <= block_keys(&t) / 2 && block_keys(&t) > FRAGMENT_KEYS;
  if (has_idle_half || (int64_t)(t.query_parts - 1) * t.rows * 8 >= MAX(search->queries, 1)) return;
  int64_t spare = search->target->sm_count / MAX(search->heads * ceil_div(search->queries, block_queries(&t)), 1);
  bool may_meet = t.key_parts > 1 && t.rows == 2 && most_blocks >= LONG_BLOCKS;
  t.key_groups = may_meet ? (int)MAX(MIN(MIN(spare, most_blocks), MAX_KEY_GROUPS), 1) : 1;
  lay_out(search->kernel, &t);
  if (search->ranking.count && !fits(search, &t)) return; // the first is the smallest, and serves in any case

  Candidate candidate = {t, cost(search, &t)};
  LIST_PUSH(search->kernel->gen->arena, &search->ranking, candidate);
  Candidate *place = &search->ranking.items[search->ranking.count - 1];
  for (; place > search->ranking.items && place[-1].nanoseconds > candidate.nanoseconds; place--) *place = place[-1];
  *place = candidate;
}

AttentionTiling attention_tiling_choose(const AttentionKernel *kernel) {
  const Step *step = kernel->gen->step;
  const Axis *axes = step->body.axes;
  Search search = {.kernel = kernel,
                   .target = kernel->gen->target,
                   .heads = dim_hint(axes[0].extent) * dim_hint(axes[1].extent),
                   .queries = dim_hint(axes[2].extent),
                   .keys = typical_size(step->attention.keys),
                   .most_keys = MIN(dim_high(step->attention.keys), INT32_MAX)};
  AttentionTiling t = {0};
  for (t.rows = 2; t.rows <= MAX_SCORE_ROWS; t.rows *= 2)
    for (t.query_parts = 1; t.query_parts <= MAX_QUERY_PARTS; t.query_parts++)
      for (t.key_parts = 1; t.key_parts <= MAX_KEY_PARTS; t.key_parts *= 2)
        for (t.keys = FRAGMENT_KEYS; t.keys <= 64; t.keys *= 2)
          for (int holds = 0; holds < 2; holds++) {
            t.holds_queries = holds;
            consider(&search, t);
          }
  return search.ranking.items[gen_chosen_rank(kernel->gen, search.ranking.count)].tiling;
}
