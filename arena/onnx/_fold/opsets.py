"""What a fold may write: only what the model's opset defines and onnxruntime runs."""

from __future__ import annotations

import functools

from arena._graph.data import FLOATS, Type
from arena._graph.ir import Body
from arena._graph.schemas import kind_of, schema_of

_INTEGERS = frozenset(t for t in Type if t.is_integer() and t.bitwidth >= 8)
_FLOAT8 = {Type.FLOAT8E4M3FN, Type.FLOAT8E4M3FNUZ, Type.FLOAT8E5M2, Type.FLOAT8E5M2FNUZ}
_MOVED = FLOATS | _INTEGERS | _FLOAT8 | {Type.BOOL, Type.STRING}

# The operators that a fold puts in place of others, and the types of onnxruntime's kernels.
KERNEL_TYPES = {"Gemm": frozenset({Type.FLOAT}), "Identity": _MOVED, "Reshape": _MOVED}


def can_write(kind: str, opset: int, dtype: Type | None) -> bool:
    """Whether a new node of this operator may give a tensor of this type."""
    return dtype in KERNEL_TYPES[kind] and _gives(kind, opset, dtype)


def can_hold(body: Body, dtype: Type | None) -> bool:
    """Whether a new constant fits in a body, where it may have to be a `Constant` node."""
    return body.has_initializers or _gives("Constant", body.opset, dtype)


@functools.lru_cache(maxsize=4096)
def _gives(kind: str, opset: int, dtype: Type | None) -> bool:
    schema = schema_of(kind, "", opset)
    if not (schema and dtype and kind_of(kind, "", opset)):
        return False
    return f"tensor({dtype.name.lower()})" in schema.outputs[0].types
