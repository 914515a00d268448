"""The traces of torch's modules in an exported graph.

Dynamo notes on each node the path of the module that was being called. TorchScript spells it in
the node's name, less the containers that are never called, and with `_1` behind a later call.
onnxruntime-genai's builder names nodes as TorchScript does, in words of its own.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping

from arena._graph.ir import Op, Value

Path = tuple[str, ...]

_DEEPEST = 64
_SCOPES, _FX_NODE = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.fx_node"
_QUOTED = re.compile(r"'([^']*)'")


def path_of(name: str) -> Path:
    return tuple(name.split(".")[-_DEEPEST:]) if name else ()


def dynamo_scopes(op: Op) -> list[str]:
    """The modules that a node lies in, from the outermost, and then torch's name for the node."""
    return _QUOTED.findall(op.metadata.get(_SCOPES, ""))


def script_scope(name: str) -> Path | None:
    """From a name such as `/layer1/layer1.0/conv/Conv`, where each item repeats its list's name."""
    if not name.startswith("/"):
        return None
    scopes = name.split("/")[1:-1]
    pairs = itertools.zip_longest(scopes, scopes[1:], fillvalue="")
    return path_of(".".join(outer for outer, inner in pairs if not _holds(outer, inner)))


def _holds(outer: str, inner: str) -> bool:
    return "." in inner and inner.startswith((f"{outer}.", f"{first_call(outer)}."))


def first_call(part: str) -> str:
    stem, _, number = part.rpartition("_")
    return stem if stem and number.isdigit() else part


def is_call_of(scope: Path, module: Path) -> bool:
    """Whether TorchScript may have named the first or a later call of `module` so."""
    pairs = zip(scope, module, strict=False)
    return len(scope) == len(module) and all(own in (part, first_call(part)) for part, own in pairs)


def parameters_of(op: Op) -> list[str]:
    """Those in dynamo's record of a node. Tied ones have one name there, and equal ones do not."""
    return re.findall(r"%[pb]_(\w+)", op.metadata.get(_FX_NODE, ""))


def may_read(op: Op, parameter: Path) -> bool:
    """False if dynamo's record of a node names parameters, and this one is not among them."""
    named = parameters_of(op)
    return not named or re.sub(r"\W", "_", "_".join(parameter)).lower() in map(str.lower, named)


def notes_on(value: Value) -> Mapping[str, str]:
    """The metadata of a value, be its origin a message or an object of onnx_ir."""
    origin = value.declared and value.declared.origin
    entries = getattr(origin, "metadata_props", None) or {}
    return entries if isinstance(entries, Mapping) else {e.key: e.value for e in entries}


def folded_from(value: Value) -> list[str]:
    """The tensors from which onnxscript's optimiser, which dynamo runs, computed a constant."""
    return _QUOTED.findall(notes_on(value).get("pkg.onnxscript.optimizer.folded_from", ""))


class ScriptScopes:
    """Restores what TorchScript's scopes lack, from the full names of the parameters in them."""

    def __init__(self, named: Iterable[tuple[Path, Path]]) -> None:
        self._paths: dict[Path, Path] = {}
        for scope, module in named:
            for length, end in enumerate(_aligned(scope, module), 1):
                self._paths.setdefault(scope[:length], module[:end])
        lost = {path[:-1] for scope, path in self._paths.items() if len(scope) == 1}
        self._lost = lost.pop() if len(lost) == 1 else ()

    def paths(self, scope: Path, named: Iterable[Path]) -> list[Path]:
        """The module of a node that reads parameters of the `named` modules.

        There are two answers where the start that all known scopes lack may or may not be its own,
        and where a scope `model` may be either part of `model.model`, as in a wrapped OPT.
        """
        if fitting := [module for module in named if _aligned(scope, module)]:
            return [max(fitting, key=lambda module: len("".join(module)))]  # `fc_1` before `fc`.
        for length in range(len(scope), 0, -1):
            if known := self._paths.get(scope[:length]):
                is_unsure = known[-2:-1] == known[-1:] != scope[:length][-2:-1]
                return [start + scope[length:] for start in (known, known[:-1])[: 1 + is_unsure]]
        return [self._lost + scope, scope] if scope and self._lost else [scope]


def _aligned(scope: Path, module: Path) -> list[int]:
    """Where in `module` each part of `scope` ends, or nothing if it is no call of that module."""
    if not (scope and is_call_of(scope[-1:], module[-1:])):
        return []
    ends, end = [], len(module)
    for part in reversed(scope):
        while end and module[end - 1] not in (part, first_call(part)):
            end -= 1
        if not end:
            return []
        ends.append(end)
        end -= 1
    return ends[::-1]
