// Exact GEMMs of bytes with x86's pmaddubsw, for processors without VNNI. That instruction saturates at 16 bits, but
// activations are mostly small. Where those of a run of words add up to little enough, no weights can overflow int16,
// so the whole run is summed in 16 bits. The few runs that exceed the limit are taken out and multiplied on their own.
//
// Activations that gather around a zero point are centred on it. They are then the instruction's signed operand, and
// the weights are shifted to be its unsigned one:
//
//   sum a w = sum (a - center) (w + 128) - 128 sum (a - center) + center sum w
#ifndef TERCEL_DEVICE_CPU_SIMD_SHORT_SUMS_H
#define TERCEL_DEVICE_CPU_SIMD_SHORT_SUMS_H

#include "device/cpu/simd/inner_products.h"

#ifdef BYTE_PAIR_PRODUCTS
enum { RUN_LENGTHS = 4 }; // of 1, 2, 4 and 8 words

VECTOR Ints each_byte(int value) { return (Ints)((Bits){0} + (uint32_t)value * 0x01010101U); }
VECTOR SignedPairs pair_sums(Ints bytes) { return (SignedPairs)BYTE_PAIR_PRODUCTS(bytes, each_byte(1)); }
VECTOR Ints add_halves(Ints sums, SignedPairs x) { return add_pair_products(sums, x, (SignedPairs){0} + 1); }
VECTOR Ints add_signed_quads(Ints sums, Ints x) {
  return add_halves(sums, (SignedPairs)BYTE_PAIR_PRODUCTS(each_byte(1), x));
}

// How far the bytes that meet in each int16 lie above the centre in all, and how far below it.
typedef struct Excursions {
  SignedPairs above, below;
} Excursions;

VECTOR Excursions excursions_of(Ints bytes, int center) {
  if (!center) return (Excursions){pair_sums(bytes), {0}};
  return (Excursions){pair_sums((Ints)BYTES_ABOVE(bytes, each_byte(center))),
                      pair_sums((Ints)BYTES_ABOVE(each_byte(center), bytes))};
}

// From runs of `run` words to those of twice as many.
VECTOR SignedPairs joined(SignedPairs x, int run) {
  return x + (SignedPairs)PERMUTE_LANES((Floats)x, lane_numbers() ^ run);
}

VECTOR Excursions join_runs(Excursions x, int run, int center) {
  return (Excursions){joined(x.above, run), center ? joined(x.below, run) : x.below};
}

// Not zero in the words whose sums may overflow. 256 times an int8 fits int16, and so does 127 times a uint8.
VECTOR Ints may_overflow(Excursions x, int center) { return (Ints)(center ? (x.above | x.below) >> 7 : x.above > 256); }

VECTOR Ints load_words(const LooseFloat *from, int count, int filler) {
  return (Ints)load_part(from, count) | (each_byte(filler) & ~first_lanes(count));
}

// The costs are cycles for one word of A and two vectors of columns.
KERNEL ShortRuns choose_runs(const RunSamples *samples) {
  enum { LEAST_CENTER = 16 };
  static const float RUNS[RUN_LENGTHS] = {2, 1.55F, 1.38F, 1.3F}, NIBBLES = 2.8F, OUTLIER = 6, LISTING = 25;
  static const float SPLITTING = 0.3F, SHIFTING = 2.5F, CROSSING = 2.3F;
  int count = samples->count, words = samples->words;
  Ints totals = {0};
  for (int i = 0; i < count; i++) totals = add_halves(totals, pair_sums(load_words(samples->at[i], words, 0)));
  int mean = lane_total(totals) / (4 * count * words);
  float crossing = CROSSING + 3 * SHIFTING / (float)samples->rows;
  ShortRuns best = {.method = crossing < NIBBLES ? BYTES_CROSSED : BYTES_AS_NIBBLES};
  float column_pairs = (float)ceil_div(samples->columns, 2 * LANES),
        least = MIN(crossing, NIBBLES) + SPLITTING / column_pairs;
  for (int center = 0, tries = mean < LEAST_CENTER ? 1 : 2; tries--; center = mean) {
    Ints outliers[RUN_LENGTHS] = {0};
    for (int i = 0; i < count; i++) {
      Excursions x = excursions_of(load_words(samples->at[i], words, center), center);
      UNROLL for (int j = 0; j < RUN_LENGTHS; j++) {
        outliers[j] -= may_overflow(x, center) != 0;
        x = join_runs(x, 1 << j, center);
      }
    }
    for (int j = 0; j < RUN_LENGTHS && 1 << j <= samples->longest; j++) {
      // A few samples may well miss outliers that are not rare.
      float share = (float)(lane_total(outliers[j] & first_lanes(words)) + (1 << j)) / (float)(count * words);
      float cost = RUNS[j] + share * (OUTLIER + LISTING / column_pairs / (float)(1 << j)) +
                   SPLITTING * (center ? 2 : 1) / column_pairs + (center ? SHIFTING / (float)samples->rows : 0);
      if (cost < least) least = cost, best = (ShortRuns){BYTES_IN_RUNS, 1 << j, center};
    }
  }
  return best;
}

