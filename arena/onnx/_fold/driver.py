"""Runs the passes, and reports what they did."""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx_ir as ir

import arena
from arena._host.files import Progress
from arena._host.folding import FoldPolicy, FoldReport, Judge, Left
from arena.onnx import _cycles, _extras
from arena.onnx._fold.evaluate import Evaluator
from arena.onnx._fold.expression import Expression, expressions
from arena.onnx._fold.fuse import fuse, would_fuse
from arena.onnx._fold.graph import Op
from arena.onnx._fold.merge import merge_constants
from arena.onnx._fold.reader import Program, Unsorted
from arena.onnx._fold.shapes import Inference
from arena.onnx._fold.sweep import Sweep
from arena.onnx._fold.writer import Writer, uninterrupted
from arena.onnx._model import context_of, origin_of

# A round follows another only when shapes or subgraphs may depend on what that one computed.
_MAX_ROUNDS = 16

_TRAINING = "ai.onnx.preview.training"
_TRAINS = "it is made for training, which updates its weights and refers to its values by name"


@_cycles.paused()
def fold(
    model: ir.Model, policy: FoldPolicy | None = None, *, progress: Progress | None = None
) -> FoldReport:
    """Fold the constants of `model` in place, and report what was folded, what was left and why.

    The names, types and order of inputs and outputs stay as they are. Big results stay lazy
    where the operator allows it, and plain tensors are taken into the arena. If anything raises,
    KeyboardInterrupt included, the model is either as it was or folded in full.

    Takes time in proportion to the nodes, and to the weights that arithmetic is done on.
    `progress(done, total)` counts nodes.
    """
    ctx = context_of(model)
    skipped = Judge(policy, 0).policy.skip
    with ctx.speculate() as checkpoint, np.errstate(all="ignore"):
        program = _read(ctx, model, keep_constant_nodes="Constant" in skipped)
        before = Counter(node.op_type for node in program.nodes)
        report = FoldReport(nodes_before=before.total(), bytes_before=_stored_bytes(program))
        if ("Gradient" in before and _TRAINING in model.opset_imports) or (
            _extras.has_training_info(model.graph)
        ):
            report.nodes_after, report.bytes_after = report.nodes_before, report.bytes_before
            report.left = [Left("model", model.graph.name or "", "unsupported", _TRAINS)]
            program.let_go()
            return report
        judge = Judge(policy, report.bytes_before)
        done, total = 0, report.nodes_before

        def advance() -> None:
            nonlocal done
            if progress and done < total - 1:
                done += 1
                progress(done, total)

        evaluate = Evaluator(ctx, judge, Inference())
        program.prune()
        for _ in range(_MAX_ROUNDS):
            for root in program.roots:
                Sweep(root, evaluate, advance).run()
            program.prune()
            again = False
            for body in program.bodies():
                for ops in expressions(body):
                    again |= Expression(ops, evaluate, advance).fold()
            program.prune()
            if not again:
                break
        for body in program.bodies():
            fuse(body, ctx, judge)
            merge_constants(body, only_small=True)
        program.prune()
        if progress:
            progress(total, total)
        writer = Writer(program)
        ctx.commit(checkpoint)
    uninterrupted(writer.write)

    bodies = program.bodies()
    after = Counter(node.op_type for body in bodies for node in body.graph)
    report.folded = before - after
    report.left = _left([op for body in bodies for op in body.ops], program)
    report.nodes_after, report.bytes_after = after.total(), _stored_bytes(program)
    program.let_go()
    return report


def _left(ops: list[Op], program: Program) -> list[Left]:
    """The refusals, and the folds that only a default's being an input stood in the way of."""
    defaults = {v for v in program.main.inputs if v.source and v.source.is_initializer()}
    left = []
    for op in ops:
        if op.refusal:
            left.append(op.refusal.of(op.type, op.name))
        elif defaults and op.schema:
            open_ = [value for value in would_fuse(op) or op.reads if value.data is None]
            if open_ and defaults.issuperset(open_):
                detail = f"{open_[0].name!r} is also an input, so a caller may override it"
                left.append(Left(op.type, op.name, "overridable", detail))
    return left


def _read(ctx: arena.Context, model: ir.Model, *, keep_constant_nodes: bool) -> Program:
    try:
        return _read_sorted(ctx, model, keep_constant_nodes=keep_constant_nodes)
    except arena.FormatError as error:
        origin = origin_of(model)
        raise arena.FormatError(f"{origin.path}: {error}" if origin else error) from None


def _read_sorted(ctx: arena.Context, model: ir.Model, *, keep_constant_nodes: bool) -> Program:
    try:
        return Program(ctx, model, keep_constant_nodes=keep_constant_nodes)
    except Unsorted:
        pass

    def sort() -> None:
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()

    try:
        uninterrupted(sort)
        return Program(ctx, model, keep_constant_nodes=keep_constant_nodes)
    except arena.ArenaError:
        raise
    except (ValueError, Unsorted):
        raise arena.FormatError(
            "the model's nodes read from each other in a cycle, or from a node that it has not"
        ) from None


def _stored_bytes(program: Program) -> int:
    bodies = program.bodies()
    defaults = (
        value.source.const_value for body in bodies for value in body.inputs if value.source
    )
    constants = sum(value.nbytes or 0 for body in bodies for value in body.constants)
    return constants + sum(tensor.nbytes for tensor in defaults if tensor is not None)
