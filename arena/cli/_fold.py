"""`arena fold`: load, fold, verify and save in one go, with an adapter or quantised if asked."""

from __future__ import annotations

import argparse
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import arena
from arena.cli import _variant
from arena.cli._output import Commands, format_size, print_json, print_table, progress_bar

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
    add("input", metavar="IN", help="the model to read")
    add("-o", "--output", metavar="OUT", required=True, help="the model to write")
    add(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="write the weights to OUT.data (default: if the input's are external, or over 2 GiB)",
    )
    add("--verify", action="store_true", help="compare outputs in onnxruntime before writing")
    add("--inputs", metavar="NPZ", help="verify on these arrays instead of random ones")
    add("--json", action="store_true", help="print the whole report as JSON")

    _variant.add_options(parser, "operators not to fold, and with --bits, weights not to quantise")

    add = parser.add_argument_group("memory").add_argument
    add("--budget", metavar="SIZE", help="the most memory for tensors, such as 256MiB")
    add("--spill-dir", metavar="DIR", help="where the rest goes (default: OUT's folder)")

    add = parser.add_argument_group("policy").add_argument
    add(
        "--allowance", metavar="SIZE", help="bytes, or a share, that folds may add (default: 0.5%%)"
    )
    names: dict[str, Any] = {"type": _variant.words, "action": "extend", "default": []}
    add("--force", metavar="OP,...", **names, help="operators to fold whatever the cost")


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    from arena.onnx.options import Options
    from arena.onnx.rewriting import TypedPolicy, is_operator, rewrite_file

    weights = [word for word in args.skip if args.bits and not is_operator(word)]
    operators = [word for word in args.skip if word not in weights]
    options = _variant.options_of(args)
    options["skip"] = weights
    spill_dir = args.spill_dir or (Path(args.output).parent if args.budget else None)
    with (
        arena.Context(budget=args.budget, spill_dir=spill_dir) as ctx,
        progress_bar("folding", unit="") as progress,
    ):
        report, input_bytes, files, strict, lossy = rewrite_file(
            ctx,
            args.input,
            args.output,
            Options.of(**options),
            TypedPolicy(args.allowance, operators, args.force),
            external_data=args.external_data,
            verify=args.verify or bool(args.inputs),
            inputs=args.inputs,
            progress=progress,
        )
    facts = report.to_dict()
    summary = facts | {
        "files": [str(file) for file in files],
        "input_bytes": input_bytes,
        "output_bytes": sum(file.stat().st_size for file in files),
        "weights": facts["weights"] if args.bits else None,
        "largest_difference": (last := lossy or strict) and last.difference,
        "verification": strict and vars(strict),
        "quantization": lossy and vars(lossy),
        "seconds": round(time.perf_counter() - start, 3),
        "peak_resident_bytes": _peak_resident_bytes(),
    }
    if args.json:
        print_json(summary)
    else:
        _print_summary(summary)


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


def quantization_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    weights, error = report["weights"], report["error"]
    done = [weight for weight in weights if weight["bits"]]
    counts = Counter(weight["bits"] for weight in done)
    text = ", ".join(f"{count:,} weights to {bits} bits" for bits, count in counts.items())
    if done:
        text += f", with relative errors of up to {max(weight['error'] for weight in done):.2g}"
    left = [f"weight '{x['name']}': {x['detail']}" for x in weights if not x["bits"]]
    measured = [] if error is None else [("error", f"{error:.3g} of the outputs, on the samples")]
    return [("quantised", text or "no float matrix or table"), *measured, *_left_rows(left)]


def _verification_rows(
    strict: dict[str, Any] | None, lossy: dict[str, Any] | None
) -> list[tuple[str, str]]:
    if strict is None:
        return []
    lines = [f"{'unquantised, ' * bool(lossy)}outputs differ by at most {strict['difference']:.2g}"]
    if strict["unreached"]:
        lines.append(f"lengths beyond {strict['unreached']:,} cost too much to try: give --inputs")
    if lossy:
        lines.append(
            f"quantisation changes outputs by up to {lossy['difference']:.2g}, "
            f"where the largest is {lossy['magnitude']:.2g}"
        )
        if lossy["changed_integers"]:
            lines.append(
                f"it also changes {lossy['changed_integers']:,} elements that are no floats"
            )
        if lossy["changed_shapes"]:
            lines.append(f"outputs that it gives another length: {lossy['changed_shapes']:,}")
    return [("" if index else "verified", line) for index, line in enumerate(lines)]


def _change(before: int, after: int) -> str:
    return f"{format_size(before)} -> {format_size(after)}"


def _print_summary(summary: dict[str, Any]) -> None:
    rows = fold_rows(summary)
    if summary["weights"] is not None:
        rows += quantization_rows(summary)
    rows += [
        *_verification_rows(summary["verification"], summary["quantization"]),
        ("size", _change(summary["input_bytes"], summary["output_bytes"])),
        ("wrote", " and ".join(summary["files"])),
        ("time", f"{summary['seconds']:.2f} s"),
        ("peak memory", format_size(summary["peak_resident_bytes"])),
    ]
    print_table(rows, "<<")
