"""A graph without weights: each weight is an input, and the model's metadata says what it needs.

A runtime that knows nothing of this asks for those inputs, and so never answers without them.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from arena import FormatError

METADATA_KEY = "arena.weights"
_VERSION = 1
_NAMES_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model of transformers within the exported module."""

    path: str
    base_prefix: str
    stale: list[str]
    """Patterns for the tensors that old checkpoints have, and that the model does without."""
    config: dict[str, Any]
    """A `ConfigRules`."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Tensors go by their paths in the exported module."""

    weights: list[str]
    """The inputs that a checkpoint supplies."""
    unused: list[str]
    """What else the module has, and so a checkpoint may."""
    ties: list[list[str]]
    """Each is one tensor under several names."""
    tied_to: dict[str, str]
    """The ties of transformers: which tensor stands in for one that a checkpoint lacks."""
    saved_as: dict[str, str | None]
    """Where saving changes a name. None where it changes the values too."""
    converted_in_place: list[str]
    """Saving changes their values and not their names, so no checkpoint's form is sure."""
    models: list[Pretrained]
    zeros: list[str] = dataclasses.field(default_factory=list)
    """The buffers that a checkpoint may leave out, since they are zeros then."""
    other_configs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """`ConfigRules` of parts that are not in `models`. A checkpoint need have no configuration."""

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION} | dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) == _VERSION:
                return cls(**fields | {"models": [Pretrained(**x) for x in fields["models"]]})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise FormatError(f"the graph's {METADATA_KEY} is damaged: export it again") from None
        raise FormatError(f"the graph's {METADATA_KEY} has version {version!r}: upgrade arena")


def require_weights(metadata: Mapping[str, str]) -> None:
    """Raises `FormatError` for a model, given by its metadata, that still needs a checkpoint."""
    if METADATA_KEY in metadata:
        weights = Manifest.from_json(metadata[METADATA_KEY]).weights
        raise FormatError(
            f"the graph has no weights, only their names: {listed(weights)}. Give it a checkpoint, "
            "with arena.onnx.bind, compile(weights=...) or --weights."
        )


def listed(names: Iterable[str]) -> str:
    """Names for a message."""
    every = [*map(repr, names)]
    rest = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + f" and {rest:,} more" * (rest > 0)


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))
