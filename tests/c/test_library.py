"""libtensor_arena as its users get it: the header, the symbols, and the installed files."""

import importlib.util
import itertools
import os
import re
from pathlib import Path

import pytest

import arena
from tests.c.support import CC, CSRC, ROOT, STRICT, install_library, output_of, symbols

HEADER = CSRC / "include" / "tensor_arena.h"

# What was released. Programs are linked against these, so lines are only ever added.
RELEASED = """
int tarena_version(void);
const char *tarena_last_error(void);
tarena *tarena_open(const tarena_options *);
void tarena_close(tarena *);
tarena_status tarena_get_stats(tarena *, tarena_stats *);
tarena_status tarena_put(tarena *, const DLTensor *, uint64_t *);
tarena_status tarena_build(tarena *, DLDataType, int32_t, const int64_t *,
                           int (*)(void *, const DLTensor *), void *, uint64_t *);
tarena_status tarena_map_file(tarena *, DLDataType, int32_t, const int64_t *, const char *,
                              uint64_t, uint64_t *);
tarena_status tarena_view(tarena *, uint64_t, DLManagedTensorVersioned **);
bool tarena_is_live(tarena *, uint64_t);
tarena_status tarena_gc(tarena *, const uint64_t *, size_t);
tarena_status tarena_gc_traced(tarena *, int (*)(void *, tarena_roots *), void *);
tarena_status tarena_keep(tarena_roots *, uint64_t);
tarena_status tarena_checkpoint(tarena *, uint64_t *);
tarena_status tarena_commit(tarena *, uint64_t);
tarena_status tarena_rollback(tarena *, uint64_t);
"""
FUNCTIONS = set(re.findall(r"(tarena_\w+)\(", RELEASED))
STATUSES = "OK STALE INVALID NO_MEMORY OVER_BUDGET NO_CHECKPOINT IO_ERROR BAD_FILE CANCELLED"
FIELDS = {
    "tarena_options": "size budget spill_dir",
    "tarena_stats": "size live_tensors live_bytes resident_bytes peak_resident_bytes pinned_bytes "
    "spilled_bytes",
}

# What the code above csrc/os may take from the C library. None of it is a system call.
PLAIN_C = re.compile(r"_*(mem\w+|str\w+|[cm]alloc|free|qsort|llabs|vsnprintf\w*|assert_fail)")
FROM_THE_COMPILER = re.compile(r"_+(cpu_\w+|stack_chk_\w+|tls_get_addr|GLOBAL_\w+|aarch64_\w+)")


def check_syntax(text, *command):
    output_of(
        *command, *STRICT, "-pedantic", "-fsyntax-only", f"-I{HEADER.parent}", "-", input=text
    )


def test_released_signatures_statuses_and_fields_stay_as_they_are():
    facts = [f"TARENA_{name} == {number}" for number, name in enumerate(STATUSES.split())]
    for struct, fields in FIELDS.items():
        facts += [f"offsetof({struct}, {name}) == {8 * i}" for i, name in enumerate(fields.split())]
    assertions = "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    check_syntax(f"#include <tensor_arena.h>\n{RELEASED}{assertions}", CC, "-xc", "-std=c11")
    assert set(re.findall(r"TARENA_API [^(]*?(tarena_\w+)\(", HEADER.read_text())) == FUNCTIONS


@pytest.mark.ci
def test_calls_go_one_way_with_small_frames_and_only_the_os_layer_calls_the_system(tmp_path):
    order = re.findall(r'#include "(.*\.c)"', (CSRC / "library.c").read_text())
    layers = [layer for layer, _ in itertools.groupby(name.split("/")[0] for name in order)]
    assert layers == ["os", "kernels", "heap", "api"]
    others = {str(path.relative_to(CSRC)) for layer in layers for path in CSRC.glob(f"{layer}/*.c")}
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-fno-inline", "-Wstack-usage=4096", *STRICT]
    below = set()
    for name in [*order, *sorted(others - {*order}, reverse=True)]:
        output_of("gcc", *flags, f"-I{CSRC}", "-c", CSRC / name, "-o", tmp_path / "part.o")
        defined = symbols("--defined-only", "--extern-only", tmp_path / "part.o")
        foreign = symbols("--undefined-only", tmp_path / "part.o") - below
        if name.startswith("os/"):
            assert not [call for call in foreign if call.startswith(("os_", "backend_"))], name
        else:
            foreign = itertools.filterfalse(FROM_THE_COMPILER.fullmatch, foreign)
            assert not [call for call in foreign if not PLAIN_C.fullmatch(call)], name
        assert name.startswith("api/") or not [f for f in defined if "arena_" in f], name
        below |= defined


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    # Installed files must not depend on where they were installed.
    return install_library(folder).rename(folder / "moved")


