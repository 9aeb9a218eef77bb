// Alternatives: where M is open, a few tile configurations that between them suit any M. Each gets its expected time as
// a function of the sizes, and binding takes the fastest.
#include <math.h>

#include "kernels/cost/model.h"
#include "kernels/gemm/gemm.h"

enum { MAX_ALTERNATIVES = 7, SAMPLES = 64, FEWEST_ROWS = 64, MANY_ROWS = 1 << 15, SAMPLED_WAVES = 5 };
enum { MANY_WAVES = 4, SHORT_NS = 12000 };
// What another kernel must save to be worth compiling, in the mean over the sampled sizes.
static const double LEAST_GAIN = 0.0025;
static const double LAUNCH_NS = 3000; // counts in each time, so that short kernels get few alternatives
// Sizes far from the one at hand count less.
enum { NEAR_FACTOR = 8 };
static const double FAR_WEIGHT = 0.25;

// A configuration's time by its count of tiles. It rises through the first wave, as the SMs come to share L2, and then
// by steps.
typedef struct WaveModel {
  int64_t wave_tiles, half_wave_ns, wave_ns, step_ns;
} WaveModel;

static int64_t time_for_tiles(GemmProblem problem, const TileConfig *config, int64_t tiles) {
  problem.assumed_tiles = tiles;
  problem.typical_m = MIN(MANY_ROWS, problem.max_m);
  return (int64_t)config->generator->cost(&problem, config);
}

static WaveModel wave_model(const GemmProblem *problem, const TileConfig *config) {
  double sms = sms_for_clusters(problem->gen->target, config_uses_wgmma(config) ? config->split_k : 1,
                                cost_parameters(problem->gen)->gemm.cluster_sm_share);
  WaveModel model = {.wave_tiles = MAX((int64_t)sms / config->split_k, 2)};
  model.half_wave_ns = time_for_tiles(*problem, config, model.wave_tiles / 2);
  model.wave_ns = time_for_tiles(*problem, config, model.wave_tiles);
  model.step_ns =
      (time_for_tiles(*problem, config, SAMPLED_WAVES * model.wave_tiles) - model.wave_ns) / (SAMPLED_WAVES - 1);
  // Clusters that split K hide nothing of the wave before them.
  if (config->split_k > 1) model.step_ns = MAX(model.step_ns, model.wave_ns + (int64_t)LAUNCH_NS);
  return model;
}

static Dim expected_time(WaveModel model, Dim tiles) {
  int64_t half = model.wave_tiles / 2;
  Dim beyond_half = dim_plus(dim_min(dim_max(tiles, dim_const(half)), dim_const(model.wave_tiles)), -half);
  Dim later_waves = dim_plus(dim_ceil_div(tiles, dim_const(model.wave_tiles)), -1);
  Dim rise = dim_times(beyond_half, (model.wave_ns - model.half_wave_ns) / (model.wave_tiles - half));
  return dim_plus(dim_add(rise, dim_times(later_waves, model.step_ns)), model.half_wave_ns);
}

typedef struct Contender {
  TileConfig config;
  WaveModel model;
  float log_times[SAMPLES];
} Contender;

// The sizes are spaced evenly in their logarithm, and lie at no particular place within a wave.
static Contender contender_of(GemmProblem problem, TileConfig config) {
  Contender contender = {config, .model = wave_model(&problem, &config)};
  int64_t typical = problem.typical_m;
  double least = (double)MAX(dim_low(problem.m), FEWEST_ROWS);
  double most = (double)MIN(problem.max_m, MAX(MANY_ROWS, 4 * problem.typical_m));
  for (int i = 0; i < SAMPLES; i++) {
    problem.typical_m = (int64_t)(least * pow(most / least, (i + 0.5) / SAMPLES));
    Dim time = expected_time(contender.model, dim_const(config_tile_count(&problem, &config)));
    bool is_near = problem.typical_m < NEAR_FACTOR * typical && typical < NEAR_FACTOR * problem.typical_m;
    contender.log_times[i] = (float)(log((double)time.constant + LAUNCH_NS) * (is_near ? 1 : FAR_WEIGHT));
  }
  return contender;
}

