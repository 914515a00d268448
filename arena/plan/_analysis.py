"""Gives each value of a program a type and a shape, in which every length is exact and bounded.

The shapes that a model declares for its inner values are often left over from tracing, so they
supply only names. The exception is an operator that no library knows.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress

from arena._graph.data import Type, literal
from arena._graph.ir import Body, Op, Shape, Value
from arena._graph.shapes import MAX_RANK, Facts, Library
from arena._graph.shapes.contents import contents, objects
from arena._graph.shapes.inference import apply_rule
from arena._graph.shapes.lengths import MALFORMED, Shapes, Unknowable, shape_of
from arena._graph.shapes.proven import rule_of
from arena._graph.unknowns import UnknownLength
from arena.plan import _work
from arena.plan._bounds import Bounds, advice, declared_name, dynamic_axes
from arena.plan._counts import Counts
from arena.plan._errors import PlanError
from arena.plan._formulas import Formulas, integer_range, is_unwieldy
from arena.plan._kernels import KERNEL_ERRORS, Kernels
from arena.plan._reading import needed
from arena.plan._spans import (
    Size,
    Unknown,
    depends_on_data,
    largest,
    named,
    roots,
    span,
    unknown,
    unknowns,
)
from arena.plan._steps import Steps, described, operator_of, type_of

# An attribute or an operand sets the work of these, however small their operands and results are.
# The dot is in the name of any operator outside the standard, of whose work nothing is known.
_COSTLY = re.compile(r"Attention|Col2Im|Conv|DFT|Einsum|LRN|Mel|Pool|Resize|Roi|STFT|TfIdf|\.")
# A zero divisor would end the process in a kernel, and the others read no element of an operand.
_NOT_FOR_KERNELS = ("CastLike", "Div", "Mod", "Shape", "Size")


def analyse(main: Body, bounds: Mapping[str, tuple[int, int]]) -> Steps:
    """Of a graph without calls, which it takes apart. Reads only small constants."""
    return _Analysis(main, bounds).steps


class _Analysis:
    def __init__(self, main: Body, bounds: Mapping[str, tuple[int, int]]) -> None:
        self._main, self._alg = main, Formulas(main.overridable)
        self._library, self._kernels = Library(), Kernels(threads=1)
        self._counts = Counts(self._alg)
        self._defined: set[Value] = set()
        self._uncomputed: dict[Unknown, str] = {}  # Elements that are unknown for want of a kernel.
        self._named_sizes: dict[Size, Unknown] = {}
        self._reshaped: dict[frozenset[Size], Shape] = {}

        results = [value for body in main.tree() for op in body.ops for value in op.results]
        own = (*main.inputs, *main.constants, *results)
        self._names = {value.name for value in own if value.body is main}
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        axes = {v.name: dynamic_axes(v) for v in main.inputs if v not in main.overridable}
        dimensions = (name for names in axes.values() for name in names if name)
        self._bounds = Bounds(bounds, dimensions, [*main.inputs, *results])
        self._dimensions = {
            name: self._alg.simplify(unknown(name, self._bounds.ranges[name], from_data=False))
            for name in self._bounds.dimensions
        }
        self.steps = Steps(main.inputs, self._bounds.ranges, self._alg, axes)
        for value in main.inputs:
            self._add_input(value)
        self._add_body(main)
        self.steps.outputs = [*map(self._use, main.outputs)]
        self._check_bounded()
        self._bounds.check_all_used()
        # A plan outlives edits to its model, and holds only the constants that it reads.
        nowhere = Body(None, has_initializers=True)
        for value in (*self._defined, *main.overridable.values()):
            value.body, value.source, value.declared, value.tensor = nowhere, None, None, None

    def _define(self, value: Value, dtype: Type | None) -> None:
        if not dtype or dtype == Type.STRING:
            raise PlanError(f"{value.name!r} is not a tensor of numbers, so it cannot be planned")
        if value.body is not self._main:  # Each call or branch may use the same names.
            stem = value.name
            while not value.name or value.name in self._names:
                value.name = f"{stem}_{next(self._suffixes[stem])}"
            self._names.add(value.name)
        value.dtype = dtype
        self._defined.add(value)

    def _add_input(self, value: Value) -> None:
        if default := self._main.overridable.get(value):
            value.shape = default.shape
            return self._define(value, default.dtype)
        declared = zip(self.steps.dimensions[value.name], shape_of(value), strict=True)
        value.shape = tuple(self._dimensions[name] if name else dim for name, dim in declared)
        self._define(value, value.dtype)
        return self._name_elements(value)

    def _use(self, value: Value) -> Value:
        if value not in self._defined:
            if value.data is None:
                raise PlanError(f"{value.name!r} is used, but the model never defines it")
            self._define(value, value.dtype)
        return value

    def _add_body(self, body: Body) -> None:
        for op in needed(body):
            try:
                self._add_node(op)
            except PlanError:
                raise
            except (AttributeError, *MALFORMED) as error:
                reason = f"attribute {error} is missing" if type(error) is KeyError else error
                raise PlanError(f"cannot plan {described(op)}: {reason}") from error

    def _add_node(self, op: Op) -> None:
        if operator_of(op) == "Constant":  # Its value came from a call.
            [(kind, value)] = op.attrs.items()
            op.result.become(literal(kind, value))
        elif operator_of(op) == "If":
            self._add_branch(op)
        elif op.bodies:
            raise ValueError("loops are not planned. Unroll it, or plan its body as a model")
        else:
            self._add_step(op)

    def _add_branch(self, op: Op) -> None:
        [condition], taken = map(self._use, filter(None, op.inputs)), None
        with suppress(Unknowable):
            [taken] = map(self._alg.simplify, self._alg.elements(condition))
        if type(taken) is not int:
            raise ValueError(
                "both of its branches can be taken within the bounds, and a plan has one path. "
                f"Narrow the bounds to decide {condition.name!r}, or bound it to 0..0 or 1..1"
            )
        branch = op.attrs["then_branch" if taken else "else_branch"]
        self._add_body(branch)
        for inner, outer in zip(branch.outputs, op.outputs, strict=True):
            if outer:
                self._add_step(Op("Identity", [inner], [outer], op.opset, name=op.name))

    def _add_step(self, op: Op) -> None:
        for value in op.reads:
            self._use(value)
        op.new_name, op.node = op.name, None
        for value, (dtype, shape) in self._facts_of(op).items():
            self._define(value, dtype)
            self._set_shape(op, value, shape or ())
        self._alg.unmeasured.clear()
        self.steps.ops.append(op)
        failure = None
        try:
            self._follow_elements(op)
        except KERNEL_ERRORS as error:  # It matters only if a length comes to depend on it.
            failure = f"onnxruntime cannot compute {described(op)}: {error}"
        self._counts.follow(op)
        for value in op.results:
            self._name_elements(value)
            if failure:
                symbols = self.steps.element_unknowns.get(value, ())
                self._uncomputed.update(dict.fromkeys(symbols, failure))

    def _facts_of(self, op: Op) -> dict[Value, Facts]:
        """From the operator's rule, and what that leaves open from onnx, or else onnxruntime."""
        alg, rule = self._alg, rule_of(op.domain, op.type)
        shapes: Shapes = []
        with suppress(Unknowable):
            shapes = apply_rule(alg, rule, op, op.inputs) if rule else []
        types = self._library.types(op, op.inputs) if op.schema else []
        pairs = itertools.zip_longest(op.outputs, types, shapes)
        facts: dict[Value, Facts] = {value: (t, shape) for value, t, shape in pairs if value}

        def complete(answers: Iterator[tuple[Value | None, Facts]]) -> None:
            for value, (dtype, shape) in answers:
                if value:
                    old_type, old_shape = facts[value]
                    facts[value] = old_type or dtype, shape if old_shape is None else old_shape

        if op.schema and any(shape is None for _, shape in facts.values()):
            alg.read_defaults(op)
            complete(zip(op.outputs, self._library.facts(op, op.inputs), strict=True))
        if any(None in pair for pair in facts.values()):
            complete(zip(op.results, self._kernels.facts(op), strict=False))
        for value, (dtype, shape) in facts.items():
            declared = self._declared(value) if op.domain else None
            if shape is None and (shape := declared) is None:
                raise ValueError(f"the rank of {value.name!r} is not known before it runs")
            if declared is not None and len(declared) == len(shape):
                shape = tuple(b if _is_open(a) else a for a, b in zip(shape, declared, strict=True))
            if op.domain and not dtype:  # onnxruntime has no kernel for it here.
                dtype = (value.declared and value.declared.dtype) or (rule and op.reads[0].dtype)
            facts[value] = dtype, tuple(alg.measured() if _is_open(d) else d for d in shape)
        return facts

    def _declared(self, value: Value) -> Shape | None:
        if (dims := value.declared and value.declared.shape) is None:
            return None
        return tuple(d if type(d) is int and d >= 0 else self._dimensions.get(str(d)) for d in dims)

    def _set_shape(self, op: Op, value: Value, dims: Shape) -> None:
        if len(dims) > MAX_RANK:
            raise ValueError(f"{value.name!r} has {len(dims)} axes; the limit is {MAX_RANK}")
        measured = {axis: dim for axis, dim in enumerate(dims) if dim in self._alg.unmeasured}
        for axis, symbol in measured.items():
            symbol.label = symbol.label or f"{value.name}[{axis}]"
            self.steps.axis_unknowns[value] = measured
        value.shape = tuple(self._length(dim, value, axis) for axis, dim in enumerate(dims))
        # A Reshape to a shape that is data has unknown axes and a known count, as has any later
        # value with those axes.
        varying = frozenset(Counter(dim for dim in value.shape if dim != 1).items())
        if measured and operator_of(op) == "Reshape":
            self._reshaped[varying] = self._alg.factors(op.reads[0])
        if varying in self._reshaped:
            self._alg.known_factors[value] = self._reshaped[varying]

    def _length(self, size: Size, value: Value, axis: int) -> Size:
        """`size`, or a name for it if it has a bound of its own, needs one, or is unwieldy."""
        size = self._named_sizes.get(size, size)
        label = f"{value.name}[{axis}]"
        data = [symbol for symbol in unknowns(size) if symbol.from_data]
        bound = None
        if data:
            bound = self._bounds.for_data(label, declared_name(value, axis), value.name)
        low, high = span(size)
        if not isinstance(size, Unknown) and (bound or high == math.inf or is_unwieldy(size)):
            # An unbounded length gets a name of its own, which a later value may yet bound,
            # unless it only waits for another such name.
            waits = all(s.high < math.inf or s.definition is not None for s in data)
            if bound or not waits or is_unwieldy(size):
                size = self._named_sizes.setdefault(size, named(label, size))
                size.low = max(size.low, 0)
        if bound:
            # What was concluded from the wider range still holds.
            size.label, (least, most) = bound
            size.low, size.high = max(size.low, least), min(size.high, most)
            if size.low > size.high:
                raise PlanError(f"{size.label!r} is {low}..{high}, so never {least}..{most}")
        low, high = span(size)
        if low >= 2**63 or (2**63 <= high < math.inf and largest(size) >= 2**63):
            raise PlanError(f"{label!r} can be longer than 64 bits can count. Narrow the bounds")
        return size

    def _follow_elements(self, op: Op) -> None:
        """Record the elements of small results: as `data` if they are numbers, else `content`."""
        alg = self._alg
        if (
            op.is_random
            or _COSTLY.search(operator_of(op))
            or not all(map(alg.is_short, op.results))
        ):
            return
        if op.type not in _NOT_FOR_KERNELS and all(map(alg.follows, op.reads)):
            alg.read_defaults(op)
            if all(value.data is not None for value in op.reads):
                for value, array in zip(op.results, self._kernels.evaluate(op), strict=True):
                    value.data = array.reshape(shape_of(value))
                return
        known = (x for value in op.reads if value.content is not None for x in value.content.flat)
        # Arithmetic on data seldom leads to a shape, so a plan can do without it.
        with _work.attempt() if any(map(depends_on_data, known)) else nullcontext():
            for value, array in zip(op.results, contents(alg, op) or (), strict=False):
                if any(map(unknowns, array.flat)):
                    value.content = array
                else:
                    value.data = array.astype(type_of(value).numpy())

    def _name_elements(self, value: Value) -> None:
        """Let the elements of a small integer tensor be unknowns, if nothing more is known."""
        within = integer_range(value.dtype)
        if not within or not self._alg.is_short(value):
            return
        # A bound on computed elements gives up what they were computed from; a run checks it.
        bound = self._bounds.for_data(value.name)
        if bound or (value.content is None and value.data is None):
            within = bound[1] if bound else self._counts.span(value) or within
            symbols = [unknown(value.name, within) for _ in range(math.prod(shape_of(value)))]
            self.steps.element_unknowns[value] = symbols
            value.data, value.content = None, objects(symbols, shape_of(value))

    def _check_bounded(self) -> None:
        for op in self.steps.ops:
            for value in op.results:
                for axis, dim in enumerate(shape_of(value)):
                    if span(dim)[1] == math.inf:
                        causes = filter(None, map(self._uncomputed.get, roots(dim)))
                        usual = f"{described(op)} takes the length of axis {axis} from data"
                        raise PlanError(
                            f"{value.name!r} has no bound: {min(causes, default=usual)}. "
                            + advice(f"{value.name}[{axis}]")
                        )


def _is_open(dim: Size) -> bool:
    """Whether a library, or a declaration, says nothing of a length."""
    return dim is None or type(dim) is UnknownLength
