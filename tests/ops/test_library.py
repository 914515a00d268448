"""The operator library as a file: what it needs, and where it builds and runs."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from arena._targets.onnxruntime.ops import library_path
from benchmarks import native
from tests.c.support import CC, CSRC, ROOT, STRICT, output_of, symbols
from tests.ops.support import build, lowered, normal

HERE = Path(__file__).parent
SHELL, KERNELS = (sorted((CSRC / folder).glob("*.c")) for folder in ("ort", "linear"))
FLAGS = ["-std=gnu11", "-ffp-contract=off", *STRICT, f"-I{CSRC}"]
SHARED = ["-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]


def test_it_has_one_entry_point_and_needs_neither_python_nor_onnxruntime():
    assert symbols("--dynamic", "--defined-only", library_path()) == {"RegisterCustomOps"}
    needed = symbols("--dynamic", "--undefined-only", library_path())
    assert needed and not [name for name in needed if re.match("_?Py|Ort", name)]


def test_finding_it_imports_no_onnx():
    code = "import sys; from arena._targets.onnxruntime import ops; ops.is_measured_here()"
    code += "; print(ops.library_path().exists(), {'onnx', 'ml_dtypes'} & {*sys.modules})"
    assert output_of(sys.executable, "-c", code, cwd=ROOT) == "True set()\n"


@pytest.fixture
def summing_model(tmp_path):
    """Its file, which has no functions to fall back on, and its result."""
    table = normal(75, 70)
    text = """(int64[3] ids) => (float y) {
        rows = Gather(table, ids)  p = Gemm<transB = 1>(rows, table)  y = ReduceSum<keepdims = 0>(p)
    }"""
    model = lowered(build(text, table=table), tmp_path)
    model.graph.ClearField("input")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(3), "ids"))
    model.ClearField("functions")
    model.ir_version = 8
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx", pytest.approx((table[:3] @ table.T).sum(), abs=1e-3)


@pytest.fixture(scope="module")
def real():
    """onnxruntime's own header and shared library, which its wheel lacks."""
    prefix = native.onnxruntime_prefix()
    return next(prefix.rglob("onnxruntime_c_api.h")).parent, prefix / "lib"


@pytest.mark.ci
def test_our_header_agrees_with_onnxruntimes_own(real, tmp_path):
    own = ["-DTARENA_ORT_OWN_HEADER", f"-I{real[0]}"]
    output_of(CC, *FLAGS, *own, "-fsyntax-only", *SHELL)

    header = (CSRC / "ort" / "onnxruntime_abi.h").read_text()
    facts = re.findall(r"(\w+) = \d+", header)
    for name, body in re.findall(r"struct (Ort\w+) \{(.*?)\n\}", header, re.DOTALL):
        facts += [f"offsetof({name}, {field})" for field in re.findall(r"\(\*(\w+)\)", body)]
    assert len(facts) > 50
    lines = "".join(f'printf("%zu {fact}\\n", (size_t){fact});' for fact in facts)
    source = "".join(
        f"#include <{name}.h>\n" for name in ("stddef", "stdio", "ort/onnxruntime_abi")
    )
    source += "int main(void) {" + lines + "}"
    printed = []
    for flags in [], own:
        output_of(CC, *FLAGS, *flags, "-xc", "-", "-o", tmp_path / "facts", input=source)
        printed.append(output_of(tmp_path / "facts"))
    assert printed[0] == printed[1]


@pytest.mark.ci
def test_a_c_program_runs_a_model_with_it(real, summing_model, tmp_path):
    headers, libraries = real
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"]
    output_of(CC, *STRICT, f"-I{headers}", HERE / "run_model.c", *link, "-o", tmp_path / "run")
    path, expected = summing_model
    assert float(output_of(tmp_path / "run", path, library_path())) == expected


@pytest.mark.ci
def test_an_onnxruntime_from_before_1_24_runs_it(summing_model, tmp_path):
    install = "-m", "pip", "install", "--no-deps", "--target", tmp_path / "old", "onnxruntime<1.24"
    output_of(sys.executable, *install)
    path, expected = summing_model
    code = f"""if True:
        import onnxruntime
        assert "old" in onnxruntime.__file__
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library({str(library_path())!r})
        print(onnxruntime.InferenceSession({str(path)!r}, options).run(None, {{}})[0])"""
    assert float(output_of(sys.executable, "-c", code, cwd=tmp_path / "old")) == expected


@pytest.mark.ci
def test_the_fuzzer_finds_nothing_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    sanitize = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0", "-g1"]
    library = tmp_path / "checked.so"
    output_of("gcc", *FLAGS, *SHARED, *sanitize, *SHELL, *KERNELS, "-lm", "-o", library)
    # The sanitizer must come first, and must find the C++ library to follow exceptions.
    names = "libasan.so", "libstdc++.so"
    preload = " ".join(output_of("gcc", f"-print-file-name={name}").strip() for name in names)
    environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    environment |= {"ARENA_TEST_OPS_LIBRARY": str(library), "ARENA_FUZZ_ROUNDS": "400"}
    command = sys.executable, "-m", "pytest", "-qs", HERE / "test_refusals.py"
    output_of(*command, cwd=ROOT, env=environment)
