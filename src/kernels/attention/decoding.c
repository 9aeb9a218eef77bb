// Attention of a few queries on a KV cache, on mma.sync: Flash-Decoding, arranged for latency.
//
// The keys are dealt in blocks of 16 to all the warps of a head's workgroups. Each warp has a ring of blocks and a
// softmax of its own, so the main loop has no barrier. The warps merge through shared memory, and the workgroups
// through that of their cluster, or else through scratch memory.
//
//   before the wait for the previous kernel    fill the rings, if this kernel alone writes the cache
//   prologues                                  Q, the new key and the new value --> shared memory, and the cache
//   main loop                                  S = Q K'; softmax; O += P V; refill the stage
//
// A lane gives ldmatrix the address of one row. It points to the new key or value in place of the stale row in its
// ring, and to a row of zeros in place of an unused value or query.
//
// Vulkan and WebGPU have neither cp.async nor such an ldmatrix. There the ring is one block in the warp's registers,
// from which K and then V pass through the same rows of shared memory, and take in the new row on their way. Without
// fragments, the products are those of decoding_fma.h. Where a warp has no barrier of its own, all take the same trips.
#include "kernels/attention/decoding_fma.h"
#include "kernels/attention/decoding_prologue.h"
#include "kernels/attention/split_kv.h"
#include "kernels/cost/attention.h"
#include "kernels/primitives/fragments.h"
#include "kernels/primitives/mbarrier.h"

enum { BLOCK_KEYS = 16, TILE_QUERIES = 16, MMA_K_BYTES = 32 };
enum { VECTOR_WORDS = VECTOR_BYTES / 4 };
enum { MAX_WARPS = 8, MIN_WARPS = 4, MAX_STAGES = 2, RING_BYTES = 140 << 10, OTHER_SHARED_BYTES = 24 << 10 };
// Beyond CLUSTER_KEYS, a head needs more SMs than a cluster has.
enum { MAX_CLUSTER = 8, CLUSTER_KEYS = 4096, UNSPLIT_KEYS = 256, ONE_LAUNCH_KEYS = 512 };

// K or V.
typedef struct CacheRows {
  const AttentionOperand *operand;
  const ElementFunction *function; // or NULL if the rows are copied
  int stage_offset;
  int new_byte, number_byte; // of the prologue's row, and of its number
  Val new_row;               // that number, once it is known; no value without a prologue
  Var held;                  // the words of a ring in registers
} CacheRows;

typedef struct DecodingAttention {
  AttentionKernel a;
  KirBuilder *k;
  int queries, warps, stages, stage_bytes, splits;
  bool has_cluster;
  int q_byte, zeros_byte;
  CacheRows caches[2];
  Val split, active_splits; // without a cluster, one split takes all the keys while they are too few to pay for a merge
  Val lane, warp;
  WarpTile tile;
  AsyncCopies copies;
  MbarrierRing arrivals;
  int inbox_byte;
} DecodingAttention;

static int threads(const DecodingAttention *d) { return d->warps * WARP_SIZE; }
static int ring_bytes(const DecodingAttention *d) { return d->stages * d->stage_bytes; }
static bool holds_ring(const DecodingAttention *d) { return !d->a.gen->target->has_cp_async; } // in registers

static bool uses_fma(const DecodingAttention *d) {
  return holds_ring(d) && (!d->a.gen->target->has_fragments || d->a.key.type != DT_F16);
}

static bool is_in_lockstep(const DecodingAttention *d) {
  return d->a.gen->target->subgroup_size != WARP_SIZE || d->a.gen->target->lacks_fences;
}

static bool has_cluster(const DecodingAttention *d) { return d->a.gen->target->has_clusters && d->has_cluster; }

// Where the merge is a launch of its own, it always runs.
static bool may_be_idle(const DecodingAttention *d) {
  return !has_cluster(d) && d->splits > 1 && !d->a.gen->target->lacks_fences;
}

static void choose_splits(DecodingAttention *d) {
  const AttentionKernel *a = &d->a;
  const Target *target = a->gen->target;
  // A much larger batch needs fewer splits, and compiles another variant.
  if (attention_tile_count(a, TILE_QUERIES) <= target->sm_count / 2)
    dim_decide_le(attention_tiles(a), dim_const(2 * attention_tile_count(a, TILE_QUERIES)));
  int64_t sms = MAX(target->sm_count / attention_tile_count(a, TILE_QUERIES), 1);
  d->has_cluster = target->has_clusters && sms > 1 &&
                   (sms < 2 * MAX_CLUSTER || dim_decide_le(a->desc->keys, dim_const(CLUSTER_KEYS)));
  d->splits = (int)MIN(sms, d->has_cluster ? MAX_CLUSTER : MAX_KV_SPLITS);
  // Large clusters do not fit all the SMs.
  if (d->has_cluster && d->splits > 2 && sms < 2 * MAX_CLUSTER) d->splits = (int)MIN(sms * 7 / 8, MAX_CLUSTER);
  d->has_cluster &= d->splits > 1;
  if (target->lacks_fences && d->splits > 1 && dim_decide_le(a->desc->keys, dim_const(ONE_LAUNCH_KEYS))) d->splits = 1;
}

