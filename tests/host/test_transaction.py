"""What every host promises of a call that changes its IR."""

import itertools
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arena
from arena._host.transaction import transaction
from tests.mlir import modules
from tests.onnx.fold.support import model

WEIGHTS = [np.full((80, 80), number, np.float32) for number in (1, 2, 3)]


class Onnx:
    """Three weights, each negated and returned."""

    def __init__(self, ctx, folder):
        outputs = ", ".join(f"float[80,80] y{i}" for i in range(3))
        nodes = " ".join(f"y{i} = Neg(w{i})" for i in range(3))
        proto = model(f"() => ({outputs}) {{ {nodes} }}", **{f"w{i}": WEIGHTS[i] for i in range(3)})
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        self.root = arena.onnx.load(ctx, folder / "m.onnx")

    def fold(self, progress=None):
        arena.onnx.fold(self.root, progress=progress)

    def negations(self):
        return sum(node.op_type == "Neg" for node in self.root.graph)

    def constants(self):
        return list(arena.onnx.constants(self.root).values())


class Mlir:
    def __init__(self, ctx, folder):
        from jaxlib.mlir import ir

        body = "".join(f"%y{name} = arith.negf %{name} : $a\n" for name in "abc")
        blobs = dict(zip("abc", map(ctx.put, WEIGHTS), strict=True))
        with modules.new_context(ir), ir.Location.unknown():
            self.root = modules.function(ir, f"{body} return %ya, %yb, %yc : $a, $a, $a", **blobs)
        self._ctx = ctx

    def fold(self, progress=None):
        arena.mlir.fold(self._ctx, self.root, progress=progress)

    def negations(self):
        return modules.names(self.root).count("arith.negf")

    def constants(self):
        holders = [op for op in modules.operations(self.root) if "value" in op.attributes]
        return [arena.mlir.blob(self._ctx, op.attributes["value"]) for op in holders]


@pytest.fixture(params=[Onnx, Mlir])
def new(request, ctx, tmp_path):
    return lambda: request.param(ctx, tmp_path)


def assert_whole(host, *, folded):
    assert host.negations() == (0 if folded else 3)
    values = sorted((blob.numpy() for blob in host.constants()), key=lambda w: abs(w[0, 0]))
    assert_array_equal(values, np.negative(WEIGHTS) if folded else WEIGHTS)


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@contextmanager
def at_each_call(action):
    """Run `action` as arena enters each of its functions that hold no lock of the core."""

    def profile(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(("arena._host", "arena.mlir._fold", "arena.onnx")):
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_gc_from_progress_spares_the_results(new, ctx):
    host = new()
    host.fold(lambda done, total: ctx.gc([host.root]))
    assert_whole(host, folded=True)


def test_what_progress_creates_outlives_the_fold(new, ctx):
    made = []
    new().fold(lambda done, total: made.append(ctx.put(np.array([done, 7]))))
    assert made
    assert all(blob.alive for blob in made)


def test_a_gc_from_another_thread_at_any_moment_spares_the_results(new, ctx):
    host = new()
    with at_each_call(lambda: in_another_thread(lambda: ctx.gc([host.root]))):
        host.fold()
    assert_whole(host, folded=True)


def test_a_fold_needs_no_thread(new, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    host = new()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    host.fold()
    assert_whole(host, folded=True)


def test_a_fold_runs_in_any_thread(new):
    host = new()
    in_another_thread(host.fold)
    assert_whole(host, folded=True)


def test_an_error_from_the_last_progress_changes_nothing(new, ctx):
    host = new()
    blobs = ctx.stats().live_blobs
    with pytest.raises(ZeroDivisionError):
        host.fold(lambda done, total: 1 / (total - done))
    assert ctx.stats().live_blobs == blobs
    assert_whole(host, folded=False)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_all_or_nothing(new, ctx):
    def fold_until(moment):
        ctx.gc([])
        host, calls = new(), itertools.count()
        blobs = ctx.stats().live_blobs
        interrupt = at_each_call(
            lambda: next(calls) == moment and signal.raise_signal(signal.SIGINT)
        )
        with suppress(KeyboardInterrupt), interrupt:
            host.fold()
        folded = host.negations() == 0
        assert folded or ctx.stats().live_blobs == blobs
        assert_whole(host, folded=folded)
        return next(calls), folded

    fold_until(None)  # The first fold fills caches, and so makes more calls.
    calls, _ = fold_until(None)
    moments = range(calls - 1, 0, -max(1, calls // 60))
    assert {fold_until(moment)[1] for moment in moments} == {False, True}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_rollback_by_the_caller_takes_the_results(new, ctx):
    host = new()
    blobs = ctx.stats().live_blobs
    with ctx.speculate():
        host.fold()
        assert ctx.stats().live_blobs > blobs
    assert ctx.stats().live_blobs == blobs


def test_a_signal_in_an_edit_is_handled_after_the_commit(ctx):
    def edit():
        signal.raise_signal(signal.SIGINT)
        edited.append(blob)

    edited = []
    with pytest.raises(KeyboardInterrupt), transaction(ctx) as change:
        blob = ctx.put(WEIGHTS[0])
        change.commit(edit)
    assert edited[0].alive


def test_a_blob_that_moves_while_another_thread_marks_is_kept(ctx):
    class Between:
        """The marker gets here after one list and before the other."""

    def move():
        with transaction(ctx) as change:
            change.commit(lambda: seen.append(unseen.pop()), moved=[blob])

    blob = ctx.put(WEIGHTS[0])
    seen, unseen = [], [blob]
    arena.register_tracer(Between, lambda _: in_another_thread(move) or ())
    ctx.gc([unseen, Between(), seen])
    assert blob.alive
