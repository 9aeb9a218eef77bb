// The GEMV for cards with TMA and dependent launch. Their kernels overlap only if all take the largest shared memory
// carveout, which leaves too little L1 for loads into registers to keep memory busy. So the weights take another way:
//
//     global memory --TMA--> ring of iterations in shared memory --> registers --> mma
//
// The ring is filled before the wait for the previous kernel, and several kernels' rings fit on an SM, so memory stays
// busy while the short kernels of a token run. There is at most one workgroup for each SM. It runs the prologue once,
// and then takes a tile of columns in each round.
//
// A slot of the ring holds [k-tile, column, 128 bytes] with the 128-byte swizzle, then the scales and any zero points.
// A k-tile makes two steps. One has its vectors 0, 1, 4 and 5 and the other the rest, so reads have no bank conflicts.
#include "kernels/gemm/loader/tma_quant.h"
#include "kernels/gemm/mainloop/gemv_tile.h"
#include "kernels/primitives/mbarrier.h"

enum { MAX_RING_BYTES = 74 << 10, MAX_STAGED_BYTES = 33 << 10, SLOT_ALIGNMENT = 1024, MIN_DEPTH = 2 };
enum { MAX_BOX = 256, BOX_BLOCKS = MAX_BOX / GPU_SCALE_PANEL, SM_THREADS = 1024 };
enum { L2_SHARES = 6 }; // a kernel may prefetch one

typedef struct PersistentGemv {
  Gemv gemv;
  int64_t tiles, rounds, groups;
  int k_tiles;                      // in an iteration
  int box_blocks, boxes, box_bytes; // each table comes in boxes of [warp along N, block, 16 columns]
  int depth, slot_bytes, ring_byte;
  int maps[3]; // of the weights, scales and zero points
  MbarrierRing full;
  bool evicts_first; // weights that have been used make room in L2 for those that are prefetched
} PersistentGemv;

static int ring_budget(const Gemv *g) { return MIN(MAX_RING_BYTES, g->gen->target->sm_shared_bytes / 3); }

static int weight_bytes(const PersistentGemv *p) { return p->k_tiles * gemv_tile_columns(&p->gemv) * K_TILE_BYTES; }

// The byte of a box within a slot. Table 0 holds the scales.
static int box_byte(const PersistentGemv *p, int table, int box) {
  return weight_bytes(p) + (table * p->boxes + box) * (int)round_up(p->box_bytes, CACHE_LINE_BYTES);
}

static PersistentGemv arranged(Gemv g, int warps_k, int warps_n, int stage_count) {
  g.warps_k = warps_k;
  g.warps_n = warps_n;
  g.stage_count = stage_count;
  g.iterations = ceil_div(g.steps, (int64_t)warps_k * stage_count);
  PersistentGemv p = {.gemv = g, .tiles = ceil_div(g.problem->n.constant, gemv_tile_columns(&g))};
  p.rounds = ceil_div(p.tiles, g.gen->target->sm_count);
  p.groups = ceil_div(p.tiles, p.rounds);
  p.k_tiles = warps_k * stage_count / 2;
  if (g.quant) {
    int blocks = (int)ceil_div(gemv_iteration_k(&g), g.quant->block_size);
    p.box_blocks = MIN(blocks, BOX_BLOCKS);
    p.boxes = (int)ceil_div(blocks, p.box_blocks);
    p.box_bytes = p.box_blocks * gemv_tile_columns(&g) * dtype_size(g.problem->type);
  }
  p.slot_bytes = (int)round_up(box_byte(&p, gemv_table_count(&g), 0), SLOT_ALIGNMENT);
  p.depth = (int)MIN(p.rounds * g.iterations, ring_budget(&g) / MAX(p.slot_bytes, 1));
  return p;
}

