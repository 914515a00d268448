"""From a model to the nodes that a plan is made of: calls are inlined, and dead nodes dropped."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

import arena
from arena._graph.from_onnx_ir import read_model
from arena._graph.inlining import Copies, copy_of, spell_out
from arena._graph.ir import Body, Op
from arena._graph.program import Program
from arena._graph.schemas import schema_of
from arena._graph.weightless import require_weights
from arena.plan._errors import PlanError

# Sizes are as `_size` counts them.
_FREE_SIZE = 30_000
_MOST_GROWTH = 128
# Of a domain that a model does not import, onnxruntime takes the newest opset.
_NEWEST = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}


def read(model: ir.Model) -> Program:
    """A program that shares only its constants with the model, which stays as it is."""
    try:
        require_weights(model.metadata_props)
        program = read_model(model, borrow=True)
    except arena.FormatError as error:
        raise PlanError(f"cannot plan the model: {error}") from None
    for op in (op for body in program.bodies() for op in body.ops):
        op.opset = op.opset or _NEWEST.get(op.domain, 1)
        # onnxruntime runs a standard operator even if the model has a function of that name.
        if op.node is not None and not schema_of(op.type, op.domain, op.opset):
            op.callee = program.functions.get((op.domain, op.type, op.node.overload))
        elif not op.schema and op.is_unknown:
            op.look_up()
    program.main.prune()
    for function in program.functions.values():
        function.prune()
    return program


def inline(program: Program) -> None:
    """Put in the place of each call the nodes that it stands for."""
    if not program.functions:
        return
    main, copies = program.main, Copies()
    written = sum(_size(op) for body in program.bodies() for op in body.ops)
    room, nodes, main.ops = max(_FREE_SIZE, _MOST_GROWTH * written), main.ops, []
    opsets = dict(program.opsets)
    try:
        for op, subgraph in spell_out(nodes, copies, {}):
            if (room := room - _size(op)) < 0:
                raise ValueError(
                    f"their calls make it over {_MOST_GROWTH} times as large, which is the limit. "
                    "Inline them first, with onnx.inliner"
                )
            if not op.callee:
                _check_opset(op, opsets.setdefault(op.domain, op.opset))
                (subgraph or main).ops.append(op)
    except ValueError as error:
        raise PlanError(f"cannot inline the model's functions: {error}") from None
    main.outputs = [copy_of(value, copies) or value for value in main.outputs]


def needed(body: Body) -> list[Op]:
    """`Body.prune` keeps a node that it does not know, since that may do anything."""
    wanted, found = set(body.outputs), []
    for op in reversed(body.ops):
        if not wanted.isdisjoint(op.results):
            wanted.update(op.reads)
            found.append(op)
            if op.type == "Dropout" and wanted.isdisjoint(op.outputs[1:]):
                op.outputs = op.outputs[:1]  # Exporters name the mask, though nothing reads it.
    return found[::-1]


def _size(op: Op) -> int:
    """About 6 for a plain node, and more for one that takes longer to copy and to plan."""
    characters = len(op.name) + sum(len(value.name) for value in op.results)
    attrs = () if op.type == "Constant" else op.attrs.values()  # Its tensor is shared.
    items = sum(len(x) if isinstance(x, Sequence) else getattr(x, "size", 0) for x in attrs)
    return 4 + len(op.inputs) + len(op.outputs) + characters // 64 + items // 16


def _check_opset(op: Op, opset: int) -> None:
    own, outer = (schema_of(op.type, op.domain, each) for each in (op.opset, opset))
    if op.node is not None and (own and own.since_version) != (outer and outer.since_version):
        raise ValueError(
            f"{op.type} has another definition at their opset {op.opset} "
            f"than at the model's {opset}"
        )
