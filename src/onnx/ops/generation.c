// Lowers a generator's step: the decoder's inputs from the history of tokens, and the next token from its logits.
#include "onnx/ops/generation.h"

#include "onnx/ops/parts.h"
#include "onnx/ops/random.h"

enum { HISTORY, ROWS, EXTENT, GROWING_CACHE, LOGITS = GROWING_CACHE, CACHE = GROWING_CACHE, NEW_PART };
// Top-k and top-p tell log-probabilities apart to LOG_RANGE / 2^RANK_BITS, and treat those below the range as equal.
enum { RANK_BITS = 18, LOG_RANGE = 24 };

static Node *column(Op *op, StepColumn which) {
  Node *rows = in_ranked(op, ROWS, 2);
  REQUIRE(dim_decide_lt(dim_const(which), node_dim(rows, 1)), "the rows have no column %d", (int)which);
  return g_slice(rows, 1, dim_const(which), dim_const(1), 1);
}

static Node *real_column(Op *op, StepColumn which) { return g_bitcast(column(op, which), DT_F32); }

// Kernels are chosen for the sizes that a variant first sees, so prompts of very different lengths get a guard between
// them.
static Dim new_tokens(Op *op) {
  static const int BOUNDS[] = {32, 256};
  Node *extent = in(op, EXTENT);
  REQUIRE(extent->shape.rank == 1 || extent->shape.rank == 2, "the extent must have rank 1 or 2");
  Dim tokens = extent->shape.rank == 1 ? dim_const(1) : node_dim(extent, 1);
  for (int i = 0; i < COUNT_OF(BOUNDS) && !dim_decide_le(tokens, dim_const(BOUNDS[i]));) i++;
  return tokens;
}

static Node *counting(Op *op, Dim count) { return g_cast(positions(op->graph, count, 1, 2), DT_I32); }

static Node *tokens_at(Op *op, Node *places) {
  return g_gather(in_ranked(op, HISTORY, 2), places->shape, graph_axes(op->graph, 2),
                  (Node *[MAX_RANK]){column(op, STEP_SLOT), places});
}

static Node *last_new_position(Op *op) {
  return g_add(column(op, STEP_PAST), dim_as(op->graph, dim_plus(new_tokens(op), -1), DT_I32));
}

static int length_axis(Op *op, const Node *cache) {
  return checked_axis(attr_required_int(op, "axis"), cache->shape.rank);
}

// Beside a growing value, the decoder must be able to prove that the mask is as wide as that value will be.
static Dim key_count(Op *op) {
  Dim tokens = new_tokens(op);
  if (!has_input(op, GROWING_CACHE)) return node_dim(in(op, EXTENT), 0);
  Node *cache = in(op, GROWING_CACHE);
  return dim_add(node_dim(cache, length_axis(op, cache)), tokens);
}

// A decoder that concatenates its cache puts the new tokens last in every row, so shorter rows are padded at their
// start. This is the position of each key in its sequence, which is negative in the padding. A single row has none.
static Node *left_padded_positions(Op *op, Dim keys) {
  if (dim_decide_eq(node_dim(in_ranked(op, ROWS, 2), 0), dim_const(1))) return NULL;
  return g_add(counting(op, keys), g_sub(last_new_position(op), dim_as(op->graph, dim_plus(keys, -1), DT_I32)));
}

static Node *attention_mask(Op *op) {
  Dim keys = key_count(op);
  if (!attr_int(op, "pads_left", 0)) return g_binary(MAP_LE, counting(op, keys), last_new_position(op));
  Node *places = left_padded_positions(op, keys);
  if (!places) return g_broadcast(g_number(op->graph, DT_I32, 1), SHAPE(dim_const(1), keys));
  return g_binary(MAP_LE, number_like(places, 0), places);
}

// Multimodal rotary embeddings take three positions, which are equal for text.
static Node *position_ids(Op *op, Node *places) {
  int64_t rank = attr_int(op, "rank", 2);
  if (rank == 1) return flattened(places);
  return rank == 3 ? g_broadcast(places, SHAPE(dim_const(3), node_dim(places, 0), node_dim(places, 1))) : places;
}

static Node *constant_input(Op *op, double value) {
  Node *number = g_number(op->graph, DT_I32, value);
  return attr_int(op, "rank", 0) ? flattened(number) : number;
}

