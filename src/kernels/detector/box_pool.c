// RoiAlign. A thread takes a few adjacent channels of one bin, and loops over as many samples as its box has.
#include <math.h>

#include "kernels/core/element.h"
#include "kernels/core/gen.h"

enum { THREADS = 256, CHANNELS = 4 };

// A bin's samples along one axis of the image.
typedef struct BinAxis {
  Val size, start, length, count; // the image's size is an integer, and the rest are floats
  Val first, taken;               // the samples that are visited: a float and an integer
} BinAxis;

// The two pixels on either side of a sample.
typedef struct Taps {
  Val at[2], weight[2], is_near;
} Taps;

static Val real(KirBuilder *k, double value) { return k_real(k, KIR_F32, value); }
static Val to_real(KirBuilder *k, Val x) { return k_convert(k, KIR_CONVERT, KIR_F32, x); }
static Val to_integer(KirBuilder *k, Val x) { return k_convert(k, KIR_CONVERT, KIR_I32, x); }

static Val clamp(KirBuilder *k, Val x, Val low, Val high) {
  return k_binary(k, KIR_MAX, k_binary(k, KIR_MIN, x, high), low);
}

static Val load_field(Gen *gen, Val box, int field) {
  Val index = k_plus(gen->k, k_times(gen->k, box, BOX_FIELDS), field);
  return element_load(gen->k, DT_F32, gen_element(gen, gen->step->detector.inputs[1], index), 0);
}

// An index that is out of range is reported, and reads the first image.
static Val checked_image(Gen *gen, Val field, Val images) {
  KirBuilder *k = gen->k;
  Val image = to_integer(k, field), number = gen_launch_number(gen);
  image = k_select(k, k_with(k, KIR_LT, image, 0), k_add(k, image, images), image);
  Val is_valid = k_binary(k, KIR_ULT, image, images);
  k_store(k, gen_launch_word(gen, LAUNCH_STATUS, k_int(k, 0)), 4, &number, k_unary(k, KIR_NOT, is_valid));
  return k_select(k, is_valid, image, k_int(k, 0));
}

// Many samples lie half a pixel to a pixel apart. Only a window of those around the image is visited, since the others
// are zero, so that no box can take long.
static BinAxis load_axis(Gen *gen, Val box, Val bin, int axis) {
  KirBuilder *k = gen->k;
  BinAxis b = {.size = gen_size(gen, node_dim(gen->step->detector.node->inputs[0], 1 + axis))};
  Val corner = load_field(gen, box, BOX_START + axis);
  b.length = load_field(gen, box, BOX_BIN_SIZE + axis);
  b.count = load_field(gen, box, BOX_SAMPLES + axis);
  b.start = k_add(k, corner, k_mul(k, to_real(k, bin), b.length));
  Val most = to_real(k, k_plus(k, k_times(k, b.size, 2), BOX_DENSE_SAMPLES));
  Val before = k_binary(k, KIR_DIV, k_mul(k, k_sub(k, real(k, -2), b.start), b.count), b.length);
  b.first = clamp(k, k_unary(k, KIR_FLOOR, before), real(k, 0), k_sub(k, b.count, most));
  b.taken = to_integer(k, k_binary(k, KIR_MIN, k_binary(k, KIR_MAX, b.count, real(k, 0)), most));
  return b;
}

// Opens the loop over the samples.
static Taps for_samples(KirBuilder *k, const BinAxis *b) {
  Val number = k_add(k, b->first, to_real(k, k_for(k, k_int(k, 0), b->taken, k_int(k, 1))));
  Val at = k_add(k, b->start, k_binary(k, KIR_DIV, k_mul(k, k_add(k, number, real(k, 0.5)), b->length), b->count));
  Val last = k_plus(k, b->size, -1), inside = clamp(k, at, real(k, 0), to_real(k, last));
  Val low = k_binary(k, KIR_MIN, to_integer(k, inside), last), fraction = k_sub(k, inside, to_real(k, low));
  return (Taps){{low, k_binary(k, KIR_MIN, k_plus(k, low, 1), last)},
                {k_sub(k, real(k, 1), fraction), fraction},
                k_both(k, k_binary(k, KIR_LE, real(k, -1), at), k_binary(k, KIR_LE, at, to_real(k, b->size)))};
}

