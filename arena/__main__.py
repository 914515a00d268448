"""The `arena` command as a process. `python -m arena` is the same."""

import atexit
import os
import sys
from typing import NoReturn

from arena.cli import main


def run() -> NoReturn:
    """Run the command, and end without taking NumPy and onnx apart, which takes long."""
    status = None

    @atexit.register  # Before the command's own handlers, and so it runs after them.
    def leave() -> None:
        if status == 0:
            sys.stdout.flush()
            os._exit(0)

    sys.exit(status := main())


if __name__ == "__main__":
    run()
