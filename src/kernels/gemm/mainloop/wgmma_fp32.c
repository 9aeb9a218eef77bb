// The warp-specialised GEMM for float32, in the split passes of primitives/split_float.h. Both operands lie in memory
// as plain float32. The consumers split A in their registers. wgmma reads B from shared memory, so the producer's three
// spare warps split it there: its high parts replace it, and its corrections fill a third tile of the stage.
//
//     producer:   TMA of A and B ---> full[s]
//     splitters:  wait full[s] -> split B in stage s ---> b_is_split[s]
//     consumers:  wait full[s] -> ldmatrix, split A -> wait b_is_split[s] -> wgmma -> add to the totals ---> empty[s]
//
// The kernel's frame and epilogue are those of wgmma.c.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/wgmma.h"
#include "kernels/primitives/fragments.h"

enum { MAX_WORDS = 4 * K_TILE_BYTES / WGMMA_K_BYTES, SPLITTERS = SPARE_WARPS * WARP_SIZE, SPLIT_BATCH = 4 };

static Val b_tile_of(const WgmmaPipeline *p, Val iteration) {
  return k_plus(p->k, pipeline_stage(p, iteration), (int64_t)p->config->tile_m * K_TILE_BYTES);
}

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
      SplitFloat parts = split_float(k, gemm_split_scheme(p->problem), SPLIT_B, words[i] + word);
      high[word] = parts.high;
      corrections[word] = parts.correction;
    }
    k_store(k, k_shared_at(bytes[i]), VECTOR_BYTES, high, masks[i]);
    k_store(k, k_shared_at(k_plus(k, bytes[i], tile_bytes)), VECTOR_BYTES, corrections, masks[i]);
  }
}

