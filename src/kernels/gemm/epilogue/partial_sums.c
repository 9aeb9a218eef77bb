// Adds up the accumulators of the warps that share a tile's K: sliced-K through shared memory, and split-K through
// scratch memory, by the last workgroup to arrive.
#include "kernels/gemm/epilogue/accumulators.h"

enum { LOADED_SUMS = 128 }; // the partial sums that a thread has registers for

typedef struct PartialSums {
  const GemmProblem *problem;
  KirBuilder *k;
  const Accumulators *acc;
  int threads;
  int own_chunks; // the chunks of accumulators that this thread finishes
  Val warp_k;
} PartialSums;

int accumulators_longest_run(const GemmProblem *problem, const TileConfig *config) {
  int rows = config->tile_m / config->warps_m, columns = config->tile_n / config->warps_n;
  int run = problem->b_is_n_major ? 2 : MAX_VECTOR_WIDTH;
  // A longer run of float32 would take two stores, each of which writes half of every sector.
  if (problem->type == DT_F32 && !problem->gen->target->is_portable && !body_stores_halves(&problem->step->body))
    run = MIN(run, 4 * gemm_columns_per_point(problem->step));
  while (columns % (4 * run) || rows * columns / WARP_SIZE / run % config->warps_k) run /= 2;
  return run;
}

// Stores partial sums coalesced: `stride` bytes lie between the 16-byte vectors of one thread.
static void store_partials(const PartialSums *s, KirAddress address, int stride, int count, const ValVector *values) {
  int width = MIN(s->acc->chunk, 4);
  for (int chunk = 0; chunk < count; chunk++)
    for (int i = 0; i < s->acc->chunk; i += width, address.displacement += stride)
      elements_store(s->k, gemm_accumulator_type(s->problem), address, width, &values[chunk].at[i], 0);
}

// Adds up this thread's chunks of the partial sums, which lie `partial_bytes` apart.
static ValVector *add_partials(const PartialSums *s, KirAddress address, int stride, int partials, int partial_bytes) {
  ValVector *totals = NEW(s->problem->gen->arena, ValVector, s->own_chunks);
  for (int i = 0; i < partials * s->own_chunks; i++) {
    KirAddress chunk = address;
    chunk.displacement +=
        (int64_t)(i / s->own_chunks) * partial_bytes + i % s->own_chunks * ceil_div(s->acc->chunk, 4) * stride;
    add_partial_sums(s->problem, &totals[i % s->own_chunks], s->acc->chunk, chunk, stride);
  }
  return totals;
}

// The same in a loop, where they are too many to be loaded at once. ptxas would issue every load before the epilogue's
// first store, and spill what they bring.
static ValVector *add_many_partials(const PartialSums *s, KirAddress address, int stride, int partials,
                                    int partial_bytes) {
  KirBuilder *k = s->k;
  int chunk = s->acc->chunk, values = s->own_chunks * chunk, together = MAX(LOADED_SUMS / values, 1);
  if (partials <= together) return add_partials(s, address, stride, partials, partial_bytes);
  while (partials % together) together--;
  Var sums = k_variables(k, kir_accumulator_type(s->problem->type), values);
  for (int i = 0; i < values; i++)
    k_set(k, sums + i, element_literal(k, gemm_accumulator_type(s->problem), (Scalar){0}));
  Val first = k_for(k, k_int(k, 0), k_int(k, partials), k_int(k, together));
  address.index = k_add(k, address.index, k_times(k, first, partial_bytes / address.scale));
  ValVector *totals = add_partials(s, address, stride, together, partial_bytes);
  for (int i = 0; i < values; i++) k_set(k, sums + i, k_add(k, k_get(k, sums + i), totals[i / chunk].at[i % chunk]));
  k_end(k);
  for (int i = 0; i < values; i++) totals[i / chunk].at[i % chunk] = k_get(k, sums + i);
  return totals;
}

// Every slice of warps stores its accumulators in shared memory, and then adds up its share of the chunks.
static const ValVector *reduce_sliced_k(const PartialSums *s, const ValVector *own) {
  KirBuilder *k = s->k;
  const TileConfig *config = &s->problem->config;
  int slice_threads = s->threads / config->warps_k, width = MIN(s->acc->chunk, 4),
      slice_bytes = config->tile_m * config->tile_n * 4;
  Val slot = k_times(k, k_modulo(k, k_thread(k), slice_threads), (int64_t)width * 4);
  k_do(k, KIR_BARRIER);
  store_partials(s, k_shared_at(k_add(k, slot, k_times(k, s->warp_k, slice_bytes))), slice_threads * width * 4,
                 accumulators_chunk_count(s->acc), own);
  k_do(k, KIR_BARRIER);
  Val own_byte = k_add(k, slot, k_times(k, s->warp_k, slice_bytes / config->warps_k));
  return add_partials(s, k_shared_at(own_byte), slice_threads * width * 4, config->warps_k, slice_bytes);
}

// Opens a branch that only the last workgroup to arrive takes. The caller closes it.
static const ValVector *reduce_split_k(const PartialSums *s, const ValVector *own, Val split) {
  KirBuilder *k = s->k;
  Gen *gen = s->problem->gen;
  const TileConfig *config = &s->problem->config;
  int width = MIN(s->acc->chunk, 4), stride = s->threads * width * 4, partial_words = config->tile_m * config->tile_n;
  gen_reserve_split_reduction(gen, gen->launch.grid[0], (int64_t)config->split_k * partial_words * 4);
  Val start =
      k_add(k, k_times(k, k_group(k, 0), (int64_t)config->split_k * partial_words), k_times(k, k_thread(k), width));
  store_partials(s, gen_launch_word(gen, LAUNCH_SCRATCH, k_add(k, start, k_times(k, split, partial_words))), stride,
                 s->own_chunks, own);
  k_if(k, gen_arrives_last(gen, k_group(k, 0), config->split_k));
  return add_many_partials(s, gen_launch_word(gen, LAUNCH_SCRATCH, start), stride, config->split_k, partial_words * 4);
}

void accumulators_reduce_and_finish(const Accumulators *acc, Val warp_k, Val split) {
  const TileConfig *config = &acc->problem->config;
  KirBuilder *k = acc->problem->gen->k;
  int own_chunks = accumulators_chunk_count(acc) / config->warps_k;
  const PartialSums *s = &(PartialSums){acc->problem, k, acc, config_threads(config), own_chunks, warp_k};
  ValVector *own = NEW(s->problem->gen->arena, ValVector, accumulators_chunk_count(s->acc));
  for (int chunk = 0; chunk < accumulators_chunk_count(s->acc); chunk++) own[chunk] = accumulators_chunk(s->acc, chunk);
  const ValVector *values = config->warps_k > 1 ? reduce_sliced_k(s, own) : config->split_k > 1 ? own : NULL;
  if (config->split_k > 1) values = reduce_split_k(s, values, split);
  accumulators_finish(acc, k_times(k, warp_k, own_chunks), own_chunks, values);
  if (config->split_k > 1) k_end(k);
}
