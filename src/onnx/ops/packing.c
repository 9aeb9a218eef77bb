// Pack and Unpack. Groups of codes become numbers in some radix, and those numbers a stream of bits.
#include "onnx/lower/narrow.h"
#include "onnx/ops/parts.h"

enum { MAX_RADIX = 256, MAX_GROUP_SIZE = 62 };

typedef struct Grouping {
  int64_t radix, size;
  int bits;           // of a group's number
  Node *place_values; // [size], of an unsigned type that holds a group's number
} Grouping;

static Grouping read_grouping(Op *op) {
  Grouping grouping = {.size = 1};
  if (has_attribute(op, "bits")) {
    int64_t bits = attr_int(op, "bits", 0);
    REQUIRE(bits >= 1 && bits <= 8, "attribute 'bits' must be from 1 to 8, not %lld", (long long)bits);
    REQUIRE(!has_attribute(op, "radix") && !has_attribute(op, "group_size"),
            "attribute 'bits' excludes 'radix' and 'group_size'");
    grouping.radix = (int64_t)1 << bits;
  } else {
    grouping.radix = attr_required_int(op, "radix");
    grouping.size = attr_required_int(op, "group_size");
    REQUIRE(grouping.radix >= 2 && grouping.radix <= MAX_RADIX && grouping.size >= 1,
            "attribute 'radix' must be from 2 to %d, and 'group_size' positive", MAX_RADIX);
  }
  int64_t place_values[MAX_GROUP_SIZE], limit = 1;
  for (int64_t i = 0; i < grouping.size; i++) {
    REQUIRE(limit <= INT64_MAX / grouping.radix, "a group of %lld codes in radix %lld does not fit int64",
            (long long)grouping.size, (long long)grouping.radix);
    place_values[i] = limit;
    limit *= grouping.radix;
  }
  while ((limit - 1) >> grouping.bits) grouping.bits++;
  Node *table = g_constant_copy(op->graph, DT_I64, SHAPE(dim_const(grouping.size)), place_values);
  grouping.place_values = g_cast(table, grouping.bits <= 32 ? DT_U32 : DT_U64);
  return grouping;
}

static Dim word_count(const Grouping *grouping, Dim groups, DType word) {
  REQUIRE(word == DT_U8 || word == DT_U32, "the words must be uint8 or uint32, not %s", dtype_name(word));
  return dim_ceil_div(dim_times(groups, grouping->bits), dim_const(dtype_bits(word)));
}

static void lower_pack(Op *op) {
  Node *x = in(op, 0);
  REQUIRE(x->type == DT_U8, "the codes must be uint8, not %s", dtype_name(x->type));
  int last = x->shape.rank - 1, axis = checked_axis(attr_int(op, "axis", -1), x->shape.rank);
  Grouping grouping = read_grouping(op);
  DType word = attr_type(op, "output_type", DT_U8);
  Dim groups = dim_ceil_div(node_dim(x, axis), dim_const(grouping.size)), words = word_count(&grouping, groups, word);
  x = with_length(g_move_axis(x, axis, last), last, dim_times(groups, grouping.size));
  x = g_reshape(x, shape_spliced(&x->shape, last, last + 1, SHAPE(groups, dim_const(grouping.size))));
  Node *terms = g_mul(g_cast(x, grouping.place_values->type), grouping.place_values);
  Node *numbers = drop_axes(g_reduce(MAP_ADD, terms, 2U << last), 2U << last);
  out(op, 0, g_move_axis(g_cast(regroup_bits(numbers, grouping.bits, dtype_bits(word), words), word), last, axis));
}

static void lower_unpack(Op *op) {
  Node *x = in(op, 0);
  int last = x->shape.rank - 1, axis = checked_axis(attr_int(op, "axis", -1), x->shape.rank);
  Grouping grouping = read_grouping(op);
  Dim count = in_dim(op, 1), groups = dim_ceil_div(count, dim_const(grouping.size));
  REQUIRE(
      dim_decide_le(dim_const(0), count) && dim_decide_eq(node_dim(x, axis), word_count(&grouping, groups, x->type)),
      "axis %d of %s does not hold %lld codes", axis, shape_string(op->arena, &x->shape), (long long)dim_hint(count));
  Node *numbers = regroup_bits(g_move_axis(x, axis, last), dtype_bits(x->type), grouping.bits, groups);
  Node *digits = g_div(insert_axis(numbers, last + 1), grouping.place_values);
  digits = g_cast(g_with_number(MAP_REM, digits, (double)grouping.radix), DT_U8);
  digits = g_reshape(digits, shape_spliced(&digits->shape, last, last + 2, SHAPE(dim_times(groups, grouping.size))));
  out(op, 0, g_move_axis(with_length(digits, last, count), last, axis));
}

const Operator packing_operators[] = {
    {"Pack", "", 29, 29, lower_pack, 0, "X -> Y : axis bits group_size output_type radix"},
    {"Unpack", "", 29, 29, lower_unpack, 0, "X count -> Y : axis bits group_size radix"},
    {0},
};
