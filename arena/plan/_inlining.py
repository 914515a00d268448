"""Spells out the calls of a model's functions, in time that is linear in the result."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from arena.plan._errors import PlanError

# Sizes are as `_size` counts them. Calls of calls can spell out exponentially many nodes.
_FREE_SIZE = 30_000
_MOST_GROWTH = 128
_DEEPEST = 100
_TOO_LARGE = (
    f"cannot inline the model's functions: their calls make it over {_MOST_GROWTH} times as large, "
    "which is the limit. Inline them first, with onnx.inliner"
)


class Names:
    """Makes names unique: the second `t` becomes `t_2`."""

    def __init__(self, taken: Iterable[str | None] = (), separator: str = "_") -> None:
        self._counts, self._separator = dict.fromkeys(taken, 1), separator

    def unique(self, name: str) -> str:
        found = name
        while found in self._counts:
            self._counts[name] += 1
            found = f"{name}{self._separator}{self._counts[name]}"
        self._counts[found] = 1
        return found


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


def inlined(model: ir.Model) -> ir.Graph:
    """The model's graph, or a copy without calls that shares its inputs and constants."""
    # onnxruntime runs a standard operator even if the model has a function of that name.
    functions = {
        key: function
        for key, function in model.functions.items()
        if not _definition(function.name, function.domain, model.opset_imports)
    }
    if not functions:
        return model.graph
    return _Inliner(model, functions, _size_limit(model.graph, functions)).graph


def _definition(op: str, domain: str, opsets: Mapping[str, int]) -> int | None:
    """The opset that brought the definition which a standard operator has here."""
    if domain in opsets and onnx.defs.has(op, opsets[domain], domain):
        return onnx.defs.get_schema(op, opsets[domain], domain).since_version
    return None


def _size(node: ir.Node) -> int:
    """About 6 for a plain node, and more for one that takes longer to copy and to plan."""
    characters = sum(len(name or "") for name in (node.name, *(v.name for v in node.outputs)))
    items = sum(len(a.value) for a in node.attributes.values() if isinstance(a.value, Sequence))
    if node.op_type != "Constant":  # whose tensor is shared, where others are serialised
        tensors = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
        items += sum(tensor.size for tensor in tensors if tensor is not None)
    return 4 + len(node.inputs) + len(node.outputs) + characters // 64 + items // 16


def _size_limit(main: ir.Graph, functions: Mapping[ir.OperatorIdentifier, ir.Function]) -> int:
    """How large the graph may become. Refuses at once if its calls alone would pass that."""
    bodies = {key: list(function.all_nodes()) for key, function in functions.items()}
    calls = {key: {node.op_identifier() for node in nodes} for key, nodes in bodies.items()}
    try:
        order = [key for key in graphlib.TopologicalSorter(calls).static_order() if key in bodies]
    except graphlib.CycleError as error:
        raise PlanError(
            f"cannot inline function {error.args[1][0][1]!r}: it ends up calling itself"
        ) from None
    outermost = list(main.all_nodes())
    written = sum(_size(node) for nodes in (outermost, *bodies.values()) for node in nodes)
    limit = max(_FREE_SIZE, _MOST_GROWTH * written)
    sizes: dict[ir.OperatorIdentifier, int] = {}

    def spelt_out(nodes: list[ir.Node]) -> int:
        return min(sum(_size(n) + sizes.get(n.op_identifier(), 0) for n in nodes), limit + 1)

    for key in order:
        sizes[key] = spelt_out(bodies[key])
    if spelt_out(outermost) > limit:
        raise PlanError(_TOO_LARGE)
    return limit


@dataclass
class _Call:
    """What the names in a function stand for in one call of it."""

    values: dict[ir.Value, ir.Value | None]  # None for an argument that was left out
    attributes: Mapping[str, ir.Attr]
    function: ir.Function | None = None  # None for the main graph, whose names stay


