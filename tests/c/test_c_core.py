"""Builds the C core without Python, and runs the C tests of this folder in several ways."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
SOURCES = [*CSRC.glob("[ohk]*/*.c"), CSRC / "api/python.c", *HERE.glob("*.c")]
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-DTARENA_DEBUG", "-Wall", "-Wextra", "-Werror"]
FALLIBLE = ["calloc", "mmap", "open", "pread", "pwrite", "pthread_create"]
EVERYTHING = ["kernels", "heap", "faults", "threads"]


def build(folder, compiler, *flags):
    wraps = [f"-Wl,--wrap={name}" for name in FALLIBLE]
    command = [compiler, *FLAGS, *flags, f"-I{CSRC}", *SOURCES, *wraps, "-pthread", "-lm"]
    subprocess.run([*command, "-o", folder / "core_test"], check=True)
    return folder / "core_test"


def run(program, tests, *runner):
    command = [*runner, program, program.parent, *tests]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.endswith(f"{tests[-1]} passed\n")
    return process.stdout


def test_on_this_machine(tmp_path):
    run(build(tmp_path, os.environ.get("CC", "cc"), "-O1"), EVERYTHING)


@pytest.mark.ci
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    run(build(tmp_path, "gcc", *flags), EVERYTHING, "setarch", "-R")


@pytest.mark.ci
def test_under_thread_sanitizer(tmp_path):
    # Its shadow memory needs the address space that randomisation may take.
    run(build(tmp_path, "clang", "-O1", "-fsanitize=thread"), ["threads"], "setarch", "-R")


@pytest.fixture(scope="module")
def for_aarch64(tmp_path_factory):
    return build(tmp_path_factory.mktemp("aarch64"), "aarch64-linux-gnu-gcc", "-O2", "-static")


@pytest.mark.ci
@pytest.mark.parametrize("page_size", [4096, 65536])
def test_on_aarch64(for_aarch64, page_size):
    output = run(for_aarch64, EVERYTHING, "qemu-aarch64", "-p", str(page_size))
    assert output.startswith(f"pages of {page_size} bytes, neon kernels")