// An iteration takes whole k-tiles, and either whole blocks or a part of one.
static bool is_possible(const PersistentGemv *p) {
  const Gemv *g = &p->gemv;
  if (g->warps_k * g->stage_count % 2 || p->depth < MIN(MIN_DEPTH, p->rounds * g->iterations)) return false;
  if (!g->quant || g->quant->block_count == 1) return true;
  return gemv_iteration_k(g) % g->quant->block_size == 0 || g->quant->block_size % gemv_iteration_k(g) == 0;
}

// In the time that an SM takes for one step of one warp. Iterations and rounds end in barriers, and a ring of few slots
// has little in flight while one is being read.
static int64_t duration(const PersistentGemv *p) {
  enum { STEP_LATENCY = 2, ITERATION_LATENCY = 3, ROUND_LATENCY = 8, DEEP = 4 };
  const Gemv *g = &p->gemv;
  int64_t iteration = g->stage_count * (g->warps_k * g->warps_n + STEP_LATENCY) + ITERATION_LATENCY;
  int64_t time = p->rounds * (g->iterations * iteration + ROUND_LATENCY);
  return p->depth < MIN(DEEP, p->rounds * g->iterations) ? time * 3 / 2 : time;
}

// Dequantising takes more warps to keep up with memory.
static PersistentGemv arrange(Gemv g) {
  int most = g.quant ? GEMV_MAX_WARPS : GEMV_MAX_WARPS / 2;
  PersistentGemv best = arranged(g, 1, 1, 2);
  for (int stage_count = 1; stage_count <= 2; stage_count++) {
    for (int warps_k = 1; warps_k <= most; warps_k++) {
      for (int warps_n = 1; warps_k * warps_n <= most; warps_n++) {
        PersistentGemv other = arranged(g, warps_k, warps_n, stage_count);
        if (is_possible(&other) && duration(&other) < duration(&best)) best = other;
      }
    }
  }
  return best;
}

static Dim column_bytes(const Matrix *b) { return dim_times(b->column_stride, dtype_size(b->buffer->type)); }

// One box holds all the k-tiles of an iteration, unless a column ends within a k-tile. Then each takes a box of its
// own, so that TMA knows where to stop.
static bool has_whole_k_tiles(const Gemv *g) { return dim_proves_multiple(column_bytes(g->b), K_TILE_BYTES); }
static int k_tile_elements(const Gemv *g) { return K_TILE_BYTES / dtype_size(g->b->buffer->type); }

static void declare_maps(PersistentGemv *p) {
  const Gemv *g = &p->gemv;
  int columns = gemv_tile_columns(g);
  KirTensorMap code = {.rank = 2, .box = {k_tile_elements(g), columns}, .swizzle_bytes = K_TILE_BYTES};
  LaunchMap launch = {.sizes = {g->b->column_stride, g->problem->n}, .stride_bytes = {[1] = column_bytes(g->b)}};
  if (has_whole_k_tiles(g)) {
    code.box[code.rank++] = p->k_tiles;
    launch.sizes[0] = dim_const(k_tile_elements(g));
    launch.sizes[2] = dim_const(g->steps / 2);
    launch.stride_bytes[2] = dim_const(K_TILE_BYTES);
  }
  p->maps[0] = gen_tensor_map(g->gen, g->b->buffer, g->b->offset, code, launch);
  for (int table = 0; table < gemv_table_count(g); table++)
    p->maps[1 + table] =
        block_table_map(g->problem, table ? g->quant->zero_points : g->quant->scales, p->box_blocks, columns);
}

// `position` counts the workgroup's iterations through all its rounds.
static Val slot_byte(const PersistentGemv *p, Val position) {
  KirBuilder *k = p->gemv.k;
  return k_plus(k, k_times(k, k_modulo(k, position, p->depth), p->slot_bytes), p->ring_byte);
}

// The first warp has the most to do in the epilogue, so the last one issues the loads.
static Val is_loader(const Gemv *g) { return k_with(g->k, KIR_EQ, k_thread(g->k), gemv_threads(g) - WARP_SIZE); }

