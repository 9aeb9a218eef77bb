// The persistent tile scheduler of attention on wgmma, which each role of a thread block runs. A head's tiles are
// numbered from its last queries to its first. They are dealt out in one of three ways:
//
//   in turn         thread block i takes tiles i, i + thread_blocks, and so on
//   by stream-K     see stream_k.c
//   by tickets      where tiles see different numbers of keys, the producer draws each next one from a counter
#include "kernels/attention/wgmma/wgmma.h"

// The producer is at most two stages of Q ahead, so no ticket is overwritten before all have read it.
enum { TICKETS = 4 };
enum { MOST_SHARES = 3 }; // a thread block takes at most so many times the mean number of tiles
enum { TICKETS_DRAWN, BLOCKS_FINISHED, COUNTERS };

void scheduler_declare(WgmmaAttention *w) {
  w->q_loads = k_variables(w->k, KIR_I32, 1);
  w->kv_loads = k_variables(w->k, KIR_I32, 1);
  w->bias_loads = k_variables(w->k, KIR_I32, 1);
  if (w->dealt_waves) stream_declare_handover(w);
  if (!w->draws_tickets) return;
  w->ticket = k_variables(w->k, KIR_I32, 1);
  w->tickets = mbarrier_ring_declare(w->k, TICKETS);
  w->tickets_byte = k_shared(w->k, TICKETS * 4, 4);
  gen_reserve_split_reduction(w->a.gen, dim_const(COUNTERS), 0);
}

void scheduler_init_barriers(const WgmmaAttention *w) {
  if (w->dealt_waves) mbarrier_ring_init(&w->suspended, w->consumers * WARPGROUP_THREADS / WARP_SIZE);
  if (w->draws_tickets) mbarrier_ring_init(&w->tickets, 1);
}

// The turns of all thread blocks together.
static Dim all_turns(const WgmmaAttention *w) {
  return dim_add(w->whole_tiles, dim_times(dim_sub(attention_tiles(&w->a), w->whole_tiles), w->kv_splits));
}

Dim scheduler_thread_blocks(const WgmmaAttention *w) {
  return dim_min(all_turns(w), dim_const(wgmma_attention_wave(w)));
}

// Under a causal mask, the longest tiles should be drawn first. So the heads whose keys and values L2 holds together
// form a section, in which all last tiles come first, then all last but one, and so on.
static Val in_head_order(const WgmmaAttention *w, Val ticket) {
  KirBuilder *k = w->k;
  Gen *gen = w->a.gen;
  Val per_head = gen_size(gen, attention_tiles_per_head(&w->a)), per_section = k_times(k, per_head, w->cached_heads);
  Val first_head = k_times(k, k_binary(k, KIR_UDIV, ticket, per_section), w->cached_heads);
  Val all_heads = gen_size(gen, dim_mul(w->a.desc->batch, w->a.desc->heads));
  Val heads = k_with(k, KIR_MIN, k_sub(k, all_heads, first_head), w->cached_heads);
  Val in_section = k_sub(k, ticket, k_mul(k, first_head, per_head)), tile = k_binary(k, KIR_UDIV, in_section, heads);
  return k_add(k, k_mul(k, k_add(k, first_head, k_sub(k, in_section, k_mul(k, tile, heads))), per_head), tile);
}

static Val number_of_split_tile(const WgmmaAttention *w, Val turn, WorkTile *work) {
  KirBuilder *k = w->k;
  Val whole = gen_size(w->a.gen, w->whole_tiles), past = k_with(k, KIR_MAX, k_sub(k, turn, whole), 0);
  work->is_split = k_binary(k, KIR_LE, whole, turn);
  work->number = k_over(k, past, w->kv_splits);
  work->split = k_modulo(k, past, w->kv_splits);
  return k_select(k, work->is_split, k_add(k, whole, work->number), turn);
}

static void take_tile_in_hand(WgmmaAttention *w, Val number) {
  AttentionKernel *a = &w->a;
  Dim per_head = attention_tiles_per_head(a);
  Val at[3];
  gen_unflatten(a->gen, number, 3, (Dim[]){a->desc->batch, a->desc->heads, per_head}, at);
  a->batch = at[0];
  a->head = at[1];
  a->first_query = k_times(w->k, k_sub(w->k, gen_size(a->gen, dim_plus(per_head, -1)), at[2]), a->block_m);
  attention_find_keys(a);
}

