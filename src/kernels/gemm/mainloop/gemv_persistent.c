// The GEMV for cards with dependent launch. Their kernels overlap only if all take the largest shared memory carveout,
// which leaves too little L1 for loads into registers to keep memory busy. Here weights come by cp.async instead:
//
//     global memory --cp.async--> ring of iterations in shared memory --> registers --> mma
//
// Each thread reads back only what it has copied, so the ring needs no barrier. It is filled before the wait for the
// previous kernel, and several kernels' rings fit on an SM, so memory stays busy while the short kernels of a token
// run. There is at most one workgroup for each SM. It runs the prologue once, and then takes a tile of columns in each
// round.
#include "kernels/gemm/mainloop/gemv_tile.h"

enum { MAX_RING_BYTES = 64 << 10, MAX_STAGED_BYTES = 33 << 10, MIN_DEPTH = 2 };

typedef struct PersistentGemv {
  Gemv gemv;
  int64_t tiles, rounds, groups;
  int depth, slot_bytes, ring_byte; // a slot of the ring holds one iteration
} PersistentGemv;

// Of one thread.
static int step_bytes(const Gemv *g) {
  int bytes = 0;
  for (int i = 0; i < g->part_count; i++) bytes += gemv_part_bytes(g, i);
  return bytes;
}

static int ring_budget(const Gemv *g) { return MIN(MAX_RING_BYTES, g->gen->target->sm_shared_bytes / 3); }

static PersistentGemv arranged(Gemv g, int warps_k, int warps_n) {
  g.warps_k = warps_k;
  g.warps_n = warps_n;
  int64_t steps = ceil_div(g.steps, warps_k);
  bool takes_pairs = steps % 2 == 0 && 2 * gemv_threads(&g) * step_bytes(&g) * MIN(steps / 2, 3) <= ring_budget(&g);
  g.stage_count = takes_pairs ? 2 : 1;
  g.iterations = steps / g.stage_count;
  PersistentGemv p = {.gemv = g, .tiles = ceil_div(dim_specialize(g.problem->n), gemv_tile_columns(&g))};
  p.rounds = ceil_div(p.tiles, g.gen->target->sm_count);
  p.groups = ceil_div(p.tiles, p.rounds);
  p.slot_bytes = g.stage_count * gemv_threads(&g) * step_bytes(&g);
  p.depth = (int)MIN(p.rounds * g.iterations, MAX(ring_budget(&g) / p.slot_bytes, MIN_DEPTH));
  return p;
}

// In the time that an SM takes for one step of one warp. A warp's steps follow one another, and a round ends in a
// barrier and an epilogue, neither of which other warps hide completely.
static int64_t duration(const PersistentGemv *p) {
  enum { STEP_LATENCY = 4, ROUND_LATENCY = 12 };
  const Gemv *g = &p->gemv;
  return p->rounds * (g->iterations * g->stage_count * (g->warps_k * g->warps_n + STEP_LATENCY) + ROUND_LATENCY);
}

// Dequantising takes more warps to keep up with memory.
static PersistentGemv arrange(Gemv g) {
  int most = g.quant ? GEMV_MAX_WARPS : GEMV_MAX_WARPS / 2;
  PersistentGemv best = arranged(g, 1, 1);
  for (int warps_k = 1; warps_k <= most; warps_k++) {
    for (int warps_n = 1; warps_k * warps_n <= most; warps_n++) {
      PersistentGemv other = arranged(g, warps_k, warps_n);
      if (duration(&other) < duration(&best)) best = other;
    }
  }
  return best;
}

// A slot is [part, stage, thread]. `position` counts the workgroup's iterations through all its rounds.
static Val slot_byte(const PersistentGemv *p, Val position, int stage, int part) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  int before = stage * gemv_part_bytes(g, part);
  for (int i = 0; i < part; i++) before += g->stage_count * gemv_part_bytes(g, i);
  Val slot = k_times(k, k_modulo(k, position, p->depth), p->slot_bytes);
  return k_plus(k, k_add(k, slot, k_times(k, k_thread(k), gemv_part_bytes(g, part))),
                p->ring_byte + before * gemv_threads(g));
}

// Starts the copies of an iteration if there is one at that position, and commits a group either way.
static void fill_slot(const PersistentGemv *p, Val position) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  Val tile = k_add(k, k_group(k, 0), k_times(k, k_over(k, position, g->iterations), p->groups));
  k_if(k, k_with(k, KIR_LT, tile, p->tiles));
  for (int stage = 0; stage < g->stage_count; stage++) {
    GemvPart parts[GEMV_MAX_PARTS];
    Val column = k_times(k, tile, gemv_tile_columns(g));
    Val mask = gemv_locate_step(g, column, k_modulo(k, position, g->iterations), stage, parts);
    for (int i = 0; i < g->part_count; i++)
      k_copy_async(k, slot_byte(p, position, stage, i), parts[i].address, parts[i].bytes, mask);
  }
  k_end(k);
  k_do(k, KIR_COPY_COMMIT);
}