// Loads the iteration at this position, if there is one. TMA fills what lies past K or N with zeros.
static void fill_slot(const PersistentGemv *p, Val position) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  Val tile = k_add(k, k_group(k, 0), k_times(k, k_over(k, position, g->iterations), p->groups));
  Val iteration = k_modulo(k, position, g->iterations), slot = slot_byte(p, position);
  Val barrier = mbarrier_of(&p->full, position);
  k_if(k, k_with(k, KIR_LT, tile, p->tiles));
  mbarrier_expect_tx(&p->full, position, weight_bytes(p) + gemv_table_count(g) * p->boxes * p->box_bytes);
  for (int i = 0; i < (has_whole_k_tiles(g) ? 1 : p->k_tiles); i++) {
    Val k_tile = k_plus(k, k_times(k, iteration, p->k_tiles), i), column = k_times(k, tile, gemv_tile_columns(g));
    Val along = has_whole_k_tiles(g) ? k_int(k, 0) : k_times(k, k_tile, k_tile_elements(g));
    Val to = k_plus(k, slot, (int64_t)i * gemv_tile_columns(g) * K_TILE_BYTES);
    k_tma_load(
        k, (TmaLoad){p->maps[0], to, barrier, .evicts_first = p->evicts_first, .coordinates = {along, column, k_tile}});
  }
  for (int i = 0; i < gemv_table_count(g) * p->boxes; i++) {
    int table = i / p->boxes, box = i % p->boxes;
    Val block = k_plus(k, k_over(k, k_times(k, iteration, gemv_iteration_k(g)), g->quant->block_size),
                       (int64_t)box * p->box_blocks);
    k_tma_load(k, (TmaLoad){p->maps[1 + table], k_plus(k, slot, box_byte(p, table, box)), barrier,
                            .evicts_first = p->evicts_first,
                            .coordinates = {k_times(k, block, GPU_SCALE_PANEL), k_times(k, tile, g->warps_n)}});
  }
  k_end(k);
}

// Whether the plan's weights are too large to stay in L2 from one run to the next. A loop may reuse its own.
static bool weights_exceed_l2(const Gen *gen) {
  int64_t bytes = 0;
  for (int i = 0; i < gen->plan->steps.count; i++) {
    const Step *step = gen->plan->steps.items[i];
    if (step->kind == STEP_MATMUL && step->region == gen->step->region && step->gemm.b.buffer->kind == BUFFER_WEIGHT)
      bytes += dim_hint(step->gemm.b.buffer->count) * dtype_size(step->gemm.b.buffer->type);
  }
  return bytes > gen->target->l2_bytes;
}

static void start_ring(PersistentGemv *p) {
  KirBuilder *k = p->gemv.k;
  p->evicts_first = weights_exceed_l2(p->gemv.gen);
  p->ring_byte = k_shared(k, p->depth * p->slot_bytes, SLOT_ALIGNMENT);
  p->full = mbarrier_ring_declare(k, p->depth);
  declare_maps(p);
  k_if(k, is_loader(&p->gemv));
  mbarrier_ring_init(&p->full, 1);
  k_do(k, KIR_ASYNC_FENCE);
  for (int position = 0; position < p->depth; position++) fill_slot(p, k_int(k, position));
  k_end(k);
  k_do(k, KIR_BARRIER);
}

// Whether the kernel starts while attention runs, which leaves memory idle.
static bool follows_attention(const Gen *gen) {
  for (int i = MAX(gen->launch.step - 2, 0); i < gen->launch.step; i++)
    if (gen->plan->steps.items[i]->kind == STEP_ATTENTION) return true;
  return false;
}

