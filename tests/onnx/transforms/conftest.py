import itertools

import pytest

import arena
from tests.onnx.builders import write


@pytest.fixture
def load(ctx, tmp_path):
    """Loads a message by way of a file, so that its weights are mapped."""
    paths = (tmp_path / f"{number}.onnx" for number in itertools.count())
    return lambda proto: arena.onnx.load(ctx, write(proto, next(paths)))
