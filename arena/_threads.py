"""A second thread for heavy work, where there can be one."""

import os
import sys
import threading
from collections.abc import Callable


def start_helper(work: Callable[..., object], *args: object) -> threading.Thread | None:
    """None on one core, at exit, or if the system has no thread to give: do the work yourself."""
    if len(os.sched_getaffinity(0)) == 1 or sys.is_finalizing():
        return None
    helper = threading.Thread(target=work, args=args, name="arena-helper")
    try:
        helper.start()
    except RuntimeError:
        return None
    return helper
