// The table of SIMD kernels. They are written once, in this folder's headers, and compiled for each instruction set.
#ifndef TERCEL_DEVICE_CPU_SIMD_SIMD_H
#define TERCEL_DEVICE_CPU_SIMD_SIMD_H

#include "device/cpu/tile.h"
#include "plan/plan.h"

enum { MICRO_ROWS = 6 };
enum { WIDEST_PANEL = 64, BLOCK_K = 256 }; // the latter is the most that a microkernel is given

// The commonest epilogue, which kernels apply in registers: to = clamp(result + bias + residual). NaN passes the clamp.
typedef struct PlainEpilogue {
  LooseFloat *to;                    // NULL if there is none
  const LooseFloat *bias, *residual; // the latter may be NULL
  ptrdiff_t to_stride, residual_stride;
  float low, high;
} PlainEpilogue;

enum { MOST_AHEAD = 4 };

// Ranges of memory that are soon needed. Microkernels fetch them, the last first, while they have no weights to fetch.
typedef struct Lookahead {
  int count;
  uintptr_t next[MOST_AHEAD], end[MOST_AHEAD];
} Lookahead;

enum { MOST_OUTLIERS = 1 << 13, MOST_SAMPLES = 128, SPLIT_PITCH = BLOCK_K + 16 };

typedef struct OutlierWord {
  int32_t bytes;
  uint16_t row, k;
} OutlierWord;

// How bytes are multiplied without VNNI: widened by `multiply`, in the runs of simd/short_sums.h, as two nibbles in
// such runs, or as simd/inner_products.h does. The last two make two rows of each.
typedef enum ByteMethod { BYTES_WIDENED, BYTES_IN_RUNS, BYTES_AS_NIBBLES, BYTES_CROSSED } ByteMethod;

typedef struct ShortRuns {
  ByteMethod method;
  int length, center; // of BYTES_IN_RUNS
} ShortRuns;

// Each sample has up to a vector of words from a row of A. The rows and columns are those of a block.
typedef struct RunSamples {
  const LooseFloat *at[MOST_SAMPLES];
  int count, words, longest, rows, columns; // a run may be `longest` words long
} RunSamples;

// Rows of uint8 without the words whose products might overflow int16.
typedef struct ShortRows {
  ShortRuns runs;
  float *words;         // [rows, SPLIT_PITCH], less the centre, with all taps in a line
  int32_t *corrections; // of each row's sums, unless the centre is 0
  OutlierWord *outliers;
  int outlier_count;
} ShortRows;

// c = a b, or c += a b, for the columns of one panel of b. The rows of `a` are reached through pointers, one
// for each tap of a window. Both b and c have room for whole vectors.
typedef struct MicrokernelArgs {
  const LooseFloat *const *a; // [taps, rows]
  const LooseFloat *b;        // [taps * k_size, columns]
  float *c;
  ptrdiff_t b_stride, c_stride;
  int rows, columns, taps, k_size;
  bool accumulate;
  uintptr_t prefetch;          // the address of the panel to fetch into the cache meanwhile, or 0
  PlainEpilogue epilogue;      // only for floats, in whole vectors
  Lookahead *lookahead;        // or NULL
  const ShortRows *short_rows; // in place of `a`, or NULL
} MicrokernelArgs;

enum { DEPTHWISE_PIXELS = 7 };

// result[output, channel] = sum of pixels[line, output * step + tap][channel] * weights[line, tap, channel]
typedef struct DepthwiseArgs {
  const LooseFloat *const *pixels; // a line has enough for a multiple of DEPTHWISE_PIXELS outputs
  const LooseFloat *weights;
  float *result; // its rows have room for whole vectors
  ptrdiff_t line_length, weight_stride, result_stride;
  int outputs, channels, lines, taps, step; // the step is 1 or 2
  int pixel_size;         // 4, or 1 where the pixels are uint8, the weights whole numbers and the results int32
  PlainEpilogue epilogue; // without a residual, and only for at least a vector of channels
} DepthwiseArgs;

// The next three describe the transforms along x of one piece of a window, which device/cpu/gemm/winograd.c explains.
enum { WINOGRAD_SUMS = 4 };

