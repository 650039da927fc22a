"""Gives the values of printed IR names that no other node has.

MLIR's printer tells the values of one node apart by a suffix, and FX does the same for nodes. So
the printer's `%add_8` may be a value of the node `add`, and the node `add_8` is then `%add_8_31`.
Here a dot, which no node's name has, takes the suffix's place:

    node     printed      renamed
    add      %add         %add
    add      %add_8       %add.1
    add_8    %add_8_31    %add_8
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|%[\w.$-]+')  # strings too, so that they are skipped
_RESULT = re.compile(r"( *)(%[\w.$-]+)(?::\d+)? = ")
_ARGUMENT = re.compile(r'(%[\w.$-]+): [^%]*? loc\((?:"([^"]*)"[()])?')
_LOCATION = re.compile(r" loc\((#loc\d*)\)$")
_NODE = re.compile(r'^(#loc\d*) = loc\("([^"]*)"[()]', re.MULTILINE)


def _nodes_of_results(lines: Sequence[str], nodes: Mapping[str, str]) -> dict[int, str | None]:
    """By the position of an op's first line. An op with a region has its location on its last."""
    found: dict[int, str | None] = {}
    opened: dict[int, int] = {}  # by indentation
    for at, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        if _RESULT.match(line):
            opened[indent] = at
        if (location := _LOCATION.search(line)) and indent in opened:
            found[opened.pop(indent)] = nodes.get(location[1])
    return found


def by_node(text: str) -> str:
    """`text` was printed with its locations, and with their names as those of its values."""
    lines = text.split("\n")
    results = _nodes_of_results(lines, dict(_NODE.findall(text)))
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()

    def define(printed: str, node: str | None) -> None:
        has_suffix = printed.rpartition("_")[0] == f"%{node}"
        stem = f"%{node}" if has_suffix else printed
        names[printed] = f"{stem}.{counts[stem]}" if counts[stem] else stem
        if not re.fullmatch(r"%(arg)?\d+", printed):  # these start again in each region
            counts[stem] += 1

    for at, line in enumerate(lines):
        start = line.lstrip()
        if start.startswith("func.func "):
            counts.clear()
        if result := _RESULT.match(line):
            define(result[2], results.get(at))
        elif start.startswith(("func.func ", "^bb")):
            for printed, node in _ARGUMENT.findall(line):
                define(printed, node)
        lines[at] = _VALUE.sub(lambda token: names.get(token[0], token[0]), line)
    return "\n".join(lines)
