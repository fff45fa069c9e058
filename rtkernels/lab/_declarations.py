"""Finds the kernels in preprocessed source, and their parameters' names. Types are the compiler's job."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from rtkernels.lab._tokens import angle_depths, items, split_at_commas

_ATTRIBUTES = ("__attribute__", "__declspec", "_Pragma", "alignas")
_QUALIFIERS = ("const", "volatile", "__restrict__", "__restrict", "typename", "struct", "class", "enum")
_BUILT_IN_TYPES = ("void", "bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double")


class Declared(NamedTuple):
    """A parameter of a kernel or of its template."""

    name: str
    type: list[str]  # the tokens around the name
    default: list[str]

    @property
    def is_type(self) -> bool:
        return self.type in (["typename"], ["class"])

    @property
    def const(self) -> bool:
        """A function's type leaves out the `const` of what is passed by value, so only this shows it."""
        return ("const", 0) in angle_depths(self.type)

    def __str__(self) -> str:
        return re.sub(r" (?=[*&,<>\[]|::)|(?<=<) |(?<=::) ", "", " ".join([*self.type, self.name]))


class Declaration(NamedTuple):
    name: str  # with its namespaces
    template: list[Declared]
    parameters: list[Declared]

    @property
    def bare_name(self) -> str:
        return self.name.rpartition("::")[2]


def _statements(text: str, scope: str = "") -> Iterator[tuple[str, list[str], bool]]:
    """Those outside functions and classes: their namespace, their items, and whether a body follows."""
    head: list[str] = []
    for item in items(text):
        if item[0] not in "{;":
            head.append(item)
            continue
        if item != ";" and "namespace" in head:
            name = "".join(head[head.index("namespace") + 1 :])
            yield from _statements(item[1:-1], f"{scope}{name}::" if name else scope)
        elif item != ";" and head[-2:] == ["extern", '"C"']:
            yield from _statements(item[1:-1], scope)
        else:
            yield scope, head, item != ";"
        head = []


def _without_attributes(tokens: Sequence[str]) -> list[str]:
    return [
        token
        for before, token in zip(["", *tokens], tokens, strict=False)
        if not (token in _ATTRIBUTES or token[:2] == "[[" or (before in _ATTRIBUTES and token[0] == "("))
    ]


def _declared(tokens: Sequence[str], place: int) -> Declared:
    tokens = _without_attributes(tokens)
    written = [token for token, _ in takewhile(lambda pair: pair != ("=", 0), angle_depths(tokens))]
    default = tokens[len(written) + 1 :]
    if len(written) > 2 and written[-1][0] == "[" and re.match(r"\(\s*\*", written[-2]):  # float (*rows)[3]
        written[-2:-1] = items(written[-2][1:-1])
    words = [
        at for at, (token, depth) in enumerate(angle_depths(written)) if token.isidentifier() and not depth
    ]
    last = words[-1] if words else 0
    names_a_type = written[0] in ("typename", "class") and len(words) == 2
    has_type = names_a_type or any(written[at] not in _QUALIFIERS for at in words[:-1])
    if has_type and written[last] not in (*_QUALIFIERS, *_BUILT_IN_TYPES) and written[last - 1] != "::":
        return Declared(written.pop(last), written, default)
    return Declared(f"unnamed{place}", written, default)


def _all_declared(tokens: Sequence[str]) -> list[Declared]:
    return [_declared(part, place) for place, part in enumerate(split_at_commas(tokens)) if part != ["void"]]


def _is_kernel(head: Sequence[str]) -> bool:
    """`__global__` is itself a macro."""
    return any(
        word in _ATTRIBUTES and re.search(r"\b(__)?global(__)?\b", group) for word, group in pairwise(head)
    )


def kernels_in(text: str) -> list[Declaration]:
    found = []
    for scope, head, has_body in _statements(text):
        if not has_body or not _is_kernel(head):
            continue
        head, template = _without_attributes(head), []
        if "template" in head:
            rest = head[head.index("template") + 1 :]
            opened = [token for token, _ in takewhile(lambda pair: pair[1], angle_depths(rest))]
            if not (template := _all_declared(opened[1:])):
                continue  # `template <>` specialises a kernel that is already listed
        groups = [at for at, item in enumerate(head) if item[0] == "("]
        if groups and (name := re.search(r"(\w+ :: )*\w+$", " ".join(head[: groups[-1]]))):
            parameters = _all_declared(items(head[groups[-1]][1:-1]))
            found.append(Declaration(scope + name[0].replace(" ", ""), template, parameters))
    return found


def aliases_in(text: str) -> Iterator[tuple[str, Declared]]:
    """Each `typedef` and `using` of a type outside functions and classes, in order, with its namespace."""
    for scope, head, _ in _statements(text):
        if "typedef" in head[:-2]:
            yield scope, _declared([token for token in head if token != "typedef"], 0)
        elif head[:1] == ["using"] and head[2:3] == ["="]:
            yield scope, Declared(head[1], head[3:], [])
