// GEMM on the subgroup matrices of VK_KHR_cooperative_matrix, which are loaded from shared memory, as k-tiles or as a
// convolution's patch with its halo. There is no cp.async, so the loaders prefetch in registers:
//
//     global --> registers (iteration t + 1)
//                registers --> shared (iteration t) --matrix load--> A, B --multiply--> accumulators
//
// An iteration takes `stages` k-tiles together. float32 is split into parts on its way to shared memory. The matrices'
// layout is opaque, so the accumulators reach the epilogue through shared memory, where sliced-K is reduced too. Where
// they are known to be mma.sync's fragments, they take CUDA's way instead.
#include "kernels/gemm/epilogue/epilogue.h"
#include "kernels/gemm/mainloop/coopmat.h"

enum { WORDS = VECTOR_BYTES / 4, LOADS_IN_FLIGHT = 24, MAX_UNROLLED_ITERATIONS = 12 };

typedef struct KhrLoop {
  const GemmProblem *problem;
  const TileConfig *config;
  Gen *gen;
  KirBuilder *k;
  CoopmatShape shape;
  int threads, matrices_m, matrices_n; // a subgroup's accumulator matrices
  PaddedTile padded;
  int acc, a, b, partial, units; // the first matrix of each kind; the last two serve float32
  bool on_fragments;             // then `a` and `b` count the four words of `operands` that each matrix has
  Var operands;
  Accumulators sums;
  TileOrigin tile;
  Val warp_k, row, column; // the subgroup's place, counting subgroups
  CopyLoader loader;
  HaloLoader *halo; // in its place, or NULL
  // The epilogue takes the tile in strips, each with `strip` rows of matrices from every subgroup.
  Epilogue epilogue;
  int strip, chunk; // a chunk is the adjacent columns that a thread finishes together
} KhrLoop;

int coopmat_khr_threads(const GemmProblem *problem, const TileConfig *config) {
  return config->warps_m * config->warps_n * config->warps_k * problem->gen->target->subgroup_size;
}

static int accumulator_pitch(const TileConfig *config) { return config->tile_n / 4 + 2; }

int coopmat_khr_shared_bytes(const GemmProblem *problem, const TileConfig *config) {
  int whole = config->warps_k * config->tile_m * accumulator_pitch(config) * VECTOR_BYTES;
  if (coopmat_khr_uses_fragments(problem))
    whole = config->warps_k > 1 ? config->warps_k * config->tile_m * config->tile_n * 4 : 0;
  return MAX(config->stages * padded_tile_of(problem, config).vectors * VECTOR_BYTES,
             config->warps_k > 1 || config->split_k > 1 ? whole : 0);
}

static Dim iteration_count(const GemmProblem *problem, const TileConfig *config) {
  return dim_ceil_div(gemm_k_tiles(problem, config), dim_const((int64_t)config->split_k * config->stages));
}

// Only unrolled code can hold the loads of several iterations in registers, and only small tiles leave room for them.
int coopmat_khr_lookahead(const GemmProblem *problem, const TileConfig *config) {
  Dim iterations = iteration_count(problem, config);
  int threads = coopmat_khr_threads(problem, config),
      loads = config->stages * (config->tile_m + config->tile_n) * K_TILE_VECTORS / threads;
  if (problem->gen->target->is_software && !dim_is(iterations, 2)) return config->stages;
  if (!dim_is_const(iterations) || iterations.constant > MAX_UNROLLED_ITERATIONS ||
      config->tile_m * config->tile_n * config->warps_k > 32 * threads)
    return config->stages;
  return config->stages * MAX(1, LOADS_IN_FLIGHT / loads);
}

// The copies of an iteration, which wait in registers until they are committed.
typedef struct Loads {
  CopyLoader a, b;
} Loads;

