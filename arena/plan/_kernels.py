"""Asks onnx and onnxruntime about one operator at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from arena._host import one_node
from arena.plan._graph import SMALL, Step
from arena.plan._spans import Size

KERNEL_ERRORS = one_node.errors()

_OLDEST_OPSET = 7  # that onnxruntime supports

# An output's type and shape. None stands for whatever is not known, be it an axis or the rank.
Inferred = tuple[ir.DataType | None, list[Size | None] | None]


def names(slots: Iterable[str]) -> list[str]:
    """A node's inputs or outputs, less the optional ones that are left out."""
    return [name for name in slots if name]


def _unshaped(step: Step, dtypes: Sequence[ir.DataType]) -> list[onnx.ValueInfoProto]:
    typed = zip(names(step.node.input), dtypes, strict=True)
    return [helper.make_tensor_value_info(name, dtype, None) for name, dtype in typed]


def _session(
    step: Step,
    inputs: list[onnx.ValueInfoProto],
    constants: Sequence[onnx.TensorProto] = (),
    threads: int = 1,
) -> Any:
    def at(opsets: Iterable[tuple[str, int]]) -> Any:
        return one_node.session(one_node.model(step.node, inputs, opsets, constants), threads)

    try:
        return at(step.opsets)
    except KERNEL_ERRORS:
        # onnxruntime may not know the model's opset yet, and still have this operator's kernel.
        older = tuple((domain, _first_alike(step, domain, opset)) for domain, opset in step.opsets)
        if older == step.opsets:
            raise
        return at(older)


def _first_alike(step: Step, domain: str, opset: int) -> int:
    """The oldest opset of a domain at which the step means the same."""
    if domain != step.node.domain:
        return min(opset, _OLDEST_OPSET)
    if opset > onnx.defs.onnx_opset_version() or not onnx.defs.has(
        step.node.op_type, opset, domain
    ):
        return opset
    since = onnx.defs.get_schema(step.node.op_type, opset, domain).since_version
    return since if domain else max(since, min(opset, _OLDEST_OPSET))


class Kernels:
    """One session for each distinct operator, attributes and input types; shapes are free."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = threads
        self._sessions: dict[object, Any] = {}

    def session(self, step: Step, dtypes: Sequence[ir.DataType]) -> Any:
        key = (step.signature, *dtypes)
        if key not in self._sessions:
            self._sessions[key] = _session(step, _unshaped(step, dtypes), threads=self._threads)
        return self._sessions[key]

    def evaluate(self, step: Step, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        session = self.session(step, [ir.DataType.from_numpy(array.dtype) for array in arrays])
        return list(session.run(None, dict(zip(names(step.node.input), arrays, strict=True))))


class Inference:
    """The libraries' shape inference, for types and for axes that operators merely pass on.

    Each symbolic length goes in as an opaque name, so the answer holds for all of its values.
    """

    def __init__(self) -> None:
        self._answers: dict[tuple[bytes, ...], list[Inferred]] = {}
        self._types: dict[object, list[ir.DataType | None]] = {}

    def types(self, step: Step) -> list[ir.DataType | None]:
        dtypes = [tensor.dtype for tensor in step.operands]
        if (key := (step.signature, *dtypes)) not in self._types:
            self._types[key] = [dtype for dtype, _ in _infer(step, _unshaped(step, dtypes), [])]
        return self._types[key]

    def __call__(self, step: Step) -> list[Inferred]:
        labels: dict[Size, str] = {}
        inputs, constants = [], []
        for name, tensor in zip(names(step.node.input), step.operands, strict=True):
            wanted = tensor.dtype.is_integer() and tensor.is_within(SMALL)
            contents = tensor.read() if wanted else None
            if contents is not None and contents.dtype != object:
                constants.append(onnx.numpy_helper.from_array(contents, name))
                continue
            shape = [
                dim if isinstance(dim, int) else labels.setdefault(dim, f"size{len(labels)}")
                for dim in tensor.shape
            ]
            inputs.append(helper.make_tensor_value_info(name, tensor.dtype, shape))
        key = step.signature, *(message.SerializeToString() for message in (*inputs, *constants))
        if key not in self._answers:
            self._answers[key] = _infer(step, inputs, constants)
        sizes: dict[object, Size] = {label: size for size, label in labels.items()}
        return [
            (dtype, shape and [dim if isinstance(dim, int) else sizes.get(dim) for dim in shape])
            for dtype, shape in self._answers[key]
        ]


def _infer(
    step: Step, inputs: list[onnx.ValueInfoProto], constants: list[onnx.TensorProto]
) -> list[Inferred]:
    model = one_node.model(step.node, inputs, step.opsets, constants)
    try:
        outputs = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
    except onnx.shape_inference.InferenceError:
        if not (reported := _ask_onnxruntime(step, inputs, constants)):
            raise
        return reported
    answers = [_described(output.type) for output in outputs]
    if all(dtype for dtype, _ in answers):
        return answers
    return _ask_onnxruntime(step, inputs, constants) or answers


def _ask_onnxruntime(
    step: Step, inputs: list[onnx.ValueInfoProto], constants: list[onnx.TensorProto]
) -> list[Inferred]:
    """It knows its own operators, such as those of com.microsoft, and refuses less than onnx."""
    with suppress(*KERNEL_ERRORS):
        return [_reported(output) for output in _session(step, inputs, constants).get_outputs()]
    return []


def _described(proto: onnx.TypeProto) -> Inferred:
    if proto.WhichOneof("value") not in (None, "tensor_type"):
        raise ValueError("it gives a sequence, map or optional, and only tensors can be planned")
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    dims = None if shape is None else [d if isinstance(d, int) else d.value for d in shape]
    return ir.DataType(proto.tensor_type.elem_type) or None, dims


def _reported(output: Any) -> Inferred:
    name = output.type.removeprefix("tensor(").removesuffix(")").upper()
    # A scalar and an unknown rank are both reported as [].
    return ir.DataType.__members__.get(name), output.shape or None