// Returns the words that are kept, less the centre.
VECTOR_LOOP Ints split_vector(Ints bytes, ShortRuns runs, int row, int k, OutlierWord **next) {
  typedef uint8_t ByteLanes __attribute__((vector_size(4 * LANES)));
  Excursions x = excursions_of(bytes, runs.center);
  UNROLL for (int j = 0; j < RUN_LENGTHS - 1; j++) x = 1 << j < runs.length ? join_runs(x, 1 << j, runs.center) : x;
  Ints overflows = may_overflow(x, runs.center), kept = (Ints)((ByteLanes)bytes - (uint8_t)runs.center);
  if (__builtin_expect(!ANY_BIT(overflows), 1)) return kept;
  Ints is_kept = overflows == 0;
  for (unsigned lanes = LANE_BITS(~is_kept & (kept != 0)); lanes; lanes &= lanes - 1) {
    int lane = __builtin_ctz(lanes);
    *(*next)++ = (OutlierWord){bytes[lane], (uint16_t)row, (uint16_t)(k + lane)};
  }
  return kept & is_kept;
}

VECTOR_LOOP bool split_rows_by(ShortRows *to, MicrokernelArgs args, ShortRuns runs) {
  int whole = args.k_size / LANES * LANES, rest = args.k_size - whole;
  OutlierWord *next = to->outliers, *last = next + MOST_OUTLIERS - BLOCK_K;
  float *words = to->words;
  for (int row = 0; row < args.rows; row++, words += SPLIT_PITCH) {
    if (next > last) return false;
    Ints totals = {0};
    for (int tap = 0, first = 0; tap < args.taps; tap++, first += args.k_size) {
      const LooseFloat *from = args.a[tap * args.rows + row];
      for (int k = 0; k < whole; k += LANES) {
        Ints kept = split_vector((Ints)load(from + k), runs, row, first + k, &next);
        store(words + first + k, (Floats)kept);
        if (runs.center) totals = add_signed_quads(totals, kept);
      }
      if (!rest) continue;
      Ints kept = split_vector(load_words(from + whole, rest, runs.center), runs, row, first + whole, &next);
      store(words + first + whole, (Floats)kept);
      if (runs.center) totals = add_signed_quads(totals, kept);
    }
    if (runs.center) to->corrections[row] = -128 * lane_total(totals);
  }
  to->outlier_count = (int)(next - to->outliers);
  return true;
}

VECTOR_LOOP bool split_rows_around(ShortRows *to, const MicrokernelArgs *args, int center) {
  if (to->runs.length == 1) return split_rows_by(to, *args, (ShortRuns){BYTES_IN_RUNS, 1, center});
  if (to->runs.length == 2) return split_rows_by(to, *args, (ShortRuns){BYTES_IN_RUNS, 2, center});
  return split_rows_by(to, *args, (ShortRuns){BYTES_IN_RUNS, MAX(to->runs.length, 4), center});
}

KERNEL bool split_rows(ShortRows *to, const MicrokernelArgs *args) {
  if (to->runs.method != BYTES_IN_RUNS) {
    to->runs.method == BYTES_CROSSED ? halve_rows(to, *args, 8) : halve_rows(to, *args, 4);
    return true;
  }
  return to->runs.center ? split_rows_around(to, args, to->runs.center) : split_rows_around(to, args, 0);
}

// These are assembly because there is just one register for a product, and compilers spill sums to compute several at
// once. The first multiplies the uint8 of `a` by the int8 of `b`.
VECTOR SignedPairs byte_pairs(Ints a, Ints b) {
  SignedPairs products;
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
}

VECTOR SignedPairs add_shorts(SignedPairs sums, SignedPairs x) {
  __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(x));
  return sums;
}

