"""Loans for hosts that can read items at any address."""

from arena import Blob
from arena._lazy import lending


def lend_unaligned(blob: Blob) -> memoryview:
    """As `Blob.lend`, but a large mapped blob is lent where it lies, at whatever offset."""
    return lending.lend(blob._factory.heap, blob._factory.registry, blob, aligned=False)
