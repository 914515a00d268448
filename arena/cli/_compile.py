"""`arena compile`: puts a variant into a store, and prints its path."""

from __future__ import annotations

import argparse
import sys
import time
import warnings

import arena
from arena.cli import _variant
from arena.cli._fold import quantization_rows
from arena.cli._output import Commands, print_json, printable, progress_bar

_EXAMPLES = """\
examples:
  arena compile model.onnx                           into the user's cache folder
  arena compile llm.onnx --store cache --name decode --dim batch=1 --dim seq=1 --bits 8

Any program can open the printed file with onnxruntime. Without --name, it stays only until
`arena store gc` or the store's limit removes it."""


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "compile",
        help="compile a variant of an ONNX model into a store",
        description="Compile a variant of an ONNX model for onnxruntime or IREE.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="the model to read")
    add("--store", metavar="FOLDER", help="the store (default: in the user's cache folder)")
    add("--limit", metavar="SIZE", help="the most that the store may hold, such as 2GiB")
    add("--name", help="keep the variant under this name, safe from gc")
    add("--budget", metavar="SIZE", help="the most memory for computing weights, such as 128MiB")
    add("--adapters", metavar="FOLDER", nargs="+", action="extend", help="leave slots for these")
    add("--target", choices=("onnxruntime", "iree"), default="onnxruntime", help="the runtime")
    add("--kernels", choices=("arena", "onnxruntime"), help="who multiplies by the matrices")
    add("--json", action="store_true", help="also say whether it was a hit, and what was done")
    _variant.add_options(parser)


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    from arena.jit import Loader, NotStoredWarning, default_folder

    options = _variant.options_of(args) | {
        name: getattr(args, name) for name in ("adapters", "target", "kernels")
    }
    store = (
        args.store
        if args.limit is None
        else arena.Store(args.store or default_folder(), args.limit)
    )
    with (
        warnings.catch_warnings(),
        Loader(store, budget=args.budget) as loader,
        progress_bar("compiling", unit="") as progress,
    ):
        # A temporary variant would end with this process, and leave no path to print.
        warnings.simplefilter("error", NotStoredWarning)
        try:
            variant = loader.compile(args.model, name=args.name, progress=progress, **options)
        except NotStoredWarning as warning:
            raise arena.ArenaError(f"the variant could not be stored: {warning.cause}") from None
    if args.json:
        seconds = round(time.perf_counter() - start, 3)
        facts = {"path": str(variant.path), "cached": variant.cached, "seconds": seconds}
        print_json(facts | {"report": variant.report.to_dict()})
    else:
        for label, text in quantization_rows(variant.report.to_dict()) if args.bits else ():
            print(printable(f"{label}: {text}"), file=sys.stderr)
        print(printable(variant.path) if sys.stdout.isatty() else variant.path)
