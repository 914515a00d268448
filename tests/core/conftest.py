import pytest

from arena._heap import native
from arena._lazy import linear


@pytest.fixture(params=native.kernel_names())
def kernels(request):
    native.use_kernels(request.param)
    yield
    native.use_kernels(native.kernel_names()[0])


@pytest.fixture(params=linear.available_instructions())
def instructions(request):
    before = linear.instructions_in_use()
    linear.use_instructions(request.param)
    yield
    linear.use_instructions(before)
