// The com.microsoft operators of optimised diffusion models, whose images have their channels last.
#include "onnx/lower/window.h"
#include "onnx/ops/parts.h"

static Node *channels_first(Node *x) { return g_move_axis(x, x->shape.rank - 1, 1); }
static Node *channels_last(Node *x) { return g_move_axis(x, 1, x->shape.rank - 1); }

static Node *in_per_channel(Op *op, int index) { return along_axis(in_ranked(op, index, 1), 1, 4); }

// It is an image like the input, or has one value for each channel of each image, as [N, C] or [N, 1, 1, C].
static Node *in_skip(Op *op, bool has_channels_last, const Node *image) {
  Node *skip = in(op, 3);
  if (skip->shape.rank == 2) return with_trailing_axes(skip, 4);
  skip = in_ranked(op, 3, 4);
  return has_channels_last || !dim_decide_eq(node_dim(skip, 1), node_dim(image, 1)) ? channels_first(skip) : skip;
}

// The variant says whether a skip and a bias are added first.
static void lower_group_norm(Op *op) {
  bool has_channels_last = attr_int(op, "channels_last", 1);
  Node *given = in_ranked(op, 0, 4), *x = has_channels_last ? channels_first(given) : given;
  if (op->variant) {
    x = g_add(x, g_broadcast(in_skip(op, has_channels_last, x), x->shape));
    if (has_input(op, 4)) x = g_add(x, in_per_channel(op, 4));
    out(op, 1, has_channels_last ? channels_last(x) : x);
  }
  int64_t groups = attr_required_int(op, "groups"), channels = dim_specialize(node_dim(x, 1));
  REQUIRE(groups > 0 && channels % groups == 0, "%lld channels do not divide into %lld groups", (long long)channels,
          (long long)groups);
  Shape grouped = shape_spliced(&x->shape, 1, 2, SHAPE(dim_const(groups), dim_const(channels / groups)));
  Node *y = normalize(g_reshape(widened(x), grouped), axes_from(2, 5), attr_float(op, "epsilon", 1e-5F), true).value;
  Node *scale = in_per_channel(op, 1);
  y = scale_and_shift(g_reshape(y, x->shape), scale, in_per_channel(op, 2));
  if (attr_required_int(op, "activation")) y = activate("Swish", y, (Reals){0});
  out(op, 0, g_cast(has_channels_last ? channels_last(y) : y, x->type));
}

static void lower_nhwc_conv(Op *op) {
  Node *x = in(op, 0), *w = in_ranked(op, 1, x->shape.rank);
  REQUIRE(x->shape.rank >= 3, "the input must have a batch, a spatial axis and channels");
  x = channels_first(x);
  out(op, 0, channels_last(convolve(op, x, channels_first(w), in_optional(op, 2))));
}

static void lower_bias_add(Op *op) {
  Node *x = in(op, 0), *biased = g_add(x, in_ranked(op, 1, 1));
  out(op, 0, g_add(biased, in(op, 2)));
}

static void lower_bias_split_gelu(Op *op) {
  Node *x = in_ranked(op, 0, 3), *biased = g_add(x, in_ranked(op, 1, 1)), *left = equal_part(biased, 2, 0, 2);
  out(op, 0, g_mul(left, gelu(equal_part(biased, 2, 1, 2), false)));
}

#define GROUP_NORM_ATTRIBUTES "activation=0|1 channels_last=0|1 epsilon groups"

const Operator diffusion_operators[] = {
    {"BiasAdd", MICROSOFT_DOMAIN, 1, 1, lower_bias_add, 0, "X bias skip -> Y"},
    {"BiasSplitGelu", MICROSOFT_DOMAIN, 1, 1, lower_bias_split_gelu, 0, "X bias -> Y"},
    {"GroupNorm", MICROSOFT_DOMAIN, 1, 1, lower_group_norm, false, "X gamma beta -> Y : " GROUP_NORM_ATTRIBUTES},
    {"NhwcConv", MICROSOFT_DOMAIN, 1, 1, lower_nhwc_conv, 0, "X W B -> Y : ceil_mode=0 group " WINDOW_ATTRIBUTES},
    {"SkipGroupNorm", MICROSOFT_DOMAIN, 1, 1, lower_group_norm, true,
     "X gamma beta skip bias -> Y S : " GROUP_NORM_ATTRIBUTES},
    {0},
};
