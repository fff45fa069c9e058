"""A sampler's or variant's key in a route: its constructor's arguments, so that any process can rebuild it.

Exported programs store these keys. After `route.PORTABLE` comes URL-safe base64 of zlib of the JSON
`[kind, arguments]`, where a formula is `{"$formula": [number of symbols, tree]}`. A node of the tree is a
list: a SymPy class's name and its arguments, or a leaf of integers. No text in a key ever reaches SymPy,
which would evaluate it.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from rtkernels.lab._display import require
from rtkernels.runtime.route import PORTABLE

_FORMULA = "$formula"
_MOST_BYTES = 16 << 20
_CONSTANTS = "Pi Exp1 ImaginaryUnit Infinity NegativeInfinity NaN EulerGamma GoldenRatio true false"
_STRUCTURE = "Add Mul Pow Max Min Tuple And Or Not Xor ITE Eq Ne Lt Le Gt Ge"


@cache
def _vocabulary() -> tuple[dict[str, Any], dict[str, Any]]:
    """By name: the classes that a formula may use, and the constants."""
    sympy = require("sympy")
    classes = [x for x in vars(sympy.functions).values() if isinstance(x, sympy.FunctionClass)]
    classes += [getattr(sympy, name) for name in _STRUCTURE.split()]
    classes.append(sympy.functions.elementary.piecewise.ExprCondPair)
    constants = {name: getattr(sympy.S, name) for name in _CONSTANTS.split()}
    return {x.__name__: x for x in classes}, constants


def _tree(node: Any, symbols: Sequence[Any]) -> list[Any]:
    classes, constants = _vocabulary()
    if node in symbols:
        return ["Symbol", symbols.index(node)]
    if node.is_Rational:
        return ["Rational", int(node.p), int(node.q)]
    if node.is_Float:
        sign, mantissa, exponent, _ = node._mpf_
        return ["Float", (-1) ** sign * int(mantissa), exponent, node._prec]
    for name, constant in constants.items():
        if node is constant:
            return [name]
    if classes.get(type(node).__name__) is not type(node):
        raise TypeError(f"{node} is not one of SymPy's own functions")
    return [type(node).__name__, *(_tree(argument, symbols) for argument in node.args)]


def _expression(tree: list[Any], symbols: Sequence[Any]) -> Any:
    sympy, (classes, constants) = require("sympy"), _vocabulary()
    name, *parts = tree
    if name in constants:
        return constants[name]
    if name in classes:
        return classes[name](*(_expression(part, symbols) for part in parts))
    if name not in ("Symbol", "Rational", "Float") or not all(type(part) is int for part in parts):
        raise ValueError(f"a formula cannot hold {tree!r:.80}")
    if name == "Float":
        mantissa, exponent, precision = parts
        return sympy.Float(mantissa * sympy.Integer(2) ** exponent, precision=precision)
    return symbols[parts[0]] if name == "Symbol" else sympy.Rational(*parts)


def _as_json(argument: Any) -> Any:
    if callable(argument) and type(argument).__module__.startswith("sympy."):
        return {_FORMULA: [len(argument.variables), _tree(argument.expr, argument.variables)]}
    raise TypeError(f"{argument!r} is not data")


def _from_json(mapping: dict[str, Any]) -> Any:
    if _FORMULA not in mapping:
        return mapping
    sympy, (count, tree) = require("sympy"), mapping[_FORMULA]
    symbols = tuple(sympy.Symbol(f"x{index}", real=True) for index in range(count))
    return sympy.Lambda(symbols, _expression(tree, symbols))


def key_for(kind: str, arguments: Mapping[str, Any]) -> str | None:
    """None if the arguments are more than data, as a Python function is."""
    try:
        text = json.dumps([kind, arguments], default=_as_json, separators=(",", ":"))
    except TypeError:
        return None
    # Compilers paste a route into the code that they generate, so it has no quotes, backslashes or spaces.
    return PORTABLE + base64.urlsafe_b64encode(zlib.compress(text.encode())).decode()


def read(key: str) -> tuple[str, dict[str, Any]]:
    """Undoes `key_for`."""
    packed = base64.urlsafe_b64decode(key.removeprefix(PORTABLE))
    kind, arguments = json.loads(zlib.decompressobj().decompress(packed, _MOST_BYTES), object_hook=_from_json)
    return kind, arguments
