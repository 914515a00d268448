"""The `arena` command: arguments and printing. The work is the library's.

Each command is a module with `add_parser(commands)` and `run(args)`. It imports its host inside
`run`, so that `--help` is quick and needs no extra.
"""

import argparse
import contextlib
import io
import os
import resource
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from arena import ArenaError, __version__
from arena.cli import _bundle, _compile, _export, _fold, _inspect, _plan, _store
from arena.cli._output import printable

__all__ = ["main"]

_COMMANDS = {
    "compile": _compile,
    "bundle": _bundle,
    "store": _store,
    "fold": _fold,
    "inspect": _inspect,
    "export": _export,
    "plan": _plan,
}

_EXAMPLES = """\
examples:
  arena compile model.onnx --dim batch=1          a variant for onnxruntime, over shared weights
  arena bundle chat -o device                     named variants, to ship to any CPU
  arena store list cache                          what takes the space in a store
  arena inspect model.onnx                        see where the bytes are
  arena fold model.onnx -o folded.onnx            fold constants in little memory
  arena export folded.onnx -o device --format c   weights to link into a C program
  arena plan folded.onnx --dim batch=1..8         the most memory that inference needs

`arena COMMAND --help` gives each command's options."""

# Top-level modules of the extra `onnx`, the only one that a command needs.
_ONNX_EXTRA = {"google", "onnx", "onnx_ir", "onnxruntime", "platformdirs", "sympy", "threadpoolctl"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A failure is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(argv)
    _allow_open_files()
    try:
        status: int | None = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _ONNX_EXTRA:
            raise
        return _fail(f'{error.name} is not installed. Run: pip install "tensor-arena[onnx]"')
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ArenaError, TypeError, ValueError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")
    return status or 0


def _allow_open_files() -> None:
    """A model may have a file for each of its thousands of weights, and those stay open."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _fail(message: str, status: int = 1) -> int:
    print("error:", printable(message), file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="arena",
        description="Compile, store, ship, fold, inspect, export and plan large constants.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"arena {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for command in _COMMANDS.values():
        command.add_parser(commands)
    return parser


class _Parser(argparse.ArgumentParser):
    """Keeps the line breaks of examples, and reports a wrong argument in one line."""

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        # An abbreviation in someone's script would break with the next option that we add.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(_fail(f"{message.rstrip('.')}. See `{self.prog} --help`.", 2))
