"""`arena export`: a model's constants, as safetensors or as C."""

import argparse
import dataclasses

import arena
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
    with progress_bar("export") as progress:
        report = arena.export.export_file(
            args.input,
            args.output,
            format=args.format,
            prefix=args.prefix,
            embed=not args.no_embed,
            progress=progress,
        )
    if args.json:
        print_json(dataclasses.asdict(report))
    else:
        plural = "" if report.tensors == 1 else "s"
        print(f"Exported {report.tensors:,} tensor{plural} of {format_size(report.bytes)}:")
        print_table([(path, format_size(size)) for path, size in report.files.items()], "<>")
