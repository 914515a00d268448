"""A bundle that was made here gives its answers on other CPUs, which qemu stands in for."""

import os
import shutil
import sys
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from arena.jit import Loader, bundle, open_bundle, ops_library
from benchmarks import models, native
from tests.c.support import CSRC, output_of
from tests.ops.support import BFLOAT16, build, normal
from tests.shipping.memory import LIBRARY
from tests.shipping.support import embed, embed_in_python, write_adapter

pytestmark = pytest.mark.ci

CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
IDS = [[3, 1, 4, 1, 5, 9, 2, 6, 74], [7]]  # Kernels treat one row and many differently.


def encoder():
    """It has matrices of each float type, and filters that onnxruntime reorders for the CPU."""
    text = """(int64[1, n] input_ids) => (float[1, n, 96] y) {
        rows = Gather(table, input_ids)
        a = MatMul(rows, halves)  b = Tanh(a)
        w = Transpose("fc.weight")  c = MatMul(b, w)  d = Add(c, bias)
        image_shape = Constant<value_ints = [-1, 24, 2, 2]>()  image = Reshape(d, image_shape)
        e = Conv<pads = [1, 1, 1, 1]>(image, filters)
        shape = Constant<value_ints = [1, -1, 96]>()  f = Reshape(e, shape)
        y = MatMul(f, last)
    }"""
    weights = {"table": normal(75, 128, fits=BFLOAT16), "halves": normal(128, 96, fits="f2")}
    weights |= {"fc.weight": normal(96, 96), "bias": normal(96), "filters": normal(24, 24, 3, 3)}
    return build(text, last=normal(96, 96, seed=1, fits=BFLOAT16), **weights)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The bundle, and for each way to run it the arguments, the answer here, and a tolerance."""
    folder = tmp_path_factory.mktemp("shipped")
    onnx.save(encoder(), source := folder / "encoder.onnx")
    poet = write_adapter(folder / "poet", "fc", 96)
    with Loader(folder / "store") as loader:
        variants = {
            "floats": loader.compile(source, kernels="arena", adapters=[poet]),
            "8": loader.compile(source, kernels="arena", bits=8),
            "4": loader.compile(source, kernels="arena", bits=4),
            "plain": loader.compile(source, kernels="onnxruntime"),
        }
        bundle(variants, folder / "device")
        merged = loader.compile(source, adapter=poet).session()
    open_bundle(folder / "device")["floats"].save_adapter(poet, folder / "device/poet.onnx_adapter")
    # Rounded activations magnify the last bits, and the fallback rounds none.
    return folder / "device", [
        (["floats.onnx"], embed_in_python(source, IDS), 1e-5),
        (["floats.onnx", "poet.onnx_adapter"], embed_in_python(merged, IDS), 1e-5),
        (["plain.onnx"], embed_in_python(source, IDS), 1e-5),
        (["8.onnx"], embed_in_python(variants["8"].session(), IDS), 0.01),
        (["4.onnx"], embed_in_python(variants["4"].session(), IDS), 0.01),
    ]


@pytest.fixture(scope="module")
def aarch64(tmp_path_factory):
    """The C++ example on the onnxruntime of the aarch64 wheel, and the operator library."""
    folder = tmp_path_factory.mktemp("aarch64")
    wheel = "--platform=manylinux_2_28_aarch64", "--only-binary=:all:", "onnxruntime"
    output_of(sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, *wheel)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        (name,) = (name for name in archive.namelist() if "libonnxruntime.so" in name)
        (runtime := folder / "libonnxruntime.so.1").write_bytes(archive.read(name))
    compiler = "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    program = native.build_embed(
        folder / "embed", *CROSS, compiler, f"-DONNXRUNTIME_LIBRARY={runtime}"
    )
    compiler = "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
    output_of("cmake", "-S", CSRC, "-B", folder / "ops", *CROSS, compiler)
    output_of("cmake", "--build", folder / "ops", "--target", "tensor_arena_ops")
    return program, folder / "ops" / LIBRARY


def arm_root(folder, cpu):
    """The files that qemu shows in place of ours. onnxruntime crashes on an x86 /proc/cpuinfo."""
    part = {"cortex-a53": "0xd03", "neoverse-n1": "0xd0c"}[cpu]
    fields = f"CPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\nCPU part: {part}\n"
    cores = (f"processor: {core}\n{fields}CPU revision: 0\n\n" for core in range(os.cpu_count()))
    (folder / "proc").mkdir(parents=True)
    (folder / "proc" / "cpuinfo").write_text("".join(cores))
    (folder / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return folder


@pytest.fixture
def machine(request, tmp_path):
    """The command that runs the example on a CPU, and the operator library for it."""
    family, cpu = request.param.split()
    if family == "x86_64":
        program, library = request.getfixturevalue("program"), ops_library()
        return ["qemu-x86_64", "-cpu", cpu, program], library
    program, library = request.getfixturevalue("aarch64")
    return ["qemu-aarch64", "-L", arm_root(tmp_path / "root", cpu), "-cpu", cpu, program], library


def copy_for_device(source, folder, library):
    """With a library, the graphs lose their functions, so that only its kernels can answer."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(LIBRARY))
    if library:
        shutil.copy(library, folder)
        for path in folder.glob("*.onnx"):
            model = onnx.load(path, load_external_data=False)
            model.ClearField("functions")
            path.write_bytes(model.SerializeToString())
    return folder


AVX2, NO_AVX = "x86_64 Haswell", "x86_64 Nehalem"
NEON, NEON_DOT = "aarch64 cortex-a53", "aarch64 neoverse-n1"


@pytest.mark.parametrize(
    ("machine", "with_library"),
    [
        (AVX2, True),
        (AVX2, False),
        (NO_AVX, True),
        (NEON, True),
        (NEON_DOT, True),
        (NEON_DOT, False),
    ],
    indirect=["machine"],
)
def test_each_layout_filters_and_an_adapter(shipped, machine, with_library, tmp_path):
    (made, runs), (command, library) = shipped, machine
    device = copy_for_device(made, tmp_path / "device", with_library and library)
    for files, expected, tolerance in runs:
        rows, memory = embed([*command, *(device / file for file in files)], IDS, device)
        assert_allclose(rows, expected, atol=tolerance, err_msg=str(files))
        assert memory.has_kernels == with_library
    answers = [expected for _, expected, _ in runs]
    assert np.abs(answers[1] - answers[0]).max() > 0.02 < np.abs(answers[4] - answers[3]).max()


@pytest.mark.parametrize("machine", [AVX2, NEON_DOT], indirect=True)
def test_minilm_whose_graph_was_optimised_here(minilm, sentences, machine, tmp_path):
    command, library = machine
    device = copy_for_device(minilm, tmp_path / "device", library)
    assert (device / "minilm.portable").exists()
    rows, _ = embed([*command, device / "minilm.onnx"], sentences[:1], device)
    assert_allclose(rows, embed_in_python(models.path("minilm"), sentences[:1]), atol=1e-5)
