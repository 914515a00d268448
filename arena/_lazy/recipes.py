"""Makes the recipe of a lazy operation. Errors are NumPy's own, from arrays that hold no data."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from arena._heap.arguments import ShapeLike, as_dtype, as_shape
from arena._heap.errors import BadIndexError, BadScalarError
from arena._heap.native import Array
from arena._heap.sources import (
    DType,
    Elementwise,
    Handle,
    Shape,
    Strided,
    contiguous_strides,
    depth_of,
)
from arena._lazy.access import broadcast_strides

Kernel = Callable[..., object]


class Recipe(NamedTuple):
    shape: Shape
    dtype: DType
    source: Strided | Elementwise


class Operation(NamedTuple):
    """An elementwise recipe whose shape and dtype are checked, but which has no operands yet."""

    shape: Shape
    dtype: DType
    kernel: Kernel

    def of(self, arguments: Sequence[object]) -> Recipe:
        depth = 1 + max(depth_of(blob) for blob in arguments if isinstance(blob, Handle))
        return Recipe(self.shape, self.dtype, Elementwise(self.kernel, tuple(arguments), depth))


def _strided(blob: Handle, shape: Shape, strides: Shape, offset: int = 0) -> Recipe:
    return Recipe(shape, blob._dtype, Strided(blob, offset, strides, depth_of(blob)))


def _dummy(blob: Handle) -> Array:
    """An array of the blob's shape, all of whose items are the same byte."""
    return np.ndarray(blob._shape, np.uint8, b"\0", strides=(0,) * len(blob._shape))


def transpose(blob: Handle, axes: tuple[Any, ...]) -> Recipe:
    shape = _dummy(blob).transpose(*axes).shape
    order = axes[0] if len(axes) == 1 else axes or None
    strides = contiguous_strides(blob._shape)
    if order is None:
        return _strided(blob, shape, strides[::-1])
    return _strided(blob, shape, tuple(strides[i] for i in normalize_axis_tuple(order, len(shape))))


def reshape(blob: Handle, lengths: tuple[Any, ...]) -> Recipe:
    shape = as_shape(_dummy(blob).reshape(*lengths).shape, blob._dtype)
    return _strided(blob, shape, contiguous_strides(shape))


def broadcast(blob: Handle, lengths: ShapeLike) -> Recipe:
    shape = as_shape(lengths, blob._dtype)
    if _broadcast_shapes([blob._shape, shape]) != shape:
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


def index(blob: Handle, key: object) -> Recipe:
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


def convert(source: Array, *, out: Array) -> None:
    """The kernel of `astype`."""
    np.copyto(out, source, casting="unsafe")


def astype(blob: Handle, like: DTypeLike) -> Recipe:
    dtype = as_dtype(np.empty(0, blob._dtype).astype(like).dtype)
    if dtype == blob._dtype:
        return _strided(blob, blob._shape, contiguous_strides(blob._shape))
    return Operation(as_shape(blob._shape, dtype), dtype, convert).of([blob])


def _broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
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


def _copy_result(function: Kernel, which: int | None, *arguments: object, out: Array) -> None:
    result: Any = function(*arguments)
    out[...] = result if which is None else result[which]


def elementwise(function: Kernel, arguments: Sequence[object], **options: Any) -> list[Operation]:
    """One operation for each result of `function`, whose arguments are blobs, arrays or scalars."""
    shapes, empties = [], list(arguments)
    for position, argument in enumerate(arguments):
        if isinstance(argument, Handle):
            shape, dtype = argument._shape, argument._dtype
        elif isinstance(argument, np.ndarray):
            shape, dtype = argument.shape, as_dtype(argument.dtype)
        else:
            continue
        shapes.append(shape)
        empties[position] = np.empty(0, dtype)
    shape = _broadcast_shapes(shapes)

    kernel = functools.partial(function, **options) if options else function
    try:
        results: Any = kernel(*empties)
    except OverflowError as error:
        raise BadScalarError(str(error)) from None
    if isinstance(results, tuple):
        kernels = [functools.partial(_copy_result, kernel, which) for which in range(len(results))]
    else:
        writes_out = isinstance(function, np.ufunc)
        kernels = [kernel if writes_out else functools.partial(_copy_result, kernel, None)]  # type: ignore[list-item]
        results = (results,)
    dtypes = [as_dtype(result.dtype) for result in results]
    return [
        Operation(as_shape(shape, dtype), dtype, each)
        for dtype, each in zip(dtypes, kernels, strict=True)
    ]
