// The com.microsoft operators of hybrid language models: linear attention, short convolutions and their gates.
#include "onnx/ops/linear_attention.h"
#include "onnx/ops/ragged.h"

enum { MAX_STATE_WINDOW = 8 };

static Node *sigmoid(Node *x) { return activate("Sigmoid", x, (Reals){0}); }

static void lower_gated_add(Op *op) { out(op, 0, g_add(in(op, 0), g_mul(in(op, 1), in(op, 2)))); }

static void lower_gated_rms_norm(Op *op) {
  enum { SIGMOID = 2 };
  Node *x = in(op, 0), *scale = in_ranked(op, 1, 1), *gate = widened(g_broadcast(in(op, 2), x->shape));
  int last = checked_axis(-1, x->shape.rank);
  Dim size = node_dim(scale, 0);
  REQUIRE(dim_decide_lt(dim_const(0), size), "the scale is empty");
  Shape heads = shape_spliced(&x->shape, last, last + 1, SHAPE(dim_div(node_dim(x, last), size), size));
  Node *unit = normalize(g_reshape(widened(x), heads), 2U << last, attr_float(op, "epsilon", 1e-5F), false).value;
  gate = activate(attr_choice(op, "activation") == SIGMOID ? "Sigmoid" : "Swish", gate, (Reals){0});
  out(op, 0, g_cast(g_mul(g_reshape(scale_and_shift(unit, scale, NULL), x->shape), gate), x->type));
}

static Node *log_decay(Node *x, Node *bias, Node *scale) { return g_mul(softplus(g_add(widened(x), bias)), scale); }

static void lower_linear_attention_gate(Op *op) {
  Node *a = in(op, 0);
  out(op, 0, g_cast(log_decay(a, in_ranked(op, 1, 1), in_ranked(op, 2, 1)), a->type));
  if (has_output(op, 1)) out(op, 1, sigmoid(in(op, 3)));
}

// The number of the last tokens whose states the present holds along a leading axis; 0 for just one, without that axis.
static int state_window(const Op *op) {
  int64_t window = attr_int(op, "state_window", 0);
  REQUIRE(window >= 0 && window <= MAX_STATE_WINDOW, "attribute 'state_window' cannot be %lld", (long long)window);
  return (int)window;
}

static Node *in_newest_state(Op *op, int rank) {
  if (!has_input(op, 3)) return NULL;
  int window = state_window(op);
  Node *past = in_ranked(op, 3, rank + (window > 0));
  return window ? pick(past, 0, window - 1) : past;
}

static Dim tokens_in_window(Dim tokens, int window) {
  return dim_decide_le(dim_const(window), tokens) ? dim_const(window) : tokens;
}

// Slots that no token of this run reaches are zeros.
static Node *filled_window(Node *states, int window) {
  return g_pad(states, 0, dim_sub(dim_const(window), node_dim(states, 0)), dim_const(0), NULL);
}

static Recurrence some_tokens(Recurrence r, Dim first, Dim count) {
  Node **sequences[] = {&r.q, &r.k, &r.v, &r.decay, &r.rate};
  for (int i = 0; i < COUNT_OF(sequences); i++)
    if (*sequences[i]) *sequences[i] = g_slice(*sequences[i], 2, first, count, 1);
  return r;
}

// Unlike in ONNX's operator, 'kv_num_heads' counts the heads of the state, and the keys may have fewer.
static void lower_linear_attention(Op *op) {
  Node *q = in_ranked(op, 0, 3), *past = in_newest_state(op, 4), *y, *present;
  int64_t key_size = MAX(dim_specialize(node_dim(q, 2)) / head_count(op, "q_num_heads"), 1);
  int64_t key_heads = MAX(dim_specialize(node_dim(in_ranked(op, 1, 3), 2)) / key_size, 1);
  Recurrence r = in_recurrence(op, key_heads, head_count(op, "kv_num_heads"), past);
  int window = state_window(op);
  if (window) {
    Dim kept = tokens_in_window(node_dim(q, 1), window), first = dim_sub(node_dim(q, 1), kept);
    Recurrence early = some_tokens(r, dim_const(0), first), late = some_tokens(r, first, kept);
    y = run_recurrence(op, &early, NULL);
    late.state = early.state;
    y = after_past(y, run_recurrence(op, &late, &present));
    present = filled_window(g_move_axis(present, 1, 0), window);
  } else {
    y = run_recurrence(op, &r, NULL);
    present = r.state;
  }
  out(op, 0, g_cast(merge_heads(y), q->type));
  out(op, 1, g_cast(present, past ? past->type : q->type));
}

