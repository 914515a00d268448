"""Compiles a recipe into programs, by pushing the loops of a read down to the stored operands."""

import functools
import heapq
import math

import numpy as np

from arena._heap.native import Array, Heap
from arena._heap.sources import Handle, Recipe, Shape, source_of
from arena._lazy.access import (
    Access,
    Layout,
    SplitLoop,
    broadcast_strides,
    simplified,
    through,
    walk_through,
)
from arena._lazy.operations import LAYOUT, Boxed, Elementwise
from arena._lazy.program import Compute, Fetch, Load, Node, Pick, Positions, Program, Step, Whole
from arena._lazy.reuse import worth_keeping
from arena._lazy.runs import Read, byte_layout, existing_run, reader

# The items of a blob that a step needs: linear in the loops, or listed by another step.
Use = Access | Step

_POSITION = np.dtype(np.int64)
_UNDECIDED = Positions(Access(0, ()))
# Each different use of a step is computed anew, and uses can double at every level of a recipe.
_MAX_USES = 64


def compile_recipe(
    heap: Heap, blob: Handle, spare_bytes: int
) -> tuple[Program, list[tuple[Whole, Program]]]:
    """The program of a blob that is not empty, and those that must run before it, last first."""
    unit = _Unit(heap)
    for each in worth_keeping(heap, blob, spare_bytes):
        unit.wholes[each] = Whole()
    program = unit.compile(blob, is_operand=False)
    stages = unit.finish()
    return program, stages


