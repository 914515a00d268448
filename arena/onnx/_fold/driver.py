"""Runs the passes, and reports what they did."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import arena
from arena._graph.data import Memo
from arena._graph.editing import editing, reading
from arena._graph.io.writing import write
from arena._graph.ir import Body
from arena._graph.names import separate_interfaces
from arena._graph.program import Program
from arena._graph.shapes import Inference
from arena._graph.to_proto import to_proto
from arena._host.files import Progress, StrPath
from arena._host.folding import FoldPolicy, FoldReport, Judge, Left
from arena._host.transaction import transaction
from arena.onnx._fold.branches import defer_failures
from arena.onnx._fold.evaluate import Evaluator
from arena.onnx._fold.exactness import mark_exact_nodes
from arena.onnx._fold.expression import Expression, expressions
from arena.onnx._fold.fuse import fuse, would_fuse
from arena.onnx._fold.merge import merge_constants
from arena.onnx._fold.questions import answered_by
from arena.onnx._fold.sweep import Sweep
from arena.onnx.adapters.folded import recording_folds

if TYPE_CHECKING:
    import onnx_ir as ir

# A round follows another only when shapes or subgraphs may depend on what that one computed.
_MAX_ROUNDS = 16

_TRAINS = "it is made for training, which updates its weights and refers to its values by name"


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
    with editing(model, policy) as program:
        return fold_program(program, policy, progress)


def fold_file(
    ctx: arena.Context,
    source: StrPath,
    target: StrPath,
    policy: FoldPolicy | None = None,
    *,
    external_data: bool | None = None,
    progress: Progress | None = None,
) -> FoldReport:
    """`load`, `fold` and `save` in one, and much sooner: no `onnx_ir.Model` is built or imported.

    `target` may be `source`. Nothing stays in `ctx`, and if the call fails the files are as they
    were. `progress(done, total)` counts nodes, and reaches its total once the model is written.
    """
    with reading(ctx, source, policy) as program, transaction(ctx, progress) as change:
        total = program.node_counts.total()

        def all_but_the_last(done: int, _: int) -> None:
            if done < total:
                change.progress(done, total)

        report = fold_program(program, policy, progress and all_but_the_last)
        write(to_proto(program), target, program.files, external_data=external_data)
        change.progress(total, total)
    return report


def fold_program(
    program: Program,
    policy: FoldPolicy | None = None,
    progress: Progress | None = None,
    *,
    inference: Inference | None = None,
    inputs_were_fixed: bool = False,
    memo: Memo | None = None,
) -> FoldReport:
    """The fold as a pass. It may run between other passes, and more than once.

    `memo` gives each small answer that is drawn from a big weight, and may remember it by its key.
    """
    before = program.node_counts
    report = FoldReport(nodes_before=before.total(), bytes_before=program.bytes_read)
    judge = Judge(policy, report.bytes_before)
    if program.is_for_training:
        report.nodes_after, report.bytes_after = report.nodes_before, report.bytes_before
        report.left = [Left("model", program.main.graph.name or "", "unsupported", _TRAINS)]
        return report
    done, total = 0, report.nodes_before
    with transaction(program.ctx, progress) as change, answered_by(memo):

        def advance() -> None:
            nonlocal done
            if progress and done < total - 1:
                done += 1
                change.progress(done, total)

        evaluate = Evaluator(program.ctx, judge, inference or Inference())
        with recording_folds(program):
            _run_passes(program, evaluate, advance)
        change.progress(total, total)
        change.commit(lambda: None)

    report.folded = before - program.count_nodes()
    if report.folded or inputs_were_fixed:
        for body in program.bodies():
            _withdraw_false_lengths(body, is_main=body is program.main)
        defer_failures(program)
    separate_interfaces(program)
    after = program.node_counts = program.count_nodes()
    report.left = _left(program)
    report.nodes_after = after.total()
    report.bytes_after = program.bytes_read = program.stored_bytes()
    return report


def _run_passes(program: Program, evaluate: Evaluator, advance: Callable[[], None]) -> None:
    program.prune()
    mark_exact_nodes(program, evaluate.judge.policy.force)
    for _ in range(_MAX_ROUNDS):
        for root in program.roots:
            Sweep(root, evaluate, advance).run()
        program.prune()
        if not any(op.pending for body in program.bodies() for op in body.ops):
            break
        again = False
        for body in program.bodies():
            for ops in expressions(body):
                again |= Expression(ops, evaluate, advance).fold()
        program.prune()
        if not again:
            break
    for body in program.bodies():
        fuse(body, program.ctx, evaluate.judge)
        merge_constants(body, only_small=True)
    program.prune()


def _withdraw_false_lengths(body: Body, *, is_main: bool) -> None:
    """onnx's checker sees more of a folded model's shapes, and refuses any that was declared wrong.

    The commonest is -1 for a length that varies.
    """
    results = (value for op in body.ops for value in op.outputs)
    for value in (*results, *(value for value in body.constants if value.is_output)):
        if not (value and value.declared and (dims := value.declared.shape) is not None):
            continue
        shape = value.shape
        if shape is None:
            if is_main or not value.is_output:
                value.declare(tuple(None if type(d) is int and d < 0 else d for d in dims))
        elif len(shape) != len(dims):
            value.declare((None,) * len(shape))
        elif shape != dims:
            pairs = zip(dims, shape, strict=True)
            value.declare(
                tuple(None if type(d) is type(n) is int and d != n else d for d, n in pairs)
            )


def _left(program: Program) -> list[Left]:
    """The refusals, and the folds that only a default's being an input stood in the way of."""
    # An input that a pass has added, such as an adapter's slot, is meant to be overridden.
    defaults = {v for v in program.main.overridable if v.declared and v.declared.origin is not None}
    left = []
    for op in (op for body in program.bodies() for op in body.ops):
        if op.refusal:
            left.append(op.refusal.of(op.type, op.name))
        elif defaults and op.schema:
            open_ = [value for value in would_fuse(op) or op.reads if value.data is None]
            if open_ and defaults.issuperset(open_):
                detail = f"{open_[0].name!r} is also an input, so a caller may override it"
                left.append(Left(op.type, op.name, "overridable", detail))
    return left
