"""What release 0.1 pickled still loads, though its modules have moved."""

import pickle
from collections import Counter

import arena
from tests.core.support import run_python

# As that release wrote them, in protocol 0.
POLICY = (
    b"ccopy_reg\n_reconstructor\np0\n(carena._host.folding\nFoldPolicy\np1\nc__builtin__\nobject\n"
    b"p2\nNtp3\nRp4\n(dp5\nVallowance\np6\nI5\nsVwork\np7\nL2147483648L\nsVskip\np8\nc__builtin__\n"
    b"frozenset\np9\n((lp10\nVAdd\np11\natp12\nRp13\nsVforce\np14\ng9\n((lp15\ntp16\nRp17\nsb."
)
REPORT = (
    b"ccopy_reg\n_reconstructor\np0\n(carena._host.folding\nFoldReport\np1\nc__builtin__\nobject\n"
    b"p2\nNtp3\nRp4\n(dp5\nVfolded\np6\nccollections\nCounter\np7\n((dp8\nVAdd\np9\nI2\nstp10\nRp11"
    b"\nsVleft\np12\n(lp13\ng0\n(carena._host.folding\nLeft\np14\nc__builtin__\ntuple\np15\n(VMul\n"
    b"p16\nVm\np17\nVgrowth\np18\nVlarge\np19\ntp20\ntp21\nRp22\nasVnodes_before\np23\nI3\n"
    b"sVnodes_after\np24\nI0\nsVbytes_before\np25\nI0\nsVbytes_after\np26\nI0\nsb."
)
COLLECTION = (
    b"ccopy_reg\n_reconstructor\np0\n(carena._context\nCollection\np1\nc__builtin__\nobject\np2\n"
    b"Ntp3\nRp4\n(lp5\nI0\naI0\naI0\nab."
)
ERROR = b"carena._errors\nFormatError\np0\n(Vcut\np1\ntp2\nRp3\n."


def test_a_policy_loads_and_is_pickled_again():
    policy = pickle.loads(pickle.dumps(pickle.loads(POLICY)))
    assert policy == arena.FoldPolicy(allowance=5, skip="Add")


def test_a_report_loads_and_is_pickled_again():
    report = pickle.loads(pickle.dumps(pickle.loads(REPORT)))
    assert (report.folded, report.nodes_before) == (Counter(Add=2), 3)
    assert report.left[0].reason == "growth" and "left: Mul 'm': large" in str(report)


def test_statistics_and_errors_load_in_a_process_that_has_not_imported_arena():
    process = run_python(f"import pickle; print([*map(pickle.loads, {[COLLECTION, ERROR]})])")
    collection = arena.Collection(0, 0, 0)
    assert process.stdout.strip() == f"[{collection}, FormatError('cut')]", process.stderr
