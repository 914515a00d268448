import numpy as np
import pytest

from arena._host.duplicates import originals


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (7, 9), (65, 127)])
def test_equal_bytes_are_found_wherever_they_lie(ctx, tmp_path, shape):
    array = np.random.default_rng(0).standard_normal(shape, "f4")
    (tmp_path / "file").write_bytes(b"odd" + array.tobytes())
    first = ctx.map_file(tmp_path / "file", "f4", shape, 3)
    same = ctx.put(array), ctx.adopt(np.asfortranarray(array)), ctx.put(array.T).T, -ctx.put(-array)
    assert originals([first, *same]) == dict.fromkeys(same, first)


@pytest.mark.parametrize("index", [0, 10_000, -1])
def test_one_element_tells_two_weights_apart(ctx, index):
    first, second = np.zeros((2, 20_000), "f4")
    second[index] = -0.0
    assert originals([ctx.adopt(first), ctx.adopt(second)]) == {}
