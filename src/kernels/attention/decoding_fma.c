// decoding_fma.h describes how the lanes share the products.
#include "kernels/attention/decoding_fma.h"

#include "kernels/cost/attention.h"

enum { QUADS = WARP_SIZE / QUAD, LANE_KEYS = 4 };

// The quads that hold different queries. A slice takes the keys of at least one lane of a quad.
static int query_quads(const WarpTile *tile) {
  int quads = QUADS / QUAD;
  while (quads < MIN(tile->a->desc->queries.constant, QUADS)) quads *= 2;
  return quads;
}

static Val quad_of(KirBuilder *k) { return k_over(k, k_modulo(k, k_thread(k), WARP_SIZE), QUAD); }
static Val query_of(const WarpTile *tile) { return k_modulo(tile->a->k, quad_of(tile->a->k), query_quads(tile)); }
static Val slice_of(const WarpTile *tile) { return k_over(tile->a->k, quad_of(tile->a->k), query_quads(tile)); }

// From the first key of a lane.
static int key_offset(int column) { return column / PAIR * 8 + column % PAIR; }

static Val sum_of_slices(const WarpTile *tile, Val partial) {
  return k_reduce_lanes(tile->a->k, KIR_ADD, partial, QUAD * query_quads(tile), WARP_SIZE);
}

void decoding_fma_multiply_qk(const WarpTile *tile, Val queries, Val keys) {
  const AttentionKernel *a = tile->a;
  KirBuilder *k = a->k;
  DType type = a->key.type;
  int pitch = attention_pitch(&a->key), length = VECTOR_BYTES / dtype_size(type), vectors = a->head_dim / length;
  for (int i = 0; i < tile->rows * LANE_KEYS; i++)
    k_set(k, warp_tile_s(tile, i / LANE_KEYS, i % LANE_KEYS), k_real(k, KIR_F32, 0));
  queries = k_add(k, queries, k_times(k, query_of(tile), pitch));
  keys = k_add(k, keys, k_times(k, tile->quad_lane, (int64_t)PAIR * pitch));
  for (int first = 0; first < vectors; first += QUADS / query_quads(tile)) {
    Val vector = k_plus(k, slice_of(tile), first), byte = k_times(k, vector, VECTOR_BYTES), q[2];
    Val exists = first + QUADS / query_quads(tile) > vectors ? k_with(k, KIR_LT, vector, vectors) : 0;
    for (int row = 0; row < tile->rows; row++)
      q[row] = k_load(k, k_shared_at(k_plus(k, k_add(k, queries, byte), (int64_t)row * QUADS * pitch)), VECTOR_BYTES,
                      exists);
    for (int column = 0; column < LANE_KEYS; column++) {
      Val key = k_load(k, k_shared_at(k_plus(k, k_add(k, keys, byte), (int64_t)key_offset(column) * pitch)),
                       VECTOR_BYTES, exists);
      for (int row = 0; row < tile->rows; row++) {
        Val sum = k_get(k, warp_tile_s(tile, row, column));
        for (int i = 0; i < length; i++)
          sum = k_fma(k, element_unpack(k, type, q[row], i), element_unpack(k, type, key, i), sum);
        k_set(k, warp_tile_s(tile, row, column), sum);
      }
    }
  }
  for (int i = 0; i < tile->rows * LANE_KEYS; i++) {
    Var score = warp_tile_s(tile, i / LANE_KEYS, i % LANE_KEYS);
    k_set(k, score, sum_of_slices(tile, k_get(k, score)));
  }
}

static void add_value(const WarpTile *tile, Val byte, const Val *weights) {
  KirBuilder *k = tile->a->k;
  DType type = tile->a->value.type;
  for (int column = 0; column < tile->a->value_dim / QUAD; column += PAIR) {
    Val pair = elements_load(k, type, k_shared_at(k_plus(k, byte, (int64_t)column * QUAD * dtype_size(type))), PAIR, 0);
    for (int i = 0; i < tile->rows * PAIR; i++) {
      Var output = warp_tile_o(tile, i / PAIR, column + i % PAIR);
      k_set(k, output, k_fma(k, weights[i / PAIR], element_unpack(k, type, pair, i % PAIR), k_get(k, output)));
    }
  }
}

