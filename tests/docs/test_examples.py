"""Runs the Python examples of each page in order, as one program. CONTRIBUTING.md has the rules for them."""

import re
import runpy
import sys
import textwrap

import pytest

from tests.commands import ROOT, execute

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_EXAMPLE = re.compile(r"^( *)```(?:python|py)\b.*\n((?s:.*?))^\1```", re.MULTILINE)
_NEEDS = re.compile(r"\(needs\s[^()]+\)[:.]\s*\Z")
# These last until the process ends.
_PATCHES_THE_PROCESS = re.compile(r"\binstall\(")


def program_of(text):
    """The page with everything blanked but the examples to run, so that a traceback has the page's lines."""
    program = ""
    for example in _EXAMPLE.finditer(text):
        before, code = text[: example.start(2)], textwrap.dedent(example[2])
        if _NEEDS.search(text[: example.start()]):
            compile("\n" * before.count("\n") + code, "an example that is not run", "exec")
        else:
            program += "\n" * (before.count("\n") - program.count("\n")) + code
    return program


@pytest.mark.parametrize(
    "page", [page for page in PAGES if _EXAMPLE.search(page.read_text("utf-8"))], ids=lambda page: page.stem
)
def test_the_examples_run(page, tmp_path, monkeypatch, tuning_path):
    program = program_of(page.read_text("utf-8"))
    (script := tmp_path / f"{page.name}.py").write_text(program, "utf-8")
    if _PATCHES_THE_PROCESS.search(program):
        execute(sys.executable, script, cwd=tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")


def test_only_marked_examples_are_left_out_and_lines_keep_their_numbers():
    page = """\
        One:
        ```python
        a = 1
        ```
        Two (needs
        a GPU):

        ```python
        b = 2
        ```
        - Three, in a list:
          ```python
          c = 3
          ```
        ```sh
        d=4
        ```
    """
    lines = program_of(textwrap.dedent(page)).splitlines()
    assert {number: line for number, line in enumerate(lines, 1) if line} == {3: "a = 1", 13: "c = 3"}


def test_a_marked_example_must_still_be_python():
    with pytest.raises(SyntaxError):
        program_of("One (needs a GPU):\n```python\nf(*, x)\n```\n")
