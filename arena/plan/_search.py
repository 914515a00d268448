"""Improves a packing by many short, varied attempts. The attempts themselves run in C.

`buffers` is always an array of (lower, upper, size) rows as csrc/pack/pack.h describes them.
"""

import time
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arena.plan._fusion import Fusion, fuse
from arena.plan._native import ffi, lib

Array = NDArray[np.int64]

_MOST_TO_SEARCH = 2000  # buffers: the depth-first search is quadratic in time and memory
_DEAD_ENDS = 200  # that the shortest attempt may meet


def loads(buffers: Array) -> Array:
    """The bytes that are live in each section."""
    changes = np.zeros(buffers[:, 1].max() + 1, np.int64)
    np.add.at(changes, buffers[:, 0], buffers[:, 2])
    np.subtract.at(changes, buffers[:, 1], buffers[:, 2])
    return changes.cumsum()[:-1]


def first_fit(buffers: Array, order: NDArray[np.intp], deadline: float) -> Array:
    """The offsets from putting each buffer, in `order`, in the lowest gap that holds it."""
    indices = ffi.from_buffer("int32_t[]", order.astype(np.int32))
    offsets = _call(lib.pack_first_fit, buffers, indices, deadline - time.monotonic())
    assert offsets is not None
    return offsets


def _call(function: Any, buffers: Array, *arguments: object) -> Array | None:
    rows = ffi.from_buffer("pack_buffer[]", np.ascontiguousarray(buffers))
    offsets = np.empty(len(buffers), np.int64)
    problem = (rows, len(buffers), buffers[:, 1].max())
    status = function(problem, *arguments, ffi.from_buffer("int64_t[]", offsets))
    if status == lib.PACK_NO_MEMORY:
        raise MemoryError(f"no memory to pack {len(buffers)} buffers")
    return offsets if status == lib.PACK_PLACED else None


class Search:
    """Lowers `offsets`, in place, towards a height of `goal`. The attempts are seeded."""

    def __init__(self, buffers: Array, offsets: Array, goal: int) -> None:
        self.height = int((offsets + buffers[:, 2]).max())
        self._buffers, self._offsets, self._goal = buffers, offsets, goal
        self._random = np.random.default_rng(0)
        self._attempts = 0
        self._priority = np.log(buffers[:, 2])
        self._trouble = np.zeros((2, buffers[:, 1].max()), np.float32)
        # The search counts in 32 bits, so it may need a coarser unit. Rounding sizes up is safe.
        self._unit = (self.height >> 29) + 1
        self._coarse = np.column_stack([buffers[:, :2], -(-buffers[:, 2] // self._unit)])
        self._fusions: deque[Fusion] = deque(maxlen=8)

    def improve(self, deadline: float) -> None:
        """Make one attempt, and keep its packing if that is lower."""
        self._attempts += 1
        if len(self._buffers) > _MOST_TO_SEARCH or self._chance(0.25, fading_to=0.01):
            offsets: Array | None = self._promote(deadline)
        else:
            offsets = self._descend(self._chance(0.5, fading_to=0.08), deadline)
        if offsets is not None and (height := (offsets + self._buffers[:, 2]).max()) < self.height:
            self._offsets[:], self.height = offsets, int(height)

    def _chance(self, at_first: float, fading_to: float) -> bool:
        """For what tends to work either soon or never."""
        return self._random.random() < max(at_first * 100 / (100 + self._attempts), fading_to)

    def _promote(self, deadline: float) -> Array:
        """Pack greedily, and move the buffers that end up too high forward for the next time."""
        offsets = first_fit(self._buffers, np.argsort(-self._priority, kind="stable"), deadline)
        too_high = offsets + self._buffers[:, 2] > (self._goal + self.height) // 2
        self._priority[too_high] += self._random.random(too_high.sum())
        return offsets

    def _descend(self, exact: bool, deadline: float) -> Array | None:
        """Search depth first, either for the goal itself or for a step towards it.

        The goal is often the easier of the two: with no byte to spare, mistakes show at once. With
        bytes to spare, what counts is to keep the floor level and not to spend them early.
        """
        random = self._random
        if exact or not self._fusions or random.random() < 0.1:
            self._fusions.append(fuse(self._coarse, random.choice([0, 0.8, 0.95, 1]), random))
        blocks, block_of, within = self._fusions[-1 if exact else random.choice(len(self._fusions))]

        gap = (self.height - 1 - self._goal) // self._unit
        spare = 0 if exact else int(gap * (1 - random.random() ** 3 / 2))
        rank = np.log(blocks[:, 1] - blocks[:, 0]) + random.normal(0, 0.3, len(blocks))
        rank += random.uniform(0, 1 if exact else 3) * np.log(blocks[:, 2])
        trouble = self._trouble[int(exact)]
        trouble *= 0.9
        strategy = {
            "capacity": max(self._goal // self._unit + spare, loads(blocks).max()),
            "reserve": int(spare * random.triangular(0, 0.4, 0.6)),
            # Mostly short attempts, and a few long ones: no one length suits every problem.
            "dead_ends": _DEAD_ENDS << min(random.geometric(0.6 if exact else 0.8) - 1, 8),
            "seconds": deadline - time.monotonic(),
            "lowest_first": not exact and random.random() < 0.75,
            "rank": ffi.from_buffer("float[]", rank.astype(np.float32)),
            "for_edge": random.uniform(1, 3),
            "for_level": random.uniform(1, 6) if exact else random.uniform(5, 60),
            "trouble": ffi.from_buffer("float[]", trouble),
        }
        offsets = _call(lib.pack_search, blocks, strategy)
        return None if offsets is None else (offsets[block_of] + within) * self._unit