// Where the tiles take several waves, two workgroups share an SM, so that one loads while the other merges.
static void choose_rings(DecodingAttention *d) {
  const AttentionKernel *a = &d->a;
  const Target *target = a->gen->target;
  if (holds_ring(d)) {
    d->stage_bytes = BLOCK_KEYS * MAX(attention_pitch(&a->key), attention_pitch(&a->value));
    int warp_bytes = MAX(d->stage_bytes, d->queries * split_kv_row_floats(a) * 4);
    bool fits = MAX_WARPS * warp_bytes + 2 * d->stage_bytes <= target->group_shared_bytes;
    d->warps = fits && MAX_WARPS * WARP_SIZE <= target->max_threads ? MAX_WARPS : MIN_WARPS;
    d->stages = 1;
    return;
  }
  int budget = MIN(RING_BYTES, target->group_shared_bytes - OTHER_SHARED_BYTES);
  if (attention_tile_count(a, TILE_QUERIES) > target->sm_count) budget /= 2;
  d->stage_bytes = BLOCK_KEYS * (attention_pitch(&a->key) + attention_pitch(&a->value));
  d->warps = MAX_WARPS * d->stage_bytes <= budget ? MAX_WARPS : MIN_WARPS;
  bool is_copied = !a->desc->computed[ATTENTION_INPUT_K] || !a->desc->computed[ATTENTION_INPUT_V];
  d->stages = is_copied ? MAX(MIN(budget / (d->warps * d->stage_bytes), MAX_STAGES), 1) : 1;
}

// Copying early takes the number of keys for those in use. It may be the cache's whole capacity, which would be waste.
static bool can_copy_early(const AttentionKernel *a) {
  const AttentionDesc *desc = a->desc;
  if (!desc->prologues[ATTENTION_INPUT_K] || !desc->prologues[ATTENTION_INPUT_V]) return false;
  if (!(a->gen->target->has_dependent_launch || a->gen->target->is_portable) || desc->rule.has_window) return false;
  if (desc->functions[ATTENTION_INPUT_KEY_START] || desc->functions[ATTENTION_INPUT_BIAS_RANGES]) return false;
  const Shape *cache = &desc->k.buffer->shape;
  for (int axis = 0; axis < cache->rank; axis++)
    if (dim_same(cache->dims[axis], desc->keys)) return false;
  return true;
}

// ---- The rings

static Val block_of(const DecodingAttention *d, Val iteration) {
  KirBuilder *k = d->k;
  return k_add(k, k_mul(k, k_add(k, k_times(k, iteration, d->warps), d->warp), d->active_splits), d->split);
}

// That of the first warp.
static Val first_block_of(const DecodingAttention *d, Val iteration) {
  return k_add(d->k, k_mul(d->k, k_times(d->k, iteration, d->warps), d->active_splits), d->split);
}

static Val stage_of(const DecodingAttention *d, Val iteration) {
  KirBuilder *k = d->k;
  return k_add(k, k_times(k, d->warp, ring_bytes(d)), k_times(k, k_modulo(k, iteration, d->stages), d->stage_bytes));
}

// A lane's 16-byte vector of a block, in one of the turns that the warp takes to load it.
typedef struct BlockVector {
  Val key, vector, byte;
} BlockVector;

static int vector_length(const CacheRows *cache) { return VECTOR_BYTES / dtype_size(cache->operand->type); }
static int row_vectors(const CacheRows *cache) { return cache->operand->columns / vector_length(cache); }
static int block_turns(const CacheRows *cache) { return BLOCK_KEYS * row_vectors(cache) / WARP_SIZE; }

