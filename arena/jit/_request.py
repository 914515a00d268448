"""One variant of one model: all that decides its bytes, as a key whose parts have names."""

from __future__ import annotations

import dataclasses
import functools
from importlib.metadata import version
from pathlib import Path

from arena import Context, FoldPolicy, FormatError
from arena._targets import Target
from arena.onnx.options import Options
from arena.store.entries import Entries, Entry, Hold

MODEL = "the model's file"

_PACKAGES = {"arena": "tensor-arena", "onnx": "onnx", "NumPy": "numpy", "ml_dtypes": "ml_dtypes"}


class SourceChanged(FormatError):
    """A file of the request was rewritten or replaced while it was compiled."""


@dataclasses.dataclass(frozen=True)
class Key:
    """Each part is text under a name that a person can read, so that a miss can explain itself."""

    files: dict[str, str]
    """The digest of each file."""
    options: dict[str, str]
    machine: dict[str, str]
    """Versions, and the target's own parts."""

    @property
    def parts(self) -> dict[str, str]:
        return self.files | self.options | self.machine

    def digest(self, purpose: str, without: tuple[str, ...] = ()) -> bytes:
        parts = (part for part in sorted(self.parts.items()) if part[0] not in without)
        return Entries.digest(purpose, *(text for part in parts for text in part))


@dataclasses.dataclass(frozen=True)
class Request:
    path: Path
    options: Options
    policy: FoldPolicy
    target_name: str
    target: Target

    def list_data_files(self, ctx: Context, entries: Entries, hold: Hold) -> Entry:
        """An entry whose note has the digest of the model's file, and the files that it names.

        With it, a hit need not read the graph.
        """
        digest = entries.file_digest(self.path)
        with entries.claim(entries.digest("data files", digest), hold) as claim:
            if not claim.found:
                from arena.onnx.pipeline import data_files

                names = data_files(ctx, self.path)
                if entries.file_digest(self.path) != digest:
                    raise self._changed()
                claim.publish({"digest": digest.hex(), "names": names})
        return claim.entry

    def key(self, entries: Entries, listing: Entry) -> Key:
        """Reads only the files that the store does not know as they are now."""
        files = {MODEL: listing.note["digest"]} | self._other_files(entries, listing)
        options = self.options.described() | _described(self.policy)
        machine = _versions() | {"target": self.target_name} | self.target.key()
        return Key(files, options, machine)

    def check_unchanged(self, entries: Entries, listing: Entry, key: Key) -> None:
        """The key is taken before the files are read, so it must still hold afterwards."""
        model = {MODEL: entries.file_digest(self.path).hex()}
        if model | self._other_files(entries, listing) != key.files:
            raise self._changed()

    def with_open_shapes(self) -> Request:
        options = dataclasses.replace(self.options, dims={}, shapes={})
        return dataclasses.replace(self, options=options)

    def _other_files(self, entries: Entries, listing: Entry) -> dict[str, str]:
        data = {f"the data file {name}": self.path.parent / name for name in listing.note["names"]}
        files = data | self.options.files()
        return {name: entries.file_digest(path).hex() for name, path in files.items()}

    def _changed(self) -> SourceChanged:
        return SourceChanged(
            f"{self.path}, or a file that goes with it, changed after the compilation began: "
            "compile it again"
        )


def _described(policy: FoldPolicy) -> dict[str, str]:
    if policy == FoldPolicy():
        return {}
    skip, force = sorted(policy.skip), sorted(policy.force)
    return {"policy": f"allowance={policy.allowance}, work={policy.work}, {skip=}, {force=}"}


@functools.cache
def _versions() -> dict[str, str]:
    return {f"{name}'s version": version(package) for name, package in _PACKAGES.items()}
