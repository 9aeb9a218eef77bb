// A tile configuration: how one GEMM generator divides a problem among workgroups, warps and pipeline stages.
#ifndef TERCEL_KERNELS_GEMM_CONFIG_H
#define TERCEL_KERNELS_GEMM_CONFIG_H

#include "kernels/core/gen.h"

typedef struct GemmGenerator GemmGenerator;

// The first fields mean the same to every main loop. Each named part is zero unless its main loop runs.
typedef struct TileConfig {
  const GemmGenerator *generator;
  int tile_m, tile_n;   // the output tile of one workgroup
  int warps_m, warps_n; // the grid of warps over the tile; with wgmma, of warpgroups
  int warps_k;          // copies of that grid, which share out each k-tile (sliced-K); 0 with wgmma
  int stages;           // k-tiles in shared memory; see the cooperative-matrix loops for theirs
  int split_k;          // workgroups that share out the K of one tile
  struct {
    int quant_b_bytes; // what a stage holds of weights that stay quantised in shared memory; 0 for any other B
  } mma_sync;
  struct {
    bool is_persistent; // a workgroup loops over tiles
    bool is_ping_pong;  // two warpgroups take whole tiles in turn: one runs its epilogue while the other multiplies
    bool is_stream_k;   // the k-tiles of the last two waves are dealt out evenly
    bool has_scales;    // each stage ends with the scales of a block-scaled matmul
    bool keeps_b;       // all of a workgroup's tiles have the same B, which stays in the stages once it is loaded
    bool multicasts_b;  // a cluster of two workgroups along M, each of which loads half of B for both
    bool splits_b;      // float32 in tf32 passes: each stage has a third tile, for the low parts of B
  } wgmma;
  struct {
    int k_tiles_per_stage; // of A, which has the stages to itself
    int weight_stages;     // of the separate pipeline for the quantised B
    int occupancy;         // the CTAs on an SM that the two pipelines are sized for
  } wgmma_quant;
  struct {
    int workgroup_warps; // the warps of a workgroup whose matrices have workgroup scope; 0 for subgroup scope
  } coopmat;
  struct {
    int k_steps;      // the MMA steps, each 32 bytes of channels, that a stage holds for each filter tap
    int weight_slots; // or 0: the one stage holds so many columns of the filter, which take turns
  } conv_halo;
  struct {
    int width;                   // of the tile, which is a rectangle of the image
    int patch_rows, patch_width; // of the tile and its halo; a patch as narrow as the tile serves one column of taps
    int taps;                    // of one k-tile
    int patch_k_tiles;           // that read one patch
    int weight_tiles;            // the k-tiles of B, each for one tap, that lie after the stages
  } wgmma_halo;
  struct {
    int rows;       // of the block of tile_m pixels by tile_n channels, which here is one thread's
    int depth;      // the input channels that it loads at once
    int piece_rows; // of the window, whose code is unrolled
  } conv_direct;
} TileConfig;

// The threads that hold the accumulators of one tile, on NVIDIA's instructions.
int config_threads(const TileConfig *config);
int config_stage_bytes(const TileConfig *config);
int config_stage_slots(
    const TileConfig *config); // of that size; they are fewer than the stages where those share a patch
static inline int config_patch_pixels(const TileConfig *config) {
  return config->wgmma_halo.patch_rows * config->wgmma_halo.patch_width;
}
int config_unit_bytes(const TileConfig *config); // of a float32 halo: a float for each pixel of each stage
int config_shared_bytes(const TileConfig *config);
// Text that tells the configuration from every other, and stays the same when a cost model changes. Tuning stores it.
const char *tile_config_key(Arena *arena, const TileConfig *config);

#endif