static BlockVector block_vector(const DecodingAttention *d, const CacheRows *cache, Val iteration, int turn) {
  KirBuilder *k = d->k;
  int vectors = row_vectors(cache), done = turn * WARP_SIZE;
  Val item = k_plus(k, d->lane, done % vectors), vector = k_modulo(k, item, vectors);
  Val row = k_plus(k, k_over(k, item, vectors), done / vectors);
  Val byte = k_add(k, k_times(k, row, attention_pitch(cache->operand)), k_times(k, vector, VECTOR_BYTES));
  return (BlockVector){k_add(k, attention_block_start(&d->a, block_of(d, iteration)), row), vector,
                       k_plus(k, k_add(k, stage_of(d, iteration), byte), cache->stage_offset)};
}

static void hold_vector(const DecodingAttention *d, const CacheRows *cache, int turn, const Val *words) {
  for (int i = 0; i < VECTOR_WORDS; i++) k_set(d->k, cache->held + turn * VECTOR_WORDS + i, words[i]);
}

static void copy_rows(DecodingAttention *d, const CacheRows *cache, Val iteration) {
  KirBuilder *k = d->k;
  HeadMatrix head = attention_head_matrix(&d->a, cache->operand);
  for (int turn = 0; turn < block_turns(cache); turn++) {
    BlockVector at = block_vector(d, cache, iteration, turn);
    Val is_used = k_binary(k, KIR_LT, at.key, attention_row_count(&d->a, cache->operand));
    if (cache->new_row) is_used = k_both(k, is_used, k_binary(k, KIR_NE, at.key, cache->new_row));
    // A mask would put each load into a branch of its own. stage_held_rows clears the unused rows.
    Val key = holds_ring(d) ? k_select(k, is_used, at.key, k_int(k, 0)) : at.key;
    KirAddress from = head_matrix_element(&head, key, k_times(k, at.vector, vector_length(cache)));
    Val first = holds_ring(d) ? k_load(k, from, VECTOR_BYTES, 0) : 0;
    if (first)
      hold_vector(d, cache, turn, (Val[]){first, first + 1, first + 2, first + 3});
    else
      async_copy(&d->copies, at.byte, from, is_used);
  }
}

static Point computed_point(const DecodingAttention *d, const CacheRows *cache, BlockVector at) {
  return (Point){.at = {d->a.batch, d->a.head, attention_clamp_row(&d->a, cache->operand, at.key), at.vector}};
}

// All the loads of computed rows are issued before the first store, so that they wait for memory together.
static void load_block(DecodingAttention *d, Val iteration) {
  KirBuilder *k = d->k;
  k_if(k,
       k_binary(k, KIR_LT, is_in_lockstep(d) ? first_block_of(d, iteration) : block_of(d, iteration), d->a.key_blocks));
  Evaluator *evaluators[2] = {0};
  for (int i = 0; i < 2; i++) {
    const CacheRows *cache = &d->caches[i];
    if (cache->function)
      evaluators[i] = evaluator_create(d->a.gen, &cache->function->body, vector_length(cache));
    else
      copy_rows(d, cache, iteration);
    for (int turn = 0; cache->function && turn < block_turns(cache); turn++) {
      Point point = computed_point(d, cache, block_vector(d, cache, iteration, turn));
      evaluator_preload(evaluators[i], &point, PRELOAD_ALL);
    }
  }
  for (int i = 0; i < 2; i++) {
    const CacheRows *cache = &d->caches[i];
    for (int turn = 0; cache->function && turn < block_turns(cache); turn++) {
      BlockVector at = block_vector(d, cache, iteration, turn);
      Point point = computed_point(d, cache, at);
      ValVector values = evaluator_value(evaluators[i], &point, cache->function->value);
      Val words[VECTOR_WORDS];
      for (int word = 0; word < VECTOR_WORDS; word++)
        words[word] = cache->operand->type == DT_F32
                          ? k_convert(k, KIR_BITCAST, KIR_I32, values.at[word])
                          : k_pack_halves(k, cache->operand->type, values.at[2 * word], values.at[2 * word + 1]);
      if (holds_ring(d))
        hold_vector(d, cache, turn, words);
      else
        k_store(k, k_shared_at(at.byte), VECTOR_BYTES, words, 0);
    }
  }
  k_end(k);
  async_copies_commit(&d->copies);
}

static void fill_rings(DecodingAttention *d) {
  KirBuilder *k = d->k;
  load_block(d, holds_ring(d) ? k_int(k, 0) : k_for(k, k_int(k, 0), k_int(k, d->stages), k_int(k, 1)));
  if (!holds_ring(d)) k_end(k);
}

