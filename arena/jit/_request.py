"""One variant of one model: all that decides its bytes, as a key whose parts have names."""

from __future__ import annotations

import dataclasses
import functools
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import arena
from arena import Context, FoldPolicy
from arena._host.hub import Located
from arena._targets import Target
from arena.onnx.options import Options
from arena.store.entries import Entries, Entry, Hold, RecipeKeys

MODEL = "the model's file"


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
    source: Located
    options: Options
    policy: FoldPolicy
    target_name: str
    target: Target

    @property
    def path(self) -> Path:
        return self.source.path

    def list_data_files(self, ctx: Context, keys: RecipeKeys, hold: Hold) -> Entry:
        """An entry whose note lists the files that the model names, so a hit reads no graph."""
        with keys.claim(Entries.digest("data files", keys.file_digest(self.path)), hold) as claim:
            if not claim.found:
                from arena.onnx.pipeline import data_files

                claim.publish(data_files(ctx, self.source))
        for name in claim.entry.note:
            self.source.fetch_beside(name)
        return claim.entry

    def key(self, keys: RecipeKeys, data_files: list[str]) -> Key:
        """Reads only the files that the store does not know as they are now."""
        data = {f"the data file {name}": self.path.parent / name for name in data_files}
        paths = {MODEL: self.path} | data | self.options.files()
        files = {name: keys.file_digest(path).hex() for name, path in paths.items()}
        options = self.options.described() | _described(self.policy)
        return Key(files, options, _versions() | {"target": self.target_name} | self.target.key())

    def with_open_shapes(self) -> Request:
        options = dataclasses.replace(self.options, dims={}, shapes={})
        return dataclasses.replace(self, options=options)


def _described(policy: FoldPolicy) -> dict[str, str]:
    if policy == FoldPolicy():
        return {}
    skip, force = sorted(policy.skip), sorted(policy.force)
    return {"policy": f"allowance={policy.allowance}, work={policy.work}, {skip=}, {force=}"}


@functools.cache
def _versions() -> dict[str, str]:
    # importlib.metadata, or onnx itself, would take a tenth of the time to a first token.
    spec = find_spec("onnx")
    records = Path(spec.origin).parents[1].glob("onnx-*.dist-info") if spec and spec.origin else ()
    return {
        "arena's version": arena.__version__,
        "onnx's version": " ".join(sorted(each.stem.removeprefix("onnx-") for each in records)),
        "NumPy's version": np.__version__,
    }
