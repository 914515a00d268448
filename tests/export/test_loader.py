"""The export that takes its binary at run time."""

import os
import struct

import numpy as np
import pytest

import arena
from arena.export import to_c
from tests.export.support import DUMP, assert_holds, build, contents, dumped, noise, put_all, run

# The biases are equal here and differ after training, so the two binaries differ in size.
FRESH = {"bias1": np.zeros(40, "f4"), "bias2": np.zeros(40, "f4"), "w": noise("f4", (4, 6))}
TRAINED = {name: noise("f4", a.shape, seed) for seed, (name, a) in enumerate(FRESH.items(), 1)}


def export(arrays, folder):
    with arena.Context() as ctx:
        to_c(put_all(ctx, arrays), folder, embed=False)
    return folder / "weights.bin"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    binary = export(FRESH, tmp_path_factory.mktemp("program"))
    binary.unlink()
    return build(binary.parent, DUMP, "-DLOAD")


@pytest.mark.parametrize("arrays", [FRESH, TRAINED])
def test_one_program_takes_any_values(program, tmp_path, arrays):
    assert_holds(dumped(program, export(arrays, tmp_path)), arrays)


def test_new_values_change_no_source(tmp_path):
    fresh, trained = (contents(export(a, tmp_path).parent) for a in (FRESH, TRAINED))
    assert [name for name in fresh if fresh[name] != trained[name]] == ["weights.bin"]


def test_the_binary_of_an_embedded_export_serves_too(ctx, program, tmp_path):
    to_c(put_all(ctx, TRAINED), tmp_path, "other")
    assert_holds(dumped(program, tmp_path / "other.bin"), TRAINED)


@pytest.mark.parametrize(
    "arrays",
    [
        FRESH | {"w": FRESH["w"].reshape(6, 4)},
        FRESH | {"w": FRESH["w"].view("i4")},
        FRESH | {"extra": np.zeros(0)},
        {name.replace("w", "x"): array for name, array in FRESH.items()},
    ],
)
def test_another_layout_is_refused(program, tmp_path, arrays):
    result = run(program, export(arrays, tmp_path))
    assert result.returncode == 1
    assert "other names, dtypes or shapes" in result.stderr


def patched(offset, layout, value):
    patch = struct.pack(layout, value)
    return lambda data: data[:offset] + patch + data[offset + len(patch) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a binary from"),
        (lambda data: data[:63], "not a binary from"),
        (lambda data: b"<html>" + data, "not a binary from"),
        (lambda data: data[:-1], "size"),
        (lambda data: data + b"\0", "size"),
        (patched(8, "<I", 2), "version"),
        (patched(12, "<I", 4), "header"),
        (patched(24, "<Q", 2**64 - 1), "header"),
        (patched(80, "<Q", 0), "offset"),
        (patched(80, "<Q", 193), "offset"),
        (patched(64, "<Q", 384), "offset"),
        (patched(80, "<Q", 2**64 - 64), "offset"),
    ],
)
def test_a_damaged_binary_is_refused(program, tmp_path, damage, message):
    binary = export(FRESH, tmp_path)
    binary.write_bytes(damage(binary.read_bytes()))
    result = run(program, binary)
    assert result.returncode == 1
    assert message in result.stderr


def test_what_is_no_file_is_refused(program, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert run(program, tmp_path / "missing").stderr == "No such file or directory"
    assert "not a binary" in run(program, tmp_path).stderr
    assert "not a binary" in run(program, tmp_path / "pipe").stderr


LIFE = r"""
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include "weights.h"

static int mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    int count = 0;
    while (fgets(line, sizeof line, maps)) count += strstr(line, "weights.") != NULL;
    fclose(maps);
    return count;
}

int main(int argc, char **argv) {
    static char flash[4096] __attribute__((aligned(64)));
    size_t size = fread(flash, 1, sizeof flash, fopen(argv[1], "rb"));
    int next_descriptor = dup(0);
    close(next_descriptor);
    assert(argc == 3 && !weights_find("w"));

    for (int round = 0; round < 3; round++) assert(!weights_load(argv[1]));
    const void *loaded = weights_find("w")->data;
    assert(weights_load(argv[2]) && weights_attach(flash, size - 1) && weights_attach(NULL, size));
    assert(weights_find("w")->data == loaded && mappings() == 1 && dup(0) == next_descriptor);

    assert(!weights_attach(flash, size) && mappings() == 0);
    assert(weights_find("w")->data == flash + size - 4 * 6 * sizeof(float));
    weights_unload();
    weights_unload();
    assert(!weights_find("w"));

    memmove(flash + 8, flash, size);
    assert(strstr(weights_attach(flash + 8, size), "multiple of 64"));
    return 0;
}
"""


def test_a_failure_keeps_the_earlier_weights_and_nothing_leaks(tmp_path, compiler):
    binary = export(FRESH, tmp_path)
    result = run(build(tmp_path, LIFE, compiler=compiler), binary, tmp_path / "weights.h")
    assert (result.returncode, result.stderr) == (0, "")


FUZZ = r"""
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>
#include "weights.h"

int main(int argc, char **argv) {
    static unsigned char good[4096];
    size_t good_size = fread(good, 1, sizeof good, fopen(argv[1], "rb"));
    long accepted = 0, rounds = atol(argv[argc - 1]);
    srand(1);
    for (long round = 0; round < rounds; round++) {
        uint64_t size = rand() % 2 ? good_size : 1 + rand() % good_size;
        void *block;
        if (posix_memalign(&block, 64, size)) return 1;
        unsigned char *bytes = memcpy(block, good, size);
        if (size >= 24) memcpy(bytes + 16, &size, 8);
        for (int flips = rand() % 3; flips > 0; flips--)
            bytes[rand() % (size < 96 ? size : 96)] ^= 1 << rand() % 8;
        if (!weights_attach(bytes, size)) {
            accepted++;
            memset(weights_find("bias1")->data, 0, 160);
            memset(weights_find("bias2")->data, 0, 160);
            memset(weights_find("w")->data, 0, 96);
            weights_unload();
        }
        free(block);
    }
    printf("%ld", accepted);
    return 0;
}
"""


@pytest.mark.ci
def test_no_mutation_leads_the_loader_or_a_tensor_outside_the_binary(tmp_path):
    binary = export(TRAINED, tmp_path)
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    result = run(build(tmp_path, FUZZ, *sanitizers, compiler="gcc"), binary, "300000")
    assert (result.returncode, result.stderr) == (0, "")
    assert 10_000 < int(result.stdout) < 150_000
