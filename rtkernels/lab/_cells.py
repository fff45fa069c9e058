"""Lets a `%%cuda` cell use what other cells declared, much as a Python cell can.

A cell is cut into its declarations. Defining a name again replaces the earlier definitions, and a cell gets
only those that it mentions, directly or through others. Kernels and host functions are not shared.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rtkernels.lab._program import FILE
from rtkernels.lab._tokens import CLOSING, OPENING, TOKEN, angle_depths, items

_TAGS = ("struct", "class", "union", "enum")
_OF_THE_HOST = re.compile(
    r"\b(?:at|torch)::Tensor\b|<<<|\bPYBIND11_MODULE\b|\bTORCH_(?:LIBRARY|CHECK)|\bAT_DISPATCH"
)
_NOT_NAMES = ("__launch_bounds__", "__align__", "__attribute__", "alignas", "decltype", "static_assert")


@dataclass(frozen=True, eq=False)
class _Piece:
    """A declaration, a directive, or all from an `#if` to its `#endif`."""

    text: str
    file: str
    line: int
    defines: frozenset[str]
    mentions: frozenset[str]
    provides: frozenset[str]  # also the namespaces that it opens, which another cell may open too

    @property
    def is_kernel(self) -> bool:
        return "__global__" in self.mentions and not self.defines

    @property
    def is_host_code(self) -> bool:
        """It works with torch's tensors, launches a kernel, or binds functions for Python."""
        code = TOKEN.sub(lambda token: " " if token["comment"] or token["directive"] else token[0], self.text)
        return not self.mentions & {"__global__", "__device__"} and bool(_OF_THE_HOST.search(code))

    @property
    def is_unnamed(self) -> bool:
        """An include, a `using namespace` or an operator is used without being mentioned."""
        return not self.is_kernel and not any(name.isidentifier() for name in self.defines)


def _spans(text: str, whole_conditionals: bool) -> Iterator[tuple[int, int]]:
    """Where each declaration or directive outside all braces starts and ends."""
    tokens = [token for token in TOKEN.finditer(text) if not token["comment"]]
    start, depth, outer_depths, is_type = None, 0, [], False
    for token, following in zip(tokens, [*(x[0] for x in tokens[1:]), ""], strict=False):
        start = token.start() if start is None else start
        directive = re.match(r"\s*#\s*(if|el|endif|)", token["directive"] or "")
        if directive and directive[1] == "if":
            outer_depths.append(depth)
        elif directive and directive[1] and outer_depths:  # each branch may open the same brace
            depth = outer_depths[-1] if directive[1] == "el" else depth
            del outer_depths[len(outer_depths) - (directive[1] == "endif") :]
        depth += (token[0] in OPENING) - (token[0] in CLOSING)
        is_type |= token[0] == "typedef" and depth == 0
        ends = token[0] == ";" or (token[0] == "}" and following not in ";," and not is_type)
        ends |= not following or (bool(directive) and _is_complete(text[start : token.start()]))
        if ends and (not following or (depth <= 0 and not (whole_conditionals and outer_depths))):
            yield start, token.end()
            start, is_type = None, False


def _is_complete(text: str) -> bool:
    """False within a declaration, as after `template <class T>`."""
    tokens = [token[0] for token in TOKEN.finditer(text) if not (token["comment"] or token["directive"])]
    return not tokens or tokens[-1] in ";})"


def _variables(tokens: Sequence[str]) -> Iterator[str]:
    """The last name before each initialiser, or before the end, in `const int a = 1, b[2];`."""
    name, initialising = "", False
    for token, depth in angle_depths(tokens):
        if token in ",;" and not depth:
            yield name
            initialising = False
        elif token == "=" and not depth:
            initialising = True
        elif token.isidentifier() and not depth and not initialising:
            name = token


