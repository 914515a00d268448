"""What a graph has of each torch module: the calls of its layer, and the reads of its parameters.

A node belongs to the module that was being called, and not to the one after which its weight is
named: tied weights have one name, and so may weights that an optimiser found equal.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from arena._graph.data import Data, Memo
from arena._graph.ir import Op
from arena._graph.program import Program
from arena._graph.weights import are_equal
from arena.onnx.adapters import exporters
from arena.onnx.adapters.exporters import Path, path_of
from arena.onnx.adapters.folded import Folds, is_changed, rewrites_of
from arena.onnx.adapters.reads import Read, chain_of, reads_in

MERGED = ".merged.weight"  # Ends the name of a weight that was parted from one of its own name.

_NORM = {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}
_ROLES = {"Add": {0: "bias", 1: "bias"}, "Mul": {0: "weight", 1: "weight"}}
_ROLES |= {"Conv": {2: "bias"}, "Gemm": {2: "bias"}}
_QUANTIZED = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "DequantizeLinear"}
_QUANTIZED |= {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "QGemm"}
_QUANTIZED |= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_NO_SCOPES = (
    "is read by several nodes, and the model does not say which modules they belong to. "
    "Export it again with a recent torch, and keep the nodes' names and metadata."
)


@dataclasses.dataclass(eq=False)
class Layer:
    """One call of a linear layer, an embedding or a convolution."""

    weight: Read
    bias: Read | None
    path: Path = ()  # Empty if it is no module's.
    is_turned: bool = False  # The stored weight is the transpose of the checkpoint's.


class Module(NamedTuple):
    calls: list[Layer]
    span: slice | None = None  # Its outputs, in a layer that serves several modules at once.

    @property
    def rows(self) -> Data:
        rows = self.calls[0].weight.rows
        return rows[self.span] if self.span else rows


class Modules:
    """Each `problem` completes a sentence about a tensor, or is None if an adapter may have it."""

    def __init__(self, program: Program, memo: Memo) -> None:
        self._ctx, self._memo = program.ctx, memo
        reads = self._reads = [*reads_in(program)]
        ops = [op for body in program.bodies() for op in body.ops]
        self.is_quantized = any(op.type in _QUANTIZED for op in ops)
        # Such as onnxruntime's Attention or FusedGemm: any layer may have gone into one of them.
        self.fused = [x for x in reads if x.op.domain and x.data.ndim > 1]
        self.folds = Folds(program, reads, memo)
        self._is_genai = any(read.name.endswith(".MatMul.weight") for read in reads)
        self.reads_of = collections.defaultdict(list)
        for read in reads:
            self.reads_of[read.tensor].append(read)
        outputs = (value for body in program.bodies() for value in (*body.outputs, *body.pinned))
        self.outputs = {chain_of(value)[-1] for value in outputs}
        scopes = ((exporters.script_scope(read.op.name), _owner(read)) for read in reads)
        self._script = exporters.ScriptScopes((s, owner) for s, owner in scopes if s and owner)

        self.layers = [*_layers(reads)]
        self.modules: dict[Path, Module] = {}
        self._alike: dict[Path, dict[Path, Layer]] = {}  # By the first word of each part.
        self._by_size: dict[int, list[Layer]] = {}
        for layer in self.layers:
            self._add_layer(layer)
        if self._is_genai:
            self._part_attention(ops)
        self.is_halved = self._is_genai and any(path[-1] == "gate_proj" for path in self.modules)
        self.parameters: dict[Path, list[Read]] = {}
        self._layer_of = {layer.bias: layer for layer in self.layers if layer.bias}
        for read in reads:
            if not read.kind and (name := self._parameter_name(read)):
                self.parameters.setdefault(name, []).append(read)

    def are_tied(self, first: Layer, second: Layer) -> bool:
        """An exporter that folds makes a copy of a weight for each use."""
        if first.weight.tensor is second.weight.tensor:
            return True
        with self._ctx.speculate():
            one, other = (
                x.weight.data.T if x.is_turned else x.weight.data for x in (first, second)
            )
            return are_equal(self._ctx, one, other, self._memo)

    def of_the_size_of(self, layer: Layer) -> list[Layer]:
        return self._by_size[layer.weight.data.size]

    def aliases(self, layer: Layer) -> list[Path]:
        """The other paths that a layer's module has, if a block around it is used in two places.

        Dynamo writes the same graph for that as for two blocks in which every parameter is tied.
        """
        path, named = layer.path, _parameters(layer.weight, layer.bias)
        twins = (x.path for x in self._by_parameters[named] if named)
        siblings = (other for other in twins if other != path and other[-1:] == path[-1:])
        return [other for other in siblings if self._may_be_one(path[:-1], other[:-1])]

    def _may_be_one(self, first: Path, second: Path) -> bool:
        if first[: len(second)] == second or second[: len(first)] == first:
            return False
        one, other = self._blocks[first], self._blocks[second]
        return all(one[path] & other[path] for path in one.keys() & other.keys())

    @functools.cached_property
    def _by_parameters(self) -> dict[tuple[str, ...], list[Layer]]:
        layers = collections.defaultdict(list)
        for layer in self.layers:
            layers[_parameters(layer.weight, layer.bias)].append(layer)
        return layers

    @functools.cached_property
    def _blocks(self) -> dict[Path, dict[Path, set[str]]]:
        """For each module, the parameters that are read at each path within it."""
        blocks: dict[Path, dict[Path, set[str]]] = collections.defaultdict(dict)
        for read in self._reads:
            for path in self._scopes(read.op, []) if (named := _parameters(read)) else ():
                for length in range(len(path) + 1):
                    blocks[path[:length]].setdefault(path[length:], set()).update(named)
        return blocks

    def module_problem(self, module: Module) -> str | None:
        first = module.calls[0]
        for layer in module.calls:
            if problem := self.folds.weight_problem(layer.weight) or self._use_problem(layer):
                return problem
            if not self.are_tied(first, layer) or _has_bias(first) != _has_bias(layer):
                return (
                    f"cannot be told from that of node {layer.weight.op.name!r}, which has the "
                    "module's name. Export the model with dynamo=True."
                )
        return None

    def parameter_problem(self, path: Path) -> str | None:
        if self._is_genai:
            return "may have been changed by onnxruntime-genai's builder. Use a torch export."
        for read in self.parameters[path]:
            layer = self._layer_of.get(read)
            if layer and is_changed(layer.weight):
                return self.folds.weight_problem(layer.weight)
            if problem := self.folds.parameter_problem(read, ".".join(path)):
                return problem
            same = [other for other in self.parameters[path] if other.name == read.name]
            if len(same) > 1 and not _has_scope(read.op) and not self._share_a_weight(same):
                return _NO_SCOPES
        return None

    def _share_a_weight(self, biases: list[Read]) -> bool:
        layers = [*filter(None, map(self._layer_of.get, biases))]
        return len(layers) == len(biases) and all(self.are_tied(layers[0], x) for x in layers)

    def _use_problem(self, layer: Layer) -> str | None:
        """Other modules may read the weight as they like: in PEFT too, they get the base's."""
        weight = layer.weight
        for read in self.fused:
            if self._is_copy(read, weight):
                return (
                    f"is also read by {read.op.type} {read.op.name!r}, which may be a call of "
                    "the module. Use the export as it was before any optimiser."
                )
        for read in self.reads_of[weight.tensor]:
            if read is weight or read.name != weight.name:
                continue
            if not read.kind and self._scopes(read.op, []) in ([], [layer.path]):
                return (
                    f"is also read by {read.op.type} {read.op.name!r}, which may be a call of "
                    "the module in a form that arena does not know. Use the plain float export."
                )
            if read.kind == weight.kind and not _has_scope(read.op):
                twins = (other for other in self.of_the_size_of(layer) if other.weight is read)
                if not layer.bias or _owner(next(twins).bias) != layer.path:
                    return _NO_SCOPES
        return None

    def _is_copy(self, read: Read, weight: Read) -> bool:
        if read.tensor is weight.tensor or read.data.shape != weight.data.shape:
            return read.tensor is weight.tensor
        with self._ctx.speculate():
            return are_equal(self._ctx, read.data, weight.data, self._memo)

    def _scopes(self, op: Op, named: list[Path]) -> list[Path]:
        """The path of the module whose call a node is in, if the graph tells."""
        if len(scopes := exporters.dynamo_scopes(op)) > 1:
            return [path_of(scopes[-2])]
        if (scope := exporters.script_scope(op.name)) is None:
            return []
        if self._is_genai:
            return [tuple("self_attn" if part == "attn" else part for part in scope)]
        return self._script.paths(scope, named)

    def _add_layer(self, layer: Layer) -> None:
        weight = layer.weight
        named = [*filter(None, map(_owner, (weight, layer.bias)))]
        paths = self._scopes(weight.op, named) or named[:1]
        if self._is_genai or not weight.name.endswith(".weight"):
            layer.is_turned = weight.is_flipped != (weight.kind == "table")
        self._by_size.setdefault(weight.data.size, []).append(layer)
        if paths and paths[0] not in named and not exporters.dynamo_scopes(weight.op):
            paths = [self._first_call(layer, path) for path in paths]
        for path in filter(None, paths):
            self.modules.setdefault(path, Module([])).calls.append(layer)
            self._alike.setdefault(_first_words(path), {}).setdefault(path, layer)
        layer.path = paths[0] if paths else ()

    def _first_call(self, layer: Layer, path: Path) -> Path:
        """TorchScript names the second call of `fc` as it would a module `fc_1`."""
        for other, first in self._alike.get(_first_words(path), {}).items():
            if other != path and exporters.is_call_of(path, other) and self.are_tied(first, layer):
                return other
        return path

    def _part_attention(self, ops: list[Op]) -> None:
        """The builder joins q, k and v in one matrix, and the attention node has their heads."""
        for op in ops:
            heads = op.attrs.get("num_heads", 0), *[op.attrs.get("kv_num_heads", 0)] * 2
            for scope in self._scopes(op, []) if all(heads) else ():
                if joined := self.modules.get((*scope, "qkv_proj")):
                    start, width = 0, joined.rows.shape[0] // sum(heads)
                    for name, count in zip(("q_proj", "k_proj", "v_proj"), heads, strict=True):
                        span = slice(start, start := start + count * width)
                        self.modules[*scope, name] = Module(joined.calls, span)

    def _parameter_name(self, read: Read) -> Path | None:
        """Which parameter a node means, although the tensor may have an equal one's name."""
        op, name = read.op, path_of(read.name)
        if layer := self._layer_of.get(read):
            return (*layer.path, "bias") if layer.path else name
        roles = _NORM if op.type.endswith("Normalization") else _ROLES.get(op.type, {})
        role, scopes = roles.get(read.index), self._scopes(op, [name[:-1]])
        if not scopes:
            return name
        is_within = name[: len(scopes[0])] == scopes[0]
        is_other_role = roles is _NORM and name[-1] != role and name[-1] in _NORM.values()
        if is_within and not is_other_role and exporters.may_read(op, name):
            return name
        if role and read.name.endswith(tuple(_NORM.values())):
            own = (*scopes[0], role)
            if exporters.may_read(op, own):
                return own
        return name if exporters.may_read(op, name) else None