// From [batch, length, channels...] to [batch, channels, length].
static Node *channels_first(Node *x) {
  return swap_last_axes(
      g_reshape(x, SHAPE(node_dim(x, 0), node_dim(x, 1), shape_product(&x->shape, 2, x->shape.rank))));
}

// The inverse, with the channel axes of `like`.
static Node *channels_last(Node *x, const Node *like) {
  Shape channels = shape_of(like->shape.rank - 2, like->shape.dims + 2);
  x = swap_last_axes(x);
  return g_reshape(x, shape_spliced(&x->shape, x->shape.rank - 1, x->shape.rank, channels));
}

static void lower_causal_conv_with_state(Op *op) {
  bool is_channels_last = attr_int(op, "channels_last", 0);
  Node *input = is_channels_last ? in(op, 0) : in_ranked(op, 0, 3), *joined;
  REQUIRE(input->shape.rank >= 3, "the input must have at least 3 axes, not %d", input->shape.rank);
  Node *x = is_channels_last ? channels_first(input) : input, *past = in_newest_state(op, input->shape.rank);
  Node *y = causal_conv(op, x, past && is_channels_last ? channels_first(past) : past, &joined);
  int window = state_window(op);
  Dim length = node_dim(x, 2), kept = window ? tokens_in_window(length, window) : dim_const(1);
  Shape axes = graph_axes(op->graph, 4);
  Dim oldest = dim_add(dim_plus(dim_sub(length, kept), 1), axes.dims[0]);
  Node *states = g_view(joined, SHAPE(kept, node_dim(x, 0), node_dim(x, 1), dim_sub(node_dim(joined, 2), length)),
                        SHAPE(axes.dims[1], axes.dims[2], dim_add(oldest, axes.dims[3])));
  states = window ? filled_window(states, window) : drop_axes(states, 1);
  out(op, 0, is_channels_last ? channels_last(y, input) : y);
  out(op, 1, is_channels_last ? channels_last(states, input) : states);
}

// The samples [..., channels] at positions of sequences. Negative positions lie in the past [batch, channels, length].
static Node *samples_at(Node *x, Node *past, const Ragged *ragged, Node *sequence, Node *position) {
  Node *history = g_dim(x->graph, node_dim(past, 2)), *start = take(flattened(ragged->starts), 0, sequence);
  Node *old_rows =
      g_reshape(swap_last_axes(past), SHAPE(dim_mul(node_dim(past, 0), node_dim(past, 2)), node_dim(x, 1)));
  Node *old_end = g_add(g_mul(g_with_number(MAP_ADD, sequence, 1), history), g_dim(x->graph, node_dim(x, 0)));
  Node *rows = g_add(g_select(g_with_number(MAP_LT, position, 0), old_end, start), position);
  return take(g_concat((Node *[]){x, old_rows}, 2, 0), 0, rows);
}

static void lower_varlen_causal_conv(Op *op) {
  Node *x = in_ranked(op, 0, 2), *w = pick(in_ranked(op, 1, 3), 1, 0), *past = in_ranked(op, 4, 3);
  Ragged ragged = in_ragged(op, 2, node_dim(x, 0));
  int64_t dilation = attr_int(op, "dilation", 1);
  Dim taps = node_dim(w, 1), history = dim_times(dim_plus(taps, -1), dilation), batch = node_dim(ragged.starts, 0);
  REQUIRE(dilation >= 1 && dim_decide_eq(node_dim(past, 2), history) && dim_decide_eq(node_dim(past, 0), batch),
          "the state %s does not suit the batch, the weights and the dilation", shape_string(op->arena, &past->shape));
  Node *reach = g_dim(op->graph, history);
  Node *offsets = g_sub(g_with_number(MAP_MUL, positions(op->graph, taps, 1, 2), (double)dilation), reach);
  Node *windows =
      samples_at(x, past, &ragged, insert_axis(ragged.sequence, 1), g_add(insert_axis(ragged.position, 1), offsets));
  Node *y = g_reduce(MAP_ADD, g_mul(widened(windows), widened(swap_last_axes(w))), 1U << 1);
  y = plus_optional(drop_axes(y, 1U << 1), in_optional(op, 3));
  out(op, 0, g_cast(attr_choice(op, "activation") ? activate("Swish", y, (Reals){0}) : y, x->type));
  Node *newest = g_add(g_sub(ragged.lengths, reach), positions(op->graph, history, 1, 2));
  out(op, 1, swap_last_axes(samples_at(x, past, &ragged, positions(op->graph, batch, 0, 2), newest)));
}

