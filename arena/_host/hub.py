"""Turns what people type for a model or an adapter into local files: a path, a folder, `hf://`.

huggingface_hub is imported only for a name of the hub. What is in its cache needs no network.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

from arena import ArenaError, FormatError
from arena._host.files import StrPath

# `Path` leaves one slash of the two.
_ON_THE_HUB = re.compile(r"(hf:|https?:(?=/+(www\.)?(huggingface|hf)\.co/))/+(.*)", re.DOTALL)
_NO_SCHEME = re.compile(r"((?:www\.)?(?:huggingface|hf)\.co/)?[\w-][\w.-]*/[\w.@-]+(/.+)?")
_SHOWN = 8


class HubName(NamedTuple):
    """A file or a folder in a repository."""

    repository: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")

    def child(self, name: str) -> HubName:
        return self._replace(path=os.path.normpath(PurePosixPath(self.path, name)))

    def fetch(self) -> Path:
        """The file, from the cache or else downloaded. Raises FileNotFoundError."""
        import huggingface_hub as hub

        with self._plain_errors():
            cached = hub.try_to_load_from_cache(self.repository, self.path, revision=self.revision)
            if cached is not None and not isinstance(cached, str):  # The hub has said so before.
                raise FileNotFoundError(errno.ENOENT, "The hub has no such file", str(self))
            found = cached or hub.hf_hub_download(
                self.repository, self.path, revision=self.revision
            )
        return Path(found)

    def is_cached(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, self.path, revision=self.revision)
        return isinstance(found, str)

    def pinned_to(self, fetched: Path) -> HubName:
        """The folder of this file, at the commit that it was fetched from."""
        commit = fetched.parents[len(PurePosixPath(self.path).parts) - 1].name
        return HubName(self.repository, commit, os.path.dirname(self.path))

    def files(self) -> list[str]:
        """All below this folder, relative to it. Only with no network will the cache's do."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        with self._plain_errors():
            try:
                names = hub.list_repo_files(self.repository, revision=self.revision)
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise
            except Exception:  # For a network that is down, the errors are the HTTP client's own.
                cached = Path(
                    hub.snapshot_download(
                        self.repository, revision=self.revision, local_files_only=True
                    )
                )
                names = [str(file.relative_to(cached)) for file in cached.rglob("*")]
        inside = (name for name in map(PurePosixPath, names) if name.is_relative_to(self.path))
        return sorted(str(name.relative_to(self.path)) for name in inside)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.LocalEntryNotFoundError:
            reason = "Is not in the cache, and the hub is out of reach or refuses it"
        except errors.RevisionNotFoundError:
            reason = "The hub has no such revision"
        except errors.EntryNotFoundError:
            reason = "The hub has no such file"
        except errors.RepositoryNotFoundError:
            reason = "The hub has no such repository, or it needs `hf auth login`"
        else:
            return
        raise FileNotFoundError(errno.ENOENT, reason, str(self))


class Located(NamedTuple):
    """A model's file, and the folder on the hub that it came from, if any."""

    path: Path
    origin: HubName | None = None

    def fetch_beside(self, location: str) -> None:
        """Download a file that the model names, unless it is there or cannot be the hub's."""
        if self.origin and not (self.path.parent / location).exists():
            name = self.origin.child(location)
            if not name.path.startswith(("/", "..")):
                name.fetch()


def hub_name(source: StrPath) -> HubName | None:
    """None unless `source` is `hf://OWNER/REPO[@REVISION][/PATH]`, or its web address."""
    if not (match := _ON_THE_HUB.fullmatch(os.fsdecode(source).strip())):
        return None
    try:
        from huggingface_hub import parse_hf_uri
    except ModuleNotFoundError:
        raise ArenaError(
            f'{source} needs a package. Run: pip install "tensor-arena[onnx]"'
        ) from None
    uri = parse_hf_uri(f"{match[1]}//{match[4].rstrip('/')}")
    if uri.type != "model":
        raise ValueError(f"{source} is a {uri.type}, not a model: type hf://OWNER/REPO/PATH")
    return HubName(uri.id, uri.revision, uri.path_in_repo)


def local_path(source: StrPath) -> Path:
    """A path as it was typed. One that is missing and looks like the hub's name says so."""
    text = os.fsdecode(source)
    path = Path(text).expanduser()
    match = _NO_SCHEME.fullmatch(text)
    # Two parts, of which the second is a model's file, are no repository.
    if match and (match[2] or path.suffix != ".onnx") and not os.path.lexists(path.parts[0]):
        scheme = "https" if match[1] else "hf"
        reason = f"No such file or folder. For a repository of the hub, type {scheme}://{text}"
        raise FileNotFoundError(errno.ENOENT, reason, text)
    return path


def locate_model(source: StrPath) -> Located:
    """An ONNX file, or the only one in a folder, here or on the hub."""
    if name := hub_name(source):
        return _locate_on_the_hub(name)
    path = local_path(source)
    if path.is_dir():
        files = (file.relative_to(path) for depth in ("*", "*/*") for file in path.glob(depth))
        visible = (str(file) for file in files if not any(p[0] == "." for p in file.parts))
        path /= _only_model(str(path), sorted(visible))
    return Located(path)


def _locate_on_the_hub(name: HubName) -> Located:
    if ".onnx@" in name.path:
        file, _, revision = name.path.rpartition("@")
        right = name._replace(revision=revision, path=file)
        raise ValueError(f"a revision follows the repository: type {right}")
    # A dot does not tell a file from a folder, such as `int4-v1.2`.
    if not (name.path.lower().endswith(".onnx") or name.is_cached()):
        files = name.files()
        if not files:
            raise FileNotFoundError(errno.ENOENT, "The hub has no such file or folder", str(name))
        if files != ["."]:
            name = name.child(_only_model(str(name), files))
    return Located(path := name.fetch(), name.pinned_to(path))


def _only_model(folder: str, files: Sequence[str]) -> str:
    models = [name for name in files if name.lower().endswith(".onnx")]
    if len(models) == 1:
        return models[0]
    if models:
        more = f" and {len(models) - _SHOWN} more" * (len(models) > _SHOWN)
        raise FormatError(
            f"{folder} has several ONNX models: {', '.join(models[:_SHOWN])}{more}. "
            f"Name one, as in {folder}/{min(models, key=len)}"
        )
    if "adapter_config.json" in files:
        raise FormatError(f"{folder} is a PEFT adapter, not a model: pass it as `adapter`")
    if any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) for name in files):
        raise FormatError(
            f"{folder} has a checkpoint, but no ONNX graph. Export the graph with "
            "arena.torch.export, and pass its safetensors as `weights`."
        )
    raise FormatError(f"{folder} is a folder with no .onnx file in it: name a model's file")
