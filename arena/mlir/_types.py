"""MLIR's shaped types as NumPy shapes and dtypes, and back."""

import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from arena import FormatError
from arena.mlir._bindings import MlirContext, Type, bindings

DType: TypeAlias = np.dtype[Any]

# Types under 8 bits, but for i1, are absent: MLIR does not say whether a resource packs them.
_SPELLINGS: dict[DType, str] = {
    np.dtype(np.bool_): "i1",
    **{np.dtype(f"i{size}"): f"i{8 * size}" for size in (1, 2, 4, 8)},
    **{np.dtype(f"u{size}"): f"ui{8 * size}" for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): f"f{8 * size}" for size in (2, 4, 8)},
    **{np.dtype(f"c{2 * size}"): f"complex<f{8 * size}>" for size in (4, 8)},
    np.dtype(ml_dtypes.bfloat16): "bf16",
    **{
        np.dtype(f"float8_{kind.lower()}"): f"f8{kind}"
        for kind in (
            "E3M4",
            "E4M3",
            "E4M3B11FNUZ",
            "E4M3FN",
            "E4M3FNUZ",
            "E5M2",
            "E5M2FNUZ",
            "E8M0FNU",
        )
    },
}
_DTYPES: dict[str, DType] = {
    **{spelling: dtype for dtype, spelling in _SPELLINGS.items()},
    **{f"si{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    "index": np.dtype(np.int64),
}
_SUPPORTED = "bool, or an integer, float or complex type of 8 to 64 bits a number"


class Layout(NamedTuple):
    """A static shape and a dtype."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def tensor_type(layout: Layout, mlir_context: MlirContext) -> Type:
    """The tensor type of a layout. Signed integers become signless, as most dialects want."""
    if layout.dtype not in _SPELLINGS:
        raise TypeError(f"an MLIR resource cannot hold {layout.dtype}: cast to {_SUPPORTED}")
    dimensions = "".join(f"{extent}x" for extent in layout.shape)
    text = f"tensor<{dimensions}{_SPELLINGS[layout.dtype]}>"
    return bindings(mlir_context).Type.parse(text, mlir_context)


def layout_of(mlir_type: Type) -> Layout:
    """The layout of a type. Raises TypeError if no dtype fits, FormatError if no shape does."""
    shaped = bindings(mlir_type).ShapedType(mlir_type)
    if not shaped.has_static_shape:
        raise FormatError(f"{mlir_type} has a dynamic shape: give the constant a static one")
    element = str(shaped.element_type)
    if element not in _DTYPES:
        raise TypeError(f"a blob cannot hold the elements of {mlir_type}: it needs {_SUPPORTED}")
    return Layout(tuple(shaped.shape), _DTYPES[element])
