"""Imports point only downwards, and `import arena` stays light."""

from pathlib import Path

import pytest

from tests.core.support import run_python


@pytest.mark.ci
def test_imports_keep_the_contracts_of_import_linter():
    code = "from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    result = run_python(code, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stdout + result.stderr


def test_one_module_talks_to_the_c_core():
    files = (Path(__file__).parents[1] / "arena").rglob("*.py")
    assert [file.name for file in files if "arena._core" in file.read_text()] == ["native.py"]


@pytest.mark.parametrize("statement", ["import arena", "import arena.cli"])
def test_importing_loads_no_dependency_but_numpy_and_cffi(statement):
    code = f"""
before = set(sys.modules)
{statement}
loaded = {{name.split(".")[0] for name in set(sys.modules) - before}}
print(*sorted(loaded - sys.stdlib_module_names))
"""
    assert run_python(code).stdout.split() == ["_cffi_backend", "arena", "numpy"]
