// Tensor cores: ldmatrix, mma.sync and wgmma.
//
// In every fragment, lane 4 * g + t holds word t of row g of an 8-row matrix whose rows have 16 bytes. The layouts are
// written out here from the PTX manual, and on purpose not read from kir/mma.h, so that each checks the other.
#include <string.h>

#include "device/interpreter/machine.h"
#include "kir/mma.h"

enum {
  TILE_ROWS = 16,
  TILE_COLUMNS = 8,
  HALF_DEPTH = 16,
  MAX_DEPTH = 64,
  MAX_COLUMNS = 256,
  ROW_BYTES = 128,
  ATOM_BYTES = 1024
};

typedef struct ATile {
  float at[TILE_ROWS][MAX_DEPTH];
} ATile;

typedef struct BTile {
  float at[MAX_DEPTH][TILE_COLUMNS];
} BTile;

static void require_full_warp(const Warp *warp) {
  require_all_lanes(warp);
  if (warp->lanes != UINT32_MAX) fault(warp, WHOLE_WARP, "a matrix operation in a subgroup that lacks lanes");
}

// Where the row lies that a lane stands for.
static int ldmatrix_row_byte(const Warp *warp, const KirInstruction *in, int lane) {
  const int32_t *bytes = operand(warp, in, 0)->i32;
  int pitch = in->attributes.ldmatrix.pitch, matrix = lane / 8;
  if (!pitch) return bytes[lane];
  if (bytes[lane] != bytes[0]) fault(warp, lane, "divergence: the lanes differ in the start of a tile");
  bool goes_across = in->attributes.ldmatrix.goes_across;
  return bytes[0] + (lane % 8 + (goes_across ? matrix / 2 : matrix % 2) * 8) * pitch +
         (goes_across ? matrix % 2 : matrix / 2) * 16;
}

void execute_ldmatrix(Warp *warp, const KirInstruction *in) {
  require_full_warp(warp);
  for (int matrix = 0; matrix < in->attributes.ldmatrix.count; matrix++) {
    uint16_t rows[8][8];
    for (int row = 0; row < 8; row++) {
      int lane = 8 * matrix + row, byte = ldmatrix_row_byte(warp, in, lane);
      shared_require_range(warp, lane, byte, 16, 16);
      memcpy(rows[row], shared_read(warp, WHOLE_WARP, byte, 16, plain_stamp(warp, WHOLE_WARP)), 16);
    }
    uint32_t *words = result(warp, in, matrix)->u32;
    if (!in->attributes.ldmatrix.is_transposed)
      memcpy(words, rows, sizeof rows);
    else
      EACH_LANE(lane) words[lane] = rows[lane % 4 * 2][lane / 4] | (uint32_t)rows[lane % 4 * 2 + 1][lane / 4] << 16;
  }
}

static int elements_per_word(DType type) { return 32 / dtype_bits(type); }

// A tf32 operand keeps the top ten bits of its fraction.
static inline void decode(const Routine *routine, DType type, uint32_t word, float *to, int stride) {
  if (type == DT_F16) {
    to[0] = routine->f16_values[word & 0xffffU];
    to[stride] = routine->f16_values[word >> 16];
  } else if (type == DT_BF16) {
    to[0] = bf16_to_float((uint16_t)word);
    to[stride] = bf16_to_float((uint16_t)(word >> 16));
  } else if (dtype_is_byte(type)) {
    for (int i = 0; i < 4; i++, word >>= 8, to += stride)
      *to = type == DT_I8 ? (float)(int8_t)word : (float)(uint8_t)word;
  } else if (type != DT_F32) {
    for (int bits = dtype_bits(type), i = 0; i < 32; i += bits, to += stride)
      *to = code_to_float(type, (int)(word >> i & ((1U << bits) - 1)));
  } else {
    word &= ~0x1fffU;
    memcpy(to, &word, sizeof word);
  }
}

// The registers of A step through M first and then through K.
static void decode_a(const Warp *warp, const KirInstruction *in, int first, int words, ATile *a) {
  DType type = mma_of(in)->a_type;
  for (int i = 0; i < words; i++) {
    const uint32_t *fragment = operand(warp, in, first + i)->u32;
    EACH_LANE(lane) {
      float *to = &a->at[i % 2 * 8 + lane / 4][(i / 2 * 4 + lane % 4) * elements_per_word(type)];
      decode(warp->routine, type, fragment[lane], to, 1);
    }
  }
}

