"""What is public can never be taken back: `public_api.txt` may gain lines, and must lose none."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import arena
from arena import cli

PACKAGES = ["arena", "arena.export", "arena.mlir", "arena.onnx", "arena.plan"]
PACKAGES += ["arena.jit", "arena.store", "arena.torch"]
NOT_CONSTRUCTED = {"Blob", "Checkpoint", "Collection", "FoldReport", "Packing", "Plan", "Stats"}
NOT_CONSTRUCTED |= {"StoreStats", "Variant"}
PLUMBING = {"__init__", "__new__", "__repr__", "__post_init__", "__del__", "__getstate__"}
PLUMBING |= {"__setstate__", "__setattr__", "__delattr__", "__init_subclass__", "__replace__"}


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
    yield from (f"{name}.{member}" for member in operators_of(kind))


def operators_of(kind):
    """Operators, and protocols such as `with`, pickling, NumPy's and DLPack."""
    ours = (base for base in kind.__mro__ if base.__module__.startswith("arena"))
    members = {member for base in ours for member in vars(base) if member.startswith("__")}
    return sorted(each for each in members - PLUMBING if inspect.isfunction(getattr(kind, each)))


def describe_commands(parser):
    for action in parser._actions[1:]:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from describe_commands(command)
        else:
            yield f"$ {parser.prog} {' '.join(action.option_strings) or action.metavar}"


def describe():
    for package in map(importlib.import_module, PACKAGES):
        for short in package.__all__:
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            assert value.__doc__, name
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + signature(value)
    yield from describe_commands(cli._parser())


@pytest.mark.ci  # arena.torch needs torch.
def test_names_signatures_and_flags_are_those_that_were_promised():
    assert list(describe()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_store_is_also_at_the_root():
    assert arena.Store is arena.store.Store
