"""Weights, other processes, and the ways in which files get damaged."""

import os
import signal
import traceback
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path

import numpy as np

SIZE = 64 * 64 * 4


def weight(number, rows=64):
    return np.random.default_rng(number).standard_normal((rows, 64), np.float32)


def mapped(ctx, path, array=None):
    """A blob over a file, which is written first if there is an array."""
    if array is not None:
        array.tofile(path)
    return ctx.map_file(path, np.float32, (os.path.getsize(path) // 256, 64))


def has(blob, array):
    same_kind = (blob.dtype, blob.shape) == (array.dtype, array.shape)
    return same_kind and blob.numpy().tobytes() == array.tobytes()


def counts(store):
    return store.stats().hits, store.stats().misses


def files(folder):
    return sorted((folder / "files").iterdir())


def file_with(folder, array):
    """The store's file with these bytes, or None."""
    return next((path for path in files(folder) if path.read_bytes() == array.tobytes()), None)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def rewrite(path, at=0):
    """Change one byte in place, and restore the time."""
    status = path.stat()
    path.chmod(status.st_mode | 0o200)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut(path):
    path.chmod(0o600)
    os.truncate(path, path.stat().st_size // 2)


def replace_with(make):
    def replace(path):
        path.unlink()
        make(path)

    return replace


def link_outside(path):
    path.symlink_to(path.rename(path.parents[2] / "outside"))


DAMAGE = {
    "deleted": Path.unlink,
    "cut": cut,
    "rewritten": rewrite,
    "a link": link_outside,
    "a pipe": replace_with(os.mkfifo),
    "a folder": replace_with(Path.mkdir),
}


class Child:
    """A forked process that runs `work(pipe)`, and sends back what that gives."""

    def __init__(self, work):
        self.pipe, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(300 + int(float(os.environ.get("ARENA_STRESS_SECONDS", 0))))
                theirs.send(work(theirs))
            except BaseException:
                theirs.send(AssertionError(traceback.format_exc()))
            finally:
                os._exit(0)
        theirs.close()

    def receive(self):
        message = self.pipe.recv()
        if isinstance(message, AssertionError):
            raise message
        return message

    def kill(self):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pipe.close()
            self.pid = 0


@contextmanager
def child(work):
    process = Child(work)
    try:
        yield process
    finally:
        process.kill()


def elsewhere(work):
    """What `work()` gives in another process."""
    with child(lambda pipe: work()) as process:
        return process.receive()
