"""The harness, which every published figure passes through."""

import subprocess
import sys

import pytest

from benchmarks import tables
from benchmarks.harness import Figure, MiB, command, isolated


def test_a_peak_is_the_childs_own_and_memray_agrees_with_it():
    ballast = b"x" * (128 * MiB)
    run = isolated(eval, f"len(b'x' * {32 * MiB})", {}, memray=True)
    assert run.result == 32 * MiB
    assert run.peak - run.idle == pytest.approx(32 * MiB, rel=0.1)
    assert run.traced == pytest.approx(32 * MiB, rel=0.1)

    program = command(sys.executable, "-c", f"print(len(b'x' * {32 * MiB}))")
    assert program.result == f"{32 * MiB}\n"
    assert 32 * MiB < program.peak < len(ballast)


def test_a_failed_command_gives_no_figure():
    with pytest.raises(subprocess.CalledProcessError):
        command("false")


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        ({"max_ratio": 0.5}, "≤0.5x: met"),
        ({"max_ratio": 0.4}, "≤0.4x: **missed**"),
        ({"at_most": 1}, "≤1 s: **missed**"),
        ({"at_least": 3}, "≥3 s: **missed**"),
    ],
)
def test_a_missed_target_is_shown(target, verdict):
    assert verdict in tables.section("a.b", command, [Figure("x", 2, "s", "peer", 4, **target)])


def test_a_figure_stands_once_beside_all_its_peers():
    figures = [Figure("x", 2, "s", "a", 4, max_ratio=1), Figure("x", 2, "s", "b", 1)]
    row = tables.section("a.b", command, figures).splitlines()[-1]
    assert row == "|x|2 s|a 4 s (0.5); b 1 s (2)|≤1x a: met|"


def test_rewriting_the_page_keeps_its_prose_and_every_section():
    sections = {
        name: tables.section(name, command, [Figure("x", 1, "s")]) for name in ("a.b", "c.d")
    }
    page = tables.with_sections(f"Prose.\n{tables.GENERATED}stale", sections.values())
    assert page.startswith("Prose.\n")
    assert "stale" not in page
    assert tables.sections_of(page) == sections
