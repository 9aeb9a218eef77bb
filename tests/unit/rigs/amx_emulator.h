// Runs AMX's instructions on a processor that has only AVX-512, by decoding each one that traps. It knows only tiles of
// the full size, and operands as compilers encode them.
#ifndef TERCEL_TESTS_AMX_EMULATOR_H
#define TERCEL_TESTS_AMX_EMULATOR_H

#include "device/cpu/simd/simd.h"

#ifdef HAS_AMX_KERNELS
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <ucontext.h>

enum { TILE_CONTROL = 0x49, TILE_MOVE = 0x4b, TILE_HALVES = 0x5c, TILE_BYTES = 0x5e }; // opcodes
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef union Tile {
  uint8_t bytes[TILE_SIDE][4 * TILE_SIDE];
  uint32_t sums[TILE_SIDE][TILE_SIDE];
  float floats[TILE_SIDE][TILE_SIDE];
} Tile;

static _Thread_local Tile tiles[8];
static _Thread_local bool tiles_are_configured;
static atomic_int emulated_float16_products;

static intptr_t register_number(const greg_t *registers, int number) {
  static const int ORDER[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  return (intptr_t)registers[ORDER[number]];
}

// A tile's rows start at `start` and lie `stride` apart. Any other operand is at their sum.
typedef struct TileAddress {
  intptr_t start, stride;
  const uint8_t *next; // instruction
} TileAddress;

static TileAddress decode_address(const uint8_t *code, const greg_t *registers) {
  int mode = code[4] >> 6, base = code[4] & 7, extension = ~code[1];
  TileAddress address = {.next = code + 5};
  if (mode == 3) return address;
  bool has_index = base == 4;
  if (has_index) {
    int byte = *address.next++, index = (byte >> 3 & 7) | (extension >> 3 & 8);
    address.stride = index == 4 ? 0 : register_number(registers, index) * (1 << (byte >> 6));
    base = byte & 7;
  }
  bool has_base = mode || base != 5;
  int32_t displacement = mode == 1 ? (int8_t)*address.next++ : 0;
  if (mode == 2 || !has_base) memcpy(&displacement, address.next, 4), address.next += 4;
  address.start = has_base    ? register_number(registers, base | (extension >> 2 & 8))
                  : has_index ? 0
                              : (intptr_t)address.next;
  address.start += displacement;
  return address;
}

// Halves are of `type`. DT_U8 stands for uint8 times int8.
static void emulate_product(Tile *c, const Tile *a, const Tile *b, DType type) {
  int length = 4 / dtype_size(type);
  for (int m = 0; m < TILE_SIDE; m++) {
    for (int k = 0; k < TILE_SIDE * length; k++) {
      float factor = type == DT_U8 ? 0 : (float)scalar_load(type, a->bytes[m], k).real;
      for (int n = 0; n < TILE_SIDE; n++) {
        int at = n * length + k % length;
        if (type == DT_U8)
          c->sums[m][n] += (uint32_t)(a->bytes[m][k] * (int8_t)b->bytes[k / length][at]);
        else
          c->floats[m][n] += factor * (float)scalar_load(type, b->bytes[k / length], at).real;
      }
    }
  }
  emulated_float16_products += type == DT_F16;
}

static bool configures_full_tiles(const uint8_t *shapes) {
  bool is_full = shapes[0] == 1;
  for (int i = 0; i < COUNT_OF(tiles); i++)
    is_full &= shapes[16 + 2 * i] == 4 * TILE_SIDE && shapes[48 + i] == TILE_SIDE;
  return is_full;
}

// NOLINTBEGIN(performance-no-int-to-ptr)
static bool emulate_instruction(const uint8_t *code, TileAddress address) {
  int prefix = code[2] & 3, opcode = code[3];
  Tile *tile = &tiles[code[4] >> 3 & 7], *a = &tiles[code[4] & 7], *b = &tiles[~code[2] >> 3 & 7];
  if (opcode == TILE_CONTROL && prefix == NO_PREFIX) {
    bool releases = code[4] == 0xc0;
    tiles_are_configured = !releases && configures_full_tiles((const uint8_t *)(address.start + address.stride));
    return releases || tiles_are_configured;
  }
  if (!tiles_are_configured) return false;
  if (opcode == TILE_CONTROL && prefix == PREFIX_F2) {
    *tile = (Tile){0};
  } else if (opcode == TILE_MOVE && prefix >= PREFIX_F3) {
    for (int row = 0; row < TILE_SIDE; row++) {
      void *memory = (void *)(address.start + row * address.stride);
      memcpy(prefix == PREFIX_F2 ? tile->bytes[row] : memory, prefix == PREFIX_F2 ? memory : tile->bytes[row],
             sizeof tile->bytes[row]);
    }
  } else if (opcode == TILE_HALVES && prefix >= PREFIX_F3) {
    emulate_product(tile, a, b, prefix == PREFIX_F2 ? DT_F16 : DT_BF16);
  } else if (opcode == TILE_BYTES && prefix == PREFIX_66) {
    emulate_product(tile, a, b, DT_U8);
  } else {
    return false;
  }
  return true;
}

// An instruction that is refused traps again, and then ends the process.
static void on_illegal_instruction(int number, siginfo_t *details, void *context) {
  (void)details;
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP];
  TileAddress address = decode_address(code, registers);
  if (code[0] == 0xc4 && (code[1] & 0x1f) == 2 && emulate_instruction(code, address))
    registers[REG_RIP] = (greg_t)address.next;
  else
    signal(number, SIG_DFL);
}
// NOLINTEND(performance-no-int-to-ptr)

// NULL unless the processor has all that these kernels need but AMX.
static inline const Simd *emulated_amx(void) {
  if (!simd_avx512_vnni() || simd_amx()) return NULL;
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO}, NULL);
  return &AMX_FP16_KERNELS;
}
#endif

#endif
