"""From a model to the folder's picture of it."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

import arena
from arena.onnx._fold.data import Data, encoded, from_tensor, read
from arena.onnx._fold.graph import Body, Op, Reference, Value, schema_of
from arena.onnx._fold.shapes import declared_dtype, declared_shape

MAX_NESTING = 64

_Kind = ir.AttributeType
_LITERALS = {"float": np.float32, "int": np.int64, "string": object}


class Unsorted(Exception):
    """A node comes before one that it reads from."""


def literal(name: str, value: Any) -> Data:
    """The value of a `Constant` with this attribute."""
    if name == "value":
        return value
    dtype = _LITERALS[name.removeprefix("value_").removesuffix("s")]
    return encoded(np.array(value, object)) if dtype is object else np.array(value, dtype)


class Program:
    """The picture of a whole model. Making it reads no weight, and changes nothing.

    Plain tensors, such as other people's passes leave, are copied into the arena.
    """

    def __init__(self, ctx: arena.Context, model: ir.Model, *, keep_constant_nodes: bool) -> None:
        self.ctx = ctx
        self.model = model
        self.nodes: list[ir.Node] = []  # All that the model has now.
        self.constants: set[ir.Value] = set()  # Its initializers that no caller can override.
        self._keep_constant_nodes = keep_constant_nodes
        self._values: dict[ir.Value, Value] = {}
        self.functions = {
            key: Body(function.graph, has_initializers=False)
            for key, function in model.functions.items()
        }
        for key, function in model.functions.items():
            body = self.functions[key]
            given = (a for a in function.attributes.values() if a.value is not None)
            body.defaults = {a.name: self._attribute(a) for a in given}
            self._read(body, {**model.opset_imports, **function.opset_imports}, 0)
        self.main = Body(model.graph, has_initializers=True)
        self._read(self.main, model.opset_imports, 0)
        self.roots = self._callees_first()
        # A function that nothing calls is the model's own business.
        self._entries = {*self.roots}.difference(*map(_callees, self.roots))

    def bodies(self) -> list[Body]:
        return [body for root in self.roots for body in root.tree()]

    def prune(self) -> None:
        """Drop what is dead, functions whose last call is gone included, and count uses."""
        for root in self.roots:
            root.prune()
        if self.functions:
            live = set(self._entries)
            for root in reversed(self.roots):
                if root in live:
                    live |= _callees(root)
            self.roots = [root for root in self.roots if root in live]

    def let_go(self) -> None:
        """Drop the picture's blobs, which its cycles would keep from an eager context."""
        for value in (*self._values.values(), *(v for b in self.bodies() for v in b.constants)):
            value.data = value.tensor = value.source = value.declared = None
        self.nodes, self.constants, self._values = [], set(), {}

    def _callees_first(self) -> list[Body]:
        calls = {body: _callees(body) for body in self.functions.values()}
        try:
            return [*graphlib.TopologicalSorter(calls).static_order(), self.main]
        except graphlib.CycleError:
            raise arena.FormatError("the model's functions call each other in a cycle") from None

    def _read(self, body: Body, opsets: Mapping[str, int], depth: int) -> None:
        if depth > MAX_NESTING:
            raise arena.FormatError(f"subgraphs are nested more than {MAX_NESTING} deep")
        graph = body.graph
        is_main = graph is self.model.graph
        # Before IR version 4 every initializer had to be an input. Since then, one that is an
        # input is only a default.
        listed = is_main and self.model.ir_version < 4
        annotated = _annotation_operands(graph)
        for source in graph.inputs:
            if not (listed and source.is_initializer()):
                value = self._define(body, source)
                body.inputs.append(value)
                # A loop may change the shape of what it carries, whatever its body declares.
                value.shape = declared_shape(source) if is_main else None
        for source in graph.initializers.values():
            if source in self._values:
                continue
            value = self._define(body, source)
            if source.const_value is not None and source.name not in annotated:
                value.become(from_tensor(self.ctx, source.const_value))
                value.tensor = source.const_value
                self.constants.add(source)
        for node in graph:
            self._read_node(body, node, opsets, depth)
        for source in graph.outputs:
            body.outputs.append(self._output(body, source, opsets))
            body.outputs[-1].is_output = True

    def _define(self, body: Body, source: ir.Value) -> Value:
        value = self._values[source] = Value(body, source)
        value.dtype = declared_dtype(source)
        return value

    def _find(self, body: Body, source: ir.Value) -> Value:
        if value := self._values.get(source):
            return value
        if source.producer() is not None:
            raise Unsorted
        return Value(body, source)  # Nothing defines it: that is for the runtime to report.

    def _output(self, body: Body, source: ir.Value, opsets: Mapping[str, int]) -> Value:
        value = self._find(body, source)
        if source not in self._values and body.graph is not self.model.graph:
            named = (v for v in reversed(self._values.values()) if v.name == source.name)
            value = next(named, value)
        if value.body is body:
            return value
        # A subgraph gives back an outer value, which may be renamed or replaced out there.
        copy = Value(body)
        copy.declared = source
        body.ops.append(Op("Identity", [value], [copy], opsets.get("", 0)))
        return copy

    def _read_node(self, body: Body, node: ir.Node, opsets: Mapping[str, int], depth: int) -> None:
        self.nodes.append(node)
        domain = node.domain
        opset = opsets.get(domain) or (0 if domain else opsets.get("ai.onnx", 0))
        inputs = [None if v is None or v.name == "" else self._find(body, v) for v in node.inputs]
        attrs: dict[str, Any] = {}
        bodies = []
        is_bound = True
        for name, attribute in node.attributes.data.items():
            if attribute.ref_attr_name is not None:
                attrs[name], is_bound = Reference(attribute.ref_attr_name), False
            elif attribute.type in (_Kind.GRAPH, _Kind.GRAPHS):
                many = attribute.type == _Kind.GRAPHS
                for graph in attribute.value if many else [attribute.value]:
                    modern = body.has_initializers and self.model.ir_version >= 4
                    attrs[name] = Body(graph, has_initializers=modern)
                    bodies.append(attrs[name])
                    self._read(attrs[name], opsets, depth + 1)
            else:
                attrs[name] = self._attribute(attribute)
        outputs = [None if v.name == "" else self._define(body, v) for v in node.outputs]

        op = Op(node.op_type, inputs, outputs, opset, domain=domain, node=node)
        op.attrs, op.bodies = attrs, bodies
        op.callee = self.functions.get(node.op_identifier()) if self.functions else None
        op.is_unknown = not (op.callee or _is_valid(op, node))
        if op.callee or op.is_unknown or not is_bound:
            op.schema = None
        if op.kind == "Constant" and len(attrs) == 1 and not self._keep_constant_nodes:
            op.result.become(literal(*next(iter(attrs.items()))))
            if "value" in attrs:
                op.result.tensor = node.attributes["value"].value
            return
        if op.kind == "ConstantOfShape" and "value" in attrs:
            attrs["value"] = read(attrs["value"])
        body.ops.append(op)

    def _attribute(self, attribute: ir.Attr) -> Any:
        if attribute.type == _Kind.TENSOR:
            return from_tensor(self.ctx, attribute.value)
        if attribute.type == _Kind.TYPE_PROTO:
            return repr(attribute.value)
        return attribute.value


