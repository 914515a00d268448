import pytest

pytest.register_assert_rewrite("tests.export.support")


@pytest.fixture(
    params=["cc", *(pytest.param(name, marks=pytest.mark.ci) for name in ("gcc", "clang"))]
)
def compiler(request):
    return request.param
