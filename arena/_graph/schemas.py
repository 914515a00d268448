"""What onnx defines of an operator at an opset, and whether the rules may rely on that."""

from __future__ import annotations

import functools
from typing import Any

import onnx

Kinds = tuple[tuple[str, int], ...]  # The name and `AttributeProto` type of each attribute.

# The rules leave alone an operator that was defined anew after these opsets.
_LAST_STUDIED_OPSET = 29
_LAST_STUDIED = {"Gemm": 28}  # Gemm 29 takes operands of any rank.

RANDOM = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
MAY_BE_RANDOM = RANDOM | {"Dropout"}


@functools.lru_cache(maxsize=4096)
def schema_of(kind: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    """An operator's definition. A later opset than onnx knows may have changed any of them."""
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    if not 0 < opset <= newest.get(domain, 1) or kind == "Gradient":
        return None
    try:
        return onnx.defs.get_schema(kind, opset, domain)
    except onnx.defs.SchemaError:
        return None


def kind_of(kind: str, domain: str, opset: int) -> str:
    """What `Op.kind` is for such a node."""
    return meaning(kind, domain, opset)[1]


@functools.lru_cache(maxsize=4096)
def meaning(kind: str, domain: str, opset: int) -> tuple[onnx.defs.OpSchema | None, str]:
    """`Op.schema` and `Op.kind`."""
    schema = schema_of(kind, domain, opset)
    is_studied = schema and schema.since_version <= _LAST_STUDIED.get(kind, _LAST_STUDIED_OPSET)
    return schema, kind if is_studied and not domain else ""


@functools.lru_cache(maxsize=4096)
def is_valid(
    kind: str,
    domain: str,
    opset: int,
    inputs: int,
    absent: tuple[int, ...],
    outputs: int,
    kinds: Kinds,
) -> bool:
    """Whether a node has the form that its schema asks for, which the passes then rely on."""
    schema: Any = schema_of(kind, domain, opset)
    if schema is None or not schema.min_input <= inputs <= schema.max_input:
        return False
    formals, optional = schema.inputs, onnx.defs.OpSchema.FormalParameterOption.Optional
    declared = schema.attributes
    return (
        schema.min_output <= outputs <= schema.max_output
        and all(formals[min(index, len(formals) - 1)].option == optional for index in absent)
        and all(name in declared and declared[name].type.value == given for name, given in kinds)
        and {name for name, attribute in declared.items() if attribute.required} <= {*dict(kinds)}
    )
