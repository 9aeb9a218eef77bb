// A convolution on the colours of an image, on mma.sync. Such pixels are too narrow for cp.async or TMA, so each lane
// gathers the elements of its A fragments straight from the image, in any layout, and L1 serves the windows' overlap.
//
// A workgroup is persistent. It first fills shared memory with the weights as B fragments, and with a table that gives
// each position along K its distance from the window's corner and its taps, as one bit for each axis.
#include "graph/narrow_groups.h"
#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/primitives/fragments.h"

enum { WARPS = 4, THREADS = WARPS * WARP_SIZE, STEP_K = 16, QUAD = 4, SLOTS = STEP_K / QUAD, PAIR_COLUMNS = 16 };
enum { PAIR_BYTES = WARP_SIZE * VECTOR_BYTES, TABLE_BYTES = 2 * QUAD * VECTOR_BYTES }; // for one step along K
enum { WIDE_TILE = 64, BEYOND_K = 1 << MAX_GATHERED_TAPS };                            // a tap that no pixel has

typedef struct GatherLoop {
  const GemmProblem *problem;
  KirBuilder *k;
  const Image *image;
  Accumulators acc;
  Val lane, warp, column; // the column is the tile's first
  int shared, step_bytes;
} GatherLoop;

// A lane's pixel: the index of its window's corner, and the bits of the taps that fall outside the image.
typedef struct Window {
  Val corner, outside;
} Window;

static KirAddress step_part(const GatherLoop *l, Val step, Val vector, int byte) {
  KirBuilder *k = l->k;
  return k_shared_at(
      k_plus(k, k_add(k, k_times(k, step, l->step_bytes), k_times(k, vector, VECTOR_BYTES)), l->shared + byte));
}

// The lanes of a quad take positions that follow one another in the image's memory, so that they load from few lines.
static void prepare_step(const GatherLoop *l, Val step) {
  KirBuilder *k = l->k;
  Gen *gen = l->problem->gen;
  const Matrix *b = &l->problem->step->gemm.b;
  int64_t taps = image_taps(l->image), channels = l->image->channels.constant;
  bool is_planar = !dim_is(l->image->channel_pitch, 1);
  Val distances[SLOTS], bits[SLOTS], rows[SLOTS], exists[SLOTS], in_quad = k_modulo(k, l->lane, QUAD);
  for (int i = 0; i < SLOTS; i++) {
    Val position = k_plus(k, k_add(k, k_times(k, step, STEP_K), in_quad), (int64_t)i * QUAD), row = position;
    if (is_planar) row = k_add(k, k_times(k, k_modulo(k, position, taps), channels), k_over(k, position, taps));
    ImagePosition tap = gemm_window_tap(l->problem, row, l->image->channels);
    tap.image = bits[i] = k_int(k, 0);
    distances[i] = gemm_image_index(l->problem, k_mul(k, tap.channel, gen_size(gen, l->image->channel_pitch)), &tap);
    for (int axis = l->image->first_axis, first = 0; axis < CONV_AXES; first += l->image->axes[axis++].taps)
      bits[i] = k_add(k, bits[i], k_binary(k, KIR_SHL, k_int(k, 1 << first), tap.at[axis]));
    exists[i] = k_with(k, KIR_ULT, position, taps * channels);
    bits[i] = k_select(k, exists[i], bits[i], k_int(k, BEYOND_K));
    rows[i] = k_add(k, gen_size(gen, b->offset), k_mul(k, row, gen_size(gen, b->row_stride)));
  }
  int count = l->acc.fragments_n * SLOTS;
  Val *weights = NEW(gen->arena, Val, count);
  for (int i = 0; i < count; i++) {
    Val column = k_plus(k, k_over(k, l->lane, QUAD), (int64_t)i / SLOTS * FRAGMENT_COLUMNS);
    column = k_add(k, l->column, permuted_column(k, column, l->acc.run));
    Val index = k_add(k, rows[i % SLOTS], k_mul(k, column, gen_size(gen, b->column_stride)));
    Val mask = k_both(k, exists[i % SLOTS], gen_below(gen, column, l->problem->n, l->problem->config.tile_n));
    weights[i] = element_load(k, b->buffer->type, gen_element(gen, b->buffer, index), mask);
  }
  for (int i = 0; i < count; i += 2 * SLOTS)
    elements_store(k, l->problem->type, step_part(l, step, l->lane, TABLE_BYTES + i / (2 * SLOTS) * PAIR_BYTES),
                   2 * SLOTS, weights + i, 0);
  Val writes = k_with(k, KIR_ULT, l->lane, QUAD);
  k_store(k, step_part(l, step, in_quad, 0), VECTOR_BYTES, distances, writes);
  k_store(k, step_part(l, step, in_quad, TABLE_BYTES / 2), VECTOR_BYTES, bits, writes);
}

