import numpy as np
import pytest

import arena


@pytest.fixture(scope="session")
def torch():
    """Only a test that asks for it pays for the import."""
    import torch

    return torch


@pytest.fixture(scope="session")
def transformers():
    import transformers

    return transformers


def downloaded(repository):
    from huggingface_hub import hf_hub_download

    hf_hub_download(repository, "config.json")
    return hf_hub_download(repository, "model.safetensors").removesuffix("/model.safetensors")


def bound(ctx, graph, checkpoint):
    model = arena.onnx.load(ctx, graph)
    arena.onnx.bind(model, checkpoint)
    return arena.onnx.session(model)


def run(session, *tensors, options=None):
    names = (value.name for value in session.get_inputs())
    return session.run(None, dict(zip(names, (x.numpy() for x in tensors), strict=False)), options)


def assert_close(found, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()