static CopyLoader load_operand(const KhrLoop *l, Val iteration, void (*issue)(CopyLoader *, Val, Val)) {
  CopyLoader loader = l->loader;
  for (int i = 0; i < l->config->stages; i++)
    issue(&loader, k_plus(l->k, k_times(l->k, iteration, l->config->stages), i),
          k_int(l->k, (int64_t)i * l->padded.vectors * VECTOR_BYTES));
  return loader;
}

// B comes first, since weights need not wait for a link.
static Loads load_iteration(const KhrLoop *l, Val iteration) {
  CopyLoader b = load_operand(l, iteration, copy_loader_issue_b);
  return (Loads){load_operand(l, iteration, copy_loader_issue_a), b};
}

// A set is a subgroup's matrices of A and B for one step. Only float32 holds more than one.
static int a_matrix(const KhrLoop *l, int set, int i) { return l->a + set * l->matrices_m + i; }
static int b_matrix(const KhrLoop *l, int set, int j) { return l->b + set * l->matrices_n + j; }

static void load_matrix(const KhrLoop *l, int matrix, LdmatrixTile form, Val vector) {
  KirBuilder *k = l->k;
  if (!l->on_fragments) {
    coopmat_move(k, KIR_COOPMAT_LOAD, matrix, vector, l->padded.pitch, form == LDMATRIX_B_PAIR);
    return;
  }
  Val words = ldmatrix_tile(k, form, DT_F16, k_times(k, vector, VECTOR_BYTES), PADDED_K_TILE_BYTES);
  for (int i = 0; i < WORDS; i++) k_set(k, l->operands + matrix * WORDS + i, words + i);
}

// `k_tile` is where that starts, and `along` where the matrix does in its rows; both count vectors.
static void load_a(const KhrLoop *l, int set, int i, Val k_tile, Val along) {
  KirBuilder *k = l->k;
  int64_t vectors = (int64_t)l->shape.m * l->padded.pitch;
  Val origin = k_add(k, k_add(k, k_times(k, l->row, l->matrices_m * vectors), along), k_tile);
  load_matrix(l, a_matrix(l, set, i), LDMATRIX_A, k_plus(k, origin, i * vectors));
}

static void load_b(const KhrLoop *l, int set, int j, Val k_tile, Val along) {
  KirBuilder *k = l->k;
  Val line = k_times(k, k_plus(k, k_times(k, l->column, l->matrices_n), j), l->shape.n);
  if (l->problem->b_is_n_major) {
    Val k_index = k_times(k, along, l->problem->vector_length);
    along = k_over(k, k_modulo(k, line, PANEL_COLUMNS), l->problem->vector_length);
    line = k_add(k, k_times(k, k_over(k, line, PANEL_COLUMNS), PANEL_COLUMNS), k_index);
  }
  Val vector = k_add(k, k_times(k, line, l->padded.pitch), along);
  load_matrix(l, b_matrix(l, set, j), l->problem->b_is_n_major ? LDMATRIX_B_PAIR_TRANSPOSED : LDMATRIX_B_PAIR,
              k_add(k, vector, k_plus(k, k_tile, (int64_t)l->config->tile_m * l->padded.pitch)));
}

static int step_vectors(const KhrLoop *l) { return l->shape.k * dtype_size(l->padded.type) / VECTOR_BYTES; }

// Those of one subgroup.
static int k_tile_steps(const KhrLoop *l) {
  int64_t depth = MIN(dim_high(l->problem->k), l->problem->tile_k);
  return (int)ceil_div(depth, (int64_t)l->shape.k * (l->padded.parts > 1 ? 1 : l->config->warps_k));
}

// Steps are counted through all of shared memory.
static void load_step(const KhrLoop *l, Val step) {
  KirBuilder *k = l->k;
  Val k_tile = k_times(k, k_over(k, step, k_tile_steps(l)), l->padded.vectors);
  Val place = k_add(k, l->warp_k, k_times(k, k_modulo(k, step, k_tile_steps(l)), l->config->warps_k));
  for (int i = 0; i < l->matrices_m; i++) load_a(l, 0, i, k_tile, k_times(k, place, step_vectors(l)));
  for (int j = 0; j < l->matrices_n; j++) load_b(l, 0, j, k_tile, k_times(k, place, step_vectors(l)));
}