// Fetches into L2 the weights of the iterations that follow those in the ring. That pays where memory would be idle,
// and where it covers all the rest, so that a brief kernel never waits for DRAM.
static void prefetch_weights(const PersistentGemv *p) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  int64_t rest = p->rounds * g->iterations - p->depth;
  int64_t positions = MIN(rest, g->gen->target->l2_bytes / L2_SHARES / p->groups / p->slot_bytes);
  if (!p->evicts_first || !positions || (positions < rest && !follows_attention(g->gen))) return;
  int64_t lines = weight_bytes(p) / K_TILE_BYTES;
  Val line = k_for(k, k_thread(k), k_int(k, positions * lines), k_int(k, gemv_threads(g)));
  Val position = k_plus(k, k_over(k, line, lines), p->depth);
  Val tile = k_add(k, k_group(k, 0), k_times(k, k_over(k, position, g->iterations), p->groups));
  Val column = k_add(k, k_times(k, tile, gemv_tile_columns(g)), k_over(k, k_modulo(k, line, lines), p->k_tiles));
  Val k_tile = k_add(k, k_times(k, k_modulo(k, position, g->iterations), p->k_tiles), k_modulo(k, line, p->k_tiles));
  Val k_index = k_times(k, k_tile, (int64_t)K_TILE_VECTORS * g->vector_k);
  k_prefetch(k, gemv_weights_at(g, column, k_index),
             k_both(k, gen_below(g->gen, column, g->problem->n, 0), gen_below(g->gen, k_index, g->problem->k, 0)));
  k_end(k);
}

static void choose_vectors(Gemv *g) {
  KirBuilder *k = g->k;
  Val step = k_times(k, g->warp_k, g->stage_count);
  Val vector = k_add(k, k_modulo(k, g->quad_lane, 2), k_times(k, k_over(k, g->quad_lane, 2), 4));
  vector =
      k_add(k, vector, k_add(k, k_times(k, k_over(k, step, 2), K_TILE_VECTORS), k_times(k, k_modulo(k, step, 2), 2)));
  g->first_k = k_times(k, vector, g->vector_k);
  g->stage_k = 2 * g->vector_k;
}

// Where the thread finds a part of its step, within a slot.
static Val part_byte(const PersistentGemv *p, int stage, int part) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  Val k_index = k_plus(k, g->first_k, (int64_t)stage * g->stage_k), column = k_times(k, g->column_pair, 2);
  if (part < 2) {
    Val vector = k_over(k, k_index, g->vector_k);
    Val line = k_add(k, k_times(k, k_over(k, vector, K_TILE_VECTORS), gemv_tile_columns(g)),
                     k_add(k, k_times(k, g->warp_n, GEMV_WARP_COLUMNS), k_plus(k, column, part)));
    return swizzled_byte(k, line, k_modulo(k, vector, K_TILE_VECTORS));
  }
  int table = (part - 2) % gemv_table_count(g);
  Val block = k_plus(k, k_over(k, k_index, g->quant->block_size), (part - 2) / gemv_table_count(g));
  Val line = k_add(k, k_times(k, g->warp_n, p->box_blocks), k_modulo(k, block, p->box_blocks));
  Val byte = k_times(k, k_add(k, k_times(k, line, GPU_SCALE_PANEL), column), dtype_size(g->problem->type));
  Val box = k_times(k, k_over(k, block, p->box_blocks), box_byte(p, 0, 1) - box_byte(p, 0, 0));
  return k_plus(k, k_add(k, byte, box), box_byte(p, table, 0));
}

