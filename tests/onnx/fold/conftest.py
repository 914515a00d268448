import pytest

from tests.onnx.fold.support import Folder


@pytest.fixture
def fold(ctx, tmp_path):
    return Folder(ctx, tmp_path)