// Pixel i of a pair is lines[0] + sign * lines[1] at x = first + outputs[pair] * stride + i * step.
typedef struct WinogradPixels {
  const LooseFloat *lines[2], *zeros; // the latter stands for a pixel outside a line
  uint64_t widths[2];
  const int *outputs;
  int64_t first, stride, step, pixel_stride;
  float sign;
  int pairs, taps, channels;
  float *to[WINOGRAD_SUMS]; // [pairs, channels], with room for whole vectors
  ptrdiff_t to_stride;
} WinogradPixels;

// A tap's weights are the sum over `lines` panels of [channels, panel], each times its factor.
typedef struct WinogradWeights {
  const char *first;
  DType half;                        // or DT_NONE for float32
  ptrdiff_t tap_stride, line_stride; // in bytes
  float factors[3];
  int lines, taps, channels, vectors;
  float *to[WINOGRAD_SUMS]; // [channels, vectors]
} WinogradWeights;

// A pair's two results go to the pixels outputs[pair] and, if it is below the width, outputs[pair] + spacing.
typedef struct WinogradSums {
  const float *sums; // [WINOGRAD_SUMS, pairs, stride]
  ptrdiff_t sum_stride, stride;
  float *lines[2]; // [width, stride]; each may be NULL
  const int *outputs;
  int pairs, spacing, width;
  float sign; // of what is added to the second line
  bool accumulate;
} WinogradSums;

enum { MOST_PLANES = 4, MAX_WINDOW_TAPS = 128, WINDOW_WAYS = 4 };

// An element is the sum of each tap's element times its weight, or their maximum. Both start from `initial`.
typedef struct WindowArgs {
  const LooseFloat *taps[MAX_WINDOW_TAPS];
  float weights[MAX_WINDOW_TAPS], initial;
  ptrdiff_t stride; // between rows
  int count, step;  // the step between columns is 1 or 2
  bool is_sum;
} WindowArgs;

// One panel of a Quantization.
typedef struct QuantPanel {
  const uint32_t *words;
  const float *scales, *zero_points; // the latter may be NULL
  float zero;
  int bits;
  int64_t block;
  DType format; // float8 or DT_NONE
} QuantPanel;

enum { QUANT_GEMV_K = 4096 };

// A range of K of one row of A, prepared for a GEMV with quantised weights. Each of its parts has one scale.
typedef struct QuantGemvRow {
  int64_t first;
  int k_size, parts, part_k;
  float elements[QUANT_GEMV_K];    // divided by 2 ^ (quant_shift % 16), with zeros to the end of the last word
  float totals[QUANT_GEMV_K / 16]; // of each part, undivided
} QuantGemvRow;

// One entry of the batch in a step of a recurrent cell. `memory` is an LSTM's cell state. A GRU that resets first takes
// two passes: the first leaves the update gate in `hidden`, and in `memory` the reset state that the second multiplies.
typedef struct CellRow {
  const LooseFloat *gates, *previous;
  LooseFloat *hidden, *memory;
} CellRow;

typedef struct CellArgs {
  CellRule rule;
  bool is_second_pass;
  ptrdiff_t size;
  const LooseFloat *weights, *extras; // of the direction, as graph/cell.h and target/cell_tiling.h describe them
  const CellRow *rows;
  int row_count;
  // Of a quantised cell: how the hidden state was rounded, and the sums of one group, as [row, gate, unit] int32.
  float scale, zero_point;
  float *products;
} CellArgs;

// The operand types of a GEMM. With bytes and halves, each 32-bit element of a and b is a word of adjacent k. Bytes
// give int32 sums, which are exact and wrap around rather than saturate, and halves give float32. In GEMM_F64 an
// element takes the place of two floats, and b is a dense panel.
typedef enum GemmTypes { GEMM_F32, GEMM_U8_I8, GEMM_BF16, GEMM_F16, GEMM_F64, GEMM_TYPES_COUNT } GemmTypes;

// Microkernels on tile registers take one tap, whose rows follow one another from a[0] and are filled up with zeros to
// a multiple of this. Both a and c have room for a multiple of as many rows, and b is a dense panel.
enum { TILE_SIDE = 16 };