VECTORIZED static void multiply(const ATile *a, const BTile *b, const MmaInstruction *mma, Register *accumulators) {
  int depth = mma->k, registers = MIN(mma->m, TILE_ROWS) / 4;
  bool is_integer = mma->accumulator_type == DT_I32;
  for (int row = 0; row < 8; row++) {
    float top[TILE_COLUMNS] = {0}, bottom[TILE_COLUMNS] = {0};
    for (int k = 0; k < depth; k++) {
      for (int column = 0; column < TILE_COLUMNS; column++) {
        top[column] += a->at[row][k] * b->at[k][column];
        bottom[column] += a->at[row + 8][k] * b->at[k][column];
      }
    }
    for (int t = 0; t < 4; t++) {
      float parts[] = {top[2 * t], top[2 * t + 1], bottom[2 * t], bottom[2 * t + 1]}; // of integers, these are exact
      for (int i = 0; i < registers; i++) {
        if (is_integer)
          accumulators[i].u32[4 * row + t] += (uint32_t)(int32_t)parts[i];
        else
          accumulators[i].f32[4 * row + t] += parts[i];
      }
    }
  }
}

void touch_variable(Warp *warp, Var variable) {
  VariableState *state = &warp->variable_states[variable];
  if (state->wgmma_group > warp->now.finished_wgmma_groups)
    fault(warp, WHOLE_WARP, "variable %d is an accumulator of the wgmma in flight from instruction %d", variable,
          state->wgmma_pc);
  state->touched_after = warp->now.wgmma_fences;
}

// With selectors of 0, lanes 4 g and 4 g + 1 hold the scales of A's rows g and g + 8, and lane 4 g those of B's column
// g. Byte i belongs to block i. The sign bit of a scale is ignored.
static void apply_scales(const MmaInstruction *mma, const uint32_t *of_a, const uint32_t *of_b, ATile *a, BTile *b) {
  bool is_exponent = mma->scale_type == DT_F8E8M0;
  uint32_t mask = is_exponent ? 0xff : 0x7f;
  for (int k = 0; k < mma->k; k++) {
    int shift = 8 * (k / (is_exponent ? 32 : 16));
    for (int row = 0; row < TILE_ROWS; row++)
      a->at[row][k] *= code_to_float(mma->scale_type, (int)(of_a[row % 8 * 4 + row / 8] >> shift & mask));
    for (int column = 0; column < TILE_COLUMNS; column++)
      b->at[k][column] *= code_to_float(mma->scale_type, (int)(of_b[4 * column] >> shift & mask));
  }
}

// Each of the two registers holds two adjacent columns of a row, and is rounded once.
static void multiply_into_halves(const ATile *a, const BTile *b, const MmaInstruction *mma, Register *accumulators) {
  Register sums[4];
  for (int i = 0; i < 4; i++) EACH_LANE(lane)
  sums[i].f32[lane] = f16_to_float((uint16_t)(accumulators[i / 2].u32[lane] >> i % 2 * 16));
  multiply(a, b, mma, sums);
  for (int i = 0; i < 2; i++) EACH_LANE(lane)
  accumulators[i].u32[lane] =
      f16_from_float(sums[2 * i].f32[lane]) | (uint32_t)f16_from_float(sums[2 * i + 1].f32[lane]) << 16;
}

void execute_mma(Warp *warp, const KirInstruction *in) {
  require_full_warp(warp);
  Var first = in->attributes.mma.accumulators;
  DType type = mma_of(in)->b_type;
  const MmaInstruction *mma = mma_of(in);
  int b_words = mma->k * dtype_bits(type) / 128, a_words = b_words * mma->m / 8;
  ATile a = {0};
  BTile b = {0};
  decode_a(warp, in, 0, a_words, &a);
  for (int i = 0; i < b_words; i++) {
    const uint32_t *fragment = operand(warp, in, a_words + i)->u32;
    EACH_LANE(lane) {
      float *to = &b.at[(i * 4 + lane % 4) * elements_per_word(type)][lane / 4];
      decode(warp->routine, type, fragment[lane], to, TILE_COLUMNS);
    }
  }
  if (mma->scale_type)
    apply_scales(mma, operand(warp, in, a_words + b_words)->u32, operand(warp, in, a_words + b_words + 1)->u32, &a, &b);
  bool sums_halves = mma->accumulator_type == DT_F16;
  for (int i = 0; i < mma->m / (sums_halves ? 8 : 4); i++) touch_variable(warp, first + i);
  (sums_halves ? multiply_into_halves : multiply)(&a, &b, mma, &warp->variables[first]);
}

