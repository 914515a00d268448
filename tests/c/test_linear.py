"""Builds csrc/linear alone, and compares each instruction set with the reference."""

import pytest

from tests.c.support import CC, CSRC, HERE, STRICT, output_of

SOURCES = [*(CSRC / "linear").glob("*.c"), HERE / "linear" / "linear_test.c"]

pytestmark = pytest.mark.ci


def build(folder, compiler, *flags):
    flags = ["-std=gnu11", "-ffp-contract=off", *STRICT, *flags, f"-I{CSRC}"]
    output_of(compiler, *flags, *SOURCES, "-pthread", "-lm", "-o", folder / "linear_test")
    return folder / "linear_test"


def test_as_optimised_for_this_machine(tmp_path):
    assert output_of(build(tmp_path, CC, "-O2"), "2000").split()[-1] == "reference"


@pytest.mark.parametrize(("sanitizers", "seeds"), [("address,undefined", 600), ("thread", 150)])
def test_under_sanitizers(tmp_path, sanitizers, seeds):
    program = build(tmp_path, "clang", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    assert output_of("setarch", "-R", program, str(seeds)).split()[-1] == "reference"


@pytest.fixture(scope="module")
def for_aarch64(tmp_path_factory):
    return build(tmp_path_factory.mktemp("aarch64"), "aarch64-linux-gnu-gcc", "-O2", "-static")


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("neoverse-n1", ["neon-dot", "neon", "reference"]), ("cortex-a53", ["neon", "reference"])],
)
def test_on_aarch64(for_aarch64, cpu, expected):
    assert output_of("qemu-aarch64", "-cpu", cpu, for_aarch64, "250").split() == expected


def test_clang_assembles_dot_products_for_any_aarch64(tmp_path):
    flags = ["--target=aarch64-linux-gnu", *STRICT, f"-I{CSRC}", "-c"]
    output_of("clang", *flags, CSRC / "linear" / "neon_dot.c", "-o", tmp_path / "neon_dot.o")
    assert "sdot" in output_of("aarch64-linux-gnu-objdump", "-d", tmp_path / "neon_dot.o")
