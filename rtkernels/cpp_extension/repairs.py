"""Rewrites the declarations that NVRTC refuses, since it takes host code for device code.

Its diagnostics say where they are, so nothing here parses C++ beyond one statement. What the rewritten
statements use is in rtkernels/host/language.h. Every line keeps its number.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from rtkernels.cpp_extension.sources import NOT_CODE

ERROR = re.compile(r"^(.+)\((\d+)\): (?:catastrophic )?error(?: #[\w-]+)?: (.*)", re.MULTILINE)
_HIDDEN = re.compile(rf"{NOT_CODE}|\\(?=\n)")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:.*\\\n)*.*", re.MULTILINE)
_MENDED = re.compile(r"rtkernels::(?!Throw)|array_of_")
_OUR_HEADER = re.compile(r"line \d+ of [^\n]*include[/\\](?:rtkernels|ATen|time\.h|string\.h)")
_CLASH = re.compile(
    r"error: (?=.*(?:already been|redeclaration|incompatible with|more than one instance of overloaded))"
    r'[^"\n]*"(?:[^"(]* )?(\w+)["(]'
)
_LINE_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*line\b", re.MULTILINE)
_STORAGE = re.compile(r"\b(?:static|thread_local|inline|extern)\b\s*")
_ARRAY = re.compile(
    r"(\w+)\s*\[((?:[^\[\]]|\[[^\[\]]*\])+)\]((?:\s*\[[^\[\]]+\])*)(\s*=\s*\{[\s0.f]*\})?\s*(?=[,;])"
)


def _blank(found: re.Match[str]) -> str:
    return re.sub(".", " ", found[0])


def _code(text: str) -> str:
    """Comments and the content of strings become spaces, so positions stay as they are."""
    return _HIDDEN.sub(lambda x: f'"{_blank(x)[1:]}' if x[0][0] in "\"'R" else _blank(x), text)


def _statement(code: str, position: int) -> tuple[int, int] | None:
    """The start of the statement that reaches this position, and the position of its semicolon."""
    start = max(code.rfind(mark, 0, position) for mark in ";{}") + 1
    start += len(code[start:]) - len(code[start:].lstrip())
    depth = 0
    for mark in re.compile(r"[;(){}]").finditer(code, start):
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if mark[0] == ";" and not depth:
            return start, mark.start()
    return None


def _declaration(text: str, code: str) -> tuple[str, str, str] | None:
    """The type, the name, and the initialiser in its brackets, of one variable."""
    head = re.match(
        r"((?:[\w\s:*&]|<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>|##)+?[\s*&>])([\w#]+)\s*(?:[=({]|$)", code
    )
    if not head:
        return None
    kind, initialiser = " ".join(_STORAGE.sub("", head[1]).split()), text[head.end(2) :].strip()
    if initialiser.startswith("="):
        initialiser = initialiser[1:].strip()
        initialiser = initialiser if initialiser.startswith("{") else f"({initialiser})"
    return kind, head[2], initialiser or "()"


def _made_once(text: str, code: str) -> str | None:
    if not (parts := _declaration(text, code)):
        return None
    kind, name, initialiser = parts
    made = f"&{initialiser}" if kind.endswith("&") else f"new {kind}{initialiser}"
    return f"auto& {name} = rtkernels::once([&] {{ return {made}; }})"


def _made_at_start(text: str, code: str) -> str | None:
    if not (parts := _declaration(text, code)):
        return None
    kind, name, initialiser = parts
    room, make, before = f"RTKERNELS_JOIN(room_of_, {name})", f"RTKERNELS_JOIN(make_, {name})()", ""
    if re.search(r"\bauto\b", kind):
        before, kind, initialiser = (
            f"static auto {make} {{ return {initialiser}; }} ",
            f"decltype({make})",
            f"({make})",
        )
    kind = kind.rstrip("& ")
    return (
        f"{before}static rtkernels::Unmade<{kind}> {room}; static {kind}& {name} = {room}.made_at_start; "
        f"RTKERNELS_AT_START({name}) {{ new (&{room}.made_at_start) {kind}{initialiser}; }}"
    )


def _on_the_heap(text: str, code: str) -> str | None:
    """Arrays of run-time length."""
    if re.search(r"\b(?:static|__shared__|constexpr)\b", code) or not re.match(r"[\w:]+[\s*<]", code):
        return None
    owners = "".join(
        f"rtkernels::RuntimeArray array_of_{x[1]}({x[2]}); " for x in _ARRAY.finditer(f"{code};")
    )
    return owners and owners + _ARRAY.sub(r"(*\1)\3 = array_of_\1", f"{code};")[:-1]


def _launched_by_address(text: str, code: str) -> str | None:
    found = re.search(r"([\w:]+\s*(?:<(?!\s*<)[^;]*?>)?)\s*<\s*<\s*<(.*?)>\s*>\s*>\s*(?=\()", code, re.DOTALL)
    launcher = found and f"rtkernels::cudart::launcher({found[1]}, {found[2]})"
    return found and f"{text[: found.start()]}{launcher}{text[found.end() :]}"


_REPAIRS: dict[str, Callable[[str, str], str | None]] = {
    "dynamic initialization is not supported for a function-scope static": _made_once,
    "dynamic initialization is not supported for a __device__ variable": _made_at_start,
    "expression must have a constant value": _on_the_heap,
    "cannot pass an argument with a user-provided": _launched_by_address,
}


def _in_macro(files: dict[str, str], line: str) -> tuple[str, str, int] | None:
    """If a line uses a macro whose last statement is static: its file, that file's code, and the position."""
    if used := re.match(r"\s*(\w+)\s*\(", line):
        for name, text in files.items():
            if found := re.search(
                rf"^[ \t]*#[ \t]*define[ \t]+{used[1]}\(.*?\)((?:.*\\\n)*.*)", text, re.MULTILINE
            ):
                code = " " * found.start(1) + _code(found[1]) + ";"
                return (name, code, code.rfind("static")) if "static" in code else None
    return None


