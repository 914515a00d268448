"""The folder's own picture of a model.

Every pass edits this picture, and the model changes only when it is written back. So a failure
costs nothing, and an edit is cheap: there are no lists of uses to keep up. A value that is
replaced points to its successor, and `Body.prune` brings operands and counts up to date.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from arena._host.folding import Refusal
from arena.onnx._fold.data import SMALL, Array, Data, Type, bytes_for, bytes_of, describe, read

# A length that is known only at run time is a set of unknowns, and stands for what they broadcast
# to. Equal sets are equal lengths, however the model came by them.
Dim: TypeAlias = int | frozenset[int]
Shape: TypeAlias = tuple[Dim, ...]

TINY = 128  # A constant of up to so many bytes weighs no more than the node that computes it.

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)


class Reference(NamedTuple):
    """An attribute that each call of the enclosing function supplies."""

    name: str


class Value:
    """A tensor, sequence or optional, and what is known about it."""

    __slots__ = (
        *("body", "content", "copies", "data", "declared", "dtype", "is_captured", "is_output"),
        *("producer", "readers", "shape", "source", "successor", "tensor", "uses"),
    )

    def __init__(self, body: Body, source: ir.Value | None = None) -> None:
        self.body = body
        self.source = source  # The object that stands for it in the model.
        self.declared = source  # The one whose name and annotations it will bear.
        self.producer: Op | None = None
        self.successor: Value | None = None
        self.is_output = False
        self.is_captured = False  # A subgraph reads it.
        self.uses = 0  # In its own body, where a node with subgraphs counts once for them all.
        self.readers = 0  # Of a constant: the same, with each use inside a subgraph counted.
        self.dtype: Type | None = None
        self.shape: Shape | None = None
        self.content: Array | None = None  # Of a shape tensor: a Dim, or None, per element.
        self.data: Data = None  # Of a constant.
        self.tensor: ir.TensorProtocol | None = None  # The model's own, if it has this constant.
        self.copies = 1  # How many equal constants of the model were merged into this one.

    @property
    def name(self) -> str:
        return self.declared.name or "" if self.declared else ""

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        shape: Any = self.shape
        return None if shape is None or frozenset in map(type, shape) else shape

    @property
    def nbytes(self) -> int | None:
        """The bytes that it takes as a constant, if that can be told."""
        if self.dtype == Type.STRING and self.data is not None:
            return bytes_of(self.data)
        shape = self.static_shape
        return None if shape is None or self.dtype is None else bytes_for(self.dtype, shape)

    @property
    def is_small(self) -> bool:
        """Whether it is a constant that is cheap to read."""
        return self.data is not None and math.prod(self.static_shape or ()) <= SMALL

    def operand(self) -> Data:
        """The constant, as an array if it is small."""
        if self.is_small:
            self.data = read(self.data)
        return self.data

    def become(self, data: Data) -> Value:
        """Turn into a constant."""
        self.data = data
        self.dtype, self.shape = describe(data)
        self.producer = self.content = None
        self.body.constants.append(self)
        return self

    def current(self) -> Value:
        """The value that stands in this one's place by now."""
        value = self
        while value.successor is not None:
            value = value.successor
        return value

    def can_yield_to(self, other: Value) -> bool:
        """An output keeps its name, so only a result that can take that name may replace it."""
        if not self.is_output:
            return True
        # A `Constant` that is still a node may stand for a sparse initializer, and be saved as one.
        is_computed = other.producer is not None and other.producer.type != "Constant"
        return is_computed and other.body is self.body and not other.is_output

    def yield_to(self, other: Value) -> None:
        self.successor = other
        if self.is_output:
            other.is_output, other.declared = True, self.declared


