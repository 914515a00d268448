"""Finds arena's own kernel for a node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence

from arena._graph.data import Data, Type
from arena._graph.ir import Op
from arena.onnx._fold import arithmetic, layout, reduction
from arena.onnx._fold.exactness import needs_onnxruntime
from arena.onnx._fold.resize import resize

Kernel = Callable[..., Data]

_COMPUTING = arithmetic.KERNELS | reduction.KERNELS | {"Resize": resize}


def kernel_for(op: Op, dtypes: Sequence[Type | None]) -> Kernel | None:
    """The kernel with the attributes bound, if it knows them all and these types of operand."""
    kernel = layout.KERNELS.get(op.kind)
    if kernel is None and arithmetic.TYPES.issuperset(dtypes) and not needs_onnxruntime(op, dtypes):
        kernel = _COMPUTING.get(op.kind)
    if kernel is None:
        return None
    attrs = op.attrs
    if op.opset < 11:
        attrs = {name: value for name, value in attrs.items() if name != "consumed_inputs"}
        if op.kind == "Clip" and op.opset >= 6:  # Its defaults were float32's, for any type.
            attrs = {"min": Type.FLOAT.min, "max": Type.FLOAT.max} | attrs
    if attrs and not attrs.keys() <= _parameters(kernel):
        return None
    if kernel is layout.split:
        if None in op.outputs or attrs.get("num_outputs", len(op.outputs)) != len(op.outputs):
            return None
        attrs = attrs | {"num_outputs": len(op.outputs)}
    return functools.partial(kernel, **attrs) if attrs else kernel


@functools.cache
def _parameters(kernel: Kernel) -> frozenset[str]:
    return frozenset(inspect.signature(kernel).parameters)
