"""Asks onnx and onnxruntime about one operator at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as bindings

from arena.plan._graph import SMALL, Step
from arena.plan._sizes import Size

# onnxruntime's errors have no common base.
KERNEL_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(x for x in vars(bindings).values() if isinstance(x, type) and issubclass(x, Exception)),
)

# An output's type and shape. None stands for whatever is not known, be it an axis or the rank.
Inferred = tuple[ir.DataType | None, list[Size | None] | None]


def names(slots: Iterable[str]) -> list[str]:
    """A node's inputs or outputs, less the optional ones that are left out."""
    return [name for name in slots if name]


def _model(
    step: Step, inputs: list[onnx.ValueInfoProto], constants: Sequence[onnx.TensorProto] = ()
) -> onnx.ModelProto:
    outputs = [helper.make_empty_tensor_value_info(name) for name in names(step.node.output)]
    graph = helper.make_graph([step.node], "step", inputs, outputs, constants)
    opsets = [helper.make_opsetid(*opset) for opset in step.opsets]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _session(model: onnx.ModelProto, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # errors are raised; they need not be printed as well
    options.intra_op_num_threads = threads
    # Each session would otherwise keep its own pool of scratch memory,
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # and its idle threads would take the cores from the session that runs next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


class Kernels:
    """One session for each distinct operator, attributes and input types; shapes are free."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = threads
        self._sessions: dict[object, Any] = {}

    def session(self, step: Step, dtypes: Sequence[ir.DataType]) -> Any:
        key = (step.signature, *dtypes)
        if key not in self._sessions:
            typed = zip(names(step.node.input), dtypes, strict=True)
            inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in typed]
            self._sessions[key] = _session(_model(step, inputs), self._threads)
        return self._sessions[key]

    def evaluate(self, step: Step, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        session = self.session(step, [ir.DataType.from_numpy(array.dtype) for array in arrays])
        return list(session.run(None, dict(zip(names(step.node.input), arrays, strict=True))))


class Inference:
    """The libraries' shape inference, for types and for axes that operators merely pass on.

    Each symbolic length goes in as an opaque name, so the answer holds for all of its values.
    """

    def __init__(self) -> None:
        self._answers: dict[bytes, list[Inferred]] = {}

    def __call__(self, step: Step, *, with_shapes: bool) -> list[Inferred]:
        labels: dict[Size, str] = {}
        inputs, constants = [], []
        for name, tensor in zip(names(step.node.input), step.operands, strict=True):
            wanted = with_shapes and tensor.dtype.is_integer() and tensor.is_within(SMALL)
            contents = tensor.read() if wanted else None
            if contents is not None and contents.dtype != object:
                constants.append(onnx.numpy_helper.from_array(contents, name))
                continue
            shape = [
                dim if isinstance(dim, int) else labels.setdefault(dim, f"size{len(labels)}")
                for dim in tensor.shape
            ]
            inputs.append(
                helper.make_tensor_value_info(name, tensor.dtype, shape if with_shapes else None)
            )
        model = _model(step, inputs, constants)
        key = model.SerializeToString()
        if key not in self._answers:
            self._answers[key] = _infer(model)
        sizes: dict[object, Size] = {label: size for size, label in labels.items()}
        return [
            (dtype, shape and [dim if isinstance(dim, int) else sizes.get(dim) for dim in shape])
            for dtype, shape in self._answers[key]
        ]


def _infer(model: onnx.ModelProto) -> list[Inferred]:
    outputs = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
    answers = [_described(output.type) for output in outputs]
    if all(dtype for dtype, _ in answers):
        return answers
    # onnxruntime also knows its own operators, such as those of com.microsoft.
    with suppress(*KERNEL_ERRORS):
        return [_reported(output) for output in _session(model, 1).get_outputs()]
    return answers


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
