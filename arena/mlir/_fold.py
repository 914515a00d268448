"""Folding of operations on large constants.

Each expression is judged from its types, computed as lazy blobs inside a checkpoint, and given
bytes only at its results. The IR is edited last, when nothing can be refused any more.
"""

import math
from collections import Counter

from arena import Blob, BudgetExceededError, Context, FormatError
from arena._host.files import Progress
from arena._host.folding import FoldPolicy, FoldReport, Judge, Refusal
from arena._host.transaction import transaction
from arena.mlir import _elementwise, _movement
from arena.mlir._bindings import (
    Attribute,
    Module,
    Operation,
    Type,
    Value,
    bindings,
    nested_operations,
    operation_of,
)
from arena.mlir._constants import CONSTANT_OPERATIONS, Constant, resource
from arena.mlir._expressions import Node, Selection, expressions, in_order
from arena.mlir._rules import Step
from arena.mlir._tracing import check
from arena.mlir._types import Layout, layout_of

_RULES = _elementwise.RULES | _movement.RULES


def fold(
    ctx: Context,
    module: Module,
    policy: FoldPolicy | None = None,
    *,
    progress: Progress | None = None,
) -> FoldReport:
    """Fold, in place, the operations on resources and on dense constants of 1 KiB or more.

    Only the results that stay in the module get bytes, as resources of `ctx`. The constants that
    they replace go at the caller's next gc. `progress(done, total)` counts expressions.
    If it raises, the module is unchanged and no blob was created.
    """
    check(ctx, module)
    root = operation_of(module)
    operations = nested_operations(root)
    constants = _constants(operations)
    size = _stored_bytes(constants)
    report = FoldReport(nodes_before=len(operations), bytes_before=size)
    folder = _Folder(ctx, Judge(policy, size), report)
    nodes = folder.survey(operations, constants)

    pending = expressions(nodes)
    with transaction(ctx, progress) as change:
        for done, expression in enumerate(pending, start=1):
            folder.compute(expression)
            change.progress(done, len(pending))
        change.commit(lambda: folder.rewrite(nodes))

    if folder.results:
        operations = nested_operations(root)
        size = _stored_bytes(_constants(operations))
    report.nodes_after, report.bytes_after = len(operations), size
    return report


def _constants(operations: list[Operation]) -> dict[int, Constant]:
    found = enumerate(map(Constant.in_operation, operations))
    return {position: constant for position, constant in found if constant}


def _stored_bytes(constants: dict[int, Constant]) -> int:
    return sum({c.attribute: c.stored_bytes for c in constants.values()}.values())


