"""Keys of recipes, and the operations that hosts add."""

import os
import platform
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3

import arena
from arena._host import recipes
from arena._host.recipes import Blockwise, Elementwise, key
from arena._lazy import keys
from tests.core.recipes import assert_reads_as
from tests.core.support import run_python

VALUES = np.arange(16, dtype="f4").reshape(4, 4)


def _ends(blocks, *, out, gain=1):
    assert blocks.flags.c_contiguous and out.flags.c_contiguous
    out[...] = blocks[:, [0, -1]] * gain


ENDS = Blockwise("ends", 1, _ends)
SHIFT = Elementwise("shift", 1, lambda x, y, *, out, by: np.add(x * by, y, out=out))

PORTABLE = [
    *(lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[:3], lambda x: x.reshape(2, 8)),
    *(lambda x: x + 1, lambda x: x + 1.0, lambda x: x + True, lambda x: x + np.float32(1)),
    *(lambda x: x * 0.0, lambda x: x * -0.0, lambda x: x - 2, lambda x: 2 - x, np.sqrt),
    *(lambda x: x - x.T, lambda x: x.T - x, lambda x: np.where(x > 1, x, 0)),
    *(lambda x: x.astype("f2"), lambda x: x.astype(ml_dtypes.bfloat16), lambda x: x.astype(">f4")),
    *(lambda x: x.view(ml_dtypes.float8_e4m3fn), lambda x: x.view(ml_dtypes.float8_e4m3fnuz)),
    *(
        lambda x: x.view([("a", "f4")]),
        lambda x: x.view([("b", "f4")]),
        lambda x: x.view("i4") >> 1,
    ),
    *(lambda x: divmod(x.view("i4"), 3)[0], lambda x: divmod(x.view("i4"), 3)[1]),
    *(lambda x: x.pad((0, 1)), lambda x: x.pad((1, 0)), lambda x: x.pad((1, 0), 2)),
    *(lambda x: arena.concatenate([x, x.T]), lambda x: arena.concatenate([x.T, x])),
    *(lambda x: x.take([0, 1, 3, 2]), lambda x: x.take([0, 1, 3, 2], 1), lambda x: x.take([1] * 4)),
    *(lambda x: x @ x, lambda x: x.max(0), lambda x: x.max(1), lambda x: x.min(1)),
    *(lambda x: x.sum(0), lambda x: x.mean(0)),
    lambda x: ENDS(x, block=4, width=2, dtype="f4"),
    lambda x: ENDS(x, block=4, width=2, dtype="f4", gain=2),
    lambda x: Blockwise("ends", 2, _ends)(x, block=4, width=2, dtype="f4"),
]
OF_THE_MACHINE = [
    *(np.exp, lambda x: x**0.3, lambda x: x.astype("i1"), lambda x: np.maximum(x, 0)),
    *(lambda x: x * 1j, lambda x: np.add(x, 1, dtype="i4", casting="unsafe")),
    lambda x: SHIFT(x, 1, dtype="f4", by=2),
]


def all_keys(ctx, kinds=(*PORTABLE, *OF_THE_MACHINE)):
    return [key(recipe(ctx.put(VALUES))).hex() for recipe in kinds]


def test_recipes_that_differ_have_different_keys(ctx):
    assert len(set(all_keys(ctx))) == len(PORTABLE) + len(OF_THE_MACHINE)
    assert key(ctx.put(VALUES) + 1) != key(ctx.put(VALUES + 1) + 1)


