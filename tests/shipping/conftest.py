import pytest

from arena.jit import Loader, bundle
from benchmarks import models, native
from tests.shipping.support import SENTENCES


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """examples/bundle_cpp, on conda-forge's onnxruntime."""
    return native.build_embed(tmp_path_factory.mktemp("embed"))


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm")
    with Loader(folder / "store") as loader:
        variant = loader.compile(models.path("minilm"), kernels="arena")
        bundle({"minilm": variant}, folder / "device")
    return folder / "device"


@pytest.fixture(scope="session")
def sentences():
    """MiniLM's ids for a question, its answer, and something else."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    tokenizer.no_padding()
    return [each.ids for each in tokenizer.encode_batch(SENTENCES)]
