"""Runs a model in onnxruntime a part at a time, on all feeds, so that few weights are in memory.

Between the parts, activations are blobs, and those that no later node reads are collected.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

import arena
from arena._graph.data import Array, is_float, type_of
from arena._graph.io.message import Serialized
from arena._graph.protos import reads
from arena._host import c_heap, one_node
from arena.onnx._runtime import buffers
from arena.onnx._runtime.hoisting import hoist
from arena.onnx._session import session_of
from arena.onnx.quantization._samples import Feed

_PART_BYTES, _PART_WEIGHTS = 16 << 20, 8
_NOT_NUMPY = re.compile(r"^tensor\((bfloat|float[48]|u?int[24]\))")


class Run:
    """One feed on its way through the model, with some weights of its own."""

    def __init__(
        self, sample: int, feed: Feed, weights: Mapping[str, arena.Blob] | None = None
    ) -> None:
        self.sample, self.weights = sample, weights or {}
        self.values: dict[str, Any] = dict(feed)


class Observer:
    """Sees a model run. Blobs that it makes do not outlast its call."""

    def wants_operand(self, node: NodeProto) -> bool:
        return False

    def operand(self, node: NodeProto, array: Array) -> None:
        """The first operand of a node that it wants."""

    def output(self, run: Run, index: int, array: Array) -> None:
        """An output of the model that has floats. Those of a sequence or a map come in a row."""

    def passed(self, nodes: Sequence[NodeProto]) -> None:
        """No further run will reach these nodes."""


def run_in_stages(
    ctx: arena.Context,
    model: Serialized,
    runs: Sequence[Run],
    observer: Observer,
    progress: Callable[[float], None],
    configure: Callable[[Any], object] | None = None,
) -> None:
    """Uses `model` up, and leaves no blob. Raises ValueError if onnxruntime fails."""
    graph = model.proto.graph
    with ctx.speculate():
        stages = _Stages(ctx, model, runs, observer, progress, configure)
        stages.run(graph, graph.node, runs, {}, set())
    c_heap.trim()


class _Stages:
    def __init__(
        self,
        ctx: arena.Context,
        model: Serialized,
        runs: Sequence[Run],
        observer: Observer,
        progress: Callable[[float], None],
        configure: Callable[[Any], object] | None,
    ) -> None:
        self._ctx, self._proto, self._runs = ctx, model.proto, runs
        self._observer, self._progress, self._configure = observer, progress, configure
        self._weights = {weight.message.name: weight for weight in hoist(*model)}
        self._unseen = {name: weight.nbytes for name, weight in self._weights.items()}
        self._total, self._trimmer = sum(self._unseen.values()), c_heap.Trimmer()
        graph = model.proto.graph
        self._types = {value.name: value.type for value in graph.input}
        self._outputs = {value.name: index for index, value in enumerate(graph.output)}

    def run(
        self,
        graph: GraphProto,
        nodes: Sequence[NodeProto],
        runs: Sequence[Run],
        outer: Mapping[str, TensorProto],
        kept: set[str],
    ) -> None:
        """Take `runs` through `nodes`, and leave them the values that are `kept`."""
        constants = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
        parts = list(self._cut(nodes, constants))
        last_read = {name: at for at, part in enumerate(parts) for name in _reads(part)}
        outputs = self._outputs if graph is self._proto.graph else {}
        for at, part in enumerate(parts):
            results = [name for node in part for name in node.output if name]
            at_stake = {*results, *(name for run in runs for name in run.values)}
            needed = {name for name in at_stake if name in kept or last_read.get(name, -1) > at}
            if self._is_opened(part[0], constants):
                self._run_branches(part[0], runs, constants, needed, outputs)
            else:
                wanted = [name for name in results if name in needed or name in outputs]
                if runs:
                    self._run_part(graph, part, runs, constants, wanted, needed, outputs)
                self._observer.passed(part)
            for run in runs:
                run.values = {name: x for name, x in run.values.items() if name in needed}
            self._ctx.gc([run.values for run in self._runs])
            for name in _reads(part):
                self._unseen.pop(name, None)
            self._progress(1 - sum(self._unseen.values()) / (self._total or 1))

    def _is_opened(self, node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
        """A whole model may lie in an If, as a decoder does that runs with or without a cache."""
        if (node.domain, node.op_type) != ("", "If") or node.input[0] in constants:
            return False
        return not self._weights.keys().isdisjoint(reads(node))

    def _cut(
        self, nodes: Iterable[NodeProto], constants: Mapping[str, TensorProto]
    ) -> Iterator[list[NodeProto]]:
        part: list[NodeProto] = []
        sizes: list[int] = []
        for node in nodes:
            own = [self._weights[name].nbytes for name in reads(node) if name in self._weights]
            matrices = sum(size > 16 << 10 for size in sizes + own)
            is_full = own and (sum(sizes + own) > _PART_BYTES or matrices > _PART_WEIGHTS)
            if part and (is_full or any(self._is_opened(n, constants) for n in (node, part[0]))):
                yield part
                part, sizes = [], []
            part.append(node)
            sizes += own
        if part:
            yield part

    def _run_branches(
        self,
        node: NodeProto,
        runs: Sequence[Run],
        constants: Mapping[str, TensorProto],
        needed: set[str],
        outputs: Mapping[str, int],
    ) -> None:
        aliases = {f"{name}/of the branch": name for name in node.output}
        taking: dict[str, list[Run]] = {"then_branch": [], "else_branch": []}
        for run in runs:
            taking["then_branch" if _fed(run.values[node.input[0]]) else "else_branch"].append(run)
        # A branch that no run takes goes first, so that the observer does not wait for it.
        for attribute in sorted(node.attribute, key=lambda each: len(taking[each.name])):
            branch, kept = attribute.g, (needed - {*node.output}) | aliases.keys()
            pairs = zip(branch.output, aliases, strict=True)
            copies = [helper.make_node("Identity", [old.name], [new]) for old, new in pairs]
            self.run(branch, [*branch.node, *copies], taking[attribute.name], constants, kept)
        for alias, name in aliases.items() if runs else ():
            self._types[name] = self._types[alias]
            for run in runs:
                run.values[name] = run.values.pop(alias)
                if name in outputs:
                    self._show(run, outputs[name], _fed(run.values[name]))

    def _show(self, run: Run, index: int, output: Any) -> None:
        if (array := _floats(output)) is not None:
            self._observer.output(run, index, array)

    def _run_part(
        self,
        graph: GraphProto,
        part: list[NodeProto],
        runs: Sequence[Run],
        constants: Mapping[str, TensorProto],
        wanted: list[str],
        needed: set[str],
        outputs: Mapping[str, int],
    ) -> None:
        observer, read_here = self._observer, _reads(part)
        produced = {name for node in part for name in node.output}
        watched = [node for node in part if observer.wants_operand(node)]
        wanted = [*dict.fromkeys(wanted + [n.input[0] for n in watched if n.input[0] in produced])]
        if not wanted:
            return
        own = {run.weights[name] for run in runs for name in read_here if name in run.weights}
        borrowed = buffers.borrow(own, from_files=True)
        session = self._session(graph, part, runs, constants, wanted)
        types = {each.name: each.type for each in (*session.get_inputs(), *session.get_outputs())}
        self._types |= {name: _parsed(types[name]) for name in wanted}
        is_plain = not any(map(_NOT_NUMPY.match, types.values()))
        for run in runs:
            feed = {name: _fed(run.values[name]) for name in read_here if name in run.values}
            for name in read_here:
                if (blob := run.weights.get(name)) is not None:
                    feed[name] = borrowed[blob].view(blob.dtype).reshape(blob.shape)
            try:
                results = session.run(None, feed) if is_plain else one_node.run(session, feed)
            except one_node.errors() as error:
                raise ValueError(f"the model fails on samples[{run.sample}]: {error}") from None
            feed |= zip(wanted, results, strict=True)
            for node in watched:
                if node.input[0] in feed:
                    observer.operand(node, feed[node.input[0]])
            for name in wanted:
                is_tensor = isinstance(feed[name], np.ndarray) and feed[name].dtype != object
                if name in outputs:
                    self._show(run, outputs[name], feed[name])
                if name in needed:
                    run.values[name] = self._ctx.put(feed[name]) if is_tensor else feed[name]
            del results, feed  # Before the next run makes its own.
            self._trimmer.check()

    def _session(
        self,
        graph: GraphProto,
        part: list[NodeProto],
        runs: Sequence[Run],
        constants: Mapping[str, TensorProto],
        outputs: list[str],
    ) -> Any:
        model = onnx.ModelProto(
            ir_version=max(4, self._proto.ir_version),
            opset_import=self._proto.opset_import,
            functions=self._proto.functions,
            graph=GraphProto(name="part", node=part, output=[{"name": name} for name in outputs]),
        )
        weights, sparse = [], {each.values.name: each for each in graph.sparse_initializer}
        for name in _reads(part):
            if (blob := runs[0].weights.get(name)) is not None:
                dtype = helper.np_dtype_to_tensor_dtype(blob.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, dtype, blob.shape))
                continue
            if any(name in run.values for run in runs):
                model.graph.input.add(name=name, type=self._types[name])
            if name in sparse:
                model.graph.sparse_initializer.append(sparse[name])
            elif name in constants:
                model.graph.initializer.append(constants[name])
                if weight := self._weights.get(name):
                    weights.append(weight._replace(message=model.graph.initializer[-1]))
        try:
            return session_of(model, weights, configure=self._set_options)
        except one_node.errors() as error:
            raise ValueError(f"samples need a model that onnxruntime can run: {error}") from None

    def _set_options(self, options: Any) -> None:
        import onnxruntime

        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # Errors are raised; they need not be printed as well.
        options.intra_op_num_threads = 1  # The bits of a sum may depend on how it is shared out.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if self._configure:
            self._configure(options)


def _reads(nodes: Iterable[NodeProto]) -> list[str]:
    return [*dict.fromkeys(name for node in nodes for name in reads(node))]


def _fed(value: Any) -> Any:
    return value.numpy() if isinstance(value, arena.Blob) else value


def _floats(value: Any) -> Array | None:
    if isinstance(value, dict):
        value = np.array([*value.values()])
    elif isinstance(value, list):
        parts = [part.ravel() for part in map(_floats, value) if part is not None]
        value = np.concatenate(parts) if parts else np.empty(0, np.float32)
    return value if isinstance(value, np.ndarray) and is_float(type_of(value.dtype)) else None


def _parsed(text: str) -> TypeProto:
    """A type as onnxruntime spells it, such as "seq(tensor(float))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parsed(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parsed(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), _parsed(value))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((inner or kind).upper()), None)