VECTOR Ints end_run(Ints sums, SignedPairs x) {
  static const _Alignas(CACHE_LINE)
      int64_t ONES[] = {0x1000100010001, 0x1000100010001, 0x1000100010001, 0x1000100010001,
                        0x1000100010001, 0x1000100010001, 0x1000100010001, 0x1000100010001};
  __asm__ volatile("vpmaddwd (%2), %1, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "+v"(x) : "r"(ONES));
  return sums;
}

typedef struct RunTile {
  int rows, vectors, run;       // at most MICRO_ROWS and 2
  bool is_centered, is_nibbles; // the latter if its two rows are the nibbles of one
} RunTile;

VECTOR_LOOP void add_run(Ints (*sums)[2], const LooseWord *a, const LooseFloat *b, RunTile tile) {
  SignedPairs shorts[MICRO_ROWS][2];
  UNROLL for (ptrdiff_t k = 0; k < tile.run; k++) {
    Ints line[2];
    UNROLL for (ptrdiff_t j = 0; j < tile.vectors; j++) {
      line[j] = (Ints)load(b + k * PANEL + j * LANES);
      __asm__("" : "+v"(line[j])); // or GCC loads it again for each row
    }
    UNROLL for (ptrdiff_t i = 0; i < tile.rows; i++) {
      Ints factor = (Ints){0} + a[i * SPLIT_PITCH + k];
      UNROLL for (int j = 0; j < tile.vectors; j++) {
        SignedPairs products = tile.is_centered ? byte_pairs(line[j], factor) : byte_pairs(factor, line[j]);
        shorts[i][j] = k ? add_shorts(shorts[i][j], products) : products;
        if (k == tile.run - 1) sums[i][j] = end_run(sums[i][j], shorts[i][j]);
      }
    }
  }
}

VECTOR_LOOP void multiply_runs(const MicrokernelArgs *args, const ShortRows *split, ptrdiff_t first, ptrdiff_t column,
                               uintptr_t prefetch, RunTile tile) {
  const LooseWord *a = (const LooseWord *)split->words + first * SPLIT_PITCH;
  const LooseFloat *b = args->b + column, *end = b + (ptrdiff_t)args->k_size * PANEL;
  Ints sums[MICRO_ROWS][2];
  UNROLL for (int i = 0; i < tile.rows; i++) UNROLL for (ptrdiff_t j = 0; j < tile.vectors; j++) {
    sums[i][j] = tile.is_centered ? (Ints)load(end + j * LANES) + split->corrections[first + i] : (Ints){0};
  }
  for (int left = args->k_size; left >= tile.run; left -= tile.run, a += tile.run, b += (ptrdiff_t)tile.run * PANEL) {
    UNROLL for (int k = 0; k < tile.run; k++, prefetch += CACHE_LINE)
        __builtin_prefetch((const void *)prefetch, 0, 2); // NOLINT(performance-no-int-to-ptr)
    add_run(sums, a, b, tile);
  }
  for (; tile.run > 1 && b < end; a++, b += PANEL)
    add_run(sums, a, b, (RunTile){tile.rows, tile.vectors, 1, .is_centered = tile.is_centered});
  if (tile.is_nibbles) {
    UNROLL for (int j = 0; j < tile.vectors; j++) sums[0][j] += sums[1][j] * 16;
    tile.rows = 1, first /= 2;
  }
  float *c = args->c + first * args->c_stride + column;
  if (args->accumulate) {
    UNROLL for (int i = 0; i < tile.rows; i++) UNROLL for (ptrdiff_t j = 0; j < tile.vectors; j++) {
      sums[i][j] = (Ints)((Bits)sums[i][j] + (Bits)load(c + i * args->c_stride + j * LANES));
    }
  }
  UNROLL for (int i = 0; i < tile.rows; i++) UNROLL for (ptrdiff_t j = 0; j < tile.vectors; j++) {
    store(c + i * args->c_stride + j * LANES, (Floats)sums[i][j]);
  }
}

// With sixteen registers, sums of both widths leave room for half as many rows.
VECTOR_LOOP void multiply_run_rows(MicrokernelArgs args, ShortRows split, ptrdiff_t column, size_t *fetched,
                                   int vectors, int run, bool is_centered) {
  int rows = LANES == 8 && vectors > 1 && run > 1 ? MICRO_ROWS / 2 : MICRO_ROWS, first = 0;
  for (; first + rows <= args.rows; first += rows)
    multiply_runs(&args, &split, first, column, next_prefetch(&args, fetched),
                  (RunTile){rows, vectors, run, .is_centered = is_centered});
  for (; first + 2 <= args.rows; first += 2)
    multiply_runs(&args, &split, first, column, next_prefetch(&args, fetched),
                  (RunTile){2, vectors, MIN(run, 2), .is_centered = is_centered});
  if (first < args.rows)
    multiply_runs(&args, &split, first, column, next_prefetch(&args, fetched),
                  (RunTile){1, vectors, MIN(run, 2), .is_centered = is_centered});
}

VECTOR_LOOP void multiply_run_panel(const MicrokernelArgs *args, bool is_centered) {
  const ShortRows *split = args->short_rows;
  size_t fetched = 0;
  for (ptrdiff_t column = 0; column < args->columns; column += (ptrdiff_t)2 * LANES) {
    if (args->columns - column <= LANES) {
      multiply_run_rows(*args, *split, column, &fetched, 1, 1, is_centered);
      continue;
    }
    switch (split->runs.length) {
    case 1: multiply_run_rows(*args, *split, column, &fetched, 2, 1, is_centered); break;
    case 2: multiply_run_rows(*args, *split, column, &fetched, 2, 2, is_centered); break;
    case 4: multiply_run_rows(*args, *split, column, &fetched, 2, 4, is_centered); break;
    default: multiply_run_rows(*args, *split, column, &fetched, 2, 8, is_centered);
    }
  }
}

// No run of nibbles can overflow, and the weights need no preparing, which a few rows would not repay.
VECTOR void multiply_as_nibbles(MicrokernelArgs args) {
  size_t fetched = 0;
  for (ptrdiff_t column = 0; column < args.columns; column += (ptrdiff_t)2 * LANES) {
    for (ptrdiff_t row = 0; row < args.rows; row++) {
      uintptr_t prefetch = next_prefetch(&args, &fetched);
      if (args.columns - column <= LANES)
        multiply_runs(&args, args.short_rows, 2 * row, column, prefetch, (RunTile){2, 1, 8, .is_nibbles = true});
      else
        multiply_runs(&args, args.short_rows, 2 * row, column, prefetch, (RunTile){2, 2, 8, .is_nibbles = true});
    }
  }
}

// The shifted panel ends in a row of the centre times each column's sum.
VECTOR void multiply_centered(MicrokernelArgs args) {
  Floats shifted[BLOCK_K + 1][PANEL_VECTORS];
  Ints totals[PANEL_VECTORS] = {0};
  for (ptrdiff_t k = 0; k < args.k_size;) {
    SignedPairs shorts[PANEL_VECTORS] = {0}; // 128 pairs of int8 fit
    for (ptrdiff_t end = MIN(k + 128, args.k_size); k < end; k++) {
      UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
        Ints words = (Ints)load(args.b + k * PANEL + j * LANES);
        shorts[j] += (SignedPairs)BYTE_PAIR_PRODUCTS(each_byte(1), words);
        shifted[k][j] = (Floats)(words ^ each_byte(128));
      }
    }
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++) totals[j] = add_halves(totals[j], shorts[j]);
  }
  UNROLL for (int j = 0; j < PANEL_VECTORS; j++) shifted[args.k_size][j] =
      (Floats)(totals[j] * args.short_rows->runs.center);
  args.b = (const LooseFloat *)shifted;
  multiply_run_panel(&args, true);
}

