"""Every way of installing gives a working `arena` outside the checkout."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks import native
from tests.c.support import install_library
from tests.test_docs import blocks

pytestmark = pytest.mark.ci

ROOT = Path(__file__).parents[1]
COMPILED = [
    "arena/_core.abi3.so",
    "arena/_targets/onnxruntime/ops/libtensor_arena_ops.so",
    "arena/onnx/quantization/_native.abi3.so",
    "arena/plan/_native.abi3.so",
]
USE = """
import arena, numpy as np
ctx = arena.Context("64MiB")
blobs = {"w": ctx.put(np.eye(3)).T * 2}
arena.export.save_safetensors(blobs, "w.safetensors")
assert arena.plan.pack([(0, 2, 64), (1, 3, 64)]).size == 128
assert "site-packages" in arena.__file__
"""


def run(*command, cwd=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= variables
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True, "check": True}
    return subprocess.run(command, cwd=cwd, **options).stdout


def install_and_use(requirement, folder, **variables):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv" / "bin"
    run(programs / "pip", "install", "--quiet", "--no-compile", requirement, **variables)
    run(programs / "python", "-c", USE, cwd=folder, **variables)
    export = ["export", "w.safetensors", "-o", "device", "--format", "c", "--json"]
    assert json.loads(run(programs / "arena", *export, cwd=folder, **variables))
    assert (folder / "device" / "weights.h").exists()
    return programs


def test_a_manylinux_wheel_and_the_c_library_built_from_the_sdist(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
    patchelf = native.from_conda_forge("patchelf") / "bin"  # Debian's is too old for auditwheel.
    repair = sys.executable, "-m", "auditwheel", "repair", *tmp_path.glob("*.whl")
    run(*repair, cwd=tmp_path, PATH=str(patchelf))
    (wheel,) = tmp_path.glob("wheelhouse/tensor_arena-*-cp311-abi3-manylinux*.whl")
    sources = run("git", "ls-files", "arena", cwd=tmp_path / "clone").splitlines()
    files = [each.filename for each in zipfile.ZipFile(wheel).infolist() if not each.is_dir()]
    # Nothing is grafted in, so the operator library also loads from a bundle's folder.
    shipped = [name for name in files if ".dist-info/" not in name]
    assert sorted(shipped) == sorted(sources + COMPILED)

    no_compiler = {"PATH": str(tmp_path / "venv" / "bin"), "PIP_ONLY_BINARY": ":all:"}
    programs = install_and_use(wheel, tmp_path, **no_compiler)
    process = subprocess.run([programs / "arena", "inspect", "x.onnx"], capture_output=True)
    assert process.returncode == 1 and b'pip install "tensor-arena[onnx]"' in process.stderr
    # The README's first screen, with only what its own command installs.
    (_, install), (_, code), *_ = blocks(ROOT / "README.md")
    _, *arguments = shlex.split(install.replace(".[", f"{wheel}["), comments=True)
    run(programs / "pip", *arguments, "--quiet", "--no-compile", **no_compiler)
    code = code.replace("Loader()", "Loader('store')")
    assert run(programs / "python", "-c", code, cwd=tmp_path) == "Kittens like fish.\n"
    run(programs / "python", ROOT / "tests/shipping/installed.py", cwd=tmp_path, **no_compiler)

    (sdist,) = tmp_path.glob("tensor_arena-*.tar.gz")
    run("tar", "xf", sdist, cwd=tmp_path)
    installed = install_library(tmp_path, tmp_path / sdist.name.removesuffix(".tar.gz") / "csrc")
    assert any(installed.rglob("libtensor_arena.so"))


def test_an_install_from_git_with_an_extra(tmp_path):
    # The pip that comes with Python 3.11 takes a URL without a host for a path.
    url = ROOT.as_uri().replace("file://", "git+file://localhost")
    programs = install_and_use(f"tensor-arena[demo] @ {url}", tmp_path)
    story = run(programs / "python", ROOT / "examples/demo.py", cwd=tmp_path)
    assert (story.count("compiled"), story.count("found")) == (7, 7)
    assert "matched the model's" in story and " 0 new blobs" in story
    assert (tmp_path / "build/demo.png").exists()


def test_cibuildwheel_makes_one_wheel_for_each_architecture():
    options = "--platform", "linux", "--print-build-identifiers"
    builds = run(sys.executable, "-m", "cibuildwheel", *options, cwd=ROOT).split()
    assert sorted(builds) == ["cp311-manylinux_aarch64", "cp311-manylinux_x86_64"]


def test_actionlint_accepts_the_workflows():
    workflows = [*ROOT.glob(".github/workflows/*.yml")]
    assert any("run: .ci/run" in workflow.read_text() for workflow in workflows)
    run(native.from_conda_forge("actionlint") / "bin" / "actionlint", *workflows)
