"""C++ text as tokens, and as the compiler's own preprocessor leaves it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from rtkernels.runtime.cuda import nvrtc

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_STRING = r'"(?:\\.|[^"\\\n])*"'
# A directive is one token, with its continued lines.
TOKEN = re.compile(
    rf"(?P<directive>^[ \t]*\#(?:\\\n|{_COMMENT}|{_STRING}|[^\n])*)|(?P<comment>{_COMMENT})"
    rf"""|R"(?P<fence>\w*)\(.*?\)(?P=fence)"|{_STRING}|(?:u8|[uUL])?'(?:\\.|[^'\\\n])+'"""
    r"|\.?\d(?:[eEpP][+-]|'\w|[\w.])*|\w+|::|\.\.\.|->|&&|\|\||[-+=!]=|<<|\S",
    re.MULTILINE | re.DOTALL,
)
OPENING, CLOSING = ("(", "[", "{"), (")", "]", "}")

_CONDITIONAL = re.compile(r"\s*#\s*(?:if|el|endif)")
_DEFINITION = re.compile(r"\s*#\s*(?:define|undef)")
_INCLUDE = re.compile(r"\s*#\s*include")
_QUOTING = """
#define RTKERNELS_QUOTE(...) #__VA_ARGS__
#define RTKERNELS_EXPAND(...) RTKERNELS_QUOTE(__VA_ARGS__)
"""


def items(text: str) -> list[str]:
    """The tokens, where all that stands in a pair of brackets is one item with them."""
    found, depth, start = [], 0, 0
    for token in TOKEN.finditer(text):
        if depth == 0:
            start = token.start()
        depth = max(0, depth + (token[0] in OPENING) - (token[0] in CLOSING))
        if depth == 0 and not token["comment"]:
            found.append(text[start : token.end()])
    return found


def angle_depths(tokens: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Each of a declaration's items, with the number of `<` that are open after it."""
    depth = 0
    for token in tokens:
        depth = max(0, depth + (token == "<") - (token == ">"))
        yield token, depth


def split_at_commas(tokens: Sequence[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token, depth in angle_depths(tokens):
        if token == "," and depth == 0:
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]


def stored_text(ptx: str, prefix: str) -> str:
    """What the `__device__` strings named `prefix` and a number hold, in the order of those numbers."""
    found = {int(n): values for n, values in re.findall(rf"\b{prefix}(\d+)\[\d+\] = \{{(.*?)\}}", ptx)}
    texts = (bytes(map(int, found[number].split(","))) for number in sorted(found))
    return " ".join(text.rstrip(b"\0").decode(errors="replace") for text in texts)


def preprocessed(text: str, architecture: int, headers: str) -> str:
    """With `#if` decided and macros expanded, but without the contents of its includes.

    NVRTC has no such output. So each stretch of the text between two definitions becomes the argument of a
    macro that quotes it, and the strings are read back from the PTX. `headers` are includes to put first.
    """
    # Headers can take seconds to read, and matter here only for what an `#if` asks of them.
    includes = any(_CONDITIONAL.match(token["directive"] or "") for token in TOKEN.finditer(text))

    def opening(number: int) -> str:
        return f"\n__device__ char rtkernels_text{number}[] = RTKERNELS_EXPAND(\n"

    def quoted(token: re.Match[str]) -> str:
        if not token["directive"] or _CONDITIONAL.match(token[0]):
            return token[0]
        if _DEFINITION.match(token[0]) or (includes and _INCLUDE.match(token[0])):
            return f");\n{token[0]}{opening(token.end())}"
        return ""

    source = f"{headers * includes}{_QUOTING}{opening(0)}{TOKEN.sub(quoted, text)}\n);"
    options = [*nvrtc.KERNEL_OPTIONS, f"-arch=compute_{architecture}"]
    return stored_text(nvrtc.cached_ptx(source, "main.cu", options).ptx, "rtkernels_text")