// 1 << count, with the count brought into the range from 0 to `most`.
static Val clamped_bit(KirBuilder *k, Val count, int most) {
  return k_binary(k, KIR_SHL, k_int(k, 1), k_with(k, KIR_MIN, k_with(k, KIR_MAX, count, 0), most));
}

static Window locate_window(const GatherLoop *l, Val row) {
  KirBuilder *k = l->k;
  Gen *gen = l->problem->gen;
  // Rows beyond M repeat the last one, and are not stored.
  if (epilogue_row_mask(&l->acc.epilogue, row))
    row = k_binary(k, KIR_MIN, row, gen_size(gen, dim_plus(l->problem->m, -1)));
  ImagePosition corner = gemm_window_corner(l->problem, row);
  Window window = {gemm_image_index(l->problem, gen_size(gen, l->image->offset), &corner), k_int(k, -1)};
  for (int axis = l->image->first_axis, first = 0; axis < CONV_AXES; first += l->image->axes[axis++].taps) {
    const ConvAxis *along = &l->image->axes[axis];
    Val low = clamped_bit(k, k_sub(k, k_int(k, 0), corner.at[axis]), along->taps);
    Val high = clamped_bit(k, k_sub(k, gen_size(gen, along->size), corner.at[axis]), along->taps);
    window.outside = k_sub(k, window.outside, k_times(k, k_sub(k, high, low), (int64_t)1 << first));
  }
  return window;
}

// Returns the A fragments of one step, of four words each.
static Val *gather(const GatherLoop *l, const Window *windows, Val step) {
  KirBuilder *k = l->k;
  Val in_quad = k_modulo(k, l->lane, QUAD), *words = NEW(l->problem->gen->arena, Val, 4 * l->acc.fragments_m);
  Val distances = k_load(k, step_part(l, step, in_quad, 0), VECTOR_BYTES, 0);
  Val bits = k_load(k, step_part(l, step, in_quad, TABLE_BYTES / 2), VECTOR_BYTES, 0);
  for (int i = 0; i < 4 * l->acc.fragments_m * 2; i++) {
    const Window *window = &windows[i / 8 * 2 + i / 2 % 2];
    int slot = i / 4 % 2 * 2 + i % 2;
    Val inside = k_with(k, KIR_EQ, k_binary(k, KIR_AND, window->outside, bits + slot), 0);
    KirAddress from = gen_element(l->problem->gen, l->image->buffer, k_add(k, window->corner, distances + slot));
    Val half = elements_load(k, l->problem->type, from, 1, inside);
    words[i / 2] = i % 2 ? k_add(k, words[i / 2], k_times(k, half, 1 << 16)) : half;
  }
  return words;
}

static void multiply(const GatherLoop *l, const Val *a, Val step) {
  for (int n = 0; n < l->acc.fragments_n; n += 2) {
    Val b = k_load(l->k, step_part(l, step, l->lane, TABLE_BYTES + n / 2 * PAIR_BYTES), VECTOR_BYTES, 0);
    for (int i = 0; i < 2 * l->acc.fragments_m; i++)
      warp_mma(l->k, accumulators_fragment(&l->acc, i / 2, n + i % 2), l->problem->type, a + i / 2 * 4,
               (Val[]){b + i % 2 * 2, b + i % 2 * 2 + 1});
  }
}