// Fetches into L2 the blocks that will first replace those in the rings.
static void prefetch_blocks(const DecodingAttention *d) {
  KirBuilder *k = d->k;
  for (int i = 0; i < 2; i++) {
    const AttentionOperand *operand = d->caches[i].operand;
    int per_line = CACHE_LINE_BYTES / dtype_size(operand->type), lines = (int)ceil_div(operand->columns, per_line);
    Val first_key = attention_block_start(&d->a, block_of(d, k_int(k, d->stages)));
    Val key = k_add(k, first_key, k_modulo(k, d->lane, BLOCK_KEYS));
    HeadMatrix head = attention_head_matrix(&d->a, operand);
    for (int done = 0; done < lines; done += WARP_SIZE / BLOCK_KEYS) {
      Val line = k_with(k, KIR_MIN, k_plus(k, k_over(k, d->lane, BLOCK_KEYS), done), lines - 1);
      k_prefetch(k, head_matrix_element(&head, key, k_times(k, line, per_line)),
                 k_binary(k, KIR_LT, key, attention_row_count(&d->a, operand)));
    }
  }
}

static void copy_queries(const DecodingAttention *d) {
  KirBuilder *k = d->k;
  const AttentionOperand *query = &d->a.query;
  int per_vector = VECTOR_BYTES / dtype_size(query->type), vectors = query->columns / per_vector;
  HeadMatrix head = attention_head_matrix(&d->a, query);
  Val item = k_for(k, k_thread(k), k_int(k, (int64_t)d->queries * vectors), k_int(k, threads(d)));
  Val row = k_over(k, item, vectors), vector = k_modulo(k, item, vectors);
  Val words = k_load(k, head_matrix_element(&head, row, k_times(k, vector, per_vector)), VECTOR_BYTES, 0);
  Val byte = k_add(k, k_times(k, row, attention_pitch(query)), k_times(k, vector, VECTOR_BYTES));
  k_store(k, k_shared_at(k_plus(k, byte, d->q_byte)), VECTOR_BYTES, (Val[]){words, words + 1, words + 2, words + 3}, 0);
  k_end(k);
}

// ---- The main loop

// The shared byte at which a lane starts in its row of a block.
static Val row_byte(const DecodingAttention *d, const CacheRows *cache, LdmatrixTile form, Val first_key, Val stage) {
  KirBuilder *k = d->k;
  if (holds_ring(d)) return stage;
  LdmatrixLane lane = ldmatrix_lane(k, form, cache->operand->type, d->lane);
  Val key = k_add(k, first_key, lane.row);
  Val byte = k_add(k, k_plus(k, stage, cache->stage_offset), k_times(k, lane.row, attention_pitch(cache->operand)));
  if (cache->new_row) byte = k_select(k, k_binary(k, KIR_EQ, key, cache->new_row), k_int(k, cache->new_byte), byte);
  Val is_used = k_binary(k, KIR_LT, key, attention_row_count(&d->a, cache->operand));
  return k_add(k, k_select(k, is_used, byte, k_int(k, d->zeros_byte)), k_times(k, lane.vector, VECTOR_BYTES));
}

