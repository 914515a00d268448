import pytest
from hypothesis import HealthCheck, settings

import arena

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def ctx():
    with arena.Context() as context:
        yield context
        context.verify()
