"""The launch parameters that won on the user's cards, as one JSON file. docs/tuning.md has the format."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rtkernels.ops.tuning import defaults, launch_table
from rtkernels.runtime import files
from rtkernels.runtime.cuda import gpu, source
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides

FORMAT = 1
_LOCK_SECONDS = 60
_MOST_SHOWN = 3  # problems in a warning
_STALE = "stale, since its kernels' source has changed"

Key = tuple[str, str]  # an operator's name, and its specialisation


class Entry(NamedTuple):
    card: str
    operator: str
    specialisation: str
    sources: dict[str, str]  # the digest of each .cu file that was measured
    launch: dict[str, int]  # only what differs from the defaults
    speed_up: float


class UnreadableError(ValueError):
    """The file is damaged, or another release's or program's. A save would lose what it holds."""


_in_use: dict[str, dict[Key, Overrides]] = {}  # by backend and device
_warned: set[str] = set()
after_change: list[Callable[[], None]] = []  # called when this process has changed its tuning


def path() -> Path:
    if chosen := os.environ.get("RTKERNELS_TUNING"):
        return Path(os.path.expanduser(chosen))
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rtkernels", "tuning.json"
    )


def card_of(host: Host) -> str:
    return gpu.card(host.device) if host.backend == "cuda" else host.backend


@cache
def _digest(file: str) -> str:
    return hashlib.sha256(source.assemble(file, {}, {}).encode()).hexdigest()[:16]


def digests(names: Iterable[str]) -> dict[str, str]:
    """Of those that are our kernels, each with the headers that it includes."""
    return {name: _digest(name) for name in sorted({*names} & source.paths().keys())}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice")
    return found


def _stored() -> dict[str, Any]:
    try:
        text = files.read_whole(path())
    except (FileNotFoundError, NotADirectoryError):
        text = b""
    if not text.strip():
        return {"format": FORMAT, "entries": []}
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"it is not valid JSON: {error}") from None
    if isinstance(content, dict) and content.get("format", FORMAT) != FORMAT:
        raise UnreadableError(f"it has format {content['format']!r:.20}, and this release reads {FORMAT}")
    if not (isinstance(content, dict) and "format" in content and isinstance(content.get("entries"), list)):
        raise UnreadableError('it is no tuning file, for it lacks "format" or "entries"')
    return content


def _parsed(stored: Any) -> Entry | None:
    kinds: Any = str, str, str, dict, dict, (int, float)
    fields = [stored.get(name) for name in Entry._fields] if isinstance(stored, dict) else [None]
    return Entry._make(fields) if all(map(isinstance, fields, kinds)) and fields[3] else None


def _objection(entry: Entry, operators: Collection[str]) -> str:
    if entry.operator not in operators:
        return "unknown operator"
    if digests(entry.sources) != entry.sources:
        return _STALE
    if unknown := entry.launch.keys() - defaults().keys():
        return f"unknown launch parameter {min(unknown)!r}"
    try:
        launch_table(Overrides(tuning=entry.launch))
    except ValueError as error:
        return f"damaged, since {error}"
    return ""


def read(card: str, operators: Collection[str]) -> tuple[list[Entry], str]:
    """This card's usable entries, and a complaint about whatever had to be passed over."""
    entries, problems = [], []
    try:
        stored = _stored()["entries"]
    except (OSError, ValueError) as error:
        stored, problems = [], [f"the whole file, which cannot be read ({error})"]
    for number, entry in enumerate(map(_parsed, stored), 1):
        if entry is None:
            problems.append(f"entry {number} (damaged)")
        elif entry.card == card and (objection := _objection(entry, operators)):
            problems.append(f"entry {number}, for {entry.operator} ({objection})")
        elif entry.card == card:
            entries.append(entry)
    entries.sort(key=lambda entry: entry[:3])
    if not problems:
        return entries, ""
    more = [f"and {len(problems) - _MOST_SHOWN} more"] * (len(problems) > _MOST_SHOWN)
    return entries, (
        f"In {path()}, rtkernels passes over {'; '.join(problems[:_MOST_SHOWN] + more)}. The defaults take "
        "their place. `rtkernels tune` replaces stale entries. Mend anything else in the file, or remove all "
        "with `rtkernels tune --reset`."
    )


def in_use(host: Host, operators: Callable[[], Collection[str]]) -> dict[Key, Overrides]:
    """The file is read at a process's first launch on each device. With no file, the card is not asked."""
    place = f"{host.backend} {host.device}"
    if (found := _in_use.get(place)) is not None:
        return found
    entries, complaint = read(card_of(host), operators()) if os.path.exists(path()) else ([], "")
    mine = {(entry.operator, entry.specialisation): Overrides(tuning=entry.launch) for entry in entries}
    found = _in_use.setdefault(place, mine)
    # Of several threads, one warns; and so does only the first of several devices.
    if found is mine and complaint and complaint not in _warned:
        _warned.add(complaint)
        warnings.warn(complaint, RuntimeWarning, stacklevel=2)
    return found


def forget() -> None:
    """The next launch reads the file again."""
    _in_use.clear()
    _warned.clear()
    for listener in after_change:
        listener()


def _lock() -> Any:
    from filelock import FileLock

    target = Path(os.path.realpath(path()))
    target.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{target}.lock", _LOCK_SECONDS)


def save(card: str, entries: Sequence[Entry], operators: Collection[str]) -> None:
    """Each replaces the entry of its key, and one with no `launch` only removes it.

    This card's stale entries go too. All else stays as it was written, even what cannot be understood.
    """
    replaced = [(card, entry.operator, entry.specialisation) for entry in entries]

    def goes(stored: Any) -> bool:
        if isinstance(stored, dict) and tuple(map(stored.get, Entry._fields[:3])) in replaced:
            return True
        old = _parsed(stored)
        return old is not None and old.card == card and _objection(old, operators) == _STALE

    with _lock():  # or of two processes that save at once, one would lose its entries
        try:
            content = _stored()
        except UnreadableError as error:
            remedy = "Mend it, set RTKERNELS_TUNING to another file, or remove it: `rtkernels tune --reset`."
            raise UnreadableError(f"{path()} was left as it is, since {error}. {remedy}") from None
        kept = [stored for stored in content["entries"] if not goes(stored)]
        content["entries"] = kept + [entry._asdict() for entry in entries if entry.launch]
        files.write_whole(path(), f"{json.dumps(content, indent=1)}\n".encode())
    forget()


def reset() -> bool:
    """Removes the file, and says whether there was one."""
    if existed := path().is_file():
        with _lock():
            Path(os.path.realpath(path())).unlink(missing_ok=True)
    forget()
    return existed
