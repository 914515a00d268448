"""Seeded lists of `(lower, upper, size)` buffers."""

import random


def cut_rectangle(seed, count, height):
    """A rectangle of time and bytes, cut in two again and again. The optimum is `height`."""
    rng = random.Random(seed)
    pieces = [(0, 1000, height)]
    while len(pieces) < count:
        [index] = rng.choices(range(len(pieces)), [(u - lo) * s for lo, u, s in pieces])
        lower, upper, size = pieces[index]
        if rng.random() < 0.5 and upper - lower > 1:
            cut = rng.randrange(lower + 1, upper)
            pieces[index : index + 1] = [(lower, cut, size), (cut, upper, size)]
        elif size > 1:
            cut = rng.randrange(1, size)
            pieces[index : index + 1] = [(lower, upper, cut), (lower, upper, size - cut)]
    rng.shuffle(pieces)
    return pieces


def full_heap(seed, count, height):
    """A heap whose every hole is refilled at once, with random lifetimes. The optimum is `height`.

    No cut runs through such a packing, and no byte is spare at any time.
    """
    rng = random.Random(seed)
    done, live, now = [], [], 0  # live: (offset, lower, upper, size)
    while True:
        filled = 0
        for start, _, _, size in sorted([*live, (height, 0, 0, 0)]):
            while filled < start:
                new = min(start - filled, rng.randint(height // 128, height // 6))
                live.append((filled, now, now + rng.randint(1, 30), new))
                filled += new
            filled = start + size
        if len(done) + len(live) >= count:
            done += [(lower, now + 1, size) for _, lower, _, size in live]
            rng.shuffle(done)
            return done
        now = min(upper for _, _, upper, _ in live)
        done += [buffer[1:] for buffer in live if buffer[2] == now]
        live = [buffer for buffer in live if buffer[2] > now]


def scattered(seed, count, horizon, longest, largest=1000):
    """Random births, lifetimes and sizes. The optimum is not known."""
    rng = random.Random(seed)
    births = [rng.randrange(horizon) for _ in range(count)]
    return [(t, t + rng.randint(1, longest), rng.randint(1, largest)) for t in births]
