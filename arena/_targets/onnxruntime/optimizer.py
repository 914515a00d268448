"""Runs onnxruntime's optimiser, a segment at a time, and joins the results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from arena._graph.protos import initializers, reads, rename, subgraphs
from arena._targets.onnxruntime.loading import Rejected, resave
from arena._targets.onnxruntime.machine import BLOCKED, block_size
from arena._targets.onnxruntime.ops import DOMAIN
from arena._targets.onnxruntime.segments import split


def optimize(model: ModelProto, scratch: Path, take: Callable[[TensorProto], None]) -> ModelProto:
    """`model` as onnxruntime would run it on this CPU.

    A weight that stays as it is keeps its location, and is not read. One that the optimiser makes
    comes in its message, and `take(tensor)` may move it out before the next segment's are made.
    """

    def run(piece: ModelProto) -> ModelProto:
        result = resave(piece, scratch / "optimized.onnx", optimize=True)
        _end_shadowing(result.graph, set(), itertools.count())
        for tensor in initializers(result):
            take(tensor)
        # A message frees no memory until it goes as a whole.
        return ModelProto.FromString(result.SerializeToString())

    optimised, segments = None, split(model.graph)
    if len(segments) > 1:
        with suppress(Rejected):  # A cut can hide a shape without which a node does not load.
            optimised = _Joiner(model, segments).join(run)
    optimised = optimised or run(model)
    # onnxruntime drops the functions that stand in for arena's kernels.
    others = [function for function in optimised.functions if function.domain != DOMAIN]
    del optimised.functions[:]
    optimised.functions.extend([*(f for f in model.functions if f.domain == DOMAIN), *others])
    return optimised


def _end_shadowing(graph: GraphProto, outer: set[str], numbers: Iterator[int]) -> None:
    """The optimiser may give one name to results in a graph and in its subgraph, and then fails to
    load what it saved."""
    results = [name for node in graph.node for name in node.output if name]
    if names := {name: f"{name}.arena.{next(numbers)}" for name in results if name in outer}:
        rename(graph, names)
    own = {*results, *names.values(), *(value.name for value in graph.input)}
    own.update(tensor.name for tensor in graph.initializer)
    for node in graph.node:
        for inner in subgraphs(node):
            _end_shadowing(inner, outer | own, numbers)


class _Joiner:
    """Makes a model of each segment, and one model of what the optimiser made of those."""

    def __init__(self, model: ModelProto, segments: list[list[NodeProto]]) -> None:
        self._model, self._segments = model, segments
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._inputs = {value.name for value in model.graph.input}
        self._types = {value.name: value for value in model.graph.input}
        self._imports = [self._imported(nodes) for nodes in segments]
        self._exported = {value.name for value in model.graph.output}.union(*self._imports)
        self._blocked: dict[str, str] = {}  # An exported value's twin in the blocked layout.
        self._joined = GraphProto(name=model.graph.name)
        self._defaults: set[str] = set()
        # Equal for equal models, and the start of none of this one's names.
        self._mark = "/" + "_" * max(map(_leading_underscores, self._exported | self._inputs))

    def _imported(self, nodes: list[NodeProto]) -> list[str]:
        own = {name for node in nodes for name in node.output}
        return list({name: None for node in nodes for name in reads(node) if name not in own})

    def join(self, run: Callable[[ModelProto], ModelProto]) -> ModelProto:
        whole = ModelProto()
        for number, nodes in enumerate(self._segments):
            result = run(self._segment(nodes, self._imports[number]))
            self._append(result.graph, f"{self._mark}_{number}/")
            whole.ir_version = max(whole.ir_version, result.ir_version)
            whole.opset_import.extend(o for o in result.opset_import if o not in whole.opset_import)
            whole.functions.extend(f for f in result.functions if f not in whole.functions)

        graph, joined = self._model.graph, self._joined
        needed = {name for node in joined.node for name in reads(node)}
        needed.update(value.name for value in graph.output)
        nodes = [n for n in joined.node if n.op_type != "ReorderOutput" or n.output[0] in needed]
        inputs = [value for value in graph.input if self._is_input(value.name)]
        unread = [self._weights[v.name] for v in inputs if v.name in self._weights]
        unread = [tensor for tensor in unread if tensor.name not in self._defaults]
        weights = [*joined.initializer, *unread]
        whole.graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, graph.output, weights))
        whole.graph.doc_string = graph.doc_string
        whole.graph.metadata_props.extend(graph.metadata_props)
        whole.ir_version = max(whole.ir_version, 4)  # The initializers are not listed as inputs.
        whole.metadata_props.extend(self._model.metadata_props)
        for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
            setattr(whole, field, getattr(self._model, field))
        return whole

    def _is_input(self, name: str) -> bool:
        """Before IR version 4, an initializer that is listed as an input is still a constant."""
        return name in self._inputs and (self._model.ir_version >= 4 or name not in self._weights)

    def _segment(self, nodes: list[NodeProto], imports: list[str]) -> ModelProto:
        own = [name for node in nodes for name in node.output]
        inputs = [name for name in imports if name in self._types]
        inputs = [name for name in inputs if self._is_input(name) or name not in self._weights]
        outputs = [ValueInfoProto(name=name) for name in own if name in self._exported]
        weights = [self._weights[name] for name in imports if name in self._weights]
        graph = helper.make_graph(nodes, "segment", [], outputs, weights)

        # The optimiser keeps a residual sum in the blocked layout only if it put both terms there
        # itself. A pool of one pixel makes it do so for a term from an earlier segment.
        pooled = {name: f"{self._mark}_/{name}" for name in inputs if name in self._blocked}
        rename(graph, pooled)
        for name, result in pooled.items():
            graph.node.insert(0, helper.make_node("MaxPool", [name], [result], kernel_shape=[1, 1]))
        graph.input.extend(self._types[name] for name in inputs)
        return ModelProto(
            ir_version=max(self._model.ir_version, 4),
            opset_import=self._model.opset_import,
            functions=self._model.functions,
            graph=graph,
        )

    def _append(self, graph: GraphProto, prefix: str) -> None:
        self._types.update({value.name: ValueInfoProto() for value in graph.output})
        for value in graph.output:
            self._types[value.name].CopyFrom(value)
        shared = {value.name for value in (*graph.input, *graph.output)}
        own = [name for node in graph.node for name in node.output]
        own += (tensor.name for tensor in graph.initializer)
        names = {name: prefix + name for name in own if name and name not in shared}
        nodes = self._without_pools(graph, names)
        rename(graph, names)

        for node in nodes:
            node.name = node.name and prefix + node.name
            self._joined.node.append(node)
            if (node.domain, node.op_type) == (BLOCKED, "ReorderOutput"):
                attributes = {each.name: each.i for each in node.attribute}
                if not (attributes.get("channels_last") or attributes["channels"] % block_size()):
                    self._blocked[node.output[0]] = node.input[0]
        for tensor in graph.initializer:
            if tensor.name not in self._defaults:
                self._joined.initializer.append(tensor)
            if tensor.name in shared:
                self._defaults.add(tensor.name)

    def _without_pools(self, graph: GraphProto, names: dict[str, str]) -> list[NodeProto]:
        """The nodes less the pools that `_segment` added. `names` learns what replaces those."""
        nodes = []
        twins: dict[str, str] = {}
        for node in graph.node:
            operand = next(iter(node.input), "")
            if operand in twins and node.op_type == "MaxPool":
                names[node.output[0]] = twins[operand]
            elif operand in self._blocked and node.op_type == "MaxPool":
                names[node.output[0]] = operand
            elif operand in self._blocked and node.op_type == "ReorderInput":
                names[node.output[0]] = twins[node.output[0]] = self._blocked[operand]
            else:
                nodes.append(node)
        return nodes


def _leading_underscores(name: str) -> int:
    name = name.removeprefix("/")
    return len(name) - len(name.lstrip("_"))
