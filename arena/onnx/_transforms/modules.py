"""Finds the weight of a torch module in an exported model, by the module's path.

An exporter may keep the path in the weight's name. One that folds calls the weight `val_46` or
`onnx::MatMul_256`, and transposes it. Then the path is in the node's name (TorchScript), in its
metadata (dynamo) or in the bias's name. How the node reads the weight tells its layout.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

from arena._graph.data import FLOATS, Data
from arena._graph.ir import Op, Value
from arena._graph.program import Program
from arena._graph.weights import Use, stored, uses_in
from arena.onnx.options import some_of

Path = tuple[str, ...]

_DEEPEST = 64
_QUANTIZED = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "DequantizeLinear"}
_QUANTIZED |= {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "QGemm"}
_QUANTIZED |= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_IS_QUANTIZED = "is already quantised. Merge into the float model, and then quantise."
_IS_SCALED = "has had a factor folded into it, such as a BatchNorm's. Merge before folding."
_IS_SHARED = "serves both {!r} and {!r}, so a delta cannot go into one of them alone"


@dataclasses.dataclass(eq=False)
class Weight:
    """A stored tensor, or the Identity of one with which TorchScript stands in for an equal one."""

    value: Value
    data: Data
    # Whether it has a column for each index (under True) or each output (under False).
    is_flipped: dict[bool, bool] = dataclasses.field(default_factory=dict)
    problem: str | None = None
    aliases: list[Weight] = dataclasses.field(default_factory=list)
    layer: str = ""  # The first module that multiplies by it.

    @property
    def is_renamed(self) -> bool:
        return not self.value.name.endswith(".weight")


class Modules:
    """The weights of a program, by every module path that it has for them."""

    def __init__(self, program: Program) -> None:
        self.weights: dict[Value, Weight] = {}
        self._at: dict[Path, dict[Weight, None]] = {}
        bodies = program.bodies()
        ops = [op for body in bodies for op in body.ops]
        for value in (v for body in bodies for v in (*body.constants, *body.overridable)):
            self._add_stored(value)
        for op in ops:
            self._read(op)
        self._add_biases(ops, {use.op: self._add_use(use) for use in uses_in(program)})
        self._is_quantized = any(op.type in _QUANTIZED for op in ops)
        self._wrapper = _common_start(self._at)
        self._ending: dict[Path, list[Path]] = {}
        self._called_again: dict[Path, list[Weight]] = {}
        for path, weights in self._at.items():
            for start in range(len(path)):
                self._ending.setdefault(path[start:], []).append(path)
            if call := re.fullmatch(r"(.+)_\d+", path[-1]):
                self._called_again.setdefault((*path[:-1], call[1]), []).extend(weights)

    def find(self, module: str) -> tuple[Path, list[Weight]]:
        """The model's own path for a module, and the weights that lie there."""
        paths = self._paths(tuple(module.split(".")))
        if not paths and self._is_quantized:
            raise ValueError(f"{module!r} has no float weight: the model {_IS_QUANTIZED}")
        if not paths:
            raise ValueError(
                f"{module!r} has no weight in the model, whose modules are "
                f"{some_of(map('.'.join, self._at))}. The adapter may be for another model, or "
                "the export may have left out a module that none of its outputs needs."
            )
        if len({frozenset(self._at[path]) for path in paths}) > 1:
            raise ValueError(f"{module!r} fits several weights: {some_of(map('.'.join, paths))}")
        return paths[0], list(self._at[paths[0]])

    def of_later_calls(self, path: Path) -> list[Weight]:
        """TorchScript names the second call of `fc` as it would a module `fc_1`."""
        return self._called_again.get(path, [])

    def _paths(self, module: Path) -> list[Path]:
        """The exported module may have been wrapped in another, or be a part of the adapted one."""
        if longer := self._ending.get(module):
            starts = {path: path[: -len(module)] for path in longer}
            wrapped = [p for p, start in starts.items() if start == self._wrapper[: len(start)]]
            return wrapped[:1] or longer
        for start, dropped in enumerate(module[:_DEEPEST], 1):
            if dropped.isdigit():  # A layer that the model lacks is no wrapper.
                break
            if module[start:] in self._at:
                return [module[start:]]
        return []

    def _add_stored(self, value: Value) -> None:
        constant = stored(value)
        if constant and len(constant.shape or ()) >= 2:
            weight = self._add(value, constant.data)
            if constant.dtype not in FLOATS:
                weight.problem = _IS_QUANTIZED
            elif constant.is_scaled:
                weight.problem = _IS_SCALED

    def _add(self, value: Value, data: Data) -> Weight:
        weight = self.weights[value] = Weight(value, data)
        if not weight.is_renamed:
            self._place(weight, value.name.removesuffix(".weight"))
        return weight

    def _read(self, op: Op) -> None:
        first, second = (value and self.weights.get(value) for value in map(op.input, (0, 1)))
        if first and op.kind == "Identity" and re.search(r"^onnx::|\.weight$", op.result.name):
            first.aliases.append(self._add(op.result, first.data))
            first.aliases[-1].problem = first.problem
        elif first and op.type == "QuantizeLinear":
            first.problem = _IS_QUANTIZED
        elif second and op.kind in ("Conv", "Gemm") and "batch_norm" in _scopes(op)[-1]:
            second.problem = _IS_SCALED
        elif second and op.kind == "Conv" and second.is_renamed:
            second.problem = _IS_SCALED  # Nothing else makes an exporter rename a filter.
            self._place(second, _module_of(op))

    def _add_use(self, use: Use) -> Weight:
        value = next(value for value in use.chain if value in self.weights)
        weight = self.weights[value]
        weight.is_flipped.setdefault(use.is_table, use.is_flipped(value))
        module = _module_of(use.op)
        self._place(weight, module)
        if module and not use.is_table:
            weight.layer = weight.layer or module
            # They may be tied, or an optimiser may have found them equal. A delta differs by that.
            if _first_call(weight.layer) != _first_call(module):
                weight.problem = weight.problem or _IS_SHARED.format(weight.layer, module)
        return weight

    def _add_biases(self, ops: list[Op], read_by: dict[Op, Weight]) -> None:
        """A bias keeps its name, also where the nodes' names have lost part of the path, or all."""
        layers: dict[str, list[Op]] = {}
        for op in ops:
            for bias, product in itertools.permutations(op.reads) if op.kind == "Add" else ():
                layer = product.producer
                if bias.name.endswith(".bias") and layer in read_by and layer.type == "MatMul":
                    layers.setdefault(bias.name.removesuffix(".bias"), []).append(layer)
        for module, calls in layers.items():
            # An optimiser may have given one bias to several modules whose biases were equal.
            if len({_first_call(_module_of(call)) for call in calls}) == 1:
                for call in calls:
                    self._place(read_by[call], module)

    def _place(self, weight: Weight, module: str) -> None:
        if module:
            self._at.setdefault(tuple(module.split(".")[-_DEEPEST:]), {})[weight] = None


def _scopes(op: Op) -> list[str]:
    """Dynamo's list of the modules that a node lies in, and then of the node itself."""
    return re.findall(r"'([^']*)'", op.metadata.get("pkg.torch.onnx.name_scopes", "")) or [""]


def _module_of(op: Op) -> str:
    if len(scopes := _scopes(op)) > 1:
        return scopes[-2]
    return ".".join(_without_repeats(op.name.strip("/").split("/")[:-1]))


def _first_call(module: str) -> str:
    return re.sub(r"_\d+(?=\.|$)", "", module)


def _without_repeats(scopes: list[str]) -> Iterator[str]:
    """TorchScript names a list in each of its items again: `/layer1/layer1.0/conv1/Conv`."""
    for scope, inner in zip(scopes, [*scopes[1:], ""], strict=False):
        if not inner.startswith(f"{scope}."):
            yield scope


def _common_start(paths: Iterable[Path]) -> Path:
    columns = zip(*paths, strict=False)
    return tuple(c[0] for c in itertools.takewhile(lambda column: len({*column}) == 1, columns))
