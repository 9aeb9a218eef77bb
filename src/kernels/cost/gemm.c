// What a tiling is expected to cost, in nanoseconds. Only differences between the tilings of one product matter.
//
// The constants are a least-squares fit to kernel times inside the graphs of real models, on Hopper cards running both
// main loops. They are per multiprocessor, so they carry over to other cards through the target's record.
#include <math.h>

#include "kernels/gemm/gemm.h"

static const double UNIT_RATE = 166, SHARED_RATE = 92; // bytes a nanosecond into one unit: alone, and when all load
static const double ROUND_TRIP = 510, COLD_START = 340, NEXT_WAVE = 1200;
static const double CROWDING = 0.44; // how often an early start puts two groups on one unit while another idles

typedef struct Load {
  const Product *product;
  const Tiling *tiling;
  double threads, slabs, groups, units, rounds, resident, together;
} Load;

double tiling_overlap(double a, double b, double c) { return cbrt(a * a * a + b * b * b + c * c * c); }

static double resident_groups(const Load *load) {
  const Tiling *t = load->tiling;
  bool is_warpgroup = t->loop == LOOP_WARPGROUP;
  double sums = t->rows * t->columns * MAX(t->slices, 1) / load->threads;
  if (t->persistent || (is_warpgroup && load->threads > WARPGROUP && sums > 64)) return 1;
  double registers = is_warpgroup ? (sums + 40) * (load->threads + SUBGROUP) : (sums + 70) * load->threads;
  int by_memory = load->product->gen->target->unit_shared_bytes / (tiling_shared_bytes(t) + RESERVED_SHARED_BYTES);
  return MAX(1, MIN(by_memory, floor(UNIT_REGISTERS / registers)));
}

static double multiply_time(const Load *load) {
  const Tiling *t = load->tiling;
  if (t->loop == LOOP_WARPGROUP)
    return MAX(0.606 * t->rows / 16 * MAX(t->columns / 2.0, 16 * t->across + t->columns / 4.0), 30);
  double work = MAX(1, 4 * SUBGROUP / load->threads) * t->rows * t->columns;
  double reads = t->rows * t->across + t->columns * t->down + t->rows + t->columns;
  // A scheduler with one subgroup idles whenever that one waits.
  double alone = 1 + 0.3 * 4 * SUBGROUP / (load->threads * load->together);
  double time = load->product->uses_matrices ? MAX(0.038 * work, 0.33 * reads) : alone * (0.16 * work + 1.0 * reads);
  if (t->packed_bytes) time += 0.4 * t->columns * t->down;
  return time + (39 + 0.21 * (t->rows + t->columns) * SLAB_BYTES / load->threads) / load->together;
}

static double copy_time(const Load *load) {
  const Product *product = load->product;
  const Tiling *t = load->tiling;
  const Target *target = product->gen->target;
  bool is_conv = product->step->kind == STEP_CONV;
  double a_rows = (double)MIN(t->rows, round_up(product->typical_rows, 8)) * (is_conv ? 1.14 : 1);
  // The copy engine is slow to fill a box with zeros.
  Dim run = is_conv ? product->step->gemm.image.channels : product->depth;
  if (t->loop == LOOP_WARPGROUP && dim_hint(run) % product->slab_depth) a_rows *= 1.89;
  double early = target->has_dependent_launch ? 0.34 * MIN(t->stages, load->slabs) / load->rounds : 0;
  double rate = MIN(t->loop == LOOP_WARPGROUP ? UNIT_RATE : SHARED_RATE,
                    SHARED_RATE * target->units / MIN(load->groups, load->units));
  double b_bytes = (tiling_stage_bytes(t) - t->rows * SLAB_BYTES) * (t->paired ? 0.88 : 1);
  return (load->slabs * (a_rows * SLAB_BYTES + b_bytes) - early * b_bytes) / rate;
}

static double finish_time(const Load *load) {
  const Tiling *t = load->tiling;
  double area = (double)t->rows * t->columns, finished = area / (t->loop == LOOP_WARPGROUP ? t->split : 1);
  double epilogue =
      0.533 * finished * (load->product->step->body.exprs.count + 4.25) / MIN(load->threads, 2 * WARPGROUP);
  if (t->slices > 1) epilogue += 45 + 0.022 * area * t->slices;
  if (t->split == 1) return epilogue;
  return epilogue + (t->loop == LOOP_WARPGROUP ? 61 + 0.176 * area + 12 * t->split : 1320 + 0.072 * area * t->split);
}

double tiling_cost(const Product *product, const Tiling *t) {
  const Target *target = product->gen->target;
  Load load = {product, t, .threads = tiling_threads(t)};
  load.slabs = (double)ceil_div(dim_hint(product_slabs(product, t->loop)), t->split);
  load.groups = (double)tiling_tile_count(product, t) * t->split;
  // Clusters cannot straddle the card's clusters of units, which leaves some units out.
  load.units = t->loop == LOOP_WARPGROUP && t->split > 2 ? target->units * 0.91 : target->units;
  load.rounds = ceil(load.groups / load.units);
  load.resident = resident_groups(&load);
  load.together = MIN(load.resident, load.rounds);

  double refills = t->persistent ? load.slabs : MAX(load.slabs - t->stages, 0);
  double waiting = refills * ROUND_TRIP / MAX(t->stages - 1, 1) / load.together;
  double main_loop = tiling_overlap(copy_time(&load), waiting, load.slabs * multiply_time(&load)),
         finish = finish_time(&load);
  bool starts_early = target->has_dependent_launch && load.resident >= 2;
  double start = (starts_early || !target->has_dependent_launch ? 0 : COLD_START) + (t->loop == LOOP_STAGED ? 32 : 0) +
                 (t->paired ? 400 : 0) + 0.2 * MIN(load.groups, load.units * load.resident);
  if (t->alternates) return start + (load.rounds - 1) * MAX(main_loop, (main_loop + finish) / 2) + main_loop + finish;

  double turns = load.rounds;
  if (starts_early && load.rounds < load.resident) turns += CROWDING * load.groups / (load.rounds * load.units);
  if (starts_early && load.rounds >= 2) turns += 0.12;
  double finishes = load.together > 1 ? (1 + load.rounds) / 2 : turns;
  double waves = t->persistent ? 1 : ceil(load.rounds / load.resident);
  return start + turns * main_loop + finishes * finish + (waves - 1) * NEXT_WAVE;
}
