// Losses and optimisers.
#include "onnx/lower/compose.h"

typedef enum LossReduction { REDUCTION_MEAN, REDUCTION_SUM, REDUCTION_NONE } LossReduction;
typedef enum OptimizerKind { ADAGRAD, ADAM, MOMENTUM } OptimizerKind;

static Node *total(Node *x) { return g_reshape(g_reduce(MAP_ADD, x, axes_from(0, x->shape.rank)), (Shape){0}); }

static Node *likelihood_loss(Op *op, Node *log_probabilities) {
  Shape shape = log_probabilities->shape;
  shape.dims[1] = dim_const(1);
  Node *labels = g_cast(g_reshape(in_ranked(op, 1, shape.rank - 1), shape), DT_I64);
  Node *is_ignored = g_number(op->graph, DT_BOOL, 0), *zero = number_like(log_probabilities, 0);
  if (has_attribute(op, "ignore_index")) {
    Scalar ignored = {.integer = attr_int(op, "ignore_index", 0)};
    is_ignored = g_binary(MAP_EQ, labels, g_literal(op->graph, DT_I64, (Shape){0}, ignored));
  }
  labels = g_select(is_ignored, number_like(labels, 0), labels);
  Node *weights = has_input(op, 2) ? take(widened(in_ranked(op, 2, 1)), 0, labels) : number_like(zero, 1);
  Node *losses = g_mul(g_unary(MAP_NEG, take_along(log_probabilities, 1, labels)), weights);
  losses = g_select(is_ignored, zero, losses);

  LossReduction reduction = (LossReduction)attr_choice(op, "reduction");
  if (reduction == REDUCTION_NONE) return drop_axes(losses, 1U << 1);
  Node *sum = total(losses);
  return reduction == REDUCTION_SUM ? sum : g_div(sum, total(g_broadcast(g_select(is_ignored, zero, weights), shape)));
}

// The variant says whether the scores still need a softmax.
static void lower_loss(Op *op) {
  Node *scores = in(op, 0);
  REQUIRE(scores->shape.rank >= 2, "the scores %s have no axis of classes", shape_string(op->arena, &scores->shape));
  Node *log_probabilities = op->variant ? log_softmax(widened(scores), 1) : widened(scores);
  out(op, 0, g_cast(likelihood_loss(op, log_probabilities), scores->type));
  out(op, 1, g_cast(log_probabilities, scores->type));
}

// One optimised tensor. A rule replaces `x` and the accumulators.
typedef struct Update {
  Node *rate, *count; // of the updates so far
  Node *x, *gradient, *accumulators[2];
} Update;

static Node *scaled(Node *x, double factor) { return g_with_number(MAP_MUL, x, factor); }

static Node *running_mean(Node *old, Node *value, double decay) {
  Node *kept = scaled(old, decay);
  return g_add(kept, scaled(value, 1 - decay));
}

static Node *divided_by_root(const Op *op, Node *x, Node *squares) {
  return g_div(x, g_with_number(MAP_ADD, g_unary(MAP_SQRT, squares), attr_float(op, "epsilon", 1e-6)));
}

static void update_adagrad(const Op *op, Update *u) {
  Node *rate = g_div(u->rate, g_with_number(MAP_ADD, scaled(u->count, attr_float(op, "decay_factor", 0)), 1));
  u->accumulators[0] = g_add(u->accumulators[0], g_mul(u->gradient, u->gradient));
  u->x = g_sub(u->x, g_mul(rate, divided_by_root(op, u->gradient, u->accumulators[0])));
}

static Node *bias_of_mean(Node *count, double decay) {
  Node *one = number_like(count, 1);
  Node *bias = g_sub(one, g_binary(MAP_POW, number_like(count, decay), count));
  return g_select(g_with_number(MAP_LE, count, 0), one, bias);
}

static void update_adam(const Op *op, Update *u) {
  double alpha = attr_float(op, "alpha", 0.9), beta = attr_float(op, "beta", 0.999);
  u->accumulators[0] = running_mean(u->accumulators[0], u->gradient, alpha);
  u->accumulators[1] = running_mean(u->accumulators[1], g_mul(u->gradient, u->gradient), beta);
  Node *rate = g_mul(u->rate, g_unary(MAP_SQRT, bias_of_mean(u->count, beta)));
  rate = g_div(rate, bias_of_mean(u->count, alpha));
  u->x = g_sub(u->x, g_mul(rate, divided_by_root(op, u->accumulators[0], u->accumulators[1])));
  u->x = scaled(u->x, 1 - attr_float(op, "norm_coefficient_post", 0));
}

static void update_momentum(const Op *op, Update *u) {
  double alpha = attr_float(op, "alpha", 0);
  Node *damped = scaled(u->gradient, attr_float(op, "beta", 1));
  Node *push = g_select(g_with_number(MAP_LE, u->count, 0), u->gradient, damped);
  Node *step = u->accumulators[0] = g_add(scaled(u->accumulators[0], alpha), push);
  if (attr_choice(op, "mode")) step = g_add(u->gradient, scaled(step, alpha));
  u->x = g_sub(u->x, g_mul(u->rate, step));
}

// After the rate and the count come all tensors, then all gradients, then each kind of accumulator.
static void lower_optimizer(Op *op) {
  static void (*const RULES[])(const Op *, Update *) = {
      [ADAGRAD] = update_adagrad, [ADAM] = update_adam, [MOMENTUM] = update_momentum};
  int accumulators = op->variant == ADAM ? 2 : 1, lists = 2 + accumulators, count = (op->node->input_count - 2) / lists;
  REQUIRE(count > 0 && op->node->input_count == 2 + count * lists, "each optimised tensor needs %d inputs", lists);
  for (int i = 0; i < count; i++) {
    Update update = {.x = in(op, 2 + i)};
    update.rate = g_cast(in(op, 0), update.x->type);
    update.count = g_cast(in(op, 1), update.x->type);
    update.gradient = g_add(in(op, 2 + count + i), scaled(update.x, attr_float(op, "norm_coefficient", 0)));
    for (int a = 0; a < accumulators; a++) update.accumulators[a] = in(op, 2 + (2 + a) * count + i);
    RULES[op->variant](op, &update);
    out(op, i, update.x);
    for (int a = 0; a < accumulators; a++) out(op, (1 + a) * count + i, update.accumulators[a]);
  }
}

const Operator training_operators[] = {
    {"NegativeLogLikelihoodLoss", "", 12, 22, lower_loss, false,
     "input target weight -> loss : ignore_index reduction=mean|sum|none"},
    {"SoftmaxCrossEntropyLoss", "", 12, 13, lower_loss, true,
     "scores labels weights -> output log_prob : ignore_index reduction=mean|sum|none"},
    {"Adagrad", TRAINING_DOMAIN, 1, 1, lower_optimizer, ADAGRAD,
     "R T inputs* -> outputs* : decay_factor epsilon norm_coefficient"},
    {"Adam", TRAINING_DOMAIN, 1, 1, lower_optimizer, ADAM,
     "R T inputs* -> outputs* : alpha beta epsilon norm_coefficient norm_coefficient_post"},
    {"Momentum", TRAINING_DOMAIN, 1, 1, lower_optimizer, MOMENTUM,
     "R T inputs* -> outputs* : alpha beta mode=standard|nesterov norm_coefficient"},
    {0},
};
