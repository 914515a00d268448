"""Random recipes, and checks of every way to read one."""

import random

import ml_dtypes
import numpy as np
import pytest

import arena

DTYPES = ["?", "u1", "i2", "f2", ml_dtypes.bfloat16, "f4", ">f4", "i4", "i8", "f8", "c16"]
UNARY = [np.negative, np.absolute, np.sqrt, np.floor, np.isnan, np.square, np.exp]
BINARY = [np.add, np.subtract, np.multiply, np.true_divide, np.less, np.equal, np.floor_divide]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        assert np.array_equal(np.isnan(actual), nan := np.isnan(expected))
        assert actual[~nan].tobytes() == expected[~nan].tobytes()


def assert_reads_as(blob, expected, folder):
    view = blob.numpy()
    assert view.flags.c_contiguous and view.flags.aligned and not view.flags.writeable
    assert_same_bits(view, expected)
    streamed = b"".join(chunk.tobytes() for chunk in blob.chunks())
    assert_same_bits(np.frombuffer(streamed, blob.dtype).reshape(blob.shape), expected)
    with open(folder / "out", "wb+") as file:
        file.write(b"abc")
        blob.write_to(file, 3)
        written = file.read()
    assert_same_bits(np.frombuffer(written, blob.dtype).reshape(blob.shape), expected)


class RandomRecipe:
    """Takes the same random steps on blobs and on arrays."""

    def __init__(self, ctx, folder, seed):
        self.ctx, self.folder, self.random = ctx, folder, random.Random(seed)

    def leaf(self, shape):
        values = np.random.default_rng(self.random.getrandbits(32)).normal(0, 40, shape)
        array = np.asarray(values).astype(self.random.choice(DTYPES))
        kind = self.random.choice(["put", "map", "adopt"])
        if kind == "map":
            path = self.folder / str(self.random.getrandbits(64))
            offset = self.random.choice([0, 1, 64])
            path.write_bytes(bytes(offset) + array.tobytes())
            return self.ctx.map_file(path, array.dtype, shape, offset), array
        strided = np.flip(np.flip(array).copy(self.random.choice("CF"))) if shape else array
        return getattr(self.ctx, kind)(strided), array

    def factors(self, size):
        shape = []
        while size > 1 and len(shape) < 3:
            shape.append(self.random.choice([n for n in range(1, 200) if size % n == 0]))
            size //= shape[-1]
        return (*shape, size)

    def key(self, length):
        if length and self.random.random() < 0.15:
            return self.random.randrange(-length, length)
        start, stop = (self.random.choice([None, None, 1, 2, -1, length // 2]) for _ in "ab")
        return slice(start, stop, self.random.choice([1, 1, 1, 2, -1, -3]))

    def step(self, blob, array):
        choose, shape = self.random.choice, array.shape
        match choose(["transpose"] * 2 + ["reshape", "index", "grow", "cast", "one", "two"]):
            case "transpose":
                axes = self.random.sample(range(array.ndim), array.ndim)
                return blob.transpose(axes), array.transpose(axes)
            case "reshape":
                shape = self.factors(array.size)
                return blob.reshape(shape), array.reshape(shape)
            case "index":
                key = (*map(self.key, shape[:-1]), *choose([(...,), (None, ...), (..., None)]))
                return blob[key], array[key]
            case "grow" if array.size < 20_000:
                shape = (2, *(3 if length == 1 else length for length in shape))
                return blob.broadcast_to(shape), np.broadcast_to(array, shape)
            case "cast" if array.dtype.kind != "c":
                dtype = choose(["f2", "f4", "f8", ml_dtypes.bfloat16, "?"])
                return blob.astype(dtype), array.astype(dtype)
            case "one":
                return self.call(choose(UNARY), [(blob, array)])
        narrow = tuple(choose([1, length]) for length in shape[choose([0, 1]) :])
        other = choose([(2, 2), (0.1, 0.1), (blob, array), self.leaf(narrow), self.leaf(shape)])
        return self.call(choose(BINARY), self.random.sample([(blob, array), other], 2))

    def call(self, ufunc, pairs):
        blobs, arrays = zip(*pairs, strict=True)
        try:
            # NumPy's own results can depend on strides, so it gets contiguous operands too.
            result = ufunc(*(a.copy() if isinstance(a, np.ndarray) else a for a in arrays))
        except TypeError:
            with pytest.raises(TypeError):
                ufunc(*blobs)
            return next(pair for pair in pairs if isinstance(pair[0], arena.Blob))
        return ufunc(*blobs), np.asarray(result)