class Op:
    """A node. Its attributes are Python values, arrays, `Body`s or `Reference`s."""

    __slots__ = (
        *("attrs", "bodies", "callee", "captures", "domain", "inputs", "node", "opset"),
        *(
            "is_skipped",
            "is_unknown",
            "outputs",
            "pending",
            "refusal",
            "rewritten",
            "schema",
            "type",
        ),
    )

    def __init__(
        self,
        kind: str,
        inputs: list[Value | None],
        outputs: list[Value | None],
        opset: int,
        *,
        domain: str = "",
        node: ir.Node | None = None,
    ) -> None:
        self.type, self.domain, self.opset, self.node = kind, domain, opset, node
        self.inputs, self.outputs = inputs, outputs
        self.attrs: dict[str, Any] = {}
        self.schema = schema_of(kind, domain, opset)  # None unless its meaning is known.
        self.bodies: Sequence[Body] = ()
        self.captures: Sequence[Value] = ()  # What its bodies read from outside.
        self.callee: Body | None = None
        self.pending = False  # Its results are constant, but not yet judged or computed.
        self.is_unknown = False  # It is neither a valid standard node nor a call.
        self.is_skipped = False
        self.rewritten = False
        self.refusal: Refusal | None = None
        for value in outputs:
            if value:
                value.producer = self

    @property
    def name(self) -> str:
        return (self.node.name if self.node else "") or next((v.name for v in self.results), "")

    @property
    def kind(self) -> str:
        """The type of a standard operator whose meaning is known, and empty for any other."""
        return self.type if self.schema and not self.domain else ""

    @property
    def reads(self) -> list[Value]:
        return [*filter(None, self.inputs), *self.captures]

    @property
    def results(self) -> list[Value]:
        return [*filter(None, self.outputs)]

    @property
    def result(self) -> Value:
        return self.results[0]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def update_inputs(self) -> None:
        self.inputs = [v.current() if v and v.successor else v for v in self.inputs]

    def rewrite(self, kind: str, inputs: Sequence[Value | None], **attrs: Any) -> None:
        """Compute the same results in another way."""
        self.type, self.inputs, self.attrs, self.rewritten = kind, list(inputs), attrs, True
        self.schema = schema_of(kind, self.domain, self.opset)

    @property
    def is_foreign(self) -> bool:
        """Whether it may do anything at all, so that even an unused one must stay."""
        if self.callee or self.bodies:
            return self.is_unknown or any(body.has_foreign for body in self._inner)
        return self.is_unknown

    @property
    def _inner(self) -> Sequence[Body]:
        return [self.callee, *self.bodies] if self.callee else self.bodies

    @property
    def is_random(self) -> bool:
        if self.callee or self.bodies:
            return any(body.has_random for body in self._inner)
        if self.type != "Dropout":
            return self.type in _RANDOM
        if self.opset < 7:
            return self.attrs.get("is_test") != 1
        training = self.input(2)
        return training is not None and (not training.is_small or bool(training.operand().any()))


class Body:
    """A graph, a subgraph or a function, with its operators in an order in which they can run."""

    def __init__(self, graph: ir.Graph, *, has_initializers: bool) -> None:
        self.graph = graph
        self.has_initializers = has_initializers  # If not, constants are `Constant` nodes.
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.constants: list[Value] = []
        self.ops: list[Op] = []
        self.defaults: dict[str, Any] = {}  # Of a function's attributes.
        self.has_random = self.has_foreign = False

    def tree(self) -> Iterator[Body]:
        """This body, and then all that are nested in it."""
        yield self
        for op in self.ops:
            for body in op.bodies:
                yield from body.tree()

    def prune(self) -> list[Value]:
        """Drop what is dead, and count the uses of the rest. Returns the outer values in use."""
        for value in self.constants:
            value.readers = 0
        self.outputs = [value.current() for value in self.outputs]
        uses = Counter(self.outputs)  # Of the values whose definition is still to come.
        for value in self.outputs:
            value.readers += 1

        live = []
        self.has_random = self.has_foreign = False
        for op in reversed(self.ops):
            is_foreign = is_live = op.is_foreign
            for result in op.outputs:
                if result and result.producer is op:
                    result.uses = uses.pop(result, 0)
                    is_live = is_live or result.uses > 0
            if not is_live:
                continue
            live.append(op)
            op.update_inputs()
            for value in filter(None, op.inputs):
                value.readers += 1
                uses[value] = uses.get(value, 0) + 1
            if op.bodies:
                op.captures = [*{value: None for body in op.bodies for value in body.prune()}]
                uses.update(op.captures)
                for value in op.captures:
                    value.is_captured = True
            self.has_foreign |= is_foreign
            self.has_random |= op.is_random
        self.ops = live[::-1]
        for value in self.constants:
            value.uses = uses.get(value, 0)
        self.constants = [value for value in self.constants if value.uses]
        return [value for value in uses if value.body is not self]


@functools.lru_cache(maxsize=4096)
def schema_of(kind: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    """An operator's definition. A later opset than onnx knows may have changed any of them."""
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    if not 0 < opset <= newest.get(domain, 1) or kind == "Gradient":
        return None
    try:
        return onnx.defs.get_schema(kind, opset, domain)
    except onnx.defs.SchemaError:
        return None


def attribute_key(op: Op) -> tuple[Any, ...]:
    """Equal for equal attributes. It tells 0.0 from -0.0, which `==` does not."""
    return tuple(sorted((name, _exact(value)) for name, value in op.attrs.items()))


def _exact(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_exact, value))
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            tuple(value.flat) if value.dtype == object else value.tobytes(),
        )
    return repr(value) if type(value) is float else value


def node_proto(op: Op) -> onnx.NodeProto:
    """`op` on its own, with inputs `i0`, `i1`... and outputs `o0`, `o1`..."""
    assert op.schema
    node = onnx.NodeProto(
        op_type=op.type,
        domain=op.domain,
        input=[f"i{index}" if value else "" for index, value in enumerate(op.inputs)],
        output=[f"o{index}" if value else "" for index, value in enumerate(op.outputs)],
    )
    declared: Any = op.schema.attributes
    for name, value in op.attrs.items():
        if hasattr(value, "dtype"):
            value = onnx.numpy_helper.from_array(read(value))
        kind = declared[name].type.value
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return node
