"""What `arena store` does. No call makes a store where there is none. Not public."""

from collections.abc import Sequence
from typing import Any

from arena import Collection
from arena._host.arguments import as_size
from arena._host.files import StrPath
from arena.store import _collector, _listing
from arena.store._folder import open_folder

__all__ = ["collect", "listing", "remove", "verify"]


def listing(folder: StrPath) -> dict[str, Any]:
    """The variants, names and files, as JSON can spell them."""
    return _listing.listing(open_folder(folder, create=False))


def collect(folder: StrPath, limit: int | str | None = None) -> Collection:
    """As `Store.gc`. With a limit, only the least recently used go, until the rest fits."""
    size = None if limit is None else as_size(limit)
    return _collector.collect(open_folder(folder, create=False), size)


def remove(folder: StrPath, names: Sequence[str]) -> None:
    """Remove all of these names, or none if one is not there."""
    store = open_folder(folder, create=False)
    try:
        store.remove_names(names)
    except KeyError as error:
        raise ValueError(
            f"the store {store.path} has no name {error}: `arena store list` shows its names"
        ) from None


def verify(folder: StrPath) -> dict[str, Any]:
    """As `Store.verify`, and gives the counts."""
    return _collector.verify(open_folder(folder, create=False))
