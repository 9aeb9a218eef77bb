// The three transforms of Winograd's convolution along x, which device/cpu/gemm/winograd.c explains.
#ifndef TERCEL_DEVICE_CPU_SIMD_WINOGRAD_H
#define TERCEL_DEVICE_CPU_SIMD_WINOGRAD_H

#include "device/cpu/simd/gemm.h"
#include "device/cpu/simd/math.h"

VECTOR_LOOP void transform_pixel_vector(const WinogradPixels *args, const LooseFloat *(*pixels)[WINOGRAD_SUMS],
                                        int taps, int lines, ptrdiff_t channel, int count, ptrdiff_t to) {
  Floats d[WINOGRAD_SUMS];
  UNROLL for (int i = 0; i <= taps; i++) {
    d[i] = load_some(pixels[0][i] + channel, count);
    if (lines > 1) d[i] = fused(load_some(pixels[1][i] + channel, count), splat(args->sign), d[i]);
  }
  store(args->to[0] + to, taps == 1 ? d[0] : d[0] - d[taps - 1]);
  if (taps > 1) store(args->to[1] + to, taps == 2 ? d[1] : d[1] + d[2]);
  if (taps > 2) store(args->to[2] + to, d[2] - d[1]);
  store(args->to[3] + to, taps == 1 ? d[1] : d[taps] - d[1]);
}

VECTOR_LOOP void transform_pixels_of(WinogradPixels args, int taps, int lines) {
  for (ptrdiff_t pair = 0; pair < args.pairs; pair++) {
    const LooseFloat *pixels[2][WINOGRAD_SUMS];
    UNROLL for (int i = 0; i <= taps; i++) {
      int64_t x = args.first + args.outputs[pair] * args.stride + i * args.step;
      UNROLL for (int line = 0; line < lines; line++) {
        pixels[line][i] = (uint64_t)x < args.widths[line] ? args.lines[line] + x * args.pixel_stride : args.zeros;
      }
    }
    ptrdiff_t channel = 0, row = pair * args.to_stride;
    for (; channel + LANES <= args.channels; channel += LANES)
      transform_pixel_vector(&args, pixels, taps, lines, channel, LANES, row + channel);
    if (channel < args.channels)
      transform_pixel_vector(&args, pixels, taps, lines, channel, (args.channels - (int)channel) % LANES,
                             row + channel);
  }
}

VECTOR_LOOP void transform_pixels_by_lines(const WinogradPixels *args, int taps) {
  if (args->sign != 0)
    transform_pixels_of(*args, taps, 2);
  else
    transform_pixels_of(*args, taps, 1);
}

KERNEL void transform_pixels(const WinogradPixels *args) {
  if (args->taps == 3)
    transform_pixels_by_lines(args, 3);
  else if (args->taps == 2)
    transform_pixels_by_lines(args, 2);
  else
    transform_pixels_by_lines(args, 1);
}

VECTOR_LOOP Floats load_weights(const char *from, DType half) { return half ? load_halves(from, half) : load(from); }

VECTOR_LOOP void transform_weights_of(WinogradWeights args, int taps, DType half) {
  ptrdiff_t width = (ptrdiff_t)args.vectors * LANES;
  for (ptrdiff_t k = 0; k < args.channels; k++) {
    for (ptrdiff_t column = 0; column < width; column += LANES) {
      const char *from = args.first + (k * PANEL + column) * (half ? 2 : 4);
      Floats g[3];
      UNROLL for (int i = 0; i < taps; i++) g[i] = load_weights(from + i * args.tap_stride, half) * args.factors[0];
      UNROLL for (int line = 1; line < 3; line++) {
        if (line >= args.lines) break;
        UNROLL for (int i = 0; i < taps; i++) {
          g[i] = fused(load_weights(from + line * args.line_stride + i * args.tap_stride, half),
                       splat(args.factors[line]), g[i]);
        }
      }
      ptrdiff_t to = k * width + column;
      store(args.to[0] + to, g[0]);
      if (taps == 2) store(args.to[1] + to, g[0] + g[1]);
      if (taps == 3) {
        Floats ends = (g[0] + g[2]) * 0.5F;
        store(args.to[1] + to, fused(g[1], splat(0.5F), ends));
        store(args.to[2] + to, fused(g[1], splat(-0.5F), ends));
      }
      store(args.to[3] + to, g[taps - 1]);
    }
  }
}

VECTOR_LOOP void transform_weights_by_taps(const WinogradWeights *args, DType half) {
  if (args->taps == 3)
    transform_weights_of(*args, 3, half);
  else if (args->taps == 2)
    transform_weights_of(*args, 2, half);
  else
    transform_weights_of(*args, 1, half);
}

KERNEL void transform_weights(const WinogradWeights *args) {
#ifdef SMALL_CODE
  transform_weights_by_taps(args, args->half);
#else
  if (args->half == DT_F16)
    transform_weights_by_taps(args, DT_F16);
  else if (args->half)
    transform_weights_by_taps(args, DT_BF16);
  else
    transform_weights_by_taps(args, DT_NONE);
#endif
}

KERNEL void transform_sums(const WinogradSums *shared) {
  WinogradSums args = *shared; // so that stores cannot change it
  for (ptrdiff_t pair = 0; pair < args.pairs; pair++) {
    ptrdiff_t first = args.outputs[pair] * args.stride, second = first + args.spacing * args.stride;
    bool has_second = args.outputs[pair] + args.spacing < args.width;
    for (ptrdiff_t column = 0; column < args.stride; column += LANES) {
      const float *from = args.sums + pair * args.stride + column;
      Floats m1 = load(from + args.sum_stride), m2 = load(from + 2 * args.sum_stride);
      Floats y[] = {load(from) + (m1 + m2), (m1 - m2) + load(from + 3 * args.sum_stride)};
      UNROLL for (int line = 0; line < 2; line++) {
        if (!args.lines[line]) continue;
        UNROLL for (int i = 0; i < 2; i++) {
          if (i && !has_second) break;
          float *to = args.lines[line] + (i ? second : first) + column;
          store(to, args.accumulate ? fused(y[i], splat(line ? args.sign : 1), load(to)) : y[i]);
        }
      }
    }
  }
}

#endif
