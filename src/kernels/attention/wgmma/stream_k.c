// Stream-K for attention on wgmma. The key blocks of the last waves of tiles are dealt out evenly, so that no SM idles
// through a partial wave:
//
//     tiles           |    0    |    1    |    2    |    3    |
//     thread blocks   |     0      |      1      |     2      |
//
// A share is at least one tile long, and is taken from its last tile to its first. A thread block thus begins by
// starting a tile, which it suspends: it leaves O and the rows' statistics in scratch memory. The next thread block
// resumes that tile at its very end, so nothing is merged. If the state is not there even then, it takes the tile from
// its start and gets the same bits, so no thread block depends on another.
#include "kernels/attention/wgmma/wgmma.h"

// A place in the run of all tiles, whose lengths are their costs.
typedef struct Cut {
  Val tile, fraction; // the latter in units of 1 / TILE_WEIGHT
} Cut;

// `discount` is taken off the first tile of each head, which holds its last queries.
static Val position_of(const WgmmaAttention *w, Val tile, Val discount) {
  KirBuilder *k = w->k;
  Val per_head = gen_size(w->a.gen, attention_tiles_per_head(&w->a));
  Val heads = k_binary(k, KIR_UDIV, k_plus(k, k_add(k, tile, per_head), -1), per_head);
  return k_sub(k, k_times(k, tile, TILE_WEIGHT), k_mul(k, heads, discount));
}

static Cut cut_at(const WgmmaAttention *w, Val position, Val discount) {
  KirBuilder *k = w->k;
  Val per_head = gen_size(w->a.gen, attention_tiles_per_head(&w->a));
  Val head_weight = k_sub(k, k_times(k, per_head, TILE_WEIGHT), discount);
  Val head = k_binary(k, KIR_UDIV, position, head_weight), in_head = k_sub(k, position, k_mul(k, head, head_weight));
  Val first_weight = k_sub(k, k_int(k, TILE_WEIGHT), discount);
  Val even =
      k_select(k, k_binary(k, KIR_LT, in_head, first_weight),
               k_binary(k, KIR_UDIV, k_times(k, in_head, TILE_WEIGHT), first_weight), k_add(k, in_head, discount));
  return (Cut){k_add(k, k_mul(k, head, per_head), k_over(k, even, TILE_WEIGHT)), k_modulo(k, even, TILE_WEIGHT)};
}

StreamShare stream_share(const WgmmaAttention *w) {
  KirBuilder *k = w->k;
  Gen *gen = w->a.gen;
  Dim all = attention_tiles(&w->a), rows = dim_const(WGMMA_M);
  Dim whole_waves = dim_max(dim_plus(dim_div(all, w->thread_blocks), -w->dealt_waves), dim_const(0));
  Dim idle = dim_sub(dim_times(attention_tiles_per_head(&w->a), w->consumers), dim_ceil_div(w->a.desc->queries, rows));
  Val blocks = gen_size(gen, w->thread_blocks), tiles = gen_size(gen, all);
  Val first_tile = k_mul(k, gen_size(gen, whole_waves), blocks);
  Val discount = k_times(k, gen_size(gen, idle), idle_warpgroup_discount(w->consumers));
  Val dealt = k_sub(k, position_of(w, tiles, discount), position_of(w, first_tile, discount));
  discount = k_select(k, k_binary(k, KIR_LT, dealt, k_times(k, blocks, TILE_WEIGHT)), k_int(k, 0), discount);
  Val start = position_of(w, first_tile, discount);
  dealt = k_sub(k, position_of(w, tiles, discount), start);
  Cut cuts[2];
  for (int i = 0; i < 2; i++) {
    Val before = k_binary(k, KIR_UDIV, k_mul(k, k_plus(k, k_group(k, 0), i), dealt), blocks);
    cuts[i] = cut_at(w, k_add(k, start, before), discount);
  }
  Val last_tile = k_sub(k, cuts[1].tile, k_select(k, k_with(k, KIR_EQ, cuts[1].fraction, 0), k_int(k, 1), k_int(k, 0)));
  return (StreamShare){.whole_waves = gen_size(gen, whole_waves),
                       .turns = k_add(k, gen_size(gen, dim_plus(whole_waves, 1)), k_sub(k, last_tile, cuts[0].tile)),
                       .last_tile = last_tile,
                       .begin = cuts[0].fraction,
                       .end = k_plus(k, k_modulo(k, k_plus(k, cuts[1].fraction, TILE_WEIGHT - 1), TILE_WEIGHT), 1)};
}

