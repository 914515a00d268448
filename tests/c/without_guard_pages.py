"""Run by test_plain_posix.py, whose back end has no guard pages, as Linux before 6.13."""

import contextlib

import numpy as np

import arena


def test_freed_loans_fault_or_keep_their_bytes_even_when_mappings_run_short(tmp_path):
    ctx = arena.Context()
    blobs = [ctx.put(np.int64(number)) for number in range(1, 36_000)]
    loans = [blob.lend() for blob in blobs]
    ctx.gc(blobs[::2])  # No two freed ranges are neighbours, so none can merge.
    with open(tmp_path / "read", "wb", 0) as file:
        for loan in loans[1::2]:
            with contextlib.suppress(OSError):  # The kernel's read fails where ours would fault.
                file.write(loan)
    ctx.close()
    kept = np.fromfile(tmp_path / "read", "i8")
    assert kept.all() and kept.size < 4096
