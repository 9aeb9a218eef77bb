// What the parts of attention on wgmma share. wgmma.c describes the kernel.
#ifndef TERCEL_KERNELS_ATTENTION_WGMMA_H
#define TERCEL_KERNELS_ATTENTION_WGMMA_H

#include "kernels/attention/head_map.h"
#include "kernels/attention/warp_merge.h"
#include "kernels/primitives/mbarrier.h"

// A panel is 128 bytes of a tile's rows, which are 64 halves: one TMA box, with the 128-byte swizzle.
enum { BOX_COLUMNS = 64, PANEL_ROW_BYTES = 128, PANEL_ALIGNMENT = 1024 };
enum { MMA_K = 16, WARP_ROWS = 16, MAX_STAGES = 4, MBARRIER_RESERVE_BYTES = 256 };

// An operand's TMA pipeline: a ring of stages, each a row of panels for each part. Loads are numbered through all of a
// thread block's tiles, and load i uses stage i % stages.
typedef struct TmaPipeline {
  HeadMap map;
  int stages, rows, columns, panels; // the last two count in one part
  int parts, box_columns;
  int first_byte; // in shared memory
  MbarrierRing full, empty;
} TmaPipeline;

typedef struct WgmmaAttention {
  AttentionKernel a;
  KirBuilder *k;
  WarpTile tile;
  int consumers;      // warpgroups
  int key_shares;     // 1, or all the warpgroups if they have the same queries and take the key blocks in turn
  int parts;          // of each operand
  bool is_serial;     // P V ends before Q K' starts, since the registers cannot hold both
  bool is_optimistic; // see the optimistic softmax in wgmma.c
  TmaPipeline q, keys, values, biases;
  Matrix bias; // has no buffer unless the bias goes through its pipeline
  Dim thread_blocks;
  int kv_splits; // of the tiles past `whole_tiles`; each is a turn of the persistent loop
  Dim whole_tiles;
  int tiles_in_a_row;     // neighbouring tiles that go to one thread block
  int partials_byte;      // where warpgroups that share the keys merge their results
  Var kv_loads;           // of K, and equally of V, in earlier tiles
  Var p;                  // packed into A operands, part after part
  Var pv;                 // where P V goes: O itself, or one block's sums
  Var takes_full_softmax; // whether this warp's next key block does, without trying the optimistic one
  Val consumer;           // this warpgroup's number
} WgmmaAttention;

// The tile that the persistent loop has come to.
typedef struct WorkTile {
  Val q_load;                  // the loop's counter
  Val blocks;                  // of keys
  Val is_split, number, split; // the number counts among the tiles that are split
} WorkTile;

static inline int part_bytes(const TmaPipeline *pipeline) {
  return pipeline->panels * pipeline->rows * PANEL_ROW_BYTES;
}
static inline int stage_bytes(const TmaPipeline *pipeline) { return pipeline->parts * part_bytes(pipeline); }

static inline Val stage_byte(KirBuilder *k, const TmaPipeline *pipeline, Val load) {
  return k_plus(k, k_times(k, k_modulo(k, load, pipeline->stages), stage_bytes(pipeline)), pipeline->first_byte);
}

// One for each pair of parts whose product matters.
static inline int wgmma_attention_passes(const WgmmaAttention *w) { return w->parts * (w->parts + 1) / 2; }

static inline int wgmma_attention_partials_bytes(const WgmmaAttention *w) {
  return w->key_shares > 1 ? w->key_shares * WARPGROUP_THREADS * partial_vectors(&w->tile) * VECTOR_BYTES : 0;
}

// The turns of all persistent loops together.
static inline Dim wgmma_attention_turns(const WgmmaAttention *w) {
  return dim_add(w->whole_tiles, dim_times(dim_sub(attention_tiles(&w->a), w->whole_tiles), w->kv_splits));
}

// wgmma_config.c
void wgmma_attention_configure(WgmmaAttention *w);

// wgmma_pipeline.c
void wgmma_attention_create_pipelines(WgmmaAttention *w);
WorkTile wgmma_attention_begin_tiles(WgmmaAttention *w);
void wgmma_attention_end_tiles(const WgmmaAttention *w, const WorkTile *work, Val first_load);
void wgmma_attention_produce(WgmmaAttention *w);

#endif
