"""What locations tell people: the user's source lines, and the ops that a kernel came from."""

import functools
import linecache
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import program, traits, value_names

_PLACE = re.compile(r"(.*?):(\d+)(?::(\d+))?", re.DOTALL)
_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*"'
_LOCATED = re.compile(r"^(?!\s*\} loc).* loc\((#loc\d*)\)")
_PASSES_ON = re.compile(r"(return|\w+ =) [\w.()]+\((\w+, )*\*\w+, \*\*\w+\)")
_HASHED = re.compile(r"(?<!\w)kernel_[0-9a-f]{16}")
_OP_OF_NODE = re.compile(r"_*([A-Za-z][A-Za-z0-9]{0,15}(?:_[A-Za-z][A-Za-z0-9]{0,15}){0,3})")
_MOST_OPS = 3  # in a label
_REDUCTION_COST = 8  # so that a label names a reduction before cheap arithmetic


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


def stack(location: ir.Location) -> list[str]:
    """The `file:line` of each frame, the innermost first."""
    frames = []
    while isinstance(location, ir.NameLoc | ir.CallSiteLoc):
        if isinstance(location, ir.CallSiteLoc):
            frames.append(ops.source_line(location.callee))
        location = location.child_loc if isinstance(location, ir.NameLoc) else location.caller
    return list(filter(None, [*frames, ops.source_line(location)]))


def _innermost_of_model(frames: Sequence[str]) -> str | None:
    own = (frame for frame in frames if not _PASSES_ON.fullmatch(code(frame)))
    return next(own, frames[0] if frames else None)


def model_line(location: ir.Location) -> str | None:
    """The innermost frame that is no wrapper's, as `return func(*args, **kwargs)` is."""
    innermost = ops.source_line(location)
    is_wrapper = innermost is not None and _PASSES_ON.fullmatch(code(innermost))
    return _innermost_of_model(stack(location)) if is_wrapper else innermost


def _main_ops(kernel: ir.Operation) -> str:
    """The ops that cost the most, in their order. They go by the names of their nodes.

    The node of one tensor of a list op is a `getitem`, so there an op goes by its own name.
    """
    costs: Counter[str] = Counter()
    for op in ops.children(kernel):
        node = _OP_OF_NODE.match(ops.node_name(op.location) or "")
        row = traits.TABLE.get(op.name)  # a listing may be of invalid IR
        if node and row and row.computes and not row.is_load:
            is_free = row.is_index_map or row.converts or op.name == "fx.constant"
            name = op.name.removeprefix("fx.") if node[1] == "getitem" else node[1]
            costs[name] += 0 if is_free else max(row.cost, 1) + _REDUCTION_COST * row.folds
    ranked = costs.most_common(_MOST_OPS)
    chosen = {name for name, cost in ranked if cost} or set(dict(ranked))
    return "_".join(name for name in costs if name in chosen) or "copy"


def kernel_labels(kernels: Iterable[ir.Operation]) -> dict[str, str]:
    """What people see for each kernel's name: `add_layer_norm_a53b` for `kernel_a53b…`.

    A label has four digits of the hash, or all of it where four do not tell two kernels apart.
    """
    named = ((program.name_of(kernel), kernel) for kernel in kernels)
    parts = {
        name: (_main_ops(kernel), name.removeprefix("kernel_"))
        for name, kernel in named
        if _HASHED.fullmatch(name)
    }
    uses = Counter((words, digits[:4]) for words, digits in parts.values())
    return {
        name: f"{words}_{digits[:4] if uses[words, digits[:4]] == 1 else digits}"
        for name, (words, digits) in parts.items()
    }


def listing(op: ir.Operation) -> str:
    """IR with its locations. They print as references, so a comment gives each op's line too.

    Where a line names a kernel, the comment starts with that kernel's label.
    """
    text = value_names.by_node(ops.to_text(op, locations=True)).rstrip() + "\n"
    aliases = dict(_ALIAS.findall(text))
    labels = kernel_labels(program.kernels(op)) if op.name == "builtin.module" else {}

    @functools.cache
    def line_at(alias: str) -> str:
        frames, pending, seen = [], [alias], set()
        while pending:
            if (alias := pending.pop()) in seen:
                continue
            seen.add(alias)
            location = aliases.get(alias, "")
            if place := re.match(r'"(.*)":(\d+):', location):
                frames.append(f"{place[1]}:{place[2]}")
            elif inner := re.match(
                rf"(?:{_STRING}|callsite)\((#loc\d*)(?: at (#loc\d*))?", location
            ):
                pending += filter(None, (inner[2], inner[1]))
        return (_innermost_of_model(frames) or "").rpartition("/")[2]

    def annotate(line: str) -> str:
        located, kernel = _LOCATED.fullmatch(line), labels and _HASHED.search(line)
        notes = [labels.get(kernel[0]) if kernel else None, located and line_at(located[1])]
        return f"{line}  // {', '.join(filter(None, notes))}" if any(notes) else line

    return "\n".join(map(annotate, text.split("\n")))
