// The warp-specialised main loop for float32 with split weights, in three passes of float16. The consumers of a GEMM
// split A in their registers. Several taps read the patch of a halo convolution, so the spare warps split that once,
// in shared memory.
//
// Each instruction beside the wgmma adds to the time, even where it could overlap with them. So a warpgroup simply
// splits, multiplies and adds in turn, and wide tiles spread the cost of a split over more columns.
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/primitives/fragments.h"

enum { MAX_UNROLLED_TAPS = 3, PIXELS_AT_ONCE = SPLITTERS / 2, MAX_RUNS = 3 };

static Val exponent_of(const WgmmaPipeline *p) {
  return gen_param(p->problem->gen, p->problem->step->gemm.b.split_exponent);
}

static KirAddress unit_of(const WgmmaPipeline *p, Val iteration, Val pixel) {
  Val first = k_times(p->k, pipeline_slot(p, iteration), config_patch_pixels(p->config));
  return k_shared_at(k_plus(p->k, k_times(p->k, k_add(p->k, first, pixel), 4), p->units_byte));
}

// Half of a pixel's channels, which one thread splits.
typedef struct PatchRun {
  Val pixel, exists, bytes[4], words[SPLIT_BLOCK];
} PatchRun;

static PatchRun load_run(const WgmmaPipeline *p, Val thread, Val iteration, Val first_pixel, int pixels) {
  KirBuilder *k = p->k;
  Val own = k_over(k, thread, 2), start = k_add(k, pipeline_stage(p, iteration), k_times(k, first_pixel, K_TILE_BYTES));
  PatchRun run = {k_add(k, first_pixel, own), .exists = pixels < PIXELS_AT_ONCE ? k_with(k, KIR_LT, own, pixels) : 0};
  // Where the channels fill only the first half, the second may hold the next group's, which must not set the scale.
  if (pipeline_k_steps(p) * WGMMA_K_BYTES < K_TILE_BYTES)
    run.exists = k_both(k, run.exists, k_with(k, KIR_EQ, k_modulo(k, thread, 2), 0));
  for (int i = 0; i < 4; i++) {
    run.bytes[i] = k_add(k, start, swizzled_byte(k, own, k_plus(k, k_times(k, k_modulo(k, thread, 2), 4), i)));
    Val vector = k_load(k, k_shared_at(run.bytes[i]), VECTOR_BYTES, run.exists);
    for (int word = 0; word < 4; word++) run.words[4 * i + word] = vector + word;
  }
  return run;
}

// A warp is alone on its scheduler, so it keeps busy only with several runs at once.
static void split_runs(const WgmmaPipeline *p, Val thread, Val iteration, Val first_pixel, int pixels) {
  KirBuilder *k = p->k;
  int count = (int)ceil_div(pixels, PIXELS_AT_ONCE);
  PatchRun runs[MAX_RUNS];
  ScaledRow rows[MAX_RUNS];
  for (int i = 0; i < count; i++)
    runs[i] = load_run(p, thread, iteration, k_plus(k, first_pixel, (int64_t)i * PIXELS_AT_ONCE),
                       pixels - i * PIXELS_AT_ONCE);
  for (int i = 0; i < count; i++) rows[i] = split_scale_row(k, runs[i].words, SPLIT_BLOCK, 1, 2, exponent_of(p));
  for (int r = 0; r < count; r++) {
    const PatchRun *run = &runs[r];
    Val parts[2][SPLIT_BLOCK / 2], is_first = k_with(k, KIR_EQ, k_modulo(k, thread, 2), 0);
    for (int i = 0; i < SPLIT_BLOCK / 2; i++) {
      SplitFloat pair =
          split_into_halves(k, rows[r].scale, run->words[i / 4 * 8 + i % 4], run->words[i / 4 * 8 + i % 4 + 4]);
      parts[0][i] = pair.high;
      parts[1][i] = pair.correction;
    }
    for (int i = 0; i < 4; i++)
      k_store(k, k_shared_at(run->bytes[i]), VECTOR_BYTES, &parts[i / 2][i % 2 * 4], run->exists);
    k_store(k, unit_of(p, iteration, run->pixel), 4, &rows[r].unit, k_both(k, run->exists, is_first));
  }
}

// Gives a halo's patch the layout of split weights, once for all the taps that read it.
void wgmma_halves_split_patch(const WgmmaPipeline *p, Val thread, Val iteration) {
  KirBuilder *k = p->k;
  int pixels = config_patch_pixels(p->config);
  int batch = PIXELS_AT_ONCE * (wgmma_halves_has_spare_registers(p->config) ? MAX_RUNS : 1),
      whole = pixels - pixels % batch;
  k_if(k, wgmma_halo_starts_patch(p, iteration));
  split_runs(p, thread, iteration, k_for(k, k_int(k, 0), k_int(k, whole), k_int(k, batch)), batch);
  k_end(k);
  split_runs(p, thread, iteration, k_int(k, whole), pixels - whole);
  k_end(k);
}