static void multiply_matrix(const KhrLoop *l, int i, int j) {
  if (!l->on_fragments) {
    coopmat_multiply(l->k, l->acc + i * l->matrices_n + j, l->a + i, l->b + j);
    return;
  }
  Val a[WORDS], b[WORDS];
  for (int word = 0; word < WORDS; word++) a[word] = k_get(l->k, l->operands + (l->a + i) * WORDS + word);
  for (int word = 0; word < WORDS; word++) b[word] = k_get(l->k, l->operands + (l->b + j) * WORDS + word);
  for (int half = 0; half < 2; half++)
    warp_mma(l->k, accumulators_fragment(&l->sums, i, 2 * j + half), DT_F16, a, &b[2 * half]);
}

static void multiply_step(const KhrLoop *l) {
  for (int j = 0; j < l->matrices_n; j++)
    for (int i = 0; i < l->matrices_m; i++) multiply_matrix(l, i, j);
}

// There is a set for each part of each step of a k-tile.
static Val place_of_set(const KhrLoop *l, int set) {
  enum { PART_VECTORS = 2 * SPLIT_BLOCK / VECTOR_BYTES };
  int vector = set / l->padded.parts * step_vectors(l), block = vector / PART_VECTORS;
  return k_int(l->k, (block * l->padded.parts + set % l->padded.parts) * PART_VECTORS + vector % PART_VECTORS);
}

// A whole k-tile of float32, as primitives/split_float.h describes it: the smallest products come first.
static void multiply_parts(const KhrLoop *l, Val k_tile) {
  KirBuilder *k = l->k;
  int parts = l->padded.parts, sets = parts * k_tile_steps(l);
  Val units = k_plus(k, k_add(k, k_tile, k_times(k, l->row, l->matrices_m * l->shape.m / WORDS)), l->padded.units);
  for (int number = 0; number < l->matrices_m * l->matrices_n; number++) {
    // The operand with fewer matrices stays in registers.
    bool keeps_a = l->matrices_m < l->matrices_n;
    int i = keeps_a ? number % l->matrices_m : number / l->matrices_n;
    int j = keeps_a ? number / l->matrices_m : number % l->matrices_n;
    for (int set = 0; set < sets && !j; set++) load_a(l, set, i, k_tile, place_of_set(l, set));
    for (int set = 0; set < sets && !i; set++) load_b(l, set, j, k_tile, place_of_set(l, set));
    if (parts == 2 && !j)
      coopmat_move(k, KIR_COOPMAT_LOAD, l->units + i, k_plus(k, units, i * l->shape.m / WORDS), 0, true);
    coopmat_fill(k, l->partial, 0);
    for (int order = parts - 1; order >= 0; order--)
      for (int of_a = order; of_a >= 0; of_a--)
        for (int set = 0; set < sets; set += parts)
          coopmat_multiply(k, l->partial, a_matrix(l, set + of_a, i), b_matrix(l, set + order - of_a, j));
    if (parts == 2) coopmat_scale(k, l->partial, l->units + i);
    coopmat_add(k, l->acc + i * l->matrices_n + j, l->partial);
  }
}

static void commit(const KhrLoop *l, Loads *loads) {
  if (l->padded.parts > 2) copy_loader_split(&loads->b, true);
  copy_loader_commit(&loads->b);
  if (l->padded.parts > 1) copy_loader_split(&loads->a, false);
  copy_loader_commit(&loads->a);
}

