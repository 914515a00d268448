"""`arena bundle`: named variants as a folder to ship."""

from __future__ import annotations

import argparse
from pathlib import Path

from arena.cli._output import Commands, format_size, printable

_EXAMPLES = """\
examples:
  arena compile llm.onnx --store cache --bits 4 --name chat
  arena bundle chat --store cache -o device         writes device/chat.onnx, and its weights"""


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "bundle",
        help="write named variants as a folder that runs on any CPU",
        description="Write named variants over one copy of the weights, for any CPU.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("names", metavar="NAME", nargs="+", help="variants that were compiled with --name")
    add("--store", metavar="FOLDER", help="the store (default: in the user's cache folder)")
    add("-o", "--output", metavar="FOLDER", required=True, help="the folder to write")


def run(args: argparse.Namespace) -> None:
    from arena.jit import Loader, bundle

    if args.store:
        Path(args.store).expanduser().stat()  # A loader would make an empty one.
    with Loader(args.store) as loader:
        try:
            variants = {name: loader.open(name) for name in args.names}
        except KeyError as error:
            known = ", ".join(map(repr, loader.store.names() if loader.store else ())) or "none"
            raise ValueError(
                f"the store has no variant named {error}. Its names: {known}"
            ) from None
        bundle(variants, args.output)
    files = filter(Path.is_file, Path(args.output).expanduser().iterdir())
    size = sum(file.stat().st_size for file in files)
    print(
        printable(f"Wrote {', '.join(variants)} to {args.output}, which has {format_size(size)}.")
    )
