import numpy as np
import onnxruntime
import pytest

import arena
from arena.plan import PlanError, plan
from benchmarks import models
from tests.plan.support import run

pytestmark = pytest.mark.ci


def load(ctx, name, folded):
    model = arena.onnx.load(ctx, models.path(name))
    if folded:
        arena.onnx.fold(model)
    return model, onnxruntime.InferenceSession(models.path(name))


@pytest.mark.parametrize("folded", [False, True])
def test_an_encoder_runs_in_its_lower_bound(ctx, folded):
    model, session = load(ctx, "minilm", folded)
    planned = plan(model, {"batch_size": (1, 4), "sequence_length": (1, 128)})
    assert planned.size <= 1.05 * planned.lower_bound
    for shape in ((1, 1), (4, 128), (3, 37)):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        np.testing.assert_allclose(*run(planned, feeds), *session.run(None, feeds), atol=1e-4)


@pytest.mark.parametrize("folded", [False, True])
def test_speech_of_a_length_that_depends_on_data_runs_once_that_is_bounded(ctx, folded):
    model, session = load(ctx, "piper", folded)
    bounds = {"batch_size": (1, 1), "phonemes": (1, 60)}
    with pytest.raises(PlanError, match="'/Range_output_0' has no bound"):
        plan(model, bounds)
    planned = plan(model, bounds | {"/Range_output_0": (1, 400)})
    for count in (1, 40):
        feeds = {
            "input": np.arange(1, count + 1)[None],
            "input_lengths": np.array([count]),
            "scales": np.array([0, 1, 0], np.float32),  # no noise
        }
        np.testing.assert_allclose(*run(planned, feeds), *session.run(None, feeds), atol=1e-3)
