// The TMA tensor map of a matrix that each head has. Its axes are column, row, KV head and batch, and TMA fills what
// lies outside it with zeros.
#ifndef TERCEL_KERNELS_ATTENTION_HEAD_MAP_H
#define TERCEL_KERNELS_ATTENTION_HEAD_MAP_H

#include "kernels/attention/attention.h"

typedef struct HeadMap {
  int map;
  Dim group_size; // as in HeadStrides
  bool varies_by_head, varies_by_batch;
} HeadMap;

typedef struct HeadBox {
  int rows, columns, swizzle_bytes;
  bool keeps_float32; // even in tf32, whose rounding would turn the lowest float into minus infinity
} HeadBox;

// The matrix must have attention_head_strides.
HeadMap head_map_create(const AttentionKernel *a, const Matrix *matrix, Dim rows, Dim columns, HeadBox box);
// Starts to load the box at that row and column of the head in hand.
void head_map_load(const AttentionKernel *a, const HeadMap *map, Val row, Val column, Val shared_byte, Val barrier);

#endif
