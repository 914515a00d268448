"""A memory manager for the large constants of tensor compilers."""

from arena._errors import ArenaError, BudgetExceededError, FormatError, StaleBlobError

__all__ = ["ArenaError", "BudgetExceededError", "FormatError", "StaleBlobError"]