// The three passes on a block of rows and `span` k-tiles of split weights, whose sums are then added to the totals. A
// lies in `fragments`, or else in the layout of split weights at `a_tile`.
static void multiply_block(const WgmmaPipeline *p, Var partial, int block, const SplitFragments *fragments, Val a_tile,
                           const Val *b_tiles, int span) {
  KirBuilder *k = p->k;
  int columns = wgmma_fp32_partial_columns(p->config), tile_steps = pipeline_k_steps(p) / 2, steps = span * tile_steps;
  for (int first = 0; first < p->config->tile_n; first += columns) {
    k_do(k, KIR_WGMMA_FENCE);
    for (int i = 0; i < 3 * steps; i++) {
      int pass = i / steps, step = i % steps, b_vectors = 2 * (step % tile_steps) + (pass == 1);
      Val a[4];
      for (int word = 0; !a_tile && word < 4; word++)
        a[word] = pass == 0 ? fragments->words[4 * step + word].correction : fragments->words[4 * step + word].high;
      k_wgmma(k,
              (Wgmma){.accumulators = partial,
                      .type = DT_F16,
                      .n = columns,
                      .a_registers = a_tile ? NULL : a,
                      .a_tile = a_tile ? k_plus(k, a_tile, (int64_t)(2 * step + (pass == 0)) * WGMMA_K_BYTES) : 0,
                      .a_stride_bytes = pipeline_a_stride(p),
                      .b_tile = k_plus(k, b_tiles[step / tile_steps], first * K_TILE_BYTES + b_vectors * WGMMA_K_BYTES),
                      .overwrites = !i});
    }
    k_do(k, KIR_WGMMA_COMMIT);
    k_wgmma_wait(k, 0);
    split_add_scaled_partial(k, accumulators_fragment(&p->acc, block, first / FRAGMENT_COLUMNS), partial, columns / 2,
                             fragments->units);
  }
}

static void multiply_patch(const WgmmaPipeline *p, Var partial, Val k_tile, Val iteration) {
  KirBuilder *k = p->k;
  int taps = p->config->wgmma_halo.taps;
  Val own_row = k_add(k, pipeline_warp_row(p), accumulator_lane(k, DT_F32, k_modulo(k, k_thread(k), WARP_SIZE)).row);
  mbarrier_wait(&p->full, iteration);
  mbarrier_wait(&p->is_split, iteration);
  Val y = taps > MAX_UNROLLED_TAPS ? k_for(k, k_int(k, 0), k_int(k, taps), k_int(k, 1)) : 0;
  for (int i = 0; i < (y ? 1 : taps); i++) {
    Val tap = y ? y : k_int(k, i);
    Val b_tile =
        k_add(k, wgmma_halo_weights(p, k_tile, iteration), k_times(k, tap, (int64_t)p->config->tile_n * K_TILE_BYTES));
    Val top = k_add(k, pipeline_a_row(p, p->first_row), wgmma_halo_tap_pixel(p, k_tile, tap));
    for (int block = 0; block < p->acc.fragments_m; block++) {
      Val first = k_add(k, top, pipeline_a_row(p, k_int(k, (int64_t)block * WGMMA_M)));
      SplitFragments rows;
      for (int row = 0; row < 2; row++) {
        Val own = k_add(k, pipeline_a_row(p, own_row), pipeline_a_row(p, k_int(k, (int64_t)8 * row)));
        KirAddress unit = unit_of(p, iteration, k_add(k, first, own));
        rows.units[row] = element_load(k, DT_F32, unit, 0);
      }
      multiply_block(p, partial, block, &rows, k_add(k, pipeline_stage(p, iteration), k_times(k, first, K_TILE_BYTES)),
                     &b_tile, 1);
    }
  }
  if (y) k_end(k);
}

// Neighbouring k-tiles share their scales and their partial sums.
static void multiply_span(const WgmmaPipeline *p, Var partial, const Val *iterations, int span) {
  KirBuilder *k = p->k;
  int count = 4 * pipeline_k_steps(p);
  Val words[MAX_SPAN * MAX_SPLIT_WORDS], b_tiles[MAX_SPAN];
  for (int block = 0; block < p->acc.fragments_m; block++) {
    for (int i = 0; i < span; i++) {
      if (!block) mbarrier_wait(&p->full, iterations[i]);
      wgmma_fp32_load_block(p, iterations[i], block, &words[i * count]);
      b_tiles[i] = pipeline_b_tile(p, iterations[i]);
    }
    SplitFragments fragments = split_fragments(k, words, span * count, exponent_of(p));
    multiply_block(p, partial, block, &fragments, 0, b_tiles, span);
  }
}

static void multiply_k_tiles(const WgmmaPipeline *p, Var partial, const TileWork *work, Val first, Val end, int span) {
  KirBuilder *k = p->k;
  StageCursor cursor = cursor_create(p, k_add(k, work->iteration_0, first));
  Val k_tile = k_for(k, first, end, k_int(k, span)), iterations[MAX_SPAN] = {0};
  for (int i = 0; i < span; i++) iterations[i] = cursor_take(&cursor, k_tile);
  p = &cursor.view;
  if (p->config->wgmma_halo.width)
    multiply_patch(p, partial, k_tile, iterations[0]);
  else
    multiply_span(p, partial, iterations, span);
  if (p->wraps) mbarrier_release_accessed(&p->empty, iterations[0]);
  for (int i = 1; p->wraps && i < span; i++) mbarrier_release(&p->empty, iterations[i], 0);
  k_end(k);
}

void wgmma_halves_multiply_tile(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  Var partial = k_variables(k, KIR_F32, wgmma_fp32_partial_columns(p->config) / 2);
  TileWork work = pipeline_work(p, tile_index);
  int span = wgmma_halves_span(p->config);
  Val whole = k_sub(k, work.end, k_modulo(k, k_sub(k, work.end, work.first), span));
  multiply_k_tiles(p, partial, &work, work.first, whole, span);
  if (whole != work.end) multiply_k_tiles(p, partial, &work, whole, work.end, 1);
}
