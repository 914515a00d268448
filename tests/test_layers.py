"""Imports point only downwards, and `import arena` stays light."""

import ast
from pathlib import Path

import pytest

import arena
from tests.core.support import run_python

PACKAGE = Path(arena.__file__).parent
HOSTS = ["export", "mlir", "onnx", "plan"]


def imports_of(files):
    """The parts of arena that these files import: `onnx` for `arena.onnx._load`."""
    names = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("arena.")} - {*arena.__all__}


@pytest.mark.parametrize("host", HOSTS)
def test_a_host_uses_only_the_public_core_and_what_hosts_share(host):
    assert imports_of((PACKAGE / host).rglob("*.py")) <= {host, "_host"}


def test_what_hosts_share_needs_no_more_than_the_means_to_start_a_thread():
    assert imports_of((PACKAGE / "_host").glob("*.py")) <= {"_host", "_threads"}


def test_the_core_imports_no_host_and_one_module_talks_to_c():
    core = list(PACKAGE.glob("_[a-z]*.py"))
    assert not imports_of(core) & {*HOSTS, "_host", "cli"}
    assert [file.name for file in core if "_core" in imports_of([file])] == ["_heap.py"]


@pytest.mark.parametrize("statement", ["import arena", "import arena.cli"])
def test_importing_loads_no_dependency_but_numpy_and_cffi(statement):
    code = f"""
before = set(sys.modules)
{statement}
loaded = {{name.split(".")[0] for name in set(sys.modules) - before}}
print(*sorted(loaded - sys.stdlib_module_names))
"""
    assert run_python(code).stdout.split() == ["_cffi_backend", "arena", "numpy"]