static int32_t uniform_operand(const Warp *warps, const KirInstruction *in, int i) {
  int32_t value = operand(warps, in, i)->i32[0];
  for (const Warp *warp = warps; warp < warps + WARPGROUP_WARPS; warp++) EACH_LANE(lane)
  if (operand(warp, in, i)->i32[lane] != value)
    fault(warp, lane, "divergence: operand %d of a wgmma differs within the warpgroup", i);
  return value;
}

static int tile_start(const Warp *warps, const KirInstruction *in, int i, int row_bytes, int alignment) {
  int start = uniform_operand(warps, in, i);
  if (start < 0 || start % 16 || start % alignment + row_bytes > ROW_BYTES)
    fault(warps, WHOLE_WARP, "misaligned: a wgmma tile at shared byte %d leaves the first row of a 1024-byte block",
          start);
  return start;
}

// Reads the 16 bytes that would lie at `byte` without the swizzle.
static void read_vector(Warp *reader, Stamp stamp, int byte, uint32_t words[4]) {
  byte = swizzled(byte, ROW_BYTES);
  shared_require_range(reader, WHOLE_WARP, byte, 16, 16);
  memcpy(words, shared_read(reader, SEVERAL_LANES, byte, 16, stamp), 16);
}

// Reads 32 bytes of one row of a K-major tile.
static void read_row(Warp *reader, Stamp stamp, DType type, int byte, float *to, int stride) {
  uint32_t words[8];
  read_vector(reader, stamp, byte, words);
  read_vector(reader, stamp, byte + 16, words + 4);
  for (int i = 0; i < 8; i++)
    decode(reader->routine, type, words[i], to + i * elements_per_word(type) * stride, stride);
}

static void read_b(Warp *warps, Warp *reader, const KirInstruction *in, Stamp stamp, BTile *b) {
  DType type = mma_of(in)->b_type;
  int columns = in->attributes.mma.n;
  if (!in->attributes.mma.b_is_transposed) {
    int start = tile_start(warps, in, 1, 32, ATOM_BYTES);
    for (int n = 0; n < columns; n++)
      read_row(reader, stamp, type, start + n * ROW_BYTES, &b[n / 8].at[0][n % 8], TILE_COLUMNS);
    return;
  }
  int start = tile_start(warps, in, 1, MIN(2 * columns, ROW_BYTES), ATOM_BYTES);
  for (int n = 0; n < columns; n += 8) {
    for (int k = 0; k < HALF_DEPTH; k++) {
      uint32_t words[4];
      read_vector(reader, stamp, start + n / 64 * in->attributes.mma.b_leading_bytes + k * ROW_BYTES + n % 64 * 2,
                  words);
      for (int i = 0; i < 4; i++) decode(reader->routine, type, words[i], &b[n / 8].at[k][2 * i], 1);
    }
  }
}

// The swizzle is a function of the address, so with a stride of its own A may start at any row of a block.
static void read_a(Warp *warps, Warp *reader, const KirInstruction *in, Stamp stamp, int first_row, ATile *a) {
  DType type = mma_of(in)->a_type;
  int stride = in->attributes.mma.a_stride_bytes;
  if (in->attributes.mma.a_is_transposed) {
    int start = tile_start(warps, in, 2, ROW_BYTES, ATOM_BYTES);
    for (int row = 0; row < TILE_ROWS; row += 8) {
      for (int k = 0; k < HALF_DEPTH; k++) {
        uint32_t words[4];
        float values[8];
        read_vector(reader, stamp, start + k * ROW_BYTES + (first_row + row) * 2, words);
        for (int i = 0; i < 4; i++) decode(reader->routine, type, words[i], &values[2 * i], 1);
        for (int i = 0; i < 8; i++) a->at[row + i][k] = values[i];
      }
    }
    return;
  }
  int start = tile_start(warps, in, 2, 32, stride ? ROW_BYTES : ATOM_BYTES);
  for (int row = 0; row < TILE_ROWS; row++)
    read_row(reader, stamp, type, start + (first_row + row) / 8 * (stride ? stride : ATOM_BYTES) + row % 8 * ROW_BYTES,
             a->at[row], 1);
}

