"""A length that is a count or an index needs no bound of its own."""

import numpy as np
import pytest

from arena.plan import PlanError, plan
from tests.plan.support import check, parse, values


def counting(nodes):
    return parse(
        f"""(float[2, n] x) => (int64 y) {{
            mask = Greater(x, nought)  ones = Cast<to=7>(mask)  {nodes}  y = Range(zero, k, one)
        }}""",
        nought=0.0,
        zero=0,
        one=1,
        last=[-1],
    )


@pytest.mark.parametrize(
    ("nodes", "most"),
    [
        ("k = ReduceSum<keepdims=0>(ones)", 200),
        ("f = Cast<to=1>(mask) s = ReduceSum<keepdims=0>(f) k = Cast<to=7>(s)", 200),
        ("rows = ReduceSum(ones, last) k = ReduceMax<keepdims=0>(rows)", 100),
        ("rows = CumSum(ones, one) k = ReduceMax<keepdims=0>(rows)", 100),
        ("best = ArgMax<axis=1, keepdims=0>(x) k = Gather(best, one)", 99),
        ("at = NonZero(x) flat = Reshape(at, last) i = Gather(flat, last) k = Squeeze(i)", 99),
    ],
)
def test_the_limit_is_reached_and_holds(nodes, most):
    model = counting(nodes)
    planned = plan(model, {"n": (1, 100)})
    assert values(planned)["y"]["size"] == 8 * most
    for x in (np.arange(1, 201), np.arange(-9, 5), np.ones(2)):
        check(model, planned, {"x": x.astype(np.float32).reshape(2, -1)})


@pytest.mark.parametrize(
    "nodes",
    [
        "k = ReduceMin<keepdims=0>(ones)",  # of no elements, the largest int64
        "data = Cast<to=7>(x) k = ReduceSum<keepdims=0>(data)",
    ],
)
def test_no_limit_is_made_up(nodes):
    with pytest.raises(PlanError, match="'y' has no bound"):
        plan(counting(nodes), {"n": (0, 100)})


def test_a_count_that_wraps_around_in_a_narrow_type_still_runs():
    model = counting("s = ReduceSum<keepdims=0>(ones) b = Cast<to=3>(s) k = Cast<to=7>(b)")
    check(model, plan(model, {"n": (1, 100)}), {"x": np.ones((2, 100), np.float32)})
