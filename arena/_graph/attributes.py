"""A node's attributes as a key, and as the message that onnx and onnxruntime take."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from arena._graph.data import read
from arena._graph.ir import Op


def attribute_key(op: Op) -> tuple[Any, ...]:
    """Equal for equal attributes. It tells 0.0 from -0.0, which `==` does not."""
    attrs = op.attrs
    if not attrs:
        return ()
    pairs = [(name, x if type(x) is int else _exact(x)) for name, x in attrs.items()]
    return tuple(sorted(pairs) if len(pairs) > 1 else pairs)


def _exact(value: Any) -> Any:
    if type(value) is tuple:
        return value if value and type(value[0]) is int else tuple(map(_exact, value))
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            tuple(value.flat) if value.dtype == object else value.tobytes(),
        )
    return repr(value) if type(value) is float else value


def node_proto(op: Op) -> onnx.NodeProto:
    """`op` on its own, with inputs `i0`, `i1`... and outputs `o0`, `o1`..."""
    node = onnx.NodeProto(
        op_type=op.type,
        domain=op.domain,
        input=[f"i{index}" if value else "" for index, value in enumerate(op.inputs)],
        output=[f"o{index}" if value else "" for index, value in enumerate(op.outputs)],
    )
    declared: Any = op.schema.attributes if op.schema else {}
    for name, value in op.attrs.items():
        if hasattr(value, "dtype"):
            value = onnx.numpy_helper.from_array(read(value))
        plain = onnx.AttributeProto.INTS if value == () else None
        kind = declared[name].type.value if name in declared else plain
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return node
