// Stream-K for the persistent wgmma kernels. All waves but the last whole one take a tile for each CTA. The k-tiles of
// the remaining tiles are dealt out evenly, so that no SM idles through a partial wave:
//
//     tiles    |    0    |    1    |    2    |    3    |
//     CTAs     |     0      |      1      |     2      |
//
// A CTA's share is at least one tile long, so at most two CTAs meet in a tile. Of two warps that hold the same outputs,
// the first to finish leaves its sums in scratch memory, and the second adds them and runs the epilogue. Nobody waits,
// and a sum of two terms has the same bits in either order. A CTA takes its tiles from last to first, so the start of a
// shared tile is usually done long before its end.
#include "kernels/gemm/mainloop/wgmma.h"

// The CTAs of a cluster share their B, so they take the same k-tiles of neighbouring tiles.
typedef struct Share {
  int cluster_size;
  Val k_tiles, whole_waves;
  Val begin, end; // in k-tiles, counted from the first tile after the whole waves
} Share;

static Share share_of(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  Gen *gen = p->problem->gen;
  Share s = {.cluster_size = kir_kernel(k)->cluster_size, .k_tiles = gen_size(gen, p->k_tiles)};
  Val tiles = k_over(k, gen_size(gen, gemm_tile_count(p->problem)), s.cluster_size);
  Val clusters = k_over(k, p->tile_step, s.cluster_size), cluster = k_over(k, p->first_tile, s.cluster_size);
  s.whole_waves = k_plus(k, k_binary(k, KIR_UDIV, tiles, clusters), -1);
  Val dealt = k_mul(k, k_sub(k, tiles, k_mul(k, s.whole_waves, clusters)), s.k_tiles);
  s.begin = k_binary(k, KIR_UDIV, k_mul(k, cluster, dealt), clusters);
  s.end = k_binary(k, KIR_UDIV, k_mul(k, k_plus(k, cluster, 1), dealt), clusters);
  return s;
}

static Val last_tile(KirBuilder *k, const Share *s) { return k_binary(k, KIR_UDIV, k_plus(k, s->end, -1), s->k_tiles); }

Val stream_k_tile_count(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  Share s = share_of(p);
  return k_add(k, k_plus(k, s.whole_waves, 1), k_sub(k, last_tile(k, &s), k_binary(k, KIR_UDIV, s.begin, s.k_tiles)));
}

Val stream_k_iterations(const WgmmaPipeline *p) {
  Share s = share_of(p);
  return k_add(p->k, k_mul(p->k, s.whole_waves, s.k_tiles), k_sub(p->k, s.end, s.begin));
}

TileWork stream_k_work(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  Share s = share_of(p);
  Val zero = k_int(k, 0), is_whole = k_binary(k, KIR_LT, tile_index, s.whole_waves);
  Val tile = k_sub(k, last_tile(k, &s), k_sub(k, tile_index, s.whole_waves)), start = k_mul(k, tile, s.k_tiles);
  Val place = k_add(k, k_times(k, tile, s.cluster_size), k_modulo(k, p->first_tile, s.cluster_size));
  Val wave = k_binary(k, KIR_MIN, tile_index, s.whole_waves);
  TileWork work = {.number = k_add(k, k_mul(k, wave, p->tile_step), k_select(k, is_whole, p->first_tile, place)),
                   .first = k_select(k, is_whole, zero, k_binary(k, KIR_MAX, k_sub(k, s.begin, start), zero)),
                   .end = k_select(k, is_whole, s.k_tiles, k_binary(k, KIR_MIN, k_sub(k, s.end, start), s.k_tiles))};
  Val done = k_select(k, is_whole, zero, k_sub(k, k_sub(k, s.end, start), work.end));
  work.iteration_0 = k_sub(k, k_add(k, k_mul(k, wave, s.k_tiles), done), work.first);
  return work;
}

// Adds to the warp's counter, and gives all lanes whether the other warp had arrived.
static Val count(KirBuilder *k, KirAddress counter, int amount) {
  Val is_first_lane = k_with(k, KIR_EQ, k_modulo(k, k_thread(k), WARP_SIZE), 0);
  Val earlier = k_atomic(k, KIR_ATOMIC_ADD, counter, k_int(k, amount), is_first_lane);
  return k_with(k, KIR_NE, k_shuffle(k, earlier, k_int(k, 0)), 0);
}

