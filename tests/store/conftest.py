import tempfile
from pathlib import Path

import pytest

from arena.store import Store
from arena.store.entries import entries_of

pytest.register_assert_rewrite("tests.store.support")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def on_disk():
    """A folder for sources whose digests can be remembered: /tmp may be tmpfs."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        yield Path(name)


@pytest.fixture
def entries(store):
    return entries_of(store)


@pytest.fixture
def store(folder):
    return Store(folder)
