"""Says where a model's bytes are, and what a fold would do about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import arena
from arena._graph.data import Packed, Type
from arena._graph.editing import reading
from arena._graph.ir import Value
from arena._graph.program import Program
from arena._host.duplicates import originals
from arena._host.files import StrPath
from arena.onnx._fold import fold_program

_LARGEST = 10


def inspect(ctx: arena.Context, path: StrPath) -> dict[str, Any]:
    """The facts in plain types, largest first. The model is folded to learn the last of them.

    Weights are read in full, a chunk at a time, only where a sample of another is the same.
    """
    with reading(ctx, path) as program:
        return _facts(program) | {"fold": fold_program(program).to_dict()}


def _facts(program: Program) -> dict[str, Any]:
    constants = [value for value in dict.fromkeys(program.values_read) if value.tensor is not None]
    constants.sort(key=lambda value: -_size(value))
    inputs = {default: v for body in program.bodies() for v, default in body.overridable.items()}
    by_dtype: Counter[str] = Counter()
    for value in constants:
        by_dtype[str(value.dtype).lower()] += _size(value)
    duplicates = sorted(_duplicates(constants), key=lambda group: -_wasted(group))
    return {
        "constants": len(constants),
        "bytes": by_dtype.total(),
        "bytes_by_dtype": dict(by_dtype.most_common()),
        "largest": [*map(_describe, constants[:_LARGEST])],
        "duplicates": [
            {"names": [value.name for value in group], "wasted_bytes": _wasted(group)}
            for group in duplicates
        ],
        "unused": [_describe(v) for v in constants if not inputs.get(v, v).readers],
    }


def _size(value: Value) -> int:
    return sum(map(len, value.data.flat)) if value.dtype == Type.STRING else value.nbytes or 0


def _wasted(group: list[Value]) -> int:
    return _size(group[0]) * (len(group) - 1)


def _describe(value: Value) -> dict[str, Any]:
    return {
        "name": value.name,
        "dtype": str(value.dtype).lower(),
        "shape": list(value.shape or ()),
        "bytes": _size(value),
    }


def _duplicates(constants: list[Value]) -> list[list[Value]]:
    """The groups with equal type, shape and bytes."""
    held = {
        value: value.data.blob if type(value.data) is Packed else value.data
        for value in constants
        if value.dtype != Type.STRING
    }
    first = originals(data for data in held.values() if isinstance(data, arena.Blob))
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for value, data in held.items():
        content = first.get(data, data) if isinstance(data, arena.Blob) else data.tobytes()
        # Packed tensors of different types or shapes can have one blob.
        groups[content, value.dtype, value.shape].append(value)
    return [group for group in groups.values() if len(group) > 1]
