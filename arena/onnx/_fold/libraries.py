"""The long tail of operators, computed by onnxruntime and by onnx's reference implementation.

Each has faults of its own, so on small operands both run, and the node is left if they differ.
On big ones, for which the reference is too slow, onnxruntime computes alone. Both are imported
only when a node needs them.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from arena._host.folding import Refusal
from arena.onnx._graph.data import FLOATS, Array, Type, encoded, is_float, type_of
from arena.onnx._graph.ir import Op, node_proto

_CHECKED_STEPS = 1 << 16

# The reference gives these operators their latest meaning, which began with this opset.
_REFERENCE_SINCE = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], 13),
    "BatchNormalization": 14,
    "GroupNormalization": 21,
    "Resize": 11,
    "RoiAlign": 16,
}
_TOLERANCE = {Type.FLOAT16: 4e-3, Type.BFLOAT16: 3e-2}


def compute(
    op: Op, operands: Sequence[Array | None], steps: int, afford_reference: Callable[[], None]
) -> list[Array]:
    """The results that `op` names. `afford_reference` may refuse the slow way."""
    try:
        node = node_proto(op)
        feeds = {f"i{i}": _decoded(x) for i, x in enumerate(operands) if x is not None}
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal("unsupported", f"its attributes or strings are unusual: {error}") from None
    runtime = _run_onnxruntime(op, node, feeds)
    if runtime is not None and steps > _CHECKED_STEPS and not _is_disputed(op, feeds):
        return runtime
    if runtime is None or steps > _CHECKED_STEPS:
        afford_reference()
    reference = _run_reference(op, node, feeds)
    if reference is None:
        if runtime is None:
            raise Refusal("unsupported", "neither onnxruntime nor onnx.reference computes it")
        return runtime
    witness = runtime or _run_in_float32(op, node, feeds)
    if witness and not all(map(_agree, reference, witness)):
        raise Refusal("undefined", "onnxruntime and onnx.reference give different results")
    return reference


def _is_disputed(op: Op, feeds: dict[str, Array]) -> bool:
    """Where onnxruntime is known to depart from the specification, it is always checked."""
    integers = [x for x in feeds.values() if x.dtype.kind in "iu" and x.size]
    if op.type.startswith("Reduce") and feeds["i0"].dtype.kind in "iu":
        return True  # It accumulates integers in doubles, and saturates where others wrap.
    if any(x.itemsize == 8 and max(int(x.max()), -int(x.min())) > 2**53 for x in integers):
        return True  # Other operators, too, go through doubles.
    if op.type == "Attention":
        return bool(op.attrs.get("is_causal"))
    return op.type == "AveragePool" and bool(op.attrs.get("ceil_mode") or "dilations" in op.attrs)


def _decoded(x: Array) -> Array:
    if x.dtype != object:
        return np.asarray(x, order="C")
    return np.array([text.decode() for text in x.flat], object).reshape(x.shape)


def _arrays(results: Sequence[Any]) -> list[Array] | None:
    if not all(isinstance(x, np.ndarray | np.generic) for x in results):
        return None
    return [encoded(np.asarray(x)) if x.dtype.kind in "OSU" else np.asarray(x) for x in results]


def _model(op: Op, node: onnx.NodeProto, feeds: dict[str, Array]) -> onnx.ModelProto:
    assert op.schema
    describe = onnx.helper.make_tensor_value_info
    inputs = [describe(name, type_of(x.dtype), x.shape) for name, x in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    # The oldest opset in which it means the same is the likeliest to be implemented.
    opsets = {"": 13, op.domain: min(op.opset, max(op.schema.since_version, 7))}
    return onnx.helper.make_model(
        onnx.helper.make_graph([node], "node", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in opsets.items()],
        ir_version=10,
    )


def _run_onnxruntime(op: Op, node: onnx.NodeProto, feeds: dict[str, Array]) -> list[Array] | None:
    """None if it lacks the operator or a type."""
    import onnxruntime

    if any(x.dtype.isbuiltin != 1 for x in feeds.values()):
        return None
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    try:
        model = _model(op, node, feeds).SerializeToString()
        session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception:  # Its errors share no base class.
        return None
    exotic = ("float8", "float6", "float4", "int4", "int2", "bfloat16")
    if any(name in output.type for output in session.get_outputs() for name in exotic):
        return None
    try:
        return _arrays(session.run(None, feeds))
    except Exception as error:
        cause = str(error).rpartition("Status Message: ")[2].strip().partition("\n")[0]
        cause = re.sub(r"^/\S+:\d+ .*\) (const )?(\[with .*?\] )?", "", cause)  # Its C++ source.
        raise Refusal("undefined", f"onnxruntime fails on it: {cause}") from None


def _run_in_float32(op: Op, node: onnx.NodeProto, feeds: dict[str, Array]) -> list[Array] | None:
    """A second opinion for the floats that onnxruntime lacks."""
    others = {name for name, x in feeds.items() if type_of(x.dtype) in FLOATS - {Type.FLOAT}}
    if not others or "Cast" in op.type or "Quantize" in op.type:
        return None
    return _run_onnxruntime(op, node, feeds | {n: feeds[n].astype(np.float32) for n in others})


def _run_reference(op: Op, node: onnx.NodeProto, feeds: dict[str, Array]) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator

    if not op.domain and op.opset < _REFERENCE_SINCE.get(op.type, 0):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            copies = {name: x.copy() for name, x in feeds.items()}  # Some write to their inputs.
            results: Any = ReferenceEvaluator(_model(op, node, feeds)).run(None, copies)
    except Exception:  # Whatever NumPy raises inside it.
        return None
    return _arrays(results)


def _agree(a: Array, b: Array) -> bool:
    dtype = type_of(a.dtype)
    if a.shape != b.shape:
        return False
    if not is_float(dtype):
        return bool(np.array_equal(a, b))
    a, b = a.astype(np.float64), b.astype(np.float64)
    tolerance = _TOLERANCE.get(dtype, 2e-5)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=tolerance, atol=tolerance * scale / 4, equal_nan=True)
