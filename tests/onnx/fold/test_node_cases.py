import collections

import pytest

import arena
from benchmarks import node_cases


@pytest.mark.ci
def test_the_node_tests_of_onnx_fold_to_their_expected_values(fold, ctx):
    verdicts = collections.defaultdict(list)
    for case, proto in node_cases.cases():
        with ctx.speculate():
            loaded = fold.load(proto)
            arena.onnx.fold(loaded)
            verdicts[node_cases.verdict(case, fold.proto(loaded))].append(case.name)
    assert verdicts["wrong"] == []
    assert len(verdicts["right"]) >= 0.953 * sum(map(len, verdicts.values()))
