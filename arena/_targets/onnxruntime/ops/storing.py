"""Gives each matrix its constants in the kernels' layout: once, and in the narrowest exact type."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import arena
from arena._graph.data import Memo
from arena._graph.ir import Body, Value
from arena._graph.program import Program
from arena._graph.weights import are_equal
from arena._host import matrices
from arena._targets.onnxruntime.ops.operators import OLDEST_OPSET_FOR_BFLOAT16, Storage
from arena._targets.onnxruntime.ops.readers import Matrix, Reader

_MOST_TABLES = 4  # Of one shape, that a matrix is compared with.


class Stored(NamedTuple):
    storage: Storage
    constants: list[Value]


def store(program: Program, readers: list[Reader], memo: Memo) -> list[tuple[Reader, Stored]]:
    """The readers that gain by it, each with its matrix's new constants."""
    root_of = {body: root for root in program.roots for body in root.tree()}
    by_root: dict[Body, dict[Matrix, list[Reader]]] = {}
    for reader in readers:
        by_root.setdefault(root_of[reader.body], {}).setdefault(reader.matrix, []).append(reader)
    result = []
    for root, groups in by_root.items():
        narrowed = [(_narrowed(matrix, memo), group) for matrix, group in groups.items()]
        for matrix, group in _with_ties_joined(program.ctx, narrowed, memo):
            if not _is_best_left(matrix, group):
                stored = _constants(matrix, root, group[0].constants[0].name, program.main.opset)
                result += [(reader, stored) for reader in group]
    return result


def _narrowed(matrix: Matrix, memo: Memo) -> Matrix:
    if matrix.scales is None:
        dtype = matrices.narrowest_type(matrix.values, memo)
        return matrix._replace(values=matrix.values.astype(dtype))
    dtype = matrices.narrowest_type(matrix.scales, memo, among=(matrices.FLOAT16,))
    return matrix._replace(scales=matrix.scales.astype(dtype))


def _with_ties_joined(
    ctx: arena.Context, groups: list[tuple[Matrix, list[Reader]]], memo: Memo
) -> list[tuple[Matrix, list[Reader]]]:
    """An exporter that folds gives the output layer its own copy of a tied table. Undo that."""
    tables: dict[object, list[tuple[Matrix, list[Reader]]]] = {}
    joined = []
    for matrix, group in sorted(groups, key=lambda pair: not any(r.gathers for r in pair[1])):
        alike = tables.setdefault((matrix.values.shape, matrix.bits), [])
        for table, readers in alike[:_MOST_TABLES]:
            if _are_equal(ctx, table, matrix, memo):
                readers += group
                break
        else:
            joined.append((matrix, group))
            if any(reader.gathers for reader in group):
                alike.append((matrix, group))
    return joined


def _are_equal(ctx: arena.Context, first: Matrix, second: Matrix, memo: Memo) -> bool:
    """But for `inputs`: a gather of codes reads whole blocks, where a product stops at K."""

    def same(one: arena.Blob | None, other: arena.Blob | None) -> bool:
        if one is other or one is None or other is None:
            return one is other
        rows = first.outputs
        return are_equal(ctx, one.reshape(rows, -1), other.reshape(rows, -1), memo)

    return (
        same(first.scales, second.scales)
        and same(first.zero_points, second.zero_points)
        and same(first.values, second.values)
    )


def _is_best_left(matrix: Matrix, group: list[Reader]) -> bool:
    """onnxruntime reads a plain table in place too, and a row of it takes fewer cache lines."""
    if matrix.bits or not all(reader.gathers for reader in group):
        return False
    chains = [reader.chains[0] for reader in group]
    return all(len(chain) == 1 and chain[0].data.dtype == matrix.values.dtype for chain in chains)


def _constants(matrix: Matrix, body: Body, name: str, opset: int) -> Stored:
    if matrix.scales is not None:
        arrays = matrices.quantized_panels(matrix.values, matrix.scales, matrix.zero_points)
        blobs = [blob for blob in arrays if blob is not None]
        storage = Storage.Symmetric if matrix.zero_points is None else Storage.Asymmetric
    elif matrix.values.dtype == matrices.BFLOAT16 and opset < OLDEST_OPSET_FOR_BFLOAT16:
        storage, blobs = Storage.Bfloat16Bits, [matrices.panels(matrix.values).view(np.uint16)]
    else:
        storage, blobs = Storage.Float, [matrices.panels(matrix.values)]
    parts = zip(storage.value, blobs, strict=True)
    return Stored(storage, [Value(body, f"{name}_{part}").become(blob) for part, blob in parts])
