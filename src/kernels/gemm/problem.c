// Describes a matmul or conv, and finds its tiles.
#include "kernels/gemm/conv_halo.h"
#include "kernels/primitives/coopmat.h"

enum { MAX_BAND = 16 };

// Reading weights bounds a product of few rows, and only a kernel made for few reads them at full speed. So an open
// count is worth a variant for each of these ranges.
static void bound_rows(Product *product) {
  static const int LIMITS[] = {1, 16, 64};
  product->most_rows = dim_high(product->rows);
  product->typical_rows = typical_size(product->rows);
  bool streams = dim_hint(product->rows) <= FRAGMENT_ROWS && product_streams_weights(product);
  if (dim_is_const(product->rows) || !(streams || product->step->gemm.b.quant.interleave)) return;
  for (int i = 0; i < COUNT_OF(LIMITS) && product->most_rows > LIMITS[i]; i++)
    if (dim_decide_le(product->rows, dim_const(LIMITS[i]))) product->most_rows = product->typical_rows = LIMITS[i];
}

void generate_product(Gen *gen) {
  const Step *step = gen->step;
  const Axis *axes = step->body.axes;
  const Buffer *left = step->kind == STEP_CONV ? step->gemm.image.buffer : step->gemm.a.buffer;
  Product product = {gen, step, axes[0].extent, axes[1].extent, axes[2].extent, step->gemm.k, .type = left->type};
  product.unit = VECTOR_BYTES / dtype_size(product.type);
  product.slab_depth = SLAB_BYTES / dtype_size(product.type);
  product.uses_matrices = target_uses_matrices(gen->target, gen->plan->precision, product.type);
  product.b_is_transposed = !dim_is(step->gemm.b.row_stride, 1);
  if (thin_loop_suits(&product)) {
    generate_thin(&product);
    return;
  }
  bound_rows(&product);
  bool is_cooperative = product.type == DT_F16 && gen->target->subgroup_matrix.rows;
  product.tiling = is_cooperative ? matrix_tiling_choose(&product) : tiling_choose(&product);
  switch (product.tiling.loop) {
  case LOOP_STAGED: generate_staged(&product); break;
  case LOOP_PATCH: generate_patch(&product); break;
  case LOOP_WARPGROUP: generate_warpgroup(&product); break;
  case LOOP_SUBGROUPS: generate_subgroup_loop(&product); break;
  case LOOP_GROUP: generate_group_loop(&product); break;
  }
}

// A tensor map cannot carry on from the channels of one window position to those of the next.
Dim product_slabs(const Product *product, MainLoop loop) {
  const Step *step = product->step;
  Dim slab = dim_const(product->slab_depth);
  if (loop != LOOP_WARPGROUP || step->kind != STEP_CONV) return dim_ceil_div(product->depth, slab);
  return dim_times(dim_ceil_div(step->gemm.image.channels, slab),
                   (int64_t)step->gemm.window_height * step->gemm.window_width);
}

static Dim tiles_down(const Product *product) { return dim_ceil_div(product->rows, dim_const(product->tiling.rows)); }
static Dim tiles_across(const Product *product) {
  return dim_ceil_div(product->columns, dim_const(product->tiling.columns));
}

Dim product_tile_count(const Product *product) {
  return dim_mul(product->batch, dim_mul(tiles_down(product), tiles_across(product)));
}

// Tiles go down a band of rows before they go across, so that those in flight share both operands in the cache.
Tile product_tile(const Product *product, Val number) {
  KirBuilder *k = product->gen->k;
  Dim down = tiles_down(product);
  int band = MAX_BAND / 2;
  if (dim_is_const(down) && down.constant <= MAX_BAND) band = (int)down.constant;
  while (!dim_proves_multiple(down, band)) band /= 2;
  Dim extents[] = {product->batch, dim_div(down, dim_const(band)), tiles_across(product), dim_const(band)};
  Val at[4] = {k_int(k, 0), k_int(k, 0), k_int(k, 0), k_int(k, 0)};
  int first = 0;
  while (first < 3 && dim_is(extents[first], 1)) first++;
  gen_unflatten(product->gen, number, 4 - first, extents + first, at + first);
  return (Tile){at[0], k_times(k, k_add(k, k_times(k, at[1], band), at[3]), product->tiling.rows),
                k_times(k, at[2], product->tiling.columns)};
}

Val product_offset(const Product *product, const Tile *tile, Dim offset) {
  return gen_dim(product->gen, scope_with(product->gen, NULL, product->step->body.axes[0].variable, tile->batch),
                 offset);
}

KirBuilder *product_begin(const Product *product, int threads) {
  const Tiling *tiling = &product->tiling;
  static const char *const LOOPS[] = {
      [LOOP_WARPGROUP] = "wgmma", [LOOP_SUBGROUPS] = "khr", [LOOP_GROUP] = "nv2_tensors", [LOOP_PATCH] = "patch"};
  const char *loop = tiling->loop != LOOP_STAGED ? LOOPS[tiling->loop] : product->uses_matrices ? "mma" : "fma";
  if (tiling->loop == LOOP_SUBGROUPS && tiling->team) loop = "nv2";
  Text name = {.arena = product->gen->arena};
  text_printf(&name, "%s_%s_%dx%d_w%d_s%d", step_kind_name(product->step->kind), loop, tiling->rows, tiling->columns,
              MAX(tiling->down * tiling->across, tiling->team), tiling->stages);
  if (product->step->gemm.b.quant.bits) text_printf(&name, "_%dbit", product->step->gemm.b.quant.bits);
  if (tiling->steps) text_printf(&name, "_k%d", tiling->steps);
  if (tiling->slices > 1) text_printf(&name, "_slices%d", tiling->slices);
  if (dtype_is_byte(product->type)) text_printf(&name, "_int8");
  if (tiling->split > 1) text_printf(&name, "_split%d", tiling->split);
  if (tiling->paired) text_printf(&name, "_paired");
  if (tiling->persistent) text_printf(&name, tiling->alternates ? "_alternating" : "_persistent");
  return gen_begin(product->gen, text_string(&name), threads);
}

void product_prefetch_weights(const Product *product, const Tile *tile, Val first_slab, int slabs, int threads) {
  Gen *gen = product->gen;
  KirBuilder *k = gen->k;
  const Matrix *b = &product->step->gemm.b;
  if (slabs <= 0 || b->buffer->kind != BUFFER_WEIGHT || product->b_is_transposed || b->quant.bits) return;
  Val line = k_for(k, k_thread(k), k_int(k, (int64_t)slabs * product->tiling.columns), k_int(k, threads));
  Val column = k_add(k, tile->column, k_over(k, line, slabs));
  Val depth = k_times(k, k_add(k, first_slab, k_modulo(k, line, slabs)), product->slab_depth);
  Val inside = gen_below(gen, column, product->columns, product->tiling.columns);
  inside = k_both(k, inside, gen_below(gen, depth, product->depth, 0));
  Val start = product_offset(product, tile, b->offset);
  Val index = k_add(k, k_add(k, start, k_mul(k, column, gen_size(gen, b->column_stride))), depth);
  k_prefetch(k, gen_element(gen, b->buffer, index), inside);
  k_end(k);
}
