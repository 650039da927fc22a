"""Errors as MLIR's tools print them, and `--verify-diagnostics`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxmlir.dialects.core import errors, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.fx import sources

_DIRECTIVE = re.compile(
    r"expected-(error|warning|remark|note)(-re)? *(?:@([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}"
)
_WIDEST_QUOTE = 200


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    message: str
    where: str | None = None

    def render(self, name: str, lines: Sequence[str]) -> str:
        """With the line of the input that it points at."""
        file, line, column = sources.split(self.where or name)
        place = f"{self.where or name}: " if self.where or self.severity != "note" else ""
        said = f"{place}{self.severity}: {self.message}"  # which may quote names from the input
        text = "\n".join(map(sources.printable, said.split("\n")))
        if (
            file == name
            and column
            and 0 < line <= len(lines)
            and len(lines[line - 1]) < _WIDEST_QUOTE
        ):
            text += f"\n{sources.printable(lines[line - 1].replace(chr(9), ' '))}\n{'^':>{column}}"
        return text


class Rejected(Exception):
    """The input is at fault."""

    def __init__(self, *found: Diagnostic) -> None:
        super().__init__(found[0].message)
        self.found = found


def of_mlir(reported: Sequence[ir.DiagnosticInfo], name: str) -> Iterator[Diagnostic]:
    for entry in reported:
        if entry.message.startswith("see current operation"):  # its line is quoted instead
            continue
        where = ops.source_line(ir.Location.from_attr(entry.location.attr))
        where = where and re.sub(r"^-(?=:)", lambda _: name, where)  # what MLIR calls a string
        yield Diagnostic(
            entry.severity.name.lower(), entry.message, where and where.removesuffix(":0")
        )
        yield from of_mlir(entry.notes, name)


def of_exception(error: Exception) -> list[Diagnostic]:
    if isinstance(error, Rejected):
        return list(error.found)
    if isinstance(error, CompileError):
        notes = error.note.split("\nnote: ") if error.note else []
        first = Diagnostic("error", error.message, error.where)
        return [first, *(Diagnostic("note", note) for note in notes)]
    if isinstance(error, OSError) and error.filename:
        return [Diagnostic("error", str(error.strerror), str(error.filename))]
    return [Diagnostic("error", errors.describe(error))]


@dataclass(frozen=True)
class _Expected:
    severity: str
    text: str
    pattern: str
    line: int | None  # None for a diagnostic with no place in the file
    where: str  # of the comment itself


def _expectations(lines: Sequence[str], name: str) -> Iterator[_Expected]:
    found = {n: match for n, line in enumerate(lines, 1) if (match := _DIRECTIVE.search(line))}
    for number, match in found.items():
        severity, is_regex, place, text = match.groups()
        line = number
        if place in ("above", "below"):  # the nearest line that is not another of these
            while line in found:
                line += 1 if place == "below" else -1
        elif place and place != "unknown":
            line += int(place)
        parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
        pattern = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts))
        where = f"{name}:{number}:{match.start() + 1}"
        yield _Expected(severity, text, pattern, None if place == "unknown" else line, where)


def unmet(found: Sequence[Diagnostic], text: str, name: str) -> list[Diagnostic]:
    """How the diagnostics differ from those that the comments in `text` expect."""
    pending, problems = list(_expectations(text.split("\n"), name)), []
    for entry in found:
        file, line, _ = sources.split(entry.where or "")
        at = line if file == name and line else None
        matches = (
            expected
            for expected in pending
            if (expected.severity, expected.line) == (entry.severity, at)
            and re.search(expected.pattern, entry.message)
        )
        if (match := next(matches, None)) is not None:
            pending.remove(match)
        elif entry.where or entry.severity != "note":  # a remedy is part of its error
            problem = f"unexpected {entry.severity}: {entry.message}"
            problems.append(Diagnostic("error", problem, entry.where))
    return problems + [
        Diagnostic("error", f'expected {e.severity} "{e.text}" was not produced', e.where)
        for e in pending
    ]