enum { DELTA_BOUNDS = 3, DELTA_DECAY, DELTA_RATE, DELTA_STATE, DELTA_A_LOG, DELTA_BIAS };

// The token axes of the query: 1 for [tokens], or 2 for [batch, length].
static int token_axes(Op *op) {
  int axes = in(op, 0)->shape.rank - (has_input(op, 1) ? 2 : 1);
  REQUIRE(axes == 1 || (axes == 2 && !has_input(op, DELTA_BOUNDS)), "the query %s has the wrong rank",
          shape_string(op->arena, &in(op, 0)->shape));
  return axes;
}

// An input as float32 [tokens, heads, size], where a missing axis has size 1.
static Node *in_tokens(Op *op, int index) {
  Node *x = in(op, index);
  int axes = token_axes(op);
  REQUIRE(x->shape.rank > axes && x->shape.rank <= axes + 2, "input %d has the wrong rank", index);
  Shape shape = shape_spliced(&x->shape, 0, axes, SHAPE(shape_product(&in(op, 0)->shape, 0, axes)));
  return widened(with_trailing_axes(g_reshape(x, shape), 3));
}

static Node *unit_length(Node *x) {
  return g_div(x, g_unary(MAP_SQRT, g_with_number(MAP_ADD, g_reduce(MAP_ADD, g_mul(x, x), 1U << 2), 1e-12)));
}

// The sequences are [tokens, heads, size], and the state is not set.
static Recurrence in_delta_tokens(Op *op) {
  Recurrence r = {.q = in_tokens(op, 0)};
  if (has_input(op, 1) || has_input(op, 2)) {
    r.k = in_tokens(op, 1);
    r.v = in_tokens(op, 2);
  } else {
    const Dim *state = in_ranked(op, DELTA_STATE, 4)->shape.dims;
    Dim tokens = node_dim(r.q, 0), values = dim_mul(state[1], state[2]), rest = dim_sub(node_dim(r.q, 1), values);
    int64_t size = dim_specialize(state[3]), width = dim_specialize(rest);
    REQUIRE(size > 0 && width > 0 && width % (2 * size) == 0, "the packed query does not suit the state");
    r.v = g_reshape(g_slice(r.q, 1, rest, values, 1), SHAPE(tokens, state[1], state[2]));
    Node *both = g_reshape(with_length(r.q, 1, rest), SHAPE(tokens, dim_const(width / size), dim_const(size)));
    r.q = equal_part(both, 1, 0, 2);
    r.k = equal_part(both, 1, 1, 2);
  }
  if (attr_int(op, "qk_l2_norm", 0)) {
    r.q = unit_length(r.q);
    r.k = unit_length(r.k);
  }
  require_update_rule(op, DELTA_DECAY);
  if (has_input(op, DELTA_DECAY)) {
    r.decay = in_tokens(op, DELTA_DECAY);
    if (attr_choice(op, "gate_activation"))
      r.decay = log_decay(r.decay, insert_axis(in_ranked(op, DELTA_BIAS, 1), 1),
                          g_unary(MAP_NEG, g_unary(MAP_EXP, insert_axis(in_ranked(op, DELTA_A_LOG, 1), 1))));
    r.decay = g_unary(MAP_EXP, r.decay);
  }
  if (has_input(op, DELTA_RATE)) r.rate = in_tokens(op, DELTA_RATE);
  if (r.rate && attr_choice(op, "beta_activation")) r.rate = sigmoid(r.rate);
  return r;
}

