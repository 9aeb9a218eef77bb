// The warp-specialised GEMM for float32, in the tf32 passes of primitives/split_float.h. Both operands lie in memory
// as plain float32. The consumers split A in their registers. wgmma reads B from shared memory, so the producer's three
// spare warps split it there: its high parts replace it, and its corrections fill a third tile of the stage.
//
//     producer:   TMA of A and B ---> full[s]
//     splitters:  wait full[s] -> split B in stage s ---> is_split[s]
//     consumers:  wait full[s] -> ldmatrix, split A -> wait is_split[s] -> wgmma -> add to the totals ---> empty[s]
//
// The kernel's frame and epilogue are those of wgmma.c. Split weights take the main loop of wgmma_halves.c instead.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/primitives/fragments.h"

enum { SPLIT_BATCH = 4 };

// Splits `count` of this thread's vectors, whose loads are all in flight together.
static void split_vectors(const WgmmaPipeline *p, Val b_tile, Val own_byte, int first, int count) {
  KirBuilder *k = p->k;
  int tile_bytes = p->config->tile_n * K_TILE_BYTES;
  Val bytes[SPLIT_BATCH], masks[SPLIT_BATCH], words[SPLIT_BATCH];
  for (int i = 0; i < count; i++) {
    int start = (first + i) * SPLITTERS * VECTOR_BYTES;
    bytes[i] = k_plus(k, k_add(k, b_tile, own_byte), start);
    masks[i] = start + SPLITTERS * VECTOR_BYTES > tile_bytes ? k_with(k, KIR_LT, own_byte, tile_bytes - start) : 0;
    words[i] = k_load(k, k_shared_at(bytes[i]), VECTOR_BYTES, masks[i]);
  }
  for (int i = 0; i < count; i++) {
    Val high[4], corrections[4];
    for (int word = 0; word < 4; word++) {
      SplitFloat parts = split_float(k, words[i] + word);
      high[word] = parts.high;
      corrections[word] = parts.correction;
    }
    k_store(k, k_shared_at(bytes[i]), VECTOR_BYTES, high, masks[i]);
    k_store(k, k_shared_at(k_plus(k, bytes[i], tile_bytes)), VECTOR_BYTES, corrections, masks[i]);
  }
}

static void split_b(const WgmmaPipeline *p, Val thread, Val iteration) {
  KirBuilder *k = p->k;
  int vectors = (int)ceil_div((int64_t)p->config->tile_n * K_TILE_VECTORS, SPLITTERS);
  if (p->config->wgmma.keeps_b) k_if(k, k_with(k, KIR_LT, iteration, p->config->stages));
  for (int first = 0; first < vectors; first += SPLIT_BATCH)
    split_vectors(p, pipeline_b_tile(p, iteration), k_times(k, thread, VECTOR_BYTES), first,
                  MIN(SPLIT_BATCH, vectors - first));
  if (p->config->wgmma.keeps_b) k_end(k);
}

void wgmma_fp32_split_stages(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  Val thread = roles_begin_spare_warps(k, p->consumers);
  Val iteration = k_for(k, k_int(k, 0), pipeline_iterations(p), k_int(k, 1));
  mbarrier_wait(&p->full, iteration);
  (p->config->wgmma.splits_b ? split_b : wgmma_halves_split_patch)(p, thread, iteration);
  mbarrier_release_accessed(&p->is_split, iteration);
  k_end(k);
}

// A consumer multiplies one block of 64 rows of one k-tile at a time.
typedef struct SplitConsumer {
  const WgmmaPipeline *p;
  int words;             // of A in a thread: four for each step along K
  Var corrections, high; // that wgmma reads
  Var next_high;         // of the following block, which is split while wgmma still reads `high`
  Var partial;
} SplitConsumer;

void wgmma_fp32_load_block(const WgmmaPipeline *p, Val iteration, int block, Val *words) {
  KirBuilder *k = p->k;
  LdmatrixLane at = ldmatrix_lane(k, LDMATRIX_A, DT_F32, k_modulo(k, k_thread(k), WARP_SIZE));
  Val rows = k_add(k, pipeline_stage(p, iteration), k_times(k, pipeline_warp_row(p), K_TILE_BYTES));
  rows = k_add(k, rows, k_times(k, p->first_row, K_TILE_BYTES));
  for (int i = 0; i < 4 * pipeline_k_steps(p); i += 4) {
    Val byte = k_add(k, rows, swizzled_byte(k, at.row, k_plus(k, at.vector, i / 2)));
    Val first = ldmatrix_x4(k, k_plus(k, byte, (int64_t)block * WGMMA_M * K_TILE_BYTES), false);
    for (int word = 0; word < 4; word++) words[i + word] = first + word;
  }
}

static void split_block(const SplitConsumer *c, const Val *words) {
  for (int i = 0; i < c->words; i++) {
    SplitFloat parts = split_float(c->p->k, words[i]);
    k_set(c->p->k, c->corrections + i, parts.correction);
    k_set(c->p->k, c->next_high + i, parts.high);
  }
}

