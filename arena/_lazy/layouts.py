"""Recipes that change only the layout. Errors are NumPy's own, from arrays that hold no data."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arena._heap.arguments import ShapeLike, as_shape
from arena._heap.errors import BadIndexError
from arena._heap.native import Array
from arena._heap.sources import Handle, Shape, contiguous_strides
from arena._lazy.access import broadcast_strides
from arena._lazy.operations import LAYOUT, Lazy, lazy


def _strided(blob: Handle, shape: Shape, strides: Shape, offset: int = 0) -> Lazy:
    return lazy(shape, blob._dtype, LAYOUT, (offset, strides), (blob,))


def _dummy(blob: Handle) -> Array:
    """An array of the blob's shape, all of whose items are the same byte."""
    return np.ndarray(blob._shape, np.uint8, b"\0", strides=(0,) * len(blob._shape))


def transpose(blob: Handle, axes: tuple[Any, ...]) -> Lazy:
    shape = _dummy(blob).transpose(*axes).shape
    order = axes[0] if len(axes) == 1 else axes or None
    strides = contiguous_strides(blob._shape)
    if order is None:
        return _strided(blob, shape, strides[::-1])
    return _strided(blob, shape, tuple(strides[i] for i in normalize_axis_tuple(order, len(shape))))


def reshape(blob: Handle, lengths: tuple[Any, ...]) -> Lazy:
    shape = as_shape(_dummy(blob).reshape(*lengths).shape, blob._dtype)
    return _strided(blob, shape, contiguous_strides(shape))


def broadcast(blob: Handle, lengths: ShapeLike) -> Lazy:
    shape = as_shape(lengths, blob._dtype)
    if broadcast_shapes([blob._shape, shape]) != shape:
        raise ValueError(f"shape {blob._shape} cannot be broadcast to {shape}")
    return _strided(blob, shape, broadcast_strides(blob._shape, shape))


def _basic_index(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    raise TypeError(
        f"a blob takes integers, slices, None and ... as indices, not {type(item).__name__}. "
        "For anything else, index blob.numpy()."
    )


def index(blob: Handle, key: object) -> Lazy:
    items = [_basic_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    if ... not in items:
        items.append(...)
    try:
        shape = _dummy(blob)[tuple(items)].shape
    except (IndexError, OverflowError) as error:
        raise BadIndexError(str(error)) from None
    at, named = items.index(...), len(items) - 1 - items.count(None)
    items[at : at + 1] = [slice(None)] * (len(blob._shape) - named)

    offset, strides = 0, []
    axes = zip(blob._shape, contiguous_strides(blob._shape), strict=True)
    for item in items:
        length, stride = (1, 0) if item is None else next(axes)
        chosen = range(length)[slice(None) if item is None else item]
        if isinstance(chosen, range):
            strides.append(chosen.step * stride)
        offset += (chosen.start if isinstance(chosen, range) else chosen) * stride
    return _strided(blob, shape, tuple(strides), offset)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    # np.broadcast_shapes takes only 32 axes.
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if length != 1 and result[axis] not in (1, length):
                raise ValueError(
                    f"shapes {', '.join(map(str, shapes))} cannot be broadcast together"
                )
            result[axis] = result[axis] if length == 1 else length
    return tuple(result)
