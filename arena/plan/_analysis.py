"""Turns a model and its bounds into a `Program`, in which every length is exact and bounded.

The shapes that a model declares for its inner values are often left over from tracing, so they
supply only names. The exception is an operator that no library knows.
"""

from __future__ import annotations

import graphlib
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from arena.plan import _attention, _contents, _limits, _spatial  # noqa: F401  (some only add rules)
from arena.plan import _sizes as sizes
from arena.plan._bounds import Bounds, advice, declared_name, dynamic_axes
from arena.plan._constants import constant_of, result_of
from arena.plan._errors import PlanError
from arena.plan._graph import SMALL, DependsOnData, Program, Shape, Step, Tensor, objects
from arena.plan._inlining import Names, subgraphs
from arena.plan._kernels import KERNEL_ERRORS, Inference, Kernels
from arena.plan._shapes import RULES, Measured
from arena.plan._spans import Size, Unknown, largest, named, roots, span, unknown, unknowns

_MOST_AXES = 64
# Of a domain that a model does not import, onnxruntime takes the newest opset.
_NEWEST = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}


def analyse(graph: ir.Graph, bounds: Mapping[str, tuple[int, int]]) -> Program:
    """Of a graph without calls. Reads only small constants, and leaves the graph as it is."""
    return _Analysis(graph, bounds).program


