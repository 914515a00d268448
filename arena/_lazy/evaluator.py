"""Runs a compiled recipe tile by tile, in a few registers that fit the CPU's cache."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from arena._heap import native
from arena._heap.native import Array, Bytes, Heap, Lease
from arena._heap.sources import DType, Shape, contiguous_strides
from arena._heap.threads import alongside
from arena._lazy import fetching
from arena._lazy.access import Access, boxes_of_range, tile_shape, tiles
from arena._lazy.compiler import work_of
from arena._lazy.elementwise import CAST, cast
from arena._lazy.program import Compute, Fetch, Load, Pick, Positions, Program, Step
from arena._lazy.runs import Read

_REGISTER_BYTES = 512 << 10
_ALL_REGISTERS_BYTES = 2 << 20
_BUFFER_BYTES = 512 << 10
_WINDOW_BYTES = 256 << 10
_MAX_TILE_SIZES = 64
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
        with draft.share() as own, evaluating(heap, program) as evaluator:
            start = (first,) + (0,) * len(loops[1:])
            evaluator.fill(own.address + offset, start, (count, *loops[1:]))

    # The C core shares a plain copy out by itself.
    is_heavy = work_of(program) >= _ITEMS_FOR_TWO_THREADS and not isinstance(result.action, Load)
    half = loops[0] // 2
    if not is_heavy or not half:
        fill_rows(0, loops[0])
        return
    with alongside(lambda: fill_rows(half, loops[0] - half)):
        fill_rows(0, half)


@contextmanager
def evaluating(heap: Heap, program: Program) -> Iterator[Evaluator]:
    """An evaluator for one thread. Its memory is the heap's until the block ends."""
    workspace = Workspace(heap, is_outermost=True)
    try:
        yield workspace.evaluator(program)
    except BaseException as error:
        # The frames name arrays over memory that is about to go, and a debugger would read them.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        workspace.close()