static Node *step_input(Op *op) {
  Dim tokens = new_tokens(op);
  Node *places = g_add(column(op, STEP_PAST), counting(op, tokens));
  switch (attr_required_int(op, "role")) {
  case STEP_INPUT_IDS: return tokens_at(op, places);
  case STEP_ATTENTION_MASK: return attention_mask(op);
  case STEP_POSITION_IDS: return position_ids(op, places);
  case STEP_HAS_PAST: return constant_input(op, dim_decide_lt(tokens, key_count(op)));
  default: return constant_input(op, 1);
  }
}

static void lower_step_input(Op *op) { out(op, 0, g_cast(step_input(op), attr_type(op, "to", DT_I64))); }

// [batch, n] with n along the cache's axis of tokens.
static Node *as_cache_indices(Node *places, const Node *cache, int axis) {
  REQUIRE(axis > 0, "the first axis of a cache is its batch");
  return g_move_axis(with_trailing_axes(places, cache->shape.rank), 1, axis);
}

// What a decoder that concatenates its cache expects to see: all keys of this step, or those before its new tokens.
static Node *left_padded_cache(Op *op, Node *cache, bool with_new_tokens) {
  int axis = length_axis(op, cache);
  Dim keys = node_dim(in(op, EXTENT), 0), count = with_new_tokens ? keys : dim_sub(keys, new_tokens(op));
  REQUIRE(dim_decide_le(dim_const(0), count) && dim_decide_le(keys, node_dim(cache, axis)),
          "the extent does not fit the cache");
  Node *places = left_padded_positions(op, keys), *indices[MAX_RANK] = {0};
  if (!places) return g_slice(cache, axis, dim_const(0), count, 1);
  indices[axis] = as_cache_indices(g_with_number(MAP_MAX, g_slice(places, 1, dim_const(0), count, 1), 0), cache, axis);
  Shape shape = cache->shape;
  shape.dims[axis] = count;
  return g_gather(cache, shape, graph_axes(op->graph, shape.rank), indices);
}

static void lower_past_of_cache(Op *op) { out(op, 0, left_padded_cache(op, in(op, CACHE), false)); }

// Takes the place of the Concat of a past and its new part.
static void lower_append_to_cache(Op *op) {
  Node *cache = in(op, CACHE), *part = in_ranked(op, NEW_PART, cache->shape.rank), *indices[MAX_RANK] = {0};
  int axis = length_axis(op, cache);
  require_indices_within(cache, axis, part);
  indices[axis] = as_cache_indices(g_add(column(op, STEP_PAST), counting(op, new_tokens(op))), cache, axis);
  cache = g_scatter(cache, part, graph_axes(op->graph, cache->shape.rank), indices, MAP_NONE);
  out(op, 0, left_padded_cache(op, cache, true));
  out(op, 1, cache);
}

// From [batch * tokens, ...] to [batch, tokens, ...].
static Node *by_sequences(Node *x, Dim batch) {
  REQUIRE(x->shape.rank > 0 && x->shape.rank < MAX_RANK, "a tensor of rank %d has no rows of tokens", x->shape.rank);
  return g_reshape(x, shape_spliced(&x->shape, 0, 1, SHAPE(batch, dim_div(node_dim(x, 0), batch))));
}

// Of [batch, tokens, width], or of the same with its first two axes joined.
static Node *last_position(Op *op, Node *x) {
  if (x->shape.rank == 2) x = by_sequences(x, node_dim(in_ranked(op, ROWS, 2), 0));
  return x->shape.rank == 3 ? g_slice(x, 1, dim_plus(node_dim(x, 1), -1), dim_const(1), 1) : x;
}

static void lower_last_position(Op *op) { out(op, 0, last_position(op, in(op, 0))); }

static void lower_split_sequences(Op *op) { out(op, 0, by_sequences(in(op, 0), node_dim(in_ranked(op, 1, 2), 0))); }

static void lower_join_sequences(Op *op) {
  Node *x = in(op, 0);
  int axis = checked_axis(attr_required_int(op, "axis"), x->shape.rank - 1);
  Shape joined = SHAPE(shape_product(&x->shape, axis, axis + 2));
  out(op, 0, g_reshape(x, shape_spliced(&x->shape, axis, axis + 2, joined)));
}

