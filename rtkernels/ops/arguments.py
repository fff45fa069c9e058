"""An operator's arguments are one NamedTuple, and torch's schema is made from its fields.

    class ScaleArgs(NamedTuple, Generic[T]):
        input: T
        factor: float

This has the schema `Tensor input, float factor`. `T` is whatever stands for an array at the time: a tensor
in the reference, an `Array` in a pass, a `Description` in a check, a graph's value in an ONNX form. A field
that is itself such a record is spread out in its place, so a backward operator can hold its forward one's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar, get_origin, get_type_hints

T = TypeVar("T", bound=Any, covariant=True)
Args = TypeVar("Args", bound=tuple[Any, ...])

Sizes = Annotated[tuple[int, ...], "SymInt[]"]  # these may be symbolic while torch traces
# A call's arguments, flat, with the number of arrays in place of each array, list of arrays or None.
Settings = tuple[Any, ...]

_ARRAY: Any = T
_KINDS: dict[Any, str] = {
    _ARRAY: "Tensor",
    _ARRAY | None: "Tensor?",
    Sequence[_ARRAY]: "Tensor[]",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    tuple[bool, ...]: "bool[]",
    tuple[int, ...]: "int[]",
    tuple[int, int]: "int[]",
    tuple[float, ...]: "float[]",
}


def _kind(name: str, hint: Any) -> str:
    if get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    if hint not in _KINDS:
        raise TypeError(f"the field {name} is a {hint}; expected one of {', '.join(map(str, _KINDS))}")
    return _KINDS[hint]


@dataclass(eq=False)
class Schema(Generic[Args]):
    """Turns a record of arguments into what frameworks handle, which is flat lists, and back."""

    name: str
    arguments: type[Args]

    def __post_init__(self) -> None:
        fields: list[tuple[str, Any]] = []
        self._inner: list[tuple[int, Any, int]] = []  # each inner record's place, class and length
        for place, (name, hint) in enumerate(get_type_hints(self.arguments, include_extras=True).items()):
            if hasattr(record := get_origin(hint) or hint, "_fields"):
                self._inner.append((place, record, len(record._fields)))
                fields += get_type_hints(record, include_extras=True).items()
            else:
                fields.append((name, hint))
        self.names, self.kinds = [name for name, _ in fields], [_kind(*field) for field in fields]
        self.array_places = [(at, kind) for at, kind in enumerate(self.kinds) if kind.startswith("Tensor")]

    @property
    def parameters(self) -> str:
        return ", ".join(f"{kind} {name}" for kind, name in zip(self.kinds, self.names, strict=True))

    def split(self, arguments: Args | list[Any]) -> tuple[Settings, list[Any]]:
        """Takes the arrays out, into one list. Instead of a record, it takes a list as torch passes it."""
        settings, arrays = list(arguments), []
        if type(arguments) is list:
            settings = [tuple(x) if type(x) is list else x for x in settings]
        elif self._inner:
            for place, _, _ in self._inner[::-1]:
                settings[place : place + 1] = [*settings[place]]
        for at, kind in self.array_places:
            given = settings[at]
            if kind == "Tensor[]":
                arrays += given
                settings[at] = len(given)
            elif given is None and kind == "Tensor?":
                settings[at] = 0
            else:
                arrays.append(given)
                settings[at] = 1
        return tuple(settings), arrays

    def first_of(self, settings: Settings, place: int) -> int:
        """Where the parameter at `place` starts among `split`'s arrays."""
        first = 0
        for at, _ in self.array_places:
            if at == place:
                break
            first += settings[at]
        return first

    def flat(self, settings: Settings, arrays: Sequence[Any]) -> list[Any]:
        """Undoes `split`, giving a list in the schema's order."""
        arguments, first = list(settings), 0
        for at, kind in self.array_places:
            count = settings[at]
            if kind == "Tensor[]":
                arguments[at] = list(arrays[first : first + count])
            else:
                arguments[at] = arrays[first] if count else None
            first += count
        return arguments

    def join(self, settings: Settings, arrays: Sequence[Any]) -> Args:
        """Undoes `split`, giving the record."""
        fields = self.flat(settings, arrays)
        for place, record, length in self._inner:
            fields[place : place + length] = [record(*fields[place : place + length])]
        return self.arguments(*fields)

    def array_names(self, settings: Settings) -> list[str]:
        """The parameter that each of `split`'s arrays belongs to."""
        return [self.names[at] for at, _ in self.array_places for _ in range(settings[at])]
