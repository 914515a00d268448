"""Tells whether 16 bits hold every float32 of a tensor."""

import numpy as np

from arena._heap.native import Array
from arena._heap.sources import Handle, Shape
from arena._lazy.access import tile_shape, tiles
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Boxed, Lazy, lazy
from arena._lazy.program import Node

_FIRST_LOOK = 256


def fits_in_halves(floats: Handle) -> Lazy:
    """Two bools: for bfloat16, and for float16. A NaN fits neither, since casts change its bits."""
    return lazy((2,), np.dtype(np.bool_), _FITS, (), (floats,))


def _fits(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    (floats,) = node.operands
    origin, as_bfloat, as_half = (0,) * len(floats.shape), True, True
    tile = tile_shape(floats.shape, workspace.capacity(floats.dtype), floats.favoured_axes)
    for box in (
        (origin, tile_shape(floats.shape, _FIRST_LOOK)),
        *tiles(origin, floats.shape, tile),
    ):
        values = workspace.read("floats", floats, *box).reshape(-1)
        bits = int(np.bitwise_or.reduce(values.view(np.uint32)))
        as_bfloat = as_bfloat and not bits & 0xFFFF and not np.isnan(values.max())
        as_half = as_half and not bits & 0x1FFF and (values.astype(np.float16) == values).all()
        if not (as_bfloat or as_half):
            break
    out[...] = (as_bfloat, as_half)[start[0] : start[0] + out.size]


_FITS = Boxed("fits_in_halves", kernel=_fits, favoured=lambda _: set())