// With sliced-K, the subgroups take whole k-tiles of float32 in turn.
static void multiply_split_iteration(const KhrLoop *l, Loads *next) {
  KirBuilder *k = l->k;
  k_do(k, KIR_BARRIER);
  for (int first = 0; first < l->config->stages; first += l->config->warps_k)
    multiply_parts(l, k_times(k, k_plus(k, l->warp_k, first), l->padded.vectors));
  k_do(k, KIR_BARRIER);
  if (next) commit(l, next);
}

// The products of the last step overlap with storing `next`.
static void multiply_iteration(const KhrLoop *l, Loads *next, bool has_late_loads) {
  KirBuilder *k = l->k;
  if (l->padded.parts > 1) {
    multiply_split_iteration(l, next);
    return;
  }
  if (!has_late_loads) k_do(k, KIR_BARRIER);
  int steps = l->config->stages * k_tile_steps(l);
  // A software driver expands each multiplication into hundreds of instructions, so there the loop stays rolled.
  bool is_rolled = l->gen->target->is_software;
  if (is_rolled) {
    load_step(l, k_for(k, k_int(k, 0), k_int(k, steps), k_int(k, 1)));
    multiply_step(l);
    k_end(k);
  }
  for (int step = 0; step < steps && !is_rolled; step++) {
    if (has_late_loads && step == steps / 2) k_do(k, KIR_SCHEDULE_FENCE);
    load_step(l, k_int(k, step));
    if (step < steps - 1 || !next) multiply_step(l);
  }
  k_do(k, KIR_BARRIER);
  if (next) commit(l, next);
  if (next && !is_rolled) multiply_step(l);
}

static int strip_rows(const KhrLoop *l) { return l->config->warps_m * l->strip * l->shape.m; }
static int strip_chunks(const KhrLoop *l) { return strip_rows(l) * l->config->tile_n / l->chunk; }
static int pass_count(const KhrLoop *l) { return (int)ceil_div(strip_chunks(l), l->threads); }
static Val chunk_number(const KhrLoop *l, int pass) { return k_plus(l->k, k_thread(l->k), (int64_t)pass * l->threads); }

// Whether this thread has a chunk in the pass, or no value if all threads have one.
static Val has_chunk(const KhrLoop *l, int pass) {
  return strip_chunks(l) < (pass + 1) * l->threads ? k_with(l->k, KIR_LT, chunk_number(l, pass), strip_chunks(l)) : 0;
}

static Point locate(const KhrLoop *l, int strip, int pass, int element) {
  KirBuilder *k = l->k;
  int chunks = l->config->tile_n / l->chunk, band = l->strip * l->shape.m;
  Val line = k_over(k, chunk_number(l, pass), chunks),
      along = k_modulo(k, l->threads % chunks ? chunk_number(l, pass) : k_thread(k), chunks);
  if (l->strip < l->matrices_m)
    line = k_add(k, k_times(k, k_over(k, line, band), (int64_t)l->matrices_m * l->shape.m), k_modulo(k, line, band));
  Point point = {.at = {l->tile.batch, k_plus(k, k_add(k, l->tile.row, line), (int64_t)strip * band)}};
  Val row = point.at[1], has_row = l->halo ? 0 : epilogue_row_mask(&l->epilogue, row);
  if (l->halo)
    point.at[1] = halo_output_row(l->halo, k_over(k, row, FRAGMENT_ROWS), k_modulo(k, row, FRAGMENT_ROWS), &has_row);
  along = k_plus(k, k_times(k, along, l->chunk / l->epilogue.width), element / l->epilogue.width);
  point.at[2] = k_add(k, k_over(k, l->tile.column, l->epilogue.width), along);
  point.inside[1] = k_both(k, has_chunk(l, pass), has_row);
  point.inside[2] = epilogue_column_mask(&l->epilogue, point.at[2]);
  return point;
}