class _Unit:
    """All the programs of one read. They are compiled from a queue, so a recipe may be deep."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.wholes: dict[Handle, Whole] = {}
        self._nodes: dict[Handle, Node] = {}
        self._operands: dict[Handle, Program] = {}
        self._stages: dict[Handle, Program | None] = {}
        self._waiting: list[tuple[Handle, Node | None]] = []
        self._programs: list[tuple[int, Program]] = []

    def whole(self, blob: Handle) -> Whole:
        if blob not in self._stages:
            self._stages[blob] = None
            self._waiting.append((blob, None))
        return self.wholes.setdefault(blob, Whole())

    def node(self, blob: Handle, recipe: Recipe) -> Node:
        if blob not in self._nodes:
            self._nodes[blob] = Node(blob._shape, blob._dtype, recipe.operation, recipe.parameters)
            self._waiting.append((blob, self._nodes[blob]))
        return self._nodes[blob]

    def compile(self, blob: Handle, *, is_operand: bool) -> Program:
        """An operand is read in boxes of its own shape, so its loops start as its axes."""
        shape, size = blob._shape, math.prod(blob._shape)
        program = Program(shape, blob._dtype, (size,), [])
        if is_operand and size > 1:
            program.loops = tuple(length for length in shape if length > 1)
        while size and not program.steps:
            try:
                compiler = _Compiler(self, program.loops, None if is_operand else blob)
                program.steps = _in_order(compiler.compile(blob))
            except SplitLoop as split:
                program.loops = split.loops
        if is_operand and size:
            program.axes = _loops_of_axes(shape, program.loops)
            if isinstance(program.steps[-1].action, Fetch):
                program.node = self._nodes.get(blob)
        self._programs.append((blob._id, program))
        return program

    def _operand(self, blob: Handle) -> Program:
        if blob not in self._operands:
            self._operands[blob] = self.compile(blob, is_operand=True)
        return self._operands[blob]

    def finish(self) -> list[tuple[Whole, Program]]:
        while self._waiting:
            blob, node = self._waiting.pop()
            if node is None:
                self._stages[blob] = self.compile(blob, is_operand=False)
            else:
                recipe = source_of(blob)
                assert isinstance(recipe, Recipe)
                node.operands = list(map(self._operand, recipe.operands))

        # What a node favours follows from its operands, which are older.
        parts: list[tuple[int, Node | Program]] = [(b._id, n) for b, n in self._nodes.items()]
        for _, part in sorted([*parts, *self._programs], key=lambda each: each[0]):
            if isinstance(part, Node):
                part.favoured = part.operation.favoured(part)
                part.work = max(math.prod(part.shape), *map(work_of, part.operands))
            else:
                part.favoured = {loop for step in part.steps for loop in _favoured_loops(step)}
        stages = sorted(self._stages.items(), key=lambda each: -each[0]._id)
        return [(self.wholes[blob], program) for blob, program in stages if program]


def work_of(program: Program) -> int:
    """The items of the largest tensor that a program may compute or read."""
    fetched = (step.action.node.work for step in program.steps if isinstance(step.action, Fetch))
    return max((math.prod(program.loops), *fetched))


def _loops_of_axes(shape: Shape, loops: Shape) -> list[range]:
    axes, end = [], 0
    for length in shape:
        first = end
        while length > 1:
            length, end = length // loops[end], end + 1
        axes.append(range(first, end))
    return axes


def _favoured_loops(step: Step) -> list[int]:
    """The loops, other than the last, along which the items of an operand lie closest."""
    match step.action:
        case Load(_, access):
            distances = [abs(stride) for stride in access.strides]
            nearer = [distance for distance in distances if 0 < distance < distances[-1]]
            return [distances.index(min(nearer))] if nearer else []
        case Fetch(node, walk) if walk:
            long_axes = [axis for axis, length in enumerate(node.shape) if length > 1]
            loops = []
            for axis in {*long_axes[-1:], *node.favoured}:
                along = [(abs(m[axis]), loop) for loop, m in enumerate(walk.moves) if m[axis]]
                loops += [min(along)[1]] if along else []
            return [loop for loop in loops if loop != len(walk.moves) - 1]
    return []


def _remap(layout: Layout, positions: Array, *, out: Array) -> None:
    out[...] = layout.offset
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        positions, digits = np.divmod(positions, length)
        out += digits * stride


class _Compiler:
    """Compiles one program. It computes `computed`, even if all others take that as a whole."""

    def __init__(self, unit: _Unit, loops: Shape, computed: Handle | None) -> None:
        self._unit, self._loops, self._computed = unit, loops, computed
        self._uses: dict[Handle, dict[Use, Step]] = {}
        self._youngest_first: list[tuple[int, Handle]] = []
        self._listed: dict[tuple[Use, Layout], Step] = {}

    def compile(self, target: Handle) -> Step:
        result = self._request(target, Access.in_order(self._loops))
        # Users are younger than their operands, so a blob's uses are all known by its turn.
        while self._youngest_first:
            _, blob = heapq.heappop(self._youngest_first)
            self._decide(blob, self._uses[blob])
        return result

    def _decide(self, blob: Handle, uses: dict[Use, Step]) -> None:
        unit, source = self._unit, source_of(blob)
        if not isinstance(source, Recipe):
            self._load(reader(unit.heap, blob, source), byte_layout(blob, source), uses)
        elif source.operation.keeps_bytes and (run := existing_run(blob)):
            in_bytes = byte_layout(blob, source)._replace(offset=run.offset)
            self._load(reader(unit.heap, run.owner, run.source), in_bytes, uses)
        elif blob in unit.wholes and blob is not self._computed:
            self._load(unit.whole(blob).read, byte_layout(blob, source), uses)
        elif isinstance(source.operation, Boxed):
            for use, step in uses.items():
                self._fetch(step, unit.node(blob, source), use)
        elif len(uses) > _MAX_USES:
            self._load(unit.whole(blob).read, byte_layout(blob, source), uses)
        else:
            for use, step in uses.items():
                self._compute(step, blob, source, use)

    def _request(self, blob: Handle, use: Use) -> Step:
        """The step that gives these items of the blob. Its action is filled in later."""
        while isinstance(source := source_of(blob), Recipe) and source.operation is LAYOUT:
            use = self._through(simplified(blob._shape, *source.parameters), use)
            blob = source.operands[0]
        if blob not in self._uses:
            self._uses[blob] = {}
            heapq.heappush(self._youngest_first, (-blob._id, blob))
        step = Step(blob._dtype, _UNDECIDED, depth=source.depth if type(source) is Recipe else 0)
        return self._uses[blob].setdefault(use, step)

    def _through(self, layout: Layout, use: Use) -> Use:
        if layout.strides == (1,) and layout.offset == 0:
            return use
        if isinstance(use, Access) and (linear := through(layout, use, self._loops)):
            return linear
        listed = _listing(use)
        step = Step(_POSITION, Compute(functools.partial(_remap, layout), (listed,)), [listed])
        return self._listed.setdefault((use, layout), step)

    def _compute(self, step: Step, blob: Handle, recipe: Recipe, use: Use) -> None:
        for operand in recipe.operands:
            needed = use
            if operand._shape != blob._shape:
                strides = broadcast_strides(operand._shape, blob._shape)
                needed = self._through(simplified(blob._shape, 0, strides), use)
            step.inputs.append(self._request(operand, needed))
        operation: Elementwise = recipe.operation
        (scalars, options), inputs = recipe.parameters, iter(step.inputs)
        kernel = (
            functools.partial(operation.kernel, **dict(options)) if options else operation.kernel
        )
        step.action = Compute(kernel, tuple(next(inputs) if s is ... else s for s in scalars))

    def _fetch(self, step: Step, node: Node, use: Use) -> None:
        walk = walk_through(node.shape, use, self._loops) if isinstance(use, Access) else None
        step.action, step.inputs = Fetch(node, walk), [] if walk else [_listing(use)]

    def _load(self, read: Read, in_bytes: Layout, uses: dict[Use, Step]) -> None:
        for use, step in uses.items():
            if isinstance(offsets := self._through(in_bytes, use), Access):
                step.action = Load(read, offsets)
            else:
                step.action, step.inputs = Pick(read), [offsets]


def _listing(use: Use) -> Step:
    return Step(_POSITION, Positions(use)) if isinstance(use, Access) else use


def _in_order(result: Step) -> list[Step]:
    """Depth first and the deepest input first, which keeps few tiles waiting at any time."""
    done: dict[Step, None] = {}
    stack = [result]
    while stack:
        missing = [step for step in stack[-1].inputs if step not in done]
        if missing:
            stack.append(max(missing, key=lambda step: step.depth))
        else:
            done[stack.pop()] = None
    return list(done)