class _Analysis:
    def __init__(self, graph: ir.Graph, bounds: Mapping[str, tuple[int, int]]) -> None:
        self._opsets = _NEWEST | {_domain(name): v for name, v in graph.opset_imports.items()}
        self._kernels, self._infer = Kernels(threads=1), Inference()
        self._tensors: dict[ir.Value, Tensor] = {}
        self._steps: list[Step] = []
        self._names = Names(separator="'")  # the branches of two Ifs may use one name
        self._uncomputed: dict[Unknown, str] = {}  # elements that are unknown for want of a kernel
        self._named_sizes: dict[Size, Unknown] = {}
        self._reshaped: dict[frozenset[Size], Shape] = {}

        fed = [value for value in graph.inputs if constant_of(value) is None]
        axes = {str(value.name): dynamic_axes(value) for value in fed}
        self._bounds = Bounds(
            bounds,
            (name for names in axes.values() for name in names if name),
            [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)],
        )
        self._dimensions = {
            name: sizes.simplify(unknown(name, self._bounds.ranges[name], from_data=False))
            for name in self._bounds.dimensions
        }
        for value in fed:
            self._add_input(value, axes[str(value.name)])
        inputs = [self._tensor(value) for value in graph.inputs]
        for tensor in inputs:
            tensor.is_default = tensor.constant is not None
        self._add_graph(graph)
        outputs = [self._tensor(value) for value in graph.outputs]
        self._check_bounded()
        self._bounds.check_all_used()
        self.program = Program(inputs, self._steps, outputs, axes, self._bounds.ranges)

    def _define(self, value: ir.Value, dtype: ir.DataType | None, shape: Shape) -> Tensor:
        if not dtype or dtype == ir.DataType.STRING:
            raise PlanError(f"{value.name!r} is not a tensor of numbers, so it cannot be planned")
        self._tensors[value] = Tensor(self._names.unique(str(value.name)), dtype, shape, shape)
        return self._tensors[value]

    def _add_input(self, value: ir.Value, names: list[str | None]) -> None:
        declared = zip(names, value.shape or (), strict=True)
        shape = tuple(self._dimensions[name] if name else dim for name, dim in declared)
        dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
        self._name_elements(self._define(value, dtype, shape))

    def _add_constant(self, value: ir.Value, constant: ir.TensorProtocol) -> None:
        self._define(value, constant.dtype, tuple(constant.shape.numpy())).constant = constant

    def _tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            if (constant := constant_of(value)) is None:
                raise PlanError(f"{value.name!r} is used, but the model never defines it")
            self._add_constant(value, constant)
        return self._tensors[value]

    def _add_graph(self, graph: ir.Graph) -> None:
        for node in _needed_in_order(graph):
            try:
                self._add_node(node)
            except PlanError:
                raise
            except (
                ArithmeticError,
                AttributeError,
                LookupError,
                TypeError,
                ValueError,
                onnx.shape_inference.InferenceError,
            ) as error:
                name = node.name or node.outputs[0].name
                raise PlanError(f"cannot plan {node.op_type} node {name!r}: {error}") from error

    def _add_node(self, node: ir.Node) -> None:
        op = None if _domain(node.domain) else node.op_type
        if op == "Constant":
            self._add_constant(node.outputs[0], result_of(node))
        elif op == "If":
            self._add_branch(node)
        elif list(subgraphs(node)):
            raise ValueError("loops are not planned. Unroll it, or plan its body as a model")
        else:
            outputs = list(node.outputs)
            if op == "Dropout" and not (outputs[-1].uses() or outputs[-1].is_graph_output()):
                del outputs[1:]  # exporters name the mask, though nothing reads it
            self._add_step(node, list(node.inputs), outputs)

    def _add_branch(self, node: ir.Node) -> None:
        [condition] = (self._tensor(value) for value in node.inputs if value)
        contents = condition.read()
        taken = None if contents is None else sizes.simplify(contents.item())
        if not isinstance(taken, int):
            raise ValueError(
                "both of its branches can be taken within the bounds, and a plan has one path. "
                f"Narrow the bounds to decide {condition.name!r}, or bound it to 0..0 or 1..1"
            )
        branch = node.attributes["then_branch" if taken else "else_branch"].as_graph()
        self._add_graph(branch)
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            self._add_step(ir.Node("", "Identity", [], name=node.name), [inner], [outer])

    def _add_step(
        self, node: ir.Node, inputs: list[ir.Value | None], outputs: list[ir.Value]
    ) -> None:
        proto = onnx.helper.make_node(
            node.op_type,
            [f"i{index}" if value else "" for index, value in enumerate(inputs)],
            [f"o{index}" if value.name else "" for index, value in enumerate(outputs)],
            domain=_domain(node.domain),
        )
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        operands = [self._tensor(value) if value else None for value in inputs]
        opsets = tuple((name, self._opsets.get(name, 1)) for name in sorted({"", proto.domain}))
        step = Step(node.name or str(outputs[0].name), proto, opsets, operands)
        present = [value for value in outputs if value.name]

        measured: dict[int, Unknown] = {}
        for value, (dtype, dims) in zip(present, self._outputs_of(step, present), strict=True):
            if len(dims) > _MOST_AXES:
                raise ValueError(f"{value.name!r} has {len(dims)} axes; the limit is {_MOST_AXES}")
            tensor = self._define(value, dtype, ())
            for axis, dim in enumerate(dims):
                if isinstance(dim, Measured):
                    limit = largest(*dim.limit) if dim.limit else math.inf
                    fresh = unknown(f"{tensor.name}[{axis}]", (0, limit))
                    # Outputs that share one Measured have one length.
                    shared = measured.setdefault(id(dim), fresh) if len(present) > 1 else fresh
                    dim = tensor.axis_unknowns[axis] = shared
                tensor.shape += (self._length(sizes.maximum(dim, 0), value, axis),)
            varying = frozenset(Counter(dim for dim in tensor.shape if dim != 1).items())
            if step.op == "Reshape" and tensor.axis_unknowns:
                self._reshaped[varying] = step.operands[0].factors
            tensor.factors = self._reshaped.get(varying, tensor.shape)
        step.outputs = [self._tensors[value] if value.name else None for value in outputs]
        self._steps.append(step)
        self._follow_elements(step)

    def _follow_elements(self, step: Step) -> None:
        failure = None
        try:
            _contents.propagate(step, self._kernels)
        except KERNEL_ERRORS as error:  # it matters only if a length comes to depend on it
            failure = f"onnxruntime cannot compute {step}: {error}"
        _limits.propagate(step)
        for tensor in step.results:
            self._name_elements(tensor)
            if failure:
                self._uncomputed.update(dict.fromkeys(tensor.element_unknowns, failure))

    def _outputs_of(
        self, step: Step, values: list[ir.Value]
    ) -> list[tuple[ir.DataType | None, list[Size]]]:
        if step.op in RULES:
            try:
                shapes = RULES[step.op](step)
            except DependsOnData:
                pass
            else:
                present = [index for index, name in enumerate(step.node.output) if name]
                types = self._infer.types(step)
                return [
                    (dtype or step.operands[0].dtype, shapes[index if len(shapes) > 1 else 0])
                    for index, dtype in zip(present, types, strict=True)
                ]
        outputs = []
        for value, (dtype, dims) in zip(values, self._infer(step), strict=True):
            declared = self._declared(value) if step.node.domain else None
            dims = declared if dims is None else dims
            if dims is None:
                raise ValueError(f"the rank of {value.name!r} is not known before it runs")
            if declared is not None and len(declared) == len(dims):
                dims = [b if a is None else a for a, b in zip(dims, declared, strict=True)]
            outputs.append((dtype or value.dtype, [Measured([]) if d is None else d for d in dims]))
        return outputs

    def _declared(self, value: ir.Value) -> list[Size | None] | None:
        if value.shape is None:
            return None
        return [
            d if isinstance(d, int) else self._dimensions.get(d.value or "") for d in value.shape
        ]

    def _length(self, size: Size, value: ir.Value, axis: int) -> Size:
        """`size`, or a name for it if it has a bound of its own, needs one, or is unwieldy."""
        size = self._named_sizes.get(size, size)
        label = f"{value.name}[{axis}]"
        data = [symbol for symbol in unknowns(size) if symbol.from_data]
        bound = None
        if data:
            bound = self._bounds.for_data(label, declared_name(value, axis), value.name)
        low, high = span(size)
        if not isinstance(size, Unknown) and (bound or high == math.inf or sizes.is_unwieldy(size)):
            # An unbounded length gets a name of its own, which a later value may yet bound,
            # unless it only waits for another such name.
            waits = all(s.high < math.inf or s.definition is not None for s in data)
            if bound or not waits or sizes.is_unwieldy(size):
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

    def _name_elements(self, tensor: Tensor) -> None:
        """Let the elements of a small integer tensor be unknowns, if nothing more is known."""
        within = _contents.integer_range(tensor.dtype)
        if not within or not tensor.is_within(SMALL):
            return
        # A bound on computed elements gives up what they were computed from; a run checks it.
        bound = self._bounds.for_data(tensor.name)
        if bound or tensor.contents is None:
            within = bound[1] if bound else _limits.within(tensor) or within
            tensor.element_unknowns = [unknown(tensor.name, within) for _ in range(tensor.count)]
            tensor.contents = objects(tensor.element_unknowns, tensor.shape)

    def _check_bounded(self) -> None:
        for step in self._steps:
            for tensor in step.results:
                for axis, dim in enumerate(tensor.shape):
                    if span(dim)[1] == math.inf:
                        causes = filter(None, map(self._uncomputed.get, roots(dim)))
                        cause = min(causes, default=None)
                        cause = cause or f"{step} takes the length of axis {axis} from data"
                        name = f"{tensor.name}[{axis}]"
                        raise PlanError(f"{tensor.name!r} has no bound: {cause}. {advice(name)}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _reads(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for graph in subgraphs(node):
        yield from graph.outputs
        for inner in graph:
            yield from _reads(inner)


def _needed_in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that the outputs depend on: in the graph's order, as far as that is topological."""
    nodes = list(graph)
    made_by = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    needs: dict[int, list[int]] = {}
    pending = [made_by[value] for value in graph.outputs if value in made_by]
    while pending:
        if (index := pending.pop()) not in needs:
            needs[index] = [made_by[v] for v in _reads(nodes[index]) if v and v in made_by]
            pending += needs[index]
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise PlanError(f"the graph has a cycle through {nodes[error.args[1][0]].name!r}") from None
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(pending, index)
        index = heapq.heappop(pending)
        yield nodes[index]
        sorter.done(index)