static void preload(const KhrLoop *l, int strip) {
  for (int pass = 0; pass < pass_count(l); pass++) {
    for (int element = 0; element < l->chunk; element += l->epilogue.width) {
      Point point = locate(l, strip, pass, element);
      epilogue_preload(&l->epilogue, &point, PRELOAD_ALL);
    }
  }
}

static void preload_early(const KhrLoop *l) {
  if (l->on_fragments) {
    int chunks = accumulators_chunk_count(&l->sums) / l->config->warps_k;
    accumulators_preload(&l->sums, k_times(l->k, l->warp_k, chunks), chunks, PRELOAD_ALL);
  } else if (l->strip == l->matrices_m && pass_count(l) <= 2) {
    preload(l, 0);
  }
}

static void run_unrolled(const KhrLoop *l, Val first, int iterations, int ahead) {
  Loads *loads = NEW(l->gen->arena, Loads, iterations);
  for (int iteration = 0; iteration < MIN(ahead, iterations); iteration++)
    loads[iteration].b = load_operand(l, k_plus(l->k, first, iteration), copy_loader_issue_b);
  for (int iteration = 0; iteration < MIN(ahead, iterations); iteration++)
    loads[iteration].a = load_operand(l, k_plus(l->k, first, iteration), copy_loader_issue_a);
  preload_early(l);
  for (int iteration = 0; iteration < iterations; iteration++) {
    commit(l, &loads[iteration]);
    if (iteration + ahead < iterations)
      loads[iteration + ahead] = load_iteration(l, k_plus(l->k, first, iteration + ahead));
    multiply_iteration(l, NULL, false);
  }
}

static void run_main_loop(const KhrLoop *l, Val split) {
  KirBuilder *k = l->k;
  Dim iterations = iteration_count(l->problem, l->config);
  Val count = gen_size(l->gen, iterations), first = k_mul(k, split, count);
  int ahead = coopmat_khr_lookahead(l->problem, l->config) / l->config->stages;
  if (ahead > 1 || dim_is(iterations, 1)) {
    run_unrolled(l, first, (int)iterations.constant, ahead);
    return;
  }
  Loads loads = load_iteration(l, first);
  commit(l, &loads);
  Val next = k_for(k, k_int(k, 1), count, k_int(k, 1));
  // Among the first products the loads hold nothing up, but only a fence keeps a driver from putting them off further.
  bool loads_late =
      l->gen->target->has_fragments && l->config->stages == 1 && l->config->warps_k == 1 && l->padded.parts == 1;
  if (loads_late) k_do(k, KIR_BARRIER);
  loads = load_iteration(l, k_add(k, first, next));
  multiply_iteration(l, &loads, loads_late);
  k_end(k);
  multiply_iteration(l, NULL, false);
}

// Multiplies one column of the filter by a step of the channels. From one tap to the next the A matrices move down the
// patch, so most are reused.
static void multiply_taps(const KhrLoop *l, int step, int tap_x) {
  KirBuilder *k = l->k;
  const Halo *halo = &l->halo->halo;
  const ConvAxis *axes = l->problem->step->gemm.image.axes;
  int pitch = halo->is_flat ? FRAGMENT_ROWS : halo->width, vector = step * HALO_STEP_BYTES / VECTOR_BYTES;
  Val origin = k_times(k, l->row, (int64_t)l->matrices_m * pitch * halo->pitch);
  for (int tap_y = 0, loaded = 0; tap_y < axes[CONV_Y].taps; tap_y++) {
    int first = tap_y * axes[CONV_Y].dilation;
    for (loaded = MAX(loaded, first); loaded < first + l->matrices_m; loaded++) {
      int line = loaded * pitch + tap_x * axes[CONV_X].dilation;
      coopmat_move(k, KIR_COOPMAT_LOAD, l->a + loaded % l->matrices_m, k_plus(k, origin, line * halo->pitch + vector),
                   halo->pitch, false);
    }
    for (int j = 0; j < l->matrices_n; j++) {
      int line = (tap_y * axes[CONV_X].taps + tap_x) * l->config->tile_n + j * l->shape.n;
      coopmat_move(k, KIR_COOPMAT_LOAD, l->b + j,
                   k_int(k, halo->weights_byte / VECTOR_BYTES + line * halo->pitch + vector), halo->pitch, true);
      for (int i = 0; i < l->matrices_m; i++)
        coopmat_multiply(k, l->acc + i * l->matrices_n + j, l->a + (first + i) % l->matrices_m, l->b + j);
    }
  }
}

