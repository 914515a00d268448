"""The IR: values, nodes and the bodies that hold them.

Every pass edits the IR, and the model changes only when it is written back. So a failure
costs nothing, and an edit is cheap: there are no lists of uses to keep up. A value that is
replaced points to its successor, and `Body.prune` brings operands and counts up to date.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from arena._graph.data import SMALL, Array, Data, Type, bytes_for, bytes_of, describe, read
from arena._graph.schemas import MAY_BE_RANDOM, RANDOM, meaning
from arena._graph.unknowns import unknown as unknown
from arena._host.folding import Refusal

Dim: TypeAlias = Any  # An int, an `UnknownLength`, or in a plan a formula.
Shape: TypeAlias = tuple[Dim, ...]
DeclaredShape: TypeAlias = tuple[int | str | None, ...]  # Numbers, names and blanks.

SCALED = "arena.scaled"  # The key in a tensor's metadata that stands for `Value.is_scaled`.
TINY = 128  # A constant of up to so many bytes weighs no more than the node that computes it.


class Reference(NamedTuple):
    """An attribute that each call of the enclosing function supplies."""

    name: str


class Declaration(NamedTuple):
    """What a model says about a value. It has no `dtype` or `shape` unless that is a tensor."""

    dtype: Type | None
    shape: DeclaredShape | None
    origin: Any  # What the reader made it from.
    is_edited: bool = False


def declared_shape(value: Value | None) -> Shape | None:
    """The shape that the model claims, with a new unknown for each length that is no number."""
    dims = value.declared.shape if value and value.declared else None
    if dims is None:
        return None
    return tuple(d if isinstance(d, int) and d >= 0 else unknown() for d in dims)


def _metadata(part: Any) -> Mapping[str, str]:
    """Of a node or a tensor, be it a message or an object of onnx_ir."""
    entries = {} if part is None else part.metadata_props
    return entries if isinstance(entries, Mapping) else {e.key: e.value for e in entries}


class Value:
    """A tensor, sequence or optional, and what is known about it."""

    __slots__ = (
        *("body", "content", "copies", "data", "declared", "dtype", "is_captured", "is_output"),
        *("name", "producer", "quantization", "readers", "shape", "source", "successor", "tensor"),
        *("_is_scaled", "uses"),
    )

    def __init__(self, body: Body, name: str = "") -> None:
        self.body = body
        self.name = name  # A wish: the writer gives it another if this one is empty or taken.
        self.declared: Declaration | None = None
        self.quantization: dict[str, Value | str] | None = None  # The graph's annotation of it.
        self.source: Any = None  # For the writer: what stands for it in the model.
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
        self.tensor: Any = None  # For the writer: the model's own, if it has this constant.
        self._is_scaled = False
        self.copies = 1  # How many equal constants of the model were merged into this one.

    @property
    def is_annotated(self) -> bool:
        return bool(self.quantization)

    @property
    def is_scaled(self) -> bool:
        """Whether a fold, now or before the model was saved, multiplied a factor into it."""
        return self._is_scaled or SCALED in _metadata(self.tensor)

    @is_scaled.setter
    def is_scaled(self, is_scaled: bool) -> None:
        self._is_scaled = is_scaled

    def quantization_names(self) -> dict[str, str]:
        operands = (self.quantization or {}).items()
        return {key: x if isinstance(x, str) else x.current().name for key, x in operands}

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        shape = self.shape
        return shape if shape is not None and {int}.issuperset(map(type, shape)) else None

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
        return self.data is not None and self.data.size <= SMALL

    def operand(self) -> Data:
        """The constant, as an array if it is small."""
        if type(self.data) is not np.ndarray and self.is_small:
            self.data = read(self.data)
        return self.data

    def become(self, data: Data) -> Value:
        """Turn into a constant."""
        self.data = data
        self.dtype, self.shape = describe(data)
        self.producer = self.content = None
        self.body.constants.append(self)
        return self

    def replace_data(self, data: Data) -> None:
        """Give a constant another value, under the same name."""
        if describe(data) != (self.dtype, self.shape):
            self.declared = None
        self._is_scaled = self.is_scaled
        self.data, self.tensor, self.quantization = data, None, None
        self.dtype, self.shape = describe(data)

    def declare(self, shape: DeclaredShape | None) -> None:
        """Change the shape that the model declares for this tensor. None declares no shape."""
        dtype, old, origin, _ = self.declared or (self.dtype, None, None, False)
        if dtype and shape != old:
            self.declared = Declaration(dtype, shape, origin, is_edited=True)

    def take_name_of(self, other: Value) -> None:
        """Bear the name of a value that this one replaces, and all that is said about it."""
        self.name, self.declared, self.quantization = other.name, other.declared, other.quantization

    def current(self) -> Value:
        """The value that stands in this one's place by now."""
        value = self
        while value.successor is not None:
            value = value.successor
        return value

    def can_yield_to(self, other: Value) -> bool:
        """An output keeps its name, so only a result that can take that name may replace it."""
        if self.quantization and other.quantization and self.quantization != other.quantization:
            return False
        if not self.is_output:
            return True
        # A `Constant` that is still a node may stand for a sparse initializer, and be saved as one.
        is_computed = other.producer is not None and other.producer.type != "Constant"
        return is_computed and other.body is self.body and not other.is_output

    def yield_to(self, other: Value) -> None:
        self.successor = other
        if self.is_output:
            other.is_output = True
            other.take_name_of(self)
        elif self.quantization and not other.quantization:
            other.quantization = self.quantization


