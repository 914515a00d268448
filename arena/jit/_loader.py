"""`Loader`: compiles variants into a store, and carries on where the store fails."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from arena import BudgetExceededError, Context, FoldPolicy, FormatError
from arena._host.arguments import as_policy
from arena._host.files import Progress, StrPath
from arena.jit._compilation import Compilation
from arena.jit._meter import Meter
from arena.jit._request import Request
from arena.jit._variant import Backing, InMemory, Stored, Variant
from arena.onnx.options import Options
from arena.store import Store
from arena.store.entries import ForeignFolder, entries_of

_DEFAULT_LIMIT = "8GiB"
_STORE_ERRORS = (OSError, BudgetExceededError, FormatError)


class NotStored(RuntimeWarning):
    """The store could not take a variant."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return (
            f"{self.path} runs from this process's memory, and will be compiled again next time, "
            f"since the store could not take it: {self.cause}"
        )


class Loader:
    """Compiles variants of ONNX models. Threads may share a loader, and processes its store.

    `store` is a `Store`, a folder, or None for the user's cache folder with a limit of 8 GiB.
    `budget` caps the memory in which weights are computed, in bytes or as text such as "128MiB".

    Attributes:
        store: Where the variants are. None if its folder could not be opened.
        context: Where weights are computed. A compilation leaves nothing in it.
    """

    store: Store | None
    context: Context

    def __init__(
        self, store: Store | StrPath | None = None, *, budget: int | str | None = None
    ) -> None:
        self._failure: Exception | None = None
        try:
            self.store = _open(store)
        except _STORE_ERRORS as error:
            # A folder that the caller named and that holds something else is the caller's slip.
            if store is not None and isinstance(error, ForeignFolder):
                raise
            self.store, self._failure = None, error
        self._budget = budget
        self.context = self._new_context()

    def compile(
        self,
        path: StrPath,
        *,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Iterable[int]] | None = None,
        values: Mapping[str, ArrayLike] | None = None,
        adapter: StrPath | None = None,
        bits: int | None = None,
        policy: FoldPolicy | None = None,
        name: str | None = None,
        progress: Progress | None = None,
    ) -> Variant:
        """The variant of the model at `path`, from the store if it is there.

        The options are those of `arena.onnx.merge_adapter`, `specialize` and `quantize`, which are
        applied in that order. `name` makes the variant a root of the store.

        Only the weights that the store lacks are computed, one at a time. A hit reads no weight and
        no graph. If the store cannot take the variant, it is kept in memory, with a warning, unless
        `name` was given.
        """
        policy = as_policy(policy)
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        # Absolute, since another provider's graph may be compiled after a change of directory.
        adapter = None if adapter is None else _absolute(adapter)
        options = Options.of(adapter=adapter, dims=dims, shapes=shapes, values=values, bits=bits)
        request = Request(_absolute(path), options, policy)
        meter = Meter(progress)
        variant = Variant(self._compile(request, self.context, name, meter))
        meter.finish()
        return variant

    def close(self) -> None:
        """Close the context. Variants and their sessions keep working."""
        self.context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _compile(
        self, request: Request, ctx: Context, name: str | None, progress: Meter
    ) -> Backing:
        with ctx.speculate():  # Frees what this compilation made, and nothing of another thread's.
            try:
                return self._into_store(request, ctx, name, progress)
            except _STORE_ERRORS as error:
                if name is not None or error is progress.raised:
                    raise
                cause = str(error)
        in_memory = InMemory(request)  # If the fault is the model's, this raises it again.
        warnings.warn(NotStored(request.path, cause), stacklevel=3)
        return in_memory

    def _into_store(
        self, request: Request, ctx: Context, name: str | None, progress: Meter
    ) -> Stored:
        if self._failure:
            raise self._failure.with_traceback(None)
        assert self.store is not None
        entries = entries_of(self.store)
        with ExitStack() as on_failure:
            hold = on_failure.enter_context(entries.hold())
            entry = Compilation(request, ctx, entries, hold, progress).run()
            if name is not None:
                entries.set_name(name, entry)
            on_failure.pop_all()

        def portable() -> Backing:
            request.check_unchanged(entries, **entry.note)
            twin = dataclasses.replace(request, is_portable=True)
            with self._new_context() as fresh:  # The loader may be closed by now.
                return self._compile(twin, fresh, None, Meter(None))

        return Stored(entry, hold, None if request.is_portable else portable)

    def _new_context(self) -> Context:
        folder = self.store.folder if self.store and self._budget is not None else None
        return Context(self._budget, folder if folder and os.access(folder, os.W_OK) else None)


def _open(store: Store | StrPath | None) -> Store:
    if store is None:
        from platformdirs import user_cache_path

        return Store(user_cache_path("tensor-arena") / "store", _DEFAULT_LIMIT)
    return store if isinstance(store, Store) else Store(store)


def _absolute(path: StrPath) -> Path:
    return Path(os.fsdecode(path)).expanduser().absolute()