static void multiply_tile(const PersistentGemv *p, Val round) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  gemv_clear(g);
  Val iteration = g->iterations > 1 ? k_for(k, k_int(k, 0), k_int(k, g->iterations), k_int(k, 1)) : k_int(k, 0);
  Val position = k_add(k, k_times(k, round, g->iterations), iteration);
  k_effect(k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = p->depth - 1));
  for (int stage = 0; stage < g->stage_count; stage++) {
    GemvStep step;
    for (int i = 0; i < g->part_count; i++) {
      Val words = k_load(k, k_shared_at(slot_byte(p, position, stage, i)), gemv_part_bytes(g, i), 0);
      for (int word = 0; word < gemv_part_bytes(g, i) / 4; word++) step.words[i][word] = words + word;
    }
    gemv_multiply(g, &step, iteration, stage);
  }
  if (p->depth < p->rounds * g->iterations)
    fill_slot(p, k_plus(k, position, p->depth));
  else
    k_do(k, KIR_COPY_COMMIT);
  if (g->iterations > 1) k_end(k);
}

// Copies A into shared memory if it is small, so that the main loop never waits for L2.
static void stage_input(Gemv *g) {
  KirBuilder *k = g->k;
  int64_t row_vectors = g->problem->k.constant / g->problem->vector_length, count = g->rows * row_vectors;
  // Neighbouring rows are read together, so they start in different banks.
  int64_t pitch =
      round_up(row_vectors * VECTOR_BYTES, CACHE_LINE_BYTES) + (int64_t)(g->quant ? 1 : GEMV_QUAD) * VECTOR_BYTES;
  if (g->rows * pitch > MIN(MAX_STAGED_BYTES, ring_budget(g))) return;
  g->a_pitch = (int)pitch;
  g->a_byte = k_shared(k, g->rows * g->a_pitch, CACHE_LINE_BYTES);
  int passes = (int)ceil_div(count, gemv_threads(g));
  Val *vectors = NEW(g->gen->arena, Val, passes);
  for (int i = 0; i < 2 * passes; i++) {
    Val number = k_plus(k, k_thread(k), (int64_t)(i % passes) * gemv_threads(g));
    Val row = k_over(k, number, row_vectors), vector = k_modulo(k, number, row_vectors);
    Val exists = i % passes == passes - 1 ? gen_below(g->gen, number, dim_const(count), gemv_threads(g)) : 0;
    if (i < passes) {
      vectors[i] =
          k_load(k, gemv_input_at(g, row, k_times(k, vector, g->problem->vector_length)), VECTOR_BYTES, exists);
      continue;
    }
    Val byte = k_plus(k, k_add(k, k_times(k, row, g->a_pitch), k_times(k, vector, VECTOR_BYTES)), g->a_byte);
    Val words = vectors[i - passes];
    k_store(k, k_shared_at(byte), VECTOR_BYTES, (Val[]){words, words + 1, words + 2, words + 3}, exists);
  }
  k_do(k, KIR_BARRIER);
}

static bool accepts(const GemmProblem *problem) {
  if (!problem->gen->target->has_dependent_launch || !dim_is(problem->batch, 1) || !dim_is_const(problem->n))
    return false;
  if (gemm_is_indexed(problem)) return false;
  if (problem->step->prologue) return true;
  int limit = gemv_row_limit(problem);
  if (gemm_streams_weights(problem)) limit = MIN(limit, FRAGMENT_COLUMNS);
  return limit && dim_decide_le(problem->m, dim_const(limit));
}

static void generate(const GemmProblem *problem) {
  PersistentGemv p = arrange(gemv_create(problem));
  Gemv *g = &p.gemv;
  gemv_begin(g, "_persistent", dim_const(p.groups));
  KirBuilder *k = g->k;
  kir_kernel(k)->groups_per_sm = MAX(1024 / gemv_threads(g), 2);
  p.ring_byte = k_shared(k, p.depth * p.slot_bytes, CACHE_LINE_BYTES);
  // With one barrier in a round, a warp may be a round ahead of another, so rounds take turns between two buffers.
  int partials_byte = k_shared(k, (int)MIN(p.rounds, 2) * gemv_partials_bytes(g), VECTOR_BYTES);
  g->tile = (TileOrigin){k_int(k, 0), k_int(k, 0), .column = k_times(k, k_group(k, 0), gemv_tile_columns(g))};
  for (int position = 0; position < p.depth; position++) fill_slot(&p, k_int(k, position));
  Epilogue epilogue = epilogue_create(problem, 1);
  if (p.rounds == 1) gemv_preload(g, &epilogue, PRELOAD_WEIGHTS);
  struct RowReducer *prologue = problem->step->prologue ? prologue_prepare(g->gen) : NULL;
  gen_await_inputs(g->gen);
  if (p.rounds == 1) gemv_preload(g, &epilogue, PRELOAD_ALL);
  if (prologue)
    prologue_run(prologue);
  else
    stage_input(g);

  Val round = k_int(k, 0);
  if (p.rounds > 1) {
    Val tile = k_for(k, k_group(k, 0), k_int(k, p.tiles), k_int(k, p.groups));
    round = k_over(k, tile, p.groups);
    g->tile.column = k_times(k, tile, gemv_tile_columns(g));
    gemv_preload(g, &epilogue, PRELOAD_ALL);
  }
  multiply_tile(&p, round);
  gemv_finish(g, &epilogue, k_plus(k, k_times(k, k_modulo(k, round, 2), gemv_partials_bytes(g)), partials_byte));
  if (p.rounds > 1) k_end(k);
}

const GemmGenerator GEMV_PERSISTENT = {.name = "gemv", .accepts = accepts, .generate = generate};
