"""The export with its binary embedded, read back by compiled programs."""

import os
import signal
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from arena.export import to_c
from tests.export.support import (
    AWKWARD_NAMES,
    DUMP,
    STRICT,
    assert_holds,
    build,
    dumped,
    noise,
    numbered,
    put_all,
    run,
)

ARRAYS = {
    "odd": noise("u1", (3,)),
    "matrix": noise("f4", (5, 7)),
    "scalar": np.array(2.5),
    "empty": np.zeros((2, 0, 3), np.float32),
    "deep": noise("i2", (2, 1, 3, 1, 2)),
    "zero last": np.zeros(0, np.int8),
}


@pytest.fixture
def folder(ctx, tmp_path):
    to_c(put_all(ctx, ARRAYS), tmp_path / "export")
    return tmp_path / "export"


def test_a_moved_folder_builds_and_its_program_needs_no_file(folder, compiler):
    assert sorted(os.listdir(folder)) == ["weights.S", "weights.bin", "weights.h"]
    moved = folder.rename(folder.with_name("moved 'here'"))
    program = build(moved, DUMP, "-O2", compiler=compiler)
    (moved / "weights.bin").unlink()
    assert_holds(dumped(program), ARRAYS)


def test_it_builds_from_another_folder(folder, compiler):
    options = ["-Iexport", "-Wa,-Iexport"]
    program = build(folder.parent, DUMP, *options, compiler=compiler, sources=["export/weights.S"])
    assert_holds(dumped(program), ARRAYS)


@pytest.mark.parametrize("embed", [True, False])
@pytest.mark.parametrize("decoy", ["current folder", "binary alone", "earlier -I"])
def test_another_binary_of_that_name_and_size_is_never_linked(ctx, folder, compiler, decoy, embed):
    other = folder.parent / ("other" if decoy == "earlier -I" else ".")
    to_c(put_all(ctx, ARRAYS | {"scalar": np.array(3.5)}), other, embed=embed)
    if decoy == "binary alone":
        (other / "weights.S").unlink()
    options = ["-Wa,-Iother", "-Wa,-Iexport", "-c", "export/weights.S"]
    result = subprocess.run([compiler, *options], cwd=folder.parent, capture_output=True)
    assert result.returncode != 0
    assert b"would be linked" in result.stderr


@pytest.mark.parametrize("order", ["renamed", "shared otherwise"])
def test_a_binary_of_that_size_with_another_layout_gives_no_tensor(ctx, tmp_path, compiler, order):
    one, two = ctx.put(np.int32(1)), ctx.put(np.int32(2))
    to_c({"a": one, "b": one, "c": two}, tmp_path)
    other = {"a": one, "b": two, "c": two} if order != "renamed" else {"A": one, "a": one, "b": two}
    to_c(other, tmp_path / "other")
    (tmp_path / "other/weights.bin").replace(tmp_path / "weights.bin")
    main = '#include "weights.h"\nint main(void) { return weights_find("b") != NULL; }\n'
    assert run(build(tmp_path, main, compiler=compiler)).returncode == 0


def test_a_copy_of_the_same_export_in_the_current_folder_does_no_harm(ctx, folder, compiler):
    to_c(put_all(ctx, ARRAYS), folder.parent)
    program = build(folder.parent, DUMP, compiler=compiler, sources=["export/weights.S"])
    assert_holds(dumped(program), ARRAYS)


@pytest.mark.ci
@pytest.mark.parametrize("embed", [True, False])
@pytest.mark.parametrize(
    ("command", "features"),
    [
        ("gcc -fcf-protection=full", "IBT, SHSTK"),
        ("clang --target=i386-linux -fuse-ld=lld -fcf-protection=full", "IBT, SHSTK"),
        ("aarch64-linux-gnu-gcc -mbranch-protection=standard", "BTI, PAC"),
    ],
)
def test_a_program_keeps_its_protection_of_branches(ctx, tmp_path, embed, command, features):
    to_c(put_all(ctx, ARRAYS), tmp_path, embed=embed)
    (tmp_path / "code.c").write_text("int one(void) { return 1; }\n")
    options = ["-shared", "-fPIC", "-nostdlib", "-Wl,--fatal-warnings", "code.c", "weights.S"]
    subprocess.run([*command.split(), *options], cwd=tmp_path, check=True)
    assert features in run("readelf", "-n", tmp_path / "a.out").stdout


def test_it_works_as_a_shared_library(folder, compiler):
    library = [compiler, "-shared", "-Wl,-z,text", "weights.S", "-o", "libweights.so"]
    subprocess.run(library, cwd=folder, check=True)
    program = build(folder, DUMP, compiler=compiler, sources=[folder / "libweights.so"])
    assert_holds(dumped(program), ARRAYS)


