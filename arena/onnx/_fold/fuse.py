"""Folds what scales and shifts each channel into the weights of the layer before it."""

from __future__ import annotations

from typing import Any

import numpy as np

import arena
from arena._graph.data import FLOATS, Array, Data, bytes_of, read, to_blob
from arena._graph.ir import TINY, Body, Op, Value
from arena._graph.shapes import broadcast
from arena._host.folding import Judge, Refusal
from arena.onnx._fold.exactness import FEEDS_A_STEP
from arena.onnx._fold.opsets import can_hold, can_write
from arena.onnx._fold.questions import answer, is_finite
from arena.onnx._fold.rules import absorb_transposes

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_AFFINE = ("BatchNormalization", "Add", "Div", "Mul", "Sub")
_MAX_BIAS = 1 << 20  # Elements. Gemm's may be a whole matrix, which is not worth reading.
_LEAST_HALF = 2.0**-12  # If the largest weight is below this, most are subnormal and lose digits.

# For each fused weight, the one it came from and the whole factor, so that recipes stay short.
_Originals = dict[Value, tuple[Data, Array]]


def fuse(body: Body, ctx: arena.Context, judge: Judge) -> None:
    """Needs the counts of uses, and keeps those of weights and layers' results up to date."""
    kept = []
    originals: _Originals = {}
    for op in body.ops:
        op.update_inputs()
        try:
            if op.kind in _AFFINE and _fused(op, ctx, judge, originals):
                op.refusal = None
                continue
        except arena.BudgetExceededError as error:
            op.refusal = Refusal("memory", str(error))
        except Refusal as refusal:
            op.refusal = refusal
        kept.append(op)
    body.ops = kept


def would_fuse(op: Op) -> list[Value]:
    """For a BatchNormalization after a layer, the values that a fusion needs to be constant."""
    layer = op.reads[0].producer if op.kind == "BatchNormalization" else None
    return [*layer.reads[1:], *op.reads[1:]] if layer and layer.kind in _LAYERS else []


def _fused(op: Op, ctx: arena.Context, judge: Judge, originals: _Originals) -> bool:
    variable = [value for value in op.reads if value.data is None]
    if len(variable) != 1 or None in op.inputs or op.outputs[0] is None:
        return False
    x, parameters = variable[0], [value for value in op.reads if value.data is not None]
    layer = x.producer
    if layer is None or layer.refusal or x.body is not op.result.body:
        return False
    if op.is_sharded or layer.is_sharded or any(v.is_annotated for v in (*layer.reads[1:], x)):
        return False  # What is said of these values would no longer be true.
    if layer.kind == "MatMul":
        if not _may_become_gemm(layer, judge):
            return False
        if op.kind != "BatchNormalization":
            return _became_gemm(layer, op, parameters, judge)
    elif layer.kind not in _LAYERS or (layer.kind == "Gemm" and layer.opset < 7):
        return False
    weight, bias = layer.input(1), layer.input(2)
    if weight is None or weight.data is None or weight.dtype not in FLOATS:
        return False
    if 0 in weight.data.shape or not can_hold(x.body, weight.dtype):
        return False
    if bias and (bias.data is None or bias.data.size > _MAX_BIAS):
        return False
    channels = _channels(layer, weight.data.shape)
    affine = channels and _affine(op, x, parameters, channels, weight.data.ndim)
    if not affine or (bias and bias.data.shape[-1:] not in ((), (1,), (channels,))):
        return False

    judge.check_operator(op.type)
    judge.check_operator(layer.type)
    if x.uses > 1:
        raise Refusal("shared", f"the result of {layer.type} {layer.name!r} has another use")
    if op.must_be_exact:
        raise Refusal("undefined", FEEDS_A_STEP)
    scale, shift = affine
    dtype = weight.data.dtype
    offset = shift
    if bias:
        offset = read(bias.operand()).astype(np.float64) * layer.attrs.get("beta", 1.0)
        offset = offset * (1 if scale is None else scale) + (0 if shift is None else shift)
    new_bias: Data = None if offset is None else np.asarray(offset).astype(dtype)

    replaced = [*parameters, *filter(None, [bias, None if scale is None else weight])]
    growth = bytes_of(new_bias) + (0 if scale is None else bytes_of(weight.data))
    freed = [v for v in replaced if v.readers <= v.copies]
    growth = max(0, growth - sum(bytes_of(value.data) for value in freed) - TINY)
    judge.check_growth(op.type, growth)

    with ctx.speculate() as checkpoint:
        if not is_finite(new_bias):
            raise Refusal("non-finite", f"the fused bias would not be finite in {dtype}")
        if scale is not None:
            original, factor = originals.get(weight) or (weight.operand(), 1.0)
            scale = scale * factor
            new_weight = _scaled(layer, original, scale)
            _check_range(new_weight, float(np.abs(scale).max()))
        if new_bias is not None and new_bias.nbytes > 1 << 16:
            new_bias = to_blob(ctx, new_bias)
        ctx.commit(checkpoint)

    judge.charge(0 if op.type in judge.policy.force else growth)
    for value in replaced:
        value.readers -= 1
        value.copies = max(1, value.copies - 1)
    if scale is not None:
        weight = _new(x.body, new_weight, weight)
        weight.is_scaled = True
        originals[weight] = original, scale
    inputs = [layer.inputs[0], weight]
    if new_bias is not None:
        inputs.append(_new(x.body, new_bias, bias or parameters[min(1, len(parameters) - 1)]))
    layer.inputs = inputs
    if layer.type == "MatMul":
        layer.rewrite("Gemm", inputs)
    elif layer.attrs.get("beta", 1.0) != 1.0:
        layer.rewrite("Gemm", inputs, **layer.attrs | {"beta": 1.0})
    _take_over(x, op.result)
    return True


