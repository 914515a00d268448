"""Which settings of a configuration a model's code may read, told from its source."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import torch

# These load, save and sample. They name many settings, and take no part in a model's forward().
_PLUMBING = re.compile(
    r"(builtins|abc|typing|torch|huggingface_hub|transformers\."
    r"(modeling_utils|configuration_utils|generation|utils|distributed|models\.auto|.*\.generation_\w+"
    r"|integrations\.(peft|accelerate|hub_kernels)))(\.|$)"
)
_TABLE = re.compile(r"nn\.Embedding|\w+ScaledWordEmbedding")
_CONFIG = re.compile(r"config$|cfg$", re.IGNORECASE)


class Reads:
    """It errs towards a setting's being read. The heads that a model lacks do not count.

    Attributes:
        settings: What the code asks a configuration for, with the default if it gives one.
        has_ties: Whether any of the classes may tie weights.
    """

    def __init__(self, classes: Collection[type], config_classes: Collection[type]) -> None:
        self.settings: dict[str, Any] = {}
        self.has_ties = any(getattr(each, "_tied_weights_keys", None) for each in classes)
        self._words: set[str] = set()
        self._reads_anything = False
        used = {base for each in (*classes, *config_classes) for base in each.__mro__}
        self._used = {x for x in used if not _PLUMBING.match(x.__module__)}
        files = {sys.modules.get(x.__module__) for x in self._used}
        models = {sys.modules.get(x.__module__) for x in self._used if _is_model_or_config(x)}
        helpers = {helper for file in filter(None, models) for helper in _imported_by(file)}
        for file in filter(None, files | helpers):
            self._read_file(file, is_model=file in models, is_helper=file in helpers)

    def may_read(self, setting: str) -> bool:
        """For a setting that the configuration has. Code may reach it under any variable."""
        if setting == "pad_token_id" and "padding_idx" in self._words:
            return True
        return self._reads_anything or setting in self._words or setting in self.settings

    def _read_file(self, file: ModuleType, *, is_model: bool, is_helper: bool) -> None:
        try:
            statements = ast.parse(inspect.getsource(file)).body
        except (OSError, TypeError):  # Typed at a prompt. A mere wrapper is no cause for doubt.
            self._reads_anything |= is_model
            return
        for statement in statements:
            defined = getattr(file, getattr(statement, "name", ""), None)
            is_layer = isinstance(defined, type) and issubclass(defined, torch.nn.Module)
            is_used = isinstance(defined, type) and defined in self._used
            # Of a user's script, only the classes count: the rest sets things up.
            if is_used or (not is_layer and (is_model or is_helper)):
                is_config = is_used and not is_layer and _is_model_or_config(defined)
                for node in _nodes(statement):
                    self._read_node(node, is_config=is_config, is_helper=not (is_model or is_used))

    def _read_node(self, node: ast.AST, *, is_config: bool, is_helper: bool) -> None:
        match node:
            case ast.Attribute(value=owner, attr=name):
                if _is_config(owner):
                    self.settings.setdefault(name, None)
                if not is_helper:
                    self._words.add(name)
            case ast.Constant(value=str(name)) if not is_helper:
                self._words.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, name, *rest]) if (
                _is_config(owner) or is_config
            ):
                if isinstance(name, ast.Constant):
                    default = rest[0].value if rest and isinstance(rest[0], ast.Constant) else None
                    self.settings.setdefault(str(name.value), default)
                else:
                    self._reads_anything |= not (is_helper or is_config)
            case ast.Call(
                ast.Attribute(ast.Name("kwargs"), "pop" | "get"), [ast.Constant(str(name)), *_]
            ) if is_config:
                self.settings.setdefault(name, None)


def _is_model_or_config(kind: Any) -> bool:
    return hasattr(kind, "config_class") or hasattr(kind, "model_type")


def _imported_by(file: ModuleType) -> Iterator[ModuleType | None]:
    for thing in vars(file).values():
        home = thing.__module__ if inspect.isfunction(thing) or inspect.isclass(thing) else ""
        if home.startswith("transformers") and not _PLUMBING.match(home):
            yield sys.modules.get(home)


def _is_config(node: ast.AST) -> bool:
    return bool(_CONFIG.search(getattr(node, "id", "") or getattr(node, "attr", "")))


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, less what only training sees: initial values, and an embedding's padding."""
    match node:
        case ast.FunctionDef(name="_init_weights") | ast.Assign(
            [ast.Attribute(attr="padding_idx")], ast.Attribute(attr="pad_token_id")
        ):
            return
        case ast.Call(function, positional, named) if _TABLE.fullmatch(ast.unparse(function)):
            arguments = (*positional[:2], *(x.value for x in named if x.arg != "padding_idx"))
            for argument in (*arguments, *positional[3:]):
                yield from _nodes(argument)
            return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _nodes(child)
