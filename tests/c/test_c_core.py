"""Builds the C code without Python, and runs the C tests of this folder in several ways."""

import sys

import pytest

from tests.c.support import CC, CSRC, HERE, PLAIN_POSIX, STRICT, output_of, symbols

TESTS = [path for path in HERE.glob("*.c") if not path.name.startswith("preload")]
SOURCES = [CSRC / "library.c", CSRC / "api" / "python.c", *TESTS]
# The tests reach inside the library, so its internal functions cannot be static.
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-DTARENA_DEBUG", "-DINTERNAL=", "-U_FORTIFY_SOURCE"]
FALLIBLE = ["calloc", "malloc", "mkostemp", "mmap", "open", "pread", "pwrite", "realpath"]
FALLIBLE += ["pthread_create", "pthread_setspecific"]
EVERYTHING = ["kernels", "heap", "public", "faults", "threads"]
# The sanitizers' shadow memory needs the address space that randomisation may take.
NOT_RANDOMISED = ["setarch", "-R"]


def build(folder, compiler, *flags):
    wraps = [f"-Wl,--wrap={name}" for name in FALLIBLE]
    command = [compiler, *FLAGS, *STRICT, *flags, f"-I{CSRC}", *SOURCES, *wraps, "-pthread", "-lm"]
    output_of(*command, "-o", folder / "c_test")
    return folder / "c_test"


def run(program, tests, *runner):
    output = output_of(*runner, program, program.parent, *tests)
    assert output.endswith(f"{tests[-1]} passed\n")
    return output


@pytest.mark.ci
def test_on_this_machine(tmp_path):
    assert run(build(tmp_path, CC, "-O1"), [*EVERYTHING, "stack"]).startswith("linux")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "compiler", "flags"), [("linux", "gcc", []), ("posix", "clang", [PLAIN_POSIX])]
)
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path, name, compiler, flags):
    flags = [*flags, "-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert run(build(tmp_path, compiler, *flags), EVERYTHING, *NOT_RANDOMISED).startswith(name)


@pytest.mark.ci
def test_under_thread_sanitizer(tmp_path):
    program = build(tmp_path, "gcc", "-g", "-O1", "-fsanitize=thread")
    run(program, ["public", "threads"], *NOT_RANDOMISED)


@pytest.mark.ci
def test_with_musl(tmp_path):
    program = build(tmp_path, "musl-gcc", "-O1", "-static")
    assert "__libc_malloc_impl" in symbols(program)  # which glibc does not have
    run(program, [*EVERYTHING, "stack"])


@pytest.fixture(scope="module")
def for_aarch64(tmp_path_factory):
    return build(tmp_path_factory.mktemp("aarch64"), "aarch64-linux-gnu-gcc", "-O2", "-static")


@pytest.mark.ci
@pytest.mark.parametrize("page_size", [4096, 65536])
def test_on_aarch64(for_aarch64, page_size):
    output = run(for_aarch64, EVERYTHING, "qemu-aarch64", "-p", str(page_size))
    assert output.startswith(f"linux, pages of {page_size} bytes, neon kernels")


@pytest.mark.ci
def test_the_plain_back_end_on_aarch64_with_the_pages_of_a_mac(tmp_path):
    program = build(tmp_path, "aarch64-linux-gnu-gcc", "-O1", "-static", PLAIN_POSIX)
    output = run(program, ["heap", "public"], "qemu-aarch64", "-p", "16384")
    assert output.startswith("posix, pages of 16384 bytes")


@pytest.mark.ci
def test_the_library_and_the_c_of_every_extension_link_for_macos(tmp_path):
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos", *STRICT, "-shared"]
    arm64_mach_o = bytes.fromhex("cffaedfe 0c000001")
    extensions = [path for path in CSRC.glob("*/*.c") if path.parent.name != "api"]
    extensions += [CSRC / "api" / name for name in ("python.c", "features.c")]
    for sources in [CSRC / "library.c"], extensions:
        output_of(*zig, "-std=gnu11", "-O1", f"-I{CSRC}", *sources, "-o", tmp_path / "out.dylib")
        assert (tmp_path / "out.dylib").read_bytes().startswith(arm64_mach_o)