def _take_over(x: Value, result: Value) -> None:
    """The layer's result now holds what `result` did, and so takes its name."""
    result.yield_to(x)
    x.take_name_of(result)
    x.uses = result.uses


def _new(body: Body, data: Data, named_after: Value) -> Value:
    value = Value(body, named_after.name).become(data)
    value.readers = 1
    return value


def _channels(layer: Op, shape: tuple[int, ...]) -> int:
    """The number of output channels, or 0 if the weight cannot be this layer's."""
    if layer.type in ("Gemm", "MatMul"):
        return shape[0 if layer.attrs.get("transB") else 1] if len(shape) == 2 else 0
    groups: int = layer.attrs.get("group", 1)
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        return 0
    return shape[0] if layer.type == "Conv" else shape[1] * groups


def _affine(
    op: Op, x: Value, parameters: list[Value], channels: int, rank: int
) -> tuple[Array | None, Array | None] | None:
    """The scale and the shift of each channel, in doubles, if that is all that `op` does."""
    if any(value.dtype not in FLOATS for value in parameters):
        return None
    if op.kind == "BatchNormalization":
        trains = op.attrs.get("training_mode") or (op.opset < 7 and not op.attrs.get("is_test"))
        if trains or len(op.outputs) > 1 or op.inputs[0] is not x:
            return None
        if [value.shape for value in parameters] != [(channels,)] * 4:
            return None
        gamma, beta, mean, variance = (read(v.operand()).astype(np.float64) for v in parameters)
        scale = gamma / np.sqrt(variance + op.attrs.get("epsilon", np.float32(1e-5)))
        return scale, beta - mean * scale

    if len(parameters) != 1 or op.opset < 7 or parameters[0].data.ndim > rank:
        return None
    data = parameters[0].data
    shape = (1,) * (rank - data.ndim) + data.shape
    if shape[1] not in (1, channels) or data.size != shape[1]:
        return None
    given = read(data).reshape(-1)
    if op.kind in ("Add", "Sub") and _drops_fractions(given):
        return None
    vector = np.broadcast_to(given.astype(np.float64), channels)
    if op.kind in ("Div", "Sub"):
        if op.inputs[0] is not x:
            return None
        vector = 1 / vector if op.kind == "Div" else -vector
    return (vector, None) if op.kind in ("Div", "Mul") else (None, vector)


def _drops_fractions(shift: Array) -> bool:
    """Adding so large a number, and taking it away again, is a way to round."""
    return bool((np.isfinite(shift) & (shift + shift.dtype.type(0.25) == shift)).any())


def _scaled(layer: Op, weight: Data, scale: Array) -> Data:
    shape, dtype = weight.shape, weight.dtype
    factor: Any = scale.astype(np.float64 if dtype == np.float64 else np.float32)
    if layer.type == "ConvTranspose":  # Its weight is [groups * inputs, outputs of a group, ...].
        groups = layer.attrs.get("group", 1)
        weight = weight.reshape((groups, shape[0] // groups, shape[1], -1))
        factor = factor.reshape(groups, 1, -1, 1)
    elif layer.type == "Conv" or layer.attrs.get("transB"):
        factor = factor.reshape(-1, *[1] * (len(shape) - 1))
    if dtype == factor.dtype:
        product = weight * factor
    else:
        product = (weight.astype(factor.dtype) * factor).astype(dtype)
    return product if product.shape == shape else product.reshape(shape)


def _check_range(scaled: Data, factor: float) -> None:
    """Refuse a weight that has left the range of its type. `factor` is its largest scale."""
    is_blob, is_half = isinstance(scaled, arena.Blob), scaled.dtype == np.float16
    if is_blob and not is_half and factor <= 2**16:
        return  # Only a weight above 2**111 could overflow, and no network has one.
    largest = float(answer(np.abs(scaled).max()))
    if not np.isfinite(largest):
        raise Refusal("non-finite", f"the fused weights would not be finite in {scaled.dtype}")
    if is_half and 0 < factor < 1 and largest < _LEAST_HALF:
        raise Refusal("unsupported", "the fused weights would be too small for float16")


def _may_become_gemm(product: Op, judge: Judge) -> bool:
    if product.opset < 7 or any(len(value.shape or ()) != 2 for value in product.reads):
        return False
    return (
        can_write("Gemm", product.opset, product.result.dtype) and "Gemm" not in judge.policy.skip
    )


def _became_gemm(product: Op, op: Op, parameters: list[Value], judge: Judge) -> bool:
    """A product of two matrices and the bias that is added to it are one Gemm."""
    x = product.result
    if op.kind != "Add" or x.uses > 1 or len(parameters) != 1 or parameters[0].dtype != x.dtype:
        return False
    if not x.shape or broadcast([x.shape, parameters[0].shape]) != x.shape:
        return False
    if {"MatMul", "Add"} & {*judge.policy.skip}:
        return False
    if any(v.producer and v.producer.type == "DequantizeLinear" for v in product.reads):
        return False  # Runtimes know a quantised MatMul better than a quantised Gemm.
    if op.must_be_exact:
        raise Refusal("undefined", FEEDS_A_STEP)
    product.rewrite("Gemm", [*product.inputs, parameters[0]])
    absorb_transposes(product)
    _take_over(x, op.result)
    return True
