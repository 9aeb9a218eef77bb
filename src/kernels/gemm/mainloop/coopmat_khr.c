// GEMM on the subgroup matrices of VK_KHR_cooperative_matrix, which are loaded from shared memory, as k-tiles or as a
// convolution's patch with its halo. There is no cp.async, so the loaders prefetch in registers:
//
//     global --> registers (iteration t + 1)
//                registers --> shared (iteration t) --matrix load--> A, B --multiply--> accumulators
//
// An iteration takes `stages` k-tiles together. The matrices' layout is opaque, so the accumulators reach the epilogue
// through shared memory, where sliced-K is reduced too.
#include "kernels/gemm/epilogue/epilogue.h"
#include "kernels/gemm/mainloop/coopmat.h"

enum { PITCH = PADDED_K_TILE_BYTES / VECTOR_BYTES, LOADS_IN_FLIGHT = 24, MAX_UNROLLED_ITERATIONS = 12 };

typedef struct KhrLoop {
  const GemmProblem *problem;
  const TileConfig *config;
  Gen *gen;
  KirBuilder *k;
  CoopmatShape shape;
  int threads, matrices_m, matrices_n; // a subgroup's accumulator matrices
  int acc, a, b;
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

static int k_tile_bytes(const TileConfig *config) { return (config->tile_m + config->tile_n) * PADDED_K_TILE_BYTES; }
static int accumulator_pitch(const TileConfig *config) { return config->tile_n / 4 + 2; }

int coopmat_khr_shared_bytes(const TileConfig *config) {
  int whole = config->warps_k * config->tile_m * accumulator_pitch(config) * VECTOR_BYTES;
  return MAX(config->stages * k_tile_bytes(config), config->warps_k > 1 || config->split_k > 1 ? whole : 0);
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

// The copies wait in the result's registers until it is committed.
static CopyLoader load_iteration(const KhrLoop *l, Val iteration) {
  CopyLoader loader = l->loader;
  for (int i = 0; i < l->config->stages; i++) {
    Val k_tile = k_plus(l->k, k_times(l->k, iteration, l->config->stages), i);
    Val stage = k_int(l->k, (int64_t)i * k_tile_bytes(l->config));
    copy_loader_issue_a(&loader, k_tile, stage);
    copy_loader_issue_b(&loader, k_tile, stage);
  }
  return loader;
}

static void load_b(const KhrLoop *l, int matrix, Val first_vector, Val k_index, int place) {
  KirBuilder *k = l->k;
  Val column = k_times(k, k_plus(k, k_times(k, l->column, l->matrices_n), place), l->shape.n);
  Val line = column, along = k_index;
  if (l->problem->b_is_n_major) {
    line = k_add(k, k_times(k, k_over(k, column, PANEL_COLUMNS), PANEL_COLUMNS), k_index);
    along = k_modulo(k, column, PANEL_COLUMNS);
  }
  Val vector = k_add(k, k_times(k, line, PITCH), k_over(k, along, l->problem->vector_length));
  coopmat_move(k, KIR_COOPMAT_LOAD, matrix, k_add(k, vector, first_vector), PITCH, !l->problem->b_is_n_major);
}

static void release_stages(const KhrLoop *l, CopyLoader *next) {
  k_do(l->k, KIR_BARRIER);
  if (next) copy_loader_commit(next);
}

// The last step of an iteration has `next`. Its products overlap with storing that.
static void multiply_step(const KhrLoop *l, Val step, int steps_per_k_tile, CopyLoader *next) {
  KirBuilder *k = l->k;
  Val k_tile = k_times(k, k_over(k, step, steps_per_k_tile), k_tile_bytes(l->config) / VECTOR_BYTES);
  Val k_index =
      k_times(k, k_add(k, l->warp_k, k_times(k, k_modulo(k, step, steps_per_k_tile), l->config->warps_k)), l->shape.k);
  Val origin = k_add(k, k_times(k, l->row, (int64_t)l->matrices_m * l->shape.m * PITCH),
                     k_over(k, k_index, l->problem->vector_length));
  for (int i = 0; i < l->matrices_m; i++)
    coopmat_move(k, KIR_COOPMAT_LOAD, l->a + i, k_plus(k, k_add(k, origin, k_tile), (int64_t)i * l->shape.m * PITCH),
                 PITCH, false);
  for (int j = 0; j < l->matrices_n; j++) {
    load_b(l, l->b + j, k_plus(k, k_tile, (int64_t)l->config->tile_m * PITCH), k_index, j);
    for (int i = 0; !next && i < l->matrices_m; i++)
      coopmat_multiply(k, l->acc + i * l->matrices_n + j, l->a + i, l->b + j);
  }
  if (!next) return;
  release_stages(l, next);
  for (int j = 0; j < l->matrices_n; j++)
    for (int i = 0; i < l->matrices_m; i++) coopmat_multiply(k, l->acc + i * l->matrices_n + j, l->a + i, l->b + j);
}

static void multiply_iteration(const KhrLoop *l, CopyLoader *next, bool has_late_loads) {
  KirBuilder *k = l->k;
  if (!has_late_loads) k_do(k, KIR_BARRIER);
  int64_t k_index = MIN(dim_high(l->problem->k), l->problem->tile_k);
  int steps_per_k_tile = (int)ceil_div(k_index, (int64_t)l->shape.k * l->config->warps_k),
      steps = l->config->stages * steps_per_k_tile;
  // A software driver expands each multiplication into hundreds of instructions, so there the loop stays rolled.
  if (l->gen->target->is_software) {
    multiply_step(l, k_for(k, k_int(k, 0), k_int(k, steps), k_int(k, 1)), steps_per_k_tile, NULL);
    k_end(k);
    release_stages(l, next);
    return;
  }
  for (int step = 0; step < steps; step++) {
    if (has_late_loads && step == steps / 2) k_do(k, KIR_SCHEDULE_FENCE);
    multiply_step(l, k_int(k, step), steps_per_k_tile, step == steps - 1 ? next : NULL);
  }
  if (!next) release_stages(l, NULL);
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

static void run_unrolled(const KhrLoop *l, Val first, int iterations, int ahead) {
  CopyLoader *loads = NEW(l->gen->arena, CopyLoader, iterations);
  for (int iteration = 0; iteration < MIN(ahead, iterations); iteration++)
    loads[iteration] = load_iteration(l, k_plus(l->k, first, iteration));
  if (l->strip == l->matrices_m && pass_count(l) <= 2) preload(l, 0);
  for (int iteration = 0; iteration < iterations; iteration++) {
    copy_loader_commit(&loads[iteration]);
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
  CopyLoader loads = load_iteration(l, first);
  copy_loader_commit(&loads);
  Val next = k_for(k, k_int(k, 1), count, k_int(k, 1));
  // Among the first products the loads hold nothing up, but only a fence keeps a driver from putting them off further.
  bool loads_late = l->gen->target->has_fragments && l->config->stages == 1 && l->config->warps_k == 1;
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
  l->acc = coopmat_declare(
      l->gen, (KirCoopmat){gemm_accumulator_type(l->problem), shape.m, shape.n, KIR_COOPMAT_ACCUMULATOR, false},
      l->matrices_m * l->matrices_n);
  l->a = coopmat_declare(l->gen, (KirCoopmat){l->problem->type, shape.m, shape.k, KIR_COOPMAT_A, false}, l->matrices_m);
  l->b = coopmat_declare(l->gen, (KirCoopmat){l->problem->type, shape.k, shape.n, KIR_COOPMAT_B, false}, l->matrices_n);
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
  KhrLoop l = {problem, config, gen, .shape = target_coopmat(gen->target, problem->type),
               .threads = coopmat_khr_threads(problem, config)};
  KirBuilder *k = l.k = gemm_begin_kernel(problem, l.threads);
  gen_grid(gen, gemm_tile_count(problem), dim_const(config->split_k), dim_const(1));
  declare(&l, coopmat_khr_shared_bytes(config));
  Val subgroup = k_over(k, k_thread(k), gen->target->subgroup_size);
  Val split = config->split_k > 1 ? k_group(k, 1) : k_int(k, 0);
  l.warp_k = k_over(k, subgroup, (int64_t)config->warps_m * config->warps_n);
  l.row = k_modulo(k, k_over(k, subgroup, config->warps_n), config->warps_m);
  l.column = k_modulo(k, subgroup, config->warps_n);
  l.tile = gemm_tile_origin(problem, k_group(k, 0));
  l.loader = copy_loader_create(problem, &l.tile, l.threads, 2, STAGE_PADDED);
  l.loader.may_overrun = !dim_proves_multiple(problem->k, (int64_t)problem->tile_k * config->stages * config->split_k);
  gen_await_inputs(gen);
  run_main_loop(&l, split);
  for (int strip = 0; strip < l.matrices_m / l.strip; strip++) finish_strip(&l, strip, split);
}

void coopmat_halo_generate(const GemmProblem *problem) {
  Gen *gen = problem->gen;
  KhrLoop l = {problem, &problem->config, gen, .shape = target_coopmat(gen->target, problem->type),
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
