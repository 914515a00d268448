"""Lazy recipes that put a matrix into the layout of arena's kernels: see docs/layouts.md.

Every matrix here is `[outputs, inputs]`. For one that lies the other way, pass its lazy `.T`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from arena import Blob
from arena._heap import native
from arena._heap.sources import DType, Recipe, source_of
from arena._lazy import narrowing
from arena._lazy.elementwise import CAST
from arena._lazy.operations import LAYOUT
from arena._lazy.panels import panels as into_panels

LAYOUT_VERSION = native.LAYOUT_VERSION
PANEL = native.PANEL
BLOCKS = (16, 32, 64, 128, 256)
BFLOAT16, FLOAT16, FLOAT32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))

# Gives the value of a tiny lazy blob, and may remember it.
Memo = Callable[[Blob], NDArray[Any]]


class Quantized(NamedTuple):
    codes: Blob  # uint8 [panels, words, width, 4]
    scales: Blob  # [panels, blocks, width]
    zero_points: Blob | None  # uint8 [panels, bytes, width]


def panels(matrix: Blob, dtype: DTypeLike | None = None) -> Blob:
    """From `[outputs, length]` to `[panels, length, width]`, and cast to `dtype`."""
    stored = matrix.dtype if dtype is None else np.dtype(dtype)
    if stored != matrix.dtype:
        matrix = matrix.astype(stored)
    # Casts between these types are the same on every CPU, and quicker as a part of the layout.
    recipe = source_of(matrix)
    if isinstance(recipe, Recipe) and recipe.operation is CAST:
        (operand,) = matrix.operands
        matrix = operand if {operand.dtype, stored} <= {BFLOAT16, FLOAT16, FLOAT32} else matrix
    return matrix._factory.declare(*into_panels(matrix, stored))


def quantized_panels(
    codes: Blob, scales: Blob, zero_points: Blob | None, scale_type: DTypeLike | None = None
) -> Quantized:
    """From the operands of MatMulNBits, whose bytes it only moves.

    `codes` are uint8 `[outputs, blocks, bytes]`. The others, flat or not, have as many items for
    each output: a scale for each block, and uint8 zero points that are packed as the codes are.
    """
    outputs, blocks, size = codes.shape
    words = panels(codes.reshape(outputs, blocks * size).view(np.uint32))
    if zero_points is not None:
        zero_points = panels(zero_points.reshape(outputs, zero_points.size // (outputs or 1)))
    return Quantized(
        words.reshape(*words.shape, 1).view(np.uint8),
        panels(scales.reshape(outputs, blocks), scale_type),
        zero_points,
    )


def narrowest_type(
    floats: Blob, memo: Memo = Blob.numpy, among: tuple[DType, ...] = (BFLOAT16, FLOAT16)
) -> DType:
    """The first type `among` these that holds every bit of the values, or else float32.

    It reads nothing if the recipe only widens such a type, and stops at the first values that
    settle the answer. A transpose or a reshape asks `memo` the same question as its operand.
    """
    whole = origin = floats
    while isinstance(recipe := source_of(origin), Recipe) and origin.dtype == FLOAT32:
        if recipe.operation is not LAYOUT and recipe.operation is not CAST:
            break
        (operand,) = origin.operands
        if whole is origin and recipe.operation is LAYOUT and _only_reorders(origin, recipe):
            whole = operand
        origin = operand
    if origin.dtype in among:
        return origin.dtype
    if floats.dtype != FLOAT32 or not floats.size:
        return FLOAT32
    for dtype in among:
        if memo(whole._factory.declare(*narrowing.fits_in(whole, dtype))):
            return dtype
    return FLOAT32


def _only_reorders(layout: Blob, recipe: Recipe) -> bool:
    _, strides = recipe.parameters
    repeats = any(n > 1 and not stride for n, stride in zip(layout.shape, strides, strict=True))
    return layout.size == layout.operands[0].size and not repeats
