"""Computes one node from constant operands: lazily if it can, and within the limits if not."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

import arena
from arena._graph.data import (
    SMALL,
    Array,
    Data,
    Packed,
    Type,
    bytes_for,
    bytes_of,
    describe,
    is_tensor,
    literal,
    pack,
    read,
    to_blob,
    type_of,
)
from arena._graph.ir import Body, Op, Value
from arena._graph.shapes import Facts, Inference
from arena._host.folding import Judge, Refusal
from arena.onnx._fold import arithmetic, control, cost, layout, libraries, reduction, rows, scratch
from arena.onnx._fold.exactness import FEEDS_A_STEP, needs_onnxruntime
from arena.onnx._fold.kernels import Kernel, kernel_for
from arena.onnx._fold.limits import Meter, Recipes
from arena.onnx._fold.questions import answer, everywhere, is_finite

Shapes = Sequence[tuple[int, ...]]

# What the fold's own overheads are worth in steps, so that the limit bounds the time of a loop.
_STEPS_PER_NODE = 1 << 17
_STEPS_PER_LIBRARY_CALL = 1 << 21
_STEPS_PER_KEPT_BYTE = 64
_STEPS_PER_LAZY_STEP = 1 << 14

# Memory for each byte of operands and results. The reference makes temporaries in wider types.
_COPIES, _REFERENCE_COPIES = 2, 8

# Each reader of a lazy result runs its whole recipe. So a long one with several readers is stored
# if there is room, and a very long one must be.
_LONG_RECIPE, _LONGEST_SHARED_RECIPE = 64, 256
_MOST_LAZY_BYTES = 1 << 60
_MOST_WHOLE_BYTES = 1 << 20  # Of a node that can be computed by rows.

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")  # Packed bytes stay as they are.
_INVALID = ArithmeticError, AttributeError, LookupError, TypeError, ValueError

NON_FINITE = "finite operands give an infinity or a NaN"


class Evaluator:
    """Refuses whatever it cannot compute exactly and cheaply."""

    def __init__(self, ctx: arena.Context, judge: Judge, inference: Inference) -> None:
        self.ctx, self.judge, self.inference = ctx, judge, inference
        self._meter = Meter(judge)
        self._computed: set[Op] = set()
        self.begin_expression()

    def begin_expression(self, read_again: Container[Value] = ()) -> None:
        """`read_again` has the results that other nodes of the expression will read."""
        self._recipes, self._read_again = Recipes(), read_again

    def __call__(self, op: Op, known: dict[Value, Data], stored: int = 0) -> list[Data]:
        """The results of `op`, which reads constants and values that are `known`.

        `stored` is the size of the constants that those were computed from. Results that are
        lazy have not been looked at, and may not be finite.
        """
        self._meter.start(op.type, stored, is_repeat=op in self._computed)
        values = {v: known[v] if v.data is None else v.operand() for v in op.reads}
        operands = [value and values[value] for value in op.inputs]
        try:
            results = self._compute(op, operands, control.Frame(self._step, values, {}))
        except arena.BudgetExceededError as error:
            raise Refusal("memory", str(error)) from None
        except _INVALID as error:
            if isinstance(error, arena.FormatError | arena.StaleBlobError):
                raise
            raise Refusal("undefined", str(error)) from None
        self._computed.add(op)
        return results

    def tiny(self, op: Op) -> list[Data]:
        """The same for a node with small constant operands, whose results are known to be tiny.

        Most nodes that are folded are such, and nothing needs to be sized or counted for them.
        """
        operands: list[Data] = [value and value.operand() for value in op.inputs]
        kernel = kernel_for(op, [value.dtype for value in op.inputs if value])
        is_plain = len(op.outputs) == 1 and not _rounds_to_half(op, op.result.dtype)
        if kernel and is_plain and all(x is None or x.size for x in operands):
            try:
                y = kernel(*operands)
            except _INVALID:
                y = None
            value = op.outputs[0]
            if isinstance(y, np.ndarray | np.generic) and value:
                is_right = y.shape == value.shape and type_of(y.dtype) == value.dtype
                if is_right and (op.kind in layout.KERNELS or is_finite(y)):
                    return [np.asarray(y)]
        return self(op, {})

    def _step(self, op: Op, operands: Sequence[Data], frame: control.Frame) -> list[Data]:
        """One node of a body."""
        self.judge.check_operator(op.type)
        forced = self.judge.policy.force
        if op.type == "DequantizeLinear" and not {op.type, self._meter.operator} & {*forced}:
            raise Refusal("quantised", "it dequantises a weight")
        self._meter.spend(_STEPS_PER_NODE)
        results = self._compute(op, operands, frame, is_inner=True)
        kept = (x for x in results if is_tensor(x) and not getattr(x, "operands", None))
        self._meter.spend(_STEPS_PER_KEPT_BYTE * sum(map(bytes_of, kept)))
        return results

    def _compute(
        self, op: Op, operands: Sequence[Data], frame: control.Frame, *, is_inner: bool = False
    ) -> list[Data]:
        kind = op.kind
        if op.callee or kind in control.FLOW:

            def run(body: Body, arguments: Sequence[Data]) -> list[Data]:
                self._meter.spend(_STEPS_PER_NODE)  # Even an empty body takes time.
                return frame.run(body, arguments)

            every = (
                frame.call(op, operands) if op.callee else control.FLOW[kind](run, op, *operands)
            )
            return [every[index] for index, value in enumerate(op.outputs) if value]
        if kind in control.CONTAINERS:
            results = [control.CONTAINERS[kind](*operands, **op.attrs)]
        elif kind == "Constant":
            [(name, given)] = op.attrs.items()
            results = [literal(name, given)]
        elif not op.schema or op.bodies:
            raise Refusal("unsupported", f"what {op.type} computes is not known")
        elif kind in ("Shape", "Size"):
            shape = describe(operands[0])[1][op.attrs.get("start") : op.attrs.get("end")]
            return [np.array(shape if kind == "Shape" else math.prod(shape), np.int64)]
        else:
            results = self._compute_tensors(*_as_called(op, operands))
        return [
            self._settled(x, operands, is_shared=is_inner or value.uses > 1)
            for x, value in zip(results, op.results, strict=True)
        ]

    def _compute_tensors(self, op: Op, operands: Sequence[Data]) -> list[Data]:
        inferred = self.inference.infer(op, [None if x is None else _known(x) for x in operands])
        facts = [pair for value, pair in zip(op.outputs, inferred, strict=True) if value]
        if _rounds_to_half(op, facts[0][0]) and (op.kind == "Cast" or any(map(_is_half, operands))):
            return self._compute_halves(op, operands, facts)
        shapes: list[Any] = [s for _, s in facts if s is not None and {int} >= {*map(type, s)}]
        if len(shapes) < len(facts):
            self._check_unsized(op, facts)
        is_packed = op.kind in _RESHAPES and type(operands[0]) is Packed
        if is_packed and shapes and math.prod(shapes[0]) == operands[0].size:
            return [Packed(operands[0].blob, operands[0].dtype, shapes[0])]
        given = [describe(x) for x in operands if x is not None]
        tensors = given + [(t or Type.INT64, s) for (t, _), s in zip(facts, shapes, strict=False)]
        nbytes = sum(bytes_for(*pair) for pair in tensors)
        if nbytes > _MOST_LAZY_BYTES:
            raise Refusal("work", f"its tensors would have {nbytes:,} bytes")
        # Code may loop over, or index, the other axes of an empty tensor.
        self._meter.spell_out(sum(math.prod(filter(None, s)) for _, s in tensors if 0 in s))

        kernel = kernel_for(op, [dtype for dtype, _ in given])
        results: Any = NotImplemented
        if kernel and all(math.prod(shape) <= SMALL for _, shape in tensors):
            if op.kind in reduction.KERNELS:
                self._meter.spend(cost.steps(op, operands, shapes))
            results = kernel(*map(_array, operands))
        elif kernel and all(_fits_a_blob(dtype) for dtype, _ in given):
            self._afford_lazy(op, operands, facts[0][0], shapes, nbytes)
            results = kernel(to_blob(self.ctx, operands[0]), *operands[1:])
        if results is NotImplemented:
            results = self._compute_stored(op, operands, facts, shapes, nbytes, kernel)
        results = [*results] if isinstance(results, tuple | list) else [results]

        for result, (dtype, shape) in zip(results, facts, strict=True):
            got = describe(result)
            if dtype not in (None, got[0]) or (shape in shapes and shape != got[1]):
                raise Refusal("undefined", "its result has not the type or shape that onnx infers")
        if op.kind not in layout.KERNELS:
            results = [self._read_if_small(x, operands) for x in results]
            self._check_finite(op, operands, results)
        return list(results)

    def _compute_halves(
        self, op: Op, operands: Sequence[Data], facts: Sequence[Facts]
    ) -> list[Data]:
        """onnxruntime computes float16 in float32, and may or may not round between two nodes."""
        if op.kind == "Cast":
            op = copy.copy(op)
            op.attrs = op.attrs | {"to": int(Type.FLOAT)}
        wide = [x.astype(np.float32) if _is_half(x) else x for x in operands]
        results = self._compute_tensors(op, wide)
        for index, (dtype, _) in enumerate(facts):
            if dtype == Type.FLOAT16:
                y = results[index]
                self._meter.spell_out(bytes_of(y))
                if not everywhere(lambda x: np.equal(x, x.astype("f2").astype("f4")), y):
                    raise Refusal("undefined", FEEDS_A_STEP)
                results[index] = y.astype(np.float16)
        return results

    def _check_unsized(self, op: Op, facts: Sequence[Facts]) -> None:
        """Go on without knowing the size of a result only if the operands bound it."""
        if facts[0][0] is None and op.schema and op.schema.has_type_and_shape_inference_function:
            raise Refusal("undefined", "its operands or attributes are not valid")
        takes_sizes = op.type in cost.SIZED_BY_ARGUMENT
        if takes_sizes and op.type not in self.judge.policy.force:
            raise Refusal("unsupported", "the size of its result cannot be told beforehand")

    def _afford_lazy(
        self, op: Op, operands: Sequence[Data], dtype: Type | None, shapes: Shapes, nbytes: int
    ) -> None:
        """Only the part of a lazy result that is stored costs anything, with these exceptions."""
        if op.kind in layout.KERNELS:
            self._meter.spell_out(layout.index_bytes(op.kind, operands, shapes))
        elif op.kind in reduction.KERNELS:
            self._meter.spell_out(nbytes)
            self._meter.spend(cost.steps(op, operands, shapes))
        else:
            if dtype and arithmetic.scans(op.kind, dtype):
                self._meter.spell_out(nbytes)
            self._meter.spend(sum(map(math.prod, shapes)))

    def _compute_stored(
        self,
        op: Op,
        operands: Sequence[Data],
        facts: Sequence[Facts],
        shapes: Shapes,
        nbytes: int,
        kernel: Kernel | None,
    ) -> Sequence[Data]:
        """Compute what no kernel keeps lazy."""
        dtype = facts[0][0]
        self._meter.spell_out(nbytes)
        if not (kernel and op.kind in layout.KERNELS and op.kind != "Pad"):
            extra = scratch.bytes_for(op, operands, shapes, gives_text=dtype == Type.STRING)
            self._meter.spell_out(extra)
            nbytes += extra
        steps = cost.steps(op, operands, shapes)
        is_inner = op.type != self._meter.operator
        self._meter.spend(steps + _STEPS_PER_LIBRARY_CALL * is_inner)
        is_divisible = len(facts) == len(shapes) == 1 and not needs_onnxruntime(op, [dtype])
        if nbytes > _MOST_WHOLE_BYTES and is_divisible:
            cut = rows.cut_operands(op, operands, shapes[0])
            tensors = [(dtype, shapes[0]), *(describe(operands[index]) for index in cut)]
            if dtype and cut and all(_fits_a_blob(t) and 0 not in s for t, s in tensors):
                return [self._compute_by_rows(op, operands, cut, dtype, shapes[0], steps)]
        extra = (1 + 8 * len(describe(operands[0])[1])) if op.type in cost.SIZED_BY_DATA else 1
        return self._compute_whole(op, operands, steps, nbytes * extra, kernel)

    def _compute_by_rows(
        self,
        op: Op,
        operands: Sequence[Data],
        cut: list[int],
        dtype: Type,
        shape: tuple[int, ...],
        steps: int,
    ) -> arena.Blob:
        """The result stays lazy only if onnxruntime alone computes it, in little memory."""
        blobs = [to_blob(self.ctx, operands[index]) for index in cut]
        shared = sum(bytes_of(x) for index, x in enumerate(operands) if index not in cut)
        row_bytes = (bytes_for(dtype, shape) + sum(map(bytes_of, blobs))) // shape[0]
        # What every group reads whole makes short groups wasteful.
        group = min(shape[0], max(1, max(rows.GROUP_BYTES, shared) // row_bytes))
        nbytes = shared + group * row_bytes

        with contextlib.ExitStack() as room:
            room.enter_context(self.ctx.reserve(_COPIES * nbytes))
            arrays = [None if index in cut else _array(x) for index, x in enumerate(operands)]

            def with_rows(parts: list[Array]) -> list[Array | None]:
                given = dict(zip(cut, parts, strict=True))
                return [given.get(index, x) for index, x in enumerate(arrays)]

            sample = with_rows([read(blob[:group]) for blob in blobs])
            if runtime := libraries.trusted_runtime(op, operands, sample, cut):
                run, identity = runtime
            else:
                self._meter.spend(steps * libraries.slowness(op))
                room.enter_context(self.ctx.reserve((_REFERENCE_COPIES - _COPIES) * nbytes))
                run, identity = libraries.checked(op, steps * group // shape[0]), b""
            lazy = rows.by_groups(lambda x: run(with_rows(x)), identity, blobs, dtype, shape, group)
            # A node that read it in another order would have each group computed many times.
            is_final = op.type == self._meter.operator and op.result not in self._read_again
            is_lazy = runtime and is_final and nbytes <= 2 * rows.GROUP_BYTES
            return lazy if is_lazy else lazy.materialize()

    def _compute_whole(
        self, op: Op, operands: Sequence[Data], steps: int, nbytes: int, kernel: Kernel | None
    ) -> Sequence[Data]:
        def afford_reference(slow_steps: int) -> None:
            self._meter.spend(slow_steps)
            room.enter_context(self.ctx.reserve((_REFERENCE_COPIES - _COPIES) * nbytes))

        with contextlib.ExitStack() as room:
            room.enter_context(self.ctx.reserve(_COPIES * nbytes))
            arrays = [*map(_array, operands)]
            results = kernel(*arrays) if kernel else NotImplemented
            if results is NotImplemented:
                return libraries.compute(op, arrays, steps, afford_reference)
            return results if type(results) is tuple else [results]

    def _check_finite(self, op: Op, operands: Sequence[Data], results: Sequence[Data]) -> None:
        stored = [x for x in results if not getattr(x, "operands", None)]
        if op.type in self.judge.policy.force or is_finite(stored):
            return
        if any(x is not None and 0 in describe(x)[1] for x in operands):
            return  # The largest of no numbers is defined to be an infinity.
        given = [np.array([x for x in op.attrs.values() if type(x) is float]), *operands]
        if all(x is None or (describe(x)[0] != Type.STRING and is_finite(x)) for x in given):
            raise Refusal("non-finite", NON_FINITE)

    def _read_if_small(self, x: Data, operands: Sequence[Data]) -> Data:
        if not (isinstance(x, arena.Blob) and x.operands):
            return x
        recipe = self._recipes.note(x, operands)
        if recipe.steps > _LONG_RECIPE:  # The core may have to compute one of its steps whole.
            self._meter.spell_out(recipe.largest)
        if x.size > SMALL:
            return x
        if (steps := min(recipe.steps, len(self._recipes))) > _LONG_RECIPE:
            self._meter.spend(steps * _STEPS_PER_LAZY_STEP)
        return answer(x)

    def _settled(self, x: Data, operands: Sequence[Data], *, is_shared: bool) -> Data:
        """A result in the form that its size, and the length of its recipe, call for."""
        if not is_tensor(x):
            return x
        x = self._read_if_small(x, operands)
        dtype, shape = describe(x)
        if math.prod(shape) <= SMALL or dtype == Type.STRING:
            return read(x)
        if isinstance(x, arena.Blob) and x.operands and is_shared:
            steps = min(self._recipes.note(x, operands).steps, len(self._recipes))
            try:
                return x.materialize() if steps > _LONG_RECIPE else x
            except arena.BudgetExceededError:
                if steps > _LONGEST_SHARED_RECIPE:
                    raise
        is_temporary = isinstance(x, np.ndarray) and 0 not in x.strides
        with self.ctx.reserve(x.nbytes) if is_temporary else contextlib.nullcontext():
            return pack(self.ctx, x) if dtype.bitwidth < 8 else to_blob(self.ctx, x)


def _as_called(op: Op, operands: Sequence[Data]) -> tuple[Op, Sequence[Data]]:
    """A node as the kernels and the libraries take it."""
    if any(value and x is None for value, x in zip(op.inputs, operands, strict=True)):
        op = copy.copy(op)  # The call left out an argument that its function passes on.
        op.inputs = [None if x is None else v for v, x in zip(op.inputs, operands, strict=True)]
    if op.kind == "CastLike":
        op = copy.copy(op)
        op.rewrite("Cast", op.inputs[:1], **op.attrs, to=int(describe(operands[1])[0]))
        operands = operands[:1]
    return op, operands


def _rounds_to_half(op: Op, result: Type | None) -> bool:
    return op.must_be_exact and result == Type.FLOAT16 and op.kind not in layout.KERNELS


def _is_half(x: Data) -> bool:
    return x is not None and describe(x)[0] == Type.FLOAT16


def _fits_a_blob(dtype: Type | None) -> bool:
    return dtype is not None and dtype != Type.STRING and dtype.bitwidth >= 8


def _array(x: Data) -> Array | None:
    return None if x is None else read(x)


def _known(x: Data) -> Value:
    value = Value(None)  # type: ignore[arg-type]  # It lives only for a question to inference.
    value.data = x
    value.dtype, value.shape = describe(x)
    return value
