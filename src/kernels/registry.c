// The generators of each target family, and the rule that chooses among them.
//
// A GEMV row that accepts a step takes it. Otherwise the configurations of all GEMM or convolution rows that accept it
// compete by their cost. Of equal costs the earlier row wins. Attention goes to the first row that accepts it.
#include "kernels/registry.h"

#include "kernels/attention/attention.h"
#include "kernels/gemm/loader/tma.h"

typedef enum RowUse {
  FOR_GEMV = 1, // has no configurations, and is the only kind of row that runs a step's prologue
  FOR_MATMUL = 2,
  FOR_CONV = 4,
  FOR_MERGED_GROUPS = 8,  // a convolution with Image.block_channels
  FOR_DIRECT = 16,        // one with Image.is_direct
  FOR_SPLIT_WEIGHTS = 32, // a matmul or convolution with Matrix.split_exponent
  EXCLUSIVE = 64,         // if it accepts a step, later rows do not compete
} RowUse;

// clang-format off
#define NVIDIA_GEMMS(ROW)                                                 \
  ROW(GEMV_PERSISTENT,         FOR_GEMV)                                  \
  ROW(GEMV,                    FOR_GEMV)                                  \
  ROW(GEMM_WGMMA_QUANT,        FOR_MATMUL | EXCLUSIVE)                    \
  ROW(GEMM_MMA_SYNC,           FOR_MATMUL | FOR_CONV)                     \
  ROW(GEMM_FMA,                FOR_MATMUL | FOR_CONV)                     \
  ROW(GEMM_WGMMA,              FOR_MATMUL | FOR_CONV)                     \
  ROW(GEMM_TMA_SYNC,           FOR_MATMUL | FOR_CONV)                     \
  ROW(GEMM_MMA_SYNC_FP32,      FOR_MATMUL | FOR_CONV | FOR_SPLIT_WEIGHTS) \
  ROW(GEMM_WGMMA_FP32,         FOR_MATMUL | FOR_CONV | FOR_SPLIT_WEIGHTS) \
  ROW(CONV_GATHER,             FOR_DIRECT | EXCLUSIVE)                    \
  ROW(CONV_DIRECT,             FOR_DIRECT)                                \
  ROW(CONV_WGMMA_HALO_FP32,    FOR_SPLIT_WEIGHTS)                         \
  ROW(CONV_WGMMA_HALO,         FOR_CONV)                                  \
  ROW(CONV_HALO,               FOR_CONV | FOR_MERGED_GROUPS)

#define COOPMAT_GEMMS(ROW)                                                \
  ROW(GEMV,                    FOR_GEMV)                                  \
  ROW(GEMM_COOPMAT_NV2,        FOR_MATMUL | FOR_CONV)                     \
  ROW(GEMM_COOPMAT_KHR,        FOR_MATMUL | FOR_CONV)                     \
  ROW(GEMM_COOPMAT_KHR_FP32,   FOR_MATMUL | FOR_CONV | FOR_SPLIT_WEIGHTS) \
  ROW(GEMM_FRAGMENTS,          FOR_MATMUL | FOR_CONV)                     \
  ROW(CONV_FRAGMENTS_HALO,     FOR_CONV)                                  \
  ROW(CONV_COOPMAT_HALO,       FOR_CONV)                                  \
  ROW(GEMM_FMA,                FOR_MATMUL | FOR_CONV)                     \
  ROW(CONV_DIRECT,             FOR_DIRECT)

#define PORTABLE_GEMMS(ROW)                                               \
  ROW(GEMV,                    FOR_GEMV)                                  \
  ROW(GEMM_FMA,                FOR_MATMUL | FOR_CONV)                     \
  ROW(CONV_DIRECT,             FOR_DIRECT)

#define NVIDIA_ATTENTIONS(ROW)   ROW(ATTENTION_DECODING) ROW(ATTENTION_SPLIT_FRAGMENTS) ROW(ATTENTION_FMA) ROW(ATTENTION_WGMMA) ROW(ATTENTION_MMA_SYNC)
#define COOPMAT_ATTENTIONS(ROW)  ROW(ATTENTION_DECODING) ROW(ATTENTION_SPLIT_FRAGMENTS) ROW(ATTENTION_FMA) ROW(ATTENTION_MMA_SYNC) ROW(ATTENTION_COOPMAT_NV2) ROW(ATTENTION_COOPMAT_KHR)
#define PORTABLE_ATTENTIONS(ROW) ROW(ATTENTION_DECODING) ROW(ATTENTION_FMA)
// clang-format on

typedef struct GemmRow {
  const GemmGenerator *generator; // NULL after the last row
  unsigned uses;                  // RowUse
} GemmRow;

typedef struct TargetFamily {
  const GemmRow *gemms;
  const AttentionGenerator *const *attentions;                                                  // ends with NULL
  TileAlternatives (*find_alternatives)(const GemmProblem *problem, GemmEnumeration enumerate); // or NULL
} TargetFamily;

// A row also declares its generator, so that no header has to.
#define DECLARE(generator, uses) extern const GemmGenerator generator;
#define DEFINE(generator, uses) {&(generator), uses},
NVIDIA_GEMMS(DECLARE)
COOPMAT_GEMMS(DECLARE)
PORTABLE_GEMMS(DECLARE)
#define DECLARE_ATTENTION(generator) extern const AttentionGenerator generator;
#define DEFINE_ATTENTION(generator) &(generator),
NVIDIA_ATTENTIONS(DECLARE_ATTENTION)
COOPMAT_ATTENTIONS(DECLARE_ATTENTION)
PORTABLE_ATTENTIONS(DECLARE_ATTENTION)