// What attention, and a decoder whose sequences lie end to end, must know of the ids [batch, tokens] and their mask.
static void lower_sequence_lengths(Op *op) {
  Node *ids = in_ranked(op, 0, 2), *mask = in_ranked(op, 1, 2);
  Dim batch = node_dim(ids, 0), tokens = node_dim(ids, 1), start = dim_mul(graph_axis(op->graph, 0), tokens);
  Node *lengths = drop_axes(g_reduce(MAP_ADD, mask, 1U << 1), 1U << 1);
  Node *results[] = {[LENGTHS_LAST_KEYS] = g_with_number(MAP_SUB, lengths, 1),
                     [LENGTHS_TOTAL] = g_dim(op->graph, node_dim(mask, 1)),
                     [LENGTHS_BOUNDS] = g_iota(op->graph, SHAPE(dim_plus(batch, 1)), start),
                     [LENGTHS_PAST] = g_sub(lengths, dim_as(op->graph, tokens, lengths->type)),
                     [LENGTHS_LAST_ROWS] = g_iota(op->graph, SHAPE(batch), dim_add(start, dim_plus(tokens, -1)))};
  for (int i = 0; i < COUNT_OF(results); i++) out(op, i, g_cast(results[i], DT_I32));
}

// A token that occurs several times is given the same value each time.
static Node *penalize_repetition(Op *op, Node *logits) {
  Node *places = g_binary(MAP_MIN, counting(op, node_dim(in(op, EXTENT), 0)), last_new_position(op));
  Node *seen = tokens_at(op, places), *old = take_along(logits, 1, seen);
  Node *penalty = real_column(op, STEP_REPETITION_PENALTY);
  Node *penalized = g_select(g_with_number(MAP_LT, old, 0), g_mul(old, penalty), g_div(old, penalty));
  return g_scatter(logits, penalized, graph_axes(op->graph, 2), (Node *[MAX_RANK]){[1] = seen}, MAP_NONE);
}

// [batch, 1, chunks, CHUNK], filled up with zeros. A GPU sums the chunks in parallel, however large the batch is.
static Node *in_vocabulary_chunks(Node *x) {
  enum { CHUNK = 2048 };
  Dim chunks = dim_ceil_div(node_dim(x, 1), dim_const(CHUNK));
  return g_reshape(with_length(x, 1, dim_times(chunks, CHUNK)),
                   SHAPE(node_dim(x, 0), dim_const(1), chunks, dim_const(CHUNK)));
}

// The least rank up to which a row's weights add up to its target, or the highest rank if none does. This is a radix
// selection: each pass over the vocabulary settles a digit, so nothing is sorted.
static Node *rank_reaching(Op *op, Node *ranks, Node *weights, Node *target) {
  int64_t digit_bits = attr_required_int(op, "digit_bits");
  REQUIRE(digit_bits > 0 && digit_bits <= 8 && RANK_BITS % digit_bits == 0, "'digit_bits' is not valid");
  Node *digits = g_with_number(MAP_ADD, counting(op, dim_const((1 << digit_bits) - 1)), 1);
  Node *found = number_like(ranks, 0), *zero = number_like(weights, 0);
  ranks = in_vocabulary_chunks(ranks);
  weights = in_vocabulary_chunks(weights);
  for (int64_t shift = RANK_BITS - digit_bits; shift >= 0; shift -= digit_bits) {
    Node *bounds = g_add(found, g_with_number(MAP_SHL, digits, (double)shift));
    Node *below = g_select(g_binary(MAP_LT, ranks, with_trailing_axes(bounds, 4)), weights, zero);
    Node *sums = drop_axes(g_reduce(MAP_ADD, g_reduce(MAP_ADD, below, 1U << 3), 1U << 2), 1U << 2 | 1U << 3);
    Node *digit = g_reduce(MAP_ADD, g_cast(g_binary(MAP_LT, sums, target), DT_I32), 1U << 1);
    found = g_add(found, g_with_number(MAP_SHL, digit, (double)shift));
  }
  return found;
}

