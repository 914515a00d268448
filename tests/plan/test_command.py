import json
from xml.etree import ElementTree

import onnx_ir as ir
import pytest

from arena.cli import main
from tests.plan.support import parse

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def model():
    return parse(
        """(float[batch, seq] x) => (float[seq, batch] y) { h = Relu(x)  y = Transpose(h) }"""
    )


@pytest.fixture
def command(model, tmp_path, capsys):
    def call(*argv):
        ir.save(model, tmp_path / "model.onnx")
        try:
            status = main(["plan", str(tmp_path / "model.onnx"), *map(str, argv)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def test_the_summary_gives_the_size_and_what_is_live_at_the_peak(command):
    status, out, _ = command("--dim", "batch=1..8", "--dim", "seq=1..512")
    assert status == 0
    assert out.startswith("32.0 KiB (32768 bytes) for batch=1..8, seq=1..512\n")
    assert [line.split()[3:] for line in out.splitlines()[-2:]] == [
        ["float[batch,", "seq]", "h"],
        ["float[seq,", "batch]", "y"],
    ]


def test_json_has_every_offset(command):
    layout = json.loads(command("--dim", "batch=8,seq=512", "--json")[1])
    assert layout["size"] == layout["lower_bound"] == 32768
    assert [(step["op"], step["outputs"]) for step in layout["steps"]] == [
        ("Relu", ["h"]),
        ("Transpose", ["y"]),
    ]
    assert sorted(value["offset"] for value in layout["values"]) == [0, 16384]
    assert layout["peak"] == {"step": 1, "values": ["h", "y"]}


@pytest.mark.parametrize(
    "text",
    [
        *("seq=1..512", "seq=512", "seq=1:512", "seq=1-512", " seq = 1 .. 512 ", "seq=1…512"),
        *("seq=[1,512]", "seq=(1, 512)", "seq=1 to 512", "seq=1~512", "seq<=512", "seq=512,"),
        *("batch=2..2 seq=512", "batch = 2 .. 2; seq=512", "seq=[1, 512], batch=(2,2)"),
    ],
)
def test_bounds_are_accepted_as_people_type_them(command, text):
    layout = json.loads(command("--dim", "batch=2..2", "--dim", text, "--json")[1])
    assert layout["bounds"] == {"batch": [2, 2], "seq": [1, 512]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seq", "not like seq=1..512"),
        ("seq=1..", "not like"),
        ("seq=1,512", "not like"),
        ("seq=1,512,batch=8", "not like"),
        ("seq=1 512 batch=8", "not like"),
        ("seq=1.512", "not like"),
        ("seq=-4", "not like"),
        ("seq=512..1", "low <= high"),
        ("sqe=512", "'batch', 'seq'"),
        ("batch=4", "two different bounds for 'batch'"),
        ("batch=8", "no bound for dimension 'seq'"),
    ],
)
def test_a_wrong_bound_is_one_line_and_no_picture(command, tmp_path, text, message):
    status, out, err = command("--dim", "batch=8", "--dim", text, "--svg", tmp_path / "plan.svg")
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert message in err
    assert not (tmp_path / "plan.svg").exists()


def test_names_stay_text_in_the_picture_and_on_the_terminal(command, model, tmp_path):
    model.graph[0].outputs[0].name = "<script>&\x1b[2J"
    _, out, _ = command("--dim", "batch=8,seq=512", "--svg", tmp_path / "plan.svg")
    assert "\x1b" not in out
    boxes = ElementTree.parse(tmp_path / "plan.svg").findall(f"{SVG}rect[{SVG}title]")
    assert [box[0].text.split(":")[0] for box in boxes] == ["<script>&\ufffd[2J", "y"]
    assert {box.get("height") for box in boxes} == {"160.0"}


def test_a_plan_of_no_bytes_has_a_summary_and_a_picture(command, model, tmp_path):
    model.graph.outputs[0] = model.graph.inputs[0]
    status, out, _ = command("--dim", "batch=8,seq=512", "--svg", tmp_path / "plan.svg")
    assert (status, out.split()[:2]) == (0, ["0", "B"])
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag == f"{SVG}svg"


@pytest.mark.parametrize("target", ["model.onnx", "weights.bin", "folder/../weights.bin"])
def test_the_picture_never_replaces_a_file_of_the_model(tmp_path, capsys, target):
    model = parse("(float[999] x) => (float y) { y = Add(x, w) }", w=[0.5] * 999)
    ir.save(model, tmp_path / "model.onnx", external_data="weights.bin")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "folder").mkdir()
    assert main(["plan", str(tmp_path / "model.onnx"), "--svg", str(tmp_path / target)]) == 1
    assert "would be lost" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before
