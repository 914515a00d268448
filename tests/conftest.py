import importlib
import pkgutil
import signal

import pytest
from hypothesis import HealthCheck, settings

import arena

NO_MODULES = ("__main__", "libtensor_arena_ops")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    """Hypothesis draws on the constants of the modules that are loaded. With only some of them
    loaded, its examples would depend on the tests that a worker happened to run before."""
    if item.get_closest_marker("hypothesis"):
        for module in pkgutil.walk_packages(arena.__path__, "arena."):
            if not module.name.startswith("arena.torch") and not module.name.endswith(NO_MODULES):
                importlib.import_module(module.name)


@pytest.fixture
def ctx():
    with arena.Context() as context:
        yield context
        context.verify()