// Splits of K through global memory bound the count of tiles, and the time of stream-K does not rise by waves.
static bool suits_any_m(const TileConfig *config) {
  return config_uses_wgmma(config) ? !config->wgmma.is_stream_k : config->split_k == 1;
}

static double gain_of(const Contender *contender, const float *best) {
  double gain = 0;
  for (int i = 0; i < SAMPLES; i++) gain += MAX(best[i] - contender->log_times[i], 0);
  return gain / SAMPLES;
}

static void take(GemmProblem problem, const Contender *contender, TileAlternatives *chosen) {
  problem.config = contender->config;
  TileAlternative alternative = {problem.config, expected_time(contender->model, gemm_tile_count(&problem))};
  LIST_PUSH(problem.gen->arena, chosen, alternative);
}

// Adds greedily the configuration that saves most.
static TileAlternatives choose(const GemmProblem *problem, GemmEnumeration enumerate) {
  // Splits of K are listed only for few tiles, and persistent kernels only for many.
  TileCandidates candidates = {0};
  for (int i = 0; i < 2; i++) {
    GemmProblem extreme = *problem;
    extreme.typical_m = MIN(i ? MAX(MANY_ROWS, problem->typical_m) : 2 * FEWEST_ROWS, problem->max_m);
    enumerate(&extreme, &candidates);
  }
  LIST(Contender) contenders = {0};
  for (int i = 0; i < candidates.count; i++)
    if (suits_any_m(&candidates.items[i].config))
      LIST_PUSH(problem->gen->arena, &contenders, contender_of(*problem, candidates.items[i].config));

  TileAlternatives chosen = {0};
  Contender first = contender_of(*problem, problem->config);
  float *best = first.log_times;
  for (const Contender *next = &first; next;) {
    take(*problem, next, &chosen);
    for (int i = 0; i < SAMPLES; i++) best[i] = MIN(best[i], next->log_times[i]);
    next = NULL;
    double most = LEAST_GAIN;
    for (int i = 0; i < contenders.count && chosen.count <= MAX_ALTERNATIVES; i++) {
      double gain = gain_of(&contenders.items[i], best);
      if (gain > most) most = gain, next = &contenders.items[i];
    }
  }
  return chosen;
}

// Launches in a loop, and those that read their sizes from the size block, are updated in place. Tuning and a spill
// name one configuration.
static bool may_have_alternatives(const GemmProblem *problem) {
  const Gen *gen = problem->gen;
  const Plan *plan = gen->plan;
  if (dim_is_const(problem->m) || problem->max_m <= FEWEST_ROWS) return false;
  if (problem->step->gemm.image.is_direct || gemm_quant_bits(problem)) return false;
  if (gen->set->shares_sizes || plan->tile_keys || plan->kernel_options.tile_rank || gen_spills(gen)) return false;
  for (int i = 0; i < plan->steps.count; i++)
    if (plan->steps.items[i]->region) return false;
  return true;
}

// One configuration suits sizes that take as many waves, and that leave few more SMs idle. With many waves, or in a
// short kernel, another would save too little.
static void prefer_like_sizes(const GemmProblem *problem) {
  WaveModel model = wave_model(problem, &problem->config);
  int64_t tiles = config_tile_count(problem, &problem->config), waves = ceil_div(tiles, model.wave_tiles);
  int64_t short_waves = 1 + (SHORT_NS - model.wave_ns) / MAX(model.step_ns, 1);
  Dim count = gemm_tile_count(problem);
  if (waves < MANY_WAVES) dim_expect_le(count, dim_const(MAX(waves, short_waves) * model.wave_tiles));
  if (problem->typical_m > TYPICAL_OPEN_SIZE && expected_time(model, dim_const(tiles)).constant > SHORT_NS)
    dim_expect_le(dim_const(MIN(tiles * 3 / 4, model.wave_tiles * 3 / 2)), count);
}

TileAlternatives gemm_find_alternatives(const GemmProblem *problem, GemmEnumeration enumerate) {
  if (!may_have_alternatives(problem)) return (TileAlternatives){0};
  if (problem->gen->plan->kernel_options.expects_many_sizes) return choose(problem, enumerate);
  prefer_like_sizes(problem);
  return (TileAlternatives){0};
}