// WebGPU, and Vulkan without cooperative matrices.
static const TargetFamily PORTABLE = {.gemms = (const GemmRow[]){PORTABLE_GEMMS(DEFINE){0}},
                                      (const AttentionGenerator *const[]){PORTABLE_ATTENTIONS(DEFINE_ATTENTION) NULL}};

#ifdef TERCEL_WEBGPU_ONLY
// Nothing then refers to the other families' generators, so the linker leaves them out.
static const TargetFamily *family_of(const Target *target) { return (void)target, &PORTABLE; }
#else
static const TargetFamily NVIDIA = {(const GemmRow[]){NVIDIA_GEMMS(DEFINE){0}},
                                    (const AttentionGenerator *const[]){NVIDIA_ATTENTIONS(DEFINE_ATTENTION) NULL},
                                    gemm_find_alternatives};
static const TargetFamily COOPMAT = {.gemms = (const GemmRow[]){COOPMAT_GEMMS(DEFINE){0}},
                                     (const AttentionGenerator *const[]){COOPMAT_ATTENTIONS(DEFINE_ATTENTION) NULL}};

static const TargetFamily *family_of(const Target *target) {
  return !target->is_portable ? &NVIDIA : target->subgroup_coopmat.m ? &COOPMAT : &PORTABLE;
}
#endif

static RowUse use_of(const Step *step) {
  if (step->gemm.b.split_exponent) return FOR_SPLIT_WEIGHTS;
  if (step->kind != STEP_CONV) return FOR_MATMUL;
  return step->gemm.image.is_direct ? FOR_DIRECT : step->gemm.image.block_channels ? FOR_MERGED_GROUPS : FOR_CONV;
}

static void enumerate_gemms(const GemmProblem *problem, TileCandidates *candidates) {
  // Hopper's mma.sync takes float8, but only by widening it to float16. Only TMA loads the scales of blocks.
  bool needs_tma =
      problem->step->gemm.blocks.scale || (dtype_is_float8(problem->type) && tma_can_load_operands(problem));
  for (const GemmRow *row = family_of(problem->gen->target)->gemms; row->generator; row++) {
    if (needs_tma && !row->generator->uses_wgmma) continue;
    if (!(row->uses & use_of(problem->step)) || !row->generator->accepts(problem)) continue;
    row->generator->enumerate(problem, candidates);
    if (row->uses & EXCLUSIVE) break;
  }
}

static const GemmGenerator *find_gemv(const GemmRow *rows, const GemmProblem *problem) {
  for (const GemmRow *row = rows; row->generator && use_of(problem->step) == FOR_MATMUL; row++)
    if (row->uses & FOR_GEMV && row->generator->accepts(problem)) return row->generator;
  CHECK(!problem->step->prologue);
  return NULL;
}

static void choose_tiles(const TargetFamily *family, GemmProblem *problem) {
  Gen *gen = problem->gen;
  gemm_bound_m(problem);
  if (!gen->alternatives_left) {
    TileCandidates candidates = {0};
    enumerate_gemms(problem, &candidates);
    problem->config = gemm_choose(problem, &candidates);
    if (!family->find_alternatives) return;
    TileAlternatives found = family->find_alternatives(problem, enumerate_gemms);
    if (found.count < 2) return;
    gen->next_alternative = found.items;
    gen->alternatives_left = found.count;
  }
  problem->config = gen->next_alternative->config;
  gen->launch.nanoseconds = gen->next_alternative++->nanoseconds;
  gen->alternatives_left--;
}

static void generate_gemm(Gen *gen) {
  const TargetFamily *family = family_of(gen->target);
  GemmProblem problem = gemm_problem_create(gen);
  problem.config.generator = find_gemv(family->gemms, &problem);
  if (!problem.config.generator) choose_tiles(family, &problem);
  problem.config.generator->generate(&problem);
}

static void generate_attention(Gen *gen) {
  AttentionKernel kernel = attention_kernel(gen);
  const AttentionGenerator *const *row = family_of(gen->target)->attentions;
  while (*row && (*row)->accepts && !(*row)->accepts(&kernel)) row++;
  CHECK(*row);
  (*row)->generate(&kernel);
}

static void generate_elementwise(Gen *gen) {
  const Step *step = gen->step;
  if (step->kind == STEP_SCATTER && step->body.stores.items[0].combine)
    generate_combining_scatter(gen);
  else
    (step->body.row_axes && !step->bundled_steps ? generate_rows : generate_map)(gen);
}

void registry_generate(Gen *gen) {
  const Step *step = gen->step;
  switch (step->kind) {
  case STEP_MAP:
  case STEP_SCATTER: generate_elementwise(gen); break;
  case STEP_MATMUL:
  case STEP_CONV: generate_gemm(gen); break;
  case STEP_ATTENTION: generate_attention(gen); break;
  case STEP_RECURRENT: generate_recurrent(gen); break;
  case STEP_SCAN: generate_scan(gen); break;
  case STEP_DETECTOR:
    (gen->step->detector.node->prim == PRIM_SUPPRESS ? generate_suppress : generate_box_pool)(gen);
    break;
  case STEP_SORT: generate_sort(gen); break;
  case STEP_FOREST: CHECK(!"a forest is decomposed for a GPU");
  }
}
