"""Which of a user's changes a check has really run. A change that no case reaches has not passed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from rtkernels.runtime.host import Host
from rtkernels.runtime.route import Overrides
from rtkernels.torch import replay


class Coverage:
    def __init__(self) -> None:
        self._launched: dict[Overrides, set[str]] = {}  # the texts of the kernels, by the changes in force
        self._called: dict[str, bool] = {}
        self.has_results = False  # a case has passed whose output is not empty

    def expect(self, changes: Overrides) -> set[str]:
        return self._launched.setdefault(changes, set())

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
            start(host, kernel, *rest)
            self.expect(host.variant).add(kernel.text)

        replay.forget()  # a replay would launch unseen
        with mock.patch.object(Host, "start_kernel", start_kernel):
            yield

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
