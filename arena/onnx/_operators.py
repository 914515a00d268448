"""Operators' names as people type them."""

import difflib
from collections.abc import Collection, Iterable

import onnx


def operators_named(words: Collection[str], in_model: Iterable[str]) -> set[str]:
    """The operators, of ONNX or of a model, that a person means by `words`, in any case."""
    if not words:
        return set()
    known = {schema.name for schema in onnx.defs.get_all_schemas()}.union(in_model)
    by_lower_case = {name.lower(): name for name in sorted(known)}
    for word in words:
        if word.lower() not in by_lower_case:
            close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
            hint = f" Did you mean {by_lower_case[close[0]]}?" if close else ""
            raise ValueError(f"neither ONNX nor the model has an operator {word!r}.{hint}")
    return {word if word in known else by_lower_case[word.lower()] for word in words}
