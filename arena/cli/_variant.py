"""The options that choose a variant of a model, for `arena fold` and `arena compile`."""

from __future__ import annotations

import argparse
import re
from typing import Any, TypeVar

_Given = TypeVar("_Given")

_DIM = re.compile(r"([^=]+)=\s*(\d+)\s*(?:,|$)")
_SHAPE = re.compile(r"(.+)=\s*[\[(]?((?:\s*\d+\s*[,x])*\s*\d*)\s*[\])]?\s*")


def add_options(parser: argparse.ArgumentParser, skipped: str = "weights not to quantise") -> None:
    add = parser.add_argument_group("variant").add_argument
    repeated: dict[str, Any] = {"action": "extend", "default": []}
    add("--dim", metavar="NAME=N", type=_dims, **repeated, help="fix a named dimension")
    add("--shape", metavar="INPUT=N,...", type=_shape, **repeated, help="fix an input's shape")
    add("--weights", metavar="CHECKPOINT", help="safetensors, for a graph that has no weights")
    add("--adapter", metavar="FOLDER", action="append", help="merge a LoRA that PEFT saved")
    add("--adapter-root", metavar="PATH", help="the exported module, such as model.encoder")
    add("--bits", type=int, choices=(4, 8), help="quantise matrices and tables")
    add("--samples", metavar="NPZ", help="real inputs, to round better and to measure the error")
    add("--tolerance", metavar="ERROR", type=_share, help="the most error, such as 0.05 or 5%%")
    add("--skip", metavar="NAME,...", type=words, **repeated, help=skipped)


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Loader.compile` that these options stand for."""
    adapter, *others = args.adapter or [None]
    if others:
        raise ValueError("--adapter takes one folder: merge several in turn, with `arena fold`")
    return {
        "dims": _once("--dim", args.dim),
        "shapes": _once("--shape", args.shape),
        "weights": args.weights,
        "adapter": adapter,
        "adapter_root": args.adapter_root,
        "bits": args.bits,
        "skip": args.skip,
        "samples": args.samples,
        "tolerance": args.tolerance,
    }


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _share(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number like 0.05 or 5%, not {text!r}"
        ) from None


def _dims(text: str) -> list[tuple[str, int]]:
    pairs = _DIM.findall(text)
    if not pairs or _DIM.sub("", text).strip():
        raise argparse.ArgumentTypeError(f"expected a name and a length, like seq=32, not {text!r}")
    return [(name.strip(), int(length)) for name, length in pairs]


def _shape(text: str) -> list[tuple[str, tuple[int, ...]]]:
    match = _SHAPE.fullmatch(text)
    if not match or "=" in match[1]:
        raise argparse.ArgumentTypeError(
            f"expected one input and its lengths, like x=1,3,224,224, not {text!r}"
        )
    return [(match[1].strip(), tuple(map(int, re.findall(r"\d+", match[2]))))]


def _once(option: str, pairs: list[tuple[str, _Given]]) -> dict[str, _Given]:
    given: dict[str, _Given] = {}
    for name, value in pairs:
        if given.setdefault(name, value) != value:
            raise ValueError(f"{option} gives {name!r} both {given[name]} and {value}")
    return given