class _Inliner:
    def __init__(
        self, model: ir.Model, functions: Mapping[ir.OperatorIdentifier, ir.Function], room: int
    ) -> None:
        self._functions, self._room = functions, room
        self._opsets = dict(model.opset_imports)
        nodes = list(model.graph.all_nodes())
        values = [*model.graph.inputs, *(value for node in nodes for value in node.outputs)]
        self._value_names = Names([*model.graph.initializers, *(value.name for value in values)])
        self._node_names = Names(node.name for node in nodes)
        self.graph = self._copy_graph(model.graph, _Call({}, {}), 0)
        self.graph.opset_imports.update(self._opsets)

    def _copy_graph(self, graph: ir.Graph, call: _Call, depth: int) -> ir.Graph:
        inputs = [self._value(value, call) for value in graph.inputs]
        nodes = list(self._copy_nodes(graph, call, depth))
        outputs = [self._value(value, call) for value in graph.outputs]
        return ir.Graph([*filter(None, inputs)], [*filter(None, outputs)], nodes=nodes)

    def _value(self, value: ir.Value | None, call: _Call) -> ir.Value | None:
        """The copy of a value. It is made at its first mention, since nodes may be out of order."""
        if value is not None and value not in call.values:
            name = value.name and (self._value_names.unique(value.name) if call.function else None)
            copy = call.values[value] = ir.Value(
                name=name or value.name,
                type=value.type,
                shape=value.shape,
                const_value=value.const_value,
            )
            copy.meta.update(value.meta)
        return value and call.values[value]

    def _copy_nodes(self, graph: ir.Graph, call: _Call, depth: int) -> Iterator[ir.Node]:
        if depth > _DEEPEST:
            raise PlanError(f"cannot inline calls and subgraphs that nest over {_DEEPEST} deep")
        for node in graph:
            inputs = [self._value(value, call) for value in node.inputs]
            outputs = [*filter(None, (self._value(value, call) for value in node.outputs))]
            attributes = dict(self._attributes(node, call, depth))
            if function := self._functions.get(node.op_identifier()):
                yield from self._spell_out(function, inputs, outputs, attributes, depth)
                continue
            name = node.name
            if call.function:
                self._check_opset(node, call.function)
                name = self._node_names.unique(name or "node")
            copied = attributes.values()
            copy = ir.Node(node.domain, node.op_type, inputs, copied, outputs=outputs, name=name)
            self._room -= _size(copy)  # only now are the attributes that calls pass on known
            if self._room < 0:
                raise PlanError(_TOO_LARGE)
            yield copy

    def _attributes(self, node: ir.Node, call: _Call, depth: int) -> Iterator[tuple[str, ir.Attr]]:
        for name, attribute in node.attributes.items():
            if attribute.ref_attr_name is not None:
                if (given := call.attributes.get(attribute.ref_attr_name)) is not None:
                    yield name, ir.Attr(name, given.type, given.value)
            elif attribute.type == ir.AttributeType.GRAPH:
                yield name, ir.AttrGraph(name, self._copy_graph(attribute.value, call, depth + 1))
            else:
                yield name, attribute

    def _spell_out(
        self,
        function: ir.Function,
        inputs: list[ir.Value | None],
        outputs: list[ir.Value],
        attributes: dict[str, ir.Attr],
        depth: int,
    ) -> Iterator[ir.Node]:
        problem = f"cannot inline function {function.name!r}: a call gives it"
        if len(inputs) > len(function.inputs) or len(outputs) > len(function.outputs):
            raise PlanError(f"{problem} more inputs or outputs than it has")
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in attributes.values()):
            raise PlanError(f"{problem} a graph as an attribute")
        defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
        call = _Call(dict.fromkeys(function.inputs), defaults | attributes, function)
        call.values.update(zip(function.inputs, inputs, strict=False))
        for inner, outer in zip(function.outputs, outputs, strict=False):
            if not outer.name:
                continue
            if inner in call.values or inner.producer() is None:  # an input, or given back twice
                source = self._value(inner, call)
                yield ir.Node("", "Identity", [source], outputs=[outer], name=outer.name)
            else:
                call.values[inner] = outer
        yield from self._copy_nodes(function.graph, call, depth + 1)

    def _check_opset(self, node: ir.Node, function: ir.Function) -> None:
        own = function.opset_imports.get(node.domain)
        if own is None or own == self._opsets.setdefault(node.domain, own):
            return
        meanings = (self._opsets, function.opset_imports)
        if len({_definition(node.op_type, node.domain, opsets) for opsets in meanings}) > 1:
            raise PlanError(
                f"cannot inline function {function.name!r}: {node.op_type} has another definition "
                f"at its opset {own} than at the model's {self._opsets[node.domain]}"
            )
