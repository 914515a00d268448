"""Matches what an adapter needs with what a graph has, for merging and for slots alike."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import NoReturn

from arena._graph.data import Memo
from arena._graph.program import Program
from arena.onnx.adapters.exporters import Path, path_of
from arena.onnx.adapters.modules import Layer, Module, Modules, lost_its_zero_bias
from arena.onnx.adapters.peft import Need, halves
from arena.onnx.adapters.reads import Read
from arena.onnx.options import some_of

_OTHER_MODEL = "The adapter may be for another model."


@dataclasses.dataclass
class Saved:
    """Where a saved tensor goes."""

    layers: list[Layer] = dataclasses.field(default_factory=list)  # It is their weight.
    tied: list[Layer] = dataclasses.field(default_factory=list)  # Theirs, unless one is saved.
    reads: list[Read] = dataclasses.field(default_factory=list)  # Any other use of it.
    unbiased: list[Layer] = dataclasses.field(default_factory=list)  # It is the bias they lack.


class Placement:
    """Raises ValueError for a need that has no sure place in the program.

    `root` is the path, in the adapted model, of the module that was exported.
    """

    def __init__(self, program: Program, needs: list[Need], root: str | None, memo: Memo) -> None:
        if program.is_for_training:
            raise ValueError("the model is made for training, which updates its weights itself")
        self.graph = Modules(program, memo)
        if self.graph.is_halved:
            needs = [half for need in needs for half in halves(need)]
        self._is_rooted, self.root = root is not None, path_of((root or "").strip("."))
        self._wrapper = _common_start(layer.path for layer in self.graph.layers if layer.path)
        self._modules = [_module_of(need) for need in needs]
        self._ending: dict[Path, list[Path]] = {}
        for path in {*self.graph.modules, *(name[:-1] for name in self.graph.parameters)}:
            for start in range(len(path) + 1):
                self._ending.setdefault(path[start:], []).append(path[:start])
        self._prefix = self._find_prefix(self._modules)
        self.beside_root = self._find_beside_root()
        self.branches = {module[: len(self.root)] for module in self._modules}

        self.deltas: dict[Need, Module] = {}
        self.saved: dict[Need, Saved] = {}
        self.unused: list[Need] = []  # Under the root, and sure to have no part in the graph.
        self.unplaced: list[Need] = []  # Saved, and perhaps another name of one that is placed.
        for need in needs:
            if place := self._in_graph(path_of(need.name)):
                (self._place_saved if need.is_saved else self._place_delta)(need, place)
        self._check_shared_blocks()
        self.shared_tables = self._find_shared_tables()
        self.unclaimed = self._find_unclaimed()
        for need in (need for need in needs if not self._in_graph(path_of(need.name))):
            if need.kind == "parameter" and need.shape in self.shared_tables:
                raise ValueError(
                    f"the saved table {need.name!r} lies outside the root, and may be tied to one "
                    "within. Export the whole model, or load that table into it before the export "
                    "and save the adapter with save_embedding_layers=False."
                )
            if layer := next(filter(need.may_be_for, self.unclaimed), None):
                raise ValueError(
                    f"{need.name!r} lies outside the root, and may be the model's {layer.name!r}. "
                    "Export it under the name that it has in the adapted model."
                )
        shapes = {need.shape for need in self.saved}
        for need in self.unplaced:
            if need.shape not in shapes:
                self._refuse_missing(need)

    def bias_of(self, module: Module) -> Saved | None:
        """Where a trained bias of the module would go, if it has a sure place."""
        path = (*module.calls[0].path, "bias")
        reads = self.graph.parameters.get(path)
        if module.span or not reads or self.graph.parameter_problem(path):
            return None
        return Saved(reads=[*{*reads, *filter(None, (call.bias for call in module.calls))}])

    def _in_graph(self, path: Path) -> Path | None:
        """The graph's path for one of the adapted model, unless that was not exported."""
        if _starts(path, self.root):
            return self._prefix + path[len(self.root) :]
        for length in len(path), len(path) - 1:
            if found := self.beside_root.get(path[:length]):
                return found + path[length:]
        return None

    def _find_prefix(self, modules: list[Path]) -> Path:
        """Where the root lies in the graph.

        That two paths end alike proves nothing. So a prefix must be one that all layers share, as
        a wrapper's name is, unless the caller has said that the graph holds the root.
        """
        root = self.root
        inside = {module[len(root) :] for module in modules if _starts(module, root)}
        if not inside:
            raise ValueError(
                f"no module lies under the root {'.'.join(root)!r}: the adapter has "
                f"{some_of(map('.'.join, modules))}. If that is meant, use the model without it."
            )
        votes = collections.Counter(p for module in inside for p in self._ending.get(module, ()))
        for prefix in [*votes]:
            if not (self._is_rooted or _starts(self._wrapper, prefix)):
                del votes[prefix]
        most = max(votes.values(), default=0)
        best = sorted((prefix for prefix in votes if votes[prefix] == most), key=len)
        sure = [p for p in best if _starts(self._wrapper, p) or (root and p[-len(root) :] == root)]
        if len(best) > 1 and not sure:
            raise ValueError(f"it fits several parts of the model: {some_of(map('.'.join, best))}")
        prefix = (sure or best or [()])[0]
        sibling = (*root[:-1], *prefix[-1:])
        if root and prefix and sibling != root and any(_starts(m, sibling) for m in modules):
            raise ValueError(
                f"the root is {'.'.join(root)!r}, and the model's names say {'.'.join(sibling)!r}"
            )
        return prefix

    def _find_beside_root(self) -> dict[Path, Path]:
        """The graph's other modules, such as the output layer behind a decoder."""
        root, prefix = self.root, self._prefix
        if not root:
            return {}
        outer = prefix[: -len(root)] if prefix[-len(root) :] == root else self._wrapper
        paths = (path for path in self._ending.get((), ()) if _starts(path, outer))
        return {p[len(outer) :]: p for p in paths if p != outer and not _starts(p, prefix)}

    def _check_shared_blocks(self) -> None:
        """PEFT saves a shared block's tensors under its first path, and applies them under all."""
        changed = {layer: need for need, module in self.deltas.items() for layer in module.calls}
        for need, saved in self.saved.items():
            changed |= dict.fromkeys((*saved.layers, *saved.tied), need)
        paths = {layer.path for layer in changed}
        for layer, need in changed.items():
            if others := {*self.graph.aliases(layer)} - paths:
                raise ValueError(
                    f"{need.name!r} may be the same module as {some_of(map('.'.join, others))}, or "
                    "only be tied to it. torch.onnx.export shows which, with dynamo=False."
                )

    def _find_shared_tables(self) -> set[tuple[int, ...]]:
        """The shapes of the tables to which one outside the root may be tied, as in T5."""
        served = {layer for saved in self.saved.values() for layer in (*saved.layers, *saved.tied)}
        tables = (x for x in self.graph.layers if x.weight.kind == "table" and x not in served)
        return {table.weight.rows.shape[::-1] for table in tables if self.root}

    def _find_unclaimed(self) -> list[Need]:
        """The layers beside the root whose names the adapter does not confirm."""
        claimed = {*map(self._in_graph, self._modules)}
        paths = (path for path in self.beside_root.values() if path not in claimed)
        layers = {path: self.graph.modules[path] for path in paths if path in self.graph.modules}
        return sorted(
            Need(module.calls[0].weight.kind or "linear", ".".join(path), module.rows.shape)
            for path, module in layers.items()
        )

    def _place_delta(self, need: Need, path: Path) -> None:
        module = self.graph.modules.get(path)
        calls = [c for c in module.calls if need.kind in (c.weight.kind, "shift")] if module else []
        if not (module and calls):
            if module or not self._is_unused(path):
                self._refuse_missing(need)
            self.unused.append(need)
            return
        module = module._replace(calls=calls)
        weight = calls[0].weight
        if problem := self.graph.module_problem(module):
            raise ValueError(f"the weight {weight.name!r} of {need.name!r} {problem}")
        outputs, inputs, *window = module.rows.shape
        shape = (outputs, inputs * weight.op.attrs.get("group", 1), *window)
        if shape[: len(need.shape)] != need.shape or (need.kind != "shift" and shape != need.shape):
            raise ValueError(
                f"{need.name!r} has a delta of {[*need.shape]}, and its weight {weight.name!r} is "
                f"{[*shape]}. {_OTHER_MODEL}"
            )
        self.deltas[need] = module

    def _is_unused(self, path: Path) -> bool:
        """A decoder that is given its cache never calls the key layer of its cross-attention."""
        modules = self.graph.modules
        parent, leaf = path[:-1], path[-1:]
        has_siblings = any(other[:-1] == parent for other in modules)
        is_known = leaf in self._ending and not "".join(leaf).isdigit()
        if not (self.root and parent and has_siblings and is_known):
            return False
        has_children = any(_starts(other[:-1], path) for other in modules)
        if self.graph.is_quantized or self.graph.fused or has_children:
            return False
        layers = self.graph.layers
        return self.graph.folds.spares((*path, "weight")) and all(x.path for x in layers)

    def _place_saved(self, need: Need, path: Path) -> None:
        saved = Saved(reads=[*self.graph.parameters.get(path, ())])
        if saved.reads and (problem := self.graph.parameter_problem(path)):
            raise ValueError(f"{need.name!r} {problem}")
        module = self.graph.modules.get(path[:-1])
        if module and module.span:
            raise ValueError(f"{need.name!r} is joined with other tensors. Use a torch export.")
        if module and path[-1] == "weight":
            self._place_saved_weight(need, path, module, saved)
        elif module and path[-1] == "bias":
            biases = (call.bias for call in module.calls if saved.reads)
            saved.reads = [*dict.fromkeys((*saved.reads, *filter(None, biases)))]
            if not self.graph.module_problem(module):
                saved.unbiased = [*filter(lost_its_zero_bias, module.calls)]
        shapes = [read.data.shape for read in saved.reads]
        shapes += (layer.weight.rows.shape[:1] for layer in saved.unbiased)
        shapes += (x.weight.data.shape[:: -1 if x.is_turned else 1] for x in saved.layers)
        if other := next((shape for shape in shapes if shape != need.shape), None):
            raise ValueError(
                f"the saved tensor {need.name!r} is {[*need.shape]}, and the model's {[*other]}. "
                "Export the model with the vocabulary and the labels that it was trained with."
            )
        if shapes:
            self.saved[need] = saved
        elif self._is_unused(path[:-1]):
            self.unused.append(need)
        else:
            self.unplaced.append(need)

    def _place_saved_weight(self, need: Need, path: Path, module: Module, saved: Saved) -> None:
        first = module.calls[0]
        if problem := self.graph.module_problem(module):
            raise ValueError(f"{need.name!r} {problem}")
        saved.layers = module.calls
        for layer in self.graph.of_the_size_of(first):
            # A module around this one that multiplies by `self.fc.weight` gets even a copy.
            may_share = need.kind == "parameter" or _starts(path[:-2], layer.path)
            if layer not in module.calls and may_share and self.graph.are_tied(first, layer):
                saved.tied.append(layer)

    def _refuse_missing(self, need: Need) -> NoReturn:
        if self.graph.is_quantized:
            raise ValueError(
                f"{need.name!r} has no float weight: the model is already quantised. "
                "Give the adapter to the float model, and quantise after that."
            )
        module = _module_of(need)
        roots = [*filter(None, map(self._root_that_fits, self._modules))]
        if roots and not self._is_rooted:
            hint = (
                "If the model is a part of the adapted one, name that part as the root "
                f"(`adapter_root`). By their ends, the paths would fit {some_of(roots)}."
            )
        elif module in self._ending and not self._is_rooted:
            hint = 'If the adapted model is only a part of it, say so with the root "".'
        else:
            hint = (
                f"{_OTHER_MODEL} Or the export has left out a module that none of its outputs "
                "needs, or an optimiser has folded it away: use the export from before that."
            )
        raise ValueError(
            f"{need.name!r} has no weight in the model, whose modules are "
            f"{some_of(map('.'.join, self.graph.modules))}. {hint}"
        )

    def _root_that_fits(self, module: Path) -> str | None:
        for length in range(1, len(module)):
            if any(_starts(self._wrapper, p) for p in self._ending.get(module[length:], ())):
                return None if module[length - 1].isdigit() else ".".join(module[:length])
        return None


def _module_of(need: Need) -> Path:
    return path_of(need.name)[: -1 if need.is_saved else None]


def _starts(path: Path, start: Path) -> bool:
    return path[: len(start)] == start


def _common_start(paths: Iterable[Path]) -> Path:
    columns = zip(*(path[:-1] for path in paths), strict=False)
    return tuple(c[0] for c in itertools.takewhile(lambda column: len({*column}) == 1, columns))