static void multiply_pass(const SplitConsumer *c, Var a, Val b_tile, bool is_first) {
  KirBuilder *k = c->p->k;
  for (int i = 0; i < c->words; i += 4) {
    Val fragment[4];
    for (int word = 0; word < 4; word++) fragment[word] = k_get(k, a + i + word);
    k_wgmma(k, (Wgmma){.accumulators = c->partial,
                       .type = DT_F32,
                       .n = c->p->config->tile_n,
                       .a_registers = fragment,
                       .b_tile = k_plus(k, b_tile, (int64_t)i / 4 * WGMMA_K_BYTES),
                       .overwrites = is_first && !i});
  }
}

// Commits two groups. Only the first reads the corrections.
static void multiply_block(const SplitConsumer *c, Val iteration) {
  KirBuilder *k = c->p->k;
  Val b_high = pipeline_b_tile(c->p, iteration);
  Val b_corrections = k_plus(k, b_high, (int64_t)c->p->config->tile_n * K_TILE_BYTES);
  // ptxas would merge the two sets of a plain move, and then serialise the wgmma. Tensor cores ignore the lowest bit.
  for (int i = 0; i < c->words; i++) k_set(k, c->high + i, k_with(k, KIR_OR, k_get(k, c->next_high + i), 1));
  k_do(k, KIR_WGMMA_FENCE);
  multiply_pass(c, c->corrections, b_high, true);
  k_do(k, KIR_WGMMA_COMMIT);
  multiply_pass(c, c->high, b_corrections, false);
  multiply_pass(c, c->high, b_high, false);
  k_do(k, KIR_WGMMA_COMMIT);
}

void wgmma_fp32_multiply_tile(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  int blocks = p->acc.fragments_m, sums = p->config->tile_n / 2;
  SplitConsumer c = {p, .words = 4 * pipeline_k_steps(p)};
  c.corrections = k_variables(k, KIR_I32, 3 * c.words);
  c.high = c.corrections + c.words;
  c.next_high = c.high + c.words;
  c.partial = k_variables(k, KIR_F32, sums);
  Val k_tiles = gen_size(p->problem->gen, p->k_tiles), first = k_mul(k, tile_index, k_tiles);
  Val end = k_add(k, first, k_tiles), words[MAX_SPLIT_WORDS];
  mbarrier_wait(&p->full, first);
  wgmma_fp32_load_block(p, first, 0, words);
  split_block(&c, words);

  Val iteration = k_for(k, first, end, k_int(k, 1));
  mbarrier_wait(&p->is_split, iteration);
  for (int block = 0; block < blocks; block++) {
    bool is_last = block == blocks - 1;
    multiply_block(&c, iteration);
    // After the last k-tile, that one is loaded again, which saves a branch.
    Val next = is_last ? k_binary(k, KIR_MIN, k_plus(k, iteration, 1), k_plus(k, end, -1)) : iteration;
    if (is_last) mbarrier_wait(&p->full, next);
    wgmma_fp32_load_block(p, next, (block + 1) % blocks, words);
    k_wgmma_wait(k, 1);
    split_block(&c, words);
    k_do(k, KIR_SCHEDULE_FENCE); // or ptxas moves the split below the wait
    k_wgmma_wait(k, 0);
    if (is_last && p->wraps) mbarrier_release_accessed(&p->empty, iteration);
    split_add_partial(k, accumulators_fragment(&p->acc, block, 0), c.partial, sums);
  }
  k_end(k);
}

// ---- Configurations ----

extern const GemmGenerator GEMM_WGMMA_FP32;

static bool accepts(const GemmProblem *problem) { return problem->may_split && tma_can_load_operands(problem); }

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m and warpgroups. A thread must have room for its totals, its partial sums and the parts of A.
  static const int ROWS[][2] = {{WGMMA_M, 1}, {2 * WGMMA_M, 2}, {3 * WGMMA_M, 3}, {4 * WGMMA_M, 2}};
  static const int TILE_N[] = {16, 32, 48, 64, 96, 128, 160, 192, 256};
  for (int i = 0; i < COUNT_OF(ROWS); i++) {
    for (int j = 0; j < COUNT_OF(TILE_N); j++) {
      TileConfig config = {&GEMM_WGMMA_FP32, ROWS[i][0], TILE_N[j], ROWS[i][1], 1, .split_k = 1};
      config.wgmma.splits_b = !gemm_has_split_weights(problem);
      int most = config.wgmma.splits_b ? (config.warps_m == 3 ? WGMMA_M : MAX_SPLIT_SUMS)
                 : config.warps_m == 2 ? MAX_HALVES_SUMS
                                       : 2 * WGMMA_M;
      if (wgmma_fp32_sums(&config) > most || (config.wgmma.splits_b && config.tile_n > MAX_PARTIAL_COLUMNS)) continue;
      if (config.tile_m <= 2 * WGMMA_M) candidates_add_split_k(problem, candidates, config);
      config.wgmma.is_persistent = true;
      if (config.warps_m > 1) candidates_add_pipelined(problem, candidates, config, 1);
    }
  }
}

const GemmGenerator GEMM_WGMMA_FP32 = {.name = "wgmma_fp32",
                                       .uses_wgmma = true,
                                       .splits_float32 = true,
                                       .accepts = accepts,
                                       .enumerate = enumerate,
                                       .cost = multistage_cost,
                                       .generate = wgmma_generate};
