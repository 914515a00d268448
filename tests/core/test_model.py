"""A state machine checks the context against a plain model of the contract."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

import arena
from tests.core.support import pattern

THREADS = st.integers(0, 1)
OPERATIONS = [lambda a, b: a[::-1], lambda a, b: a + 1, lambda a, b: a[:1] * b]


class Contract(RuleBasedStateMachine):
    blobs = Bundle("blobs")

    @initialize(budget=st.sampled_from([None, "6MiB"]))
    def start(self, budget):
        self.ctx = arena.Context(budget, tempfile.gettempdir())
        self.workers = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
        self.values, self.operands, self.stored = {}, {}, {}
        self.live, self.committed = set(), set()
        self.checkpoints = [[], []]  # for each thread: (checkpoint, the blobs held since)
        self.views = []

    def teardown(self):
        for worker in getattr(self, "workers", []):
            worker.shutdown()
            self.ctx.close()

    def call(self, thread, function, *args):
        return self.workers[thread].submit(function, *args).result()

    def hold(self, thread, blobs):
        opened = self.checkpoints[thread]
        (opened[-1][1] if opened else self.committed).update(blobs)

    def held(self):
        return {blob for opened in self.checkpoints for _, blobs in opened for blob in blobs}

    def keep_only(self, roots):
        reached, stack = set(), [blob for blob in roots if blob in self.live]
        while stack:
            if (blob := stack.pop()) not in reached:
                reached.add(blob)
                stack += self.operands.get(blob, [])
        freed, self.live = self.live - reached, reached
        return freed

    def record_stored(self, thread, blob, array):
        twin = self.stored.get(array.tobytes())
        assert blob == twin if twin in self.live else blob not in self.values
        self.stored[array.tobytes()], self.values[blob] = blob, array
        self.live.add(blob)
        self.hold(thread, [blob])
        return blob

    @rule(
        target=blobs,
        thread=THREADS,
        seed=st.integers(0, 5),
        size=st.sampled_from([1, 9000, 250_000, 900_000]),
    )
    def put(self, thread, seed, size):
        array = pattern(seed, size)
        return self.record_stored(thread, self.call(thread, self.ctx.put, array), array)

    @rule(target=blobs, thread=THREADS, a=blobs, b=blobs, which=st.integers(0, 2))
    def lazy(self, thread, a, b, which):
        used = {a, b} if which == 2 else {a}
        if not used <= self.live:
            with pytest.raises(arena.StaleBlobError):
                OPERATIONS[which](a, b) if a not in self.live else b + a
            return a
        if which == 2:  # two steps, so that the model sees each blob
            a = self.declare(thread, lambda x: x[:1], [a])
            return self.declare(thread, np.multiply, [a, b])
        return self.declare(thread, lambda x: OPERATIONS[which](x, None), [a])

    def declare(self, thread, operation, operands):
        blob = self.call(thread, operation, *operands)
        self.values[blob] = operation(*map(self.values.get, operands))
        self.operands[blob] = operands
        self.live.add(blob)
        self.hold(thread, [blob, *operands])
        return blob

    @rule(target=blobs, thread=THREADS, blob=blobs)
    def materialize(self, thread, blob):
        if blob not in self.live:
            return blob
        self.hold(thread, [blob])
        return self.record_stored(thread, self.call(thread, blob.materialize), self.values[blob])

    @rule(blob=blobs)
    def view(self, blob):
        if blob in self.live:
            self.views = [*self.views[-1:], (blob.numpy(), self.values[blob])]

    @rule(thread=THREADS)
    def checkpoint(self, thread):
        self.checkpoints[thread].append((self.call(thread, self.ctx.checkpoint), set()))

    @rule(thread=THREADS, depth=st.integers(0, 2), keep=st.booleans())
    def close_checkpoint(self, thread, depth, keep):
        closed, self.checkpoints[thread][depth:] = self.checkpoints[thread][depth:], []
        if closed:
            self.call(thread, self.ctx.commit if keep else self.ctx.rollback, closed[0][0])
        if keep:
            self.hold(thread, [blob for _, blobs in closed for blob in blobs])
        self.keep_only(self.committed | self.held())

    @rule(thread=THREADS, roots=st.lists(blobs, max_size=3))
    def collect(self, thread, roots):
        collection = self.call(thread, self.ctx.gc, roots)
        if opened := self.checkpoints[thread]:
            checkpoint, at_stake = opened.pop()
            freed = self.keep_only({*roots} | self.committed | self.held())
            opened.append((checkpoint, at_stake))
        else:
            freed = self.keep_only({*roots} | self.held())
        assert collection.freed_blobs == len(freed)
        # A blob that has lost its holds, and lives on as a root or an operand, is nobody's to
        # roll back.
        self.committed |= {blob for blob in roots if blob not in self.held()}

    @invariant()
    def agrees(self):
        self.ctx.verify()
        assert {blob for blob in self.values if blob.alive} == self.live
        assert self.ctx.stats().live_blobs == len(self.live)
        for blob in self.live:
            assert b"".join(blob.chunks()) == self.values[blob].tobytes()
        assert all(np.array_equal(view, value) for view, value in self.views)


TestContract = Contract.TestCase
TestContract.settings = settings(max_examples=80, stateful_step_count=40)
