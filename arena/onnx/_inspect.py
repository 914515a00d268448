"""Says where a model's bytes are, and what a fold would do about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import onnx_ir as ir

from arena._host.duplicates import originals
from arena.onnx._fold import fold
from arena.onnx._model.contents import constant_values
from arena.onnx._model.tensor import BlobTensor

_LARGEST = 10


class _Constant(NamedTuple):
    value: ir.Value
    tensor: ir.TensorProtocol

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.value.name,
            "dtype": self.tensor.dtype.name.lower(),
            "shape": list(self.tensor.shape.numpy()),
            "bytes": self.tensor.nbytes,
        }


def inspect(model: ir.Model) -> dict[str, Any]:
    """The facts in plain types, largest first. The model is folded to learn the last of them.

    Weights are read in full, a chunk at a time, only where a sample of another is the same.
    """
    constants = [_Constant(*pair) for pair in constant_values(model)]
    constants.sort(key=lambda constant: -constant.tensor.nbytes)
    by_dtype: Counter[str] = Counter()
    for _, tensor in constants:
        by_dtype[tensor.dtype.name.lower()] += tensor.nbytes
    duplicates = _duplicates(constants)
    return {
        "constants": len(constants),
        "bytes": by_dtype.total(),
        "bytes_by_dtype": dict(by_dtype.most_common()),
        "largest": [constant.describe() for constant in constants[:_LARGEST]],
        "duplicates": [
            {
                "names": [value.name for value, _ in group],
                "wasted_bytes": group[0].tensor.nbytes * (len(group) - 1),
            }
            for group in sorted(duplicates, key=lambda g: g[0].tensor.nbytes * (1 - len(g)))
        ],
        "unused": [
            constant.describe()
            for constant in constants
            if not (constant.value.uses() or constant.value.is_graph_output())
        ],
        "fold": fold(model).to_dict(),
    }


def _duplicates(constants: list[_Constant]) -> list[list[_Constant]]:
    """The groups with equal type, shape and bytes."""
    held = [(c, c.tensor.blob) for c in constants if isinstance(c.tensor, BlobTensor)]
    first = originals(blob for _, blob in held)
    groups = defaultdict(list)
    for constant, blob in held:
        # Packed tensors of different types or shapes can have one blob.
        _, tensor = constant
        groups[first.get(blob, blob), tensor.dtype, tensor.shape.numpy()].append(constant)
    return [group for group in groups.values() if len(group) > 1]
