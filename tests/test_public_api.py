"""What is public can never be taken back: `public_api.txt` may gain lines, and must lose none."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

from arena import cli

PACKAGES = ["arena", "arena.export", "arena.mlir", "arena.onnx", "arena.plan"]
NOT_CONSTRUCTED = {"Blob", "Checkpoint", "Collection", "FoldReport", "Packing", "Plan", "Stats"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def describe_class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} is {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    yield name + ("" if kind.__name__ in NOT_CONSTRUCTED else signature(kind))
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for member in sorted({*vars(kind), *fields, *inspect.get_annotations(kind)}):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def describe_commands():
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions[1:]:
            yield f"$ arena {name} {' '.join(action.option_strings) or action.metavar}"


def describe():
    for package in map(importlib.import_module, PACKAGES):
        for short in package.__all__:
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            assert value.__doc__, name
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + signature(value)
    yield from describe_commands()


def test_names_signatures_and_flags_are_those_that_were_promised():
    assert list(describe()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
