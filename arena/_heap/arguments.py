"""Checks of the dtypes, shapes and sizes that callers give."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from arena._heap.errors import ArgumentError
from arena._heap.sources import DType, Shape

ShapeLike = SupportsIndex | Iterable[SupportsIndex]

_MAX_RANK = 64


def as_dtype(like: DTypeLike) -> DType:
    dtype = np.dtype(like)
    if dtype.hasobject:
        raise TypeError(f"a blob cannot hold Python objects, and dtype {dtype} does")
    if dtype.itemsize == 0 or dtype.subdtype:
        raise TypeError(f"a blob needs a dtype of single items with a fixed size, not {dtype}")
    return dtype


def as_shape(like: ShapeLike, dtype: DType) -> Shape:
    lengths = like if np.iterable(like) else (like,)
    shape = tuple(map(operator.index, lengths))
    if len(shape) > _MAX_RANK:
        raise ArgumentError(f"a blob has at most {_MAX_RANK} axes, not {len(shape)}")
    if any(length < 0 for length in shape):
        raise ArgumentError(f"shape {shape} has a negative length")
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise ArgumentError(f"shape {shape} of {dtype} is too large: its size in bytes overflows")
    return shape


def as_size(size: SupportsIndex | float | str) -> int:
    """Bytes, from a number or from text. `MiB` and `Mi` count in 1024s, `MB` and `M` in 1000s."""
    if isinstance(size, str):
        import bitmath

        # To bitmath, a small "b" on its own means bits.
        text = size.strip().lower().removesuffix("b")
        try:
            count = bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes
        except ValueError:
            raise ArgumentError(f"{size!r} is no size: write it like 256MiB or 1.5GB") from None
    else:
        count = size if isinstance(size, float) else operator.index(size)
    if not 0 <= count <= sys.maxsize:
        raise ArgumentError(f"{size!r} is no size: it must be from 0 to {sys.maxsize:,} bytes")
    return int(count)
