"""Follows types and shapes through a call. A function's own values know nothing of any caller."""

from __future__ import annotations

import contextlib
import itertools

from arena._graph.inlining import Copies, spell_out
from arena._graph.ir import Op, Reference
from arena._graph.shapes import Inference, content_of

_MOST_NODES = 1000  # For one call.


def annotate_call(call: Op, inference: Inference) -> None:
    """Record on the results of a call what follows from its arguments."""
    copies: Copies = {}
    unbound = {x.name: x for x in call.attrs.values() if type(x) is Reference}  # Its own caller's.
    # A call may give an attribute of the wrong type, which is for the runtime to report.
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        nodes = spell_out([call], copies, unbound)
        for op, subgraph in itertools.islice(nodes, _MOST_NODES):
            # Inference relies on a valid node, with the values of all its attributes.
            is_whole = not op.is_unknown and Reference not in map(type, op.attrs.values())
            if op.schema and is_whole and not (op.bodies or subgraph):
                inference.annotate(op)
                if (content := content_of(op)) is not None:
                    op.result.content = content
    for result in call.results:
        if (found := copies.get(result)) and result.producer is call:
            result.dtype, result.shape = found.dtype or result.dtype, found.shape