def repair(files: dict[str, str], log: str) -> bool:
    """Changes `files` for the errors in NVRTC's log that it can mend. Gives whether there were any."""
    edits: dict[tuple[str, int], tuple[int, str]] = {}
    for name, number, message in ERROR.findall(log):
        mend = next((each for start, each in _REPAIRS.items() if message.startswith(start)), None)
        if not mend or name not in files or _LINE_DIRECTIVE.search(files[name]):
            continue
        lines = files[name].split("\n")
        line, position = lines[int(number) - 1], sum(len(each) + 1 for each in lines[: int(number) - 1])
        if place := _in_macro(files, line):
            name, code, position = place
        else:
            code = _code(_DIRECTIVE.sub(_blank, files[name]))
            telling = re.compile(r"\[" if mend is _on_the_heap else r"\bstatic\b").search(
                code, position, position + len(line)
            )
            position = telling.start() if telling else position + len(line) - len(line.lstrip())
        if span := _statement(code, position):
            old = files[name][span[0] : span[1]]
            if not _MENDED.search(old) and (new := mend(old, code[span[0] : span[1]])):
                lost = old.count("\n") - new.count("\n")
                edits[name, span[0]] = span[1], new + ("\\\n" if place else "\n") * lost
    for (name, start), (end, new) in sorted(edits.items(), reverse=True):
        files[name] = files[name][:start] + new + _with_sizes(new, files[name][end:])
    return bool(edits)


def clashing_names(log: str) -> set[str]:
    """Our headers declare all of torch at once, so a source may define a name of theirs for itself."""
    errors = re.split(r"\n\n(?=\S)", log)
    return {found[1] for each in errors if _OUR_HEADER.search(each) and (found := _CLASH.search(each))}


def _with_sizes(statement: str, rest: str) -> str:
    """An array of run-time length is now a pointer, so until its block ends, its `sizeof` asks its owner."""
    for name in re.findall(r"RuntimeArray array_of_(\w+)", statement):
        depth, end = 1, len(rest)
        for brace in re.finditer("[{}]", _code(rest)):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                end = brace.start()
                break
        size = rf"\bsizeof *(?:\( *{name} *\)|\b{name}\b(?! *\[))"
        rest = re.sub(size, f"array_of_{name}.bytes", rest[:end]) + rest[end:]
    return rest
