"""The error of this package."""

from arena import ArenaError


class PlanError(ArenaError, ValueError):
    """A model cannot be planned within the bounds, or a run does not fit its plan."""
