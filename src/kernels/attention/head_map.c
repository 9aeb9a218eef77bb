// Declares the tensor map of Q, K, V or a bias, and loads its boxes.
#include "kernels/attention/head_map.h"

HeadMap head_map_create(const AttentionKernel *a, const Matrix *matrix, Dim rows, Dim columns, HeadBox box) {
  HeadStrides strides;
  CHECK(attention_head_strides(a, matrix, &strides));
  HeadMap map = {.group_size = strides.group_size,
                 .varies_by_head = !dim_is(strides.head_stride, 0),
                 .varies_by_batch = !dim_is(strides.batch_stride, 0)};
  int size = dtype_size(matrix->buffer->type);
  Dim row_bytes = dim_times(matrix->row_stride, size), one = dim_const(1);
  LaunchMap launch = {.sizes = {columns, rows,
                                map.varies_by_head ? dim_ceil_div(a->desc->heads, strides.group_size) : one,
                                map.varies_by_batch ? a->desc->batch : one},
                      .stride_bytes = {[1] = row_bytes,
                                       map.varies_by_head ? dim_times(strides.head_stride, size) : row_bytes,
                                       map.varies_by_batch ? dim_times(strides.batch_stride, size) : row_bytes}};
  KirTensorMap code = {.rank = 4, .box = {box.columns, box.rows, 1, 1}, .swizzle_bytes = box.swizzle_bytes};
  map.map = gen_tensor_map(a->gen, matrix->buffer, strides.offset, code, launch);
  if (box.keeps_float32 && matrix->buffer->type == DT_F32) kir_kernel(a->k)->maps.items[map.map].type = DT_I32;
  return map;
}

void head_map_load(const AttentionKernel *a, const HeadMap *map, Val row, Val column, Val shared_byte, Val barrier) {
  KirBuilder *k = a->k;
  Val head = k_int(k, 0), batch = map->varies_by_batch ? a->batch : k_int(k, 0);
  if (map->varies_by_head) head = k_binary(k, KIR_UDIV, a->head, gen_size(a->gen, map->group_size));
  k_tma_load(
      k,
      (TmaLoad){.map = map->map, .tile = shared_byte, .barrier = barrier, .coordinates = {column, row, head, batch}});
}
