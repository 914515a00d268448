import pytest

from tests.onnx.transforms.conftest import load

__all__ = ["load"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"
