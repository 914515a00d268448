"""The code in the manual runs, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from arena.cli import main
from tests.shipping.support import move_default_store

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_COMMANDS = {"README.md", "tutorial.md"}
WITH_DOWNLOADS = WITH_COMMANDS | {"pytorch.md"}


def blocks(page):
    """Pairs of a language and code, for the blocks that are run, in the page's order."""
    languages = "python|sh" if page.name in WITH_COMMANDS else "python"
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def arena_commands(script):
    lines = script.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("arena ")]


@pytest.fixture
def beside_a_model(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    shapes = {"w": (16, 3, 3, 3), "scale": 16, "shift": 16, "mean": 16, "variance": 16}
    weights = [numpy_helper.from_array(random.random(s, "f4"), name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        helper.make_node("BatchNormalization", ["c", *list(shapes)[1:]], ["n"]),
        helper.make_node("Relu", ["n"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", channels, 32, 32])
        for name, channels in (("x", 3), ("y", 16))
    )
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.ci] * (page.name in WITH_DOWNLOADS))
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_code_runs(page, beside_a_model, monkeypatch):
    move_default_store(monkeypatch, Path.cwd())
    namespace, commands = {"__name__": "__main__"}, []
    for number, (language, code) in enumerate(blocks(page), 1):
        if language == "python":
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
        else:
            for command in arena_commands(code):
                assert main(command) == 0, command
                commands.append(command)
    assert commands or page.name not in WITH_COMMANDS


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
