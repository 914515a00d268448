"""Finds a graph's weights among the names in a checkpoint, and the layers that are left over.

A checkpoint is read in one way as a whole: one spelling of the names, under one change of prefix.
Looking each weight up in whatever way finds something could put one layer's in another's place.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from arena._graph.weightless import Manifest, joined

Prefixes = tuple[tuple[str, str], ...]  # The graph's and the checkpoint's. The first fit counts.

_RENAMED = [
    ("weight", "gamma"),
    ("bias", "beta"),
    ("parametrizations.weight.original0", "weight_g"),
    ("parametrizations.weight.original1", "weight_v"),
]
_SHARED_TABLE = re.compile(r"\b(en|de)coder\.embed_tokens\.weight$")
_HEAD = re.compile(r"(^|_)(heads?|classifier|cls|pooler|score|logits|aux)(_|\d|$)|^fc$", re.I)
_NECK = re.compile(r"(^|_)(pre|norm|conv)(_|$)", re.I)  # `pre_logits` and `conv_head` feed a head.


class Match:
    """One way to read a checkpoint.

    Attributes:
        sources: For each weight, the tensors that stand for it, which had better be equal.
        missing: The weights that have none, and need one.
    """

    def __init__(
        self,
        manifest: Manifest,
        keys: Collection[str],
        spelling: Mapping[str, str | None],
        prefixes: Prefixes,
    ) -> None:
        self._manifest, self._keys = manifest, keys
        self._spelling, self._prefixes = spelling, prefixes
        self._ties = {path: tie for tie in manifest.ties for path in tie}
        self.sources = {path: self._sources_of(path) for path in manifest.weights}
        absent = (path for path, found in self.sources.items() if not found)
        self.missing = [path for path in absent if path not in manifest.zeros]

    def key_of(self, path: str) -> str | None:
        """What the checkpoint would call a tensor or a module of the graph."""
        name = self._spelling.get(path, path)
        for ours, theirs in self._prefixes:
            if name is not None and (rest := _below(ours, name)) is not None:
                return joined(theirs, rest)
        return None

    def is_of_a_model_alone(self) -> bool:
        """Whether the checkpoint is that of a model of transformers, and not of a wrapper."""
        return any(model.path == self._prefixes[-1][0] for model in self._manifest.models)

    def extra(self) -> list[str]:
        """The tensors that would take part in the computation, and that the graph lacks."""
        manifest = self._manifest
        used = {key for found in self.sources.values() for key in found}
        paths = (*manifest.weights, *manifest.unused)
        known = used.union(filter(None, map(self.key_of, paths)), self._present(paths))
        modules, running = _modules_of(known), _modules_of(used)
        alike = {_without_digits(module) for module in running}
        layers = {key.rpartition(".")[0] for key in used}
        takes_heads = self._where_heads_go()
        if manifest.models:  # BERT keeps two heads in `cls`.
            takes_heads |= {x for x in running - layers if _HEAD.search(x.rpartition(".")[2])}
        with_head = {x.rpartition(".")[0] for x in running if _HEAD.search(x.rpartition(".")[2])}
        stale = [pattern for model in manifest.models for pattern in model.stale]

        def is_extra(key: str) -> bool:
            parts = key.split(".")
            depth = max(n for n in range(len(parts)) if ".".join(parts[:n]) in modules)
            parent, child = ".".join(parts[:depth]), parts[depth]
            if parent not in running or any(re.search(pattern, key) for pattern in stale):
                return False
            if any(map(str.isdigit, parts[: depth + 1])):
                return True
            is_head = depth + 1 < len(parts) and _HEAD.search(child)  # `cls_token` is no module.
            if is_head and parent in with_head and _NECK.search(child):
                return True
            if parent in takes_heads:
                return False
            return not is_head or _without_digits(joined(parent, child)) in alike

        return [key for key in self._keys if key not in known and is_extra(key)]

    def _where_heads_go(self) -> set[str]:
        """transformers puts them beside the base model, and a pooler right inside it."""
        models = self._manifest.models
        paths = (path for x in models for path in (x.path, joined(x.path, x.base_prefix)))
        places = {key for key in map(self.key_of, paths) if key is not None}
        return places | _modules_of(places) if self.is_of_a_model_alone() else places

    def _sources_of(self, path: str) -> list[str]:
        tied_to, own = self._manifest.tied_to, self._ties.get(path, [path])
        # transformers lets a checkpoint undo a tie, by having both tensors.
        source = tied_to.get(path, path)
        found = self._present((path, *own)) or self._present([source])
        found = found or self._present(x for x in tied_to if tied_to[x] == source)
        # An encoder that is exported alone does not know that its table is tied to the model's.
        if not found and self.is_of_a_model_alone():
            table = _SHARED_TABLE.sub("shared.weight", key := self.key_of(path) or "")
            return [table] if table != key and table in self._keys else []
        return found

    def _present(self, paths: Iterable[str]) -> list[str]:
        keys = (name for key in filter(None, map(self.key_of, paths)) for name in self._names(key))
        return [key for key in dict.fromkeys(keys) if key in self._keys]

    def _names(self, key: str) -> Iterator[str]:
        yield key
        for new, old in _RENAMED:
            if key.endswith(f".{new}") and (self._manifest.models or "." in new):
                yield key.removesuffix(new) + old
            elif key.endswith(f".{old}") and "." in new:
                yield key.removesuffix(old) + new


def matches(manifest: Manifest, keys: Collection[str]) -> list[Match]:
    """The ways to read the checkpoint that leave the fewest weights missing, plainest first."""
    spellings = [manifest.saved_as, {}] if manifest.saved_as else [{}]
    found = [
        Match(manifest, keys, spelling, prefixes)
        for spelling in spellings
        for prefixes in dict.fromkeys(_prefixes(manifest, keys, spelling))
    ]
    fewest = min(len(match.missing) for match in found)
    return [match for match in found if len(match.missing) == fewest]


def _prefixes(
    manifest: Manifest, keys: Collection[str], spelling: Mapping[str, str | None]
) -> Iterator[Prefixes]:
    """Either side may have been inside a wrapper, and a model may be a part of a larger one."""
    roots = [model.path for model in manifest.models]
    for model in manifest.models:
        yield ((model.path, ""),)
        yield (joined(model.path, model.base_prefix), ""), (model.path, "")
    yield (("", ""),)
    inside = (*manifest.weights, *(f"{root}." for root in roots))
    for wrapper in sorted(set.intersection(*(_modules_of([path]) for path in inside))):
        yield ((wrapper, ""),)
    ends = (spelling.get(path, path) for path in (*manifest.weights[:1], *manifest.weights[-1:]))
    for name, root in itertools.product(filter(None, ends), [*roots, ""]):
        if rest := _below(root, name):
            larger = (key.removesuffix(f".{rest}") for key in keys if key.endswith(f".{rest}"))
            yield from (((root, prefix),) for prefix in larger)
    for model in manifest.models:
        yield ((model.path, model.base_prefix),)


def _below(prefix: str, name: str) -> str | None:
    if not prefix or name == prefix or name.startswith(f"{prefix}."):
        return name[len(prefix) :].removeprefix(".")
    return None


def _modules_of(keys: Iterable[str]) -> set[str]:
    return {"", *(key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key))}


def _without_digits(path: str) -> str:
    return re.sub(r"_?\d+$", "", path)
