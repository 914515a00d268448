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

from arena._graph.data import bytes_for
from arena._graph.ir import Op, Value
from arena._graph.shapes.contents import RESHAPES
from arena._graph.shapes.lengths import shape_of
from arena.plan._spans import Number, largest
from arena.plan._steps import Steps, operator_of, type_of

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
    tensors: list[Value] = field(default_factory=list)


@dataclass
class Lifetimes:
    steps: Steps
    slots: list[Slot]
    spans: dict[Value, tuple[int, int]]  # of each result: its step, and one past its last reader
    views: set[Op]  # steps that move no byte

    def loads(self) -> list[int]:
        """The bytes that are live at each step."""
        changes = [0] * (len(self.steps.ops) + 2)
        for slot in self.slots:
            changes[slot.lower] += slot.size
            changes[slot.upper] -= slot.size
        return list(itertools.accumulate(changes))

    def peak(self) -> int:
        """The first step at which the most bytes are live."""
        loads = self.loads()
        return loads.index(max(loads))


def lifetimes(steps: Steps) -> Lifetimes:
    """The lifetimes in the model's order of steps, or in demand order if that peaks lower."""
    remembered = functools.cache(largest)
    orders = (steps, replace(steps, ops=_on_demand(steps)))
    return min((_in_order(order, remembered) for order in orders), key=lambda one: max(one.loads()))


def _on_demand(steps: Steps) -> list[Op]:
    """Depth first from the outputs, so that a value is made only just before it is needed.

    Attention then projects its values after the scores, when queries and keys are dead.
    """
    made_by = {tensor: step for step in steps.ops for tensor in step.results}
    measurers = defaultdict(list)  # these go at once, so as not to keep a big tensor for its shape
    for step in steps.ops:
        if operator_of(step) in ("Shape", "Size"):
            measurers[step.reads[0]].append(step)

    order: dict[Op, None] = {}
    last = [made_by[tensor] for tensor in steps.outputs if tensor in made_by]
    pending = (last + steps.ops)[::-1]  # no output reads the condition of a decided If
    while pending:
        step = pending[-1]
        missing = [made_by[t] for t in step.reads if t in made_by and made_by[t] not in order]
        if missing:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
            order.update((later, None) for tensor in step.results for later in measurers[tensor])
    return list(order)


def _in_order(steps: Steps, most_elements: Callable[..., Number]) -> Lifetimes:
    """A view of an input or a constant has no slot: its bytes are not in the buffer."""
    views = {step for step in steps.ops if _is_view(steps, step)}
    owners: dict[Value, Value] = {}  # of each view, the tensor whose bytes it shows
    spans: dict[Value, tuple[int, int]] = {}
    for time, step in enumerate(steps.ops):
        if step in views:
            owners[step.results[0]] = owners.get(step.reads[0], step.reads[0])
        spans.update(dict.fromkeys(step.results, (time, time + 1)))

    def use(tensor: Value, until: int) -> None:
        for user in (tensor, owners.get(tensor, tensor)):
            if user in spans:
                spans[user] = (spans[user][0], until)

    for time, step in enumerate(steps.ops):
        for tensor in step.reads:
            use(tensor, time + 1)
    for tensor in steps.outputs:
        use(tensor, len(steps.ops) + 1)

    slots: dict[Value, Slot] = {}
    for time, step in enumerate(steps.ops):
        for tensor in step.results:
            if step in views:
                slot = slots.get(step.reads[0])
                if slot is None:
                    continue
            elif not (slot := _slot_to_take_over(steps, step, time, slots)):
                size = bytes_for(
                    type_of(tensor), [math.floor(most_elements(*steps.formulas.factors(tensor)))]
                )
                slot = Slot(time, time, size)
            slots[tensor] = slot
            slot.tensors.append(tensor)
            slot.upper = max(slot.upper, spans[tensor][1])
    return Lifetimes(steps, list(dict.fromkeys(slots.values())), spans, views)


def _is_view(steps: Steps, step: Op) -> bool:
    if step.domain or steps.is_measured(step) or len(step.results) != 1:
        return False
    if step.type == "Transpose":
        shape = shape_of(step.reads[0])
        order = step.attrs.get("perm") or range(len(shape))[::-1]
        moved = [axis for axis in order if shape[axis] != 1]
        return moved == sorted(moved)
    if step.type in ("Cast", "CastLike"):
        return step.reads[0].dtype == step.results[0].dtype
    if step.type == "Dropout":
        return not step.is_random
    if step.type == "Expand":
        return bool(steps.formulas.count(step.reads[0]) == steps.formulas.count(step.result))
    return step.type in RESHAPES


def _slot_to_take_over(steps: Steps, step: Op, time: int, slots: dict[Value, Slot]) -> Slot | None:
    if operator_of(step) not in IN_PLACE or len(step.results) != 1:
        return None
    # With more operands, and in opset 7, these gather their result over several passes.
    if step.type in ("Max", "Min", "Sum") and (len(step.reads) != 2 or step.opset < 8):
        return None
    candidates, [result] = step.reads[IN_PLACE[step.type]], step.results
    count = steps.formulas.count

    def lines_up(operand: Value) -> bool:
        same_width = type_of(operand).bitwidth == type_of(result).bitwidth >= 8
        return operand in candidates and same_width and count(operand) == count(result)

    for candidate in candidates:
        slot = slots.get(candidate)
        # Another view of the same bytes may be broadcast, and would be read after it is written.
        sharing = [operand for operand in step.reads if slots.get(operand) is slot]
        if slot and slot.upper == time + 1 and all(map(lines_up, sharing)):
            return slot
    return None
