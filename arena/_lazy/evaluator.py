"""Runs a compiled recipe tile by tile, in a few registers that fit the CPU's cache."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Self

import numpy as np

from arena._heap import native
from arena._heap.native import Array, Heap, Lease
from arena._heap.sources import Shape, contiguous_strides
from arena._heap.threads import alongside
from arena._lazy.access import Access, tile_shape, tiles
from arena._lazy.program import Compute, Load, Pick, Positions, Program, Read, Step
from arena._lazy.recipes import convert

_REGISTER_BYTES = 512 << 10
_ALL_REGISTERS_BYTES = 2 << 20
_WINDOW_BYTES = 256 << 10
_HUGE_PAGE = 2 << 20
_ITEMS_FOR_TWO_THREADS = 2 << 20

# Computes one step for the tile that starts at the given turn of the loops.
Task = Callable[[Shape], object]


def scratch(heap: Heap, size: int) -> Lease:
    """Working memory. Clearing one huge page is quicker than faulting in an eighth of it."""
    if size % _HUGE_PAGE > _HUGE_PAGE // 8:
        size = max(size, heap.share_of_room(-(-size // _HUGE_PAGE) * _HUGE_PAGE, 8))
    return heap.draft(size, native.SCRATCH)


def evaluate(heap: Heap, program: Program, draft: Lease) -> None:
    """Write a program's whole result into a draft, with a second thread if that pays."""
    loops, result = program.loops, program.steps[-1]

    def fill_rows(first: int, count: int) -> None:
        offset = first * math.prod(loops[1:]) * result.dtype.itemsize
        # Each thread has a lease of its own, since an interrupt can cut the wait for it short.
        with draft.share() as own, Evaluator(heap, program) as evaluator:
            start = (first,) + (0,) * len(loops[1:])
            evaluator.fill(own.address + offset, start, (count, *loops[1:]))

    # The C core shares a plain copy out by itself.
    is_heavy = math.prod(loops) >= _ITEMS_FOR_TWO_THREADS and not isinstance(result.action, Load)
    half = loops[0] // 2
    if not is_heavy or not half:
        fill_rows(0, loops[0])
        return
    with alongside(lambda: fill_rows(half, loops[0] - half)):
        fill_rows(0, half)


