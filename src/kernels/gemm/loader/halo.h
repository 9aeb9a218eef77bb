// The halo loader, for the direct convolution that mainloop/conv_halo.c draws: it copies a patch of the image and the
// weights of every tap into shared memory, a few channels at a time.
#ifndef TERCEL_KERNELS_GEMM_LOADER_HALO_H
#define TERCEL_KERNELS_GEMM_LOADER_HALO_H

#include "kernels/gemm/epilogue/accumulators.h"
#include "kernels/primitives/fragments.h"

enum { HALO_STEP_BYTES = 32 }; // the K of one mma

// An A fragment is 16 adjacent pixels of one image row. A tile's fragments lie one above the other, or side by side if
// the filter is flat. A stage has a line of channels for each pixel of the patch, and then for each tap of each column.
typedef struct Halo {
  bool is_flat;                // the filter has one row
  int tile_height, tile_width; // of the output, in pixels
  int height, width;           // of the patch: the tile with its halo
  int taps;                    // in one plane
  int vectors;                 // in a line
  int pitch;                   // of the lines, in vectors: cooperative matrices need a spare one in place of a swizzle
  int copied_taps;             // whose weights are copied together: all, or with weight_slots one column of the filter
  int weights_byte, slot_bytes, stage_bytes; // a slot holds those taps
  Dim tiles[5];                              // along the images, z, y, x and N
  Dim channel_tiles;                         // the iterations of the main loop
} Halo;

bool halo_suits(const GemmProblem *problem); // of a convolution
Halo halo_of(const GemmProblem *problem, const TileConfig *config);
Dim halo_tile_count(const GemmProblem *problem, const Halo *halo);

// A 16-byte vector that this thread copies into every stage.
typedef struct HaloCopy {
  const Buffer *buffer;
  Val index, mask, is_wanted, byte;
} HaloCopy;

typedef LIST(HaloCopy) HaloCopies;

typedef struct HaloLoader {
  const GemmProblem *problem;
  Gen *gen;
  KirBuilder *k;
  Halo halo;
  int line_step;      // the lines that the workgroup copies at once
  Val vector, line;   // this thread's vector and line among them
  Val image, z, y, x; // where the tile starts
  TileOrigin tile;
  AsyncCopies copies;
  HaloCopies pixels, weights;
} HaloLoader;

// Sets the grid too. `run` orders the columns of B, as permuted_column does.
HaloLoader halo_loader_create(const GemmProblem *problem, int threads, int run);
// Issues the copies of the loader's `pixels` or `weights` for one iteration.
void halo_copy(HaloLoader *l, const HaloCopies *sources, Val channel_tile);
// With weight_slots: the copies of one column of the filter, to the slot that starts so far into the weights.
void halo_copy_column(HaloLoader *l, Val channel_tile, int tap_x, Val slot_byte);
// These give bytes of shared memory.
Val halo_stage_of(const HaloLoader *l, Val channel_tile);
Val halo_vector_byte(const HaloLoader *l, Val line, Val x, Val vector);
Val halo_lines_further(const HaloLoader *l, Val byte, int lines);
// The row of M that lies at this place in one of the tile's fragments. `inside` gets its mask.
Val halo_output_row(const HaloLoader *l, Val fragment, Val place, Val *inside);
// Accumulators.rows for a warp that has so many fragments along M.
const AccumulatorRow *halo_accumulator_rows(const HaloLoader *l, Val warp_m, int fragments);

#endif
