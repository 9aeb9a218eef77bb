// The microkernel of depthwise convolution. Channels fill the lanes, and neighbouring outputs share their loads.
#ifndef TERCEL_DEVICE_CPU_SIMD_DEPTHWISE_H
#define TERCEL_DEVICE_CPU_SIMD_DEPTHWISE_H

#include "device/cpu/simd/gemm.h"

typedef struct DepthwiseTile {
  ptrdiff_t channel;
  int channels, step, size;
} DepthwiseTile;

static TARGET __attribute__((noinline)) void copy_bytes(Octets *to, const char *from, int count) {
  *to = (Octets){0};
  memcpy(to, from, (size_t)count);
}

VECTOR_LOOP Floats load_pixel(const char *pixel, DepthwiseTile tile) {
  pixel += tile.channel * tile.size;
  if (tile.size == 4) return load_some(pixel, tile.channels);
  Octets some;
  if (tile.channels != LANES) copy_bytes(&some, pixel, tile.channels), pixel = (const char *)&some;
  return __builtin_convertvector((Ints)load_sized(pixel, 1), Floats);
}

VECTOR_LOOP void add_adjacent_taps(Floats *sums, const LooseFloat *const *pixels, const LooseFloat *weights,
                                   ptrdiff_t weight_stride, int taps, DepthwiseTile tile) {
  Floats factors[3];
  UNROLL for (int i = 0; i < taps; i++) factors[i] = load_some(weights + i * weight_stride, tile.channels);
  UNROLL for (int x = 0; x < (DEPTHWISE_PIXELS - 1) * tile.step + taps; x++) {
    if (x % tile.step >= taps) continue;
    Floats pixel = load_pixel((const char *)pixels[x], tile);
    UNROLL for (int tap = 0; tap < taps; tap++) {
      int output = (x - tap) / tile.step;
      if (x >= tap && (x - tap) % tile.step == 0 && output < DEPTHWISE_PIXELS)
        sums[output] = fused(pixel, factors[tap], sums[output]);
    }
  }
}

VECTOR_LOOP void depthwise_tile(const DepthwiseArgs *args, ptrdiff_t first, DepthwiseTile tile) {
  Floats sums[DEPTHWISE_PIXELS];
  UNROLL for (int i = 0; i < DEPTHWISE_PIXELS; i++) sums[i] = splat(0);
  ptrdiff_t stride = args->weight_stride;
  const LooseFloat *weights = args->weights + tile.channel;
  for (ptrdiff_t line = 0; line < args->lines; line++) {
    const LooseFloat *const *pixels = args->pixels + line * args->line_length + first * tile.step;
    int left = args->taps;
    for (; left >= 3; left -= 3, pixels += 3, weights += 3 * stride) {
      __asm__("" : "+r"(pixels)); // or GCC keeps pixels for the next three taps, and spills the sums
      add_adjacent_taps(sums, pixels, weights, stride, 3, tile);
    }
    if (left == 2) add_adjacent_taps(sums, pixels, weights, stride, 2, tile);
    if (left == 1) add_adjacent_taps(sums, pixels, weights, stride, 1, tile);
    weights += left * stride;
  }
  const PlainEpilogue *epilogue = &args->epilogue;
  ptrdiff_t to_stride = epilogue->to ? epilogue->to_stride : args->result_stride;
  LooseFloat *to = (epilogue->to ? epilogue->to : args->result) + first * to_stride + tile.channel;
  if (tile.size == 1) {
    UNROLL for (int i = 0; i < DEPTHWISE_PIXELS; i++) sums[i] = (Floats) __builtin_convertvector(sums[i], Ints);
  } else if (tile.channels == LANES && epilogue->to) {
    UNROLL for (int i = 0; i < DEPTHWISE_PIXELS; i++) sums[i] =
        clamped(sums[i] + load(epilogue->bias + tile.channel), epilogue);
  }
  UNROLL for (int i = 0; i < DEPTHWISE_PIXELS; i++) {
    if (first + i < args->outputs) store(to + i * to_stride, sums[i]);
  }
}

VECTOR_LOOP void depthwise_line(DepthwiseArgs args, int step, int size) {
  for (ptrdiff_t first = 0; first < args.outputs; first += DEPTHWISE_PIXELS) {
    if (args.channels < LANES) {
      depthwise_tile(&args, first, (DepthwiseTile){0, args.channels % LANES, step, size});
      continue;
    }
    // The last vector overlaps the one before it.
    for (ptrdiff_t channel = 0; channel < args.channels; channel += LANES)
      depthwise_tile(&args, first, (DepthwiseTile){MIN(channel, args.channels - LANES), LANES, step, size});
  }
}

