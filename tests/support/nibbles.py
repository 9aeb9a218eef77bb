"""MatMulNBits with 4 bits, and its result with and without int8 activations."""

import numpy as np

from tests.support.one_node import Weight, integers, microsoft, normal, positive


def nibble_product(rows, k, block, level, is_quantized):
    columns, blocks = 70, -(-k // block)
    codes, scales = integers(np.uint8, columns, blocks, block // 2), positive(columns, blocks, scale=0.01)
    zeros, x = integers(np.uint8, columns, blocks, below=16).astype(np.float32), normal(rows, k)
    weights = (np.stack([codes & 15, codes >> 4], -1).reshape(columns, blocks, block) - zeros[..., None]) * scales[
        ..., None
    ]
    parts = np.pad(x, [(0, 0), (0, blocks * block - k)]).reshape(rows, blocks, block)
    if is_quantized:
        peaks = np.abs(parts).max(2, keepdims=True)
        parts = np.rint(parts * (np.float32(127) / peaks)) * (peaks / np.float32(127))
    operands = x, Weight(codes), Weight(scales), Weight(zeros)
    call = microsoft("MatMulNBits", *operands, K=k, N=columns, bits=4, block_size=block, accuracy_level=level)
    return call, np.float32(np.einsum("mbk,nbk->mn", np.float64(parts), weights))
