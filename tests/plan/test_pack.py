import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arena.plan import _pack, _search, pack
from benchmarks.packing_problems import cut_rectangle, scattered


def assert_valid(buffers, packing, alignment):
    lower, upper, size = np.array(buffers, np.int64).reshape(-1, 3).T
    start = np.array(packing.offsets, np.int64)
    assert len(start) == len(buffers)
    assert (start >= 0).all()
    assert (start % alignment == 0).all()
    assert (start + size <= packing.size).all()
    assert packing.lower_bound <= packing.size

    def intersect(begin, end):
        return np.maximum.outer(begin, begin) < np.minimum.outer(end, end)

    assert not np.triu(intersect(lower, upper) & intersect(start, start + size), 1).any()


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(-5, 20), st.integers(0, 12), st.integers(0, 300)), max_size=40),
    st.sampled_from([1, 3, 64]),
)
def test_buffers_that_live_at_once_never_overlap(rows, alignment):
    buffers = [(lower, lower + length, size) for lower, length, size in rows]
    assert_valid(buffers, pack(buffers, alignment, seconds=0.01), alignment)


@pytest.mark.parametrize("largest", [9, 1000, 2**45])
def test_the_search_keeps_dense_packings_valid(largest):
    for seed in range(5):
        buffers = scattered(seed, 150, 40, 15, largest)
        assert_valid(buffers, pack(buffers, 1, seconds=0.04), 1)


@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_an_optimum_that_greedy_misses(seed):
    buffers = cut_rectangle(seed, 200, 2**16)
    greedy, searched = pack(buffers, 1, seconds=0), pack(buffers, 1, seconds=20)
    assert greedy.size > searched.size == searched.lower_bound == 2**16
    assert_valid(buffers, searched, 1)


def test_the_lower_bound_is_the_most_aligned_bytes_live_at_once():
    buffers = scattered(0, 60, 30, 8)
    loads = [sum(-(-s // 64) * 64 for lo, u, s in buffers if lo <= t < u) for t in range(40)]
    assert pack(buffers, seconds=0).lower_bound == max(loads)


def test_a_buffer_may_take_the_place_of_one_that_ends_as_it_starts():
    packing = pack([(0, 1, 100), (1, 2, 100)])
    assert (packing.offsets, packing.size) == ([0, 0], 128)


def test_nothing_needs_no_bytes():
    assert pack([]).size == pack([(0, 5, 0)]).size == 0


def test_arrays_and_iterators_are_accepted():
    buffers = scattered(1, 20, 10, 4)
    expected = pack(buffers, seconds=0)
    assert pack(np.array(buffers), seconds=0) == pack(iter(buffers), seconds=0) == expected


def test_a_problem_too_big_to_search_is_still_improved(monkeypatch):
    ticks = itertools.count()  # A clock that advances when it is read, whatever the machine's load.
    for module in (_pack, _search):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 100 * next(ticks)))
    monkeypatch.setattr(_pack, "_GRACE_SECONDS", 1000)
    buffers = scattered(2, _search._MOST_TO_SEARCH + 500, 1000, 20)
    improved = pack(buffers, seconds=6000)
    assert improved.size < pack(buffers, seconds=0).size
    assert_valid(buffers, improved, 64)


@pytest.mark.parametrize("grace", [-1, 0.002])
def test_a_greedy_pass_that_runs_out_of_time_still_places_everything(monkeypatch, grace):
    monkeypatch.setattr(_pack, "_GRACE_SECONDS", grace)
    buffers = scattered(3, 1500, 300, 60)
    packing = pack(buffers, seconds=0)
    assert_valid(buffers, packing, 64)
    assert packing.size < 2.5 * packing.lower_bound


@pytest.mark.parametrize(
    ("buffer", "error"),
    [
        ((3, 2, 1), ValueError),
        ((0, 1, -1), ValueError),
        ((0, 2**63, 1), ValueError),
        ((0, 1), ValueError),
        ((0, 1.5, 8), TypeError),
        (7, TypeError),
    ],
)
def test_a_wrong_buffer_is_named(buffer, error):
    with pytest.raises(error, match="buffer 1 is"):
        pack([(0, 1, 1), buffer])


@pytest.mark.parametrize("options", [{"alignment": 0}, {"seconds": -1}, {"seconds": float("nan")}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pack([(0, 1, 1)], **options)


def test_sizes_may_be_text():
    packing = pack([(0, 2, "5KiB"), (1, 3, "100 B")], alignment="4KiB")
    assert packing == pack([(0, 2, 5120), (1, 3, 100)], alignment=4096)
    assert packing.size == 3 * 4096
    with pytest.raises(ValueError, match=r"buffer 0 is .* 'much' is no size"):
        pack([(0, 1, "much")])


def test_sizes_that_could_overflow_are_refused():
    with pytest.raises(ValueError, match="limit"):
        pack(itertools.repeat((0, 1, 2**61), 4))


def test_pack_needs_no_onnx():
    blocked = (
        "import sys; sys.modules.update(onnx=None, onnx_ir=None, onnxruntime=None, sympy=None)"
    )
    code = f"{blocked}; import arena.plan; assert arena.plan.pack([(0, 1, 1)]).size == 64"
    subprocess.run([sys.executable, "-c", code], check=True)
