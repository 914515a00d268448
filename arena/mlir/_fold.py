"""Folding of operations on large constants.

Each expression is judged from its types, computed as lazy blobs inside a checkpoint, and given
bytes only at its results. The IR is edited last, when nothing can be refused any more.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from arena import Blob, BudgetExceededError, Context
from arena._host.files import Progress
from arena._host.folding import FoldPolicy, FoldReport, Judge, Left, Refusal
from arena._host.selection import Candidate, Selection, groups, select
from arena._host.transaction import transaction
from arena.mlir._bindings import Attribute, Module, Operation, nested_operations, operation_of
from arena.mlir._constants import LARGE_BYTES, dense, resource
from arena.mlir._expressions import READABLE, Node, Survey, ancestors
from arena.mlir._holders import Holder, holders_in, large_tensors
from arena.mlir._rewriting import rewrite
from arena.mlir._rules import spread
from arena.mlir._tracing import check


def fold(
    ctx: Context,
    module: Module,
    policy: FoldPolicy | None = None,
    *,
    progress: Progress | None = None,
) -> FoldReport:
    """Fold, in place, the operations on resources and on dense constants of 1 KiB or more.

    Only the results that stay in the module get bytes: as resources of `ctx`, or as dense
    attributes if they are under 1 KiB. The constants that they replace go at the caller's next gc.
    `progress(done, total)` counts expressions. If it raises, the module is unchanged and no blob
    was created.
    """
    check(ctx, module)
    root = operation_of(module)
    operations = nested_operations(root)
    holders = holders_in(operations)
    size = _stored_bytes(holders)
    report = FoldReport(nodes_before=len(operations), bytes_before=size)
    folding = _Folding(ctx, root, Judge(policy, size), report, operations, holders)

    with transaction(ctx, progress) as change:
        for done, expression in enumerate(folding.expressions, start=1):
            folding.compute(expression)
            change.progress(done, len(folding.expressions))
        report.left += _unread(root, holders)
        change.commit(lambda: report.folded.update(rewrite(root, folding.nodes, folding.results)))

    if folding.results:
        operations = nested_operations(root)
        size = _stored_bytes(holders_in(operations))
    report.nodes_after, report.bytes_after = len(operations), size
    return report


def _stored_bytes(holders: list[Holder]) -> int:
    return sum({each.constant.attribute: each.constant.stored_bytes for each in holders}.values())


def _unread(root: Operation, holders: list[Holder]) -> Iterable[Left]:
    """One line for each kind of operation whose large constants no rule can read."""
    known = [each for each in holders if each.is_global or each.operation.name in READABLE]
    for name, amount in large_tensors(root, known).items():
        detail = f"no rule reads the {amount} there, so nothing is folded from them"
        if name == "torch.operator":
            detail += ". Fold the ONNX model before it is imported"
        yield Left(name, "all", "unsupported", detail)


def _value(node: Node) -> Hashable:
    """Constants with one attribute are one value, since they share their bytes."""
    return node.constant.attribute if node.constant else node


def _heavy_operands(node: Node) -> list[Node]:
    return [operand for operand in node.operands if operand.is_heavy]


class _Folding:
    def __init__(
        self,
        ctx: Context,
        root: Operation,
        judge: Judge,
        report: FoldReport,
        operations: list[Operation],
        holders: list[Holder],
    ) -> None:
        self._ctx, self._judge, self._report = ctx, judge, report
        constants = {holder.operation: holder.constant for holder in holders}
        self.nodes = Survey(root, judge, self._leave).nodes(operations, constants)
        heavy = [node for node in self.nodes if node.is_heavy and not node.constant]
        self.expressions = groups(heavy, lambda node: map(_value, _heavy_operands(node)))
        self.results: dict[Node, Attribute] = {}

        # What needs each value, all over the module. One that nothing uses is not ours to drop.
        self._readers = Counter[Hashable]()
        for node in self.nodes:
            self._readers[_value(node)] += max(node.uses, 1)
        self._readers.update(
            h.constant.attribute for h in holders if h.operation.name not in READABLE
        )

    def compute(self, expression: list[Node]) -> None:
        """Make attributes for as much of an expression as pays. Nothing else outlives the call."""
        barred: set[Node] = set()
        values: dict[Node, Blob] = {}
        selection = self._select(expression, barred)
        try:
            with self._ctx.speculate() as checkpoint:
                while not self._evaluate(_stored(selection), values, barred):
                    selection = self._select(expression, barred)
                blobs = {node: _materialized(values[node], node) for node in _stored(selection)}
                results = {node: _attribute(blob, node) for node, blob in blobs.items()}
                self._ctx.gc([blob for node, blob in blobs.items() if _is_resource(node)])
                self._ctx.commit(checkpoint)
            self.results |= results
            self._judge.charge(selection.growth)
        except BudgetExceededError as error:
            for node in ancestors(_stored(selection)):
                if node.is_heavy and not node.constant and node not in selection.left:
                    self._leave(node.operation, Refusal("memory", str(error)))
        for node, growth in selection.left.items():
            if growth is not None:
                self._leave(node.operation, self._too_big(node, growth))

    def _select(self, nodes: list[Node], barred: set[Node]) -> Selection[Node, Hashable]:
        reads = {node: _heavy_operands(node) for node in nodes}
        inner = Counter(_value(operand) for operands in reads.values() for operand in operands)
        roots = {
            _value(operand): operand.constant.stored_bytes
            for operands in reads.values()
            for operand in operands
            if operand.constant
        }
        return select(
            {node: Candidate(node.name, list(map(_value, reads[node])), [node]) for node in nodes},
            sizes=roots | {node: node.layout.nbytes for node in nodes},
            wanted=[node for node in nodes if self._readers[node] > inner[node]],
            freed=[root for root in roots if self._readers[root] == inner[root]],
            allowed=self._judge.remaining,
            forced=self._judge.policy.force,
            barred=barred,
        )

    def _evaluate(self, results: list[Node], values: dict[Node, Blob], barred: set[Node]) -> bool:
        """Add the values of `results`. If a rule refuses, bar what that stops and return False."""
        stored = set(results)
        for node in ancestors(results):
            if node in values or node in barred:
                continue
            if not barred.isdisjoint(node.operands):
                barred.add(node)
                continue
            try:
                value = node.evaluate(self._ctx, [values[operand] for operand in node.operands])
            except Refusal as refusal:
                self._leave(node.operation, refusal)
                barred.add(node)
            else:
                # A result gets its bytes at once, so that its users do not compute it again.
                values[node] = _materialized(value, node) if node in stored else value
        return barred.isdisjoint(results)

    def _too_big(self, node: Node, growth: int) -> Refusal:
        refusal = self._judge.too_big(growth)
        if node.layout.dtype.itemsize > max(each.layout.dtype.itemsize for each in node.operands):
            return Refusal("quantised", f"it widens a weight: {refusal.detail}")
        return refusal

    def _leave(self, operation: Operation, refusal: Refusal) -> None:
        self._report.left.append(refusal.of(operation.name, f"{operation.location!s:.200}"))


def _stored(selection: Selection[Node, Hashable]) -> list[Node]:
    return [value for value in selection.stored if isinstance(value, Node)]


def _materialized(value: Blob, node: Node) -> Blob:
    return spread(value, node.layout.shape).materialize()


def _is_resource(node: Node) -> bool:
    """Passes must be able to read small constants, but Python could not read dense complex ones."""
    return node.layout.nbytes >= LARGE_BYTES or node.layout.dtype.kind == "c"


def _attribute(blob: Blob, node: Node) -> Attribute:
    return (resource if _is_resource(node) else dense)(blob, node.operation.result.type)