// A ragged batch is padded with tokens that leave the state as it is.
static void lower_gated_delta_net(Op *op) {
  Recurrence r = in_delta_tokens(op);
  Node *query = in(op, 0), *past = has_input(op, DELTA_STATE) ? in_ranked(op, DELTA_STATE, 4) : NULL, *places = NULL;
  Dim tokens = node_dim(r.q, 0), heads = node_dim(r.v, 1), value_size = node_dim(r.v, 2);
  Ragged ragged = {0};
  Shape batch = shape_of(2, query->shape.dims);
  if (has_input(op, DELTA_BOUNDS)) {
    ragged = in_ragged(op, DELTA_BOUNDS, tokens);
    places = padded_positions(op, &ragged);
  } else if (token_axes(op) == 1) {
    REQUIRE(past && dim_decide_lt(dim_const(0), node_dim(past, 0)),
            "without cu_seqlens, the state must give the batch");
    batch = SHAPE(node_dim(past, 0), dim_div(tokens, node_dim(past, 0)));
  }
  Node **sequences[] = {&r.q, &r.k, &r.v, &r.decay, &r.rate};
  for (int i = 0; i < COUNT_OF(sequences); i++) {
    Node *x = *sequences[i];
    if (!x) continue;
    x = places ? ragged_pad(&ragged, x, places) : g_reshape(x, shape_spliced(&x->shape, 0, 1, batch));
    if (places)
      x = g_select(with_trailing_axes(g_binary(MAP_LT, places, ragged.lengths), 4), x,
                   number_like(x, sequences[i] == &r.decay));
    *sequences[i] = shared_by_heads(g_move_axis(x, 2, 1), heads);
  }
  r.state = g_broadcast(past ? widened(swap_last_axes(past)) : number_like(r.v, 0),
                        SHAPE(node_dim(r.q, 0), heads, node_dim(r.k, 3), value_size));
  Node *y = g_move_axis(run_recurrence(op, &r, NULL), 1, 2);
  Shape shape = shape_spliced(&query->shape, token_axes(op), query->shape.rank, SHAPE(heads, value_size));
  out(op, 0, g_cast(g_reshape(places ? ragged_pack(&ragged, y) : y, shape), query->type));
  out(op, 1, swap_last_axes(r.state));
}

const Operator hybrid_operators[] = {
    {"CausalConvWithState", MICROSOFT_DOMAIN, 1, 1, lower_causal_conv_with_state, 0,
     "input weight bias past_state -> output present_state : activation=none|silu|swish channels_last dilation ndim=1 "
     "state_window"},
    {"GatedAdd", MICROSOFT_DOMAIN, 1, 1, lower_gated_add, 0, "X Y gate -> output"},
    {"GatedDeltaNet", MICROSOFT_DOMAIN, 1, 1, lower_gated_delta_net, 0,
     "query key value cu_seqlens decay beta initial_state ~a_log ~dt_bias !capture_count ~state_update_active -> "
     "output final_state !state_update : ~beta_activation=none|sigmoid ~chunk_size ~gate_activation=none|qwen "
     "qk_l2_norm scale state_update_capacity=0 update_rule=gated_delta|linear|gated|delta"},
    {"GatedRMSNorm", MICROSOFT_DOMAIN, 1, 1, lower_gated_rms_norm, 0,
     "X scale gate -> Y : activation=silu|swish|sigmoid epsilon"},
    {"LinearAttention", MICROSOFT_DOMAIN, 1, 1, lower_linear_attention, 0,
     "query key value past_state decay beta -> output present_state : ~chunk_size kv_num_heads q_num_heads scale "
     "state_window update_rule=gated_delta|linear|gated|delta"},
    {"LinearAttentionGate", MICROSOFT_DOMAIN, 1, 1, lower_linear_attention_gate, 0,
     "a dt_bias decay_scale ~b -> decay beta"},
    {"VarlenCausalConvWithState", MICROSOFT_DOMAIN, 1, 1, lower_varlen_causal_conv, 0,
     "input weight cumulative_sequence_length bias initial_state !capture_count -> output final_state !state_update : "
     "activation=none|silu|swish dilation state_update_capacity=0"},
    {0},
};
