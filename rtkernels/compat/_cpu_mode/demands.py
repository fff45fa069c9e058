"""`tensor.is_cuda` is true where the program would otherwise stop, and false where it has a choice.

`assert x.is_cuda` guards code that runs here. `if x.is_cuda:` often leads to Triton or CuPy, which do not,
while its other branch is the author's own CPU path. The caller's source tells the two apart.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Iterator

from torch import Tensor

from rtkernels.compat._callers import called_by_program

# Its CPU branch refuses the negative labels that Sparse4D gives it, and its CUDA branch is ours.
_ALWAYS_TOLD_YES = "mmdet.models.losses.focal_loss"


def _lines_needed_true(test: ast.expr, wanted: bool) -> Iterator[int]:
    """The lines of each `.is_cuda` that helps `test` to come out as `wanted` by being true."""
    parts: list[ast.expr] = []
    match test:
        case ast.Attribute(attr="is_cuda") if wanted:
            yield test.end_lineno or test.lineno
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            parts, wanted = [operand], not wanted
        case ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[ast.Constant(bool(value))]):
            parts, wanted = [left], wanted == value
        case ast.BoolOp(values=values) | ast.Call(func=ast.Name("all" | "any"), args=values):
            parts = values
        case ast.GeneratorExp(elt=element) | ast.ListComp(elt=element):
            parts = [element]
    for part in parts:
        yield from _lines_needed_true(part, wanted)


@functools.cache
def _demanding_lines(file: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell with magics, or a file edited since it was imported
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        match node:
            case ast.If(test=test, body=[ast.Raise()]):
                lines.update(_lines_needed_true(test, False))
            case ast.Assert(test=test) | ast.If(test=test, orelse=[ast.Raise()]):
                lines.update(_lines_needed_true(test, True))
    return frozenset(lines)


def _is_cuda(tensor: Tensor) -> bool:
    if not called_by_program():
        return False
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__") == _ALWAYS_TOLD_YES:
        return True
    return caller.f_lineno in _demanding_lines(caller.f_code.co_filename)


def grant() -> None:
    Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
