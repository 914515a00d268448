import pytest

from tests.onnx.fold.support import CheckedFold


@pytest.fixture
def fold(ctx, tmp_path):
    return CheckedFold(ctx, tmp_path)
