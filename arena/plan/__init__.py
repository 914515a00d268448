"""Worst-case memory, known in advance. `pack` serves any IR; `plan` needs the extra `onnx`."""

from arena.plan._errors import PlanError
from arena.plan._pack import Packing, pack
from arena.plan._plan import Plan, plan

__all__ = ["Packing", "Plan", "PlanError", "pack", "plan"]