class Evaluator:
    """Computes boxes of a program's result. Its memory is the heap's until the block ends."""

    def __init__(self, heap: Heap, program: Program) -> None:
        self.loops, self._steps = program
        self._result = self._steps[-1]
        self.favoured = {loop for step in self._steps for loop in _nearer_loop(step)}
        is_plain_copy = isinstance(self._result.action, Load)
        self._registers = {} if is_plain_copy else _assign_registers(self._steps)
        count = len(set(self._registers.values()))
        item = max(step.dtype.itemsize for step in self._steps)
        room = min(_REGISTER_BYTES, heap.share_of_room(_ALL_REGISTERS_BYTES, 16) // (count or 1))
        self._capacity = min(max(room // item, 1), math.prod(self.loops))
        self._register_size = -(-self._capacity * item // 64) * 64
        window = min(heap.share_of_room(_WINDOW_BYTES, 32), 16 * item * math.prod(self.loops))

        self._scratch = scratch(heap, count * self._register_size + window)
        self._base = self._scratch.address
        self._window = (self._base + count * self._register_size, window)
        self._prepared: dict[Shape, tuple[list[Task], Shape]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._prepared.clear()
        self._scratch.release()

    def fill(self, to: int, start: Shape, extent: Shape) -> None:
        """Write a box of the result at `to`, in C order."""
        item = self._result.dtype.itemsize
        steps = contiguous_strides(extent, item)
        if isinstance(self._result.action, Load):
            read, access = self._result.action
            box = native.select(
                item, zip(extent, access.strides, steps, strict=True), window=self._window
            )
            read(access.at(start), to, box)
            return

        target = Access(to - Access(0, steps).at(start), steps)
        result = self._address(self._result)
        outputs: dict[Shape, native.Selection] = {}
        # A value is the same whenever it is read, so it gives no warnings.
        with np.errstate(all="ignore"):
            tile = tile_shape(extent, self._capacity, self.favoured)
            for corner, size in tiles(start, extent, tile):
                if size not in self._prepared:
                    self._prepared[size] = self._prepare(size)
                tasks, result_steps = self._prepared[size]
                for task in tasks:
                    task(corner)
                if size not in outputs:
                    outputs[size] = native.select(item, zip(size, result_steps, steps, strict=True))
                native.read_memory(result, target.at(corner), outputs[size])

    def _address(self, step: Step) -> int:
        return self._base + self._registers[step] * self._register_size

    def _prepare(self, size: Shape) -> tuple[list[Task], Shape]:
        """Bind the steps to their registers, for tiles of one size."""
        memory = native.expose(self._base, self._window[0] - self._base, None, writable=True)
        values: dict[Step, Array] = {}
        tasks = []
        for step in self._steps:
            # A value that is constant along a loop is computed once, and broadcast.
            if isinstance(step.action, Load | Positions):
                strides = step.action.access.strides
                shape = tuple(
                    length if stride else 1 for length, stride in zip(size, strides, strict=True)
                )
            else:
                shape = tuple(
                    map(max, zip(*(values[each].shape for each in step.inputs), strict=True))
                )
            values[step] = np.ndarray(shape, step.dtype, memory, self._address(step) - self._base)
            tasks.append(self._task(step, values))
        result = values[self._result]
        return tasks, tuple(
            s if n > 1 else 0 for n, s in zip(result.shape, result.strides, strict=True)
        )

    def _task(self, step: Step, values: dict[Step, Array]) -> Task:
        out, to = values[step], self._address(step)
        match step.action:
            case Load(read, access):
                loops = zip(out.shape, access.strides, out.strides, strict=True)
                tile = native.select(out.itemsize, loops, window=self._window)
                return lambda corner: read(access.at(corner), to, tile)
            case Positions(access):
                return functools.partial(_list_positions, access, out)
            case Pick(read):
                return lambda _: _pick(read, values[step.inputs[0]], out, self._window)
            case Compute(kernel, arguments):
                bound = [values[each] if isinstance(each, Step) else each for each in arguments]
                if kernel is convert and (cast := native.vector_cast(values[step.inputs[0]], out)):
                    return lambda _: cast()
                return lambda _: kernel(*bound, out=out)


def _nearer_loop(step: Step) -> list[int]:
    """The loop along which a transposed operand's items lie closest, if the step loads one."""
    if not isinstance(step.action, Load):
        return []
    distances = [abs(stride) for stride in step.action.access.strides]
    nearer = [distance for distance in distances if 0 < distance < distances[-1]]
    return [distances.index(min(nearer))] if nearer else []


def _assign_registers(steps: list[Step]) -> dict[Step, int]:
    last_user = {each: step for step in steps for each in step.inputs}
    registers: dict[Step, int] = {}
    free: list[int] = []
    count = 0
    for step in steps:
        if not free:
            free.append(count)
            count += 1
        registers[step] = free.pop()
        free += {registers[each] for each in step.inputs if last_user[each] is step}
    return registers


def _list_positions(access: Access, out: Array, corner: Shape) -> None:
    turns = np.indices(out.shape, sparse=True)
    out[...] = sum(map(operator.mul, turns, access.strides), access.at(corner))


def _pick(read: Read, offsets: Array, out: Array, window: tuple[int, int]) -> None:
    # In ascending order, neighbours in a file share one read.
    order = np.argsort(offsets, axis=None)
    picks = native.select(out.itemsize, picks=offsets.ravel()[order], window=window)
    items = np.empty(out.size, f"V{out.itemsize}")
    read(0, native.address_of(items), picks)
    out.reshape(-1).view(items.dtype)[order] = items
