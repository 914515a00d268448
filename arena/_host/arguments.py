"""The checks that hosts make of their arguments, before anything is read or changed."""

from collections.abc import Mapping

from arena import Blob, Context, FoldPolicy
from arena._heap.arguments import as_size as as_size
from arena._heap.capsules import open_capsule as open_capsule


def require_context(ctx: object) -> None:
    """Refuse anything but an arena context. The module is named, since hosts have a Context too."""
    if not isinstance(ctx, Context):
        kind = type(ctx)
        raise TypeError(f"expected an arena.Context, not {kind.__module__}.{kind.__name__}")


def as_policy(policy: object) -> FoldPolicy:
    """None stands for the default policy."""
    if not isinstance(policy, FoldPolicy | None):
        raise TypeError(f"policy must be an arena.FoldPolicy, not {type(policy).__name__}")
    return policy or FoldPolicy()


def require_named_blobs(blobs: object) -> None:
    """Refuse anything but `{name: Blob}` with names that UTF-8 can spell."""
    if not isinstance(blobs, Mapping):
        raise TypeError(f"expected a mapping of names to blobs, not {type(blobs).__name__}")
    for name, blob in blobs.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the tensor name {name!r} is not valid Unicode: rename it") from None
        if not isinstance(blob, Blob):
            raise TypeError(
                f"tensor {name!r} is a {type(blob).__name__}, not a Blob: "
                "make one with ctx.put(array) or ctx.adopt(array)"
            )
