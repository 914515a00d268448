"""The two ways to get a program. Each is one transaction, and imports only what it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

import arena
from arena._graph import cycles
from arena._graph.from_proto import read_source
from arena._graph.io.reading import opened
from arena._graph.program import Program
from arena._graph.weightless import require_weights
from arena._host.arguments import require_context
from arena._host.files import StrPath
from arena._host.folding import Judge
from arena._host.transaction import transaction

if TYPE_CHECKING:
    import onnx_ir as ir


@contextlib.contextmanager
def editing(
    model: ir.Model, policy: arena.FoldPolicy | None = None, *, weightless: bool = False
) -> Iterator[Program]:
    """`model` as a program, which is written back when the block ends.

    If the block raises, the model and its context are as they were. `policy` is that of the folds
    to come: one that skips `Constant` keeps those nodes. Only a block that binds a checkpoint
    takes a `weightless` graph.
    """
    from arena._graph.from_onnx_ir import read_model
    from arena._graph.model import context_of
    from arena._graph.to_onnx_ir import Writer

    with transaction(context_of(model)) as change, cycles.paused(), np.errstate(all="ignore"):
        program = read_model(model, keep_constant_nodes=_keeps_constant_nodes(policy))
        try:
            if not weightless:
                require_weights(program.metadata)
            program.prune()
            yield program
            program.prune()
            if not program.is_for_training:
                writer = Writer(program, model)
                change.commit(writer.write, moved=writer.blobs)
        finally:
            program.release()


@contextlib.contextmanager
def reading(
    ctx: arena.Context,
    path: StrPath,
    policy: arena.FoldPolicy | None = None,
    *,
    keep: bool = False,
    weightless: bool = False,
) -> Iterator[Program]:
    """A file as a program, for `to_proto`. Unless `keep`, its blobs go when the block ends."""
    require_context(ctx)
    keep_constant_nodes = _keeps_constant_nodes(policy)
    with transaction(ctx) as change, cycles.paused(), np.errstate(all="ignore"):
        with opened(ctx, path) as source:
            program = read_source(source, keep_constant_nodes=keep_constant_nodes)
        try:
            if not weightless:
                require_weights(program.metadata)
            program.prune()
            yield program
            if keep:
                change.commit(lambda: None)
        finally:
            program.release()


def _keeps_constant_nodes(policy: arena.FoldPolicy | None) -> bool:
    return "Constant" in Judge(policy, 0).policy.skip
