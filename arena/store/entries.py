"""Whole files under keys: what the loader is built on. Not public."""

from arena.store._drafts import Claim, Entry
from arena.store._entries import Entries
from arena.store._holds import Hold
from arena.store._layout import ForeignFolder
from arena.store._listing import StoredVariant
from arena.store._recipe_keys import RecipeKeys
from arena.store._store import entries_of, open_cache
from arena.store._temporary import temporary_entries

__all__ = [
    "Claim",
    "Entries",
    "Entry",
    "ForeignFolder",
    "Hold",
    "RecipeKeys",
    "StoredVariant",
    "entries_of",
    "open_cache",
    "temporary_entries",
]