class Op:
    """A node. Its attributes are Python values, arrays, `Body`s or `Reference`s."""

    __slots__ = (
        *("attrs", "bodies", "callee", "captures", "domain", "inputs", "node", "opset"),
        *("is_skipped", "is_unknown", "new_name", "outputs", "pending", "refusal", "rewritten"),
        *("kind", "must_be_exact", "schema", "type"),
    )

    def __init__(
        self,
        kind: str,
        inputs: list[Value | None],
        outputs: list[Value | None],
        opset: int,
        *,
        domain: str = "",
        name: str = "",
        node: Any = None,
    ) -> None:
        self.type, self.domain, self.opset, self.new_name = kind, domain, opset, name
        self.node = node  # For the writer: the model's own, unless a pass made this one.
        self.inputs, self.outputs = inputs, outputs
        self.attrs: dict[str, Any] = {}
        # `schema` is None unless its meaning is known. `kind` is the type of a standard operator
        # whose meaning the rules were written for, and empty for any other.
        self.schema, self.kind = meaning(kind, domain, opset)
        self.bodies: Sequence[Body] = ()
        self.captures: Sequence[Value] = ()  # What its bodies read from outside.
        self.callee: Body | None = None
        self.pending = False  # Its results are constant, but not yet judged or computed.
        self.is_unknown = False  # It is neither a valid standard node nor a call.
        self.is_skipped = False
        self.must_be_exact = False  # A step function depends on the last bits of its results.
        self.rewritten = False
        self.refusal: Refusal | None = None
        for value in outputs:
            if value:
                value.producer = self

    @property
    def name(self) -> str:
        own = self.new_name or (self.node is not None and self.node.name)
        return own or next((v.name for v in self.results), "")

    @property
    def metadata(self) -> Mapping[str, str]:
        return _metadata(self.node)

    @property
    def is_sharded(self) -> bool:
        return bool(getattr(self.node, "device_configurations", None))

    @property
    def reads(self) -> list[Value]:
        inputs: Any = self.inputs
        return [*(filter(None, inputs) if None in inputs else inputs), *self.captures]

    @property
    def results(self) -> list[Value]:
        return [*filter(None, self.outputs)]

    @property
    def result(self) -> Value:
        return self.outputs[0] or self.results[0]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def update_inputs(self) -> None:
        for value in self.inputs:
            if value is not None and value.successor is not None:
                self.inputs = [each and each.current() for each in self.inputs]
                return

    def rewrite(self, kind: str, inputs: Sequence[Value | None], **attrs: Any) -> None:
        """Compute the same results in another way."""
        self.type, self.inputs, self.attrs, self.rewritten = kind, list(inputs), attrs, True
        self.look_up()

    def look_up(self) -> None:
        """Take the meaning that its type has in its opset."""
        self.schema, self.kind = meaning(self.type, self.domain, self.opset)

    def forget_meaning(self) -> None:
        self.schema, self.kind = None, ""

    @property
    def is_foreign(self) -> bool:
        """Whether it may do anything at all, so that even an unused one must stay."""
        if self.callee or self.bodies:
            return self.is_unknown or any(body.has_foreign for body in self.inner_bodies)
        return self.is_unknown

    @property
    def inner_bodies(self) -> Sequence[Body]:
        return [self.callee, *self.bodies] if self.callee else self.bodies

    @property
    def is_random(self) -> bool:
        if self.callee or self.bodies:
            return any(body.has_random for body in self.inner_bodies)
        if self.type != "Dropout":
            return self.type in RANDOM
        if self.opset < 7:
            return self.attrs.get("is_test") != 1
        training = self.input(2)
        return training is not None and (not training.is_small or bool(training.operand().any()))


