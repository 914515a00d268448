"""The lazy operations that may make several blobs. If one fails, it leaves none of them."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from arena._heap.factory import Factory
from arena._heap.registry import H
from arena._heap.sources import Handle
from arena._lazy import elementwise, gather, joins, layouts, products, streaming


def _as_blob(factory: Factory[H], value: Any) -> H:
    is_blob = isinstance(value, Handle)
    blob: H = factory.own(value) if is_blob else factory.context.put(value)
    return blob


def _reshaped(factory: Factory[H], blob: H, *shape: int) -> H:
    return blob if blob._shape == shape else factory.declare(*layouts.reshape(blob, (shape,)))


def _broadcast(factory: Factory[H], blob: H, *shape: int) -> H:
    return blob if blob._shape == shape else factory.declare(*layouts.broadcast(blob, shape))


def concatenate(factory: Factory[H], values: Iterable[object], axis: SupportsIndex | None) -> H:
    with factory.all_or_nothing():
        parts = [_as_blob(factory, value) for value in values]
        if axis is None:
            parts = [_reshaped(factory, part, -1) for part in parts]
        dtypes = dict.fromkeys(part._dtype for part in parts)
        dtype = np.concatenate([np.empty(0, each) for each in dtypes]).dtype
        parts = [
            part if part._dtype == dtype else factory.declare(*elementwise.astype(part, dtype))
            for part in parts
        ]
        return factory.declare(
            *joins.concatenate(parts, 0 if axis is None else operator.index(axis))
        )


def take(factory: Factory[H], table: H, indices: Any, axis: SupportsIndex | None) -> H:
    if not isinstance(indices, Handle | np.ndarray):
        # NumPy makes floats of an empty list.
        indices = np.asarray(indices, None if np.size(indices) else np.int64)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers of up to 64 bits, not {indices.dtype}")
    with factory.all_or_nothing():
        if axis is None:
            table, axis = _reshaped(factory, table, -1), 0
        axis = normalize_axis_index(operator.index(axis), len(table._shape))
        chosen = _as_blob(factory, indices)
        for chunk in streaming.chunks(factory.heap, chosen):
            gather.check_indices(chunk.view(chosen._dtype), axis, table._shape[axis])
        return factory.declare(*gather.take(table, chosen, axis))


def matmul(factory: Factory[H], first: object, second: object) -> H:
    with factory.all_or_nothing():
        left, right = _as_blob(factory, first), _as_blob(factory, second)
        dtype = products.result_dtype(left._dtype, right._dtype)
        batch, inner = products.check(left._shape, right._shape), left._shape[-1]
        # A vector is a matrix of one row on the left or one column on the right.
        rows, columns = left._shape[-2:-1], right._shape[1:][-1:]
        left = _broadcast(factory, left, *batch, *(rows or (1,)), inner)
        right = right if columns else _reshaped(factory, right, inner, 1)
        right = _broadcast(factory, right, *batch, *right._shape[-2:])
        result = factory.declare(*products.product(left, right, dtype))
        return _reshaped(factory, result, *batch, *rows, *columns)
