"""Keeps a model loadable although its shapes do not fit a branch or a loop that need not run.

A runtime infers the shapes of all subgraphs when it loads a model, and refuses it for one node that
cannot run. A decoder's first step has an empty cache, and so has such nodes in its other branch.
Their operands get shapes that only a run can tell, so that they fail if they run, and only then.
"""

from __future__ import annotations

from arena._graph.ir import Body, Op, Shape, Value, declared_shape, unknown
from arena._graph.program import Program
from arena._graph.shapes import Inference, Library, content_of
from arena.onnx._fold.opsets import can_write

_MOST_CALLED_NODES, _MOST_DEPTH = 1 << 16, 32  # Calls of calls can spell out exponentially many.


def defer_failures(program: Program) -> None:
    """Needs a pruned program, and leaves one."""
    bodies = program.bodies()
    if len(bodies) == len(program.roots):
        return
    values = [v for body in bodies for op in body.ops for v in op.results]
    values += (value for body in bodies for value in body.inputs)
    proven = [(value, value.dtype, value.shape, value.content) for value in values]
    _Loading().infer(program.main, None, 0)
    for value, *facts in proven:
        value.dtype, value.shape, value.content = facts  # type: ignore[assignment]
    program.prune()


class _Loading:
    """Infers as a runtime does: it also believes onnx and the model, and inlines functions."""

    def __init__(self) -> None:
        self._inference, self._library = Inference(), Library()
        self._called_nodes = 0

    def infer(self, body: Body, flag: Value | None, depth: int) -> bool:
        """Whether a node still fails. `flag` is the condition under which `body` runs, if any."""
        ops, fails = [], False
        for op in body.ops:
            if self._fails(op, flag, depth):
                if flag and body.opset >= 9:
                    ops += _hide_shapes(op, body, flag)
                    self._fails(op, flag, depth)
                else:
                    fails = True
            ops.append(op)
        body.ops = ops
        return fails

    def _fails(self, op: Op, flag: Value | None, depth: int) -> bool:
        for body in op.bodies:
            for value in body.inputs:
                value.shape = declared_shape(value)
            own = op.reads[:1] if op.kind == "If" else body.inputs[1:2] if op.kind == "Loop" else []
            self.infer(body, own[0] if own else flag, depth)
        self._inference.annotate(op)
        fails = self._inference.contradictions.pop(op, None) is not None
        shapes: list[Shape | None] = []
        if op.callee and depth < _MOST_DEPTH and self._called_nodes < _MOST_CALLED_NODES:
            self._called_nodes += len(op.callee.ops)
            for index, value in enumerate(op.callee.inputs):
                given = op.input(index)
                value.dtype, value.shape = (given.dtype, given.shape) if given else (None, None)
            fails = self.infer(op.callee, None, depth + 1)
            shapes = [value.shape for value in op.callee.outputs]
        elif op.schema and not op.bodies and all(value.dtype for value in op.reads):
            facts = self._library.facts(op, op.inputs)
            shapes = [shape for _, shape in facts]
            is_rejected = bool(op.outputs[0] and op.result.dtype) and facts[0][0] is None
            fails |= is_rejected and op.schema.has_type_and_shape_inference_function
        elif op.kind == "Loop":
            scans = op.bodies[0].outputs[len(op.inputs) - 1 :]
            shapes = [None] * (len(op.outputs) - len(scans))
            shapes += (None if x.shape is None else (unknown(), *x.shape) for x in scans)
        for index, result in enumerate(op.outputs):
            if result and result.producer is op:
                result.shape = _merged(result.shape, *shapes[index:][:1], declared_shape(result))
        if op.kind and (content := content_of(op)) is not None:
            op.result.content = content
        is_index = op.kind.startswith("Gather") and op.refusal and op.refusal.reason == "undefined"
        return fails or bool(is_index)


def _merged(*shapes: Shape | None) -> Shape | None:
    """For each axis, the first length that is a number."""
    known = [shape for shape in shapes if shape is not None]
    columns = zip(*(shape for shape in known if len(shape) == len(known[0])), strict=True)
    return tuple(min(each, key=lambda d: type(d) is not int) for each in columns) if known else None


def _hide_shapes(op: Op, body: Body, flag: Value) -> list[Op]:
    """The nodes that reshape each operand to its own shape, by way of `flag`."""
    ops = []
    for index, x in enumerate(op.inputs):
        if x and (can_write("Reshape", body.opset, x.dtype) if x.dtype else not op.callee):
            shape, same, hidden = Value(body), Value(body), Value(body)
            ops.append(Op("Shape", [x], [shape], body.opset))
            ops.append(Op("Where", [flag, shape, shape], [same], body.opset))
            ops.append(Op("Reshape", [x, same], [hidden], body.opset))
            hidden.dtype, hidden.shape = x.dtype, x.shape and tuple(unknown() for _ in x.shape)
            op.inputs[index] = hidden
    return ops
