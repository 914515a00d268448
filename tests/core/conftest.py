import pytest

from arena._heap import native


@pytest.fixture(params=native.kernel_names())
def kernels(request):
    native.use_kernels(request.param)
    yield
    native.use_kernels(native.kernel_names()[0])


@pytest.fixture(params=native.available_instructions())
def instructions(request):
    before = native.instructions_in_use()
    native.use_instructions(request.param)
    yield
    native.use_instructions(before)
