"""Choosing folds, on expressions whose nodes are named after their one result."""

from hypothesis import given
from hypothesis import strategies as st

from arena._host.selection import Candidate, ancestors, groups, select


def steps_of(**reads):
    return {name: Candidate(name, operands, name) for name, operands in reads.items()}


def choose(steps, wanted, freed="w", allowed=0, forced=(), barred=(), unstorable=(), **sizes):
    limits = {"allowed": allowed, "forced": forced, "barred": barred, "unstorable": unstorable}
    return select(steps, sizes=sizes, wanted=wanted, freed=freed, **limits)


def test_nodes_that_share_a_link_are_one_group_in_their_own_order():
    links = {"a": "w", "b": "v", "c": "a", "d": "w", "e": ""}
    assert groups(list(links), links.get) == [["a", "c", "d"], ["b"], ["e"]]


def test_slices_that_share_out_a_weight_pay_only_together():
    steps = steps_of(a="w", b="w")
    assert choose(steps, "ab", w=8, a=4, b=4) == ({"a": None, "b": None}, {}, 0)
    assert choose(steps, "ab", barred="b", w=8, a=4, b=4) == ({}, {"b": None, "a": 4}, 0)


def test_the_node_that_is_most_to_blame_is_put_back_first():
    selection = choose(steps_of(a="w", b="a", c="a"), "bc", allowed=2, w=8, a=8, b=2, c=80)
    assert (set(selection.stored), selection.left, selection.growth) == ({"a", "b"}, {"c": 74}, 2)


def test_a_forced_node_is_folded_whatever_it_adds():
    assert list(choose(steps_of(a="w"), "a", forced="a", w=1, a=99).stored) == ["a"]


def test_a_fold_passes_through_an_unstorable_value_but_does_not_end_at_it():
    steps, sizes = steps_of(a="w", b="a"), {"w": 4, "a": 4, "b": 4}
    assert list(choose(steps, "b", unstorable="a", **sizes).stored) == ["b"]
    assert not choose(steps, "b", unstorable="a", barred="b", **sizes).stored


@given(st.data())
def test_what_stays_has_its_operands_and_the_growth_is_true(data):
    sizes, steps = {"v": 8, "w": 16}, {}
    for name in "abcdefgh":
        reads = data.draw(st.lists(st.sampled_from(list(sizes)), min_size=1, max_size=3))
        steps[name], sizes[name] = Candidate(name, reads, name), data.draw(st.integers(1, 40))
    wanted, barred = (data.draw(st.lists(st.sampled_from(list(steps)), max_size=3)) for _ in "12")
    allowed = data.draw(st.integers(0, 30))
    stored, left, growth = choose(steps, wanted, "vw", allowed, barred=barred, **sizes)
    needed = {*wanted, *(value for node in left for value in steps[node].reads)}
    assert set(stored) == needed - {*left, *"vw"}
    assert growth == sum(sizes[value] for value in needed - {*left}) - 24 <= allowed
    assert not {*ancestors(steps, stored)} & {*barred}
