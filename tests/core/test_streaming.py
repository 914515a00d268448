"""`chunks()` reuses its memory, and the reader never sees that."""

import itertools

import numpy as np
import pytest

import arena
from tests.core.support import KiB, MiB, pattern

RECIPES = {"copied": lambda w: w, "computed": lambda w: w + 1, "in bands": lambda w: w.T}


@pytest.fixture
def matrix(tmp_path):
    array = pattern(0, 4001 * 2051).reshape(4001, 2051)
    array.tofile(tmp_path / "w")
    with arena.Context("2MiB") as ctx:
        yield ctx.map_file(tmp_path / "w", array.dtype, array.shape), array
        assert ctx.stats().pinned_bytes == 0


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_part_of_a_chunk_that_is_kept_stays_as_it_was(matrix, recipe):
    blob, array = map(recipe, matrix)
    expected, kept, start = array.ravel(), {}, 0
    for number, chunk in enumerate(blob.chunks()):
        assert not chunk.flags.writeable
        assert np.array_equal(chunk, expected[start : start + chunk.size])
        if number in (0, 3):
            kept[start] = memoryview(chunk[:100])
        start += chunk.size
    assert start == expected.size
    assert all(part == expected[at : at + 100].tobytes() for at, part in kept.items())


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_stream_that_fails_keeps_no_memory(matrix, recipe):
    blob = recipe(matrix[0])
    chunks = blob.chunks()
    assert sum(1 for _ in itertools.islice(chunks, 3)) == 3
    blob.context.gc([])
    with pytest.raises(arena.StaleBlobError) as raised:
        next(chunks)
    assert raised.traceback and blob.context.stats().pinned_bytes == 0


def test_two_transposes_stream_side_by_side(matrix):
    blob, array = matrix
    streams = itertools.zip_longest(blob.T.chunks(), blob.T.chunks(), fillvalue=b"")
    copies = [tuple(map(bytes, pair)) for pair in streams]
    assert [b"".join(each) for each in zip(*copies, strict=True)] == [array.T.tobytes()] * 2


def test_free_pages_of_a_slab_count_as_room_for_the_next_read():
    with arena.Context("1MiB") as ctx:
        with ctx.speculate():
            for number in range(16):
                ctx.put(pattern(number, 64 * KiB))
        ones = ctx.adopt(np.ones(MiB, "u1")) + 1
        assert next(ones.chunks()).size >= 64 * KiB
