"""Shrinks a packing problem, by joining buffers that form a rectangle into blocks.

Two blocks form a rectangle if they have one size and one starts as the other ends, or if they have
one lifetime. A join can rule out the best packing, so the surest are made first, and each attempt
leaves out a few at random.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_ROUNDS = 64  # each takes linear time


class _Block(NamedTuple):
    lower: int
    upper: int
    size: int
    members: list[tuple[int, int]]  # each buffer's index, and its offset in the block


class Fusion(NamedTuple):
    blocks: NDArray[np.int64]  # (lower, upper, size) rows, sorted
    block_of: NDArray[np.int64]  # for each buffer
    within: NDArray[np.int64]  # and its offset in that block


# Yields groups of blocks to join, by their indices.
_Matcher = Callable[[list[_Block]], Iterator[list[int]]]


def fuse(buffers: NDArray[np.int64], share: float, random: np.random.Generator) -> Fusion:
    """Make about `share` of the joins that there are to make."""
    rows = enumerate(buffers.tolist())
    blocks = [_Block(lower, upper, size, [(index, 0)]) for index, (lower, upper, size) in rows]
    # Drawn once for each join, so that one that was left out stays out in later rounds.
    allowed: dict[object, bool] = defaultdict(lambda: random.random() < share)
    matchers: list[_Matcher] = [_successors, _stacks_that_continue, _stacks]
    if random.random() < 0.4:  # with few distinct sizes, a successor is often a coincidence
        matchers[:2] = reversed(matchers[:2])
    for _ in range(_MOST_ROUNDS if share else 0):
        for matcher in matchers:
            joined, taken = [], set[int]()
            for group in matcher(blocks):
                parts = [blocks[index] for index in group]
                if taken.isdisjoint(group) and allowed[parts[0][:3], parts[-1][:3]]:
                    taken.update(group)
                    joined.append(_join(parts))
            if joined:
                blocks = joined + [block for i, block in enumerate(blocks) if i not in taken]
                break
        else:
            break

    blocks.sort()
    places = sorted((i, b, offset) for b, block in enumerate(blocks) for i, offset in block.members)
    _, block_of, within = np.array(places).T
    return Fusion(np.array([block[:3] for block in blocks]), block_of, within)


def _join(parts: list[_Block]) -> _Block:
    first, last = parts[0], parts[-1]
    if first.lower != last.lower:
        return _Block(first.lower, last.upper, first.size, first.members + last.members)
    members, size = [], 0
    for part in parts:
        members += [(index, size + offset) for index, offset in part.members]
        size += part.size
    return _Block(first.lower, first.upper, size, members)


def _grouped(keys: Iterator[tuple[int, int]]) -> dict[tuple[int, int], list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def _successors(blocks: list[_Block]) -> Iterator[list[int]]:
    """The only block of its size that ends at some time, and the only one that starts then."""
    starting = _grouped((block.lower, block.size) for block in blocks)
    for edge, ending in _grouped((block.upper, block.size) for block in blocks).items():
        if len(ending) == len(starting.get(edge, ())) == 1:
            yield ending + starting[edge]


def _stacks(blocks: list[_Block]) -> Iterator[list[int]]:
    """All the blocks of one lifetime."""
    return (group for group in _grouped(block[:2] for block in blocks).values() if len(group) > 1)


def _stacks_that_continue(blocks: list[_Block]) -> Iterator[list[int]]:
    """Those stacks that would then meet a block, or another stack, of their size."""
    stacks = list(_stacks(blocks))
    wholes = [(*blocks[g[0]][:2], sum(blocks[index].size for index in g)) for g in stacks]
    rectangles = wholes + [block[:3] for block in blocks]
    starts = {(lower, size) for lower, _, size in rectangles}
    ends = {(upper, size) for _, upper, size in rectangles}
    for group, (lower, upper, size) in zip(stacks, wholes, strict=True):
        if (lower, size) in ends or (upper, size) in starts:
            yield group