// Moves a block from the warp's registers to its stage.
static void stage_held_rows(const DecodingAttention *d, const CacheRows *cache, Val iteration) {
  KirBuilder *k = d->k;
  Val fresh = 0, fresh_vector = 0;
  k_do(k, KIR_SUBGROUP_BARRIER);
  for (int turn = 0; turn < block_turns(cache); turn++) {
    BlockVector at = block_vector(d, cache, iteration, turn);
    Val words[VECTOR_WORDS], is_used = k_binary(k, KIR_LT, at.key, attention_row_count(&d->a, cache->operand));
    Val place = k_plus(k, k_times(k, at.vector, VECTOR_BYTES), cache->new_byte);
    if (cache->new_row && at.vector != fresh_vector) fresh = k_load(k, k_shared_at(place), VECTOR_BYTES, 0);
    fresh_vector = at.vector;
    for (int i = 0; i < VECTOR_WORDS; i++) {
      words[i] = k_get(k, cache->held + turn * VECTOR_WORDS + i);
      words[i] = k_select(k, is_used, words[i], k_int(k, 0));
      if (fresh)
        words[i] = k_select(k, k_both(k, is_used, k_binary(k, KIR_EQ, at.key, cache->new_row)), fresh + i, words[i]);
    }
    k_store(k, k_shared_at(at.byte), VECTOR_BYTES, words, 0);
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
}

// Loads the tile that starts `byte` into the rows of an operand. `rows` is what row_byte gives, unless they are staged.
static Val load_tile(const DecodingAttention *d, const AttentionOperand *operand, LdmatrixTile form, Val rows,
                     int byte) {
  if (holds_ring(d))
    return ldmatrix_tile(d->k, form, operand->type, k_plus(d->k, rows, byte), attention_pitch(operand));
  return ldmatrix_x4(d->k, k_plus(d->k, rows, byte), form == LDMATRIX_B_PAIR_TRANSPOSED);
}

static void multiply_qk(const DecodingAttention *d, Val first_key, Val stage) {
  KirBuilder *k = d->k;
  const AttentionOperand *query = &d->a.query;
  for (int i = 0; i < 2 * BLOCK_KEYS / QUAD; i++) k_set(k, d->tile.s + i, k_real(k, KIR_F32, 0));
  LdmatrixLane lane = ldmatrix_lane(k, LDMATRIX_A, query->type, d->lane);
  Val own = k_plus(k, k_times(k, lane.row, attention_pitch(query)), d->q_byte);
  Val queries = k_add(k, k_select(k, k_with(k, KIR_LT, lane.row, d->queries), own, k_int(k, d->zeros_byte)),
                      k_times(k, lane.vector, VECTOR_BYTES));
  if (holds_ring(d)) queries = k_int(k, d->q_byte);
  Val keys = row_byte(d, &d->caches[0], LDMATRIX_B_PAIR, first_key, stage);
  for (int byte = 0; byte < query->columns * dtype_size(query->type); byte += MMA_K_BYTES) {
    Val q = load_tile(d, query, LDMATRIX_A, queries, byte);
    Val b = load_tile(d, &d->a.key, LDMATRIX_B_PAIR, keys, byte);
    for (int half = 0; half < 2; half++)
      warp_mma(k, warp_tile_s(&d->tile, 0, half * PAIR), query->type, (Val[]){q, q + 1, q + 2, q + 3},
               (Val[]){b + 2 * half, b + 2 * half + 1});
  }
}

static void multiply_pv(const DecodingAttention *d, Val first_key, Val stage) {
  KirBuilder *k = d->k;
  const AttentionOperand *value = &d->a.value;
  Val values = row_byte(d, &d->caches[1], LDMATRIX_B_PAIR_TRANSPOSED, first_key, stage), p[4];
  warp_tile_pack_p(&d->tile, 0, 0, p);
  if (d->tile.rows == 1) p[1] = p[3] = k_int(k, 0);
  for (int pair = 0; pair < value->columns / 16; pair++) {
    Val b = load_tile(d, value, LDMATRIX_B_PAIR_TRANSPOSED, values, pair * MMA_K_BYTES);
    for (int half = 0; half < 2; half++)
      warp_mma(k, warp_tile_o(&d->tile, 0, (2 * pair + half) * PAIR), value->type, p,
               (Val[]){b + 2 * half, b + 2 * half + 1});
  }
}

static void await_copies(const DecodingAttention *d, int pending) {
  if (!holds_ring(d)) k_effect(d->k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = pending));
  k_do(d->k, KIR_SUBGROUP_BARRIER);
}

static void main_loop(DecodingAttention *d) {
  KirBuilder *k = d->k;
  Val stride = k_times(k, d->active_splits, d->warps);
  Val first_block = (is_in_lockstep(d) ? first_block_of : block_of)(d, k_int(k, 0));
  Val blocks = k_sub(k, k_add(k, d->a.key_blocks, k_plus(k, stride, -1)), first_block);
  Val iteration = k_for(k, k_int(k, 0), k_binary(k, KIR_UDIV, blocks, stride), k_int(k, 1));
  Val stage = stage_of(d, iteration), first_key = attention_block_start(&d->a, block_of(d, iteration)),
      rescales[MAX_SCORE_ROWS];
  warp_tile_preload_bias(&d->tile, first_key);
  if (holds_ring(d))
    stage_held_rows(d, &d->caches[0], iteration);
  else
    await_copies(d, d->stages - 1);
  if (uses_fma(d))
    decoding_fma_multiply_qk(&d->tile, k_int(k, d->q_byte), stage);
  else
    multiply_qk(d, first_key, stage);
  warp_tile_score(&d->tile, first_key, NULL);
  warp_tile_softmax(&d->tile, first_key, rescales);
  if (holds_ring(d)) stage_held_rows(d, &d->caches[1], iteration);
  if (uses_fma(d)) {
    decoding_fma_multiply_pv(&d->tile, stage, rescales);
  } else {
    warp_tile_rescale(&d->tile, rescales);
    multiply_pv(d, first_key, stage);
  }
  k_do(k, KIR_SUBGROUP_BARRIER);
  load_block(d, k_plus(k, iteration, d->stages));
  k_end(k);
  await_copies(d, 0);
  if (uses_fma(d)) decoding_fma_finish(&d->tile, stage_of(d, k_int(k, 0)));
}

