// The layers of language models that carry a state of fixed size in place of a KV cache.
#include "onnx/ops/linear_attention.h"

#include "graph/loop.h"
#include "onnx/lower/lowering.h"

enum { GATED_DELTA, LINEAR, GATED, DELTA };

static Node *in_wide_heads(Op *op, int index, int64_t heads) { return widened(split_heads(in(op, index), heads)); }

void require_update_rule(Op *op, int decay) {
  int rule = attr_choice(op, "update_rule");
  bool decays = rule == GATED || rule == GATED_DELTA, corrects = rule == DELTA || rule == GATED_DELTA;
  REQUIRE(has_input(op, decay) == decays && has_input(op, decay + 1) == corrects,
          "the inputs decay and beta do not suit the 'update_rule'");
}

Recurrence in_recurrence(Op *op, int64_t key_heads, int64_t value_heads, Node *past) {
  enum { DECAY = 4, RATE };
  require_update_rule(op, DECAY);
  int64_t query_heads = head_count(op, "q_num_heads"), heads = value_heads;
  Recurrence r = {0};
  r.q = shared_by_heads(in_wide_heads(op, 0, query_heads), dim_const(MAX(query_heads, heads)));
  r.k = shared_by_heads(in_wide_heads(op, 1, key_heads), dim_const(heads));
  r.v = in_wide_heads(op, 2, heads);
  if (has_input(op, DECAY)) r.decay = g_unary(MAP_EXP, in_wide_heads(op, DECAY, heads));
  if (has_input(op, RATE)) r.rate = in_wide_heads(op, RATE, dim_specialize(node_dim(in_ranked(op, RATE, 3), 2)));
  const Node *sequences[] = {r.k, r.v, r.decay, r.rate};
  for (int i = 0; i < COUNT_OF(sequences); i++)
    REQUIRE(!sequences[i] || dim_decide_eq(node_dim(sequences[i], 2), node_dim(r.q, 2)),
            "the inputs differ in their number of tokens");
  Shape shape = SHAPE(node_dim(r.q, 0), dim_const(heads), node_dim(r.k, 3), node_dim(r.v, 3));
  r.state = g_broadcast(past ? widened(past) : number_like(r.v, 0), shape);
  return r;
}

static Node *token(const LoopBuilder *loop, Node *x) { return insert_axis(loop_slice(loop, x, 2, false), 2); }

// Summed elementwise, so that the state stays float32 at every precision.
static Node *read_state(Node *state, Node *row) {
  return g_reduce(MAP_ADD, g_mul(state, swap_last_axes(row)), 1U << 2);
}

static Node *next_state(const Recurrence *r, const LoopBuilder *loop, Node *state) {
  Node *k = token(loop, r->k), *v = token(loop, r->v);
  if (r->decay) state = g_mul(state, swap_last_axes(token(loop, r->decay)));
  if (r->rate) v = g_mul(token(loop, r->rate), g_sub(v, read_state(state, k)));
  return g_add(state, g_mul(swap_last_axes(k), v));
}

Node *run_recurrence(Op *op, Recurrence *r, Node **states) {
  LoopBuilder *loop = loop_begin(op->graph, op->lowering->region, node_dim(r->q, 2));
  int carried = loop_carry(loop, r->state);
  Node *state = next_state(r, loop, loop_value(loop, carried));
  loop_update(loop, carried, state);
  Node *read = read_state(shared_by_heads(state, node_dim(r->q, 1)), token(loop, r->q));
  int reads = loop_stack(loop, drop_axes(read, 1U << 2), false), history = states ? loop_stack(loop, state, false) : -1;
  r->state = loop_result(loop, carried);
  if (states) *states = g_move_axis(loop_result(loop, history), 0, 1);
  Node *y = g_move_axis(loop_result(loop, reads), 0, 2);
  return g_with_number(MAP_MUL, y, score_scale(r->q, attr_float(op, "scale", 0)));
}

static void lower_linear_attention(Op *op) {
  int64_t key_heads = head_count(op, "kv_num_heads");
  int64_t value_heads = attr_int(op, "v_num_heads", 0) ? head_count(op, "v_num_heads") : key_heads;
  Recurrence r = in_recurrence(op, key_heads, value_heads, has_input(op, 3) ? in_ranked(op, 3, 4) : NULL);
  Node *states = NULL, *y = run_recurrence(op, &r, has_output(op, 2) ? &states : NULL);
  DType state_type = in(op, has_input(op, 3) ? 3 : 0)->type;
  out(op, 0, g_cast(merge_heads(y), in(op, 0)->type));
  out(op, 1, g_cast(r.state, state_type));
  if (states) out(op, 2, g_cast(states, state_type));
}

Node *causal_conv(Op *op, Node *x, Node *past, Node **joined) {
  Node *w = in_ranked(op, 1, 3);
  int64_t channels = dim_specialize(node_dim(x, 1)), dilation = attr_int(op, "dilation", 1);
  REQUIRE(dilation >= 1 && dilation <= INT32_MAX, "attribute 'dilation' cannot be %lld", (long long)dilation);
  REQUIRE(dim_decide_eq(node_dim(w, 0), dim_const(channels)) && channels >= 1 && channels <= INT32_MAX &&
              dim_decide_lt(dim_const(0), node_dim(w, 2)),
          "the weights %s do not fit the input %s", shape_string(op->arena, &w->shape),
          shape_string(op->arena, &x->shape));
  Dim length = node_dim(x, 2), history = dim_times(dim_plus(node_dim(w, 2), -1), dilation);
  REQUIRE(!past || dim_decide_eq(node_dim(past, 2), history), "the past state must hold %lld elements of each channel",
          (long long)dim_hint(history));
  *joined = past ? after_past(past, x) : g_pad(x, 2, history, dim_const(0), NULL);
  ConvWindow window = {.rank = 1, .groups = (int)channels, .stride = {1}, .dilation = {(int)dilation}};
  Node *rows = swap_last_axes(*joined), *y = g_conv(rows, swap_last_axes(w), window, &length);
  y = swap_last_axes(plus_optional(y, in_optional(op, 2)));
  return attr_choice(op, "activation") ? activate("Swish", y, (Reals){0}) : y;
}

static void lower_causal_conv_with_state(Op *op) {
  Node *x = in_ranked(op, 0, 3), *joined;
  out(op, 0, causal_conv(op, x, has_input(op, 3) ? in_ranked(op, 3, 3) : NULL, &joined));
  out(op, 1, g_slice(joined, 2, node_dim(x, 2), dim_sub(node_dim(joined, 2), node_dim(x, 2)), 1));
}

const Operator linear_attention_operators[] = {
    {"CausalConvWithState", "", 27, 29, lower_causal_conv_with_state, 0,
     "input weight bias past_state -> output present_state : activation=none|silu|swish dilation"},
    {"LinearAttention", "", 27, 29, lower_linear_attention, 0,
     "query key value past_state decay beta -> output present_state states : ~chunk_size kv_num_heads q_num_heads "
     "scale update_rule=gated_delta|linear|gated|delta v_num_heads"},
    {0},
};
