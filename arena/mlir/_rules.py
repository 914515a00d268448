"""What a folding rule is: a function from an operation's operands to its result, as lazy blobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from arena import Blob
from arena.mlir._bindings import Operation
from arena.mlir._types import Layout


@dataclass(frozen=True)
class Step:
    """An operation whose operands are known. A splat operand is given as a scalar blob."""

    operation: Operation
    operands: list[Blob]
    result: Layout

    def attribute(self, name: str, default: Any = None) -> Any:
        attributes = self.operation.attributes
        return attributes[name] if name in attributes else default  # noqa: SIM401

    def whole(self, index: int = 0) -> Blob:
        """An operand in its full shape, even if it is a splat."""
        shape = tuple(self.operation.operands[index].type.shape)
        operand = self.operands[index]
        return operand if operand.shape == shape else operand.broadcast_to(shape)


# A rule raises Refusal to leave its operation. It may give a splat as a scalar.
Rule: TypeAlias = Callable[[Step], Blob]