static void multiply_patch(const KhrLoop *l) {
  k_do(l->k, KIR_BARRIER);
  for (int step = 0; step < l->config->conv_halo.k_steps; step++)
    for (int tap_x = 0; tap_x < l->problem->step->gemm.image.axes[CONV_X].taps; tap_x++) multiply_taps(l, step, tap_x);
  k_do(l->k, KIR_BARRIER);
}

static void load_patch(HaloLoader *loader, Val channel_tile) {
  halo_copy(loader, &loader->pixels, channel_tile);
  halo_copy(loader, &loader->weights, channel_tile);
}

static void run_halo_loop(const KhrLoop *l) {
  KirBuilder *k = l->k;
  int64_t count = l->halo->halo.channel_tiles.constant;
  load_patch(l->halo, k_int(k, 0));
  async_copies_commit(&l->halo->copies);
  if (count > 1) {
    load_patch(l->halo, k_for(k, k_int(k, 1), k_int(k, count), k_int(k, 1)));
    multiply_patch(l);
    async_copies_commit(&l->halo->copies);
    k_end(k);
  }
  multiply_patch(l);
}

// Shared memory then holds [slice, row of the strip, column].
static void share_strip(const KhrLoop *l, int strip) {
  KirBuilder *k = l->k;
  int pitch = accumulator_pitch(l->config), width = l->shape.n / 4;
  Val line = k_add(k, k_times(k, l->warp_k, strip_rows(l)), k_times(k, l->row, (int64_t)l->strip * l->shape.m));
  Val origin = k_add(k, k_times(k, line, pitch), k_times(k, l->column, (int64_t)l->matrices_n * width));
  if (strip) k_do(k, KIR_BARRIER);
  for (int i = 0; i < l->strip; i++)
    for (int j = 0; j < l->matrices_n; j++)
      coopmat_move(k, KIR_COOPMAT_STORE, l->acc + (strip * l->strip + i) * l->matrices_n + j,
                   k_plus(k, origin, i * l->shape.m * pitch + j * width), pitch, false);
  k_do(k, KIR_BARRIER);
}

static ValVector add_partials(const KhrLoop *l, KirAddress address, int partials, int64_t partial_bytes) {
  ValVector total = {{0}};
  for (int i = 0; i < partials; i++, address.displacement += partial_bytes)
    add_partial_sums(l->problem, &total, l->chunk, address, VECTOR_BYTES);
  return total;
}

// Threads without a chunk repeat those of others.
static Val clamped_chunk(const KhrLoop *l, int pass) {
  return has_chunk(l, pass) ? k_modulo(l->k, chunk_number(l, pass), strip_chunks(l)) : chunk_number(l, pass);
}

static ValVector reduce_sliced_k(const KhrLoop *l, int pass) {
  KirBuilder *k = l->k;
  int chunks = l->config->tile_n / l->chunk, pitch = accumulator_pitch(l->config);
  Val number = clamped_chunk(l, pass);
  Val place =
      k_add(k, k_times(k, k_over(k, number, chunks), pitch), k_times(k, k_modulo(k, number, chunks), l->chunk / 4));
  return add_partials(l, (KirAddress){KIR_SHARED, place, VECTOR_BYTES, 0}, l->config->warps_k,
                      (int64_t)strip_rows(l) * pitch * VECTOR_BYTES);
}

