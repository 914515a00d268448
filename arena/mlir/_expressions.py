"""The operations of a module whose values could be computed, and their computation.

Finding them goes by types alone: no constant is read, and the IR is not changed.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from arena import Blob, Context, FormatError
from arena._host.folding import Judge, Refusal
from arena.mlir import _contractions, _elementwise, _joins, _movement
from arena.mlir._bindings import Operation, Type, Value, bindings, nested_operations, parent_of
from arena.mlir._calls import callee_name, functions_of, module_of
from arena.mlir._constants import Constant
from arena.mlir._exactness import is_float, stepped_values
from arena.mlir._holders import constant_in
from arena.mlir._rules import KnownOp, is_scalar_constant
from arena.mlir._types import Layout, layout_of

_RULES = _contractions.RULES | _elementwise.RULES | _joins.RULES | _movement.RULES

# The constants that rules read. Those of torch are no builtin tensors.
READABLE = ("arith.constant", "stablehlo.constant", "tosa.const")
# Their second operand only gives the shape of the result.
_SHAPED_BY_OPERAND = ("linalg.broadcast", "linalg.transpose", "tosa.reshape")
_FILLS = ("linalg.fill", "tensor.splat")
_DEEPEST_CALL = 32
_MOST_OPERATIONS_IN_A_CALL = 10_000


@dataclass(eq=False)
class Node:
    """A constant operation, or one that is computed from such alone."""

    position: int  # Operands come before their users.
    operation: Operation
    layout: Layout
    constant: Constant | None = None
    operands: list["Node"] = field(default_factory=list)
    callee: "Callee | None" = None

    def __post_init__(self) -> None:
        self.name: str = self.operation.name
        self.uses = sum(1 for _ in self.operation.result.uses)
        # MLIR cannot fold what is heavy, or would keep the result for good. The rest is its job.
        self.is_heavy: bool = (
            self.constant.is_resource or self.constant.is_large
            if self.constant
            else any(operand.is_heavy for operand in self.operands)
        )

    def evaluate(self, ctx: Context, operands: list[Blob]) -> Blob:
        """The lazy value, or a scalar for a splat. Raises Refusal."""
        if self.constant:
            return self.constant.read(ctx, borrow=True)
        _verify(self.operation)
        if self.callee:
            return self.callee.evaluate(ctx, operands)
        return _RULES[self.name](KnownOp(ctx, self.operation, operands, self.layout))


@dataclass(frozen=True, eq=False)
class Callee:
    """A function that rules can compute in full. JAX makes one of `jnp.pad` and many others."""

    function: Operation
    nodes: list[Node]
    operations: int  # With those of the functions that it calls, each time.
    work: int

    def evaluate(self, ctx: Context, arguments: list[Blob]) -> Blob:
        block = self.function.regions[0].blocks[0]
        values = dict(zip(block.arguments, arguments, strict=True))
        for node in self.nodes:
            operands = [values[operand] for operand in _read_by(node.operation) or ()]
            values[node.operation.result] = node.evaluate(ctx, operands)
        return values[block.operations[len(block.operations) - 1].operands[0]]


class Survey:
    """Finds nodes. `leave` hears of each operation on heavy operands that cannot be one."""

    def __init__(
        self, root: Operation, judge: Judge, leave: Callable[[Operation, Refusal], None]
    ) -> None:
        self._root, self._judge, self._leave = root, judge, leave
        self._functions: dict[Operation, dict[str, Operation]] = {}
        self._callees: dict[Operation, Callee | Refusal] = {}
        self._depth = 0

    def nodes(
        self, operations: list[Operation], constants: Mapping[Operation, Constant]
    ) -> list[Node]:
        nodes: dict[Value, Node] = {}
        for position, operation in enumerate(operations):
            if operation.name in READABLE:
                if constant := constants.get(operation):
                    nodes[operation.result] = Node(position, operation, constant.layout, constant)
            elif (reads := _read_by(operation)) is not None and all(v in nodes for v in reads):
                operands = [nodes[value] for value in reads]
                try:
                    nodes[operation.result] = self._node(position, operation, operands)
                except Refusal as refusal:
                    if any(operand.is_heavy for operand in operands):
                        self._leave(operation, refusal)
        return list(nodes.values())

    def _node(self, position: int, operation: Operation, operands: list[Node]) -> Node:
        """Raises Refusal for an operation that is left whatever its operands hold."""
        name = operation.name
        self._judge.check_operator(name)
        if name not in _RULES and name != "func.call":
            raise Refusal("unsupported", f"there is no rule for {name}")
        if len(operation.results) > 1:
            raise Refusal("unsupported", "it has several results")
        try:
            layout = layout_of(operation.result.type)
        except (FormatError, TypeError, ValueError):
            raise Refusal("unsupported", f"no blob is a {operation.result.type}") from None
        if name == "tensor.bitcast" and not suits_arith(operation.result.type):
            raise Refusal("unsupported", f"arith.constant cannot be a {operation.result.type}")
        if self._is_disputed(operation):
            raise Refusal("undefined", "a step function such as floor depends on how it rounds")
        callee = self._callee(operation) if name == "func.call" else None
        node = Node(position, operation, layout, None, operands, callee)
        self._judge.check_work(name, _work(node))
        return node

    def _is_disputed(self, operation: Operation) -> bool:
        if operation.name in self._judge.policy.force:
            return False
        is_inexact = operation.name in _elementwise.APPROXIMATED or _contractions.adds(operation)
        return is_inexact and is_float(operation.result) and operation.result in self._stepped

    @functools.cached_property
    def _stepped(self) -> set[Value]:
        outermost = self._root  # The step may be in a function that calls the one being folded.
        while (parent := parent_of(outermost)) is not None:
            outermost = parent
        return stepped_values([*nested_operations(outermost), outermost])

    def _callee(self, call: Operation) -> Callee:
        module = module_of(call)
        if module is not None and module not in self._functions:
            self._functions[module] = functions_of(module)
        function = self._functions.get(module, {}).get(callee_name(call))
        if function is None:
            raise Refusal("unsupported", "the function that it calls has no body here")
        if function not in self._callees:
            self._callees[function] = Refusal("unsupported", "the function calls itself")
            self._depth += 1
            try:
                self._callees[function] = self._read(function)
            except Refusal as refusal:
                self._callees[function] = refusal
            self._depth -= 1
        if isinstance(callee := self._callees[function], Refusal):
            raise Refusal(callee.reason, callee.detail)
        return callee

    def _read(self, function: Operation) -> Callee:
        block, *others = function.regions[0].blocks
        *operations, end = (view.operation for view in block)
        if others or self._depth > _DEEPEST_CALL:
            raise Refusal("unsupported", "the function branches, or calls others too deeply")
        known, nodes = set(block.arguments), []
        for position, operation in enumerate(operations):
            if is_shape_or_scalar(operation):
                continue
            reads = _read_by(operation)
            if operation.name in READABLE and (constant := constant_in(operation)):
                nodes.append(Node(position, operation, constant.layout, constant))
            elif reads is not None and known.issuperset(reads):
                nodes.append(self._node(position, operation, []))
            else:
                raise Refusal("unsupported", f"the function has a {operation.name}")
            known.add(operation.result)
        count = sum(node.callee.operations if node.callee else 1 for node in nodes)
        if count > _MOST_OPERATIONS_IN_A_CALL or not known.issuperset(end.operands):
            raise Refusal("unsupported", "the function is too long, or gives no constant")
        return Callee(function, nodes, max(count, 1), sum(map(_work, nodes)))


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and all that they are computed from, in order."""
    needed, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += node.operands
    return sorted(needed, key=lambda node: node.position)


def is_shape_or_scalar(operation: Operation) -> bool:
    """Whether it only serves other operations, whose rules look at it if they need to."""
    return operation.name in ("tensor.empty", "tosa.const_shape") or (
        operation.name == "arith.constant" and is_scalar_constant(operation.result)
    )


def suits_arith(tensor: Type) -> bool:
    return not str(tensor.element_type).startswith(("si", "ui"))


def _read_by(operation: Operation) -> list[Value] | None:
    """The operands whose elements an operation reads. None if it cannot be computed from such."""
    name = operation.name
    if name == "stablehlo.iota" or (name in _FILLS and is_scalar_constant(operation.operands[0])):
        return []
    operands = list(operation.operands)
    if not operands or not operation.results:
        return None
    return operands[:1] if name in _SHAPED_BY_OPERAND else operands


def _work(node: Node) -> int:
    return node.callee.work if node.callee else _contractions.work(node.operation, node.layout)


def _verify(operation: Operation) -> None:
    """The rules trust an operation's types and attributes."""
    try:
        operation.verify()
    except bindings(operation).MLIRError as error:
        raise FormatError(f"cannot fold invalid IR: {error}") from None
