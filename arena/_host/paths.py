"""Where paths really lead: onto an input that a write would lose, or out of a model's folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]

_MOST_LINKS = 41  # Linux gives up after 40.


def stays_with(main: StrPath, name: str) -> bool:
    """Whether the file that a model or an index names is in its folder, also after links."""
    folder, relative = Path(main).parent, Path(os.path.normpath(name))
    if relative.is_absolute() or os.pardir in relative.parts:
        return False
    home = folder.resolve()
    allowed = [home, Path(main).resolve().parent]
    # In the Hugging Face cache, a snapshot links to its repository's blobs, or on to shared ones.
    for snapshots in home.parents:
        if snapshots.name == "snapshots" and "--" in (repository := snapshots.parent).name:
            allowed += repository / "blobs", repository.parent / "blobs"
    return any(map(Path(os.path.realpath(folder / relative)).is_relative_to, allowed))


def protect_inputs(targets: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Raise `ValueError` if a file that is renamed onto a target would take an input away.

    Any spelling of a path counts, and so does each link on the way to an input. Another link to
    an input may be replaced, since what it points to stays.
    """
    if loss := next(_losses(targets, inputs), None):
        target, source = loss
        what = "part of the input" if target == source else f"the input's file {source}"
        raise ValueError(f"{target} is {what}, and would be lost. Choose another name.")


def is_among(target: StrPath, inputs: Iterable[StrPath]) -> bool:
    """Whether to replace or remove `target` would take one of the inputs away."""
    return any(_losses([target], inputs))


def _losses(targets: Iterable[StrPath], inputs: Iterable[StrPath]) -> Iterator[tuple[str, str]]:
    replaced = {entry: target for target in targets if (entry := _entry(os.fspath(target)))}
    for source in inputs if replaced else ():
        for step in links_and_end(os.fspath(source)):
            if (entry := _entry(step)) in replaced:
                yield os.fspath(replaced[entry]), os.fspath(source)


def _entry(path: str) -> tuple[int, ...] | None:
    """Which name of which file this is, however the path is spelt."""
    try:
        folder, status = os.stat(os.path.dirname(path) or os.curdir), os.lstat(path)
    except OSError:
        return None
    return folder.st_ino, status.st_dev, status.st_ino


def links_and_end(path: str) -> Iterator[str]:
    for _ in range(_MOST_LINKS):
        yield path
        if not os.path.islink(path):
            return
        path = os.path.join(os.path.dirname(path), os.readlink(path))