// ---- Merging

static int partial_bytes(const DecodingAttention *d) { return split_kv_row_floats(&d->a) * 4; }

// Each warp leaves its rows in its own ring. They are as long as a stage's rows of K and V together, at least.
static PartialRow merge_warps(const DecodingAttention *d, const SplitKv *split, int warp_bytes) {
  KirBuilder *k = d->k;
  const WarpTile *tile = &d->tile;
  if (warp_bytes != ring_bytes(d)) k_do(k, KIR_BARRIER);
  for (int row = 0; row < tile->rows; row++) {
    Val query = k_plus(k, tile->thread_query, (int64_t)row * 8), exists = k_with(k, KIR_LT, query, d->queries);
    Val start = k_add(k, k_times(k, d->warp, warp_bytes), k_times(k, query, partial_bytes(d)));
    RowStats stats = warp_tile_stats(tile, row);
    elements_store(k, DT_F32, k_shared_at(k_plus(k, start, (int64_t)d->a.value_dim * 4)), 2,
                   (Val[]){stats.max, stats.sum}, k_both(k, exists, k_with(k, KIR_EQ, tile->quad_lane, 0)));
    Val byte = k_add(k, start, k_times(k, tile->quad_lane, (int64_t)PAIR * 4));
    for (int column = 0; column < d->a.value_dim / QUAD; column += PAIR) {
      Val pair[PAIR];
      for (int i = 0; i < PAIR; i++) pair[i] = k_get(k, warp_tile_o(tile, row, column + i));
      elements_store(k, DT_F32, k_shared_at(k_plus(k, byte, (int64_t)column * QUAD * 4)), PAIR, pair, exists);
    }
  }
  k_do(k, KIR_BARRIER);
  Val row = k_with(k, KIR_MIN, split->row, d->queries - 1);
  return split_kv_merge_shared(split, k_times(k, row, partial_bytes(d)), d->warps, warp_bytes);
}

// Row r goes to the inbox of rank r % splits, which holds [r / splits, sender] partial rows.
static int inbox_bytes(const DecodingAttention *d) { return (int)round_up(d->queries, d->splits) * partial_bytes(d); }

static void open_inbox(DecodingAttention *d) {
  KirBuilder *k = d->k;
  d->inbox_byte = k_shared(k, inbox_bytes(d), VECTOR_BYTES);
  d->arrivals = mbarrier_ring_declare(k, 1);
  k_if(k, k_with(k, KIR_EQ, k_thread(k), 0));
  mbarrier_ring_init(&d->arrivals, 1);
  Val rows = k_over(k, k_sub(k, k_int(k, d->queries + d->splits - 1), d->split), d->splits);
  Val bytes = k_times(k, rows, (int64_t)d->splits * (d->a.value_dim + 2) * 4);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(k_int(k, d->arrivals.first), bytes, 0), NO_ATTRIBUTES);
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_effect(k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = true));
}

static void send(const DecodingAttention *d, Val byte, Val rank, const Val *floats, int count, Val condition) {
  KirBuilder *k = d->k;
  Val operands[3 + FLOAT4] = {byte, rank, k_int(k, d->arrivals.first)};
  for (int i = 0; i < count; i++) operands[3 + i] = k_convert(k, KIR_BITCAST, KIR_I32, floats[i]);
  if (condition) k_if(k, condition);
  k_effect(k, KIR_STORE_ASYNC, 3 + count, operands, NO_ATTRIBUTES);
  if (condition) k_end(k);
}

static void merge_cluster(const DecodingAttention *d, const SplitKv *split, const PartialRow *own) {
  KirBuilder *k = d->k;
  Val rank = k_modulo(k, split->row, d->splits), exists = k_with(k, KIR_LT, split->row, d->queries);
  Val inbox = k_plus(k, k_times(k, k_sub(k, split->row, rank), partial_bytes(d)), d->inbox_byte);
  Val start = k_add(k, inbox, k_times(k, d->split, partial_bytes(d)));
  for (int i = 0; i < split_kv_output_vectors(split); i++)
    send(d, k_add(k, start, k_times(k, split_kv_vector(split, i), VECTOR_BYTES)), rank,
         own->outputs + (ptrdiff_t)i * FLOAT4, FLOAT4, k_both(k, exists, split_kv_has_output(split, i)));
  send(d, k_plus(k, start, (int64_t)d->a.value_dim * 4), rank, (Val[]){own->stats.max, own->stats.sum}, 2,
       k_both(k, exists, k_with(k, KIR_EQ, split->row_lane, 0)));
  mbarrier_wait(&d->arrivals, k_int(k, 0));
  k_if(k, k_both(k, exists, k_binary(k, KIR_EQ, rank, d->split)));
  PartialRow row = split_kv_merge_shared(split, inbox, d->splits, partial_bytes(d));
  split_kv_store_row(split, &row);
  k_end(k);
}