static void claim_accumulators(Warp *warp, const KirInstruction *in, bool accumulates) {
  const KirInstruction *code = warp->routine->kernel->code.items;
  WarpState *now = &warp->now;
  now->last_wgmma_group = now->wgmma_groups + 1;
  for (Var variable = in->attributes.mma.accumulators;
       variable < in->attributes.mma.accumulators + in->attributes.mma.n / 2; variable++) {
    VariableState *state = &warp->variable_states[variable];
    if (state->touched_after == now->wgmma_fences)
      fault(warp, WHOLE_WARP, "no wgmma fence comes between the last use of variable %d and this wgmma", variable);
    if (state->wgmma_group > now->finished_wgmma_groups &&
        code[state->wgmma_pc].attributes.mma.n != in->attributes.mma.n)
      fault(warp, WHOLE_WARP, "variable %d is an accumulator of a wgmma in flight of another shape", variable);
    state->wgmma_group = now->last_wgmma_group;
    state->wgmma_pc = now->pc;
    if (!accumulates) memset(warp->variables[variable].f32, 0, sizeof warp->variables->f32);
  }
}

// The tiles must be ready for all four warps, so they are read with the minimum of their clocks.
static Warp reader_with_common_clock(const Warp *warps) {
  Warp reader = *warps;
  reader.clock = warps->machine->common_clock;
  for (int i = 0; i < warps->machine->clock_size; i++)
    reader.clock[i] = MIN(MIN(warps[0].clock[i], warps[1].clock[i]), MIN(warps[2].clock[i], warps[3].clock[i]));
  reader.now.converged = MIN(reader.now.converged, *known(&reader, PLANE_VISIBLE, reader.id));
  return reader;
}

static void multiply_in_warpgroup(Warp *warps, const KirInstruction *in) {
  bool accumulates = uniform_operand(warps, in, 0), a_is_shared = in->operand_count == 3;
  Warp reader = reader_with_common_clock(warps);
  Stamp stamp = {warps->now.wgmma_groups + 1, (uint16_t)warps->id, WHOLE_WARP, ACCESS_WGMMA};
  BTile b[MAX_COLUMNS / TILE_COLUMNS] = {0};
  read_b(warps, &reader, in, stamp, b);
  for (int i = 0; i < WARPGROUP_WARPS; i++) {
    ATile a = {0};
    if (a_is_shared)
      read_a(warps, &reader, in, stamp, i * TILE_ROWS, &a);
    else
      decode_a(&warps[i], in, 2, 4, &a);
    claim_accumulators(&warps[i], in, accumulates);
    for (int tile = 0; tile < in->attributes.mma.n / TILE_COLUMNS; tile++)
      multiply(&a, &b[tile], mma_of(in), &warps[i].variables[in->attributes.mma.accumulators + 4 * tile]);
  }
}

static Warp *warpgroup_of(const Warp *warp) { return &warp->group->warps[warp->index - warp->index % WARPGROUP_WARPS]; }

// The last of the four warps to arrive executes the instruction for all of them.
bool execute_wgmma(Warp *warp, const KirInstruction *in) {
  WarpState *now = &warp->now;
  if (!now->is_waiting) {
    require_full_warp(warp);
    now->is_at_wgmma = true;
    Warp *warps = warpgroup_of(warp);
    int present = 0;
    for (int i = 0; i < WARPGROUP_WARPS; i++) present += warps[i].now.is_at_wgmma && warps[i].now.pc == now->pc;
    if (present == WARPGROUP_WARPS) {
      multiply_in_warpgroup(warps, in);
      for (int i = 0; i < WARPGROUP_WARPS; i++) warps[i].now.is_at_wgmma = false;
    }
  }
  now->is_waiting = now->is_at_wgmma;
  return !now->is_waiting;
}

// One warp's wait shows that its whole warpgroup is done with the tiles.
void execute_wgmma_wait(Warp *warp, const KirInstruction *in) {
  require_full_warp(warp);
  WarpState *now = &warp->now;
  now->finished_wgmma_groups =
      (uint32_t)MAX((int64_t)now->finished_wgmma_groups, (int64_t)now->wgmma_groups - in->attributes.pending);
  uint32_t *finished = known(warp, PLANE_WGMMA, warpgroup_of(warp)->id);
  *finished = MAX(*finished, now->finished_wgmma_groups);
}
