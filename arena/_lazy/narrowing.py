"""Tells whether a type of 16 bits holds every float32 of a tensor."""

import itertools

import numpy as np

from arena._heap.native import Array
from arena._heap.sources import DType, Handle, Shape
from arena._lazy.access import tile_shape, tiles
from arena._lazy.elementwise import cast
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Boxed, Lazy, lazy
from arena._lazy.program import Node

_FIRST_LOOK = 256
_HALF = np.dtype(np.float16)


def fits_in(floats: Handle, dtype: DType) -> Lazy:
    """A bool, for bfloat16 or float16. A NaN fits neither, since a cast may change its bits."""
    return lazy((), np.dtype(np.bool_), _FITS, (dtype == _HALF,), (floats,))


def _fits_in_bfloat16(_: Workspace, values: Array) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32)) & 0xFFFF and not np.isnan(values.max())


def _fits_in_float16(workspace: Workspace, values: Array) -> bool:
    cast(values, halves := workspace.buffer("halves", values.shape, _HALF))
    cast(halves, widened := workspace.buffer("widened", values.shape, values.dtype))
    return np.array_equal(widened, values)


def _check(workspace: Workspace, node: Node, _: Shape, out: Array) -> None:
    (floats,), (is_half,) = node.operands, node.parameters
    fits, origin = _fits_in_float16 if is_half else _fits_in_bfloat16, (0,) * len(floats.shape)
    tile = tile_shape(floats.shape, workspace.capacity(floats.dtype), floats.favoured_axes)
    first_look = origin, tile_shape(floats.shape, _FIRST_LOOK)
    boxes = itertools.chain([first_look], tiles(origin, floats.shape, tile))
    out[...] = all(fits(workspace, workspace.read("floats", floats, *box).ravel()) for box in boxes)


_FITS = Boxed("fits_in", kernel=_check, favoured=lambda _: set())