def _is_valid(op: Op, node: ir.Node) -> bool:
    """Whether a node has the form that its schema asks for, which the passes then rely on."""
    if op.schema is None or not any(op.outputs):
        return False
    kinds, required, is_optional, inputs, outputs = _form(op.type, op.domain, op.opset)
    if len(op.inputs) not in inputs or len(op.outputs) not in outputs or required - op.attrs.keys():
        return False
    absent = (index for index, value in enumerate(op.inputs) if value is None)
    if None in op.inputs and not all(is_optional[min(i, len(is_optional) - 1)] for i in absent):
        return False
    return not op.attrs or all(
        kinds.get(name) == a.type for name, a in node.attributes.data.items()
    )


@functools.lru_cache(maxsize=4096)
def _form(
    kind: str, domain: str, opset: int
) -> tuple[dict[str, int], set[str], list[bool], range, range]:
    schema: Any = schema_of(kind, domain, opset)
    return (
        {name: attribute.type.value for name, attribute in schema.attributes.items()},
        {name for name, attribute in schema.attributes.items() if attribute.required},
        [formal.option == schema.FormalParameterOption.Optional for formal in schema.inputs],
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
    )


def _callees(root: Body) -> set[Body]:
    return {op.callee for body in root.tree() for op in body.ops if op.callee}


def _annotation_operands(graph: ir.Graph) -> set[str]:
    """The initializers that quantisation annotations name."""
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    annotations = (value.meta.get("quant_parameter_tensor_names", {}) for value in values)
    return {name for annotation in annotations for name in annotation.values()}
