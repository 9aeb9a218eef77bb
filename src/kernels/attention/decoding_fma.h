// The two products of decoding attention on FMA, for a target without fragments. S and O keep the layout of WarpTile.
//
// Few queries would leave most quads of a warp idle, so quad g works for query g % rows, on slice g / rows of the
// columns of K and of the keys of V. O thus holds partial sums until decoding_fma_finish.
#ifndef TERCEL_KERNELS_ATTENTION_DECODING_FMA_H
#define TERCEL_KERNELS_ATTENTION_DECODING_FMA_H

#include "kernels/attention/warp_tile.h"

// `queries`, `keys` and `values` are the shared bytes at which 16 rows start.
void decoding_fma_multiply_qk(const WarpTile *tile, Val queries, Val keys);
void decoding_fma_multiply_pv(const WarpTile *tile, Val values, const Val *rescales); // O = O * rescale + P V
void decoding_fma_finish(const WarpTile *tile, Val stage);

#endif
