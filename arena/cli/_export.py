"""`arena export`: a model's constants, as safetensors or as C."""

import argparse
import os
from collections.abc import Sequence

import arena
from arena._host.files import StrPath, protect_inputs
from arena.cli._output import Commands, format_size, print_json, print_table, progress_bar

_EXAMPLES = """\
examples:
  arena export model.onnx -o weights.safetensors
  arena export model.onnx -o device --format c
      then, in device/: cc -I. main.c weights.S
  arena export model.safetensors -o device --format c --prefix bert --no-embed
      the program calls bert_load("bert.bin"), so new weights need no compiler"""


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "export",
        help="write a model's constants as safetensors or as linkable C",
        description="Write the constants of a model under their names, in little memory.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "input", metavar="IN", help="an ONNX or safetensors file, or the index or folder of shards"
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="the file to write; for C, the folder"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("safetensors", "c"),
        help="default: c if OUT is a folder or ends in /, else safetensors",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    c = parser.add_argument_group("options for C")
    c.add_argument("--prefix", help="of the files and functions (default: weights)")
    c.add_argument(
        "--no-embed", action="store_true", help="take PREFIX.bin at run time instead of linking it"
    )


def run(args: argparse.Namespace) -> None:
    from arena._host.safetensors import is_safetensors
    from arena.export import save_safetensors, to_c

    format_name = args.format or _implied_format(args.output)
    if format_name != "c" and (args.prefix is not None or args.no_embed):
        raise ValueError("--prefix and --no-embed are options for C: add --format c")

    with arena.Context() as ctx, progress_bar("export") as progress:
        blobs, inputs = _read(ctx, args.input)
        if format_name == "c":
            prefix = "weights" if args.prefix is None else args.prefix
            paths = [os.path.join(args.output, prefix + end) for end in (".h", ".S", ".bin")]
            protect_inputs(paths, inputs)
            to_c(blobs, args.output, prefix, embed=not args.no_embed, progress=progress)
        else:
            paths = [args.output]
            # A safetensors file that replaces itself has all its tensors still.
            if len(inputs) > 1 or not is_safetensors(args.input):
                protect_inputs(paths, inputs)
            save_safetensors(blobs, args.output, progress=progress)
        nbytes = sum(blob.nbytes for blob in blobs.values())

    files = {path: os.path.getsize(path) for path in paths}
    if args.json:
        print_json({"format": format_name, "tensors": len(blobs), "bytes": nbytes, "files": files})
    else:
        plural = "" if len(blobs) == 1 else "s"
        print(f"Exported {len(blobs):,} tensor{plural} of {format_size(nbytes)}:")
        print_table([(path, format_size(size)) for path, size in files.items()], "<>")


def _implied_format(output: str) -> str:
    if output.endswith(os.sep) or os.path.isdir(output):
        return "c"
    # Safetensors under such a name is a slip, and may replace the user's model or source.
    if output.lower().endswith((".c", ".h", ".s", ".onnx")):
        raise ValueError(
            f"{output} is not named like safetensors: "
            "for C give a folder and --format c, else add --format safetensors"
        )
    return "safetensors"


def _read(ctx: arena.Context, path: str) -> tuple[dict[str, arena.Blob], Sequence[StrPath]]:
    """The constants of a model, and all its files."""
    from arena._host import safetensors

    if safetensors.is_safetensors(path):
        return safetensors.load_safetensors(ctx, path), safetensors.files_of(path)

    from arena._graph.model import files_of
    from arena.onnx import constants, load

    model = load(ctx, path)
    return constants(model), files_of(model)