// Opens a branch that only the last workgroup to arrive takes. The caller closes it.
static void reduce_split_k(const KhrLoop *l, Val own_split, ValVector *totals) {
  KirBuilder *k = l->k;
  int64_t split_k = l->config->split_k, words = (int64_t)l->config->tile_m * l->config->tile_n;
  gen_reserve_split_reduction(l->gen, gemm_tile_count(l->problem), split_k * words * 4);
  Val start = k_times(k, k_group(k, 0), split_k * words), own = k_add(k, start, k_times(k, own_split, words));
  for (int pass = 0; pass < pass_count(l); pass++) {
    KirAddress to = gen_launch_word(l->gen, LAUNCH_SCRATCH, k_add(k, own, k_times(k, chunk_number(l, pass), l->chunk)));
    for (int i = 0; i < l->chunk; i += 4, to.displacement += VECTOR_BYTES)
      elements_store(k, gemm_accumulator_type(l->problem), to, 4, &totals[pass].at[i], has_chunk(l, pass));
  }
  k_if(k, gen_arrives_last(l->gen, k_group(k, 0), (int)split_k));
  for (int pass = 0; pass < pass_count(l); pass++) {
    Val index = k_add(k, start, k_times(k, clamped_chunk(l, pass), l->chunk));
    totals[pass] = add_partials(l, gen_launch_word(l->gen, LAUNCH_SCRATCH, index), (int)split_k, words * 4);
  }
}

static void finish_strip(const KhrLoop *l, int strip, Val split) {
  ValVector *totals = NEW(l->gen->arena, ValVector, pass_count(l));
  preload(l, strip);
  share_strip(l, strip);
  for (int pass = 0; pass < pass_count(l); pass++) totals[pass] = reduce_sliced_k(l, pass);
  if (l->config->split_k > 1) reduce_split_k(l, split, totals);
  for (int pass = 0; pass < pass_count(l); pass++) {
    for (int element = 0; element < l->chunk; element += l->epilogue.width)
      epilogue_run(&l->epilogue, locate(l, strip, pass, element), &totals[pass].at[element]);
  }
  if (l->config->split_k > 1) k_end(l->k);
}

// `bytes` is the shared memory of the main loop.
static void declare(KhrLoop *l, int bytes) {
  const TileConfig *config = l->config;
  CoopmatShape shape = l->shape;
  l->matrices_m = config->tile_m / config->warps_m / shape.m;
  l->matrices_n = config->tile_n / config->warps_n / shape.n;
  int sets = l->padded.parts > 1 ? l->padded.parts * k_tile_steps(l) : 1;
  if (l->on_fragments) {
    l->b = l->matrices_m;
    l->operands = k_variables(l->k, KIR_I32, (l->matrices_m + l->matrices_n) * WORDS);
    k_shared(l->k, bytes, VECTOR_BYTES);
    return;
  }
  KirCoopmat sum = {gemm_accumulator_type(l->problem), shape.m, shape.n, KIR_COOPMAT_ACCUMULATOR, false};
  l->acc = coopmat_declare(l->gen, sum, l->matrices_m * l->matrices_n);
  l->a = coopmat_declare(l->gen, (KirCoopmat){l->padded.type, shape.m, shape.k, KIR_COOPMAT_A, false},
                         sets * l->matrices_m);
  l->b = coopmat_declare(l->gen, (KirCoopmat){l->padded.type, shape.k, shape.n, KIR_COOPMAT_B, false},
                         sets * l->matrices_n);
  l->partial = coopmat_declare(l->gen, sum, l->padded.parts > 1);
  l->units = coopmat_declare(l->gen, sum, l->padded.parts == 2 ? l->matrices_m : 0);
  for (int i = 0; i < l->matrices_m * l->matrices_n; i++) coopmat_fill(l->k, l->acc + i, 0);
  l->strip = l->matrices_m;
  while (l->strip > 1 && (l->matrices_m % l->strip ||
                          config->warps_k * strip_rows(l) * accumulator_pitch(config) * VECTOR_BYTES > bytes))
    l->strip--;
  k_shared(l->k, MAX(bytes, config->warps_k * strip_rows(l) * accumulator_pitch(config) * VECTOR_BYTES), VECTOR_BYTES);
  l->chunk = strip_rows(l) * config->tile_n >= MAX_VECTOR_WIDTH * l->threads ? MAX_VECTOR_WIDTH : MAX_VECTOR_WIDTH / 2;
  l->epilogue = epilogue_create(l->problem, l->chunk);
}