Val stream_tile(const WgmmaAttention *w, const StreamShare *share, Val turn) {
  KirBuilder *k = w->k;
  Val in_wave = k_add(k, k_mul(k, turn, gen_size(w->a.gen, w->thread_blocks)), k_group(k, 0));
  return k_select(k, k_binary(k, KIR_LT, turn, share->whole_waves), in_wave,
                  k_sub(k, share->last_tile, k_sub(k, turn, share->whole_waves)));
}

void stream_find_blocks(const WgmmaAttention *w, const StreamShare *share, Val turn, WorkTile *work) {
  KirBuilder *k = w->k;
  Val fractions[] = {k_select(k, k_binary(k, KIR_EQ, k_plus(k, turn, 1), share->turns), share->begin, k_int(k, 0)),
                     k_select(k, k_binary(k, KIR_EQ, turn, share->whole_waves), share->end, k_int(k, TILE_WEIGHT))};
  Val blocks[2];
  for (int i = 0; i < 2; i++)
    blocks[i] = k_over(k, k_plus(k, k_mul(k, fractions[i], w->a.key_blocks), TILE_WEIGHT / 2), TILE_WEIGHT);
  work->resumes_at = blocks[0];
  work->blocks = blocks[1];
  work->suspends = k_binary(k, KIR_LT, blocks[1], w->a.key_blocks);
}

// ---- The handover. Each has the number of the thread block that suspends the tile, and a counter at which both
// arrive.

void stream_declare_handover(WgmmaAttention *w) {
  Gen *gen = w->a.gen;
  w->suspended = mbarrier_ring_declare(w->k, 1);
  w->resumed_byte = k_shared(w->k, 4, 4);
  gen_reserve_split_reduction(gen, dim_const(gen->target->sm_count),
                              (int64_t)w->consumers * WARPGROUP_THREADS * partial_vectors(&w->tile) * VECTOR_BYTES);
}

// The second to arrive clears the counter for the next launch.
void stream_publish(const WgmmaAttention *w, const WorkTile *work) {
  KirBuilder *k = w->k;
  k_if(k, work->suspends);
  mbarrier_wait(&w->suspended, k_int(k, 0));
  k_do(k, KIR_FENCE);
  KirAddress counter = gen_launch_word(w->a.gen, LAUNCH_COUNTERS, k_group(k, 0));
  Val is_second = k_with(k, KIR_NE, k_atomic(k, KIR_ATOMIC_ADD, counter, k_int(k, 1), 0), 0);
  k_store(k, counter, 4, (Val[]){k_int(k, 0)}, is_second);
  k_end(k);
}

static void skip_blocks(WgmmaAttention *w, WorkTile *work, Var skipped) {
  work->skipped = k_get(w->k, skipped);
  work->blocks = k_sub(w->k, work->blocks, work->skipped);
  w->a.first_key = attention_block_start(&w->a, work->skipped);
}