static void multiply_tile(const PersistentGemv *p, Val round, Val parts[2][GEMV_MAX_PARTS]) {
  const Gemv *g = &p->gemv;
  KirBuilder *k = g->k;
  gemv_clear(g);
  Val iteration = g->iterations > 1 ? k_for(k, k_int(k, 0), k_int(k, g->iterations), k_int(k, 1)) : k_int(k, 0);
  Val position = k_add(k, k_times(k, round, g->iterations), iteration);
  mbarrier_wait(&p->full, position);
  GemvStep steps[2];
  for (int stage = 0; stage < g->stage_count; stage++) {
    for (int i = 0; i < g->part_count; i++) {
      Val words = k_load(k, k_shared_at(k_add(k, slot_byte(p, position), parts[stage][i])), gemv_part_bytes(g, i), 0);
      for (int word = 0; word < gemv_part_bytes(g, i) / 4; word++) steps[stage].words[i][word] = words + word;
    }
  }
  if (p->depth < p->rounds * g->iterations) {
    k_do(k, KIR_ASYNC_FENCE); // or TMA may overtake the loads above
    k_do(k, KIR_BARRIER);
    k_if(k, is_loader(g));
    fill_slot(p, k_plus(k, position, p->depth));
    k_end(k);
  }
  for (int stage = 0; stage < g->stage_count; stage++) gemv_multiply(g, &steps[stage], iteration, stage);
  if (g->iterations > 1) k_end(k);
}

// Copies A into shared memory if it is small, so that the main loop never waits for L2.
static void stage_input(Gemv *g) {
  KirBuilder *k = g->k;
  int64_t row_vectors = g->problem->k.constant / g->problem->vector_length, count = g->rows * row_vectors;
  // Neighbouring rows are read together, so they start in different banks.
  int64_t pitch = round_up(row_vectors * VECTOR_BYTES, CACHE_LINE_BYTES) + (int64_t)(g->quant ? 1 : 2) * VECTOR_BYTES;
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
  if (gemm_is_indexed(problem) || !dim_is(problem->batch, 1) || !dim_is_const(problem->n)) return false;
  bool has_prologue = problem->step->prologue, is_quantized = gemm_quant_bits(problem);
  int limit = has_prologue ? 1 : gemv_row_limit(problem);
  int64_t most = target_persistent_gemv_weights(problem->gen->target, is_quantized);
  if (!limit || problem->n.constant > most / problem->k.constant) return false;
  // With several rows, quantised weights are faster in the other kernels.
  if (is_quantized && !has_prologue && dim_hint(problem->m) > 1) return false;
  return dim_decide_le(problem->m, dim_const(is_quantized ? 1 : limit));
}

static void generate(const GemmProblem *problem) {
  PersistentGemv p = arrange(gemv_create(problem));
  Gemv *g = &p.gemv;
  gemv_begin(g, "_persistent", dim_const(p.groups));
  KirBuilder *k = g->k;
  kir_kernel(k)->groups_per_sm = MAX(SM_THREADS / gemv_threads(g) / (g->rows > FRAGMENT_COLUMNS ? 2 : 1), 1);
  choose_vectors(g);
  start_ring(&p);
  // A warp may be a round ahead of another, so rounds take turns between two buffers.
  int partials_byte = k_shared(k, (int)MIN(p.rounds, 2) * gemv_partials_bytes(g), VECTOR_BYTES);
  Val parts[2][GEMV_MAX_PARTS];
  for (int stage = 0; stage < g->stage_count; stage++)
    for (int i = 0; i < g->part_count; i++) parts[stage][i] = part_byte(&p, stage, i);
  g->tile = (TileOrigin){k_int(k, 0), k_int(k, 0), .column = k_times(k, k_group(k, 0), gemv_tile_columns(g))};
  Epilogue epilogue = epilogue_create(problem, 1);
  if (p.rounds == 1) gemv_preload(g, &epilogue, PRELOAD_WEIGHTS);
  struct RowReducer *prologue = problem->step->prologue ? prologue_prepare(g->gen) : NULL;
  prefetch_weights(&p);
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
  multiply_tile(&p, round, parts);
  gemv_finish(g, &epilogue, k_plus(k, k_times(k, k_modulo(k, round, 2), gemv_partials_bytes(g)), partials_byte));
  if (p.rounds > 1) k_end(k);
}

const GemmGenerator GEMV_PERSISTENT = {.name = "gemv", .accepts = accepts, .generate = generate};