def test_another_process_finds_the_same_keys(ctx):
    code = "import arena, tests.core.test_keys as t; print(*t.all_keys(arena.Context()))"
    other = run_python(code, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert other.stdout.split() == all_keys(ctx), other.stderr


def test_only_the_steps_that_a_cpu_can_change_depend_on_it(ctx, monkeypatch):
    portable, others = all_keys(ctx, PORTABLE), all_keys(ctx, OF_THE_MACHINE)
    monkeypatch.setattr(keys, "_machine", lambda: ("another CPU",))
    assert all_keys(ctx, PORTABLE) == portable
    assert not set(all_keys(ctx, OF_THE_MACHINE)) & set(others)


def test_a_new_numpy_changes_the_keys_of_sums_and_not_those_of_products(ctx, monkeypatch):
    blob = ctx.put(VALUES)
    before = key(blob.sum()), key(blob @ blob + 1)
    monkeypatch.setattr(np, "__version__", "9.0")
    assert (key(blob.sum()) == before[0], key(blob @ blob + 1) == before[1]) == (False, True)


def test_equal_recipes_are_two_blobs_with_one_key_wherever_their_bytes_lie(ctx, tmp_path):
    (tmp_path / "w").write_bytes(b"abc" + VALUES.tobytes())
    sources = [ctx.put(VALUES)] * 2 + [
        ctx.adopt(VALUES),
        ctx.map_file(tmp_path / "w", "f4", (4, 4), 3),
    ]
    blobs = [source.T * 2 for source in sources]
    assert len(set(blobs)) == 4 and len(set(map(key, blobs))) == 1
    assert [recipes.origin(each) for each in (*sources[1:], blobs[0])] == [
        *("stored", "adopted", "mapped", "lazy")
    ]
    assert recipes.file_range(sources[3][1:])[3:] == (19, 48)
    assert recipes.file_range(sources[3].T) is None


def test_an_unknown_callable_is_legal_and_has_no_key_until_it_is_named(ctx):
    from numpy._core._umath_tests import always_error  # a ufunc that is not one of NumPy's own

    blob = ctx.put(VALUES.astype("f8"))
    assert key(always_error(blob, 1).T + 1, pytest.fail) is None
    assert key(SHIFT(blob, 1, dtype="f8", by=[2])) is None
    assert SHIFT(blob, np.ones(4), dtype="f8", by=[2]).numpy()[0].tolist() == [1, 3, 5, 7]
    recipes.name_ufunc(always_error, "error", 1)
    assert key(always_error(blob, 1)) is not None


def test_a_deep_shared_recipe_asks_once_for_each_source(ctx):
    source = blob = ctx.put(VALUES)
    for _ in range(3000):
        blob = blob + blob
    asked = []
    assert len(key(blob, lambda leaf: asked.append(leaf) or b"")) == 32 and asked == [source]


def test_a_freed_blob_has_no_key(ctx):
    blob = ctx.put(VALUES).T
    ctx.gc([])
    with pytest.raises(arena.StaleBlobError):
        key(blob)


def test_a_hosts_blockwise_operation_streams_and_can_be_read_in_part(tmp_path):
    array = np.random.default_rng(0).normal(size=(640, 700)).astype("f4")
    expected = array.T.reshape(700, 20, 32)[..., [0, -1]].reshape(700, 40) * 3
    with arena.Context("1MiB") as ctx:
        blob = ENDS(ctx.adopt(array).T, block=32, width=2, dtype="f4", gain=3)
        assert_reads_as(blob, expected, tmp_path)
        assert_reads_as(blob[5:, 3:8].T, expected[5:, 3:8].T, tmp_path)
        with pytest.raises(ValueError, match="blocks of 32"):
            ENDS(ctx.adopt(array), block=32, width=2, dtype="f4")


def test_the_digest_of_a_blob_is_blake3_of_its_bytes(ctx):
    array = np.arange(12, dtype="f4").reshape(3, 4)
    assert recipes.content_digest(ctx.put(array).T) == blake3(array.T.tobytes()).digest()


@pytest.mark.ci
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this Python on other x86 CPUs")
def test_the_fingerprint_and_the_kernels_follow_the_cpu():
    # OpenBLAS obeys this variable even on a CPU that lacks the instructions.
    environment = {name: text for name, text in os.environ.items() if name != "OPENBLAS_CORETYPE"}

    def on(*runner):
        script = (
            "from arena._host.recipes import *; print(cpu_fingerprint(), instructions_in_use())"
        )
        command = [*runner, sys.executable, "-c", script]
        return subprocess.check_output(command, env=environment, text=True).split()

    newer, older = on("qemu-x86_64", "-cpu", "Haswell"), on("qemu-x86_64", "-cpu", "Nehalem")
    assert on()[0] == recipes.cpu_fingerprint() and newer[0] != older[0]
    assert (newer[1], older[1]) == ("avx2", "reference")
