"""Tables, figures and progress bars, for a notebook or a terminal."""

from __future__ import annotations

import html
import importlib
import io
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from tqdm import tqdm


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"this needs {package}: `pip install {package}` (rtkernels' lab extra)") from error


def ipython() -> Any:
    """The running shell, or None."""
    return sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None


class _NotebookLine:
    """A stream whose latest line is shown in place. Text on stderr would stay in the saved notebook."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        shown = {"text/plain": text.strip()}
        if self._handle is not None:
            self._handle.update(shown, raw=True)
        elif text.strip():
            self._handle = display(shown, raw=True, display_id=True)

    def flush(self) -> None:
        pass


_one_bar = threading.Lock()


@contextmanager
def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> Iterator[Any]:
    """A tqdm bar, which appears if the work takes a while and goes when it is done. Inner ones are silent."""
    outermost = _one_bar.acquire(blocking=False)
    file = _NotebookLine() if hasattr(ipython(), "kernel") else None
    try:
        with tqdm(items, label, total, leave=False, file=file, disable=not outermost, delay=0.5) as bar:
            yield bar
    finally:
        if outermost:
            _one_bar.release()


def preformatted(text: str) -> str:
    return f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'


@dataclass
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    footnote: str = ""

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.headings, *self.rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (self.headings, *self.rows)]
        return "\n".join(filter(None, [self.title, *lines, self.footnote]))

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            inner = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{inner}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        table = f"<table><thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"
        footnote = preformatted(self.footnote) if self.footnote else ""
        return f"<p><b>{html.escape(self.title)}</b></p>{table}{footnote}"


class Tabular:
    """Shows as its table."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


@cache
def _figure_class() -> Any:
    class Figure(require("matplotlib.figure").Figure):  # type: ignore[misc]
        """Shows in a notebook whether or not pyplot has been imported."""

        def _repr_png_(self) -> bytes:
            picture = io.BytesIO()
            self.savefig(picture, format="png", bbox_inches="tight")
            return picture.getvalue()

    return Figure


def figure(width: float, height: float) -> Any:
    return _figure_class()(figsize=(width, height), dpi=90, layout="constrained")
