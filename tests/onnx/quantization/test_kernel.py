"""Every C kernel gives the bits of onnxruntime's quantiser."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.onnx.transforms.support import onnxruntime_quantized, rounded

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc" / "quantize"
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"]
BLOCKS_AND_LENGTHS = [(16, 1), (16, 17), (16, 33), (32, 576), (32, 100), (64, 131), (256, 600)]


def build(folder, compiler, *flags):
    sources = [HERE / "run_kernel.c", *CSRC.glob("*.c")]
    subprocess.run([compiler, *FLAGS, *flags, *sources, "-lm", "-o", folder / "run"], check=True)
    return folder / "run"


def awkward_rows(length, bits, dtype):
    """Ordinary weights, ties of rounding and their neighbours, equal ends, zeros and extremes."""
    random, mid, limits = np.random.default_rng(length), 2 ** (bits - 1), np.finfo(dtype)
    halves = random.integers(-2 * mid, 2 * mid + 1, (8, length)).astype(dtype) / 2
    halves[:, ::16] = -mid
    uniform = random.uniform(-1, 1, (4, length))
    rows = [
        random.normal(size=(200, length)),
        halves,
        halves * 0.3,
        np.nextafter(halves, dtype(0)),
        np.sign(uniform),
        np.abs(uniform),
        uniform * 0,
        uniform * limits.max,
        *(uniform * limits.tiny * factor for factor in (1e-6, 1e-2, 1, 50)),
    ]
    return np.concatenate(rows).astype(dtype)


def results(command, rows, bits, block, half_scales=False):
    """What each kernel gives, by its name."""
    scales = 2 if half_scales else int(rows.dtype == np.float16)
    arguments = map(str, [bits, block, scales, *rows.shape])
    weights = rows.astype("f4").tobytes()
    done = subprocess.run([*command, *arguments], input=weights, capture_output=True)
    assert done.returncode == 0, done.stderr
    blocks = len(rows), -(-rows.shape[1] // block)
    fields = [
        ("codes", "u1", (*blocks, block * bits // 8)),
        ("scales", "f4", blocks),
        ("squares", "f8", (len(rows), 2)),
    ]
    return dict(zip(done.stderr.decode().split(), np.frombuffer(done.stdout, fields), strict=True))


def check_kernels(*command):
    cases = [(b, k, bits) for b, k in BLOCKS_AND_LENGTHS for bits in (4, 8)]
    for dtype in np.float32, np.float16:
        for block, length, bits in cases:
            rows = awkward_rows(length, bits, dtype)
            codes, scales = onnxruntime_quantized(rows, bits, block)
            exact = rows.astype("f8")
            squares = (np.stack([exact - rounded(rows, bits, block), exact], 1) ** 2).sum(-1)
            counts = np.abs(exact).max(1) > 1e-30
            for found in results(command, rows, bits, block).values():
                assert_array_equal(found["codes"], codes)
                assert found["scales"].tobytes() == scales.astype("f4").tobytes()
                assert_allclose(found["squares"][counts], squares[counts], rtol=1e-4)
                assert np.isfinite(found["squares"]).all()

    rows = awkward_rows(64, 8, np.float32) * np.resize([1, 1e-3, 0.5], (256, 1)).astype("f4")
    wanted = np.abs(onnxruntime_quantized(rows, 8)[1])
    fits = (((wanted >= 2**-22) & (wanted <= 65504)) | (wanted == 0)).all(axis=1)
    nearest = wanted[fits].astype("f2")
    above = np.where(nearest < wanted[fits], np.nextafter(nearest, np.float16(np.inf)), nearest)
    for found in results(command, rows, 8, 32, half_scales=True).values():
        assert_array_equal(np.isfinite(found["squares"]).all(axis=1), fits)
        assert_array_equal(np.abs(found["scales"][fits]), above)

    flawed = np.where(np.eye(40), np.array([[[np.nan]], [[np.inf]], [[-np.inf]]]), 0)
    flawed = np.concatenate([flawed, flawed + 1]).reshape(-1, 40).astype("f4")
    kernels = results(command, flawed, 4, 32)
    assert not any(np.isfinite(found["squares"]).any() for found in kernels.values())
    return list(kernels)


def test_on_this_machine(tmp_path):
    kernels = check_kernels(build(tmp_path, os.environ.get("CC", "cc"), "-O1"))
    has_avx2 = np._core._multiarray_umath.__cpu_features__.get("AVX2", False)
    assert ("avx2" in kernels, kernels[-1]) == (has_avx2, "portable")


@pytest.mark.ci
def test_under_sanitizers(tmp_path):
    flags = ["-O2", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert "portable" in check_kernels("setarch", "-R", build(tmp_path, "clang", *flags))


@pytest.mark.ci
def test_on_aarch64(tmp_path):
    program = build(tmp_path, "aarch64-linux-gnu-gcc", "-O3", "-static")
    assert check_kernels("qemu-aarch64", program) == ["neon", "portable"]
