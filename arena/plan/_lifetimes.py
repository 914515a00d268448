"""Which tensors share bytes, and how long those bytes live.

Time is the index of a step. A step's operands and results are all live while it runs, so they
never overlap, except where a result takes over an operand on purpose: as a view, or in place.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from arena.plan._graph import Program, Step, Tensor, byte_count
from arena.plan._spans import Number, largest

_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})

# Kernels that read each element before they write its place, and do not read it again. Being
# elementwise is not enough: Gelu uses its output as scratch, and then reads its input.
_OVERWRITE_FIRST = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization BitwiseNot Cast Ceil Celu Clip Cos "
    "Cosh Elu Erf Exp Floor HardSigmoid HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round "
    "Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"
)
_OVERWRITE_ANY = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Min Mod Mul Or Pow PRelu Sub Sum "
    "Where Xor"
)
# For each operator, the operands whose bytes its result may take.
IN_PLACE = {
    **dict.fromkeys(_OVERWRITE_FIRST.split(), slice(1)),
    **dict.fromkeys(_OVERWRITE_ANY.split(), slice(None)),
}


@dataclass(eq=False)
class Slot:
    """Bytes of the buffer that are in use over `[lower, upper)`, by each of `tensors` in turn."""

    lower: int
    upper: int
    size: int
    tensors: list[Tensor] = field(default_factory=list)


@dataclass
class Lifetimes:
    program: Program
    slots: list[Slot]
    spans: dict[Tensor, tuple[int, int]]  # of each result: its step, and one past its last reader
    views: set[Step]  # steps that move no byte

    def loads(self) -> list[int]:
        """The bytes that are live at each step."""
        changes = [0] * (len(self.program.steps) + 2)
        for slot in self.slots:
            changes[slot.lower] += slot.size
            changes[slot.upper] -= slot.size
        return list(itertools.accumulate(changes))

    def peak(self) -> int:
        """The first step at which the most bytes are live."""
        loads = self.loads()
        return loads.index(max(loads))


def lifetimes(program: Program) -> Lifetimes:
    """The lifetimes in the model's order of steps, or in demand order if that peaks lower."""
    remembered = functools.cache(largest)
    orders = (program, replace(program, steps=_on_demand(program)))
    return min((_in_order(order, remembered) for order in orders), key=lambda one: max(one.loads()))


def _on_demand(program: Program) -> list[Step]:
    """Depth first from the outputs, so that a value is made only just before it is needed.

    Attention then projects its values after the scores, when queries and keys are dead.
    """
    made_by = {tensor: step for step in program.steps for tensor in step.results}
    measurers = defaultdict(list)  # these go at once, so as not to keep a big tensor for its shape
    for step in program.steps:
        if step.op in ("Shape", "Size"):
            measurers[step.operands[0]].append(step)

    order: dict[Step, None] = {}
    last = [made_by[tensor] for tensor in program.outputs if tensor in made_by]
    pending = (last + program.steps)[::-1]  # no output reads the condition of a decided If
    while pending:
        step = pending[-1]
        missing = [made_by[t] for t in step.operands if t in made_by and made_by[t] not in order]
        if missing:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
            order.update((later, None) for tensor in step.results for later in measurers[tensor])
    return list(order)


def _in_order(program: Program, most_elements: Callable[..., Number]) -> Lifetimes:
    """A view of an input or a constant has no slot: its bytes are not in the buffer."""
    views = {step for step in program.steps if _is_view(step)}
    owners: dict[Tensor, Tensor] = {}  # of each view, the tensor whose bytes it shows
    spans: dict[Tensor, tuple[int, int]] = {}
    for time, step in enumerate(program.steps):
        if step in views:
            owners[step.results[0]] = owners.get(step.operands[0], step.operands[0])
        spans.update(dict.fromkeys(step.results, (time, time + 1)))

    def use(tensor: Tensor, until: int) -> None:
        for user in (tensor, owners.get(tensor, tensor)):
            if user in spans:
                spans[user] = (spans[user][0], until)

    for time, step in enumerate(program.steps):
        for tensor in step.operands:
            use(tensor, time + 1)
    for tensor in program.outputs:
        use(tensor, len(program.steps) + 1)

    slots: dict[Tensor, Slot] = {}
    for time, step in enumerate(program.steps):
        for tensor in step.results:
            if step in views:
                slot = slots.get(step.operands[0])
                if slot is None:
                    continue
            elif not (slot := _slot_to_take_over(step, time, slots)):
                size = byte_count(tensor.dtype, math.floor(most_elements(*tensor.factors)))
                slot = Slot(time, time, size)
            slots[tensor] = slot
            slot.tensors.append(tensor)
            slot.upper = max(slot.upper, spans[tensor][1])
    return Lifetimes(program, list(dict.fromkeys(slots.values())), spans, views)


def _is_view(step: Step) -> bool:
    if step.is_measured or len(step.results) != 1:
        return False
    if step.op == "Transpose":
        shape = step.shape()
        order = step.attribute("perm") or range(len(shape))[::-1]
        moved = [axis for axis in order if shape[axis] != 1]
        return moved == sorted(moved)
    if step.op in ("Cast", "CastLike"):
        return step.operands[0].dtype == step.results[0].dtype
    if step.op == "Dropout":
        training = step.input(2)
        flag = None if training is None else training.read()
        return training is None or (flag is not None and flag.item() == 0)
    if step.op == "Expand":
        return bool(step.operands[0].count == step.results[0].count)
    return step.op in _RESHAPES


def _slot_to_take_over(step: Step, time: int, slots: dict[Tensor, Slot]) -> Slot | None:
    if step.op not in IN_PLACE or len(step.results) != 1:
        return None
    # With more operands, and in opset 7, these gather their result over several passes.
    if step.op in ("Max", "Min", "Sum") and (len(step.operands) != 2 or step.opset < 8):
        return None
    candidates, [result] = step.operands[IN_PLACE[step.op]], step.results

    def lines_up(operand: Tensor) -> bool:
        same_width = operand.dtype.bitwidth == result.dtype.bitwidth >= 8
        return operand in candidates and same_width and operand.count == result.count

    for candidate in candidates:
        slot = slots.get(candidate)
        # Another view of the same bytes may be broadcast, and would be read after it is written.
        sharing = [operand for operand in step.operands if slots.get(operand) is slot]
        if slot and slot.upper == time + 1 and all(map(lines_up, sharing)):
            return slot
    return None