def library_folder(installed):
    return next(installed.rglob("libtensor_arena.a")).parent


@pytest.mark.ci
def test_both_libraries_define_the_released_symbols_and_no_others(installed):
    library = library_folder(installed) / "libtensor_arena"
    assert symbols("--defined-only", "--dynamic", library.with_suffix(".so")) == FUNCTIONS
    assert symbols("--defined-only", "--extern-only", library.with_suffix(".a")) == FUNCTIONS
    assert "abort" not in symbols("--undefined-only", library.with_suffix(".a"))
    assert "__assert_fail" not in symbols("--undefined-only", library.with_suffix(".a"))


def manual_block(language):
    page = (ROOT / "docs" / "c.md").read_text()
    return re.search(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.ci
@pytest.mark.parametrize("target", ["tensor_arena", "tensor_arena_static"])
def test_the_manuals_client_builds_with_find_package(installed, tmp_path, target):
    (tmp_path / "client.c").write_text(manual_block("c"))
    project = manual_block("cmake").replace("::tensor_arena", f"::{target}")
    (tmp_path / "CMakeLists.txt").write_text(project)
    output_of("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={installed}")
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "client") == manual_block("text")


@pytest.mark.ci
@pytest.mark.parametrize("compiler", ["gcc -std=c11", "gcc -static", "clang++ -xc++ -std=c++17"])
def test_the_manuals_client_builds_with_pkg_config(installed, tmp_path, compiler):
    libraries = library_folder(installed)
    environment = os.environ | {"PKG_CONFIG_PATH": f"{libraries}/pkgconfig"}
    version = output_of("pkg-config", "--modversion", "tensor-arena", env=environment)
    assert version.strip() == arena.__version__
    flags = output_of(
        "pkg-config", "--static", "--cflags", "--libs", "tensor-arena", env=environment
    )
    (tmp_path / "client.c").write_text(manual_block("c"))
    output_of(*compiler.split(), *STRICT, "-pedantic", "client.c", *flags.split(), cwd=tmp_path)
    assert output_of(tmp_path / "a.out", env={"LD_LIBRARY_PATH": libraries}) == manual_block("text")


@pytest.mark.ci
@pytest.mark.parametrize("compiler", ["gcc -xc -std=c11", "g++ -xc++ -std=c++17"])
def test_the_header_works_before_after_and_without_each_dlpack_h(tmp_path, compiler):
    torch = Path(importlib.util.find_spec("torch").origin).parent / "include/ATen/dlpack.h"
    arena.export.to_c({"w": arena.Context().put(1.0)}, tmp_path)
    ours = "#include <tensor_arena.h>\n"
    use = "DLManagedTensorVersioned view; int code = kDLBool + kDLFloat8_e5m2 + kDLCPU;\n"
    use += "tarena_options options = TARENA_OPTIONS_INIT; tarena_stats stats = TARENA_STATS_INIT;\n"
    # Debian's is on the include path, except for a freestanding build.
    builtin = output_of("gcc", "-print-file-name=include").strip()
    for paths in [], ["-nostdinc", "-ffreestanding", f"-isystem{builtin}"]:
        check_syntax(ours + use, *compiler.split(), *paths)
        for header in "/usr/include/dlpack/dlpack.h", torch:
            theirs = f'#include "{header}"\n'
            for text in theirs + ours, ours + theirs:
                check_syntax(text + use, *compiler.split(), *paths, "-Wno-pedantic")
    exported = f'#include "{tmp_path}/weights.h"\n'
    for text in exported + ours, ours + exported:
        check_syntax(text + use, *compiler.split())


@pytest.mark.ci
def test_one_mlir_context_stays_flat_over_100_compilations(installed, tmp_path):
    prefixes = f"-DCMAKE_PREFIX_PATH={installed};/usr/lib/llvm-19"
    example = ROOT / "examples" / "mlir_client"
    output_of("cmake", "-S", example, "-B", tmp_path, prefixes, "-DCMAKE_CXX_FLAGS=-Werror")
    output_of("cmake", "--build", tmp_path)

    def first_and_last_report(*arguments):
        names, *rows = map(str.split, output_of(tmp_path / "mlir_client", *arguments).splitlines())
        return [dict(zip(names, map(int, row), strict=True)) for row in (rows[0], rows[-1])]

    first, last = first_and_last_report()
    assert last["compilations"] == last["commits"] == last["rollbacks"] == 100
    assert all(last[name] == first[name] for name in ("tensors", "resources", "arena_KiB"))
    assert last["process_KiB"] < first["process_KiB"] + 512
    first, last = first_and_last_report("--no-gc")
    assert last["process_KiB"] > first["process_KiB"] + 200 * 1024