// The producer is a few blocks ahead of the consumers, so it has some time to ask again.
void stream_decide_start(WgmmaAttention *w, WorkTile *work) {
  enum { TRIES = 16 };
  KirBuilder *k = w->k;
  Var skipped = k_variables(k, KIR_I32, 1), is_ready = k_variables(k, KIR_BOOL, 1);
  k_set(k, skipped, k_int(k, 0));
  k_if(k, k_with(k, KIR_NE, work->resumes_at, 0));
  KirAddress counter = gen_launch_word(w->a.gen, LAUNCH_COUNTERS, k_plus(k, k_group(k, 0), -1));
  k_set(k, is_ready, k_integer(k, KIR_BOOL, false));
  Val try = k_for(k, k_int(k, 1), k_int(k, TRIES + 1), k_int(k, 1));
  k_if(k, k_unary(k, KIR_NOT, k_get(k, is_ready)));
  Val arrivals = k_select(k, k_with(k, KIR_EQ, try, TRIES), k_int(k, 1), k_int(k, 0));
  k_set(k, is_ready, k_with(k, KIR_NE, k_atomic(k, KIR_ATOMIC_ADD, counter, arrivals, 0), 0));
  k_end(k);
  k_end(k);
  k_if(k, k_get(k, is_ready));
  k_do(k, KIR_FENCE);
  k_store(k, counter, 4, (Val[]){k_int(k, 0)}, 0);
  k_set(k, skipped, work->resumes_at);
  k_end(k);
  k_store(k, k_shared_at(k_int(k, w->resumed_byte)), 4, (Val[]){k_get(k, skipped)}, 0);
  k_end(k);
  skip_blocks(w, work, skipped);
}

// The barrier of Q carries the producer's decision.
void stream_learn_start(WgmmaAttention *w, WorkTile *work) {
  KirBuilder *k = w->k;
  Var skipped = k_variables(k, KIR_I32, 1);
  k_set(k, skipped, k_int(k, 0));
  k_if(k, k_with(k, KIR_NE, work->resumes_at, 0));
  mbarrier_wait(&w->q.full, work->q_load);
  Val decision = k_load(k, k_shared_at(k_int(k, w->resumed_byte)), 4, 0);
  k_set(k, skipped, k_shuffle(k, decision, k_int(k, 0))); // tells ptxas that it is uniform
  k_end(k);
  skip_blocks(w, work, skipped);
}

// A thread's state is its fragments of O, and then its two maxima and two sums.
static Var state_variable(const WarpTile *tile, int vector, int i) {
  if (vector < partial_vectors(tile) - 1) return tile->o + 4 * vector + i;
  return i < 2 ? tile->row_max + i : tile->row_sum + i - 2;
}

static KirAddress state_address(const WgmmaAttention *w, Val handover, int vector) {
  KirBuilder *k = w->k;
  int threads = w->consumers * WARPGROUP_THREADS;
  Val first = k_add(k, k_times(k, handover, (int64_t)threads * partial_vectors(&w->tile)), k_thread(k));
  return gen_launch_word(w->a.gen, LAUNCH_SCRATCH, k_plus(k, k_times(k, first, 4), (int64_t)4 * vector * threads));
}

void stream_save_state(const WgmmaAttention *w) {
  KirBuilder *k = w->k;
  for (int vector = 0; vector < partial_vectors(&w->tile); vector++) {
    Val values[4];
    for (int i = 0; i < 4; i++) values[i] = k_get(k, state_variable(&w->tile, vector, i));
    elements_store(k, DT_F32, state_address(w, k_group(k, 0), vector), 4, values, 0);
  }
}

void stream_restore_state(const WgmmaAttention *w, const WorkTile *work) {
  KirBuilder *k = w->k;
  k_if(k, k_with(k, KIR_NE, work->skipped, 0));
  for (int vector = partial_vectors(&w->tile) - 1; vector >= 0; vector--) {
    Val words = k_load_coherent(k, state_address(w, k_plus(k, k_group(k, 0), -1), vector), VECTOR_BYTES, 0);
    for (int i = 0; i < 4; i++) k_set(k, state_variable(&w->tile, vector, i), element_unpack(k, DT_F32, words, i));
  }
  k_end(k);
}
