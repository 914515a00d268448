"""Linear and cubic `Resize`, with which vision models fit their table of positions to an image.

Each axis is a product with a small matrix. Every other form of the operator is for the libraries.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from arena._graph.data import Array, Data
from arena.onnx._fold.layout import ints

_LONGEST_AXIS = 512


def resize(
    x: Data,
    roi: Data = None,
    scales: Data = None,
    sizes: Data = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: Any = None,  # These two belong to modes that are not computed here.
    nearest_mode: Any = None,
) -> Data:
    """A kernel, called as those of `layout` are. It takes only arrays."""
    is_plain = not (antialias or exclude_outside) and keep_aspect_ratio_policy == "stretch"
    if not (is_plain and mode in ("linear", "cubic") and isinstance(x, np.ndarray)):
        return NotImplemented
    if sizes is None or (scales is not None and scales.size) or x.dtype != np.float32:
        return NotImplemented
    lengths = zip(x.shape, ints(sizes), strict=True)
    changes = [(new / old, axis, old, new) for axis, (old, new) in enumerate(lengths) if old != new]
    if any(min(old, new) < 2 or max(old, new) > _LONGEST_AXIS for _, _, old, new in changes):
        return NotImplemented
    if not np.isfinite(x).all():  # A weight of zero would spread an infinity along its axis.
        return NotImplemented
    for _, axis, old, new in sorted(changes):  # What shrinks goes first.
        places = _places(coordinate_transformation_mode, old, new)
        if places is None:
            return NotImplemented
        weights = _weights(places, old, cubic_coeff_a if mode == "cubic" else None)
        # Many small products, since one large one leaves BLAS's threads spinning for long.
        x = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, axis, -1)) @ weights.T, -1, axis)
    return x


def _places(mode: str, old: int, new: int) -> Array | None:
    """Where each new element lies among the old ones."""
    steps = np.arange(new, dtype=np.float64)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (steps + 0.5) * old / new - 0.5
    if mode == "align_corners":
        return steps * (old - 1) / (new - 1)
    return steps * old / new if mode == "asymmetric" else None


def _weights(places: Array, old: int, a: float | None) -> Array:
    """The share of each old element in each new one. The first and last repeat beyond the ends."""
    neighbours = np.floor(places)[:, None] + np.arange(-1, 3)
    d = np.abs(neighbours - places[:, None])
    if a is None:
        shares = np.maximum(1 - d, 0)
    else:  # Keys' cubic convolution.
        shares = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    weights = np.zeros((len(places), old))
    columns = neighbours.clip(0, old - 1).astype(np.intp)
    np.add.at(weights, (np.arange(len(places))[:, None], columns), shares)
    return weights.astype(np.float32)
