"""Which operations on constants are worth folding, decided from sizes alone.

An operation cannot be judged alone. Each of three slices of one weight would add to the model, and
all three together add nothing. So an expression is first taken as folded in full. While it grows
the model by too much, the node that is most to blame is put back, and its operands are stored in
place of its results.

A host's nodes (`N`) and values (`V`) are any hashable objects. Nodes come in running order.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

N = TypeVar("N", bound=Hashable)
V = TypeVar("V", bound=Hashable)


class Candidate(NamedTuple, Generic[V]):
    """What a node reads and gives. `name` is its operator, as a policy spells it."""

    name: str
    reads: Sequence[V]
    results: Sequence[V]


class Selection(NamedTuple, Generic[N, V]):
    """The results to store, the nodes that stay, and the bytes by which the model grows.

    `left` has the growth for which a node was put back, or None if it had to be in any case.
    """

    stored: dict[V, None]
    left: dict[N, int | None]
    growth: int


def groups(nodes: Sequence[N], links: Callable[[N], Iterable[Hashable]]) -> list[list[N]]:
    """Expressions that can be judged apart: a node joins its links, and all that share one."""
    leaders: dict[Hashable, Hashable] = {}

    def find(item: Hashable) -> Hashable:
        while (leader := leaders.setdefault(item, item)) != item:
            leaders[item] = item = leaders[leader]
        return leader

    for node in nodes:
        for link in links(node):
            leaders[find(link)] = find(node)
    found: dict[Hashable, list[N]] = {}
    for node in nodes:
        found.setdefault(find(node), []).append(node)
    return list(found.values())


def select(
    steps: Mapping[N, Candidate[V]],
    *,
    sizes: Mapping[V, int],
    wanted: Iterable[V],
    freed: Collection[V],
    allowed: int,
    forced: Collection[str],
    barred: Collection[N] = (),
    unstorable: Collection[V] = (),
) -> Selection[N, V]:
    """The most of one expression that adds at most `allowed` bytes. Takes O(n log n) time.

    Args:
        sizes: The bytes of every value; 0 for one that is too small to count.
        wanted: The results that something outside the expression reads.
        freed: The stored constants that nothing outside the expression reads.
        forced: Operators that are folded whatever they add.
        barred: Nodes that cannot be folded. Nor can those that read from them.
        unstorable: Values that a fold may pass through, but not end at.
    """
    nodes = list(steps)
    producers = {value: at for at, step in enumerate(steps.values()) for value in step.results}
    blame, unknown = _blame(steps.values(), sizes, freed), _unknown(steps, barred)
    stored: dict[V, None] = {}
    left: dict[N, int | None] = {}
    unread = set(freed)
    queue: list[tuple[float, int]] = []

    def keep(value: V) -> int:
        """Make sure that a value is there at run time. Returns the bytes that this adds."""
        at = producers.get(value)
        if value in unread:
            unread.remove(value)
        elif at is None or nodes[at] in left or value in stored:
            return 0
        else:
            stored[value] = None
            if value in unknown or value in unstorable:
                heapq.heappush(queue, (-math.inf, at))
            elif sizes[value] and steps[nodes[at]].name not in forced:
                heapq.heappush(queue, (-blame[value], at))
        return sizes[value]

    granted = (value for step in steps.values() if step.name in forced for value in step.results)
    growth = -sum(sizes[value] for value in (*unread, *granted))
    growth += sum(map(keep, wanted))
    while queue and (growth > allowed or queue[0][0] == -math.inf):
        priority, at = heapq.heappop(queue)
        if (node := nodes[at]) in left:
            continue
        left[node] = None if priority == -math.inf else growth
        for value in steps[node].results:
            if value in stored:
                del stored[value]
                growth -= sizes[value]
        growth += sum(map(keep, steps[node].reads))
    return Selection(stored, left, growth)


def ancestors(steps: Mapping[N, Candidate[V]], values: Iterable[V]) -> list[N]:
    """The nodes that it takes to compute `values`, in running order."""
    needed, found = set(values), []
    for node, step in reversed(list(steps.items())):
        if not needed.isdisjoint(step.results):
            needed.update(step.reads)
            found.append(node)
    return found[::-1]


def _blame(
    steps: Collection[Candidate[V]], sizes: Mapping[V, int], freed: Collection[V]
) -> dict[V, float]:
    """By how much each result outweighs its share of the constants that would go."""
    readers = Counter(value for step in steps for value in step.reads)
    share: dict[V, float] = {value: sizes[value] for value in freed}
    for step in steps:
        total = sum(share.get(value, 0) / readers[value] for value in step.reads)
        share.update((value, total / len(step.results)) for value in step.results)
    return {value: sizes[value] - part for value, part in share.items()}


def _unknown(steps: Mapping[N, Candidate[V]], barred: Collection[N]) -> set[V]:
    unknown: set[V] = set()
    for node, step in steps.items():
        if node in barred or not unknown.isdisjoint(step.reads):
            unknown.update(step.results)
    return unknown
