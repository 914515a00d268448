"""`Variant`: a compiled model, and the sessions over it."""

from __future__ import annotations

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, final

import arena
from arena._host import c_heap
from arena.jit._request import Request
from arena.store.entries import Entry, Hold

if TYPE_CHECKING:
    import onnxruntime

Configure: TypeAlias = "Callable[[onnxruntime.SessionOptions], object] | None"

_CPU = "CPUExecutionProvider"


class Backing(Protocol):
    """Where a variant's graph and weights are."""

    cached: bool

    @property
    def path(self) -> Path: ...

    def session(
        self, providers: Sequence[Any], configure: Configure
    ) -> onnxruntime.InferenceSession: ...


@final
class Variant:
    """A compiled model. Get one from `Loader.compile`.

    It holds its files in the store, as does each of its sessions, and outlives its loader.
    """

    def __init__(self, backing: Backing) -> None:
        self._backing = backing

    @property
    def cached(self) -> bool:
        """Whether the store had it already."""
        return self._backing.cached

    @property
    def path(self) -> Path:
        """An ONNX file, optimised for this CPU. It is there while the variant is held or named."""
        return self._backing.path

    def session(
        self, *, providers: Sequence[Any] = (_CPU,), configure: Configure = None
    ) -> onnxruntime.InferenceSession:
        """A session over mapped weights, which it shares with every other in any process.

        `configure(options)` may set any option first. Another provider than the CPU gets a graph
        without the CPU's optimisations, which is compiled from the model's files on first use.
        """
        return self._backing.session(providers, configure)

    def __repr__(self) -> str:
        return f"<Variant {self._backing!r}>"


class Stored:
    """In the store. `portable()` compiles its twin for other providers."""

    def __init__(self, entry: Entry, hold: Hold, portable: Callable[[], Backing] | None) -> None:
        self.cached, self.path = entry.cached, entry.path
        self._hold = hold
        self._portable = portable and functools.cache(portable)

    def session(
        self, providers: Sequence[Any], configure: Configure
    ) -> onnxruntime.InferenceSession:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if self._portable:
            if {each if isinstance(each, str) else each[0] for each in providers or ()} - {_CPU}:
                return self._portable().session(providers, configure)
            # The graph is optimised already.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if configure:
            configure(options)
        session = onnxruntime.InferenceSession(self.path, options, providers=providers or [_CPU])
        session._arena_hold = self._hold
        c_heap.trim()  # onnxruntime packed each weight once more, to find it by its hash.
        return session

    def __repr__(self) -> str:
        return repr(str(self.path))


class InMemory:
    """Where the store cannot take a variant: a model in a context of its own."""

    cached = False

    def __init__(self, request: Request) -> None:
        options, policy = request.options, request.policy
        self._model = model = arena.onnx.load(arena.Context(), request.path)
        if options.adapter:
            arena.onnx.merge_adapter(model, options.adapter)
        arena.onnx.specialize(
            model, dims=options.dims, shapes=options.shapes, values=options.values, policy=policy
        )
        if options.bits:
            arena.onnx.quantize(model, options.bits)

    @functools.cached_property
    def path(self) -> Path:
        """Written only on demand, to a temporary folder that goes with the variant."""
        folder = tempfile.mkdtemp(prefix="arena-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        path = Path(folder, "model.onnx")
        arena.onnx.save(self._model, path, external_data=True)
        return path

    def session(
        self, providers: Sequence[Any], configure: Configure
    ) -> onnxruntime.InferenceSession:
        return arena.onnx.session(self._model, providers=providers, configure=configure)

    def __repr__(self) -> str:
        return "in memory"