class _Folder:
    def __init__(self, ctx: Context, judge: Judge, report: FoldReport) -> None:
        self.results: dict[Node, Attribute] = {}
        self._ctx, self._judge, self._report = ctx, judge, report
        self._readers: Counter[Attribute] = Counter()

    def survey(self, operations: list[Operation], constants: dict[int, Constant]) -> list[Node]:
        """The operations whose values could be computed, in order."""
        nodes: dict[Value, Node] = {}
        for position, operation in enumerate(operations):
            if constant := constants.get(position):
                if operation.name in CONSTANT_OPERATIONS:
                    node = Node(position, operation, constant.layout, constant)
                    nodes[operation.result] = node
                    self._readers[constant.attribute] += max(node.uses, 1)
                else:
                    self._readers[constant.attribute] += 1  # A global, which stays.
            elif nodes and (operands := _known_operands(operation, nodes)):
                try:
                    layout = self._admit(operation)
                except Refusal as refusal:
                    if any(operand.is_heavy for operand in operands):
                        self._leave(operation, refusal)
                else:
                    nodes[operation.result] = Node(position, operation, layout, None, operands)
        return list(nodes.values())

    def compute(self, expression: list[Node]) -> None:
        """Make resources for as much of an expression as pays. Nothing else outlives the call."""
        selection = self._select(expression)
        if not selection.nodes:
            return
        try:
            with self._ctx.speculate() as checkpoint:
                values = self._evaluate(selection)
                if computed := [node for node in selection.nodes if node in values]:
                    selection = self._select(computed)
                    results = filter(selection.is_result, computed)
                    blobs = {node: _stored(values[node], node.layout) for node in results}
                    self._ctx.gc(list(blobs.values()))
                    self.results |= {
                        node: resource(blob, node.operation.result.type)
                        for node, blob in blobs.items()
                    }
                    self._judge.charge(selection.growth)
                    self._ctx.commit(checkpoint)
        except BudgetExceededError as error:
            for node in selection.nodes:
                self._leave(node.operation, Refusal("memory", str(error)))

    def rewrite(self, nodes: list[Node]) -> None:
        """Replace each result with a constant, and erase what only served to compute them."""
        kinds: dict[Node, str] = {}
        for node in nodes:
            kinds[node] = _constant_kind(node) or kinds[node.operands[0]]
        unneeded = set(self.results)
        for node in reversed(nodes):
            operation = node.operation
            if node in self.results:
                ir = bindings(operation)
                constant = ir.Operation.create(
                    kinds[node],
                    results=[operation.result.type],
                    attributes={"value": self.results[node]},
                    loc=operation.location,
                    ip=ir.InsertionPoint(operation),
                )
                operation.result.replace_all_uses_with(constant.result)
            if node in unneeded and _is_unused(operation):
                unneeded.update(node.operands)
                _erase(operation)
                if not node.constant:
                    self._report.folded[node.name] += 1

    def _admit(self, operation: Operation) -> Layout:
        """The layout of an operation's result, unless it is refused whatever its operands hold."""
        name = operation.name
        self._judge.check_operator(name)
        if name not in _RULES:
            raise Refusal("unsupported", f"there is no rule for {name}")
        try:
            layout = layout_of(operation.result.type)
        except (FormatError, TypeError):
            raise Refusal("unsupported", f"no blob is a {operation.result.type}") from None
        if name == "tensor.bitcast" and not _suits_arith(operation.result.type):
            raise Refusal("unsupported", f"arith.constant cannot be a {operation.result.type}")
        self._judge.check_work(name, math.prod(layout.shape))
        return layout

    def _select(self, nodes: list[Node]) -> Selection:
        """The most of `nodes` that the allowance pays for, on top of what is forced."""
        selection = Selection(nodes, self._readers)
        if selection.growth <= self._judge.remaining:
            return selection
        peeled = selection.peel(self._judge.policy.force)
        limit = self._judge.remaining + max(0, selection.growth)
        kept = dict.fromkeys(nodes)
        for node, growth in peeled:
            if growth <= limit:
                break
            del kept[node]
            refusal = self._judge.too_big(growth)
            if node.layout.dtype.itemsize > max(o.layout.dtype.itemsize for o in node.operands):
                refusal = Refusal("quantised", f"it widens a weight: {refusal.detail}")
            self._leave(node.operation, refusal)
        return Selection(list(kept), self._readers)

    def _evaluate(self, selection: Selection) -> dict[Node, Blob]:
        """The value of each node that no rule refuses, and of the nodes that they need."""
        needed, pending = set(), list(selection.nodes)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += node.operands
        values: dict[Node, Blob] = {}
        for node in in_order(needed):
            if node.constant:
                values[node] = node.constant.read(self._ctx, borrow=True)
            elif all(operand in values for operand in node.operands):
                _verify(node.operation)
                step = Step(node.operation, [values[o] for o in node.operands], node.layout)
                try:
                    value = _RULES[node.name](step)
                except Refusal as refusal:
                    self._leave(node.operation, refusal)
                    continue
                # A result gets its bytes at once, so that its users do not compute it again.
                values[node] = _stored(value, node.layout) if selection.is_result(node) else value
        return values

    def _leave(self, operation: Operation, refusal: Refusal) -> None:
        self._report.left.append(refusal.of(operation.name, f"{operation.location!s:.200}"))


def _known_operands(operation: Operation, nodes: dict[Value, Node]) -> list[Node]:
    """The nodes of an operation's operands; none if it has no result or needs any other value."""
    operands = [nodes.get(operand) for operand in operation.operands]
    known = [operand for operand in operands if operand]
    if not known or not operation.results:
        return []
    return known if all(operands[:1] if _has_destination(operation.name) else operands) else []


def _has_destination(name: str) -> bool:
    """Whether the second operand of such an operation gives only the shape of its result."""
    return name in ("linalg.transpose", "linalg.broadcast")


def _constant_kind(node: Node) -> str | None:
    """The operation that holds a node's value. None if its dialect has no constant of its own."""
    if node.name.startswith("stablehlo."):
        return "stablehlo.constant"
    return "arith.constant" if node.name.startswith(("arith.", "math.")) else None


def _suits_arith(tensor: Type) -> bool:
    return not str(tensor.element_type).startswith(("si", "ui"))


def _stored(value: Blob, layout: Layout) -> Blob:
    whole = value if value.shape == layout.shape else value.broadcast_to(layout.shape)
    return whole.materialize()


def _is_unused(operation: Operation) -> bool:
    return next(operation.result.uses, None) is None


def _erase(operation: Operation) -> None:
    """Erase an operation, and the `tensor.empty` that was there only to be its destination."""
    owners = [operation.operands[1].owner] if _has_destination(operation.name) else []
    operation.erase()
    for owner in owners:
        if getattr(owner, "name", None) == "tensor.empty" and _is_unused(owner):
            owner.erase()


def _verify(operation: Operation) -> None:
    """The rules trust an operation's types and attributes."""
    try:
        operation.verify()
    except bindings(operation).MLIRError as error:
        raise FormatError(f"cannot fold invalid IR: {error}") from None