// Applies top-k, top-p and min-p in that order. `gaps` are log-probabilities below that of the most likely token.
static Node *truncated_weights(Op *op, Node *gaps) {
  Node *weights = g_unary(MAP_EXP, g_unary(MAP_NEG, gaps)), *zero = number_like(weights, 0);
  Node *scaled = g_with_number(MAP_MUL, gaps, (double)(1 << RANK_BITS) / LOG_RANGE);
  Node *ranks = g_with_number(MAP_MIN, g_cast(scaled, DT_I32), (1 << RANK_BITS) - 1);
  Node *ones = g_broadcast(number_like(weights, 1), weights->shape);
  Node *last = rank_reaching(op, ranks, ones, real_column(op, STEP_TOP_K));
  Node *mass = g_reduce(MAP_ADD, g_select(g_binary(MAP_LE, ranks, last), weights, zero), 1U << 1);
  last = g_binary(MAP_MIN, last, rank_reaching(op, ranks, weights, g_mul(mass, real_column(op, STEP_TOP_P))));
  Node *is_likely = g_binary(MAP_LE, real_column(op, STEP_MIN_P), weights);
  return g_select(g_binary(MAP_AND, g_binary(MAP_LE, ranks, last), is_likely), weights, zero);
}

// The token with the greatest score is the sample: dividing each weight by an exponential variate is the Gumbel-max
// trick without its outer logarithm.
static Node *sampling_scores(Op *op, Node *logits) {
  logits = penalize_repetition(op, logits);
  Node *inverse_temperature = real_column(op, STEP_INVERSE_TEMPERATURE);
  Node *gaps = g_mul(g_sub(g_reduce(MAP_MAX, logits, 1U << 1), logits), inverse_temperature);
  Node *fractions = keyed_fractions(counting(op, node_dim(logits, 1)), g_bitcast(column(op, STEP_RANDOM_KEY), DT_U32),
                                    g_bitcast(column(op, STEP_RANDOM_KEY + 1), DT_U32));
  Node *variates = g_unary(MAP_NEG, g_unary(MAP_LOG, g_with_number(MAP_MAX, fractions, 0x1p-25)));
  Node *scores = g_div(truncated_weights(op, gaps), g_with_number(MAP_MAX, variates, 0x1p-25));
  return g_select(g_with_number(MAP_EQ, inverse_temperature, 0), logits, scores);
}

static void lower_sample_token(Op *op) {
  Node *logits = last_position(op, in(op, LOGITS)), *rows = in_ranked(op, ROWS, 2);
  REQUIRE(logits->shape.rank == 2 || logits->shape.rank == 3, "the logits must have rank 2 or 3");
  logits = g_cast(g_reshape(logits, SHAPE(node_dim(rows, 0), node_dim(logits, -1))), DT_F32);
  bool is_greedy = dim_decide_eq(node_dim(rows, 1), dim_const(GREEDY_STEP_COLUMNS));
  Node *tokens = g_cast(arg_extreme(op, MAP_MAX, is_greedy ? logits : sampling_scores(op, logits), 1, false), DT_I32);
  out(op, 0, tokens);
  out(op, 1,
      g_scatter(in_ranked(op, HISTORY, 2), tokens, graph_axes(op->graph, 2),
                (Node *[MAX_RANK]){column(op, STEP_SLOT), column(op, STEP_TARGET)}, MAP_NONE));
}

const Operator generation_operators[] = {
    {"AppendToCache", INTERNAL_DOMAIN, 1, 1, lower_append_to_cache, 0,
     "~history rows extent cache new_part -> present new_cache : axis"},
    {"JoinSequences", INTERNAL_DOMAIN, 1, 1, lower_join_sequences, 0, "X -> Y : axis"},
    {"LastPosition", INTERNAL_DOMAIN, 1, 1, lower_last_position, 0, "X ~rows -> Y"},
    {"PastOfCache", INTERNAL_DOMAIN, 1, 1, lower_past_of_cache, 0, "~history rows extent cache -> past : axis"},
    {"SampleToken", INTERNAL_DOMAIN, 1, 1, lower_sample_token, 0,
     "history rows ~extent logits -> tokens new_history : ~digit_bits"},
    {"SequenceLengths", INTERNAL_DOMAIN, 1, 1, lower_sequence_lengths, 0,
     "ids mask -> last_keys total bounds past last_rows"},
    {"SplitSequences", INTERNAL_DOMAIN, 1, 1, lower_split_sequences, 0, "X ids -> Y"},
    {"StepInput", INTERNAL_DOMAIN, 1, 1, lower_step_input, 0,
     "~history rows extent ~growing_cache -> Y : ~axis ~pads_left ~rank role to"},
    {0},
};
