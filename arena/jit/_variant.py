"""`Variant`: a compiled model, and the sessions over it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, final

from arena._host.files import StrPath
from arena._targets import Configure, Note, target_named
from arena._targets.onnxruntime.ops import library_path

if TYPE_CHECKING:
    from arena.jit._adapters import Slots
    from arena.onnx.report import VariantReport


class Files(Protocol):
    """Where a variant lies. Its files stay for as long as this object lives."""

    @property
    def path(self) -> Path: ...

    @property
    def note(self) -> Note: ...

    def check(self) -> None:
        """Raises `FormatError` if the files are no longer this variant's."""


@final
class Variant:
    """A compiled model. Get one from `Loader.compile`, `Loader.open` or `open_bundle`.

    It holds its files in the store, as does each of its sessions, and outlives its loader.
    A pickled variant opens the same files in the process that loads it.
    """

    def __init__(self, files: Files, *, cached: bool) -> None:
        self._files, self._cached = files, cached

    @property
    def cached(self) -> bool:
        """Whether the store had it already."""
        return self._cached

    @property
    def path(self) -> Path:
        """An ONNX file, or IREE's module. It stays while the variant is held or named."""
        return self._files.path

    @functools.cached_property
    def report(self) -> VariantReport:
        """What was folded and quantised when the variant was built."""
        from arena.onnx.report import VariantReport

        return VariantReport.from_dict(self._files.note["report"])

    def session(
        self, *, providers: Sequence[Any] | None = None, configure: Configure | None = None
    ) -> Any:
        """A session over mapped weights, which it shares with every other in any process.

        `providers` and `configure(options)` mean what they do in onnxruntime. With another provider
        than the CPU, or an option that steers the optimiser, a session optimises the graph itself.
        """
        note = files_of(self).note
        session = target_named(note["target"]).open(self.path, note, providers, configure)
        session._arena_files = self._files
        return session

    def adapter(self, folder: StrPath, scale: float = 1.0) -> Any:
        """An `onnxruntime.RunOptions` that applies a PEFT adapter to the runs that it is passed to.

        Any adapter will do if its modules have slots, and others raise ValueError. It is converted
        once, and then mapped from the store, where it stays at least while the options live.
        """
        return self._slots.take_up(folder, scale)

    def save_adapter(self, folder: StrPath, path: StrPath, scale: float = 1.0) -> None:
        """Write a PEFT adapter as an `.onnx_adapter` file, for onnxruntime in any language."""
        self._slots.write(folder, path, scale)

    @functools.cached_property
    def _slots(self) -> Slots:
        from arena.jit._adapters import Slots

        files = self._files
        return Slots(files.path, files.note, getattr(files, "entries", None), files.check)

    def __getstate__(self) -> dict[str, Any]:
        return {"_files": self._files, "_cached": self._cached}

    def __repr__(self) -> str:
        return f"<Variant {str(self.path)!r}>"


def files_of(variant: Variant) -> Files:
    variant._files.check()
    return variant._files


def ops_library() -> str:
    """The path of arena's operator library, for `register_custom_ops_library` in any language."""
    return str(library_path())