// Rows of A as int8, for 4-bit weights. Each part of a row has a scale, and the values lie as a word's weights do.
typedef struct ByteRows {
  int8_t *values;         // [rows, parts, part_k]
  float *scales, *totals; // [rows, parts]; a total is the sum of the scaled values
  int64_t first;          // in K
  int rows, k_size, parts, part_k;
} ByteRows;

typedef struct CastKernel {
  DType from, to;
  MapKernel kernel;
} CastKernel;

// Gives the sum, maximum or minimum of each row of a tile, in the held type.
typedef struct RowFold {
  DType type;
  MapOp op;
  void (*kernel)(char *results, const CpuTile *rows);
} RowFold;

// `both` gives what `second` does with the result of `first` as its first operand, or as either one if it commutes. It
// takes the operands of `first`, and then the other ones of `second`.
typedef struct KernelChain {
  MapKernel first, second, both;
  bool commutes;
} KernelChain;

// Adding this rounds a small number to an integer, which then fills the low bits.
#define ROUNDER 0x1.8p23F

// Quantises to uint8: round(clamp(x, low, high) / scale) + zero, where NaN counts as `low`.
typedef struct Requantization {
  float low, high, scale, inverse, inverse_rest; // the last two add up to 1 / scale
  float rounder;                                 // ROUNDER plus the even part of the zero point, which moves no tie
  int32_t odd;                                   // the rest of it
  int32_t zeros[2];                              // of operands that are bytes
  float scales[2];
} Requantization;

// With their operands.
typedef enum IdiomKind {
  IDIOM_GELU, // (x, bias), as the next two
  IDIOM_SWISH,
  IDIOM_HARD_SWISH,
  IDIOM_LEAKY_RELU, // (x, slope)
  IDIOM_QUANTIZE,   // (x, Requantization)
  IDIOM_REQUANTIZE, // (sums, offset, scale, bias, Requantization)
  IDIOM_ADD_LEVELS, // (bytes, bytes, Requantization), as the next
  IDIOM_MULTIPLY_LEVELS,
  IDIOM_LOOK_UP,       // (bytes, table)
  IDIOM_WHERE_EXTREME, // (x, extreme, int32 if x is that or NaN, int32 if not)
  IDIOM_COUNT,
} IdiomKind;

