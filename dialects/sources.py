"""The user's source lines, which locations point at, for people to read."""

import linecache
import os
import re

from fxmlir.dialects import ops
from fxmlir.dialects.bindings import ir

_PLACE = re.compile(r"(.*?):(\d+)(?::(\d+))?", re.DOTALL)
_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*"'
_LOCATED = re.compile(r"^(?!\s*\} loc).* loc\((#loc\d*)\)$", re.MULTILINE)


def split(source: str) -> tuple[str, int, int]:
    """The file, the line and the column of a place. A part that it lacks is 0."""
    found = _PLACE.fullmatch(source)
    return (found[1], int(found[2]), int(found[3] or 0)) if found else (source, 0, 0)


def code(source: str) -> str:
    """What stands at `file:line`, if that is Python and can be read here."""
    file, line, _ = split(source)
    readable = file in linecache.cache or (file.endswith(".py") and os.path.isfile(file))
    return linecache.getline(file, line).strip() if readable else ""


def short(source: str) -> str:
    """Without the working directory, or the folder that packages are installed in."""
    return re.sub(r".*/(site|dist)-packages/", "", source).removeprefix(os.getcwd() + os.sep)


def quote(source: str) -> str:
    """`model.py:14: return x * y`."""
    return ": ".join(filter(None, (short(source), code(source))))


def printable(text: str) -> str:
    """Text that cannot end a comment's line, or steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listing(op: ir.Operation) -> str:
    """IR with its locations. They print as references, so a comment gives each op's line too."""
    text = ops.to_text(op, locations=True).rstrip() + "\n"
    aliases = dict(_ALIAS.findall(text))

    def annotate(line: re.Match[str]) -> str:
        location = aliases.get(line[1], "")
        while inner := re.match(rf"(?:{_STRING}|callsite)\((#loc\d*)", location):
            location = aliases.get(inner[1], "")
        place = re.match(r'"(?:.*/)?(.*)":(\d+):', location)
        return f"{line[0]}  // {place[1]}:{place[2]}" if place else line[0]

    return _LOCATED.sub(annotate, text)