WorkTile scheduler_begin(WgmmaAttention *w) {
  AttentionKernel *a = &w->a;
  KirBuilder *k = w->k;
  Gen *gen = a->gen;
  k_set(k, w->q_loads, k_int(k, 0));
  k_set(k, w->kv_loads, k_int(k, 0));
  k_set(k, w->bias_loads, k_int(k, 0));
  if (w->draws_tickets) k_set(k, w->ticket, k_group(k, 0));
  Dim turns = dim_times(dim_ceil_div(all_turns(w), w->thread_blocks), w->draws_tickets ? MOST_SHARES : 1);
  StreamShare share = w->dealt_waves ? stream_share(w) : (StreamShare){.turns = gen_size(gen, turns)};
  Val turn = k_for(k, k_int(k, 0), share.turns, k_int(k, 1));
  WorkTile work = {.q_load = w->dealt_waves ? k_get(k, w->q_loads) : turn};
  work.first_kv_load = k_get(k, w->kv_loads);
  work.has_next_turn = k_binary(k, KIR_LT, k_plus(k, turn, 1), share.turns);
  if (w->dealt_waves) {
    take_tile_in_hand(w, stream_tile(w, &share, turn));
    stream_find_blocks(w, &share, turn, &work);
    k_if(k, k_binary(k, KIR_LT, work.resumes_at, work.blocks));
    return work;
  }
  Val number =
      w->draws_tickets ? k_get(k, w->ticket) : k_add(k, k_mul(k, turn, gen_size(gen, w->thread_blocks)), k_group(k, 0));
  k_if(k, gen_below(gen, number, all_turns(w), 0));
  if (w->draws_tickets && attention_is_triangular(a)) number = in_head_order(w, number);
  take_tile_in_hand(w, w->kv_splits > 1 ? number_of_split_tile(w, number, &work) : number);
  work.blocks = k_times(k, k_over(k, k_plus(k, a->key_blocks, w->key_shares - 1), w->key_shares), w->key_shares);
  if (w->kv_splits == 1) return work;
  work.blocks =
      k_select(k, work.is_split, k_over(k, k_plus(k, work.blocks, w->kv_splits - 1), w->kv_splits), work.blocks);
  a->first_key = attention_block_start(a, k_mul(k, work.split, work.blocks));
  return work;
}

static KirAddress counter(const WgmmaAttention *w, int which) {
  return gen_launch_word(w->a.gen, LAUNCH_COUNTERS, k_int(w->k, which));
}

static void get_next_ticket(const WgmmaAttention *w, const WorkTile *work, bool is_producer) {
  KirBuilder *k = w->k;
  KirAddress slot = {KIR_SHARED, k_modulo(k, work->q_load, TICKETS), 4, w->tickets_byte};
  k_if(k, work->has_next_turn);
  if (is_producer) {
    Val drawn = k_atomic(k, KIR_ATOMIC_ADD, counter(w, TICKETS_DRAWN), k_int(k, 1), 0);
    Val ticket = k_add(k, drawn, gen_size(w->a.gen, w->thread_blocks));
    k_store(k, slot, 4, &ticket, 0);
    mbarrier_release(&w->tickets, work->q_load, 0);
    k_set(k, w->ticket, ticket);
  } else {
    mbarrier_wait(&w->tickets, work->q_load);
    Val ticket = k_load(k, slot, 4, 0);
    k_set(k, w->ticket, k_shuffle(k, ticket, k_int(k, 0))); // tells ptxas that it is uniform
  }
  k_end(k);
}

// The last thread block to stop drawing clears the counters for the next launch.
static void finish_drawing(const WgmmaAttention *w) {
  KirBuilder *k = w->k;
  k_do(k, KIR_FENCE);
  Val earlier = k_atomic(k, KIR_ATOMIC_ADD, counter(w, BLOCKS_FINISHED), k_int(k, 1), 0);
  k_if(k, k_binary(k, KIR_EQ, k_plus(k, earlier, 1), gen_size(w->a.gen, w->thread_blocks)));
  k_do(k, KIR_FENCE);
  for (int i = 0; i < COUNTERS; i++) k_store(k, counter(w, i), 4, (Val[]){k_int(k, 0)}, 0);
  k_end(k);
}

void scheduler_end(const WgmmaAttention *w, const WorkTile *work, bool is_producer) {
  KirBuilder *k = w->k;
  k_set(k, w->q_loads, k_plus(k, work->q_load, 1));
  k_set(k, w->kv_loads, k_add(k, work->first_kv_load, work->blocks));
  if (w->draws_tickets) get_next_ticket(w, work, is_producer);
  k_end(k);
  k_end(k);
  if (w->draws_tickets && is_producer) finish_drawing(w);
}