VECTOR void add_outliers(MicrokernelArgs args) {
  const OutlierWord *outlier = args.short_rows->outliers, *end = outlier + args.short_rows->outlier_count;
  int16_t center = (int16_t)args.short_rows->runs.center;
  for (; outlier < end; outlier++) {
    UnsignedPairs bytes = (UnsignedPairs)((Ints){0} + outlier->bytes);
    Ints even = (Ints)((SignedPairs)(bytes & 0xff) - center), odd = (Ints)((SignedPairs)(bytes >> 8) - center);
    float *c = args.c + outlier->row * args.c_stride;
    const LooseFloat *b = args.b + (ptrdiff_t)outlier->k * PANEL;
    UNROLL for (ptrdiff_t j = 0; j < PANEL_VECTORS; j++) {
      if (j && j * LANES >= args.columns) break;
      Ints words = (Ints)load(b + j * LANES);
      Ints sums = add_widened_bytes(add_widened_bytes((Ints){0}, even, words, 0), odd, words, 1);
      store(c + j * LANES, (Floats)((Bits)load(c + j * LANES) + (Bits)sums));
    }
  }
}

KERNEL void multiply_short_rows(const MicrokernelArgs *given) {
  MicrokernelArgs args = *given;
  args.k_size *= args.taps, args.taps = 1;
  ShortRuns runs = args.short_rows->runs;
  if (runs.method == BYTES_CROSSED)
    multiply_crossed(args);
  else if (runs.method == BYTES_AS_NIBBLES)
    multiply_as_nibbles(args);
  else if (runs.center)
    multiply_centered(args);
  else
    multiply_run_panel(&args, false);
  if (runs.method == BYTES_IN_RUNS) add_outliers(args);
}
#endif

#endif
