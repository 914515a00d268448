"""`Loader`: compiles variants into a store, and carries on where the store fails."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from arena import BudgetExceededError, Context, FoldPolicy, FormatError
from arena._host.arguments import as_policy
from arena._host.files import Progress, StrPath
from arena._host.hub import locate_model
from arena._targets import target_named
from arena._targets.progress import Meter
from arena.jit._compilation import Compilation
from arena.jit._request import Request
from arena.jit._stored import InStore
from arena.jit._variant import Variant
from arena.onnx.options import Options
from arena.onnx.quantization import SamplesLike
from arena.store import Store
from arena.store.entries import Entries, ForeignFolder, entries_of, open_cache, temporary_entries

_STORE_ERRORS = (OSError, BudgetExceededError, FormatError)


class NotStoredWarning(RuntimeWarning):
    """The store could not take a variant, which lies in a temporary folder instead."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return (
            f"{self.path} runs from a temporary folder, and will be compiled again next time, "
            f"since the store could not take it: {self.cause}"
        )


class Loader:
    """Compiles variants of ONNX models. Threads may share a loader, and processes its store.

    `store` is a `Store`, a folder, or None for the user's cache folder. In a folder, what nothing
    keeps makes way once there are 8 GiB, or the disk runs low. `budget` caps the memory in which
    weights are computed, in bytes or as text such as "128MiB".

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
            where = default_folder() if store is None else store
            self.store = where if isinstance(where, Store) else open_cache(where)
        except _STORE_ERRORS as error:
            # A folder that the caller named and that holds something else is the caller's slip.
            if store is not None and isinstance(error, ForeignFolder):
                raise
            self.store, self._failure = None, error
        folder = self.store.folder if self.store and budget is not None else None
        self.context = Context(budget, folder if folder and os.access(folder, os.W_OK) else None)
        self._target = functools.cache(target_named)  # One may keep a compiler between calls.
        self._temporary = weakref.WeakSet[Entries]()

    def compile(
        self,
        path: StrPath,
        *,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Iterable[int]] | None = None,
        values: Mapping[str, ArrayLike] | None = None,
        weights: StrPath | None = None,
        adapter: StrPath | None = None,
        adapters: Iterable[StrPath] = (),
        adapter_root: str | None = None,
        bits: int | None = None,
        skip: Iterable[str] = (),
        samples: SamplesLike | None = None,
        tolerance: float | None = None,
        policy: FoldPolicy | None = None,
        target: str = "onnxruntime",
        kernels: str | None = None,
        name: str | None = None,
        progress: Progress | None = None,
    ) -> Variant:
        """The variant of the model at `path`, from the store if it is there.

        The options are those of `arena.onnx.merge_adapter`, `specialize` and `quantize`, which are
        applied in that order. `target` is "onnxruntime" or "iree". Under the first, `kernels` says
        who multiplies by the matrices: "arena" or "onnxruntime". `name` keeps the variant in the
        store, for `open`. `adapters` leaves a slot at each module that they touch, for
        `Variant.adapter`.

        `weights` is the checkpoint for a graph from `arena.torch.export`, as in `arena.onnx.bind`.

        Only the weights that the store lacks are computed, one at a time. A hit reads no weight and
        no graph. If the store cannot take the variant, it goes to a temporary folder, with a
        warning, unless `name` was given.
        """
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        options = Options.of(
            weights=weights,
            adapter=adapter,
            adapters=adapters,
            adapter_root=adapter_root,
            dims=dims,
            shapes=shapes,
            values=values,
            bits=bits,
            skip=skip,
            samples=samples,
            tolerance=tolerance,
        )
        source = locate_model(path)
        source = source._replace(path=source.path.absolute())
        request = Request(source, options, as_policy(policy), target, self._target(target, kernels))
        meter = Meter(progress)
        try:
            return self._compile(request, self._entries(), name, meter)
        except _STORE_ERRORS as error:
            is_the_models = isinstance(error, FormatError) and error is not self._failure
            if name is not None or is_the_models or error is meter.raised:
                raise
            warning = NotStoredWarning(source.path, str(error))
        # If the fault is the model's, this raises it again.
        variant = self._compile(request, self._temporary_entries(), None, meter)
        warnings.warn(warning, stacklevel=2)
        return variant

    def open(self, name: str) -> Variant:
        """The variant that was compiled under `name`. Raises KeyError if there is none.

        It needs no source and no write access, and reads no weight.
        """
        entries = self._entries()
        hold = entries.hold()
        return Variant(InStore(entries, entries.open_name(name, hold), hold), cached=True)

    def close(self) -> None:
        """Close the context. Variants and their sessions keep working."""
        self.context.close()
        self._target.cache_clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _compile(
        self, request: Request, entries: Entries, name: str | None, meter: Meter
    ) -> Variant:
        # The speculation frees what this compilation made, and nothing of another thread's.
        with self.context.speculate(), ExitStack() as on_failure:
            hold = on_failure.enter_context(entries.hold())
            compilation = Compilation(self.context, entries, entries.recipe_keys(), hold, meter)
            entry = compilation.run(request)
            if name is not None:
                entries.set_name(name, entry)
            meter.finish()
            on_failure.pop_all()
        return Variant(InStore(entries, entry, hold), cached=entry.cached)

    def _entries(self) -> Entries:
        if self.store is None:
            assert self._failure is not None
            raise self._failure.with_traceback(None)
        return entries_of(self.store)

    def _temporary_entries(self) -> Entries:
        """The variants that the store could not take still share their weights."""
        entries = next(iter(self._temporary), None) or temporary_entries()
        self._temporary.add(entries)
        return entries


def default_folder() -> Path:
    """The store of `Loader()`, in the user's cache folder."""
    from platformdirs import user_cache_path

    return user_cache_path("tensor-arena") / "store"
