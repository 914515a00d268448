"""Says where a model's bytes are, and what a fold would do about them."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import onnx_ir as ir

from arena.onnx._fold import fold
from arena.onnx._model import constant_values, context_of
from arena.onnx._tensor import BlobTensor

_LARGEST = 10
_PREFIX_ELEMENTS = 64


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
    """The facts in plain types, largest first. Leaves the model and its context as they were.

    Weights are read in full, a chunk at a time, only where another starts with the same bytes.
    """
    constants = [_Constant(*pair) for pair in constant_values(model)]
    constants.sort(key=lambda constant: -constant.tensor.nbytes)
    by_dtype: Counter[str] = Counter()
    for _, tensor in constants:
        by_dtype[tensor.dtype.name.lower()] += tensor.nbytes
    with context_of(model).speculate():
        duplicates = _duplicates(constants)
        report = fold(model.clone())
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
        "fold": report.to_dict(),
    }


def _duplicates(constants: list[_Constant]) -> list[list[_Constant]]:
    """The groups with equal type, shape and bytes. Each test is dearer than the one before."""
    groups = [[constant for constant in constants if isinstance(constant.tensor, BlobTensor)]]
    for key in _kind, _prefix, _digest:
        groups = [part for group in groups for part in _split(group, key) if len(part) > 1]
    return groups


def _split(group: list[_Constant], key: Callable[[Any], Hashable]) -> Iterable[list[_Constant]]:
    parts = defaultdict(list)
    for constant in group:
        parts[key(constant.tensor)].append(constant)
    return parts.values()


def _kind(tensor: BlobTensor) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _prefix(tensor: BlobTensor) -> bytes:
    return tensor.blob.reshape((tensor.blob.size,))[:_PREFIX_ELEMENTS].numpy().tobytes()


def _digest(tensor: BlobTensor) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensor.blob.chunks():
        digest.update(chunk.data)
    return digest.digest()
