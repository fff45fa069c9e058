"""Which of a user's changes a check has really run. A change that no case reaches has not passed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from rtkernels.lab._sources import by_file
from rtkernels.runtime import emulator
from rtkernels.runtime.cuda import source
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides
from rtkernels.torch import replay


class Line(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}: {self.text}"


def _users_lines(kernel: CudaKernel) -> dict[tuple[str, int], Line]:
    """By file and number. Of a built-in file, those that an edit added or changed."""
    found = {}
    for file, text in by_file(kernel.text, "").items():
        built_in = set(source.read(file).split("\n")) if file in source.paths() else set()
        for number, line in enumerate(text.split("\n"), 1):
            if line not in built_in:
                found[file, number] = Line(file, number, line.strip())
    return found


def _content(changes: Overrides) -> tuple[Any, ...]:
    return changes.sources, {name: str(x) for name, x in changes.macros.items()}, changes.tuning


class Coverage:
    def __init__(self) -> None:
        self._launched: dict[Overrides, set[str]] = {}  # the texts of the kernels, by the changes in force
        self._called: dict[str, bool] = {}
        # By kernel, since two that have different sources may both call theirs kernel.cu.
        self._lines: dict[CudaKernel, dict[tuple[str, int], bool]] = {}
        self.has_results = False  # a case has passed whose output is not empty

    def expect(self, changes: Overrides) -> set[str]:
        """Equal variants share a route, so a launch may come with an earlier one's equal changes."""
        equal = (known for known in self._launched if _content(known) == _content(changes))
        return self._launched.setdefault(next(equal, changes), set())

    def expect_call(self, name: str, function: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """The function again, made to tell when it has run."""
        if function is None:
            return None
        self._called[name] = False

        @functools.wraps(function, updated=())
        def watched(*arguments: Any) -> Any:
            self._called[name] = True
            return function(*arguments)

        return watched

    @contextmanager
    def watching_launches(self) -> Iterator[None]:
        start = Host.start_kernel

        def start_kernel(host: Host, kernel: Any, *rest: Any) -> None:
            with emulator.covering() as lines:
                start(host, kernel, *rest)
            known = self._lines.setdefault(kernel, {})
            known |= {place: ran or known.get(place, False) for place, ran in lines.items()}
            self.expect(host.variant).add(kernel.text)

        replay.forget()  # a replay would launch unseen
        with mock.patch.object(Host, "start_kernel", start_kernel):
            yield

    def lines_not_run(self) -> list[Line]:
        """Of the user's lines that the compiler made code of, in the kernels that were launched."""
        was_run: dict[Line, bool] = {}
        for kernel, places in self._lines.items():
            for place, line in _users_lines(kernel).items():
                if place in places and line.text not in ("", "}"):
                    was_run[line] = was_run.get(line, False) or places[place]
        return sorted(line for line, ran in was_run.items() if not ran)

    def missed(self) -> list[str]:
        found = [f"the {name} function" for name, called in self._called.items() if not called]
        for changes, texts in self._launched.items():
            found += [file for file in changes.sources if not any(f'#line 1 "{file}"' in x for x in texts)]
            for macro in changes.macros:
                # Every kernel's text starts with its definition, so only a further mention is a use.
                if not any(len(re.findall(rf"\b{re.escape(macro)}\b", text)) > 1 for text in texts):
                    found.append(f"the code that uses {macro}")
            if changes.tuning and not (texts or changes.sources or changes.macros):
                found.append("a kernel with these launch parameters")
        return list(dict.fromkeys(found))