typedef struct Simd {
  const char *name;
  int lanes, panel; // floats in a vector and in a row of a panel

  // Any of these may be NULL. Comparisons give 32-bit zeros and ones.
  MapKernel floats[MAP_OP_COUNT], doubles[MAP_OP_COUNT], integers[MAP_OP_COUNT], longs[MAP_OP_COUNT];
  MapKernel bytes[MAP_OP_COUNT], signed_bytes[MAP_OP_COUNT]; // of bytes, to bytes; the latter where the sign matters
  MapKernel unsigned_shr;
  MapKernel round_to_odd; // float64 to float32, so that rounding again to a half gives what one rounding would
  MapKernel widen[DT_COUNT], narrow[DT_COUNT]; // between a type and its held_type
  const CastKernel *casts;                     // between held types; the last row is empty
  // Of x, scale and zero point: round(x / scale) + zero point, clamped to the type's range, as bytes. NaN gives 0.
  MapKernel quantize_u8, quantize_i8;
  MapKernel idioms[IDIOM_COUNT];
  MapKernel copy;            // of 32-bit elements
  const KernelChain *chains; // the last row is empty

  float (*sum)(const LooseFloat *x, int count);
  const RowFold *row_folds; // the last row is empty
  // The first element from `at` on that may sort before the rival, or `end`. NULL for the rarer types.
  int64_t (*search[DT_COUNT])(const char *row, int64_t at, int64_t end, const char *rival, bool descending);
  float (*peak)(const LooseFloat *x, int count); // the maximum, or anything if there is a NaN
  // x = exp(x * scale - shift), with zeros to the end of the last vector. Returns the sum.
  float (*exponentiate)(float *x, int count, float scale, float shift);
  void (*carry)(double *sums, LooseFloat *totals, const LooseFloat *terms, int count); // totals = sums += terms
  // Copies at least a vector of int64, and says whether all lie in [0, limit).
  bool (*copy_positions)(int64_t *to, const char *positions, int count, int64_t limit);
  // Fills a tile, at least a vector wide, with every `step`th element of rows `pitch` bytes apart. The step is from 2
  // to MOST_PLANES, and `size` is 1, 2 or 4.
  void (*take_stepped)(const CpuTile *result, const char *source, ptrdiff_t pitch, int step, int size);
  // Fills a tile from one whose columns are `pitch` bytes apart and whose rows are adjacent. It has at least four of
  // each, and for elements of 1 or 2 bytes a vector of columns, unless `masks_bytes`.
  void (*transpose)(const CpuTile *result, const char *source, ptrdiff_t pitch, int size);
  bool masks_bytes;
  // Writes a tile's columns one after another. It has 2 to MOST_PLANES rows of at least a vector, and `size` is 1, 2
  // or 4.
  void (*interleave_planes)(char *to, const CpuTile *planes, int size);

  void (*multiply[GEMM_TYPES_COUNT])(const MicrokernelArgs *args); // those for halves may be NULL
  // NULL unless the microkernels for words use tile registers. Copies `length` words of each row.
  void (*gather_rows)(float *to, ptrdiff_t stride, const LooseFloat *const *rows, int count, int length);
  // These three are NULL but on x86 without VNNI.
  ShortRuns (*choose_runs)(const RunSamples *samples);
  bool (*split_rows)(ShortRows *to, const MicrokernelArgs *args); // false if the outliers are too many
  void (*multiply_short_rows)(const MicrokernelArgs *args);       // b is a dense panel
  void (*multiply_narrow)(const MicrokernelArgs *args); // of floats, for a few columns of b that lie one after another
  void (*depthwise)(const DepthwiseArgs *args);
  // NULL without dot products of bytes. The weights are int8 too, and there is at least a vector of channels.
  void (*depthwise_bytes)(const DepthwiseArgs *args);
  void (*winograd_pixels)(const WinogradPixels *args);
  void (*winograd_weights)(const WinogradWeights *args);
  void (*winograd_sums)(const WinogradSums *args);
  void (*fold_taps)(const CpuTile *result, const WindowArgs *args);
  // result[i] = the dot product of `vector` with row i of `matrix`
  void (*dots)(float *result, const LooseFloat *vector, const LooseFloat *matrix, ptrdiff_t stride, int count,
               int64_t k_size);
  // Writes rows of the weights as a dense panel, up to the end of the last word. `first` starts a word.
  void (*unpack)(float *panel, const QuantPanel *b, int64_t first, int k_size);
  void (*quant_gemv)(float *result, const QuantGemvRow *row, const QuantPanel *b); // adds to a whole panel's results
  // Adds to a whole panel's results for each row, which lie WIDEST_PANEL apart.
  void (*half_gemv)(float *results, const LooseFloat *a, ptrdiff_t stride, int rows, const char *halves, int64_t k_size,
                    DType type);
  // These two are NULL without an instruction that multiplies bytes. The second adds one panel's products to c.
  void (*quantize_rows)(const ByteRows *to, const LooseFloat *a, ptrdiff_t stride);
  void (*multiply_nibbles)(float *c, ptrdiff_t c_stride, int columns, const ByteRows *a, const QuantPanel *b);
  void (*multiply_bytes_by_rows)(const MicrokernelArgs *args); // without tile registers; NULL if `multiply` has none
  void (*round_cell_state)(CellArgs *args, uint8_t *rows,
                           ptrdiff_t pitch);              // as DynamicQuantizeLinear, in whole vectors
  void (*cell_step)(const CellArgs *args, int64_t group); // for one vector of units
} Simd;

// Each gives NULL if this processor lacks the instructions.
const Simd *simd_amx_fp16(void);
const Simd *simd_amx(void);
const Simd *simd_avx512_bf16(void);
const Simd *simd_avx512_vnni(void);
const Simd *simd_avx512(void);
const Simd *simd_avx_vnni(void);
const Simd *simd_avx2(void);
const Simd *simd_i8mm(void); // these three exist only on Linux for AArch64
const Simd *simd_fhm(void);
const Simd *simd_dotprod(void);
const Simd *simd_portable(void);

// Compilers know AMX from GCC 11 and Clang 12 on.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_AMX_KERNELS
extern const Simd AMX_FP16_KERNELS; // which the tests run on an emulator
#endif

#endif