static void merge_and_store(const DecodingAttention *d, int warp_bytes) {
  // The merge gives all the threads to the rows that exist.
  AttentionKernel narrow = d->a;
  for (narrow.block_m = 1; narrow.block_m < d->queries;) narrow.block_m *= 2;
  SplitKv split = split_kv_with_splits(&narrow, has_cluster(d) ? 1 : d->splits);
  PartialRow row = merge_warps(d, &split, warp_bytes);
  if (has_cluster(d)) {
    merge_cluster(d, &split, &row);
  } else if (d->splits > 1) {
    if (may_be_idle(d)) {
      k_if(d->k, k_with(d->k, KIR_EQ, d->active_splits, 1));
      split_kv_store_row(&split, &row);
      k_else(d->k);
    }
    split_kv_write_partial(&split, &row);
    split_kv_merge(&split);
    if (may_be_idle(d)) k_end(d->k);
  } else {
    split_kv_store_row(&split, &row);
  }
}

// ---- The kernel

// Returns the bytes from one warp's partial rows to the next.
static int lay_out_shared_memory(DecodingAttention *d) {
  KirBuilder *k = d->k;
  int warp_bytes = MAX(ring_bytes(d), d->queries * partial_bytes(d));
  k_shared(k, d->warps * warp_bytes, CACHE_LINE_BYTES);
  int pitch = attention_pitch(&d->a.query);
  d->q_byte = k_shared(k, d->queries * pitch, CACHE_LINE_BYTES);
  // The zeros follow the queries, so that they can also make those a whole tile.
  int zeros = holds_ring(d) ? (TILE_QUERIES - d->queries) * pitch : MAX(pitch, attention_pitch(&d->a.value));
  d->zeros_byte = k_shared(k, zeros, VECTOR_BYTES);
  for (int i = 0; i < 2; i++) {
    CacheRows *cache = &d->caches[i];
    cache->operand = i ? &d->a.value : &d->a.key;
    cache->function = d->a.desc->computed[ATTENTION_INPUT_K + i];
    cache->stage_offset = holds_ring(d) ? 0 : i * BLOCK_KEYS * attention_pitch(&d->a.key);
    if (holds_ring(d)) cache->held = k_variables(k, KIR_I32, block_turns(cache) * VECTOR_WORDS);
    cache->new_byte = k_shared(k, attention_pitch(cache->operand), VECTOR_BYTES);
    cache->number_byte = k_shared(k, 8, 8);
  }
  Val zero = k_int(k, 0);
  for (int done = 0; done < zeros; done += threads(d) * VECTOR_BYTES)
    k_store(k, k_shared_at(k_plus(k, k_times(k, k_thread(k), VECTOR_BYTES), d->zeros_byte + done)), VECTOR_BYTES,
            (Val[]){zero, zero, zero, zero}, k_with(k, KIR_LT, k_thread(k), (zeros - done) / VECTOR_BYTES));
  return warp_bytes;
}

static void begin_kernel(DecodingAttention *d) {
  AttentionKernel *a = &d->a;
  Gen *gen = a->gen;
  const char *name =
      arena_printf(gen->arena, "attention_decoding_%dx%d_w%d_s%d", d->queries, d->splits, d->warps, d->stages);
  KirBuilder *k = d->k = attention_begin(a, name, threads(d), PAIR);
  int cluster = d->has_cluster ? d->splits : 1;
  kir_kernel(k)->cluster_size = cluster;
  gen_grid(gen, dim_times(attention_tiles(a), cluster), dim_const(1), dim_const(1));
  Val at[3];
  gen_unflatten(gen, k_group(k, 0), 3, (Dim[]){a->desc->batch, a->desc->heads, dim_const(cluster)}, at);
  a->batch = at[0];
  a->head = at[1];
  a->first_query = k_int(k, 0);
  d->split = d->splits == cluster ? at[2] : k_group(k, 1);
  d->lane = k_modulo(k, k_thread(k), WARP_SIZE);
  d->warp = k_over(k, k_thread(k), WARP_SIZE);
  d->tile = warp_tile_declare(a, 2, BLOCK_KEYS);
}

