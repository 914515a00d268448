import pytest

from arena.store import Store

pytest.register_assert_rewrite("tests.store.support")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(folder):
    return Store(folder)
