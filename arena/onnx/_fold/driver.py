"""Runs the passes, and reports what they did."""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx_ir as ir

import arena
from arena._host.files import Progress
from arena._host.folding import FoldPolicy, FoldReport, Judge
from arena.onnx import _cycles
from arena.onnx._fold.evaluate import Evaluator
from arena.onnx._fold.expression import Expression, expressions
from arena.onnx._fold.fuse import fuse
from arena.onnx._fold.merge import merge_constants
from arena.onnx._fold.reader import Program, Unsorted
from arena.onnx._fold.shapes import Inference
from arena.onnx._fold.sweep import Sweep
from arena.onnx._fold.writer import Writer, uninterrupted
from arena.onnx._model import context_of

# A round follows another only when shapes depend on results that were not tiny to compute.
_MAX_ROUNDS = 16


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
    report.left = [op.refusal.of(op.type, op.name) for b in bodies for op in b.ops if op.refusal]
    report.nodes_after, report.bytes_after = after.total(), _stored_bytes(program)
    program.let_go()
    return report


def _read(ctx: arena.Context, model: ir.Model, *, keep_constant_nodes: bool) -> Program:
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
