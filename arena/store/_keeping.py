"""Blobs as entries: each is computed once, and found again by its recipe or its bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from arena import Blob, FormatError
from arena._host import recipes
from arena.store._drafts import Draft, Entry, Wanted
from arena.store._holds import Hold

if TYPE_CHECKING:
    from arena.store._entries import Entries

# A sync costs more than a small tensor does, so a save with many syncs them together.
_SMALL = 256 << 10
_FEW = 16
_BATCH_BYTES = 64 << 20
_BATCH_FILES = 16_384


def keep_all(entries: Entries, blobs: Sequence[Blob], hold: Hold) -> list[Entry]:
    """The entry of each of these distinct blobs."""
    volatile: dict[Blob, bytes] = {}
    wanted = {
        blob: Wanted(key=entries.sources.key_of(blob, volatile))
        if recipes.origin(blob) == "lazy"
        else Wanted(file=entries.sources.of_blob(blob, volatile).hex())
        for blob in blobs
    }
    kept = _find(entries, wanted, hold)
    if missing := [blob for blob in blobs if blob not in kept]:
        entries.limit.expect(entries.store, max(blob.nbytes for blob in missing))
    adopted = {blob: volatile[blob] for blob in volatile if recipes.origin(blob) == "adopted"}
    for batch in _batches(missing):
        kept |= _make(entries, {blob: wanted[blob] for blob in batch}, dict(adopted), hold)
    return [kept[blob] for blob in blobs]


def _find(entries: Entries, wanted: dict[Blob, Wanted], hold: Hold) -> dict[Blob, Entry]:
    found = zip(wanted, entries.find_all(list(wanted.values()), hold), strict=True)
    return {blob: entry for blob, entry in found if entry}


def _make(
    entries: Entries, wanted: dict[Blob, Wanted], volatile: dict[Blob, bytes], hold: Hold
) -> dict[Blob, Entry]:
    """Write blobs that were not found, or wait for whoever is writing just these."""
    with entries.workspace(list(wanted.values())) as folder:
        found = _find(entries, wanted, hold)
        drafts = {
            blob: Draft(folder, key, number=number)
            for number, (blob, (key, _)) in enumerate(wanted.items())
            if blob not in found
        }
        for blob, draft in drafts.items():
            draft.write(blob)
        for blob, draft in drafts.items():
            if draft.key and draft.key != entries.sources.key_of(blob, volatile):
                raise FormatError(f"a source of {blob} was rewritten while it was read")
        made = entries.publish(list(drafts.values()), [None] * len(drafts), hold) if drafts else []
    return found | dict(zip(drafts, made, strict=True))


def _batches(blobs: list[Blob]) -> list[list[Blob]]:
    """What to make together: each blob alone, unless there are many small ones."""
    small = [blob for blob in blobs if blob.nbytes < _SMALL]
    if len(small) <= _FEW:
        return [[blob] for blob in blobs]
    count = min(_BATCH_FILES, _BATCH_BYTES // max(1, *(blob.nbytes for blob in small)))
    batches = [small[start : start + count] for start in range(0, len(small), count)]
    return batches + [[blob] for blob in blobs if blob.nbytes >= _SMALL]
