"""Gives a graph from `arena.torch.export` its weights. This module finds them, without onnx."""

from __future__ import annotations

import dataclasses
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from arena import FormatError
from arena._host import safetensors
from arena._host.files import StrPath
from arena._host.hub import HubName, hub_name, local_path

_WHOLE, _INDEX, _CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Safetensors on this machine. Make one with `locate`."""

    path: Path
    """The only file, or the index of the shards."""
    shards: list[Path]
    config: Path | None
    is_bare: bool
    """The caller named a file, and no configuration lies beside it."""

    @classmethod
    def locate(cls, source: StrPath) -> Checkpoint:
        """A file, a folder or a name of the hub, from which only what is needed is fetched."""
        if name := hub_name(source):
            path, is_named = _fetch(name), False
        else:
            path = local_path(source).absolute()
            is_named = not path.is_dir()
            if (path / _WHOLE).exists() and not (path / _INDEX).exists():
                path /= _WHOLE  # A trainer may have saved other tensors beside it.
        path, *shards = (Path(os.fsdecode(file)) for file in safetensors.files_of(path))
        # A link that leads nowhere is a configuration that is lost, and not one that never was.
        config = path.with_name(_CONFIG) if os.path.lexists(path.with_name(_CONFIG)) else None
        return cls(path, shards, config, is_named and not config)

    def files(self) -> dict[str, Path]:
        """All that decides the model, each under a name that does not depend on where it lies."""
        others = filter(None, (*self.shards, self.config))
        names = {os.path.relpath(file, self.path.parent): file for file in others}
        return {"the checkpoint": self.path} | {f"the checkpoint's {x}": names[x] for x in names}

    def read_config(self) -> dict[str, Any] | None:
        if self.config is None:
            return None
        try:
            config = json.loads(self.config.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{self.config} is damaged: {error}. Download it again.") from None
        if not isinstance(config, dict):
            raise FormatError(f"{self.config} is no JSON object, so it is no configuration")
        return config


def _fetch(name: HubName) -> Path:
    if not name.path.endswith((".safetensors", ".json")):
        name = name.child(_main_file(name))
    path = name.fetch()
    folder = name.pinned_to(path)
    for shard in safetensors.files_of(path)[1:]:
        folder.child(os.path.relpath(shard, path.parent)).fetch()
    with suppress(FileNotFoundError):  # Only a graph of transformers needs it, and says so.
        folder.child(_CONFIG).fetch()
    return path


def _main_file(folder: HubName) -> str:
    from huggingface_hub import try_to_load_from_cache

    def is_cached(name: str) -> bool:
        path, revision = folder.child(name).path, folder.revision
        return isinstance(try_to_load_from_cache(folder.repository, path, revision=revision), str)

    for name in sorted((_WHOLE, _INDEX), key=is_cached, reverse=True):
        with suppress(FileNotFoundError):
            folder.child(name).fetch()
            return name
    found = [name for name in folder.files() if name.endswith(".safetensors") and "/" not in name]
    if len(found) != 1:
        what = f"several checkpoints: name one of {', '.join(found)}" if found else ""
        raise FormatError(f"{folder} has {what or 'no safetensors file'}")
    return found[0]
