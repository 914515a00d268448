"""A variant of a model file in one go: the adapter, then the fold, then quantisation.

Nothing here imports onnx_ir. The large weights stay lazy, and are read only through `memo`.
Each pass is imported only if an option asks for it, so that a plain fold starts no later.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import onnx

import arena
from arena._graph.data import Memo, read
from arena._graph.editing import reading
from arena._graph.io.message import Serialized, Weight
from arena._graph.io.reading import read_serialized
from arena._graph.program import Program
from arena._graph.to_proto import to_proto
from arena._host.files import Progress, StrPath
from arena._host.folding import FoldPolicy, FoldReport
from arena.onnx._fold.driver import fold_program
from arena.onnx.options import Options

if TYPE_CHECKING:
    from arena.onnx._transforms.quantize import QuantizeReport
    from arena.onnx._verify import Comparison
    from arena.onnx._verify_inputs import Feeds


class Transformed(NamedTuple):
    proto: onnx.ModelProto
    weights: list[Weight]
    report: FoldReport


def transform_file(
    ctx: arena.Context,
    path: StrPath,
    options: Options,
    policy: FoldPolicy | None = None,
    *,
    progress: Progress | None = None,
    memo: Memo | None = None,
) -> Transformed:
    """The variant's graph, and its weights as blobs of `ctx`. If it raises, no blob is left."""
    with reading(ctx, path, policy, keep=True) as program:
        report, _ = transform(program, options, policy, progress, memo or read)
        return Transformed(*to_proto(program), report)


def transform(
    program: Program,
    options: Options,
    policy: FoldPolicy | None = None,
    progress: Progress | None = None,
    memo: Memo = read,
) -> tuple[FoldReport, QuantizeReport | None]:
    """Run the passes. `progress` counts the nodes, and as many steps again for quantising."""
    nodes, parts = max(1, program.node_counts.total()), 2 if options.bits else 1

    def part(index: int) -> Progress | None:
        return progress and (
            lambda done, total: progress(
                index * nodes + (nodes * done // total if total else nodes), parts * nodes
            )
        )

    _merge(program, options, memo)
    if options.fixes_inputs:
        from arena.onnx._transforms.specialize import specialize_program

        report = specialize_program(program, options, policy, part(0), memo)
    else:
        report = fold_program(program, policy, part(0), memo=memo)
    if not options.bits:
        return report, None

    from arena.onnx._transforms.quantize import Settings, quantize_program

    quantized = quantize_program(program, Settings.of(options.bits), part(1), memo)
    report.nodes_after, report.bytes_after = program.count_nodes().total(), quantized.bytes_after
    # The Transpose of a tied table is not worth folding, but quantising does away with it.
    staying = {(op.type, op.name) for body in program.bodies() for op in body.ops}
    report.left = [left for left in report.left if (left.op, left.name) in staying]
    return report, quantized


def verify_variant(
    program: Program, options: Options, policy: FoldPolicy | None, feeds: Feeds | None
) -> tuple[Comparison, Comparison | None]:
    """Compare a transformed program with its file, to which only the adapter is added.

    No tolerance could tell quantisation from a wrong fold. So the first result is of the strict
    check, without quantisation, and the second measures what that adds.
    """
    from arena.onnx._verify import compare

    ctx, path = program.ctx, program.files[0]

    def original() -> Serialized:
        if not options.adapter:
            return read_serialized(ctx, path)
        with reading(ctx, path, keep=True) as unfolded:
            _merge(unfolded, options, read)
            return to_proto(unfolded)

    with ctx.speculate():
        if not options.bits:
            return compare(original(), to_proto(program), feeds), None
        unrounded = transform_file(ctx, path, dataclasses.replace(options, bits=None), policy)
        strict = compare(original(), Serialized(unrounded.proto, unrounded.weights), feeds)
        return strict, compare(original(), to_proto(program), feeds, lossy=True)


def _merge(program: Program, options: Options, memo: Memo) -> None:
    if options.adapter:
        from arena.onnx._transforms.adapter import merge_program

        merge_program(program, options.adapter, memo=memo)