void wgmma_fp32_split_b(const WgmmaPipeline *p) {
  KirBuilder *k = p->k;
  Val own_byte = k_times(k, roles_begin_spare_warps(k, p->consumers), VECTOR_BYTES);
  Val iteration = k_for(k, k_int(k, 0), pipeline_iterations(p), k_int(k, 1));
  mbarrier_wait(&p->full, iteration);
  int vectors = (int)ceil_div((int64_t)p->config->tile_n * K_TILE_VECTORS, SPLITTERS);
  if (p->config->wgmma.keeps_b) k_if(k, k_with(k, KIR_LT, iteration, p->config->stages));
  for (int first = 0; first < vectors; first += SPLIT_BATCH)
    split_vectors(p, b_tile_of(p, iteration), own_byte, first, MIN(SPLIT_BATCH, vectors - first));
  k_do(k, KIR_ASYNC_FENCE);
  if (p->config->wgmma.keeps_b) k_end(k);
  k_do(k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(&p->b_is_split, iteration, 0);
  k_end(k);
}

// A consumer multiplies one block of 64 rows of one k-tile at a time.
typedef struct SplitConsumer {
  const WgmmaPipeline *p;
  SplitScheme scheme;
  int words;             // of A in a thread: four for each step along K
  Var corrections, high; // that wgmma reads
  Var next_high;         // of the following block, which is split while wgmma still reads `high`
  Var partial;
} SplitConsumer;

static void load_block(const SplitConsumer *c, Val iteration, int block, Val *words) {
  KirBuilder *k = c->p->k;
  LdmatrixLane at = ldmatrix_lane(k, LDMATRIX_A, DT_F32, k_modulo(k, k_thread(k), WARP_SIZE));
  Val rows = k_add(k, pipeline_stage(c->p, iteration), k_times(k, pipeline_warp_row(c->p), K_TILE_BYTES));
  rows = k_add(k, rows, k_times(k, c->p->first_row, K_TILE_BYTES));
  for (int i = 0; i < c->words; i += 4) {
    Val byte = k_add(k, rows, swizzled_byte(k, at.row, k_plus(k, at.vector, i / 2)));
    Val first = ldmatrix_x4(k, k_plus(k, byte, (int64_t)block * WGMMA_M * K_TILE_BYTES), false);
    for (int word = 0; word < 4; word++) words[i + word] = first + word;
  }
}

static void split_block(const SplitConsumer *c, const Val *words) {
  for (int i = 0; i < c->words; i++) {
    SplitFloat parts = split_float(c->p->k, c->scheme, SPLIT_A, words[i]);
    k_set(c->p->k, c->corrections + i, parts.correction);
    k_set(c->p->k, c->next_high + i, parts.high);
  }
}

static void multiply_pass(const SplitConsumer *c, DType type, Var a, Val b_tile, bool is_first) {
  KirBuilder *k = c->p->k;
  for (int i = 0; i < c->words; i += 4) {
    Val fragment[4];
    for (int word = 0; word < 4; word++) fragment[word] = k_get(k, a + i + word);
    k_wgmma(k, (Wgmma){.accumulators = c->partial,
                       .type = type,
                       .n = c->p->config->tile_n,
                       .a_registers = fragment,
                       .b_tile = k_plus(k, b_tile, (int64_t)i / 4 * WGMMA_K_BYTES),
                       .overwrites = is_first && !i});
  }
}

// Commits two groups. Only the first reads the corrections.
static void multiply_block(const SplitConsumer *c, Val iteration) {
  KirBuilder *k = c->p->k;
  Val b_high = b_tile_of(c->p, iteration);
  Val b_corrections = k_plus(k, b_high, (int64_t)c->p->config->tile_n * K_TILE_BYTES);
  // ptxas would merge the two sets of a plain move, and then serialise the wgmma. Tensor cores ignore the lowest bit.
  for (int i = 0; i < c->words; i++) k_set(k, c->high + i, k_with(k, KIR_OR, k_get(k, c->next_high + i), 1));
  k_do(k, KIR_WGMMA_FENCE);
  multiply_pass(c, split_correction_type(c->scheme), c->corrections, c->scheme == SPLIT_3XTF32 ? b_high : b_corrections,
                true);
  k_do(k, KIR_WGMMA_COMMIT);
  if (c->scheme == SPLIT_3XTF32) multiply_pass(c, DT_F32, c->high, b_corrections, false);
  multiply_pass(c, DT_F32, c->high, b_high, false);
  k_do(k, KIR_WGMMA_COMMIT);
}

void wgmma_fp32_multiply_tile(const WgmmaPipeline *p, Val tile_index) {
  KirBuilder *k = p->k;
  int blocks = p->acc.fragments_m, sums = p->config->tile_n / 2;
  SplitConsumer c = {p, gemm_split_scheme(p->problem), .words = 4 * pipeline_k_steps(p)};
  c.corrections = k_variables(k, KIR_I32, 3 * c.words);
  c.high = c.corrections + c.words;
  c.next_high = c.high + c.words;
  c.partial = k_variables(k, KIR_F32, sums);
  Val k_tiles = gen_size(p->problem->gen, p->k_tiles), first = k_mul(k, tile_index, k_tiles);
  Val end = k_add(k, first, k_tiles), words[MAX_WORDS];
  mbarrier_wait(&p->full, first);
  load_block(&c, first, 0, words);
  split_block(&c, words);

  Val iteration = k_for(k, first, end, k_int(k, 1));
  mbarrier_wait(&p->b_is_split, iteration);
  for (int block = 0; block < blocks; block++) {
    bool is_last = block == blocks - 1;
    multiply_block(&c, iteration);
    // After the last k-tile, that one is loaded again, which saves a branch.
    Val next = is_last ? k_binary(k, KIR_MIN, k_plus(k, iteration, 1), k_plus(k, end, -1)) : iteration;
    if (is_last) mbarrier_wait(&p->full, next);
    load_block(&c, next, (block + 1) % blocks, words);
    k_wgmma_wait(k, 1);
    split_block(&c, words);
    k_do(k, KIR_SCHEDULE_FENCE); // or ptxas moves the split below the wait
    k_wgmma_wait(k, 0);
    if (is_last && p->wraps) {
      k_do(k, KIR_SUBGROUP_BARRIER);
      mbarrier_release(&p->empty, iteration, 0);
    }
    split_add_partial(k, accumulators_fragment(&p->acc, block, 0), c.partial, sums);
  }
  k_end(k);
}

// ---- Configurations ----

extern const GemmGenerator GEMM_WGMMA_FP32;

static bool accepts(const GemmProblem *problem) { return problem->may_split && tma_can_load_operands(problem); }

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m and warpgroups. A thread has room for its totals, the partial sums of one block, and three sets of A.
  static const int ROWS[][2] = {{WGMMA_M, 1}, {2 * WGMMA_M, 2}, {4 * WGMMA_M, 2}};
  static const int TILE_N[] = {16, 32, 48, 64, 96, 128};
  for (int i = 0; i < COUNT_OF(ROWS); i++) {
    for (int j = 0; j < COUNT_OF(TILE_N); j++) {
      TileConfig config = {&GEMM_WGMMA_FP32, ROWS[i][0], TILE_N[j], ROWS[i][1], 1, .split_k = 1};
      if (wgmma_fp32_sums(&config) > MAX_SPLIT_SUMS) continue;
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
