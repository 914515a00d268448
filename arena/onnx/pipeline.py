"""A variant of a model file in one go: the weights, the adapter, the fold, then quantisation.

Nothing here imports onnx_ir. The large weights stay lazy, and are read only through `memo`.
Each pass is imported only if an option asks for it, so that a plain fold starts no later.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import onnx

import arena
from arena._graph.data import Memo, read
from arena._graph.editing import reading
from arena._graph.io.message import Serialized, Weight
from arena._graph.io.reading import opened
from arena._graph.program import Program
from arena._graph.to_proto import to_proto
from arena._host.files import Progress, StrPath
from arena._host.folding import FoldPolicy
from arena._host.hub import Located
from arena.onnx._fold.driver import fold_program
from arena.onnx.options import Options
from arena.onnx.report import VariantReport

if TYPE_CHECKING:
    from arena.onnx.quantization.rounding import Calibrator


class Transformed(NamedTuple):
    proto: onnx.ModelProto
    weights: list[Weight]
    report: VariantReport

    @property
    def model(self) -> Serialized:
        return Serialized(self.proto, self.weights)


def data_files(ctx: arena.Context, model: Located) -> list[str]:
    """The files that the model names, relative to its folder."""
    with ctx.speculate(), opened(ctx, model) as source:
        source.detach_all(source.proto)
    return [os.path.relpath(file, model.path.parent) for file in source.files[1:]]


def transform_file(
    ctx: arena.Context,
    path: StrPath,
    options: Options,
    policy: FoldPolicy | None = None,
    *,
    progress: Progress | None = None,
    memo: Memo = read,
    calibrator: Calibrator | None = None,
    last_pass: Callable[[Program, Memo], None] | None = None,
) -> Transformed:
    """The variant's graph, and its weights as blobs of `ctx`. If it raises, no blob is left."""
    with reading(ctx, path, policy, keep=True, weightless=bool(options.weights)) as program:
        report = transform(program, options, policy, progress, memo, calibrator)
        if last_pass and not program.is_for_training:
            last_pass(program, memo)
        return Transformed(*to_proto(program), report)


def transform(
    program: Program,
    options: Options,
    policy: FoldPolicy | None = None,
    progress: Progress | None = None,
    memo: Memo = read,
    calibrator: Calibrator | None = None,
) -> VariantReport:
    """Run the passes. `progress` counts the nodes, and as many steps again for quantising."""
    nodes, parts = max(1, program.node_counts.total()), 2 if options.quantization else 1

    def part(index: int) -> Progress | None:
        return progress and (
            lambda done, total: progress(
                index * nodes + (nodes * done // total if total else nodes), parts * nodes
            )
        )

    set_weights(program, options, memo)
    if options.quantization:
        from arena.onnx.quantization.rounding import feeds_for, quantize_program

        feeds_for(program, options.quantization, options.values)  # Refuse before any work.
    if options.slots:
        from arena.onnx.adapters.slots import add_slots

        add_slots(program, options.slots, options.adapter_root, memo)
    if options.fixes_inputs:
        from arena.onnx._transforms.specialize import specialize_program

        folded = specialize_program(program, options, policy, part(0), memo)
    else:
        folded = fold_program(program, policy, part(0), memo=memo)
    report = VariantReport(**vars(folded))
    if options.quantization:
        quantized = quantize_program(program, options.quantization, part(1), memo, calibrator)
        report.error = quantized.error
        report.weights, report.bytes_after = quantized.weights, quantized.bytes_after
        report.nodes_after = program.count_nodes().total()
        # The Transpose of a tied table is not worth folding, but quantising does away with it.
        staying = {(op.type, op.name) for body in program.bodies() for op in body.ops}
        report.left = [left for left in report.left if (left.op, left.name) in staying]
    return report


def set_weights(program: Program, options: Options, memo: Memo = read) -> None:
    """The passes that are meant to change what the model computes."""
    if options.weights:
        from arena.onnx.binding.weights import bind_program

        bind_program(program, options.weights, memo)
    if options.adapter:
        from arena.onnx.adapters.merge import merge_program

        merge_program(program, options.adapter, memo=memo, root=options.adapter_root)
