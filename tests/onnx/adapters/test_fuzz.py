"""On random models, an adapter gives what it does in PEFT, or is refused for a true reason.

ARENA_FUZZ=100:200 tries those seeds.
"""

import os
import random

import onnx
import onnxruntime
import pytest

import arena
from tests.onnx.adapters.oracle import EXPORTERS, distance, export, trained
from tests.onnx.transforms.support import outputs

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("ignore")]

SEEDS = range(*map(int, os.environ.get("ARENA_FUZZ", "10").split(":")))


def by_arena(source, target):
    arena.onnx.fold_file(arena.Context(), source, target)


def by_onnxruntime(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def by_onnxscript(source, target):
    import onnxscript.optimizer

    onnx.save(onnxscript.optimizer.optimize(onnx.load(source)), target)


def by_onnxsim(source, target):
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(source))[0], target)


def by_onnxslim(source, target):
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), target)


def may_be_spoilt(model, exporter):
    """Whether the exporter's own folding can have been at a module."""
    kinds = {type(module).__name__ for module in model.modules()}
    spoilt = {"BatchNorm1d", "Relative"} if exporter == "dynamo-folded" else {"BatchNorm1d"}
    return "-" in exporter and bool(kinds & spoilt)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_adapter_goes_where_it_belongs_or_nowhere(ctx, tmp_path, seed):
    import torch

    from tests.onnx.adapters import architectures

    choose, exporter = random.Random(seed), [*EXPORTERS][seed % len(EXPORTERS)]
    torch.manual_seed(seed)
    net = architectures.Net(choose).eval()
    ids = torch.randint(architectures.WORDS, (2, architectures.LENGTH))
    exported = architectures.Wrapper(net) if choose.random() < 0.5 else net
    plain = export(exported, tmp_path / "plain.onnx", exporter, ids=ids)
    feeds, paths = {"ids": ids.numpy()}, [plain]
    for optimise in by_arena, by_onnxruntime, by_onnxscript, by_onnxsim, by_onnxslim:
        paths.append(tmp_path / f"{optimise.__name__}.onnx")
        optimise(plain, paths[-1])

    def merged(path, folder):
        model = arena.onnx.load(ctx, path)
        arena.onnx.merge_adapter(model, folder)
        return outputs(model, feeds)[0]

    def in_slots(path, folder):
        variant = loader.compile(path, adapters=[folder])
        session = variant.session()
        assert distance(session.run(None, feeds)[0], net(ids)) < 1e-4
        return session.run(None, feeds, variant.adapter(folder))[0]

    with arena.jit.Loader(tmp_path / "store") as loader:
        for index in range(3):
            folder, settings = tmp_path / str(index), architectures.lora_settings(net, choose)
            expected = trained(net, folder, **settings)(ids)
            assert distance(net(ids).detach().numpy(), expected) > 1e-3
            for path, apply in [(plain, in_slots), *((path, merged) for path in paths)]:
                try:
                    found = apply(path, folder)
                except ValueError:
                    if path == plain and not may_be_spoilt(net, exporter):
                        raise
                else:
                    assert distance(found, expected) < 1e-4, f"{apply.__name__} {path} {folder}"
