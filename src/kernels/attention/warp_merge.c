// Merges the KV splits of mma.sync and wgmma. The splits are added in a fixed order, so the result is deterministic.
#include "kernels/attention/warp_merge.h"

enum { MAX_LOADED_VECTORS = 32 };

static KirAddress partial_address(KirBuilder *k, const Partials *partials, Val split, Val fragment) {
  KirAddress address = partials->address;
  Val offset = k_add(k, k_times(k, split, partials->split_stride), k_times(k, fragment, partials->fragment_stride));
  address.index = k_add(k, address.index, offset);
  address.scale = VECTOR_BYTES;
  return address;
}

static Val load_partial(KirBuilder *k, const Partials *partials, int split, Val fragment) {
  KirAddress address = partial_address(k, partials, k_int(k, split), fragment);
  return (address.buffer == KIR_SHARED ? k_load : k_load_coherent)(k, address, VECTOR_BYTES, 0);
}

static void store_stats(const WarpTile *tile, const Partials *to, const RowStats *stats, Val mask) {
  KirBuilder *k = tile->a->k;
  elements_store(k, DT_F32, partial_address(k, to, to->own, k_int(k, partial_vectors(tile) - 1)), 4,
                 (Val[]){stats[0].max, stats[1].max, stats[0].sum, stats[1].sum}, mask);
}

void warp_merge_write(const WarpTile *tile, int first_row, const Partials *to) {
  KirBuilder *k = tile->a->k;
  for (int fragment = 0; fragment < partial_vectors(tile) - 1; fragment++) {
    Val values[4];
    for (int i = 0; i < 4; i++)
      values[i] = k_get(k, warp_tile_o(tile, first_row + i / PAIR, PAIR * fragment + i % PAIR));
    elements_store(k, DT_F32, partial_address(k, to, to->own, k_int(k, fragment)), 4, values, 0);
  }
  RowStats stats[2];
  for (int row = 0; row < 2; row++) stats[row] = warp_tile_stats(tile, first_row + row);
  store_stats(tile, to, stats, 0);
}

typedef struct MergedRows {
  RowStats stats[2];
  Val rescales[2][MAX_KV_SPLITS];
} MergedRows;

static MergedRows merge_stats(const WarpTile *tile, const Partials *from) {
  KirBuilder *k = tile->a->k;
  RowStats splits[2][MAX_KV_SPLITS];
  for (int split = 0; split < from->splits; split++) {
    Val words = load_partial(k, from, split, k_int(k, partial_vectors(tile) - 1));
    for (int row = 0; row < 2; row++)
      splits[row][split] = (RowStats){element_unpack(k, DT_F32, words, row), element_unpack(k, DT_F32, words, 2 + row)};
  }
  MergedRows rows;
  for (int row = 0; row < 2; row++)
    rows.stats[row] = softmax_merge(tile->a, splits[row], from->splits, rows.rescales[row]);
  return rows;
}

// No load can pass an earlier store, so the fragments are loaded in batches, which wait for memory only once each.
void warp_merge(const WarpTile *tile, int first_row, Val warp, int warps, const Partials *from,
                const Partials *onward) {
  KirBuilder *k = tile->a->k;
  int fragments = partial_vectors(tile) - 1, turns = (int)ceil_div(fragments, warps), splits = from->splits;
  int batch = MAX(MAX_LOADED_VECTORS / MAX(splits, 2) / (splits > 8 ? 1 : 2), 1);
  MergedRows rows = merge_stats(tile, from);
  Val denominators[2] = {0}, loaded[MAX_LOADED_VECTORS];
  for (int row = 0; row < 2 && !onward; row++)
    denominators[row] = warp_tile_denominator(tile, first_row + row, rows.stats[row]);
  for (int turn = 0; turn < turns; turn++) {
    for (int i = 0; turn % batch == 0 && i < MIN(batch, turns - turn) * splits; i++) {
      Val fragment = k_plus(k, warp, (int64_t)(turn + i / splits) * warps);
      loaded[i] =
          load_partial(k, from, i % splits, fragments % warps ? k_with(k, KIR_MIN, fragment, fragments) : fragment);
    }
    Val fragment = k_plus(k, warp, (int64_t)turn * warps), zero = k_real(k, KIR_F32, 0),
        outputs[] = {zero, zero, zero, zero};
    for (int i = 0; i < 4 * splits; i++) {
      Val partial = element_unpack(k, DT_F32, loaded[turn % batch * splits + i / 4], i % 4);
      outputs[i % 4] = k_fma(k, partial, rows.rescales[i % 4 / PAIR][i / 4], outputs[i % 4]);
    }
    int mark = evaluator_mark(tile->epilogue);
    bool is_partial = (turn + 1) * warps > fragments;
    if (is_partial) k_if(k, k_with(k, KIR_LT, fragment, fragments));
    if (onward) elements_store(k, DT_F32, partial_address(k, onward, onward->own, fragment), 4, outputs, 0);
    for (int row = 0; row < 2 && !onward; row++)
      warp_tile_store_pair(tile, first_row + row, fragment, row ? outputs + PAIR : outputs, denominators[row]);
    if (is_partial) k_end(k);
    evaluator_forget(tile->epilogue, mark);
  }
  if (onward) store_stats(tile, onward, rows.stats, k_with(k, KIR_EQ, warp, 0));
}

// As gen_arrives_last, for one warp.
static Val warp_arrives_last(Gen *gen, Val lane, Val slot, int splits) {
  KirBuilder *k = gen->k;
  KirAddress counter = gen_launch_word(gen, LAUNCH_COUNTERS, slot);
  Val is_first_lane = k_with(k, KIR_EQ, lane, 0);
  k_do(k, KIR_SUBGROUP_BARRIER);
  k_do(k, KIR_FENCE);
  Val earlier = k_shuffle(k, k_atomic(k, KIR_ATOMIC_ADD, counter, k_int(k, 1), is_first_lane), k_int(k, 0));
  Val is_last = k_with(k, KIR_EQ, earlier, splits - 1);
  k_if(k, is_last);
  k_do(k, KIR_FENCE);
  k_store(k, counter, 4, (Val[]){k_int(k, 0)}, is_first_lane);
  k_end(k);
  k_do(k, KIR_SUBGROUP_BARRIER);
  return is_last;
}

void warp_merge_across_blocks(const WarpTile *tile, Dim slots, Val slot, Val split, int splits) {
  Gen *gen = tile->a->gen;
  KirBuilder *k = gen->k;
  int slot_vectors = partial_vectors(tile) * splits * WARP_SIZE;
  gen_reserve_split_reduction(gen, slots, (int64_t)slot_vectors * VECTOR_BYTES);
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  KirAddress scratch = gen_launch_word(gen, LAUNCH_SCRATCH, k_add(k, k_times(k, slot, slot_vectors), lane));
  Partials partials = {scratch, splits, WARP_SIZE, splits * WARP_SIZE, split};
  warp_merge_write(tile, 0, &partials);
  k_if(k, warp_arrives_last(gen, lane, slot, splits));
  warp_merge(tile, 0, k_int(k, 0), 1, &partials, NULL);
  k_end(k);
}
