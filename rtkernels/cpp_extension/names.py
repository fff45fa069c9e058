"""A C++ symbol as its source spells it, for messages."""

from __future__ import annotations

import re


def spoken(symbol: str) -> str:
    """With its namespaces, and without template arguments or parameters."""
    if not (start := re.match(r"_Z(N?)[KL]?", symbol)):
        return symbol
    parts: list[str] = []
    rest = symbol[start.end() :]
    while (length := re.match(r"\d+", rest)) and (start[1] or not parts):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if not part.startswith(("_GLOBAL__", "_INTERNAL_"))) or symbol
