import gc
import importlib
import os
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

# An earlier test may have left an onnxruntime session in a cycle. A forked child that collected it
# would wait for ever for the session's threads, which stayed in the parent.
os.register_at_fork(before=gc.freeze, after_in_parent=gc.unfreeze)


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
