"""Reads a slot's base weight back from a variant, for DoRA, whose scales depend on it.

The weight may be quantised and laid out in any way. So the slot's own nodes are cut from the
portable graph, and run on unit vectors. A device has protobuf, for onnxruntime, but maybe no onnx.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from arena._targets.onnxruntime.adapter_file import TYPE_CODES
from arena._targets.onnxruntime.sessions import _Options
from arena.onnx.adapters.table import Array, Slot

_BLOCK = 1 << 22  # Elements that one run takes or gives.
_MOST_OPERANDS = 64  # Among the nodes that one layer has become.

# The few fields of onnx.proto that are needed. protobuf carries the others along.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Model": {"graph": (7, "Graph"), "metadata": (14, "*Named")},
    "Graph": {
        "node": (1, "*Node"),
        "name": (2, "string"),
        "initializer": (5, "*Tensor"),
        "input": (11, "*Value"),
        "output": (12, "*Value"),
    },
    "Node": {
        "input": (1, "*string"),
        "output": (2, "*string"),
        "op_type": (4, "string"),
        "attribute": (5, "*Attribute"),
    },
    "Attribute": {"name": (1, "string"), "i": (3, "int64"), "g": (6, "Graph")},
    "Tensor": {"name": (8, "string")},
    "Named": {},
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32")},
}


class BaseWeights:
    """Reads the graph when it is first asked for a weight. `weights` names a bundle's file."""

    def __init__(self, portable: Path, weights: str | None) -> None:
        self._path, self._weights = portable, weights

    def columns(self, slot: Slot) -> Iterator[Array]:
        """The weight, [outputs, all else], in successive blocks of columns."""
        graph, count = self._graph, slot.inputs
        x, y = next(graph.ends(slot), (None, None))
        if x is None or y is None:
            raise ValueError(
                f"DoRA needs the weight of {slot.name!r}, which the variant has folded away, since "
                "the layer's input is constant. Merge this adapter, with adapter=."
            )
        if slot.kind == "conv":
            (filters,) = self._session(graph.cut({}, y)).run(None, {})
            yield filters.reshape(slot.outputs, -1)
            return
        dtype = "int64" if slot.kind == "table" else graph.cast_to(x) or slot.dtype
        session = self._session(graph.cut({x: dtype}, y))
        step = max(1, _BLOCK // max(slot.outputs, 1 if slot.kind == "table" else count))
        for start in range(0, count, step):
            stop = min(count, start + step)
            if slot.kind == "table":
                yield session.run(None, {x: np.arange(start, stop)})[0].T
            else:
                # The last row is all zeros, and gives the bias if the product's node adds one.
                units = np.eye(stop - start + 1, count, start, dtype)
                units[-1] = 0
                (rows,) = session.run(None, {x: units})
                yield (rows[:-1] - rows[-1]).T

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(_model_class().FromString(self._path.read_bytes()))

    def _session(self, model: bytes) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(model, self._options, ["CPUExecutionProvider"])

    @functools.cached_property
    def _options(self) -> onnxruntime.SessionOptions:
        options = _Options()
        options.log_severity_level = 3
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(self._path.parent))
        if self._weights and (file := self._path.with_name(self._weights)).is_symlink():
            options.lend(file)
        return options


class _Graph:
    def __init__(self, model: Any) -> None:
        graphs = [*_graphs_in(model.graph)]
        self._tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._producers: dict[str, Any] = {}
        self._readers: dict[str, list[Any]] = {}
        for node in (node for graph in graphs for node in graph.node):
            self._producers.update(dict.fromkeys(node.output, node))
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
        self._empty = type(model)()
        self._empty.CopyFrom(model)
        self._empty.ClearField("graph")
        self._empty.ClearField("metadata")

    def ends(self, slot: Slot) -> Iterator[tuple[str, str]]:
        """For each call that still reads the weight: its input, and what shows the weight."""
        terms = self._users(slot.input("down"))
        inputs = {node.input[slot.kind == "table"] for node in terms} - self._tensors.keys()
        for base in self._users(slot.input("scale")):
            # The slot's nodes have the base's result as their first operand.
            while base is not None and base.op_type in ("Mul", "Add"):
                base = self._producers.get(base.input[0])
            if base is not None and (x := self._nearest(base, inputs)):
                yield x, base.input[1] if slot.kind == "conv" else base.output[0]

    def cast_to(self, name: str) -> str | None:
        """The type that a Cast gave a value: arena's kernels get float16 operands as float32."""
        node = self._producers.get(name)
        if node is None or node.op_type != "Cast":
            return None
        code = next(attribute.i for attribute in node.attribute if attribute.name == "to")
        return next(str(dtype) for dtype, own in TYPE_CODES.items() if own == code)

    def _users(self, name: str) -> Iterator[Any]:
        """The nodes that compute with a value, which may be turned or widened for them."""
        for node in self._readers.get(name, ()):
            is_step = node.op_type in ("Transpose", "Cast")
            yield from self._users(node.output[0]) if is_step else [node]

    def _nearest(self, node: Any, wanted: set[str]) -> str | None:
        names = [*node.input]
        for name in names:
            if name in wanted:
                return str(name)
            if name in self._producers and len(names) < _MOST_OPERANDS:
                names += self._producers[name].input
        return None

    def cut(self, inputs: dict[str, str], output: str) -> bytes:
        """The model that computes one value from others, with every default as a constant."""
        model = type(self._empty)()
        model.CopyFrom(self._empty)
        graph, seen = model.graph, {"", *inputs}

        def add(name: str) -> None:
            if name in seen:
                return
            seen.add(name)
            if name in self._tensors:
                graph.initializer.append(self._tensors[name])
                return
            node = self._producers[name]
            seen.update(node.output)
            for operand in node.input:
                add(operand)
            graph.node.append(node)

        add(output)
        graph.name = "slot"
        graph.node.add(op_type="Identity", input=[output], output=[f"{output}.read"])
        graph.output.add(name=f"{output}.read")
        for name, dtype in inputs.items():
            graph.input.add(name=name).type.tensor_type.elem_type = TYPE_CODES[np.dtype(dtype)]
        message: bytes = model.SerializeToString()
        return message


def _graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs_in(attribute.g)


@functools.cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file: Any = descriptor_pb2.FileDescriptorProto(name="slots.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, written) in fields.items():
            kind = written.lstrip("*")
            label = "LABEL_OPTIONAL" if kind == written else "LABEL_REPEATED"
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=label, **typed)
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
