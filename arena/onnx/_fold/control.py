"""Control flow, functions and sequences, on constants.

Bodies are run here one node at a time, and not by a library, so that the limits on work and
memory hold inside them too: a loop that never ends is left like any other costly node.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from arena._graph.data import SMALL, Array, Data, read
from arena._graph.inlining import bound
from arena._graph.ir import Body, Op, Value, declared_shape
from arena._host.folding import Refusal
from arena.onnx._fold.layout import ints, split

Compute: TypeAlias = Callable[[Op, Sequence[Data], "Frame"], list[Data]]
Run: TypeAlias = Callable[[Body, Sequence[Data]], list[Data]]

_MAX_CALL_DEPTH = 32
_MOST_JOINED = 1 << 21  # Elements.


class Frame:
    """The values and the attributes that a running body sees."""

    def __init__(
        self, compute: Compute, values: dict[Value, Data], attrs: dict[str, Any], depth: int = 0
    ) -> None:
        self._compute, self._values, self._attrs, self._depth = compute, values, attrs, depth

    def run(self, body: Body, arguments: Sequence[Data]) -> list[Data]:
        self._values.update(itertools.zip_longest(body.inputs, arguments))
        for op in body.ops:
            operands = [value and self._get(value) for value in op.inputs]
            results = self._compute(bound(op, self._attrs), operands, self)
            self._values.update(zip(op.results, results, strict=True))
        return [self._get(value) for value in body.outputs]

    def call(self, op: Op, arguments: Sequence[Data]) -> list[Data]:
        assert op.callee
        if self._depth >= _MAX_CALL_DEPTH:
            raise Refusal("work", f"its calls are nested more than {_MAX_CALL_DEPTH} deep")
        inner = Frame(self._compute, {}, op.callee.defaults | op.attrs, self._depth + 1)
        return inner.run(op.callee, arguments)

    def _get(self, value: Value) -> Data:
        value = value.current()
        return self._values[value] if value.data is None else value.operand()


def _whole(x: Data) -> Array:
    if x.size > SMALL * 16:
        raise Refusal("work", "it steps through or joins tensors that are not small")
    return read(x)


def _all_whole(parts: Sequence[Data]) -> list[Array]:
    if sum(part.size for part in parts) > _MOST_JOINED:
        raise Refusal("work", "it joins too many elements")
    return [*map(_whole, parts)]


def _stack(parts: Sequence[Data], axis: int = 0) -> Array:
    if not parts:
        raise Refusal("undefined", "nothing tells the shape of a result of no iterations")
    return np.stack(_all_whole(parts), axis)


def _if(run: Run, op: Op, condition: Data) -> list[Data]:
    return run(op.attrs["then_branch" if _whole(condition).item() else "else_branch"], [])


def _declared_scalar(value: Value) -> tuple[int, ...]:
    return (1,) * len(declared_shape(value) or ())


def _loop(run: Run, op: Op, trips: Data, condition: Data = None, *state: Data) -> list[Data]:
    body = op.attrs["body"]
    carried = list(state)
    scans: list[list[Data]] = [[] for _ in body.outputs[1 + len(state) :]]
    # Some exporters declare these two as vectors of one element, and runtimes follow the body.
    counter, flag = (_declared_scalar(value) for value in body.inputs[:2])
    going = np.full(flag, True if condition is None else _whole(condition).item())
    for trip in itertools.count() if trips is None else range(_whole(trips).item()):
        if not _whole(going).item():
            if condition is None:
                raise Refusal("undefined", "runtimes differ on whether its body can end it")
            break
        going, *results = run(body, [np.full(counter, trip, np.int64), going, *carried])
        carried = results[: len(state)]
        for scan, result in zip(scans, results[len(state) :], strict=True):
            scan.append(result)
    return [*carried, *map(_stack, scans)]


def _scan(run: Run, op: Op, *operands: Data) -> list[Data]:
    if op.opset < 9:
        raise Refusal("unsupported", "Scan of opset 8 is not computed")

    def layouts(side: str) -> Any:
        axes, directions = (op.attrs.get(f"scan_{side}_{x}") for x in ("axes", "directions"))
        return zip(axes or itertools.repeat(0), directions or itertools.repeat(0), strict=False)

    kept = len(operands) - op.attrs["num_scan_inputs"]
    state = list(operands[:kept])
    inputs = [
        np.moveaxis(_whole(x), axis, 0)[:: -1 if backwards else 1]
        for x, (axis, backwards) in zip(operands[kept:], layouts("input"), strict=False)
    ]
    scans: list[list[Data]] = [[] for _ in op.attrs["body"].outputs[kept:]]
    for items in zip(*inputs, strict=True):
        results = run(op.attrs["body"], [*state, *map(np.asarray, items)])
        state = results[:kept]
        for scan, result in zip(scans, results[kept:], strict=True):
            scan.append(result)
    return state + [
        _stack(scan[:: -1 if backwards else 1], axis)
        for scan, (axis, backwards) in zip(scans, layouts("output"), strict=False)
    ]


def _sequence_map(run: Run, op: Op, *operands: Data) -> list[Data]:
    rows = [
        run(op.attrs["body"], [x[i] if type(x) is list else x for x in operands])
        for i in range(len(operands[0]))
    ]
    return [[row[i] for row in rows] for i in range(len(op.outputs))]


FLOW: dict[str, Callable[..., list[Data]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def _insert(sequence: list[Data], x: Data, position: Data = None) -> list[Data]:
    index = len(sequence) if position is None else ints(position)[0]
    if abs(index) > len(sequence):
        raise IndexError(f"position {index} is outside a sequence of {len(sequence)}")
    return [*sequence[:index], x, *sequence[index:]]


def _erase(sequence: list[Data], position: Data = -1) -> list[Data]:
    rest = list(sequence)
    del rest[ints(position)[0]]
    return rest


def _split_to_sequence(x: Data, sizes: Data = None, *, axis: int = 0, keepdims: int = 1) -> Data:
    length = x.shape[axis]
    if length > SMALL * max(1, *ints(1 if sizes is None else sizes)):
        raise Refusal("work", "the sequence would be too long")
    if sizes is None:
        parts = split(x, axis=axis, num_outputs=length)
        shape = tuple(d for i, d in enumerate(x.shape) if i != axis % x.ndim)
        return [part if keepdims else part.reshape(shape) for part in parts]
    if not sizes.ndim:
        if not keepdims:
            raise ValueError("runtimes differ on `keepdims` beside one size for all parts")
        count, rest = divmod(length, ints(sizes)[0])
        sizes = ints(sizes) * count + [rest] * bool(rest)
    return list(split(x, sizes, axis=axis, num_outputs=1))


def _concat_from_sequence(sequence: list[Data], *, axis: int, new_axis: int = 0) -> Array:
    return _stack(sequence, axis) if new_axis else np.concatenate(_all_whole(sequence), axis)


def _get_element(optional: Data) -> Data:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


CONTAINERS: dict[str, Callable[..., Data]] = {
    "ConcatFromSequence": _concat_from_sequence,
    "Identity": lambda x: x,
    "OptionalGetElement": _get_element,
    "OptionalHasElement": lambda optional=None: np.array(optional is not None),
    "SequenceAt": lambda sequence, position: sequence[ints(position)[0]],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda sequence: np.array(len(sequence), np.int64),
    "SplitToSequence": _split_to_sequence,
    "Optional": lambda x=None, type=None: x,
}
