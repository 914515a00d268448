"""A plan runs every generated node that onnxruntime runs, to the same shapes."""

import random
import re

import onnx_ir as ir
import pytest

from arena.plan import PlanError, plan
from tests.differential.recipes import RECIPES
from tests.differential.witness import EFFORTS, versions, witness_fixture  # noqa: F401
from tests.plan.support import run

# What docs/plan.md says is refused, for nodes whose arguments are inputs.
DEPENDS_ON_DATA = re.compile("has no bound|rank of .* is not known|rank depends on")
# What the standard forbids, and onnxruntime makes some sense of by accident.
INVALID = re.compile("Attention.*differ in rank|CenterCropPad.*lengths for|fit a kernel|64 bits")


def disagreement(witness, case):
    rng = random.Random(case.label)
    shapes = case.declarations(rng)
    feeds, bounds = case.feeds(shapes), {}
    for name, array in feeds.items():
        for dim, length in zip(shapes[name], array.shape, strict=True):
            if type(dim) is str:
                bounds[dim] = max(length - rng.choice([0, 1, 9]), 0), length + rng.choice([1, 9])
        is_count = array.dtype.kind == "i" and 0 < array.size <= 64
        if case.named[name].is_argument and is_count and 0 <= array.min() <= array.max() < 99:
            bounds[name] = rng.choice([0, array.min()]), array.max() + rng.choice([0, 3])
    if not (expected := witness.run(proto := case.model(shapes), feeds)):
        return None
    given = f"{case}, declared as {shapes} within {bounds}"
    try:
        planned = plan(ir.from_proto(proto), bounds, seconds=0)
    except PlanError as error:
        if INVALID.search(str(error)):
            return None
        is_fed = any(case.named[name].is_argument for name in shapes)
        may_depend = is_fed or case.op in ("GatherND", "Squeeze")  # their lengths set their rank
        return None if may_depend and DEPENDS_ON_DATA.search(str(error)) else f"{given}: {error}"
    try:
        actual = run(planned, feeds)
    except PlanError as error:
        return f"{given}: at run time, {error}"
    found, wanted = ([(x.dtype, x.shape) for x in arrays] for arrays in (actual, expected))
    return None if found == wanted else f"{given}: gives {found}, not {wanted}"


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_planned_node_has_onnxruntimes_shapes(witness, effort):
    faults = []
    for name in RECIPES:
        groups = versions(name)
        for opsets in groups if effort > 1 else [[opset for g in groups for opset in g]]:
            for case, _ in witness.cases(name, opsets, -(-effort // 3)):
                faults += filter(None, [disagreement(witness, case)])
    assert not faults, "\n".join(faults[:20])
