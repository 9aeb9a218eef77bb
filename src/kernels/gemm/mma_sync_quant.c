#include "kernels/gemm/mma_sync_quant.h"

static const Quantization *quant_of(const Product *product) { return &product->step->gemm.b.quant; }
static int piece_depth(const Product *product) { return QUANT_VECTOR_BITS / quant_of(product)->bits; }
static int slab_pieces(const Product *product) { return product->slab_depth / piece_depth(product); }
static int slab_blocks(const Product *product) {
  return (int)ceil_div(product->slab_depth, quant_of(product)->block_size);
}

// Table 0 holds the scales, and table 1 the zeros.
static int table_start(const Product *product, int columns, int table) {
  return columns * (slab_pieces(product) * VECTOR_BYTES + table * slab_blocks(product) * dtype_size(product->type));
}

int packed_slab_bytes(const Product *product, int columns) {
  return (int)round_up(table_start(product, columns, quant_of(product)->zero_points ? 2 : 1), SLAB_BYTES);
}

static Val is_inside(const Product *product, bool may_overrun, Val column, Val depth) {
  Val mask = gen_below(product->gen, column, product->columns, product->tiling.columns);
  return k_both(product->gen->k, mask, may_overrun ? gen_below(product->gen, depth, product->depth, 0) : 0);
}

// Deals out `count` copies: returns this thread's of the round that starts at `first`, and whether there is one.
static Val copy_number(KirBuilder *k, int first, int count, Val *exists) {
  Val number = k_plus(k, k_thread(k), first);
  *exists = first + kir_kernel(k)->threads > count ? k_with(k, KIR_LT, number, count) : 0;
  return number;
}

void packed_slab_copy(const Product *product, Copies *copies, const Tile *tile, int run, Val slab, bool may_overrun,
                      Val to) {
  Gen *gen = product->gen;
  KirBuilder *k = gen->k;
  const Matrix *b = &product->step->gemm.b;
  int columns = product->tiling.columns, pieces = slab_pieces(product), threads = kir_kernel(k)->threads;
  Val first_depth = k_times(k, slab, product->slab_depth), exists;
  for (int first = 0; first < columns * pieces; first += threads) {
    Val number = copy_number(k, first, columns * pieces, &exists);
    Val row = k_over(k, number, pieces), piece = k_modulo(k, number, pieces);
    Val column = k_add(k, tile->column, staged_column(k, row, run));
    Val index = k_add(k, k_mul(k, column, gen_size(gen, b->column_stride)), k_times(k, piece, VECTOR_BYTES / 4));
    index = k_add(k, index, k_times(k, slab, pieces * VECTOR_BYTES / 4));
    Val byte = k_times(k, k_add(k, k_times(k, piece, columns), row), VECTOR_BYTES);
    copies_add_if(
        copies, exists, k_add(k, to, byte), gen_element(gen, b->buffer, index),
        is_inside(product, may_overrun, column, k_add(k, first_depth, k_times(k, piece, piece_depth(product)))));
  }
  int across = columns / product->unit, count = slab_blocks(product) * across;
  for (int first = 0; first < count; first += threads) {
    Val number = copy_number(k, first, count, &exists);
    Val column = k_add(k, tile->column, k_times(k, k_modulo(k, number, across), product->unit));
    Val depth = k_add(k, first_depth, k_times(k, k_over(k, number, across), b->quant.block_size));
    Val index = block_scale_index(k, &b->quant, column, depth), byte = k_add(k, to, k_times(k, number, VECTOR_BYTES));
    for (int table = 0; table < (b->quant.zero_points ? 2 : 1); table++)
      copies_add_if(copies, exists, k_plus(k, byte, table_start(product, columns, table)),
                    gen_element(gen, table ? b->quant.zero_points : b->quant.scales, index),
                    is_inside(product, may_overrun, column, depth));
  }
}

static void read_words(PackedSlab *slab) {
  const Product *product = slab->sums->product;
  KirBuilder *k = product->gen->k;
  int count = MIN(slab->sums->across, 4);
  Val row = k_add(k, slab->column, k_modulo(k, k_thread(k), (int64_t)count * FRAGMENT_COLUMNS));
  Val byte = k_add(k, k_add(k, slab->start, k_times(k, row, VECTOR_BYTES)),
                   k_times(k, slab->piece, (int64_t)product->tiling.columns * VECTOR_BYTES));
  for (int first = 0; first < slab->sums->across; first += count) {
    Val rows = k_plus(k, byte, (int64_t)first * FRAGMENT_COLUMNS * VECTOR_BYTES);
    Val words = kir_emit(k, KIR_LOAD_MATRIX, KIR_I32, count, OPERANDS(rows), IMMEDIATES(count, 0));
    for (int i = 0; i < count; i++) slab->words[first + i] = words + i;
  }
}

static void read_scales(PackedSlab *slab) {
  const Product *product = slab->sums->product;
  KirBuilder *k = product->gen->k;
  int columns = product->tiling.columns, size = dtype_size(product->type), run = slab->sums->run;
  Val column = k_add(k, slab->column, staged_column(k, k_over(k, k_modulo(k, k_thread(k), SUBGROUP), 4), run));
  Val byte =
      k_add(k, k_add(k, slab->start, k_times(k, column, size)), k_times(k, slab->block, (int64_t)columns * size));
  for (int i = 0; i < slab->sums->across; i++) {
    int further = (i / (run / 2) * 4 * run + i % (run / 2) * 2) * size;
    slab->scales[i].scales =
        k_load(k, k_shared_at(k_plus(k, byte, table_start(product, columns, 0) + further)), size, 0);
    if (quant_of(product)->zero_points)
      slab->scales[i].zeros =
          k_load(k, k_shared_at(k_plus(k, byte, table_start(product, columns, 1) + further)), size, 0);
  }
}

void packed_slab_unpack(PackedSlab *slab, Val step, Val *operands) {
  const Product *product = slab->sums->product;
  const Quantization *quant = quant_of(product);
  KirBuilder *k = product->gen->k;
  int step_depth = 2 * product->unit, piece_steps = piece_depth(product) / step_depth;
  Val piece = k_over(k, step, piece_steps);
  Val block = slab_blocks(product) > 1 ? k_over(k, step, quant->block_size / step_depth) : k_int(k, 0);
  bool is_new_piece = piece != slab->piece, is_new_block = block != slab->block;
  slab->piece = piece;
  slab->block = block;
  if (is_new_piece) read_words(slab);
  if (is_new_block) read_scales(slab);
  Val shift = k_times(k, k_modulo(k, step, piece_steps), quant_shift(quant->bits, 2 * quant->interleave));
  for (int i = 0; i < 2 * slab->sums->across; i++) {
    Val word = k_binary(k, KIR_USHR, slab->words[i / 2], shift);
    operands[i] = fragments_rounded(k, product->type, unpack_operand(k, quant, word, slab->scales[i / 2], i % 2));
  }
}