@pytest.mark.ci
@pytest.mark.parametrize("embed", [True, False])
@pytest.mark.parametrize(
    ("compiler", "options", "emulator"),
    [
        ("g++", ["-std=c++11"], []),
        ("clang++", ["-std=c++20"], []),
        ("clang", ["-fuse-ld=lld", "-Wl,--gc-sections"], []),
        ("gcc", ["-Wconversion", "-Wshadow", "-fshort-enums", "-no-pie"], []),
        ("aarch64-linux-gnu-gcc", ["-static"], ["qemu-aarch64"]),
        ("arm-linux-gnueabihf-gcc", ["-static"], ["qemu-arm"]),
    ],
)
def test_other_languages_linkers_and_cpus_see_the_same(
    ctx, tmp_path, embed, compiler, options, emulator
):
    to_c(put_all(ctx, ARRAYS), tmp_path, embed=embed)
    program = build(
        tmp_path, DUMP, "-O2", "-DEMBED" if embed else "-DLOAD", *options, compiler=compiler
    )
    assert_holds(dumped(*emulator, program, tmp_path / "weights.bin"), ARRAYS)


@pytest.mark.ci
@pytest.mark.parametrize("embed", [True, False])
@pytest.mark.parametrize("target", ["thumbv7em-none-eabi", "riscv32-unknown-elf", "i386-none-elf"])
def test_firmware_links_without_a_c_library(ctx, tmp_path, embed, target):
    to_c(put_all(ctx, ARRAYS), tmp_path, embed=embed)
    attach = "" if embed else "weights_attach((const void *)0x8000, 4096);"
    main = f'#include "weights.h"\nint _start(void) {{ {attach} return !weights_find("odd"); }}\n'
    options = [f"--target={target}", "-ffreestanding", "-O1", "-c"]
    (tmp_path / "main.c").write_text(main)
    subprocess.run(["clang", *STRICT, *options, "main.c", "weights.S"], cwd=tmp_path, check=True)
    subprocess.run(["ld.lld", "main.o", "weights.o"], cwd=tmp_path, check=True)
    assert (ARRAYS["matrix"].tobytes() in (tmp_path / "a.out").read_bytes()) == embed


def test_any_name_stays_text_and_stays_distinct(ctx, tmp_path, compiler):
    arrays = numbered(AWKWARD_NAMES)
    to_c(put_all(ctx, arrays), tmp_path)
    assert_holds(dumped(build(tmp_path, DUMP, compiler=compiler)), arrays)


def test_special_floats_are_bit_exact(ctx, tmp_path, compiler):
    bits = [0x7FC00001, 0xFFA12345, 0x7F800000, 0xFF800000, 0x00000001, 0x80000000, 0x007FFFFF]
    arrays = {"special": np.array(bits, np.uint32).view(np.float32)}
    to_c(put_all(ctx, arrays), tmp_path)
    assert_holds(dumped(build(tmp_path, DUMP, "-Ofast", compiler=compiler)), arrays)


def test_every_dtype_has_its_dlpack_code(ctx, tmp_path):
    float8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
    kinds = {
        "kDLInt": ["i1", "i2", "i4", "i8"],
        "kDLUInt": ["u1", "u2", "u4", "u8"],
        "kDLFloat": ["f2", "f4", "f8"],
        "kDLComplex": ["c8", "c16"],
        "kDLBool": ["bool"],
        "kDLBfloat": [ml_dtypes.bfloat16],
        **{f"kDLFloat8_{name}": [f"float8_{name}"] for name in float8},
    }
    codes = {np.dtype(dtype).name: code for code, dtypes in kinds.items() for dtype in dtypes}
    arrays = {name: noise(name, (3, 2)) for name in codes}
    to_c(put_all(ctx, arrays), tmp_path)

    found = dumped(build(tmp_path, DUMP))
    assert_holds(found, arrays)
    assert [found[f"float8_{name}"].dtype[0] for name in float8] == list(range(7, 15))
    checks = " && ".join(f'weights_find("{n}")->dtype.code == {c}' for n, c in codes.items())
    main = f'#include "weights.h"\nint main(void) {{ return !({checks}); }}\n'
    assert run(build(tmp_path, main)).returncode == 0


def test_no_tensors_at_all_still_build(tmp_path, compiler):
    to_c({}, tmp_path)
    assert dumped(build(tmp_path, DUMP, compiler=compiler)) == {}


@pytest.mark.parametrize("victim", ["tensor->data", "tensor->shape", "tensor"])
def test_tensors_are_read_only(folder, victim):
    main = f"""#include "weights.h"
    int main(void) {{
        const DLTensor *tensor = weights_find("matrix");
        *(volatile char *){victim} = 1;
    }}\n"""
    assert run(build(folder, main, "-Wl,-z,relro")).returncode == -signal.SIGSEGV


