"""`arena fold`: load, fold, verify and save in one go."""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path
from typing import Any

import arena
from arena.cli._imports import import_onnx
from arena.cli._output import Commands, format_size, print_json, print_table, progress_bar

_EXAMPLES = """\
examples:
  arena fold model.onnx -o folded.onnx
  arena fold model.onnx -o model.onnx --verify         in place, if the outputs still agree
  arena fold big.onnx -o out.onnx --budget 64MiB       on a small device
  arena fold int8.onnx -o out.onnx --force DequantizeLinear
                                                       for a runtime that lacks an operator
  arena fold model.onnx -o out.onnx --allowance 10MiB  fold more, at some cost in size"""

_LEFT_SHOWN = 10


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "fold",
        help="fold the constants of an ONNX model",
        description="Fold the constants of an ONNX model, without loading its weights.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("input", metavar="IN", type=Path, help="the model to read")
    add("-o", "--output", metavar="OUT", required=True, help="the model to write")
    add(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="write the weights to OUT.data (default: if the input's are external, or over 2 GiB)",
    )
    add("--verify", action="store_true", help="compare outputs in onnxruntime before writing")
    add("--inputs", metavar="NPZ", help="verify on these arrays instead of random ones")
    add("--json", action="store_true", help="print the whole report as JSON")

    add = parser.add_argument_group("memory").add_argument
    add("--budget", metavar="SIZE", help="the most memory for tensors, such as 256MiB")
    add("--spill-dir", metavar="DIR", help="where the rest goes (default: OUT's folder)")

    add = parser.add_argument_group("policy").add_argument
    add(
        "--allowance", metavar="SIZE", help="bytes, or a share, that folds may add (default: 0.5%%)"
    )
    names: dict[str, Any] = {"metavar": "OP,...", "action": "append", "default": []}
    add("--skip", **names, help="operators to leave alone")
    add("--force", **names, help="operators to fold whatever the cost")


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    import_onnx("_fold")
    from arena.onnx._fold import fold_program
    from arena.onnx._graph.editing import reading
    from arena.onnx._graph.to_proto import to_proto
    from arena.onnx._io.reading import read_serialized
    from arena.onnx._io.writing import write
    from arena.onnx._operators import operators_named

    spill_dir = args.spill_dir or (Path(args.output).parent if args.budget else None)
    skip, force = _words(args.skip), _words(args.force)
    # The reader has to know this much of the policy, whose other words only the model explains.
    keeps = arena.FoldPolicy(skip=["Constant"]) if "constant" in map(str.lower, skip) else None
    with (
        arena.Context(budget=args.budget, spill_dir=spill_dir) as ctx,
        reading(ctx, args.input, keeps) as program,
    ):
        input_bytes = sum(file.stat().st_size for file in program.files)
        policy = arena.FoldPolicy(
            allowance=None if args.allowance is None else _allowance(args.allowance, input_bytes),
            skip=operators_named(skip, program.node_counts),
            force=operators_named(force, program.node_counts),
        )
        with progress_bar("folding", unit=" nodes") as progress:
            report = fold_program(program, policy, progress)
        difference = None
        if args.verify or args.inputs:
            from arena.onnx._verify import compare, read_feeds

            feeds = read_feeds(args.inputs) if args.inputs else None
            original = read_serialized(ctx, args.input)
            difference = compare(original, to_proto(program), feeds).difference
        with progress_bar("writing") as progress:
            files = write(
                to_proto(program),
                args.output,
                program.files,
                external_data=args.external_data,
                progress=progress,
            )

    summary = report.to_dict() | {
        "files": [str(file) for file in files],
        "input_bytes": input_bytes,
        "output_bytes": sum(file.stat().st_size for file in files),
        "largest_difference": difference,
        "seconds": round(time.perf_counter() - start, 3),
        "peak_resident_bytes": _peak_resident_bytes(),
    }
    if args.json:
        print_json(summary)
    else:
        _print_summary(summary)


def _allowance(text: str, model_bytes: int) -> int:
    from arena._host.arguments import as_size

    percent = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", text)
    return as_size(float(percent[1]) * model_bytes / 100 if percent else text)


def _words(options: list[str]) -> list[str]:
    return " ".join(options).replace(",", " ").split()


def _peak_resident_bytes() -> int:
    # getrusage would give the peak of the parent process, if that was higher.
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024


def fold_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    """A fold's report as labelled lines."""
    rows = [("nodes", f"{report['nodes_before']:,} -> {report['nodes_after']:,}")]
    rows.append(("constants", _change(report["bytes_before"], report["bytes_after"])))
    if counts := [f"{count:,} {op}" for op, count in report["folded"].items()]:
        rows += [
            ("" if i else "folded", ", ".join(counts[i : i + 5])) for i in range(0, len(counts), 5)
        ]
    for left in report["left"][:_LEFT_SHOWN]:
        rows.append(("left", f"{left['op']} '{left['name']}': {left['detail']}"))
    if len(report["left"]) > _LEFT_SHOWN:
        rows.append(("left", f"{len(report['left']) - _LEFT_SHOWN:,} more: see --json"))
    return rows


def _change(before: int, after: int) -> str:
    return f"{format_size(before)} -> {format_size(after)}"


def _print_summary(summary: dict[str, Any]) -> None:
    rows = fold_rows(summary)
    if summary["largest_difference"] is not None:
        rows.append(("verified", f"outputs differ by at most {summary['largest_difference']:.2g}"))
    rows += [
        ("size", _change(summary["input_bytes"], summary["output_bytes"])),
        ("wrote", " and ".join(summary["files"])),
        ("time", f"{summary['seconds']:.2f} s"),
        ("peak memory", format_size(summary["peak_resident_bytes"])),
    ]
    print_table(rows, "<<")
