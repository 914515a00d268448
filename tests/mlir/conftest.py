import importlib

import pytest

from tests.mlir.modules import new_context


@pytest.fixture(params=["iree.compiler.ir", "jaxlib.mlir.ir"])
def ir(request):
    """Each build of the bindings, inside a fresh MLIR context."""
    yield from _inside_context(request.param)


@pytest.fixture
def iree():
    yield from _inside_context("iree.compiler.ir")


def _inside_context(name):
    ir = importlib.import_module(name)
    with new_context(ir), ir.Location.unknown():
        yield ir
