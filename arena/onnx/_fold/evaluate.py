"""Computes one node from constant operands: lazily if it can, and within the limits if not."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import arena
from arena._host.folding import Judge, Refusal
from arena.onnx._fold import arithmetic, control, cost, layout, libraries, reduction
from arena.onnx._fold.shapes import Facts, Inference
from arena.onnx._graph.data import (
    BLOCK,
    SMALL,
    Array,
    Data,
    Packed,
    Type,
    bits_of,
    bytes_for,
    bytes_of,
    describe,
    is_finite,
    is_tensor,
    literal,
    pack,
    read,
    row_blocks,
    to_blob,
)
from arena.onnx._graph.ir import Body, Op, Value

# What the folder's own overheads are worth in steps, so that the limit bounds the time of a loop.
_STEPS_PER_NODE = 1 << 17
_STEPS_PER_LIBRARY_CALL = 1 << 21
_STEPS_PER_KEPT_BYTE = 64
_REFERENCE_SLOWNESS = 64

# Memory for each byte of operands and results. The reference makes temporaries in wider types.
_COPIES, _REFERENCE_COPIES = 2, 8
_FREE_BYTES = 16 << 20

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")  # Packed bytes stay as they are.

NON_FINITE = "finite operands give an infinity or a NaN"


class Evaluator:
    """Refuses whatever it cannot compute exactly and cheaply."""

    def __init__(self, ctx: arena.Context, judge: Judge, inference: Inference) -> None:
        self.ctx, self.judge, self.inference = ctx, judge, inference
        self._top = ""
        self._steps = self._stored = 0

    def __call__(self, op: Op, known: dict[Value, Data], stored: int = 0) -> list[Data]:
        """The results of `op`, which reads constants and values that are `known`.

        `stored` is the size of the constants that those were computed from. Results that are
        blobs have not been looked at, and may not be finite.
        """
        self._top, self._steps, self._stored = op.type, 0, stored
        values = {v: known[v] if v.data is None else v.operand() for v in op.reads}
        operands = [value and values[value] for value in op.inputs]
        try:
            return self._compute(op, operands, control.Frame(self._step, values, {}))
        except MemoryError as error:
            raise Refusal("memory", str(error) or "there is no memory for it") from None
        except arena.ArenaError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refusal("undefined", str(error)) from None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        self.judge.check_work(self._top, self._steps)

    def _step(self, op: Op, operands: Sequence[Data], frame: control.Frame) -> list[Data]:
        """One node of a body."""
        self.judge.check_operator(op.type)
        if op.kind == "DequantizeLinear" and not {op.type, self._top} & {*self.judge.policy.force}:
            raise Refusal("quantised", "it dequantises a weight")
        self._spend(_STEPS_PER_NODE)
        results = self._compute(op, operands, frame)
        kept = (x for x in results if is_tensor(x) and not getattr(x, "operands", None))
        self._spend(_STEPS_PER_KEPT_BYTE * sum(map(bytes_of, kept)))
        return results

    def _compute(self, op: Op, operands: Sequence[Data], frame: control.Frame) -> list[Data]:
        kind = op.kind
        if op.callee or kind in control.FLOW:

            def run(body: Body, arguments: Sequence[Data]) -> list[Data]:
                self._spend(_STEPS_PER_NODE)  # Even an empty body takes time.
                return frame.run(body, arguments)

            every = (
                frame.call(op, operands) if op.callee else control.FLOW[kind](run, op, *operands)
            )
            return [every[index] for index, value in enumerate(op.outputs) if value]
        if kind in control.CONTAINERS:
            return [self._settled(control.CONTAINERS[kind](*operands, **op.attrs))]
        if kind == "Constant":
            [(name, given)] = op.attrs.items()
            return [self._settled(literal(name, given))]
        if not op.schema or op.bodies:
            raise Refusal("unsupported", f"what {op.type} computes is not known")
        if kind in ("Shape", "Size"):
            shape = describe(operands[0])[1][op.attrs.get("start") : op.attrs.get("end")]
            return [np.array(shape if kind == "Shape" else math.prod(shape), np.int64)]
        if any(value and x is None for value, x in zip(op.inputs, operands, strict=True)):
            op = copy.copy(op)  # The call left out an argument that its function passes on.
            op.inputs = [None if x is None else v for v, x in zip(op.inputs, operands, strict=True)]
        if kind == "CastLike":
            op = copy.copy(op)
            op.rewrite("Cast", op.inputs[:1], **op.attrs, to=int(describe(operands[1])[0]))
            operands = operands[:1]
        return [self._settled(x) for x in self._compute_tensors(op, operands)]

    def _compute_tensors(self, op: Op, operands: Sequence[Data]) -> list[Data]:
        inferred = self.inference.infer(op, [None if x is None else _known(x) for x in operands])
        facts = [pair for value, pair in zip(op.outputs, inferred, strict=True) if value]
        shapes: list[Any] = [s for _, s in facts if s is not None and frozenset not in map(type, s)]
        tensors = [describe(x) for x in operands if x is not None]
        if len(shapes) < len(facts):
            self._check_unsized(op, facts)
        is_packed = op.kind in _RESHAPES and type(operands[0]) is Packed
        if is_packed and shapes and math.prod(shapes[0]) == operands[0].size:
            return [Packed(operands[0].blob, operands[0].dtype, shapes[0])]
        nbytes = sum(bytes_for(*pair) for pair in tensors)
        nbytes += sum(
            bytes_for(t or Type.INT64, s) for (t, _), s in zip(facts, shapes, strict=False)
        )
        is_big = any(math.prod(s) > SMALL for s in (*shapes, *(s for _, s in tensors)))
        fits_blobs = all(t != Type.STRING and bits_of(t) >= 8 for t, _ in tensors)

        kernel = _kernel(op, [dtype for dtype, _ in tensors])
        results: Any = NotImplemented
        if kernel and not is_big:
            results = kernel(*map(_array, operands))
        elif kernel and fits_blobs:
            if op.kind in ("Concat", "Gather"):  # These may have to store their results.
                self._check_inflation(nbytes)
            if op.kind in arithmetic.KERNELS:
                self._spend(sum(map(math.prod, shapes)))
            results = kernel(to_blob(self.ctx, operands[0]), *operands[1:])
        if results is NotImplemented:
            self._check_inflation(nbytes)
            results = self._compute_stored(op, operands, facts, shapes, nbytes, kernel)
        results = [*results] if isinstance(results, tuple | list) else [results]

        for result, (dtype, shape) in zip(results, facts, strict=True):
            got = describe(result)
            if dtype not in (None, got[0]) or (shape in shapes and shape != got[1]):
                raise Refusal("undefined", "its result has not the type or shape that onnx infers")
        if op.kind not in layout.KERNELS:
            _check_finite(op, operands, results, self.judge)
        return list(results)

    def _check_unsized(self, op: Op, facts: Sequence[Facts]) -> None:
        """Go on without knowing the size of a result only if the operands bound it."""
        if facts[0][0] is None and op.schema and op.schema.has_type_and_shape_inference_function:
            raise Refusal("undefined", "its operands or attributes are not valid")
        takes_sizes = op.type in cost.SIZED_BY_ARGUMENT
        if takes_sizes and op.type not in self.judge.policy.force:
            raise Refusal("unsupported", "the size of its result cannot be told beforehand")

    def _check_inflation(self, nbytes: int) -> None:
        """Refuse to spell out tensors that dwarf the constants they come from."""
        limit = _FREE_BYTES + 4 * self._stored + 2 * self.judge.remaining
        if nbytes > limit and self._top not in self.judge.policy.force:
            raise Refusal(
                "work", f"it goes through {nbytes:,} bytes for {self._stored:,} of constants"
            )

    def _compute_stored(
        self,
        op: Op,
        operands: Sequence[Data],
        facts: Sequence[Facts],
        shapes: Sequence[tuple[int, ...]],
        nbytes: int,
        kernel: Callable[..., Data] | None,
    ) -> Sequence[Data]:
        """Compute what cannot be lazy, in blocks of rows if the operator allows it."""
        steps = cost.steps(op, operands, shapes)
        self._spend(steps + (_STEPS_PER_LIBRARY_CALL if op.type != self._top else 0))
        if shapes and (reduced := reduction.streamed(op, operands, shapes[0])) is not None:
            return [reduced]
        if op.kind == "Range" and operands[0].dtype.kind == "i":
            kernel = _range
        dtype = facts[0][0]
        plain = dtype and dtype != Type.STRING and bits_of(dtype) >= 8
        cut: list[int] = []
        if nbytes > 4 * BLOCK and len(facts) == len(shapes) == 1 and plain:
            cut = cost.cut_operands(op, operands, shapes[0])
        if not cut or not all(isinstance(operands[i], arena.Blob | np.ndarray) for i in cut):
            extra = (1 + 8 * len(describe(operands[0])[1])) if op.type in cost.SIZED_BY_DATA else 1
            return self._compute_whole(op, operands, steps, nbytes * extra, kernel)

        shape = shapes[0]
        shared = sum(bytes_of(x) for i, x in enumerate(operands) if i not in cut)

        def fill(out: Array) -> None:
            # What every block reads whole makes short blocks wasteful.
            weight = (nbytes - shared) * BLOCK // max(BLOCK, shared)
            for rows in row_blocks(shape[0], weight):
                share = (rows.stop - rows.start) / shape[0]
                block = [x[rows] if i in cut else x for i, x in enumerate(operands)]
                size = shared + int((nbytes - shared) * share)
                results = self._compute_whole(op, block, int(steps * share), size, None)
                _check_finite(op, block, results, self.judge)
                out[rows] = results[0]

        assert dtype
        return [self.ctx.build(shape, dtype.numpy(), fill)]

    def _compute_whole(
        self,
        op: Op,
        operands: Sequence[Data],
        steps: int,
        nbytes: int,
        kernel: Callable[..., Data] | None,
    ) -> Sequence[Data]:
        def afford_reference() -> None:
            self._spend(steps if op.type in cost.VECTORISED else steps * _REFERENCE_SLOWNESS)
            room.enter_context(self.ctx.reserve((_REFERENCE_COPIES - _COPIES) * nbytes))

        with contextlib.ExitStack() as room:
            room.enter_context(self.ctx.reserve(_COPIES * nbytes))
            arrays = [*map(_array, operands)]
            results = kernel(*arrays) if kernel else NotImplemented
            if results is NotImplemented:
                return libraries.compute(op, arrays, steps, afford_reference)
            return results if type(results) is tuple else [results]

    def _settled(self, x: Data) -> Data:
        """A result in the form that its size calls for."""
        if not is_tensor(x):
            return x
        dtype, shape = describe(x)
        if math.prod(shape) <= SMALL or dtype == Type.STRING:
            return read(x)
        is_temporary = isinstance(x, np.ndarray) and 0 not in x.strides
        with self.ctx.reserve(x.nbytes) if is_temporary else contextlib.nullcontext():
            return pack(self.ctx, x) if bits_of(dtype) < 8 else to_blob(self.ctx, x)


def _array(x: Data) -> Array | None:
    return None if x is None else read(x)


def _known(x: Data) -> Value:
    value = Value(None)  # type: ignore[arg-type]  # It lives only for a question to inference.
    value.data = x
    value.dtype, value.shape = describe(x)
    return value


def _range(start: Array, limit: Array, delta: Array) -> Array:
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


def _check_finite(op: Op, operands: Sequence[Data], results: Sequence[Data], judge: Judge) -> None:
    arrays = [x for x in results if isinstance(x, np.ndarray | np.generic)]
    if op.type in judge.policy.force or is_finite(arrays):
        return
    if any(x is not None and 0 in describe(x)[1] for x in operands):
        return  # The largest of no numbers is defined to be an infinity.
    given = [np.array([x for x in op.attrs.values() if type(x) is float]), *operands]
    if all(x is None or (describe(x)[0] != Type.STRING and is_finite(x)) for x in given):
        raise Refusal("non-finite", NON_FINITE)


def _kernel(op: Op, dtypes: Sequence[Type]) -> Callable[..., Data] | None:
    """The folder's own kernel for `op`, with the attributes bound, if it knows them all."""
    kernel = layout.KERNELS.get(op.kind)
    if kernel is None and arithmetic.TYPES.issuperset(dtypes):
        kernel = arithmetic.KERNELS.get(op.kind)
    attrs = {name: value for name, value in op.attrs.items() if name != "consumed_inputs"}
    if kernel is None or not attrs.keys() <= _parameters(kernel):
        return None
    if kernel is layout.split:
        if None in op.outputs:
            return None
        attrs["num_outputs"] = len(op.outputs)
    return functools.partial(kernel, **attrs)


@functools.cache
def _parameters(kernel: Callable[..., Data]) -> frozenset[str]:
    return frozenset(inspect.signature(kernel).parameters)