class Body:
    """A graph, a subgraph or a function, with its operators in an order in which they can run."""

    def __init__(self, graph: Any, *, has_initializers: bool) -> None:
        self.graph = graph  # For the writer: the model's own.
        self.has_initializers = has_initializers  # If not, constants are `Constant` nodes.
        self.opset = 0  # Of the standard domain. A function need not import it.
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.constants: list[Value] = []
        self.ops: list[Op] = []
        self.overridable: dict[Value, Value] = {}  # The inputs that have a default, and that.
        self.pinned: list[Value] = []  # What annotations name. Each counts as an output.
        self.defaults: dict[str, Any] = {}  # Of a function's attributes.
        self.has_random = self.has_foreign = False

    def tree(self) -> Iterator[Body]:
        """This body, and then all that are nested in it."""
        yield self
        for op in self.ops:
            for body in op.bodies:
                yield from body.tree()

    def absorb(self, branch: Body) -> None:
        """Take over the values of a subgraph, whose nodes the caller moves here."""
        for value in (*branch.constants, *(v for op in branch.ops for v in op.results)):
            value.body, value.is_output = self, False
        self.constants += branch.constants
        self.pinned += branch.pinned
        for op in branch.ops:
            if op.node is not None and not op.new_name:
                op.new_name = op.node.name or ""  # So that it is checked against those here.

    def annotate(self, value: Value, names: Mapping[str, str], scope: Mapping[str, Value]) -> None:
        """Record a quantisation annotation. The constants that it names stay as they are."""
        value.quantization = {key: scope.get(name, name) for key, name in names.items()}
        for operand in value.quantization.values():
            if not isinstance(operand, str) and operand.data is not None and not operand.is_output:
                operand.is_output = True
                operand.body.pinned.append(operand)

    def prune(self) -> list[Value]:
        """Drop what is dead, and count the uses of the rest. Returns the outer values in use."""
        for value in self.constants:
            value.readers = 0
        self.outputs = [value.current() for value in self.outputs]
        self.pinned = [value.current() for value in self.pinned]
        uses: dict[Value, int] = {}  # Of the values whose definition is still to come.
        for value in self.outputs + self.pinned:
            value.readers += 1
            uses[value] = uses.get(value, 0) + 1

        live = []
        self.has_random = self.has_foreign = False
        for op in reversed(self.ops):  # This runs several times for each node, so it calls little.
            has_inner = op.bodies or op.callee
            is_foreign = is_live = op.is_foreign if has_inner else op.is_unknown
            for result in op.outputs:
                if result is not None and result.producer is op:
                    result.uses = uses.pop(result, 0)
                    if result.uses:
                        is_live = True
            if not is_live:
                continue
            live.append(op)
            op.update_inputs()
            for operand in op.inputs:
                if operand is not None:
                    operand.readers += 1
                    uses[operand] = uses[operand] + 1 if operand in uses else 1
            if op.bodies:
                op.captures = [*{value: None for body in op.bodies for value in body.prune()}]
                for value in op.captures:
                    value.is_captured = True
                    uses[value] = uses.get(value, 0) + 1
            if is_foreign:
                self.has_foreign = True
            if (has_inner or op.type in MAY_BE_RANDOM) and op.is_random:
                self.has_random = True
        self.ops = live[::-1]
        for value in self.constants:
            value.uses = uses.get(value, 0)
        self.constants = [value for value in self.constants if value.uses]
        return [value for value in uses if value.body is not self]