class Workspace:
    """The memory of one level of nesting, where box operations read operands a level deeper.

    Only one evaluator and one box operation run on a level at a time, so all of them share it.
    """

    def __init__(self, heap: Heap, *, is_outermost: bool = False) -> None:
        self.heap = heap
        self._is_outermost = is_outermost
        self._evaluators: dict[Program, Evaluator] = {}
        self._registers: list[tuple[Lease, int]] = []
        self._buffers: dict[object, tuple[Lease, Bytes]] = {}
        self._deeper: Workspace | None = None
        self._buffer_bytes = 0

    def close(self) -> None:
        level: Workspace | None = self
        while level is not None:
            level._evaluators.clear()
            for lease, _ in (*level._registers, *level._buffers.values()):
                lease.release()
            level = level._deeper

    def evaluator(self, program: Program) -> Evaluator:
        if program not in self._evaluators:
            self._evaluators[program] = Evaluator(self, program)
        return self._evaluators[program]

    def registers(self, size: int) -> int:
        """The address of memory that stays in place until the workspace closes."""
        largest = self._registers[-1][1] if self._registers else -1
        if size > largest:
            # It doubles, since the evaluators that came before go on using the smaller ones.
            size = max(size, 2 * largest)
            is_alone = self._is_outermost
            lease = scratch(self.heap, size) if is_alone else self.heap.draft(size, native.SCRATCH)
            self._registers.append((lease, size))
        return self._registers[-1][0].address

    def capacity(self, dtype: DType) -> int:
        """How many items one buffer should have at most."""
        self._buffer_bytes = self._buffer_bytes or self.heap.share_of_room(_BUFFER_BYTES, 24)
        return max(1, self._buffer_bytes // dtype.itemsize)

    def buffer(self, role: object, shape: Shape, dtype: DType) -> Array:
        """A contiguous array, which is valid until the next one is asked for in this role."""
        size = math.prod(shape) * dtype.itemsize
        if role not in self._buffers or self._buffers[role][1].size < size:
            self._buffers.pop(role, None)
            lease = self.heap.draft(size, native.SCRATCH)
            self._buffers[role] = lease, native.expose(lease.address, size, None, writable=True)
        return np.ndarray(shape, dtype, self._buffers[role][1])

    def read(
        self,
        role: object,
        operand: Program,
        start: Shape,
        extent: Shape,
        dtype: DType | None = None,
        order: Shape | None = None,
    ) -> Array:
        """A box of an operand in a buffer, cast to `dtype` and with its axes in `order`."""
        is_cast = dtype is not None and dtype != operand.dtype
        shape = extent if order is None else tuple(extent[axis] for axis in order)
        box = self.buffer("uncast" if is_cast else role, shape, operand.dtype)
        axes = range(box.ndim) if order is None else map(order.index, range(box.ndim))
        self.read_into(operand, start, box.transpose(*axes))
        if dtype is None or not is_cast:
            return box
        cast(box, result := self.buffer(role, shape, dtype))
        return result

    def read_into(self, operand: Program, start: Shape, out: Array) -> None:
        """Fill `out`, which may have any strides, with the box of an operand at `start`."""
        self._deeper = self._deeper or Workspace(self.heap)
        evaluator, address = self._deeper.evaluator(operand), native.address_of(out)
        if operand.loops == operand.shape:
            evaluator.fill(address, start, out.shape, out.strides)
            return
        # A range along an axis that was split into several loops is a few boxes of those.
        steps: Shape = ()
        choices = []
        for axis, first, count, step in zip(
            operand.axes, start, out.shape, out.strides, strict=True
        ):
            if axis:
                loops = operand.loops[axis.start : axis.stop]
                steps += contiguous_strides(loops, step)
                address -= first * step
                choices.append(boxes_of_range(loops, first, count))
        for boxes in itertools.product(*choices):
            corner = tuple(turn for box in boxes for turn in box[0]) or (0,)
            extent = tuple(length for box in boxes for length in box[1]) or (1,)
            evaluator.fill(address + Access(0, steps).at(corner), corner, extent, steps)


class Evaluator:
    """Computes boxes of a program's result."""

    def __init__(self, workspace: Workspace, program: Program) -> None:
        self.loops, self.favoured, self._steps = program.loops, program.favoured, program.steps
        # With no cycle, the memory goes back even if an interrupt keeps the workspace from closing.
        self._workspace: Workspace = weakref.proxy(workspace)
        heap = workspace.heap
        self._result = self._steps[-1]
        is_plain_copy = isinstance(self._result.action, Load)
        self._registers = {} if is_plain_copy else _assign_registers(self._steps)
        count = len(set(self._registers.values()))
        item = max(step.dtype.itemsize for step in self._steps)
        room = min(_REGISTER_BYTES, heap.share_of_room(_ALL_REGISTERS_BYTES, 16) // (count or 1))
        self._capacity = min(max(room // item, 1), math.prod(self.loops))
        self._register_size = -(-self._capacity * item // 64) * 64
        window = min(heap.share_of_room(_WINDOW_BYTES, 32), 16 * item * math.prod(self.loops))

        self._base = workspace.registers(count * self._register_size + window)
        self._window = (self._base + count * self._register_size, window)
        self._prepared: dict[Shape, tuple[list[Task], Shape]] = {}

    def fill(self, to: int, start: Shape, extent: Shape, steps: Shape = ()) -> None:
        """Write a box of the result at `to`: in C order, or with these steps in bytes."""
        item = self._result.dtype.itemsize
        steps = steps or contiguous_strides(extent, item)
        if isinstance(fetch := self._result.action, Fetch) and fetch.walk:
            in_place = fetching.copy_in_place(
                self._workspace, fetch.node, fetch.walk, extent, steps
            )
            if in_place:
                in_place(start, to)
                return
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
                    if len(self._prepared) == _MAX_TILE_SIZES:
                        self._prepared.clear()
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
            elif isinstance(step.action, Fetch) and step.action.walk:
                moves = step.action.walk.moves
                shape = tuple(n if any(move) else 1 for n, move in zip(size, moves, strict=True))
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
        workspace, window = self._workspace, self._window
        match step.action:
            case Load(read, access):
                loops = zip(out.shape, access.strides, out.strides, strict=True)
                tile = native.select(out.itemsize, loops, window=window)
                return lambda corner: read(access.at(corner), to, tile)
            case Positions(access):
                return functools.partial(_list_positions, access, out)
            case Pick(read):
                return lambda _: _pick(read, values[step.inputs[0]], out, window)
            case Fetch(node, None):
                return lambda _: fetching.pick(workspace, node, values[step.inputs[0]], out)
            case Fetch(node, walk):
                assert walk is not None
                copy = fetching.tile_copy(workspace, node, walk, out.shape, out.strides)
                return lambda corner: copy(corner, to)
            case Compute(kernel, arguments):
                bound = [values[each] if isinstance(each, Step) else each for each in arguments]
                if kernel is CAST.kernel and (
                    convert := native.vector_cast(values[step.inputs[0]], out)
                ):
                    return lambda _: convert()
                return lambda _: kernel(*bound, out=out)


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