def lost_its_zero_bias(layer: Layer) -> bool:
    rules = rewrites_of(layer.weight.op)
    return not layer.bias and any(rule.startswith("RemoveOptionalBias") for rule in rules)


def _parameters(read: Read, bias: Read | None = None) -> tuple[str, ...]:
    """Those of a node from dynamo. `arena.torch.export` drops its record, and keeps their names."""
    if not exporters.dynamo_scopes(read.op):
        return ()
    names = (x.name for x in (read, bias) if x)
    return (*(exporters.parameters_of(read.op) or names),)


def _has_bias(layer: Layer) -> bool:
    return bool(layer.bias) or lost_its_zero_bias(layer)


def _layers(reads: list[Read]) -> Iterator[Layer]:
    biases: dict[Op, Read] = {}
    for read in reads:
        op = read.op
        if op.kind in ("Conv", "Gemm") and read.index == 2:
            biases[op] = read
        elif op.kind == "Add" and read.data.ndim == 1:
            product = op.reads[1 - read.index].producer
            if product and product.kind == "MatMul" and _is_bias(read, product):
                biases[product] = read
    return (Layer(read, biases.get(read.op)) for read in reads if read.kind)


def _is_bias(read: Read, product: Op) -> bool:
    add = read.op
    if _has_scope(add) and _has_scope(product):
        scopes = (
            (exporters.dynamo_scopes(op)[:-1], exporters.script_scope(op.name))
            for op in (add, product)
        )
        return next(scopes) == next(scopes) and read.name.endswith("bias")
    return read.name.endswith(".bias")


def _has_scope(op: Op) -> bool:
    return op.name.startswith("/") or len(exporters.dynamo_scopes(op)) > 1


def _owner(read: Read | None) -> Path:
    """The module after which a weight or a bias is named."""
    for suffix in (MERGED, ".weight", ".bias") if read else ():
        if read and read.name.endswith(suffix):
            return path_of(read.name.removesuffix(suffix))
    return ()


def _first_words(path: Path) -> Path:
    return tuple(part.partition("_")[0] for part in path)
