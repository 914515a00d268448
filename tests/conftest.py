import signal

import pytest
from hypothesis import HealthCheck, settings

import arena

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def ctx():
    with arena.Context() as context:
        yield context
        context.verify()
