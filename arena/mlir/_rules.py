"""What a folding rule is: a function from an operation's operands to its result, as lazy blobs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from arena import Blob, Context
from arena._host.folding import Refusal
from arena.mlir._bindings import Attribute, Operation, Value, bindings, get_attribute, owner_of
from arena.mlir._constants import Constant
from arena.mlir._types import Layout


@dataclass(frozen=True)
class KnownOp:
    """An operation whose operands are known. A splat operand is given as a scalar blob."""

    ctx: Context
    operation: Operation
    operands: list[Blob]
    result: Layout

    def attribute(self, name: str, default: Any = None) -> Any:
        return get_attribute(self.operation, name, default)

    def whole(self, index: int = 0) -> Blob:
        """An operand in its full shape, even if it is a splat."""
        return spread(self.operands[index], tuple(self.operation.operands[index].type.shape))

    def scalar(self, value: Value) -> Blob:
        """A value that is no tensor."""
        if not is_scalar_constant(value):
            raise Refusal("unsupported", "the value that it fills in is not a constant")
        ir, owner = bindings(value), value.owner
        tensor = ir.RankedTensorType.get([], value.type, loc=owner.location)
        constant = Constant.of(ir.DenseElementsAttr.get_splat(tensor, owner.attributes["value"]))
        assert constant is not None
        return constant.read(self.ctx)


# A rule raises Refusal to leave its operation. It may give a splat as a scalar.
Rule: TypeAlias = Callable[[KnownOp], Blob]


def fields(attribute: Attribute) -> dict[str, list[int]]:
    """The integers in a dialect's attribute, which the bindings show only in its text."""
    found = re.findall(r"(\w+) = (\[[^\]]*\]|\d+)", str(attribute))
    return {field: list(map(int, re.findall(r"\d+", text))) for field, text in found}


def spread(value: Blob, shape: tuple[int, ...]) -> Blob:
    return value if value.shape == shape else value.broadcast_to(shape)


def is_scalar_constant(value: Value) -> bool:
    owner = owner_of(value)
    return owner is not None and owner.name == "arith.constant" and not hasattr(value.type, "rank")
