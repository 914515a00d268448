import pytest

from arena._heap import native


@pytest.fixture(params=native.kernel_names())
def kernels(request):
    native.use_kernels(request.param)
    yield
    native.use_kernels(native.kernel_names()[0])
