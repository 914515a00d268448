"""The long tail of operators, computed by onnxruntime and by onnx's reference implementation.

onnxruntime is the witness wherever it has the kernel. Each has faults of its own, so on small
operands both run, and the node is left if they differ. The reference is believed alone only where
it is known to follow the node's opset. Both are imported only when a node needs them.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from blake3 import blake3

from arena._graph.attributes import node_proto
from arena._graph.data import (
    FLOATS,
    Array,
    Data,
    Type,
    describe,
    encoded,
    is_float,
    type_of,
)
from arena._graph.ir import Op
from arena._graph.packing_ops import KERNELS as PACKING
from arena._graph.schemas import schema_of
from arena._host import one_node
from arena._host.folding import Refusal
from arena.onnx._fold.exactness import FEEDS_A_STEP, needs_onnxruntime
from arena.onnx._fold.questions import everywhere

_Feeds = dict[str, Array]
Function = Callable[[Sequence[Array | None]], Array]

# The most steps for which the reference checks onnxruntime, by its own count and as it takes them.
_CHECKED_STEPS, _CHECKED_REFERENCE_STEPS = 1 << 16, 1 << 26

# The reference computes these in whole arrays, and those an element at a time.
_VECTORISED = frozenset(
    {"Cast", "DequantizeLinear", "Gemm", "MatMul", "QuantizeLinear"}
    | {f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")}
)
_LOOPED = frozenset(
    {"AveragePool", "Col2Im", "ConvTranspose", "DeformConv", "GatherND", "GridSample", "LpPool"}
    | {"MaxPool", "MaxUnpool", "MelWeightMatrix", "NegativeLogLikelihoodLoss", "NonMaxSuppression"}
    | {"Resize", "RoiAlign", "Scatter", "ScatterElements", "ScatterND", "SoftmaxCrossEntropyLoss"}
    | {"StringNormalizer", "TensorScatter", "TfIdfVectorizer"}
)

# The reference gives these operators their latest meaning, which began with this opset.
_REFERENCE_SINCE = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], 13),
    "BatchNormalization": 14,
    "GroupNormalization": 21,
    "Resize": 11,
    "RoiAlign": 16,
}
_OLDEST_FOLLOWED = 11  # It follows no definition that had been replaced by this opset.

# It takes integers through floats for these, and the schema does not say how to round.
_ROUNDING = frozenset(
    {"Erf", "Gemm", "GridSample", "Pow", "Resize", "Shrink", "Upsample"}
    | {f"Reduce{kind}" for kind in ("L2", "LogSum", "LogSumExp", "Mean")}
)
_WITHOUT_INFINITY = (Type.FLOAT8E4M3FNUZ, Type.FLOAT8E5M2FNUZ)
_TOLERANCE = {Type.FLOAT16: 4e-3, Type.BFLOAT16: 3e-2}


def compute(
    op: Op, operands: Sequence[Array | None], steps: int, afford_reference: Callable[[int], None]
) -> list[Array]:
    """The results that `op` names. `afford_reference(steps)` may refuse the slow way."""
    try:
        node = node_proto(op)
        feeds = _feeds(operands)
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal("unsupported", f"its attributes or strings are unusual: {error}") from None
    _check_defined(op, operands)
    runtime = _run_onnxruntime(op, node, feeds)
    if runtime and op.must_be_exact and op.type in PACKING:
        # A kernel sums in another order once it has packed a constant, which it may or may not do.
        packed = _run_onnxruntime(op, node, feeds, as_constants=True)
        if not (packed and all(map(np.array_equal, runtime, packed))):
            raise Refusal("undefined", FEEDS_A_STEP)
    slow_steps = steps * slowness(op)
    is_cheap = steps <= _CHECKED_STEPS and slow_steps <= _CHECKED_REFERENCE_STEPS
    if runtime and not (is_cheap or _is_disputed(op, operands)):
        return runtime
    if not (runtime and is_cheap):
        afford_reference(slow_steps)
    witness = runtime or _run_in_float32(op, node, feeds)
    if not (witness or _reference_follows_schema(op, feeds)):
        raise Refusal("unsupported", "onnxruntime lacks it, and onnx.reference is not exact for it")
    reference = _run_reference(op, node, feeds)
    if reference is None:
        if runtime is None:
            raise Refusal("unsupported", "neither onnxruntime nor onnx.reference computes it")
        return runtime
    if witness and not all(map(_agree, reference, witness)):
        raise Refusal("undefined", "onnxruntime and onnx.reference give different results")
    if runtime and (op.must_be_exact or op.type == "Range"):
        return runtime
    if needs_onnxruntime(op, (type_of(x.dtype) for x in reference)):
        raise Refusal("undefined", FEEDS_A_STEP)
    return reference  # It is the more precise.


def checked(op: Op, steps: int) -> Function:
    """`compute` for a node with one result, to be called from any thread."""
    lock = threading.Lock()  # The filters of warnings are the whole process's.

    def function(operands: Sequence[Array | None]) -> Array:
        with lock:
            return compute(op, operands, steps, lambda _: None)[0]

    return function


def trusted_runtime(
    op: Op, operands: Sequence[Data], sample: Sequence[Array | None], cut: Sequence[int]
) -> tuple[Function, bytes] | None:
    """onnxruntime's kernel and its digest, if it needs no check on any rows of the `cut` operands.

    `sample` is the operands with a few of those rows.
    """
    _check_defined(op, operands)
    if _is_disputed(op, operands):
        return None
    import onnxruntime

    feeds = _feeds(sample)
    model = _model(op, node_proto(op), feeds)
    for declared in model.graph.input:
        if declared.name in (f"i{index}" for index in cut):
            declared.type.tensor_type.shape.dim[0].dim_param = "rows"
    try:
        session = one_node.session(model)
        one_node.run(session, feeds)
    except one_node.errors() as error:
        _raise_if_out_of_memory(error)
        return None
    digest = blake3(onnxruntime.__version__.encode() + model.SerializeToString())
    for index, x in enumerate(sample):
        digest.update(b"" if x is None or index in cut else x.tobytes())
    return lambda given: one_node.run(session, _feeds(given))[0], digest.digest()


def slowness(op: Op) -> int:
    """How many of our steps one step of the reference is worth."""
    return 1 if op.type in _VECTORISED else 1 << 13 if op.domain or op.type in _LOOPED else 64


def _check_defined(op: Op, operands: Sequence[Data]) -> None:
    """Refuse what the libraries would get wrong, or never finish."""
    if op.type == "Split" and op.attrs.get("num_outputs", len(op.outputs)) != len(op.outputs):
        raise Refusal("undefined", "`num_outputs` is not the number of its outputs")
    if op.type in ("Cast", "QuantizeLinear") and op.opset < 24:
        x = operands[0]
        may_differ = _target(op, operands) in _WITHOUT_INFINITY and x.dtype != object
        if may_differ and not everywhere(lambda part: ~np.isinf(part), x):
            raise Refusal(
                "undefined", "its opset makes a NaN of an infinity, and later ones do not"
            )
    if op.type.startswith("TreeEnsemble") and not _is_forest(op.attrs):
        raise Refusal("unsupported", "its nodes are not trees with parents before children")


def _target(op: Op, operands: Sequence[Data]) -> int:
    """The type that a Cast or a QuantizeLinear gives."""
    given: int = op.attrs.get("to") or op.attrs.get("output_dtype") or Type.UINT8
    return describe(operands[2])[0] if op.input(2) else given


def _is_forest(attrs: dict[str, Any]) -> bool:
    modes = attrs.get("nodes_modes", ())
    edges = []
    for side in "true", "false":
        children = attrs.get(f"nodes_{side}nodeids", ())
        parents = attrs.get("nodes_nodeids", range(len(children)))
        trees = attrs.get("nodes_treeids", [0] * len(children))
        ends = attrs.get(f"nodes_{side}leafs") or [mode in ("LEAF", b"LEAF") for mode in modes]
        edges += [
            edge for *edge, end in zip(trees, parents, children, ends, strict=True) if not end
        ]
    is_ordered = all(parent < child for _, parent, child in edges)
    return is_ordered and len({(tree, child) for tree, _, child in edges}) == len(edges)


def _is_disputed(op: Op, operands: Sequence[Data]) -> bool:
    """Where onnxruntime is known to depart from the specification, it is always checked."""
    longs = [x for x in operands if x is not None and describe(x)[0] in (Type.INT64, Type.UINT64)]
    if op.type.startswith("Reduce") and describe(operands[0])[0].is_integer():
        return True  # It accumulates integers in doubles, and saturates where others wrap.
    if not all(everywhere(lambda part: (part >= -(2**53)) & (part <= 2**53), x) for x in longs):
        return True  # Other operators, too, go through doubles.
    if op.type == "Cast":  # It rounds to an integer of under 8 bits, where others truncate.
        return Type(op.attrs["to"]).bitwidth < 8
    if op.type == "Attention":
        return bool(op.attrs.get("is_causal"))
    return op.type == "AveragePool" and bool(op.attrs.get("ceil_mode") or "dilations" in op.attrs)


def _reference_follows_schema(op: Op, feeds: _Feeds) -> bool:
    assert op.schema
    if not op.domain and op.opset < _OLDEST_FOLLOWED:
        later = schema_of(op.type, "", _OLDEST_FOLLOWED)
        if not later or later.since_version != op.schema.since_version or later.deprecated:
            return False
    if op.type in _ROUNDING:
        return not type_of(feeds["i0"].dtype).is_integer()
    if op.type == "QuantizeLinear":
        # It saturates only what fits in 32 bits, and gives a float8 no zero point.
        x, scale = (np.abs(feeds[name].astype(np.float64)) for name in ("i0", "i1"))
        target = Type(_target(op, [*feeds.values()]))
        if target.is_integer():
            return bool(x.max(initial=0) < 2**30 * scale.min(initial=np.inf))
        return target.bitwidth < 8 or "i2" not in feeds or not feeds["i2"].astype(np.float32).any()
    return True


def _feeds(operands: Sequence[Array | None]) -> _Feeds:
    return {f"i{index}": _decoded(x) for index, x in enumerate(operands) if x is not None}


def _decoded(x: Array) -> Array:
    if x.dtype != object:
        return np.asarray(x, order="C")
    return np.array([text.decode() for text in x.flat], object).reshape(x.shape)


def _arrays(results: Sequence[Any]) -> list[Array] | None:
    if not all(isinstance(x, np.ndarray | np.generic) for x in results):
        return None
    return [encoded(np.asarray(x)) if x.dtype.kind in "OSU" else np.asarray(x) for x in results]


def _model(
    op: Op, node: onnx.NodeProto, feeds: _Feeds, constants: Sequence[onnx.TensorProto] = ()
) -> onnx.ModelProto:
    assert op.schema
    describe = onnx.helper.make_tensor_value_info
    inputs = [describe(name, type_of(x.dtype), x.shape) for name, x in feeds.items()]
    # The oldest opset in which it means the same is the likeliest to be implemented.
    opsets = {"": 13, op.domain: min(op.opset, max(op.schema.since_version, 7))}
    return one_node.model(node, inputs, opsets.items(), constants)


def _raise_if_out_of_memory(error: Exception) -> None:
    """That says nothing about the node. onnxruntime has no type of error for it."""
    if "bad_alloc" in str(error) or "Failed to allocate" in str(error):
        raise MemoryError(f"onnxruntime ran out of memory in a fold: {error}") from None


def _run_onnxruntime(
    op: Op, node: onnx.NodeProto, feeds: _Feeds, *, as_constants: bool = False
) -> list[Array] | None:
    """None if it lacks the operator or a type."""
    numbers = {name: x for name, x in feeds.items() if x.dtype != object and not as_constants}
    stored = [onnx.numpy_helper.from_array(x, n) for n, x in feeds.items() if n not in numbers]
    try:
        session = one_node.session(_model(op, node, numbers, stored))
    except one_node.errors() as error:
        _raise_if_out_of_memory(error)
        return None
    # An empty vector after the first operand only stands for an absent argument.
    is_empty = any(not x.size and (x.ndim > 1 or name == "i0") for name, x in feeds.items())
    if is_empty and not op.type.startswith("Reduce"):
        raise Refusal("undefined", "onnxruntime may end the process on an empty operand")
    try:
        return _arrays(one_node.run(session, numbers))
    except one_node.errors() as error:
        _raise_if_out_of_memory(error)
        cause = " ".join(str(error).split())
        raise Refusal("undefined", f"onnxruntime fails on it: {cause}") from None


def _run_in_float32(op: Op, node: onnx.NodeProto, feeds: _Feeds) -> list[Array] | None:
    """A second opinion for the floats that onnxruntime lacks."""
    others = {name for name, x in feeds.items() if type_of(x.dtype) in FLOATS - {Type.FLOAT}}
    if not others or "Cast" in op.type or "Quantize" in op.type:
        return None
    return _run_onnxruntime(op, node, feeds | {n: feeds[n].astype(np.float32) for n in others})


def _run_reference(op: Op, node: onnx.NodeProto, feeds: _Feeds) -> list[Array] | None:
    if not op.domain and op.opset < _REFERENCE_SINCE.get(op.type, 0):
        return None
    if op.type == "RegexFullMatch":  # Python's patterns are not RE2's, and can take for ever.
        return None
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"):
            copies = {name: x.copy() for name, x in feeds.items()}  # Some write to their inputs.
            results: Any = ReferenceEvaluator(_model(op, node, feeds)).run(None, copies)
    except MemoryError:
        raise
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
