"""The errors that arena raises."""


class ArenaError(Exception):
    """The base of arena's errors. A call that raises has created and freed no blob."""


class StaleBlobError(ArenaError):
    """A blob was used after it was freed. The message says what freed it."""


class BudgetExceededError(ArenaError, MemoryError):
    """The bytes asked for do not fit in the context's budget."""


class FormatError(ArenaError, ValueError):
    """A file is damaged, or is not what it should be."""


class ArgumentError(ArenaError, ValueError):
    """A blob of another context, or a size that no blob can have."""


class OutOfMemoryError(ArenaError, MemoryError):
    """The operating system refused memory."""


class BadIndexError(IndexError, ValueError):
    """NumPy's error for a wrong index, which is a wrong argument too."""


class BadScalarError(OverflowError, ValueError):
    """NumPy's error for a scalar that the dtype cannot hold, which is a wrong argument too."""
