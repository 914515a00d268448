import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest

import arena
from arena.cli import _export, main
from arena.cli._output import format_size, print_json, print_table, printable

ARENA = [sys.executable, "-m", "arena"]


@pytest.fixture
def export(ctx, tmp_path):
    """A real command line that needs no extra."""
    arena.export.save_safetensors({"w": ctx.put(np.zeros(9))}, tmp_path / "in.safetensors")
    return [*ARENA, "export", tmp_path / "in.safetensors", "-o", tmp_path / "重み"]


def test_help_teaches_by_example_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "arena", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "\n  arena fold model.onnx -o" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "arena.cli" in imported
    slow = {"ml_dtypes", "onnx", "onnx_ir", "onnxruntime", "sympy", "iree", "tqdm", "bitmath"}
    assert imported & slow == set()


@pytest.mark.parametrize(
    "argv", [[], ["flod"], ["export", "in"], ["export", "in", "-o", "out", "--form", "c"]]
)
def test_a_wrong_argument_is_one_line_that_points_to_the_help(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert line.endswith(" --help`.")


def failing_with(error, monkeypatch):
    def run(args):
        raise error

    monkeypatch.setattr(_export, "run", run)
    return main(["export", "in", "-o", "out"])


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (arena.FormatError("in: tensor a\nb\x1b[2J"), 1, r"in: tensor a\nb\x1b[2J"),
        (arena.BudgetExceededError("over the budget"), 1, "over the budget"),
        (MemoryError(), 1, "out of memory"),
        (PermissionError(13, "Permission denied", "out"), 1, "out: Permission denied"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (
            ModuleNotFoundError(name="onnx_ir"),
            1,
            'onnx_ir is not installed. Run: pip install "tensor-arena[onnx]"',
        ),
    ],
)
def test_a_failure_is_one_line_on_stderr(error, status, line, monkeypatch, capsys):
    assert failing_with(error, monkeypatch) == status
    assert capsys.readouterr() == ("", f"error: {line}\n")


@pytest.mark.parametrize("error", [KeyError("oops"), ModuleNotFoundError(name="numpy")])
def test_a_fault_of_our_own_keeps_its_traceback(error, monkeypatch):
    with pytest.raises(type(error)):
        failing_with(error, monkeypatch)


def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_none(export):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(export, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    drawn = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while part := file.read(4096):
            drawn += part
    assert b"%|" in drawn
    assert subprocess.run(export, capture_output=True, check=True).stderr == b""


def test_a_reader_that_has_gone_ends_the_command_quietly(export):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(export, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_text_that_the_terminal_cannot_encode_is_escaped(export):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"\u91cd\u307f" in subprocess.check_output(export, env=environment)


def test_users_text_stays_text(capsys):
    assert printable("重み é\r\x07\x9b\u202e\udc80") == r"重み é\r\x07\x9b\u202e\udc80"
    print_table([("a\nb", 1), ("c", 200)], "<>")
    assert capsys.readouterr().out == "  a\\nb    1\n  c     200\n"
    print_json({"\x9b": 1})
    printed = capsys.readouterr().out
    assert printed.isascii()
    assert json.loads(printed) == {"\x9b": 1}


def test_sizes_read_as_people_write_them():
    sizes = [0, 1023, 1024, 416 << 20, 3 << 29, -2048]
    expected = ["0 B", "1023 B", "1.0 KiB", "416.0 MiB", "1.5 GiB", "-2.0 KiB"]
    assert list(map(format_size, sizes)) == expected
