"""Chooses the steps that a read computes whole and ahead, rather than again for each tile.

Only steps over a box operation are looked at. The choice changes time and memory, never a bit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arena._heap.native import Heap
from arena._heap.sources import Handle, Recipe, Shape, in_order_of_birth
from arena._lazy.access import broadcast_strides
from arena._lazy.operations import LAYOUT, Boxed
from arena._lazy.runs import size_of

_SMALL_BYTES = 8 << 20
_TILE_ITEMS = 128 << 10
# Past this many passes over a step, it is worth a good part of the budget.
_MAX_PASSES = 64
# Each box operation inside another takes Python frames and working memory.
_MAX_NESTING = 32


@dataclass(slots=True)
class _Demand:
    items: float  # how many would be computed, counting repeats
    sharers: object  # users with the same value here read the same tile, and so share it
    nesting: int
    stage: int  # of the last user to run. The read itself is 0, and higher stages run before it


def worth_keeping(heap: Heap, blob: Handle, spare_bytes: int) -> list[Handle]:
    """`spare_bytes` may go to kept steps on top of a small fixed amount, within the budget."""
    if not _has_boxes(blob):
        return []
    steps = in_order_of_birth(blob, _has_boxes)
    allowance = heap.share_of_room(_SMALL_BYTES + spare_bytes, 4)
    demands = {blob: _Demand(math.prod(blob._shape), object(), 0, 0)}
    kept: list[Handle] = []
    live_bytes = np.zeros(len(steps) + 1)  # while each stage runs
    for step in reversed(steps):
        recipe, demand = step._source, demands.get(step)
        if demand is None or not size_of(step) or not _has_boxes(step):
            continue
        assert isinstance(recipe, Recipe)
        if recipe.operation is not LAYOUT:
            size, count = size_of(step), math.prod(step._shape)
            lifetime = live_bytes[demand.stage : len(kept) + 2]
            needed = int(lifetime.max()) + size
            if (
                (demand.items >= 1.5 * count and needed <= allowance)
                or (demand.items > _MAX_PASSES * count and needed <= heap.share_of_room(needed, 2))
                or demand.nesting >= _MAX_NESTING
            ):
                kept.append(step)
                lifetime += size
                demand = _Demand(count, object(), 0, len(kept))
        for operand, more in _passed_on(step, recipe, demand):
            _merge(demands.setdefault(operand, more), more)
    return kept


def _has_boxes(blob: Handle) -> bool:
    return isinstance(blob._source, Recipe) and blob._source.has_boxes


def _is_join(blob: Handle) -> bool:
    source = blob._source
    return type(source) is Recipe and type(source.operation) is Boxed and source.operation.is_join


def _passed_on(step: Handle, recipe: Recipe, demand: _Demand) -> Iterator[tuple[Handle, _Demand]]:
    if isinstance(recipe.operation, Boxed):
        counts = recipe.operation.demand(step, recipe, demand.items)
        for operand, items in zip(recipe.operands, counts, strict=True):
            nesting = demand.nesting + (not (_is_join(step) and _is_join(operand)))
            yield operand, _Demand(max(items, 1), object(), nesting, demand.stage)
        return
    for operand in recipe.operands:
        if recipe.operation is LAYOUT:
            strides = recipe.parameters[1]
        else:
            strides = broadcast_strides(operand._shape, step._shape)
        items = max(demand.items * _share_of_broadcast(step._shape, strides), 1)
        is_same_tile = recipe.operation is not LAYOUT and operand._shape == step._shape
        sharers = demand.sharers if is_same_tile else object()
        yield operand, _Demand(items, sharers, demand.nesting, demand.stage)


def _share_of_broadcast(shape: Shape, strides: Shape) -> float:
    """A repeated item is computed once in each tile that has it."""
    repeated = [axis for axis, length in enumerate(shape) if length > 1 and not strides[axis]]
    if not repeated:
        return 1
    tiles = math.ceil(math.prod(shape[repeated[0] :]) / _TILE_ITEMS)
    return min(1, tiles / math.prod(shape[axis] for axis in repeated))


def _merge(demand: _Demand, more: _Demand) -> None:
    if demand.sharers is not more.sharers:
        demand.items += more.items
        demand.sharers = object()
    demand.nesting = max(demand.nesting, more.nesting)
    demand.stage = min(demand.stage, more.stage)
