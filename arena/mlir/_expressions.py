"""The constant expressions of a module, and how much of each is worth folding.

Everything here is decided from types alone: no constant is read, and the IR is not changed.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from arena.mlir._bindings import Attribute, Operation
from arena.mlir._constants import LARGE_BYTES, Constant
from arena.mlir._types import Layout


@dataclass(eq=False)
class Node:
    """A constant operation, or one that is computed from such alone."""

    position: int  # In the module. Operands come before their users.
    operation: Operation
    layout: Layout
    constant: Constant | None = None
    operands: list["Node"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name: str = self.operation.name
        self.uses = sum(1 for _ in self.operation.result.uses)
        # MLIR cannot fold what is heavy, or would keep the result for good. The rest is its job.
        self.is_heavy: bool = (
            self.constant.is_resource or self.constant.stored_bytes >= LARGE_BYTES
            if self.constant
            else any(operand.is_heavy for operand in self.operands)
        )


def in_order(nodes: Collection[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.position)


def expressions(nodes: list[Node]) -> list[list[Node]]:
    """The heavy operations, in groups that share no heavy value and so can be judged apart."""
    neighbours: defaultdict[object, list[object]] = defaultdict(list)
    operations = [node for node in nodes if node.is_heavy and not node.constant]
    for node in operations:
        for operand in node.operands:
            if operand.is_heavy:
                value = operand.constant.attribute if operand.constant else operand
                neighbours[node].append(value)
                neighbours[value].append(node)
    groups = []
    for first in operations:
        group = []
        pending: list[object] = [first]
        while pending:
            member = pending.pop()
            if member in neighbours:
                pending += neighbours.pop(member)
                if isinstance(member, Node):
                    group.append(member)
        if group:
            groups.append(in_order(group))
    return groups


class Selection:
    """Operations of one expression that are to be folded, and the bytes that this would add.

    `readers` counts what needs each stored constant, all over the module.
    """

    def __init__(self, nodes: list[Node], readers: Counter[Attribute]) -> None:
        self.nodes = dict.fromkeys(nodes)
        self._readers = readers
        self._inner_uses = Counter(operand for node in nodes for operand in node.operands)
        self._inner_readers: Counter[Attribute] = Counter()
        constants = {}
        for operand, uses in self._inner_uses.items():
            if operand.constant:
                self._inner_readers[operand.constant.attribute] += uses
                constants[operand.constant.attribute] = operand
        self.growth = sum(map(self._bytes_added, [*nodes, *constants.values()]))

    def is_result(self, node: Node) -> bool:
        """Whether a node needs bytes of its own. One that nothing uses is not ours to drop."""
        return node in self.nodes and (node.uses == 0 or node.uses > self._inner_uses[node])

    def peel(self, forced: Collection[str]) -> list[tuple[Node, int]]:
        """Give up every operation that may be, each time the largest that no other one uses.

        Returns them in that order, each with the growth just before it was given up.
        """
        ends: list[tuple[int, int, Node]] = []

        def offer(node: Node) -> None:
            if node in self.nodes and not self._inner_uses[node] and node.name not in forced:
                heapq.heappush(ends, (-node.layout.nbytes, -node.position, node))

        for node in self.nodes:
            offer(node)
        peeled = []
        while ends:
            node = heapq.heappop(ends)[-1]
            peeled.append((node, self.growth))
            self.growth -= self._bytes_added(node)
            del self.nodes[node]
            for operand in node.operands:
                self.growth -= self._bytes_added(operand)
                self._inner_uses[operand] -= 1
                if operand.constant:
                    self._inner_readers[operand.constant.attribute] -= 1
                self.growth += self._bytes_added(operand)
                offer(operand)
        return peeled

    def _bytes_added(self, node: Node) -> int:
        if node.constant:
            attribute = node.constant.attribute
            is_dropped = self._inner_readers[attribute] == self._readers[attribute]
            return -node.constant.stored_bytes if is_dropped else 0
        return node.layout.nbytes if self.is_result(node) else 0