// The last two warps make the new key and value, and the others the queries. With small subgroups all make each.
static void prepare_prologues(const DecodingAttention *d, HeadPrologue *prologues) {
  const AttentionOperand *operands[] = {&d->a.query, &d->a.key, &d->a.value};
  for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_V; i++) {
    const Step *step = d->a.desc->prologues[i];
    int first_warp = i == ATTENTION_INPUT_Q ? 0 : d->warps - 3 + i, warps = first_warp ? 1 : d->warps - 2;
    if (head_prologues_take_turns(d->a.gen->target)) first_warp = 0, warps = d->warps;
    if (step) prologues[i] = head_prologue_prepare(&d->a, operands[i], step, first_warp, warps);
  }
}

static void run_prologues(DecodingAttention *d, const HeadPrologue *prologues) {
  KirBuilder *k = d->k;
  if (prologues[ATTENTION_INPUT_Q].body)
    head_prologue_make_queries(&prologues[ATTENTION_INPUT_Q], d->q_byte);
  else
    copy_queries(d);
  const HeadPrologue *appends = &prologues[ATTENTION_INPUT_K];
  for (int i = 0; i < 2; i++)
    if (appends[i].body)
      head_prologue_append(&appends[i], d->caches[i].new_byte, d->caches[i].number_byte, d->split, d->active_splits);
  k_do(k, KIR_BARRIER);
  for (int i = 0; i < 2; i++)
    if (appends[i].body) d->caches[i].new_row = k_load(k, k_shared_at(k_int(k, d->caches[i].number_byte)), 4, 0);
}

// Opens a block that idle splits skip, if there can be any.
static void start_split(DecodingAttention *d) {
  KirBuilder *k = d->k;
  d->active_splits = k_int(k, d->splits);
  if (may_be_idle(d)) {
    Val is_short = k_with(k, KIR_LE, d->a.key_blocks, UNSPLIT_KEYS / BLOCK_KEYS);
    d->active_splits = k_select(k, is_short, k_int(k, 1), d->active_splits);
    k_if(k, k_binary(k, KIR_LT, d->split, d->active_splits));
  }
  fill_rings(d);
}

static void generate(const AttentionKernel *kernel) {
  Gen *gen = kernel->gen;
  DecodingAttention d = {.a = *kernel, .queries = (int)kernel->desc->queries.constant, .copies = {.gen = gen}};
  d.a.block_m = TILE_QUERIES;
  d.a.block_n = BLOCK_KEYS;
  d.a.may_pass_last_key = true;
  choose_splits(&d);
  choose_rings(&d);
  begin_kernel(&d);
  KirBuilder *k = d.k;
  int warp_bytes = lay_out_shared_memory(&d);
  if (has_cluster(&d)) open_inbox(&d);
  HeadPrologue prologues[3] = {0};
  prepare_prologues(&d, prologues);
  bool copies_early = can_copy_early(&d.a);
  if (copies_early) {
    for (int i = ATTENTION_INPUT_K; i <= ATTENTION_INPUT_V; i++) {
      int slot = gen_element(gen, attention_matrix(d.a.desc, i)->buffer, 0).buffer;
      kir_kernel(k)->buffers.items[slot].is_settled = true;
    }
    d.a.first_key = k_int(k, 0);
    d.a.key_blocks = gen_size(gen, dim_ceil_div(d.a.desc->keys, dim_const(BLOCK_KEYS)));
    start_split(&d);
    if (!holds_ring(&d)) prefetch_blocks(&d);
    k_do(k, KIR_BARRIER);
  }
  if (has_cluster(&d)) k_do(k, KIR_CLUSTER_WAIT);
  gen_await_inputs(gen);
  if (copies_early && holds_ring(&d)) k_do(k, KIR_LAUNCH_WAIT);
  attention_find_keys(&d.a);
  warp_tile_start(&d.tile, d.a.first_query);
  // The upper half of each fragment then holds only zeros, which need no softmax.
  if (d.queries <= TILE_QUERIES / 2) d.tile.rows = 1;
  if (!copies_early) {
    start_split(&d);
    k_do(k, KIR_BARRIER);
  }
  run_prologues(&d, prologues);
  main_loop(&d);
  merge_and_store(&d, warp_bytes);
  if (!may_be_idle(&d)) return;
  gen_report_clock(gen);
  k_end(k);
}

static bool accepts(const AttentionKernel *a) { return a->desc->decodes; }

const AttentionGenerator ATTENTION_DECODING = {.accepts = accepts, .generate = generate};
