"""Oracles for the transforms, which share no code with them."""

import numpy as np
from onnxruntime.capi import _pybind_state


def onnxruntime_quantized(rows, bits, block=32):
    """The codes and scales that onnxruntime's symmetric quantiser gives a weight [N, K]."""
    n, k = rows.shape
    blocks = -(-k // block)
    codes = np.zeros((n, blocks, block * bits // 8), np.uint8)
    scales, zero_points = np.zeros((n, blocks), rows.dtype), np.zeros((n, blocks), np.uint8)
    quantize = getattr(_pybind_state, f"quantize_matmul_{bits}bits")
    quantize(codes, np.ascontiguousarray(rows.T), scales, zero_points, block, n, k, True)
    return codes, scales


def rounded(rows, bits, block=32):
    """A weight [N, K] after quantising and back."""
    codes, scales = onnxruntime_quantized(rows, bits, block)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, block)
    values = (codes.astype("f4") - 2 ** (bits - 1)) * scales[..., None]
    return values.reshape(len(rows), -1)[:, : rows.shape[1]]
