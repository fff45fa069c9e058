"""Writes the C++ that a source needs of torch's long tail: its operators, and the AT_DISPATCH family.

Only the names that occur in a source are declared. An operator's declaration comes from its schema and takes
any arguments; `aten.py` picks the overload when it is called.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from functools import cache
from typing import Any

from rtkernels.cpp_extension import schemas
from rtkernels.runtime.cuda.toolkit import OWN_HEADERS

_RESULTS = {
    "Tensor": "Tensor",
    "List[Tensor]": "std::vector<Tensor>",
    "bool": "bool",
    "int": "int64_t",
    "SymInt": "int64_t",
    "float": "double",
    "number": "Scalar",
    "ScalarType": "ScalarType",
}
_FLOATS, _INTEGERS, _COMPLEX = "Double Float", "Byte Char Int Long Short", "ComplexDouble ComplexFloat"
_FAMILIES = {
    "FLOATING_TYPES": _FLOATS,
    "FLOATING_TYPES_AND_HALF": f"{_FLOATS} Half",
    "REDUCED_FLOATING_TYPES": "Half BFloat16",
    "INTEGRAL_TYPES": _INTEGERS,
    "ALL_TYPES": f"{_INTEGERS} {_FLOATS}",
    "ALL_TYPES_AND_HALF": f"{_INTEGERS} {_FLOATS} Half",
    "COMPLEX_TYPES": _COMPLEX,
    "FLOATING_AND_COMPLEX_TYPES": f"{_FLOATS} {_COMPLEX}",
    "ALL_TYPES_AND_COMPLEX": f"{_INTEGERS} {_FLOATS} {_COMPLEX}",
}
_DISPATCH = re.compile(rf"AT_DISPATCH_(CASE_)?({'|'.join(_FAMILIES)})(_AND(\d?))?")


def _dispatch_macro(found: re.Match[str]) -> str:
    """Such as AT_DISPATCH_ALL_TYPES_AND2(first, second, type, name, body)."""
    extras = [f"EXTRA{n}" for n in range(int(found[4] or 1) if found[3] else 0)]
    kinds = [f"at::k{name}" for name in _FAMILIES[found[2]].split()] + extras
    cases = " ".join(f"AT_DISPATCH_CASE({kind}, __VA_ARGS__)" for kind in kinds)
    if found[1]:
        return f"#define {found[0]}({', '.join([*extras, '...'])}) {cases}"
    parameters = ", ".join([*extras, "TYPE, NAME, ..."])
    return f"#define {found[0]}({parameters}) AT_DISPATCH_SWITCH(TYPE, NAME, {cases})"


@cache
def _by_hand() -> set[str]:
    """The names that tensor.h declares itself."""
    header = (OWN_HEADERS / "rtkernels/torch/tensor.h").read_text(encoding="utf-8")
    return {*re.findall(r"(?m)^[^(\n]*[\w>&*] (\w+)\(", header)}


def _result(schema: Any) -> str | None:
    kinds = [_RESULTS.get(str(each.real_type), "") for each in schema.returns]
    if not all(kinds):
        return None
    return f"std::tuple<{', '.join(kinds)}>" if len(kinds) > 1 else kinds[0] if kinds else "void"


def _signatures(name: str, is_method: bool) -> Iterator[tuple[str, list[str], int]]:
    """Each one's result, the types of the parameters that it requires, and how many it takes at most.

    Where all overloads give the same, only so much is typed as keeps `at::sqrt` apart from CUDA's `sqrt`.
    """
    overloads = [each for each in schemas.overloads(name, is_method) if _result(each.operator._schema)]
    results = {_result(each.operator._schema) for each in overloads}
    most: dict[tuple[str, tuple[str, ...]], int] = {}
    for each in overloads:
        kinds = [x.kind for x in each.parameters if x.is_required][is_method:]
        required = ["const Tensor&" if kind == "Tensor" else "Operand" for kind in kinds]
        if len(results) == 1 and kinds[:2] == ["number", "Tensor"] and not is_method:
            required = ["const Scalar&", "const Tensor&"]
        elif len(results) == 1:
            required = required[: not is_method]
        key = str(_result(each.operator._schema)), tuple(required)
        most[key] = max(most.get(key, 0), len(each.parameters) - is_method)
    seen = set()
    for (result, typed), count in most.items():
        if typed not in seen:
            seen.add(typed)
            yield result, [*typed], count


def _declarations(name: str, is_method: bool) -> Iterator[str]:
    for result, required, count in _signatures(name, is_method):
        parameters = [f"{kind} a{n}" for n, kind in enumerate(required)]
        parameters += [f"Operand a{n} = rtkernels::absent" for n in range(len(required), count)]
        passed = ["*this"] * is_method + [f"Operand(a{n})" for n in range(count)]
        service = "method" if is_method else "function"
        call = f'rtkernels::ask<{result}>("{service}", "{name}", {", ".join(passed)})'
        if (
            result == "Tensor"
            and name.endswith(("_", "_out"))
            and (is_method or "Tensor" in "".join(required[:1]))
        ):
            result, call = "Tensor&", f"{call}, const_cast<Tensor&>({'*this' if is_method else 'a0'})"
        head = f"{result} {name}({', '.join(parameters)})"
        yield f"{head} const {{ return {call}; }}" if is_method else f"inline {head} {{ return {call}; }}"


def macros(code: str, words: Set[str]) -> list[str]:
    """The lines that must come before torch's headers, for a source with this code and these words."""
    lines = [_dispatch_macro(found) for word in sorted(words) if (found := _DISPATCH.fullmatch(word))]
    methods = re.findall(r"(?:\.|->)\s*(\w+)\s*\(", code)
    functions = re.findall(r"(?<![\w.>])(\w+)\s*\(", code) + re.findall(r"\b(?:at|torch)::(\w+)", code)
    for macro, names, is_method in (("METHODS", methods, True), ("FUNCTIONS", functions, False)):
        declared = (x for name in sorted({*names} - _by_hand()) for x in _declarations(name, is_method))
        lines.append(f"#define RTKERNELS_{macro} {' '.join(declared)}")
    return lines
