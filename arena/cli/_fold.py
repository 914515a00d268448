"""`arena fold`: load, fold, verify and save in one go, with an adapter or quantised if asked."""

from __future__ import annotations

import argparse
import re
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import arena
from arena.cli import _variant
from arena.cli._output import Commands, format_size, print_json, print_table, progress_bar

if TYPE_CHECKING:
    from arena.onnx._verify import Comparison

_EXAMPLES = """\
examples:
  arena fold model.onnx -o folded.onnx
  arena fold model.onnx -o model.onnx --verify         in place, if the outputs still agree
  arena fold big.onnx -o out.onnx --budget 64MiB       on a small device
  arena fold int8.onnx -o out.onnx --force DequantizeLinear
                                                       for a runtime that lacks an operator
  arena fold model.onnx -o out.onnx --allowance 10MiB  fold more, at some cost in size
  arena fold llm.onnx -o out.onnx --dim batch=1,seq=32 with fixed shapes
  arena fold llm.onnx -o out.onnx --adapter lora/ --bits 4
                                                       with a LoRA merged in, and quantised"""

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

    _variant.add_options(parser)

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
    from arena._graph.editing import reading
    from arena._graph.io.writing import write
    from arena._graph.to_proto import to_proto
    from arena._host.files import protect_inputs
    from arena.onnx._operators import operators_named
    from arena.onnx.options import Options, adapter_files
    from arena.onnx.pipeline import transform, verify_variant

    options = Options.of(**_variant.options_of(args))
    if options.adapter:
        protect_inputs([args.output], adapter_files(options.adapter))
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
        with progress_bar("folding", unit=" steps") as progress:
            report, quantized = transform(program, options, policy, progress)
        strict = lossy = None
        if args.verify or args.inputs:
            from arena.onnx._verify import read_feeds

            feeds = read_feeds(args.inputs) if args.inputs else None
            strict, lossy = verify_variant(program, options, policy, feeds)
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
        "weights": quantized and quantized.to_dict()["weights"],
        "largest_difference": (last := lossy or strict) and last.difference,
        "verification": strict and vars(strict),
        "quantization": lossy and vars(lossy),
        "seconds": round(time.perf_counter() - start, 3),
        "peak_resident_bytes": _peak_resident_bytes(),
    }
    if args.json:
        print_json(summary)
    else:
        _print_summary(summary, _verification_rows(strict, lossy))


def _allowance(text: str, model_bytes: int) -> int:
    from arena._host.arguments import as_size

    percent = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", text)
    return as_size(float(percent[1]) * model_bytes / 100 if percent else text)


def _words(options: list[str]) -> list[str]:
    return " ".join(options).replace(",", " ").split()


def _peak_resident_bytes() -> int:
    # On Linux, getrusage gives the peak of the parent process, if that was higher.
    try:
        status = Path("/proc/self/status").read_bytes()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
    return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024


def fold_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    """A fold's report as labelled lines."""
    rows = [("nodes", f"{report['nodes_before']:,} -> {report['nodes_after']:,}")]
    rows.append(("constants", _change(report["bytes_before"], report["bytes_after"])))
    if counts := [f"{count:,} {op}" for op, count in report["folded"].items()]:
        rows += [
            ("" if i else "folded", ", ".join(counts[i : i + 5])) for i in range(0, len(counts), 5)
        ]
    return rows + _left_rows([f"{x['op']} '{x['name']}': {x['detail']}" for x in report["left"]])


def _left_rows(lines: list[str]) -> list[tuple[str, str]]:
    if len(lines) > _LEFT_SHOWN:
        lines = [*lines[:_LEFT_SHOWN], f"{len(lines) - _LEFT_SHOWN:,} more: see --json"]
    return [("left", line) for line in lines]


def _quantization_rows(weights: list[dict[str, Any]]) -> list[tuple[str, str]]:
    done = [weight for weight in weights if weight["bits"]]
    counts = Counter(weight["bits"] for weight in done)
    text = ", ".join(f"{count:,} weights to {bits} bits" for bits, count in counts.items())
    if done:
        text += f", with relative errors of up to {max(weight['error'] for weight in done):.2g}"
    left = [f"weight '{x['name']}': {x['detail']}" for x in weights if not x["bits"]]
    return [("quantised", text or "no float matrix or table"), *_left_rows(left)]


def _verification_rows(
    strict: Comparison | None, lossy: Comparison | None
) -> list[tuple[str, str]]:
    if strict is None:
        return []
    lines = [f"{'unquantised, ' * bool(lossy)}outputs differ by at most {strict.difference:.2g}"]
    if strict.unreached:
        lines.append(f"lengths beyond {strict.unreached:,} cost too much to try: give --inputs")
    if lossy:
        lines.append(
            f"quantisation changes outputs by up to {lossy.difference:.2g}, "
            f"where the largest is {lossy.magnitude:.2g}"
        )
        if lossy.changed_integers:
            lines.append(f"it also changes {lossy.changed_integers:,} elements that are no floats")
        if lossy.changed_shapes:
            lines.append(f"outputs that it gives another length: {lossy.changed_shapes:,}")
    return [("" if index else "verified", line) for index, line in enumerate(lines)]


def _change(before: int, after: int) -> str:
    return f"{format_size(before)} -> {format_size(after)}"


def _print_summary(summary: dict[str, Any], verification: list[tuple[str, str]]) -> None:
    rows = fold_rows(summary)
    if summary["weights"] is not None:
        rows += _quantization_rows(summary["weights"])
    rows += [
        *verification,
        ("size", _change(summary["input_bytes"], summary["output_bytes"])),
        ("wrote", " and ".join(summary["files"])),
        ("time", f"{summary['seconds']:.2f} s"),
        ("peak memory", format_size(summary["peak_resident_bytes"])),
    ]
    print_table(rows, "<<")