static void run_tile(GatherLoop *l, Val first_row, int steps) {
  KirBuilder *k = l->k;
  TileOrigin tile = {k_int(k, 0), first_row, .column = l->column};
  accumulators_start(&l->acc, &tile, k_times(k, l->warp, (int64_t)l->acc.fragments_m * FRAGMENT_ROWS), k_int(k, 0));
  Window windows[4];
  for (int i = 0; i < 2 * l->acc.fragments_m; i++)
    windows[i] = locate_window(l, k_plus(k, l->acc.origin.row, (int64_t)i * FRAGMENT_ROWS / 2));
  // Two steps at a time, so that more loads are in flight.
  if (steps % 2) multiply(l, gather(l, windows, k_int(k, steps - 1)), k_int(k, steps - 1));
  if (steps > 1) {
    Val step = steps > 3 ? k_for(k, k_int(k, 0), k_int(k, steps - 1), k_int(k, 2)) : k_int(k, 0);
    const Val *first = gather(l, windows, step);
    const Val *second = gather(l, windows, k_plus(k, step, 1));
    multiply(l, first, step);
    multiply(l, second, k_plus(k, step, 1));
    if (steps > 3) k_end(k);
  }
  accumulators_finish(&l->acc, k_int(k, 0), accumulators_chunk_count(&l->acc), NULL);
}

static void generate(const GemmProblem *problem) {
  Gen *gen = problem->gen;
  const TileConfig *config = &problem->config;
  KirBuilder *k = gemm_begin_kernel(problem, THREADS);
  int steps = (int)ceil_div(problem->k.constant, STEP_K), fragments_m = config->tile_m / WARPS / FRAGMENT_ROWS;
  int step_bytes = TABLE_BYTES + config->tile_n / PAIR_COLUMNS * PAIR_BYTES;
  int occupancy = MIN(fragments_m * config->tile_n > WIDE_TILE ? 4 : 6,
                      gen->target->sm_shared_bytes / (steps * step_bytes + gen->target->reserved_shared_bytes));
  kir_kernel(k)->wants_cache = true;
  kir_kernel(k)->groups_per_sm = occupancy;
  GatherLoop l = {problem, k, &problem->step->gemm.image,
                  accumulators_create(problem, fragments_m, config->tile_n / FRAGMENT_COLUMNS, FRAGMENT_ROWS,
                                      config->tile_n % (2 * PAIR_COLUMNS) ? 4 : 8),
                  .step_bytes = step_bytes};
  l.lane = k_modulo(k, k_thread(k), WARP_SIZE);
  l.warp = k_over(k, k_thread(k), WARP_SIZE);
  l.shared = k_shared(k, steps * l.step_bytes, VECTOR_BYTES);
  int64_t columns = ceil_div(problem->n.constant, config->tile_n);
  l.column = columns > 1 ? k_times(k, k_group(k, 1), config->tile_n) : k_int(k, 0);
  Dim tiles = gemm_tiles_m(problem, config);
  Dim groups = dim_min(tiles, dim_const(MAX(gen->target->sm_count * occupancy / columns, 1)));
  gen_grid(gen, groups, dim_const(columns), dim_const(1));
  bool has_weights = problem->step->gemm.b.buffer->kind == BUFFER_WEIGHT;
  if (!has_weights) gen_await_inputs(gen);
  prepare_step(&l, k_for(k, l.warp, k_int(k, steps), k_int(k, WARPS)));
  k_end(k);
  k_do(k, KIR_BARRIER);
  if (has_weights) gen_await_inputs(gen);
  Val turn = k_for(k, k_group(k, 0), gen_size(gen, tiles), gen_size(gen, groups));
  run_tile(&l, k_times(k, gemm_in_order(problem, turn, tiles), config->tile_m), steps);
  k_end(k);
}

extern const GemmGenerator CONV_GATHER;

// There is one configuration. A tile takes all the filters that registers and shared memory allow, as it gathers anew.
static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  int64_t columns = ceil_div(problem->n.constant, problem->k.constant > 4 * STEP_K ? WIDE_TILE : 2 * WIDE_TILE);
  int tile_n = (int)round_up(ceil_div(problem->n.constant, columns), PAIR_COLUMNS);
  int fragments_m = tile_n > WIDE_TILE ? 1 : 2;
  candidates_add(problem, candidates,
                 (TileConfig){&CONV_GATHER, WARPS * fragments_m * FRAGMENT_ROWS, tile_n, WARPS, 1, 1, 1, .split_k = 1});
}

static double cost(const GemmProblem *problem, const TileConfig *config) { return (void)problem, (void)config, 0; }

static bool accepts(const GemmProblem *problem) { return problem->step->gemm.image.is_gathered; }

const GemmGenerator CONV_GATHER = {
    .name = "gather", .accepts = accepts, .enumerate = enumerate, .cost = cost, .generate = generate};
