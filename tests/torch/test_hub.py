"""A checkpoint by its name on the hub."""

import json
import os

import numpy as np
from safetensors.numpy import save_file

from tests.core.support import run_python
from tests.host.test_hub import COMMITS, hub

__all__ = ["hub"]


def test_only_the_shards_and_the_configuration_are_fetched_and_only_once(hub, tmp_path):
    (folder := tmp_path / COMMITS["main"] / "tuned").mkdir(parents=True)
    files = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
    for name, file in (files | {"c": "optimizer.safetensors"}).items():
        save_file({name: np.ones(2)}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text("{}")
    code = """
from arena.onnx.binding import Checkpoint
found = Checkpoint.locate("hf://me/net/tuned")
assert {*found.files().values()} == {*found.path.parent.iterdir()}
print(*sorted(file.name for file in found.files().values()))
"""
    expected = ["config.json", *files.values(), "model.safetensors.index.json"]
    settings = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "*"}
    for offline in "01":
        run = run_python(code, env=os.environ | settings | {"HF_HUB_OFFLINE": offline})
        assert run.stdout.split() == expected, run.stderr