void coopmat_khr_generate(const GemmProblem *problem) {
  const TileConfig *config = &problem->config;
  Gen *gen = problem->gen;
  PaddedTile padded = padded_tile_of(problem, config);
  KhrLoop l = {problem,
               config,
               gen,
               .shape = target_coopmat(gen->target, padded.type),
               .padded = padded,
               .on_fragments = coopmat_khr_uses_fragments(problem),
               .threads = coopmat_khr_threads(problem, config)};
  KirBuilder *k = l.k = gemm_begin_kernel(problem, l.threads);
  gen_grid(gen, gemm_tile_count(problem), dim_const(config->split_k), dim_const(1));
  declare(&l, coopmat_khr_shared_bytes(problem, config));
  Val subgroup = k_over(k, k_thread(k), gen->target->subgroup_size);
  Val split = config->split_k > 1 ? k_group(k, 1) : k_int(k, 0);
  l.warp_k = config->warps_k > 1 ? k_over(k, subgroup, (int64_t)config->warps_m * config->warps_n) : k_int(k, 0);
  l.row = k_modulo(k, k_over(k, subgroup, config->warps_n), config->warps_m);
  l.column = k_modulo(k, subgroup, config->warps_n);
  l.tile = gemm_tile_origin(problem, k_group(k, 0));
  int columns = config->tile_n / config->warps_n;
  int run = l.on_fragments ? accumulators_longest_run(problem, config) : 2;
  if (l.on_fragments) {
    l.sums = accumulators_create(problem, l.matrices_m, columns / FRAGMENT_COLUMNS, FRAGMENT_ROWS, run);
    accumulators_start(&l.sums, &l.tile, k_times(k, l.row, config->tile_m / config->warps_m),
                       k_times(k, l.column, columns));
  }
  l.loader = copy_loader_create(problem, &l.tile, l.threads, run, STAGE_PADDED);
  l.loader.may_overrun = !dim_proves_multiple(problem->k, (int64_t)problem->tile_k * config->stages * config->split_k);
  gen_await_inputs(gen);
  run_main_loop(&l, split);
  if (l.on_fragments)
    accumulators_reduce_and_finish(&l.sums, l.warp_k, split);
  else
    for (int strip = 0; strip < l.matrices_m / l.strip; strip++) finish_strip(&l, strip, split);
}

void coopmat_halo_generate(const GemmProblem *problem) {
  Gen *gen = problem->gen;
  KhrLoop l = {problem,
               &problem->config,
               gen,
               .shape = target_coopmat(gen->target, problem->type),
               .padded = padded_tile_of(problem, &problem->config),
               .threads = coopmat_khr_threads(problem, &problem->config)};
  KirBuilder *k = l.k = gemm_begin_kernel(problem, l.threads);
  HaloLoader loader = halo_loader_create(problem, l.threads, 2);
  l.halo = &loader;
  l.tile = loader.tile;
  declare(&l, loader.halo.stage_bytes);
  l.warp_k = l.column = k_int(k, 0);
  l.row = k_over(k, k_thread(k), gen->target->subgroup_size);
  gen_await_inputs(gen);
  run_halo_loop(&l);
  for (int strip = 0; strip < l.matrices_m / l.strip; strip++) finish_strip(&l, strip, 0);
}