// Only the first quad of a query has its masks, so the others take its probabilities and rescales.
void decoding_fma_multiply_pv(const WarpTile *tile, Val values, const Val *rescales) {
  KirBuilder *k = tile->a->k;
  int pitch = attention_pitch(&tile->a->value);
  Val first_lane = k_times(k, query_of(tile), QUAD), factors[2];
  for (int row = 0; row < tile->rows; row++) factors[row] = k_shuffle(k, rescales[row], first_lane);
  warp_tile_rescale(tile, factors);
  for (int first = 0; first < QUAD; first += QUADS / query_quads(tile)) {
    Val owner = k_plus(k, slice_of(tile), first);
    Val byte = k_add(k, values,
                     k_add(k, k_times(k, owner, (int64_t)PAIR * pitch),
                           k_times(k, tile->quad_lane, (int64_t)PAIR * dtype_size(tile->a->value.type))));
    for (int column = 0; column < LANE_KEYS; column++) {
      for (int row = 0; row < tile->rows; row++)
        factors[row] = k_shuffle(k, k_get(k, warp_tile_s(tile, row, column)), k_add(k, first_lane, owner));
      add_value(tile, k_plus(k, byte, (int64_t)key_offset(column) * pitch), factors);
    }
  }
}

// Across small subgroups each shuffle would take two barriers. Where there are slices, a thread has one row of O.
static void add_slices_in_stage(const WarpTile *tile, Val stage) {
  enum { FLOATS = VECTOR_BYTES / 4, LINE_BYTES = WARP_SIZE * VECTOR_BYTES };
  KirBuilder *k = tile->a->k;
  int columns = tile->a->value_dim / QUAD, slice_lanes = QUAD * query_quads(tile);
  Val own = k_add(k, stage, k_times(k, k_modulo(k, k_thread(k), WARP_SIZE), VECTOR_BYTES));
  Val first = k_add(k, stage, k_times(k, k_modulo(k, k_thread(k), slice_lanes), VECTOR_BYTES)), values[FLOATS];
  for (int column = 0; column < columns; column += FLOATS) {
    for (int i = 0; i < FLOATS; i++) values[i] = k_get(k, warp_tile_o(tile, 0, column + i));
    elements_store(k, DT_F32, k_shared_at(k_plus(k, own, (int64_t)column / FLOATS * LINE_BYTES)), FLOATS, values, 0);
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
  for (int column = 0; column < columns; column += FLOATS) {
    for (int lane = 0; lane < WARP_SIZE; lane += slice_lanes) {
      Val byte = k_plus(k, first, column / FLOATS * LINE_BYTES + lane * VECTOR_BYTES);
      Val words = elements_load(k, DT_F32, k_shared_at(byte), FLOATS, 0);
      for (int i = 0; i < FLOATS; i++) {
        Val part = element_unpack(k, DT_F32, words, i);
        values[i] = lane ? k_add(k, values[i], part) : part;
      }
    }
    for (int i = 0; i < FLOATS; i++) k_set(k, warp_tile_o(tile, 0, column + i), values[i]);
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
}

void decoding_fma_finish(const WarpTile *tile, Val stage) {
  KirBuilder *k = tile->a->k;
  if (tile->a->gen->target->subgroup_size < WARP_SIZE && query_quads(tile) < QUADS) {
    add_slices_in_stage(tile, stage);
    return;
  }
  for (int row = 0; row < tile->rows; row++)
    for (int column = 0; column < tile->a->value_dim / QUAD; column++)
      k_set(k, warp_tile_o(tile, row, column), sum_of_slices(tile, k_get(k, warp_tile_o(tile, row, column))));
}
