"""Random graphs with If and Loop give, through the loader, what onnxruntime gives."""

import os

import numpy as np
import onnx
import pytest

from tests.onnx.random_models import random_case, session

SEEDS = int(os.environ.get("ARENA_LOADER_SEEDS", 40))
_BATCHES = 4


def is_steady(case, expected):
    """In float16, a branch may hang on a rounding that onnxruntime's own optimiser changes."""
    found = session(case.model, optimise=True).run(None, case.feeds)
    pairs = zip(found, expected, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, rtol=0.01, atol=0.05) for a, b in pairs)


@pytest.mark.ci
@pytest.mark.parametrize("batch", range(_BATCHES))
def test_a_variant_opens_and_answers_as_its_source_does(loader, tmp_path, batch):
    checked = 0
    for seed in range(batch, SEEDS, _BATCHES):
        case = random_case(seed)
        if (expected := case.expected()) is None or not is_steady(case, expected):
            continue
        print("seed", seed)
        onnx.save(case.model, path := tmp_path / f"{seed}.onnx")
        kernels = "onnxruntime" if seed % 3 == 0 else "arena"
        variant = loader.compile(path, kernels=kernels, **case.options)
        case.check(variant.session(), expected)
        case.check(variant.session(providers=["AzureExecutionProvider"]), expected)
        checked += 1
    assert checked > SEEDS / _BATCHES / 2