void generate_box_pool(Gen *gen) {
  const Node *node = gen->step->detector.node, *images = node->inputs[0];
  const Buffer *pixels = gen->step->detector.inputs[0];
  Dim channels = node_dim(node, 3);
  int width = dim_is_const(channels) && channels.constant % CHANNELS == 0 ? CHANNELS : 1;
  Dim extents[] = {node_dim(node, 0), node_dim(node, 1), node_dim(node, 2), dim_div(channels, dim_const(width))};
  Dim threads = dim_mul(shape_product(&node->shape, 0, 3), extents[3]);
  KirBuilder *k = gen_begin(gen, "box_pool", THREADS);
  gen_grid(gen, dim_ceil_div(threads, dim_const(THREADS)), dim_const(1), dim_const(1));
  Val thread = k_add(k, k_times(k, k_group(k, 0), THREADS), k_thread(k)), at[4];
  gen_unflatten(gen, thread, 4, extents, at);
  gen_await_inputs(gen);
  k_if(k, k_binary(k, KIR_ULT, thread, gen_size(gen, threads)));
  Val field = load_field(gen, at[0], BOX_IMAGE), is_real = k_binary(k, KIR_NE, field, real(k, -INFINITY));
  // Padding is skipped, but for the first box, so that what reads the result never finds it wholly unwritten.
  k_if(k, k_binary(k, KIR_OR, is_real, k_with(k, KIR_EQ, at[0], 0)));
  BinAxis y = load_axis(gen, at[0], at[1], 0), x = load_axis(gen, at[0], at[2], 1);
  Val image = checked_image(gen, k_select(k, is_real, field, real(k, 0)), gen_size(gen, node_dim(images, 0)));
  bool takes_max = node->op == MAP_MAX;
  Var totals = k_variables(k, KIR_F32, width);
  for (int c = 0; c < width; c++) k_set(k, totals + c, real(k, takes_max ? -INFINITY : 0));
  Taps rows = for_samples(k, &y), columns = for_samples(k, &x);
  Val is_near = k_both(k, rows.is_near, columns.is_near), words[4];
  for (int tap = 0; tap < 4; tap++) {
    Val pixel = k_add(k, k_mul(k, k_add(k, k_mul(k, image, y.size), rows.at[tap / 2]), x.size), columns.at[tap % 2]);
    Val index = k_add(k, k_mul(k, pixel, gen_size(gen, channels)), k_times(k, at[3], width));
    words[tap] = elements_load(k, pixels->type, gen_element(gen, pixels, index), width, is_near);
  }
  for (int c = 0; c < width; c++) {
    Val total = k_get(k, totals + c);
    for (int tap = 0; tap < 4; tap++) {
      Val weight = k_mul(k, rows.weight[tap / 2], columns.weight[tap % 2]);
      Val value = element_unpack(k, pixels->type, words[tap], c);
      total = takes_max ? k_binary(k, KIR_NAN_MAX, total, k_mul(k, weight, value)) : k_fma(k, weight, value, total);
    }
    k_set(k, totals + c, total);
  }
  k_end(k);
  k_end(k);
  Val has_samples = k_with(k, KIR_NE, k_binary(k, KIR_MIN, y.taken, x.taken), 0), results[CHANNELS];
  for (int c = 0; c < width; c++) {
    Val total = k_get(k, totals + c);
    if (!takes_max) total = k_binary(k, KIR_DIV, total, k_mul(k, y.count, x.count));
    results[c] = k_select(k, has_samples, total, real(k, 0));
  }
  elements_store(k, DT_F32, gen_element_to_write(gen, gen->step->detector.result, k_times(k, thread, width)), width,
                 results, 0);
  k_end(k);
  k_end(k);
}
