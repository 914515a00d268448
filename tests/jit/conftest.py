import pytest

from arena.jit import Loader
from tests.jit.support import layers
from tests.onnx.builders import write


@pytest.fixture
def loader(tmp_path, recwarn):
    with Loader(tmp_path / "store") as loader:
        yield loader
        assert loader.context.stats().live_blobs == 0
    assert [str(warning.message) for warning in recwarn if "arena" in warning.filename] == []
    assert not any(issubclass(warning.category, RuntimeWarning) for warning in recwarn)


@pytest.fixture
def model(tmp_path):
    return write(layers(), tmp_path / "model.onnx", "weights.bin")


@pytest.fixture(params=["arena", "onnxruntime"])
def kernels(request):
    return request.param
