"""Run the benchmarks, each in a process of its own, and print their figures."""

import argparse
import compileall
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import harness, tables

AREAS = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
# The manual has what users choose arena for, in this order. The parts' figures stand here.
IN_THE_MANUAL = ["kernels", "jit", "adapters", "quantization", "bundle", "torch", "iree", "mlir"]
PAGES = {
    harness.DOCS / "benchmarks.md": IN_THE_MANUAL,
    Path(__file__).with_name("README.md"): [area for area in AREAS if area not in IN_THE_MANUAL],
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"AREA or AREA.BENCHMARK; areas: {' '.join(AREAS)}"
    )
    parser.add_argument("--flamegraph", metavar="DIR", type=Path, help="draw memray's flame graphs")
    parser.add_argument("--write", action="store_true", help="put the figures into the docs")
    args = parser.parse_args()

    chosen = {}
    for wanted in args.names or AREAS:
        area = wanted.partition(".")[0]
        known = benchmarks_of(area) if area in AREAS else {}
        matches = {name: function for name, function in known.items() if wanted in (area, name)}
        if not matches:
            parser.error(f"no benchmark is named {wanted!r}; there are: {' '.join(known or AREAS)}")
        chosen |= matches
    if args.flamegraph:
        args.flamegraph.mkdir(parents=True, exist_ok=True)
        os.environ[harness.FLAMEGRAPH_VARIABLE] = str(args.flamegraph.resolve())
    if args.write:
        os.environ[harness.WRITE_VARIABLE] = "1"

    # The peers are installed, and so have their bytecode cached.
    compileall.compile_dir(harness.ROOT / "arena", quiet=1)
    failed = []
    for name, function in chosen.items():
        try:
            figures = harness.figures_of(function)
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        section = tables.section(name, function, figures)
        print(section, flush=True)
        if args.write:
            write(name, section)
    if failed:
        print("error: these did not finish:", *failed, file=sys.stderr)
    return 1 if failed else 0


def benchmarks_of(area: str) -> dict[str, harness.Benchmark]:
    """An area's benchmarks by their full names, in the order of its file."""
    members = vars(import_module(f"benchmarks.bench_{area}")).items()
    return {f"{area}.{name}": item for name, item in members if hasattr(item, "is_benchmark")}


def write(name: str, section: str) -> None:
    """Replace one section of its page, and drop those of benchmarks that are gone."""
    [(file, areas)] = (page for page in PAGES.items() if name.partition(".")[0] in page[1])
    page = file.read_text(encoding="utf-8")
    sections = tables.sections_of(page) | {name: section}
    kept = [sections[name] for area in areas for name in benchmarks_of(area) if name in sections]
    file.write_text(tables.with_sections(page, kept), encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main())