def test_exports_with_different_prefixes_link_into_one_program(ctx, tmp_path, compiler):
    prefixes = ["net", "Net", "net_table", "linux"]
    for number, prefix in enumerate(prefixes):
        to_c({"w": ctx.put(np.int32(number))}, tmp_path, prefix, embed=prefix != "Net")
    (tmp_path / "other.c").write_text(
        '#include "Net.h"\nconst DLTensor *elsewhere(void) { return Net_find("w"); }\n'
    )
    includes = "".join(f'#include "{prefix}.h"\n' * 2 for prefix in prefixes)
    main = f"""{includes}#include <stdio.h>
    const DLTensor *elsewhere(void);
    #define VALUE(tensor) *(const int32_t *)tensor->data
    int main(int argc, char **argv) {{
        if (Net_load(argv[argc - 1]) || elsewhere() != Net_find("w")) return 1;
        printf("%d %d %d %d", VALUE(net_find("w")), VALUE(elsewhere()),
               VALUE(net_table_find("w")), VALUE(linux_find("w")));
    }}\n"""
    sources = ["other.c", *(f"{prefix}.S" for prefix in prefixes)]
    program = build(tmp_path, main, "-std=gnu99", compiler=compiler, sources=sources)
    assert run(program, tmp_path / "Net.bin").stdout == "0 1 2 3"


def test_a_binary_from_another_export_stops_the_build(folder, compiler):
    (folder / "weights.bin").write_bytes(bytes(100))
    result = subprocess.run([compiler, "-c", "weights.S"], cwd=folder, capture_output=True)
    assert result.returncode != 0
    assert b"export them again" in result.stderr


@pytest.mark.ci
@pytest.mark.parametrize("compiler", ["gcc", "clang", "g++", "clang++"])
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("place", ["dlpack/dlpack.h", "dlpack.h", "vendor/their_dlpack.h"])
def test_the_real_dlpack_header_may_come_before_or_after(folder, compiler, ours_first, place):
    real = folder / place
    real.parent.mkdir(exist_ok=True)
    real.write_text(Path("/usr/include/dlpack/dlpack.h").read_text())
    includes = [f'#include "{place}"\n', '#include "weights.h"\n'][:: -1 if ours_first else 1]
    main = "".join(includes) + "DLManagedTensor managed;\n" + DUMP
    if place.startswith("vendor"):  # Hide the system's copy, as on a machine that has none.
        header = folder / "weights.h"
        header.write_text(header.read_text().replace('"dlpack/dlpack.h"', '"absent.h"'))
    assert_holds(dumped(build(folder, main, compiler=compiler)), ARRAYS)


@pytest.mark.ci
def test_over_2_gib_of_weights_link_and_stay_out_of_the_source(ctx, tmp_path):
    huge = ctx.put(np.arange(2**20, dtype=np.int32)).broadcast_to((513, 2**20))
    to_c({"huge": huge, "past it": ctx.put(np.int32(7))}, tmp_path)
    main = """#include <stdio.h>
    #include "weights.h"
    static int variable = 1, zeroed[4];
    int main(int argc, char **argv) {
        const int32_t *huge = weights_find("huge")->data, *past = weights_find("past it")->data;
        variable += ++zeroed[argc];
        printf("%d %d %d", huge[(513 << 20) - 1], *past, variable);
        return !argv;
    }\n"""
    try:
        for compiler in ("gcc", "clang"):
            # A build id is a hash of the whole program, and takes most of the linker's time.
            program = build(tmp_path, main, "-Wl,--build-id=none", compiler=compiler)
            assert run(program).stdout == f"{2**20 - 1} 7 2"
            program.unlink()
        assert (tmp_path / "weights.bin").stat().st_size > 2**31
        assert sum(path.stat().st_size for path in tmp_path.glob("weights.[hS]")) < 10_000
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


@pytest.mark.parametrize(
    "prefix",
    [
        *["", "1st", "my-net", "a b", "a/b", "../up", "é", "net\n", "a*/", "int"],
        *["stdint", "stdarg", "math", "alloca"],
    ],
)
def test_a_prefix_that_c_cannot_use_is_refused(ctx, tmp_path, prefix):
    with pytest.raises(ValueError, match="prefix"):
        to_c(put_all(ctx, ARRAYS), tmp_path / "out", prefix)
    assert os.listdir(tmp_path) == []


def test_a_name_that_c_cannot_look_up_is_refused(ctx, tmp_path):
    with pytest.raises(ValueError, match="NUL"):
        to_c({"a\0b": ctx.put(np.int8(1))}, tmp_path)
    assert os.listdir(tmp_path) == []
