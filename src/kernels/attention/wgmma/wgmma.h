// What the parts of attention on wgmma share. wgmma.c describes the kernel.
#ifndef TERCEL_KERNELS_ATTENTION_WGMMA_H
#define TERCEL_KERNELS_ATTENTION_WGMMA_H

#include "kernels/attention/head_map.h"
#include "kernels/attention/warp_merge.h"
#include "kernels/primitives/mbarrier.h"

// A panel is 128 bytes of a tile's rows, which are 64 halves: one TMA box, with the 128-byte swizzle.
enum { BOX_COLUMNS = 64, PANEL_ROW_BYTES = 128, PANEL_ALIGNMENT = 1024 };
enum { MOST_CONSUMERS = 3, RUN_ROWS = 8 }; // the latter share a scale, in Q and K of float32
enum { MMA_K = 16, WARP_ROWS = 16, MAX_STAGES = 4, MBARRIER_RESERVE_BYTES = 512 };

// An operand's TMA pipeline: a ring of stages, each a row of panels. Loads are numbered through all of a
// thread block's tiles, and load i uses stage i % stages.
typedef struct TmaPipeline {
  // TMA is slow to fill a box with zeros, so a last panel that the columns do not fill has a narrower one.
  HeadMap map, last_map;
  int last_columns; // or 0 if it does not
  int stages, rows, columns, panels;
  int boxes, box_columns; // TMA fills the first panels, and the parts of float32 may take one more
  int first_byte;         // in shared memory
  MbarrierRing full, empty;
  MbarrierRing landed;     // at which TMA arrives; it is `full` unless float32 must be split first
  int powers, powers_byte; // the scales of float32: a stage's words, with a byte for each vote of V, and their start
} TmaPipeline;

typedef struct WgmmaAttention {
  AttentionKernel a;
  KirBuilder *k;
  WarpTile tile;
  int consumers;  // warpgroups
  int residents;  // thread blocks on an SM; several have one warpgroup each
  int key_shares; // 1, or all the warpgroups if they have the same queries and take the key blocks in turn
  bool is_float32;
  int splitting_warps; // of the producer's warpgroups
  int parts;           // of each operand: 2 to keep float32's accuracy, and otherwise 1
  bool is_serial;      // P V ends before Q K' starts, since the registers cannot hold both
  bool is_optimistic;  // see the optimistic softmax in wgmma.c
  TmaPipeline q, keys, values, biases;
  Matrix bias; // has no buffer unless the bias goes through its pipeline
  Dim thread_blocks;
  int kv_splits; // of the tiles past `whole_tiles`; each is a turn of the persistent loop
  Dim whole_tiles;
  int dealt_waves;        // by stream-K, besides a partial one; 0 without it
  MbarrierRing suspended; // at which the warps arrive once they have saved a tile's state
  int resumed_byte;       // where the producer tells how many key blocks a resumed tile skips
  int cached_heads;       // whose K and V fit in L2 together
  bool draws_tickets;
  MbarrierRing tickets; // at which the producer arrives once it has drawn one
  int tickets_byte;
  Var ticket;
  int partials_byte;                 // where warpgroups that share the keys merge their results
  Var q_loads, kv_loads, bias_loads; // so far; K and V have equally many, which are counted after each tile
  Var p;                             // packed into A operands, part after part
  Var pv;                            // where P V goes: O itself, or one block's sums
  Var pv_units;                      // what 1 in those sums stands for, in each row
  Var took_fma;           // whether this warp has added the block's P V by FMA, so that those sums do not count
  Var takes_full_softmax; // whether this warp's next key block does, without trying the optimistic one
  Val consumer;           // this warpgroup's number
} WgmmaAttention;

// The tile that the persistent loop has come to.
typedef struct WorkTile {
  Val q_load, first_kv_load;
  Val has_next_turn;
  Val blocks;                  // of keys
  Val is_split, number, split; // the number counts among the tiles that are split
  // With stream-K:
  Val resumes_at, skipped; // the first key block of this thread block's share, and that or 0 if it takes them all
  Val suspends;            // whether the last key blocks are left to the next thread block
} WorkTile;

enum { TILE_WEIGHT = 128 };

// How much less than TILE_WEIGHT a tile takes for each warpgroup that has no queries.
static inline int idle_warpgroup_discount(int consumers) { return consumers == 2 ? 32 : 26; }

// A thread block's part of the tiles under stream-K.
typedef struct StreamShare {
  Val whole_waves, turns;
  Val last_tile;
  Val begin, end; // within its first and its last tile, in units of 1 / TILE_WEIGHT
} StreamShare;

static inline int64_t wgmma_attention_wave(const WgmmaAttention *w) { // in thread blocks
  return (int64_t)w->residents * w->a.gen->target->sm_count;
}

static inline int stage_bytes(const TmaPipeline *pipeline) {
  return pipeline->panels * pipeline->rows * PANEL_ROW_BYTES;
}

static inline Val stage_byte(KirBuilder *k, const TmaPipeline *pipeline, Val load) {
  return k_plus(k, k_times(k, k_modulo(k, load, pipeline->stages), stage_bytes(pipeline)), pipeline->first_byte);
}

// One for each pair of parts whose product matters.
static inline int wgmma_attention_passes(const WgmmaAttention *w) { return w->parts * (w->parts + 1) / 2; }

static inline int wgmma_attention_partials_bytes(const WgmmaAttention *w) {
  return w->key_shares > 1 ? w->key_shares * WARPGROUP_THREADS * partial_vectors(&w->tile) * VECTOR_BYTES : 0;
}

// config.c
void wgmma_attention_configure(WgmmaAttention *w);

// pipeline.c
void wgmma_attention_create_pipelines(WgmmaAttention *w);
// Returns the number of the bias's load for this key block. If some blocks have none, it opens a branch for those that
// do.
Val wgmma_attention_begin_bias(const WgmmaAttention *w, Val first_key);
void wgmma_attention_produce(WgmmaAttention *w);

// scheduler.c
Dim scheduler_thread_blocks(const WgmmaAttention *w);
void scheduler_declare(WgmmaAttention *w);
void scheduler_init_barriers(const WgmmaAttention *w);
// Opens a loop and a branch over the thread block's tiles, up to scheduler_end, and sets the tile in hand.
WorkTile scheduler_begin(WgmmaAttention *w);
void scheduler_end(const WgmmaAttention *w, const WorkTile *work, bool is_producer);

// float32.c
// `thread` counts among the spare warps.
void float32_split_stage(const WgmmaAttention *w, const TmaPipeline *pipeline, Val load, Val thread);
// Takes the scales out of S, and releases the stage of K.
void float32_finish_scores(const WgmmaAttention *w, const WorkTile *work, Val load, Val first_key);
void float32_pack_p(const WgmmaAttention *w, Val load, Val first_key);

// stream_k.c
StreamShare stream_share(const WgmmaAttention *w);
Val stream_tile(const WgmmaAttention *w, const StreamShare *share, Val turn);
void stream_find_blocks(const WgmmaAttention *w, const StreamShare *share, Val turn, WorkTile *work);
void stream_declare_handover(WgmmaAttention *w);
// The producer and the consumers leave out the key blocks of a tile that the thread block before has taken.
void stream_decide_start(WgmmaAttention *w, WorkTile *work);
void stream_learn_start(WgmmaAttention *w, WorkTile *work);
void stream_restore_state(const WgmmaAttention *w, const WorkTile *work);
void stream_save_state(const WgmmaAttention *w);
void stream_publish(const WgmmaAttention *w, const WorkTile *work); // by a spare thread, which has time for the fence

#endif
