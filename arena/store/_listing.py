"""What a store holds, for people: its variants, names and files."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from arena.store._collector import Keepers
from arena.store._folder import Folder, sizes_in
from arena.store._holds import tag_of
from arena.store._names import Root, entry_in


@dataclass(frozen=True, slots=True)
class StoredVariant:
    note: dict[str, Any]
    """Has `"label": {"model": text, "options": {name: text}}`."""
    file: str
    referents: Sequence[str]
    size: int
    """With all that it refers to, which other variants may share."""
    last_use: float
    """In seconds since 1970, or 0 if the index has lost it."""
    names: Sequence[str]


def variants(folder: Folder, roots: Sequence[Root]) -> list[StoredVariant]:
    """The last used first. Needs the store's lock."""
    named = [(root.name, record) for root in sorted(roots) if (record := entry_in(root))]
    names: dict[str, list[str]] = {}
    for name, record in named:
        names.setdefault(record.files[0], []).append(name)
    records = {
        (record.files[0], repr(record.note["label"])): record
        for record in (*(record for _, record in named), *folder.index.labelled())
        if _has_label(record.note)
    }
    usage = folder.index.usage({file for record in records.values() for file in record.files})
    found = [
        StoredVariant(
            note,
            files[0],
            files[1:],
            sum(usage[file][0] for file in {*files}),
            usage[files[0]][1] / 1e9,
            names.get(files[0], []),
        )
        for files, note in records.values()
        if all(file in usage for file in files)
    ]
    return sorted(found, key=lambda variant: variant.last_use, reverse=True)


def _has_label(note: Any) -> bool:
    match note:
        case {"label": {"model": str(), "options": dict()}}:
            return True
    return False


def _described(variant: StoredVariant) -> dict[str, Any]:
    last_use = datetime.fromtimestamp(variant.last_use, UTC).isoformat(timespec="seconds")
    return {
        "model": variant.note["label"]["model"],
        "options": variant.note["label"]["options"],
        "bytes": variant.size,
        "last_use": last_use if variant.last_use else None,
        "names": variant.names,
        "file": variant.file,
    }


def listing(folder: Folder) -> dict[str, Any]:
    """Every variant and name, and every file with what keeps it, largest first."""
    with folder.locked():
        keepers, sizes = Keepers(folder), sizes_in(folder.files)
        found = variants(folder, keepers.roots)
    in_variants = {file for variant in found for file in (variant.file, *variant.referents)}
    names_of: dict[str, list[str]] = {}
    for root in sorted(keepers.roots):
        for file in root.files:
            names_of.setdefault(file, []).append(root.name)
    names = [
        {
            "name": name,
            "entries": len(files),
            "bytes": sum(sizes.get(file, 0) for file in files),
            "own_bytes": sum(sizes.get(file, 0) for file in files if len(names_of[file]) == 1),
        }
        for name, files, _ in sorted(keepers.roots)
    ]
    entries = [
        {
            "file": file,
            "bytes": size,
            "in_variant": file in in_variants,
            "names": names_of.get(file, []),
            "processes": [
                process for process, tags in keepers.holders if tags is None or tag_of(file) in tags
            ],
        }
        for file, size in sorted(sizes.items())
    ]
    return {
        "stored_bytes": sum(sizes.values()),
        "collectable_bytes": sum(size for file, size in sizes.items() if not keepers.keep(file)),
        "variants": list(map(_described, found)),
        "names": sorted(names, key=lambda name: name["bytes"], reverse=True),
        "entries": sorted(entries, key=lambda entry: entry["bytes"], reverse=True),
    }
