// The threads that copy a row split its k-tile among them, so that each element is split once in a workgroup.
#include "kernels/gemm/loader/copy_split.h"

enum { WORDS = VECTOR_BYTES / 4, PART_BYTES = 2 * SPLIT_BLOCK, BLOCK_VECTORS = SPLIT_BLOCK / WORDS };

PaddedTile padded_tile_of(const GemmProblem *problem, const TileConfig *config) {
  PaddedTile tile = {problem->type, .parts = 1, .pitch = PADDED_K_TILE_BYTES / VECTOR_BYTES};
  if (problem->type == DT_F32) {
    tile.type = gemm_has_split_weights(problem) ? DT_F16 : DT_BF16;
    tile.parts = gemm_has_split_weights(problem) ? 2 : 3;
    tile.pitch = tile.parts * K_TILE_VECTORS / 2 + 1;
  }
  tile.units = (config->tile_m + config->tile_n) * tile.pitch;
  tile.vectors = tile.units + (tile.parts == 2 ? config->tile_m / WORDS : 0);
  return tile;
}

static void hold(CopyLoader *loader, Val byte, int count, const Val *words, Val condition) {
  SplitCopy copy = {byte, condition, count, {words[0], words[count - 1]}};
  LIST_PUSH(loader->problem->gen->arena, &loader->split, copy);
}

// `byte` is where the thread's four high parts go.
static Val hold_halves(CopyLoader *loader, Val byte, Val x) {
  Gen *gen = loader->problem->gen;
  Val exponent = gen_param(gen, loader->problem->step->gemm.b.split_exponent);
  ScaledRow row = split_scale_row(gen->k, (Val[]){x, x + 1, x + 2, x + 3}, WORDS, 1, K_TILE_VECTORS, exponent);
  SplitFloat first = split_into_halves(gen->k, row.scale, x, x + 1);
  SplitFloat second = split_into_halves(gen->k, row.scale, x + 2, x + 3);
  hold(loader, byte, 2, (Val[]){first.high, second.high}, 0);
  hold(loader, k_plus(gen->k, byte, PART_BYTES), 2, (Val[]){first.correction, second.correction}, 0);
  return k_convert(gen->k, KIR_BITCAST, KIR_I32, row.unit);
}

static void hold_thirds(CopyLoader *loader, Val byte, Val x) {
  KirBuilder *k = loader->problem->gen->k;
  SplitThirds first = split_into_thirds(k, x, x + 1), second = split_into_thirds(k, x + 2, x + 3);
  for (int i = 0; i < COUNT_OF(first.parts); i++)
    hold(loader, k_plus(k, byte, (int64_t)i * PART_BYTES), 2, (Val[]){first.parts[i], second.parts[i]}, 0);
}

// All the threads of a row know its unit, so each stores that of another of its rows.
static void hold_units(CopyLoader *loader, Val first_byte, const Val *units, int count) {
  KirBuilder *k = loader->problem->gen->k;
  for (int first = 0; first < count; first += K_TILE_VECTORS) {
    int rows = MIN(count - first, K_TILE_VECTORS);
    Val unit = units[first], row = k_times(k, k_plus(k, loader->vector, first), loader->row_step);
    for (int i = 1; i < rows; i++) unit = k_select(k, k_with(k, KIR_EQ, loader->vector, i), units[first + i], unit);
    hold(loader, k_add(k, first_byte, k_times(k, k_add(k, row, loader->first_row), 4)), 1, &unit,
         rows < K_TILE_VECTORS ? k_with(k, KIR_LT, loader->vector, rows) : 0);
  }
}

void copy_loader_split(CopyLoader *loader, bool is_b) {
  KirBuilder *k = loader->problem->gen->k;
  const TileConfig *config = &loader->problem->config;
  PaddedTile tile = padded_tile_of(loader->problem, config);
  int rows = (is_b ? config->tile_n : config->tile_m) / loader->row_step, first_row = is_b ? config->tile_m : 0;
  Val own = k_times(k, loader->first_row, (int64_t)tile.pitch * VECTOR_BYTES), units[MAX_THREAD_ROWS];
  own = k_add(k, own, k_times(k, k_over(k, loader->vector, BLOCK_VECTORS), (int64_t)tile.parts * PART_BYTES));
  own = k_add(k, own, k_times(k, k_modulo(k, loader->vector, BLOCK_VECTORS), PART_BYTES / BLOCK_VECTORS));
  for (int i = 0; i < loader->copies.held.count; i++) {
    int64_t stage = (int64_t)(i / rows) * tile.vectors, row = first_row + i % rows * loader->row_step;
    Val byte = k_plus(k, own, (stage + row * tile.pitch) * VECTOR_BYTES), words = loader->copies.held.items[i].words;
    if (tile.parts == 3) {
      hold_thirds(loader, byte, words);
      continue;
    }
    units[i % rows] = hold_halves(loader, byte, words);
    if ((i + 1) % rows == 0) hold_units(loader, k_int(k, (stage + tile.units) * VECTOR_BYTES), units, rows);
  }
  loader->copies.held.count = 0;
}