VECTOR_LOOP void depthwise_of(const DepthwiseArgs *args, int size) {
#ifndef SMALL_CODE
  if (args->step == 1 && args->lines == 3 && args->taps == 3 && args->channels >= LANES) {
    DepthwiseArgs usual = *args;
    usual.lines = usual.taps = 3; // so that the compiler knows them
    depthwise_line(usual, 1, size);
    return;
  }
#endif
  if (args->step == 1)
    depthwise_line(*args, 1, size);
  else
    depthwise_line(*args, 2, size);
}

// Loads a vector of bytes into one byte of each lane of `words`, where they hold zeros.
typedef Ints (*StackBytes)(Ints words, const char *bytes, int place);

enum { STACKED_LINES = 3 };

// Each lane takes its channel from three lines, so one dot product adds a column of the window. A line beyond the last
// reads that one again, with weights of zero.
VECTOR_LOOP void add_stacked_taps(Ints *sums, const DepthwiseArgs *args, ptrdiff_t first, int line, int tap, int taps,
                                  DepthwiseTile tile, StackBytes stack, WordDot dot) {
  static const char NO_WEIGHTS[LANES];
  const LooseFloat *const *pixels[STACKED_LINES];
  Ints factors[3] = {0};
  UNROLL for (int i = 0; i < STACKED_LINES; i++) {
    bool exists = line + i < args->lines;
    pixels[i] = args->pixels + (exists ? line + i : line) * args->line_length + first * tile.step + tap;
    ptrdiff_t stride = exists ? args->weight_stride : 0, at = ((ptrdiff_t)(line + i) * args->taps + tap) * stride;
    const char *weights = exists ? (const char *)args->weights + at + tile.channel : NO_WEIGHTS;
    UNROLL for (int j = 0; j < taps; j++) factors[j] = stack(factors[j], weights + j * stride, i);
  }
  UNROLL for (int x = 0; x < (DEPTHWISE_PIXELS - 1) * tile.step + taps; x++) {
    if (x % tile.step >= taps) continue;
    Ints column = {0};
    UNROLL for (int i = 0; i < STACKED_LINES; i++) column = stack(column, (const char *)pixels[i][x] + tile.channel, i);
    UNROLL for (int j = 0; j < taps; j++) {
      int output = (x - j) / tile.step;
      if (x >= j && (x - j) % tile.step == 0 && output < DEPTHWISE_PIXELS)
        sums[output] = dot.add(sums[output], column, factors[j], 0);
    }
  }
}

VECTOR_LOOP void depthwise_dots_line(DepthwiseArgs args, int step, StackBytes stack, WordDot dot) {
  for (ptrdiff_t first = 0; first < args.outputs; first += DEPTHWISE_PIXELS) {
    for (ptrdiff_t channel = 0; channel < args.channels; channel += LANES) {
      DepthwiseTile tile = {MIN(channel, args.channels - LANES), LANES, step, 1};
      Ints sums[DEPTHWISE_PIXELS] = {0};
      for (int line = 0; line < args.lines; line += STACKED_LINES) {
        int tap = 0;
        for (; tap + 3 <= args.taps; tap += 3) add_stacked_taps(sums, &args, first, line, tap, 3, tile, stack, dot);
        if (args.taps - tap == 2) add_stacked_taps(sums, &args, first, line, tap, 2, tile, stack, dot);
        if (args.taps - tap == 1) add_stacked_taps(sums, &args, first, line, tap, 1, tile, stack, dot);
      }
      float *to = args.result + first * args.result_stride + tile.channel;
      UNROLL for (int i = 0; i < DEPTHWISE_PIXELS; i++) {
        if (first + i < args.outputs) store(to + i * args.result_stride, (Floats)sums[i]);
      }
    }
  }
}

VECTOR_LOOP void depthwise_dots(const DepthwiseArgs *args, StackBytes stack, WordDot dot) {
  if (args->step == 1 && args->lines == 3 && args->taps == 3) {
    DepthwiseArgs usual = *args;
    usual.lines = usual.taps = 3; // so that the compiler knows them
    depthwise_dots_line(usual, 1, stack, dot);
  } else if (args->step == 1) {
    depthwise_dots_line(*args, 1, stack, dot);
  } else {
    depthwise_dots_line(*args, 2, stack, dot);
  }
}

KERNEL void depthwise(const DepthwiseArgs *args) {
  if (args->pixel_size == 1)
    depthwise_of(args, 1);
  else
    depthwise_of(args, 4);
}

#endif