def _names(text: str) -> Iterator[str]:
    """What one declaration or directive defines."""
    if text.lstrip().startswith("#"):
        yield from re.findall(r"\A\s*#\s*define\s+(\w+)", text)
        return
    tokens = [token for token in items(text) if not token.lstrip().startswith("#")]
    outside = [token for token, depth in angle_depths(tokens) if not depth and token != ">"]
    head = outside[: next((at for at, x in enumerate(outside) if x[0] in "{;" or x == "="), None)]
    calls = [name for name, x in pairwise(head) if x[0] == "(" and name not in _NOT_NAMES]
    if "namespace" in head or head == ["extern", '"C"']:
        for body in (token[1:-1] for token in tokens if token[0] == "{"):
            yield from _all_names(body)
    elif "operator" in head:
        signature = tokens[tokens.index("operator") :]
        written = " ".join(x for x in signature if x[0] != "{")
        # Without its parameters' names, so that renaming one leaves it the same operator.
        yield " ".join(x[0] for x in TOKEN.finditer(re.sub(r"(?<=[\w&*>])\s*\b\w+\s*(?=[,)])", "", written)))
    elif "__global__" in head or "static_assert" in head or tokens[:3] == ["template", "<", ">"]:
        return
    elif calls and "typedef" not in head:
        yield from calls[-1:] if calls[-1] != head[0] else ()  # with no type before it, it is a macro's use
    else:
        if "typedef" in head or not any(x[0] == "{" for x in outside) or not {*head} & {*_TAGS}:
            yield from _variables(tokens)
        yield from [name for tag, name in pairwise(head) if tag in _TAGS]
        for body in (token for token in tokens if token[0] == "{" and "enum" in head):
            yield from re.findall(r"[{,]\s*(\w+)", body)


def _all_names(text: str) -> set[str]:
    spans = _spans(text, whole_conditionals=False)
    return {name for start, end in spans for name in _names(text[start:end])} - {"", *_TAGS, *_NOT_NAMES}


def _piece(text: str, file: str, line: int) -> _Piece:
    code = TOKEN.sub(lambda token: " " if token["comment"] else token[0], text)
    defines, namespaces = frozenset(_all_names(text)), re.findall(r"\bnamespace\s+(\w+)\s*\{", code)
    return _Piece(text, file, line, defines, frozenset(re.findall(r"\w+", code)), defines.union(namespaces))


class Cell:
    """`file` is what other cells' errors call it."""

    def __init__(self, source: str, macros: Mapping[str, object], file: str) -> None:
        self.source, self.macros = source, macros
        self.pieces = [
            _piece(source[start:end], file, source.count("\n", 0, start) + 1)
            for start, end in _spans(source, whole_conditionals=True)
        ]
        self.definitions = [_piece(f"#define {name} {value}", file, 1) for name, value in macros.items()]
        self.defines = frozenset().union(*(piece.defines for piece in (*self.definitions, *self.pieces)))
        self.mentions = frozenset().union(*(piece.mentions for piece in (*self.definitions, *self.pieces)))


class Shared:
    """The declarations of the cells that have run."""

    def __init__(self) -> None:
        self._pieces: list[tuple[Cell, _Piece]] = []

    def _outside(self, cell: Cell) -> list[tuple[Cell, _Piece]]:
        """Those that the cell does not replace, as it does all of an earlier run of itself."""
        return [
            (owner, piece)
            for owner, piece in self._pieces
            if owner.source != cell.source and not piece.defines & cell.defines
        ]

    def add(self, cell: Cell) -> None:
        pieces = *cell.definitions, *cell.pieces
        own = [(cell, piece) for piece in pieces if not (piece.is_kernel or piece.is_host_code)]
        self._pieces = self._outside(cell) + own

    def _needed(self, cell: Cell) -> list[tuple[Cell, _Piece]]:
        """What has no name comes with the rest of its cell, and always from a cell that has no kernels."""
        others = self._outside(cell)
        needed = [(owner, x) for owner, x in others if x.is_unnamed and "__global__" not in owner.mentions]
        while True:
            mentions = cell.mentions.union(*(piece.mentions for _, piece in needed))
            owners = {owner for owner, piece in others if piece.provides & mentions}
            more = [
                (owner, piece)
                for owner, piece in others
                if (owner, piece) in needed
                or piece.provides & mentions
                or (piece.is_unnamed and owner in owners)
            ]
            if more == needed:
                return needed
            needed = more

    def source_for(self, cell: Cell) -> str:
        """The cell after what it needs. An edited helper is newer than its callers, so it must move up."""
        if not (needed := self._needed(cell)):
            return cell.source
        pieces = [*needed, *((cell, piece) for piece in cell.pieces)]
        seen: set[_Piece] = set()
        texts = []

        def place(at: int) -> None:
            owner, piece = pieces[at]
            if piece in seen:
                return
            seen.add(piece)
            for place_of_other, (other_owner, other) in enumerate(pieces):
                comes_first = place_of_other < at and not other.is_kernel
                if comes_first if other_owner is owner else other.defines & piece.mentions:
                    place(place_of_other)
            texts.append(f'#line {piece.line} "{FILE if owner is cell else piece.file}"\n{piece.text}\n')

        for at in range(len(pieces)):
            place(at)
        return "".join(texts)