// The sums lie in scratch memory as [side of the meeting, meeting, warp, fragment, lane].
static KirAddress sums_at(const WgmmaPipeline *p, Val is_end, Val warp, int fragment) {
  KirBuilder *k = p->k;
  int fragments = p->acc.fragments_m * p->acc.fragments_n;
  int warps = p->problem->gen->target->sm_count * config_threads(p->config) / WARP_SIZE;
  Val block = k_times(k, k_add(k, k_select(k, is_end, k_int(k, warps), k_int(k, 0)), warp), fragments);
  Val vector = k_add(k, k_times(k, block, WARP_SIZE), k_modulo(k, k_thread(k), WARP_SIZE));
  return gen_launch_word(p->problem->gen, LAUNCH_SCRATCH,
                         k_plus(k, k_times(k, vector, 4), (int64_t)fragment * WARP_SIZE * 4));
}

static void leave_sums(const WgmmaPipeline *p, Val is_end, Val warp) {
  KirBuilder *k = p->k;
  for (int fragment = 0; fragment < p->acc.fragments_m * p->acc.fragments_n; fragment++) {
    Val sums[4];
    for (int i = 0; i < 4; i++) sums[i] = k_get(k, p->acc.first + 4 * fragment + i);
    elements_store(k, gemm_accumulator_type(p->problem), sums_at(p, is_end, warp, fragment), 4, sums, 0);
  }
  k_do(k, KIR_FENCE);
  k_do(k, KIR_SUBGROUP_BARRIER);
}

static void add_sums(const WgmmaPipeline *p, Val is_end, Val warp) {
  KirBuilder *k = p->k;
  k_do(k, KIR_FENCE);
  k_do(k, KIR_SUBGROUP_BARRIER);
  for (int fragment = 0; fragment < p->acc.fragments_m * p->acc.fragments_n; fragment++) {
    ValVector total = {{0}};
    for (int i = 0; i < 4; i++) total.at[i] = k_get(k, p->acc.first + 4 * fragment + i);
    add_partial_sums(p->problem, &total, 4, sums_at(p, is_end, warp, fragment), 0);
    for (int i = 0; i < 4; i++) k_set(k, p->acc.first + 4 * fragment + i, total.at[i]);
  }
}

Val stream_k_meet(const WgmmaPipeline *p, const TileWork *work) {
  KirBuilder *k = p->k;
  Gen *gen = p->problem->gen;
  int threads = config_threads(p->config), warps = gen->target->sm_count * threads / WARP_SIZE;
  gen_reserve_split_reduction(gen, dim_const(warps),
                              (int64_t)2 * p->acc.fragments_m * p->acc.fragments_n * WARP_SIZE * 16);
  Val is_end = k_with(k, KIR_NE, work->first, 0);
  Val is_start = k_binary(k, KIR_NE, work->end, gen_size(gen, p->k_tiles));
  Var finishes = k_variables(k, KIR_BOOL, 1);
  k_set(k, finishes, k_integer(k, KIR_BOOL, true));
  k_if(k, k_binary(k, KIR_OR, is_start, is_end));
  // A meeting has the number of the CTA that starts the tile.
  Val meeting = k_sub(k, p->first_tile, k_select(k, is_end, k_int(k, kir_kernel(k)->cluster_size), k_int(k, 0)));
  Val warp =
      k_add(k, k_times(k, meeting, threads / WARP_SIZE), k_over(k, k_modulo(k, k_thread(k), threads), WARP_SIZE));
  KirAddress counter = gen_launch_word(gen, LAUNCH_COUNTERS, warp);
  k_set(k, finishes, k_integer(k, KIR_BOOL, false));
  k_if(k, is_end);
  k_set(k, finishes, count(k, counter, 0));
  k_end(k);
  k_if(k, k_unary(k, KIR_NOT, k_get(k, finishes)));
  leave_sums(p, is_end, warp);
  k_set(k, finishes, count(k, counter, 1));
  k_end(k);
  k_if(k, k_get(k, finishes));
  add_sums(p, is_start, warp);
  k_store(k, counter, 4, (Val[]){k_int(k, 0)}, k_with(k, KIR_EQ, k_modulo(k, k_thread(k), WARP_SIZE), 0));
  k_end(k);
  k_end(k);
  return k_get(k, finishes);
}
